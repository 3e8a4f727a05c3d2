//! What steps have cost, lately.
//!
//! All steps slow down together as the context grows or the cache cools, only one size is timed at a time, and one step
//! differs from the next by far more than good choices do. So a Kalman filter follows the logarithm of each size's time.
//! It knows that sizes change together, and that time grows about as a power of the rows.

use std::array::from_fn;

use esker_device::DECODE_ROWS;

/// Standard deviations: of the logarithm of all times, of that power, and of the power from one size to the next.
struct Spread {
    level: f64,
    power: f64,
    bend: f64,
}

/// Before the first step, and what each step adds.
const AT_FIRST: Spread = Spread { level: 10.0, power: 0.3, bend: 0.2 };
const DRIFT: Spread = Spread { level: 0.0, power: 0.001, bend: 0.001 };

/// The level drifts by this share of the noise.
const LEVEL_DRIFT: f64 = 0.2;

/// How far a step's time is from the filter's, as a share of it: at first and at least, and the steps that tell.
const FIRST_NOISE: f64 = 0.2;
const LEAST_NOISE: f64 = 0.02;
const NOISE_STEPS: f64 = 32.0;

/// It is about 0.55 on an H200 that lacks half of the experts, and less where none misses.
const USUAL_POWER: f64 = 0.5;

/// A size that has not run for about so many steps is taken to be a standard deviation cheaper, and slowly more.
const IDLE_STEPS: f64 = 8.0;

/// Sizes that are not run return to the usual power over about so many steps, so none seems too dear for good.
const FORGETTING_STEPS: f64 = 4096.0;

/// A slower sample is taken for a hiccup, such as a graph being recorded again, and counts as this many means.
const WORST_RATIO: f64 = 2.5;

/// The first samples of anything record a graph and meet cold caches, and are left out.
const COLD_SAMPLES: u32 = 2;

/// A round's time is a mean of about so many.
const ROUNDS: u32 = 16;

type BySize<T> = [T; DECODE_ROWS];

/// Sizes count from 0, which has one row.
fn log_rows(size: usize) -> f64 {
    (size as f64 + 1.0).ln()
}

impl Spread {
    fn covariance(&self) -> BySize<BySize<f64>> {
        let bends = |size: usize| (0..size).map(|size| (log_rows(size + 1) - log_rows(size)).powi(2)).sum::<f64>();
        let of = |a, b| self.level.powi(2) + self.power.powi(2) * log_rows(a) * log_rows(b);
        from_fn(|a| from_fn(|b| of(a, b) + self.bend.powi(2) * bends(a.min(b))))
    }
}

pub(super) struct Costs {
    log_seconds: BySize<f64>,
    covariance: BySize<BySize<f64>>,
    drift: BySize<BySize<f64>>,
    /// The noise's variance.
    noise: f64,
    /// What `log_seconds` return to, apart from their level.
    usual: BySize<f64>,
    /// What `step` gives.
    hopes: BySize<f64>,
    samples: BySize<u32>,
    /// Steps since each was last run.
    idle: BySize<f64>,
    round_seconds: f64,
    round_samples: u32,
}

impl Costs {
    pub fn new() -> Self {
        let usual = from_fn(|size| USUAL_POWER * log_rows(size));
        Self {
            log_seconds: usual,
            covariance: AT_FIRST.covariance(),
            drift: DRIFT.covariance(),
            noise: FIRST_NOISE.powi(2),
            usual,
            hopes: [0.0; _],
            samples: [0; _],
            idle: [0.0; _],
            round_seconds: 0.0,
            round_samples: 0,
        }
    }

    pub fn has_timed(&self, rows: usize) -> bool {
        self.samples[rows - 1] > COLD_SAMPLES
    }

    /// Seconds for a step of `rows` rows, once any size has been timed.
    pub fn likely_step(&self, rows: usize) -> f64 {
        self.log_seconds[rows - 1].exp()
    }

    /// The same with the benefit of the doubt, so that a size is tried for as long as it may be the best. It is out of
    /// reach until the one below has been timed.
    pub fn step(&self, rows: usize) -> Option<f64> {
        (self.has_timed(rows) || rows > 1 && self.has_timed(rows - 1)).then(|| self.hopes[rows - 1])
    }

    /// Seconds for the draft layer to guess once, or 0 until that is known.
    pub fn round(&self) -> f64 {
        if self.round_samples < 2 * COLD_SAMPLES { 0.0 } else { self.round_seconds }
    }

    pub fn record_step(&mut self, rows: usize, seconds: f64) {
        let (size, seconds) = (rows - 1, seconds.max(1e-9));
        let is_first = self.samples.iter().all(|&samples| samples <= COLD_SAMPLES);
        self.samples[size] = self.samples[size].saturating_add(1);
        if !self.has_timed(rows) {
            return;
        }
        // The logarithm of a ratio would lean below the mean.
        let ratio = seconds / self.likely_step(rows);
        let surprise = if is_first { ratio.ln() } else { ratio.min(WORST_RATIO) - 1.0 };
        let noise = self.noise.max(LEAST_NOISE.powi(2));
        self.noise += if is_first { 0.0 } else { (surprise * surprise - self.noise) / NOISE_STEPS };
        let (own, level) = (self.covariance[size], self.log_seconds[size] - self.usual[size]);
        for (other, covariances) in self.covariance.iter_mut().enumerate() {
            let (gain, mean) = (own[other] / (own[size] + noise), &mut self.log_seconds[other]);
            *mean += gain * surprise + (level + self.usual[other] - *mean) / FORGETTING_STEPS;
            for ((covariance, own), drift) in covariances.iter_mut().zip(own).zip(self.drift[other]) {
                *covariance += drift + LEVEL_DRIFT.powi(2) * noise - gain * own;
            }
        }
        self.idle = from_fn(|other| if other == size { 0.0 } else { self.idle[other] + 1.0 });
        let mut least = 0.0;
        for (other, covariances) in self.covariance.iter().enumerate() {
            let doubt = covariances[other] + self.covariance[size][size] - 2.0 * covariances[size];
            let doubt = doubt.max(0.0) * (self.idle[other] / IDLE_STEPS).ln_1p();
            // More rows never cost less.
            least = (self.log_seconds[other] - doubt.sqrt()).exp().max(least);
            self.hopes[other] = least;
        }
    }

    pub fn record_round(&mut self, seconds: f64) {
        self.round_samples = self.round_samples.saturating_add(1);
        // Chained guesses have a graph of their own.
        if self.round_samples <= 2 * COLD_SAMPLES {
            self.round_seconds = if self.round_samples == 1 { seconds } else { seconds.min(self.round_seconds) };
        } else {
            let weight = f64::from((self.round_samples + 1 - 2 * COLD_SAMPLES).min(ROUNDS));
            self.round_seconds += (seconds.min(WORST_RATIO * self.round_seconds) - self.round_seconds) / weight;
        }
    }
}
