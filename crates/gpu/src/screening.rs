//! Counts each row's misses in a step's first layers, and drops the drafts that have too many. See `screening.cuh`.

use bytemuck::{Pod, Zeroable};
use esker_device::{DECODE_ROWS, SCREENED_SHARE, Screening, Step};

/// `ScreenRole` of `screening.cuh`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ScreenRole {
    #[default]
    None,
    Starts,
    Counts,
    Drops,
}

impl ScreenRole {
    /// Of the layer that has so many of the card's layers with experts `before` it.
    pub fn new(before: usize, all: usize) -> Self {
        match before {
            0 => Self::Starts,
            _ if before < counted_layers(all) => Self::Counts,
            _ => Self::Drops,
        }
    }
}

fn counted_layers(all: usize) -> usize {
    ((SCREENED_SHARE * all as f32).round() as usize).max(1)
}

/// `Screen` of `screening.cuh`, and what the host keeps with it.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Screen {
    drafts: u32,
    most_misses: u32,
    /// What a miss in the counted layers stands for in all of them.
    seconds_each: f32,
    rows: u32,
}

impl Screen {
    /// For a decode step through so many `layers` with experts, in which one more miss adds `miss_seconds`.
    pub fn new(step: &Step, layers: usize, miss_seconds: f64) -> Self {
        let tentative = step.runs.iter().filter(|run| run.is_tentative);
        let seconds_each = (miss_seconds * layers as f64 / counted_layers(layers) as f64) as f32;
        Self {
            drafts: tentative.flat_map(|run| run.rows.clone().skip(1)).map(|row| 1 << row).sum(),
            most_misses: step.most_miss_seconds.map_or(u32::MAX, |seconds| (seconds / seconds_each) as u32),
            seconds_each,
            rows: step.rows.len() as u32,
        }
    }

    /// By the card's counts.
    pub fn outcome(&self, row_misses: &[u32; DECODE_ROWS]) -> Screening {
        let mut screening = Screening::default();
        for (row, &misses) in row_misses.iter().enumerate().take(if self.drafts == 0 { 0 } else { self.rows as usize })
        {
            let follows_dropped = screening.dropped << 1 >> row & 1 == 1;
            screening.dropped |= u32::from(misses > self.most_misses || follows_dropped) << row & self.drafts;
            screening.miss_seconds[row] = misses as f32 * self.seconds_each;
        }
        screening
    }
}
