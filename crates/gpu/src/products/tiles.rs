//! Launches `prepare.cu`, `tiles_quantised.cu` and `tiles_float.cu`.

use bytemuck::{Pod, Zeroable};
use esker_device::Result;

use super::{Sink, Source, with_offsets};
use crate::catalog::{Catalog, KernelId, Queue, Start, Weights, code_book};
use crate::compiler::KernelSpec;
use crate::scratch::{Rows, Scratch};

/// Bytes of 128 rounded values with their scales.
const RECORD_BYTES: usize = 160;

/// What `Shared` of `tiles_quantised.cu` has beside its stages and its book.
const LIST_BYTES: usize = 8 * Batches::TOKENS + 96;

/// A block that takes several stretches of rows starts only once, but the last ones then end further apart. So it takes
/// up to so many, and leaves each multiprocessor so many blocks.
const MOST_STRETCHES: usize = 4;
const LEAST_BLOCKS_EACH: usize = 32;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PrepareParameters {
    input: u64,
    gains: u64,
    picked: u64,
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
pub struct Preparation {
    kernel: KernelId,
    source: Source,
    cols: usize,
}

impl Preparation {
    pub fn new(catalog: &mut Catalog, source: Source, cols: usize) -> Self {
        Self { kernel: catalog.kernel(KernelSpec::new("prepare.cu", "prepare"), 0), source, cols }
    }

    /// Writes the rows of `input` that the list at `picked` names, as F32.
    pub fn gather(&self, queue: &Queue, input: Rows, picked: u64, rows: usize, floats: u64) -> Result<()> {
        self.run(queue, input, picked, rows, [0, floats])
    }

    fn run(&self, queue: &Queue, input: Rows, picked: u64, rows: usize, [rounded, floats]: [u64; 2]) -> Result<()> {
        let parameters = PrepareParameters {
            input: input.address,
            gains: queue.address(self.source.gains()),
            picked,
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
    tokens: u32,
    slices: u32,
    adds: u32,
    scale: f32,
    epsilon: f32,
    padding: u32,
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
            let spec = spec("tiles_float.cu", "float_tiles").define("EIGHTS", if weights.rows > 8 { 4 } else { 1 });
            let kernel = catalog.kernel(spec, 0);
            return Self { weights, output_offset, kernel, block_rows: 32, most_stretches: 1, threads: 256 };
        }
        let step = format.block_values().max(128);
        let misalignment = (format.row_bytes(step) | weights.row_bytes() | 16).trailing_zeros();
        let row_chunks = (format.row_bytes(step) + 16 - (1 << misalignment)).div_ceil(16) | 1;
        let shared_bytes = |[warps, stages]: [usize; 2]| {
            let stage = 32 * warps * row_chunks * 16 + step / 128 * Batches::TOKENS * (RECORD_BYTES + 16);
            stages * stage + LIST_BYTES + code_book(format).map_or(0, <[i8]>::len)
        };
        let hardware = catalog.hardware;
        // Decoders that keep a large block's header, and the loops without asynchronous copies, need more registers.
        let blocks = if hardware.arch.copies_in_background() && step == 128 { 3 } else { 2 };
        let fits = |shape: &[usize; 2], blocks| shared_bytes(*shape) <= hardware.shared_bytes_each(blocks);
        let twice = Some([4, 2]).filter(|shape| hardware.arch.copies_in_background() && fits(shape, blocks));
        // A block that has its multiprocessor to itself should bring more warps.
        let is_alone = hardware.arch.copies_in_background() && !fits(&[4, 1], 2);
        let once = [[8, 1], [4, 1], [2, 1]].into_iter().skip(usize::from(!is_alone)).find(|shape| fits(shape, 1));
        let shape = twice.or(once).unwrap_or([1, 1]);
        let ([warps, stages], block_rows) = (shape, 32 * shape[0]);
        let blocks = if warps > 4 { 1 } else { blocks };
        let spec = spec("tiles_quantised.cu", "quantised_tiles").define("WARPS", warps).define("STAGES", stages);
        let spec = spec.define("BLOCKS", blocks).define("SHARED_BYTES", shared_bytes(shape));
        let spec = spec.define("WHOLE_BLOCKS", weights.rows.is_multiple_of(block_rows));
        let kernel = catalog.kernel(spec, shared_bytes(shape));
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
        let any = |float| self.parts.iter().any(|part| part.weights.format.is_float() == float);
        [any(false), any(true) && !self.floats_need_no_copy()]
    }

    /// Whether `prepare` also serves `other`, which has the same source.
    pub fn prepares_for(&self, other: &Tiles) -> bool {
        self.forms().into_iter().zip(other.forms()).all(|(made, wanted)| made || !wanted)
    }

    pub fn scratch(&self, rows: usize) -> Scratch<usize> {
        let ([rounded, floats], cols) = (self.forms().map(usize::from), self.preparation.cols);
        let rounded = rounded * rows * self.preparation.source.slices() * cols.div_ceil(128) * RECORD_BYTES;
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
            0,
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
        for part in &self.parts {
            let parameters = TileParameters {
                weights: queue.place(part.weights.place),
                book: queue.address(part.weights.book),
                input: if part.weights.format.is_float() { floats.address } else { scratch.rounded },
                gains: queue.address(gains),
                stream_weights: output.stream_weights,
                input_stride: floats.stride as u32,
                output: output.rows.skip_values(part.output_offset).address,
                batches: scratch.work,
                sorted: scratch.sorted,
                uses_per_input: batches.map_or(1, |batches| batches.uses_per_input as u32),
                output_stride: output.rows.stride as u32,
                rows: part.weights.rows as u32,
                tokens: rows as u32,
                slices: source.slices() as u32,
                adds: output.adds as u32,
                scale: output.scale,
                epsilon: source.epsilon(),
                padding: 0,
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
