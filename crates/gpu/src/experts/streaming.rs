//! Brings a prompt's missing experts past the card, layer by layer.
//!
//! While the card still works towards a layer's routing, the link stages the experts that are foreseen to be used most.
//! Then the cores take the least used of the rest and the link brings the others.
//!
//! Where it can, the link is given the next layer's guesses before the cores start. Then it does not wait for them, and
//! they can go on while the card multiplies.

use std::time::Instant;

use esker_device::Result;
use esker_model::Mixer;
use esker_plan::cache::LAST_ROWS;
use esker_plan::share::{LinkPace, Miss, MissCosts};

use super::core_rows::with_room;
use super::mailbox::MOST_USES;
use super::staging::Staging;
use super::{Cache, IN_RAM, Tier, experts_of};
use crate::blocks::{CoreShare, ExpertBlock, Wiring};
use crate::catalog::Queue;
use crate::driver::{Context, Event, PinnedBuffer};
use crate::link::{Link, flush};
use crate::scratch::Pass;

/// Of a layer's time on the card, the least that its experts take. It stands in until a span has measured them.
const PRODUCTS_SHARE: f64 = 0.3;

pub struct Streaming {
    /// The span's routing, and what is foreseen of the next layer's.
    chosen: PinnedBuffer,
    picks: PinnedBuffer,
    handed_over: Event,
    counts: Vec<u32>,
    misses: Vec<Miss>,
    /// The layer whose guesses were queued beside the one before it.
    pub(super) guessed_ahead: Option<usize>,
    /// When the link became free for a layer's guesses, and when that layer's routing was known.
    freed: Event,
    routed: Event,
    /// The time between them, with the host's for sharing out, in this span's last layers with attention and with a
    /// delta net. At first an estimate.
    window_seconds: [f64; 2],
    /// Around the card's products for a layer's experts, and whether this span has recorded them.
    products: [Event; 2],
    has_products: bool,
    /// Around the copies that a routing has asked for, and what those should take, until that has been noted.
    asked: [Event; 2],
    asked_seconds: Option<f64>,
    link_pace: LinkPace,
    /// The cores' time for the last layer's `MissCosts::tail`.
    tail_seconds: f64,
}

impl Streaming {
    pub fn new(context: &Context, span_uses: usize, experts: usize) -> Result<Self> {
        Ok(Self {
            chosen: PinnedBuffer::new(context, 4 * span_uses)?,
            picks: PinnedBuffer::new(context, 4 * span_uses)?,
            handed_over: Event::new(context)?,
            counts: Vec::with_capacity(experts),
            misses: Vec::with_capacity(experts),
            guessed_ahead: None,
            freed: Event::timed(context)?,
            routed: Event::timed(context)?,
            window_seconds: [0.0; 2],
            products: [Event::timed(context)?, Event::timed(context)?],
            has_products: false,
            asked: [Event::timed(context)?, Event::timed(context)?],
            asked_seconds: None,
            link_pace: LinkPace::default(),
            tail_seconds: 0.0,
        })
    }

    /// Notes the window of a layer whose routing is known, and returns for how long the cores may work beside its products
    /// and the guesses that are still on their way. All guesses together take `guess_seconds`.
    fn note_routing(&mut self, kind: usize, looks_ahead: bool, guess_seconds: f64) -> Result<f64> {
        if let Some(expected) = self.asked_seconds.take() {
            self.link_pace.observe(self.asked[1].elapsed_since(&self.asked[0])?.as_secs_f64(), expected);
        }
        let Self { freed, routed, products: [began, ended], .. } = &*self;
        let overlap = match (looks_ahead, self.has_products) {
            (false, _) => 0.0,
            (true, false) => PRODUCTS_SHARE * self.window_seconds[kind],
            (true, true) => ended.elapsed_since(began)?.as_secs_f64(),
        };
        let window = if freed.is_done()? { routed.elapsed_since(freed)?.as_secs_f64() } else { 0.0 };
        // A span's first window has no products in it, but the next will.
        self.window_seconds[kind] = window + if self.has_products { 0.0 } else { overlap };
        Ok(overlap + (guess_seconds - window).max(0.0))
    }
}

impl Tier {
    /// Sets the staging areas for a span: two of `area_bytes` each, from `start` on.
    pub fn begin_span(&mut self, start: u64, area_bytes: usize, layer_seconds: f64) {
        self.staging.begin_span(start, area_bytes);
        let streaming = &mut self.streaming;
        (streaming.window_seconds, streaming.has_products, streaming.tail_seconds) = ([layer_seconds; 2], false, 0.0);
    }

    /// Runs the experts of a span whose routing is queued. `next` is the next layer's, if that misses experts too, and
    /// `is_link_free` says that it wants nothing else from the link. `goes_on` is called now and then while the cores work.
    #[allow(clippy::too_many_arguments)]
    pub fn stream_layer(
        &mut self,
        cache: &mut Cache,
        link: &mut Link,
        queue: &Queue,
        (block, next): (&ExpertBlock, Option<&ExpertBlock>),
        wiring: &Wiring,
        span: &Pass,
        chunk: usize,
        is_link_free: bool,
        goes_on: &dyn Fn(),
    ) -> Result<()> {
        let (layer, uses) = (wiring.layer, span.rows * block.used);
        let next = next.filter(|_| self.costs[layer].may_copy_ahead());
        let foreseen = next.map(|next| next.foresee(queue, block, span, chunk)).transpose()?;
        if let Some((next, (picks, rows))) = next.zip(foreseen) {
            // SAFETY: as below.
            unsafe { queue.stream.download_async(self.streaming.picks.host(), picks, 4 * rows * next.used) }?;
        }
        // SAFETY: the buffer is read only after the wait below, and was last read before this call.
        unsafe { queue.stream.download_async(self.streaming.chosen.host(), span.scratch.chosen, 4 * uses) }?;
        self.streaming.routed.record(&queue.stream)?;
        let chunks = Vec::from_iter(span.chunks(chunk));
        block.begin(queue, &chunks[0])?;
        flush(&queue.stream)?;
        if self.streaming.guessed_ahead.take() != Some(layer) {
            self.open_window(cache, link, layer, uses)?;
        }
        while self.staging.can_top_up() && !self.streaming.routed.is_done()? {
            self.top_up(cache, link, layer)?;
        }
        self.streaming.routed.synchronize()?;
        let (kind, woken) = (self.kind(layer), Instant::now());
        if let Some((next, (_, rows))) = next.zip(foreseen) {
            let picks = &self.streaming.picks.as_slice()[..rows * next.used];
            self.staging.foresee(picks, rows, cache.shapes[layer + 1].count);
        }
        // Experts that are not pinned need the cores to reach the link.
        let looks_ahead = is_link_free && self.store.is_all_pinned();
        let overlap = self.streaming.note_routing(
            kind,
            looks_ahead,
            self.staging.staged.len() as f64 * self.costs[layer].link,
        )?;

        let (shares, core_seconds) = self.share_out(cache, layer, span.rows, block.used, overlap);
        shares.iter().flatten().try_for_each(|share| block.hand_over(queue, span, share))?;
        self.streaming.handed_over.record(&queue.stream)?;
        self.streaming.window_seconds[kind] += woken.elapsed().as_secs_f64();
        self.streaming.asked[0].record(&link.stream)?;
        self.stage_wanted(cache, link, layer)?;
        self.streaming.asked[1].record(&link.stream)?;
        // Staging and the disk would count as the link's time.
        let is_timed = self.store.is_all_pinned() && self.store.lacking_bytes() == 0;
        self.streaming.asked_seconds = is_timed.then(|| self.staging.wanted.len() as f64 * self.costs[layer].link);
        link.precede(&queue.stream)?;
        flush(&link.stream)?;

        let table = self.staging.close(cache, layer);
        self.streaming.products[0].record(&queue.stream)?;
        for (index, pass) in chunks.iter().enumerate() {
            block.multiply(queue, pass, table)?;
            block.combine(queue, pass, wiring)?;
            chunks.get(index + 1).map_or(Ok(()), |next| block.begin(queue, next))?;
            flush(&queue.stream)?;
        }
        self.streaming.products[1].record(&queue.stream)?;
        self.streaming.has_products = true;
        flush(&queue.stream)?;
        if looks_ahead {
            self.streaming.guessed_ahead = Some(layer + 1);
            self.open_window(cache, link, layer + 1, uses)?;
        }
        let mut slowness = None;
        if shares.iter().any(Option::is_some) {
            self.streaming.handed_over.synchronize()?;
            let (began, layers) = (Instant::now(), &self.model.layers[self.layers.clone()]);
            for (rows, share) in self.core_rows.iter_mut().zip(&shares) {
                let Some(share) = share else { continue };
                rows.run(&mut self.mailbox, (layers, layer), &self.store, &*self.cores, goes_on);
                block.take_back(queue, span, wiring, share)?;
                flush(&queue.stream)?;
            }
            slowness = Some(began.elapsed().as_secs_f64() / core_seconds);
        }
        self.prompt_slowness.observe(slowness);
        self.keep_hot(cache, queue, layer)
    }

    /// A layer's place in `window_seconds`.
    fn kind(&self, layer: usize) -> usize {
        usize::from(matches!(self.model.layers[self.layers.start + layer].mixer, Mixer::DeltaNet(_)))
    }

    /// Starts the time in which the link guesses for a layer.
    fn open_window(&mut self, cache: &Cache, link: &mut Link, layer: usize, uses: usize) -> Result<()> {
        self.streaming.freed.record(&link.stream)?;
        let share = if self.streaming.has_products { 1.0 } else { 1.0 - PRODUCTS_SHARE };
        self.stage_guesses(cache, link, layer, uses, share * self.streaming.window_seconds[self.kind(layer)])
    }

    /// Returns the cores' share in two parts with what it costs them, and leaves the link's experts in `wanted`.
    fn share_out(
        &mut self,
        cache: &Cache,
        layer: usize,
        rows: usize,
        used: usize,
        overlap: f64,
    ) -> ([Option<CoreShare>; 2], f64) {
        let Streaming { chosen, counts, misses, link_pace, tail_seconds, .. } = &mut self.streaming;
        let Staging { wanted, staged, .. } = &mut self.staging;
        let chosen = &chosen.as_slice::<u32>()[..rows * used];
        counts.clear();
        counts.resize(cache.shapes[layer].count, 0);
        chosen.iter().for_each(|&expert| counts[expert as usize] += 1);
        self.popularity.observe_prompt(layer, counts, rows, &chosen[rows.saturating_sub(LAST_ROWS) * used..]);

        staged.iter().for_each(|&expert| counts[expert as usize] = 0);
        misses.clear();
        wanted.clear();
        for (expert, (&uses, &entry)) in (0..).zip(counts.iter().zip(cache.entries(layer))) {
            if uses == 0 || entry & IN_RAM == 0 {
                continue;
            } else if self.store.holds(layer, expert) {
                misses.push(Miss { expert, uses, pinned: self.store.is_pinned(layer, expert) });
            } else {
                wanted.push(expert);
            }
        }
        let costs = self.span_costs[layer];
        let lately = MissCosts { link: link_pace.factor() * costs.link, ..costs.with(self.prompt_slowness) };
        let on_cores = lately.share_prompt(misses, if overlap > 0.0 { overlap + *tail_seconds } else { 0.0 });
        let on_cores = with_room(&misses[..on_cores], rows);
        wanted.extend(misses[on_cores..].iter().map(|miss| miss.expert));
        let row_seconds = lately.link * (4 * self.model.width) as f64 / cache.shapes[layer].bytes_each as f64;
        let (tail, seconds) = lately.tail(&misses[..on_cores], row_seconds, [rows, MOST_USES]);
        *tail_seconds = seconds;
        let experts = experts_of(&self.model.layers[self.layers.start + layer]).expect("it has a routing");
        let parts = [&misses[tail..on_cores], &misses[..tail]];
        let shares = [0, 1].map(|part| self.core_rows[part].list(experts, &*self.cores, chosen, parts[part]));
        (shares, costs.core_seconds(on_cores, shares.iter().flatten().map(|share| share.use_count).sum()))
    }
}
