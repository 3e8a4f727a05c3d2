//! Matrix products, shared out among the workers.

use std::ops::Range;

use esker_device::Result;
use esker_model::Matrix;

use crate::Workers;
use crate::kernels::vector::GRAIN;
use crate::kernels::{Inputs, MOST_INPUTS, Operand, Product, Regime, Span, Weights, spans_in};
use crate::memory::{Buffer, Grid};

/// Starting a product's streams and letting them run dry takes about as long as reading this much.
const START_BYTES: usize = 4 << 10;
pub const LEAST_TASK_BYTES: usize = 6 * START_BYTES;
pub const MOST_TASK_BYTES: usize = 128 * START_BYTES;

/// Tiles come in panels of up to 32 rows, and only a task's first panel is not fetched ahead.
pub const TILED_ROWS: usize = 64;

/// The size at which starting a thread's tasks costs as much as waiting for half of the last one.
fn task_bytes(total_bytes: usize, threads: usize) -> usize {
    (total_bytes / threads * 2 * START_BYTES).isqrt().clamp(LEAST_TASK_BYTES, MOST_TASK_BYTES)
}

/// `range` in the fewest parts of at most `most`, all about equal.
pub fn even_parts(range: Range<usize>, most: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let count = range.len().div_ceil(most);
    (0..count).map(move |part| range.start + range.len() * part / count..range.start + range.len() * (part + 1) / count)
}

/// Room for the inputs of a product.
pub struct Activations {
    pub floats: Buffer<f32>,
    spans: Buffer<Span>,
}

impl Activations {
    pub fn new(rows: usize, cols: usize) -> Result<Activations> {
        Ok(Activations { floats: Buffer::new(rows * cols)?, spans: Buffer::new(rows * spans_in(cols))? })
    }

    pub fn bytes(rows: usize, cols: usize) -> usize {
        rows * (cols * size_of::<f32>() + spans_in(cols) * size_of::<Span>())
    }

    pub fn operand(&mut self, rows: usize, cols: usize) -> Operand<'_> {
        Operand { floats: self.floats.grid(rows, cols), spans: self.spans.grid(rows, spans_in(cols)) }
    }

    /// Lets `fill` write or change each row's floats, and then quantises them.
    pub fn fill(
        &mut self,
        workers: &Workers,
        [rows, cols]: [usize; 2],
        fill: impl Fn(usize, &mut [f32]) + Sync,
    ) -> Ready<'_> {
        let operand = self.operand(rows, cols);
        // SAFETY: each row goes to one call.
        workers.batched(rows, |row, _| unsafe {
            fill(row, operand.floats.write(row));
            operand.quantize(workers.level, row, 0..cols);
        });
        Ready(operand)
    }
}

/// An operand that is complete, and that nobody can write.
#[derive(Clone, Copy)]
pub struct Ready<'a>(Operand<'a>);

impl<'a> Ready<'a> {
    pub fn len(&self) -> usize {
        self.0.floats.height()
    }

    pub fn row(&self, row: usize) -> &'a [f32] {
        // SAFETY: there are no writers.
        unsafe { self.0.floats.read(row) }
    }

    pub fn picked(self, rows: &'a [u32]) -> Inputs<'a> {
        self.0.picked(rows)
    }
}

/// The values in a row of `project`'s output for matrices of these heights. An odd number of cache lines keeps a
/// column's values out of each other's cache sets.
pub fn projected_width(heights: impl IntoIterator<Item = usize>) -> usize {
    (heights.into_iter().map(|rows| rows.div_ceil(GRAIN)).sum::<usize>() | 1) * GRAIN
}

/// Multiplies several matrices with `x` in one job, and returns the columns of `out` that each has filled.
/// Put the matrices with the longest rows first, so that the job ends on short tasks.
pub fn project<'a, const N: usize>(
    workers: &Workers,
    matrices: [Option<&Matrix>; N],
    x: Ready<'_>,
    out: &'a mut [f32],
) -> [Grid<'a, f32>; N] {
    let heights = matrices.map(|matrix| matrix.map_or(0, |matrix| matrix.rows));
    let width = projected_width(heights);
    let out = Grid::new(&mut out[..x.len() * width], width);
    let mut column = 0;
    let outs = heights.map(|rows| {
        column += rows.next_multiple_of(GRAIN);
        out.columns(column - rows.next_multiple_of(GRAIN), rows)
    });
    // SAFETY: the grids are disjoint parts of `out`.
    unsafe { multiply_all(workers, matrices, x, outs) };
    outs
}

/// `out` gets `matrix.rows` values for each row of `x`.
pub fn multiply(workers: &Workers, matrix: &Matrix, x: Ready<'_>, out: &mut [f32]) {
    let out = Grid::new(&mut out[..x.len() * matrix.rows], matrix.rows);
    // SAFETY: `out` is borrowed exclusively.
    unsafe { multiply_all(workers, [Some(matrix)], x, [out]) };
}

unsafe fn multiply_all<const N: usize>(workers: &Workers, all: [Option<&Matrix>; N], x: Ready, outs: [Grid<f32>; N]) {
    let (batches, regime) = (even_parts(0..x.len(), MOST_INPUTS), Regime::of(x.len()));
    let total_bytes = all.iter().flatten().map(|matrix| matrix.rows * matrix.row_bytes()).sum();
    let task_bytes = task_bytes(total_bytes, workers.threads());
    let mut tasks = 0;
    let parts = all.map(|matrix| {
        let weights = Weights::of(matrix?);
        let grain = if regime.is_tiled(workers.level, weights.format, x.len()) { TILED_ROWS } else { 8 };
        let (first_task, rows) = (tasks, (task_bytes / weights.row_bytes()).max(1).next_multiple_of(grain));
        tasks += weights.rows.div_ceil(rows);
        Some((weights, first_task..tasks, rows))
    });
    workers.tasks(batches.len() * tasks, |index, local| {
        let (inputs, task) = (batches.clone().nth(index / tasks).unwrap_or_default(), index % tasks);
        for (part, out) in parts.iter().zip(outs) {
            if let Some((weights, tasks, rows)) = part.as_ref().filter(|(_, tasks, _)| tasks.contains(&task)) {
                let first_row = (task - tasks.start) * rows;
                let out = out.rows(inputs.clone()).columns(first_row, (weights.rows - first_row).min(*rows));
                let product = Product { weights: *weights, first_row, inputs: x.0.all().part(inputs), out };
                // SAFETY: nobody can write `x`, and this part of the output is this task's alone.
                return unsafe { product.run(workers.level, regime, local.unpacked) };
            }
        }
    });
}
