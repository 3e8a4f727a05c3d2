//! Fetches the tiles' next weights a little at a time, since a core that waits for too many lines at once stalls.

use super::{Simd, prefetch_bytes};

/// Turning and decoding 16 bytes of each lane's row takes about as long as so many products of a block and an input.
const PRODUCTS_A_TURN: usize = 2;

/// The most that each fetches for a lane.
const TURN_BYTES: usize = 16;
const PRODUCT_BYTES: usize = 4;

#[derive(Clone, Copy)]
pub struct Trickle {
    next: *const u8,
    /// For a turn in the low half, and for a product in the high one. With only two fields it is passed in registers.
    bytes: u32,
}

impl Trickle {
    /// Evenly over the time of about so many turns and products.
    pub fn new(bytes: &[u8], [turns, products]: [usize; 2], lanes: usize) -> Self {
        let product_bytes = (bytes.len() / (PRODUCTS_A_TURN * turns + products)).min(PRODUCT_BYTES * lanes);
        let turn_bytes = (bytes.len() - products * product_bytes).div_ceil(turns).min(TURN_BYTES * lanes);
        Self { next: bytes.as_ptr(), bytes: (turn_bytes | product_bytes << 16) as u32 }
    }

    #[inline(always)]
    fn steps(self) -> [usize; 2] {
        [self.bytes as u16 as usize, self.bytes as usize >> 16]
    }

    #[inline(always)]
    pub fn after_turn<S: Simd>(&mut self) {
        prefetch_bytes(self.next, TURN_BYTES * S::LANES);
        self.next = self.next.wrapping_add(self.steps()[0]);
    }

    #[inline(always)]
    pub fn after_products<S: Simd>(&mut self, count: usize) {
        prefetch_bytes(self.next, count * PRODUCT_BYTES * S::LANES);
        self.next = self.next.wrapping_add(count * self.steps()[1]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn turns_take_over_what_few_products_cannot_fetch() {
        let shares = |bytes, products| Trickle::new(&vec![0; bytes], [100, products], 16).steps();
        assert_eq!([shares(24_000, 400), shares(24_000, 100), shares(0, 100)], [[80, 40], [176, 64], [0, 0]]);
    }
}
