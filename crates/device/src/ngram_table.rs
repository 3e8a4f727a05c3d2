//! The n-gram table, which stays on disk.
//!
//! A step's rows follow from its tokens alone, so their reads start before its first layer. Threads that otherwise
//! sleep make them, many at once and round the system's cache, into a small cache of rows.

mod cache;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use esker_model::{Model, Ngram, ScatteredReader};

use self::cache::{Cache, Need};
use crate::{Capacity, DECODE_ROWS, Error, Op, Result, Row, Step};

/// With one read each they fill a SATA disk's queue. On Linux each has all that it has claimed under way.
const READERS: usize = 32;
/// Readers that a thread wakes when reads are waiting. Each of them wakes more.
const FAN_OUT: usize = 4;
/// Rows kept beyond those of the largest step and its successor.
const HOT_ROWS: usize = 1 << 18;

/// All of a model's n-gram layers look up the same rows.
pub struct NgramTable {
    layer: Box<Ngram>,
    shared: Arc<Shared>,
    readers: Vec<JoinHandle<()>>,
    /// For the thread that waits.
    own: Reader,
    /// For each row and head of the step, its place in the cache.
    slots: Vec<u32>,
    /// The rows of `Step::upcoming`, until the step's own have arrived.
    upcoming: Vec<Row>,
}

struct Shared {
    state: Mutex<State>,
    queued: Condvar,
    arrived: Condvar,
}

struct State {
    cache: Cache,
    failure: Option<io::Error>,
    closing: bool,
}

/// A step's rows of the table.
pub struct NgramRows<'a> {
    layer: &'a Ngram,
    slots: &'a [u32],
    state: MutexGuard<'a, State>,
}

fn layer_among(model: &Model, capacity: &Capacity) -> Option<Box<Ngram>> {
    model.layers[capacity.layers.clone()].iter().find_map(|layer| layer.ngram.clone())
}

/// The row that one of a token's heads looks up.
fn table_row(layer: &Ngram, row: &Row, head: usize) -> u64 {
    let mut earlier = None;
    let mut hash = u64::from(row.token).wrapping_mul(layer.multipliers[0]);
    for back in 0..=head / layer.heads_per_order {
        if earlier != Some(layer.eos_token) {
            earlier = row.previous[back].or(Some(layer.eos_token));
        }
        hash ^= earlier.map_or(0, u64::from).wrapping_mul(layer.multipliers[back + 1]);
    }
    layer.head_offsets[head] + hash % layer.head_sizes[head]
}

fn table_rows<'a>(layer: &'a Ngram, rows: &'a [Row]) -> impl Iterator<Item = u64> {
    rows.iter().flat_map(move |row| (0..layer.head_sizes.len()).map(move |head| table_row(layer, row, head)))
}

impl NgramTable {
    /// `None` if the device has no n-gram layer.
    pub fn open(model: &Model, capacity: &Capacity) -> Result<Option<NgramTable>> {
        layer_among(model, capacity).map(|layer| NgramTable::new(layer, capacity.span, HOT_ROWS)).transpose()
    }

    /// The RAM that `open`'s table takes once its cache is full.
    pub fn ram_bytes(model: &Model, capacity: &Capacity) -> usize {
        layer_among(model, capacity)
            .map_or(0, |layer| Cache::bytes(capacity.span * layer.head_sizes.len(), HOT_ROWS, layer.table.row_bytes()))
    }

    fn new(layer: Box<Ngram>, span: usize, hot_rows: usize) -> Result<NgramTable> {
        let step_rows = span * layer.head_sizes.len();
        let cache = Cache::new(step_rows, hot_rows, layer.table.row_bytes());
        let state = Mutex::new(State { cache, failure: None, closing: false });
        let mut table = NgramTable {
            shared: Arc::new(Shared { state, queued: Condvar::new(), arrived: Condvar::new() }),
            readers: Vec::new(),
            own: Reader::new(&layer),
            slots: Vec::with_capacity(step_rows),
            upcoming: Vec::with_capacity(span),
            layer,
        };
        for _ in 0..READERS {
            let (shared, reader) = (table.shared.clone(), Reader::new(&table.layer));
            let thread = thread::Builder::new().name("esker-table".into()).spawn(move || reader.serve(&shared));
            table.readers.push(thread.map_err(|cause| {
                Error::Fault(format!("cannot start the n-gram table's readers ({cause}); raise the limit on threads"))
            })?);
        }
        Ok(table)
    }

    /// Starts to read the rows that `ops` look up for a step of at most `Capacity::span` tokens, and returns at once.
    pub fn start(&mut self, step: &Step, ops: &[Op]) {
        if ops.contains(&Op::Guess) {
            // The step that checks the drafts will have these rows.
            let mut state = self.own.next_step(&self.shared);
            state.cache.want_later(table_rows(&self.layer, &step.rows));
            self.shared.wake(state.cache.queued().min(1));
        } else if ops.iter().any(|op| matches!(op, Op::Ngram(_))) {
            // The step's first layer is waiting for this thread, so the reader wakes the others.
            let queued = self.want(step);
            self.shared.wake(queued.min(1));
        }
    }

    /// `start`, `work` and `rows` in turn, for a step with an n-gram layer. This thread hands the first reads to the
    /// disk itself, which is sooner than another could wake. Some file systems make it wait for them before `work`.
    pub fn rows_beside(&mut self, step: &Step, work: &mut dyn FnMut()) -> Result<NgramRows<'_>> {
        let queued = self.want(step);
        if self.own.has_queue {
            drop(self.own.read(&self.shared, self.shared.lock(), Some(work)));
        } else {
            self.shared.wake(queued.min(1));
            work();
        }
        self.rows()
    }

    /// Queues the step's reads, and returns how many are waiting.
    fn want(&mut self, step: &Step) -> usize {
        let mut state = self.own.next_step(&self.shared);
        self.slots.clear();
        self.slots.extend(table_rows(&self.layer, &step.rows).map(|row| state.cache.want(row, Need::Now)));
        self.upcoming.clear();
        if let Some(mut row) = step.rows.last().copied() {
            self.upcoming.extend(step.upcoming.iter().take(self.upcoming.capacity()).map(|&token| {
                row = Row { token, previous: [Some(row.token), row.previous[0]], ..row };
                row
            }));
        }
        state.cache.queued()
    }

    /// Waits for the rows of the last `start`. The disk goes on with those of the upcoming tokens.
    pub fn rows(&mut self) -> Result<NgramRows<'_>> {
        let wait = if self.slots.len() <= DECODE_ROWS * self.layer.head_sizes.len() { Wait::Poll } else { Wait::Sleep };
        let mut state = self.own.finish(&self.shared, wait);
        if let Some(cause) = &state.failure {
            let cure = "check the model's file and its disk";
            return Err(Error::Fault(format!("cannot read the n-gram table ({cause}); {cure}")));
        }
        if !self.upcoming.is_empty() {
            state.cache.want_later(table_rows(&self.layer, &self.upcoming));
            self.upcoming.clear();
            self.shared.wake(state.cache.queued());
        }
        Ok(NgramRows { layer: &self.layer, slots: &self.slots, state })
    }
}

impl Drop for NgramTable {
    fn drop(&mut self) {
        self.shared.lock().closing = true;
        self.shared.queued.notify_all();
        self.readers.drain(..).for_each(|reader| _ = reader.join());
    }
}

impl NgramRows<'_> {
    /// Writes D values for each of the step's rows from `first_row` on, as far as `out` reaches.
    pub fn write(&self, first_row: usize, out: &mut [f32]) {
        let Ngram { table, table_scale, head_sizes, .. } = self.layer;
        for (&slot, out) in self.slots[first_row * head_sizes.len()..].iter().zip(out.chunks_exact_mut(table.cols)) {
            esker_quant::decode(table.format, self.state.cache.row(slot), out);
            out.iter_mut().for_each(|value| *value *= table_scale);
        }
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wake(&self, queued: usize) {
        (0..queued.min(FAN_OUT)).for_each(|_| self.queued.notify_one());
    }
}

/// A thread takes about as long to wake as a fast disk to answer, which counts in a decode step.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Wait {
    Poll,
    Sleep,
}

/// One thread's means to read.
struct Reader {
    source: ScatteredReader,
    has_queue: bool,
    row_bytes: usize,
    /// Slots, with their rows of the table.
    claimed: Vec<(u32, u64)>,
    bytes: Vec<u8>,
}

impl Reader {
    fn new(layer: &Ngram) -> Reader {
        let row_bytes = layer.table.row_bytes();
        let (claimed, bytes) =
            (Vec::with_capacity(ScatteredReader::AT_ONCE), vec![0; ScatteredReader::AT_ONCE * row_bytes]);
        let mut source = layer.table.data.scattered_reader(row_bytes);
        Reader { has_queue: source.add_queue(), source, row_bytes, claimed, bytes }
    }

    fn serve(mut self, shared: &Shared) {
        let mut state = shared.lock();
        while !state.closing {
            state = if state.cache.queued() > 0 {
                self.read(shared, state, None)
            } else {
                shared.queued.wait(state).unwrap_or_else(PoisonError::into_inner)
            };
        }
    }

    fn next_step<'a>(&mut self, shared: &'a Shared) -> MutexGuard<'a, State> {
        // An earlier step may have failed before it took its rows.
        let mut state = self.finish(shared, Wait::Sleep);
        state.failure = None;
        state.cache.next_step();
        state
    }

    /// Returns when no read is awaited. It helps meanwhile, since a RAM disk answers sooner than a thread wakes.
    fn finish<'a>(&mut self, shared: &'a Shared, wait: Wait) -> MutexGuard<'a, State> {
        let mut state = shared.lock();
        while state.cache.awaited() > 0 {
            state = if state.cache.queued() > 0 {
                self.read(shared, state, None)
            } else if wait == Wait::Poll {
                drop(state);
                thread::yield_now();
                shared.lock()
            } else {
                shared.arrived.wait(state).unwrap_or_else(PoisonError::into_inner)
            };
        }
        state
    }

    /// Makes a share of the queued reads, if any, and does the work `beside` them, with the lock released.
    fn read<'a>(
        &mut self,
        shared: &'a Shared,
        mut state: MutexGuard<'a, State>,
        beside: Option<&mut dyn FnMut()>,
    ) -> MutexGuard<'a, State> {
        let count =
            state.cache.queued().div_ceil(if self.has_queue { 1 } else { READERS }).min(ScatteredReader::AT_ONCE);
        self.claimed.extend(state.cache.claim(count));
        let queued = state.cache.queued();
        drop(state);
        shared.wake(queued);
        if count == 0 {
            beside.into_iter().for_each(|work| work());
            return shared.lock();
        }

        let offsets = self.claimed.iter().map(|&(_, row)| row as usize * self.row_bytes);
        let outcome = self.source.read_each(offsets, &mut self.bytes[..count * self.row_bytes], beside);

        let mut state = shared.lock();
        let awaited = state.cache.awaited();
        for ((slot, _), bytes) in self.claimed.drain(..).zip(self.bytes.chunks_exact(self.row_bytes)) {
            state.cache.fill(slot, outcome.is_ok().then_some(bytes));
        }
        if state.cache.awaited() < awaited {
            state.failure = state.failure.take().or(outcome.err());
            if state.cache.awaited() == 0 {
                shared.arrived.notify_one();
            }
        }
        state
    }
}
