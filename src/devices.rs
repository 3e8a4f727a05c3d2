//! Which devices run a model, and opening them.

mod cores;
mod machine;
mod planned;
mod planning;
mod tower;

use std::str::FromStr;
use std::sync::Arc;

use esker_cpu::{Isa, Workers};
use esker_device::{Error, KvType, TowerDevice};
use esker_engine::{Pipeline, Settings, Stage};
use esker_gpu::TowerLoad;
use esker_model::{FeedForward, Layer, Model};
use esker_plan::{Aim, Plan, Split, TowerNeeds};
pub use machine::Machine;
pub use planning::Planning;
pub(crate) use tower::needs as tower_needs;

use crate::{OnProgress, Result};

/// A shorter context than this is not chosen unasked.
const LEAST_CONTEXT: usize = 4096;

/// The default leaves every choice to Esker.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Devices")]
pub struct DeviceOptions {
    /// The cards that may be used, as nvidia-smi numbers them, then AMD's; one named twice runs two stages [default: all]
    #[arg(long, value_name = "none|N,...")]
    pub gpus: Option<Gpus>,

    /// The first layer of each later card. With --gpus, all of those cards are used, in that order
    #[arg(long, value_name = "auto|LAYER,...")]
    pub layer_split: Option<Split>,

    /// A card that holds only experts, for the others' layers [default: by predicted cost]
    #[arg(long, value_name = "N")]
    pub peer_device: Option<usize>,

    /// What the plan makes fastest [default: turn, a conversation of many turns]
    #[arg(long, value_name = "turn|decode|prompt")]
    pub optimize: Option<Aim>,

    /// A cap on all that Esker takes on a card, the driver's share included; one for all or for each [default: what is free]
    #[arg(long, value_name = "MIB,...", value_delimiter = ',')]
    pub vram_mib: Vec<u32>,

    /// VRAM to leave free on each card [default: 256, or 768 with a display, or 0 under --vram-mib]
    #[arg(long, value_name = "MIB")]
    pub vram_reserve_mib: Option<u32>,

    /// The most experts to keep on each card [default: as many as fit]
    #[arg(long, value_name = "N")]
    pub expert_cache: Option<usize>,

    /// Tokens of KV cache to keep on the card; older ones go to RAM [default: by predicted cost]
    #[arg(long, value_name = "TOKENS")]
    pub kv_resident: Option<usize>,

    /// The share of missed experts that goes to the card and not to the cores [default: by measured cost]
    #[arg(long, value_name = "0..1", value_parser = |text: &str| number_up_to(text, 1.0))]
    pub pcie_frac: Option<f64>,

    /// The most RAM to pin for experts [default: all that the system allows]
    #[arg(long, value_name = "GIB", value_parser = |text: &str| number_up_to(text, 1e6))]
    pub pin_gib: Option<f64>,

    /// Use experts straight from the mapped file, with no copy in RAM: slower, but the system can take the RAM back
    #[arg(long, conflicts_with = "pin_gib")]
    pub mmap_experts: bool,

    /// The most RAM to use [default: what is available]
    #[arg(long, value_name = "MIB")]
    pub ram_mib: Option<u32>,

    /// Threads that compute [default: one for each physical core]
    #[arg(long, value_name = "N")]
    pub threads: Option<usize>,

    /// The processor's instruction set, for measuring [default: the best that it has]
    #[arg(long, value_name = "portable|avx2|avxvnni|avx512")]
    pub isa: Option<Isa>,

    /// Use only this many of the card's multiprocessors, for measuring
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub sms: Option<u32>,

    /// Slow each card's link to this many GB/s, for measuring
    #[arg(long, value_name = "GBS", value_parser = link_speed)]
    pub link_gbs: Option<f64>,

    /// Run the kernels of an older card, such as 75 for sm_75, for checking
    #[arg(long, value_name = "ARCH")]
    pub gpu_arch: Option<u32>,
}

impl DeviceOptions {
    /// Whether it is left to Esker which cards are used, if any.
    fn chooses_cards(&self) -> bool {
        self.gpus.is_none() && self.peer_device.is_none() && !matches!(self.layer_split, Some(Split::At(_)))
    }

    fn card_numbers(&self) -> Option<Vec<usize>> {
        if let Some(Gpus::Cards(numbers)) = &self.gpus { Some(numbers.clone()) } else { None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Gpus {
    None,
    Cards(Vec<usize>),
}

impl FromStr for Gpus {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split(',').map(|number| number.trim().parse()).collect() {
            Ok(numbers) => Ok(Gpus::Cards(numbers)),
            _ if text.eq_ignore_ascii_case("none") => Ok(Gpus::None),
            _ => Err("give none, or cards' numbers as nvidia-smi shows them, such as 0,1"),
        }
    }
}

/// One lane of PCIe 1 carries 0.2 GB/s.
pub fn link_speed(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|gbs| (0.1..=1000.0).contains(gbs)).ok_or("give a number of GB/s from 0.1 to 1000")
}

fn number_up_to(text: &str, most: f64) -> Result<f64, String> {
    let number = text.parse().ok().filter(|number| (0.0..=most).contains(number));
    number.ok_or_else(|| format!("give a number from 0 to {most}"))
}

/// What a caller needs of the devices. `None` leaves the choice to `open`.
#[derive(Clone, Copy, Debug)]
pub struct Wishes {
    pub context: Option<usize>,
    pub span: Option<usize>,
    pub parallel: usize,
    pub saved_prefixes: usize,
    pub kv: KvType,
    pub tower: Option<TowerNeeds>,
}

impl Default for Wishes {
    fn default() -> Self {
        let Settings { parallel, saved_prefixes, kv, .. } = Settings::new(0, 0);
        Self { context: None, span: None, parallel, saved_prefixes, kv, tower: None }
    }
}

impl Wishes {
    /// For a card that is short of memory. A saved prefix holds a recurrent state, so it keeps one, and RAM the others.
    pub(crate) fn frugal(&self) -> Self {
        Self { saved_prefixes: self.saved_prefixes.min(1), ..*self }
    }

    /// With `context` and `span` where the caller has no wish.
    fn or(&self, context: usize, span: usize) -> Settings {
        let chosen = Settings::new(self.context.unwrap_or(context), self.span.unwrap_or(span));
        Settings { parallel: self.parallel, saved_prefixes: self.saved_prefixes, kv: self.kv, ..chosen }
    }
}

pub struct Opened {
    /// They cover the model, and each was opened with `Settings::capacity`.
    pub stages: Vec<Stage>,
    pub settings: Settings,
    /// `None` on the cores alone.
    pub plan: Option<Plan>,
    /// The stages' own.
    pub workers: Arc<Workers>,
    /// A vision tower that no stage runs.
    pub tower: Option<Box<dyn TowerDevice>>,
}

impl Opened {
    pub fn into_pipeline(self, model: &Model) -> Pipeline {
        let mut pipeline = Pipeline::new(model, self.stages);
        self.tower.into_iter().for_each(|tower| pipeline.set_tower(tower));
        pipeline
    }
}

pub fn open(model: &Model, options: &DeviceOptions, wishes: &Wishes, progress: OnProgress) -> Result<Opened> {
    open_seeing(model, None, options, wishes, progress)
}

/// `open`, with a place for a vision tower.
pub fn open_seeing(
    model: &Model,
    tower: Option<&TowerLoad>,
    options: &DeviceOptions,
    wishes: &Wishes,
    progress: OnProgress,
) -> Result<Opened> {
    let mut opened =
        open_stages(model, tower, options, &Wishes { tower: tower.map(tower::needs), ..*wishes }, progress)?;
    let Opened { stages, plan, workers, .. } = &mut opened;
    opened.tower = tower.and_then(|load| tower::unless_on_card(load, stages, plan.as_ref(), workers.clone()));
    Ok(opened)
}

fn open_stages(
    model: &Model,
    tower: Option<&TowerLoad>,
    options: &DeviceOptions,
    wishes: &Wishes,
    progress: OnProgress,
) -> Result<Opened> {
    let is_converted = |layer: &Layer| matches!(&layer.ffn, FeedForward::Experts(it) if !it.down.data.is_mapped());
    if options.mmap_experts && model.layers.iter().any(is_converted) {
        let message = "--mmap-experts needs a GGUF file, since a checkpoint's experts are converted; leave it out";
        return Err(crate::Error::Options(message.into()));
    }
    let machine = Machine::open(options)?;
    if machine.has_cards() {
        match planned::open(&machine, model, tower, options, wishes, progress) {
            // A card takes each step's input and gives its result through pinned RAM, so it cannot do with none.
            Err(crate::Error::Device(Error::Pinning(cause))) if options.chooses_cards() => {
                tracing::warn!("A card needs pinned RAM, so the model runs on the processor: {cause}");
            }
            Err(crate::Error::Device(Error::Pinning(cause))) => {
                let message = format!("{cause}; each card needs some pinned RAM, so name fewer, or pass --gpus none");
                return Err(Error::Pinning(message).into());
            }
            opened => return opened,
        }
    }
    if let Some(Split::At(_)) = options.layer_split {
        return Err(crate::Error::Options(
            "--layer-split needs several cards, and none is in use; leave it out".into(),
        ));
    }
    if options.peer_device.is_some() {
        return Err(crate::Error::Options("--peer-device needs cards, and none is in use; leave it out".into()));
    }
    let (stage, settings) = cores::open(model, machine.workers.clone(), options, wishes, progress)?;
    Ok(Opened { stages: vec![stage], settings, plan: None, workers: machine.workers, tower: None })
}
