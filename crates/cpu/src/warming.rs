//! Experts that a card will probably leave to the cores, which idle helpers bring into the processor's caches.
//!
//! RAM is slower than a PC's cores and rests while the card works. So is another core's cache on many processors, and
//! each helper therefore fetches the rows that it will multiply. The lists are only hints: a prefetch never faults, so
//! a helper may follow one that is stale or half rewritten.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::simd::prefetch_bytes;

/// The newest lists, which are followed. The layer of any older one is running or over.
const LIVE_LISTS: usize = 2;

/// Two layers' worth fits the caches of a PC.
const LIST_BYTES: usize = 8 << 20;
const LIST_PLACES: usize = 8;

/// Helpers look for real work after each piece.
const PIECE_BYTES: usize = 1 << 10;

/// The rows and the bytes in each, of an expert's gate, up and down matrices.
pub type ExpertShape = [[usize; 2]; 3];

/// A helper's part of a matrix.
pub fn own_rows(rows: usize, helper: usize, helpers: usize) -> Range<usize> {
    rows * helper / helpers..rows * (helper + 1) / helpers
}

#[derive(Default)]
struct List {
    shape: [[AtomicUsize; 2]; 3],
    /// Addresses, and then zeros.
    experts: [AtomicUsize; LIST_PLACES],
}

#[derive(Default)]
#[repr(align(128))]
pub struct Expected {
    /// How many lists there have been.
    count: AtomicUsize,
    lists: [List; LIVE_LISTS],
}

impl Expected {
    /// Takes the place of the oldest list.
    pub fn add_list(&self, shape: ExpertShape, experts: &mut dyn Iterator<Item = &[u8]>) {
        let (number, mut bytes) = (self.count.load(Relaxed), 0);
        let list = &self.lists[number % LIVE_LISTS];
        list.shape.as_flattened().iter().zip(shape.as_flattened()).for_each(|(to, &size)| to.store(size, Relaxed));
        for address in &list.experts {
            let expert = experts.next().filter(|_| bytes < LIST_BYTES);
            address.store(expert.map_or(0, |expert| expert.as_ptr().addr()), Relaxed);
            bytes += expert.map_or(0, <[u8]>::len);
        }
        self.count.store(number + 1, Release);
    }

    pub fn contains(&self, expert: &[u8]) -> bool {
        self.lists.iter().flat_map(|list| &list.experts).any(|address| address.load(Relaxed) == expert.as_ptr().addr())
    }
}

/// How far one of several helpers has come.
pub struct Warmer {
    expected: Arc<Expected>,
    helper: usize,
    helpers: usize,
    list: usize,
    /// The next matrix of that list's experts.
    matrix: usize,
    /// The addresses that are left of the one before.
    left: Range<usize>,
}

impl Warmer {
    pub fn new(expected: Arc<Expected>, helper: usize, helpers: usize) -> Self {
        Self { expected, helper, helpers, list: 0, matrix: 0, left: 0..0 }
    }

    /// Fetches a piece, and says whether there was one.
    pub fn advance(&mut self) -> bool {
        self.next_piece()
            .inspect(|piece| prefetch_bytes(std::ptr::without_provenance::<u8>(piece.start), piece.len()))
            .is_some()
    }

    fn next_piece(&mut self) -> Option<Range<usize>> {
        let count = self.expected.count.load(Acquire);
        if self.list + LIVE_LISTS < count {
            (self.list, self.matrix, self.left) = (count - LIVE_LISTS, 0, 0..0);
        }
        while self.left.is_empty() && self.list < count {
            match self.own_addresses() {
                Some(addresses) => (self.matrix, self.left) = (self.matrix + 1, addresses),
                None => (self.list, self.matrix) = (self.list + 1, 0),
            }
        }
        let piece = self.left.start..self.left.start + self.left.len().min(PIECE_BYTES);
        self.left.start = piece.end;
        Some(piece).filter(|piece| !piece.is_empty())
    }

    fn own_addresses(&self) -> Option<Range<usize>> {
        let (List { shape, experts }, matrix) = (&self.expected.lists[self.list % LIVE_LISTS], self.matrix % 3);
        let expert = Some(experts.get(self.matrix / 3)?.load(Relaxed)).filter(|&address| address != 0)?;
        let shape = shape.each_ref().map(|sizes| sizes.each_ref().map(|size| size.load(Relaxed)));
        let start = expert + shape[..matrix].iter().map(|[rows, row_bytes]| rows * row_bytes).sum::<usize>();
        let [rows, row_bytes] = shape[matrix];
        let own = own_rows(rows, self.helper, self.helpers);
        Some(start + own.start * row_bytes..start + own.end * row_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The bytes of `memory` that these of three helpers fetch, as starts and lengths.
    fn fetched(expected: &Arc<Expected>, memory: &[u8], helpers: Range<usize>) -> Vec<[usize; 2]> {
        let warmers = helpers.map(|helper| Warmer::new(expected.clone(), helper, 3));
        let mut pieces: Vec<_> = warmers.flat_map(|mut it| std::iter::from_fn(move || it.next_piece())).collect();
        pieces.sort_unstable_by_key(|piece| piece.start);
        let runs = pieces.chunk_by(|before, after| before.end == after.start);
        runs.map(|run| [run[0].start - memory.as_ptr().addr(), run.iter().map(Range::len).sum()]).collect()
    }

    #[test]
    fn the_helpers_fetch_each_byte_of_the_last_two_lists_once_and_each_its_own_rows() {
        let (expected, memory) = (Arc::new(Expected::default()), vec![0; 1 << 20]);
        for starts in [&[0][..], &[100_000, 200_000], &[300_000]] {
            let experts = &mut starts.iter().map(|&start| &memory[start..][..29_500]);
            expected.add_list([[10, 1000], [10, 1500], [30, 150]], experts);
        }
        assert_eq!(fetched(&expected, &memory, 0..3), [100_000, 200_000, 300_000].map(|start| [start, 29_500]));
        assert_eq!(fetched(&expected, &memory, 1..2)[..3], [[103_000, 3000], [114_500, 4500], [126_500, 1500]]);
        assert_eq!([0, 100_000, 300_000].map(|start| expected.contains(&memory[start..])), [false, true, true]);
    }

    #[test]
    fn a_list_is_cut_where_it_would_outgrow_the_caches() {
        let (expected, memory) = (Arc::new(Expected::default()), vec![0; 2 * LIST_BYTES]);
        expected.add_list([512, 512, 1024].map(|rows| [rows, LIST_BYTES >> 13]), &mut memory.chunks(LIST_BYTES / 4));
        assert_eq!(fetched(&expected, &memory, 0..3), [[0, LIST_BYTES]]);
    }
}
