//! Each card's memory, products and link.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use esker_device::Result;
use esker_gpu::Trial;
use esker_gpu::compiler::Compiler;
use esker_gpu::driver::{Card, Context, DeviceBuffer, PinnedBuffer, Stream};
use esker_os::{MemoryBudget, VideoMemory};
use esker_plan::rig::{Gpu, SPEEDS};

use crate::GIB;
use crate::timing::{rounded, speed, speed_over};

/// A few experts, as a prompt copies them.
const COPY_BYTES: usize = 8 << 20;

/// For timing a link that is to be slowed. If that finds it too slow, it stays too fast.
const SLOWING_TIME: Duration = Duration::from_millis(450);

/// An allowance for a model's kernels and small tables, which the driver holds by the time that the pool is sized.
pub const KERNEL_MIB: usize = 16;

pub struct OpenCard {
    pub context: Context,
    pub compiler: Compiler,
    slowed_to_gbs: Option<f64>,
}

/// What the driver tells of a card that has not been opened.
pub fn data_sheet(card: &Card) -> Gpu {
    Gpu {
        name: card.name.clone(),
        vram_gib: (card.total_bytes as f64 / GIB * 100.0).ceil() / 100.0,
        bandwidth_gbs: rounded(card.memory_bytes_per_second() / 1e9),
        sms: card.sms as usize,
        boost_ghz: f64::from(card.clock_khz) / 1e6,
        arch: card.arch.to_string(),
        unified: card.integrated,
        link_gbs: *SPEEDS.start(),
        link_together_gbs: None,
        link_read_gbs: None,
        stream_gbs: None,
        decode_tmacs: None,
        kernel_us: None,
        products_tmacs: None,
        free_mib: Some(0),
        driver_mib: None,
        display: card.drives_display,
    }
}

impl OpenCard {
    /// With `link_gbs`, the link is timed and then slowed to that.
    pub fn new(context: Context, compiler: Compiler, link_gbs: Option<f64>) -> Result<Self> {
        let Some(wanted) = link_gbs else { return Ok(Self { context, compiler, slowed_to_gbs: None }) };
        let own = Uploads::new(&context).and_then(|it| speed_over(SLOWING_TIME, 1e9, |copies| it.copy(copies)))?;
        if own <= wanted {
            tracing::warn!(
                "Card {}'s link carries only {own} GB/s, so --link-gbs leaves it as it is",
                context.card().index
            );
            return Self::new(context, compiler, None);
        }
        Ok(Self { context: context.slowed(own / wanted)?, compiler, slowed_to_gbs: link_gbs })
    }

    pub fn index(&self) -> usize {
        self.context.card().index
    }

    pub(crate) fn identity(&self) -> String {
        let card = self.context.card();
        let kernels = self.compiler.identity(card).ok();
        format!(
            "{} {} {:?} {kernels:?} {:?}",
            card.index,
            self.context.sms(),
            self.slowed_to_gbs,
            card.driver_version()
        )
    }

    pub(crate) fn read_free_memory(&self, gpu: &mut Gpu) -> Result<()> {
        let (held, card) = (self.context.process_bytes()?, self.context.card());
        // On Windows the driver also counts memory that would be paged out.
        let budget = VideoMemory::of_card(&card.bus_id).and_then(|memory| memory.local());
        let free = self.context.free_bytes()?.min(budget.map_or(usize::MAX, MemoryBudget::left));
        let free_mib = (held + free).min(card.total_bytes) >> 20;
        (gpu.free_mib, gpu.driver_mib) = (Some(free_mib), Some(free_mib.min(held.div_ceil(1 << 20) + KERNEL_MIB)));
        gpu.display = card.drives_display;
        Ok(())
    }

    /// What the system still lets be pinned for this card, if it sets a limit.
    pub(crate) fn pinnable_bytes(&self) -> Option<usize> {
        let budget = VideoMemory::of_card(&self.context.card().bus_id)?.non_local()?;
        (budget.limit > 0).then(|| budget.left())
    }

    pub(crate) fn measure(&self, gpu: &mut Gpu) -> Result<()> {
        let trial = Trial::new(&self.context, &self.compiler)?;
        gpu.products_tmacs = Some(speed(1e12, |tiles| trial.multiply(tiles))?);
        gpu.stream_gbs = Some(speed(1e9, |times| trial.stream(times))?);
        gpu.decode_tmacs = Some(speed(1e12, |times| trial.apply(times))?);
        let chain = trial.record_chain()?;
        gpu.kernel_us = Some(rounded(speed(1e6, |times| trial.run_chain(&chain, times))?.recip()));
        gpu.link_gbs = Uploads::new(&self.context)?.gbs()?;
        gpu.link_read_gbs = Some(speed(1e9, |times| trial.read_over_link(times))?);
        gpu.sms = self.context.sms() as usize;
        gpu.arch = self.compiler.target(self.context.card())?.arch.to_string();
        Ok(())
    }
}

struct Uploads {
    stream: Stream,
    from: PinnedBuffer,
    to: DeviceBuffer,
}

impl Uploads {
    fn new(context: &Context) -> Result<Self> {
        let (from, to) = (PinnedBuffer::new(context, COPY_BYTES)?, DeviceBuffer::new(context, COPY_BYTES)?);
        Ok(Self { stream: Stream::new(context)?, from, to })
    }

    /// Gives their bytes.
    fn copy(&self, copies: usize) -> Result<usize> {
        for _ in 0..copies {
            // SAFETY: nothing writes the buffer, and freeing it waits for the card.
            unsafe { self.stream.upload_async(self.to.address(), self.from.host(), COPY_BYTES) }?;
        }
        self.stream.synchronize().map(|()| copies * COPY_BYTES)
    }

    fn gbs(&self) -> Result<f64> {
        speed(1e9, |copies| self.copy(copies))
    }
}

/// The GB/s that `read` gives while the card copies from RAM all the time, and those of the copies with them.
pub fn beside_uploads(context: &Context, read: impl FnOnce() -> Result<f64>) -> Result<f64> {
    let (uploads, is_over) = (Uploads::new(context)?, AtomicBool::new(false));
    std::thread::scope(|scope| {
        let copying = scope.spawn(|| -> Result<f64> {
            let (start, mut bytes) = (Instant::now(), uploads.copy(1)?);
            while !is_over.load(Relaxed) {
                bytes += uploads.copy(2)?;
            }
            Ok(bytes as f64 / start.elapsed().as_secs_f64() / 1e9)
        });
        let own = read();
        is_over.store(true, Relaxed);
        Ok(rounded(copying.join().expect("timing does not panic")? + own?))
    })
}

/// Slots may share lanes. Gives what all links carry together, in GB/s.
pub fn measure_links_together(cards: &[&OpenCard], gpus: &mut [Gpu]) -> Result<f64> {
    if cards.len() < 2 {
        return Ok(cards.first().map_or(0.0, |card| gpus[card.index()].link_gbs));
    }
    let uploads = cards.iter().map(|card| Uploads::new(&card.context)).collect::<Result<Vec<_>>>()?;
    let start = Barrier::new(cards.len());
    let speeds = std::thread::scope(|scope| {
        let measure = |uploads: &Uploads| {
            start.wait();
            uploads.gbs()
        };
        let threads: Vec<_> = uploads.iter().map(|uploads| scope.spawn(move || measure(uploads))).collect();
        threads.into_iter().map(|thread| thread.join().expect("timing does not panic")).collect::<Result<Vec<_>>>()
    })?;
    cards.iter().zip(&speeds).for_each(|(card, &gbs)| gpus[card.index()].link_together_gbs = Some(gbs));
    Ok(rounded(speeds.iter().sum()))
}
