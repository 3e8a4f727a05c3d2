//! Tasks that are best run by a certain helper, because their weights are in its own cache.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::pool::Apart;

/// For each helper, the numbers of its tasks that nobody has claimed. The pool orders all else.
#[derive(Default)]
pub struct Queues(Vec<Apart<AtomicU64>>);

fn tasks_in(word: u64) -> Range<usize> {
    word as u32 as usize..(word >> 32) as usize
}

impl Queues {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds the next helper's.
    pub fn push(&mut self, tasks: Range<usize>) {
        self.0.push(Apart(AtomicU64::new(tasks.start as u64 | (tasks.end as u64) << 32)));
    }

    /// A helper's own first task, or else the last of the longest queue. `None` once all are claimed.
    pub fn claim(&self, helper: Option<usize>) -> Option<usize> {
        let shorten = |queue: &Apart<AtomicU64>, change: fn(u64) -> u64| {
            queue.0.fetch_update(Relaxed, Relaxed, |word| (!tasks_in(word).is_empty()).then(|| change(word))).ok()
        };
        if let Some(word) = helper.and_then(|helper| shorten(&self.0[helper], |word| word + 1)) {
            return Some(tasks_in(word).start);
        }
        loop {
            let lengths = self.0.iter().map(|queue| (tasks_in(queue.0.load(Relaxed)).len(), queue));
            let (_, longest) = lengths.filter(|&(length, _)| length > 0).max_by_key(|&(length, _)| length)?;
            if let Some(word) = shorten(longest, |word| word - (1 << 32)) {
                return Some(tasks_in(word).end - 1);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn helpers_take_their_own_from_the_front_and_others_from_the_back() {
        let mut queues = Queues::default();
        [0..1, 1..1, 1..5].into_iter().for_each(|tasks| queues.push(tasks));
        let claims = [None, Some(0), Some(0), Some(2), Some(1), Some(2), None].map(|helper| queues.claim(helper));
        assert_eq!(claims, [Some(4), Some(0), Some(3), Some(1), Some(2), None, None]);
    }
}
