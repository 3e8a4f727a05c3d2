//! Which experts RAM goes without, and decode steps when the card may lack those too.
//!
//! Such a step stops at each router, since no kernel may wait for a disk. RAM is then a second cache behind the card's,
//! and first gives up what the card has too.

use esker_device::Result;
use esker_plan::LEAST_IN_RAM;
use esker_plan::cache::Popularity;

use super::{Cache, Tier};

/// Picks a layer's `count` most popular experts to stay on the card for good. Its first are left out: a row of zeros
/// uses those, and the start tries the hand-shake with one. Returns how many it has picked.
pub fn anchor(popularity: &mut Popularity, layer: usize, all: usize, count: usize) -> usize {
    let mut order: Vec<u32> = (LEAST_IN_RAM as u32..all as u32).collect();
    order.sort_by(|&a, &b| popularity.worth(layer, b).total_cmp(&popularity.worth(layer, a)));
    order.truncate(count);
    order.iter().for_each(|&expert| popularity.anchor(layer, expert));
    order.len()
}

/// The experts with which a layer's places start: the most popular after those that will be on the card.
pub fn first_holders(popularity: &Popularity, layer: usize, [all, on_card, places]: [usize; 3]) -> Vec<u32> {
    let mut order: Vec<u32> = (0..all as u32).collect();
    order.sort_by(|&a, &b| popularity.worth(layer, b).total_cmp(&popularity.worth(layer, a)));
    order.drain(on_card.min(all - places)..).take(places).collect()
}

impl Tier {
    /// Runs what the card has posted, if anything, reading what RAM lacks. The card is idle.
    pub fn serve_from_disk(&mut self, cache: &Cache) -> Result<()> {
        if self.peer.is_some() {
            self.serve_cores();
        }
        let Some((layer, uses)) = self.mailbox.posted() else { return Ok(()) };
        let (model, mut done) = (self.model.clone(), 0);
        while done < uses {
            self.mailbox.clear();
            let first = done;
            while done < uses {
                let (expert, row) = self.mailbox.posted_use(done);
                if !self.store.holds(layer, expert) {
                    // The uses listed so far must keep their places until they have run.
                    let is_listed = |other| (first..done).any(|place| self.mailbox.posted_use(place).0 == other);
                    let Some((place, gone)) = self.least_needed(cache, layer, is_listed) else { break };
                    self.moved.extend([(layer, gone), (layer, expert)]);
                    self.store.replace(&*self.cores, layer, place, expert)?;
                }
                self.mailbox.add(self.store.offset(layer, expert), row);
                done += 1;
            }
            assert!(done > first, "admissions leave a place alone");
            self.mailbox.run_from(first, &model.layers[self.layers.clone()], layer, &self.store, &*self.cores);
        }
        self.mailbox.answer(uses);
        Ok(())
    }

    /// A place in RAM, and its holder.
    fn least_needed(&self, cache: &Cache, layer: usize, is_listed: impl Fn(u32) -> bool) -> Option<(usize, u32)> {
        // The hotter an expert on the card, the less likely it is to leave. One on its way there is being read.
        let need = |expert| {
            let worth = self.popularity.worth(layer, expert);
            if cache.holds(layer, expert) { -1.0 - worth } else { worth }
        };
        let is_arriving = |expert| cache.holds(layer, expert) && cache.published_slot(layer, expert).is_none();
        let all = self.store.holders(layer).iter().copied().enumerate();
        all.filter(|&(_, expert)| !is_arriving(expert) && !is_listed(expert))
            .min_by(|a, b| need(a.1).total_cmp(&need(b.1)))
    }
}
