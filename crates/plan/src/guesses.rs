//! What a guess at a later layer's experts is worth, and how many of them the link should bring.

use crate::share::{MOST_USED, MissCosts};

/// A layer guesses at the one so many after it. One would be right a little more often, but leaves the link idle after
/// layers with few misses and too little time for those with many.
pub const DISTANCE: usize = 2;

/// So many more experts are guessed at than a row uses. Most of those that a guess misses are among them.
const RUNNERS_UP: usize = 4;
pub const MOST_RANKS: usize = MOST_USED + RUNNERS_UP;

pub fn guessed_ranks(experts: usize, used: usize) -> usize {
    experts.min(used + RUNNERS_UP)
}

/// Idle cores cost nothing, but what they read crowds RAM and their caches.
const LEAST_CHANCE_FOR_CORES: f64 = 1.0 / 16.0;

/// From a guess to the start of its copy. Fitted in simulation, together with `QUEUE_WEIGHT`.
const DELAY_SECONDS: f64 = 10e-6;

/// The link's time counts so many times. A copy holds up those of later layers too, and the card's other experts wait
/// for a late one, though not for the cores. In simulation, anything from 1.35 to 1.7 does as well.
const QUEUE_WEIGHT: f64 = 1.5;

/// Assumed until a model has shown its own.
pub(crate) const USUAL_CHANCE: f64 = 0.8;

/// The guesses of one rank, and the copies, that are remembered.
const GUESSES: f64 = 256.0;
const COPIES: f64 = 64.0;

/// After about so many steps without a copy, late ones are forgiven.
const FORGIVING_STEPS: f64 = 4096.0;

/// How often a copy on a guess has lately spared a miss.
#[derive(Clone, Copy, Debug)]
pub struct Trust {
    /// By the guess's rank in its row: that the expert is used.
    right: [f64; MOST_RANKS],
    /// That its copy arrives when it should. Some drivers hold it back until the step is over.
    punctual: f64,
}

impl Trust {
    /// For rows that use so many experts.
    pub fn new(used: usize) -> Self {
        let right = std::array::from_fn(|rank| if rank < used { USUAL_CHANCE } else { 1.0 - USUAL_CHANCE });
        Self { right, punctual: 1.0 }
    }

    /// `None` for a guess that is wrong more often than right: the link has better uses.
    pub fn chance(&self, rank: usize) -> Option<f64> {
        Some(self.right[rank] * self.punctual).filter(|&chance| chance > 0.5)
    }

    pub fn is_worth_preparing(&self, rank: usize) -> bool {
        self.right[rank] > LEAST_CHANCE_FOR_CORES
    }

    pub fn observe_guess(&mut self, rank: usize, was_right: bool) {
        self.right[rank] += (f64::from(was_right) - self.right[rank]) / GUESSES;
    }

    /// Of the copies that a step has used, so many arrived, and so many were given up.
    pub fn observe_step(&mut self, arrived: u32, overdue: u32) {
        let (arrived, all) = (f64::from(arrived), f64::from(arrived + overdue));
        self.punctual = (COPIES * self.punctual + arrived) / (COPIES + all);
        self.punctual += (1.0 - self.punctual) / FORGIVING_STEPS;
    }

    /// The mean chance of a row's `used` guesses.
    pub fn mean(&self, used: usize) -> f64 {
        (0..used).filter_map(|rank| self.chance(rank)).sum::<f64>() / used as f64
    }
}

/// The costs in a layer that guesses with this mean `chance`. Reading one of its own misses over the link
/// takes the place of a copy, and so gains only where that would have been wrong.
pub fn crowded(costs: MissCosts, chance: f64) -> MissCosts {
    MissCosts { link_read: costs.link_read / (1.0 - chance).max(0.01), ..costs }
}

/// How many guessed experts to copy, so that their layer waits least. It is expected to have so many `misses`, which
/// are `due` in so many seconds, and the link is `busy` for so many. `chances` are those of the experts that can be
/// copied, in their order.
pub fn copies(costs: &MissCosts, misses: usize, chances: impl Iterator<Item = f64>, [busy, due]: [f64; 2]) -> usize {
    let whole = |misses: usize| costs.decode_seconds(misses, costs.decode_link_share(misses));
    let seconds = |misses: f64| {
        let fewer = whole(misses as usize);
        fewer + misses.fract() * (whole(misses as usize + 1) - fewer)
    };
    let (mut left, mut least, mut copies) = (misses as f64, whole(misses), 0);
    for chance in chances {
        left -= chance;
        let wait = seconds(left).max(DELAY_SECONDS + QUEUE_WEIGHT * (busy + (copies + 1) as f64 * costs.link) - due);
        if wait >= least {
            break;
        }
        (least, copies) = (wait, copies + 1);
    }
    copies
}

#[cfg(test)]
mod tests {
    use super::*;

    const COSTS: MissCosts = MissCosts {
        link: 100e-6,
        link_read: 100e-6,
        core_start: 10e-6,
        core_first_use: 50e-6,
        core_further_use: 10e-6,
        staging: 70e-6,
        link_fraction: None,
    };

    #[test]
    fn the_link_brings_what_arrives_before_the_cores_would_be_done() {
        let within = |us: [f64; 2]| copies(&crowded(COSTS, 0.9), 4, [0.9; 4].into_iter(), us.map(|us| us * 1e-6));
        assert_eq!([-60.0, 50.0, 200.0, 400.0, 600.0].map(|due| within([0.0, due])), [0, 1, 2, 3, 4]);
        assert_eq!([100.0, 200.0].map(|busy| within([busy, 600.0])), [3, 2]);
        assert_eq!(copies(&COSTS, 4, [0.9].into_iter(), [0.0, 1.0]), 1);
    }

    #[test]
    fn good_guesses_leave_a_layers_own_misses_to_the_cores() {
        assert_eq!([0.0, 0.5, 0.9].map(|chance| crowded(COSTS, chance).decode_link_share(6)), [2, 1, 0]);
    }

    #[test]
    fn wrong_ranks_and_late_copies_lose_their_trust_and_late_ones_regain_it() {
        let mut trust = Trust::new(2);
        assert!(trust.chance(1).is_some() && trust.chance(2).is_none() && trust.is_worth_preparing(2));
        for guess in 0..1000 {
            trust.observe_guess(0, true);
            trust.observe_guess(2, false);
            trust.observe_guess(1, guess % 3 == 0);
        }
        assert!(trust.chance(0).unwrap() > 0.99 && trust.chance(1).is_none());
        assert!(trust.is_worth_preparing(1) && !trust.is_worth_preparing(2));
        assert!((trust.mean(2) - 0.5).abs() < 0.01);
        trust.observe_step(0, 100);
        assert_eq!(trust.chance(0), None);
        (0..1000).for_each(|_| trust.observe_step(0, 0));
        assert!(trust.chance(0).is_some());
    }
}
