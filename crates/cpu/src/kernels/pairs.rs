//! `dots` and `prepared` for formats that have [pairs](crate::formats::pairs).
//!
//! The inputs are turned to match, once for each call. All sums stay in registers, so more inputs mean fewer streams.

use std::arch::x86_64::{__m512, __m512i};

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut, from_bytes, from_bytes_mut, must_cast, must_cast_ref};

use super::dots::{AHEAD_BYTES, NEAR_BYTES, Streams};
use super::prepared::Line;
use super::{Inputs, Product, Span, spans_in};
use crate::formats::pairs::{HasPairs, Headers};
use crate::memory::Grid;
use crate::simd::{Avx512, Simd, Vbmi, hidden, prefetch_bytes, prefetch_near, table, unroll, with_vbmi};

const LANES: usize = Avx512::LANES;

/// In one pass over the weights. The sums of all inputs and streams have a lane each.
const MOST_INPUTS: usize = LANES / 2;

/// A span of an input, laid out like one of weights.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Turned {
    codes: [__m512i; 4],
    scales: __m512,
    /// 0 and minus its sum, for each block.
    sums: __m512,
}

#[inline(always)]
fn turn<D: HasPairs>(v: Vbmi, x: &Span) -> Turned {
    let (s, mut turned) = (v.wide(), Turned::zeroed());
    unroll!(PART in [0, 1, 2, 3] {
        let half = [s.load_ints(&x.codes[PART / 2]), s.load_ints(&x.codes[PART / 2][64..])];
        let lanes = table!([u32; 16], lane => lane / 2 * 4 + (lane / 2 + PART) % 2 * 2 + lane % 2);
        turned.codes[PART] = v.lanes_of_two(half, lanes);
    });
    let twice = table!([u32; 16], lane => lane / 2);
    let [scales, sums] = [s.extend(s.octet().load(&x.scales)), s.extend(s.octet().load(&x.sums))];
    let odd = s.reinterpret(s.ints(|lane| [1.0, 1.0 / D::ODD_EXCESS][lane / 2 % 2].to_bits()));
    turned.scales = s.mul(v.floats_of(scales, twice), odd);
    turned.sums = s.mul(v.floats_of(sums, twice), s.reinterpret(s.ints(|lane| [0f32, -1.0][lane % 2].to_bits())));
    turned
}

/// So many `spans` of all inputs, one span after the other.
///
/// # Safety
/// Nobody writes the inputs during the call.
#[inline(always)]
unsafe fn turn_all<'a, D: HasPairs>(v: Vbmi, inputs: Inputs, spans: usize, room: &'a mut [u8]) -> &'a [Turned] {
    let all: &mut [Turned] = cast_slice_mut(&mut room[..inputs.len() * spans * size_of::<Turned>()]);
    for input in 0..inputs.len() {
        // SAFETY: the input has so many spans, and the caller rules out races.
        for (span, x) in unsafe { std::slice::from_raw_parts(inputs.spans(input, spans), spans) }.iter().enumerate() {
            all[span * inputs.len() + input] = turn::<D>(v, x);
        }
    }
    all
}

#[inline(always)]
fn add_dot(v: Vbmi, sum: __m512, codes: &[__m512i; 4], factors: __m512, x: &Turned) -> __m512 {
    let s = v.wide();
    let mut total = s.splat_int(Avx512::SUM_START);
    unroll!(PART in [0, 1, 2, 3] { total = s.accumulate(total, codes[PART], x.codes[PART]) });
    s.fma(s.scale_sum(total, v.even_floats(factors)), x.scales, s.fma(factors, x.sums, sum))
}

/// # Safety
/// As for `Product::run`, whose checks have passed.
pub unsafe fn multiply<D: HasPairs>(v: Vbmi, product: Product, room: &mut [u8]) {
    let count = product.inputs.len();
    let passes = count.div_ceil(MOST_INPUTS);
    for own in (0..passes).map(|pass| count * pass / passes..count * (pass + 1) / passes) {
        let product = Product { inputs: product.inputs.part(own.clone()), out: product.out.rows(own), ..product };
        unroll!(INPUTS in [1, 2, 3, 4, 5, 6, 7, 8] {
            const STREAMS: usize = LANES / if INPUTS == 1 { 2 } else { INPUTS.next_power_of_two() };
            if product.inputs.len() == INPUTS {
                // SAFETY: passed on from the caller.
                with_vbmi!(v => unsafe { in_streams::<D, INPUTS, STREAMS>(v, product, room) });
            }
        });
    }
}

#[inline(always)]
unsafe fn in_streams<D: HasPairs, const INPUTS: usize, const STREAMS: usize>(
    v: Vbmi,
    product: Product,
    room: &mut [u8],
) {
    let (s, spans, Product { inputs, out, .. }) = (v.wide(), spans_in(product.weights.cols), product);
    let ahead = AHEAD_BYTES * 4usize.div_ceil(STREAMS);
    let streams = Streams::<STREAMS>::start(product, ahead);
    // SAFETY: passed on from the caller.
    let x: &[[Turned; INPUTS]] = unsafe { turn_all::<D>(v, inputs, spans, room) }.as_chunks().0;
    let mut totals = [s.zero(); LANES];
    for row in 0..streams.run {
        let (rows, left, mut sums) = (streams.rows_at(row), streams.bytes_from(row), [[s.zero(); STREAMS]; INPUTS]);
        assert!(rows[0].len() == x.len() * D::SPAN_BYTES);
        for (span, x) in x.iter().enumerate() {
            let (at, mut own) = (span * D::SPAN_BYTES, rows);
            // SAFETY: all rows are as long as the first, which has this span.
            own.iter_mut().for_each(|row| *row = unsafe { row.get_unchecked(at..at + D::SPAN_BYTES) });
            // The end of a stream is not followed by its own.
            let far = if at + ahead < left { ahead } else { 0 };
            let mut headers = Headers::of(v, &own[..STREAMS.min(4)]);
            unroll!(STREAM in [0, 1, 2, 3, 4, 5, 6, 7] {
                if let Some(&span) = own.get(STREAM) {
                    if STREAM == 4 {
                        headers = Headers::of(v, &own[STREAM..]);
                    }
                    prefetch_bytes(span.as_ptr().wrapping_add(far), D::SPAN_BYTES);
                    if INPUTS == 1 {
                        prefetch_near(span.as_ptr().wrapping_add(NEAR_BYTES), D::SPAN_BYTES);
                    }
                    let (codes, factors) = (D::unpack(v, D::pack(v, span)), headers.factors(v, STREAM % 4, span));
                    // SAFETY: the address stays. Each row then reads the inputs anew, where sharing them would spill the sums.
                    let x: &[Turned; INPUTS] = unsafe { &*hidden(x.as_ptr().cast()).cast() };
                    for (sums, x) in sums.iter_mut().zip(x) {
                        sums[STREAM % STREAMS] = add_dot(v, sums[STREAM % STREAMS], &codes, factors, x);
                    }
                }
            });
        }
        totals[row % LANES] = v.sums(sums.as_flattened());
        if (row + 1).is_multiple_of(LANES) || row + 1 == streams.run {
            // SAFETY: passed on from the caller.
            unsafe { write_out::<STREAMS>(v, &totals, row / LANES * LANES, streams.run, out) };
        }
    }
}

/// `totals` has the rows from `first` on of streams that are `run` rows long, with a lane for each input and stream.
///
/// # Safety
/// Nobody else uses `out`.
#[inline(always)]
unsafe fn write_out<const STREAMS: usize>(v: Vbmi, totals: &[__m512; LANES], first: usize, run: usize, out: Grid<f32>) {
    let (s, rows): (_, &[[[u8; 32]; 2]; LANES]) = (v.wide(), must_cast_ref(totals));
    let turned: [[f32; LANES]; LANES] =
        must_cast([s.turn_eight(|row| &rows[row][0]), s.turn_eight(|row| &rows[row][1])]);
    for (lane, totals) in turned.iter().enumerate().take(STREAMS * out.height()) {
        let start = lane % STREAMS * run;
        // SAFETY: passed on from the caller.
        match unsafe { out.write(lane / STREAMS) }.get_mut(start + first..out.width().min(start + run)) {
            Some(out) if out.len() >= LANES => out[..LANES].copy_from_slice(totals),
            Some(out) => out.copy_from_slice(&totals[..out.len()]),
            None => {}
        }
    }
}

/// Of a prepared span: its `Packed` codes, and its factors.
const fn lines<D: HasPairs>() -> usize {
    size_of::<D::Packed>() / size_of::<Line>() + 1
}

/// As `prepared::prepare`, for the rows that `data` starts with.
pub fn prepare<D: HasPairs>(v: Vbmi, data: &[u8], out: &mut [Line]) {
    with_vbmi!(v => for (span, out) in data.chunks_exact(D::SPAN_BYTES).zip(out.chunks_exact_mut(lines::<D>())) {
        prefetch_bytes(span.as_ptr().wrapping_add(2 * AHEAD_BYTES), D::SPAN_BYTES);
        let (packed, factors) = cast_slice_mut::<_, u8>(out).split_at_mut(size_of::<D::Packed>());
        *from_bytes_mut(packed) = D::pack(v, span);
        *from_bytes_mut(factors) = Headers::of(v, &[span]).factors(v, 0, span);
    })
}

/// # Safety
/// As for `prepared::multiply`. A row has so many `spans`.
pub unsafe fn multiply_prepared<D: HasPairs>(
    v: Vbmi,
    spans: usize,
    rows: &[Line],
    inputs: Inputs,
    out: Grid<f32>,
    room: &mut [u8],
) {
    with_vbmi!(v => for input in 0..inputs.len() {
        let (s, mut rest) = (v.wide(), rows);
        // SAFETY: passed on from the caller, who owns `out`.
        let (x, out) = unsafe { (turn_all::<D>(v, inputs.part(input..input + 1), spans, room), out.write(input)) };
        for out in out.chunks_mut(LANES) {
            let mut sums = [s.zero(); LANES];
            for sum in &mut sums[..out.len()] {
                let (row, mut own) = (rest.split_off(..spans * lines::<D>()).expect("a row for each output"), s.zero());
                for (span, x) in row.chunks_exact(lines::<D>()).zip(x) {
                    let (packed, factors) = cast_slice::<_, u8>(span).split_at(size_of::<D::Packed>());
                    own = add_dot(v, own, &D::unpack(v, *from_bytes(packed)), *from_bytes(factors), x);
                }
                *sum = own;
            }
            let totals: [f32; LANES] = must_cast(v.sums(&sums));
            if let Ok(whole) = <&mut [f32; LANES]>::try_from(&mut *out) { *whole = totals } else { out.copy_from_slice(&totals[..out.len()]) }
        }
    })
}
