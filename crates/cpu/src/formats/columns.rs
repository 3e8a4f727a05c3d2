//! The most common formats once more, for tiles: a span of several rows at once, each row in a lane.
//!
//! Bytes are turned on their side while they are still packed, and a scale is then worked out for all rows at once.

use bytemuck::{Zeroable, must_cast, must_cast_ref};
use esker_quant::books;

use super::{Decoder, IQ4_NL, IQ4_XS, Q4_0, Q4_K, Q5_K, Q6_K, Q8_0};
use crate::simd::{Simd, Trickle, hidden, unroll};

pub const MAX_LANES: usize = 16;

/// A span of `LANES` rows.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Columns<S: Simd> {
    /// By block: four codes at a time.
    pub codes: [[S::Ints; 8]; 8],
    /// By half and block. Only formats with `HALF_SCALES` fill the second half, and only those without a `CENTRE` the offsets.
    pub scales: [[S::Floats; 8]; 2],
    pub offsets: [[S::Floats; 8]; 2],
}

// SAFETY: it has only vectors of one size, which are `Pod`, and so no padding.
unsafe impl<S: Simd> Zeroable for Columns<S> {}
// SAFETY: as above.
unsafe impl<S: Simd> bytemuck::Pod for Columns<S> {}

/// Reads the same stretch of `LANES` rows into lanes, and meanwhile lets other weights trickle in.
pub struct Turner<'a, S: Simd> {
    s: S,
    /// From the first row's stretch to the end of the last one's.
    data: &'a [u8],
    stride: usize,
    bytes: usize,
    pub ahead: Trickle,
}

impl<'a, S: Simd> Turner<'a, S> {
    #[inline(always)]
    pub fn new(s: S, data: &'a [u8], [stride, bytes]: [usize; 2], ahead: Trickle) -> Self {
        Self { s, data: &data[..(S::LANES - 1) * stride + bytes], stride, bytes, ahead }
    }

    /// Each lane's bytes from `at` on. Seen through, the addresses would all be worked out early and kept on the stack.
    #[inline(always)]
    fn rows_at<const BYTES: usize>(&self, at: usize) -> [&'a [u8; BYTES]; MAX_LANES] {
        assert!(at + BYTES <= self.bytes);
        let (mut first, mut rows) = (self.data.as_ptr().wrapping_add(at), [&[0; BYTES]; MAX_LANES]);
        unroll!(QUAD in [0, 1, 2, 3] {
            if const { QUAD < S::QUADS } {
                first = hidden(first);
                // SAFETY: these bytes lie within the row's stretch, and so within `data`.
                unroll!(ROW in [0, 1, 2, 3] { rows[4 * QUAD + ROW] = unsafe { &*first.add(ROW * self.stride).cast() } });
                first = first.wrapping_add(4 * self.stride);
            }
        });
        rows
    }

    /// The four words from byte `at` on. That is a turn of `ahead`.
    #[inline(always)]
    pub fn words(&mut self, at: usize) -> [S::Ints; 4] {
        let rows = self.rows_at(at);
        self.ahead.after_turn::<S>();
        self.s.turn_four(
            #[inline(always)]
            |lane| rows[lane],
        )
    }

    /// The eight words from byte `at` on, which count as so many turns.
    #[inline(always)]
    pub fn eight_words(&mut self, at: usize, turns: usize) -> [[S::Ints; 4]; 2] {
        let rows = self.rows_at(at);
        (0..turns).for_each(|_| self.ahead.after_turn::<S>());
        self.s.turn_eight(
            #[inline(always)]
            |lane| rows[lane],
        )
    }

    #[inline(always)]
    fn half(&self, at: usize) -> S::Floats {
        let rows = self.rows_at::<2>(at);
        self.s.halves(
            #[inline(always)]
            |lane| u16::from_le_bytes(*rows[lane]),
        )
    }

    /// So many bits of each byte, from bit `from`, moved to bit `to`.
    #[inline(always)]
    fn field(&self, word: S::Ints, from: u32, bits: u32, to: u32) -> S::Ints {
        let s = self.s;
        let moved = if from >= to {
            s.shift_right(word, s.splat_int(from - to))
        } else {
            s.shift_left(word, s.splat_int(to - from))
        };
        s.and(moved, s.splat_byte(((1 << bits) - 1) << to))
    }

    /// So many bits of the whole word.
    #[inline(always)]
    fn bits(&self, word: S::Ints, from: usize, bits: u32) -> S::Ints {
        let s = self.s;
        s.and(s.shift_right(word, s.splat_int(from as u32)), s.splat_int((1 << bits) - 1))
    }

    /// The codes of a block whose low nibbles come first, each as `code` makes it.
    #[inline(always)]
    fn nibbles(&self, words: [S::Ints; 4], code: impl Fn(S::Ints) -> S::Ints, out: &mut [S::Ints; 8]) {
        unroll!(WORD in [0, 1, 2, 3] {
            (out[WORD], out[4 + WORD]) = (code(self.field(words[WORD], 0, 4, 0)), code(self.field(words[WORD], 4, 4, 0)));
        });
    }

    /// Blocks of an F16 and such nibbles. Wide vectors turn the F16 with them, where there are bytes before it to read.
    #[inline(always)]
    fn small_blocks(&mut self, blocks: usize, code: impl Fn(S::Ints) -> S::Ints + Copy, out: &mut Columns<S>) {
        let s = self.s;
        for block in 0..blocks.min(8) {
            let words;
            (out.scales[0][block], words) = if S::LANES < MAX_LANES || block == 0 {
                (self.half(18 * block), self.words(18 * block + 2))
            } else {
                let [[.., before], words] = self.eight_words(18 * block - 14, 1);
                (s.low_halves(s.shift_right(before, s.splat_int(16))), words)
            };
            self.nibbles(words, code, &mut out.codes[block]);
        }
    }
}

pub trait HasColumns: Decoder {
    /// A format with small blocks may have fewer than eight in a row's last span.
    fn columns<S: Simd>(rows: &mut Turner<S>, blocks: usize, out: &mut Columns<S>);
}

/// As `with_decoder!`, for the formats that have columns.
macro_rules! with_columns {
    ($format:expr, $decoder:ident => $tuned:expr, $otherwise:expr) => {
        $crate::formats::with_decoder!(@match $format, $decoder, $tuned, _ => $otherwise, Q8_0 Q4_0 IQ4_NL Q4_K Q5_K Q6_K IQ4_XS)
    };
}
pub(crate) use with_columns;

impl HasColumns for Q8_0 {
    #[inline(always)]
    fn columns<S: Simd>(rows: &mut Turner<S>, blocks: usize, out: &mut Columns<S>) {
        let s = rows.s;
        for block in 0..blocks.min(8) {
            out.scales[0][block] = rows.half(34 * block);
            let words = rows.eight_words(34 * block + 2, 2);
            unroll!(WORD in [0, 1, 2, 3, 4, 5, 6, 7] {
                out.codes[block][WORD] = s.xor(words[WORD / 4][WORD % 4], s.splat_byte(Self::CENTRE));
            });
        }
    }
}

impl HasColumns for Q4_0 {
    #[inline(always)]
    fn columns<S: Simd>(rows: &mut Turner<S>, blocks: usize, out: &mut Columns<S>) {
        rows.small_blocks(blocks, |nibbles| nibbles, out);
    }
}

#[inline(always)]
fn non_linear<S: Simd>(s: S) -> impl Fn(S::Ints) -> S::Ints + Copy {
    let levels = s.add_bytes(s.quads(|_| must_cast_ref(&books::IQ4_NL)), s.splat_byte(IQ4_NL::CENTRE));
    #[inline(always)]
    move |nibbles| s.lookup(levels, nibbles)
}

impl HasColumns for IQ4_NL {
    #[inline(always)]
    fn columns<S: Simd>(rows: &mut Turner<S>, blocks: usize, out: &mut Columns<S>) {
        rows.small_blocks(blocks, non_linear(rows.s), out);
    }
}

impl HasColumns for IQ4_XS {
    #[inline(always)]
    fn columns<S: Simd>(rows: &mut Turner<S>, _: usize, out: &mut Columns<S>) {
        let (s, [high, low, ..]) = (rows.s, rows.words(0));
        let (d, code) = (s.low_halves(high), non_linear(s));
        for block in 0..8 {
            let field =
                s.or(rows.bits(low, 4 * block, 4), s.shift_left(rows.bits(high, 16 + 2 * block, 2), s.splat_int(4)));
            out.scales[0][block] = s.mul(d, s.sub(s.convert(field), s.splat(32.0)));
        }
        for (pair, [even, odd]) in out.codes.as_chunks_mut().0.iter_mut().enumerate() {
            let words = rows.eight_words(8 + 32 * pair, 2);
            rows.nibbles(words[0], code, even);
            rows.nibbles(words[1], code, odd);
        }
    }
}

/// For spans that start `d m c:12`. The scales of odd blocks are taken `odd` times.
#[inline(always)]
fn six_bit_scales<S: Simd>(rows: &mut Turner<S>, odd: f32, out: &mut Columns<S>) {
    let (s, [factors, scales, minimums, nibbles]) = (rows.s, rows.words(0));
    let (d, less) = (s.low_halves(factors), s.sub(s.zero(), s.low_halves(s.shift_right(factors, s.splat_int(16)))));
    let d = [d, s.mul(d, s.splat(odd))];
    let later_scales = s.or(rows.field(nibbles, 0, 4, 0), rows.field(scales, 6, 2, 4));
    let later_minimums = s.or(rows.field(nibbles, 4, 4, 0), rows.field(minimums, 6, 2, 4));
    unroll!(BLOCK in [0, 1, 2, 3, 4, 5, 6, 7] {
        let [scales, minimums] = if BLOCK < 4 { [scales, minimums] } else { [later_scales, later_minimums] };
        out.scales[0][BLOCK] = s.mul(d[BLOCK % 2], s.convert(rows.bits(scales, BLOCK % 4 * 8, 6)));
        out.offsets[0][BLOCK] = s.mul(less, s.convert(rows.bits(minimums, BLOCK % 4 * 8, 6)));
    });
}

impl HasColumns for Q4_K {
    #[inline(always)]
    fn columns<S: Simd>(rows: &mut Turner<S>, _: usize, out: &mut Columns<S>) {
        // Sums in 32 bits have room for the high nibbles as they are.
        let high = if S::SHORT_SUMS { 0 } else { 4 };
        six_bit_scales(rows, 1.0 / (1 << high) as f32, out);
        for (pair, [even, odd]) in out.codes.as_chunks_mut().0.iter_mut().enumerate() {
            let words = rows.eight_words(16 + 32 * pair, 2);
            unroll!(WORD in [0, 1, 2, 3, 4, 5, 6, 7] {
                let word = words[WORD / 4][WORD % 4];
                (even[WORD], odd[WORD]) = (rows.field(word, 0, 4, 0), rows.field(word, 4, 4, high));
            });
        }
    }
}

impl HasColumns for Q5_K {
    #[inline(always)]
    fn columns<S: Simd>(rows: &mut Turner<S>, _: usize, out: &mut Columns<S>) {
        let s = rows.s;
        six_bit_scales(rows, 1.0, out);
        let high = rows.eight_words(16, 2);
        unroll!(BLOCK in [0, 2, 4, 6] {
            let low = rows.eight_words(48 + 16 * BLOCK, 2);
            unroll!(WORD in [0, 1, 2, 3, 4, 5, 6, 7] {
                let (low, high) = (low[WORD / 4][WORD % 4], high[WORD / 4][WORD % 4]);
                unroll!(ODD in [0, 1] {
                    let fifth = rows.field(high, (BLOCK + ODD) as u32, 1, 4);
                    out.codes[BLOCK + ODD][WORD] = s.or(rows.field(low, 4 * ODD as u32, 4, 0), fifth);
                });
            });
        });
    }
}

impl HasColumns for Q6_K {
    #[inline(always)]
    fn columns<S: Simd>(rows: &mut Turner<S>, _: usize, out: &mut Columns<S>) {
        // A signed byte at the top of a lane is 2²⁴ times itself.
        let (s, scales) = (rows.s, rows.words(192));
        let d = s.mul(rows.half(208), s.splat(1.0 / (1 << 24) as f32));
        for (word, &scales) in scales.iter().enumerate() {
            unroll!(BYTE in [0, 1, 2, 3] {
                let top = s.and(s.shift_left(scales, s.splat_int(24 - 8 * BYTE as u32)), s.splat_int(0xff << 24));
                out.scales[BYTE % 2][2 * word + BYTE / 2] = s.mul(d, s.convert(top));
            });
        }
        for group in 0..2 {
            let high = rows.eight_words(128 + 32 * group, 2);
            unroll!(ODD in [0, 1] {
                let low = rows.eight_words(64 * group + 32 * ODD, 2);
                unroll!(WORD in [0, 1, 2, 3, 4, 5, 6, 7] {
                    let (low, high) = (low[WORD / 4][WORD % 4], high[WORD / 4][WORD % 4]);
                    unroll!(LATE in [0, 1] {
                        let top = rows.field(high, (4 * LATE + 2 * ODD) as u32, 2, 4);
                        out.codes[4 * group + 2 * LATE + ODD][WORD] = s.or(rows.field(low, 4 * LATE as u32, 4, 0), top);
                    });
                });
            });
        }
    }
}

/// From rows that are `Staged`.
#[inline(always)]
pub fn of_staged<S: Simd>(
    rows: &mut Turner<S>,
    blocks: usize,
    [half_scales, offsets]: [bool; 2],
    out: &mut Columns<S>,
) {
    for half in 0..2 {
        for (pair, [even, odd]) in out.codes.as_chunks_mut().0.iter_mut().enumerate().take(blocks.div_ceil(2)) {
            let words = rows.eight_words(128 * half + 32 * pair, 2);
            (even.as_chunks_mut().0[half], odd.as_chunks_mut().0[half]) = (words[0], words[1]);
        }
    }
    for half in 0..1 + usize::from(half_scales) {
        out.scales[half] = must_cast(rows.eight_words(256 + 64 * half, 2));
        if offsets {
            out.offsets[half] = must_cast(rows.eight_words(288 + 64 * half, 2));
        }
    }
}
