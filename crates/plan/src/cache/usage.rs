//! One layer's use of its experts, as frequencies over four lengths of the past.
//!
//! The constants were measured on the traces of `bench/traces.py`: both stand-ins, even routing, and granite. "Cost"
//! is misses plus priced admissions in `cache_sim`, over caches of 12.5 to 42% and budgets of 7 to 50 experts a token.

use std::array::from_fn;

/// One number for each length of the past, shortest first: a word, a phrase, a topic, the long run.
type Scales = [f32; 4];
const LONG_RUN: usize = 3;

/// The tokens after which a use counts 1/e as much.
const MEMORY_TOKENS: Scales = [3.0, 16.0, 96.0, 2048.0];
/// The next token's chance as a mix of the frequencies. Between the least-squares fits for granite (0.18, 0.14,
/// 0.54, 0.14) and for the stand-ins (0.64, -0.19, 0.41, 0.12).
const CHANCE_MIX: Scales = [0.4, 0.0, 0.47, 0.13];
/// Uses to come for each unit of frequency.
const WORTH_MIX: Scales = [4.0, 5.0, 17.0, 9.0];
/// About what one use adds to an expert's worth.
pub(super) const ONE_USE: f32 = WORTH_MIX[0] / MEMORY_TOKENS[0] + WORTH_MIX[1] / MEMORY_TOKENS[1];
/// However long a prompt is, its average routing counts as no more tokens than this. No limit would lower the cost
/// by 0.3% at most, and let one long read erase the long run.
const PROMPT_TOKENS: usize = 256;
/// A saved profile counts as much as a long prompt, so a different kind of work soon outweighs it.
const PROFILE_TOKENS: f32 = PROMPT_TOKENS as f32;

/// Sums are rescaled when a use counts this much, and cleared below `NEGLIGIBLE`: no product is ever subnormal.
const RESCALE_AT: f32 = 1e15;
const NEGLIGIBLE: f32 = 1e-9;

/// Instead of shrinking every sum at each token, each token counts more than the one before.
pub(super) struct Usage {
    /// By expert: the weights of the tokens that used it.
    sums: Vec<Scales>,
    /// By expert: 0, or for one that must stay on the card more than any other's worth.
    bonuses: Vec<f32>,
    /// The weights of all tokens.
    total: Scales,
    /// The weight of the latest token, and its ratio to the one before.
    weight: Scales,
    growth: Scales,
}

/// A mix of a layer's frequencies, ready to be read for any expert.
pub(super) struct Estimate<'a> {
    sums: &'a [Scales],
    factors: Scales,
    bonuses: &'a [f32],
    /// 1 if they count, or else 0.
    bonus_factor: f32,
}

impl Estimate<'_> {
    #[inline]
    pub fn of(&self, expert: u32) -> f32 {
        let terms: Scales = from_fn(|s| self.sums[expert as usize][s] * self.factors[s]);
        (terms[0] + terms[2]) + (terms[1] + terms[3]) + self.bonus_factor * self.bonuses[expert as usize]
    }
}

impl Usage {
    pub fn new(experts: usize) -> Self {
        // Starting as if after some tokens that used nothing keeps the first few from looking like a trend.
        let total = MEMORY_TOKENS.map(|tokens| tokens.min(8.0));
        let growth = MEMORY_TOKENS.map(|tokens| (1.0 / tokens).exp());
        Self { sums: vec![[0.0; 4]; experts], bonuses: vec![0.0; experts], total, weight: [1.0; 4], growth }
    }

    pub fn experts(&self) -> usize {
        self.sums.len()
    }

    pub fn add_token(&mut self, experts: &[u32]) {
        let weight = self.next_weight();
        for &expert in experts {
            let sum = &mut self.sums[expert as usize];
            *sum = from_fn(|s| sum[s] + weight[s]);
        }
        if weight[0] > RESCALE_AT {
            self.rescale();
        }
    }

    /// Adds `tokens` tokens that each use expert `e` with probability `counts[e] / rows`.
    pub fn add_average(&mut self, counts: &[u32], rows: usize, tokens: usize) {
        assert_eq!(counts.len(), self.sums.len(), "one count an expert");
        let tokens = tokens.min(PROMPT_TOKENS) as f32;
        let kept = MEMORY_TOKENS.map(|memory| (-tokens / memory).exp());
        let added: Scales = from_fn(|s| self.weight[s] * (1.0 - kept[s]) / (1.0 - 1.0 / self.growth[s]));
        for (sum, &count) in self.sums.iter_mut().zip(counts) {
            *sum = from_fn(|s| unless_negligible(sum[s] * kept[s] + added[s] * (count as f32 / rows as f32)));
        }
        self.total = from_fn(|s| self.total[s] * kept[s] + added[s]);
    }

    #[inline]
    pub fn chance(&self) -> Estimate<'_> {
        self.estimate(CHANCE_MIX)
    }

    #[inline]
    pub fn worth(&self) -> Estimate<'_> {
        Estimate { bonus_factor: 1.0, ..self.estimate(WORTH_MIX) }
    }

    pub fn anchor(&mut self, expert: u32) {
        self.bonuses[expert as usize] = f32::MAX;
    }

    /// By expert: the share of tokens that used it in the long run.
    pub fn long_run(&self) -> impl Iterator<Item = f32> {
        self.sums.iter().map(|sum| (sum[LONG_RUN] / self.total[LONG_RUN]).min(1.0))
    }

    /// Replaces the past by one in which the experts had these frequencies at every scale.
    pub fn restore(&mut self, frequencies: impl Iterator<Item = f32>) {
        self.weight = [1.0; 4];
        self.total = MEMORY_TOKENS.map(|tokens| tokens.min(PROFILE_TOKENS));
        for (sum, frequency) in self.sums.iter_mut().zip(frequencies) {
            *sum = self.total.map(|total| total * frequency);
        }
    }

    #[inline]
    fn estimate(&self, mix: Scales) -> Estimate<'_> {
        Estimate {
            sums: &self.sums,
            factors: from_fn(|s| mix[s] / self.total[s]),
            bonuses: &self.bonuses,
            bonus_factor: 0.0,
        }
    }

    fn next_weight(&mut self) -> Scales {
        self.weight = from_fn(|s| self.weight[s] * self.growth[s]);
        self.total = from_fn(|s| self.total[s] + self.weight[s]);
        self.weight
    }

    fn rescale(&mut self) {
        let factors = self.weight.map(f32::recip);
        for sum in self.sums.iter_mut().chain([&mut self.total]) {
            *sum = from_fn(|s| unless_negligible(sum[s] * factors[s]));
        }
        self.weight = [1.0; 4];
    }
}

fn unless_negligible(sum: f32) -> f32 {
    if sum < NEGLIGIBLE { 0.0 } else { sum }
}
