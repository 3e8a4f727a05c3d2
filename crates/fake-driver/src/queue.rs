//! The thread behind a stream.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::Instant;

use crate::board::Call;
use crate::execute::{Executor, Grid};
use crate::machine::{Card, Failure, LAUNCH_FAILED, Result, admit, lock};
use crate::memory::check_slack;

/// One record of an event. It holds the time once its stream gets there.
pub type Mark = Arc<OnceLock<Instant>>;

pub enum Work {
    Copy { to: usize, from: usize, bytes: usize },
    Fill { to: usize, value: u8, bytes: usize },
    Signal { to: usize, word: u32 },
    Kernel(Grid),
    Graph(Arc<Vec<Work>>),
    Reach(Mark),
    Await(Mark),
}

#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    arrived: Condvar,
    finished: Condvar,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Work>,
    submitted: u64,
    finished: u64,
    closed: bool,
}

impl Queue {
    pub fn start(card: &'static Card) -> Arc<Self> {
        let queue = Arc::new(Self::default());
        lock(&card.queues).push(queue.clone());
        let own = queue.clone();
        std::thread::spawn(move || {
            let mut executor = Executor::new();
            while let Some(work) = own.next() {
                if let Err(failure) = perform(&work, card, &mut executor) {
                    lock(&card.fault).get_or_insert(failure);
                }
                lock(&own.state).finished += 1;
                own.finished.notify_all();
            }
            lock(&card.queues).retain(|other| !Arc::ptr_eq(other, &own));
        });
        queue
    }

    pub fn push(&self, work: Work) {
        let mut state = lock(&self.state);
        state.waiting.push_back(work);
        state.submitted += 1;
        self.arrived.notify_one();
    }

    /// The thread ends after the work that it has.
    pub fn close(&self) {
        lock(&self.state).closed = true;
        self.arrived.notify_one();
    }

    pub fn is_idle(&self) -> bool {
        let state = lock(&self.state);
        state.finished == state.submitted
    }

    pub fn drain(&self) {
        let state = lock(&self.state);
        let goal = state.submitted;
        drop(self.finished.wait_while(state, |state| state.finished < goal));
    }

    fn next(&self) -> Option<Work> {
        let state = self.arrived.wait_while(lock(&self.state), |state| state.waiting.is_empty() && !state.closed);
        state.unwrap_or_else(PoisonError::into_inner).waiting.pop_front()
    }
}

fn perform(work: &Work, card: &Card, executor: &mut Executor) -> Result {
    match *work {
        Work::Reach(ref mark) => _ = mark.set(Instant::now()),
        Work::Await(ref mark) => _ = mark.wait(),
        _ if card.health().is_err() => {}
        // SAFETY: the ranges were checked when the work was queued, and freeing memory waits for the queues.
        Work::Copy { to, from, bytes } => unsafe { (to as *mut u8).copy_from(from as *const u8, bytes) },
        // SAFETY: as above.
        Work::Fill { to, value, bytes } => unsafe { (to as *mut u8).write_bytes(value, bytes) },
        // SAFETY: as above. Kernels read the word whole.
        Work::Signal { to, word } => unsafe { AtomicU32::from_ptr(to as *mut u32) }.store(word, Ordering::Release),
        Work::Graph(ref nodes) => nodes.iter().try_for_each(|node| perform(node, card, executor))?,
        Work::Kernel(ref grid) => {
            let named = |Failure(status, cause)| Failure(status, format!("kernel {}: {cause}", grid.function.name));
            admit(Call::Run, LAUNCH_FAILED).map_err(named)?;
            executor.run(grid).and_then(|()| check_slack(card)).map_err(named)?;
        }
    }
    Ok(())
}
