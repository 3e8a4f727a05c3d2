//! The card's copies of the blocks in RAM that decode steps have lately chosen. See `block_cache.cuh`.
//!
//! The card fills it by itself, and knows a block by its address. So it is closed whenever a page in RAM changes.

use bytemuck::{Pod, Zeroable};
use esker_device::Result;

use crate::driver::Stream;

/// `WAYS` of `block_cache.cuh`.
const WAYS: usize = 32;

/// The share of misses is a mean over about so many steps.
const COUNTED_STEPS: f64 = 8.0;

/// `BlockCache` of `block_cache.cuh`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct BlockTable {
    pool: u64,
    tags: u64,
    sets: u32,
    slot_bytes: u32,
    step: u32,
    padding: u32,
}

pub struct BlockCache {
    pub table: BlockTable,
    are_tags_cleared: bool,
    /// Blocks of one KV head that the card has found here, and that it has read over the link.
    pub counts: [u64; 2],
    pub miss_share: f64,
}

impl BlockCache {
    pub fn new(slot_bytes: usize) -> Self {
        let table = BlockTable { slot_bytes: slot_bytes as u32, ..BlockTable::default() };
        Self { table, are_tags_cleared: false, counts: [0; 2], miss_share: 1.0 }
    }

    fn set_bytes(&self) -> usize {
        WAYS * (size_of::<u64>() + self.table.slot_bytes as usize)
    }

    pub fn bytes(&self) -> usize {
        self.table.sets as usize * self.set_bytes()
    }

    pub fn close(&mut self) {
        self.table.sets = 0;
    }

    /// Precedes a decode step that can use so many `bytes` from `start` on. The card's pages lie between `pool` and there.
    pub fn open(&mut self, [pool, start]: [u64; 2], bytes: usize) {
        let (sets, table) = ((bytes / self.set_bytes()) as u32, &mut self.table);
        if sets > table.sets || start != table.tags || table.step == u32::from(u16::MAX) {
            (*table, self.are_tags_cleared) = (BlockTable { pool, tags: start, sets, step: 0, ..*table }, false);
        }
        table.step += 1;
    }

    /// Follows `open`, once no expert lies in its bytes.
    pub fn prepare(&mut self, stream: &Stream) -> Result<()> {
        if !self.are_tags_cleared && self.table.sets > 0 {
            stream.memset(self.table.tags, 0, self.table.sets as usize * WAYS * size_of::<u64>())?;
            self.are_tags_cleared = true;
        }
        Ok(())
    }

    /// Follows a step, with the card's own `counts`, which wrap.
    pub fn observe(&mut self, counts: [u32; 2]) {
        let [found, missed] = [0, 1].map(|index| u64::from(counts[index].wrapping_sub(self.counts[index] as u32)));
        self.counts = [self.counts[0] + found, self.counts[1] + missed];
        if found + missed > 0 {
            self.miss_share += (missed as f64 / (found + missed) as f64 - self.miss_share) / COUNTED_STEPS;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_starts_anew_only_to_grow_to_move_or_before_its_steps_overflow() {
        let mut cache = BlockCache::new(24);
        let mut open = |start, kib: usize| {
            cache.open([0, start], kib << 10);
            [cache.table.sets, cache.table.step]
        };
        assert_eq!([open(8, 3), open(8, 1), open(8, 4), open(16, 2)], [[3, 1], [3, 2], [4, 1], [2, 1]]);
        assert_eq!((1..u16::MAX).map(|_| open(16, 2)).max(), Some([2, 65_535]));
        assert_eq!(open(16, 2), [2, 1]);
    }
}
