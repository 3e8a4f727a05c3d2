//! Formats with 256 values of −1, 0 or 1 under one F16 factor.

use esker_quant::Format;

use super::{Blocks, Codes, Decoder, Scales};
use crate::simd::Simd;

/// `q:64 d`
pub struct TQ2_0;

impl Decoder for TQ2_0 {
    const FORMAT: Format = Format::TQ2_0;
    const MAX_CODE: usize = 3;
    const CENTRE: u8 = 1;

    #[inline(always)]
    fn scales<S: Simd>(b: Blocks<'_, S>, _: usize) -> Scales<S> {
        b.centred(b.halves(|_| 64), Self::CENTRE)
    }

    #[inline(always)]
    fn codes<S: Simd>(c: Codes<'_, S>) -> S::Ints {
        c.two_bits(0, 0)
    }
}

/// `q:52 d`. A byte is a fraction of 256, whose digits in base 3 are the codes. The first 32 bytes have five blocks, the
/// next 16 five halves, and the last four one half.
pub struct TQ1_0;

impl Decoder for TQ1_0 {
    const FORMAT: Format = Format::TQ1_0;
    const MAX_CODE: usize = 2;
    const CENTRE: u8 = 1;

    #[inline(always)]
    fn scales<S: Simd>(b: Blocks<'_, S>, _: usize) -> Scales<S> {
        b.centred(b.halves(|_| 52), Self::CENTRE)
    }

    #[inline(always)]
    fn codes<S: Simd>(c: Codes<'_, S>) -> S::Ints {
        let s = c.s;
        let is_last = |block: usize| 2 * block + c.half == 15;
        let mut bytes = c.bytes(|block| match block {
            ..5 => 16 * c.half,
            _ => 32 + 4 * usize::from(is_last(block)),
        });
        if is_last(c.first_block + S::QUADS - 1) {
            let word = |block, lane| if is_last(block) { 3 } else { lane };
            bytes = s.lookup(bytes, c.each_lane(|block, lane| 0x0302_0100 + 0x0404_0404 * word(block, lane)));
        }
        let powers = c.each_lane(
            #[inline(always)]
            |block, lane| {
                let digit = match block {
                    ..5 => block,
                    _ if is_last(block) => lane,
                    _ => 2 * (block - 5) + c.half,
                };
                0x0001_0001 * [1, 3, 9, 27, 81][digit]
            },
        );
        let even = s.shift_right(digits(s, bytes, powers), s.splat_int(8));
        s.or(even, digits(s, s.shift_right(bytes, s.splat_int(8)), powers))
    }
}

/// In each odd byte, the first digit of the byte before it times its power of 3.
#[inline(always)]
fn digits<S: Simd>(s: S, bytes: S::Ints, powers: S::Ints) -> S::Ints {
    let fractions = s.and(s.mul_shorts(bytes, powers), s.splat_int(0x00ff_00ff));
    s.and(s.mul_shorts(fractions, s.splat_int(0x0003_0003)), s.splat_int(0xff00_ff00))
}
