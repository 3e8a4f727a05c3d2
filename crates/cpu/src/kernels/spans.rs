//! Decoding spans of weights. Apart from the dot products, this is all the code that a format has.

use std::marker::PhantomData;

use crate::formats::{Blocks, BookRows, Codes, Decoder, MAX_SPAN_BYTES, Scales, WorkedRows};
use crate::simd::{Level, Simd, dispatch, unroll};

/// A span of weights whose codes are worked out a group at a time, so that few are in registers at once.
pub trait Decoded<S: Simd> {
    /// For each half. Unless the format has `HALF_SCALES`, both are the same.
    fn scales(&self) -> [Scales<S::Octet>; 2];

    /// The first and second halves of `QUADS` blocks.
    fn codes<const GROUP: usize>(&self) -> [S::Ints; 2];
}

struct Decoding<'a, S: Simd, D> {
    s: S,
    span: &'a [u8],
    book_rows: BookRows<'a>,
    decoder: PhantomData<D>,
}

impl<S: Simd, D: Decoder> Decoded<S> for Decoding<'_, S, D> {
    #[inline(always)]
    fn scales(&self) -> [Scales<S::Octet>; 2] {
        let blocks = Blocks { s: self.s.octet(), span: self.span };
        let first = D::scales(blocks, 0);
        [first, if const { D::HALF_SCALES } { D::scales(blocks, 1) } else { first }]
    }

    #[inline(always)]
    fn codes<const GROUP: usize>(&self) -> [S::Ints; 2] {
        let Decoding { s, span, ref book_rows, .. } = *self;
        let half = Codes { s, span, book_rows, first_block: GROUP * S::QUADS, half: 0 };
        [D::codes(half), D::codes(Codes { half: 1, ..half })]
    }
}

/// A whole span in registers.
pub struct Loaded<S: Simd> {
    codes: [[S::Ints; 2]; 4],
    scales: [Scales<S::Octet>; 2],
}

impl<S: Simd> Loaded<S> {
    #[inline(always)]
    pub fn of(s: S, span: &impl Decoded<S>) -> Self {
        let mut codes = [[s.splat_int(0); 2]; 4];
        unroll!(GROUP in [0, 1, 2, 3] {
            if const { GROUP * S::QUADS < 8 } {
                codes[GROUP] = span.codes::<GROUP>();
            }
        });
        Loaded { codes, scales: span.scales() }
    }
}

impl<S: Simd> Decoded<S> for Loaded<S> {
    #[inline(always)]
    fn scales(&self) -> [Scales<S::Octet>; 2] {
        self.scales
    }

    #[inline(always)]
    fn codes<const GROUP: usize>(&self) -> [S::Ints; 2] {
        self.codes[GROUP]
    }
}

/// A span of weights in memory, laid out like a span of inputs.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct Staged {
    pub codes: [[u8; 128]; 2],
    /// For each half, the scales and the offsets.
    pub scales: [[[f32; 8]; 2]; 2],
}

/// What `decode` needs beside the weights.
pub struct Scratch {
    padded: [u8; MAX_SPAN_BYTES],
    book_rows: WorkedRows,
}

impl Scratch {
    pub const fn new() -> Scratch {
        Scratch { padded: [0; _], book_rows: WorkedRows::EMPTY }
    }
}

#[cold]
#[inline(never)]
fn pad(rest: &[u8], padded: &mut [u8; MAX_SPAN_BYTES]) {
    padded.fill(0);
    padded[..rest.len()].copy_from_slice(rest);
}

/// The span at byte `at`. A row's last span may be short; it then runs on into the next row, or into zeros after the
/// last, and meets inputs of 0 there.
///
/// # Safety
/// If `is_repeat`, the last use of `scratch` was for this very span, whose book rows it still holds.
#[inline(always)]
pub unsafe fn decode<'a, S: Simd, D: Decoder>(
    s: S,
    data: &'a [u8],
    at: usize,
    scratch: &'a mut Scratch,
    is_repeat: bool,
) -> impl Decoded<S> {
    let span = if const { D::FORMAT.block_values() < 256 } && at + D::SPAN_BYTES > data.len() {
        pad(&data[at..], &mut scratch.padded);
        &scratch.padded[..D::SPAN_BYTES]
    } else {
        &data[at..at + D::SPAN_BYTES]
    };
    let mut book_rows = BookRows::new(&mut scratch.book_rows, is_repeat);
    D::book_rows(Blocks { s: s.octet(), span }, &mut book_rows);
    Decoding { s, span, book_rows, decoder: PhantomData::<D> }
}

/// Calls `work` with `s`, compiled once for each way in which `s` may read the format's code book.
#[inline(always)]
pub fn for_format<S: Simd, D: Decoder>(s: S, work: impl FnOnce(S)) {
    if const { !D::HAS_BOOK } {
        work(s);
    } else {
        s.with_fixed_look_ups(work);
    }
}

/// Decodes the spans that start at `[first, stride]` bytes into the weights, one for each place in the output.
pub type Stage = fn(Level, &[u8], [usize; 2], &mut Scratch, &mut [Staged]);

pub fn stage<D: Decoder>(
    level: Level,
    data: &[u8],
    [first, stride]: [usize; 2],
    scratch: &mut Scratch,
    out: &mut [Staged],
) {
    dispatch!(level, s => for_format::<_, D>(s, #[inline(always)] |s| {
        for (index, staged) in out.iter_mut().enumerate() {
            // SAFETY: it is no repeat.
            staged.store(s, &unsafe { decode::<_, D>(s, data, first + index * stride, scratch, false) });
        }
    }))
}

impl Staged {
    #[inline(always)]
    fn store<S: Simd>(&mut self, s: S, span: &impl Decoded<S>) {
        let scales = span.scales();
        unroll!(HALF in [0, 1] {
            s.octet().store(scales[HALF].scale, &mut self.scales[HALF][0]);
            s.octet().store(scales[HALF].offset, &mut self.scales[HALF][1]);
        });
        unroll!(GROUP in [0, 1, 2, 3] {
            if const { GROUP * S::QUADS < 8 } {
                let codes = span.codes::<GROUP>();
                unroll!(HALF in [0, 1] { s.store_ints(codes[HALF], &mut self.codes[HALF][4 * GROUP * S::LANES..]) });
            }
        });
    }
}
