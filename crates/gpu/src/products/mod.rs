//! Matrix products. Decode steps stream the weights past a few rows; prompts work in tiles.

mod decode;
mod part;
#[cfg(test)]
mod tests;
mod tile_shape;
mod tiles;

pub use decode::{DecodeProduct, Job, Jobs, LoneRow, MOST_PARTS, Operands};
use esker_device::Result;
use esker_model::Matrix;
pub use tiles::{Batches, Tiles};

use crate::catalog::{Catalog, Constant, Queue, Weights};
use crate::scratch::{Pass, Rows, Scratch};

/// How a product's input is formed from F32 rows. `activations.cuh` has the same list.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    Plain,
    Norm {
        gains: Constant,
        epsilon: f32,
    },
    /// silu of the row's first half, times its second.
    Glu,
    /// Each row is a stream, and meets its own slice of the matrix. See `streams.cuh`.
    StreamNorm {
        gains: Constant,
        epsilon: f32,
        streams: usize,
    },
    /// silu of the mean of the slices' results, which lie side by side. In a decode step the product also mixes the
    /// streams, normed with `gains`, by its results.
    LowRank {
        gains: Constant,
        streams: usize,
    },
}

/// `MOST_STREAMS` of `streams.cuh`.
pub const MOST_STREAMS: usize = 8;

impl Source {
    fn number_and_name(self) -> (u32, &'static str) {
        match self {
            Source::Plain => (0, "Plain"),
            Source::Norm { .. } => (1, "Norm"),
            Source::Glu => (2, "Glu"),
            Source::StreamNorm { .. } => (3, "StreamNorm"),
            Source::LowRank { .. } => (4, "LowRank"),
        }
    }

    pub fn gains(self) -> Option<Constant> {
        match self {
            Source::Norm { gains, .. } | Source::StreamNorm { gains, .. } | Source::LowRank { gains, .. } => {
                Some(gains)
            }
            Source::Plain | Source::Glu => None,
        }
    }

    pub fn epsilon(self) -> f32 {
        if let Source::Norm { epsilon, .. } | Source::StreamNorm { epsilon, .. } = self { epsilon } else { 0.0 }
    }

    fn streams(self) -> usize {
        if let Source::StreamNorm { streams, .. } | Source::LowRank { streams, .. } = self { streams } else { 1 }
    }

    /// The matrix's slices, and so the input rows and the output rows for each token.
    fn slices(self) -> usize {
        if let Source::StreamNorm { streams, .. } = self { streams } else { 1 }
    }
}

/// Where a product's results go.
#[derive(Clone, Copy, Debug)]
pub struct Sink {
    pub rows: Rows,
    /// 0 to store the results, or the number of streams in a row that they are added to.
    pub adds: usize,
    /// For results that are added, and for any in a decode step.
    pub scale: f32,
    /// Each stream's own further factor, if there are several: read by a product that adds, written by `LowRank`.
    pub stream_weights: u64,
}

impl From<Rows> for Sink {
    fn from(rows: Rows) -> Self {
        Self { rows, adds: 0, scale: 1.0, stream_weights: 0 }
    }
}

/// Each matrix of a stack with the place of its first result in an output row.
pub fn with_offsets(stack: &[Weights]) -> impl Iterator<Item = (&Weights, usize)> {
    stack.iter().scan(0, |end, weights| Some((weights, std::mem::replace(end, *end + weights.rows))))
}

/// Matrices that share an input and whose results lie side by side, for either kind of step.
pub struct Projection {
    decode: DecodeProduct,
    tiles: Tiles,
}

impl Projection {
    pub fn new(catalog: &mut Catalog, source: Source, matrices: &[&Matrix]) -> Result<Self> {
        let stack = catalog.matrices(matrices);
        Self::of_stack(catalog, source, &stack)
    }

    pub fn of_stack(catalog: &mut Catalog, source: Source, stack: &[Weights]) -> Result<Self> {
        Ok(Self {
            decode: DecodeProduct::new(catalog, &[(source, stack)], 0)?,
            tiles: Tiles::new(catalog, source, stack),
        })
    }

    /// Results for each row.
    pub fn outputs(&self) -> usize {
        self.tiles.outputs()
    }

    pub fn scratch(&self, rows: usize) -> Scratch<usize> {
        self.tiles.scratch(rows)
    }

    pub fn run(&self, queue: &Queue, pass: &Pass, input: Rows, output: impl Into<Sink>) -> Result<()> {
        let output = output.into();
        if pass.decoding {
            self.decode.run(queue, pass, &[Operands::new(input, output)], None)
        } else {
            self.tiles.prepare(queue, &pass.scratch, input, pass.rows)?;
            self.tiles.run(queue, &pass.scratch, input, pass.rows, None, output)
        }
    }
}
