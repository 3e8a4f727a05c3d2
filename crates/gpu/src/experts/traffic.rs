//! What decode steps have lately asked of the link and the cores, and so what the link has left for admissions.

use std::time::Instant;

/// The share of the link's idle time that admissions get. A step that is shorter than the last would wait for more.
const USABLE_SHARE: f64 = 0.75;

/// After a step, the earlier ones count so much.
const KEPT: f64 = 15.0 / 16.0;

/// Caps a measured step: where each request decodes one token, every measurement includes an idle pause.
const LONGEST_STEP_SECONDS: f64 = 0.25;

pub struct Traffic {
    /// Decayed counts of missed uses.
    over_link: f64,
    on_cores: f64,
    /// The same for experts that were copied on a guess, and not used.
    in_vain: f64,
    last_step: Instant,
    last_seconds: f64,
}

impl Traffic {
    pub fn new(now: Instant) -> Self {
        Self { over_link: 0.0, on_cores: 0.0, in_vain: 0.0, last_step: now, last_seconds: 0.0 }
    }

    pub fn count_misses(&mut self, over_link: u64, on_cores: u64, in_vain: u64) {
        self.in_vain = KEPT * self.in_vain + in_vain as f64;
        self.over_link = KEPT * self.over_link + over_link as f64;
        self.on_cores = KEPT * self.on_cores + on_cores as f64;
    }

    /// Of the misses. It is never 0.
    pub fn cores_share(&self) -> f64 {
        (self.on_cores + 1.0) / (self.on_cores + self.over_link + 1.0)
    }

    /// Of the link in the next step, given what a miss takes of it and what attention does. Call it once in each step.
    ///
    /// Steps wait for admissions, so traffic that is left out here lengthens them by several times its own time.
    pub fn spare_seconds(&mut self, now: Instant, miss_seconds: f64, page_seconds: f64) -> f64 {
        let seconds = (now - std::mem::replace(&mut self.last_step, now)).as_secs_f64();
        // The shorter of two, as one may span a pause or a prompt.
        let step = seconds.min(std::mem::replace(&mut self.last_seconds, seconds)).min(LONGEST_STEP_SECONDS);
        let experts = (1.0 - KEPT) * (self.over_link + self.in_vain);
        USABLE_SHARE * (step - page_seconds - experts * miss_seconds).max(0.0)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn admissions_get_what_misses_leave_of_a_step_and_little_of_pauses() {
        let start = Instant::now();
        let mut traffic = Traffic::new(start);
        (0..200).for_each(|_| traffic.count_misses(6, 2, 2));
        let spare =
            [10, 20, 9020, 18020].map(|ms| traffic.spare_seconds(start + Duration::from_millis(ms), 0.75e-3, 0.0));
        assert_eq!(spare.map(|seconds| (1e3 * seconds).round()), [0.0, 3.0, 3.0, 183.0]);
        assert!((traffic.cores_share() - 0.25).abs() < 0.01);
    }

    #[test]
    fn admissions_do_not_lengthen_steps_whose_attention_reads_over_the_link() {
        let (mut now, own, pages) = (Instant::now(), 0.010, 0.008);
        let (mut traffic, mut step) = (Traffic::new(now), 3.0 * own);
        for _ in 0..100 {
            now += Duration::from_secs_f64(step);
            step = f64::max(own, pages + traffic.spare_seconds(now, 0.0, pages));
        }
        assert_eq!(step, own);
    }
}
