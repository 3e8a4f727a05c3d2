//! Counts each row's misses layer by layer, and drops the drafts that keep having too many. See `screening.cuh`.

use bytemuck::{Pod, Zeroable};
use esker_device::{DECODE_ROWS, Screening, Step};

/// `NO_EXPERT` of `screening.cuh`.
pub const NO_EXPERT: u32 = u32::MAX;

/// `ScreenRole` of `screening.cuh`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ScreenRole {
    #[default]
    None,
    Starts,
    GoesOn,
}

/// `RowMisses` of `screening.cuh`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct RowMisses {
    misses: u16,
    layers: u16,
    least_rate: f32,
}

/// `Screen` of `screening.cuh`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Screen {
    drafts: u32,
    most_rate: f32,
    most_layers: u32,
    /// What one miss in each layer adds to the step. The card does not read it.
    rate_seconds: f32,
}

impl Screen {
    /// For a decode step through so many `layers` with experts, in which one more miss adds `miss_seconds`.
    pub fn new(step: &Step, layers: usize, miss_seconds: f64) -> Self {
        let tentative = step.runs.iter().filter(|run| run.is_tentative);
        let rate_seconds = (miss_seconds * layers as f64) as f32;
        Self {
            drafts: tentative.flat_map(|run| run.rows.clone().skip(1)).map(|row| 1 << row).sum(),
            most_rate: step.most_miss_seconds.map_or(f32::MAX, |seconds| seconds / rate_seconds),
            most_layers: 2 * layers as u32 / 3,
            rate_seconds,
        }
    }

    /// By the card's counts, which are those of the step's rows if it has drafts.
    pub fn outcome(&self, rows: &[RowMisses; DECODE_ROWS], dropped: u32) -> Screening {
        let mut screening = Screening { dropped: dropped & self.drafts, ..Screening::default() };
        for (row, own) in rows.iter().enumerate().take(self.drafts.checked_ilog2().map_or(0, |last| 1 + last as usize))
        {
            screening.miss_seconds[row] = self.rate_seconds * f32::from(own.misses) / f32::from(own.layers.max(1));
            screening.least_seconds[row] = self.rate_seconds * own.least_rate;
        }
        screening
    }
}
