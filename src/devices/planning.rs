//! Puts a model and the options to the planner.

use std::cell::RefCell;
use std::collections::hash_map::{Entry, HashMap};
use std::rc::Rc;

use esker_device::DECODE_ROWS;
use esker_engine::Settings;
use esker_gpu::Footprint;
use esker_model::Model;
use esker_plan::rig::Gpu;
use esker_plan::{Arch, Plan, Planner, Predicted, Rig, Shape, Sizes, Split, TowerNeeds};

use super::{DeviceOptions, Gpus, Wishes};
use crate::{Error, Result};

pub struct Planning {
    pub rig: Rig,
    pub wishes: esker_plan::Wishes,
    shape: Shape,
    model: Model,
    settings: Settings,
    resident_tokens: Option<usize>,
    tower: Option<TowerNeeds>,
    footprints: RefCell<HashMap<Kind, Rc<Footprint>>>,
}

/// A card's architecture and multiprocessors, and a context.
type Kind = (Arch, usize, usize);

impl Planning {
    pub fn new(model: &Model, rig: Rig, options: &DeviceOptions, wishes: &Wishes) -> Result<Self> {
        if options.threads == Some(0) {
            return Err(Error::Options("cannot plan for 0 threads; give --threads 1 or more".into()));
        }
        // Sizes are asked for span by span.
        let settings = wishes.or(model.context, DECODE_ROWS);
        let tower = wishes.tower;
        let bytes = |mib: u32| (mib as usize) << 20;
        let wishes = esker_plan::Wishes {
            aim: options.optimize.unwrap_or_default(),
            gpus: options.card_numbers(),
            peer: options.peer_device,
            split: options.layer_split.clone(),
            vram_bytes: options.vram_mib.iter().copied().map(bytes).collect(),
            reserve_bytes: options.vram_reserve_mib.map(bytes),
            ram_bytes: options.ram_mib.map(bytes),
            pinned_bytes: if options.mmap_experts {
                Some(0)
            } else {
                options.pin_gib.map(|gib| (gib * f64::from(1 << 30)) as usize)
            },
            maps_experts: options.mmap_experts,
            link_fraction: options.pcie_frac,
            most_cached_experts: options.expert_cache,
            threads: options.threads,
            context: wishes.context,
            span: wishes.span,
        };
        let (shape, model, resident_tokens) = (Shape::of(model), model.clone(), options.kv_resident);
        let planning =
            Self { rig, wishes, shape, model, settings, resident_tokens, tower, footprints: RefCell::default() };
        if options.gpus != Some(Gpus::None) {
            planning.rig.gpus.iter().try_for_each(|gpu| planning.footprint(gpu, settings.context).map(drop))?;
        }
        Ok(planning)
    }

    fn footprint(&self, gpu: &Gpu, context: usize) -> Result<Rc<Footprint>> {
        Ok(match self.footprints.borrow_mut().entry((gpu.kernel_arch(), gpu.sms, context)) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => {
                let capacity = Settings { context, ..self.settings }.capacity(0..self.model.layers.len());
                let footprint =
                    Footprint::new(&self.model, &capacity, self.resident_tokens, gpu.kernel_arch(), gpu.sms)?;
                new.insert(Rc::new(footprint)).clone()
            }
        })
    }

    /// `rig` has the same kinds of card as this one, at any speeds and with any memory.
    pub fn with_planner<T>(&self, rig: &Rig, ask: impl FnOnce(Planner) -> T) -> T {
        let sizes = |gpu: &Gpu, context| -> Rc<dyn Sizes> {
            self.footprint(gpu, context).expect("this kind of card takes the model, as `new` has seen")
        };
        ask(Planner { rig, shape: &self.shape, sizes: &sizes })
    }

    /// With no card: the settings with which the cores would start, and their speed.
    pub fn on_cores(&self, wishes: &Wishes) -> Result<(Settings, Predicted)> {
        if let Some(Split::At(_)) = self.wishes.split {
            return Err(Error::Options("there is no card to split the layers over; leave --layer-split out".into()));
        }
        self.with_planner(&self.rig, |planner| {
            let weight_bytes = super::cores::resident_weights(&self.model, self.wishes.maps_experts)
                .iter()
                .map(|bytes| bytes.len())
                .sum();
            let ram_mib = u32::try_from(planner.ram_bytes(&self.wishes) >> 20).unwrap_or(u32::MAX);
            let settings = super::cores::fit(&self.model, weight_bytes, Some(ram_mib), wishes)?;
            Ok((settings, planner.on_cores(&self.wishes, settings.context)))
        })
    }

    pub fn cheapest(&self) -> Result<Plan> {
        Ok(self.with_planner(&self.rig, |planner| planner.plan_with_tower(&self.wishes, self.tower))?)
    }
}
