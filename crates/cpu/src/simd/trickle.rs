//! Fetches the tiles' next weights a little at a time, since a core that waits for too many lines at once stalls. It reads
//! RAM faster in several runs than in one, so there is a run for each quad of a vector.

use super::{Simd, prefetch_bytes};

/// Turning and decoding 16 bytes of each lane's row takes about as long as so many products of a block and an input.
const PRODUCTS_A_TURN: usize = 2;

/// The most that each fetches of a run.
const TURN_BYTES: usize = 64;
const PRODUCT_BYTES: usize = 16;

/// With only two fields it is passed in registers.
#[derive(Clone, Copy)]
pub struct Trickle {
    next: *const u8,
    /// Its `steps`, in 16, 16 and 32 bits.
    packed: u64,
}

impl Trickle {
    /// Evenly over the time of about so many turns and products.
    pub fn new(bytes: &[u8], [turns, products]: [usize; 2], lanes: usize) -> Self {
        let run = bytes.len() / (lanes / 4);
        let product = (run / (PRODUCTS_A_TURN * turns + products)).min(PRODUCT_BYTES);
        let turn = (run - products * product).div_ceil(turns).min(TURN_BYTES);
        Self { next: bytes.as_ptr(), packed: turn as u64 | (product as u64) << 16 | (run as u64) << 32 }
    }

    /// The bytes of a run for a turn, for a product, and in all.
    #[inline(always)]
    fn steps(self) -> [usize; 3] {
        [self.packed as u16 as usize, (self.packed >> 16) as u16 as usize, (self.packed >> 32) as usize]
    }

    #[inline(always)]
    fn advance<S: Simd>(&mut self, most_bytes: usize, bytes: usize) {
        (0..S::QUADS).for_each(|run| prefetch_bytes(self.next.wrapping_add(run * self.steps()[2]), most_bytes));
        self.next = self.next.wrapping_add(bytes);
    }

    #[inline(always)]
    pub fn after_turn<S: Simd>(&mut self) {
        self.advance::<S>(TURN_BYTES, self.steps()[0]);
    }

    #[inline(always)]
    pub fn after_products<S: Simd>(&mut self, count: usize) {
        self.advance::<S>(count * PRODUCT_BYTES, count * self.steps()[1]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn turns_take_over_what_few_products_cannot_fetch() {
        let steps = |bytes, products| Trickle::new(&vec![0; bytes], [100, products], 16).steps();
        assert_eq!([steps(24_000, 400), steps(24_000, 100), steps(0, 100)], [[20, 10, 6000], [44, 16, 6000], [0; 3]]);
    }
}
