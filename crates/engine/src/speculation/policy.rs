//! How many drafts to make and to check: as many as give the most tokens a second, by measured acceptance and cost.

use esker_device::DECODE_ROWS;

use super::acceptance::{Acceptance, Kind};
use super::costs::Costs;
use crate::{MAX_DRAFTS, Speculation};

/// In one step of so many the draft layer guesses once more than seems best, so that no acceptance goes stale. The
/// token that is drawn judges that draft, even if no row checks it.
const PROBE_EVERY: u32 = 64;

/// The gain that drafts have brought is a mean over about so many steps.
const GAIN_STEPS: f64 = 32.0;

#[derive(Clone, Copy)]
pub(super) struct Draft {
    pub token: u32,
    pub kind: Kind,
    /// That it stands, and all before it.
    pub survival: f64,
}

/// One reply's drafts in a step.
pub(super) struct Window {
    /// Its place among the running sequences.
    pub sequence: usize,
    pub drafts: Vec<Draft>,
    pub most: usize,
    /// Whether the draft layer may add to it.
    pub is_open: bool,
    /// A first draft that was passed over. The token that is drawn judges it all the same.
    pub unused: Option<Draft>,
    /// The first draft that a device dropped. It gains nothing, even if it was right.
    pub dropped: Option<usize>,
}

impl Window {
    pub fn new() -> Self {
        let drafts = Vec::with_capacity(MAX_DRAFTS);
        Self { sequence: 0, drafts, most: 0, is_open: false, unused: None, dropped: None }
    }

    pub fn push(&mut self, token: u32, kind: Kind, acceptance: &Acceptance) {
        let before = self.drafts.last().map_or(1.0, |draft| draft.survival);
        self.drafts.push(Draft { token, kind, survival: before * acceptance.chance(kind) });
    }

    /// Of draft number `index`, if there would be one after so many more `rounds` of the draft layer.
    fn survival(&self, index: usize, rounds: usize, acceptance: &Acceptance) -> Option<f64> {
        if let Some(draft) = self.drafts.get(index) {
            return Some(draft.survival);
        }
        let made = self.drafts.len();
        let to_come = (made..=index).map(|depth| acceptance.of_layer(depth > 0));
        let is_coming = self.is_open && index < self.most.min(made + rounds);
        is_coming.then(|| self.drafts.last().map_or(1.0, |draft| draft.survival) * to_come.product::<f64>())
    }
}

/// A choice of drafts to check.
#[derive(Clone, Copy)]
struct Choice {
    /// For each window.
    counts: [usize; DECODE_ROWS],
    rows: usize,
    tokens: f64,
}

pub(super) struct Policy {
    pub speculation: Speculation,
    pub acceptance: Acceptance,
    pub costs: Costs,
    /// Means of the last steps' expected tokens and time, against those that they would have had without drafts.
    mean_tokens: f64,
    mean_time: f64,
    steps: u32,
    /// Of the draft layer, in this step.
    rounds: usize,
    has_probed: bool,
}

impl Policy {
    pub fn new(speculation: Speculation) -> Self {
        let (acceptance, costs) = (Acceptance::new(), Costs::new());
        Self {
            speculation,
            acceptance,
            costs,
            mean_tokens: 1.0,
            mean_time: 1.0,
            steps: 0,
            rounds: 0,
            has_probed: false,
        }
    }

    pub fn begin_step(&mut self) {
        (self.steps, self.rounds, self.has_probed) = (self.steps.wrapping_add(1), 0, false);
    }

    /// Whether the draft layer should add to the open windows now.
    pub fn wants_round(&mut self, windows: &[Window]) -> bool {
        let drafted: usize = windows.iter().map(|window| window.drafts.len()).sum();
        let wanted = if !windows.iter().any(|window| window.is_open) {
            false
        } else if self.speculation.drafts.is_some() {
            windows.len() + drafted < DECODE_ROWS
        } else if let Some((worth, choice)) = self.best(windows, 0) {
            let later = |rounds| self.best(windows, rounds).is_some_and(|(later, _)| later > worth);
            (1..=MAX_DRAFTS.saturating_sub(self.rounds)).any(later)
                || self.next_round_pays(windows, &choice)
                || self.steps.is_multiple_of(PROBE_EVERY) && !std::mem::replace(&mut self.has_probed, true)
        } else {
            false
        };
        self.rounds += usize::from(wanted);
        wanted
    }

    /// How many of each window's drafts the step checks.
    pub fn allot(&mut self, windows: &[Window]) -> [usize; DECODE_ROWS] {
        if self.speculation.drafts.is_some() {
            return self.choices(windows, 0).last().map_or([0; DECODE_ROWS], |choice| choice.counts);
        }
        let Some((_, choice)) = self.best(windows, 0) else { return [0; DECODE_ROWS] };
        let seconds = self.rounds as f64 * self.costs.round() + self.costs.likely_step(choice.rows);
        self.mean_tokens += (choice.tokens / windows.len() as f64 - self.mean_tokens) / GAIN_STEPS;
        self.mean_time += (seconds / self.costs.likely_step(windows.len()) - self.mean_time) / GAIN_STEPS;
        choice.counts
    }

    /// Judges a window's drafts by the tokens that the model drew in their places.
    pub fn record(&mut self, window: &Window, drawn: &[u32]) {
        if let Some((draft, &token)) = window.unused.zip(drawn.first()) {
            self.acceptance.record(draft.kind, draft.token == token);
        }
        for (index, (draft, &token)) in window.drafts.iter().zip(drawn).enumerate() {
            self.acceptance.record(draft.kind, draft.token == token && window.dropped != Some(index));
        }
        // A draft that stands where none seemed worth making is news, so the next step looks again.
        let stands = window.drafts.first().is_some_and(|draft| drawn.first() == Some(&draft.token));
        if self.has_probed && self.rounds == 1 && stands {
            self.steps = PROBE_EVERY - 1;
        }
    }

    /// The tokens that a second is worth: those that it has lately brought. Weighing time by this, and not by the
    /// step's own speed, is what makes many steps together fastest.
    fn tokens_a_second(&self, windows: &[Window]) -> f64 {
        (self.mean_tokens / self.mean_time).max(1.0) * windows.len() as f64 / self.costs.likely_step(windows.len())
    }

    /// The choice that is worth most after so many more `rounds`, with its tokens less those that its time is worth.
    fn best(&self, windows: &[Window], rounds: usize) -> Option<(f64, Choice)> {
        let (rate, drafting) = (self.tokens_a_second(windows), rounds as f64 * self.costs.round());
        let weigh = |choice: Choice| Some((choice.tokens - rate * (drafting + self.costs.step(choice.rows)?), choice));
        let choices = self.choices(windows, rounds).map_while(weigh);
        choices
            .reduce(|best, next| if next.0 > best.0 { next } else { best })
            .filter(|_| self.costs.has_timed(windows.len()))
    }

    /// Whether it does, given that only those of its drafts are added to `choice` of which the layer is sure enough.
    fn next_round_pays(&self, windows: &[Window], choice: &Choice) -> bool {
        let steps = (choice.rows < DECODE_ROWS).then(|| [choice.rows, choice.rows + 1].map(|it| self.costs.step(it)));
        let Some([Some(now), Some(longer)]) = steps else { return false };
        let rate = self.tokens_a_second(windows);
        let gain = |window: &Window| {
            let before = window.drafts.last().map_or(1.0, |draft| draft.survival);
            let kinds = self.acceptance.kinds_of_guess(!window.drafts.is_empty());
            kinds.map(|(share, chance)| share * (before * chance - rate * (longer - now)).max(0.0)).sum::<f64>()
        };
        let growing = windows.iter().zip(choice.counts).filter(|(it, count)| it.is_open && it.drafts.len() == *count);
        growing.map(|(window, _)| gain(window)).sum::<f64>() > rate * self.costs.round()
    }

    /// The best choice for each number of drafts, from none on: each adds the likeliest that is left.
    fn choices(&self, windows: &[Window], rounds: usize) -> impl Iterator<Item = Choice> {
        let add = move |&Choice { mut counts, rows, tokens }: &Choice| {
            let next = |(index, window): (usize, &Window)| {
                Some((index, window.survival(counts[index], rounds, &self.acceptance)?))
            };
            let (index, survival) = windows.iter().enumerate().filter_map(next).max_by(|a, b| a.1.total_cmp(&b.1))?;
            counts[index] += 1;
            Some(Choice { counts, rows: rows + 1, tokens: tokens + survival })
        };
        let none = Choice { counts: [0; DECODE_ROWS], rows: windows.len(), tokens: windows.len() as f64 };
        std::iter::successors(Some(none), add).take(DECODE_ROWS + 1 - windows.len())
    }
}

#[cfg(test)]
mod tests {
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
                let mut drawn: Vec<u32> =
                    (0..=checked).map(|_| (f64::from(random.uniform()) < accept).into()).collect();
                drawn.truncate(drawn.iter().position(|&token| token == 0).unwrap_or(checked) + 1);
                visits[checked] += 1;
                let cost = self.cost(checked);
                let cold = if visits[checked] <= 2 && !policy.costs.has_timed(1 + checked) { 6.0 } else { 1.0 };
                policy.costs.record_step(1 + checked, level * cold * cost * f64::from(0.7 + 0.6 * random.uniform()));
                policy.record(&windows[0], &drawn);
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

    /// As on a card that lacks experts: a wrong draft's row misses far more of them, and the pace follows the topic.
    /// Half of the wrong drafts are unsure of themselves. Returns the speed against plain steps'.
    fn speed_with_misses(speculation: Speculation, seed: u64) -> f64 {
        let (mut policy, mut random) = (Policy::new(speculation), Random::new(seed));
        let (mut tokens, mut time, mut pace) = (0, 0.0, 1.0);
        for _ in 0..1000 {
            let (mut windows, mut drawn) = ([Window { most: MAX_DRAFTS, is_open: true, ..Window::new() }], Vec::new());
            policy.begin_step();
            while policy.wants_round(&windows) {
                let (luck, chained) = (random.uniform(), !drawn.is_empty());
                let confidence = if (0.7..0.85).contains(&luck) { 0.1 } else { 1.0 };
                drawn.push(u32::from(luck < 0.7));
                windows[0].push(1, Kind::Guessed { chained, confidence }, &policy.acceptance);
                policy.costs.record_round(0.08);
                time += 0.08;
            }
            let checked = policy.allot(&windows)[0];
            let stood = drawn.iter().take(checked).take_while(|&&token| token == 1).count();
            drawn.resize(stood + 1, 0);
            let cost = 1.0 + 0.4 * stood as f64 + 1.0 * (checked - stood) as f64;
            pace = 1.0 + 0.98 * (pace - 1.0) + 0.06 * f64::from(random.uniform() - 0.5);
            policy.costs.record_step(1 + checked, pace * cost * f64::from(0.7 + 0.6 * random.uniform()));
            policy.record(&windows[0], &drawn);
            (tokens, time) = (tokens + drawn.len(), time + cost);
        }
        tokens as f64 / time
    }

    #[test]
    fn a_small_gain_is_not_lost_in_the_noise_of_misses() {
        let speeds = Vec::from_iter((0..40).map(|seed| speed_with_misses(Speculation::default(), seed)));
        let (mean, least) = (speeds.iter().sum::<f64>() / 40.0, speeds.iter().copied().fold(2.0, f64::min));
        println!("mean {mean:.3}, least {least:.3}");
        assert!(mean > 1.09 && least > 1.0, "{speeds:.2?}");
    }

    /// Figures of Qwen3.6 on an H200 under 12,000 MiB, in milliseconds, where wrong drafts are mostly dropped. Each reply
    /// of 100 steps starts cold. Returns the speed against plain steps'.
    fn speed_with_dropping(seed: u64) -> f64 {
        let (mut policy, mut random) = (Policy::new(Speculation::default()), Random::new(seed));
        let (mut plain_time, mut time, mut topic) = (0.0, 0.0, 0.0);
        for step in 0..300 {
            let (mut windows, mut drawn) = ([Window { most: MAX_DRAFTS, is_open: true, ..Window::new() }], Vec::new());
            policy.begin_step();
            while policy.wants_round(&windows) {
                let (luck, chained) = (random.uniform(), !drawn.is_empty());
                let confidence = if (0.7..0.85).contains(&luck) { 0.1 } else { 1.0 };
                drawn.push(u32::from(luck < 0.7));
                windows[0].push(1, Kind::Guessed { chained, confidence }, &policy.acceptance);
                policy.costs.record_round(0.2);
                time += 0.2;
            }
            let checked = policy.allot(&windows)[0];
            let stood = drawn.iter().take(checked).take_while(|&&token| token == 1).count();
            drawn.resize(stood + 1, 0);
            topic = 0.7 * topic + f64::from(random.uniform() - 0.5) * 0.6;
            let misses = 1.0 + topic + 0.8 * 0.8f64.powi(step % 100);
            let wrong = (checked > stood).then(|| if random.uniform() < 0.1 { 1.6 } else { 0.3 });
            let cost = 1.35 + 0.2 * checked as f64 + misses * (0.64 + 0.7 * stood as f64) + wrong.unwrap_or(0.0);
            policy.costs.record_step(1 + checked, cost * f64::from(0.9 + 0.2 * random.uniform()));
            policy.record(&windows[0], &drawn);
            (plain_time, time) = (plain_time + drawn.len() as f64 * (1.35 + 0.64 * misses), time + cost);
        }
        plain_time / time
    }

    #[test]
    fn chains_of_sure_drafts_are_found_within_a_few_replies() {
        let speeds = Vec::from_iter((0..20).map(speed_with_dropping));
        assert!(speeds.iter().sum::<f64>() > 20.0 * 1.175, "{speeds:.2?}");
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
}
