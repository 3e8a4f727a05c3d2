//! Sharing a layer's missed experts between the link and the cores, which work at the same time.

use std::ops::Range;

/// Cards take no model that uses more experts for a row.
pub(crate) const MOST_USED: usize = 16;

/// Seconds that one missed expert of some layer costs.
#[derive(Clone, Copy, Debug)]
pub struct MissCosts {
    /// To be copied over the link.
    pub link: f64,
    /// For a decode step's kernels to read it there, which some machines do at half the speed of a copy.
    pub link_read: f64,
    /// Once a layer, to hand any work to the cores and take it back.
    pub core_start: f64,
    /// For the cores to run it for one row.
    pub core_first_use: f64,
    pub core_further_use: f64,
    /// For the cores to copy it to pinned memory, if it is not pinned and must cross the link.
    pub staging: f64,
    /// The link's share of the misses, if the user has fixed it.
    pub link_fraction: Option<f64>,
}

/// An expert that a prompt needs and the card lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Miss {
    pub expert: u32,
    pub uses: u32,
    /// Of those, by the rows after a `parts::Cut`.
    pub late_uses: u32,
    pub pinned: bool,
}

impl Miss {
    /// Its uses by the rows from `cut` on, which is 0 or the row that `late_uses` count from.
    pub fn uses_from(&self, cut: usize) -> u32 {
        if cut == 0 { self.uses } else { self.late_uses }
    }
}

/// How much longer the cores have lately taken than their costs say. Other programs, heat and a host's other guests
/// change that long after the start.
#[derive(Clone, Copy, Debug)]
pub struct Slowness {
    pub factor: f64,
    /// About how many runs it remembers.
    memory: f64,
}

impl Slowness {
    pub fn new(memory: f64) -> Self {
        Self { factor: 1.0, memory }
    }

    /// A run that was held up counts as twice the usual. With no run, the start's costs slowly hold again.
    pub fn observe(&mut self, ratio: Option<f64>) {
        self.factor += match ratio {
            Some(ratio) => (ratio.min(2.0 * self.factor) - self.factor) / self.memory,
            None => (1.0 - self.factor) / (8.0 * self.memory),
        };
    }
}

/// The same for the link, which is slower beside busy cores. Long runs of copies count more than short ones.
#[derive(Clone, Copy, Debug, Default)]
pub struct LinkPace {
    taken: f64,
    expected: f64,
}

impl LinkPace {
    /// After a run, the earlier ones count so much.
    const KEPT: f64 = 0.75;

    /// A run that was held up counts as twice the usual.
    pub fn observe(&mut self, taken: f64, expected: f64) {
        if expected > 0.0 {
            self.taken = Self::KEPT * self.taken + taken.min(2.0 * self.factor() * expected);
            self.expected = Self::KEPT * self.expected + expected;
        }
    }

    pub fn factor(&self) -> f64 {
        if self.expected > 0.0 { self.taken / self.expected } else { 1.0 }
    }
}

impl MissCosts {
    /// Whether the link may bring experts before they are known to miss. It may not if its share is fixed below all.
    pub fn may_copy_ahead(&self) -> bool {
        self.link_fraction.is_none_or(|fraction| fraction >= 1.0)
    }

    pub fn with(self, Slowness { factor, .. }: Slowness) -> Self {
        Self {
            core_first_use: factor * self.core_first_use,
            core_further_use: factor * self.core_further_use,
            core_start: factor * self.core_start,
            staging: factor * self.staging,
            ..self
        }
    }

    /// For the cores to run so many experts, which have `uses` uses in all.
    pub fn core_seconds(&self, experts: usize, uses: usize) -> f64 {
        self.core_start + experts as f64 * self.core_first_use + (uses - experts) as f64 * self.core_further_use
    }

    /// Seconds for a decode step's `misses` experts when the link takes `over_link` of them.
    pub fn decode_seconds(&self, misses: usize, over_link: usize) -> f64 {
        let on_cores = misses - over_link;
        let cores = if on_cores == 0 { 0.0 } else { self.core_seconds(on_cores, on_cores) };
        cores.max(over_link as f64 * self.link_read)
    }

    /// How many of a decode step's missed experts the link should take.
    pub fn decode_link_share(&self, misses: usize) -> usize {
        if let Some(fraction) = self.link_fraction {
            return (misses as f64 * fraction).round() as usize;
        }
        // Both would finish together at this share, if experts could be split. With all of them the cores need no start.
        let even = self.core_seconds(misses, misses) / (self.core_first_use + self.link_read);
        let seconds = |&over_link: &usize| self.decode_seconds(misses, over_link);
        let shares = [even as usize, even.ceil() as usize, misses].map(|share| share.min(misses));
        shares.into_iter().min_by(|a, b| seconds(a).total_cmp(&seconds(b))).unwrap_or(0)
    }

    /// How many pinned experts the link has time for, besides so many `unpinned` ones, while the cores stage those.
    pub fn pinned_meanwhile(&self, unpinned: usize) -> usize {
        (unpinned as f64 * (self.staging / self.link - 1.0)).ceil() as usize
    }

    pub(crate) fn run_seconds(&self, uses: u32) -> f64 {
        uses.checked_sub(1).map_or(0.0, |further| self.core_first_use + f64::from(further) * self.core_further_use)
    }

    /// What an expert adds to the cores' time if they run it rather than send it.
    fn burden(&self, miss: &Miss) -> f64 {
        self.run_seconds(miss.uses) - if miss.pinned { 0.0 } else { self.staging }
    }

    /// Moves the experts that the cores should run to the front of `misses`, and returns their number. The cores
    /// may end `overlap` seconds after the link.
    pub fn share_prompt(&self, misses: &mut [Miss], overlap: f64) -> usize {
        misses.sort_unstable_by(|a, b| self.burden(a).total_cmp(&self.burden(b)).then(a.expert.cmp(&b.expert)));
        let mut link = misses.len() as f64 * self.link;
        let staging = misses.iter().filter(|miss| !miss.pinned).count() as f64 * self.staging;
        let mut cores = self.core_start + staging - overlap;
        for (moved, miss) in misses.iter().enumerate() {
            let (next_link, next_cores) = (link - self.link, cores + self.burden(miss));
            let pays = match self.link_fraction {
                Some(_) => moved < misses.len() - self.decode_link_share(misses.len()),
                None => next_link.max(next_cores) < link.max(cores),
            };
            if !pays {
                return moved;
            }
            (link, cores) = (next_link, next_cores);
        }
        misses.len()
    }
}

/// Cuts a list of `count` experts, of which the first are `unpinned`, into turns: up to `each` of those, and some pinned ones.
/// `pinned_beside` says how many should have gone with so many unpinned ones. The last turn has any that are left.
pub fn turns(
    [unpinned, count]: [usize; 2],
    each: usize,
    pinned_beside: impl Fn(usize) -> usize,
) -> impl Iterator<Item = [Range<usize>; 2]> {
    let mut sent = [0, unpinned];
    std::iter::from_fn(move || {
        let staged = unpinned.min(sent[0] + each);
        let pinned = if staged == sent[0] { count } else { count.min(unpinned.saturating_add(pinned_beside(staged))) };
        let before = std::mem::replace(&mut sent, [staged, pinned]);
        (before != sent).then_some([before[0]..staged, before[1]..pinned])
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const COSTS: MissCosts = MissCosts {
        link: 100.0,
        link_read: 100.0,
        core_start: 10.0,
        core_first_use: 40.0,
        core_further_use: 10.0,
        staging: 70.0,
        link_fraction: None,
    };

    fn misses(uses: &[u32], pinned: bool) -> Vec<Miss> {
        uses.iter().zip(0..).map(|(&uses, expert)| Miss { expert, uses, late_uses: 0, pinned }).collect()
    }

    #[test]
    fn the_link_joins_in_once_the_cores_would_take_longer() {
        let shares: Vec<_> = (0..8).map(|misses| COSTS.decode_link_share(misses)).collect();
        assert_eq!(shares, [0, 0, 0, 1, 1, 1, 2, 2]);
    }

    #[test]
    fn no_other_share_of_a_decode_steps_misses_is_quicker() {
        for link_read in [0.0, 1.0, 7.0, 40.0, 333.0, f64::MAX] {
            for (core_start, misses) in [0.0, 10.0, 500.0].into_iter().flat_map(|it| (0..70).map(move |n| (it, n))) {
                let costs = MissCosts { link_read, core_start, ..COSTS };
                let seconds = costs.decode_seconds(misses, costs.decode_link_share(misses));
                assert!((0..=misses).all(|other| seconds <= costs.decode_seconds(misses, other)), "{costs:?} {misses}");
            }
        }
    }

    #[test]
    fn a_link_that_kernels_read_slowly_takes_fewer_misses() {
        assert_eq!([100.0, 200.0].map(|link_read| MissCosts { link_read, ..COSTS }.decode_link_share(7)), [2, 1]);
    }

    #[test]
    fn the_cores_take_a_prompts_least_used_experts() {
        let mut list = misses(&[90, 1, 50, 3, 2], true);
        assert_eq!(COSTS.share_prompt(&mut list, 0.0), 3);
        assert_eq!(list.iter().map(|miss| miss.expert).collect::<Vec<_>>(), [1, 4, 3, 2, 0]);
    }

    #[test]
    fn cores_that_may_end_after_the_link_take_more_of_a_prompt() {
        let on_cores = |overlap| COSTS.share_prompt(&mut misses(&[2; 30], true), overlap);
        assert_eq!([0.0, 300.0, 2000.0].map(on_cores), [20, 22, 30]);
    }

    #[test]
    fn cores_that_slow_down_get_less_and_one_hiccup_changes_little() {
        let mut slowness = Slowness::new(4.0);
        let on_cores = |slowness| COSTS.with(slowness).share_prompt(&mut misses(&[2; 30], true), 0.0);
        slowness.observe(Some(1000.0));
        assert_eq!([Slowness::new(4.0), slowness].map(on_cores), [20, 18]);
        (0..20).for_each(|_| slowness.observe(Some(2.0)));
        assert_eq!(on_cores(slowness), 15);
        (0..200).for_each(|_| slowness.observe(None));
        assert_eq!(on_cores(slowness), 20);
    }

    #[test]
    fn an_expert_is_never_staged_when_running_it_costs_the_cores_less() {
        let fast_link = MissCosts { link: 1.0, ..COSTS };
        assert_eq!(fast_link.share_prompt(&mut misses(&[1, 2, 3, 9], false), 0.0), 3);
        assert_eq!(fast_link.share_prompt(&mut misses(&[1, 2, 3, 9], true), 0.0), 0);
    }

    #[test]
    fn pinned_experts_fill_the_links_time_between_staged_ones() {
        let listed = |staging, counts| {
            Vec::from_iter(turns(counts, 2, |unpinned| MissCosts { staging, ..COSTS }.pinned_meanwhile(unpinned)))
        };
        assert_eq!(listed(250.0, [5, 20]), [[0..2, 5..8], [2..4, 8..11], [4..5, 11..13], [5..5, 13..20]]);
        assert_eq!(listed(250.0, [5, 9]), [[0..2, 5..8], [2..4, 8..9], [4..5, 9..9]]);
        assert_eq!(listed(70.0, [3, 9]), [[0..2, 3..3], [2..3, 3..3], [3..3, 3..9]]);
        assert_eq!(listed(250.0, [0, 9]), [[0..0, 0..9]]);
        assert!(listed(250.0, [0, 0]).is_empty());
    }

    #[test]
    fn the_links_pace_follows_long_runs_more_than_short_ones() {
        let mut pace = LinkPace::default();
        pace.observe(5.0, 0.0);
        assert_eq!(pace.factor(), 1.0);
        pace.observe(110.0, 100.0);
        pace.observe(1000.0, 1.0);
        assert!((1.1..1.12).contains(&pace.factor()), "{pace:?}");
        (0..30).for_each(|_| pace.observe(150.0, 100.0));
        assert!((pace.factor() - 1.5).abs() < 1e-3, "{pace:?}");
    }

    #[test]
    fn a_fixed_fraction_overrides_the_costs() {
        for (fraction, on_cores) in [(0.0, 4), (0.5, 2), (1.0, 0)] {
            let costs = MissCosts { link_fraction: Some(fraction), ..COSTS };
            assert_eq!(costs.share_prompt(&mut misses(&[1, 1, 99, 99], true), 0.0), on_cores);
            assert_eq!(costs.decode_link_share(4), 4 - on_cores);
        }
    }
}
