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

pub struct Vacancies(PinnedBuffer);

impl Vacancies {
    pub const LAYER_BYTES: usize = EACH_LAYER * size_of::<Vacancy>();

    /// Offers nothing until `offer`.
    pub fn new(context: &Context, layers: usize) -> Result<Self> {
        let mut buffer = PinnedBuffer::new(context, layers * Self::LAYER_BYTES)?;
        buffer.as_mut_slice::<u8>().fill(0);
        Ok(Self(buffer))
    }

    pub fn address(&self) -> u64 {
        self.0.address()
    }

    /// Lists each layer's free slots, and then those of its coldest experts. No step is being routed.
    pub fn offer(&mut self, cache: &Cache, popularity: &Popularity, store: &Store) {
        for (layer, list) in self.0.as_mut_slice::<Vacancy>().chunks_exact_mut(EACH_LAYER).enumerate() {
            let vacancy =
                |slot: usize| Vacancy { address: cache.address(slot), slot: slot as u64, ..Vacancy::zeroed() };
            let held = popularity.coldest(layer).filter_map(|expert| {
                let slot = cache.published_slot(layer, expert)?;
                Some(Vacancy { evicted_entry: store.entry(layer, expert), evicted: 1 + expert, ..vacancy(slot) })
            });
            let mut all = cache.free(layer).map(vacancy).chain(held);
            list.fill_with(|| all.next().unwrap_or_else(Vacancy::zeroed));
        }
    }

    /// Once the step is routed, makes the cache agree with what the card has done, and withdraws the offers. Returns
    /// how many were taken.
    pub fn close(&mut self, cache: &mut Cache, store: &Store) -> u64 {
        let mut taken = 0;
        for (layer, list) in self.0.as_mut_slice::<Vacancy>().chunks_exact_mut(EACH_LAYER).enumerate() {
            // An expert that lost its slot may have taken another, if the layer ran twice.
            let taken_ones = || list.iter().filter(|vacancy| vacancy.taken_by != 0);
            for evicted in taken_ones().filter_map(|vacancy| vacancy.evicted.checked_sub(1)) {
                cache.evict(store, layer, evicted);
            }
            for vacancy in taken_ones() {
                cache.occupy(layer, vacancy.taken_by - 1, vacancy.slot as u32);
                taken += 1;
            }
            list.fill(Vacancy::zeroed());
        }
        taken
    }
}
