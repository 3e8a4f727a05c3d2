//! Quantised weights that have been decoded ahead of need. Multiplying them takes a fraction of the time, and gives the
//! same bits.
//!
//! A span is whole cache lines: its codes, laid out like those of inputs, and then its scales. Codes of at most 16 levels
//! that a shift tells apart, as those of all books are, take a nibble each. The first halves' are the low ones.
//! `Nibbles` and pairs take as many lines.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};
use esker_quant::Format;

use super::dots::{AHEAD_BYTES, dot};
use super::spans::{Decoded, Scratch, decode, for_format};
use super::{Inputs, Weights, spans_in};
use crate::formats::{Decoder, Scales, with_decoder};
use crate::memory::Grid;
use crate::simd::{CACHE_LINE, Level, Simd, dispatch, prefetch_bytes, unroll};
#[cfg(target_arch = "x86_64")]
use {
    super::{nibbles, pairs},
    crate::formats::{nibbles::with_nibbles, pairs::with_pairs},
};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Line([u8; CACHE_LINE]);

/// How a format's spans are kept.
struct Kept<D>(PhantomData<D>);

impl<D: Decoder> Kept<D> {
    const HAS_NIBBLES: bool = D::HAS_BOOK || D::MAX_CODE < 16;
    /// A nibble is its code without so many low bits.
    const DROPPED_BITS: u32 = (usize::BITS - D::MAX_CODE.leading_zeros()).saturating_sub(4);
    const CODE_BYTES: usize = if Self::HAS_NIBBLES { 128 } else { 256 };
    /// Eight scales and then eight offsets, for each half that has its own. With a book, offsets follow from the scales.
    const LINES: usize = Self::CODE_BYTES / CACHE_LINE + if D::HALF_SCALES && !D::HAS_BOOK { 2 } else { 1 };
    const IS_ONLY_SCALES: bool = D::HALF_SCALES && D::HAS_BOOK;

    /// With a book: the code of each nibble.
    const CODES: [u8; 16] = {
        let (mut codes, mut index) = ([0; 16], 0);
        while index < 2 * D::MAGNITUDES.len() {
            let (centre, magnitude) = (D::MAX_CODE as u8 / 2, D::MAGNITUDES[index / 2]);
            let code = if index % 2 == 0 { centre + magnitude } else { centre - magnitude };
            codes[(code >> Self::DROPPED_BITS) as usize] = code;
            index += 1;
        }
        codes
    };
}

/// Of a prepared row. `None` for floats.
pub fn row_lines(format: Format, cols: usize) -> Option<usize> {
    with_decoder!(format, D => Some(spans_in(cols) * Kept::<D>::LINES), None)
}

/// Fills `out` with rows from `first_row` on, and fetches the bytes that follow them.
pub fn prepare(level: Level, weights: Weights, first_row: usize, out: &mut [Line]) {
    let data = weights.bytes_of(first_row..weights.rows);
    #[cfg(target_arch = "x86_64")]
    if let Some(v) = level.vbmi() {
        with_nibbles!(weights.format, D => return nibbles::prepare::<D>(v, data, out), ());
        with_pairs!(weights.format, D => return pairs::prepare::<D>(v, data, out), ());
    }
    with_decoder!(weights.format, D => dispatch!(level, s => for_format::<_, D>(s, #[inline(always)] |s| {
        let (mut scratch, row_bytes) = (Scratch::new(), D::FORMAT.row_bytes(weights.cols));
        let scratch = std::hint::black_box(&mut scratch);
        for (row, out) in out.chunks_exact_mut(spans_in(weights.cols) * Kept::<D>::LINES).enumerate() {
            for (span, out) in out.chunks_exact_mut(Kept::<D>::LINES).enumerate() {
                let at = row * row_bytes + span * D::SPAN_BYTES;
                prefetch_bytes(data.as_ptr().wrapping_add(at + 2 * AHEAD_BYTES), D::SPAN_BYTES);
                // SAFETY: it is no repeat.
                store::<_, D>(s, &unsafe { decode::<_, D>(s, data, at, scratch, false) }, out);
            }
        }
    })), unreachable!("it has no `row_lines`"));
}

#[inline(always)]
fn store<S: Simd, D: Decoder>(s: S, span: &impl Decoded<S>, out: &mut [Line]) {
    let (codes, scales) = bytemuck::cast_slice_mut::<_, u8>(out).split_at_mut(Kept::<D>::CODE_BYTES);
    let [first, second] = span.scales();
    let all =
        [first.scale, if Kept::<D>::IS_ONLY_SCALES { second.scale } else { first.offset }, second.scale, second.offset];
    scales.copy_from_slice(&bytemuck::bytes_of(&all)[..scales.len()]);
    unroll!(GROUP in [0, 1, 2, 3] {
        if const { GROUP * S::QUADS < 8 } {
            let ([first, second], out) = (span.codes::<GROUP>(), &mut codes[4 * GROUP * S::LANES..]);
            if Kept::<D>::HAS_NIBBLES {
                let low = s.and(s.shift_right(first, s.splat_int(Kept::<D>::DROPPED_BITS)), s.splat_byte(0x0f));
                let high = s.and(s.shift_left(second, s.splat_int(4 - Kept::<D>::DROPPED_BITS)), s.splat_byte(0xf0));
                s.store_ints(s.or(low, high), out);
            } else {
                s.store_ints(first, out);
                s.store_ints(second, &mut out[128..]);
            }
        }
    });
}

struct Prepared<'a, S, D> {
    s: S,
    span: &'a [Line],
    decoder: PhantomData<D>,
}

impl<S: Simd, D: Decoder> Decoded<S> for Prepared<'_, S, D> {
    #[inline(always)]
    fn scales(&self) -> [Scales<S::Octet>; 2] {
        let (o, all) = (self.s.octet(), bytemuck::cast_slice(&self.span[Kept::<D>::CODE_BYTES / CACHE_LINE..]));
        let first = Scales { scale: o.load(all), offset: o.load(&all[8..]) };
        if Kept::<D>::IS_ONLY_SCALES {
            let (less, [first, second]) = (o.splat(-((D::MAX_CODE / 2) as f32)), [first.scale, first.offset]);
            [Scales { scale: first, offset: o.mul(first, less) }, Scales { scale: second, offset: o.mul(second, less) }]
        } else if D::HALF_SCALES {
            [first, Scales { scale: o.load(&all[16..]), offset: o.load(&all[24..]) }]
        } else {
            [first; 2]
        }
    }

    #[inline(always)]
    fn codes<const GROUP: usize>(&self) -> [S::Ints; 2] {
        let (s, bytes) = (self.s, &bytemuck::cast_slice::<_, u8>(self.span)[4 * GROUP * S::LANES..]);
        let (first, mask) = (s.load_ints(bytes), s.splat_byte(0x0f));
        if !Kept::<D>::HAS_NIBBLES {
            return [first, s.load_ints(&bytes[128..])];
        }
        let [low, high] = [s.and(first, mask), s.and(s.shift_right(first, s.splat_int(4)), mask)];
        let codes = s.quads(|_| &Kept::<D>::CODES);
        if D::HAS_BOOK { [s.lookup(codes, low), s.lookup(codes, high)] } else { [low, high] }
    }
}

/// `Product::run` in a decode step, for `rows` that have been prepared from such `weights`.
///
/// # Safety
/// Nobody writes the inputs or uses `out` during the call.
pub unsafe fn multiply(
    level: Level,
    weights: Weights,
    rows: &[Line],
    inputs: Inputs,
    out: Grid<f32>,
    unpacked: &mut [u8],
) {
    let spans = spans_in(weights.cols);
    #[cfg(target_arch = "x86_64")]
    if let Some(v) = level.vbmi() {
        // SAFETY: passed on from the caller.
        with_nibbles!(weights.format, D => return unsafe { nibbles::multiply_prepared::<D>(v, spans, rows, inputs, out, unpacked) }, ());
        // SAFETY: as above.
        with_pairs!(weights.format, D => return unsafe { pairs::multiply_prepared::<D>(v, spans, rows, inputs, out, unpacked) }, ());
    }
    with_decoder!(weights.format, D => dispatch!(level, s => for input in 0..inputs.len() {
        // SAFETY: the input has so many spans, and the caller rules out races.
        let (x, out) = unsafe { (std::slice::from_raw_parts(inputs.spans(input, spans), spans), out.write(input)) };
        let mut rest = rows;
        for out in out.chunks_mut(4) {
            let mut sums = [s.zero(); 4];
            for sum in &mut sums[..out.len()] {
                let (row, mut own) = (rest.split_off(..spans * Kept::<D>::LINES).expect("a row for each output"), s.zero());
                for (span, x) in row.chunks_exact(Kept::<D>::LINES).zip(x) {
                    own = s.add(own, dot::<_, D>(s, &Prepared::<_, D> { s, span, decoder: PhantomData }, x));
                }
                *sum = own;
            }
            out.iter_mut().zip(s.sums(sums)).for_each(|(out, sum)| *out = sum);
        }
    }), unreachable!("it has no `row_lines`"));
}
