//! Where experts land that come to the card on a guess: two banks, which the layers use in turn.

/// The numbers of the promises that have landed, and then the banks' places.
#[derive(Clone, Copy, Default)]
pub struct Landing {
    pub address: u64,
    /// Of the largest expert.
    pub place_bytes: usize,
}

impl Landing {
    /// `LANDING_PLACES` of `landing.cuh`.
    pub const PLACES: usize = 8;
    const FLAG_BYTES: usize = 256;

    pub fn bytes(place_bytes: usize) -> usize {
        Self::FLAG_BYTES + 2 * Self::PLACES * place_bytes
    }

    pub fn flag(&self, layer: usize, place: usize) -> u64 {
        self.address + (Self::number(layer, place) * size_of::<u32>()) as u64
    }

    pub fn place(&self, layer: usize, place: usize) -> u64 {
        self.address + (Self::FLAG_BYTES + Self::number(layer, place) * self.place_bytes) as u64
    }

    fn number(layer: usize, place: usize) -> usize {
        layer % 2 * Self::PLACES + place
    }
}
