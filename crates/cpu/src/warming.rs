//! Experts that a card will probably leave to the cores, which idle workers bring into the processor's caches.
//!
//! RAM is slower than a PC's cores and rests while the card works. The lists are only hints: a prefetch never faults,
//! so a worker may follow one that is stale or half rewritten.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::simd::prefetch_bytes;

/// The newest lists, which are followed. The layer of any older one is running or over.
const LIVE_LISTS: usize = 2;

/// Two layers' worth fits the last cache of a PC.
const LIST_BYTES: usize = 8 << 20;
const LIST_PLACES: usize = 8;

/// Workers take stripes of each expert in turn, and look for real work after each piece.
const STRIPE_BYTES: usize = 16 << 10;
const PIECE_BYTES: usize = 1 << 10;

#[derive(Default)]
#[repr(align(128))]
pub struct Expected {
    /// How many lists there have been.
    count: AtomicUsize,
    /// Addresses and lengths. Unused places have a length of 0.
    lists: [[[AtomicUsize; 2]; LIST_PLACES]; LIVE_LISTS],
}

impl Expected {
    /// Takes the place of the oldest list.
    pub fn add_list(&self, experts: &mut dyn Iterator<Item = &[u8]>) {
        let (number, mut bytes) = (self.count.load(Relaxed), 0);
        for [address, length] in &self.lists[number % LIVE_LISTS] {
            let expert = experts.next().filter(|_| bytes < LIST_BYTES).unwrap_or_default();
            address.store(expert.as_ptr().addr(), Relaxed);
            length.store(expert.len(), Relaxed);
            bytes += expert.len();
        }
        self.count.store(number + 1, Release);
    }
}

/// How far one of several workers has come.
pub struct Warmer {
    expected: Arc<Expected>,
    worker: usize,
    workers: usize,
    list: usize,
    place: usize,
    /// Of its own stripes of that expert.
    done_bytes: usize,
}

impl Warmer {
    pub fn new(expected: Arc<Expected>, worker: usize, workers: usize) -> Self {
        Self { expected, worker, workers, list: 0, place: 0, done_bytes: 0 }
    }

    /// Fetches a piece, and says whether there was one.
    pub fn advance(&mut self) -> bool {
        self.next_piece()
            .inspect(|&(at, bytes)| prefetch_bytes(std::ptr::without_provenance::<u8>(at), bytes))
            .is_some()
    }

    fn next_piece(&mut self) -> Option<(usize, usize)> {
        let count = self.expected.count.load(Acquire);
        if self.list + LIVE_LISTS < count {
            (self.list, self.place, self.done_bytes) = (count - LIVE_LISTS, 0, 0);
        }
        while self.list < count {
            let Some([address, length]) = self.expected.lists[self.list % LIVE_LISTS].get(self.place) else {
                (self.list, self.place) = (self.list + 1, 0);
                continue;
            };
            let stripe = self.done_bytes / STRIPE_BYTES * self.workers + self.worker;
            let (start, length) = (stripe * STRIPE_BYTES + self.done_bytes % STRIPE_BYTES, length.load(Relaxed));
            if start < length {
                self.done_bytes += PIECE_BYTES;
                return Some((address.load(Relaxed).wrapping_add(start), PIECE_BYTES.min(length - start)));
            }
            (self.place, self.done_bytes) = (self.place + 1, 0);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The bytes of `memory` that three workers fetch, as ranges.
    fn fetched(expected: &Arc<Expected>, memory: &[u8]) -> Vec<[usize; 2]> {
        let warmers = (0..3).map(|worker| Warmer::new(expected.clone(), worker, 3));
        let mut pieces: Vec<_> = warmers.flat_map(|mut it| std::iter::from_fn(move || it.next_piece())).collect();
        pieces.sort_unstable();
        let runs = pieces.chunk_by(|before, after| before.0 + before.1 == after.0);
        runs.map(|run| [run[0].0 - memory.as_ptr().addr(), run.iter().map(|piece| piece.1).sum()]).collect()
    }

    #[test]
    fn the_workers_fetch_each_byte_of_the_last_two_lists_once() {
        let (expected, memory) = (Arc::new(Expected::default()), vec![0; 1 << 20]);
        for list in [&[[0, 5000]][..], &[[10_000, 100_001], [200_000, 7]], &[[300_000, 49_152]]] {
            expected.add_list(&mut list.iter().map(|&[start, length]| &memory[start..][..length]));
        }
        assert_eq!(fetched(&expected, &memory), [[10_000, 100_001], [200_000, 7], [300_000, 49_152]]);
    }

    #[test]
    fn a_list_is_cut_where_it_would_outgrow_the_caches() {
        let (expected, memory) = (Arc::new(Expected::default()), vec![0; 2 * LIST_BYTES]);
        expected.add_list(&mut memory.chunks(LIST_BYTES / 4));
        assert_eq!(fetched(&expected, &memory), [[0, LIST_BYTES]]);
    }
}
