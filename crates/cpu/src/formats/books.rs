//! Formats whose values come from a code book, in groups of eight or four.

use esker_quant::{Format, books};

use super::{Blocks, BookRows, Codes, Decoder, Rows, Scales};
use crate::simd::Simd;

/// The largest magnitudes in the books.
const IQ2_PEAK: u8 = 43;
const IQ3_XXS_PEAK: u8 = 62;
const IQ3_S_PEAK: u8 = 15;

/// Works out `count` rows, each a byte from `low` on and `width` more bits, `stride` bits apart from byte `high` on.
#[inline(always)]
fn split_rows<S: Simd>(b: Blocks<'_, S>, rows: &mut BookRows, layout: SplitRows) {
    let SplitRows { count, low, high, stride, width } = layout;
    rows.set(
        b.s,
        count,
        8 + width,
        #[inline(always)]
        |eighth| {
            // Eight fields lie within one word. If the byte before them does too, one shift puts them in place.
            let (s, spare) = (b.s, usize::from(stride < 4));
            let word = s.splat_int(b.read(high + stride * eighth - spare));
            let top = s.shift_right(word, s.ints(|lane| (stride * lane) as u32));
            let top = b.moved(top, 8 - 8 * spare as i32, ((1 << width) - 1) << 8);
            s.or(s.widen_bytes(&b.span[low + 8 * eighth..]), top)
        },
    );
}

struct SplitRows {
    count: usize,
    low: usize,
    high: usize,
    stride: usize,
    width: usize,
}

/// Sign flags from bytes of seven bits. The eighth makes their count even.
#[inline(always)]
fn even_signs<S: Simd>(b: Blocks<'_, S>, sevens: S::Ints) -> S::Ints {
    const ODD: [u8; 16] = [0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0];
    let s = b.s;
    s.or(sevens, s.lookup(s.quads(|_| &ODD), s.xor(sevens, b.moved(sevens, -4, 0x0f0f_0f0f))))
}

/// `even_signs` of a word for each block, which holds seven bits for each group.
#[inline(always)]
fn packed_signs<S: Simd>(b: Blocks<'_, S>, words: S::Ints) -> S::Ints {
    let pairs = b.s.or(b.moved(words, 0, 0x3fff), b.moved(words, 2, 0x3fff_0000));
    // Adding the upper seven bits of each pair to themselves moves them into their own byte.
    even_signs(b, b.s.add_ints(pairs, b.moved(pairs, 0, 0x3f80_3f80)))
}

/// For a nibble for each half, from byte `start` on.
#[inline(always)]
fn iq2_scales<S: Simd>(b: Blocks<'_, S>, start: usize, half: usize) -> Scales<S> {
    b.centred(b.affine(b.halves(|_| 0), b.bits(start, |block| 8 * block + 4 * half, 4), 0.25, 0.125), IQ2_PEAK)
}

/// `d`, then `q:4 w:4` for each block.
pub struct IQ2_XXS;

impl Decoder for IQ2_XXS {
    const FORMAT: Format = Format::IQ2_XXS;
    const MAX_CODE: usize = 2 * IQ2_PEAK as usize;
    const MAGNITUDES: &[u8] = &[8, 25, IQ2_PEAK];

    #[inline(always)]
    fn scales<S: Simd>(b: Blocks<'_, S>, _: usize) -> Scales<S> {
        let scale = b.s.shift_right(b.s.ints(|block| b.read(6 + 8 * block)), b.s.splat_int(28));
        b.centred(b.affine(b.halves(|_| 0), scale, 0.25, 0.125), Self::CENTRE)
    }

    #[inline(always)]
    fn book_rows<S: Simd>(b: Blocks<'_, S>, rows: &mut BookRows) {
        rows.set_signs(b.s, packed_signs(b, b.s.ints(|block| b.read(6 + 8 * block))), |group| group);
    }

    #[inline(always)]
    fn codes<S: Simd>(c: Codes<'_, S>) -> S::Ints {
        c.signed(c.look_up(&books::IQ2_XXS, Rows::Bytes(2)), IQ2_PEAK)
    }
}

/// `d q:64 c:8`, with nine bits of row and seven of signs for each group.
pub struct IQ2_XS;

impl Decoder for IQ2_XS {
    const FORMAT: Format = Format::IQ2_XS;
    const MAX_CODE: usize = 2 * IQ2_PEAK as usize;
    const MAGNITUDES: &[u8] = &[8, 25, IQ2_PEAK];
    const HALF_SCALES: bool = true;

    #[inline(always)]
    fn scales<S: Simd>(b: Blocks<'_, S>, half: usize) -> Scales<S> {
        iq2_scales(b, 66, half)
    }

    #[inline(always)]
    fn book_rows<S: Simd>(b: Blocks<'_, S>, rows: &mut BookRows) {
        rows.set(
            b.s,
            32,
            9,
            #[inline(always)]
            |eighth| b.s.widen_shorts(&b.span[2 + 16 * eighth..]),
        );
        let early = b.moved(b.quads(|quad| 2 + 32 * quad), -9, 0x007f_007f);
        let late = b.moved(b.quads(|quad| 18 + 32 * quad), -1, 0x7f00_7f00);
        rows.set_signs(b.s, even_signs(b, b.s.or(early, late)), |group| 2 * (group % 8) + group / 8);
    }

    #[inline(always)]
    fn codes<S: Simd>(c: Codes<'_, S>) -> S::Ints {
        c.signed(c.look_up(&books::IQ2_XS, Rows::Worked), IQ2_PEAK)
    }
}

/// `d q:32 n:32 h:8 c:8`
pub struct IQ2_S;

impl Decoder for IQ2_S {
    const FORMAT: Format = Format::IQ2_S;
    const MAX_CODE: usize = 2 * IQ2_PEAK as usize;
    const MAGNITUDES: &[u8] = &[8, 25, IQ2_PEAK];
    const HALF_SCALES: bool = true;

    #[inline(always)]
    fn scales<S: Simd>(b: Blocks<'_, S>, half: usize) -> Scales<S> {
        iq2_scales(b, 74, half)
    }

    #[inline(always)]
    fn book_rows<S: Simd>(b: Blocks<'_, S>, rows: &mut BookRows) {
        split_rows(b, rows, SplitRows { count: 32, low: 2, high: 66, stride: 2, width: 2 });
        rows.set_signs(b.s, b.s.load_ints(&b.span[34..]), |group| group);
    }

    #[inline(always)]
    fn codes<S: Simd>(c: Codes<'_, S>) -> S::Ints {
        c.signed(c.look_up(&books::IQ2_S, Rows::Worked), IQ2_PEAK)
    }
}

/// `d q:64 w:32`
pub struct IQ3_XXS;

impl Decoder for IQ3_XXS {
    const FORMAT: Format = Format::IQ3_XXS;
    const MAX_CODE: usize = 2 * IQ3_XXS_PEAK as usize;
    const MAGNITUDES: &[u8] = &[4, 12, 20, 28, 36, 44, 52, IQ3_XXS_PEAK];

    #[inline(always)]
    fn scales<S: Simd>(b: Blocks<'_, S>, _: usize) -> Scales<S> {
        let scale = b.s.shift_right(b.s.load_ints(&b.span[66..]), b.s.splat_int(28));
        b.centred(b.affine(b.halves(|_| 0), scale, 0.5, 0.25), Self::CENTRE)
    }

    #[inline(always)]
    fn book_rows<S: Simd>(b: Blocks<'_, S>, rows: &mut BookRows) {
        rows.set_signs(b.s, packed_signs(b, b.s.load_ints(&b.span[66..])), |group| group);
    }

    #[inline(always)]
    fn codes<S: Simd>(c: Codes<'_, S>) -> S::Ints {
        c.signed(c.look_up(&books::IQ3_XXS, Rows::Bytes(2)), IQ3_XXS_PEAK)
    }
}

/// `d q:64 h:8 n:32 c:4`
pub struct IQ3_S;

impl Decoder for IQ3_S {
    const FORMAT: Format = Format::IQ3_S;
    const MAX_CODE: usize = 2 * IQ3_S_PEAK as usize;
    const MAGNITUDES: &[u8] = &[1, 3, 5, 7, 9, 11, 13, IQ3_S_PEAK];

    #[inline(always)]
    fn scales<S: Simd>(b: Blocks<'_, S>, _: usize) -> Scales<S> {
        b.centred(b.affine(b.halves(|_| 0), b.bits(106, |block| 4 * block, 4), 2.0, 1.0), Self::CENTRE)
    }

    #[inline(always)]
    fn book_rows<S: Simd>(b: Blocks<'_, S>, rows: &mut BookRows) {
        split_rows(b, rows, SplitRows { count: 64, low: 2, high: 66, stride: 1, width: 1 });
        rows.set_signs(b.s, b.s.load_ints(&b.span[74..]), |group| group);
    }

    #[inline(always)]
    fn codes<S: Simd>(c: Codes<'_, S>) -> S::Ints {
        c.signed(c.look_up(&books::IQ3_S, Rows::Worked), IQ3_S_PEAK)
    }
}

/// `q:32 h:16 c:8`. Codes count eighths, the size of its δ.
pub struct IQ1_M;

/// `8 entry + 9`, which leaves no code below 0, and a δ of 1. Clearing bit 1 turns that into −1.
static IQ1_EIGHTHS: [[i8; 8]; 2048] = {
    let mut book = books::IQ1_S;
    let mut index = 0;
    while index < 8 * book.len() {
        book[index / 8][index % 8] = 8 * book[index / 8][index % 8] + 10;
        index += 1;
    }
    book
};

impl IQ1_M {
    /// The F16 that all scales share, which lies in the top nibbles of their four words.
    #[inline(always)]
    pub(super) fn unit(span: &[u8]) -> u16 {
        let c: [u16; 4] = bytemuck::pod_read_unaligned(&span[48..56]);
        c[0] >> 12 | (c[1] >> 12) << 4 | (c[2] >> 12) << 8 | (c[3] >> 12) << 12
    }
}

impl Decoder for IQ1_M {
    const FORMAT: Format = Format::IQ1_M;
    const MAX_CODE: usize = 18;
    const MAGNITUDES: &[u8] = &[1, 7, 9];
    const HALF_SCALES: bool = true;

    #[inline(always)]
    fn scales<S: Simd>(b: Blocks<'_, S>, half: usize) -> Scales<S> {
        let d = IQ1_M::unit(b.span);
        let scale = b.bits(48, |block| 16 * (block / 2) + 6 * (block % 2) + 3 * half, 3);
        b.centred(b.affine(b.s.halves(|_| d), scale, 0.25, 0.125), Self::CENTRE)
    }

    #[inline(always)]
    fn book_rows<S: Simd>(b: Blocks<'_, S>, rows: &mut BookRows) {
        split_rows(b, rows, SplitRows { count: 32, low: 0, high: 32, stride: 4, width: 3 });
        let s = b.s;
        let twice = s.lookup(b.quads(|_| 32), s.ints(|lane| 0x0101_0000 + 0x0202_0202 * lane as u32));
        rows.set_flags(s, s.or(b.moved(twice, -2, 0x0002_0002), b.moved(twice, -6, 0x0200_0200)));
    }

    #[inline(always)]
    fn codes<S: Simd>(c: Codes<'_, S>) -> S::Ints {
        c.s.xor(c.look_up(&IQ1_EIGHTHS, Rows::Worked), c.flags())
    }
}

/// `d q:32 w:16`. A block's word has three more bits for each row, three for its scale, and the sign of its δ.
pub struct IQ1_S;

impl Decoder for IQ1_S {
    const FORMAT: Format = Format::IQ1_S;
    const MAX_CODE: usize = IQ1_M::MAX_CODE;
    const MAGNITUDES: &[u8] = IQ1_M::MAGNITUDES;

    #[inline(always)]
    fn scales<S: Simd>(b: Blocks<'_, S>, _: usize) -> Scales<S> {
        let scale = b.moved(b.s.widen_shorts(&b.span[34..]), -12, 7);
        b.centred(b.affine(b.halves(|_| 0), scale, 0.25, 0.125), Self::CENTRE)
    }

    #[inline(always)]
    fn book_rows<S: Simd>(b: Blocks<'_, S>, rows: &mut BookRows) {
        let s = b.s;
        rows.set(
            s,
            32,
            11,
            #[inline(always)]
            |eighth| {
                let words = s.splat_int(b.read(34 + 4 * eighth));
                let top = s.shift_right(words, s.ints(|lane| (16 * (lane / 4) + 3 * (lane % 4)) as u32));
                b.join(s.widen_bytes(&b.span[2 + 8 * eighth..]), top, 8)
            },
        );
    }

    #[inline(always)]
    fn codes<S: Simd>(c: Codes<'_, S>) -> S::Ints {
        let s = c.s;
        let signs = c.each_group(c.field(c.bytes(|_| 34), |_| 7, 1, 1), |block, _| 2 * block + 1);
        s.xor(c.look_up(&IQ1_EIGHTHS, Rows::Worked), signs)
    }
}
