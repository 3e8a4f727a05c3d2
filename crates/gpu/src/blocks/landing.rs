//! Where experts land that come to the card on a guess: banks that the layers use in turn.

use esker_plan::guesses::DISTANCE;

/// For each bank the number of the last batch that has landed, and then the banks' places.
#[derive(Clone, Copy, Default)]
pub struct Landing {
    pub address: u64,
    /// Of the largest expert.
    pub place_bytes: usize,
}

impl Landing {
    /// `LANDING_PLACES` of `landing.cuh`.
    pub const PLACES: usize = 16;
    /// For the layer that runs, and for each that has been guessed at.
    const BANKS: usize = DISTANCE + 1;
    const FLAG_BYTES: usize = 256;

    /// About what a fast link carries during a layer of five rows, so that large experts get fewer places.
    const BANK_BYTES: usize = 26 << 20;

    pub fn bytes(place_bytes: usize) -> usize {
        Self::FLAG_BYTES + Self::BANKS * Self::bank_bytes(place_bytes)
    }

    fn bank_bytes(place_bytes: usize) -> usize {
        Self::BANK_BYTES.clamp(place_bytes, Self::PLACES * place_bytes)
    }

    /// In each bank.
    pub fn places(&self) -> usize {
        Self::bank_bytes(self.place_bytes) / self.place_bytes
    }

    pub fn flag(&self, layer: usize) -> u64 {
        self.address + (layer % Self::BANKS * size_of::<u32>()) as u64
    }

    pub fn place(&self, layer: usize, place: usize) -> u64 {
        self.address
            + (Self::FLAG_BYTES + layer % Self::BANKS * Self::bank_bytes(self.place_bytes) + place * self.place_bytes)
                as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn places_lie_apart_and_within_the_landing_at_any_size() {
        for (mib, places) in [(1, 16), (6, 4), (30, 1)] {
            let landing = Landing { address: 0, place_bytes: mib << 20 };
            let starts =
                (0..Landing::BANKS).map(|layer| (0..places).map(move |place| landing.place(layer, place) as usize));
            let edges: Vec<_> = starts.flatten().chain([Landing::bytes(mib << 20)]).collect();
            assert!(landing.places() == places && edges.is_sorted_by(|a, b| a + landing.place_bytes <= *b));
            assert!(landing.flag(Landing::BANKS - 1) < edges[0] as u64);
        }
    }
}
