//! Pinned threads that share out the tasks of one job at a time.
//!
//! There is no barrier. Tasks are claimed in order from one counter, and a job is over when its tasks are, so a thread
//! that the system has put aside holds nobody up unless it holds a task. A task may wait for earlier ones of its job.
//! `tests/races` runs this file under loom.

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use esker_device::{Error, Result};
use esker_os::Topology;

use crate::kernels::UNPACKED_BYTES;
use crate::memory::Buffer;

/// The length of `Local::floats`.
pub const LOCAL_FLOATS: usize = 1 << 17;

/// Pauses before a waiting thread starts to offer its core to others: some tens of microseconds.
const PATIENCE: u32 = 1 << 10;

/// A thread's own scratch memory.
pub struct Local<'a> {
    pub floats: &'a mut [f32],
    /// For the product kernels.
    pub unpacked: &'a mut [u8],
    /// Its number among the threads other than the caller.
    pub helper: Option<usize>,
}

fn local(buffer: &mut Buffer<f32>, helper: Option<usize>) -> Local<'_> {
    let (floats, rest) = buffer.split_at_mut(LOCAL_FLOATS);
    Local { floats, unpacked: bytemuck::cast_slice_mut(rest), helper }
}

type Task<'a> = dyn Fn(usize, Local<'_>) + Sync + 'a;

/// Keeps a value out of its neighbours' cache lines, which processors fetch in pairs.
#[derive(Default)]
#[repr(align(128))]
pub struct Apart<T>(pub T);

struct Job {
    /// Tasks that nobody has claimed. Whoever lowers it from above zero owns a task of the present job.
    unclaimed: AtomicIsize,
    /// The number of tasks and the task. Written only while no task is unclaimed or unfinished.
    work: Cell<(usize, *const Task<'static>)>,
}

struct Shared {
    job: Apart<Job>,
    finished: Apart<AtomicUsize>,
    spinning: AtomicBool,
    closing: AtomicBool,
    sleepers: AtomicUsize,
    bed: Mutex<()>,
    alarm: Condvar,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: `Job::work` is guarded by `Job::unclaimed` and `finished`, and the task it points to is `Sync`.
unsafe impl Sync for Shared {}
// SAFETY: as above.
unsafe impl Send for Shared {}

/// A panic in a task leaves nothing half done that a lock here guards.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn wait_until(mut ready: impl FnMut() -> bool) {
    let mut pauses = 0;
    while !ready() {
        if pauses < PATIENCE {
            pauses += 1;
            std::hint::spin_loop();
        } else {
            thread::yield_now();
        }
    }
}

impl Shared {
    fn has_work(&self) -> bool {
        self.job.0.unclaimed.load(SeqCst) > 0
    }

    /// Runs tasks until none is left to claim.
    fn work(&self, scratch: &mut Buffer<f32>, helper: Option<usize>) {
        let job = &self.job.0;
        let mut done = 0;
        while let left @ 1.. = job.unclaimed.fetch_sub(1, Acquire) {
            let (count, task) = job.work.get();
            // SAFETY: the job cannot end, and so its task stays alive and in place, until this claim is reported.
            let task = unsafe { &*task };
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| task(count - left as usize, local(scratch, helper)))) {
                lock(&self.panic).get_or_insert(panic);
            }
            done += 1;
        }
        if done > 0 {
            self.finished.0.fetch_add(done, Release);
        }
    }

    fn serve(&self, scratch: &mut Buffer<f32>, helper: usize, mut pastime: impl FnMut() -> bool) {
        while !self.closing.load(Relaxed) {
            let mut polls = 0u32;
            wait_until(|| {
                while !self.has_work() && pastime() {}
                polls = polls.saturating_add(1);
                self.has_work() || polls > PATIENCE && !self.spinning.load(Relaxed)
            });
            if self.has_work() { self.work(scratch, Some(helper)) } else { self.sleep() }
        }
    }

    fn sleep(&self) {
        let bed = lock(&self.bed);
        self.sleepers.fetch_add(1, SeqCst);
        if !self.has_work() && !self.spinning.load(SeqCst) && !self.closing.load(SeqCst) {
            drop(self.alarm.wait(bed));
        }
        self.sleepers.fetch_sub(1, SeqCst);
    }

    /// Follows a `SeqCst` store of the reason: a thread on its way to bed sees either that or the alarm.
    fn rouse(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            drop(lock(&self.bed));
            self.alarm.notify_all();
        }
    }
}

pub struct Pool {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
    /// The calling thread's scratch. Holding it is the right to post jobs.
    caller: Mutex<Buffer<f32>>,
}

impl Pool {
    /// The caller counts as one of `threads`. It is not pinned, since the threads that it starts would inherit that,
    /// but the first core is left to it. `pastime` gives each of the others, by its number among them, something brief to
    /// do again and again while it waits for a job, and until that returns false.
    pub fn new<P>(threads: usize, topology: &Topology, pastime: impl Fn(usize) -> P) -> Result<Pool>
    where
        P: FnMut() -> bool + Send + 'static,
    {
        let scratch = || Buffer::new(LOCAL_FLOATS + UNPACKED_BYTES / size_of::<f32>());
        let nothing: &Task<'static> = &|_, _| {};
        let shared = Arc::new(Shared {
            job: Apart(Job { unclaimed: AtomicIsize::new(0), work: Cell::new((0, nothing)) }),
            finished: Apart::default(),
            spinning: AtomicBool::new(false),
            closing: AtomicBool::new(false),
            sleepers: AtomicUsize::new(0),
            bed: Mutex::new(()),
            alarm: Condvar::new(),
            panic: Mutex::new(None),
        });
        let mut pool = Pool { shared, helpers: Vec::new(), caller: Mutex::new(scratch()?) };
        let processors = topology.worker_order();
        for index in 1..threads {
            let processor = (threads <= processors.len()).then(|| processors[index]);
            let (shared, mut scratch, pastime) = (pool.shared.clone(), scratch()?, pastime(index - 1));
            let helper = thread::Builder::new().name(format!("esker-worker-{index}")).spawn(move || {
                // A thread that may not be pinned still works.
                let _ = processor.map(esker_os::pin_thread);
                shared.serve(&mut scratch, index - 1, pastime);
            });
            let refused = |cause| Error::Fault(format!("cannot start {threads} threads ({cause}); lower --threads"));
            pool.helpers.push(helper.map_err(refused)?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.helpers.len() + 1
    }

    /// Whether idle threads keep polling for jobs, or go to sleep.
    pub fn set_spinning(&self, spinning: bool) {
        if self.shared.spinning.load(Relaxed) != spinning {
            self.shared.spinning.store(spinning, SeqCst);
            self.shared.rouse();
        }
    }

    /// Calls `task` for every index below `count`. Callers take turns, so a task must not call this.
    pub fn run(&self, count: usize, task: &Task<'_>) {
        self.run_beside(count, task, &mut || {});
    }

    /// `run`, where the caller does `beside` while the others start.
    pub fn run_beside(&self, count: usize, task: &Task<'_>, beside: &mut dyn FnMut()) {
        let mut scratch = lock(&self.caller);
        if count < 2 || self.helpers.is_empty() {
            beside();
            return (0..count).for_each(|index| task(index, local(&mut scratch, None)));
        }
        let shared = &*self.shared;
        // SAFETY: the last job is over, so nobody reads `work`. The task outlives this job, which ends below.
        shared.job.0.work.set((count, unsafe { std::mem::transmute::<&Task<'_>, &Task<'static>>(task) }));
        shared.finished.0.store(0, Relaxed);
        shared.job.0.unclaimed.store(count as isize, SeqCst);
        shared.rouse();
        if let Err(panic) = catch_unwind(AssertUnwindSafe(beside)) {
            lock(&shared.panic).get_or_insert(panic);
        }
        shared.work(&mut scratch, None);
        wait_until(|| shared.finished.0.load(Acquire) == count);
        let panic = lock(&shared.panic).take();
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.spinning.store(false, SeqCst);
        self.shared.closing.store(true, SeqCst);
        self.shared.rouse();
        for helper in self.helpers.drain(..) {
            // Tasks' panics were passed on when they happened.
            let _ = helper.join();
        }
    }
}
