//! The layout of a card's one pool of memory.
//!
//! ```text
//! sequences' pages and states →   | expert slots, layer after layer in turn |   ← prompt scratch
//! ```
//!
//! Both ends grow over the slots when they must, so neither costs the cache anything until it is used.

use std::ops::Range;

/// Every slot and both ends are aligned to this.
pub const ALIGN: usize = 256;

/// A place for one expert of one layer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slot {
    pub layer: usize,
    pub bytes: Range<usize>,
}

#[derive(Clone, Copy, Debug)]
pub struct LayerExperts {
    /// 0 in a dense layer.
    pub count: usize,
    pub bytes_each: usize,
}

/// The most that each part of the pool can ever want.
#[derive(Clone, Debug)]
pub struct Demand<'a> {
    pub sequence_bytes: usize,
    pub scratch_bytes: usize,
    /// More scratch, for prompts' experts on their way through, if not all stay on the card.
    pub staging_bytes: usize,
    pub layers: &'a [LayerExperts],
    pub most_slots: usize,
}

#[derive(Clone, Debug)]
pub struct Layout {
    pub bytes: usize,
    /// By rising address.
    pub slots: Vec<Slot>,
    /// Whether every expert has a slot that neither end can reach, so that none needs a copy in RAM.
    pub permanent: bool,
}

impl Layout {
    /// The pool that lets `bytes` be borrowed from its high end while the sequences have all of theirs.
    pub fn bytes_to_lend(&self, sequence_bytes: usize, bytes: usize) -> usize {
        let kept = self.slots.last().filter(|_| self.permanent).map_or(sequence_bytes, |slot| slot.bytes.end);
        self.bytes.max(kept.next_multiple_of(ALIGN) + bytes)
    }
}

impl Demand<'_> {
    /// The pool within `available` bytes, or else the bytes that it needs at the least.
    pub fn lay_out(&self, available: usize) -> Result<Layout, usize> {
        let available = available / ALIGN * ALIGN;
        let rounds = self.layers.iter().map(|layer| layer.count).max().unwrap_or(0);
        let turn = |round| self.layers.iter().enumerate().filter(move |(_, layer)| round < layer.count);
        let sizes = (0..rounds).flat_map(turn).map(|(index, layer)| (index, layer.bytes_each.next_multiple_of(ALIGN)));
        let sizes: Vec<_> = sizes.take(self.most_slots).collect();
        let slot_bytes: usize = sizes.iter().map(|(_, bytes)| bytes).sum();
        let all_have_slots = sizes.len() == self.layers.iter().map(|layer| layer.count).sum::<usize>();

        let ends = self.sequence_bytes + self.scratch_bytes;
        let permanent = all_have_slots && ends + slot_bytes <= available;
        let scratch_bytes = self.scratch_bytes + if permanent { 0 } else { self.staging_bytes };
        if self.sequence_bytes + scratch_bytes > available {
            return Err(ends + if all_have_slots { self.staging_bytes.min(slot_bytes) } else { self.staging_bytes });
        }
        let bytes = available.min(self.sequence_bytes + slot_bytes + scratch_bytes);
        let mut end = bytes.saturating_sub(slot_bytes + scratch_bytes);
        let slots = sizes.into_iter().map(|(layer, size)| {
            end += size;
            Slot { layer, bytes: end - size..end }
        });
        Ok(Layout { bytes, slots: slots.take_while(|slot| slot.bytes.end <= bytes).collect(), permanent })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAYERS: [LayerExperts; 3] = [
        LayerExperts { count: 8, bytes_each: 4 * ALIGN },
        LayerExperts { count: 0, bytes_each: 0 },
        LayerExperts { count: 8, bytes_each: 6 * ALIGN - 32 },
    ];
    const DEMAND: Demand = Demand {
        sequence_bytes: 20 * ALIGN,
        scratch_bytes: 10 * ALIGN,
        staging_bytes: 15 * ALIGN,
        layers: &LAYERS,
        most_slots: usize::MAX,
    };

    #[test]
    fn every_size_is_refused_with_the_least_that_works_or_fits() {
        for available in (0..140 * ALIGN).step_by(100) {
            let Ok(layout) = DEMAND.lay_out(available).inspect_err(|&least| assert_eq!(least, 45 * ALIGN)) else {
                assert!(available < 45 * ALIGN);
                continue;
            };
            assert!(layout.bytes <= available && layout.slots.last().unwrap().bytes.end <= layout.bytes);
            assert!(layout.slots.windows(2).all(|pair| pair[0].bytes.end == pair[1].bytes.start));
            assert!(layout.slots.windows(2).all(|pair| pair[0].layer != pair[1].layer));
            assert_eq!(layout.permanent, available >= 110 * ALIGN);
        }
    }

    #[test]
    fn permanent_slots_lie_clear_of_both_ends() {
        let layout = DEMAND.lay_out(usize::MAX / 2).unwrap();
        assert_eq!((layout.bytes, layout.slots.len()), (110 * ALIGN, 16));
        assert_eq!((layout.slots[0].bytes.start, layout.slots[15].bytes.end), (20 * ALIGN, 100 * ALIGN));
    }

    #[test]
    fn an_unused_context_costs_no_slots() {
        assert_eq!(DEMAND.lay_out(80 * ALIGN).unwrap().slots.len(), 16);
        assert_eq!(Demand { most_slots: 3, ..DEMAND }.lay_out(80 * ALIGN).unwrap().slots.len(), 3);
    }
}
