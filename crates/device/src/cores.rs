//! What a card asks of the processor.

use std::ops::Range;

use esker_model::{Experts, MatrixStack};

use crate::PageBlocks;

/// Rows for one expert whose weights are in RAM.
#[derive(Clone, Debug)]
pub struct ExpertJob {
    /// Where the expert starts in `Misses::weights`, or if those are empty its number.
    pub offset: usize,
    /// Its part of `Misses::inputs`, and so of the outputs. Jobs cover the inputs in order.
    pub uses: Range<usize>,
}

/// The values that share a scale in rounded rows.
pub const ROUNDED_BLOCK: usize = 32;

/// Rows of D values, already normed.
#[derive(Clone, Copy)]
pub enum Rows<'a> {
    Floats(&'a [f32]),
    /// Only for quantised gate and up matrices, and as `Cores::bounds_pairs` asks.
    Rounded {
        codes: &'a [i8],
        scales: &'a [f32],
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RowForm {
    Floats,
    Rounded { bounds_pairs: bool },
}

impl RowForm {
    /// The narrowest that a layer's products take.
    pub fn of(layer: &Experts, bounds_pairs: bool) -> Self {
        if layer.gate.format.is_float() || layer.up.format.is_float() {
            Self::Floats
        } else {
            Self::Rounded { bounds_pairs }
        }
    }

    pub fn row_bytes(self, width: usize) -> usize {
        if self == Self::Floats { 4 * width } else { width + 4 * width / ROUNDED_BLOCK }
    }
}

impl Rows<'_> {
    pub fn to_floats(self, row: usize, width: usize) -> Vec<f32> {
        let value = |at: usize| match self {
            Self::Floats(values) => values[at],
            Self::Rounded { codes, scales } => f32::from(codes[at]) * scales[at / ROUNDED_BLOCK],
        };
        (row * width..(row + 1) * width).map(value).collect()
    }
}

/// The experts of one layer that the card leaves to the cores.
pub struct Misses<'a> {
    /// For shapes and formats, and for the weights if `weights` is empty.
    pub layer: &'a Experts,
    /// Each expert is its gate, up and down matrices as in the file, back to back.
    pub weights: &'a [u8],
    pub jobs: &'a [ExpertJob],
    /// For each use, a row of `x`.
    pub inputs: &'a [u32],
    pub x: Rows<'a>,
}

impl<'a> Misses<'a> {
    /// A job's gate, up and down matrices, each with the stack that gives its shape.
    pub fn matrices(&self, job: &ExpertJob) -> [(&'a MatrixStack, &'a [u8]); 3] {
        let (layer, weights, mut end) = (self.layer, self.weights, job.offset);
        [&layer.gate, &layer.up, &layer.down].map(|stack| {
            end += stack.matrix_bytes();
            (
                stack,
                if weights.is_empty() { stack.expert(job.offset) } else { &weights[end - stack.matrix_bytes()..end] },
            )
        })
    }
}

/// The worker pool. The caller works too, and no call allocates once it has seen its largest size.
pub trait Cores: Send + Sync {
    /// Writes `down (silu(gate x) ⊙ up x)`, unweighted: uses × D values.
    fn run_experts(&self, misses: &Misses<'_>, out: &mut [f32]);

    /// The same, but the caller first calls `beside`, which must not use the pool. The others need not wait for that.
    fn run_experts_beside(&self, misses: &Misses<'_>, out: &mut [f32], beside: &mut dyn FnMut()) {
        beside();
        self.run_experts(misses, out);
    }

    /// Whether the codes of rounded rows must add up to within ±128 in each pair of neighbours. All cores can take such.
    fn bounds_pairs(&self) -> bool {
        true
    }

    /// Names the experts that `layer`, the next but one, will probably leave to the cores, the likeliest first. Workers that
    /// are awake may make them ready while they wait, which changes no result.
    ///
    /// # Safety
    /// The experts' bytes stay in place and unchanged until `forget_expected` has returned, or the cores are dropped.
    unsafe fn expect(&self, _layer: &Experts, _experts: &mut dyn Iterator<Item = &[u8]>) {}

    fn forget_expected(&self) {}

    /// Writes each head's weighted mean of the blocks' values, and the logarithm of the sum of its weights.
    fn attend(&self, blocks: &PageBlocks<'_>, means: &mut [f32], log_weights: &mut [f32]) {
        blocks.attend_plainly(means, log_weights);
    }

    /// Calls `task` for every index below `count`, on all workers.
    fn parallel(&self, count: usize, task: &(dyn Fn(usize) + Sync));

    /// Workers spin from now until `rest`, so that a call costs about a microsecond to start.
    fn wake(&self);

    fn rest(&self);
}
