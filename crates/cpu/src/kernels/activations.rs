//! The inputs of products: rows of floats, and the same rows as 8-bit blocks.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::formats::{BLOCK_VALUES, SPAN_VALUES};
use crate::memory::Grid;
use crate::simd::{Level, Simd, dispatch, unroll};

/// Eight blocks of 32 values. Blocks past the end of a row have a scale and sums of 0.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Span {
    /// Signed bytes: the first halves of all blocks, then the second halves.
    pub codes: [[u8; 128]; 2],
    pub scales: [f32; 8],
    /// Of each block's rounded values.
    pub sums: [f32; 8],
    pub half_sums: [[f32; 8]; 2],
    /// Of each half's codes.
    pub totals: [[f32; 8]; 2],
}

impl Span {
    pub const ZERO: Self = bytemuck::must_cast([0u8; size_of::<Self>()]);

    #[inline(always)]
    fn fill(&mut self, codes: &[u8; SPAN_VALUES], scales: &[f32; 8]) {
        let (blocks, mut totals): (&[[[u8; 16]; 2]; 8], _) = (bytemuck::must_cast_ref(codes), [[0; 8]; 2]);
        for half in 0..2 {
            for block in 0..8 {
                self.codes[half].as_chunks_mut().0[block] = blocks[block][half];
                // Unsigned bytes have an instruction for this.
                totals[half][block] =
                    blocks[block][half].iter().fold(-16 * 128, |sum, code| sum + i32::from(code ^ 128));
            }
        }
        self.scales = *scales;
        for block in 0..8 {
            let [first, second] = [totals[0][block] as f32, totals[1][block] as f32];
            (self.totals[0][block], self.totals[1][block]) = (first, second);
            (self.half_sums[0][block], self.half_sums[1][block]) = (first * scales[block], second * scales[block]);
            self.sums[block] = first * scales[block] + second * scales[block];
        }
    }
}

pub fn spans_in(cols: usize) -> usize {
    cols.div_ceil(SPAN_VALUES)
}

/// Rows in both forms.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub floats: Grid<'a, f32>,
    pub spans: Grid<'a, Span>,
}

impl<'a> Operand<'a> {
    pub fn rows(self, rows: Range<usize>) -> Self {
        Operand { floats: self.floats.rows(rows.clone()), spans: self.spans.rows(rows) }
    }

    pub fn narrowed(self, cols: usize) -> Self {
        Operand { floats: self.floats.columns(0, cols), ..self }
    }

    pub fn all(self) -> Inputs<'a> {
        Inputs { operand: self, picks: None }
    }

    pub fn picked(self, rows: &'a [u32]) -> Inputs<'a> {
        Inputs { operand: self, picks: Some(rows) }
    }

    /// Rounds whole blocks of a row's floats into its spans.
    ///
    /// # Safety
    /// Nobody writes these floats or uses these blocks during the call.
    pub unsafe fn quantize(&self, level: Level, row: usize, cols: Range<usize>) {
        assert!(cols.start.is_multiple_of(BLOCK_VALUES) && cols.end.is_multiple_of(BLOCK_VALUES));
        assert!(spans_in(cols.end) <= self.spans.width());
        let (spans, first) = (self.spans.address(row), cols.start / BLOCK_VALUES);
        // SAFETY: the blocks lie within the row's spans, and the caller rules out races.
        unsafe {
            let blocks = self.floats.columns(cols.start, cols.len()).read(row).as_chunks().0;
            dispatch!(level, s => for (index, block) in blocks.iter().enumerate() {
                store_block(spans, first + index, quantize_block(s, block));
            });
            if cols.end == self.floats.width() {
                let end = cols.end / BLOCK_VALUES;
                (end..end.next_multiple_of(8)).for_each(|block| store_block(spans, block, Block::default()));
            }
        }
    }

    /// Fills a row's spans with blocks that were rounded elsewhere, by the rule of `quantize_block`.
    ///
    /// # Safety
    /// Nobody uses the row's spans during the call.
    pub unsafe fn adopt(&self, level: Level, row: usize, codes: &[i8], scales: &[f32]) {
        let (whole, rest) = bytemuck::cast_slice::<_, u8>(codes).as_chunks();
        // SAFETY: the caller rules out races.
        let spans = unsafe { self.spans.columns(0, spans_in(codes.len())).write(row) };
        dispatch!(level, _s => for ((span, codes), scales) in spans.iter_mut().zip(whole).zip(scales.as_chunks().0) {
            span.fill(codes, scales);
        });
        if let Some(span) = spans.get_mut(whole.len()) {
            let (mut codes, mut last_scales, blocks) = ([0; SPAN_VALUES], [0.0; 8], rest.len() / BLOCK_VALUES);
            codes[..rest.len()].copy_from_slice(rest);
            last_scales[..blocks].copy_from_slice(&scales[8 * whole.len()..][..blocks]);
            span.fill(&codes, &last_scales);
        }
    }
}

#[derive(Default)]
struct Block {
    codes: [[u8; 16]; 2],
    scale: f32,
    totals: [f32; 2],
}

/// Other threads may be writing other blocks of the same span, so this makes no reference to it.
#[inline(always)]
unsafe fn store_block(spans: *mut Span, index: usize, block: Block) {
    // SAFETY: the caller owns this block of these spans.
    unsafe {
        let (span, index) = (spans.add(index / 8), index % 8);
        let half_sums = [block.totals[0] * block.scale, block.totals[1] * block.scale];
        unroll!(HALF in [0, 1] {
            (&raw mut (*span).codes[HALF]).cast::<[u8; 16]>().add(index).write(block.codes[HALF]);
            (*span).half_sums[HALF][index] = half_sums[HALF];
            (*span).totals[HALF][index] = block.totals[HALF];
        });
        (*span).scales[index] = block.scale;
        (*span).sums[index] = half_sums[0] + half_sums[1];
    }
}

/// Where products are summed in 16 bits, the scale also keeps the sum of each two neighbours within ±128. Any pair of
/// byte codes can then meet them without saturating, which spares Q8_0 a quarter of its instructions and lets narrower
/// codes be summed twice as far in 16 bits. It costs normally distributed values a third of a bit.
#[inline(always)]
fn quantize_block<S: Simd>(s: S, values: &[f32; BLOCK_VALUES]) -> Block {
    let s = s.octet();
    let mut x = [s.zero(); 4];
    let mut peak = s.zero();
    unroll!(PART in [0, 1, 2, 3] {
        x[PART] = s.load(&values[8 * PART..]);
        peak = s.max(peak, s.abs(x[PART]));
        if S::SHORT_SUMS {
            peak = s.max(peak, s.abs(s.add(x[PART], s.swap_pairs(x[PART]))));
        }
    });
    let scale = s.largest(peak) / 127.0;
    let inverse = s.splat(if scale >= f32::MIN_POSITIVE { 1.0 / scale } else { 0.0 });
    let mut codes = [s.splat_int(0); 4];
    unroll!(PART in [0, 1, 2, 3] { codes[PART] = s.round(s.mul(x[PART], inverse)) });
    let (first, second) = (s.convert(s.add_ints(codes[0], codes[1])), s.convert(s.add_ints(codes[2], codes[3])));
    let sums = s.sums([first, second, first, second]);
    let mut block = Block { scale, totals: [sums[0], sums[1]], ..Block::default() };
    s.store_ints(s.pack_bytes(codes), block.codes.as_flattened_mut());
    block
}

/// How many times codes up to `max_code` may be accumulated before the partial sums must be totalled.
pub const fn safe_run<S: Simd>(max_code: usize) -> usize {
    if S::SHORT_SUMS { i16::MAX as usize / (128 * max_code) } else { usize::MAX }
}

/// The rows of an operand that a product takes, in order.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    operand: Operand<'a>,
    picks: Option<&'a [u32]>,
}

impl Inputs<'_> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.picks.map_or(self.operand.floats.height(), <[u32]>::len)
    }

    /// The rows that there are to pick from.
    pub fn operand_rows(&self) -> usize {
        self.operand.floats.height()
    }

    pub fn cols(&self) -> usize {
        self.operand.floats.width()
    }

    pub fn part(self, range: Range<usize>) -> Self {
        match self.picks {
            Some(picks) => self.operand.picked(&picks[range]),
            None => self.operand.rows(range).all(),
        }
    }

    #[inline(always)]
    fn row(&self, input: usize) -> usize {
        self.picks.map_or(input, |picks| picks[input] as usize)
    }

    #[inline(always)]
    pub fn floats(&self, input: usize) -> *const f32 {
        self.operand.floats.address(self.row(input))
    }

    /// Points to `count` spans.
    #[inline(always)]
    pub fn spans(&self, input: usize, count: usize) -> *const Span {
        self.operand.spans.columns(0, count).address(self.row(input))
    }
}
