//! The inputs' pass over a turned span of a [panel](super::tiles), a tile of a few at a time.
//!
//! Where a format has a centre, each integer sum starts at minus that times its input's total, which spares the offsets.

use bytemuck::{cast_slice_mut, from_bytes};

use super::Span;
use super::activations::safe_run;
use crate::formats::columns::Columns;
use crate::memory::Grid;
use crate::simd::{Level, Simd, Trickle, UNIT_STEPS, dispatch, prefetch_for_writing, unroll};

/// One span of a panel and of the inputs.
pub struct Pass<'a> {
    pub panel: &'a [u8],
    /// Each one's first span.
    pub inputs: &'a [*const Span],
    pub span: usize,
    pub blocks: usize,
    pub centre: u8,
    /// If set, the sums go here, with a row for each input.
    pub out: Option<Grid<'a, f32>>,
}

/// Adds the products to each input's sums, which hold anything before the first span.
///
/// # Safety
/// Nobody writes the inputs or uses `out` during the call.
pub type Kernel = unsafe fn(Level, &Pass, &mut [f32], Trickle) -> Trickle;

/// The lanes, and the kernel for such a format.
pub fn choose(level: Level, max_code: usize, half_scales: bool, centre: u8) -> (usize, Kernel) {
    fn shape<S: Simd>(_: S, max_code: usize) -> (usize, usize) {
        (S::LANES, safe_run::<S>(max_code))
    }
    let (lanes, run) = dispatch!(level, s => shape(s, max_code));
    let kernel = match (run, half_scales, centre > 0) {
        (8.., false, false) => pass::<8, false, false>,
        (4.., true, false) => pass::<4, true, false>,
        (8.., false, true) => pass::<8, false, true>,
        (4.., true, true) => pass::<4, true, true>,
        (2.., false, true) => pass::<2, false, true>,
        (2.., true, true) => pass::<2, true, true>,
        (_, false, true) => pass::<1, false, true>,
        _ => unreachable!("codes of eight bits have a centre and one scale, and those with offsets have at most five"),
    };
    (lanes, kernel)
}

/// `RUN` steps of four codes are accumulated between totals.
struct Tiles<S, const RUN: usize, const HALF_SCALES: bool, const CENTRED: bool>(S);

unsafe fn pass<const RUN: usize, const HALF_SCALES: bool, const CENTRED: bool>(
    level: Level,
    pass: &Pass,
    sums: &mut [f32],
    ahead: Trickle,
) -> Trickle {
    // SAFETY: passed on from the caller.
    dispatch!(level, s => unsafe { Tiles::<_, RUN, HALF_SCALES, CENTRED>(s).add_all(pass, sums, ahead) })
}

impl<S: Simd, const RUN: usize, const HALF_SCALES: bool, const CENTRED: bool> Tiles<S, RUN, HALF_SCALES, CENTRED> {
    /// What a sum starts from, beside the centre's part.
    const ORIGIN: u32 = if CENTRED && S::FUSES { UNIT_STEPS } else { S::SUM_START };

    /// Twice the lanes come with twice the registers.
    const TILE_INPUTS: usize = if S::LANES == 16 { 6 } else { 4 };

    #[inline(always)]
    unsafe fn add_all(&self, pass: &Pass, sums: &mut [f32], mut ahead: Trickle) -> Trickle {
        if const { !S::SHORT_SUMS && RUN < 4 } {
            unreachable!("sums in 32 bits never need a short run");
        }
        let (sums, mut first): (&mut [[S::Floats; 2]], _) = (cast_slice_mut(sums), 0);
        while first < sums.len() {
            // The last two tiles are about equal, since one with few sums would wait for each.
            let left = sums.len() - first;
            let count = if left <= Self::TILE_INPUTS { left } else { left.div_ceil(2).min(Self::TILE_INPUTS) };
            let sums = &mut sums[first..first + count];
            unroll!(INPUTS in [1, 2, 3, 4, 5, 6] {
                if const { INPUTS <= Self::TILE_INPUTS } && let Ok(sums) = sums.try_into() {
                    // SAFETY: passed on from the caller.
                    unsafe { self.add_tile::<INPUTS>(pass, first, sums, &mut ahead) };
                }
            });
            first += count;
        }
        ahead
    }

    /// By half and block.
    #[inline(always)]
    fn starts(&self, x: &Span, centre: u8) -> [[u32; 8]; 2] {
        let (s, mut starts) = (self.0.octet(), [[Self::ORIGIN; 8]; 2]);
        let [first, second] = [s.load(&x.totals[0]), s.load(&x.totals[1])];
        let totals = if HALF_SCALES { [first, second] } else { [s.add(first, second); 2] };
        for half in 0..usize::from(CENTRED) << usize::from(HALF_SCALES) {
            let start =
                s.add_ints(s.round(s.mul(totals[half], s.splat(-f32::from(centre)))), s.splat_int(Self::ORIGIN));
            s.store_ints(start, cast_slice_mut(&mut starts[half]));
        }
        starts
    }

    #[inline(always)]
    unsafe fn add_tile<const INPUTS: usize>(
        &self,
        &Pass { panel, inputs, span, blocks, centre, ref out }: &Pass,
        first: usize,
        sums: &mut [[S::Floats; 2]; INPUTS],
        ahead: &mut Trickle,
    ) {
        let (s, sides): (_, &[Columns<S>; 2]) = (self.0, from_bytes(&panel[..size_of::<[Columns<S>; 2]>()]));
        let (mut x, mut starts) = ([const { &Span::ZERO }; INPUTS], [[[0; 8]; 2]; INPUTS]);
        for (input, spans) in inputs[first..first + INPUTS].iter().enumerate() {
            // SAFETY: the input has this span, and nobody writes it.
            x[input] = unsafe { &*spans.add(span) };
            starts[input] = self.starts(x[input], centre);
        }
        let out = out.map(|out| out.rows(first..first + INPUTS));
        if let Some(out) = out {
            (0..INPUTS).for_each(|input| prefetch_for_writing(out.address(input), size_of::<[S::Floats; 2]>()));
        }
        let mut own = if span == 0 { [[s.zero(); 2]; INPUTS] } else { *sums };
        for block in 0..blocks.min(8) {
            self.add_block(sides, x, &starts, block, &mut own);
            ahead.after_products::<S>(INPUTS);
        }
        let Some(out) = out else { return *sums = own };
        for (input, sums) in own.iter().enumerate() {
            // SAFETY: the caller owns `out`.
            let out = unsafe { out.write(input) };
            unroll!(SIDE in [0, 1] { s.store(sums[SIDE], &mut out[SIDE * S::LANES..]) });
        }
    }

    #[inline(always)]
    fn add_block<const INPUTS: usize>(
        &self,
        sides: &[Columns<S>; 2],
        x: [&Span; INPUTS],
        starts: &[[[u32; 8]; 2]; INPUTS],
        block: usize,
        sums: &mut [[S::Floats; 2]; INPUTS],
    ) {
        let (s, zero) = (self.0, self.0.splat_int(0));
        let (mut partials, mut totals) = ([[zero; 2]; INPUTS], [[zero; 2]; INPUTS]);
        unroll!(STEP in [0, 1, 2, 3, 4, 5, 6, 7] {
            let (half, column) = (STEP / 4, 4 * block + STEP % 4);
            let (at, scaled_steps) = if HALF_SCALES { (half, 4) } else { (0, 8) };
            // Sums in 32 bits run through all that one scale covers, and begin with this. Others get it at their end.
            let start = |input: usize| s.splat_int(if CENTRED { starts[input][at][block] } else { Self::ORIGIN });
            let codes = [sides[0].codes[block][STEP], sides[1].codes[block][STEP]];
            for input in 0..INPUTS {
                let four = s.splat_int(u32::from_ne_bytes(x[input].codes[half].as_chunks().0[column]));
                unroll!(SIDE in [0, 1] {
                    let (partial, total) = (&mut partials[input][SIDE], &mut totals[input][SIDE]);
                    let before = if !STEP.is_multiple_of(RUN) { *partial } else if S::SHORT_SUMS { zero } else { start(input) };
                    let sum = s.accumulate(before, codes[SIDE], four);
                    if const { (STEP + 1).is_multiple_of(RUN) } {
                        *total = s.settle(s.add_ints(if STEP % scaled_steps < RUN { zero } else { *total }, s.total(sum)));
                    } else {
                        *partial = s.settle(sum);
                    }
                });
            }
            if (STEP + 1).is_multiple_of(scaled_steps) {
                for input in 0..INPUTS {
                    let x = x[input];
                    let x_scale = s.splat(x.scales[block]);
                    let x_sum = s.splat(if HALF_SCALES { x.half_sums[half][block] } else { x.sums[block] });
                    unroll!(SIDE in [0, 1] {
                        let (side, sum) = (&sides[SIDE], &mut sums[input][SIDE]);
                        let total = s.add_ints(totals[input][SIDE], if S::SHORT_SUMS { start(input) } else { zero });
                        let scaled = s.scale_sum_from(Self::ORIGIN, total, side.scales[at][block]);
                        if !CENTRED {
                            *sum = s.fma(side.offsets[at][block], x_sum, *sum);
                        }
                        *sum = s.fma(scaled, x_scale, *sum);
                    });
                }
            }
        });
    }
}
