//! Q4_K and Q5_K once more, for processors with `Vbmi`. Two blocks share 32 bytes, one in their low nibbles and one in
//! their high ones.
//!
//! A span becomes four vectors in which lanes 2 b and 2 b + 1 have only values of block b. So it comes down to one sum in
//! each lane, with one scale. The vectors have these eights of an even block, and of an odd one: 0 and 1, 1 and 0, 2 and 3,
//! 3 and 2.

use std::arch::x86_64::{__m512, __m512i};

use bytemuck::{Pod, pod_read_unaligned};

use super::{Decoder, Q4_K, Q5_K};
use crate::simd::{Simd, Vbmi, table, unroll};

pub trait HasPairs: Decoder {
    /// An odd block's codes are so many times too large.
    const ODD_EXCESS: f32;
    /// Half-way to its codes, as a span is prepared.
    type Packed: Pod;

    fn pack(v: Vbmi, span: &[u8]) -> Self::Packed;

    fn unpack(v: Vbmi, packed: Self::Packed) -> [__m512i; 4];
}

/// As `with_decoder!`, for the formats that have pairs.
macro_rules! with_pairs {
    ($format:expr, $decoder:ident => $tuned:expr, $otherwise:expr) => {
        $crate::formats::with_decoder!(@match $format, $decoder, $tuned, _ => $otherwise, Q4_K Q5_K)
    };
}
pub(crate) use with_pairs;

/// The 6-bit scales and minimums of up to four spans, a byte each.
#[derive(Clone, Copy)]
pub struct Headers(__m512i);

impl Headers {
    /// Quad q is for `spans[q]`, and has four scales, their minimums, and the same for the later four.
    #[inline(always)]
    pub fn of(v: Vbmi, spans: &[&[u8]]) -> Self {
        let s = v.wide();
        let words = s.quads(
            #[inline(always)]
            |quad| &spans[quad % spans.len()].as_chunks().0[0],
        );
        let low = s.lookup(words, table!([u8; 64], at => [4, 8, 12, 12][at / 4 % 4] + at % 4));
        let low = s.shift_right(low, table!([u32; 16], lane => lane % 4 / 3 * 4));
        let high = s.shift_right(s.lookup(words, table!([u8; 64], at => 4 + at % 8)), s.splat_int(2));
        let low = s.and(low, table!([u8; 64], at => [63, 15][at / 8 % 2]));
        Self(s.or(low, s.and(high, table!([u8; 64], at => at / 8 % 2 * 48))))
    }

    /// Each block's scale, and then what is taken off its values. `span` is the one of this `quad`.
    #[inline(always)]
    pub fn factors(self, v: Vbmi, quad: usize, span: &[u8]) -> __m512 {
        let s = v.wide();
        let places = s.ints(|lane| (16 * quad + lane / 8 * 8 + lane % 2 * 4 + lane / 2 % 4) as u32);
        let fields = v.bytes_where(u64::MAX / 15, self.0, places, s.splat_int(0));
        s.mul(s.convert(fields), v.splat_two_halves(pod_read_unaligned(&span[..4])))
    }
}

/// Each pair's first 16 bytes, and its last ones.
#[inline(always)]
fn halves(v: Vbmi, nibbles: &[u8]) -> [__m512i; 2] {
    v.wide().even_and_odd_quads(v.load(&nibbles[..64]), v.load(&nibbles[64..128]))
}

impl HasPairs for Q4_K {
    const ODD_EXCESS: f32 = 16.0;
    type Packed = [__m512i; 2];

    #[inline(always)]
    fn pack(v: Vbmi, span: &[u8]) -> Self::Packed {
        halves(v, &span[16..])
    }

    #[inline(always)]
    fn unpack(v: Vbmi, [first, last]: Self::Packed) -> [__m512i; 4] {
        let (s, own) = (v.wide(), table!([u8; 64], at => [0x0f, 0xf0][at / 8 % 2]));
        [s.and(first, own), s.and(v.swap_eights(first), own), s.and(last, own), s.and(v.swap_eights(last), own)]
    }
}

impl HasPairs for Q5_K {
    const ODD_EXCESS: f32 = 1.0;
    type Packed = [__m512i; 4];

    #[inline(always)]
    fn pack(v: Vbmi, span: &[u8]) -> Self::Packed {
        // The second vector of each half is made with its eights in the file's order, and so for the other blocks.
        const NIBBLES: [__m512i; 2] = [
            table!([u64; 8], block => 0x0102_0408_0000_0000u64 << (block % 2 * 4)),
            table!([u64; 8], block => 0x0102_0408_0000_0000u64 << (4 - block % 2 * 4)),
        ];
        const FIFTHS: [__m512i; 2] =
            [table!([u64; 8], block => 1u64 << (24 + block)), table!([u64; 8], block => 1u64 << (24 + (block ^ 1)))];
        let (s, low) = (v.wide(), halves(v, &span[48..]));
        let mut codes = [low[0]; 4];
        unroll!(PART in [0, 1, 2, 3] {
            let high = v.splat_quad(span[16 + PART / 2 * 16..].as_chunks().0[0]);
            let own = s.or(v.parities_by(low[PART / 2], NIBBLES[PART % 2]), v.parities_by(high, FIFTHS[PART % 2]));
            codes[PART] = if PART.is_multiple_of(2) { own } else { v.swap_eights(own) };
        });
        codes
    }

    #[inline(always)]
    fn unpack(_: Vbmi, codes: Self::Packed) -> [__m512i; 4] {
        codes
    }
}
