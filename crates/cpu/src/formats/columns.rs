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
    /// By half and block. Only formats with `HALF_SCALES` fill the second half.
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
        let (s, rows) = (self.s, self.rows_at::<16>(at));
        let mut quads = [s.splat_int(0); 4];
        unroll!(ROW in [0, 1, 2, 3] { quads[ROW] = s.quads(#[inline(always)] |quad| rows[4 * quad + ROW]) });
        self.ahead.after_turn::<S>();
        s.transpose_quads(quads)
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

    /// A block of 16 bytes whose low nibbles come first, each as `code` makes it.
    #[inline(always)]
    fn nibbles(&mut self, at: usize, code: impl Fn(S::Ints) -> S::Ints, out: &mut [S::Ints; 8]) {
        let words = self.words(at);
        unroll!(WORD in [0, 1, 2, 3] {
            (out[WORD], out[4 + WORD]) = (code(self.field(words[WORD], 0, 4, 0)), code(self.field(words[WORD], 4, 4, 0)));
        });
    }
}

impl<S: Simd> Columns<S> {
    /// For `value = scale (code − centre)`.
    #[inline(always)]
    fn centre(&mut self, s: S, [half, block]: [usize; 2], scale: S::Floats, centre: u8) {
        (self.scales[half][block], self.offsets[half][block]) = (scale, s.mul(scale, s.splat(-f32::from(centre))));
    }
}

pub trait HasColumns: Decoder {
    /// A format with small blocks may have fewer than eight in a row's last span.
    fn columns<S: Simd>(rows: &mut Turner<S>, blocks: usize, out: &mut Columns<S>);
}

/// As `with_decoder!`, for the formats that have columns.
macro_rules! with_columns {
    ($format:expr, $decoder:ident => $tuned:expr, $otherwise:expr) => {
        $crate::formats::with_decoder!(@match $format, $decoder, $tuned, $otherwise, Q8_0 Q4_0 IQ4_NL Q4_K Q5_K Q6_K IQ4_XS)
    };
}
pub(crate) use with_columns;

impl HasColumns for Q8_0 {
    #[inline(always)]
    fn columns<S: Simd>(rows: &mut Turner<S>, blocks: usize, out: &mut Columns<S>) {
        let s = rows.s;
        for block in 0..blocks.min(8) {
            out.centre(s, [0, block], rows.half(34 * block), 128);
            unroll!(HALF in [0, 1] {
                let words = rows.words(34 * block + 2 + 16 * HALF);
                unroll!(WORD in [0, 1, 2, 3] { out.codes[block][4 * HALF + WORD] = s.xor(words[WORD], s.splat_byte(128)) });
            });
        }
    }
}

impl HasColumns for Q4_0 {
    #[inline(always)]
    fn columns<S: Simd>(rows: &mut Turner<S>, blocks: usize, out: &mut Columns<S>) {
        for block in 0..blocks.min(8) {
            out.centre(rows.s, [0, block], rows.half(18 * block), 8);
            rows.nibbles(18 * block + 2, |nibbles| nibbles, &mut out.codes[block]);
        }
    }
}

#[inline(always)]
fn non_linear<S: Simd>(s: S) -> impl Fn(S::Ints) -> S::Ints + Copy {
    let levels = s.add_bytes(s.quads(|_| must_cast_ref(&books::IQ4_NL)), s.splat_byte(127));
    #[inline(always)]
    move |nibbles| s.lookup(levels, nibbles)
}

impl HasColumns for IQ4_NL {
    #[inline(always)]
    fn columns<S: Simd>(rows: &mut Turner<S>, blocks: usize, out: &mut Columns<S>) {
        let code = non_linear(rows.s);
        for block in 0..blocks.min(8) {
            out.centre(rows.s, [0, block], rows.half(18 * block), 127);
            rows.nibbles(18 * block + 2, code, &mut out.codes[block]);
        }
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
            out.centre(s, [0, block], s.mul(d, s.sub(s.convert(field), s.splat(32.0))), 127);
            rows.nibbles(8 + 16 * block, code, &mut out.codes[block]);
        }
    }
}

/// For spans that start `d m c:12`.
#[inline(always)]
fn six_bit_scales<S: Simd>(rows: &mut Turner<S>, out: &mut Columns<S>) {
    let (s, [factors, scales, minimums, nibbles]) = (rows.s, rows.words(0));
    let (d, less) = (s.low_halves(factors), s.sub(s.zero(), s.low_halves(s.shift_right(factors, s.splat_int(16)))));
    let later_scales = s.or(rows.field(nibbles, 0, 4, 0), rows.field(scales, 6, 2, 4));
    let later_minimums = s.or(rows.field(nibbles, 4, 4, 0), rows.field(minimums, 6, 2, 4));
    unroll!(BLOCK in [0, 1, 2, 3, 4, 5, 6, 7] {
        let [scales, minimums] = if BLOCK < 4 { [scales, minimums] } else { [later_scales, later_minimums] };
        out.scales[0][BLOCK] = s.mul(d, s.convert(rows.bits(scales, BLOCK % 4 * 8, 6)));
        out.offsets[0][BLOCK] = s.mul(less, s.convert(rows.bits(minimums, BLOCK % 4 * 8, 6)));
    });
}

impl HasColumns for Q4_K {
    #[inline(always)]
    fn columns<S: Simd>(rows: &mut Turner<S>, _: usize, out: &mut Columns<S>) {
        six_bit_scales(rows, out);
        for (pair, [even, odd]) in out.codes.as_chunks_mut().0.iter_mut().enumerate() {
            unroll!(HALF in [0, 1] {
                let words = rows.words(16 + 32 * pair + 16 * HALF);
                unroll!(WORD in [0, 1, 2, 3] {
                    even[4 * HALF + WORD] = rows.field(words[WORD], 0, 4, 0);
                    odd[4 * HALF + WORD] = rows.field(words[WORD], 4, 4, 0);
                });
            });
        }
    }
}

impl HasColumns for Q5_K {
    #[inline(always)]
    fn columns<S: Simd>(rows: &mut Turner<S>, _: usize, out: &mut Columns<S>) {
        let s = rows.s;
        six_bit_scales(rows, out);
        for half in 0..2 {
            let high = rows.words(16 + 16 * half);
            unroll!(BLOCK in [0, 2, 4, 6] {
                let low = rows.words(48 + 16 * (BLOCK + half));
                unroll!(WORD in [0, 1, 2, 3] {
                    unroll!(ODD in [0, 1] {
                        let fifth = rows.field(high[WORD], (BLOCK + ODD) as u32, 1, 4);
                        out.codes[BLOCK + ODD][4 * half + WORD] = s.or(rows.field(low[WORD], 4 * ODD as u32, 4, 0), fifth);
                    });
                });
            });
        }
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
                out.centre(s, [BYTE % 2, 2 * word + BYTE / 2], s.mul(d, s.convert(top)), 32);
            });
        }
        for (group, half) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            let high = rows.words(128 + 32 * group + 16 * half);
            unroll!(ODD in [0, 1] {
                let low = rows.words(64 * group + 32 * ODD + 16 * half);
                unroll!(WORD in [0, 1, 2, 3] {
                    unroll!(LATE in [0, 1] {
                        let top = rows.field(high[WORD], (4 * LATE + 2 * ODD) as u32, 2, 4);
                        let code = s.or(rows.field(low[WORD], 4 * LATE as u32, 4, 0), top);
                        out.codes[4 * group + 2 * LATE + ODD][4 * half + WORD] = code;
                    });
                });
            });
        }
    }
}

/// From rows that are `Staged`.
#[inline(always)]
pub fn of_staged<S: Simd>(rows: &mut Turner<S>, blocks: usize, half_scales: bool, out: &mut Columns<S>) {
    for half in 0..2 {
        for block in 0..blocks.min(8) {
            out.codes[block][4 * half..][..4].copy_from_slice(&rows.words(128 * half + 16 * block));
        }
    }
    for half in 0..1 + usize::from(half_scales) {
        for part in 0..2 {
            let at = 256 + 64 * half + 16 * part;
            out.scales[half][4 * part..][..4].copy_from_slice(&must_cast::<_, [S::Floats; 4]>(rows.words(at)));
            out.offsets[half][4 * part..][..4].copy_from_slice(&must_cast::<_, [S::Floats; 4]>(rows.words(at + 32)));
        }
    }
}
