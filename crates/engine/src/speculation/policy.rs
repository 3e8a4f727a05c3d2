//! How many drafts to make and to check: as many as give the most tokens a second, by measured acceptance and cost.

#[cfg(test)]
mod tests;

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
}

impl Window {
    pub fn new() -> Self {
        Self { sequence: 0, drafts: Vec::with_capacity(MAX_DRAFTS), most: 0, is_open: false, unused: None }
    }

    /// The chance that all its drafts stand.
    fn all_stand(&self) -> f64 {
        self.drafts.last().map_or(1.0, |draft| draft.survival)
    }

    pub fn push(&mut self, token: u32, kind: Kind, acceptance: &Acceptance) {
        self.drafts.push(Draft { token, kind, survival: self.all_stand() * acceptance.chance(kind) });
    }

    /// Of draft number `index`, if there would be one after so many more `rounds` of the draft layer.
    fn survival(&self, index: usize, rounds: usize, acceptance: &Acceptance) -> Option<f64> {
        if let Some(draft) = self.drafts.get(index) {
            return Some(draft.survival);
        }
        let made = self.drafts.len();
        let to_come = (made..=index).map(|depth| acceptance.of_layer(depth > 0));
        let is_coming = self.is_open && index < self.most.min(made + rounds);
        is_coming.then(|| self.all_stand() * to_come.product::<f64>())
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

    /// Judges a window's drafts by the tokens that the model drew in their places. The first that a device has
    /// `dropped` gains nothing, even if it was right.
    pub fn record(&mut self, window: &Window, drawn: &[u32], dropped: Option<usize>) {
        if let Some((draft, &token)) = window.unused.zip(drawn.first()) {
            self.acceptance.record(draft.kind, draft.token == token);
        }
        for (index, (draft, &token)) in window.drafts.iter().zip(drawn).enumerate() {
            self.acceptance.record(draft.kind, draft.token == token && dropped != Some(index));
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
            let before = window.all_stand();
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
