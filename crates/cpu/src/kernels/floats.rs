//! Float weights times F32 inputs. An output's bits do not depend on what is multiplied with it.

use esker_quant::Format;

use super::dots::{AHEAD_BYTES, STREAMS};
use super::{Product, Weights};
use crate::simd::{Level, Simd, dispatch, prefetch, unroll};

pub trait Element {
    const BYTES: usize;

    fn load<S: Simd>(s: S, bytes: &[u8]) -> S::Floats;
}

pub struct F32;
pub struct F16;
pub struct Bf16;

impl Element for F32 {
    const BYTES: usize = 4;

    #[inline(always)]
    fn load<S: Simd>(s: S, bytes: &[u8]) -> S::Floats {
        s.reinterpret(s.load_ints(bytes))
    }
}

impl Element for F16 {
    const BYTES: usize = 2;

    #[inline(always)]
    fn load<S: Simd>(s: S, bytes: &[u8]) -> S::Floats {
        s.load_halves(bytes)
    }
}

impl Element for Bf16 {
    const BYTES: usize = 2;

    #[inline(always)]
    fn load<S: Simd>(s: S, bytes: &[u8]) -> S::Floats {
        s.reinterpret(s.shift_left(s.widen_shorts(bytes), s.splat_int(16)))
    }
}

/// # Safety
/// `row` points to at least `col + LANES` elements.
#[inline(always)]
pub unsafe fn load<S: Simd, E: Element>(s: S, row: *const u8, col: usize) -> S::Floats {
    // SAFETY: promised by the caller.
    E::load(s, unsafe { std::slice::from_raw_parts(row.add(col * E::BYTES), S::LANES * E::BYTES) })
}

/// The most inputs whose sums with four rows fit sixteen registers.
pub const TILE_INPUTS: usize = 3;

/// Four rows dotted with each input. `PREFETCH` is for rows that come from RAM. `beside` is called for each vector of columns.
///
/// # Safety
/// Every pointer has `cols` elements, a multiple of `LANES`.
#[inline(always)]
pub unsafe fn tile<S: Simd, E: Element, const INPUTS: usize, const PREFETCH: bool>(
    s: S,
    rows: [*const u8; 4],
    x: [*const f32; INPUTS],
    cols: usize,
    mut beside: impl FnMut(),
) -> [[f32; 4]; INPUTS] {
    let mut sums = [[s.zero(); 4]; INPUTS];
    for col in (0..cols / S::LANES).map(|vector| vector * S::LANES) {
        beside();
        let mut values = [s.zero(); INPUTS];
        for input in 0..INPUTS {
            // SAFETY: within `cols`.
            values[input] = unsafe { load::<S, F32>(s, x[input].cast(), col) };
        }
        unroll!(ROW in [0, 1, 2, 3] {
            if PREFETCH {
                prefetch(rows[ROW].wrapping_add(col * E::BYTES + AHEAD_BYTES));
            }
            // SAFETY: within `cols`.
            let weights = unsafe { load::<S, E>(s, rows[ROW], col) };
            for input in 0..INPUTS {
                sums[input][ROW] = s.fma(weights, values[input], sums[input][ROW]);
            }
        });
    }
    let mut out = [[0.0; 4]; INPUTS];
    for input in 0..INPUTS {
        out[input] = s.sums(sums[input]);
    }
    out
}

/// F8_E4M3 is widened a few rows at a time, into `unpacked`.
///
/// # Safety
/// As for `Product::run`, whose checks have passed.
pub unsafe fn multiply(level: Level, product: Product<'_>, unpacked: &mut [u8]) {
    let Product { weights, first_row, inputs, out } = product;
    // SAFETY: passed on from the caller; decoded rows have the shape of those that they came from.
    unsafe {
        match weights.format {
            Format::F32 => dispatch!(level, s => rows::<_, F32>(s, product)),
            Format::F16 => dispatch!(level, s => rows::<_, F16>(s, product)),
            Format::BF16 => dispatch!(level, s => rows::<_, Bf16>(s, product)),
            format => {
                for first in (0..out.width()).step_by(STREAMS) {
                    let rows = STREAMS.min(out.width() - first);
                    let data = &mut unpacked[..rows * weights.cols * F32::BYTES];
                    let blocks = weights.bytes_of(first_row + first..first_row + first + rows);
                    esker_quant::decode(format, blocks, bytemuck::cast_slice_mut(data));
                    let weights = Weights { format: Format::F32, rows, cols: weights.cols, data };
                    multiply(level, Product { weights, first_row: 0, inputs, out: out.columns(first, rows) }, &mut []);
                }
            }
        }
    }
}

/// Inputs that pass over all rows together, while they stay in the second-level cache.
const INPUT_BLOCK: usize = 8 * TILE_INPUTS;

#[inline(always)]
unsafe fn rows<S: Simd, E: Element>(s: S, Product { weights, first_row, inputs, out }: Product<'_>) {
    let run = out.width().div_ceil(STREAMS);
    for block in (0..inputs.len()).step_by(INPUT_BLOCK) {
        let end = inputs.len().min(block + INPUT_BLOCK);
        for row in 0..run {
            let picks = [0, 1, 2, 3].map(|stream| (stream * run + row).min(out.width() - 1));
            let rows = picks.map(|row| weights.data[(first_row + row) * weights.cols * E::BYTES..].as_ptr());
            // SAFETY: the caller owns `out`.
            let store = |input, sums: [f32; 4]| (0..4).for_each(|at| unsafe { out.write(input)[picks[at]] = sums[at] });
            for first in (block..end).step_by(TILE_INPUTS) {
                // SAFETY: rows and inputs have `cols` values.
                unsafe {
                    if first + 1 == end {
                        store(first, tile::<S, E, 1, true>(s, rows, [inputs.floats(first)], weights.cols, || {})[0]);
                    } else {
                        let x = [0, 1, 2].map(|input| inputs.floats((first + input).min(end - 1)));
                        let sums = tile::<S, E, TILE_INPUTS, false>(s, rows, x, weights.cols, || {});
                        (first..end).zip(sums).for_each(|(input, sums)| store(input, sums));
                    }
                }
            }
        }
    }
}
