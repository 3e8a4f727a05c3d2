//! Follows a budget of VRAM that the system changes while the model runs.
//!
//! Windows refuses no allocation, and pages out in silence what is past the budget. The pool is then made anew, between
//! two steps: sequences wait in RAM meanwhile, and the expert cache takes the loss. No graph knows the pool's address.

use std::fmt::Debug;

use esker_device::Result;
use esker_os::HugeBuffer;
use esker_plan::pool::Layout;

use super::Gpu;
use super::fit::{expert_ram_bytes, pool_demand, usable_ram_bytes};
use crate::driver::DeviceBuffer;

/// Within a reply, the budget is read once in so many steps.
const STEPS_BETWEEN_LOOKS: u32 = 64;

/// The pool stays below the budget by this part of its first size, and grows only by that part, so that a budget which
/// wavers does not have it made again and again.
const MARGIN_PARTS: usize = 32;
const GROWTH_PARTS: usize = 8;

pub trait VramBudget: Debug + Send + Sync {
    /// What this process may still take on the card, or below zero what it must give up.
    fn spare_bytes(&self) -> Option<isize>;
}

impl Gpu {
    /// Precedes a step.
    pub(super) fn follow_budget(&mut self) -> Result<()> {
        let steps = self.steps_since_rest;
        self.steps_since_rest = steps.wrapping_add(1);
        let budget = self.options.vram_budget.as_ref().filter(|_| steps.is_multiple_of(STEPS_BETWEEN_LOOKS));
        let Some(spare) = budget.and_then(|budget| budget.spare_bytes()) else { return Ok(()) };
        let (now, first) = (self.pool.bytes(), self.first_pool_bytes);
        let allowed = now.saturating_add_signed(spare).saturating_sub(first / MARGIN_PARTS).min(first);
        let may_grow = steps == 0 && allowed >= first.min(now + first / GROWTH_PARTS) && allowed > now;
        if spare >= 0 && !may_grow {
            return Ok(());
        }
        let layout = self.layout_within(allowed);
        let helps = if may_grow { layout.bytes > now } else { layout.bytes < now };
        if helps { self.resize(layout) } else { Ok(()) }
    }

    /// Or else the least that holds the worst case.
    fn layout_within(&self, bytes: usize) -> Layout {
        let (sequences, shapes) = (self.sequences.most_bytes(), &self.cache.shapes);
        let demand = pool_demand(&self.blocks, shapes, &self.capacity, &self.options, sequences, self.chunk);
        let tower_bytes = self.seeing.as_ref().map_or(0, |seeing| seeing.tower.most_bytes());
        let within = |bytes| {
            let layout = demand.lay_out(bytes).or_else(|least| demand.lay_out(least));
            let layout = layout.expect("the least that it names is enough");
            Layout { bytes: layout.bytes_to_lend(sequences, tower_bytes), ..layout }
        };
        // Experts that stay on the card for good may leave the tower too little.
        let layout = within(bytes);
        if layout.bytes > bytes && layout.permanent {
            within(layout.slots.last().map_or(0, |it| it.bytes.end).min(bytes))
        } else {
            layout
        }
    }

    fn resize(&mut self, mut layout: Layout) -> Result<()> {
        let (context, before) = (self.queue.stream.context().clone(), self.pool.bytes());
        let (card, used) = (context.card().index, self.sequences.used_bytes());
        let needs_tier = !layout.permanent && self.tier.is_none();
        let ram_bytes = used + if needs_tier { expert_ram_bytes(&self.cache.shapes, &self.options) } else { 0 };
        let parked = (ram_bytes <= usable_ram_bytes(&self.options)).then(|| HugeBuffer::new(used.max(1)));
        let Some(Ok(mut parked)) = parked else {
            let cure = "close other programs, and load the model again";
            tracing::warn!("Card {card} has another budget of VRAM, and RAM is too short to follow it; {cure}");
            self.options.vram_budget = None;
            return Ok(());
        };
        self.park_picture()?;
        self.make_room(self.pool_end())?;
        context.synchronize()?;
        self.queue.stream.download(&mut parked[..used], self.pool.address())?;

        // Experts may have to come from the disk.
        self.health.pause();
        // The old pool goes first, since the two do not fit together.
        self.pool = DeviceBuffer::new(&context, 0)?;
        self.pool = DeviceBuffer::new(&context, layout.bytes).or_else(|_| {
            layout = self.layout_within(if layout.bytes > before { before } else { 0 });
            DeviceBuffer::new(&context, layout.bytes)
        })?;
        self.sequences.move_to(self.pool.address());
        let had_tier = self.tier.is_some();
        self.cores.wake();
        self.furnish(layout, &mut |_| {})?;
        self.make_room(self.pool_end())?;
        self.queue.stream.upload(self.pool.address(), &parked[..used])?;
        if had_tier { self.update_summary() } else { Self::pin_together(std::slice::from_mut(self)) }?;
        let (mib, cached, all) = (self.summary.vram_bytes >> 20, self.cache.cached(), self.cache.experts());
        tracing::info!(
            "Card {card} has another budget of VRAM, and now holds {mib} MiB, with {cached} of {all} experts"
        );
        Ok(())
    }
}
