//! Timing work whose speed may be anything.

use std::time::{Duration, Instant};

use esker_device::Result;
use esker_plan::rig::SPEEDS;

/// A round this long hides the cost of starting it and of waiting for it.
const ROUND: Duration = Duration::from_millis(2);

/// Idle cards and links take some tens of milliseconds to reach their full clocks.
const FIGURE: Duration = Duration::from_millis(100);

/// The median speed, in `unit`s a second and to three digits. `work` does so many pieces, and gives their size.
pub fn speed(unit: f64, work: impl FnMut(usize) -> Result<usize>) -> Result<f64> {
    speed_over(FIGURE, unit, work)
}

pub fn speed_over(time: Duration, unit: f64, mut work: impl FnMut(usize) -> Result<usize>) -> Result<f64> {
    let (start, mut pieces, mut speeds) = (Instant::now(), 1, Vec::new());
    while speeds.is_empty() || start.elapsed() < time {
        let round = Instant::now();
        let done = work(pieces)?;
        match round.elapsed() {
            time if time < ROUND => pieces *= 2,
            time => speeds.push(done as f64 / time.as_secs_f64() / unit),
        }
    }
    Ok(median(speeds))
}

/// The median of each figure, over as many passes as start within `time`. Other programs, heat and a host's other guests
/// change the cores' speed for longer than one figure takes.
pub fn in_turn<const FIGURES: usize>(
    time: Duration,
    mut pass: impl FnMut() -> Result<[f64; FIGURES]>,
) -> Result<[f64; FIGURES]> {
    let (start, mut passes) = (Instant::now(), Vec::new());
    while passes.is_empty() || start.elapsed() < time {
        passes.push(pass()?);
    }
    Ok(medians(&passes))
}

fn medians<const FIGURES: usize>(passes: &[[f64; FIGURES]]) -> [f64; FIGURES] {
    std::array::from_fn(|figure| median(passes.iter().map(|pass| pass[figure]).collect()))
}

fn median(mut speeds: Vec<f64>) -> f64 {
    speeds.sort_by(f64::total_cmp);
    rounded(speeds[(speeds.len() - 1) / 2].midpoint(speeds[speeds.len() / 2]))
}

/// To three digits, and within what a rig may say.
pub fn rounded(speed: f64) -> f64 {
    format!("{speed:.2e}").parse().unwrap_or(speed).clamp(*SPEEDS.start(), *SPEEDS.end())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pass_that_was_held_up_changes_no_figure() {
        assert_eq!(medians(&[[80.0, 7.0], [20.0, 7.5], [82.0, 1.0]]), [80.0, 7.0]);
        assert_eq!(medians(&[[80.0], [84.0], [1.0], [90.0]]), [82.0]);
    }
}
