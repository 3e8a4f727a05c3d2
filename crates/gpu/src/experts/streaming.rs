//! Brings a prompt's missing experts past the card, layer by layer.
//!
//! Two staging areas take turns. While the card still works towards a layer's routing, the link fills that layer's area
//! with the likeliest experts, until the routing is known. Then the cores take the least used of the rest and the link
//! brings the others. The host waits for each routing, so all earlier work on an area is over before it is filled again.
//!
//! Where it can, the link is given the next layer's guesses before the cores start. Then it does not wait for them, and
//! they can go on while the card multiplies.

use std::time::Instant;

use esker_device::Result;
use esker_model::Mixer;
use esker_plan::cache::LAST_ROWS;
use esker_plan::share::{LinkPace, Miss, MissCosts};

use super::mailbox::MOST_USES;
use super::{Cache, IN_RAM, Tier, experts_of};
use crate::blocks::{CoreShare, ExpertBlock, Wiring};
use crate::catalog::Queue;
use crate::driver::{Context, Event, PinnedBuffer};
use crate::link::{Link, flush};
use crate::scratch::Pass;

/// An expert takes another's slot from the staging area if it is expected to be used this many times more.
const KEEP_GAIN: f32 = 1.0;

/// Of a layer's time on the card, the least that its experts take. It stands in until a span has measured them.
const PRODUCTS_SHARE: f64 = 0.3;

/// The guesses that a window is expected to bring make so many batches. The last few wait until the link asks for them,
/// as any further ones do.
const WINDOW_BATCHES: usize = 16;
const HELD_BATCHES: usize = 4;

pub struct Streaming {
    /// The span's routing.
    chosen: PinnedBuffer,
    /// This layer's entries, with the staged experts in them.
    table: PinnedBuffer,
    handed_over: Event,
    counts: Vec<u32>,
    misses: Vec<Miss>,
    wanted: Vec<u32>,
    /// The guesses that have not gone to the link, the likeliest last, and how many it gets at a time.
    unsent: Vec<u32>,
    batch: usize,
    /// In the order of their places in the area that is being filled, and in the other.
    staged: Vec<u32>,
    earlier_staged: Vec<u32>,
    areas: [u64; 2],
    /// The layer whose guesses were queued beside the one before it.
    pub(super) guessed_ahead: Option<usize>,
    area_bytes: usize,
    /// When the link became free for a layer's guesses, and when that layer's routing was known.
    window: [Event; 2],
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
            table: PinnedBuffer::new(context, 8 * experts)?,
            handed_over: Event::new(context)?,
            counts: Vec::with_capacity(experts),
            misses: Vec::with_capacity(experts),
            wanted: Vec::with_capacity(experts),
            unsent: Vec::with_capacity(experts),
            batch: 0,
            staged: Vec::with_capacity(experts),
            earlier_staged: Vec::with_capacity(experts),
            areas: [0; 2],
            guessed_ahead: None,
            area_bytes: 0,
            window: [Event::timed(context)?, Event::timed(context)?],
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
    /// and the guesses that are still on their way. One takes `link_seconds`.
    fn note_routing(&mut self, kind: usize, looks_ahead: bool, link_seconds: f64) -> Result<f64> {
        if let Some(expected) = self.asked_seconds.take() {
            self.link_pace.observe(self.asked[1].elapsed_since(&self.asked[0])?.as_secs_f64(), expected);
        }
        let ([free, routed], [began, ended]) = (&self.window, &self.products);
        let overlap = match (looks_ahead, self.has_products) {
            (false, _) => 0.0,
            (true, false) => PRODUCTS_SHARE * self.window_seconds[kind],
            (true, true) => ended.elapsed_since(began)?.as_secs_f64(),
        };
        let window = if free.is_done()? { routed.elapsed_since(free)?.as_secs_f64() } else { 0.0 };
        // A span's first window has no products in it, but the next will.
        self.window_seconds[kind] = window + if self.has_products { 0.0 } else { overlap };
        Ok(overlap + (self.staged.len() as f64 * link_seconds - window).max(0.0))
    }
}

impl Tier {
    /// How many of a layer's experts the link brings in `seconds`, if it may take any that it likes and must stage
    /// this share of them.
    fn guesses(&self, layer: usize, seconds: f64, unpinned: f64) -> usize {
        let costs = &self.costs[layer];
        let each = costs.link.max(unpinned * costs.staging);
        if costs.may_copy_ahead() { (seconds / each) as usize } else { 0 }
    }

    /// The most experts that any layer stages for a span of `rows` rows. This sizes the areas, so pinning has no say.
    pub fn most_staged(&self, rows: usize, layer_seconds: f64) -> usize {
        let layers = self.model.layers[self.layers.clone()].iter().enumerate();
        let staged = layers.filter_map(|(index, layer)| {
            Some(self.guesses(index, layer_seconds, 0.0).saturating_add(rows * experts_of(layer)?.used))
        });
        staged.max().unwrap_or(0)
    }

    /// Sets the staging areas for a span: two of `area_bytes` each, from `start` on.
    pub fn begin_span(&mut self, start: u64, area_bytes: usize, layer_seconds: f64) {
        let streaming = &mut self.streaming;
        (streaming.areas, streaming.area_bytes) = ([start, start + area_bytes as u64], area_bytes);
        (streaming.window_seconds, streaming.has_products, streaming.tail_seconds) = ([layer_seconds; 2], false, 0.0);
    }

    /// Runs the experts of a span whose routing is queued. `is_link_free` says that the next layer misses experts too,
    /// and wants nothing else from the link. `goes_on` is called now and then while the cores work.
    #[allow(clippy::too_many_arguments)]
    pub fn stream_layer(
        &mut self,
        cache: &mut Cache,
        link: &mut Link,
        queue: &Queue,
        block: &ExpertBlock,
        wiring: &Wiring,
        span: &Pass,
        chunk: usize,
        is_link_free: bool,
        goes_on: &dyn Fn(),
    ) -> Result<()> {
        let (layer, uses) = (wiring.layer, span.rows * block.used);
        // SAFETY: the buffer is read only after the wait below, and was last read before this call.
        unsafe { queue.stream.download_async(self.streaming.chosen.host(), span.scratch.chosen, 4 * uses) }?;
        self.streaming.window[1].record(&queue.stream)?;
        let chunks = Vec::from_iter(span.chunks(chunk));
        block.begin(queue, &chunks[0])?;
        flush(&queue.stream)?;
        if self.streaming.guessed_ahead.take() != Some(layer) {
            self.stage_guesses(cache, link, layer, uses)?;
        }
        self.await_routing(cache, link, layer)?;
        let (kind, woken) = (self.kind(layer), Instant::now());
        // Experts that are not pinned need the cores to reach the link.
        let looks_ahead = is_link_free && self.store.is_all_pinned();
        let overlap = self.streaming.note_routing(kind, looks_ahead, self.costs[layer].link)?;

        let (shares, core_seconds) = self.share_out(cache, layer, span.rows, block.used, overlap);
        shares.iter().flatten().try_for_each(|share| block.hand_over(queue, span, share))?;
        self.streaming.handed_over.record(&queue.stream)?;
        self.streaming.window_seconds[kind] += woken.elapsed().as_secs_f64();
        self.streaming.asked[0].record(&link.stream)?;
        self.stage_wanted(cache, link, layer)?;
        self.streaming.asked[1].record(&link.stream)?;
        // Staging and the disk would count as the link's time.
        let is_timed = self.store.is_all_pinned() && self.store.lacking_bytes() == 0;
        self.streaming.asked_seconds = is_timed.then(|| self.streaming.wanted.len() as f64 * self.costs[layer].link);
        link.precede(&queue.stream)?;
        flush(&link.stream)?;

        let Streaming { table, staged, earlier_staged, areas, .. } = &mut self.streaming;
        let entries = &mut table.as_mut_slice::<u64>()[..cache.shapes[layer].count];
        entries.copy_from_slice(cache.entries(layer));
        for (place, &expert) in staged.iter().enumerate() {
            entries[expert as usize] = areas[0] + (place * cache.shapes[layer].bytes_each) as u64;
        }
        std::mem::swap(staged, earlier_staged);
        self.streaming.products[0].record(&queue.stream)?;
        for (index, pass) in chunks.iter().enumerate() {
            block.multiply(queue, pass, self.streaming.table.address())?;
            block.combine(queue, pass, wiring)?;
            chunks.get(index + 1).map_or(Ok(()), |next| block.begin(queue, next))?;
            flush(&queue.stream)?;
        }
        self.streaming.products[1].record(&queue.stream)?;
        self.streaming.has_products = true;
        flush(&queue.stream)?;
        if looks_ahead {
            self.streaming.guessed_ahead = Some(layer + 1);
            self.stage_guesses(cache, link, layer + 1, uses)?;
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

    /// Lists the guesses that leave room in the area for what the layer's `uses` may want besides, and sends those that
    /// should arrive before the routing.
    fn stage_guesses(&mut self, cache: &Cache, link: &mut Link, layer: usize, uses: usize) -> Result<()> {
        self.streaming.window[0].record(&link.stream)?;
        let share = if self.streaming.has_products { 1.0 } else { 1.0 - PRODUCTS_SHARE };
        let seconds = share * self.streaming.window_seconds[self.kind(layer)];
        self.ranking.clear();
        let in_ram = cache.missing(layer).filter(|&expert| self.store.holds(layer, expert));
        self.ranking.extend(in_ram.map(|expert| (self.popularity.chance(layer, expert), expert)));
        self.ranking.sort_unstable_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
        let room = self.streaming.area_bytes / cache.shapes[layer].bytes_each;
        let spare = if room >= cache.missing(layer).count() { room } else { room.saturating_sub(uses) };
        let expected = self.guesses(layer, seconds, self.store.unpinned_share());
        let Streaming { unsent, batch, staged, areas, .. } = &mut self.streaming;
        areas.swap(0, 1);
        staged.clear();
        unsent.clear();
        unsent.extend(self.ranking.iter().take(spare).rev().map(|&(_, expert)| expert));
        *batch = expected / WINDOW_BATCHES;
        let at_once = expected - HELD_BATCHES * *batch;
        self.send_guesses(cache, link, layer, at_once)
    }

    fn send_guesses(&mut self, cache: &Cache, link: &mut Link, layer: usize, count: usize) -> Result<()> {
        let Streaming { wanted, unsent, .. } = &mut self.streaming;
        wanted.clear();
        wanted.extend(unsent.drain(unsent.len().saturating_sub(count)..));
        self.stage_wanted(cache, link, layer)?;
        flush(&link.stream)
    }

    /// Gives the link a batch of guesses whenever it runs out.
    fn await_routing(&mut self, cache: &Cache, link: &mut Link, layer: usize) -> Result<()> {
        while self.streaming.batch > 0 && !self.streaming.unsent.is_empty() && !self.streaming.window[1].is_done()? {
            if link.stream.is_done()? {
                self.send_guesses(cache, link, layer, self.streaming.batch)?;
            }
        }
        self.streaming.window[1].synchronize()
    }

    /// Copies `wanted` to the end of the area.
    fn stage_wanted(&mut self, cache: &Cache, link: &mut Link, layer: usize) -> Result<()> {
        let (Streaming { wanted, staged, areas, area_bytes, .. }, bytes) =
            (&mut self.streaming, cache.shapes[layer].bytes_each);
        assert!((staged.len() + wanted.len()) * bytes <= *area_bytes, "the area was sized for this span");
        wanted.sort_unstable();
        self.store.send(link, &*self.cores, layer, wanted, areas[0] + (staged.len() * bytes) as u64)?;
        staged.extend(&*wanted);
        Ok(())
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
        let Streaming { chosen, counts, misses, wanted, staged, link_pace, tail_seconds, .. } = &mut self.streaming;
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
        wanted.extend(misses[on_cores..].iter().map(|miss| miss.expert));
        let row_seconds = lately.link * (4 * self.model.width) as f64 / cache.shapes[layer].bytes_each as f64;
        let (tail, seconds) = lately.tail(&misses[..on_cores], row_seconds, [rows, MOST_USES]);
        *tail_seconds = seconds;
        let experts = experts_of(&self.model.layers[self.layers.start + layer]).expect("it has a routing");
        let parts = [&misses[tail..on_cores], &misses[..tail]];
        let shares = [0, 1].map(|part| self.core_rows[part].list(experts, &*self.cores, chosen, parts[part]));
        (shares, costs.core_seconds(on_cores, shares.iter().flatten().map(|share| share.use_count).sum()))
    }

    /// Moves the staged experts that the reply is likely to want into the cache, which costs the link nothing.
    fn keep_hot(&mut self, cache: &mut Cache, queue: &Queue, layer: usize) -> Result<()> {
        let (Streaming { table, earlier_staged: staged, .. }, worth) =
            (&mut self.streaming, |expert| self.popularity.worth(layer, expert));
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
        Ok(())
    }
}
