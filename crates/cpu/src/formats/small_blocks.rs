//! Formats with blocks of 32 to 128 values.

use esker_quant::{Format, books};

use super::{Blocks, Codes, Decoder, Scales};
use crate::simd::Simd;

/// `d q:32`
pub struct Q8_0;

impl Decoder for Q8_0 {
    const FORMAT: Format = Format::Q8_0;
    const MAX_CODE: usize = 255;
    const CENTRE: u8 = 128;

    #[inline(always)]
    fn scales<S: Simd>(b: Blocks<'_, S>, _: usize) -> Scales<S> {
        b.centred(b.halves(|block| 34 * block), Self::CENTRE)
    }

    #[inline(always)]
    fn codes<S: Simd>(c: Codes<'_, S>) -> S::Ints {
        c.s.xor(c.bytes(|block| 34 * block + 2 + 16 * c.half), c.s.splat_byte(128))
    }
}

/// `d q:16`
pub struct Q4_0;

impl Decoder for Q4_0 {
    const FORMAT: Format = Format::Q4_0;
    const MAX_CODE: usize = 15;
    const CENTRE: u8 = 8;

    #[inline(always)]
    fn scales<S: Simd>(b: Blocks<'_, S>, _: usize) -> Scales<S> {
        b.centred(b.halves(|block| 18 * block), Self::CENTRE)
    }

    #[inline(always)]
    fn codes<S: Simd>(c: Codes<'_, S>) -> S::Ints {
        c.nibbles(|block| 18 * block + 2)
    }
}

/// `d m q:16`
pub struct Q4_1;

impl Decoder for Q4_1 {
    const FORMAT: Format = Format::Q4_1;
    const MAX_CODE: usize = 15;

    #[inline(always)]
    fn scales<S: Simd>(b: Blocks<'_, S>, _: usize) -> Scales<S> {
        Scales { scale: b.halves(|block| 20 * block), offset: b.halves(|block| 20 * block + 2) }
    }

    #[inline(always)]
    fn codes<S: Simd>(c: Codes<'_, S>) -> S::Ints {
        c.nibbles(|block| 20 * block + 4)
    }
}

/// For blocks of `size` bytes that end in `h:4 q:16`.
#[inline(always)]
fn five_bits<S: Simd>(c: Codes<'_, S>, size: usize) -> S::Ints {
    let flags = c.each_group(c.bytes(|block| size * (block + 1) - 20), |_, group| group);
    let sixteens = c.s.byte_where(16, flags, c.own_bits());
    c.s.add_bytes(c.nibbles(|block| size * (block + 1) - 16), sixteens)
}

/// `d h:4 q:16`
pub struct Q5_0;

impl Decoder for Q5_0 {
    const FORMAT: Format = Format::Q5_0;
    const MAX_CODE: usize = 31;
    const CENTRE: u8 = 16;

    #[inline(always)]
    fn scales<S: Simd>(b: Blocks<'_, S>, _: usize) -> Scales<S> {
        b.centred(b.halves(|block| 22 * block), Self::CENTRE)
    }

    #[inline(always)]
    fn codes<S: Simd>(c: Codes<'_, S>) -> S::Ints {
        five_bits(c, 22)
    }
}

/// `d m h:4 q:16`
pub struct Q5_1;

impl Decoder for Q5_1 {
    const FORMAT: Format = Format::Q5_1;
    const MAX_CODE: usize = 31;

    #[inline(always)]
    fn scales<S: Simd>(b: Blocks<'_, S>, _: usize) -> Scales<S> {
        Scales { scale: b.halves(|block| 24 * block), offset: b.halves(|block| 24 * block + 2) }
    }

    #[inline(always)]
    fn codes<S: Simd>(c: Codes<'_, S>) -> S::Ints {
        five_bits(c, 24)
    }
}

/// `d q:16` for 128 values, a sign for each.
pub struct Q1_0;

impl Decoder for Q1_0 {
    const FORMAT: Format = Format::Q1_0;
    const MAX_CODE: usize = 2;
    const CENTRE: u8 = 1;

    #[inline(always)]
    fn scales<S: Simd>(b: Blocks<'_, S>, _: usize) -> Scales<S> {
        b.centred(b.halves(|block| 18 * (block / 4)), Self::CENTRE)
    }

    #[inline(always)]
    fn codes<S: Simd>(c: Codes<'_, S>) -> S::Ints {
        let signs = c.each_group(c.bytes(|block| 18 * (block / 4) + 2), |block, group| 4 * (block % 4) + group);
        c.s.byte_where(2, signs, c.own_bits())
    }
}

/// `d q:16` for 64 values, four consecutive ones in a byte.
pub struct Q2_0;

impl Decoder for Q2_0 {
    const FORMAT: Format = Format::Q2_0;
    const MAX_CODE: usize = 3;
    const CENTRE: u8 = 1;

    #[inline(always)]
    fn scales<S: Simd>(b: Blocks<'_, S>, _: usize) -> Scales<S> {
        b.centred(b.halves(|block| 18 * (block / 2)), Self::CENTRE)
    }

    #[inline(always)]
    fn codes<S: Simd>(c: Codes<'_, S>) -> S::Ints {
        let s = c.s;
        // Lane j takes field j of each of the half's four bytes; a 4 × 4 transposition then puts them in order.
        // The bytes come reversed, or the compiler would pick whole lanes, with an instruction that AMD's run slowly.
        let four_bytes = c.each_lane(|block, _| 0x0001_0203 + 0x0404_0404 * (2 * (block % 2) + c.half));
        let repeated = s.lookup(c.bytes(|block| 18 * (block / 2) + 2), four_bytes);
        let fields = s.and(s.shift_right(repeated, c.each_lane(|_, lane| 2 * lane)), s.splat_byte(3));
        s.lookup(fields, c.each_lane(|_, lane| 0x0f0b_0703 - 0x0101_0101 * lane))
    }
}

/// `d q:16`
pub struct IQ4_NL;

impl Decoder for IQ4_NL {
    const FORMAT: Format = Format::IQ4_NL;
    const MAX_CODE: usize = 240;
    const CENTRE: u8 = 127;

    #[inline(always)]
    fn scales<S: Simd>(b: Blocks<'_, S>, _: usize) -> Scales<S> {
        b.centred(b.halves(|block| 18 * block), Self::CENTRE)
    }

    #[inline(always)]
    fn codes<S: Simd>(c: Codes<'_, S>) -> S::Ints {
        c.levels(&books::IQ4_NL, c.nibbles(|block| 18 * block + 2), 127)
    }
}

/// `e:1 q:16`
pub struct MXFP4;

impl Decoder for MXFP4 {
    const FORMAT: Format = Format::MXFP4;
    const MAX_CODE: usize = 24;
    const CENTRE: u8 = 12;

    #[inline(always)]
    fn scales<S: Simd>(b: Blocks<'_, S>, _: usize) -> Scales<S> {
        let s = b.s;
        let power = s.reinterpret(s.shift_left(s.ints(|block| b.span[17 * block].into()), s.splat_int(23)));
        b.centred(s.mul(power, s.splat(0.5)), Self::CENTRE)
    }

    #[inline(always)]
    fn codes<S: Simd>(c: Codes<'_, S>) -> S::Ints {
        c.levels(&books::FP4_DOUBLED, c.nibbles(|block| 17 * block + 1), 12)
    }
}

/// `e:4 q:32` for 64 values. Each 16 have a scale and eight bytes, whose low nibbles come first.
pub struct NVFP4;

impl Decoder for NVFP4 {
    const FORMAT: Format = Format::NVFP4;
    const MAX_CODE: usize = 24;
    const CENTRE: u8 = 12;
    const HALF_SCALES: bool = true;

    #[inline(always)]
    fn scales<S: Simd>(b: Blocks<'_, S>, half: usize) -> Scales<S> {
        /// An E4M3's seven bits as an F16, which is then 2⁸ times too small. The byte 127 counts as 0.
        static HALVES: [u16; 256] = {
            let (mut halves, mut byte) = ([0; 256], 0);
            while byte < 256 {
                halves[byte] = if byte == 127 { 0 } else { (byte as u16 & 127) << 7 };
                byte += 1;
            }
            halves
        };
        let s = b.s;
        let small = s.halves(|block| HALVES[usize::from(b.span[36 * (block / 2) + 2 * (block % 2) + half])]);
        b.centred(s.mul(small, s.splat(128.0)), Self::CENTRE)
    }

    #[inline(always)]
    fn codes<S: Simd>(c: Codes<'_, S>) -> S::Ints {
        let s = c.s;
        let eight_bytes = c.each_lane(|_, lane| 0x0302_0100 + 0x0404_0404 * (2 * c.half + lane % 2));
        let twice = s.lookup(c.bytes(|block| 36 * (block / 2) + 4 + 16 * (block % 2)), eight_bytes);
        let nibbles = s.and(s.shift_right(twice, c.each_lane(|_, lane| 4 * (lane / 2))), s.splat_byte(15));
        c.levels(&books::FP4_DOUBLED, nibbles, Self::CENTRE)
    }
}
