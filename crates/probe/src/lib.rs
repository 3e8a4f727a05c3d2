//! Measures this machine into a rig, with the kernels that a model will run.
//!
//! Speeds are kept on disk, by hardware and driver. Free memory is read anew each time.

mod cards;
mod disk;
mod host;
mod timing;

use std::path::{Path, PathBuf};

pub use cards::{KERNEL_MIB, OpenCard};
pub use disk::disk_gbs;
use esker_cpu::{Isa, Workers};
use esker_device::{Error, Result};
use esker_gpu::driver::Card;
use esker_os::Topology;
use esker_plan::rig::{self, Cpu, Os, Ram, Rig};

const GIB: f64 = (1 << 30) as f64;

pub struct Probe<'a> {
    /// All that the driver lists. Those that are not `open` appear in the rig with no free memory.
    pub cards: &'a [Card],
    pub open: &'a [OpenCard],
    pub workers: &'a Workers,
    pub cache_folder: Option<&'a Path>,
}

/// A kept rig follows a line with its checksum, since a wrong digit would pass for a measurement.
fn seal(json: &str) -> String {
    format!("{:08x}\n{json}", crc32fast::hash(json.as_bytes()))
}

fn unseal(text: &str) -> Option<Rig> {
    let (_, json) = text.split_once('\n')?;
    Rig::from_json(json).ok().filter(|_| seal(json) == text)
}

impl Probe<'_> {
    /// With the speeds of an earlier `measure` on this hardware, if there was one.
    pub fn rig(&self) -> Result<Rig> {
        let kept = self.file().and_then(|file| std::fs::read_to_string(file).ok());
        match kept.as_deref().and_then(unseal).filter(|rig| rig.gpus.len() == self.cards.len()) {
            Some(mut rig) => {
                self.refresh(&mut rig)?;
                Ok(rig)
            }
            None => self.measure(),
        }
    }

    /// Reads the free memory anew.
    pub fn refresh(&self, rig: &mut Rig) -> Result<()> {
        self.read_free_memory(rig, self.open.iter())
    }

    /// A card that fails is left out, unless all do.
    pub fn measure(&self) -> Result<Rig> {
        tracing::info!("Measuring this machine; the figures are kept for later starts");
        let mut gpus: Vec<_> = self.cards.iter().map(cards::data_sheet).collect();
        let mut working = Vec::new();
        for (place, card) in self.open.iter().enumerate() {
            match card.measure(&mut gpus[card.index()]) {
                Ok(()) => working.push(card),
                Err(error) if working.is_empty() && place + 1 == self.open.len() => return Err(error),
                Err(error) => tracing::warn!("Leaving card {} out: {error}", card.index()),
            }
        }
        let links = cards::measure_links_together(&working, &mut gpus)?;
        let isa = match self.workers.isa() {
            Isa::Portable => rig::Isa::Portable,
            Isa::Avx2 | Isa::AvxVnni => rig::Isa::Avx2,
            Isa::Avx512 => rig::Isa::Avx512,
        };
        let cores = self.workers.threads();
        let (efficiency_cores, numa_nodes) = Topology::detect().efficiency_cores_and_nodes(cores);
        let cpu = Cpu { cores, efficiency_cores, numa_nodes, isa, per_core: None };
        let link_gbs = |card: &&&OpenCard| gpus[card.index()].link_gbs;
        let widest = working.iter().max_by(|a, b| link_gbs(a).total_cmp(&link_gbs(b))).map(|card| &card.context);
        let (reading, per_core, staging_gbs) = host::measure(self.workers, cpu.fast_cores_like(cores), widest)?;
        let own_file = std::env::current_exe().and_then(|path| esker_os::MappedFile::open(&path)).ok();
        let mut rig = Rig {
            version: rig::VERSION,
            os: if cfg!(windows) { Os::Windows } else { Os::Linux },
            cpu: Cpu { per_core: Some(per_core), ..cpu },
            ram: Ram {
                gib: 0.0,
                bandwidth_gbs: reading.max(links),
                staging_gbs,
                available_gib: None,
                pinnable_gib: None,
            },
            disk_gbs: own_file.and_then(|file| disk_gbs(&file.into(), self.workers).ok()?),
            gpus,
        };
        self.read_free_memory(&mut rig, working.iter().copied())?;
        if let Some(file) = self.file().filter(|_| working.len() == self.open.len())
            && let Err(error) = esker_os::write_atomically(&file, seal(&rig.to_json()).as_bytes())
        {
            tracing::warn!("Cannot keep the measurements in {}: {error}", file.display());
        }
        Ok(rig)
    }

    fn read_free_memory<'a>(&self, rig: &mut Rig, mut cards: impl Iterator<Item = &'a OpenCard> + Clone) -> Result<()> {
        let ram = esker_os::ram().map_err(|error| Error::Fault(format!("cannot read the RAM's size: {error}")))?;
        let gib = |bytes: usize| (bytes as f64 / GIB * 100.0).floor() / 100.0;
        (rig.ram.gib, rig.ram.available_gib) = (gib(ram.total), Some(gib(ram.available.min(ram.total))));
        let pinnable = cards.clone().filter_map(OpenCard::pinnable_bytes).min();
        rig.ram.pinnable_gib = pinnable.map(|bytes| gib(bytes.min(ram.total)));
        cards.try_for_each(|card| card.read_free_memory(&mut rig.gpus[card.index()]))
    }

    /// Named for all that changes the speeds.
    fn file(&self) -> Option<PathBuf> {
        let open: Vec<_> = self.open.iter().map(OpenCard::identity).collect();
        let key = format!(
            "{} {:?} {:?} {} {:?} {} {:?} {open:?}",
            env!("CARGO_PKG_VERSION"),
            host::processor_name(),
            esker_os::ram().map(|ram| ram.total >> 30).ok(),
            self.workers.threads(),
            Topology::detect().efficiency_cores_and_nodes(self.workers.threads()),
            self.workers.isa(),
            self.cards.iter().map(|card| (&card.name, &card.bus_id, card.total_bytes)).collect::<Vec<_>>(),
        );
        Some(self.cache_folder?.join(format!("rigs/{:08x}.json", crc32fast::hash(key.as_bytes()))))
    }
}
