//! The area through which a prompt's missing experts pass the card, and the guesses that fill it early.
//!
//! Layers fill it from its two ends in turn. Before one reaches the experts of the layer before, the link waits for the card
//! to be done with those. The host waits for each layer's routing, so all still earlier work is over.

use std::ops::Range;

use esker_device::Result;
use esker_plan::pool::LayerExperts;
use esker_plan::share::turns;

use super::{Cache, Tier, experts_of};
use crate::catalog::Queue;
use crate::driver::{Context, Event, PinnedBuffer};
use crate::link::{Link, SEGMENT_BYTES, flush};

/// An expert takes another's slot from the staging area if it is expected to be used this many times more.
const KEEP_GAIN: f32 = 1.0;

/// In ranking guesses, an expert's past counts so much beside what is foreseen: enough to break ties.
const PAST_SHARE: f32 = 0.1;

/// Of a layer's time on the card, the most that its experts take.
const AHEAD_SHARE: f64 = 0.5;

/// The guesses that a window is expected to bring make so many batches. The last waits until the link asks for it, as
/// any further ones do.
const WINDOW_BATCHES: usize = 16;

pub struct Staging {
    area: Range<u64>,
    fills_downwards: bool,
    /// What the layer before has at the other end, and when the card is done with that.
    earlier_bytes: usize,
    vacated: Event,
    /// In the order of their places from the end that is being filled, and from the other.
    pub staged: Vec<u32>,
    earlier_staged: Vec<u32>,
    /// What goes to the link next.
    pub wanted: Vec<u32>,
    /// The guesses that have not gone to the link, the likeliest last, and how many it gets at a time.
    unsent: Vec<u32>,
    batch: usize,
    /// Likewise the unpinned ones that are due or are foreseen to cross anyway, which wait until the cores are free; and
    /// the unpinned share of all that were due.
    deferred: Vec<u32>,
    pub deferred_share: f64,
    /// By expert of the next layer: the share of the rows that is foreseen to use it. Empty if nothing is.
    foreseen: Vec<f32>,
    /// A layer's entries, with the staged experts in them.
    table: PinnedBuffer,
}

impl Staging {
    pub fn new(context: &Context, experts: usize) -> Result<Self> {
        Ok(Self {
            area: 0..0,
            fills_downwards: false,
            earlier_bytes: 0,
            vacated: Event::new(context)?,
            staged: Vec::with_capacity(experts),
            earlier_staged: Vec::with_capacity(experts),
            wanted: Vec::with_capacity(experts),
            unsent: Vec::with_capacity(experts),
            batch: 0,
            deferred: Vec::with_capacity(experts),
            deferred_share: 0.0,
            foreseen: Vec::with_capacity(experts),
            table: PinnedBuffer::new(context, 8 * experts)?,
        })
    }

    pub fn begin_span(&mut self, area: Range<u64>) {
        (self.area, self.earlier_bytes) = (area, 0);
        self.foreseen.clear();
    }

    fn bytes(&self) -> usize {
        (self.area.end - self.area.start) as usize
    }

    /// The lowest address of some `places` for experts of so many `bytes`.
    fn address(&self, places: Range<usize>, bytes: usize) -> u64 {
        if self.fills_downwards {
            self.area.end - (places.end * bytes) as u64
        } else {
            self.area.start + (places.start * bytes) as u64
        }
    }

    /// `picks` is the likely routing of so many `rows` in the next layer, which has so many `experts`.
    pub fn foresee(&mut self, picks: &[u32], rows: usize, experts: usize) {
        self.foreseen.clear();
        self.foreseen.resize(experts, 0.0);
        picks.iter().for_each(|&expert| self.foreseen[expert as usize] += 1.0 / rows as f32);
    }

    fn foreseen(&self, expert: u32) -> f32 {
        self.foreseen.get(expert as usize).copied().unwrap_or(0.0)
    }

    pub fn foreseen_uses(&self, expert: u32, rows: usize) -> u32 {
        (self.foreseen(expert) * rows as f32).round() as u32
    }

    pub fn can_top_up(&self) -> bool {
        !self.deferred.is_empty() || self.batch > 0 && !self.unsent.is_empty()
    }

    /// Closes the layer's end, and returns the address of its table.
    pub fn close(&mut self, cache: &Cache, layer: usize) -> u64 {
        let LayerExperts { count, bytes_each } = cache.shapes[layer];
        self.table.as_mut_slice::<u64>()[..count].copy_from_slice(cache.entries(layer));
        for (place, &expert) in self.staged.iter().enumerate() {
            self.table.as_mut_slice::<u64>()[expert as usize] = self.address(place..place + 1, bytes_each);
        }
        self.earlier_bytes = self.staged.len() * bytes_each;
        std::mem::swap(&mut self.staged, &mut self.earlier_staged);
        self.table.address()
    }
}

/// Moves the last `count` of `from` to the end of `to`.
fn move_last(to: &mut Vec<u32>, from: &mut Vec<u32>, count: usize) {
    to.extend(from.drain(from.len().saturating_sub(count)..));
}

impl Tier {
    /// How many of a layer's experts the link brings in `seconds`, if it may take any that it likes and must stage
    /// this share of them.
    fn guesses(&self, layer: usize, seconds: f64, unpinned: f64) -> usize {
        let costs = &self.costs[layer];
        let each = costs.link.max(unpinned * costs.staging);
        if costs.may_copy_ahead() { (seconds / each) as usize } else { 0 }
    }

    /// The area for a span of `rows` rows through the first `layers`, if only `slots` keep their experts: what any layer
    /// may stage, and what the link brings for the next while the card multiplies. Pinning has no say in it.
    pub fn area_bytes(
        &self,
        cache: &Cache,
        layers: usize,
        slots: Range<u64>,
        rows: usize,
        layer_seconds: f64,
    ) -> usize {
        let each = cache.missing_within(slots).into_iter().take(layers).enumerate().filter_map(|(layer, missing)| {
            let uses = rows * experts_of(&self.model.layers[self.layers.start + layer])?.used;
            let staged = missing.min(self.guesses(layer, layer_seconds, 0.0).saturating_add(uses));
            let ahead = staged.min(self.guesses(layer, AHEAD_SHARE * layer_seconds, 0.0));
            Some((staged + ahead) * cache.shapes[layer].bytes_each)
        });
        each.max().unwrap_or(0)
    }

    /// Opens the layer's end. Lists the guesses that leave room for what the layer's `rows` may want besides, and
    /// sends those that should arrive within `seconds`, as far as that needs no cores. Some pinned ones are held back to
    /// fill the gaps between the staged ones, if the link has enough for as long as the cores run their own experts.
    pub(super) fn stage_guesses(
        &mut self,
        cache: &Cache,
        link: &mut Link,
        layer: usize,
        rows: usize,
        seconds: f64,
    ) -> Result<()> {
        self.rank_guesses(cache, layer);
        let uses = rows * self.used(layer);
        let room = self.staging.bytes() / cache.shapes[layer].bytes_each;
        let spare = if room >= cache.missing(layer).count() { room } else { room.saturating_sub(uses) };
        self.ranking.truncate(spare.min(uses));
        let expected = self.guesses(layer, seconds, self.store.unpinned_share());
        let least_uses = if expected > 0 { self.least_staged_uses(layer, rows) } else { None }.unwrap_or(u32::MAX);
        let (costs, staging) = (self.span_costs_lately(layer), &mut self.staging);
        staging.batch = expected / WINDOW_BATCHES;
        let (due, mut due_pinned) = (self.ranking.len().min(expected - staging.batch), 0);
        staging.deferred.clear();
        staging.unsent.clear();
        for (rank, &(_, expert)) in self.ranking.iter().enumerate().rev() {
            let is_pinned = self.store.is_pinned(layer, expert);
            let is_deferred = !is_pinned && (rank < due || staging.foreseen_uses(expert, rows) >= least_uses);
            due_pinned += usize::from(is_pinned && rank < due);
            if is_deferred { &mut staging.deferred } else { &mut staging.unsent }.push(expert);
        }
        staging.deferred_share = (due - due_pinned) as f64 / due.max(1) as f64;
        let beside_cores = self.prompt_slowness.factor * self.core_parts.pending_seconds() / costs.link;
        let held_back =
            costs.pinned_meanwhile(staging.deferred.len()).min(due_pinned.saturating_sub(beside_cores.ceil() as usize));
        staging.wanted.clear();
        move_last(&mut staging.wanted, &mut staging.unsent, due_pinned - held_back);
        staging.fills_downwards ^= true;
        staging.staged.clear();
        staging.foreseen.clear();
        self.stage_wanted(cache, link, layer)?;
        flush(&link.stream)
    }

    /// Leaves the layer's missing experts that RAM holds in `ranking`, the likeliest first.
    fn rank_guesses(&mut self, cache: &Cache, layer: usize) {
        let rank = |expert| self.staging.foreseen(expert) + PAST_SHARE * self.popularity.chance(layer, expert);
        self.ranking.clear();
        let in_ram = cache.missing(layer).filter(|&expert| self.store.holds(layer, expert));
        self.ranking.extend(in_ram.map(|expert| (rank(expert), expert)));
        self.ranking.sort_unstable_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
    }

    /// The experts that a row uses in a layer that has any.
    fn used(&self, layer: usize) -> usize {
        experts_of(&self.model.layers[self.layers.start + layer]).expect("it has a routing").used
    }

    /// Gives the link a batch of the deferred guesses, with the pinned ones that it has time for meanwhile. Or else, if it
    /// has run out, a batch of further ones.
    pub(super) fn top_up(&mut self, cache: &Cache, link: &mut Link, layer: usize) -> Result<()> {
        let costs = self.span_costs_lately(layer);
        let Staging { wanted, unsent, deferred, batch, .. } = &mut self.staging;
        wanted.clear();
        if !deferred.is_empty() {
            move_last(wanted, deferred, (*batch).max(1));
            let pinned = unsent.iter().rev().take_while(|&&expert| self.store.is_pinned(layer, expert));
            let count = pinned.take(costs.pinned_meanwhile(wanted.len())).count();
            move_last(wanted, unsent, count);
        } else if link.stream.is_done()? {
            move_last(wanted, unsent, *batch);
        } else {
            return Ok(());
        }
        self.stage_wanted(cache, link, layer)?;
        flush(&link.stream)
    }

    /// Copies `wanted` to the next places. The cores can stage only a little ahead of the link, so their experts take turns
    /// with the pinned ones that it has time for meanwhile. Those all go first where the disk may hold the cores up.
    pub(super) fn stage_wanted(&mut self, cache: &Cache, link: &mut Link, layer: usize) -> Result<()> {
        let (costs, bytes) = (self.span_costs_lately(layer), cache.shapes[layer].bytes_each);
        let (count, staging, store) = (self.staging.wanted.len(), &mut self.staging, &self.store);
        assert!((staging.staged.len() + count) * bytes <= staging.bytes(), "the area was sized for this span");
        staging.wanted.sort_unstable_by_key(|&expert| (store.is_pinned(layer, expert), expert));
        let unpinned = staging.wanted.partition_point(|&expert| !store.is_pinned(layer, expert));
        let may_read_disk = store.is_mapped || staging.wanted.iter().any(|&expert| !store.holds(layer, expert));
        let pinned_beside = |unpinned| if may_read_disk { usize::MAX } else { costs.pinned_meanwhile(unpinned) };
        for turn in turns([unpinned, count], (SEGMENT_BYTES / bytes).max(1), pinned_beside) {
            let Staging { wanted, staged, .. } = &mut self.staging;
            let first = staged.len();
            turn.into_iter().for_each(|part| staged.extend(&wanted[part]));
            let places = first..staged.len();
            self.send_when_free(link, layer, places, bytes)?;
        }
        Ok(())
    }

    fn send_when_free(&mut self, link: &mut Link, layer: usize, places: Range<usize>, bytes: usize) -> Result<()> {
        let free = ((self.staging.bytes() - self.staging.earlier_bytes) / bytes).clamp(places.start, places.end);
        self.send_staged(link, layer, places.start..free, bytes)?;
        if free < places.end {
            link.stream.wait(&self.staging.vacated)?;
            self.staging.earlier_bytes = 0;
        }
        self.send_staged(link, layer, free..places.end, bytes)
    }

    fn send_staged(&mut self, link: &mut Link, layer: usize, places: Range<usize>, bytes: usize) -> Result<()> {
        let (to, experts) = (self.staging.address(places.clone(), bytes), &mut self.staging.staged[places]);
        self.store.send(link, &*self.cores, layer, experts, to)?;
        if self.staging.fills_downwards {
            experts.reverse();
        }
        Ok(())
    }

    /// Follows a layer's products. Moves its staged experts that the reply is likely to want into the cache, which costs the
    /// link nothing.
    pub(super) fn keep_hot(&mut self, cache: &mut Cache, queue: &Queue, layer: usize) -> Result<()> {
        let (Staging { table, earlier_staged: staged, .. }, worth) =
            (&mut self.staging, |expert| self.popularity.worth(layer, expert));
        staged.sort_unstable_by(|&a, &b| worth(b).total_cmp(&worth(a)).then(a.cmp(&b)));
        self.ranking.clear();
        let held = (0..cache.shapes[layer].count as u32).filter(|&expert| cache.holds(layer, expert));
        self.ranking.extend(held.map(|expert| (worth(expert), expert)));
        self.ranking.sort_unstable_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
        for &expert in &*staged {
            if cache.free_slots(layer) == 0 {
                match self.ranking.pop() {
                    Some((coldest, victim)) if worth(expert) > coldest + KEEP_GAIN => {
                        cache.evict(&self.store, layer, victim)
                    }
                    _ => break,
                }
            }
            let from = table.as_slice::<u64>()[expert as usize];
            queue.stream.copy(cache.reserve(layer, expert), from, cache.shapes[layer].bytes_each)?;
            cache.publish(layer, expert);
            self.admissions += 1;
        }
        self.staging.vacated.record(&queue.stream)
    }
}
