//! Cutting gated blocks into tasks.
//!
//! Each task takes three quarters of a thread's share of what is left of its phase. So the first are long, which reads
//! RAM best, and all threads finish together however few the blocks are, and however unequal the cores.

use std::ops::Range;
use std::sync::atomic::Ordering::AcqRel;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use esker_quant::Format;

use super::Glu;
use crate::formats::BLOCK_VALUES;
use crate::kernels::Regime;
use crate::kernels::vector::GRAIN;
use crate::ops::products::{INPUTS_PER_TASK, LEAST_TASK_BYTES, MOST_TASK_BYTES, TILED_ROWS, even_parts};
use crate::pool::{Apart, LOCAL_FLOATS};

const HALF_BLOCK: usize = BLOCK_VALUES / 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Hidden,
    Down,
}

/// Some of a block's uses.
pub struct Batch {
    pub glu: usize,
    pub uses: Range<usize>,
    /// By phase: the rows of weights, and the bytes in each.
    shapes: [[usize; 2]; 2],
    formats: [Format; 2],
    pub hidden_tasks_left: Apart<AtomicUsize>,
}

/// Rows of one batch's weights. Hidden values come in whole blocks, or as the halves of one in neighbouring tasks.
pub struct Task {
    pub phase: Phase,
    pub batch: u32,
    rows: Range<u32>,
    /// In the first of two halves: whether one of them is done.
    is_half_done: AtomicBool,
}

#[derive(Default)]
pub struct GluPlan {
    pub(super) batches: Vec<Batch>,
    pub(super) tasks: Vec<Task>,
}

impl Task {
    pub fn rows(&self) -> Range<usize> {
        self.rows.start as usize..self.rows.end as usize
    }
}

/// The hidden values that are whole blocks now that task `index` has made its own. Ask once.
pub fn completed_blocks(tasks: &[Task], index: usize) -> Option<Range<usize>> {
    let rows = tasks[index].rows();
    if rows.len() != HALF_BLOCK {
        return Some(rows);
    }
    let first = &tasks[index - rows.start / HALF_BLOCK % 2];
    first.is_half_done.swap(true, AcqRel).then(|| first.rows().start..first.rows().start + BLOCK_VALUES)
}

impl Batch {
    /// Fetching and decoding a row costs about as much as two more inputs.
    fn row_cost(&self, phase: Phase) -> usize {
        self.shapes[phase as usize][1] * (2 + self.uses.len())
    }

    /// The rows in a task when `share` is each thread's part of the cost that is left.
    fn task_rows(&self, phase: Phase, regime: Regime, share: usize) -> usize {
        let (row_bytes, share_rows) = (self.shapes[phase as usize][1], share / self.row_cost(phase));
        let rows = (3 * share_rows / 4).min(MOST_TASK_BYTES / row_bytes);
        let rows = if phase == Phase::Hidden { rows.min(LOCAL_FLOATS / INPUTS_PER_TASK) } else { rows };
        let grain = match phase {
            _ if regime.is_tiled(self.formats[phase as usize], self.uses.len()) => TILED_ROWS,
            Phase::Hidden if share_rows <= HALF_BLOCK => return HALF_BLOCK,
            Phase::Hidden => BLOCK_VALUES,
            Phase::Down => return rows.max(LEAST_TASK_BYTES / row_bytes).max(1).next_multiple_of(GRAIN),
        };
        (rows / grain).max(1) * grain
    }
}

impl GluPlan {
    /// Room for so many blocks and uses, and for `rows` hidden values and outputs in each.
    pub fn with_capacity(glus: usize, uses: usize, rows: usize) -> GluPlan {
        let batches = glus + uses / INPUTS_PER_TASK;
        GluPlan { batches: Vec::with_capacity(batches), tasks: Vec::with_capacity(batches * rows.div_ceil(GRAIN)) }
    }

    pub(super) fn plan<'a>(&mut self, glus: impl Iterator<Item = Glu<'a>>, regime: Regime, threads: usize) {
        self.batches.clear();
        self.tasks.clear();
        for (glu, Glu { gate, up, down, uses }) in glus.enumerate().filter(|(_, glu)| !glu.uses.is_empty()) {
            let shapes = [[gate.rows, gate.row_bytes() + up.row_bytes()], [down.rows, down.row_bytes()]];
            let formats = [gate.format, down.format];
            let batch = |uses| Batch { glu, uses, shapes, formats, hidden_tasks_left: Apart::default() };
            self.batches.extend(even_parts(uses, INPUTS_PER_TASK).map(batch));
        }
        for phase in [Phase::Hidden, Phase::Down] {
            let height = |batch: &Batch| batch.shapes[phase as usize][0];
            let mut cost_left: usize = self.batches.iter().map(|batch| height(batch) * batch.row_cost(phase)).sum();
            for (number, batch) in (0..).zip(&mut self.batches) {
                let (first_task, mut start) = (self.tasks.len(), 0);
                while start < height(batch) {
                    let end = height(batch).min(start + batch.task_rows(phase, regime, cost_left / threads));
                    let rows = start as u32..end as u32;
                    self.tasks.push(Task { phase, batch: number, rows, is_half_done: false.into() });
                    (cost_left, start) = (cost_left - (end - start) * batch.row_cost(phase), end);
                }
                if phase == Phase::Hidden {
                    *batch.hidden_tasks_left.0.get_mut() = self.tasks.len() - first_task;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::Weights;

    /// Experts of Qwen3.8-Flash-Next, with so many uses each.
    fn planned(uses: &[usize], regime: Regime, threads: usize) -> GluPlan {
        let gate = Weights { format: Format::IQ2_S, rows: 640, cols: 2560, data: &[] };
        let down = Weights { format: Format::IQ4_NL, rows: 2560, cols: 640, data: &[] };
        let mut plan = GluPlan::default();
        plan.plan(uses.iter().map(|&uses| Glu { gate, up: gate, down, uses: 0..uses }), regime, threads);
        plan
    }

    #[test]
    fn every_hidden_block_is_completed_once() {
        for (uses, regime) in
            [(&[1][..], Regime::Decode), (&[2, 0, 16, 1], Regime::Decode), (&[300, 1], Regime::Prompt)]
        {
            for threads in [1, 3, 8, 64] {
                let GluPlan { batches, tasks } = planned(uses, regime, threads);
                let hidden = (0..tasks.len()).rev().filter(|&index| tasks[index].phase == Phase::Hidden);
                let blocks: Vec<_> = hidden.filter_map(|index| completed_blocks(&tasks, index)).collect();
                assert!(blocks.iter().all(|rows| rows.start % BLOCK_VALUES == 0 && rows.end % BLOCK_VALUES == 0));
                assert!(blocks.into_iter().rev().flatten().eq(batches.iter().flat_map(|_| 0..640)));
            }
        }
    }

    #[test]
    fn a_few_experts_keep_equal_threads_equally_busy() {
        for (experts, threads) in (1..=4).flat_map(|experts| [4, 6, 8].map(|threads| (experts, threads))) {
            let tasks = planned(&vec![1; experts], Regime::Decode, threads).tasks;
            for (phase, rows) in [(Phase::Hidden, 640), (Phase::Down, 2560)] {
                let mut loads = vec![0; threads];
                for task in tasks.iter().filter(|task| task.phase == phase) {
                    *loads.iter_mut().min().unwrap() += task.rows().len();
                }
                let longest = loads.into_iter().max().unwrap() as f32 / (experts * rows / threads) as f32;
                assert!(longest <= 1.2, "{experts} experts on {threads} threads: {longest}");
            }
        }
    }
}
