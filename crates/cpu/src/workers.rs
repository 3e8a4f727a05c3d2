//! The processor's cores as one resource, for the CPU device and for cards that leave experts and attention to them.

#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex};

use esker_device::{Cores, Error, Misses, PageBlocks, ROUNDED_BLOCK, Result, RowForm, Rows};
use esker_model::Experts;
use esker_os::Topology;

use crate::Isa;
use crate::kernels::{Operand, Span, Weights, spans_in};
use crate::memory::{Grid, grown};
use crate::ops::glu::{Glu, GluPlan};
use crate::ops::page_blocks;
use crate::pool::{Local, Pool, lock};
use crate::simd::{Level, Simd, dispatch};
use crate::warming::Warming;

/// More than any processor has, and few enough to start.
const MAX_THREADS: usize = 1024;

pub struct Workers {
    isa: Isa,
    pub(crate) level: Level,
    pool: Pool,
    pub(crate) warming: Arc<Warming>,
    misses: Mutex<MissScratch>,
    attention_states: Mutex<Vec<f32>>,
}

/// Grows to the largest call.
#[derive(Default)]
struct MissScratch {
    plan: GluPlan,
    /// Gives rounded rows their shape.
    unread_floats: Vec<f32>,
    input_spans: Vec<Span>,
    is_used: Vec<bool>,
    hidden_floats: Vec<f32>,
    hidden_spans: Vec<Span>,
}

impl Workers {
    /// `threads` includes the caller. The default is one for each physical core.
    pub fn new(threads: Option<usize>, isa: Isa) -> Result<Arc<Workers>> {
        Workers::at_level(threads, isa, isa.level()?)
    }

    pub(crate) fn at_level(threads: Option<usize>, isa: Isa, level: Level) -> Result<Arc<Workers>> {
        let topology = Topology::detect();
        let threads = threads.unwrap_or(topology.usable_cores());
        if !(1..=MAX_THREADS).contains(&threads) {
            let cure = format!("give --threads a number from 1 to {MAX_THREADS}");
            return Err(Error::Unsupported(format!("cannot run on {threads} threads; {cure}")));
        }
        let warming = Arc::new(Warming::new(level, threads - 1)?);
        let pool = Pool::new(threads, &topology, |helper| {
            let warming = warming.clone();
            move || warming.advance(helper)
        })?;
        Ok(Arc::new(Workers {
            isa,
            level,
            pool,
            warming,
            misses: Mutex::default(),
            attention_states: Mutex::default(),
        }))
    }

    pub fn threads(&self) -> usize {
        self.pool.threads()
    }

    /// Whether this processor was found to read code books fastest with gather instructions.
    pub fn uses_gathers(&self) -> bool {
        dispatch!(self.level, s => s.prefers_gathers())
    }

    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// Calls `task` for every index below `count`. Tasks start in order.
    pub(crate) fn tasks(&self, count: usize, task: impl Fn(usize, Local<'_>) + Sync) {
        self.pool.run(count, &task);
    }

    /// `tasks`, where the caller does `beside` while the others start.
    pub(crate) fn tasks_beside(&self, count: usize, beside: &mut dyn FnMut(), task: impl Fn(usize, Local<'_>) + Sync) {
        self.pool.run_beside(count, &task, beside);
    }

    /// `tasks` for small ones of equal size, which are claimed several at a time.
    pub(crate) fn batched(&self, count: usize, task: impl Fn(usize, &mut Local<'_>) + Sync) {
        let batch = count.div_ceil(8 * self.threads()).max(1);
        self.tasks(count.div_ceil(batch), |index, mut local| {
            (index * batch..count.min((index + 1) * batch)).for_each(|item| task(item, &mut local));
        });
    }

    /// Calls `task` with the number and the values of each row of `width` values.
    pub(crate) fn each_row<T: Send + Sync>(
        &self,
        values: &mut [T],
        width: usize,
        task: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let grid = Grid::new(values, width);
        // SAFETY: each row goes to one call.
        self.batched(grid.height(), |row, _| task(row, unsafe { grid.write(row) }));
    }
}

fn has_short_sums<S: Simd>(_: S) -> bool {
    S::SHORT_SUMS
}

impl Cores for Workers {
    fn run_experts(&self, misses: &Misses<'_>, out: &mut [f32]) {
        self.run_experts_beside(misses, out, &mut || {});
    }

    fn run_experts_beside(&self, misses: &Misses<'_>, out: &mut [f32], beside: &mut dyn FnMut()) {
        let Misses { layer, jobs, inputs, x, .. } = *misses;
        let (width, inner) = (layer.gate.cols, layer.gate.rows);
        let Some(&last) = inputs.iter().max() else { return beside() };
        let rows = last as usize + 1;
        let covered = jobs.iter().try_fold(0, |next, job| (job.uses.start == next).then_some(job.uses.end));
        assert_eq!(covered, Some(inputs.len()), "jobs cover the inputs in order");

        let MissScratch { plan, unread_floats, input_spans, is_used, hidden_floats, hidden_spans } =
            &mut *lock(&self.misses);
        let floats = match x {
            Rows::Floats(values) => Grid::read_only(values, width).rows(0..rows),
            Rows::Rounded { .. } => {
                assert!(RowForm::of(layer, true) != RowForm::Floats, "float weights take floats");
                Grid::repeating(grown(unread_floats, 1, width), rows)
            }
        };
        let operand = Operand { floats, spans: grown(input_spans, rows, spans_in(width)) };
        is_used.clear();
        is_used.resize(rows, false);
        inputs.iter().for_each(|&row| is_used[row as usize] = true);
        // SAFETY: each row's spans go to one call.
        let quantize = |row: usize| unsafe {
            match x {
                Rows::Floats(_) => operand.quantize(self.level, row, 0..width),
                Rows::Rounded { codes, scales } => operand.adopt(
                    self.level,
                    row,
                    &codes[row * width..][..width],
                    &scales[row * width / ROUNDED_BLOCK..],
                ),
            }
        };
        if inputs.iter().all(|&row| row == last) {
            quantize(last as usize);
        } else {
            self.batched(rows, |row, _| {
                if is_used[row] {
                    quantize(row);
                }
            });
        }

        let hidden = Operand {
            floats: grown(hidden_floats, inputs.len(), inner),
            spans: grown(hidden_spans, inputs.len(), spans_in(inner)),
        };
        let glu = |job: usize| {
            let [gate, up, down] = misses.matrices(&jobs[job]).map(|(stack, bytes)| Weights::like(stack, bytes));
            Glu { gate, up, down, uses: jobs[job].uses.clone() }
        };
        plan.is_warm = jobs.iter().any(|job| self.warming.expects(misses.matrices(job)[0].1));
        // SAFETY: the jobs' uses were checked to be disjoint, and nothing else holds `hidden` or `out`.
        unsafe { plan.run((self, beside), jobs.len(), &glu, operand.picked(inputs), hidden, Grid::new(out, width)) };
    }

    fn bounds_pairs(&self) -> bool {
        dispatch!(self.level, s => has_short_sums(s))
    }

    unsafe fn expect(&self, layer: &Experts, experts: &mut dyn Iterator<Item = &[u8]>) {
        // SAFETY: passed on from the caller.
        unsafe { self.warming.add_list(layer, experts) };
    }

    fn forget_expected(&self) {
        self.warming.forget();
    }

    fn attend(&self, blocks: &PageBlocks<'_>, means: &mut [f32], log_weights: &mut [f32]) {
        page_blocks::attend(self, blocks, &mut lock(&self.attention_states), [means, log_weights]);
    }

    fn parallel(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        self.tasks(count, |index, _| task(index));
    }

    fn wake(&self) {
        self.pool.set_spinning(true);
    }

    fn rest(&self) {
        self.pool.set_spinning(false);
    }
}
