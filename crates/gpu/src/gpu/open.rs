//! Opening a card: compile, prove that the worst case fits, allocate once, load, and measure the misses' costs.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use esker_device::{Capacity, Cores, Health, KvType, NgramTable, PAGE_TOKENS, Result};
use esker_model::Model;
use esker_plan::Arch;
use esker_plan::guesses::DISTANCE;
use esker_plan::pool::{Layout, Slot};

use super::decode::{Uses, most_recordings};
use super::drafting::Drafting;
use super::faults::Cutting;
use super::fit::{Fit, room_in_ram};
use super::footprint::Work;
use super::handover::Handover;
use super::pace::Pace;
use super::seeing::Seeing;
use super::{Gpu, VramBudget};
use crate::blocks::Blocks;
use crate::catalog::{Catalog, Hardware};
use crate::compiler::{Compiler, KernelSpec};
use crate::driver::{Context, DeviceBuffer, Stream};
use crate::exchange::{Exchange, ExchangeKernels};
use crate::experts::{self, Cache, Guesses, Holders, Profile, SlotLending, Store, Tier, experts_of};
use crate::link::{Link, PIECE_BYTES};
use crate::mixer::CacheShape;
use crate::sampling::Sampler;
use crate::scratch::Pass;
use crate::sequences::Sequences;
use crate::slow_reads::SlowReads;
use crate::tower::{CardTower, TowerLoad};

const MIB: usize = 1 << 20;

/// For each layer: a byte for each number of misses, from 0 to 256.
pub const LINK_SHARE_BYTES: usize = 257;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// A cap on all that the process takes on the card, the driver's own share included.
    pub vram_bytes: Option<usize>,
    /// What earlier stages hold on this card. It counts neither against the cap nor in the summary.
    pub taken_bytes: usize,
    /// RAM that the experts may take. Without it, what the system has available.
    pub ram_bytes: Option<usize>,
    /// The most that the experts' copy in RAM takes. Those that it lacks are read from the disk when they are wanted.
    pub expert_ram_bytes: Option<usize>,
    /// So many of each layer's experts never leave the card, and that copy leaves them out. They are within
    /// `most_cached_experts`, leave at least `LEAST_IN_RAM` of each layer's, and are none with `maps_experts`.
    pub anchored: usize,
    /// Makes no such copy: missed experts are used from the model's mapped files.
    pub maps_experts: bool,
    /// The most that is pinned for experts, and for shelved states.
    pub pinned_bytes: Option<usize>,
    pub shelf_bytes: Option<usize>,
    /// The share of missed experts that crosses the link, in place of the measured best.
    pub link_fraction: Option<f64>,
    pub most_cached_experts: Option<usize>,
    /// The most rows in one mixer call. A smaller chunk is taken if this one does not fit.
    pub chunk: Option<usize>,
    /// Tokens whose pages stay on the card. Without it, as many as fit.
    pub resident_tokens: Option<usize>,
    /// Where the hottest experts are remembered.
    pub cache_folder: Option<PathBuf>,
    /// Where the system has one. The pool shrinks with it, and grows back to its first size.
    pub vram_budget: Option<Arc<dyn VramBudget>>,
    /// How long the card may be silent, beyond what its work can explain, until it counts as stuck. A minute without it.
    pub patience: Option<Duration>,
    /// A vision tower, which the card takes on if its pool can lend the room.
    pub tower: Option<TowerLoad>,
}

#[derive(Clone, Copy, Debug)]
pub enum Progress {
    Compiling { done: usize, modules: usize },
    Loading { done: usize, bytes: usize },
}

/// How the card was laid out.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub vram_bytes: usize,
    pub experts_in_ram_bytes: usize,
    /// Those that RAM lacks, though the card may have some.
    pub experts_on_disk_bytes: usize,
    /// Those that RAM lacks because they never leave the card, though others do.
    pub anchored_bytes: usize,
    pub pinned_bytes: usize,
    pub chunk: usize,
    /// Beyond so many tokens, pages go to RAM.
    pub resident_tokens: usize,
}

fn list(
    model: &Model,
    layers: Range<usize>,
    cache: CacheShape,
    hardware: Hardware,
) -> Result<(Catalog, Blocks, ExchangeKernels)> {
    let mut catalog = Catalog::narrowing(hardware);
    let (blocks, exchange) = (Blocks::new(&mut catalog, model, layers, cache)?, ExchangeKernels::new(&mut catalog));
    Ok((catalog, blocks, exchange))
}

/// Every kernel that a model may need on a card of this architecture.
pub fn kernel_specs(model: &Model, arch: Arch, sms: usize) -> Result<Vec<KernelSpec>> {
    let cache = CacheShape { kv: KvType::F16, context: model.context };
    let (mut catalog, blocks, _) = list(model, 0..model.layers.len(), cache, Hardware { arch, sms })?;
    SlowReads::kernel(&mut catalog);
    Ok([catalog.specs(), blocks.other_specs].concat())
}

impl Gpu {
    /// For a model on one card.
    pub fn open(
        context: &Context,
        compiler: &Compiler,
        model: Arc<Model>,
        capacity: &Capacity,
        cores: Arc<dyn Cores>,
        options: &Options,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        let mut gpu = Self::open_unpinned(context, compiler, model, capacity, cores, options, progress)?;
        Self::pin_together(std::slice::from_mut(&mut gpu)).map(|()| gpu)
    }

    /// `pin_together` follows, once all cards are open.
    pub fn open_unpinned(
        context: &Context,
        compiler: &Compiler,
        model: Arc<Model>,
        capacity: &Capacity,
        cores: Arc<dyn Cores>,
        options: &Options,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        let hardware = Hardware::new(context, compiler)?;
        let (mut catalog, blocks, exchange_kernels) = list(&model, capacity.layers.clone(), capacity.into(), hardware)?;
        let ballast_kernel = context.ballast().map(|_| SlowReads::kernel(&mut catalog));
        let mut tower = options.tower.as_ref().map(|load| CardTower::new(&mut catalog, load));
        let specs = [catalog.specs(), blocks.other_specs.clone()].concat();
        let kernels =
            compiler.build(context, &specs, |done, modules| progress(Progress::Compiling { done, modules }))?;

        let layers = &model.layers[capacity.layers.clone()];
        let shapes = experts::shapes(layers);
        let mut uses_before = vec![0];
        uses_before.extend(layers.iter().scan(0, |uses, layer| {
            *uses += experts_of(layer).map_or(0, |experts| experts.used);
            Some(*uses)
        }));
        let (stream, mut link) = (Stream::new(context)?, Link::new(context)?);
        let exchange = Exchange::new(&stream, exchange_kernels, &model, capacity, uses_before[layers.len()])?;
        let ngram_table = NgramTable::open(&model, capacity)?;
        let sampler = Sampler::new(context, &kernels, model.vocabulary())?;
        let (drafting, landing) = (Drafting::new(context, &model)?, super::parts::landing(context)?);
        let table = DeviceBuffer::new(context, Cache::table_bytes(&shapes))?;

        let sizes = Work::new(&blocks, &model);
        let (work_bytes, Work { decode: decode_sizes, head: head_sizes, logit_bytes, .. }) = (sizes.bytes(), sizes);
        let fixed_bytes = catalog.constant_bytes() + work_bytes;
        let fit = Fit { blocks: &blocks, shapes: &shapes, capacity, options, fixed_bytes };
        let (layout, chunk, budget) = fit.pool(context, &mut tower)?;
        fit.check_ram(&layout, budget)?;

        let (constants, work) =
            (DeviceBuffer::new(context, catalog.constant_bytes())?, DeviceBuffer::new(context, work_bytes)?);
        let pool = DeviceBuffer::new(context, layout.bytes)?;
        stream.memset(work.address(), 0, work_bytes)?;
        let head_start = work.address() + decode_sizes.bytes() as u64;
        let logits = head_start + head_sizes.bytes() as u64;

        let room = room_in_ram(&shapes, options);
        let in_ram = if layout.permanent || options.maps_experts {
            0
        } else {
            room.iter().map(|shape| shape.count * shape.bytes_each).sum()
        };
        let bytes = constants.bytes() + in_ram + layout.slots.iter().map(|slot| slot.bytes.len()).sum::<usize>();
        let mut done = 0;
        let mut loaded = |more| {
            done += more;
            progress(Progress::Loading { done, bytes });
        };
        cores.wake();
        for start in (0..constants.bytes()).step_by(256 * MIB) {
            let size = (constants.bytes() - start).min(256 * MIB);
            let read = |offset, out: &mut [u8]| catalog.read(start + offset, out);
            link.send(&*cores, constants.address() + start as u64, size, PIECE_BYTES, &read)?;
            loaded(size);
        }
        let pace = Pace::estimate(context, hardware.arch, layers);
        let (card, decode_scratch) = (context.card(), decode_sizes.at(work.address()));
        let mut gpu = Self {
            mixer_cores: blocks.cores(&model, &kernels, constants.address())?,
            queue: catalog.into_queue(stream, &kernels, constants.address())?,
            sequences: Sequences::new(capacity, blocks.sequence_bytes, budget, pool.address()),
            cache: Cache::new(shapes, table),
            summary: Summary { chunk, resident_tokens: budget.frames * PAGE_TOKENS, ..Summary::default() },
            health: Arc::new(Health::new(format!("card {} ({})", card.index, card.name))),
            recordings: Vec::with_capacity(most_recordings(blocks.has_ngram())),
            seeing: tower.map(|tower| Seeing::new(context, tower)).transpose()?,
            tier: None,
            desks: None,
            mailbox: [0; 5],
            guesses: false,
            screening: Default::default(),
            handover: Handover::default(),
            cutting: Cutting::default(),
            head_scratch: head_sizes.at(head_start),
            link_share_table: Vec::new(),
            link_shares: logits + logit_bytes as u64,
            last: Pass { scratch: decode_scratch, first: 0, rows: 0, decoding: true },
            last_routing: exchange.routing_address(),
            uses: Uses::default(),
            first_pool_bytes: pool.bytes(),
            steps_since_rest: 0,
            capacity: capacity.clone(),
            options: options.clone(),
            _fixed: [constants, work],
            model,
            cores,
            link,
            ballast_kernel,
            blocks,
            exchange,
            table: ngram_table,
            sampler,
            drafting,
            landing,
            decode_scratch,
            logits,
            uses_before,
            pool,
            chunk,
            pace,
        };
        gpu.furnish(layout, &mut loaded)?;
        gpu.blocks.draft.iter().try_for_each(|block| block.prepare(&gpu.queue))?;
        gpu.cores.rest();
        gpu.update_summary().map(|()| gpu)
    }

    /// Gives a fresh pool its slots, and fills them. `loaded` gets the bytes as they are read.
    pub(super) fn furnish(&mut self, layout: Layout, loaded: &mut dyn FnMut(usize)) -> Result<()> {
        let needs_tier = !layout.permanent && self.tier.is_none();
        if needs_tier {
            self.load_tier(&layout.slots, loaded)?;
        }
        self.cache.lay_out(
            self.pool.address(),
            layout.slots,
            layout.anchored,
            self.tier.as_ref().map(|tier| &tier.store),
        );
        if let Some(tier) = &mut self.tier {
            // Where RAM lacks experts, it holds those for which their layer has no slot.
            let may_lend = self.blocks.draft.is_some() && tier.store.lacking_bytes() + tier.store.anchored_bytes() == 0;
            tier.lending = may_lend.then(|| SlotLending::new(&self.cache));
        }
        self.link.stream.synchronize()?;
        if needs_tier {
            self.prepare_for_misses()?;
        }
        let layers = &self.model.layers[self.blocks.range.clone()];
        self.cache.fill(layers, self.tier.as_ref(), &mut self.link, &*self.cores, loaded)?;
        self.queue.stream.context().synchronize()
    }

    fn load_tier(&mut self, slots: &[Slot], loaded: &mut dyn FnMut(usize)) -> Result<()> {
        let (layers, shapes) = (&self.model.layers[self.blocks.range.clone()], &self.cache.shapes);
        let profile = Profile::new(self.options.cache_folder.as_deref(), &self.model, layers);
        let (mut popularity, room) = (profile.load(shapes), room_in_ram(shapes, &self.options));
        let choose = |layer: usize, places| {
            let on_card = slots.iter().filter(|slot| slot.layer == layer).count();
            let all = shapes[layer].count;
            let anchored = experts::anchor(&mut popularity, layer, all, self.options.anchored);
            let experts = experts::first_holders(&popularity, layer, [all, on_card, places]);
            Holders { experts, on_card: on_card.saturating_sub(all - places), anchored }
        };
        let store = if self.options.maps_experts {
            Store::mapped(layers, shapes, &*self.cores)
        } else {
            Store::load(layers, &room, self.options.pinned_bytes.unwrap_or(usize::MAX), choose, &*self.cores, loaded)
        }?;
        if store.is_mapped || store.lacking_bytes() > 0 {
            self.cutting.for_good();
        }
        let (context, model, cores) = (self.queue.stream.context(), self.model.clone(), self.cores.clone());
        let guessed = (0..shapes.len()).filter_map(|layer| Some((layer + DISTANCE, self.guesser(layer)?.used)));
        let mut guessed: Vec<_> = guessed.collect();
        if !guessed.is_empty()
            && let Err(error) = self.link.stream.signal(self.landing().flag(0), 0)
        {
            tracing::warn!("Experts are not fetched ahead, which is slower, because {error}");
            guessed.clear();
        }
        let guesses = Guesses::new(context, shapes.len(), guessed, self.landing())?;
        let tier = Tier::new(context, model, &self.capacity, cores, store, profile, popularity, guesses)?;
        (self.desks, self.mailbox, self.tier) = (self.new_desks()?, tier.addresses(), Some(tier));
        // They have the mailbox's address in them.
        self.recordings.clear();
        Ok(())
    }

    pub(super) fn update_summary(&mut self) -> Result<()> {
        let (summary, context) = (&mut self.summary, self.queue.stream.context());
        summary.vram_bytes = context.process_bytes()?.saturating_sub(self.options.taken_bytes);
        if let Some(Tier { store, .. }) = &self.tier {
            let held = store.held_bytes();
            (summary.experts_in_ram_bytes, summary.experts_on_disk_bytes) =
                if store.is_mapped { (0, held) } else { (held, store.lacking_bytes()) };
            (summary.anchored_bytes, summary.pinned_bytes) = (store.anchored_bytes(), store.pinned_bytes());
        }
        Ok(())
    }
}
