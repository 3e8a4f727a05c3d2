//! One part of the cores' share of a span's layer. Each row that they need crosses the link once, rounded as their products
//! take it, and comes back as the weighted sum of its experts.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use esker_device::{Cores, ROUNDED_BLOCK, Result, RowForm, Rows};
use esker_model::{Experts, Layer};

use super::mailbox::{MOST_USES, Mailbox};
use super::{Store, experts_of};
use crate::blocks::CoreShare;
use crate::driver::{Context, PinnedBuffer};

const UNLISTED: u32 = u32::MAX;

/// The most sums that one task looks after.
const TASK_ROWS: usize = 16;

/// So many of a span's `rows` use an expert.
pub struct ExpertUses {
    pub expert: u32,
    pub count: u32,
    pub rows: Range<usize>,
}

pub struct CoreRows {
    width: usize,
    /// By place: a use of the span, and its weight. An expert's uses come together.
    uses: PinnedBuffer,
    weights: PinnedBuffer,
    /// By place: its expert, and its row's place in `rows`.
    places: Vec<[u32; 2]>,
    /// The span's rows in the order of their first uses, and for each its input and its sum.
    rows: PinnedBuffer,
    values: PinnedBuffer,
    scales: PinnedBuffer,
    sums: PinnedBuffer,
    row_count: usize,
    form: RowForm,
    /// By expert: its next place, and the span's uses among which it has any here.
    cursors: Vec<(u32, Range<u32>)>,
    /// By row of the span: its place in `rows`.
    listed: Vec<u32>,
    /// The uses of one round, sorted by their rows.
    order: Vec<[u32; 2]>,
}

impl CoreRows {
    pub fn new(context: &Context, layers: &[Layer], width: usize, most_rows: usize) -> Result<Self> {
        let most = |of: fn(&Experts) -> usize| layers.iter().filter_map(experts_of).map(of).max().unwrap_or(1);
        let (uses, value_bytes) =
            (most_rows * most(|it| it.used), most(|it| if RowForm::of(it, true) == RowForm::Floats { 4 } else { 1 }));
        Ok(Self {
            width,
            uses: PinnedBuffer::new(context, 4 * uses)?,
            weights: PinnedBuffer::new(context, 4 * uses)?,
            places: Vec::with_capacity(uses),
            rows: PinnedBuffer::new(context, 4 * most_rows)?,
            values: PinnedBuffer::new(context, value_bytes * most_rows * width)?,
            scales: PinnedBuffer::new(context, 4 * most_rows * width.div_ceil(ROUNDED_BLOCK))?,
            sums: PinnedBuffer::new(context, 4 * most_rows * width)?,
            row_count: 0,
            form: RowForm::Floats,
            cursors: Vec::with_capacity(most(Experts::count)),
            listed: Vec::with_capacity(most_rows),
            order: Vec::with_capacity(MOST_USES),
        })
    }

    /// Lists the uses of `experts` in the routing `chosen`, if there are any.
    pub fn list(
        &mut self,
        layer: &Experts,
        cores: &dyn Cores,
        chosen: &[u32],
        experts: impl Iterator<Item = ExpertUses>,
    ) -> Option<CoreShare> {
        let Self { places, cursors, listed, .. } = self;
        places.clear();
        cursors.clear();
        cursors.resize(layer.count(), (0, 0..0));
        for ExpertUses { expert, count, rows } in experts {
            let first_use = |row| (row * layer.used) as u32;
            cursors[expert as usize] = (places.len() as u32, first_use(rows.start)..first_use(rows.end));
            places.resize(places.len() + count as usize, [expert, 0]);
        }
        if places.is_empty() {
            return None;
        }
        let (uses, rows) = (self.uses.as_mut_slice::<u32>(), self.rows.as_mut_slice::<u32>());
        for (one_use, &expert) in (0..).zip(chosen) {
            let (cursor, own) = &mut cursors[expert as usize];
            if own.contains(&one_use) {
                uses[*cursor as usize] = one_use;
                *cursor += 1;
            }
        }
        listed.clear();
        listed.resize(chosen.len() / layer.used, UNLISTED);
        self.row_count = 0;
        for ([_, own], one_use) in places.iter_mut().zip(uses) {
            let row = *one_use / layer.used as u32;
            if listed[row as usize] == UNLISTED {
                (listed[row as usize], rows[self.row_count]) = (self.row_count as u32, row);
                self.row_count += 1;
            }
            *own = listed[row as usize];
        }
        self.form = RowForm::of(layer, cores.bounds_pairs());
        Some(CoreShare {
            use_count: places.len(),
            row_count: self.row_count,
            width: self.width,
            form: self.form,
            uses: self.uses.address(),
            rows: self.rows.address(),
            use_weights: self.weights.address(),
            values: self.values.address(),
            scales: self.scales.address(),
            sums: self.sums.address(),
        })
    }

    /// Runs the listed uses, whose rows the card has sent. It goes in rounds whose outputs stay in the cores' caches until
    /// they are summed, and calls `goes_on` before each.
    pub fn run(
        &mut self,
        mailbox: &mut Mailbox,
        (layers, layer): (&[Layer], usize),
        store: &Store,
        cores: &dyn Cores,
        goes_on: &dyn Fn(),
    ) {
        let (width, values) = (self.width, self.row_count * self.width);
        let x = match self.form {
            RowForm::Floats => Rows::Floats(&self.values.as_slice()[..values]),
            RowForm::Rounded { .. } => Rows::Rounded {
                codes: &self.values.as_slice()[..values],
                scales: &self.scales.as_slice()[..values / ROUNDED_BLOCK],
            },
        };
        let round_uses = self.places.len().div_ceil(self.places.len().div_ceil(MOST_USES));
        let (mut begun, began, mut multiplying) = (0, Instant::now(), Duration::ZERO);
        for (places, weights) in self.places.chunks(round_uses).zip(self.weights.as_slice::<f32>().chunks(round_uses)) {
            goes_on();
            mailbox.clear();
            places.iter().for_each(|&[expert, row]| mailbox.add(store.offset(layer, expert), row));
            self.order.clear();
            self.order.extend((0..).zip(places).map(|(place, &[_, row])| [row, place]));
            let round_began = Instant::now();
            let (order, outputs) = (&mut self.order, mailbox.run_on(x, layers, layer, store, cores));
            multiplying += round_began.elapsed();
            order.sort_unstable();
            let sums = &mut self.sums.as_mut_slice()[..values];
            add_up(cores, order, outputs, weights, (sums, width), begun);
            begun = begun.max(order[order.len() - 1][0] + 1);
        }
        tracing::debug!(
            uses = ?Vec::from_iter(self.places.chunk_by(|a, b| a[0] == b[0]).map(<[_]>::len)),
            us = began.elapsed().as_micros(),
            multiplying_us = multiplying.as_micros(),
            "cores"
        );
    }
}

/// Adds weighted `outputs` to `sums`. `order` has each one's row and place, sorted. Rows from `begun` on hold anything.
fn add_up(
    cores: &dyn Cores,
    order: &[[u32; 2]],
    outputs: &[f32],
    weights: &[f32],
    (sums, width): (&mut [f32], usize),
    begun: u32,
) {
    let task_of = |&[row, _]: &[u32; 2]| row as usize / TASK_ROWS;
    let (runs, mut all_sums) =
        (order.chunk_by(|a, b| task_of(a) == task_of(b)), sums.chunks_mut(TASK_ROWS * width).enumerate());
    let count = runs.clone().count();
    let tasks = Mutex::new(runs.filter_map(|run| Some((run, all_sums.find(|(task, _)| *task == task_of(&run[0]))?.1))));
    cores.parallel(count, &|_| {
        let Some((run, sums)) = tasks.lock().unwrap_or_else(PoisonError::into_inner).next() else { return };
        for uses in run.chunk_by(|a, b| a[0] == b[0]) {
            let sum = &mut sums[uses[0][0] as usize % TASK_ROWS * width..][..width];
            if uses[0][0] >= begun {
                sum.fill(0.0);
            }
            for place in uses.iter().map(|&[_, place]| place as usize) {
                let weight = weights[place];
                sum.iter_mut().zip(&outputs[place * width..]).for_each(|(sum, output)| *sum += weight * output);
            }
        }
    });
}
