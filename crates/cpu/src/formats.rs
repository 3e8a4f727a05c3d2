//! One decoder for each block format, feeding the kernels that all formats share.
//!
//! A row is read in spans of 256 values: eight blocks of 32, each in two halves of 16. Every format comes down to
//! `value = scale · code + offset`, with unsigned byte codes, and one scale and offset for each block or half.

#![allow(non_camel_case_types, clippy::upper_case_acronyms, reason = "formats keep the names that GGUF gives them")]

mod books;
pub mod columns;
mod fields;
mod k_quants;
#[cfg(target_arch = "x86_64")]
pub mod nibbles;
#[cfg(target_arch = "x86_64")]
pub mod pairs;
mod small_blocks;
mod ternary;

pub use books::*;
use esker_quant::Format;
pub use fields::{Blocks, BookRows, Codes, Rows, WorkedRows};
pub use k_quants::*;
pub use small_blocks::*;
pub use ternary::*;

use crate::simd::Simd;

pub const SPAN_VALUES: usize = 256;
pub const BLOCK_VALUES: usize = 32;
/// The bytes of a span in the widest format, Q8_0.
pub const MAX_SPAN_BYTES: usize = 272;

/// One lane for each block of a span.
#[derive(Clone, Copy)]
pub struct Scales<S: Simd> {
    pub scale: S::Floats,
    pub offset: S::Floats,
}

pub trait Decoder {
    const FORMAT: Format;
    const SPAN_BYTES: usize = Self::FORMAT.row_bytes(SPAN_VALUES);
    const MAX_CODE: usize;
    /// The code that stands for 0, so that `offset = −scale · CENTRE`. It is 0 where the offsets are stored.
    const CENTRE: u8 = if Self::HAS_BOOK { (Self::MAX_CODE / 2) as u8 } else { 0 };
    /// Whether a block's halves have scales of their own.
    const HALF_SCALES: bool = false;
    const HAS_BOOK: bool = !Self::MAGNITUDES.is_empty();
    /// With a book: every distance of a code from the centre, which is half of `MAX_CODE`.
    const MAGNITUDES: &[u8] = &[];

    /// `S` has eight lanes. `half` is 0 unless the format has `HALF_SCALES`.
    fn scales<S: Simd>(blocks: Blocks<'_, S>, half: usize) -> Scales<S>;

    /// `S` has eight lanes.
    #[inline(always)]
    fn book_rows<S: Simd>(_blocks: Blocks<'_, S>, _rows: &mut BookRows) {}

    /// The 16 codes of one half of a block in each quad.
    fn codes<S: Simd>(codes: Codes<'_, S>) -> S::Ints;
}

/// Evaluates `$tuned` with `$decoder` as the format's decoder, or `$otherwise` for floats. No quantised format may go
/// without one, since a card sends its inputs only as 8-bit blocks.
macro_rules! with_decoder {
    ($format:expr, $decoder:ident => $tuned:expr, $otherwise:expr) => {
        $crate::formats::with_decoder!(@match $format, $decoder, $tuned,
            esker_quant::Format::F32 | esker_quant::Format::F16 | esker_quant::Format::BF16
                | esker_quant::Format::F8_E4M3 => $otherwise,
            Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q1_0 Q2_0 IQ4_NL MXFP4 NVFP4 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_XS TQ1_0 TQ2_0
            IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S)
    };
    (@match $format:expr, $decoder:ident, $tuned:expr, $others:pat => $otherwise:expr, $($name:ident)*) => {
        match $format {
            $(esker_quant::Format::$name => {
                type $decoder = $crate::formats::$name;
                $tuned
            })*
            $others => $otherwise,
        }
    };
}
pub(crate) use with_decoder;

pub fn has_book(format: Format) -> bool {
    with_decoder!(format, D => D::HAS_BOOK, false)
}
