//! Brings a prompt's missing experts past the card, layer by layer.
//!
//! While the card still works towards a layer's routing, the link stages the experts that are foreseen to be used most.
//! Then the cores take the least used of the rest and the link brings the others.
//!
//! Where it can, the link is given the next layer's guesses before the cores start. Then it does not wait for them, and
//! they can go on while the card multiplies, and [beside the next mixer](super::core_parts).

use std::ops::Range;
use std::time::Instant;

use esker_device::Result;
use esker_model::Mixer;
use esker_plan::parts::Cut;
use esker_plan::share::LinkPace;

use super::core_parts::{Part, SpanLayer};
use super::{Cache, Tier};
use crate::blocks::ExpertBlock;
use crate::driver::{Context, Event, PinnedBuffer};
use crate::link::{Link, flush};
use crate::scratch::Pass;

/// Of a layer's time on the card, the least that its experts take. It stands in until a span has measured them.
const PRODUCTS_SHARE: f64 = 0.3;

/// The layer after a span's, where that misses experts too.
#[derive(Clone, Copy)]
pub struct NextLayer<'a> {
    pub block: &'a ExpertBlock,
    /// It wants nothing but experts from the link.
    pub leaves_link_free: bool,
    /// Its mixer is the step's next op.
    pub mixer_follows: bool,
}

pub struct Streaming {
    /// The span's routing, and what is foreseen of the next layer's.
    pub(super) chosen: PinnedBuffer,
    picks: PinnedBuffer,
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
    pub(super) link_pace: LinkPace,
}

impl Streaming {
    pub fn new(context: &Context, span_uses: usize) -> Result<Self> {
        Ok(Self {
            chosen: PinnedBuffer::new(context, 4 * span_uses)?,
            picks: PinnedBuffer::new(context, 4 * span_uses)?,
            guessed_ahead: None,
            freed: Event::timed(context)?,
            routed: Event::timed(context)?,
            window_seconds: [0.0; 2],
            products: [Event::timed(context)?, Event::timed(context)?],
            has_products: false,
            asked: [Event::timed(context)?, Event::timed(context)?],
            asked_seconds: None,
            link_pace: LinkPace::default(),
        })
    }

    /// Notes the window of a layer whose routing is known, and returns for how long the cores may work beside the guesses
    /// that are still on their way, and beside the share `ahead` of its products. All guesses together take `guess_seconds`.
    fn note_routing(&mut self, kind: usize, ahead: f64, guess_seconds: f64) -> Result<f64> {
        if let Some(expected) = self.asked_seconds.take() {
            self.link_pace.observe(self.asked[1].elapsed_since(&self.asked[0])?.as_secs_f64(), expected);
        }
        let Self { freed, routed, products: [began, ended], .. } = &*self;
        let products = match self.has_products {
            true => ended.elapsed_since(began)?.as_secs_f64(),
            false => PRODUCTS_SHARE * self.window_seconds[kind],
        };
        let overlap = ahead * products;
        let window = if freed.is_done()? { routed.elapsed_since(freed)?.as_secs_f64() } else { 0.0 };
        // A span's first window has no products in it, but the next will.
        self.window_seconds[kind] = window + if self.has_products { 0.0 } else { overlap };
        Ok(overlap + (guess_seconds - window).max(0.0))
    }
}

impl Tier {
    pub fn begin_span(&mut self, area: Range<u64>, layer_seconds: f64) {
        self.staging.begin_span(area);
        self.mixer_times.forget();
        (self.streaming.window_seconds, self.streaming.has_products) = ([layer_seconds; 2], false);
    }

    /// Runs the experts of a span whose routing is queued, in chunks of so many rows. If there is an `awaited_row` then,
    /// `finish_layer` must follow.
    pub fn stream_layer(
        &mut self,
        cache: &mut Cache,
        link: &mut Link,
        own: &SpanLayer,
        chunk: usize,
        next: Option<NextLayer>,
    ) -> Result<()> {
        let SpanLayer { queue, block, wiring, span, .. } = own;
        let layer = wiring.layer;
        let looks_ahead = next.is_some_and(|next| next.leaves_link_free);
        let may_cut = looks_ahead && next.is_some_and(|next| next.mixer_follows);
        let chunks = Vec::from_iter(span.chunks(chunk));
        let woken = self.await_routing(cache, link, own, (&chunks[0], chunk), next.map(|next| next.block))?;
        let kind = self.kind(layer);
        self.mixer_times.note()?;
        // Guesses that are not pinned need the cores to reach the link, which would rest while those went on.
        let ahead = if looks_ahead { 1.0 - self.staging.deferred_share } else { 0.0 };
        let overlap =
            self.streaming.note_routing(kind, ahead, self.staging.staged.len() as f64 * self.costs[layer].link)?;

        let cut = may_cut.then(|| self.mixer_times.cut(self.kind(layer + 1), span.rows)).flatten();
        let cut = cut.map(|cut| Cut { early_seconds: ahead * cut.early_seconds, ..cut });
        self.share_out(cache, layer, span.rows, overlap, cut);
        self.core_parts.hand_over(own)?;
        self.streaming.window_seconds[kind] += woken.elapsed().as_secs_f64();
        self.streaming.asked[0].record(&link.stream)?;
        self.stage_wanted(cache, link, layer)?;
        self.streaming.asked[1].record(&link.stream)?;
        // Staging and the disk would count as the link's time.
        let is_timed = self.staging.wanted.iter().all(|&expert| self.store.is_pinned(layer, expert));
        self.streaming.asked_seconds = is_timed.then(|| self.staging.wanted.len() as f64 * self.costs[layer].link);
        link.precede(&queue.stream)?;
        flush(&link.stream)?;

        let table = self.staging.close(cache, layer);
        self.streaming.products[0].record(&queue.stream)?;
        let last = chunks[chunks.len() - 1];
        for (pass, next) in chunks.iter().zip(&chunks[1..]) {
            block.multiply(queue, pass, table)?;
            self.core_parts.precede(&queue.stream)?;
            block.combine(queue, pass, wiring)?;
            block.begin(queue, next)?;
            flush(&queue.stream)?;
        }
        self.core_parts.follow(&queue.stream)?;
        block.multiply(queue, &last, table)?;
        if block.multiplies_input() {
            self.core_parts.follow(&queue.stream)?;
        }
        self.streaming.products[1].record(&queue.stream)?;
        self.streaming.has_products = true;
        self.keep_hot(cache, queue, layer)?;
        flush(&queue.stream)?;
        if looks_ahead {
            self.streaming.guessed_ahead = Some(layer + 1);
            self.open_window(cache, link, layer + 1, span.rows)?;
        }
        self.run_part(own, Part::Early)?;
        block.combine(queue, &last, wiring)?;
        self.core_parts.follow(&queue.stream)?;
        flush(&queue.stream)?;
        if self.awaited_row().is_none() { self.finish_layer(own) } else { Ok(()) }
    }

    /// Keeps the link guessing until the routing is in `chosen`, and returns when that was. Meanwhile the card begins the
    /// `first` chunk, and foresees the `next` layer's routing.
    fn await_routing(
        &mut self,
        cache: &Cache,
        link: &mut Link,
        own: &SpanLayer,
        (first, chunk): (&Pass, usize),
        next: Option<&ExpertBlock>,
    ) -> Result<Instant> {
        let SpanLayer { queue, block, wiring, span, .. } = own;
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
        block.begin(queue, first)?;
        flush(&queue.stream)?;
        if self.streaming.guessed_ahead.take() != Some(layer) {
            self.open_window(cache, link, layer, span.rows)?;
        }
        while self.staging.can_top_up() && !self.streaming.routed.is_done()? {
            self.top_up(cache, link, layer)?;
        }
        self.streaming.routed.synchronize()?;
        let woken = Instant::now();
        if let Some((next, (_, rows))) = next.zip(foreseen) {
            let picks = &self.streaming.picks.as_slice()[..rows * next.used];
            self.staging.foresee(picks, rows, cache.shapes[layer + 1].count);
        }
        Ok(woken)
    }

    /// 0 for a layer with attention, and 1 for one with a delta net.
    pub fn kind(&self, layer: usize) -> usize {
        usize::from(matches!(self.model.layers[self.layers.start + layer].mixer, Mixer::DeltaNet(_)))
    }

    /// Starts the time in which the link guesses for a layer.
    fn open_window(&mut self, cache: &Cache, link: &mut Link, layer: usize, rows: usize) -> Result<()> {
        self.streaming.freed.record(&link.stream)?;
        let share = if self.streaming.has_products { 1.0 } else { 1.0 - PRODUCTS_SHARE };
        self.stage_guesses(cache, link, layer, rows, share * self.streaming.window_seconds[self.kind(layer)])
    }
}
