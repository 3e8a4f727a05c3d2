//! The product kernels on a matrix of their own, so that a probe can time what a model will run.

use esker_device::{Cores, Result};
use esker_model::Matrix;
use esker_plan::Arch;
use esker_quant::Format;

use crate::catalog::{Catalog, Hardware, Queue};
use crate::compiler::Compiler;
use crate::driver::{Context, DeviceBuffer, Graph, PinnedBuffer, Stream};
use crate::link::{Link, copy_from};
use crate::products::{Projection, Source};
use crate::scratch::{Pass, Rows, Scratch};

const FORMAT: Format = Format::Q8_0;
const NARROW_FORMAT: Format = Format::Q4_K;
const COLS: usize = 2048;

/// Rows for each multiprocessor. The streamed matrix is then several times the size of any card's cache, which on
/// AMD's is up to 128 MiB.
const STREAMED_ROWS: usize = 1024;
const STREAMED_ROWS_ON_AMD: usize = 2048;
const TILED_ROWS: usize = 64;
/// A row for each warp of a block.
const LINK_ROWS: usize = 8;

/// Of the matrix in RAM, which then has 9 MiB.
const ROWS_IN_RAM: usize = 8192;

const EXPERT_BYTES: usize = 2 << 20;

const CHAIN_LINKS: usize = 32;

const TILE_TOKENS: usize = 64;
const MOST_TOKENS: usize = 2048;

pub struct Trial {
    queue: Queue,
    streamed: Projection,
    narrow: Projection,
    chain_link: Projection,
    tiled: Projection,
    scratch: Scratch,
    input: DeviceBuffer,
    output: DeviceBuffer,
    _others: [DeviceBuffer; 2],
    /// A matrix that lies in RAM, with the queue whose constants are there.
    in_ram: (Projection, Queue, PinnedBuffer),
}

/// Only the data's length is looked at, so its zeros take no RAM.
fn blank_projection(catalog: &mut Catalog, format: Format, rows: usize) -> Result<Projection> {
    let data = vec![0; rows * format.row_bytes(COLS)].into();
    Projection::new(catalog, Source::Plain, &[&Matrix { format, rows, cols: COLS, data }])
}

/// The bytes a second at which the cores pass experts that are not pinned to the link. They lie in `source`.
pub fn staging_speed(context: &Context, cores: &dyn Cores, source: &[u8]) -> Result<f64> {
    let (mut link, to) = (Link::new(context)?, DeviceBuffer::new(context, EXPERT_BYTES)?);
    let read = |number: usize, offset, out: &mut [u8]| {
        copy_from(&source[number % (source.len() / EXPERT_BYTES) * EXPERT_BYTES..])(offset, out)
    };
    let pinned = link.measure(to.address()..to.address() + to.bytes() as u64, EXPERT_BYTES)?;
    Ok(EXPERT_BYTES as f64 / link.measure_staging(cores, (to.address(), EXPERT_BYTES), pinned, read)?)
}

impl Trial {
    pub fn new(context: &Context, compiler: &Compiler) -> Result<Self> {
        let hardware = Hardware::new(context, compiler)?;
        let sms = hardware.sms;
        let (mut catalog, mut ram_catalog) = (Catalog::new(hardware), Catalog::new(hardware));
        let in_ram = blank_projection(&mut ram_catalog, NARROW_FORMAT, ROWS_IN_RAM)?;
        let mut projection = |format, rows| blank_projection(&mut catalog, format, rows);
        let streamed_rows = if let Arch::Gfx(_) = context.card().arch { STREAMED_ROWS_ON_AMD } else { STREAMED_ROWS };
        let (streamed, tiled) = (projection(FORMAT, streamed_rows * sms)?, projection(FORMAT, TILED_ROWS * sms)?);
        let (narrow, chain_link) =
            (projection(NARROW_FORMAT, streamed_rows * sms)?, projection(FORMAT, LINK_ROWS * sms)?);
        let (sizes, stream) = (tiled.scratch(MOST_TOKENS), Stream::new(context)?);
        // As a scale of 16 or of 32 bits, this byte makes an ordinary number.
        let filled = |bytes| -> Result<_> {
            let buffer = DeviceBuffer::new(context, bytes)?;
            stream.memset(buffer.address(), 0x35, bytes).map(|()| buffer)
        };
        let (constants, scratch) = (filled(catalog.constant_bytes())?, filled(sizes.bytes())?);
        let (input, output) =
            (filled(Rows::bytes(MOST_TOKENS, COLS))?, filled(Rows::bytes(MOST_TOKENS, tiled.outputs()))?);
        let kernels = compiler.build(context, &catalog.specs(), |_, _| {})?;
        let queue = catalog.into_queue(stream, &kernels, constants.address())?;
        let pinned = PinnedBuffer::new(context, ram_catalog.constant_bytes())?;
        let ram_queue = ram_catalog.into_queue(Stream::new(context)?, &kernels, pinned.address())?;
        queue.stream.synchronize()?;
        Ok(Self {
            queue,
            streamed,
            narrow,
            chain_link,
            tiled,
            scratch: sizes.at(scratch.address()),
            input,
            output,
            _others: [constants, scratch],
            in_ram: (in_ram, ram_queue, pinned),
        })
    }

    /// Runs a decode step's product `times` times, and gives the bytes that it read.
    pub fn stream(&self, times: usize) -> Result<usize> {
        self.run(&self.streamed, 1, times)?;
        Ok(times * self.streamed.outputs() * FORMAT.row_bytes(COLS))
    }

    /// The same in a format of 4 bits. Gives the weights that it applied.
    pub fn apply(&self, times: usize) -> Result<usize> {
        self.run(&self.narrow, 1, times)?;
        Ok(times * self.narrow.outputs() * COLS)
    }

    /// The same with weights in pinned RAM. Gives the bytes that it read, less the share that ballast would take.
    pub fn read_over_link(&self, times: usize) -> Result<usize> {
        let (projection, queue, weights) = &self.in_ram;
        self.enqueue(queue, projection, 1, times)?;
        queue.stream.synchronize()?;
        let bytes = weights.bytes();
        let ballast = queue.stream.context().ballast().map_or(0, |it| it.bytes_after(bytes));
        Ok(times * (bytes * bytes / (bytes + ballast)))
    }

    /// Small products that wait for each other, recorded as a decode step's are.
    pub fn record_chain(&self) -> Result<Graph> {
        self.queue.stream.capture(|| self.enqueue(&self.queue, &self.chain_link, 1, CHAIN_LINKS))
    }

    /// Gives the number of products that it ran.
    pub fn run_chain(&self, chain: &Graph, times: usize) -> Result<usize> {
        (0..times).try_for_each(|_| chain.launch(&self.queue.stream))?;
        self.queue.stream.synchronize().map(|()| times * CHAIN_LINKS)
    }

    /// Runs a prompt's product over about so many tiles of tokens, and gives the weights that it applied.
    pub fn multiply(&self, tiles: usize) -> Result<usize> {
        let tokens = (tiles * TILE_TOKENS).min(MOST_TOKENS);
        let times = tiles * TILE_TOKENS / tokens;
        self.run(&self.tiled, tokens, times)?;
        Ok(times * tokens * self.tiled.outputs() * COLS)
    }

    fn run(&self, projection: &Projection, rows: usize, times: usize) -> Result<()> {
        self.enqueue(&self.queue, projection, rows, times)?;
        self.queue.stream.synchronize()
    }

    fn enqueue(&self, queue: &Queue, projection: &Projection, rows: usize, times: usize) -> Result<()> {
        let pass = Pass { scratch: self.scratch, first: 0, rows, decoding: rows == 1 };
        let (input, output) =
            (Rows::new(self.input.address(), COLS), Rows::new(self.output.address(), projection.outputs()));
        (0..times).try_for_each(|_| projection.run(queue, &pass, input, output))
    }
}
