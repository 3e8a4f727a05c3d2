//! Who reads the pages that lie in RAM: the card over its link, or the cores.

use esker_device::{DECODE_ROWS, Op, Result, Step};
use esker_plan::keys::KeyCosts;

use super::Gpu;
use crate::blocks::Core;
use crate::desks::Desks;
use crate::mixer::RamWiring;

impl Gpu {
    pub(super) fn new_desks(&self) -> Result<Option<Desks>> {
        let layer = |core: &Core| if let Core::Attention(core) = core { core.sparse_layer() } else { None };
        Desks::new(self.queue.stream.context(), self.mixer_cores.iter().map(layer).collect(), self.capacity.context)
    }

    /// For a placed step. The cores round in their own way, so they attend only in steps where they may run misses too.
    pub(super) fn share_pages(&mut self, step: &Step) {
        let can_wait = step.rows.len() <= DECODE_ROWS && self.runs_graphs();
        let tier = self.tier.as_ref().filter(|_| can_wait && self.cache.cached() < self.cache.experts());
        if let Some(desks) = &mut self.desks {
            let costs = tier.and_then(|tier| tier.key_costs(desks.key_bytes));
            let cache = &self.sequences.block_cache;
            // Blocks without a slot are read only once the cores have answered.
            let own =
                |costs: KeyCosts| if cache.bytes() > 0 { costs.missing(cache.miss_share) } else { costs.in_turn() };
            desks.open(step, &self.sequences, costs.map(own));
        }
    }

    /// `can_wait` says whether the layer's kernels may wait for the cores.
    pub(super) fn ram_wiring(&self, layer: usize, can_wait: bool) -> RamWiring {
        if !self.sequences.fetches_blocks {
            return RamWiring::default();
        }
        let desks = self.desks.as_ref().filter(|_| can_wait);
        RamWiring {
            block_cache: self.exchange.block_cache_address(),
            handshake: self.exchange.handshake_address(),
            desks: desks.map(|desks| desks.wiring(layer - self.blocks.range.start)).unwrap_or_default(),
        }
    }

    /// On a slowed link, holds a placed step up for the pages that its attention will read straight from RAM.
    pub(super) fn slow_page_reads(&self, step: &Step, ops: &[Op]) -> Result<()> {
        if self.ballast_kernel.is_none() {
            return Ok(());
        }
        let layers = ops.iter().filter(|op| matches!(op, Op::Attention(_))).count();
        self.queue.stream.add_ballast(layers * self.page_bytes_over_link(step))
    }

    /// What each attention layer of a placed step reads straight from RAM.
    pub(super) fn page_bytes_over_link(&self, step: &Step) -> usize {
        let bytes = step.runs.iter().map(|run| {
            let (keys, visible) = (run.start + run.rows.len(), self.sequences.bytes.visible_tokens);
            let share = self.pace.share_read(keys, visible, step.rows.len() <= DECODE_ROWS);
            let in_ram = share * self.sequences.unstaged_bytes(&step.pages[run.pages.clone()]) as f64;
            let on_cores = self.desks.as_ref().map_or(0.0, |desks| desks.expected_bytes(run.rows.start, share));
            run.rows.len() as f64 * (in_ram - on_cores)
        });
        // A dense layer finds nothing in the block cache.
        let is_cached = self.sequences.fetches_blocks && self.sequences.bytes.visible_tokens < usize::MAX;
        let miss_share = if is_cached { self.sequences.block_cache.miss_share } else { 1.0 };
        (miss_share * bytes.sum::<f64>()) as usize
    }
}
