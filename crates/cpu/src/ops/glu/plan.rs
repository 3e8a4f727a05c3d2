//! Cutting gated blocks into tasks.
//!
//! Each task takes three quarters of a thread's share of what is left of its phase. So the first are long, which reads
//! RAM best, and all threads finish together however few the blocks are, and however unequal the cores.
//!
//! Where the helpers have made their own rows ready, each has a queue of tasks for those.

use std::ops::Range;
use std::sync::atomic::Ordering::AcqRel;
use std::sync::atomic::{AtomicU8, AtomicUsize};

use esker_device::DECODE_ROWS;

use super::Glu;
use super::queues::Queues;
use crate::formats::BLOCK_VALUES;
use crate::kernels::vector::GRAIN;
use crate::kernels::{MOST_INPUTS, Regime};
use crate::ops::products::{LEAST_TASK_BYTES, MOST_TASK_BYTES, TILED_ROWS, even_parts};
use crate::pool::{Apart, LOCAL_FLOATS};
use crate::simd::Level;
use crate::warming::own_rows;

const HALF_BLOCK: usize = BLOCK_VALUES / 2;

/// The tasks that others are likely to take from a helper are at most one of so many parts of a matrix.
const SMALL_PARTS: usize = 32;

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
    are_tiled: [bool; 2],
    /// In `GluPlan::rows_made`.
    first_block: usize,
    pub hidden_tasks_left: Apart<AtomicUsize>,
}

/// Rows of one batch's weights.
pub struct Task {
    pub phase: Phase,
    pub batch: u32,
    rows: Range<u32>,
}

#[derive(Default)]
pub struct GluPlan {
    /// Whether the helpers have made the next blocks' weights ready, or some of them.
    pub is_warm: bool,
    pub(super) batches: Vec<Batch>,
    pub(super) tasks: Vec<Task>,
    /// By phase. Empty if the tasks are run in order.
    pub(super) queues: [Queues; 2],
    /// For each block of hidden values that several tasks share.
    rows_made: Vec<AtomicU8>,
}

impl Task {
    pub fn rows(&self) -> Range<usize> {
        self.rows.start as usize..self.rows.end as usize
    }
}

impl Batch {
    fn height(&self, phase: Phase) -> usize {
        self.shapes[phase as usize][0]
    }

    /// Fetching and decoding a row costs about as much as two more inputs.
    fn row_cost(&self, phase: Phase) -> usize {
        self.shapes[phase as usize][1] * (2 + self.uses.len())
    }

    /// The rows in a task when `share` is each thread's part of the cost that is left.
    fn task_rows(&self, phase: Phase, share: usize) -> usize {
        let (row_bytes, share_rows) = (self.shapes[phase as usize][1], share / self.row_cost(phase));
        // Only a task's first panel of tiles is not fetched ahead.
        let most_rows = if self.are_tiled[phase as usize] { usize::MAX } else { MOST_TASK_BYTES / row_bytes };
        let rows = (3 * share_rows / 4).min(most_rows);
        let rows = if phase == Phase::Hidden { rows.min(LOCAL_FLOATS / MOST_INPUTS) } else { rows };
        let grain = match phase {
            _ if self.are_tiled[phase as usize] => TILED_ROWS,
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
        let batches = glus + uses / MOST_INPUTS;
        let pieces = batches * rows.div_ceil(GRAIN);
        let (tasks, rows_made) = (Vec::with_capacity(pieces), Vec::with_capacity(pieces));
        GluPlan { batches: Vec::with_capacity(batches), tasks, rows_made, ..GluPlan::default() }
    }

    pub(super) fn plan<'a>(
        &mut self,
        glus: impl Iterator<Item = Glu<'a>>,
        level: Level,
        regime: Regime,
        threads: usize,
    ) {
        self.batches.clear();
        self.tasks.clear();
        self.rows_made.clear();
        for (glu, Glu { gate, up, down, uses }) in glus.enumerate().filter(|(_, glu)| !glu.uses.is_empty()) {
            let shapes = [[gate.rows, gate.row_bytes() + up.row_bytes()], [down.rows, down.row_bytes()]];
            for uses in even_parts(uses, MOST_INPUTS) {
                let are_tiled = [gate.format, down.format].map(|format| regime.is_tiled(level, format, uses.len()));
                let first_block = self.rows_made.len();
                self.batches.push(Batch {
                    glu,
                    uses,
                    shapes,
                    are_tiled,
                    first_block,
                    hidden_tasks_left: Apart::default(),
                });
                self.rows_made.resize_with(first_block + gate.rows.div_ceil(BLOCK_VALUES), AtomicU8::default);
            }
        }
        for phase in [Phase::Hidden, Phase::Down] {
            self.queues[phase as usize].clear();
            if self.is_warm && regime == Regime::Decode && threads > 1 {
                self.cut_for_helpers(phase, threads);
            } else {
                self.cut_in_order(phase, threads);
            }
        }
        for task in self.tasks.iter().filter(|task| task.phase == Phase::Hidden) {
            *self.batches[task.batch as usize].hidden_tasks_left.0.get_mut() += 1;
        }
    }

    fn cut_in_order(&mut self, phase: Phase, threads: usize) {
        let mut cost_left: usize = self.batches.iter().map(|batch| batch.height(phase) * batch.row_cost(phase)).sum();
        for (number, batch) in (0..).zip(&self.batches) {
            let mut start = 0;
            while start < batch.height(phase) {
                let end = batch.height(phase).min(start + batch.task_rows(phase, cost_left / threads));
                self.tasks.push(Task { phase, batch: number, rows: start as u32..end as u32 });
                (cost_left, start) = (cost_left - (end - start) * batch.row_cost(phase), end);
            }
        }
    }

    /// A helper's rows of a block are a thread's share and a rest. The rests come last, and together are the
    /// caller's share, but they are small, since any other thread takes several times as long for them.
    fn cut_for_helpers(&mut self, phase: Phase, threads: usize) {
        for helper in 0..threads - 1 {
            let first = self.tasks.len();
            for is_rest in [false, true] {
                for (number, batch) in (0..).zip(&self.batches) {
                    let own = own_rows(batch.height(phase), helper, threads - 1);
                    let middle = own.end.min(own.start + batch.height(phase) / threads);
                    let small = batch.height(phase).div_ceil(SMALL_PARTS);
                    let (rows, most_rows) =
                        if is_rest { (middle..own.end, small) } else { (own.start..middle, usize::MAX) };
                    let parts = even_parts(rows, most_rows.min(LOCAL_FLOATS / DECODE_ROWS));
                    self.tasks.extend(parts.map(|rows| Task {
                        phase,
                        batch: number,
                        rows: rows.start as u32..rows.end as u32,
                    }));
                }
            }
            self.queues[phase as usize].push(first..self.tasks.len());
        }
    }

    /// The hidden values that are whole blocks now that a task has made its own. Ask once.
    pub(super) fn completed_blocks(&self, task: &Task) -> Range<usize> {
        let (rows, made) = (task.rows(), &self.rows_made[self.batches[task.batch as usize].first_block..]);
        let completes = |block: usize| {
            let own = rows.end.min((block + 1) * BLOCK_VALUES) - rows.start.max(block * BLOCK_VALUES);
            own == BLOCK_VALUES || usize::from(made[block].fetch_add(own as u8, AcqRel)) + own == BLOCK_VALUES
        };
        let (first, last) = (rows.start / BLOCK_VALUES, (rows.end - 1) / BLOCK_VALUES);
        let (start, end) =
            (first + usize::from(!completes(first)), last + usize::from(last == first || completes(last)));
        start * BLOCK_VALUES..end * BLOCK_VALUES
    }
}

#[cfg(test)]
mod tests {
    use esker_quant::Format;

    use super::*;
    use crate::kernels::Weights;

    /// Experts of Qwen3.8-Flash-Next, with so many uses each.
    fn planned(uses: &[usize], regime: Regime, threads: usize, is_warm: bool) -> GluPlan {
        let gate = Weights { format: Format::IQ2_S, rows: 640, cols: 2560, data: &[] };
        let down = Weights { format: Format::IQ4_NL, rows: 2560, cols: 640, data: &[] };
        let mut plan = GluPlan { is_warm, ..GluPlan::default() };
        plan.plan(
            uses.iter().map(|&uses| Glu { gate, up: gate, down, uses: 0..uses }),
            Level::all()[0],
            regime,
            threads,
        );
        plan
    }

    #[test]
    fn every_hidden_block_is_completed_once() {
        for (uses, regime) in
            [(&[1][..], Regime::Decode), (&[2, 0, 16, 1], Regime::Decode), (&[300, 1], Regime::Prompt)]
        {
            for (threads, is_warm) in [1, 3, 8, 64, 1000].into_iter().flat_map(|it| [(it, false), (it, true)]) {
                let plan = planned(uses, regime, threads, is_warm);
                let (mut made, mut completed) = (vec![[false; 640]; plan.batches.len()], Vec::new());
                for task in plan.tasks.iter().rev().filter(|task| task.phase == Phase::Hidden) {
                    let (made, rows) = (&mut made[task.batch as usize], plan.completed_blocks(task));
                    made[task.rows()].fill(true);
                    assert!(rows.start % BLOCK_VALUES == 0 && rows.end % BLOCK_VALUES == 0);
                    assert!(made[rows.clone()].iter().all(|&is_made| is_made), "{rows:?} on {threads} threads");
                    completed.extend(rows.map(|row| 640 * task.batch as usize + row));
                }
                completed.sort_unstable();
                assert!(completed.into_iter().eq(0..640 * plan.batches.len()));
            }
        }
    }

    #[test]
    fn a_few_experts_keep_equal_threads_equally_busy() {
        for (experts, threads) in (1..=4).flat_map(|experts| [4, 6, 8].map(|threads| (experts, threads))) {
            let tasks = planned(&vec![1; experts], Regime::Decode, threads, false).tasks;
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
