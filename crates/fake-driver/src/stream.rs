//! Streams, events and capture. A graph is its nodes in the order in which they were captured.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use crate::board::Call;
use crate::exports;
use crate::machine::{
    Card, Failure, INVALID_HANDLE, LAUNCH_FAILED, OUT_OF_MEMORY, Result, admit, current, healthy, lock, require,
};
use crate::queue::{Mark, Queue, Work};

const ILLEGAL_STATE: i32 = 401;
const NOT_READY: i32 = 600;
const CAPTURE_UNSUPPORTED: i32 = 900;
const CAPTURE_UNJOINED: i32 = 904;
const CAPTURE_ISOLATION: i32 = 905;
const CAPTURED_EVENT: i32 = 907;
const DISABLE_TIMING: u32 = 2;

type Graph = Arc<Vec<Work>>;

/// A place in a capture.
#[derive(Clone)]
struct Branch {
    /// `None` once the capture has ended.
    nodes: Arc<Mutex<Option<Vec<Work>>>>,
    /// The nodes that come before this place.
    follows: BTreeSet<usize>,
}

impl Branch {
    fn is_open(&self) -> bool {
        lock(&self.nodes).is_some()
    }
}

pub struct Stream {
    pub card: &'static Card,
    queue: Arc<Queue>,
    branch: Mutex<Option<Branch>>,
}

thread_local! {
    static CAPTURING: Cell<bool> = const { Cell::new(false) };
}

/// For calls that a thread may not make while it captures.
pub fn require_no_capture() -> Result {
    require(!CAPTURING.get(), CAPTURE_UNSUPPORTED, "the call is not permitted while capturing")
}

impl Stream {
    pub fn submit(&self, work: Work) -> Result {
        healthy()?.require_same(self.card)?;
        if let Some(branch) = &mut *lock(&self.branch)
            && let Some(nodes) = &mut *lock(&branch.nodes)
        {
            branch.follows.insert(nodes.len());
            nodes.push(work);
        } else {
            self.queue.push(work);
        }
        Ok(())
    }

    /// A copy with pageable memory holds the caller up, as a large one does on a card.
    pub fn copy(&self, to: usize, from: usize, bytes: usize, pinned: bool) -> Result {
        if !pinned {
            self.require_running()?;
        }
        self.submit(Work::Copy { to, from, bytes })?;
        if !pinned {
            self.queue.drain();
        }
        Ok(())
    }

    fn capture(&self) -> Option<Branch> {
        lock(&self.branch).clone().filter(Branch::is_open)
    }

    fn require_running(&self) -> Result {
        require(self.capture().is_none(), CAPTURE_UNSUPPORTED, "the call is not permitted on a capturing stream")
    }

    fn wait(&self, record: Record) -> Result {
        match (record, self.capture()) {
            (Record::Never, _) => {}
            (Record::Queued(mark), None) => self.submit(Work::Await(mark))?,
            (Record::Captured(mut branch), own) if branch.is_open() => {
                branch.follows.extend(own.into_iter().flat_map(|own| own.follows));
                *lock(&self.branch) = Some(branch);
            }
            _ => return Err(Failure(CAPTURE_ISOLATION, "a wait crosses the edge of a capture".into())),
        }
        Ok(())
    }
}

#[derive(Clone)]
enum Record {
    Never,
    Queued(Mark),
    Captured(Branch),
}

pub struct Event {
    card: &'static Card,
    timed: bool,
    record: Mutex<Record>,
}

impl Event {
    fn mark(&self) -> Result<Option<Mark>> {
        match &*lock(&self.record) {
            Record::Never => Ok(None),
            Record::Queued(mark) => Ok(Some(mark.clone())),
            Record::Captured(_) => Err(Failure(CAPTURED_EVENT, "the event was last recorded in a capture".into())),
        }
    }

    fn time(&self) -> Result<std::time::Instant> {
        let mark = self.mark()?.filter(|_| self.timed);
        let mark = mark.ok_or_else(|| Failure(INVALID_HANDLE, "the event is not timed, or not recorded".into()))?;
        mark.get().copied().ok_or_else(|| Failure(NOT_READY, "the event is not reached".into()))
    }
}

exports! {
    fn cuStreamCreateWithPriority(stream: *mut Box<Stream>, _flags: u32, _priority: i32) {
        let card = healthy()?;
        stream.write(Box::new(Stream { card, queue: Queue::start(card), branch: Mutex::default() }))
    }
    fn cuStreamDestroy_v2(stream: Box<Stream>) { stream.queue.close() }
    fn cuStreamSynchronize(stream: &Stream) {
        stream.require_running()?;
        stream.queue.drain();
        stream.card.health()?
    }
    fn cuStreamQuery(stream: &Stream) {
        stream.require_running()?;
        let idle = stream.queue.is_idle();
        stream.card.health().and(require(idle, NOT_READY, ""))?
    }
    fn cuStreamWaitEvent(stream: &Stream, event: &Event, _flags: u32) {
        let record = lock(&event.record).clone();
        stream.wait(record)?
    }

    fn cuEventCreate(event: *mut Box<Event>, flags: u32) {
        let (card, timed) = (healthy()?, flags & DISABLE_TIMING == 0);
        event.write(Box::new(Event { card, timed, record: Mutex::new(Record::Never) }))
    }
    fn cuEventDestroy_v2(event: Box<Event>) { drop(event) }
    fn cuEventRecord(event: &Event, stream: &Stream) {
        event.card.require_same(stream.card)?;
        *lock(&event.record) = match stream.capture() {
            Some(branch) => Record::Captured(branch),
            None => {
                let mark = Mark::default();
                stream.submit(Work::Reach(mark.clone()))?;
                Record::Queued(mark)
            }
        }
    }
    fn cuEventQuery(event: &Event) {
        require_no_capture()?;
        let reached = event.mark()?.is_none_or(|mark| mark.get().is_some());
        event.card.health().and(require(reached, NOT_READY, ""))?
    }
    fn cuEventSynchronize(event: &Event) {
        require_no_capture()?;
        if let Some(mark) = event.mark()? {
            mark.wait();
        }
        event.card.health()?
    }
    fn cuEventElapsedTime(milliseconds: *mut f32, start: &Event, end: &Event) {
        *milliseconds = end.time()?.duration_since(start.time()?).as_secs_f32() * 1e3
    }

    fn cuStreamBeginCapture_v2(stream: &Stream, _mode: u32) {
        healthy()?;
        stream.require_running()?;
        *lock(&stream.branch) = Some(Branch { nodes: Arc::new(Mutex::new(Some(Vec::new()))), follows: BTreeSet::new() });
        CAPTURING.set(true)
    }
    fn cuStreamEndCapture(stream: &Stream, graph: *mut Box<Graph>) {
        CAPTURING.set(false);
        let branch = stream.capture().ok_or_else(|| Failure(ILLEGAL_STATE, "the stream is not capturing".into()))?;
        let nodes = lock(&branch.nodes).take().unwrap_or_default();
        require(branch.follows.len() == nodes.len(), CAPTURE_UNJOINED, "a forked stream was not joined")?;
        graph.write(Box::new(Arc::new(nodes)))
    }
    fn cuGraphInstantiateWithFlags(executable: *mut Box<Graph>, graph: &Graph, _flags: u64) {
        current()?;
        admit(Call::Instantiate, OUT_OF_MEMORY)?;
        executable.write(Box::new(graph.clone()))
    }
    fn cuGraphDestroy(graph: Box<Graph>) { drop(graph) }
    fn cuGraphExecDestroy(executable: Box<Graph>) { drop(executable) }
    fn cuGraphUpload(_executable: &Graph, stream: &Stream) { stream.require_running()? }
    fn cuGraphLaunch(executable: &Graph, stream: &Stream) {
        admit(Call::GraphLaunch, LAUNCH_FAILED)?;
        stream.require_running()?;
        stream.submit(Work::Graph(executable.clone()))?
    }
}
