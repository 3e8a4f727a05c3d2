//! Which expert holds which slot of the pool, and the table through which kernels find them.
//!
//! The host changes both, and the card sees that between steps or in stream order. A decode step itself changes only
//! what `Vacancies` has offered it. Layers count from the card's first.

mod lending;

use std::ops::Range;

use esker_device::{Cores, Result};
use esker_model::Layer;
use esker_plan::cache::Popularity;
use esker_plan::pool::{LayerExperts, Slot};
pub use lending::SlotLending;

use super::{IN_RAM, Store, Tier, experts_of, read_expert};
use crate::driver::{DeviceBuffer, Stream};
use crate::exchange::{MOST_UPDATES, TableUpdate};
use crate::link::{Link, PIECE_BYTES};

pub struct Cache {
    pub shapes: Vec<LayerExperts>,
    pool: u64,
    slots: Vec<Slot>,
    holders: Vec<Option<u32>>,
    /// The slots that neither end of the pool covers.
    live: Range<usize>,
    /// Those whose experts RAM lacks. Their worth keeps them there.
    anchored: Range<usize>,
    /// By layer: the live slots that hold nothing, the lowest last.
    free: Vec<Vec<u32>>,
    /// By layer: its first index in the lists by expert.
    starts: Vec<usize>,
    /// By expert. An expert has its slot as soon as its copy is queued.
    places: Vec<Option<u32>>,
    entries: Vec<u64>,
    table: DeviceBuffer,
    /// The entries that the card has not seen yet, each once.
    stale: Vec<usize>,
    is_stale: Vec<bool>,
    updates: Vec<TableUpdate>,
    /// By layer: a count of the changes to its slots and to where its experts are.
    revisions: Vec<u64>,
}

impl Cache {
    pub fn table_bytes(shapes: &[LayerExperts]) -> usize {
        8 * shapes.iter().map(|shape| shape.count).sum::<usize>()
    }

    /// Has no slots until `lay_out`. `table` has `table_bytes`.
    pub fn new(shapes: Vec<LayerExperts>, table: DeviceBuffer) -> Self {
        let experts = shapes.iter().map(|shape| shape.count).sum();
        Self {
            pool: 0,
            slots: Vec::new(),
            holders: Vec::new(),
            live: 0..0,
            anchored: 0..0,
            free: shapes.iter().map(|shape| Vec::with_capacity(shape.count)).collect(),
            starts: shapes.iter().scan(0, |end, shape| Some(std::mem::replace(end, *end + shape.count))).collect(),
            places: vec![None; experts],
            entries: vec![IN_RAM; experts],
            stale: (0..experts).collect(),
            is_stale: vec![true; experts],
            updates: Vec::with_capacity(MOST_UPDATES),
            revisions: vec![0; shapes.len()],
            shapes,
            table,
        }
    }

    /// Starts over, with these slots of the pool at address `pool`, all empty.
    pub fn lay_out(&mut self, pool: u64, slots: Vec<Slot>, anchored: Range<usize>, store: Option<&Store>) {
        (self.pool, self.holders, self.live) = (pool, vec![None; slots.len()], 0..slots.len());
        (self.slots, self.anchored) = (slots, anchored);
        self.places.fill(None);
        self.list_free_slots();
        store.into_iter().for_each(|store| (0..self.shapes.len()).for_each(|layer| self.refresh_layer(store, layer)));
    }

    pub fn table_address(&self, layer: usize) -> u64 {
        self.table.address() + 8 * self.starts[layer] as u64
    }

    pub fn entries(&self, layer: usize) -> &[u64] {
        &self.entries[self.starts[layer]..][..self.shapes[layer].count]
    }

    pub fn holds(&self, layer: usize, expert: u32) -> bool {
        self.places[self.starts[layer] + expert as usize].is_some()
    }

    /// The layer's experts that have no slot.
    pub fn missing(&self, layer: usize) -> impl Iterator<Item = u32> {
        (0..self.shapes[layer].count as u32).filter(move |&expert| !self.holds(layer, expert))
    }

    pub fn free_slots(&self, layer: usize) -> usize {
        self.free[layer].len()
    }

    /// The layer's free slots, in the order in which `reserve` gives them out.
    pub fn free(&self, layer: usize) -> impl Iterator<Item = usize> {
        self.free[layer].iter().rev().map(|&slot| slot as usize)
    }

    /// The slot in which kernels find an expert.
    pub fn published_slot(&self, layer: usize, expert: u32) -> Option<usize> {
        let index = self.starts[layer] + expert as usize;
        self.places[index].filter(|_| self.entries[index] & IN_RAM == 0).map(|slot| slot as usize)
    }

    pub fn cached(&self) -> usize {
        self.live.len() - self.free.iter().map(Vec::len).sum::<usize>()
    }

    pub fn experts(&self) -> usize {
        self.entries.len()
    }

    pub fn address(&self, slot: usize) -> u64 {
        self.pool + self.slots[slot].bytes.start as u64
    }

    pub fn revision(&self, layer: usize) -> u64 {
        self.revisions[layer]
    }

    fn set_entry(&mut self, layer: usize, expert: u32, entry: u64) {
        let index = self.starts[layer] + expert as usize;
        self.entries[index] = entry;
        self.revisions[layer] += 1;
        if !std::mem::replace(&mut self.is_stale[index], true) {
            self.stale.push(index);
        }
    }

    /// Gives `expert` a free slot, and returns its address. Kernels do not find it there before `publish`.
    pub fn reserve(&mut self, layer: usize, expert: u32) -> u64 {
        let slot = self.free[layer].pop().expect("the layer has a free slot");
        self.revisions[layer] += 1;
        self.holders[slot as usize] = Some(expert);
        self.places[self.starts[layer] + expert as usize] = Some(slot);
        self.address(slot as usize)
    }

    /// Notes that the card has put `expert` into a free slot. One that was on its way to another slot gives that up.
    pub fn occupy(&mut self, layer: usize, expert: u32, slot: u32) {
        let place = self.free[layer].iter().rposition(|&free| free == slot).expect("the slot is free");
        self.free[layer][place..].rotate_left(1);
        let other = self.places[self.starts[layer] + expert as usize];
        self.reserve(layer, expert);
        self.publish(layer, expert);
        if let Some(other) = other {
            self.holders[other as usize] = None;
            self.free[layer].push(other);
        }
    }

    pub fn publish(&mut self, layer: usize, expert: u32) {
        let slot = self.places[self.starts[layer] + expert as usize].expect("the expert has a slot");
        self.set_entry(layer, expert, self.address(slot as usize));
    }

    /// Follows an expert that has entered or left RAM.
    pub fn refresh(&mut self, store: &Store, layer: usize, expert: u32) {
        self.revisions[layer] += 1;
        if self.published_slot(layer, expert).is_none() {
            self.set_entry(layer, expert, store.entry(layer, expert));
        }
    }

    /// Follows a layer that has been pinned or unpinned.
    pub fn refresh_layer(&mut self, store: &Store, layer: usize) {
        (0..self.shapes[layer].count as u32).for_each(|expert| self.refresh(store, layer, expert));
    }

    /// Frees an expert's slot, which is then the next that `reserve` gives out.
    pub fn evict(&mut self, store: &Store, layer: usize, expert: u32) {
        let slot = self.places[self.starts[layer] + expert as usize].take().expect("the expert has a slot");
        assert!(!self.anchored.contains(&(slot as usize)), "an anchored expert has nowhere else to be");
        self.holders[slot as usize] = None;
        self.set_entry(layer, expert, store.entry(layer, expert));
        if self.live.contains(&(slot as usize)) {
            self.free[layer].push(slot);
        }
    }

    /// Fills every slot from RAM or else the model's files, the most popular experts first.
    pub fn fill(
        &mut self,
        layers: &[Layer],
        tier: Option<&Tier>,
        link: &mut Link,
        cores: &dyn Cores,
        mut progress: impl FnMut(usize),
    ) -> Result<()> {
        for (layer, experts) in layers.iter().enumerate().filter_map(|(index, layer)| Some((index, experts_of(layer)?)))
        {
            let mut order: Vec<u32> = self.missing(layer).collect();
            if let Some(Tier { popularity, .. }) = tier {
                order.sort_by(|&a, &b| popularity.worth(layer, b).total_cmp(&popularity.worth(layer, a)));
            }
            self.put_anchored_slots_first(layer);
            for expert in order.into_iter().take(self.free_slots(layer)) {
                let read = |offset, out: &mut [u8]| read_expert(experts, expert as usize, offset, out);
                let to = self.reserve(layer, expert);
                match tier {
                    Some(tier) => tier.store.send(link, cores, layer, &[expert], to),
                    None => link.send(cores, to, experts.expert_bytes(), PIECE_BYTES, &read),
                }?;
                self.publish(layer, expert);
                progress(self.shapes[layer].bytes_each);
            }
        }
        Ok(())
    }

    /// For `reserve` to give them out next, to the experts that are worth most.
    fn put_anchored_slots_first(&mut self, layer: usize) {
        self.free[layer].sort_by_key(|&slot| self.anchored.contains(&(slot as usize)));
    }

    fn slots_within(&self, addresses: Range<u64>) -> Range<usize> {
        let start = self.slots.partition_point(|slot| self.pool + (slot.bytes.start as u64) < addresses.start);
        start..self.slots.partition_point(|slot| self.pool + slot.bytes.end as u64 <= addresses.end).max(start)
    }

    /// Whether `confine` would change nothing.
    pub fn is_confined_to(&self, addresses: Range<u64>) -> bool {
        self.slots_within(addresses) == self.live
    }

    /// By layer: the experts that it would lack with only `addresses` for slots.
    pub fn missing_within(&self, addresses: Range<u64>) -> Vec<usize> {
        let mut missing: Vec<_> = self.shapes.iter().map(|shape| shape.count).collect();
        for slot in self.slots_within(addresses).filter(|&slot| self.holders[slot].is_some()) {
            missing[self.slots[slot].layer] -= 1;
        }
        missing
    }

    /// Keeps the slots within `addresses`. An expert outside them moves inside, in `stream`, if a colder one can go
    /// instead. All copies into slots must precede `stream`'s next work. Returns whether any moved.
    pub fn confine(
        &mut self,
        addresses: Range<u64>,
        store: &Store,
        popularity: &Popularity,
        stream: &Stream,
        ranking: &mut Vec<(f32, u32)>,
    ) -> Result<bool> {
        let live = self.slots_within(addresses);
        let before = std::mem::replace(&mut self.live, live);
        if self.live == before {
            return Ok(false);
        }
        self.list_free_slots();
        let mut moved = false;
        for layer in 0..self.shapes.len() {
            let slot_of = |cache: &Self, expert: u32| {
                cache.places[cache.starts[layer] + expert as usize].map(|slot| slot as usize)
            };
            let is_inside =
                |cache: &Self, expert| slot_of(cache, expert).is_some_and(|slot| cache.live.contains(&slot));
            let held = (0..self.shapes[layer].count as u32).filter(|&expert| self.holds(layer, expert));
            if held.clone().all(|expert| is_inside(self, expert)) {
                continue;
            }
            ranking.clear();
            ranking.extend(held.map(|expert| (popularity.worth(layer, expert), expert)));
            let room = self.free_slots(layer) + ranking.iter().filter(|&&(_, expert)| is_inside(self, expert)).count();
            // Among equals, those inside stay.
            ranking.sort_unstable_by(|a, b| b.0.total_cmp(&a.0).then(is_inside(self, b.1).cmp(&is_inside(self, a.1))));
            ranking.drain(room.min(ranking.len())..).for_each(|(_, expert)| self.evict(store, layer, expert));
            for &(_, expert) in &*ranking {
                if let Some(slot) = slot_of(self, expert).filter(|slot| !self.live.contains(slot)) {
                    self.evict(store, layer, expert);
                    stream.copy(self.reserve(layer, expert), self.address(slot), self.shapes[layer].bytes_each)?;
                    self.publish(layer, expert);
                    moved = true;
                }
            }
        }
        Ok(moved)
    }

    fn list_free_slots(&mut self) {
        self.revisions.iter_mut().for_each(|revision| *revision += 1);
        self.free.iter_mut().for_each(Vec::clear);
        for slot in self.live.clone().rev().filter(|&slot| self.holders[slot].is_none()) {
            self.free[self.slots[slot].layer].push(slot as u32);
        }
    }

    /// The changes for the next step to bring to the card. If they are too many, the whole table goes now instead.
    pub fn take_updates(&mut self, stream: &Stream) -> Result<&[TableUpdate]> {
        self.updates.clear();
        if self.stale.len() > MOST_UPDATES {
            stream.upload(self.table.address(), &self.entries)?;
        } else {
            self.updates.extend(
                self.stale.iter().map(|&index| TableUpdate { index: index as u64, entry: self.entries[index] }),
            );
        }
        self.stale.drain(..).for_each(|index| self.is_stale[index] = false);
        Ok(&self.updates)
    }
}
