//! Which drafts a card should drop on their way through its layers: those that miss so many experts that they are likely
//! to be wrong, as the last drafts have shown.
//!
//! The limit is the one that would have saved most on those. A dropped draft is still judged by the token that is drawn
//! in its place. Where misses say nothing of that, each right one that is dropped raises the limit, until none is.

use std::ops::Range;

use esker_device::Screening;

/// Drafts that are remembered.
const MEMORY: usize = 256;

/// The rows that are no drafts are a mean over about so many.
const PLAIN_MEMORY: f32 = 32.0;

/// The misses that a draft has had by the time that it is dropped, as a share of the limit.
const PAID_SHARE: f32 = 0.2;

#[derive(Clone, Copy)]
struct Outcome {
    /// Any lower limit would have dropped it.
    limit: f32,
    miss_seconds: f32,
    /// Lost with it: its own if it was right, and those of the right drafts after it.
    tokens: u8,
    /// Counts the drafts, around `MEMORY`.
    turn: u16,
}

pub(super) struct Screen {
    /// By falling limit.
    outcomes: Vec<Outcome>,
    turn: u16,
    plain_miss_seconds: f32,
}

impl Screen {
    pub fn new() -> Self {
        Self { outcomes: Vec::with_capacity(MEMORY), turn: 0, plain_miss_seconds: 0.0 }
    }

    /// A run had these `rows`. So many of its drafts were `right`, and the next may be known to be wrong. Later ones fall
    /// with that, whatever they miss.
    pub fn record(&mut self, screening: &Screening, rows: Range<usize>, right: usize, is_next_wrong: bool) {
        let Screening { miss_seconds, least_seconds, .. } = *screening;
        if rows.len() == 1 || miss_seconds[rows.clone()].iter().all(|&seconds| seconds == 0.0) {
            return;
        }
        self.plain_miss_seconds += (miss_seconds[rows.start] - self.plain_miss_seconds) / PLAIN_MEMORY;
        let right = right.min(rows.len() - 1);
        for (index, row) in rows.skip(1).take(right + usize::from(is_next_wrong)).enumerate() {
            self.turn = (self.turn + 1) % MEMORY as u16;
            self.outcomes.retain(|outcome| outcome.turn != self.turn);
            let (tokens, is_wrong) = ((right - index) as u8, index == right);
            // A wrong draft that was dropped would have gone on to pass higher limits.
            let limit = if is_wrong && screening.has_dropped(row) { miss_seconds[row] } else { least_seconds[row] };
            let place = self.outcomes.partition_point(|outcome| outcome.limit > limit);
            self.outcomes.insert(place, Outcome { limit, miss_seconds: miss_seconds[row], tokens, turn: self.turn });
        }
    }

    /// `None` if dropping would have gained nothing. A step of one row takes `plain_seconds`.
    pub fn limit(&self, plain_seconds: f32) -> Option<f32> {
        // A lost token has the same misses in a step of its own, so it loses the rest of that step. Misses partly hide
        // behind the rest, which is why their time is not just taken off.
        let loss = plain_seconds * plain_seconds / (plain_seconds + self.plain_miss_seconds);
        let (mut sum, mut wrong, mut best) = (0.0, 0.0, (0.0, None));
        for pair in self.outcomes.windows(2) {
            match pair[0].tokens {
                0 => (sum, wrong) = (sum + pair[0].miss_seconds, wrong + 1.0),
                tokens => sum -= loss * f32::from(tokens),
            }
            let gain = sum - wrong * PAID_SHARE * pair[1].limit;
            if gain > best.0 && pair[0].limit > pair[1].limit {
                best = (gain, Some(pair[1].limit));
            }
        }
        best.1
    }
}

#[cfg(test)]
mod tests {
    use esker_quant::Random;

    use super::*;

    /// Four drafts in five are right. Their misses lie evenly within these bounds if they are, and if they are not. A
    /// step of one row takes 1. Returns the share of the right ones that is dropped, and that of the wrong ones.
    fn shares_dropped(screen: &mut Screen, bounds: [[f32; 2]; 2]) -> [f32; 2] {
        let (mut random, mut dropped, mut all) = (Random::new(1), [0.0; 2], [0.0; 2]);
        for turn in 0..2000 {
            let wrong = usize::from(random.uniform() < 0.2);
            let ([least, most], mut screening) = (bounds[wrong], Screening::default());
            let seconds = least + (most - least) * random.uniform();
            let passed = screen.limit(1.0).filter(|&limit| 0.8 * seconds > limit);
            screening.miss_seconds[..2].copy_from_slice(&[0.3, seconds]);
            screening.least_seconds[1] = passed.map_or(0.8 * seconds, |limit| (1.1 * limit).min(0.8 * seconds));
            screening.dropped = 2 * u32::from(passed.is_some());
            screen.record(&screening, 0..2, 1 - wrong, wrong == 1);
            if turn >= MEMORY {
                (dropped[wrong], all[wrong]) = (dropped[wrong] + f32::from(passed.is_some()), all[wrong] + 1.0);
            }
        }
        [dropped[0] / all[0], dropped[1] / all[1]]
    }

    #[test]
    fn drafts_are_dropped_only_while_their_misses_tell_the_wrong_ones() {
        let screen = &mut Screen::new();
        for _ in 0..2 {
            let [right, wrong] = shares_dropped(screen, [[0.1, 0.5], [0.45, 1.0]]);
            assert!(right < 0.04 && wrong > 0.85, "{right} {wrong}");
            let [right, _] = shares_dropped(screen, [[0.1, 0.5]; 2]);
            assert!(right < 0.01, "{right}");
        }
    }
}
