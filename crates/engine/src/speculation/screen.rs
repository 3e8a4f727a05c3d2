//! Which drafts a card should drop after its first layers: those whose missed experts cost more than they may gain.
//!
//! The limit is the one that would have saved most on the last drafts. A dropped draft is still judged by the token that
//! is drawn in its place, so a limit that is too low corrects itself.

use esker_device::SCREENED_SHARE;

/// Drafts that are remembered.
const MEMORY: usize = 256;

/// The rows that are no drafts are a mean over about so many.
const PLAIN_MEMORY: f32 = 32.0;

#[derive(Clone, Copy)]
struct Outcome {
    miss_seconds: f32,
    /// That would have been lost with it: its own, and those of the right drafts after it.
    tokens: u8,
    /// Counts the drafts, around `MEMORY`.
    turn: u16,
}

pub(super) struct Screen {
    /// The dearest first.
    outcomes: Vec<Outcome>,
    turn: u16,
    plain_miss_seconds: f32,
}

impl Screen {
    pub fn new() -> Self {
        Self { outcomes: Vec::with_capacity(MEMORY), turn: 0, plain_miss_seconds: 0.0 }
    }

    /// A run's rows, of whose drafts the first so many were `right`.
    pub fn record(&mut self, miss_seconds: &[f32], right: usize) {
        let [plain, drafts @ ..] = miss_seconds else { return };
        if drafts.is_empty() || self.outcomes.is_empty() && drafts.iter().all(|&seconds| seconds == 0.0) {
            return;
        }
        self.plain_miss_seconds += (plain - self.plain_miss_seconds) / PLAIN_MEMORY;
        for (index, &miss_seconds) in drafts.iter().enumerate() {
            self.turn = (self.turn + 1) % MEMORY as u16;
            self.outcomes.retain(|outcome| outcome.turn != self.turn);
            let (tokens, turn) = (right.min(drafts.len()).saturating_sub(index) as u8, self.turn);
            let place = self.outcomes.partition_point(|outcome| outcome.miss_seconds > miss_seconds);
            self.outcomes.insert(place, Outcome { miss_seconds, tokens, turn });
        }
    }

    /// `None` if dropping would have gained nothing. A step of one row takes `plain_seconds`.
    pub fn limit(&self, plain_seconds: f32) -> Option<f32> {
        // A lost token has the same misses in a step of its own, so it loses the rest of that step. Misses partly hide
        // behind the rest, which is why their time is not just taken off.
        let loss = plain_seconds * plain_seconds / (plain_seconds + self.plain_miss_seconds);
        let (mut gain, mut best) = (0.0, (0.0, None));
        for pair in self.outcomes.windows(2) {
            let Outcome { miss_seconds, tokens, .. } = pair[0];
            gain += if tokens == 0 { (1.0 - SCREENED_SHARE) * miss_seconds } else { -loss * f32::from(tokens) };
            if gain > best.0 && miss_seconds > pair[1].miss_seconds {
                best = (gain, Some(miss_seconds.midpoint(pair[1].miss_seconds)));
            }
        }
        best.1
    }
}

#[cfg(test)]
mod tests {
    use esker_quant::Random;

    use super::*;

    /// Drafts that are right so often, and whose misses lie evenly within these bounds if right and if wrong. A step of
    /// one row takes 1, and has no misses.
    fn limit_after((screen, random): &mut (Screen, Random), chance: f32, bounds: [[f32; 2]; 2]) -> Option<f32> {
        for _ in 0..MEMORY {
            let is_right = random.uniform() < chance;
            let [least, most] = bounds[usize::from(!is_right)];
            screen.record(&[0.0, least + (most - least) * random.uniform()], is_right.into());
        }
        screen.limit(1.0)
    }

    #[test]
    fn drafts_are_dropped_only_where_that_would_have_paid() {
        let screen = &mut (Screen::new(), Random::new(1));
        let apart = limit_after(screen, 0.8, [[0.0, 0.5], [0.7, 2.0]]).unwrap();
        assert!((0.5..0.7).contains(&apart), "{apart}");
        assert_eq!(limit_after(screen, 0.9, [[0.0, 0.5]; 2]).filter(|&limit| limit < 0.48), None);
        // With even chances, dropping a draft with misses of s gains 5 s / 12 − 1 / 2, which is nothing at s = 1.2.
        let gain = |limit: f32| 5.0 / 24.0 * (16.0 - limit * limit) - 0.5 * (4.0 - limit);
        let alike = [(); 8].map(|()| limit_after(screen, 0.5, [[0.0, 4.0]; 2]).unwrap());
        assert!(alike.map(gain).iter().sum::<f32>() > 8.0 * 0.9 * gain(1.2), "{alike:?}");
        assert_eq!(limit_after(screen, 0.5, [[0.0; 2]; 2]), None);
    }
}
