//! Moving experts into the cache between decode steps.

use std::ops::Range;
use std::time::Instant;

use esker_device::Result;
use esker_plan::cache::{Room, Swap};

use super::Tier;
use crate::driver::Stream;
use crate::experts::Cache;
use crate::link::{Link, flush};

impl Tier {
    /// Has `stream` wait for the experts that are on their way. Only `addresses` hold slots from now on.
    pub fn settle(&mut self, cache: &mut Cache, addresses: Range<u64>, link: &Link, stream: &Stream) -> Result<()> {
        self.await_arrivals(cache, link, stream)?;
        // A read that has failed may have left copies to its staging area behind.
        if self.streaming.guessed_ahead.take().is_some() {
            link.precede(stream)?;
        }
        self.core_parts.abandon(stream)?;
        if cache.confine(addresses, &self.store, &self.popularity, stream, &mut self.ranking)? {
            link.follow(stream)?;
        }
        Ok(())
    }

    /// For what `stream` runs from now on.
    fn await_arrivals(&mut self, cache: &mut Cache, link: &Link, stream: &Stream) -> Result<()> {
        if !self.arriving.is_empty() {
            link.precede(stream)?;
            self.publish_arrivals(cache);
        }
        Ok(())
    }

    /// Before a decode step. The link has been idle beside the output head and any drafts, so it is often through.
    pub fn look_for_arrivals(&mut self, cache: &mut Cache, link: &Link) -> Result<()> {
        if !self.arriving.is_empty() && link.stream.is_done()? {
            self.publish_arrivals(cache);
        }
        Ok(())
    }

    fn publish_arrivals(&mut self, cache: &mut Cache) {
        self.arriving.drain(..).for_each(|swap| cache.publish(swap.layer, swap.admit));
    }

    /// Before a decode step: lists the slots that it may give to the experts that it reads over the link. That takes
    /// long only after `admit`, so it is called then too, while the card is still busy.
    pub fn offer_slots(&mut self, cache: &Cache) {
        self.vacancies.offer(cache, &self.popularity, &self.store);
    }

    /// Once a decode step is routed: queues new copies, and shows the next step any earlier ones that it has not found.
    pub fn admit(&mut self, cache: &mut Cache, link: &mut Link, stream: &Stream) -> Result<()> {
        self.decode_slowness[0].observe(None);
        self.vacancies.expire();
        self.await_arrivals(cache, link, stream)?;
        if cache.cached() == cache.experts() {
            return Ok(());
        }
        self.lending.iter_mut().for_each(|lending| lending.settle(cache, &self.store, &self.popularity));
        self.free_slots.iter_mut().enumerate().for_each(|(layer, free)| *free = cache.free_slots(layer));
        let Some((costs, bytes)) = self.largest_expert() else { return Ok(()) };
        let page_seconds = self.page_seconds(self.own_layers());
        let spare_experts = self.traffic.spare_seconds(Instant::now(), costs.link_read, page_seconds) / costs.link;
        self.credit_bytes = self.credit_bytes.min(bytes) + (spare_experts * bytes as f64) as usize;
        self.price_admissions();
        let room = Room {
            free_slots: &self.free_slots,
            expert_bytes: &self.expert_bytes,
            budget_bytes: self.credit_bytes,
            admission_costs: &self.admission_costs,
        };
        self.popularity.best_swaps(|layer, expert| cache.holds(layer, expert), &room, &mut self.arriving);
        if self.store.lacking_bytes() > 0 {
            // No step waits for the disk for a copy that may not pay, and each layer keeps a place that it can refill.
            let places = &mut self.free_slots;
            places.iter_mut().enumerate().for_each(|(layer, places)| *places = self.store.holders(layer).len());
            self.arriving.retain(|swap| {
                let goes = self.store.holds(swap.layer, swap.admit) && places[swap.layer] > 1;
                places[swap.layer] -= usize::from(goes);
                goes
            });
        }
        for &Swap { layer, admit, evict } in &self.arriving {
            evict.into_iter().for_each(|expert| cache.evict(&self.store, layer, expert));
            self.store.send(link, &*self.cores, layer, &[admit], cache.reserve(layer, admit))?;
            self.credit_bytes -= self.expert_bytes[layer];
        }
        self.admissions += self.arriving.len() as u64;
        self.guesses.note_traffic(self.arriving.len() as f64 * costs.link);
        if self.arriving.is_empty() { Ok(()) } else { flush(&link.stream) }
    }

    /// An admission may hold up a miss on the link, and its slot is empty for a while. It spares only the misses until
    /// one crosses the link, which would have brought the expert in for nothing. But the draft layer keeps none of those,
    /// and where steps guess, layers that are not guessed at get hardly any.
    fn price_admissions(&mut self) {
        let cost = 1.0 + self.store.unpinned_share() * self.staging_cost;
        for (layer, own) in self.admission_costs.iter_mut().enumerate() {
            let is_trunk = self.layers.start + layer < self.model.trunk_layers();
            let gets_misses = is_trunk && (self.guess_chance == 0.0 || self.guesses.covers(layer));
            *own = (if gets_misses { cost / self.traffic.cores_share() } else { cost }) as f32;
        }
    }

    /// Once any decode step is routed, and before `admit`: notes what it has put into slots, and what has moved in RAM.
    pub fn note_kept(&mut self, cache: &mut Cache) {
        self.admissions += self.vacancies.close(cache, &self.store);
        self.moved.drain(..).for_each(|(layer, expert)| cache.refresh(&self.store, layer, expert));
    }
}
