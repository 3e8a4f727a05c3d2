//! Brings a decode step's missing experts two layers early, while the link would be idle. See `landing.cuh`.
//!
//! Each layer also applies a later one's router to its own input, and posts the result. The host copies the likeliest
//! of those experts that the card lacks to one of the banks that the layers use in turn. A wrong guess costs the link
//! some time and changes nothing else, and a copy that is overdue is read from RAM as any other miss. The cores are told
//! to expect the guessed experts that are not copied, and the runners-up.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use esker_device::{Cores, DECODE_ROWS, Error, Result};
use esker_model::Experts;
use esker_plan::guesses::{DISTANCE, MOST_RANKS, Trust, guessed_ranks};
use esker_plan::share::MissCosts;

use super::{Cache, IN_RAM, Store};
use crate::blocks::Landing;
use crate::driver::{Context, PinnedBuffer, Stream};
use crate::link::flush;

// Bytes of `Board` in `landing.cuh`.
const REPORT: usize = size_of::<[u64; Landing::PLACES]>();
const GUESSES: usize = REPORT + 64;

/// A layer's time without its misses is a mean over about so many steps.
const TIMED_STEPS: f64 = 8.0;

/// A copy is awaited for so many times as long as it should take.
const PATIENCE: f64 = 3.0;

/// What a layer has posted with its guesses: `board_report`.
#[derive(Clone, Copy)]
pub struct Posted {
    /// The layer that guesses.
    pub by: usize,
    /// Whether it leaves work in the mailbox too.
    pub has_cores: bool,
    awaits_copies: bool,
    over_link: u32,
    /// A bit for each row whose guesses are void.
    dropped: u32,
}

/// A guess at an expert that the card lacks.
#[derive(Clone, Copy)]
struct Guess {
    expert: u32,
    /// Its best in any row.
    rank: usize,
    /// A bit for each row that is guessed to use it. A runner-up has none.
    rows: u32,
}

/// What has been done about a layer's guessed misses.
#[derive(Clone, Copy, Default)]
struct Sent {
    copies: usize,
    left: usize,
}

/// What `fetch` works with.
pub struct Sources<'a> {
    pub cache: &'a Cache,
    pub store: &'a Store,
    pub link: &'a Stream,
    pub cores: &'a dyn Cores,
    /// Of the layer that is guessed at.
    pub experts: &'a Experts,
    pub costs: MissCosts,
    /// For the layer that guesses to read an expert over the link.
    pub read_seconds: f64,
    /// For which attention will read pages over the link before the guesses are wanted.
    pub page_seconds: f64,
}

pub struct Guesses {
    boards: PinnedBuffer,
    landing: Landing,
    /// The layers that are guessed at, rising, each with the experts that a row uses.
    layers: Vec<(usize, usize)>,
    /// Of `layers`, the first that this step has yet to post. All are past in a step that does not guess.
    next: usize,
    rows: usize,
    /// By layer: this step's guesses, the likeliest first.
    missing: Vec<Vec<Guess>>,
    sent: Vec<Sent>,
    /// By layer: how long the card takes to reach its router, once the layer before has all its experts. The
    /// last layers post nothing to time them by.
    approach_seconds: Vec<Option<f64>>,
    /// The last layer that has posted, and when it had all its experts.
    unblocked: Option<(usize, Instant)>,
    /// When the link will be through with what it has been given.
    link_free: Instant,
    batches: u32,
    failure: Option<Error>,
    pub trust: Trust,
}

impl Guesses {
    pub const BOARD_BYTES: usize = GUESSES + DECODE_ROWS * MOST_RANKS * size_of::<u32>();

    pub fn new(context: &Context, all_layers: usize, layers: Vec<(usize, usize)>, landing: Landing) -> Result<Self> {
        Ok(Self {
            boards: PinnedBuffer::new(context, all_layers * Self::BOARD_BYTES)?,
            next: layers.len(),
            rows: 0,
            missing: (0..all_layers).map(|_| Vec::with_capacity(DECODE_ROWS * MOST_RANKS)).collect(),
            sent: vec![Sent::default(); all_layers],
            approach_seconds: vec![None; all_layers],
            unblocked: None,
            link_free: Instant::now(),
            batches: 0,
            failure: None,
            trust: Trust::new(layers.first().map_or(0, |&(_, used)| used)),
            landing,
            layers,
        })
    }

    /// Where the card sees the boards.
    pub fn address(&self) -> u64 {
        self.boards.address()
    }

    pub fn covers_any(&self) -> bool {
        !self.layers.is_empty()
    }

    pub fn covers(&self, layer: usize) -> bool {
        self.layers.iter().any(|&(own, _)| own == layer)
    }

    /// That a copy spares a miss, as a mean over all guesses.
    pub fn chance(&self) -> f64 {
        self.layers.first().map_or(0.0, |&(_, used)| self.trust.mean(used))
    }

    fn word(&self, layer: usize, offset: usize) -> &AtomicU32 {
        assert!(layer < self.missing.len() && offset < Self::BOARD_BYTES);
        // SAFETY: the word is within the buffer, aligned, and only ever accessed whole, here and on the card.
        unsafe { AtomicU32::from_ptr(self.boards.host().add(layer * Self::BOARD_BYTES + offset).cast()) }
    }

    fn promise(&self, layer: usize, place: usize) -> &AtomicU64 {
        assert!(layer < self.missing.len() && place < Landing::PLACES);
        // SAFETY: as in `word`. The promises start a board.
        unsafe { AtomicU64::from_ptr(self.boards.host().add(layer * Self::BOARD_BYTES).cast::<u64>().add(place)) }
    }

    /// Precedes a step that guesses.
    pub fn open(&mut self, rows: usize) {
        (self.next, self.rows, self.unblocked) = (0, rows, None);
        self.sent.fill(Sent::default());
    }

    /// Follows a step: the experts that it has had copied.
    pub fn take_copies(&mut self) -> u64 {
        self.sent.iter_mut().map(|sent| std::mem::take(&mut sent.copies) as u64).sum()
    }

    /// The link has been given so much to do.
    pub fn note_traffic(&mut self, seconds: f64) {
        self.link_free = self.link_free.max(Instant::now()) + Duration::from_secs_f64(seconds);
    }

    /// The newest post that has not been followed. Any before it is passed over.
    pub fn posted(&mut self) -> Option<Posted> {
        let report = |own: &Self, next: usize| {
            let report = own.word(own.layers.get(next)?.0, REPORT).load(Ordering::Acquire);
            (report != 0).then_some(report)
        };
        let mut word = report(self, self.next)?;
        while let Some(newer) = report(self, self.next + 1) {
            (self.next, word) = (self.next + 1, newer);
        }
        let by = self.layers[self.next].0 - DISTANCE;
        let [has_cores, awaits_copies] = [2, 4].map(|bit| word & bit != 0);
        Some(Posted { by, has_cores, awaits_copies, over_link: word >> 8 & 255, dropped: word >> 16 })
    }

    /// Queues the copies that are worth making. The layer that has posted waits `core_seconds` for the cores.
    pub fn fetch(&mut self, posted: Posted, core_seconds: f64, sources: &Sources) {
        let (now, Posted { by, .. }, costs) = (Instant::now(), posted, sources.costs);
        if let Some((_, since)) = self.unblocked.filter(|&(last, _)| last + 1 == by) {
            let seconds = now.saturating_duration_since(since).as_secs_f64();
            let mean = self.approach_seconds[by].get_or_insert(seconds);
            // A layer that was held up counts as twice the usual.
            *mean += (seconds.min(2.0 * *mean + costs.core_start) - *mean) / TIMED_STEPS;
        }
        let (layer, reads) = (by + DISTANCE, f64::from(posted.over_link) * sources.read_seconds);
        let on_their_way = self.follow_link(posted, now, costs.link);
        self.note_traffic(reads);
        self.unblocked = Some((by, now + Duration::from_secs_f64(on_their_way + reads)));
        self.list_missing(layer, posted.dropped, sources.cache);
        self.next += 1;

        let busy = self.link_free.saturating_duration_since(now).as_secs_f64();
        let approach = |own: usize| self.approach_seconds[own].or(self.approach_seconds[by]).unwrap_or(0.0);
        let through = (by + 1..layer).fold((on_their_way + reads).max(core_seconds), |time, between| {
            let Sent { copies, left } = self.sent[between];
            let cores = if left > 0 { costs.core_seconds(left, left) } else { 0.0 };
            (time + approach(between) + cores).max(if copies > 0 { busy } else { 0.0 })
        });
        if let Err(error) = self.send(layer, busy, through + approach(layer) - sources.page_seconds, sources) {
            self.failure.get_or_insert(error);
        }
    }

    /// Corrects `link_free` by whether the posting layer's copies have landed. Returns the seconds until they will.
    fn follow_link(&mut self, posted: Posted, now: Instant, copy_seconds: f64) -> f64 {
        let behind: usize = self.sent[posted.by + 1..posted.by + DISTANCE].iter().map(|sent| sent.copies).sum();
        let behind = behind as f64 * copy_seconds;
        let expected = self.link_free.saturating_duration_since(now).as_secs_f64() - behind;
        let own = if posted.awaits_copies { expected.max(copy_seconds / 2.0) } else { 0.0 };
        // A layer looks at its copies only if it has misses.
        let have_landed = self.sent[posted.by].copies > 0 && (posted.has_cores || posted.over_link > 0);
        if posted.awaits_copies || have_landed && expected > 0.0 {
            self.link_free = now + Duration::from_secs_f64(own + behind);
        }
        own
    }

    /// Follows the cores' answer for the layer that has posted last.
    pub fn note_answer(&mut self) {
        self.unblocked.iter_mut().for_each(|(_, since)| *since = Instant::now().max(*since));
    }

    /// Nothing orders the guesses with the report, so one that has not arrived is left out.
    fn list_missing(&mut self, layer: usize, dropped: u32, cache: &Cache) {
        let (used, entries) = (self.layers[self.next].1, cache.entries(layer));
        let mut missing = std::mem::take(&mut self.missing[layer]);
        let ranks = guessed_ranks(entries.len(), used);
        let rows = (0..self.rows).filter(|row| dropped >> row & 1 == 0);
        for (rank, row) in (0..ranks).flat_map(|rank| rows.clone().map(move |row| (rank, row))) {
            let guess = self.word(layer, GUESSES + 4 * (row * ranks + rank)).load(Ordering::Relaxed).checked_sub(1);
            let Some(expert) = guess.filter(|&expert| entries[expert as usize] & IN_RAM != 0) else { continue };
            let rows = u32::from(rank < used) << row;
            match missing.iter_mut().find(|known| known.expert == expert) {
                Some(known) => known.rows |= rows,
                None => missing.push(Guess { expert, rank, rows }),
            }
        }
        // An expert of several rows is surer, and costs the cores more. One of a later row is likelier to be used again.
        missing.sort_unstable_by_key(|it| (Reverse(it.rows.count_ones()), it.rank, Reverse(it.rows)));
        self.missing[layer] = missing;
    }

    /// From now on the link is `busy` for so many seconds, and the layer's experts are `due` in so many.
    fn send(&mut self, layer: usize, busy: f64, due: f64, sources: &Sources) -> Result<()> {
        let (&Sources { cache, store, link, cores, costs, .. }, missing) = (sources, &self.missing[layer]);
        let is_pinned = |guess: &&Guess| cache.entries(layer)[guess.expert as usize] != IN_RAM;
        let weights = |expert| &store.weights(layer)[store.offset(layer, expert)..][..cache.shapes[layer].bytes_each];
        let best = &missing[..missing.partition_point(|guess| guess.rows != 0)];
        let likely = best.iter().filter(is_pinned).filter_map(|it| Some((it.expert, self.trust.chance(it.rank)?)));
        let chances = likely.clone().map(|(_, chance)| chance).take(self.landing.places());
        let copies = esker_plan::guesses::copies(&costs, best.len(), chances, [busy, due]);
        let copied = likely.take(copies).map(|(expert, _)| expert);
        let left = missing.iter().filter(|it| copied.clone().all(|expert| expert != it.expert));
        let mut left = left.filter(|it| self.trust.is_worth_preparing(it.rank)).map(|it| weights(it.expert));
        // SAFETY: no place in RAM is refilled where steps guess, and the tier has the cores forget before its store goes.
        unsafe { cores.expect(sources.experts, &mut left) };
        self.sent[layer] = Sent { copies, left: best.len() - copies };
        if copies == 0 {
            return Ok(());
        }
        self.batches = self.batches.wrapping_add(1);
        let places =
            copied.clone().enumerate().map(|(place, it)| (self.landing.place(layer, place), &raw const *weights(it)));
        // SAFETY: no place in RAM is refilled where steps guess, and the store waits for the card to unpin.
        unsafe { link.upload_all(places) }?;
        link.signal(self.landing.flag(layer), self.batches)?;
        let patience_us = (1e6 * PATIENCE * (busy + copies as f64 * costs.link)) as u16;
        for (place, expert) in copied.enumerate() {
            let promise = u64::from(self.batches) << 32 | u64::from(patience_us) << 16 | u64::from(1 + expert);
            self.promise(layer, place).store(promise, Ordering::Release);
        }
        self.note_traffic(copies as f64 * costs.link);
        flush(link)
    }

    /// Once the step is routed: learns from the experts that a layer's rows have used, if all were routed there.
    pub fn judge(&mut self, layer: usize, routing: Option<&[u32]>) {
        for Guess { expert, rank, .. } in self.missing[layer].drain(..) {
            routing.into_iter().for_each(|routing| self.trust.observe_guess(rank, routing.contains(&expert)));
        }
    }

    /// Follows `judge`. Copies may outlast their step: no later one looks at a place before its own copy, which is behind them.
    pub fn close(&mut self) -> Result<()> {
        for &(layer, used) in &self.layers {
            (0..Landing::PLACES).for_each(|place| self.promise(layer, place).store(0, Ordering::Relaxed));
            let words = [REPORT]
                .into_iter()
                .chain((0..self.rows * guessed_ranks(usize::MAX, used)).map(|place| GUESSES + 4 * place));
            words.for_each(|offset| self.word(layer, offset).store(0, Ordering::Relaxed));
        }
        self.next = self.layers.len();
        self.failure.take().map_or(Ok(()), Err)
    }
}
