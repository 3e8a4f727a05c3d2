//! The handle to a running scheduler.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use esker_device::{Counters, DECODE_ROWS, Error, View};

use crate::archive::Archive;
use crate::reply::Reply;
use crate::scheduler::Scheduler;
use crate::watch::Watch;
use crate::watchdog::Watchdog;
use crate::{Cancel, Generator, Limits, Options, Pipeline, Refusal, Request, Settings, Sink, lock};

/// Runs requests on a thread of its own. Dropping it cancels them and closes the devices.
pub struct Engine {
    limits: Limits,
    settings: Settings,
    shared: Arc<Shared>,
    watchdog: Arc<Watchdog>,
    /// `None` only while dropping.
    worker: Option<(Sender<Reply>, JoinHandle<()>)>,
}

#[derive(Default)]
pub(crate) struct Shared {
    /// Requests that were taken and have not started.
    pub waiting: AtomicUsize,
    counters: Mutex<Counters>,
    pub watch: Watch,
}

impl Shared {
    pub fn publish(&self, counters: Counters) {
        *lock(&self.counters) = counters;
    }
}

impl Engine {
    /// The devices were opened with `settings.capacity`.
    ///
    /// # Panics
    /// If `settings.span` is 0, or `settings.parallel` is not from 1 to `DECODE_ROWS`.
    pub fn start(mut pipeline: Pipeline, settings: Settings, options: &Options) -> std::io::Result<Engine> {
        assert!(settings.span > 0 && (1..=DECODE_ROWS).contains(&settings.parallel));
        let limits =
            Limits { context: settings.context, vocabulary: pipeline.vocabulary(), parallel: settings.parallel };
        let shared = Arc::new(Shared::default());
        shared.publish(pipeline.counters());
        shared.watch.refresh(&pipeline);
        // A shelved state is of use only beside its pages, so the archive is left most of the RAM.
        let shelved = pipeline.shelve_states(settings.saved_states(), options.cache_bytes / 2);
        let archive = Archive::open(&pipeline, &settings, options, options.cache_bytes - shelved)?;
        let (watchdog, (alive, ended)) = (Arc::new(Watchdog::new(&pipeline)), channel());
        let (watching, watched) = (watchdog.clone(), watchdog.clone());
        thread::Builder::new().name("watchdog".to_owned()).spawn(move || watching.watch(&ended))?;
        let mut scheduler = Scheduler::new(pipeline, settings, options, archive, shared.clone());
        let (sender, inbox) = channel();
        let thread = thread::Builder::new().name("engine".to_owned()).spawn(move || {
            let crashed = catch_unwind(AssertUnwindSafe(|| scheduler.serve(&inbox))).is_err();
            scheduler.abandon(inbox, crashed.then(|| watched.report_crash().into()));
            drop(alive);
        })?;
        Ok(Engine { limits, settings, shared, watchdog, worker: Some((sender, thread)) })
    }

    /// Calls `react` once, on some thread, if the engine stops for good: because a card is lost or stuck, or after a panic.
    /// The open requests have been failed by then.
    pub fn on_failure(&self, react: impl FnOnce(Error) + Send + 'static) {
        self.watchdog.on_failure(Box::new(react));
    }

    pub fn settings(&self) -> Settings {
        self.settings
    }

    /// One for each stage, as of the first step after the last call, or of the last request that ended.
    pub fn views(&self) -> Vec<View> {
        self.shared.watch.read()
    }

    /// Summed over the stages, as of the last request that ended.
    pub fn counters(&self) -> Counters {
        *lock(&self.shared.counters)
    }
}

impl Generator for Engine {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn submit(&self, request: Request, sink: Sink) -> Result<Cancel, Refusal> {
        self.limits.check(&request)?;
        let (sender, _) = self.worker.as_ref().filter(|_| !self.has_failed()).ok_or(Refusal::Stopped)?;
        let one_more = |waiting| (waiting < self.settings.queue).then_some(waiting + 1);
        let place = self.shared.waiting.try_update(Ordering::Relaxed, Ordering::Relaxed, one_more);
        place.map_err(|waiting| Refusal::QueueFull { waiting })?;
        let (sink, cancel) = (self.watchdog.guard(sink), Cancel::default());
        sender.send(Reply::new(request, &self.limits, sink, cancel.clone())).map_err(|_| Refusal::Stopped)?;
        Ok(cancel)
    }

    fn has_failed(&self) -> bool {
        self.watchdog.failure().is_some()
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let Some((sender, thread)) = self.worker.take() else { return };
        drop(sender);
        // A sink may hold the last handle, and a thread cannot wait for itself.
        if thread.thread().id() == thread::current().id() {
            return;
        }
        // A thread that waits for a stuck card is left behind.
        while !thread.is_finished() && !self.watchdog.is_stuck() {
            thread::sleep(Duration::from_millis(1));
        }
    }
}
