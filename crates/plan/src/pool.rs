//! The layout of a card's one pool of memory.
//!
//! ```text
//! sequences' pages and states →   | expert slots, layer after layer in turn |   ← prompt scratch
//! ```
//!
//! Both ends grow over the slots when they must, so neither costs the cache anything until it is used. Anchored slots lie
//! where neither can reach.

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
    /// So many of each layer's experts have no copy in RAM, even if the others need one.
    pub anchored: usize,
}

#[derive(Clone, Debug)]
pub struct Layout {
    pub bytes: usize,
    /// By rising address.
    pub slots: Vec<Slot>,
    /// Whether every expert has a slot that neither end can reach, so that none needs a copy in RAM.
    pub permanent: bool,
    /// Otherwise, the slots of which that holds.
    pub anchored: Range<usize>,
}

impl Layout {
    /// The pool that lets `bytes` be borrowed from its high end while the sequences have all of theirs.
    pub fn bytes_to_lend(&self, sequence_bytes: usize, bytes: usize) -> usize {
        let kept = if self.permanent { &self.slots } else { &self.slots[self.anchored.clone()] };
        let kept = kept.last().map_or(sequence_bytes, |slot| slot.bytes.end);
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
        let anchored = if permanent { 0 } else { self.layers.iter().map(|it| it.count.min(self.anchored)).sum() };
        let (anchored, others) = sizes.split_at(anchored);
        let floor = if anchored.is_empty() { self.sequence_bytes } else { self.sequence_bytes.next_multiple_of(ALIGN) };
        let least = floor + anchored.iter().map(|(_, bytes)| bytes).sum::<usize>() + scratch_bytes;
        if least > available {
            return Err(if all_have_slots { least.min(ends + slot_bytes) } else { least });
        }
        let bytes = available.min(floor + slot_bytes + scratch_bytes);
        let start = bytes.saturating_sub(slot_bytes + scratch_bytes);
        let middle = if anchored.is_empty() { start } else { floor };
        let mut slots = Vec::from_iter(in_a_row(start, others, middle));
        let first = slots.len();
        slots.extend(in_a_row(middle, &[anchored, &others[first..]].concat(), bytes));
        Ok(Layout { bytes, slots, permanent, anchored: first..first + anchored.len() })
    }
}

/// Slots of these layers and sizes from `start` on, as far as they end by `limit`.
fn in_a_row(start: usize, sizes: &[(usize, usize)], limit: usize) -> impl Iterator<Item = Slot> {
    let slots = sizes.iter().scan(start, |end, &(layer, size)| {
        *end += size;
        Some(Slot { layer, bytes: *end - size..*end })
    });
    slots.take_while(move |slot| slot.bytes.end <= limit)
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
        anchored: 0,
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
    fn anchored_slots_lie_clear_of_both_ends_and_of_what_is_lent() {
        for (sequence_bytes, most_slots) in [(20 * ALIGN, usize::MAX), (20 * ALIGN - 9, usize::MAX), (20 * ALIGN, 7)] {
            let demand = Demand { anchored: 3, sequence_bytes, most_slots, ..DEMAND };
            assert_eq!(demand.lay_out(75 * ALIGN - 1).unwrap_err(), 75 * ALIGN);
            for layout in (75..110).map(|units| demand.lay_out(units * ALIGN).unwrap()) {
                let own = &layout.slots[layout.anchored.clone()];
                assert!(own.iter().map(|slot| slot.layer).eq([0, 2, 0, 2, 0, 2]));
                assert!(own[0].bytes.start >= sequence_bytes && own[5].bytes.end + 25 * ALIGN <= layout.bytes);
                assert!(layout.slots.is_sorted_by(|a, b| a.bytes.end <= b.bytes.start));
                assert!(layout.slots.len() > 6 && layout.slots.last().unwrap().bytes.end <= layout.bytes);
                assert_eq!(layout.bytes_to_lend(sequence_bytes, 99 * ALIGN), 149 * ALIGN);
            }
        }
        assert!(Demand { anchored: 3, ..DEMAND }.lay_out(110 * ALIGN).unwrap().anchored.is_empty());
    }

    #[test]
    fn an_unused_context_costs_no_slots() {
        assert_eq!(DEMAND.lay_out(80 * ALIGN).unwrap().slots.len(), 16);
        assert_eq!(Demand { most_slots: 3, ..DEMAND }.lay_out(80 * ALIGN).unwrap().slots.len(), 3);
    }
}
