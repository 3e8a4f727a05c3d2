//! Launches `prepare.cu`, `tiles_quantised.cu` and `tiles_float.cu`.

use bytemuck::{Pod, Zeroable};
use esker_device::Result;

use super::tile_shape::{RECORD_BYTES, TileShape};
use super::{Sink, Source, with_offsets};
use crate::catalog::{Catalog, KernelId, Queue, Start, Weights};
use crate::compiler::KernelSpec;
use crate::scratch::{Rows, Scratch};

/// A block that takes several stretches of rows starts only once, but the last ones then end further apart. So it takes
/// up to so many, and leaves each multiprocessor so many blocks.
const MOST_STRETCHES: usize = 4;
const LEAST_BLOCKS_EACH: usize = 32;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PrepareParameters {
    input: u64,
    gains: u64,
    rounded: u64,
    floats: u64,
    input_stride: u32,
    cols: u32,
    rows: u32,
    source: u32,
    streams: u32,
    epsilon: f32,
}

/// Turns F32 rows into a product's input.
struct Preparation {
    kernel: KernelId,
    source: Source,
    cols: usize,
}

impl Preparation {
    fn new(catalog: &mut Catalog, source: Source, cols: usize) -> Self {
        Self { kernel: catalog.kernel(KernelSpec::new("prepare.cu", "prepare"), 0), source, cols }
    }

    fn run(&self, queue: &Queue, input: Rows, rows: usize, [rounded, floats]: [u64; 2]) -> Result<()> {
        let parameters = PrepareParameters {
            input: input.address,
            gains: queue.address(self.source.gains()),
            rounded,
            floats,
            input_stride: input.stride as u32,
            cols: self.cols as u32,
            rows: rows as u32,
            source: self.source.number_and_name().0,
            epsilon: self.source.epsilon(),
            streams: self.source.streams() as u32,
        };
        queue.launch(self.kernel, [rows.div_ceil(4), 1], 128, Start::AfterEarlier, &parameters)
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct TileParameters {
    weights: u64,
    book: u64,
    input: u64,
    gains: u64,
    output: u64,
    stream_weights: u64,
    batches: u64,
    sorted: u64,
    uses_per_input: u32,
    input_stride: u32,
    output_stride: u32,
    rows: u32,
    input_rows: u32,
    padding: u32,
    tokens: u32,
    slices: u32,
    adds: u32,
    scale: f32,
    epsilon: f32,
    is_aligned: u32,
}

/// The lists that `group` has left in the scratch.
#[derive(Clone, Copy)]
pub struct Batches {
    pub places: usize,
    pub uses_per_input: usize,
}

impl Batches {
    /// The most uses in one.
    pub const TOKENS: usize = 64;
}

struct Tiled {
    weights: Weights,
    output_offset: usize,
    kernel: KernelId,
    block_rows: usize,
    most_stretches: usize,
    threads: u32,
}

impl Tiled {
    fn new(catalog: &mut Catalog, weights: Weights, output_offset: usize) -> Self {
        let Weights { format, cols, .. } = weights;
        let spec = |file, entry| {
            KernelSpec::new(file, entry)
                .define("FORMAT", weights.decoder())
                .define("COLS", cols)
                .define("GROUPED", weights.is_grouped())
        };
        if format.is_float() {
            let (spec, block_rows) = if catalog.hardware.arch.multiplies_bf16() {
                (spec("tiles_float_mma.cu", "float_tiles").define("SIXTEENS", weights.rows.div_ceil(16).min(4)), 64)
            } else {
                (spec("tiles_float.cu", "float_tiles").define("EIGHTS", if weights.rows > 8 { 4 } else { 1 }), 32)
            };
            let kernel = catalog.kernel(spec, 0);
            return Self { weights, output_offset, kernel, block_rows, most_stretches: 1, threads: 256 };
        }
        let shape = TileShape::new(catalog.hardware, weights);
        let (TileShape { warps, exchanges_words, shared_bytes }, block_rows) = (shape, shape.rows());
        let spec = spec("tiles_quantised.cu", "quantised_tiles")
            .define("WARPS", warps)
            .define("EXCHANGES_WORDS", exchanges_words)
            .define("SHARED_BYTES", shared_bytes)
            .define("WHOLE_BLOCKS", weights.rows.is_multiple_of(block_rows));
        let kernel = catalog.kernel(spec, shared_bytes);
        Self { weights, output_offset, kernel, block_rows, most_stretches: MOST_STRETCHES, threads: block_rows as u32 }
    }
}

/// Matrices that share an input and whose results lie side by side, for prompts.
pub struct Tiles {
    preparation: Preparation,
    parts: Vec<Tiled>,
}

impl Tiles {
    pub fn new(catalog: &mut Catalog, source: Source, stack: &[Weights]) -> Self {
        let preparation = Preparation::new(catalog, source, stack[0].cols);
        Self {
            preparation,
            parts: with_offsets(stack).map(|(weights, at)| Tiled::new(catalog, *weights, at)).collect(),
        }
    }

    pub fn outputs(&self) -> usize {
        self.parts.iter().map(|part| part.weights.rows).sum()
    }

    /// Whether float matrices can read the input rows as they are.
    fn floats_need_no_copy(&self) -> bool {
        !matches!(self.preparation.source, Source::Glu | Source::LowRank { .. })
    }

    /// Whether `prepare` makes rounded inputs, and whether it makes F32.
    fn forms(&self) -> [bool; 2] {
        [self.has_part(false), self.has_part(true) && !self.floats_need_no_copy()]
    }

    fn has_part(&self, is_float: bool) -> bool {
        self.parts.iter().any(|part| part.weights.format.is_float() == is_float)
    }

    /// Whether `run` reads the input rows themselves, and not only what `prepare` has made of them.
    pub fn reads_input(&self) -> bool {
        self.has_part(true) && self.floats_need_no_copy()
    }

    /// Whether `prepare` also serves `other`, which has the same source.
    pub fn prepares_for(&self, other: &Tiles) -> bool {
        self.forms().into_iter().zip(other.forms()).all(|(made, wanted)| made || !wanted)
    }

    pub fn scratch(&self, rows: usize) -> Scratch<usize> {
        let ([rounded, floats], cols) = (self.forms().map(usize::from), self.preparation.cols);
        let padded_rows = (rows * self.preparation.source.slices()).next_multiple_of(4);
        let rounded = rounded * padded_rows * cols.div_ceil(128) * RECORD_BYTES;
        Scratch { rounded, floats: floats * Rows::bytes(rows, cols), ..Scratch::default() }
    }

    pub fn prepare(&self, queue: &Queue, scratch: &Scratch, input: Rows, rows: usize) -> Result<()> {
        let [rounded, floats] = self.forms().map(u64::from);
        if rounded + floats == 0 {
            return Ok(());
        }
        self.preparation.run(
            queue,
            input,
            rows * self.preparation.source.slices(),
            [rounded * scratch.rounded, floats * scratch.floats],
        )
    }

    /// Multiplies `input`, which `prepare` has seen last.
    pub fn run(
        &self,
        queue: &Queue,
        scratch: &Scratch,
        input: Rows,
        rows: usize,
        batches: Option<Batches>,
        output: Sink,
    ) -> Result<()> {
        let Preparation { source, cols, .. } = self.preparation;
        let (floats, gains) =
            if self.floats_need_no_copy() { (input, source.gains()) } else { (Rows::new(scratch.floats, cols), None) };
        let uses_per_input = batches.map_or(1, |batches| batches.uses_per_input);
        for part in &self.parts {
            let address = output.rows.skip_values(part.output_offset).address;
            let is_aligned = address.is_multiple_of(16) && (output.rows.stride | part.weights.rows).is_multiple_of(4);
            let parameters = TileParameters {
                weights: queue.place(part.weights.place),
                book: queue.address(part.weights.book),
                input: if part.weights.format.is_float() { floats.address } else { scratch.rounded },
                gains: queue.address(gains),
                stream_weights: output.stream_weights,
                input_stride: floats.stride as u32,
                output: address,
                batches: scratch.work,
                sorted: scratch.sorted,
                uses_per_input: uses_per_input as u32,
                output_stride: output.rows.stride as u32,
                rows: part.weights.rows as u32,
                input_rows: (rows / uses_per_input * source.slices()) as u32,
                padding: 0,
                tokens: rows as u32,
                slices: source.slices() as u32,
                adds: output.adds as u32,
                scale: output.scale,
                epsilon: source.epsilon(),
                is_aligned: is_aligned.into(),
            };
            let token_blocks = batches.map_or(rows.div_ceil(Batches::TOKENS), |batches| batches.places);
            let (stretches, lists) = (part.weights.rows.div_ceil(part.block_rows), token_blocks * source.slices());
            let each = stretches * lists / (LEAST_BLOCKS_EACH * queue.stream.context().sms() as usize);
            let grid = [stretches.div_ceil(each.clamp(1, part.most_stretches)), lists];
            queue.launch(part.kernel, grid, part.threads, Start::AfterEarlier, &parameters)?;
        }
        Ok(())
    }
}
