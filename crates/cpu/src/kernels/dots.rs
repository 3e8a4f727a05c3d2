//! Quantised weights times a few inputs, straight from RAM.
//!
//! One core reads RAM faster in several streams than in one, so the rows are cut into `STREAMS` runs that advance
//! together, each with prefetches ahead of it. Each span is decoded into registers, where all inputs meet it.

use esker_device::DECODE_ROWS;

use super::activations::safe_run;
use super::spans::{Decoded, Loaded, Scratch, decode, for_format};
use super::{Product, Span, spans_in};
use crate::formats::Decoder;
use crate::simd::{CACHE_LINE, Level, Simd, dispatch, prefetch, prefetch_bytes, prefetch_near, unroll};

pub const STREAMS: usize = 4;
/// How far each stream's prefetches run ahead: with four streams, about as many lines as a core can wait for.
pub const AHEAD_BYTES: usize = 1024;

/// Formats of over four bits a weight wait for RAM and not for the arithmetic. They gain by twice the streams, and by a
/// second prefetch, from so near, into the first-level cache.
pub const NEAR_BYTES: usize = 256;

const fn waits_for_ram(span_bytes: usize) -> bool {
    span_bytes > 128
}

/// Narrow formats pass through fewer bytes while RAM answers, and a product waits for its first prefetches.
const fn ahead_bytes(span_bytes: usize) -> usize {
    if 6 * span_bytes < AHEAD_BYTES { (6 * span_bytes).next_multiple_of(CACHE_LINE) } else { AHEAD_BYTES }
}

/// A span's product, spread over the lanes.
#[inline(always)]
pub fn dot<S: Simd, D: Decoder>(s: S, weights: &impl Decoded<S>, x: &Span) -> S::Floats {
    let o = s.octet();
    let [first, second] = weights.scales();
    let offsets = if D::HALF_SCALES {
        o.fma(first.offset, o.load(&x.half_sums[0]), o.mul(second.offset, o.load(&x.half_sums[1])))
    } else {
        o.mul(first.offset, o.load(&x.sums))
    };
    let scales = [o.mul(first.scale, o.load(&x.scales)), o.mul(second.scale, o.load(&x.scales))];
    let (mut sum, zero) = (s.extend(offsets), s.splat_int(0));
    let adds_halves = const { !D::HALF_SCALES && safe_run::<S>(D::MAX_CODE) >= 2 };
    // Not with a code book: on Ice Lake a single input then takes 3% longer.
    let is_small =
        const { S::SHORT_SUMS && !D::HAS_BOOK && safe_run::<S>(D::MAX_CODE) >= if D::HALF_SCALES { 4 } else { 8 } };
    let mut small = [[zero; 4]; 2];
    unroll!(GROUP in [0, 1, 2, 3] {
        if const { GROUP * S::QUADS < 8 } {
            let (block, [codes, later_codes]) = (GROUP * S::QUADS, weights.codes::<GROUP>());
            let later_x = s.load_ints(&x.codes[1][16 * block..]);
            let partial = s.accumulate(zero, codes, s.load_ints(&x.codes[0][16 * block..]));
            let later = s.accumulate(if adds_halves { partial } else { zero }, later_codes, later_x);
            if is_small {
                (small[0][GROUP], small[1][GROUP]) = (partial, later);
            } else {
                let mut last = s.total(later);
                if D::HALF_SCALES {
                    sum = s.fma(s.convert(s.total(partial)), s.spread(scales[0], block), sum);
                } else if !adds_halves {
                    last = s.add_ints(s.total(partial), last);
                }
                sum = s.fma(s.convert(last), s.spread(scales[1], block), sum);
            }
        }
    });
    if is_small && D::HALF_SCALES {
        sum = s.add_small_quads(sum, small[0], scales[0]);
    }
    if is_small { s.add_small_quads(sum, small[1], scales[1]) } else { sum }
}

/// A product's rows as streams.
pub struct Streams<'a, const COUNT: usize> {
    data: &'a [u8],
    row_bytes: usize,
    /// Rows in all, and in each stream but the last.
    rows: usize,
    pub run: usize,
}

impl<'a, const COUNT: usize> Streams<'a, COUNT> {
    pub fn start(Product { weights, first_row, out, .. }: Product<'a>, ahead: usize) -> Self {
        let (row_bytes, run) = (weights.row_bytes(), out.width().div_ceil(COUNT));
        let data = weights.bytes_of(first_row..weights.rows);
        for line in (0..ahead.min(run * row_bytes)).step_by(CACHE_LINE) {
            (0..COUNT).for_each(|stream| prefetch(data.as_ptr().wrapping_add(stream * run * row_bytes + line)));
        }
        Streams { data, row_bytes, rows: out.width(), run }
    }

    /// How many streams have a row of this number.
    #[inline(always)]
    fn count(&self, row: usize) -> usize {
        if (COUNT - 1) * self.run + row < self.rows { COUNT } else { (self.rows - row).div_ceil(self.run) }
    }

    /// Each stream's row of this number. One that has none gets the last of all.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn rows_at(&self, row: usize) -> [&'a [u8]; COUNT] {
        let mut rows = [self.data; COUNT];
        for (stream, own) in rows.iter_mut().enumerate() {
            *own = &self.data[(stream * self.run + row).min(self.rows - 1) * self.row_bytes..][..self.row_bytes];
        }
        rows
    }

    /// What a stream has from this row on.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn bytes_from(&self, row: usize) -> usize {
        (self.run - row) * self.row_bytes
    }

    /// `row` is that of the first of the four streams.
    #[inline(always)]
    pub fn store(&self, row: usize, totals: [f32; STREAMS], out: &mut [f32]) {
        for (stream, total) in totals.into_iter().enumerate() {
            if let Some(out) = out.get_mut(stream * self.run + row) {
                *out = total;
            }
        }
    }
}

/// # Safety
/// As for `Product::run`, whose checks have passed. There is one input.
pub unsafe fn multiply_one<D: Decoder>(level: Level, product: Product<'_>) {
    // SAFETY: passed on from the caller.
    dispatch!(level, s => unsafe { multiply::<_, D, 1>(s, level, product) })
}

/// # Safety
/// As for `Product::run`, whose checks have passed. There are at most `DECODE_ROWS` inputs.
pub unsafe fn multiply_few<D: Decoder>(level: Level, product: Product<'_>) {
    // SAFETY: passed on from the caller.
    dispatch!(level, s => unsafe { multiply::<_, D, DECODE_ROWS>(s, level, product) })
}

#[inline(always)]
unsafe fn multiply<S: Simd, D: Decoder, const MOST_INPUTS: usize>(s: S, level: Level, product: Product<'_>) {
    // SAFETY: passed on from the caller.
    for_format::<_, D>(
        s,
        #[inline(always)]
        |s| unsafe {
            if const { !S::HAS_REGISTERS && MOST_INPUTS == 1 } {
                multiply_few::<D>(level, product)
            } else if const { waits_for_ram(D::SPAN_BYTES) } {
                in_streams::<_, D, MOST_INPUTS, { 2 * STREAMS }>(s, product)
            } else {
                in_streams::<_, D, MOST_INPUTS, STREAMS>(s, product)
            }
        },
    )
}

#[inline(always)]
unsafe fn in_streams<S: Simd, D: Decoder, const MOST_INPUTS: usize, const COUNT: usize>(
    s: S,
    product @ Product { inputs, out, .. }: Product<'_>,
) {
    let ahead = const { ahead_bytes(D::SPAN_BYTES) };
    let (streams, spans) = (Streams::<COUNT>::start(product, ahead), spans_in(product.weights.cols));
    let mut rows_of_x = [std::ptr::null(); MOST_INPUTS];
    let rows_of_x = &mut rows_of_x[..if MOST_INPUTS == 1 { 1 } else { inputs.len() }];
    rows_of_x.iter_mut().enumerate().for_each(|(input, x)| *x = inputs.spans(input, spans));
    // Seen as a local, it would be cut into single values, and each book row extracted from its vector.
    let mut scratch = [const { Scratch::new() }; STREAMS];
    let scratch = std::hint::black_box(&mut scratch);
    // A span's look-ups wait for its rows to be stored, so those of all streams are stored first. Wider vectors look up
    // from registers.
    let rows_first = const { S::HAS_REGISTERS && S::LANES == 8 && COUNT == STREAMS && D::HAS_BOOK };
    let (stride, mut sums) = (streams.run * streams.row_bytes, [[s.zero(); MOST_INPUTS]; COUNT]);
    for row in 0..streams.run {
        let count = streams.count(row);
        for span in 0..spans {
            let mut at = row * streams.row_bytes + span * D::SPAN_BYTES;
            let is_inside = at + ahead < stride;
            if rows_first {
                for (stream, scratch) in scratch[..count].iter_mut().enumerate() {
                    // SAFETY: it is no repeat.
                    unsafe { decode::<S, D>(s, streams.data, at + stream * stride, scratch, false) };
                }
            }
            for (stream, sums) in sums[..count].iter_mut().enumerate() {
                let place = streams.data.as_ptr().wrapping_add(at);
                if is_inside {
                    prefetch_bytes(place.wrapping_add(ahead), D::SPAN_BYTES);
                }
                if const { waits_for_ram(D::SPAN_BYTES) } {
                    prefetch_near(place.wrapping_add(NEAR_BYTES), D::SPAN_BYTES);
                }
                let scratch = &mut scratch[if rows_first { stream } else { 0 }];
                // SAFETY: with `rows_first`, this span has just been decoded into this scratch.
                let weights = unsafe { decode::<S, D>(s, streams.data, at, scratch, rows_first) };
                // SAFETY: each input has so many spans, and nobody writes them.
                unsafe {
                    if const { MOST_INPUTS == 1 } {
                        add_dots::<S, D>(s, &weights, rows_of_x, span, sums);
                    } else {
                        add_dots::<S, D>(s, &Loaded::of(s, &weights), rows_of_x, span, sums);
                    }
                }
                at += stride;
            }
        }
        for input in 0..rows_of_x.len() {
            // SAFETY: the caller owns `out`.
            let out = unsafe { out.write(input) };
            for (index, sums) in sums.as_chunks_mut::<STREAMS>().0.iter_mut().enumerate() {
                let mut four = [s.zero(); STREAMS];
                unroll!(STREAM in [0, 1, 2, 3] { std::mem::swap(&mut four[STREAM], &mut sums[STREAM][input]) });
                streams.store(index * STREAMS * streams.run + row, s.sums(four), out);
            }
        }
    }
}

/// # Safety
/// Each of `inputs` has a span of this number, which nobody writes.
#[inline(always)]
unsafe fn add_dots<S: Simd, D: Decoder>(
    s: S,
    weights: &impl Decoded<S>,
    inputs: &[*const Span],
    span: usize,
    sums: &mut [S::Floats],
) {
    for (sum, x) in sums.iter_mut().zip(inputs) {
        // SAFETY: promised by the caller.
        *sum = s.add(*sum, dot::<S, D>(s, weights, unsafe { &*x.add(span) }));
    }
}
