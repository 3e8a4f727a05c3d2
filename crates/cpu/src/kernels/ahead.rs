//! Scattered bytes that will be wanted next. A core waits for only a few lines at once and stalls if asked for more, so
//! their prefetches are spread evenly over the arithmetic on the bytes before.

use std::array::from_fn;

use crate::simd::{CACHE_LINE, prefetch};

/// The most lines that are fetched: a tile of keys and values at a head size of 256, however they are aligned.
const LINES: usize = 1024;
/// Lines are listed so many at a time, and a row overwrites the surplus of the one before.
const GROUP: usize = 8;

const PAGE_BYTES: usize = 4096;

/// Of a line, in which `Fetcher` counts.
const PARTS: usize = 256;

pub struct Ahead {
    lines: [*const u8; LINES + GROUP],
    count: usize,
}

pub struct Fetcher<'a> {
    ahead: &'a Ahead,
    done: usize,
    each_step: usize,
}

impl Ahead {
    pub fn new() -> Self {
        Self { lines: [std::ptr::null(); _], count: 0 }
    }

    /// Takes the place of the last list. Its pages are asked for at once, since a core can look several up together.
    pub fn list(&mut self, rows: &[&[u8]]) {
        self.count = 0;
        let same_page = |a: &&[u8], b: &&[u8]| a.as_ptr().addr() / PAGE_BYTES == b.as_ptr().addr() / PAGE_BYTES;
        rows.chunk_by(same_page).for_each(|rows| prefetch(rows[0].as_ptr()));
        for row in rows {
            let count = row.len().div_ceil(CACHE_LINE).min(LINES - self.count);
            for first in (0..count).step_by(GROUP) {
                let lines: [_; GROUP] = from_fn(|line| row.as_ptr().wrapping_add((first + line) * CACHE_LINE));
                self.lines[self.count + first..][..GROUP].copy_from_slice(&lines);
            }
            self.count += count;
        }
    }

    /// For about so many calls of `step`, each of which fetches a line at most.
    pub fn in_steps(&self, steps: usize) -> Fetcher<'_> {
        Fetcher { ahead: self, done: 0, each_step: (PARTS * self.count / steps.max(1)).min(PARTS) }
    }
}

impl Fetcher<'_> {
    /// Beyond the list it fetches what an earlier one has left, which does no harm.
    #[inline(always)]
    pub fn step(&mut self) {
        prefetch(self.ahead.lines[self.done / PARTS % LINES]);
        self.done += self.each_step;
    }

    /// Fetches the lines that are left.
    pub fn finish(&self) {
        self.ahead.lines[..self.ahead.count].iter().skip(self.done / PARTS).for_each(|&line| prefetch(line));
    }
}
