//! A machine as the planner sees it: what `esker probe` measures, or what a rig file says.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::{Arch, Refusal};

/// Of the file's format. A file that names none has this one.
pub const VERSION: u32 = 1;

/// The range of every speed in a rig, in its own unit.
pub const SPEEDS: RangeInclusive<f64> = 0.000_001..=50_000.0;

const MOST_CARDS: usize = 16;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rig {
    #[serde(default = "version")]
    pub version: u32,
    pub os: Os,
    pub cpu: Cpu,
    pub ram: Ram,
    /// Reads of whole experts, from anywhere in a file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disk_gbs: Option<f64>,
    /// As `nvidia-smi` orders them.
    pub gpus: Vec<Gpu>,
}

fn version() -> u32 {
    VERSION
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Os {
    #[serde(alias = "Linux")]
    Linux,
    #[serde(alias = "Windows")]
    Windows,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Isa {
    Portable,
    #[serde(alias = "AVX2")]
    Avx2,
    #[serde(alias = "AVX512")]
    Avx512,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cpu {
    /// Threads that compute: one for each physical core.
    pub cores: usize,
    /// Of those, a hybrid processor's slow ones. Threads take them last.
    #[serde(default)]
    pub efficiency_cores: usize,
    /// The NUMA nodes that the cores are shared among. Threads fill one after another.
    #[serde(default = "one")]
    pub numa_nodes: usize,
    pub isa: Isa,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub per_core: Option<CoreSpeeds>,
}

fn one() -> usize {
    1
}

/// An efficiency core's speed against a fast one's. Not measured: Intel's have half the vector width. A probed rig's
/// total does not depend on it.
const EFFICIENCY_SHARE: f64 = 0.5;

impl Cpu {
    /// How many fast cores would do the work of so many threads.
    pub fn fast_cores_like(&self, threads: usize) -> f64 {
        let (threads, fast) = (threads.min(self.cores), self.cores - self.efficiency_cores);
        threads.min(fast) as f64 + EFFICIENCY_SHARE * threads.saturating_sub(fast) as f64
    }

    /// The share of the nodes, and so of the RAM's bandwidth, on which so many threads put the experts.
    pub(crate) fn share_of_nodes(&self, threads: usize) -> f64 {
        (threads.min(self.cores) * self.numa_nodes).div_ceil(self.cores) as f64 / self.numa_nodes as f64
    }
}

/// What one fast core does with experts while all cores work. A MAC is one weight applied to one row.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CoreSpeeds {
    /// Experts with one row each, in a format that is quick to decode.
    pub stream_gbs: f64,
    /// The same in a format with a code book.
    pub lookup_gmacs: f64,
    /// Further rows of an expert.
    pub prompt_gmacs: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ram {
    pub gib: f64,
    pub bandwidth_gbs: f64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub available_gib: Option<f64>,
    /// How fast all cores pass what is not pinned to a link.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub staging_gbs: Option<f64>,
    /// What the system lets the cards reach.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pinnable_gib: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub name: String,
    pub vram_gib: f64,
    /// The data sheet's.
    pub bandwidth_gbs: f64,
    pub sms: usize,
    pub boost_ghz: f64,
    /// As `sm_86` or `gfx1100`.
    pub arch: String,
    /// Whether the card shares the RAM.
    #[serde(default)]
    pub unified: bool,
    /// Uploads from pinned memory.
    pub link_gbs: f64,
    /// The same while all cards upload.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub link_together_gbs: Option<f64>,
    /// How fast a decode step's product reads weights from pinned memory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub link_read_gbs: Option<f64>,
    /// How fast it reads them on the card.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stream_gbs: Option<f64>,
    /// How fast it applies weights of 4 bits, which is the limit where memory is quick.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub decode_tmacs: Option<f64>,
    /// The time from one of a decode step's products to the next, when they have next to nothing to read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kernel_us: Option<f64>,
    /// How fast a prompt's dense product runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub products_tmacs: Option<f64>,
    /// What other programs leave, before the driver takes its share.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub free_mib: Option<usize>,
    /// What opening the card takes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub driver_mib: Option<usize>,
    /// Whether it drives a display.
    #[serde(default)]
    pub display: bool,
}

impl Gpu {
    /// A name that `Rig::check` would refuse counts as sm_86.
    pub fn kernel_arch(&self) -> Arch {
        Arch::parse(&self.arch).unwrap_or(Arch::Sm(86))
    }
}

impl Rig {
    pub fn from_json(text: &str) -> Result<Self, Refusal> {
        Self::checked(serde_json::from_str(text))
    }

    pub fn from_value(value: serde_json::Value) -> Result<Self, Refusal> {
        Self::checked(serde_json::from_value(value))
    }

    fn checked(read: serde_json::Result<Self>) -> Result<Self, Refusal> {
        let rig = read.map_err(|error| {
            Refusal::Rig(format!("this is not a rig file: {error}; `esker probe` prints one to start from"))
        })?;
        rig.check()?;
        Ok(rig)
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("a rig is plain data")
    }

    /// Refuses figures that no machine has, which are mostly a wrong unit.
    pub fn check(&self) -> Result<(), Refusal> {
        if self.version != VERSION {
            return Err(Refusal::Rig(format!(
                "the rig has version {}, and this Esker reads version {VERSION}; make it again with `esker probe`",
                self.version
            )));
        }
        let Self { cpu, ram, gpus, .. } = self;
        within("cpu.cores", cpu.cores as f64, 1.0..=1024.0)?;
        within("cpu.efficiency_cores", cpu.efficiency_cores as f64, 0.0..=cpu.cores as f64)?;
        within("cpu.numa_nodes", cpu.numa_nodes as f64, 1.0..=cpu.cores as f64)?;
        within("cpu.per_core.stream_gbs", cpu.per_core.map(|it| it.stream_gbs), SPEEDS)?;
        within("cpu.per_core.lookup_gmacs", cpu.per_core.map(|it| it.lookup_gmacs), SPEEDS)?;
        within("cpu.per_core.prompt_gmacs", cpu.per_core.map(|it| it.prompt_gmacs), SPEEDS)?;
        within("ram.gib", ram.gib, 0.01..=65_536.0)?;
        within("ram.available_gib", ram.available_gib, 0.0..=ram.gib)?;
        within("ram.pinnable_gib", ram.pinnable_gib, 0.0..=ram.gib)?;
        within("ram.bandwidth_gbs", ram.bandwidth_gbs, SPEEDS)?;
        within("ram.staging_gbs", ram.staging_gbs, SPEEDS)?;
        within("disk_gbs", self.disk_gbs, SPEEDS)?;
        within("the number of gpus", gpus.len() as f64, 0.0..=MOST_CARDS as f64)?;
        for (index, gpu) in gpus.iter().enumerate() {
            let within = |name, value: Option<f64>, range| within(&format!("gpus[{index}].{name}"), value, range);
            let memory = 0.0..=gpu.vram_gib * 1024.0;
            within("vram_gib", Some(gpu.vram_gib), 0.01..=1024.0)?;
            within("bandwidth_gbs", Some(gpu.bandwidth_gbs), SPEEDS)?;
            within("sms", Some(gpu.sms as f64), 1.0..=1024.0)?;
            within("boost_ghz", Some(gpu.boost_ghz), 0.1..=10.0)?;
            within("link_gbs", Some(gpu.link_gbs), if gpu.unified { 0.0..=*SPEEDS.end() } else { SPEEDS })?;
            within("link_together_gbs", gpu.link_together_gbs, SPEEDS)?;
            within("link_read_gbs", gpu.link_read_gbs, SPEEDS)?;
            within("stream_gbs", gpu.stream_gbs, SPEEDS)?;
            within("decode_tmacs", gpu.decode_tmacs, SPEEDS)?;
            within("kernel_us", gpu.kernel_us, SPEEDS)?;
            within("products_tmacs", gpu.products_tmacs, SPEEDS)?;
            within("free_mib", gpu.free_mib.map(|mib| mib as f64), memory.clone())?;
            within("driver_mib", gpu.driver_mib.map(|mib| mib as f64), memory)?;
            if Arch::parse(&gpu.arch).is_none() {
                let arch = &gpu.arch;
                return Err(Refusal::Rig(format!("gpus[{index}].arch is {arch:?}; write it as sm_86 or gfx1151")));
            }
        }
        Ok(())
    }

    /// No real machine: it shows a reader each key and its type.
    pub fn with_every_field() -> Self {
        let per_core = Some(CoreSpeeds { stream_gbs: 0.0, lookup_gmacs: 0.0, prompt_gmacs: 0.0 });
        let gpu = Gpu {
            name: String::new(),
            vram_gib: 0.0,
            bandwidth_gbs: 0.0,
            sms: 0,
            boost_ghz: 0.0,
            arch: String::new(),
            unified: false,
            link_gbs: 0.0,
            link_together_gbs: Some(0.0),
            link_read_gbs: Some(0.0),
            stream_gbs: Some(0.0),
            decode_tmacs: Some(0.0),
            kernel_us: Some(0.0),
            products_tmacs: Some(0.0),
            free_mib: Some(0),
            driver_mib: Some(0),
            display: false,
        };
        Self {
            version: VERSION,
            os: Os::Linux,
            cpu: Cpu { cores: 0, efficiency_cores: 0, numa_nodes: 0, isa: Isa::Portable, per_core },
            ram: Ram {
                gib: 0.0,
                bandwidth_gbs: 0.0,
                staging_gbs: Some(0.0),
                available_gib: Some(0.0),
                pinnable_gib: Some(0.0),
            },
            disk_gbs: Some(0.0),
            gpus: vec![gpu],
        }
    }
}

fn within(name: &str, value: impl Into<Option<f64>>, range: RangeInclusive<f64>) -> Result<(), Refusal> {
    match value.into().filter(|value| !range.contains(value)) {
        Some(value) => {
            Err(Refusal::Rig(format!("{name} is {value}; give a number from {} to {}", range.start(), range.end())))
        }
        None => Ok(()),
    }
}
