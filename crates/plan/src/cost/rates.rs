//! The speeds of a card and of the host: probed where the rig has them, and else scaled from one measured machine.

use crate::Arch;
use crate::rig::{CoreSpeeds, Gpu, Isa, Rig};

/// The share of its memory's peak at which a decode product reads. H100: a head of 540 MB in 228 µs.
const STREAM_SHARE: f64 = 0.71;

/// MACs that a multiprocessor does in a cycle. H200: a decode step's products on 32 of them, much the same in every
/// format, and a dense Q8_0 product over 4,096 rows.
const DECODE_MACS_PER_CYCLE: f64 = 13.0;
const PROMPT_MACS_PER_CYCLE: f64 = 580.0;

/// What a kernel adds in a decode step's graph on an H200, and the same as a share of the probe's `kernel_us`.
const DECODE_LAUNCH_SECONDS: f64 = 2.05e-6;
const LAUNCH_SHARE: f64 = 1.2;

/// The speed of other architectures' multiprocessors in a decode product and in a prompt's, against the H200's. Not
/// measured: scaled by the data sheets' rates for the instructions that the kernels use there. In a cycle a compute
/// unit does 256 MACs of 8 bits on RDNA 2 and 3, half as many as sm_61 and a quarter as many as sm_75, and 1,024 on RDNA 4.
fn architecture_shares(arch: Arch) -> [f64; 2] {
    match arch {
        Arch::Sm(80..) => [1.0, 1.0],
        Arch::Sm(75..) | Arch::Gfx(1200..) => [1.0, 0.6],
        Arch::Sm(61..) | Arch::Gfx(1100..) => [1.0, 0.15],
        Arch::Gfx(_) => [1.0, 0.075],
        Arch::Sm(_) => [0.5, 0.05],
    }
}

/// Bytes or MACs a second.
#[derive(Clone, Copy, Debug)]
pub struct CardRates {
    pub stream: f64,
    pub decode_products: f64,
    /// What a kernel of a decode step adds to the time that its work takes.
    pub kernel_seconds: f64,
    pub products: f64,
    pub link: f64,
    /// While the other cards' links work too.
    pub link_together: f64,
    /// When a decode step's kernels read over it.
    pub link_read: f64,
    /// Whether decode steps can have experts copied ahead, on a guess.
    pub guesses: bool,
    pub sms: f64,
}

impl CardRates {
    pub fn new(gpu: &Gpu, host: &HostRates) -> Self {
        let (cycles, [decode, prompt]) = (gpu.sms as f64 * gpu.boost_ghz * 1e9, architecture_shares(gpu.kernel_arch()));
        let stream = gpu.stream_gbs.unwrap_or(STREAM_SHARE * gpu.bandwidth_gbs) * 1e9;
        // In unified memory a copy reads and writes the same RAM.
        let link = if gpu.unified { host.ram / 2.0 } else { gpu.link_gbs * 1e9 };
        let decode_products = gpu.decode_tmacs.map_or(decode * DECODE_MACS_PER_CYCLE * cycles, |tmacs| tmacs * 1e12);
        Self {
            stream,
            // The probe streams Q8_0, at 8.5 bits a weight.
            decode_products: decode_products.max(gpu.stream_gbs.unwrap_or(0.0) * 8e9 / 8.5),
            kernel_seconds: gpu.kernel_us.map_or(DECODE_LAUNCH_SECONDS, |us| LAUNCH_SHARE * us * 1e-6),
            products: gpu.products_tmacs.map_or(prompt * PROMPT_MACS_PER_CYCLE * cycles, |tmacs| tmacs * 1e12),
            link,
            link_together: gpu.link_together_gbs.map_or(link, |gbs| link.min(gbs * 1e9)),
            link_read: gpu.link_read_gbs.map_or(link, |gbs| link.min(gbs * 1e9)),
            guesses: gpu.kernel_arch().sees_copies_while_running(),
            sms: gpu.sms as f64,
        }
    }
}

/// A card that holds only experts.
#[derive(Clone, Copy, Debug)]
pub struct PeerRates {
    pub card: CardRates,
    /// Of the experts, and so of the misses.
    pub share: f64,
    pub row_bytes: f64,
}

/// Measured on 8 threads of a Xeon.
fn core_speeds(isa: Isa) -> CoreSpeeds {
    let [stream_gbs, lookup_gmacs, prompt_gmacs] = match isa {
        Isa::Portable => [1.3, 0.4, 4.5],
        Isa::Avx2 => [8.0, 7.0, 50.0],
        Isa::Avx512 => [8.0, 12.0, 105.0],
    };
    CoreSpeeds { stream_gbs, lookup_gmacs, prompt_gmacs }
}

/// For a rig that names no speed of staging. Each byte is read and written, and some are no longer in a cache when the
/// link reads them: fitted to reads with 1 GiB pinned.
const STAGING_TRIPS: f64 = 2.4;

/// Assumed for a rig that names none: an ordinary NVMe drive.
const DISK_GBS: f64 = 2.0;

/// Bytes or MACs a second, of all threads together.
#[derive(Clone, Copy, Debug)]
pub struct HostRates {
    pub ram: f64,
    pub stream: f64,
    pub staging: f64,
    pub lookups: f64,
    pub products: f64,
    pub disk: f64,
    /// The share of a stage's experts that RAM holds, and the share of those that is pinned.
    pub in_ram: f64,
    pub pinned: f64,
    pub link_fraction: Option<f64>,
    pub peer: Option<PeerRates>,
}

impl HostRates {
    /// With all experts in pinned RAM.
    pub fn new(rig: &Rig, threads: Option<usize>, link_fraction: Option<f64>) -> Self {
        let core = rig.cpu.per_core.unwrap_or(core_speeds(rig.cpu.isa));
        let threads = threads.unwrap_or(usize::MAX);
        let ram = rig.ram.bandwidth_gbs * 1e9 * rig.cpu.share_of_nodes(threads);
        let giga = rig.cpu.fast_cores_like(threads) * 1e9;
        Self {
            ram,
            stream: ram.min(giga * core.stream_gbs),
            staging: rig.ram.staging_gbs.map_or(ram / STAGING_TRIPS, |gbs| gbs * 1e9),
            lookups: giga * core.lookup_gmacs,
            products: giga * core.prompt_gmacs,
            disk: rig.disk_gbs.unwrap_or(DISK_GBS) * 1e9,
            in_ram: 1.0,
            pinned: 1.0,
            link_fraction,
            peer: None,
        }
    }

    /// Seconds to apply weights that are in no cache to one row.
    pub fn first_use(&self, bytes: f64, lookup_weights: f64) -> f64 {
        (bytes / self.stream).max(lookup_weights / self.lookups)
    }

    /// Seconds to copy into pinned RAM for the link.
    pub fn copy(&self, bytes: f64) -> f64 {
        (bytes / self.stream).max(bytes / self.staging)
    }
}
