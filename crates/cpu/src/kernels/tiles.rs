//! Quantised weights times several inputs.
//!
//! A span of a panel of `2 LANES` rows is decoded once and turned on its side, so that a vector holds four codes from each
//! of `LANES` rows. While it lies in the first-level cache, the inputs pass over it a few at a time, with no sums across
//! lanes and no trace of the format. The next panel's weights trickle in from RAM all the while.

use bytemuck::{cast_slice, cast_slice_mut, from_bytes, from_bytes_mut};
use esker_quant::Format;

use super::activations::safe_run;
use super::spans::{Scratch, Stage, Staged, stage};
use super::{MOST_INPUTS, Product, Span, spans_in};
use crate::formats::columns::{self, Columns, HasColumns, MAX_LANES, Turner, with_columns};
use crate::formats::{BLOCK_VALUES, Decoder, has_book};
use crate::simd::{Level, Simd, Trickle, dispatch, prefetch_bytes, unroll};

/// Up to so many inputs, dot products cost less than turning a panel.
pub fn most_untiled(format: Format) -> usize {
    with_columns!(format, _Format => 2, if has_book(format) { 4 } else { 8 })
}

/// For a span of a panel.
const PANEL_BYTES: usize = 2 * MAX_LANES * size_of::<Staged>();

/// A span of a panel of the weights.
#[derive(Clone, Copy)]
struct Source<'a> {
    /// From the panel's first row on.
    data: &'a [u8],
    rows: usize,
    row_bytes: usize,
    at: usize,
    blocks: usize,
}

type Unpack = fn(Level, Source, &mut [u8], Trickle) -> Trickle;

/// What the tiles know of a format.
#[derive(Clone, Copy)]
pub struct Tiling {
    span_bytes: usize,
    max_code: usize,
    half_scales: bool,
    stage: Stage,
    /// The shorter way, for whole panels.
    unpack: Option<Unpack>,
}

impl Tiling {
    pub fn packed<D: HasColumns>() -> Self {
        Self { unpack: Some(unpack::<D>), ..Self::staged::<D>(stage::<D>) }
    }

    pub fn staged<D: Decoder>(stage: Stage) -> Self {
        Self { span_bytes: D::SPAN_BYTES, max_code: D::MAX_CODE, half_scales: D::HALF_SCALES, stage, unpack: None }
    }
}

/// # Safety
/// As for `Product::run`, whose checks have passed.
pub unsafe fn multiply(level: Level, format: Tiling, product: Product<'_>, unpacked: &mut [u8]) {
    let Product { weights, first_row, inputs, out } = product;
    let (lanes, run) = dispatch!(level, s => shape(s, format.max_code));
    let pass = match (run, format.half_scales) {
        (8.., false) => pass::<8, false>,
        (4.., true) => pass::<4, true>,
        (2.., false) => pass::<2, false>,
        (2.., true) => pass::<2, true>,
        (_, false) => pass::<1, false>,
        (_, true) => unreachable!("no format has codes of eight bits and a scale for each half"),
    };
    let (height, row_bytes, spans) = (2 * lanes, weights.row_bytes(), spans_in(weights.cols));
    let (panel, rest) = unpacked.split_at_mut(PANEL_BYTES);
    let (staged, rest) = rest.split_at_mut(size_of::<[Staged; MAX_LANES]>());
    let sums: &mut [f32] = cast_slice_mut(&mut rest[..4 * height * inputs.len()]);
    let turned_bytes = if format.unpack.is_some() { row_bytes } else { spans * size_of::<Staged>() };
    let steps = [2 * turned_bytes / 16, inputs.len() * weights.cols / BLOCK_VALUES];
    let (data, mut scratch) = (weights.bytes_of(first_row..weights.rows), Scratch::new());
    let mut starts = [std::ptr::null(); MOST_INPUTS];
    let starts = &mut starts[..inputs.len()];
    starts.iter_mut().enumerate().for_each(|(input, start)| *start = inputs.spans(input, spans));
    prefetch_bytes(data.as_ptr(), height.min(out.width()) * row_bytes);
    for first in (0..out.width()).step_by(height) {
        let rows = height.min(out.width() - first);
        let next = &data[(first + rows) * row_bytes..out.width().min(first + 2 * height) * row_bytes];
        let mut ahead = Trickle::new(next, steps, lanes);
        sums.fill(0.0);
        for span in 0..spans {
            let (at, blocks) = (span * format.span_bytes, (weights.cols / BLOCK_VALUES - 8 * span).min(8));
            let source = Source { data: &data[first * row_bytes..], rows, row_bytes, at, blocks };
            ahead = match format.unpack.filter(|_| rows == height) {
                Some(unpack) => unpack(level, source, panel, ahead),
                None => {
                    let room = (&mut scratch, cast_slice_mut(staged));
                    dispatch!(level, s => unpack_staged(s, (level, format), source, room, panel, ahead))
                }
            };
            // SAFETY: passed on from the caller.
            ahead = unsafe { pass(level, Pass { panel, inputs: starts, span, blocks }, sums, ahead) };
        }
        for (input, sums) in sums.chunks_exact(height).enumerate() {
            // SAFETY: the caller owns `out`.
            unsafe { out.columns(first, rows).write(input) }.copy_from_slice(&sums[..rows]);
        }
    }
}

/// The lanes, and `safe_run`.
fn shape<S: Simd>(_: S, max_code: usize) -> (usize, usize) {
    (S::LANES, safe_run::<S>(max_code))
}

/// Twice the lanes come with twice the registers.
const fn tile_inputs(lanes: usize) -> usize {
    if lanes == 16 { 6 } else { 4 }
}

fn sides<S: Simd>(panel: &mut [u8]) -> &mut [Columns<S>; 2] {
    from_bytes_mut(&mut panel[..size_of::<[Columns<S>; 2]>()])
}

fn unpack<D: HasColumns>(level: Level, source: Source, panel: &mut [u8], mut ahead: Trickle) -> Trickle {
    let blocks = if const { D::FORMAT.block_values() == BLOCK_VALUES } { source.blocks } else { 8 };
    dispatch!(level, s => {
        for (side, out) in sides(panel).iter_mut().enumerate() {
            let data = &source.data[side * source.rows / 2 * source.row_bytes + source.at..];
            let mut rows = Turner::new(s, data, [source.row_bytes, blocks * D::SPAN_BYTES / 8], ahead);
            D::columns(&mut rows, blocks, out);
            ahead = rows.ahead;
        }
        ahead
    })
}

/// Lanes past the last row get whatever an earlier row left.
#[inline(always)]
fn unpack_staged<S: Simd>(
    s: S,
    (level, Tiling { stage, half_scales, .. }): (Level, Tiling),
    Source { data, rows, row_bytes, at, blocks, .. }: Source,
    (scratch, staged): (&mut Scratch, &mut [Staged]),
    panel: &mut [u8],
    mut ahead: Trickle,
) -> Trickle {
    for (side, out) in sides(panel).iter_mut().enumerate() {
        let own = rows.saturating_sub(side * S::LANES).min(S::LANES);
        stage(level, data, [side * S::LANES * row_bytes + at, row_bytes], scratch, &mut staged[..own]);
        let mut rows = Turner::new(s, cast_slice(staged), [size_of::<Staged>(); 2], ahead);
        columns::of_staged(&mut rows, blocks, half_scales, out);
        ahead = rows.ahead;
    }
    ahead
}

/// One span of a panel and of the inputs.
#[derive(Clone, Copy)]
struct Pass<'a> {
    panel: &'a [u8],
    /// Each one's first span.
    inputs: &'a [*const Span],
    span: usize,
    blocks: usize,
}

/// Adds the products to each input's `sums`. `RUN` steps of four codes are accumulated between totals.
///
/// # Safety
/// Nobody writes the inputs during the call.
unsafe fn pass<const RUN: usize, const HALF_SCALES: bool>(
    level: Level,
    pass: Pass,
    sums: &mut [f32],
    ahead: Trickle,
) -> Trickle {
    // SAFETY: passed on from the caller.
    dispatch!(level, s => unsafe { pass_in_tiles::<_, RUN, HALF_SCALES>(s, pass, sums, ahead) })
}

#[inline(always)]
unsafe fn pass_in_tiles<S: Simd, const RUN: usize, const HALF_SCALES: bool>(
    s: S,
    pass: Pass,
    sums: &mut [f32],
    mut ahead: Trickle,
) -> Trickle {
    if const { !S::SHORT_SUMS && RUN < 4 } {
        unreachable!("sums in 32 bits never need a short run");
    }
    let sums: &mut [[S::Floats; 2]] = cast_slice_mut(sums);
    for (tile, sums) in sums.chunks_mut(tile_inputs(S::LANES)).enumerate() {
        unroll!(INPUTS in [1, 2, 3, 4, 5, 6] {
            if const { INPUTS <= tile_inputs(S::LANES) } && let Ok(sums) = sums.try_into() {
                // SAFETY: passed on from the caller.
                unsafe { add_tile::<S, RUN, HALF_SCALES, INPUTS>(s, pass, tile * tile_inputs(S::LANES), sums, &mut ahead) };
            }
        });
    }
    ahead
}

#[inline(always)]
unsafe fn add_tile<S: Simd, const RUN: usize, const HALF_SCALES: bool, const INPUTS: usize>(
    s: S,
    Pass { panel, inputs, span, blocks }: Pass,
    first: usize,
    sums: &mut [[S::Floats; 2]; INPUTS],
    ahead: &mut Trickle,
) {
    let sides: &[Columns<S>; 2] = from_bytes(&panel[..size_of::<[Columns<S>; 2]>()]);
    let mut x = [const { &Span::ZERO }; INPUTS];
    for (input, x) in inputs[first..first + INPUTS].iter().zip(&mut x) {
        // SAFETY: the input has this span, and nobody writes it.
        *x = unsafe { &*input.add(span) };
    }
    let mut own = *sums;
    for block in 0..blocks.min(8) {
        add_block::<S, RUN, HALF_SCALES, INPUTS>(s, sides, x, block, &mut own);
        ahead.after_products::<S>(INPUTS);
    }
    *sums = own;
}

#[inline(always)]
fn add_block<S: Simd, const RUN: usize, const HALF_SCALES: bool, const INPUTS: usize>(
    s: S,
    sides: &[Columns<S>; 2],
    x: [&Span; INPUTS],
    block: usize,
    sums: &mut [[S::Floats; 2]; INPUTS],
) {
    // Where it is not 0, a run is all that one scale covers.
    let start = s.splat_int(S::SUM_START);
    let (mut partials, mut totals) = ([[start; 2]; INPUTS], [[s.splat_int(0); 2]; INPUTS]);
    unroll!(STEP in [0, 1, 2, 3, 4, 5, 6, 7] {
        let (half, column) = (STEP / 4, 4 * block + STEP % 4);
        let codes = [sides[0].codes[block][STEP], sides[1].codes[block][STEP]];
        for input in 0..INPUTS {
            let four = s.splat_int(u32::from_ne_bytes(x[input].codes[half].as_chunks().0[column]));
            unroll!(SIDE in [0, 1] {
                let (partial, total) = (&mut partials[input][SIDE], &mut totals[input][SIDE]);
                let sum = s.accumulate(*partial, codes[SIDE], four);
                if const { (STEP + 1).is_multiple_of(RUN) } {
                    (*partial, *total) = (start, s.settle(s.add_ints(*total, s.total(sum))));
                } else {
                    *partial = s.settle(sum);
                }
            });
        }
        if const { STEP == 7 || HALF_SCALES && STEP == 3 } {
            let at = if HALF_SCALES { half } else { 0 };
            for input in 0..INPUTS {
                let x = x[input];
                let x_scale = s.splat(x.scales[block]);
                let x_sum = s.splat(if HALF_SCALES { x.half_sums[half][block] } else { x.sums[block] });
                unroll!(SIDE in [0, 1] {
                    let scaled = s.scale_sum(totals[input][SIDE], sides[SIDE].scales[at][block]);
                    let sum = s.fma(scaled, x_scale, sums[input][SIDE]);
                    sums[input][SIDE] = s.fma(sides[SIDE].offsets[at][block], x_sum, sum);
                    totals[input][SIDE] = s.splat_int(0);
                });
            }
        }
    });
}
