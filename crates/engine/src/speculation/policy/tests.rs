//! The policy on simulated machines.

use esker_quant::Random;

use super::*;

/// A machine on which a step of n > 1 rows costs 1 + `several` + (n − 1) `row`, give or take 30%. The first two of
/// each size take far longer.
#[derive(Clone, Copy)]
struct Machine {
    several: f64,
    row: f64,
    round: f64,
}

const CARD: Machine = Machine { several: 0.0, row: 0.1, round: 0.12 };
const STEEP_CARD: Machine = Machine { several: 0.45, row: 0.06, round: 0.12 };
const CORES: Machine = Machine { several: 0.0, row: 0.55, round: 0.2 };

const MISSING: Machine = Machine { several: 0.0, row: 1.0, round: 0.08 };

impl Machine {
    fn cost(self, drafts: usize) -> f64 {
        1.0 + self.several * drafts.min(1) as f64 + self.row * drafts as f64
    }

    /// Tokens for each plain step's time, with a draft layer that is right this often and always sure of itself.
    fn speed(self, policy: &mut Policy, accept: f64, level: f64, random: &mut Random) -> f64 {
        let (mut tokens, mut time, mut visits) = (0, 0.0, [0; DECODE_ROWS]);
        for _ in 0..1500 {
            let mut windows = [Window { most: MAX_DRAFTS, is_open: true, ..Window::new() }];
            policy.begin_step();
            while policy.wants_round(&windows) {
                let kind = Kind::Guessed { chained: !windows[0].drafts.is_empty(), confidence: 1.0 };
                windows[0].push(1, kind, &policy.acceptance);
                policy.costs.record_round(level * self.round);
                time += self.round;
            }
            let checked = policy.allot(&windows)[0];
            let mut drawn: Vec<u32> = (0..=checked).map(|_| (f64::from(random.uniform()) < accept).into()).collect();
            drawn.truncate(drawn.iter().position(|&token| token == 0).unwrap_or(checked) + 1);
            visits[checked] += 1;
            let cost = self.cost(checked);
            let cold = if visits[checked] <= 2 && !policy.costs.has_timed(1 + checked) { 6.0 } else { 1.0 };
            policy.costs.record_step(1 + checked, level * cold * cost * f64::from(0.7 + 0.6 * random.uniform()));
            policy.record(&windows[0], &drawn, None);
            (tokens, time) = (tokens + drawn.len(), time + cost);
        }
        tokens as f64 / time
    }

    fn best_speed(self, accept: f64) -> f64 {
        let tokens = |drafts: i32| (0..=drafts).map(|depth| accept.powi(depth)).sum::<f64>();
        (0..16)
            .map(|drafts| tokens(drafts) / (self.cost(drafts as usize) + f64::from(drafts) * self.round))
            .fold(0.0, f64::max)
    }
}

#[test]
fn it_comes_near_the_best_fixed_length_as_the_text_and_the_pace_change() {
    for (seed, machine) in [(1, CARD), (2, STEEP_CARD), (3, CORES)] {
        let (mut policy, mut random) = (Policy::new(Speculation::default()), Random::new(seed));
        for (accept, level) in [(0.7, 0.002), (0.0, 0.004), (0.95, 0.003), (0.4, 0.002)] {
            let share = machine.speed(&mut policy, accept, level, &mut random) / machine.best_speed(accept);
            println!("seed {seed}, acceptance {accept}: {share:.3} of the best");
            assert!(share > 0.88, "seed {seed}, acceptance {accept}: {share}");
        }
    }
}

/// One step with a draft layer like the stand-ins': 70% of its drafts stand, and it is unsure of half of the others. A
/// guess takes `round`, and `cost` gets the drafts that are checked and those that stand. It gives the time that counts,
/// and that which the policy sees. Returns the tokens and the time.
fn step(
    policy: &mut Policy,
    random: &mut Random,
    round: f64,
    cost: impl FnOnce(f64, f64, &mut Random) -> [f64; 2],
) -> [f64; 2] {
    let (mut windows, mut drawn) = ([Window { most: MAX_DRAFTS, is_open: true, ..Window::new() }], Vec::new());
    policy.begin_step();
    while policy.wants_round(&windows) {
        let (luck, chained) = (random.uniform(), !drawn.is_empty());
        let confidence = if (0.7..0.85).contains(&luck) { 0.1 } else { 1.0 };
        drawn.push(u32::from(luck < 0.7));
        windows[0].push(1, Kind::Guessed { chained, confidence }, &policy.acceptance);
        policy.costs.record_round(round);
    }
    let (drafting, checked) = (round * drawn.len() as f64, policy.allot(&windows)[0]);
    let stood = drawn.iter().take(checked).take_while(|&&token| token == 1).count();
    drawn.resize(stood + 1, 0);
    let [counted, seen] = cost(checked as f64, stood as f64, random);
    policy.costs.record_step(1 + checked, seen);
    policy.record(&windows[0], &drawn, None);
    [drawn.len() as f64, drafting + counted]
}

/// A factor within this share of 1.
fn noise(random: &mut Random, share: f64) -> f64 {
    1.0 + share * f64::from(2.0 * random.uniform() - 1.0)
}

/// As on a card that lacks experts: a wrong draft's row misses far more of them, and the pace follows the topic.
/// Returns the speed against plain steps'.
fn speed_with_misses(seed: u64) -> f64 {
    let (mut policy, mut random) = (Policy::new(Speculation::default()), Random::new(seed));
    let (mut tokens, mut time, mut pace) = (0.0, 0.0, 1.0);
    for _ in 0..1000 {
        let [more, longer] = step(&mut policy, &mut random, 0.08, |checked, stood, random| {
            let cost = 1.0 + 0.4 * stood + 1.0 * (checked - stood);
            pace = 0.98 * (pace - 1.0) + noise(random, 0.03);
            [cost, pace * cost * noise(random, 0.3)]
        });
        (tokens, time) = (tokens + more, time + longer);
    }
    tokens / time
}

#[test]
fn a_small_gain_is_not_lost_in_the_noise_of_misses() {
    let speeds = Vec::from_iter((0..40).map(speed_with_misses));
    let (mean, least) = (speeds.iter().sum::<f64>() / 40.0, speeds.iter().copied().fold(2.0, f64::min));
    println!("mean {mean:.3}, least {least:.3}");
    assert!(mean > 1.09 && least > 1.0, "{speeds:.2?}");
}

/// About Qwen3.6 on an H200 under 12,000 MiB, in milliseconds, where wrong drafts are mostly dropped. Each reply of 100
/// steps starts cold.
fn speed_with_dropping(seed: u64) -> f64 {
    let (mut policy, mut random) = (Policy::new(Speculation::default()), Random::new(seed));
    let (mut plain_time, mut time, mut topic) = (0.0, 0.0, 0.0);
    for number in 0..300 {
        topic = 0.7 * topic + noise(&mut random, 0.3) - 1.0;
        let misses = 1.0 + topic + 0.8 * 0.8f64.powi(number % 100);
        let [tokens, longer] = step(&mut policy, &mut random, 0.2, |checked, stood, random| {
            let wrong = (checked > stood).then(|| if random.uniform() < 0.1 { 1.6 } else { 0.3 });
            let cost = 1.35 + 0.2 * checked + misses * (0.64 + 0.7 * stood) + wrong.unwrap_or(0.0);
            [cost, cost * noise(random, 0.1)]
        });
        (plain_time, time) = (plain_time + tokens * (1.35 + 0.64 * misses), time + longer);
    }
    plain_time / time
}

#[test]
fn chains_of_sure_drafts_are_found_within_a_few_replies() {
    let speeds = Vec::from_iter((0..20).map(speed_with_dropping));
    assert!(speeds.iter().sum::<f64>() > 20.0 * 1.175, "{speeds:.2?}");
}

#[test]
fn where_steps_are_steady_a_size_that_costs_more_is_soon_left_alone() {
    let (mut policy, mut random, mut dear) = (Policy::new(Speculation::default()), Random::new(1), 0);
    for number in 0..1000 {
        step(&mut policy, &mut random, 0.09, |checked, _, random| {
            dear += usize::from(checked > 3.0 && number > 130);
            [0.0, (1.0 + 0.11 * checked + if checked > 3.0 { 0.3 } else { 0.0 }) * noise(random, 0.01)]
        });
    }
    assert!(dear < 20, "{dear}");
}

#[test]
fn drafts_that_were_far_too_dear_cost_little_and_come_back_once_they_are_cheap() {
    let (mut policy, mut random) = (Policy::new(Speculation::default()), Random::new(1));
    let while_dear = Machine { row: 4.0, ..CARD }.speed(&mut policy, 0.9, 0.002, &mut random);
    let afterwards = [(); 6].map(|()| CARD.speed(&mut policy, 0.9, 0.002, &mut random));
    assert!(while_dear > 0.95 && afterwards[5] > 0.9 * CARD.best_speed(0.9), "{while_dear}, {afterwards:?}");
}

#[test]
fn drafts_that_never_stand_cost_next_to_nothing() {
    for machine in [CARD, STEEP_CARD, CORES, MISSING] {
        let speed = machine.speed(&mut Policy::new(Speculation::default()), 0.0, 0.002, &mut Random::new(5));
        assert!(speed > 0.985, "{speed}");
    }
}
