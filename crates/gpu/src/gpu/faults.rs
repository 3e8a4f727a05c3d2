//! What a failure costs: the step, some speed, or the card.

use std::time::Duration;

use esker_device::{Error, Result, Step};

use super::Gpu;
use crate::exchange::Handshake;

/// The least time for which a card may be silent: far more than a slow disk's spin-up, or a share of a busy card, adds.
const PATIENCE: Duration = Duration::from_secs(60);

/// How many times longer than predicted a step may take on top of that.
const SLOWEST: f64 = 20.0;

/// Of a hard disk that seeks for each expert.
const SLOWEST_DISK_BYTES_PER_SECOND: f64 = 1e7;

/// How many decode steps run without a graph after the first setback, and how that grows with each further one.
const FIRST_CUT_STEPS: u64 = 256;
const CUT_STEPS_GROWTH: u64 = 8;

/// When decode steps stop at each router for the host. They then need no graph, and no kernel waits for the cores.
#[derive(Default)]
pub struct Cutting {
    steps_left: u64,
    setbacks: u32,
    /// The setbacks in which a kernel gave up waiting.
    stalls: u32,
}

impl Cutting {
    pub fn is_on(&self) -> bool {
        self.steps_left > 0
    }

    /// One stall may be chance. After two, the host makes no more calls to the driver while a kernel waits for it.
    pub fn trusts_driver(&self) -> bool {
        self.stalls < 2
    }

    pub fn for_good(&mut self) {
        self.steps_left = u64::MAX;
    }

    /// Returns for how many steps.
    pub fn for_a_while(&mut self) -> u64 {
        self.steps_left = FIRST_CUT_STEPS.saturating_mul(CUT_STEPS_GROWTH.saturating_pow(self.setbacks));
        self.setbacks += 1;
        self.steps_left
    }

    pub fn count_step(&mut self) {
        self.steps_left = self.steps_left.saturating_sub(1);
    }
}

impl Gpu {
    /// Does `work` under the watchdog. A failure in the middle of it leaves the host's picture of the card unsure, as
    /// with an expert whose copy was never queued, so the card is given up rather than left to answer wrongly.
    pub(super) fn guarded<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.health.check()?;
        self.health.expect_within(self.patience());
        let result = work(self);
        self.health.pause();
        match result {
            Ok(_) | Err(Error::Interrupted | Error::NotFinite | Error::Stalled | Error::Pinning(_)) => result,
            Err(error) => Err(self.health.lose(error)),
        }
    }

    pub(super) fn patience(&self) -> Duration {
        self.options.patience.unwrap_or(PATIENCE)
    }

    /// Tells the watchdog that the step goes on. All of its work on the card, and one layer's on the disk, may lie ahead.
    pub(super) fn expect_progress(&self, step: &Step) {
        self.health.expect_within(self.step_patience(step));
    }

    pub(super) fn step_patience(&self, step: &Step) -> Duration {
        let layers = self.blocks.layers.len() as f64;
        let card = self.row_seconds(step) * step.rows.len() as f64 * layers;
        let disk = self.summary.experts_on_disk_bytes as f64 / layers / SLOWEST_DISK_BYTES_PER_SECOND;
        self.patience_after(card, disk)
    }

    pub(super) fn expect_after(&self, card: f64, disk: f64) {
        self.health.expect_within(self.patience_after(card, disk));
    }

    /// The seconds are those predicted for the card, and the most for the disk.
    fn patience_after(&self, card: f64, disk: f64) -> Duration {
        let more = Duration::try_from_secs_f64(SLOWEST * card + disk).unwrap_or(Duration::MAX);
        self.patience().saturating_add(more)
    }

    /// Whether a kernel of the last step gave up waiting for the cores. If so, the hand-shake starts afresh.
    ///
    /// A healthy machine does this when the host's thread is stopped, paged out or starved of its core, and so does a
    /// tool that holds a launch until its kernels have run.
    pub(super) fn has_stalled(&mut self) -> Result<bool> {
        if self.exchange.handshake().timed_out == 0 {
            return Ok(false);
        }
        self.cutting.stalls = self.cutting.stalls.saturating_add(1);
        self.tier.iter_mut().for_each(|tier| tier.mailbox.discard());
        let flag = self.exchange.handshake_address() + std::mem::offset_of!(Handshake, timed_out) as u64;
        self.queue.stream.memset(flag, 0, 4).map(|()| true)
    }
}
