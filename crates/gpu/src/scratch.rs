//! The buffers through which a step's kernels pass their results.

use std::ops::Range;

use esker_device::Run;
use esker_plan::pool::ALIGN;

use crate::catalog::Start;

macro_rules! scratch {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// Each buffer's bytes, or each one's address. Blocks take turns with them.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct Scratch<T = u64> { $($(#[$doc])* pub $name: T,)* }

        impl Scratch<usize> {
            /// Enough for either.
            pub fn or(self, other: Self) -> Self {
                Self { $($name: self.$name.max(other.$name),)* }
            }

            pub fn bytes(&self) -> usize {
                0 $(+ self.$name.next_multiple_of(ALIGN))*
            }

            pub fn at(&self, mut address: u64) -> Scratch {
                let mut take = |bytes: usize| {
                    let end = address + bytes.next_multiple_of(ALIGN) as u64;
                    std::mem::replace(&mut address, end)
                };
                Scratch { $($name: take(self.$name),)* }
            }
        }
    };
}

scratch! {
    /// For the span: N D values a row.
    residual,
    /// For the span: the n-gram table's rows, D values a row.
    looked_up,
    /// For the span: the tokens' embeddings for the draft layer, D values a row.
    embedded,
    /// For the span: what a hyper-connection reads from the streams, D values a row.
    block_input,
    /// For the span: the weights with which a block's output joins the streams.
    stream_weights,
    /// For the span: the blocks that sparse attention has chosen.
    blocks,
    /// For the span: the router's logits, and then the shared expert's.
    router,
    /// For the span: each use's expert.
    chosen,
    /// For the span: each use's weight.
    weights,
    /// In decode steps: 1 + a use's place among the cores' outputs, or else 0.
    on_cores,
    /// From here on, for a chunk. The result of a block's first product, and in a prompt all of its later ones too.
    first,
    /// In decode steps: the result of its second stage, and the shared expert's two.
    second,
    shared_hidden,
    shared_output,
    /// The draft layer's residual beside the trunk's.
    followed,
    /// For each stream, its part of a hyper-connection's low-rank values and inject logits.
    low_rank,
    /// The factors of the streams' norms.
    stream_factors,
    /// A prompt product's input, in 8-bit blocks.
    rounded,
    /// A prompt product's input, for float weights.
    floats,
    /// Attention's own in decode steps. It starts as zeros and keeps its contents.
    attention,
    /// In decode steps: what a later layer's router makes of this layer's input.
    next_logits,
    /// In decode steps: a `Landing`. It starts as zeros and keeps its contents.
    landing,
    /// Uses sorted by expert.
    sorted,
    /// Jobs or batches for the products grouped by expert.
    work,
}

/// The size of a step, for sizing its scratch.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub span: usize,
    pub chunk: usize,
}

/// Rows of F32 values.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    pub address: u64,
    /// Values from one row to the next, a multiple of 4.
    pub stride: usize,
}

impl Rows {
    pub fn new(address: u64, values: usize) -> Self {
        Self { address, stride: values.next_multiple_of(4) }
    }

    /// The bytes of `rows` rows of `values` values.
    pub fn bytes(rows: usize, values: usize) -> usize {
        4 * rows * values.next_multiple_of(4)
    }

    pub fn skip_rows(self, rows: usize) -> Self {
        self.skip_values(rows * self.stride)
    }

    pub fn skip_values(self, values: usize) -> Self {
        Self { address: self.address + 4 * values as u64, ..self }
    }
}

/// Some rows of a step on their way through one block.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    pub scratch: Scratch,
    /// The first row's place in the span.
    pub first: usize,
    pub rows: usize,
    /// Whether the decode kernels run, or those for prompts.
    pub decoding: bool,
}

impl Pass {
    /// This pass's rows of a buffer for the span.
    pub fn own(&self, address: u64, values: usize) -> Rows {
        Rows::new(address, values).skip_rows(self.first)
    }

    pub fn start(&self) -> Start {
        if self.decoding { Start::Early } else { Start::AfterEarlier }
    }

    /// Each run's rows within this pass, with the first one's place in its sequence.
    pub fn pieces(&self, runs: &[Run]) -> impl Iterator<Item = (Range<usize>, usize)> {
        runs.iter().filter_map(|run| {
            let rows = run.rows.start.max(self.first)..run.rows.end.min(self.first + self.rows);
            (!rows.is_empty()).then(|| (rows.clone(), run.start + rows.start - run.rows.start))
        })
    }

    /// Cuts the rows into the fewest parts of at most `most`, as even as whole tiles of tokens allow.
    pub fn chunks(self, most: usize) -> impl Iterator<Item = Pass> {
        let size = self.rows.div_ceil(self.rows.div_ceil(most)).next_multiple_of(128).min(most);
        (0..self.rows).step_by(size).map(move |at| Pass {
            first: self.first + at,
            rows: size.min(self.rows - at),
            ..self
        })
    }
}
