//! Runs a plan: a stage on each of its cards, with the cores for the experts that they lack.

use std::sync::Arc;

use esker_device::{Device, Error};
use esker_engine::Stage;
use esker_gpu::{Gpu, TowerLoad, VramBudget};
use esker_model::Model;
use esker_os::VideoMemory;
use esker_plan::{Peer, Plan, Refusal};

use super::{DeviceOptions, LEAST_CONTEXT, Machine, Opened, Wishes};
use crate::{OnProgress, Progress, Result, Unit};

const GIB: f64 = (1 << 30) as f64;

/// How often a plan is made anew because another program has taken VRAM.
const MOST_NEW_PLANS: usize = 4;

/// The budget that Windows sets for a card.
#[derive(Debug)]
struct LocalBudget(VideoMemory);

impl VramBudget for LocalBudget {
    fn spare_bytes(&self) -> Option<isize> {
        self.0.local().map(|budget| budget.left() as isize - budget.excess() as isize)
    }
}

pub fn open(
    machine: &Machine,
    model: &Model,
    tower: Option<&TowerLoad>,
    options: &DeviceOptions,
    wishes: &Wishes,
    progress: OnProgress,
) -> Result<Opened> {
    let frugal = wishes.frugal();
    let (wishes, (mut planning, mut plan)) = match machine.plan(model, options, wishes) {
        Err(crate::Error::Plan(Refusal::Memory(_))) => (&frugal, machine.plan(model, options, &frugal)?),
        planned => (wishes, planned?),
    };
    let model = Arc::new(model.clone());
    let mut new_plans = 0;
    loop {
        match open_stages(machine, (&model, tower), &plan, &planning.wishes, options, wishes, progress) {
            Err(Error::Memory(cause)) => {
                if new_plans < MOST_NEW_PLANS && machine.refresh(&mut planning.rig)? {
                    tracing::warn!("Planning anew with the VRAM that another program has left: {cause}");
                    new_plans += 1;
                } else if wishes.context.is_none() && plan.context > LEAST_CONTEXT {
                    tracing::warn!("Trying a shorter context, because {cause}");
                    planning.wishes.context = Some((plan.context / 2).max(LEAST_CONTEXT));
                } else {
                    return Err(Error::Memory(cause).into());
                }
                plan = planning.cheapest()?;
            }
            // Each stage pins buffers of its own.
            Err(Error::Pinning(cause)) if options.chooses_cards() && plan.stages.len() > 1 => {
                let last = plan.stages[plan.stages.len() - 1].gpu;
                planning.rig.gpus[last].free_mib = Some(0);
                plan = planning.cheapest().map_err(|_| Error::Pinning(cause.clone()))?;
                tracing::warn!("Leaving card {last} out: {cause}");
            }
            stages => {
                let (stages, esker_plan::Predicted { prompt_tps, decode_tps, .. }) = (stages?, plan.predicted);
                tracing::info!(
                    "Predicted: {prompt_tps:.0} tok/s reading and {decode_tps:.0} decoding; `esker plan --explain` says why"
                );
                let settings = wishes.or(plan.context, plan.span);
                return Ok(Opened {
                    stages,
                    settings,
                    plan: Some(plan),
                    workers: machine.workers.clone(),
                    tower: None,
                });
            }
        }
    }
}

fn open_stages(
    machine: &Machine,
    (model, tower): (&Arc<Model>, Option<&TowerLoad>),
    plan: &Plan,
    fixed: &esker_plan::Wishes,
    options: &DeviceOptions,
    wishes: &Wishes,
    progress: OnProgress,
) -> Result<Vec<Stage>, Error> {
    let mut report = |step| {
        let (task, done, total, unit) = match step {
            esker_gpu::Progress::Compiling { done, modules } => ("Compiling kernels", done, modules, Unit::Items),
            esker_gpu::Progress::Loading { done, bytes } => ("Loading weights", done, bytes, Unit::Bytes),
        };
        progress(Progress { task, done: done as u64, total: total as u64, unit });
    };
    let (settings, mut ram_bytes, mut gpus) = (wishes.or(plan.context, plan.span), fixed.ram_bytes, vec![]);
    for (place, stage) in plan.stages.iter().enumerate() {
        let open = machine.cards.iter().find(|card| card.index() == stage.gpu).expect("a planned card is open");
        let (context, layers) = (&open.context, stage.layers.clone());
        let card = context.card();
        let share = if plan.stages.len() > 1 {
            format!(", layers {} to {}", stage.trunk.start, stage.trunk.end - 1)
        } else {
            "".into()
        };
        tracing::info!("Card {}: {} ({}, {} MiB){share}", card.index, card.name, card.arch, card.total_bytes >> 20);

        let is_shared = plan.stages[..place].iter().any(|earlier| earlier.gpu == stage.gpu);
        let options = esker_gpu::Options {
            vram_bytes: Some(stage.memory.limit_bytes),
            taken_bytes: if is_shared { context.process_bytes()? } else { 0 },
            ram_bytes,
            expert_ram_bytes: stage.most_ram_bytes,
            anchored: stage.anchored,
            maps_experts: options.mmap_experts,
            pinned_bytes: stage.most_pinned_bytes,
            shelf_bytes: Some(stage.spare_pinned_bytes),
            link_fraction: fixed.link_fraction,
            most_cached_experts: fixed.most_cached_experts,
            chunk: Some(stage.chunk),
            resident_tokens: options.kv_resident.or(stage.most_resident_tokens),
            cache_folder: esker_os::cache_dir(),
            vram_budget: VideoMemory::of_card(&card.bus_id).map(|memory| Arc::new(LocalBudget(memory)) as _),
            patience: None,
            tower: tower.filter(|_| plan.tower.is_some_and(|tower| tower.stage == Some(place))).cloned(),
        };
        let (capacity, cores) = (settings.capacity(layers.clone()), machine.workers.clone());
        let gpu = Gpu::open_unpinned(context, &open.compiler, model.clone(), &capacity, cores, &options, &mut report)?;
        ram_bytes =
            ram_bytes.map(|bytes| bytes.saturating_sub(gpu.summary().experts_in_ram_bytes + stage.page_ram_bytes));
        gpus.push(gpu);
    }
    match (plan.peer.map(|peer| open_peer(machine, &peer, &mut gpus)), options.peer_device) {
        (Some(Err(error)), None) => tracing::warn!("Going on without the card that was to hold only experts: {error}"),
        (Some(opened), _) => opened?,
        (None, Some(card)) => tracing::info!("Card {card} is not used: every expert stays on its own card"),
        (None, None) => {}
    }
    Gpu::join(&mut gpus);
    Gpu::pin_together(&mut gpus)?;
    let stages = gpus.into_iter().zip(&plan.stages).map(|(gpu, stage)| {
        describe(&gpu, (plan.stages.len() > 1).then_some(stage.gpu), plan.context);
        Stage { device: Box::new(gpu), layers: stage.layers.clone() }
    });
    Ok(stages.collect())
}

fn open_peer(machine: &Machine, peer: &Peer, gpus: &mut [Gpu]) -> Result<(), Error> {
    let open = machine.cards.iter().find(|card| card.index() == peer.gpu).expect("a planned card is open");
    let held = gpus.iter_mut().map(|gpu| gpu.add_peer(&open.context, &open.compiler, peer.share));
    let (held, card) = (held.sum::<Result<usize, _>>()?, open.context.card());
    tracing::info!("Card {}: {} ({}), with {held} experts and no layers", card.index, card.name, card.arch);
    Ok(())
}

/// `card` is its number, if there are several.
fn describe(gpu: &Gpu, card: Option<usize>, context: usize) {
    let which = card.map_or(String::new(), |card| format!(" of card {card}"));
    let (summary, counters) = (gpu.summary(), gpu.counters());
    let experts = match (counters.experts, summary.experts_in_ram_bytes) {
        (0, _) => String::new(),
        (all, 0) if summary.experts_on_disk_bytes > 0 => {
            format!(", with {} of {all} experts; the others are used from the mapped file", counters.experts_cached)
        }
        (all, 0) => format!(", with all {all} experts"),
        (all, in_ram) if summary.experts_on_disk_bytes > 0 => format!(
            ", with {} of {all} experts; RAM holds {:.1} GiB of them ({:.1} pinned), and lacks {:.1}, which come from the \
             disk unless the card has them",
            counters.experts_cached,
            in_ram as f64 / GIB,
            summary.pinned_bytes as f64 / GIB,
            summary.experts_on_disk_bytes as f64 / GIB
        ),
        (all, in_ram) if summary.anchored_bytes > 0 => format!(
            ", with {} of {all} experts; {:.1} GiB of them never leave it, and RAM holds the others ({:.1} GiB, {:.1} pinned)",
            counters.experts_cached,
            summary.anchored_bytes as f64 / GIB,
            in_ram as f64 / GIB,
            summary.pinned_bytes as f64 / GIB
        ),
        (all, in_ram) => format!(
            ", with {} of {all} experts; all are in RAM too ({:.1} GiB, {:.1} pinned)",
            counters.experts_cached,
            in_ram as f64 / GIB,
            summary.pinned_bytes as f64 / GIB
        ),
    };
    tracing::info!("VRAM{which}: {} MiB{experts}", summary.vram_bytes >> 20);
    if summary.resident_tokens < context {
        tracing::info!(
            "KV cache{which}: the newest {} tokens stay on the card, and older ones go to RAM",
            summary.resident_tokens
        );
    }
}
