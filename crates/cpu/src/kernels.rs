//! What one thread does with one piece of a step.

mod activations;
mod ahead;
pub mod attention;
pub mod delta_net;
mod dots;
mod floats;
pub mod kv;
pub mod lanes;
#[cfg(target_arch = "x86_64")]
mod nibbles;
#[cfg(target_arch = "x86_64")]
mod pairs;
mod passes;
pub mod prepared;
mod spans;
#[cfg(test)]
mod tests;
mod tiles;
pub mod vector;

use std::ops::Range;

pub use activations::{Inputs, Operand, Span, spans_in};
use esker_device::DECODE_ROWS;
use esker_model::{Matrix, MatrixStack};
use esker_quant::Format;

use self::tiles::Tiling;
use crate::formats::columns::with_columns;
use crate::formats::{has_book, with_decoder};
#[cfg(target_arch = "x86_64")]
use crate::formats::{nibbles::with_nibbles, pairs::with_pairs};
use crate::memory::Grid;
use crate::simd::Level;

/// The longest row of weights that the scratch memory allows.
pub const MAX_COLS: usize = 1 << 16;
/// Of a product: enough to make unpacking a panel cheap, and few enough that their spans stay in a core's caches.
pub const MOST_INPUTS: usize = 256;
/// Enough for a few such rows as floats, or for a decode step's inputs as the nibbles take them.
pub const UNPACKED_BYTES: usize = 48 * MAX_COLS;

/// A matrix, borrowed.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    pub format: Format,
    pub rows: usize,
    pub cols: usize,
    pub data: &'a [u8],
}

impl<'a> Weights<'a> {
    pub fn of(matrix: &'a Matrix) -> Self {
        Weights { format: matrix.format, rows: matrix.rows, cols: matrix.cols, data: &matrix.data }
    }

    /// `data` as a matrix of the stack's shape.
    pub fn like(stack: &MatrixStack, data: &'a [u8]) -> Self {
        Weights { format: stack.format, rows: stack.rows, cols: stack.cols, data }
    }

    #[inline(always)]
    pub fn row_bytes(&self) -> usize {
        self.format.row_bytes(self.cols)
    }

    pub fn bytes_of(&self, rows: Range<usize>) -> &'a [u8] {
        &self.data[rows.start * self.row_bytes()..rows.end * self.row_bytes()]
    }
}

/// Some rows of a matrix times some inputs.
#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub weights: Weights<'a>,
    pub first_row: usize,
    pub inputs: Inputs<'a>,
    /// A row for each input, and a column for each row of weights.
    pub out: Grid<'a, f32>,
}

/// What decides between the kernels for several inputs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Regime {
    /// Each input gets the bits that it would get alone, up to `DECODE_ROWS` of them.
    Decode,
    Prompt,
}

impl Regime {
    pub fn of(rows: usize) -> Regime {
        if rows <= DECODE_ROWS { Regime::Decode } else { Regime::Prompt }
    }

    /// Whether the weights are unpacked into tiles.
    pub fn is_tiled(self, level: Level, format: Format, inputs: usize) -> bool {
        inputs > if self == Regime::Decode { DECODE_ROWS } else { most_untiled(level, format) }
    }
}

/// Up to so many inputs, dot products cost less than turning a panel.
fn most_untiled(level: Level, format: Format) -> usize {
    #[cfg(target_arch = "x86_64")]
    if level.vbmi().is_some() {
        /// Measured on Q4_K's and Q5_K's experts.
        const MOST_PAIRED: usize = 5;
        with_nibbles!(format, _Format => return DECODE_ROWS, ());
        with_pairs!(format, _Format => return MOST_PAIRED, ());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = level;
    with_columns!(format, _Format => 2, if has_book(format) { 4 } else { 8 })
}

impl Product<'_> {
    /// `unpacked` is scratch of `UNPACKED_BYTES`, aligned to a cache line.
    ///
    /// # Safety
    /// Nobody writes the inputs or uses `out` during the call.
    pub unsafe fn run(self, level: Level, regime: Regime, unpacked: &mut [u8]) {
        let Product { weights, first_row, inputs, out } = self;
        // The kernels read through pointers on the strength of these.
        assert!(first_row + out.width() <= weights.rows && weights.rows * weights.row_bytes() <= weights.data.len());
        assert!(inputs.len() == out.height() && inputs.cols() >= weights.cols && weights.cols.is_multiple_of(16));
        if inputs.len() == 0 || out.width() == 0 {
            return;
        }
        let is_tiled = regime.is_tiled(level, weights.format, inputs.len());
        #[cfg(target_arch = "x86_64")]
        if let Some(v) = level.vbmi() {
            // SAFETY: the shapes were checked above, and the caller rules out races.
            with_nibbles!(weights.format, Format => return unsafe {
                if is_tiled {
                    tiles::multiply(level, Tiling::of_nibbles::<Format>(), self, unpacked)
                } else {
                    nibbles::multiply::<Format>(v, self, unpacked)
                }
            }, ());
            if !is_tiled {
                // SAFETY: as above.
                with_pairs!(weights.format, Format => return unsafe { pairs::multiply::<Format>(v, self, unpacked) }, ());
            }
        }
        if is_tiled {
            // SAFETY: as above.
            with_columns!(weights.format, Format => return unsafe {
                tiles::multiply(level, Tiling::packed::<Format>(), self, unpacked)
            }, ());
        }
        // SAFETY: as above.
        unsafe {
            with_decoder!(
                weights.format,
                Format => match inputs.len() {
                    1 => dots::multiply_one::<Format>(level, self),
                    _ if is_tiled => tiles::multiply(level, Tiling::staged::<Format>(), self, unpacked),
                    _ => dots::multiply_few::<Format>(level, self),
                },
                floats::multiply(level, self, unpacked)
            )
        }
    }
}
