//! All that lies between a mixer's input projection and its output projection.
//!
//! A core's `decode` takes up to `DECODE_ROWS` rows of any runs. Its launches depend on the number of rows alone, so a
//! graph can record them, and each row gets the bits of a step of its own. `prompt` takes any number of consecutive
//! rows of one sequence. Neither allocates, and fresh pages, states and scratch may hold anything.

mod attention;
mod delta;

pub use attention::{AttentionCore, AttentionRoom, CacheShape, PageParts};
use bytemuck::Pod;
pub use delta::DeltaCore;
use esker_device::{Error, Result};

use crate::compiler::{KernelSpec, Kernels};
use crate::desks::DeskWiring;
use crate::driver::{Kernel, Launch, Stream};

/// Device addresses, each but `chosen` a multiple of 16.
#[derive(Clone, Copy, Debug)]
pub struct MixerIo {
    /// `count` of `CardRow`.
    pub rows: u64,
    pub count: usize,
    /// F32. A row is `[q | k | v | indexer q | indexer k]` with the gates in q, or `[qkv | gate | beta | alpha]`.
    pub projected: u64,
    /// Values from one projected row to the next, a multiple of 4.
    pub stride: usize,
    /// F32, `count` × H d or `count` × Hv S: ready for the output projection.
    pub out: u64,
    /// For sparse attention: gets the rows of `Device::chosen_blocks`.
    pub chosen: u64,
    pub scratch: u64,
    pub ram: RamWiring,
}

/// How sparse attention in a decode step reaches pages in RAM. All is null if there are none.
#[derive(Clone, Copy, Debug, Default)]
pub struct RamWiring {
    pub block_cache: u64,
    pub handshake: u64,
    pub desks: DeskWiring,
}

/// The size of each part of a page, a state or the scratch is a multiple of this.
const ALIGNMENT: usize = 256;

/// `ROW_PADDING` of `tile_f16.cuh`.
const ROW_PADDING: usize = 8;

/// Bytes of an F16 matrix in shared memory.
fn padded_bytes(rows: usize, cols: usize) -> usize {
    rows * (cols + ROW_PADDING) * size_of::<u16>()
}

/// Refuses a shape that the kernels are not written for.
fn require(holds: bool, shape: std::fmt::Arguments, supported: &str) -> Result<()> {
    let message = || format!("the model has {shape}, and the card's kernels need {supported}; pass --gpus none");
    if holds { Ok(()) } else { Err(Error::Unsupported(message())) }
}

/// A kernel to build, with the shape of its blocks.
struct Recipe {
    spec: KernelSpec,
    threads: usize,
    shared_bytes: usize,
}

impl Recipe {
    fn new(spec: KernelSpec, threads: usize, shared_bytes: usize) -> Self {
        Self { spec: spec.define("SHARED_BYTES", shared_bytes), threads, shared_bytes }
    }

    fn load(&self, kernels: &Kernels) -> Result<Launcher> {
        let kernel = kernels.get(&self.spec);
        kernel.allow_shared_bytes(self.shared_bytes as u32)?;
        Ok(Launcher { kernel, threads: self.threads, shared_bytes: self.shared_bytes })
    }
}

struct Launcher {
    kernel: Kernel,
    threads: usize,
    shared_bytes: usize,
}

impl Launcher {
    fn shape(&self, grid: [usize; 3], dependent: bool) -> Launch {
        let (block, shared_bytes) = (self.threads as u32, self.shared_bytes as u32);
        Launch { grid: grid.map(|blocks| blocks as u32), block, shared_bytes, dependent }
    }

    fn launch(&self, stream: &Stream, grid: [usize; 3], dependent: bool, arguments: &impl Pod) -> Result<()> {
        stream.launch(&self.kernel, self.shape(grid, dependent), arguments)
    }

    /// The blocks that a card with this many SMs runs at once.
    fn resident_blocks(&self, sms: usize) -> Result<usize> {
        Ok(sms * self.kernel.blocks_per_sm(self.threads as u32, self.shared_bytes as u32)?.max(1) as usize)
    }
}
