//! The worker pool.

use loom::cell::Cell;

use self::product::{Pool, wait_until};
use crate::check;
use crate::modelled::sync::atomic::{AtomicBool, Ordering};

#[allow(dead_code)]
mod product {
    use super::{esker_device, esker_os};
    use crate::modelled as std;

    include!(concat!(env!("OUT_DIR"), "/pool.rs"));
}

pub mod kernels {
    pub const UNPACKED_BYTES: usize = 0;
}

pub mod memory {
    pub struct Buffer<T>(Vec<T>);

    impl Buffer<f32> {
        pub fn new(length: usize) -> super::esker_device::Result<Self> {
            Ok(Self(vec![0.0; length]))
        }

        pub fn split_at_mut(&mut self, middle: usize) -> (&mut [f32], &mut [f32]) {
            self.0.split_at_mut(middle)
        }
    }
}

mod esker_device {
    pub type Result<T> = std::result::Result<T, Error>;

    #[derive(Debug)]
    pub enum Error {
        Fault(#[allow(dead_code)] String),
    }
}

mod esker_os {
    pub struct Topology;

    impl Topology {
        pub fn worker_order(&self) -> Vec<usize> {
            Vec::new()
        }
    }

    pub fn pin_thread(_processor: usize) {}
}

/// A plain number, of which loom reports any two accesses that nothing orders.
struct Plain(Cell<usize>);

// SAFETY: loom's threads take turns on one real thread.
unsafe impl Sync for Plain {}

fn pool(threads: usize) -> Pool {
    Pool::new(threads, &esker_os::Topology, |_| || false).unwrap()
}

/// Each task of each job must run once, see what the caller wrote before, and be seen by it after.
fn count(pool: &Pool, jobs: &[usize]) {
    for &tasks in jobs {
        let counts: Vec<_> = (0..tasks).map(|_| Plain(Cell::new(0))).collect();
        pool.run(tasks, &|index, _| counts[index].0.set(counts[index].0.get() + 1));
        assert!(counts.iter().all(|count| count.0.get() == 1));
    }
}

#[test]
fn each_task_runs_once_while_a_helper_goes_to_sleep_and_wakes() {
    check(2, || count(&pool(2), &[2, 3]));
}

#[test]
fn each_task_runs_once_while_a_helper_spins() {
    check(2, || {
        let pool = pool(2);
        pool.set_spinning(true);
        count(&pool, &[2, 2]);
    });
}

#[test]
fn each_task_runs_once_with_two_helpers() {
    check(1, || count(&pool(3), &[2]));
}

/// The first task cannot end unless another thread runs the second.
#[test]
fn a_job_wakes_a_sleeping_helper() {
    check(3, || {
        let has_run = AtomicBool::new(false);
        pool(2).run(2, &|index, _| match index {
            0 => wait_until(|| has_run.load(Ordering::Acquire)),
            _ => has_run.store(true, Ordering::Release),
        });
    });
}
