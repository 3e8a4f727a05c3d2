//! Quantised weights times several inputs.
//!
//! A span of a panel of `2 LANES` rows is decoded once and turned on its side, so that a vector holds four codes from each
//! of `LANES` rows. While it lies in the first-level cache, the inputs pass over it a few at a time, with no sums across
//! lanes and no trace of the format. The next panel's weights trickle in from RAM all the while.

use bytemuck::{cast_slice, cast_slice_mut, from_bytes_mut};

use super::passes::{self, Pass};
use super::spans::{Scratch, Stage, Staged, stage};
use super::{MOST_INPUTS, Product, spans_in};
use crate::formats::columns::{self, Columns, HasColumns, MAX_LANES, Turner};
use crate::formats::{BLOCK_VALUES, Decoder, SPAN_VALUES};
use crate::simd::{Level, Simd, Trickle, dispatch, prefetch_bytes};

/// For a span of a panel.
const PANEL_BYTES: usize = 2 * MAX_LANES * size_of::<Staged>();

/// A span of a panel of the weights.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    /// From the panel's first row on.
    pub data: &'a [u8],
    rows: usize,
    pub row_bytes: usize,
    pub at: usize,
    blocks: usize,
}

/// Where a span of a panel goes, and room for one side of it on the way there.
pub struct Panel<'a> {
    pub columns: &'a mut [u8],
    pub staged: &'a mut [u8],
}

pub type Unpack = fn(Level, &Source, &mut Panel, Trickle) -> Trickle;

/// What the tiles know of a format.
#[derive(Clone, Copy)]
pub struct Tiling {
    span_bytes: usize,
    max_code: usize,
    centre: u8,
    half_scales: bool,
    stage: Stage,
    /// The shorter way, for whole panels.
    unpack: Option<Unpack>,
    /// What unpacking turns of a row's span.
    turned_bytes: usize,
}

impl Tiling {
    pub fn packed<D: HasColumns>() -> Self {
        Self { unpack: Some(unpack::<D>), turned_bytes: D::SPAN_BYTES, ..Self::staged::<D>() }
    }

    #[cfg(target_arch = "x86_64")]
    pub fn of_nibbles<D: crate::formats::nibbles::HasNibbles>() -> Self {
        let staged = Self::staged::<D>();
        Self {
            unpack: Some(super::nibbles::unpack::<D>),
            turned_bytes: staged.turned_bytes - SPAN_VALUES / 2,
            ..staged
        }
    }

    pub fn staged<D: Decoder>() -> Self {
        Self {
            span_bytes: D::SPAN_BYTES,
            max_code: D::MAX_CODE,
            centre: D::CENTRE,
            half_scales: D::HALF_SCALES,
            stage: stage::<D>,
            unpack: None,
            turned_bytes: SPAN_VALUES + (32 << usize::from(D::HALF_SCALES) << usize::from(D::CENTRE == 0)),
        }
    }
}

/// # Safety
/// As for `Product::run`, whose checks have passed.
pub unsafe fn multiply(level: Level, format: Tiling, product: Product<'_>, unpacked: &mut [u8]) {
    let Product { weights, first_row, inputs, out } = product;
    let (lanes, pass) = passes::choose(level, format.max_code, format.half_scales, format.centre);
    let (height, row_bytes, spans) = (2 * lanes, weights.row_bytes(), spans_in(weights.cols));
    let (columns, rest) = unpacked.split_at_mut(PANEL_BYTES);
    let (staged, rest) = rest.split_at_mut(size_of::<[Staged; MAX_LANES]>());
    // Made once. A kernel that copied it just after it was written would wait for all earlier work to finish.
    let mut panel = Panel { columns, staged };
    let sums: &mut [f32] = cast_slice_mut(&mut rest[..4 * height * inputs.len()]);
    let turned_bytes = format.turned_bytes * weights.cols / SPAN_VALUES;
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
        for span in 0..spans {
            let (at, blocks) = (span * format.span_bytes, (weights.cols / BLOCK_VALUES - 8 * span).min(8));
            let source = Source { data: &data[first * row_bytes..], rows, row_bytes, at, blocks };
            ahead = match format.unpack.filter(|_| rows == height) {
                Some(unpack) => unpack(level, &source, &mut panel, ahead),
                None => {
                    let room = (&mut scratch, cast_slice_mut(panel.staged));
                    dispatch!(level, s => unpack_staged(s, (level, format), source, room, panel.columns, ahead))
                }
            };
            let out = (span + 1 == spans && rows == height).then(|| out.columns(first, rows));
            let own = Pass { panel: panel.columns, inputs: starts, span, blocks, centre: format.centre, out };
            // SAFETY: passed on from the caller.
            ahead = unsafe { pass(level, &own, sums, ahead) };
        }
        for (input, sums) in sums.chunks_exact(height).enumerate().take_while(|_| rows < height) {
            // SAFETY: the caller owns `out`.
            unsafe { out.columns(first, rows).write(input) }.copy_from_slice(&sums[..rows]);
        }
    }
}

pub fn sides<S: Simd>(panel: &mut [u8]) -> &mut [Columns<S>; 2] {
    from_bytes_mut(&mut panel[..size_of::<[Columns<S>; 2]>()])
}

fn unpack<D: HasColumns>(level: Level, source: &Source, panel: &mut Panel, mut ahead: Trickle) -> Trickle {
    let blocks = if const { D::FORMAT.block_values() == BLOCK_VALUES } { source.blocks } else { 8 };
    dispatch!(level, s => {
        for (side, out) in sides(panel.columns).iter_mut().enumerate() {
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
    (level, Tiling { stage, half_scales, centre, .. }): (Level, Tiling),
    Source { data, rows, row_bytes, at, blocks, .. }: Source,
    (scratch, staged): (&mut Scratch, &mut [Staged]),
    panel: &mut [u8],
    mut ahead: Trickle,
) -> Trickle {
    for (side, out) in sides(panel).iter_mut().enumerate() {
        let own = rows.saturating_sub(side * S::LANES).min(S::LANES);
        stage(level, data, [side * S::LANES * row_bytes + at, row_bytes], scratch, &mut staged[..own]);
        let mut rows = Turner::new(s, cast_slice(staged), [size_of::<Staged>(); 2], ahead);
        columns::of_staged(&mut rows, blocks, [half_scales, centre == 0], out);
        ahead = rows.ahead;
    }
    ahead
}
