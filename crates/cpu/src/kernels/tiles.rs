//! Quantised weights times many inputs.
//!
//! A panel of `2 LANES` rows is decoded once and turned on its side, so that a vector holds four codes from each of
//! `LANES` rows. Inputs then pass over it a few at a time, with no sums across lanes and no trace of the format.

use bytemuck::Zeroable;

use super::activations::safe_run;
use super::spans::{Scratch, Staged, Stager};
use super::{Product, Span, Weights, spans_in};
use crate::formats::BLOCK_VALUES;
use crate::simd::{CACHE_LINE, Level, Simd, dispatch, prefetch_bytes, unroll};

/// A `Staged` span as 32-bit columns: the codes of both halves, then eight scales and eight offsets for each half.
const COLUMNS: usize = 96;
const SCALES: usize = 64;
const OFFSETS: usize = 72;
/// From the first half's columns to the second's.
const LATER_CODES: usize = 32;
const LATER_SCALES: usize = 16;

/// Up to so many inputs, dot products cost less than turning a panel. On Ice Lake, at either width, they meet at 10 to 12,
/// and at 5 to 9 with a code book.
pub fn most_untiled(has_book: bool) -> usize {
    if has_book { 6 } else { 10 }
}

const MAX_LANES: usize = 16;
pub const MAX_PANEL_SPAN_BYTES: usize = 2 * MAX_LANES * COLUMNS * 4;

/// A span of a panel: two vectors for each column.
type PanelSpan<S> = [[<S as Simd>::Ints; 2]; COLUMNS];

/// # Safety
/// As for `Product::run`, whose checks have passed.
pub unsafe fn multiply(level: Level, format: Stager, product: Product<'_>, unpacked: &mut [u8]) {
    let Product { weights, first_row, out, .. } = product;
    let (height, run) = dispatch!(level, s => shape(s, format.max_code));
    let pass = match (run, format.half_scales) {
        (8.., false) => pass::<8, false>,
        (4.., true) => pass::<4, true>,
        (2.., false) => pass::<2, false>,
        (2.., true) => pass::<2, true>,
        (_, false) => pass::<1, false>,
        (_, true) => unreachable!("no format has codes of eight bits and a scale for each half"),
    };
    let row_bytes = weights.row_bytes();
    let data = &weights.data[first_row * row_bytes..weights.rows * row_bytes];
    prefetch_bytes(data.as_ptr(), height.min(out.width()) * row_bytes);
    for first in (0..out.width()).step_by(height) {
        let rows = height.min(out.width() - first);
        let panel = Weights { rows, data: &data[first * row_bytes..], ..weights };
        dispatch!(level, s => unpack(s, level, format, panel, unpacked));
        let next = &data[(first + rows) * row_bytes..out.width().min(first + 2 * height) * row_bytes];
        // SAFETY: passed on from the caller, and the panel has just been filled.
        unsafe { pass(level, Product { out: out.columns(first, rows), ..product }, unpacked, next) };
    }
}

/// The rows in a panel, and `safe_run`.
fn shape<S: Simd>(_: S, max_code: usize) -> (usize, usize) {
    (2 * S::LANES, safe_run::<S>(max_code))
}

fn panel_bytes<S: Simd>(cols: usize) -> usize {
    spans_in(cols) * size_of::<PanelSpan<S>>()
}

/// Lanes past the last of `weights.rows` get whatever an earlier row left.
#[inline(always)]
fn unpack<S: Simd>(s: S, level: Level, format: Stager, weights: Weights<'_>, unpacked: &mut [u8]) {
    let panel: &mut [PanelSpan<S>] = bytemuck::cast_slice_mut(&mut unpacked[..panel_bytes::<S>(weights.cols)]);
    let (mut scratch, mut staged) = (Scratch::new(), [Staged::zeroed(); MAX_LANES]);
    let (row_bytes, columns) = (weights.row_bytes(), if format.half_scales { COLUMNS } else { COLUMNS - LATER_SCALES });
    for side in 0..2 {
        let rows = weights.rows.saturating_sub(side * S::LANES).min(S::LANES);
        for (index, out) in panel.iter_mut().enumerate() {
            let first = side * S::LANES * row_bytes + index * format.span_bytes;
            (format.stage)(level, weights.data, [first, row_bytes], &mut scratch, &mut staged[..rows]);
            transpose(s, bytemuck::must_cast_ref(&staged), columns, side, out);
        }
    }
}

#[inline(always)]
fn transpose<S: Simd>(
    s: S,
    staged: &[[[u8; 16]; COLUMNS / 4]; MAX_LANES],
    columns: usize,
    side: usize,
    out: &mut PanelSpan<S>,
) {
    for (quad, out) in out[..columns].as_chunks_mut::<4>().0.iter_mut().enumerate() {
        let mut rows = [s.splat_int(0); 4];
        unroll!(ROW in [0, 1, 2, 3] { rows[ROW] = s.quads(|group| &staged[4 * group + ROW][quad]) });
        let turned = s.transpose_quads(rows);
        unroll!(COLUMN in [0, 1, 2, 3] { out[COLUMN][side] = turned[COLUMN] });
    }
}

/// Multiplies the panel with all inputs, and meanwhile fetches the `next` one's weights. `RUN` steps of four codes are
/// accumulated between totals.
unsafe fn pass<const RUN: usize, const HALF_SCALES: bool>(level: Level, product: Product, panel: &[u8], next: &[u8]) {
    // SAFETY: passed on from the caller.
    dispatch!(level, s => unsafe { pass_at_width::<_, RUN, HALF_SCALES>(s, product, panel, next) })
}

#[inline(always)]
unsafe fn pass_at_width<S: Simd, const RUN: usize, const HALF_SCALES: bool>(
    s: S,
    product: Product,
    panel: &[u8],
    next: &[u8],
) {
    // SAFETY: passed on from the caller.
    unsafe {
        if const { !S::SHORT_SUMS && RUN < 4 } {
            unreachable!("sums in 32 bits never need a short run");
        } else if const { S::LANES == 16 } {
            // Twice the lanes come with twice the registers.
            pass_in_tiles::<S, RUN, HALF_SCALES, 6>(s, product, panel, next)
        } else {
            pass_in_tiles::<S, RUN, HALF_SCALES, 4>(s, product, panel, next)
        }
    }
}

#[inline(always)]
unsafe fn pass_in_tiles<S: Simd, const RUN: usize, const HALF_SCALES: bool, const INPUTS: usize>(
    s: S,
    Product { weights, inputs, out, .. }: Product,
    panel: &[u8],
    next: &[u8],
) {
    let panel: &[PanelSpan<S>] = bytemuck::cast_slice(&panel[..panel_bytes::<S>(weights.cols)]);
    let fetch_bytes = next.len().div_ceil(inputs.len().div_ceil(INPUTS) * panel.len()).next_multiple_of(CACHE_LINE);
    let mut fetch = next.as_ptr();
    for first in (0..inputs.len()).step_by(INPUTS) {
        let mut x = [std::ptr::null(); INPUTS];
        for (input, x) in x.iter_mut().enumerate() {
            *x = inputs.spans((first + input).min(inputs.len() - 1), panel.len());
        }
        let mut sums = [[s.zero(); 2]; INPUTS];
        for (index, span) in panel.iter().enumerate() {
            if fetch < next.as_ptr_range().end {
                prefetch_bytes(fetch, fetch_bytes);
                fetch = fetch.wrapping_add(fetch_bytes);
            }
            // SAFETY: each input has as many spans as the panel, which nobody writes.
            let x = x.map(|x| unsafe { &*x.add(index) });
            for block in 0..(weights.cols / BLOCK_VALUES - 8 * index).min(8) {
                add_block::<S, RUN, HALF_SCALES, INPUTS>(s, span, x, block, &mut sums);
            }
        }
        for (input, sums) in (first..inputs.len()).zip(&sums) {
            // SAFETY: the caller owns `out`.
            let out = unsafe { out.write(input) };
            let sums: &[f32] = bytemuck::cast_slice(sums);
            if out.len() == sums.len() { out.copy_from_slice(sums) } else { out.copy_from_slice(&sums[..out.len()]) }
        }
    }
}

#[inline(always)]
fn add_block<S: Simd, const RUN: usize, const HALF_SCALES: bool, const INPUTS: usize>(
    s: S,
    span: &PanelSpan<S>,
    x: [&Span; INPUTS],
    block: usize,
    sums: &mut [[S::Floats; 2]; INPUTS],
) {
    let zero = [[s.splat_int(0); 2]; INPUTS];
    let (mut partials, mut totals) = (zero, zero);
    unroll!(STEP in [0, 1, 2, 3, 4, 5, 6, 7] {
        let (half, column) = (STEP / 4, 4 * block + STEP % 4);
        let codes = span[half * LATER_CODES + column];
        for input in 0..INPUTS {
            let four = s.splat_int(u32::from_ne_bytes(x[input].codes[half].as_chunks().0[column]));
            unroll!(SIDE in [0, 1] {
                let (partial, total) = (&mut partials[input][SIDE], &mut totals[input][SIDE]);
                let sum = s.accumulate(*partial, codes[SIDE], four);
                if const { (STEP + 1).is_multiple_of(RUN) } {
                    (*partial, *total) = (s.splat_int(0), s.settle(s.add_ints(*total, s.total(sum))));
                } else {
                    *partial = s.settle(sum);
                }
            });
        }
        if const { STEP == 7 || HALF_SCALES && STEP == 3 } {
            let at = block + if HALF_SCALES { half * LATER_SCALES } else { 0 };
            for input in 0..INPUTS {
                let x = x[input];
                let x_scale = s.splat(x.scales[block]);
                let x_sum = s.splat(if HALF_SCALES { x.half_sums[half][block] } else { x.sums[block] });
                unroll!(SIDE in [0, 1] {
                    let scale = s.mul(s.reinterpret(span[SCALES + at][SIDE]), x_scale);
                    let sum = s.fma(s.reinterpret(span[OFFSETS + at][SIDE]), x_sum, sums[input][SIDE]);
                    sums[input][SIDE] = s.fma(s.convert(totals[input][SIDE]), scale, sum);
                    totals[input][SIDE] = s.splat_int(0);
                });
            }
        }
    });
}
