//! Which experts deserve a card's slots.
//!
//! Each layer has its own slots. A miss that crosses the link takes the slot of one of the coldest experts. Any other
//! admission is a separate copy that the policy asks for when it expects the copy to pay.
//!
//! Nothing here allocates after [`Popularity::new`], except
//! [`Popularity::to_bytes`] and the caller's list of swaps, and the same calls always give the same answers.

mod profile;
mod swaps;
#[cfg(test)]
mod tests;
mod usage;

pub use profile::ProfileError;
pub use swaps::{Room, Swap};

use swaps::{Offer, Shortlist};
use usage::Usage;

/// The most rows at the end of a prompt whose own routing is worth passing to [`Popularity::observe_prompt`].
pub const LAST_ROWS: usize = 32;

/// How much each expert of each layer has been used lately, and what should follow from that.
pub struct Popularity {
    usage: Vec<Usage>,
    shortlists: Vec<Shortlist>,
    /// Room for one offer an expert; empty between calls.
    offers: Vec<Offer>,
    /// The layer whose shortlist is next to be drawn up afresh.
    next_scan: usize,
}

impl Popularity {
    /// Knows nothing yet. A dense layer has 0 experts.
    pub fn new(experts_per_layer: &[usize]) -> Self {
        let fits = experts_per_layer.len() <= 1 << 12 && experts_per_layer.iter().all(|&experts| experts <= 1 << 20);
        assert!(fits, "an offer packs the layer into 12 bits and the expert into 20");
        Self {
            usage: experts_per_layer.iter().map(|&experts| Usage::new(experts)).collect(),
            shortlists: experts_per_layer.iter().map(|&experts| Shortlist::new(experts)).collect(),
            offers: Vec::with_capacity(experts_per_layer.iter().sum()),
            next_scan: 0,
        }
    }

    /// Records the experts that one decoded row used in `layer`.
    pub fn observe_token(&mut self, layer: usize, experts: &[u32]) {
        self.usage[layer].add_token(experts);
        let shortlist = &mut self.shortlists[layer];
        experts.iter().for_each(|&expert| shortlist.nominate(expert));
    }

    /// Records a read of `rows` rows, of which `counts[e]` used expert `e` in `layer`.
    ///
    /// `last_rows` is the routing of up to [`LAST_ROWS`] final rows, oldest first, and may be empty. `counts` includes
    /// those rows.
    pub fn observe_prompt(&mut self, layer: usize, counts: &[u32], rows: usize, last_rows: &[u32]) {
        let uses: usize = counts.iter().map(|&count| count as usize).sum();
        if rows == 0 || uses < rows {
            return;
        }
        let usage = &mut self.usage[layer];
        let last_rows = last_rows.chunks_exact(uses / rows);
        usage.add_average(counts, rows, rows.saturating_sub(last_rows.len()));
        last_rows.for_each(|row| usage.add_token(row));
        self.shortlists[layer].expire();
    }

    /// From now on no other expert is worth more than this one, so none takes its slot. Its uses still count.
    pub fn anchor(&mut self, layer: usize, expert: u32) {
        self.usage[layer].anchor(expert);
        self.shortlists[layer].expire();
    }

    /// The estimated probability that the next token uses this expert.
    pub fn chance(&self, layer: usize, expert: u32) -> f32 {
        self.usage[layer].chance().of(expert)
    }

    /// The uses to expect of this expert over the time that it would stay in the cache.
    pub fn worth(&self, layer: usize, expert: u32) -> f32 {
        self.usage[layer].worth().of(expert)
    }
}
