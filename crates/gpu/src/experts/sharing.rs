//! Shares the misses of a span's routed layer out between the link and the cores' two parts.

use esker_plan::cache::LAST_ROWS;
use esker_plan::parts::{Cut, Parts, Routed};
use esker_plan::share::{Miss, MissCosts};

use super::core_parts::{Part, ROOM};
use super::core_rows::ExpertUses;
use super::staging::Staging;
use super::{Cache, IN_RAM, Tier, experts_of};

pub struct Sharing {
    /// By expert: all its uses, and those after the cut.
    counts: [Vec<u32>; 2],
    misses: Vec<Miss>,
}

impl Sharing {
    pub fn new(experts: usize) -> Self {
        Self { counts: [0; 2].map(|_| Vec::with_capacity(experts)), misses: Vec::with_capacity(experts) }
    }
}

impl Tier {
    pub(super) fn span_costs_lately(&self, layer: usize) -> MissCosts {
        let costs = self.span_costs[layer];
        MissCosts { link: self.streaming.link_pace.factor() * costs.link, ..costs.with(self.prompt_slowness) }
    }

    /// The fewest uses with which an unpinned expert of `ranking` would cross the link, if so many `rows` were routed as foreseen.
    pub(super) fn least_staged_uses(&mut self, layer: usize, rows: usize) -> Option<u32> {
        if self.store.is_all_pinned() {
            return None;
        }
        let (costs, misses) = (self.span_costs_lately(layer), &mut self.sharing.misses);
        misses.clear();
        misses.extend(self.ranking.iter().filter_map(|&(_, expert)| {
            let (uses, pinned) = (self.staging.foreseen_uses(expert, rows), self.store.is_pinned(layer, expert));
            (uses > 0).then_some(Miss { expert, uses, late_uses: 0, pinned })
        }));
        let on_cores = costs.share_prompt(misses, 0.0);
        misses[on_cores..].iter().find(|miss| !miss.pinned).map(|miss| miss.uses)
    }

    /// Lists the cores' parts, and leaves the link's experts in `wanted`. `overlap` is as in `Routed`.
    pub(super) fn share_out(&mut self, cache: &Cache, layer: usize, rows: usize, overlap: f64, cut: Option<Cut>) {
        let lately = self.span_costs_lately(layer);
        let experts = experts_of(&self.model.layers[self.layers.start + layer]).expect("it has a routing");
        let (Sharing { counts: [counts, late_counts], misses }, Staging { wanted, staged, .. }) =
            (&mut self.sharing, &mut self.staging);
        let chosen = &self.streaming.chosen.as_slice::<u32>()[..rows * experts.used];
        let (early, late) = chosen.split_at(cut.map_or(0, |cut| cut.row) * experts.used);
        late_counts.clear();
        late_counts.resize(experts.count(), 0);
        late.iter().for_each(|&expert| late_counts[expert as usize] += 1);
        counts.clone_from(late_counts);
        early.iter().for_each(|&expert| counts[expert as usize] += 1);
        self.popularity.observe_prompt(layer, counts, rows, &chosen[rows.saturating_sub(LAST_ROWS) * experts.used..]);

        tracing::debug!(
            layer,
            format = %experts.gate.format,
            weights = 3 * experts.gate.rows * experts.gate.cols,
            bytes = experts.expert_bytes(),
            missing = ?Vec::from_iter(cache.missing(layer).map(|it| counts[it as usize]).filter(|&uses| uses > 0)),
            "routed"
        );

        staged.iter().for_each(|&expert| counts[expert as usize] = 0);
        misses.clear();
        wanted.clear();
        for (expert, (&uses, &entry)) in (0..).zip(counts.iter().zip(cache.entries(layer))) {
            if uses == 0 || entry & IN_RAM == 0 {
                continue;
            } else if self.store.holds(layer, expert) {
                let (late_uses, pinned) = (late_counts[expert as usize], self.store.is_pinned(layer, expert));
                misses.push(Miss { expert, uses, late_uses, pinned });
            } else {
                wanted.push(expert);
            }
        }
        let costs = self.span_costs[layer];
        let row_seconds = lately.link * (4 * self.model.width) as f64 / cache.shapes[layer].bytes_each as f64;
        let Parts { on_cores, late, cut, .. } =
            Routed { rows, room: ROOM, overlap, row_seconds }.share(&lately, misses, cut);
        wanted.extend(misses[on_cores..].iter().map(|miss| miss.expert));
        tracing::debug!(guessed = staged.len(), asked = wanted.len(), cut, "link");

        let early = misses[..on_cores].iter().enumerate().map(|(index, miss)| match miss.expert {
            expert if index < late => ExpertUses { expert, count: miss.uses - miss.uses_from(cut), rows: 0..cut },
            expert => ExpertUses { expert, count: miss.uses, rows: 0..rows },
        });
        let late = misses[..late].iter().map(|miss| ExpertUses {
            expert: miss.expert,
            count: miss.uses_from(cut),
            rows: cut..rows,
        });
        let parts = &mut self.core_parts;
        parts.begin(cut);
        parts.list(Part::Early, (experts, &costs), &*self.cores, chosen, early);
        parts.list(Part::Late, (experts, &costs), &*self.cores, chosen, late);
    }
}
