//! The code-book formats once more, for processors that can hold a whole book in byte permutes.
//!
//! Each value becomes a nibble: the number of its level, and its sign. Byte i of a span's two vectors has values 4 i to
//! 4 i + 3, so that each lane has one half of a block, with one scale. Books with rows of eight values need only 32
//! look-ups for a span, and a permute makes 64, so spans are decoded two at a time.

use std::arch::x86_64::{__m512, __m512i};

use bytemuck::{Pod, Zeroable, must_cast, pod_read_unaligned};
use esker_quant::books;

use super::{Decoder, IQ1_M, IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS};
use crate::simd::{Simd, Vbmi, table, unroll};

type Pair<'a> = [&'a [u8]; 2];

/// A span of weights.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Nibbles {
    /// The first's have their level in the low bits and their sign in bit 3. The second's have it in bit 0, below their level.
    nibbles: [__m512i; 2],
    pub scales: __m512,
}

/// Things of two spans are "dealt" if each pair of lanes has eight of them, from the one span and the other in turn.
pub trait HasNibbles: Decoder {
    const LEVEL_BITS: usize = 2;
    /// By sign and level.
    const CODES: [[u8; 8]; 2] = signed(Self::MAGNITUDES, Self::MAX_CODE / 2);
    /// For each of a group's eight values: the bits of the group's byte of `signs` whose parity is its own.
    const SIGN_BITS: [u8; 8];
    /// What `unit` is multiplied by, for each value of the four bits from `scale_bit` on.
    const FACTORS: [f32; 16];
    /// The first byte and the length of a stretch that has all of those.
    const SCALE_BYTES: [usize; 2];

    /// Counted from the span's start.
    fn scale_bit(half: usize) -> usize;

    #[inline(always)]
    fn unit(span: &[u8]) -> u16 {
        pod_read_unaligned(&span[..2])
    }

    /// For each span, its `nibbles` but for the signs.
    fn levels(v: Vbmi, spans: Pair) -> [[__m512i; 2]; 2];

    /// A byte for each group of eight values, dealt.
    fn signs(v: Vbmi, spans: Pair) -> __m512i;
}

/// As `with_decoder!`, for the formats that have nibbles.
macro_rules! with_nibbles {
    ($format:expr, $decoder:ident => $tuned:expr, $otherwise:expr) => {
        $crate::formats::with_decoder!(@match $format, $decoder, $tuned, _ => $otherwise,
            IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S)
    };
}
pub(crate) use with_nibbles;

impl Nibbles {
    #[inline(always)]
    pub fn of<D: HasNibbles>(v: Vbmi, spans: Pair) -> [Self; 2] {
        let spans = [&spans[0][..D::SPAN_BYTES], &spans[1][..D::SPAN_BYTES]];
        let (levels, signs, [a, b, c, d, e, f, g, h]) = (D::levels(v, spans), D::signs(v, spans), D::SIGN_BITS);
        let signs =
            v.interleave([v.parities(signs, [c, 0, 0, a, d, 0, 0, b]), v.parities(signs, [g, 0, 0, e, h, 0, 0, f])]);
        let mut both = [Self::zeroed(); 2];
        unroll!(SPAN in [0, 1] {
            let ([first, second], signs) = (levels[SPAN], signs[SPAN]);
            let nibbles = [v.merge_bits(0x77, first, signs), v.merge_bits(0xee, second, signs)];
            both[SPAN] = Self { nibbles, scales: scales::<D>(v, spans[SPAN]) };
        });
        both
    }

    /// Byte i of vector k is the code of value 4 i + k.
    #[inline(always)]
    pub fn codes<D: HasNibbles>(&self, v: Vbmi) -> [__m512i; 4] {
        let ([first, second], s) = (self.nibbles, v.wide());
        let early = early_codes::<D>();
        let late = table!([u8; 64], at => D::CODES[at & 1][(at % 16) >> (4 - D::LEVEL_BITS)]);
        let high = [s.shift_right(first, s.splat_int(4)), s.shift_right(second, s.splat_int(4))];
        [v.bytes_of(early, first), v.bytes_of(early, high[0]), v.bytes_of(late, second), v.bytes_of(late, high[1])]
    }

    /// The values in order, all in the first's form. Quad q of the vectors has blocks 2 q and 2 q + 1. The scales are those
    /// of the first halves, and then of the second ones.
    #[inline(always)]
    pub fn in_order<D: HasNibbles>(&self, v: Vbmi) -> Self {
        let ([first, second], low) = (self.nibbles, 16 >> D::LEVEL_BITS);
        let [a, b, c] = [low, low << 1, low << 2 & 15];
        let second = v.parities(second, [a, b, c, 1, a << 4, b << 4, c << 4, 16]);
        let scales = v.floats_of(self.scales, table!([u32; 16], at => at % 8 * 2 + at / 8));
        Self { nibbles: v.interleave([first, second]), scales }
    }

    /// The codes of the first four values in each lane of such `nibbles`, and of the last four.
    #[inline(always)]
    pub fn ordered_codes<D: HasNibbles>(v: Vbmi, nibbles: __m512i) -> [__m512i; 2] {
        let first = v.bit_fields(nibbles, table!([u8; 64], at => at / 4 % 2 * 32 + at % 4 * 4));
        let last = v.bit_fields(nibbles, table!([u8; 64], at => at / 4 % 2 * 32 + at % 4 * 4 + 16));
        [v.bytes_of(early_codes::<D>(), first), v.bytes_of(early_codes::<D>(), last)]
    }
}

#[inline(always)]
fn early_codes<D: HasNibbles>() -> __m512i {
    table!([u8; 64], at => D::CODES[at >> 3 & 1][at % (1 << D::LEVEL_BITS)])
}

#[inline(always)]
fn scales<D: HasNibbles>(v: Vbmi, span: &[u8]) -> __m512 {
    let (s, [start, length]) = (v.wide(), D::SCALE_BYTES);
    let two_bytes = s.ints(|half| 0x0100 + 0x0101 * (D::scale_bit(half) / 8 - start) as u32);
    let fields = v.bytes_of(v.load(&span[start..start + length]), two_bytes);
    let fields = s.shift_right(fields, s.ints(|half| D::scale_bit(half) as u32 % 8));
    s.mul(v.splat_half(D::unit(span)), v.floats_of(must_cast(D::FACTORS), fields))
}

const fn signed(magnitudes: &[u8], centre: usize) -> [[u8; 8]; 2] {
    let (mut codes, mut level) = ([[0; 8]; 2], 0);
    while level < magnitudes.len() {
        (codes[0][level], codes[1][level]) = (centre as u8 + magnitudes[level], centre as u8 - magnitudes[level]);
        level += 1;
    }
    codes
}

/// `step · field + base`, for a field of so many bits.
const fn factors(step: f32, base: f32, bits: usize) -> [f32; 16] {
    let (mut all, mut field) = ([0.0; 16], 0);
    while field < all.len() {
        all[field] = step * (field % (1 << bits)) as f32 + base;
        field += 1;
    }
    all
}

const EIGHT_SIGNS: [u8; 8] = [1, 2, 4, 8, 16, 32, 64, 128];
/// The eighth makes their count even.
const SEVEN_SIGNS: [u8; 8] = [1, 2, 4, 8, 16, 32, 64, 127];

/// A book's levels, in two bytes a row. Those of rows of four values go to a span's two vectors, and the others in turn.
#[repr(C, align(64))]
struct Planes<const ROWS: usize>([[u8; ROWS]; 2]);

impl<const ROWS: usize> Planes<ROWS> {
    const fn of<const VALUES: usize>(book: &[[i8; VALUES]; ROWS], levels: &[u8]) -> Self {
        let (mut planes, mut index) = ([[0; ROWS]; 2], 0);
        while index < VALUES * ROWS {
            let (row, value, mut level) = (index / VALUES, index % VALUES, 0);
            while levels[level] != book[row][value] as u8 {
                level += 1;
            }
            let shifts = if VALUES == 4 { [0, 4, 1, 5] } else { [0, 4, 2, 6] };
            planes[2 * value / VALUES][row] |= (level as u8) << shifts[value % 4];
            index += 1;
        }
        Self(planes)
    }

    /// Both bytes of 64 rows, from their `low` bytes and a mask for each further bit.
    #[inline(always)]
    fn look_up(&self, v: Vbmi, low: __m512i, [ninth, tenth, eleventh]: [u64; 3]) -> [__m512i; 2] {
        let masks = [v.top_bits(v.wide().add_bytes(low, low)), v.top_bits(low), ninth, tenth, eleventh];
        let (planes, mut both) = (if ROWS > 256 { v.in_place(&self.0) } else { &self.0 }, [low; 2]);
        unroll!(PLANE in [0, 1] {
            let mut found = [low; 8];
            unroll!(PART in [0, 1, 2, 3, 4, 5, 6, 7] {
                if const { 256 * PART < ROWS } {
                    found[PART] = among_256(v, &planes[PLANE][256 * PART..], low, [masks[0], masks[1]]);
                    unroll!(BIT in [0, 1, 2] {
                        if const { (PART + 1).is_multiple_of(2 << BIT) } {
                            found[PART] = v.blend(masks[2 + BIT], found[PART.saturating_sub(1 << BIT)], found[PART]);
                        }
                    });
                }
            });
            both[PLANE] = found[ROWS / 256 - 1];
        });
        both
    }

    /// `HasNibbles::levels`, from rows of eight values that are dealt.
    #[inline(always)]
    fn levels(&self, v: Vbmi, low: __m512i, high: [u64; 3]) -> [[__m512i; 2]; 2] {
        let [first, second] = v.interleave(self.look_up(v, low, high));
        [[first; 2], [second; 2]]
    }
}

#[inline(always)]
fn among_256(v: Vbmi, plane: &[u8], rows: __m512i, [seventh, eighth]: [u64; 2]) -> __m512i {
    let early = v.bytes_where(seventh, v.load(&plane[64..128]), rows, v.bytes_of(v.load(&plane[..64]), rows));
    let late = v.bytes_where(seventh, v.load(&plane[192..256]), rows, v.bytes_of(v.load(&plane[128..192]), rows));
    v.blend(eighth, early, late)
}

/// So many bytes from `start` on.
#[inline(always)]
fn load_both(v: Vbmi, spans: Pair, start: usize, length: usize) -> [__m512i; 2] {
    [v.load(&spans[0][start..start + length]), v.load(&spans[1][start..start + length])]
}

/// For each lane of things that are dealt: its span, and which four of that span's 32 it has.
const fn dealt(lane: usize) -> (usize, usize) {
    (lane / 2 % 2, lane / 4 * 2 + lane % 2)
}

/// The 32 bytes from `start` on.
#[inline(always)]
fn deal(v: Vbmi, spans: Pair, start: usize) -> __m512i {
    v.lanes_of_two(load_both(v, spans, start, 32), table!([u32; 16], lane => 16 * dealt(lane).0 + dealt(lane).1))
}

/// Two bytes for each block from `start` on. Both lanes of a pair have those of both its blocks.
#[inline(always)]
fn deal_words(v: Vbmi, spans: Pair, start: usize) -> __m512i {
    v.lanes_of_two(load_both(v, spans, start, 16), table!([u32; 16], lane => 16 * dealt(lane).0 + lane / 4))
}

/// From a lane for each block, with seven bits for each of its groups.
#[inline(always)]
fn spread_sevens(v: Vbmi, words: __m512i) -> __m512i {
    v.bit_fields(words, table!([u8; 64], at => at % 4 * 7 + at / 4 % 2 * 32))
}

/// Of the 64 bytes after the scale, lanes `2 block + OFFSET`, dealt.
#[inline(always)]
fn deal_lanes<const OFFSET: usize>(v: Vbmi, spans: Pair) -> __m512i {
    v.lanes_of_two(
        load_both(v, spans, 2, 64),
        table!([u32; 16], lane => 16 * dealt(lane).0 + 2 * dealt(lane).1 + OFFSET),
    )
}

/// Of the 64 bytes after the scale, bytes `2 group + OFFSET`, dealt.
#[inline(always)]
fn deal_bytes<const OFFSET: usize>(v: Vbmi, spans: Pair) -> __m512i {
    let places = table!([u8; 64], at => 64 * dealt(at / 4).0 + 8 * dealt(at / 4).1 + 2 * (at % 4) + OFFSET);
    v.bytes_of_two(load_both(v, spans, 2, 64), places)
}

impl HasNibbles for IQ2_XXS {
    const SIGN_BITS: [u8; 8] = SEVEN_SIGNS;
    const FACTORS: [f32; 16] = factors(0.25, 0.125, 4);
    const SCALE_BYTES: [usize; 2] = [2, 64];

    #[inline(always)]
    fn scale_bit(half: usize) -> usize {
        8 * 2 + half / 2 * 64 + 60
    }

    #[inline(always)]
    fn levels(v: Vbmi, spans: Pair) -> [[__m512i; 2]; 2] {
        static BOOK: Planes<256> = Planes::of(&books::IQ2_XXS, IQ2_XXS::MAGNITUDES);
        BOOK.levels(v, deal_lanes::<0>(v, spans), [0; 3])
    }

    #[inline(always)]
    fn signs(v: Vbmi, spans: Pair) -> __m512i {
        spread_sevens(v, deal_lanes::<1>(v, spans))
    }
}

impl HasNibbles for IQ2_XS {
    const SIGN_BITS: [u8; 8] = [2, 4, 8, 16, 32, 64, 128, 254];
    const FACTORS: [f32; 16] = factors(0.25, 0.125, 4);
    const SCALE_BYTES: [usize; 2] = [58, 16];

    #[inline(always)]
    fn scale_bit(half: usize) -> usize {
        8 * 66 + 4 * half
    }

    #[inline(always)]
    fn levels(v: Vbmi, spans: Pair) -> [[__m512i; 2]; 2] {
        static BOOK: Planes<512> = Planes::of(&books::IQ2_XS, IQ2_XS::MAGNITUDES);
        let ninth = v.top_bits(v.wide().shift_left(Self::signs(v, spans), v.wide().splat_int(7)));
        BOOK.levels(v, deal_bytes::<0>(v, spans), [ninth, 0, 0])
    }

    #[inline(always)]
    fn signs(v: Vbmi, spans: Pair) -> __m512i {
        deal_bytes::<1>(v, spans)
    }
}

impl HasNibbles for IQ2_S {
    const SIGN_BITS: [u8; 8] = EIGHT_SIGNS;
    const FACTORS: [f32; 16] = factors(0.25, 0.125, 4);
    const SCALE_BYTES: [usize; 2] = [66, 16];

    #[inline(always)]
    fn scale_bit(half: usize) -> usize {
        8 * 74 + 4 * half
    }

    #[inline(always)]
    fn levels(v: Vbmi, spans: Pair) -> [[__m512i; 2]; 2] {
        static BOOK: Planes<1024> = Planes::of(&books::IQ2_S, IQ2_S::MAGNITUDES);
        let words = v.alternate([pod_read_unaligned(&spans[0][66..74]), pod_read_unaligned(&spans[1][66..74])]);
        // Each row's two bits come to the top of its byte.
        let high = v.bit_fields(words, table!([u8; 64], at => at / 16 * 16 + at % 8 * 2 + 58));
        BOOK.levels(v, deal(v, spans, 2), [v.top_bits(v.wide().add_bytes(high, high)), v.top_bits(high), 0])
    }

    #[inline(always)]
    fn signs(v: Vbmi, spans: Pair) -> __m512i {
        deal(v, spans, 34)
    }
}

impl HasNibbles for IQ3_XXS {
    const LEVEL_BITS: usize = 3;
    const SIGN_BITS: [u8; 8] = SEVEN_SIGNS;
    const FACTORS: [f32; 16] = factors(0.5, 0.25, 4);
    const SCALE_BYTES: [usize; 2] = [66, 32];

    #[inline(always)]
    fn scale_bit(half: usize) -> usize {
        8 * 66 + half / 2 * 32 + 28
    }

    #[inline(always)]
    fn levels(v: Vbmi, spans: Pair) -> [[__m512i; 2]; 2] {
        static BOOK: Planes<256> = Planes::of(&books::IQ3_XXS, IQ3_XXS::MAGNITUDES);
        let [first, second] = load_both(v, spans, 2, 64);
        [BOOK.look_up(v, first, [0; 3]), BOOK.look_up(v, second, [0; 3])]
    }

    #[inline(always)]
    fn signs(v: Vbmi, spans: Pair) -> __m512i {
        spread_sevens(v, deal(v, spans, 66))
    }
}

impl HasNibbles for IQ3_S {
    const LEVEL_BITS: usize = 3;
    const SIGN_BITS: [u8; 8] = EIGHT_SIGNS;
    const FACTORS: [f32; 16] = factors(2.0, 1.0, 4);
    const SCALE_BYTES: [usize; 2] = [94, 16];

    #[inline(always)]
    fn scale_bit(half: usize) -> usize {
        8 * 106 + half / 2 * 4
    }

    #[inline(always)]
    fn levels(v: Vbmi, spans: Pair) -> [[__m512i; 2]; 2] {
        static BOOK: Planes<512> = Planes::of(&books::IQ3_S, IQ3_S::MAGNITUDES);
        let [first, second] = load_both(v, spans, 2, 64);
        let ninth = [pod_read_unaligned(&spans[0][66..74]), pod_read_unaligned(&spans[1][66..74])];
        [BOOK.look_up(v, first, [ninth[0], 0, 0]), BOOK.look_up(v, second, [ninth[1], 0, 0])]
    }

    #[inline(always)]
    fn signs(v: Vbmi, spans: Pair) -> __m512i {
        deal(v, spans, 74)
    }
}

/// From each row's `low` byte, and its other three bits in bits 4 to 6 of `high`.
#[inline(always)]
fn iq1_levels(v: Vbmi, low: __m512i, high: __m512i) -> [[__m512i; 2]; 2] {
    static BOOK: Planes<2048> = Planes::of(&books::IQ1_S, &[u8::MAX, 0, 1]);
    let (s, mut masks) = (v.wide(), [0; 3]);
    unroll!(BIT in [0, 1, 2] { masks[BIT] = v.top_bits(s.shift_left(high, s.splat_int(3 - BIT as u32))) });
    BOOK.levels(v, low, masks)
}

/// Its sign is that of a group's δ.
impl HasNibbles for IQ1_M {
    const CODES: [[u8; 8]; 2] = [[2, 10, 18, 0, 0, 0, 0, 0], [0, 8, 16, 0, 0, 0, 0, 0]];
    const SIGN_BITS: [u8; 8] = [128; 8];
    const FACTORS: [f32; 16] = factors(0.25, 0.125, 3);
    const SCALE_BYTES: [usize; 2] = [40, 16];

    #[inline(always)]
    fn scale_bit(half: usize) -> usize {
        8 * 48 + half / 4 * 16 + half % 4 * 3
    }

    #[inline(always)]
    fn unit(span: &[u8]) -> u16 {
        IQ1_M::unit(span)
    }

    #[inline(always)]
    fn levels(v: Vbmi, spans: Pair) -> [[__m512i; 2]; 2] {
        iq1_levels(v, deal(v, spans, 0), Self::signs(v, spans))
    }

    /// The high nibble of each byte is its group's.
    #[inline(always)]
    fn signs(v: Vbmi, spans: Pair) -> __m512i {
        v.bit_fields(deal_words(v, spans, 32), table!([u8; 64], at => at % 8 * 4 + 60))
    }
}

impl HasNibbles for IQ1_S {
    const CODES: [[u8; 8]; 2] = <IQ1_M as HasNibbles>::CODES;
    const SIGN_BITS: [u8; 8] = IQ1_M::SIGN_BITS;
    const FACTORS: [f32; 16] = IQ1_M::FACTORS;
    const SCALE_BYTES: [usize; 2] = [34, 16];

    #[inline(always)]
    fn scale_bit(half: usize) -> usize {
        8 * 34 + half / 2 * 16 + 12
    }

    #[inline(always)]
    fn levels(v: Vbmi, spans: Pair) -> [[__m512i; 2]; 2] {
        let high = v.bit_fields(deal_words(v, spans, 34), table!([u8; 64], at => at / 4 % 2 * 16 + at % 4 * 3 + 60));
        iq1_levels(v, deal(v, spans, 2), high)
    }

    #[inline(always)]
    fn signs(v: Vbmi, spans: Pair) -> __m512i {
        v.bit_fields(deal_words(v, spans, 34), table!([u8; 64], at => at / 4 % 2 * 16 + 8))
    }
}
