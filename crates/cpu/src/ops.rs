//! The device's fused steps, each a few jobs of the pool over one chunk of a step's rows.

pub mod attention;
pub mod delta_net;
pub mod feed_forward;
pub mod glu;
mod indexer;
pub mod journal;
pub mod ngram;
pub mod page_blocks;
pub mod products;
pub mod residual;
mod rotation;
pub mod sampling;

use std::ops::Range;

use esker_device::{DECODE_ROWS, PAGE_TOKENS, PageId, Run, Step};
use esker_model::Model;

use crate::Workers;
use crate::memory::Grid;
use crate::sequences::Slots;

/// Some rows of a step, and all that an op reads beside them. Rows are numbered from the chunk's first.
#[derive(Clone, Copy)]
pub struct Chunk<'a> {
    pub workers: &'a Workers,
    pub model: &'a Model,
    pub step: &'a Step,
    pub pages: &'a Slots<u8>,
    pub states: &'a Slots<f32>,
    /// In a step with tentative runs, a row for each of its own: what a commit needs to repeat the op's recurrence.
    pub journal: Option<Grid<'a, f32>>,
    pub first_row: usize,
    pub rows: usize,
}

/// A row as a token of its sequence.
#[derive(Clone, Copy)]
pub struct Token<'a> {
    pub index: usize,
    pub position: [u32; 3],
    pub pages: &'a [PageId],
}

/// A run's rows within a chunk.
pub struct Piece {
    pub rows: Range<usize>,
    pub starts_sequence: bool,
    pub state: u32,
}

impl<'a> Chunk<'a> {
    pub fn is_decode(&self) -> bool {
        self.step.rows.len() <= DECODE_ROWS
    }

    pub fn run_of(&self, row: usize) -> &'a Run {
        &self.step.runs[self.step.runs.partition_point(|run| run.rows.end <= self.first_row + row)]
    }

    pub fn token(&self, row: usize) -> Token<'a> {
        let (run, row) = (self.run_of(row), self.first_row + row);
        let pages = &self.step.pages[run.pages.clone()];
        Token { index: run.start + row - run.rows.start, position: self.step.rows[row].position, pages }
    }

    pub fn piece(&self, run: &Run) -> Piece {
        let within = |row: usize| row.saturating_sub(self.first_row).min(self.rows);
        let rows = within(run.rows.start)..within(run.rows.end);
        let starts_sequence = run.start == 0 && run.rows.start >= self.first_row && !rows.is_empty();
        Piece { rows, starts_sequence, state: run.state.0 }
    }

    /// A part of the page that holds the sequence's token number `index`.
    #[inline]
    pub fn page(&self, pages: &[PageId], index: usize, offset: usize, shape: [usize; 2]) -> Grid<'a, u8> {
        self.pages.grid(pages[index / PAGE_TOKENS].0, offset, shape)
    }
}
