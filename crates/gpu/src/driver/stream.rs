//! Queues of work on a card, the events that order them, and recorded graphs.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytemuck::Pod;
use esker_device::Error;
use esker_plan::Arch;

use super::api::{Handle, Own};
use super::profile::Profile;
use super::{Context, Kernel, KernelTime, Launch, Result, cuda};

pub(super) const STREAM_NON_BLOCKING: u32 = 1;
pub(super) const EVENT_DISABLE_TIMING: u32 = 2;
pub(super) const CAPTURE_THREAD_LOCAL: u32 = 1;

/// The most copies in one call to the driver.
const BATCH: usize = 32;

pub struct Stream {
    context: Context,
    handle: Handle,
    mode: Mutex<Mode>,
}

#[derive(Default)]
struct Mode {
    /// While capturing, the kernels that the graph must keep loaded.
    captured: Option<Vec<Kernel>>,
    profile: Option<Profile>,
}

impl Stream {
    pub fn new(context: &Context) -> Result<Self> {
        Self::with_priority(context, 0)
    }

    /// Its kernels' blocks start before those that other streams have waiting.
    pub fn urgent(context: &Context) -> Result<Self> {
        Self::with_priority(context, -1)
    }

    fn with_priority(context: &Context, priority: i32) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: `handle` is writable.
        context.call("create a stream", |api| unsafe {
            (api.stream_create)(&mut handle, STREAM_NON_BLOCKING, priority)
        })?;
        Ok(Self { context: context.clone(), handle, mode: Mutex::default() })
    }

    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Copies to the card after the stream's earlier work, and waits for it.
    pub fn upload<T: Pod>(&self, to: u64, from: &[T]) -> Result<()> {
        // SAFETY: `from` stays borrowed until the copy is over.
        unsafe { self.upload_async(to, from.as_ptr().cast(), size_of_val(from)) }?;
        self.synchronize()
    }

    /// Copies from the card after the stream's earlier work, and waits for it.
    pub fn download<T: Pod>(&self, to: &mut [T], from: u64) -> Result<()> {
        // SAFETY: `to` stays borrowed until the copy is over, and any bits are a valid `T`.
        unsafe { self.download_async(to.as_mut_ptr().cast(), from, size_of_val(to)) }?;
        self.synchronize()
    }

    /// Only pinned memory is copied in the background; any other is read before this returns.
    ///
    /// # Safety
    /// `from` must stay readable and unchanged until the copy is over.
    pub unsafe fn upload_async(&self, to: u64, from: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the host's side, and the driver checks the card's.
        self.transfer(bytes, "copy to the card", |api| unsafe { (api.upload)(to, from, bytes, self.handle) })?;
        self.add_ballast(bytes)
    }

    /// `upload_async` for copies from pinned memory to places that lie apart. In one batch they follow each other with no
    /// pause, which is otherwise some microseconds each.
    ///
    /// # Safety
    /// The sources must stay readable and unchanged until the copies are over.
    pub unsafe fn upload_all(&self, mut copies: impl Iterator<Item = (u64, *const [u8])>) -> Result<()> {
        loop {
            let (mut to, mut from, mut bytes, mut count) = ([0; BATCH], [std::ptr::null(); BATCH], [0; BATCH], 0);
            for (address, source) in copies.by_ref().filter(|(_, source)| !source.is_empty()).take(BATCH) {
                (to[count], from[count], bytes[count]) = (address, source.cast(), source.len());
                count += 1;
            }
            // SAFETY: passed on from the caller.
            if count > 1 && unsafe { self.try_batch(&to[..count], &from, &bytes) } {
                self.add_ballast(bytes.iter().sum())?;
            } else {
                // SAFETY: passed on from the caller.
                (0..count).try_for_each(|index| unsafe { self.upload_async(to[index], from[index], bytes[index]) })?;
            }
            if count < BATCH {
                return Ok(());
            }
        }
    }

    /// False if the driver takes no batches, or has refused one. A real fault shows again in single copies.
    ///
    /// # Safety
    /// As for `upload_all`.
    unsafe fn try_batch(&self, to: &[u64], from: &[*const u8; BATCH], bytes: &[usize; BATCH]) -> bool {
        let cuda = self.context.api().cuda().filter(|cuda| !cuda.has_refused_batch.load(Relaxed));
        let Some((cuda, batches)) = cuda.and_then(|cuda| Some((cuda, cuda.batches.as_ref()?))) else { return false };
        let attributes = &cuda::CopyAttributes::BESIDE_KERNELS;
        // SAFETY: no list is shorter than `to`, and the caller vouches for the host's side.
        let queued = self.context.call("copy a batch to the card", |_| unsafe {
            (batches.copy)(to.as_ptr(), from.as_ptr(), bytes.as_ptr(), to.len(), attributes, &0, 1, self.handle)
        });
        if let Err(error) = &queued {
            tracing::debug!("copies go one by one from now on, because {error}");
            cuda.has_refused_batch.store(true, Relaxed);
        }
        queued.is_ok()
    }

    /// On a slowed link, queues what follows so many bytes that have come to the card.
    pub fn add_ballast(&self, bytes: usize) -> Result<()> {
        let Some(ballast) = self.context.ballast() else { return Ok(()) };
        let (to, from) = (ballast.on_card.address(), ballast.in_ram.host());
        ballast.copies_after(bytes).try_for_each(|bytes| {
            // SAFETY: both buffers have this many bytes, nothing looks at them, and freeing them waits for the card.
            self.transfer(bytes, "copy to the card", |api| unsafe { (api.upload)(to, from, bytes, self.handle) })
        })
    }

    /// # Safety
    /// `to` must stay writable and unread until the copy is over.
    pub unsafe fn download_async(&self, to: *mut u8, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the host's side, and the driver checks the card's.
        self.transfer(bytes, "copy from the card", |api| unsafe { (api.download)(to, from, bytes, self.handle) })?;
        self.add_ballast_out(bytes)
    }

    /// `add_ballast`, for bytes that have left the card.
    pub fn add_ballast_out(&self, bytes: usize) -> Result<()> {
        let Some(ballast) = self.context.ballast() else { return Ok(()) };
        let (to, from) = (ballast.in_ram.host(), ballast.on_card.address());
        ballast.copies_after(bytes).try_for_each(|bytes| {
            // SAFETY: as in `add_ballast`.
            self.transfer(bytes, "copy from the card", |api| unsafe { (api.download)(to, from, bytes, self.handle) })
        })
    }

    /// Queues a copy between two device addresses.
    pub fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the driver checks both ranges.
        self.transfer(bytes, "copy on the card", |api| unsafe { (api.copy)(to, from, bytes, self.handle) })
    }

    /// Queues a copy from the memory of a context that this one has reached.
    pub fn copy_from(&self, to: u64, source: &Context, from: u64, bytes: usize) -> Result<()> {
        let own = &self.context;
        match own.api().cuda().and_then(|cuda| cuda.peers.as_ref()).filter(|_| source.card().index != own.card().index)
        {
            // SAFETY: both contexts are alive, and the driver checks both ranges.
            Some(peers) => self.transfer(bytes, "copy between two cards", |_| unsafe {
                (peers.copy)(to, own.handle(), from, source.handle(), bytes, self.handle)
            }),
            None => self.copy(to, from, bytes),
        }
    }

    /// Queues a word that tells a running kernel that the earlier copies are over. It holds the next copy up for
    /// about 1 µs, where a small copy would for 9. Not every driver can.
    pub fn signal(&self, to: u64, word: u32) -> Result<()> {
        let signals = self.context.api().cuda().and_then(|cuda| cuda.signals.as_ref());
        let signals = signals.ok_or_else(|| Error::Unsupported("this driver cannot signal a kernel".into()))?;
        // SAFETY: the stream is alive, and the driver checks the address.
        self.context.call("signal a kernel", |_| unsafe { (signals.write)(self.handle, to, word, 0) })
    }

    /// Queues a fill.
    pub fn memset(&self, to: u64, value: u8, bytes: usize) -> Result<()> {
        // SAFETY: the driver checks the range.
        self.transfer(bytes, "fill memory", |api| unsafe { (api.memset)(to, value, bytes, self.handle) })
    }

    fn transfer(&self, bytes: usize, action: &str, call: impl FnOnce(&super::Api) -> i32) -> Result<()> {
        if bytes == 0 { Ok(()) } else { self.context.call(action, call) }
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        self.context.call("finish its work", |api| unsafe { (api.stream_synchronize)(self.handle) })
    }

    /// Whether all queued work is done. Never waits. On Windows it also hands batched launches to the card.
    pub fn is_done(&self) -> Result<bool> {
        self.context.bind()?;
        let api = self.context.api();
        // SAFETY: the stream is alive.
        api.finished(unsafe { (api.stream_query)(self.handle) })
    }

    /// Holds later work back until the event's latest record so far is reached.
    pub fn wait(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        self.context.call("order two streams", |api| unsafe { (api.stream_wait)(self.handle, event.handle, 0) })
    }

    /// Queues a kernel. `P` mirrors its one parameter. Allocates only while capturing or profiling.
    pub fn launch<P: Pod>(&self, kernel: &Kernel, launch: Launch, parameters: &P) -> Result<()> {
        kernel.check_parameter(size_of::<P>())?;
        let may_overlap = matches!(kernel.arch(), Arch::Sm(90..))
            && self.context.card().driver_version() >= cuda::FIRST_WITH_DEPENDENT_LAUNCHES;
        let enqueue = |dependent: bool| {
            let shape = Launch { dependent: dependent && may_overlap, ..launch };
            let parameters = [std::ptr::from_ref(parameters).cast()];
            // SAFETY: all pointers are to live values, which the driver copies before it returns.
            self.context.call(format_args!("launch {kernel:?} as {launch:?}"), |api| unsafe {
                match &api.own {
                    Own::Cuda(cuda) => cuda.launch(kernel.handle(), self.handle, shape, &parameters),
                    Own::Hip(hip) => hip.launch(kernel.handle(), self.handle, shape, &parameters),
                }
            })
        };
        match &mut *self.mode() {
            Mode { captured: Some(kernels), .. } => kernels.push(kernel.clone()),
            Mode { profile: Some(profile), .. } => return profile.time(self, kernel, || enqueue(false)),
            _ => {}
        }
        enqueue(launch.dependent)
    }

    /// Records what `work` queues on this stream, and on streams that join it through events, without running it.
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let (context, action) = (&self.context, "record a graph");
        // SAFETY: the stream is alive.
        context.call(action, |api| unsafe { (api.capture_begin)(self.handle, CAPTURE_THREAD_LOCAL) })?;
        self.mode().captured = Some(Vec::new());
        let queued = work();
        let kernels = self.mode().captured.take().unwrap_or_default();
        let (mut nodes, mut handle) = (0, 0);
        // SAFETY: the stream is alive and `nodes` is writable.
        let ended = context.call(action, |api| unsafe { (api.capture_end)(self.handle, &mut nodes) });
        // SAFETY: `nodes` is the graph just recorded.
        let instantiate = |api: &super::Api| unsafe { (api.graph_instantiate)(&mut handle, nodes, 0) };
        let made = queued.and(ended).and_then(|()| context.call(action, instantiate));
        if nodes != 0 {
            // SAFETY: the executable graph does not refer to the recorded one.
            context.release(|api| unsafe { (api.graph_destroy)(nodes) });
        }
        made?;
        let graph = Graph { context: context.clone(), handle, _kernels: kernels };
        // SAFETY: both handles are alive.
        context.call(action, |api| unsafe { (api.graph_upload)(graph.handle, self.handle) })?;
        Ok(graph)
    }

    /// From now on, times each launch outside graphs between two events. No launch overlaps another meanwhile.
    pub fn start_profile(&self) {
        self.mode().profile = Some(Profile::default());
    }

    pub fn is_profiling(&self) -> bool {
        self.mode().profile.is_some()
    }

    /// Waits for the timed launches and ends profiling. The costliest kernel comes first.
    pub fn finish_profile(&self) -> Result<Vec<KernelTime>> {
        let profile = self.mode().profile.take();
        profile.unwrap_or_default().finish()
    }

    fn mode(&self) -> MutexGuard<'_, Mode> {
        self.mode.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is alive; the driver lets its work finish.
        self.context.release(|api| unsafe { (api.stream_destroy)(self.handle) });
    }
}

/// A point in a stream. One that was never recorded counts as reached.
pub struct Event {
    context: Context,
    handle: Handle,
}

impl Event {
    /// An event for ordering work.
    pub fn new(context: &Context) -> Result<Self> {
        Self::create(context, EVENT_DISABLE_TIMING)
    }

    /// An event that also takes the time, for `elapsed_since`.
    pub fn timed(context: &Context) -> Result<Self> {
        Self::create(context, 0)
    }

    fn create(context: &Context, flags: u32) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: `handle` is writable.
        context.call("create an event", |api| unsafe { (api.event_create)(&mut handle, flags) })?;
        Ok(Self { context: context.clone(), handle })
    }

    pub fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both handles are alive.
        self.context.call("record an event", |api| unsafe { (api.event_record)(self.handle, stream.handle) })
    }

    /// Never waits.
    pub fn is_done(&self) -> Result<bool> {
        self.context.bind()?;
        let api = self.context.api();
        // SAFETY: the event is alive.
        api.finished(unsafe { (api.event_query)(self.handle) })
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is alive.
        self.context.call("finish its work", |api| unsafe { (api.event_synchronize)(self.handle) })
    }

    /// Waits for this event, and gives the card's time since `start`. Both must be `timed`.
    pub fn elapsed_since(&self, start: &Event) -> Result<Duration> {
        self.synchronize()?;
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive and `milliseconds` is writable.
        let measure = |api: &super::Api| unsafe { (api.event_elapsed)(&mut milliseconds, start.handle, self.handle) };
        self.context.call("time its work", measure)?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is alive; the driver keeps it for work that waits on it.
        self.context.release(|api| unsafe { (api.event_destroy)(self.handle) });
    }
}

/// Recorded work, with its addresses and parameters baked in.
pub struct Graph {
    context: Context,
    handle: Handle,
    _kernels: Vec<Kernel>,
}

impl Graph {
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both handles are alive.
        self.context.call("launch a graph", |api| unsafe { (api.graph_launch)(self.handle, stream.handle) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is alive; the driver lets its launches finish.
        self.context.release(|api| unsafe { (api.graph_exec_destroy)(self.handle) });
    }
}
