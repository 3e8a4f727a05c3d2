//! The experts in RAM: on huge pages, and pinned layer by layer as far as allowed.
//!
//! Each layer has places for some or all of its experts, of which the first are pinned. Those without one are read from the
//! model's files, which for an anchored one happens only when the card's pool is made.
//! A mapped store has no RAM of its own: each expert's place is in its file, whose pages the system caches.

use std::io;

use esker_device::{Cores, Error, Result};
use esker_model::{Experts, Layer};
use esker_os::{HUGE_PAGE_BYTES, HugeBuffer};
use esker_plan::LEAST_IN_RAM;
use esker_plan::pool::LayerExperts;

use super::{IN_RAM, experts_of, read_expert};
use crate::driver::{Context, Registration};
use crate::link::{Link, PIECE_BYTES, copy_from, fill_in_parallel};

struct StoredLayer {
    files: Option<Experts>,
    bytes_each: usize,
    start: usize,
    /// By place.
    holders: Vec<u32>,
    /// The number of experts that need no place, because they never leave the card.
    anchored: usize,
    /// By expert.
    places: Vec<Option<u32>>,
    /// The first so many places are pinned.
    pinned: usize,
    registration: Option<Registration>,
    /// By expert: whether a decode step that misses it must leave it to the host.
    is_off_link: Vec<bool>,
}

impl StoredLayer {
    fn read(&self, expert: u32, offset: usize, out: &mut [u8]) -> io::Result<()> {
        self.files.as_ref().map_or(Ok(()), |experts| read_expert(experts, expert as usize, offset, out))
    }
}

/// The experts with which a layer's places start.
#[derive(Default)]
pub struct Holders {
    /// The most popular first.
    pub experts: Vec<u32>,
    /// So many of those will be on the card too.
    pub on_card: usize,
    /// The number of others that never leave it.
    pub anchored: usize,
}

impl Holders {
    /// By place, if so many are `pinned`. The link brings mostly experts that are about as popular as the last on the card:
    /// hotter ones stay there, and the cores take colder ones. In each part, neighbours in the file stay so.
    fn in_places(mut self, pinned: usize) -> Vec<u32> {
        let hottest = self.on_card.saturating_sub(pinned / 3).min(self.experts.len() - pinned);
        self.experts.rotate_left(hottest);
        self.experts[..pinned].sort_unstable();
        self.experts[pinned..].sort_unstable();
        self.experts
    }
}

/// How many of a layer's `places` are pinned, if `most_bytes` of `all_bytes` may be.
fn pinned_places(places: usize, most_bytes: usize, all_bytes: usize) -> usize {
    (places as f64 * (most_bytes as f64 / all_bytes as f64).min(1.0)) as usize
}

pub struct Store {
    /// Ahead of the buffer, so that they are unpinned before it goes.
    layers: Vec<StoredLayer>,
    buffer: HugeBuffer,
    pub is_mapped: bool,
}

impl Store {
    pub fn bytes(shapes: &[LayerExperts]) -> usize {
        shapes.iter().map(|shape| (shape.count * shape.bytes_each).next_multiple_of(HUGE_PAGE_BYTES)).sum()
    }

    /// The same share of each layer's experts, in about `most_bytes` unless that is too little to run.
    pub fn within(shapes: &[LayerExperts], most_bytes: Option<usize>) -> Vec<LayerExperts> {
        let Some(most_bytes) = most_bytes.filter(|&most| most < Self::bytes(shapes)) else { return shapes.to_vec() };
        let share = most_bytes.saturating_sub(shapes.len() * HUGE_PAGE_BYTES) as f64 / Self::bytes(shapes) as f64;
        let places = |all: usize| ((all as f64 * share) as usize).max(LEAST_IN_RAM).min(all);
        shapes.iter().map(|shape| LayerExperts { count: places(shape.count), ..*shape }).collect()
    }

    /// Fills the places that `room` counts. `choose` gives so many of a layer's experts. `pin` will get `pinned_bytes`.
    /// `progress` gets the bytes of each layer as it is read.
    pub fn load(
        layers: &[Layer],
        room: &[LayerExperts],
        pinned_bytes: usize,
        mut choose: impl FnMut(usize, usize) -> Holders,
        cores: &dyn Cores,
        mut progress: impl FnMut(usize),
    ) -> Result<Self> {
        let mut buffer = HugeBuffer::new(Self::bytes(room)).map_err(|error| {
            Error::Memory(format!("cannot take RAM for the experts: {error}; close other programs"))
        })?;
        let (mut stored, mut start) = (Vec::new(), 0);
        let all_bytes = room.iter().map(|shape| shape.count * shape.bytes_each).sum();
        for (index, (layer, &shape)) in layers.iter().zip(room).enumerate() {
            let (LayerExperts { count, bytes_each }, files) = (shape, experts_of(layer).cloned());
            let (chosen, mut places) = (choose(index, count), vec![None; files.as_ref().map_or(0, Experts::count)]);
            let (anchored, holders) =
                (chosen.anchored, chosen.in_places(pinned_places(count, pinned_bytes, all_bytes)));
            (0..).zip(&holders).for_each(|(place, &expert)| places[expert as usize] = Some(place));
            let is_off_link = vec![false; places.len()];
            let layer = StoredLayer {
                files,
                bytes_each,
                start,
                holders,
                anchored,
                places,
                pinned: 0,
                registration: None,
                is_off_link,
            };
            if count > 0 {
                let read = |offset: usize, out: &mut [u8]| layer.read(layer.holders[offset / bytes_each], 0, out);
                fill_in_parallel(cores, &mut buffer[start..][..count * bytes_each], 0, bytes_each, &read)?;
                progress(count * bytes_each);
            }
            stored.push(layer);
            start += Self::bytes(&[shape]);
        }
        Ok(Self { layers: stored, buffer, is_mapped: false })
    }

    pub fn mapped(layers: &[Layer], shapes: &[LayerExperts], cores: &dyn Cores) -> Result<Self> {
        let none: Vec<_> = shapes.iter().map(|&shape| LayerExperts { count: 0, ..shape }).collect();
        let mut store =
            Self { is_mapped: true, ..Self::load(layers, &none, 0, |_, _| Default::default(), cores, |_| {})? };
        for layer in &mut store.layers {
            layer.holders.extend(0..layer.places.len() as u32);
            layer.places = layer.holders.iter().copied().map(Some).collect();
        }
        Ok(store)
    }

    /// Pins the same share of each layer, `most_bytes` in all, and stops where the system refuses. None is pinned yet.
    pub fn pin(&mut self, context: &Context, most_bytes: usize) -> Result<()> {
        let (most_bytes, all_bytes) = (if self.is_mapped { 0 } else { most_bytes }, self.held_bytes());
        for layer in &mut self.layers {
            let count = pinned_places(layer.holders.len(), most_bytes, all_bytes);
            if count == 0 {
                continue;
            }
            let bytes = (count * layer.bytes_each).next_multiple_of(4096);
            // SAFETY: the range is within this layer's huge pages, and the registration is dropped before the buffer.
            layer.registration =
                Some(unsafe { Registration::new(context, self.buffer[layer.start..].as_ptr(), bytes) }?);
            layer.pinned = count;
        }
        Ok(())
    }

    /// Unpins the last layer that is pinned, once the card is idle, and returns it.
    pub fn unpin_layer(&mut self) -> Option<usize> {
        let index = self.layers.iter().rposition(|layer| layer.registration.is_some())?;
        (self.layers[index].pinned, self.layers[index].registration) = (0, None);
        Some(index)
    }

    pub fn held_bytes(&self) -> usize {
        self.layers.iter().map(|layer| layer.holders.len() * layer.bytes_each).sum()
    }

    pub fn pinned_bytes(&self) -> usize {
        self.layers.iter().map(|layer| layer.pinned * layer.bytes_each).sum()
    }

    /// Of the experts that have a place.
    pub fn unpinned_share(&self) -> f64 {
        1.0 - self.pinned_bytes() as f64 / self.held_bytes() as f64
    }

    pub fn is_all_pinned(&self) -> bool {
        self.unpinned_share() == 0.0
    }

    /// Of the experts that have no place, and may need one.
    pub fn lacking_bytes(&self) -> usize {
        let absent = self.layers.iter().map(|layer| (layer.places.len() - layer.holders.len()) * layer.bytes_each);
        absent.sum::<usize>() - self.anchored_bytes()
    }

    pub fn anchored_bytes(&self) -> usize {
        self.layers.iter().map(|layer| layer.anchored * layer.bytes_each).sum()
    }

    /// The layer's experts that have a place, in the order of their places.
    pub fn holders(&self, layer: usize) -> &[u32] {
        &self.layers[layer].holders
    }

    pub fn holds(&self, layer: usize, expert: u32) -> bool {
        self.layers[layer].places[expert as usize].is_some()
    }

    pub fn is_pinned(&self, layer: usize, expert: u32) -> bool {
        let StoredLayer { places, pinned, .. } = &self.layers[layer];
        places[expert as usize].is_some_and(|place| (place as usize) < *pinned)
    }

    /// From now on, these experts' entries have no address.
    pub fn keep_off_link(&mut self, layer: usize, experts: &[u32]) {
        experts.iter().for_each(|&expert| self.layers[layer].is_off_link[expert as usize] = true);
    }

    /// The expert table's entry for an expert that is not on the card.
    pub fn entry(&self, layer: usize, expert: u32) -> u64 {
        let StoredLayer { places, registration, bytes_each, is_off_link, .. } = &self.layers[layer];
        let place = places[expert as usize].filter(|_| self.is_pinned(layer, expert) && !is_off_link[expert as usize]);
        let address = |(place, all): (u32, &Registration)| all.address() + u64::from(place) * *bytes_each as u64;
        IN_RAM + place.zip(registration.as_ref()).map_or(0, address)
    }

    /// `ExpertJob::offset` of an expert that has a place.
    pub fn offset(&self, layer: usize, expert: u32) -> usize {
        let StoredLayer { places, bytes_each, .. } = &self.layers[layer];
        places[expert as usize].expect("the expert is in RAM") as usize * if self.is_mapped { 1 } else { *bytes_each }
    }

    /// `Misses::weights`.
    pub fn weights(&self, layer: usize) -> &[u8] {
        let StoredLayer { ref holders, bytes_each, start, .. } = self.layers[layer];
        if self.is_mapped { &[] } else { &self.buffer[start..][..holders.len() * bytes_each] }
    }

    /// Reads from `offset` of an expert that has a place.
    pub fn read(&self, layer: usize, expert: u32, offset: usize, out: &mut [u8]) -> io::Result<()> {
        if self.is_mapped {
            return self.layers[layer].read(expert, offset, out);
        }
        copy_from(&self.weights(layer)[self.offset(layer, expert)..])(offset, out)
    }

    /// Reads `expert` from the files into a place that neither the card nor the link is reading. If that fails, the
    /// place holds nothing.
    pub fn replace(&mut self, cores: &dyn Cores, layer: usize, place: usize, expert: u32) -> Result<()> {
        let layer = &mut self.layers[layer];
        let out = &mut self.buffer[layer.start + place * layer.bytes_each..][..layer.bytes_each];
        layer.places[layer.holders[place] as usize].take_if(|own| *own as usize == place);
        fill_in_parallel(cores, out, 0, PIECE_BYTES, &|offset, out| layer.read(expert, offset, out))?;
        (layer.places[expert as usize], layer.holders[place]) = (Some(place as u32), expert);
        Ok(())
    }

    /// Queues copies of experts to the card, where they follow each other. Neighbours in RAM go in one piece.
    pub fn send(&self, link: &mut Link, cores: &dyn Cores, layer: usize, experts: &[u32], to: u64) -> Result<()> {
        let (weights, stored) = (self.weights(layer), &self.layers[layer]);
        let place = |expert: &u32| stored.places[*expert as usize].filter(|_| !self.is_mapped).map(|it| it as usize);
        let follows = |a: &u32, b: &u32| place(a).zip(place(b)).is_some_and(|(a, b)| a + 1 == b && b != stored.pinned);
        let runs = || {
            experts.chunk_by(follows).scan(to, |end, run| {
                let bytes = run.len() * stored.bytes_each;
                let held = place(&run[0]).map(|it| (it < stored.pinned, &weights[it * stored.bytes_each..][..bytes]));
                Some((std::mem::replace(end, *end + bytes as u64), run[0], held))
            })
        };
        let pinned = runs().filter_map(|(to, _, held)| held.filter(|it| it.0).map(|(_, from)| (to, &raw const *from)));
        // SAFETY: a place is refilled only while no copy reads it, and the store waits for the card to unpin.
        unsafe { link.stream.upload_all(pinned) }?;
        runs().try_for_each(|(to, expert, held)| match held {
            Some((true, _)) => Ok(()),
            Some((false, from)) => link.send(cores, to, from.len(), PIECE_BYTES, &copy_from(from)),
            None => link.send(cores, to, stored.bytes_each, PIECE_BYTES, &|at, out| stored.read(expert, at, out)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pinned_experts_lie_around_the_last_on_the_card() {
        let places =
            |on_card, pinned| Holders { experts: Vec::from_iter((0..9).rev()), on_card, anchored: 0 }.in_places(pinned);
        assert_eq!(places(4, 3), [3, 4, 5, 0, 1, 2, 6, 7, 8]);
        assert_eq!(places(1, 6), [3, 4, 5, 6, 7, 8, 0, 1, 2]);
        assert_eq!(places(7, 6), [0, 1, 2, 3, 4, 5, 6, 7, 8]);
        assert!([0, 9].into_iter().all(|pinned| places(4, pinned).is_sorted()));
    }
}
