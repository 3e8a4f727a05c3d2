//! Gated feed-forward blocks, any number of them in one job of the pool.
//!
//! All gate and up rows come first, then all down rows. A down task waits only for its own block's hidden values, and
//! fetches its weights meanwhile.

mod plan;
mod queues;

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use esker_model::GateFunction;

pub use self::plan::GluPlan;
use self::plan::Phase;
use self::queues::Queues;
use crate::Workers;
use crate::kernels::{Inputs, Operand, Product, Regime, Weights, vector};
use crate::memory::Grid;
use crate::pool::{Local, wait_until};
use crate::simd::{CACHE_LINE, Level, prefetch_bytes};
use crate::warming::Warming;

/// One block, and the rows of the inputs, hidden values and outputs that are its own.
pub struct Glu<'a> {
    pub gate: Weights<'a>,
    pub up: Weights<'a>,
    pub down: Weights<'a>,
    pub uses: Range<usize>,
}

/// Reports a task even if it panics, so that those who wait for it go on.
struct Report<'a>(&'a AtomicUsize);

impl Drop for Report<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Release);
    }
}

/// How a job runs its products.
#[derive(Clone, Copy)]
struct Products<'a> {
    level: Level,
    regime: Regime,
    /// If the helpers may have rows ready.
    warming: Option<&'a Warming>,
}

impl Products<'_> {
    /// # Safety
    /// As for `Product::run`.
    unsafe fn run(self, product: Product, helper: Option<usize>, unpacked: &mut [u8]) {
        // SAFETY: passed on from the caller.
        unsafe {
            let done =
                self.warming.zip(helper).map_or(0, |(warming, helper)| warming.multiply(helper, product, unpacked));
            let (first_row, out) = (product.first_row + done, product.out.columns(done, product.out.width() - done));
            Product { first_row, out, ..product }.run(self.level, self.regime, unpacked);
        }
    }
}

impl GluPlan {
    /// Writes the output of `glu(i)`, for every i below `count`. The caller does `beside` while the others start.
    ///
    /// # Safety
    /// The blocks' uses are disjoint. Nobody writes `inputs`, or uses `hidden` or `out`, during the call.
    pub unsafe fn run<'a>(
        &mut self,
        (workers, beside): (&Workers, &mut dyn FnMut()),
        count: usize,
        glu: &(dyn Fn(usize) -> Glu<'a> + Sync),
        inputs: Inputs<'_>,
        hidden: Operand<'_>,
        out: Grid<'_, f32>,
    ) {
        let (level, regime) = (workers.level, Regime::of(inputs.operand_rows()));
        self.plan((0..count).map(glu), level, regime, workers.threads());
        let is_warm = !self.queues.iter().all(Queues::is_empty);
        let products = Products { level, regime, warming: is_warm.then_some(&workers.warming) };
        let run = |index: usize, local: &mut Local| {
            let (task, rows) = (&self.tasks[index], self.tasks[index].rows());
            let batch = &self.batches[task.batch as usize];
            let _report = (task.phase == Phase::Hidden).then(|| Report(&batch.hidden_tasks_left.0));
            let glu = glu(batch.glu);
            let hidden = hidden.rows(batch.uses.clone()).narrowed(glu.gate.rows);
            if task.phase == Phase::Hidden {
                let inputs = inputs.part(batch.uses.clone());
                // SAFETY: these columns of the batch's hidden rows are this task's alone, and so are the blocks that it
                // completes.
                unsafe {
                    make_hidden(products, &glu, rows, inputs, hidden.floats, local);
                    let blocks = self.completed_blocks(task);
                    if !blocks.is_empty() {
                        (0..inputs.len()).for_each(|input| hidden.quantize(level, input, blocks.clone()));
                    }
                }
            } else {
                let mut early = glu.down.bytes_of(rows.clone()).chunks(16 * CACHE_LINE);
                wait_until(|| {
                    let is_ready = batch.hidden_tasks_left.0.load(Acquire) == 0;
                    early.next().filter(|_| !is_ready).inspect(|lines| prefetch_bytes(lines.as_ptr(), lines.len()));
                    is_ready
                });
                let out = out.rows(batch.uses.clone()).columns(rows.start, rows.len());
                // SAFETY: the hidden rows are complete, and these columns of the outputs are this task's alone.
                unsafe {
                    products.run(
                        Product { weights: glu.down, first_row: rows.start, inputs: hidden.all(), out },
                        local.helper,
                        local.unpacked,
                    )
                };
            }
        };
        if !is_warm {
            return workers.tasks_beside(self.tasks.len(), beside, |index, mut local| run(index, &mut local));
        }
        // A thread takes a down task only once every hidden one is claimed.
        workers.tasks_beside(workers.threads(), beside, |_, mut local| {
            for queues in &self.queues {
                while let Some(index) = queues.claim(local.helper) {
                    run(index, &mut local);
                }
            }
        });
    }
}

unsafe fn make_hidden(
    products: Products,
    glu: &Glu,
    rows: Range<usize>,
    inputs: Inputs,
    hidden: Grid<f32>,
    local: &mut Local,
) {
    let gates = Grid::new(&mut local.floats[..inputs.len() * rows.len()], rows.len());
    let ups = hidden.columns(rows.start, rows.len());
    // SAFETY: the caller owns these columns of `hidden`, and `gates` is this thread's.
    unsafe {
        for (weights, out) in [(glu.gate, gates), (glu.up, ups)] {
            products.run(Product { weights, first_row: rows.start, inputs, out }, local.helper, local.unpacked);
        }
        (0..inputs.len())
            .for_each(|input| vector::gate(products.level, ups.write(input), gates.read(input), GateFunction::Silu));
    }
}
