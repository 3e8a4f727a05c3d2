//! How much of the pool's low end sequences may take, and how many pages that keeps on the card.

use esker_device::{Capacity, PAGE_TOKENS};
use esker_plan::pool::ALIGN;

/// The sizes of a page's two parts and of a state, over all of a card's layers.
#[derive(Clone, Copy, Debug, Default)]
pub struct SequenceBytes {
    /// K, V and what else only the attending rows read.
    pub body: usize,
    /// The keys that sparse attention scores. Every step reads them all.
    pub index: usize,
    pub state: usize,
    /// The largest part of a body that one layer has.
    pub widest_layer: usize,
    /// The largest block that sparse attention chooses, in one KV head.
    pub block: usize,
    /// The most tokens that a row reads in any layer.
    pub visible_tokens: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    pub bytes: usize,
    /// Bodies that stay on the card.
    pub frames: usize,
}

pub fn aligned(bytes: usize) -> usize {
    bytes.next_multiple_of(ALIGN)
}

impl Budget {
    /// Places that bodies may need in RAM, with one through which two trade places.
    pub fn pages_in_ram(&self, capacity: &Capacity) -> usize {
        if self.frames < capacity.pages { capacity.pages - self.frames + 1 } else { 0 }
    }
}

impl SequenceBytes {
    /// For the layers of both.
    pub fn and(self, other: Self) -> Self {
        Self {
            body: self.body + other.body,
            index: self.index + other.index,
            state: self.state + other.state,
            widest_layer: self.widest_layer.max(other.widest_layer),
            block: self.block.max(other.block),
            visible_tokens: self.visible_tokens.max(other.visible_tokens),
        }
    }

    /// What must fit: the states, every index, and the bodies of `resident_tokens`, or else of one span.
    pub fn least(&self, capacity: &Capacity, resident_tokens: Option<usize>) -> Budget {
        let frames = self.frames_for(capacity, resident_tokens.unwrap_or(capacity.span));
        let fixed = capacity.states * aligned(self.state) + capacity.pages * aligned(self.index);
        Budget { bytes: fixed + frames * aligned(self.body), frames }
    }

    /// What is worth having: every body, or those of `resident_tokens` and room to stage all others.
    pub fn most(&self, capacity: &Capacity, resident_tokens: Option<usize>) -> Budget {
        let Budget { bytes, frames } = self.least(capacity, resident_tokens.or(Some(usize::MAX)));
        Budget { bytes: bytes + (capacity.pages - frames) * self.widest_layer, frames }
    }

    /// The best use of `bytes`, if they are more than the least. Room for staging comes before further frames: it takes
    /// one layer's part of a body, and spares a prompt nearly all of its reads over the link.
    pub fn within(&self, capacity: &Capacity, resident_tokens: Option<usize>, bytes: usize) -> Budget {
        let (least, most) = (self.least(capacity, resident_tokens), self.most(capacity, resident_tokens));
        let lacking = most.bytes.saturating_sub(bytes);
        let frames_lost = lacking.div_ceil((aligned(self.body) - self.widest_layer).max(1));
        Budget {
            bytes: bytes.clamp(least.bytes, most.bytes),
            frames: most.frames.saturating_sub(frames_lost).max(least.frames),
        }
    }

    /// The `budget`'s room for staging pages, if attention chooses blocks.
    pub fn block_cache_bytes(&self, capacity: &Capacity, budget: Budget) -> usize {
        if self.block == 0 { 0 } else { budget.bytes - self.least(capacity, Some(budget.frames * PAGE_TOKENS)).bytes }
    }

    fn frames_for(&self, capacity: &Capacity, tokens: usize) -> usize {
        if self.body == 0 { capacity.pages } else { tokens.div_ceil(PAGE_TOKENS).max(1).min(capacity.pages) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KIB: usize = 1 << 10;
    const BYTES: SequenceBytes = SequenceBytes {
        body: 120 * KIB,
        index: 3 * KIB,
        state: 500 * KIB,
        widest_layer: 10 * KIB,
        block: 128,
        visible_tokens: 2051,
    };

    fn capacity() -> Capacity {
        Capacity { layers: 0..48, context: 25_600, pages: 100, states: 2, span: 1024, kv: Default::default() }
    }

    #[test]
    fn frames_grow_with_the_room_once_all_other_pages_can_be_staged() {
        let within = |kib: usize| BYTES.within(&capacity(), None, kib * KIB);
        assert_eq!(within(0), Budget { bytes: (1300 + 4 * 120) * KIB, frames: 4 });
        assert_eq!([2740, 2849, 2850, 13_299, 13_300].map(|kib| within(kib).frames), [4, 4, 5, 99, 100]);
        assert_eq!(within(99_999).bytes, 13_300 * KIB);
        assert_eq!([13_299, 13_300].map(|kib| within(kib).pages_in_ram(&capacity())), [2, 0]);
    }

    #[test]
    fn resident_tokens_fix_the_frames() {
        for (tokens, frames) in [(0, 1), (256, 1), (257, 2), (usize::MAX, 100)] {
            let within = |bytes| BYTES.within(&capacity(), Some(tokens), bytes);
            assert_eq!(within(0), Budget { bytes: (1300 + 120 * frames) * KIB, frames });
            assert_eq!(within(usize::MAX), Budget { bytes: (2300 + 110 * frames) * KIB, frames });
            let for_blocks = [0, usize::MAX].map(|bytes| BYTES.block_cache_bytes(&capacity(), within(bytes)));
            assert_eq!(for_blocks, [0, 10 * (100 - frames) * KIB]);
        }
    }
}
