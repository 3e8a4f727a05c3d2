//! The draft layer lends its slots to the other layers for as long as it rests, which is where drafts do not pay.

use esker_plan::cache::Popularity;

use super::Cache;
use crate::experts::Store;

/// Its use is a mean over about so many steps.
const STEPS: f64 = 64.0;

/// It wants all its slots if it guesses so often for each step.
const BUSY_ROUNDS: f64 = 0.5;

/// It does without this share of them, so that a guess now and then moves none.
const SLACK: f64 = 0.125;

const MOVES_A_STEP: usize = 2;

/// The draft layer is the cache's last.
pub struct SlotLending {
    rounds_a_step: f64,
    /// The slots that it started with.
    own: Vec<usize>,
    /// By layer: how many more slots it could fill.
    wants: Vec<usize>,
    /// The last to borrow one.
    borrower: usize,
}

impl SlotLending {
    /// For the slots that `cache` has just laid out.
    pub fn new(cache: &Cache) -> Self {
        let mut wants = Vec::from_iter(cache.shapes.iter().map(|shape| shape.count));
        cache.slots.iter().for_each(|slot| wants[slot.layer] -= 1);
        let own = (0..cache.slots.len()).filter(|&slot| cache.slots[slot].layer + 1 == wants.len()).collect();
        Self { rounds_a_step: BUSY_ROUNDS, own, wants, borrower: 0 }
    }

    pub fn count_round(&mut self) {
        self.rounds_a_step += 1.0 / STEPS;
    }

    /// Once in each step of the other layers, when all that is on its way to a slot has been published.
    pub fn settle(&mut self, cache: &mut Cache, store: &Store, popularity: &Popularity) {
        self.rounds_a_step -= self.rounds_a_step / STEPS;
        let (idle, drafting) = (1.0 - (self.rounds_a_step / BUSY_ROUNDS).min(1.0), self.wants.len() - 1);
        for _ in 0..MOVES_A_STEP {
            let live = self.own.iter().copied().filter(|slot| cache.live.contains(slot));
            let mut lent = live.clone().filter(|&slot| cache.slots[slot].layer != drafting);
            let (count, due) = (lent.clone().count(), idle * live.count() as f64);
            if let Some(slot) = lent.next().filter(|_| count > (due * (1.0 + SLACK)) as usize) {
                self.wants[cache.slots[slot].layer] += 1;
                cache.hand_over(store, slot, drafting);
            } else if count < due as usize {
                self.lend_coldest(cache, store, popularity);
            }
        }
    }

    fn lend_coldest(&mut self, cache: &mut Cache, store: &Store, popularity: &Popularity) {
        let drafting = self.wants.len() - 1;
        let fits = |layer: usize| cache.shapes[layer].bytes_each <= cache.shapes[drafting].bytes_each;
        let mut turns = (1..=drafting).map(|turn| (self.borrower + turn) % drafting);
        let Some(borrower) = turns.find(|&layer| self.wants[layer] > 0 && fits(layer)) else { return };
        let held = (0..cache.shapes[drafting].count as u32).filter(|&expert| cache.holds(drafting, expert));
        let coldest = || held.min_by(|&a, &b| popularity.worth(drafting, a).total_cmp(&popularity.worth(drafting, b)));
        let Some(slot) = cache.free(drafting).next().or_else(|| cache.published_slot(drafting, coldest()?)) else {
            return;
        };
        cache.hand_over(store, slot, borrower);
        (self.wants[borrower], self.borrower) = (self.wants[borrower] - 1, borrower);
    }
}

impl Cache {
    /// Empties a slot, and makes it `layer`'s.
    fn hand_over(&mut self, store: &Store, slot: usize, layer: usize) {
        let before = self.slots[slot].layer;
        self.holders[slot].into_iter().for_each(|expert| self.evict(store, before, expert));
        self.free[before].retain(|&free| free as usize != slot);
        self.slots[slot].layer = layer;
        self.free[layer].extend(self.live.contains(&slot).then_some(slot as u32));
        [before, layer].into_iter().for_each(|layer| self.revisions[layer] += 1);
    }
}
