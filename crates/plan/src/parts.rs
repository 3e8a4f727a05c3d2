//! Cutting the cores' share of a span's layer into two parts, so that they go on while the card does.
//!
//! The card fetches the early part's sums while the cores run the late part. If that has only uses from some row on, the
//! card can also take the rows before that through the next mixer. An expert that is in both parts is read twice.

use crate::share::{Miss, MissCosts};

/// A layer of a span whose routing is known.
#[derive(Clone, Copy, Debug)]
pub struct Routed {
    pub rows: usize,
    /// The most rows that each part has room for.
    pub room: [usize; 2],
    /// The card wants the cores' sums so long after the link has brought its share. At 0 the link waits for them too.
    pub overlap: f64,
    /// For the link to bring one row's sum when it carries nothing else.
    pub row_seconds: f64,
}

/// Where the next mixer stops for the late part.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cut {
    /// `Miss::late_uses` count from this row on, unless it is 0.
    pub row: usize,
    /// The mixer's time for the rows before, and how much longer it takes for being cut.
    pub early_seconds: f64,
    pub extra_seconds: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Parts {
    /// The cores run the first so many misses. Of the first `late` ones, the uses from row `cut` on are the late part.
    pub on_cores: usize,
    pub late: usize,
    pub cut: usize,
    /// When the card can go on as if it had all sums.
    pub seconds: f64,
}

impl Routed {
    /// Orders `misses`, and uses the `cut` if that ends the layer sooner.
    pub fn share(&self, costs: &MissCosts, misses: &mut [Miss], cut: Option<Cut>) -> Parts {
        let whole = self.share_at(costs, misses, Cut::default());
        let Some(cut) = cut.filter(|cut| whole.seconds > self.overlap + cut.extra_seconds) else { return whole };
        let parts = self.share_at(costs, misses, cut);
        if parts.late > 0 && parts.seconds < whole.seconds {
            parts
        } else {
            self.share_at(costs, misses, Cut::default())
        }
    }

    fn share_at(&self, costs: &MissCosts, misses: &mut [Miss], cut: Cut) -> Parts {
        let within = |misses: &mut [Miss], overlap: f64| {
            let on_cores = costs.share_prompt(misses, overlap);
            self.with_room(&misses[..on_cores])
        };
        let mut on_cores = within(misses, self.overlap);
        if self.overlap > 0.0 {
            let first_try = &mut misses[..on_cores];
            let lag = self.put_off(costs, first_try, cut, 0.0).1 - alone_seconds(costs, first_try);
            on_cores = within(misses, (self.overlap - lag).max(0.0));
        }
        let wanted = (misses.len() - on_cores) as f64 * costs.link + self.overlap;
        let (late, seconds) =
            self.put_off(costs, &mut misses[..on_cores], cut, if self.overlap > 0.0 { wanted } else { 0.0 });
        Parts { on_cores, late, cut: cut.row, seconds: seconds.max(wanted) + cut.extra_seconds }
    }

    /// How many of `misses`, from the first on, are sure to fit the early part.
    fn with_room(&self, misses: &[Miss]) -> usize {
        let ends = misses.iter().scan(0, |end, miss| {
            *end += miss.uses as usize;
            Some(*end)
        });
        ends.take_while(|&uses| uses.min(self.rows) <= self.room[0]).count()
    }

    /// Moves the late part's misses to the front, until no more help or the sums are there when `wanted`. Returns their
    /// number, and `Parts::seconds` as far as the cores decide it.
    fn put_off(&self, costs: &MissCosts, misses: &mut [Miss], cut: Cut, wanted: f64) -> (usize, f64) {
        // First those that need no second reading, with the fewest rows for their time. Then those that gain most by one.
        misses.sort_unstable_by_key(|miss| match miss.uses_from(cut.row) {
            late if late == miss.uses => (late, miss.expert),
            late => (u32::MAX - late, miss.expert),
        });
        let (rows, all_uses) = ([self.rows, self.rows - cut.row], misses.iter().map(|miss| miss.uses as usize).sum());
        // Copies go on meanwhile, and take half of the link.
        let fetch = |part: usize, uses: usize| 2.0 * self.row_seconds * uses.min(rows[part]) as f64;
        let (mut early, mut late, mut late_uses) = (alone_seconds(costs, misses), costs.core_start, 0);
        let mut end = early + fetch(0, all_uses);
        for (count, miss) in misses.iter().enumerate() {
            let own = miss.uses_from(cut.row);
            early -= costs.run_seconds(miss.uses) - costs.run_seconds(miss.uses - own);
            (late, late_uses) = (late + costs.run_seconds(own), late_uses + own as usize);
            let next = early + fetch(0, all_uses - late_uses).max(late + fetch(1, late_uses) - cut.early_seconds);
            if end <= wanted || next >= end || late_uses.min(rows[1]) > self.room[1] {
                return (count, end);
            }
            end = next;
        }
        (misses.len(), end)
    }
}

/// For the cores to run `misses` in one part.
fn alone_seconds(costs: &MissCosts, misses: &[Miss]) -> f64 {
    if misses.is_empty() {
        0.0
    } else {
        costs.core_seconds(misses.len(), misses.iter().map(|miss| miss.uses as usize).sum())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COSTS: MissCosts = MissCosts {
        link: 100.0,
        link_read: 100.0,
        core_start: 0.0,
        core_first_use: 40.0,
        core_further_use: 10.0,
        staging: 0.0,
        link_fraction: None,
    };
    const ALL_ON_CORES: MissCosts = MissCosts { link_fraction: Some(0.0), ..COSTS };
    const ROUTED: Routed = Routed { rows: 1000, room: [1000; 2], overlap: 1.0, row_seconds: 0.0 };

    fn misses(uses: &[[u32; 2]]) -> Vec<Miss> {
        uses.iter()
            .zip(0..)
            .map(|(&[uses, late_uses], expert)| Miss { expert, uses, late_uses, pinned: true })
            .collect()
    }

    fn cut(early_seconds: f64, extra_seconds: f64) -> Option<Cut> {
        Some(Cut { row: 500, early_seconds, extra_seconds })
    }

    /// The late part's experts, the cut, and the time.
    fn shared(routed: Routed, uses: &[[u32; 2]], cut: Option<Cut>) -> (Vec<u32>, usize, f64) {
        let mut misses = misses(uses);
        let parts = routed.share(&ALL_ON_CORES, &mut misses, cut);
        (misses[..parts.late].iter().map(|miss| miss.expert).collect(), parts.cut, parts.seconds)
    }

    #[test]
    fn without_a_cut_the_least_used_run_while_the_other_rows_come_back() {
        let (uses, routed) = ([[30, 0], [1, 0], [2, 0], [20, 0], [1, 0]], Routed { row_seconds: 1.0, ..ROUTED });
        assert_eq!(shared(routed, &uses, None), (vec![1, 4, 2], 0, 698.0));
        assert_eq!(shared(Routed { room: [1000, 1], ..routed }, &uses, None), (vec![1], 0, 756.0));
        assert_eq!(shared(ROUTED, &uses, None), (vec![], 0, 690.0));
    }

    #[test]
    fn experts_that_only_late_rows_use_are_put_off_before_any_is_read_twice() {
        let uses = [[20, 5], [2, 2], [20, 12], [1, 0], [1, 1]];
        assert_eq!(shared(ROUTED, &uses, cut(90.0, 0.0)), (vec![4, 1], 500, 500.0));
        assert_eq!(shared(ROUTED, &uses, cut(240.0, 0.0)), (vec![4, 1, 2], 500, 380.0));
        assert_eq!(shared(ROUTED, &uses, cut(9000.0, 0.0)), (vec![4, 1, 2, 0], 500, 330.0));
    }

    #[test]
    fn a_mixer_is_cut_only_as_far_as_that_pays() {
        let uses = [[20, 5], [2, 2], [20, 12], [1, 0], [1, 1]];
        assert_eq!(shared(ROUTED, &uses, cut(90.0, 91.0)), (vec![], 0, 590.0));
        assert_eq!(shared(Routed { overlap: 590.0, ..ROUTED }, &uses, cut(900.0, 0.0)), (vec![], 0, 590.0));
        assert_eq!(shared(Routed { overlap: 560.0, ..ROUTED }, &uses, cut(900.0, 0.0)), (vec![4], 500, 560.0));
    }

    #[test]
    fn cores_that_go_on_beside_the_mixer_take_more() {
        let on_cores = |cut| ROUTED.share(&COSTS, &mut misses(&[[2, 2]; 30]), cut).on_cores;
        assert_eq!([None, cut(300.0, 0.0)].map(on_cores), [20, 22]);
    }

    #[test]
    fn only_a_span_with_more_rows_than_there_is_room_for_limits_the_uses() {
        let on_cores = |rows| {
            let routed = Routed { rows, room: [8192; 2], ..ROUTED };
            routed.share(&ALL_ON_CORES, &mut misses(&[[3000, 0], [5191, 0], [1, 0], [6000, 0]]), None).on_cores
        };
        assert_eq!([8192, 8193].map(on_cores), [4, 3]);
    }
}
