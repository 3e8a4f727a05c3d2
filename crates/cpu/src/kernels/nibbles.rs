//! `dots`, `prepared` and the tiles' `unpack` for weights that are decoded to `Nibbles`.
//!
//! The inputs are turned to match, once for each call. A span then comes down to one sum in each lane, with one scale.

use std::arch::x86_64::{__m512, __m512i};

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut, must_cast};
use esker_device::DECODE_ROWS;

use super::dots::{AHEAD_BYTES, STREAMS, Streams};
use super::prepared::Line;
use super::tiles::{Panel, Source, sides};
use super::{Inputs, Product, Span, spans_in};
use crate::formats::columns::Turner;
use crate::formats::nibbles::{HasNibbles, Nibbles};
use crate::memory::Grid;
use crate::simd::{Avx512, Level, Simd, Trickle, Vbmi, prefetch_bytes, table, unroll, with_vbmi};

/// A span of an input, laid out like `Nibbles::codes`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Turned {
    codes: [__m512i; 4],
    /// What sums start from. It takes the centre of the weights' codes off.
    less: __m512i,
    scales: __m512,
}

/// Transposes the 4 × 4 bytes of each quad.
const ACROSS: __m512i = table!([u8; 64], at => at % 4 * 4 + at / 4 % 4);

#[inline(always)]
fn turn<D: HasNibbles>(v: Vbmi, x: &Span) -> Turned {
    let (s, mut parts) = (v.wide(), [[must_cast([0u8; 64]); 2]; 2]);
    unroll!(GROUP in [0, 1] {
        let halves = [s.load_ints(&x.codes[0][64 * GROUP..]), s.load_ints(&x.codes[1][64 * GROUP..])];
        let halves = [s.lookup(halves[0], ACROSS), s.lookup(halves[1], ACROSS)];
        // Eight lanes for one vector, and eight for the next.
        parts[0][GROUP] = v.lanes_of_two(halves, table!([u32; 16], at => at % 2 * 16 + at % 8 / 2 * 4 + at / 8));
        parts[1][GROUP] = v.lanes_of_two(halves, table!([u32; 16], at => at % 2 * 16 + at % 8 / 2 * 4 + at / 8 + 2));
    });
    let (codes, mut total): ([__m512i; 4], _) = (must_cast([v.regroup(parts[0]), v.regroup(parts[1])]), s.splat_int(0));
    unroll!(PART in [0, 1, 2, 3] { total = s.accumulate(total, s.splat_byte((D::MAX_CODE / 2) as u8), codes[PART]) });
    let scales = v.floats_of(s.extend(s.octet().load(&x.scales)), table!([u32; 16], half => half / 2));
    Turned { codes, less: s.add_ints(v.negate(total), s.splat_int(Avx512::SUM_START)), scales }
}

/// So many `spans` of each input, one input after the other.
///
/// # Safety
/// Nobody writes the inputs during the call.
#[inline(always)]
unsafe fn turn_all<'a, D: HasNibbles>(v: Vbmi, inputs: Inputs, spans: usize, room: &'a mut [u8]) -> &'a [Turned] {
    let all: &mut [Turned] = cast_slice_mut(&mut room[..inputs.len() * spans * size_of::<Turned>()]);
    for (input, turned) in all.chunks_exact_mut(spans).enumerate() {
        // SAFETY: the input has so many spans, and the caller rules out races.
        let x = unsafe { std::slice::from_raw_parts(inputs.spans(input, spans), spans) };
        for (turned, x) in turned.iter_mut().zip(x) {
            *turned = turn::<D>(v, x);
        }
    }
    all
}

#[inline(always)]
fn add_dot(v: Vbmi, sum: __m512, codes: &[__m512i; 4], scales: __m512, x: &Turned) -> __m512 {
    let (s, mut total) = (v.wide(), x.less);
    unroll!(PART in [0, 1, 2, 3] { total = s.accumulate(total, codes[PART], x.codes[PART]) });
    s.fma(s.scale_sum(total, scales), x.scales, sum)
}

/// # Safety
/// As for `Product::run`, whose checks have passed. There are at most `DECODE_ROWS` inputs.
pub unsafe fn multiply<D: HasNibbles>(v: Vbmi, product: Product, room: &mut [u8]) {
    // SAFETY: passed on from the caller.
    unsafe {
        if product.inputs.len() == 1 {
            with_vbmi!(v => in_streams::<D, 1>(v, product, room))
        } else {
            with_vbmi!(v => in_streams::<D, DECODE_ROWS>(v, product, room))
        }
    }
}

#[inline(always)]
unsafe fn in_streams<D: HasNibbles, const MOST_INPUTS: usize>(v: Vbmi, product: Product, room: &mut [u8]) {
    let (s, spans, Product { inputs, out, .. }) = (v.wide(), spans_in(product.weights.cols), product);
    let (streams, count) =
        (Streams::<STREAMS>::start(product, AHEAD_BYTES), if MOST_INPUTS == 1 { 1 } else { inputs.len() });
    // SAFETY: passed on from the caller.
    let x = unsafe { turn_all::<D>(v, inputs, spans, room) };
    let mut sums = [[s.zero(); STREAMS]; MOST_INPUTS];
    for row in 0..streams.run {
        let (rows, left) = (streams.rows_at(row), streams.bytes_from(row));
        assert!(rows[0].len() == spans * D::SPAN_BYTES && x.len() == count * spans);
        for span in 0..spans {
            let at = span * D::SPAN_BYTES;
            if at + AHEAD_BYTES < left {
                unroll!(STREAM in [0, 1, 2, 3] { prefetch_bytes(rows[STREAM].as_ptr().wrapping_add(at + AHEAD_BYTES), D::SPAN_BYTES) });
            }
            let mut four = [Nibbles::zeroed(); STREAMS];
            unroll!(FIRST in [0, 2] {
                // SAFETY: all rows are as long as the first, which has this span.
                let pair = unsafe { [rows[FIRST].get_unchecked(at..at + D::SPAN_BYTES), rows[FIRST + 1].get_unchecked(at..at + D::SPAN_BYTES)] };
                [four[FIRST], four[FIRST + 1]] = Nibbles::of::<D>(v, pair);
                // A lone input is multiplied at once, which leaves the decoder its registers.
                unroll!(ODD in [0, 1] {
                    if const { MOST_INPUTS == 1 } {
                        let (own, sum) = (&four[FIRST + ODD], &mut sums[0][FIRST + ODD]);
                        *sum = add_dot(v, *sum, &own.codes::<D>(v), own.scales, &x[span]);
                    }
                });
            });
            if const { MOST_INPUTS > 1 } {
                let codes =
                    [four[0].codes::<D>(v), four[1].codes::<D>(v), four[2].codes::<D>(v), four[3].codes::<D>(v)];
                for (input, sums) in sums[..count].iter_mut().enumerate() {
                    // SAFETY: each input has so many spans.
                    let x = unsafe { x.get_unchecked(input * spans + span) };
                    unroll!(ROW in [0, 1, 2, 3] { sums[ROW] = add_dot(v, sums[ROW], &codes[ROW], four[ROW].scales, x) });
                }
            }
        }
        for (input, sums) in sums[..count].iter_mut().enumerate() {
            // SAFETY: the caller owns `out`.
            streams.store(row, s.sums(std::mem::replace(sums, [s.zero(); STREAMS])), unsafe { out.write(input) });
        }
    }
}

/// Decodes the spans that start at `[first, stride]` bytes into `data`, and puts what `finish` makes of each in `out`.
#[inline(always)]
fn decode_into<D: HasNibbles>(
    v: Vbmi,
    data: &[u8],
    [first, stride]: [usize; 2],
    out: &mut [Nibbles],
    finish: impl Fn(&[u8], Nibbles) -> Nibbles,
) {
    for (index, out) in out.chunks_mut(2).enumerate() {
        let start = first + 2 * index * stride;
        let pair = [&data[start..], &data[start + (out.len() - 1) * stride..]];
        let [early, late] = Nibbles::of::<D>(v, pair);
        out[0] = finish(pair[0], early);
        if let Some(out) = out.get_mut(1) {
            *out = finish(pair[1], late);
        }
    }
}

/// As `prepared::prepare`, for the rows that `data` starts with.
pub fn prepare<D: HasNibbles>(v: Vbmi, data: &[u8], out: &mut [Line]) {
    with_vbmi!(v => decode_into::<D>(v, data, [0, D::SPAN_BYTES], cast_slice_mut(out), #[inline(always)] |span, nibbles| {
        prefetch_bytes(span.as_ptr().wrapping_add(2 * AHEAD_BYTES), D::SPAN_BYTES);
        nibbles
    }))
}

/// # Safety
/// As for `prepared::multiply`. A row has so many `spans`.
pub unsafe fn multiply_prepared<D: HasNibbles>(
    v: Vbmi,
    spans: usize,
    rows: &[Line],
    inputs: Inputs,
    out: Grid<f32>,
    room: &mut [u8],
) {
    // SAFETY: passed on from the caller.
    with_vbmi!(v => for (input, x) in unsafe { turn_all::<D>(v, inputs, spans, room) }.chunks_exact(spans).enumerate() {
        let (s, mut rest) = (v.wide(), cast_slice::<_, Nibbles>(rows));
        // SAFETY: the caller owns `out`.
        for out in unsafe { out.write(input) }.chunks_mut(4) {
            let mut sums = [s.zero(); 4];
            for sum in &mut sums[..out.len()] {
                let (row, mut own) = (rest.split_off(..spans).expect("a row for each output"), s.zero());
                for (span, x) in row.iter().zip(x) {
                    own = add_dot(v, own, &span.codes::<D>(v), span.scales, x);
                }
                *sum = own;
            }
            out.iter_mut().zip(s.sums(sums)).for_each(|(out, sum)| *out = sum);
        }
    })
}

/// An `Unpack`, at a level that has `Vbmi`. Values are turned while they are still nibbles.
pub fn unpack<D: HasNibbles>(level: Level, source: &Source, panel: &mut Panel, mut ahead: Trickle) -> Trickle {
    let v = level.vbmi().expect("only such a level unpacks nibbles");
    let staged = &mut panel.staged[..size_of::<[Nibbles; Avx512::LANES]>()];
    with_vbmi!(v => {
        for (side, out) in sides::<Avx512>(panel.columns).iter_mut().enumerate() {
            let starts = [side * Avx512::LANES * source.row_bytes + source.at, source.row_bytes];
            decode_into::<D>(v, source.data, starts, cast_slice_mut(staged), #[inline(always)] |_, own| own.in_order::<D>(v));
            let mut rows = Turner::new(v.wide(), staged, [size_of::<Nibbles>(); 2], ahead);
            for part in 0..4 {
                let words = rows.eight_words(32 * part, 2);
                unroll!(WORD in [0, 1, 2, 3, 4, 5, 6, 7] {
                    let block = &mut out.codes[part % 2 * 4 + WORD / 4 * 2 + part / 2];
                    block.as_chunks_mut().0[WORD % 4] = Nibbles::ordered_codes::<D>(v, words[WORD / 4][WORD % 4]);
                });
            }
            for half in 0..1 + usize::from(D::HALF_SCALES) {
                out.scales[half] = must_cast(rows.eight_words(128 + 32 * half, 2));
            }
            ahead = rows.ahead;
        }
        ahead
    })
}
