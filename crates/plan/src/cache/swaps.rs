//! Finds the swaps that pay, without looking at every expert at every step.
//!
//! An expert's worth rises only when it is used. So the experts worth admitting are among those just used, and a
//! layer's order of eviction needs drawing up only once misses have used up part of it.

use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::mem::take;

use super::Popularity;
use super::usage::{Estimate, ONE_USE};

/// The experts whose layers have their shortlists drawn up afresh in one call, in rotation. In `cache_sim`, doing
/// every layer in every call gains at most 0.2 points of hit rate.
const SCAN_EXPERTS: usize = 512;

/// A layer's coldest experts that are kept in order: enough for a step's admissions and its misses.
const VICTIMS: usize = 24;

/// With fewer left, they are listed afresh. In `cache_sim`, doing so at every miss hits no more often and takes three
/// times as long, and on a fast card the next step waits for it.
const LEAST_VICTIMS: usize = 16;

/// What the caller can give to admissions in this step.
#[derive(Clone, Copy, Debug)]
pub struct Room<'a> {
    /// By layer: the slots that hold nothing.
    pub free_slots: &'a [usize],
    /// By layer: the size of one expert.
    pub expert_bytes: &'a [usize],
    /// The most that the admissions may copy, all together.
    pub budget_bytes: usize,
    /// By layer: what one admission costs, in misses of the same expert.
    pub admission_costs: &'a [f32],
}

/// One expert to copy to the card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Swap {
    pub layer: usize,
    pub admit: u32,
    /// The expert whose slot it takes, or `None` for a free slot.
    pub evict: Option<u32>,
}

/// An expert that is not cached. Ordered by gain, whose bits order as it does because it is never negative.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Offer(u64);

impl Offer {
    fn new(gain: f32, layer: usize, expert: u32) -> Self {
        Self(u64::from(gain.to_bits()) << 32 | u64::from(!((layer as u32) << 20 | expert)))
    }

    fn gain(self) -> f32 {
        f32::from_bits((self.0 >> 32) as u32)
    }

    fn layer(self) -> usize {
        (!self.0 as u32 >> 20) as usize
    }

    fn expert(self) -> u32 {
        !self.0 as u32 & 0xf_ffff
    }
}

/// The experts of one layer that may move.
pub(super) struct Shortlist {
    /// To be considered for admission in the next call; and the same as a bit an expert.
    nominees: Vec<u32>,
    nominated: Vec<u64>,
    /// The coldest cached experts, the coldest last: the bits of the worth when listed, then the expert.
    victims: Vec<u64>,
    /// The most that a miss is likely to be worth: a use more than the coldest expert that was just used.
    newcomer: f32,
    expired: bool,
    /// The free slots that this call has not yet given away.
    free_slots: usize,
}

impl Shortlist {
    pub fn new(experts: usize) -> Self {
        let (nominees, victims) = (Vec::with_capacity(experts), Vec::with_capacity(experts));
        Self {
            nominees,
            nominated: vec![0; experts.div_ceil(64)],
            victims,
            newcomer: f32::MAX,
            expired: true,
            free_slots: 0,
        }
    }

    #[inline]
    pub fn nominate(&mut self, expert: u32) {
        let (word, bit) = (&mut self.nominated[expert as usize / 64], 1 << (expert % 64));
        if *word & bit == 0 {
            *word |= bit;
            self.nominees.push(expert);
        }
    }

    pub fn expire(&mut self) {
        self.expired = true;
    }

    /// Draws up the order of eviction afresh.
    fn list_victims(&mut self, experts: u32, worth: &Estimate, cached: impl Fn(u32) -> bool) {
        let victims = &mut self.victims;
        victims.resize(experts as usize, 0);
        let mut count = 0;
        for expert in 0..experts {
            // Written either way: whether an expert is cached is a branch that cannot be predicted.
            victims[count] = expert.into();
            count += usize::from(cached(expert));
        }
        victims.truncate(count);
        victims.iter_mut().for_each(|victim| *victim |= u64::from(worth.of(*victim as u32).to_bits()) << 32);
        if count > VICTIMS {
            victims.select_nth_unstable(VICTIMS);
            victims.truncate(VICTIMS);
        }
        victims.sort_unstable_by(|a, b| b.cmp(a));
    }

    /// Strikes the victims that have gone or have just been used, and says whether the rest will do.
    fn prune_victims(&mut self, cached: impl Fn(u32) -> bool) -> bool {
        let was_used = |expert: u32| self.nominated[expert as usize / 64] >> (expert % 64) & 1 != 0;
        let listed = self.victims.len();
        self.victims.retain(|&victim| !was_used(victim as u32) && cached(victim as u32));
        let is_undisturbed = || self.victims.len() == listed && self.nominees.iter().all(|&expert| cached(expert));
        self.victims.len() >= LEAST_VICTIMS || is_undisturbed()
    }

    /// The worth that an expert must pass to gain by taking the next slot, or `None` if there is no slot to take.
    ///
    /// A free slot is always worth filling, since the copy is paid for once and may serve for good.
    fn bar(&self, worth: &Estimate, admission_cost: f32) -> Option<f32> {
        if self.free_slots > 0 {
            return Some(0.0);
        }
        self.victims.last().map(|&coldest| worth.of(coldest as u32) + admission_cost)
    }

    /// Gives away the slot that [`Self::bar`] priced, and returns the expert that held it.
    fn take_slot(&mut self) -> Option<u32> {
        if self.free_slots > 0 {
            self.free_slots -= 1;
            return None;
        }
        let evicted = self.victims.pop().map(|coldest| coldest as u32);
        self.expired |= self.victims.is_empty();
        evicted
    }
}

impl Popularity {
    /// Replaces the contents of `swaps` by the admissions that gain most, best first, within the budget.
    ///
    /// `cached(layer, expert)` must be true of an expert that is on its way to the card too. No expert is named twice.
    /// The caller may leave swaps undone, and may move experts in or out by itself between calls. Free slots are
    /// filled whatever an admission costs. The first call, and the first after a prompt, look at every expert.
    pub fn best_swaps(&mut self, cached: impl Fn(usize, u32) -> bool, room: &Room, swaps: &mut Vec<Swap>) {
        swaps.clear();
        self.expire_in_rotation();
        let mut offers = BinaryHeap::from(self.gather_offers(&cached, room));
        let mut budget_bytes = room.budget_bytes;
        while let Some(mut best) = offers.peek_mut() {
            let (layer, admit) = (best.layer(), best.expert());
            if room.expert_bytes[layer] > budget_bytes {
                break;
            }
            let (shortlist, worth) = (&mut self.shortlists[layer], self.usage[layer].worth());
            // Earlier swaps in this layer have taken its cheapest slots, so the offer may have lost value.
            let bar = shortlist.bar(&worth, room.admission_costs[layer]);
            let gain = bar.map_or(-1.0, |bar| worth.of(admit) - bar);
            if !pays(gain, shortlist) {
                PeekMut::pop(best);
            } else if gain < best.gain() {
                *best = Offer::new(gain, layer, admit);
            } else {
                PeekMut::pop(best);
                budget_bytes -= room.expert_bytes[layer];
                swaps.push(Swap { layer, admit, evict: shortlist.take_slot() });
            }
        }
        self.offers = offers.into_vec();
        self.offers.clear();
    }

    /// Experts that a miss should replace if it crosses the link anyway, as of the last [`Self::best_swaps`]. The coldest
    /// comes first.
    pub fn coldest(&self, layer: usize) -> impl Iterator<Item = u32> {
        let Shortlist { victims, newcomer, .. } = &self.shortlists[layer];
        let colder = victims.iter().rev().take_while(|&&victim| f32::from_bits((victim >> 32) as u32) < *newcomer);
        colder.map(|&victim| victim as u32)
    }

    fn expire_in_rotation(&mut self) {
        let mut experts = 0;
        for _ in 0..self.usage.len() {
            self.shortlists[self.next_scan].expire();
            experts += self.usage[self.next_scan].experts();
            self.next_scan = (self.next_scan + 1) % self.usage.len();
            if experts >= SCAN_EXPERTS {
                break;
            }
        }
    }

    /// Prices each nominee against the cheapest slot of its layer.
    fn gather_offers(&mut self, cached: impl Fn(usize, u32) -> bool, room: &Room) -> Vec<Offer> {
        let mut offers = take(&mut self.offers);
        for (layer, (shortlist, usage)) in self.shortlists.iter_mut().zip(&self.usage).enumerate() {
            let (experts, worth, cached) = (usage.experts() as u32, usage.worth(), |expert| cached(layer, expert));
            let scan = take(&mut shortlist.expired) || room.free_slots[layer] > shortlist.free_slots;
            shortlist.free_slots = room.free_slots[layer];
            if scan || !shortlist.prune_victims(cached) {
                shortlist.list_victims(experts, &worth, cached);
            }
            if let Some(bar) = shortlist.bar(&worth, room.admission_costs[layer]) {
                let consider = |expert| {
                    let gain = worth.of(expert) - bar;
                    if pays(gain, shortlist) & !cached(expert) {
                        offers.push(Offer::new(gain, layer, expert));
                    }
                };
                if scan {
                    (0..experts).for_each(consider);
                } else {
                    shortlist.nominees.iter().copied().for_each(consider);
                }
            }
            let used = shortlist.nominees.iter().map(|&expert| worth.of(expert));
            shortlist.newcomer = used.reduce(f32::min).map_or(shortlist.newcomer, |least| least + ONE_USE);
            shortlist.nominees.clear();
            shortlist.nominated.fill(0);
        }
        offers
    }
}

#[inline]
fn pays(gain: f32, shortlist: &Shortlist) -> bool {
    (gain > 0.0) | (shortlist.free_slots > 0)
}
