//! The fused steps that a device runs.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::{Health, KvType, PageId, Part, Screening, StateId, Step, Storage, TowerDevice};

/// One fused step over all rows. The number is the model's layer. `reference` gives the mathematics.
///
/// Each block reads the residual through its `Read` and adds its output back. Activations that meet quantised weights
/// may be rounded to 8-bit blocks, and K, V and the operands of attention and the chunked delta net to F16.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// Advances the layer's convolution history.
    Ngram(usize),
    /// Stores each row's K and V in its page.
    Attention(usize),
    /// Advances each run's recurrent state.
    DeltaNet(usize),
    Dense(usize),
    /// The k largest router logits win, the lower expert among equals. Outputs are summed in rank order.
    Experts(usize),
    /// The output head and `Step::draws`. Leaves the residual as it is.
    Sample,
    /// The draft layer stores K and V for the rows that the trunk has just run. Each row joins its token with the
    /// residual of the token before, so a state keeps its last row's. Leaves the residual as it is.
    Follow,
    /// Turns `Input::Embeddings` into the draft layer's residual. Each run is one row, which joins the residual that
    /// its state has from `Op::Follow`, or if `chained` from `Op::Guess`.
    Join {
        chained: bool,
    },
    /// `Op::Sample` through the draft layer's head, with one draw for each row in order. Each state keeps its row's
    /// residual, apart from that of `Op::Follow`.
    Guess,
}

/// Where a step's residual comes from.
#[derive(Clone, Copy)]
pub enum Input<'a> {
    /// `Step::embed`.
    Embeddings,
    /// Rows × N D values, as an earlier stage left them.
    Residual(&'a [f32]),
    /// The same, at the earlier stage's `Device::residual_address`. That stage stays idle until `taken` is called.
    OnCard { address: u64, taken: &'a (dyn Fn() + Sync) },
}

/// What a device must be able to hold. It proves this when it opens, and takes memory as it is used.
#[derive(Clone, Debug)]
pub struct Capacity {
    /// The model's layers that it runs. The device whose range ends the model also has the output head.
    pub layers: Range<usize>,
    /// Tokens in the longest sequence.
    pub context: usize,
    /// Every `PageId` is below this.
    pub pages: usize,
    /// Every `StateId` is below this.
    pub states: usize,
    /// Rows in the largest step; at least `DECODE_ROWS`.
    pub span: usize,
    pub kv: KvType,
}

/// Counts since the device opened. A use is one expert for one row.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    /// Uses in decode steps that were served from the card's memory, over the link, and by the cores.
    pub hits: u64,
    pub link_misses: u64,
    pub core_misses: u64,
    /// Experts of `link_misses` that had been copied ahead, on a guess. Each counts once in a step.
    pub guessed: u64,
    /// The part of `core_misses` that the host passed on to a card that holds only experts.
    pub peer_misses: u64,
    /// Tokens in RAM that the cores have attended to for a card, over all rows and layers.
    pub core_keys: u64,
    /// Blocks in RAM that decode steps have chosen, by KV head: those in the card's block cache, and those that it lacked.
    pub found_blocks: u64,
    pub missed_blocks: u64,
    /// Drafts that any stage has dropped. Only a pipeline counts them.
    pub dropped_drafts: u64,
    /// Experts on the card now, and experts in the device's layers.
    pub experts_cached: usize,
    pub experts: usize,
    /// Experts that entered the cache.
    pub admissions: u64,
    /// All that the process holds on the card, the driver's share included.
    pub vram_bytes: usize,
}

#[derive(Clone, Debug)]
pub struct KernelTime {
    pub name: String,
    /// The defines that tell kernels of one name apart.
    pub variant: String,
    pub launches: u64,
    /// Includes the gap that the two events add to each launch.
    pub total: Duration,
}

/// Runs a range of a model's layers.
pub trait Device: Send {
    /// Runs `ops` in order and returns when they are done. An op that draws writes a token for each draw into `tokens`.
    /// A device may record what it does for a list of ops and a number of rows, and replay it.
    fn run(&mut self, step: &Step, input: Input<'_>, ops: &[Op], tokens: &mut [u32]) -> Result<()>;

    /// Advances the state of each tentative run of the last `step` by its first rows, to the bits that single steps
    /// would give. `kept` counts them for every run, and at 0 the state stays as it was. No weights are read, and the
    /// residual stays as it is.
    fn commit(&mut self, step: &Step, kept: &[usize]) -> Result<()>;

    /// Of the last `run`, if that had drafts and the device lacks experts.
    fn screening(&self) -> Screening {
        Screening::default()
    }

    /// For each draw of the last `Op::Guess`, the probability of the draft layer's likeliest token at temperature 1.
    fn confidences(&mut self, out: &mut [f32]) -> Result<()>;

    /// The residual after the last `run`: rows × N D values.
    fn residual(&mut self, out: &mut [f32]) -> Result<()>;

    /// Where that residual lies, if the next stage can copy it from there.
    fn residual_address(&self) -> Option<u64> {
        None
    }

    /// The model's own logits for some rows of the last `run`, or the draft layer's after `Op::Guess`: rows × V values.
    fn logits(&mut self, rows: Range<usize>, out: &mut [f32]) -> Result<()>;

    /// The choices of the last `Op::Experts` that ran: rows × k experts, best first. A dropped row has `u32::MAX`.
    fn routing(&mut self, out: &mut [u32]) -> Result<()>;

    /// The choices of the last `Op::Attention` that ran, which was sparse: for each row the B / c blocks that it kept,
    /// in rising order. A row that had no more to choose from holds anything.
    fn chosen_blocks(&mut self, _out: &mut [u32]) -> Result<()> {
        Err(Error::Unsupported("this device does not say which blocks it attends to; check another".into()))
    }

    fn copy_state(&mut self, from: StateId, to: StateId) -> Result<()>;

    /// Before the first step: offers RAM for so many of the states that are saved to and copied but never run. A card
    /// takes it if experts can use their room. Returns the bytes taken.
    fn shelve_states(&mut self, _states: usize) -> usize {
        0
    }

    fn copy_page(&mut self, from: PageId, to: PageId) -> Result<()>;

    fn storage(&self) -> Storage;

    /// Copies out `storage().bytes(part)` bytes, in the device's own layout.
    fn read_part(&mut self, part: Part, out: &mut [u8]) -> Result<()>;

    /// Takes what `read_part` gave for any part of the same kind, on a device with the same model and `storage`.
    fn write_part(&mut self, part: Part, bytes: &[u8]) -> Result<()>;

    /// A card that was opened with a vision tower, and has room for it, runs that too.
    fn tower(&mut self) -> Option<&mut dyn TowerDevice> {
        None
    }

    /// No step is coming soon: workers may sleep, and what is worth keeping may be stored.
    fn rest(&mut self) {}

    /// For a device that can be lost or get stuck. Once lost, it fails every call.
    fn health(&self) -> Option<Arc<Health>> {
        None
    }

    fn counters(&self) -> Counters {
        Counters::default()
    }

    /// Names the card, and appends the experts.
    fn view(&self, _view: &mut crate::View) {}

    /// From now on a card times every kernel, alone and outside any graph.
    fn start_profile(&mut self) {}

    /// The costliest kernel comes first.
    fn finish_profile(&mut self) -> Result<Vec<KernelTime>> {
        Ok(Vec::new())
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message names the cause and the cure.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The model, or what was asked of it, does not fit the memory.
    #[error("{0}")]
    Memory(String),
    /// The system would not pin RAM that a card needs.
    #[error("{0}")]
    Pinning(String),
    /// The device cannot run this model.
    #[error("{0}")]
    Unsupported(String),
    /// The driver, the compiler, the card or a file failed.
    #[error("{0}")]
    Fault(String),
    #[error("the model's logits are not finite; its file may be damaged, so download it again")]
    NotFinite,
    /// By `Step::interrupt`. The states that the step names, and its rows' places in the pages, hold anything.
    #[error("the step was interrupted")]
    Interrupted,
    /// A decode step is void, and what it wrote holds anything, as after `Interrupted`. The device goes on.
    #[error("the card waited a second for the cores; close programs that keep them busy")]
    Stalled,
}
