//! The slots that a decode step may give to the experts that it reads over the link, which then cost no copy.

use bytemuck::{Pod, Zeroable};
use esker_device::Result;
use esker_plan::cache::Popularity;

use super::{Cache, Store};
use crate::driver::{Context, PinnedBuffer};

/// `VACANCIES` of `routing.cuh`.
const EACH_LAYER: usize = 16;

/// `Vacancy` of `routing.cuh`, which leaves the slot's number alone.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Vacancy {
    address: u64,
    evicted_entry: u64,
    evicted: u32,
    taken_by: u32,
    slot: u64,
}

pub struct Vacancies {
    lists: PinnedBuffer,
    /// By layer: the cache's revision for which its list holds.
    revisions: Vec<Option<u64>>,
}

impl Vacancies {
    pub const LAYER_BYTES: usize = EACH_LAYER * size_of::<Vacancy>();

    /// Offers nothing until `offer`.
    pub fn new(context: &Context, layers: usize) -> Result<Self> {
        let mut lists = PinnedBuffer::new(context, layers * Self::LAYER_BYTES)?;
        lists.as_mut_slice::<u8>().fill(0);
        Ok(Self { lists, revisions: vec![None; layers] })
    }

    pub fn address(&self) -> u64 {
        self.lists.address()
    }

    /// Has the next `offer` list all layers, since other experts are now the coldest.
    pub fn expire(&mut self) {
        self.revisions.fill(None);
    }

    /// Lists the free slots, and then those of the coldest experts, of each layer that has changed since its last list.
    /// No step is being routed.
    pub fn offer(&mut self, cache: &Cache, popularity: &Popularity, store: &Store) {
        let most = if cache.cached() < cache.experts() { EACH_LAYER } else { 0 };
        for (layer, list) in self.lists.as_mut_slice::<Vacancy>().chunks_exact_mut(EACH_LAYER).enumerate() {
            if self.revisions[layer].replace(cache.revision(layer)) == Some(cache.revision(layer)) {
                continue;
            }
            let vacancy =
                |slot: usize| Vacancy { address: cache.address(slot), slot: slot as u64, ..Vacancy::zeroed() };
            let held = popularity.coldest(layer).filter_map(|expert| {
                let slot = cache.published_slot(layer, expert)?;
                Some(Vacancy { evicted_entry: store.entry(layer, expert), evicted: 1 + expert, ..vacancy(slot) })
            });
            let mut all = cache.free(layer).map(vacancy).chain(held).take(most);
            list.fill_with(|| all.next().unwrap_or_else(Vacancy::zeroed));
        }
    }

    /// Once the step is routed, makes the cache agree with what the card has done. Returns how many slots were taken.
    pub fn close(&mut self, cache: &mut Cache, store: &Store) -> u64 {
        let mut taken = 0;
        for (layer, list) in self.lists.as_mut_slice::<Vacancy>().chunks_exact_mut(EACH_LAYER).enumerate() {
            // An expert that lost its slot may have taken another, if the layer ran twice.
            let taken_ones = || list.iter().filter(|vacancy| vacancy.taken_by != 0);
            for evicted in taken_ones().filter_map(|vacancy| vacancy.evicted.checked_sub(1)) {
                cache.evict(store, layer, evicted);
            }
            for vacancy in taken_ones() {
                cache.occupy(layer, vacancy.taken_by - 1, vacancy.slot as u32);
                taken += 1;
            }
            if taken_ones().next().is_some() {
                list.fill(Vacancy::zeroed());
            }
        }
        taken
    }
}
