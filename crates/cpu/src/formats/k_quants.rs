//! Formats with 256 values under one F16 factor, and small integer scales within.

use esker_quant::{Format, books};

use super::{Blocks, Codes, Decoder, Scales};
use crate::simd::Simd;

/// `c:16 q:64 d m`
pub struct Q2_K;

impl Decoder for Q2_K {
    const FORMAT: Format = Format::Q2_K;
    const MAX_CODE: usize = 3;
    const HALF_SCALES: bool = true;

    #[inline(always)]
    fn scales<S: Simd>(b: Blocks<'_, S>, half: usize) -> Scales<S> {
        let s = b.s;
        let scale = s.convert(b.bits(0, |block| 16 * block + 8 * half, 4));
        let minimum = s.convert(b.bits(0, |block| 16 * block + 8 * half + 4, 4));
        Scales { scale: s.mul(b.halves(|_| 80), scale), offset: s.mul(s.sub(s.zero(), b.halves(|_| 82)), minimum) }
    }

    #[inline(always)]
    fn codes<S: Simd>(c: Codes<'_, S>) -> S::Ints {
        c.two_bits(16, 0)
    }
}

/// `h:32 q:64 c:12 d`
pub struct Q3_K;

impl Decoder for Q3_K {
    const FORMAT: Format = Format::Q3_K;
    const MAX_CODE: usize = 7;
    const CENTRE: u8 = 4;
    const HALF_SCALES: bool = true;

    #[inline(always)]
    fn scales<S: Simd>(b: Blocks<'_, S>, half: usize) -> Scales<S> {
        let low = b.bits(96, |block| 16 * (block % 4) + 8 * half + 4 * (block / 4), 4);
        let high = b.bits(104, |block| 16 * (block % 2) + 8 * half + 2 * (block / 2), 2);
        b.centred(b.affine(b.halves(|_| 108), b.join(low, high, 4), 1.0, -32.0), Self::CENTRE)
    }

    #[inline(always)]
    fn codes<S: Simd>(c: Codes<'_, S>) -> S::Ints {
        c.s.or(c.two_bits(32, 0), c.field(c.bytes(|_| 16 * c.half), |block| block, 1, 2))
    }
}

/// For spans that start `d m c:12`, with a six-bit scale and minimum for each block.
#[inline(always)]
fn six_bit_scales<S: Simd>(b: Blocks<'_, S>) -> Scales<S> {
    let s = b.s;
    let [scales, minimums, nibbles]: [u32; 3] = b.read(4);
    let eight = |first: u32, nibbles: u32| {
        let last = nibbles & 0x0f0f_0f0f | (first >> 2) & 0x3030_3030;
        (u64::from(first & 0x3f3f_3f3f) | u64::from(last) << 32).to_le_bytes()
    };
    let scale = s.convert(s.widen_bytes(&eight(scales, nibbles)));
    let minimum = s.convert(s.widen_bytes(&eight(minimums, nibbles >> 4)));
    Scales { scale: s.mul(b.halves(|_| 0), scale), offset: s.mul(s.sub(s.zero(), b.halves(|_| 2)), minimum) }
}

/// For 32 bytes that hold an even block in their low nibbles and the next one in their high nibbles.
#[inline(always)]
fn paired_nibbles<S: Simd>(c: Codes<'_, S>, start: usize) -> S::Ints {
    c.field(c.bytes(|block| start + 32 * (block / 2) + 16 * c.half), |block| 4 * (block % 2), 4, 0)
}

/// `d m c:12 q:128`
pub struct Q4_K;

impl Decoder for Q4_K {
    const FORMAT: Format = Format::Q4_K;
    const MAX_CODE: usize = 15;

    #[inline(always)]
    fn scales<S: Simd>(b: Blocks<'_, S>, _: usize) -> Scales<S> {
        six_bit_scales(b)
    }

    #[inline(always)]
    fn codes<S: Simd>(c: Codes<'_, S>) -> S::Ints {
        paired_nibbles(c, 16)
    }
}

/// `d m c:12 h:32 q:128`
pub struct Q5_K;

impl Decoder for Q5_K {
    const FORMAT: Format = Format::Q5_K;
    const MAX_CODE: usize = 31;

    #[inline(always)]
    fn scales<S: Simd>(b: Blocks<'_, S>, _: usize) -> Scales<S> {
        six_bit_scales(b)
    }

    #[inline(always)]
    fn codes<S: Simd>(c: Codes<'_, S>) -> S::Ints {
        c.s.or(paired_nibbles(c, 48), c.field(c.bytes(|_| 16 + 16 * c.half), |block| block, 1, 4))
    }
}

/// `q:128 h:64 c:16 d`
pub struct Q6_K;

impl Decoder for Q6_K {
    const FORMAT: Format = Format::Q6_K;
    const MAX_CODE: usize = 63;
    const CENTRE: u8 = 32;
    const HALF_SCALES: bool = true;

    #[inline(always)]
    fn scales<S: Simd>(b: Blocks<'_, S>, half: usize) -> Scales<S> {
        // A signed byte at the top of a lane is 2²⁴ times itself.
        let (s, tops) = (b.s, b.s.ints(|block| ((2 * block + half) << 24) as u32 | 0x80_8080));
        let d = s.mul(b.halves(|_| 208), s.splat(1.0 / (1 << 24) as f32));
        b.centred(s.mul(d, s.convert(s.lookup(b.quads(|_| 192), tops))), Self::CENTRE)
    }

    #[inline(always)]
    fn codes<S: Simd>(c: Codes<'_, S>) -> S::Ints {
        let bytes = c.bytes(|block| 64 * (block / 4) + 32 * (block % 2) + 16 * c.half);
        c.s.or(c.field(bytes, |block| 4 * (block / 2 % 2), 4, 0), c.two_bits(128, 4))
    }
}

/// `d h:2 c:4 q:128`
pub struct IQ4_XS;

impl Decoder for IQ4_XS {
    const FORMAT: Format = Format::IQ4_XS;
    const MAX_CODE: usize = 240;
    const CENTRE: u8 = 127;

    #[inline(always)]
    fn scales<S: Simd>(b: Blocks<'_, S>, _: usize) -> Scales<S> {
        let scale = b.join(b.bits(0, |block| 32 + 4 * block, 4), b.bits(0, |block| 16 + 2 * block, 2), 4);
        b.centred(b.affine(b.halves(|_| 0), scale, 1.0, -32.0), Self::CENTRE)
    }

    #[inline(always)]
    fn codes<S: Simd>(c: Codes<'_, S>) -> S::Ints {
        c.levels(&books::IQ4_NL, c.nibbles(|block| 8 + 16 * block), 127)
    }
}
