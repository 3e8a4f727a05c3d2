//! Ways to pull bit fields out of a span. Once inlined, every offset and shift here is a constant.

use bytemuck::pod_read_unaligned;

use super::Scales;
use crate::simd::{Simd, fetch, unroll};

const EACH_BYTE: u32 = 0x0101_0101;

#[inline(always)]
fn sixteen(span: &[u8], at: usize) -> &[u8; 16] {
    &span[at..at + 16].as_chunks().0[0]
}

/// Where a span's code-book rows are.
#[derive(Clone, Copy)]
pub enum Rows {
    /// A byte each, from this byte on. Blocks are eight bytes apart.
    Bytes(usize),
    /// In the `BookRows`.
    Worked,
}

/// What a decoder passes through memory, since loads are cheaper than moves out of a vector.
#[repr(C, align(64))]
pub struct WorkedRows {
    rows: [u32; 64],
    /// A bit for each value, in the order of a span's vectors.
    signs: [u64; 4],
}

impl WorkedRows {
    pub const EMPTY: WorkedRows = WorkedRows { rows: [0; _], signs: [0; _] };
}

/// Code-book rows, and a byte of flags for each group of eight values, that a decoder works out once for a span.
pub struct BookRows<'a> {
    /// In memory, for single loads, and in registers: a vector load would have to wait for two narrower stores.
    memory: &'a mut WorkedRows,
    held: [[u8; 32]; 8],
    /// How many rows have been set, and how many bits each has.
    count: usize,
    width: usize,
    flags: [u8; 32],
    /// `memory` has them already, from an earlier pass over the same span.
    is_repeat: bool,
}

impl<'a> BookRows<'a> {
    #[inline(always)]
    pub fn new(memory: &'a mut WorkedRows, is_repeat: bool) -> Self {
        BookRows { memory, held: [[0; _]; _], count: 0, width: 0, flags: [0; _], is_repeat }
    }

    /// `S` has eight lanes.
    #[inline(always)]
    pub fn set_flags<S: Simd>(&mut self, s: S, flags: S::Ints) {
        s.store_ints(flags, &mut self.flags);
    }

    /// Takes a byte of signs for each group of eight values. Quad q has groups 16 q to 16 q + 15, the one of that
    /// number within it at byte `at(group)`. `S` has eight lanes.
    #[inline(always)]
    pub fn set_signs<S: Simd>(&mut self, s: S, signs: S::Ints, at: impl Fn(usize) -> usize) {
        // A quad's first eight bytes are for the first halves of its four blocks.
        let order = s.ints(
            #[inline(always)]
            |lane| {
                let first = 8 * (lane % 2) + 2 * (lane / 2 % 2);
                u32::from_le_bytes([at(first) as u8, at(first + 1) as u8, at(first + 4) as u8, at(first + 5) as u8])
            },
        );
        if !self.is_repeat {
            s.store_ints(s.lookup(signs, order), bytemuck::bytes_of_mut(&mut self.memory.signs));
        }
    }

    /// Sets `count` rows to the low `width` bits of `eight(i)`, for i counting eights.
    #[inline(always)]
    pub fn set<S: Simd>(&mut self, s: S, count: usize, width: usize, eight: impl Fn(usize) -> S::Ints) {
        unroll!(EIGHTH in [0, 1, 2, 3, 4, 5, 6, 7] {
            if 8 * EIGHTH < count {
                let rows = s.and(eight(EIGHTH), s.splat_int((1 << width) - 1));
                if !self.is_repeat {
                    s.store_ints(rows, bytemuck::cast_slice_mut(&mut self.memory.rows[8 * EIGHTH..]));
                }
                s.store_ints(rows, &mut self.held[EIGHTH]);
            }
        });
        (self.count, self.width) = (count, width);
    }

    #[inline(always)]
    fn get(&self, index: usize) -> usize {
        let row = fetch(&self.memory.rows[..self.count][index]) as usize;
        // SAFETY: `set` has cut it to this width, in this pass or the earlier one.
        // Saying so spares the look-up its bounds check.
        unsafe { std::hint::assert_unchecked(row < 1 << self.width) };
        row
    }
}

/// A span seen with one lane for each of its eight blocks.
#[derive(Clone, Copy)]
pub struct Blocks<'a, S> {
    pub s: S,
    pub span: &'a [u8],
}

impl<S: Simd> Blocks<'_, S> {
    #[inline(always)]
    pub fn read<T: bytemuck::Pod>(self, at: usize) -> T {
        pod_read_unaligned(&self.span[at..at + size_of::<T>()])
    }

    /// The 16 bytes at each quad's offset.
    #[inline(always)]
    pub fn quads(self, at: impl Fn(usize) -> usize) -> S::Ints {
        self.s.quads(
            #[inline(always)]
            |quad| sixteen(self.span, at(quad)),
        )
    }

    /// The F16 at each block's byte offset.
    #[inline(always)]
    pub fn halves(self, at: impl Fn(usize) -> usize) -> S::Floats {
        self.s.halves(
            #[inline(always)]
            |block| self.read(at(block)),
        )
    }

    /// Up to nine bits for each lane, from `bit(lane)` bits after byte `start`. All lie within 16 bytes of it.
    #[inline(always)]
    pub fn bits(self, start: usize, bit: impl Fn(usize) -> usize, width: usize) -> S::Ints {
        let s = self.s;
        let base = start.min(self.span.len() - 16);
        let bytes = s.quads(|_| sixteen(self.span, base));
        let two_bytes = s.ints(|lane| 0x8080_0100 + 0x0101 * (start - base + bit(lane) / 8) as u32);
        let shifted = s.shift_right(s.lookup(bytes, two_bytes), s.ints(|lane| (bit(lane) % 8) as u32));
        s.and(shifted, s.splat_int((1 << width) - 1))
    }

    /// The bits in `mask` after each lane has moved left by `by`, or right if that is negative.
    #[inline(always)]
    pub fn moved(self, lanes: S::Ints, by: i32, mask: u32) -> S::Ints {
        let (s, distance) = (self.s, self.s.splat_int(by.unsigned_abs()));
        s.and(if by < 0 { s.shift_right(lanes, distance) } else { s.shift_left(lanes, distance) }, s.splat_int(mask))
    }

    /// `low + (high << low_width)`.
    #[inline(always)]
    pub fn join(self, low: S::Ints, high: S::Ints, low_width: u32) -> S::Ints {
        self.s.or(low, self.s.shift_left(high, self.s.splat_int(low_width)))
    }

    /// `d (step · field + base)`.
    #[inline(always)]
    pub fn affine(self, d: S::Floats, field: S::Ints, step: f32, base: f32) -> S::Floats {
        let s = self.s;
        s.mul(d, s.fma(s.convert(field), s.splat(step), s.splat(base)))
    }

    /// For `value = scale (code − centre)`.
    #[inline(always)]
    pub fn centred(self, scale: S::Floats, centre: u8) -> Scales<S> {
        Scales { scale, offset: self.s.mul(scale, self.s.splat(-f32::from(centre))) }
    }
}

/// One half of some consecutive blocks of a span, a block in each quad. Closures map a block to its place.
#[derive(Clone, Copy)]
pub struct Codes<'a, S: Simd> {
    pub s: S,
    pub span: &'a [u8],
    pub book_rows: &'a BookRows<'a>,
    pub first_block: usize,
    pub half: usize,
}

impl<S: Simd> Codes<'_, S> {
    /// The 16 bytes at each block's offset.
    #[inline(always)]
    pub fn bytes(self, at: impl Fn(usize) -> usize) -> S::Ints {
        self.s.quads(
            #[inline(always)]
            |quad| sixteen(self.span, at(self.first_block + quad)),
        )
    }

    /// A constant for each block and each of its quad's four lanes.
    #[inline(always)]
    pub fn each_lane(self, value: impl Fn(usize, usize) -> usize) -> S::Ints {
        self.s.ints(
            #[inline(always)]
            |lane| value(self.first_block + lane / 4, lane % 4) as u32,
        )
    }

    /// In every byte, `width` bits moved from bit `from(block)` to bit `to`. `from` does not fall within a vector.
    #[inline(always)]
    pub fn field(self, bytes: S::Ints, from: impl Fn(usize) -> usize, width: usize, to: usize) -> S::Ints {
        let s = self.s;
        let mut moved = bytes;
        if from(self.first_block + S::QUADS - 1) > to {
            moved = s.shift_right(moved, self.each_lane(|block, _| from(block).saturating_sub(to)));
        }
        if from(self.first_block) < to {
            moved = s.shift_left(moved, self.each_lane(|block, _| to.saturating_sub(from(block))));
        }
        s.and(moved, s.splat_byte(((1 << width) - 1) << to))
    }

    /// For blocks of 16 bytes whose low nibbles are the first half.
    #[inline(always)]
    pub fn nibbles(self, at: impl Fn(usize) -> usize) -> S::Ints {
        self.field(self.bytes(at), |_| 4 * self.half, 4, 0)
    }

    /// The two-bit fields of the K-quants, which start at byte `start`.
    #[inline(always)]
    pub fn two_bits(self, start: usize, to: usize) -> S::Ints {
        self.field(self.bytes(|block| start + 32 * (block / 4) + 16 * self.half), |block| 2 * (block % 4), 2, to)
    }

    /// `levels[index] + centre` for every byte.
    #[inline(always)]
    pub fn levels(self, levels: &[i8; 16], indices: S::Ints, centre: u8) -> S::Ints {
        let s = self.s;
        s.lookup(s.add_bytes(s.quads(|_| bytemuck::must_cast_ref(levels)), s.splat_byte(centre)), indices)
    }

    /// Byte `at(block, group)` of `bytes`' quad, repeated over each of the half's two groups of eight values.
    /// A block's groups count from 0 to 3.
    #[inline(always)]
    pub fn each_group(self, bytes: S::Ints, at: impl Fn(usize, usize) -> usize) -> S::Ints {
        self.s.lookup(bytes, self.each_lane(|block, lane| EACH_BYTE as usize * at(block, 2 * self.half + lane / 2)))
    }

    /// `each_group` for the flags of the book rows.
    #[inline(always)]
    pub fn flags(self) -> S::Ints {
        let bytes = Codes { span: &self.book_rows.flags, ..self }.bytes(|block| 16 * (block / 4));
        self.each_group(bytes, |block, group| 4 * (block % 4) + group)
    }

    /// `centre ± magnitude`, by the signs of the book rows.
    #[inline(always)]
    pub fn signed(self, magnitudes: S::Ints, centre: u8) -> S::Ints {
        let first = 128 * (self.first_block / 4) + 64 * self.half + 16 * (self.first_block % 4);
        self.s.signed(centre, magnitudes, &self.book_rows.memory.signs, first)
    }

    /// Bit i mod 8 in byte i.
    #[inline(always)]
    pub fn own_bits(self) -> S::Ints {
        self.each_lane(|_, lane| 0x0804_0201 << (4 * (lane % 2)))
    }

    /// `VALUES` values from the book for each of the half's rows.
    #[inline(always)]
    pub fn look_up<const VALUES: usize, const ROWS: usize>(self, book: &[[i8; VALUES]; ROWS], rows: Rows) -> S::Ints {
        let (s, per_half) = (self.s, 16 / VALUES);
        if s.prefers_gathers() {
            let (source, size, per_block, width) = match rows {
                Rows::Bytes(start) => (&self.span[start..], 1, 8, 8),
                Rows::Worked => (self.book_rows.held.as_flattened(), 4, 2 * per_half, self.book_rows.width),
            };
            assert!(1 << width <= ROWS);
            let at = |block: usize, row: usize| size * (per_block * block + per_half * self.half + row);
            let mut indices = Codes { span: source, ..self }.bytes(|block| at(block, 0) / 16 * 16);
            if size != VALUES {
                // Picks an index's one or two bytes, and zeros.
                let (first, step) = if size == 1 { (0x8080_8000, 1) } else { (0x8080_0100, 0x0101) };
                let places = self.each_lane(
                    #[inline(always)]
                    |block, lane| match (4 * lane / VALUES, 4 * lane % VALUES) {
                        (row, 0) => first + step * (at(block, row) % 16),
                        _ => 0x8080_8080,
                    },
                );
                indices = s.lookup(indices, places);
            }
            // SAFETY: indices have `width` bits, as checked above.
            return unsafe { s.gather(book, indices) };
        }
        if const { VALUES == 4 } {
            s.pick(
                #[inline(always)]
                |index| self.book_row(book, rows, index),
            )
        } else {
            s.pick_pairs(
                #[inline(always)]
                |index| self.book_row(book, rows, index),
            )
        }
    }

    /// The values of the vector's row number `index`.
    #[inline(always)]
    fn book_row<T: bytemuck::Pod, const VALUES: usize>(self, book: &[[i8; VALUES]], rows: Rows, index: usize) -> T {
        let per_half = 16 / VALUES;
        let (block, within) = (self.first_block + index / per_half, per_half * self.half + index % per_half);
        bytemuck::cast(
            book[match rows {
                Rows::Bytes(start) => fetch(&self.span[start + 8 * block + within]).into(),
                Rows::Worked => self.book_rows.get(2 * per_half * block + within),
            }],
        )
    }
}
