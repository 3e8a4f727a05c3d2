//! All that a card needs when its experts do not all stay on it: their copy in RAM, the cores, and the cache's upkeep.

mod upkeep;

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use esker_device::{Capacity, Cores, DECODE_ROWS, Result};
use esker_model::{Layer, Mixer, Model};
use esker_plan::cache::{Popularity, Swap};
use esker_plan::guesses::{DISTANCE, crowded};
use esker_plan::keys::KeyCosts;
use esker_plan::share::{MissCosts, Slowness};

use super::core_parts::CoreParts;
use super::guesses::Sources;
use super::mailbox::Mailbox;
use super::mixer_times::MixerTimes;
use super::sharing::Sharing;
use super::staging::Staging;
use super::streaming::Streaming;
use super::traffic::Traffic;
use super::{Cache, Guesses, Peer, Profile, SlotLending, Store, Vacancies, costs, experts_of, shapes};
use crate::driver::{Context, Stream};
use crate::link::Link;

/// The cores' runs that tell their speed: a few layers of a prompt, or some tens of decode steps.
const PROMPT_RUNS: f64 = 4.0;
const DECODE_RUNS: f64 = 512.0;

/// The card's table of shares is made anew when the cores' speed or the guesses' chance has changed by this share.
const STALE_CHANGE: f64 = 0.1;

pub struct Tier {
    pub(super) model: Arc<Model>,
    pub(super) layers: Range<usize>,
    pub(super) cores: Arc<dyn Cores>,
    pub store: Store,
    pub popularity: Popularity,
    pub mailbox: Mailbox,
    pub(super) core_parts: CoreParts,
    pub(super) sharing: Sharing,
    pub mixer_times: MixerTimes,
    pub peer: Option<Peer>,
    /// Kept, since freeing its pinned RAM would wait for the card that waits for the cores.
    failed_peer: Option<Peer>,
    vacancies: Vacancies,
    /// If the last layer drafts.
    pub lending: Option<SlotLending>,
    pub guesses: Guesses,
    /// The guesses' mean chance in the card's table of shares. It is 0 while steps make none.
    guess_chance: f64,
    /// For how long each attention layer of this step reads pages over the link.
    layer_page_seconds: f64,
    pub(super) staging: Staging,
    pub(super) streaming: Streaming,
    pub(super) costs: Vec<MissCosts>,
    pub(super) span_costs: Vec<MissCosts>,
    pub(super) prompt_slowness: Slowness,
    /// Now, and in the card's table of shares.
    decode_slowness: [Slowness; 2],
    profile: Profile,
    /// Copies that no step has been shown yet.
    arriving: Vec<Swap>,
    /// The experts that have entered or left RAM in this step, with their layers.
    pub(super) moved: Vec<(usize, u32)>,
    free_slots: Vec<usize>,
    admission_costs: Vec<f32>,
    expert_bytes: Vec<usize>,
    pub(super) ranking: Vec<(f32, u32)>,
    pub traffic: Traffic,
    /// What it costs to stage an expert that is not pinned, in misses.
    staging_cost: f64,
    /// Budget that earlier steps have left, so that a slow link admits an expert now and then.
    credit_bytes: usize,
    pub admissions: u64,
}

impl Tier {
    /// Misses all go to the cores until `calibrate`.
    #[allow(clippy::too_many_arguments)]
    pub fn new(
        context: &Context,
        model: Arc<Model>,
        capacity: &Capacity,
        cores: Arc<dyn Cores>,
        store: Store,
        profile: Profile,
        popularity: Popularity,
        guesses: Guesses,
    ) -> Result<Self> {
        let shapes = shapes(&model.layers[capacity.layers.clone()]);
        let most_used = model.layers.iter().filter_map(experts_of).map(|experts| experts.used).max().unwrap_or(0);
        let most_experts = shapes.iter().map(|shape| shape.count).max().unwrap_or(0);
        Ok(Self {
            mailbox: Mailbox::new(context, model.width)?,
            core_parts: CoreParts::new(context, &model.layers[capacity.layers.clone()], model.width, capacity.span)?,
            sharing: Sharing::new(most_experts),
            mixer_times: MixerTimes::new(context)?,
            vacancies: Vacancies::new(context, shapes.len())?,
            staging: Staging::new(context, most_experts)?,
            streaming: Streaming::new(context, capacity.span * most_used)?,
            lending: None,
            peer: None,
            failed_peer: None,
            popularity,
            guesses,
            guess_chance: 0.0,
            layer_page_seconds: 0.0,
            moved: Vec::with_capacity(2 * DECODE_ROWS * most_used * shapes.len()),
            costs: Vec::new(),
            span_costs: Vec::new(),
            prompt_slowness: Slowness::new(PROMPT_RUNS),
            decode_slowness: [Slowness::new(DECODE_RUNS); 2],
            arriving: Vec::with_capacity(shapes.iter().map(|shape| shape.count).sum()),
            free_slots: vec![0; shapes.len()],
            admission_costs: vec![0.0; shapes.len()],
            expert_bytes: shapes.iter().map(|shape| shape.bytes_each).collect(),
            ranking: Vec::with_capacity(most_experts),
            layers: capacity.layers.clone(),
            traffic: Traffic::new(Instant::now()),
            staging_cost: 0.0,
            credit_bytes: 0,
            admissions: 0,
            model,
            cores,
            store,
            profile,
        })
    }

    /// Where the card sees the mailbox, the cores' inputs, their outputs, the vacancies, and the guesses' boards.
    pub fn addresses(&self) -> [u64; 5] {
        let [mailbox, inputs, outputs] = self.mailbox.addresses();
        [mailbox, inputs, outputs, self.vacancies.address(), self.guesses.address()]
    }

    fn own_layers(&self) -> &[Layer] {
        &self.model.layers[self.layers.clone()]
    }

    /// Measures the link and the cores. `spare` is room for an expert or more.
    pub fn calibrate(&mut self, link: &mut Link, spare: Range<u64>, link_fraction: Option<f64>) -> Result<()> {
        let (layers, shapes) = (&self.model.layers[self.layers.clone()], shapes(self.own_layers()));
        [self.costs, self.span_costs] =
            costs::measure(layers, &shapes, &self.store, &mut self.mailbox, link, &*self.cores, spare, link_fraction)?;
        let Some((costs, _)) = self.costs.iter().zip(&shapes).max_by_key(|(_, shape)| shape.bytes_each) else {
            return Ok(());
        };
        tracing::debug!("a missed expert costs {costs:?}");
        self.staging_cost = costs.staging / costs.decode_seconds(1, 0);
        Ok(())
    }

    /// Kernels have taken so long to read one of this layer's experts over the link.
    pub fn note_link_read(&mut self, layer: usize, seconds: f64) {
        let Some(slowness) = self.costs.get(layer).map(|costs| (seconds / costs.link).max(1.0)) else { return };
        tracing::debug!("kernels read over the link {slowness:.2} times as slowly as it copies");
        self.costs.iter_mut().for_each(|costs| costs.link_read = slowness * costs.link);
    }

    /// Whether `link_shares` now has news for the card.
    pub fn revise_shares(&mut self, steps_guess: bool) -> bool {
        let has_turned = self.has_other_guesses(steps_guess);
        let ([now, sent], chance) = (&mut self.decode_slowness, if steps_guess { self.guesses.chance() } else { 0.0 });
        let is_stale =
            has_turned || (now.factor / sent.factor - 1.0).abs().max((chance - self.guess_chance).abs()) > STALE_CHANGE;
        if is_stale {
            (*sent, self.guess_chance) = (*now, chance);
        }
        is_stale
    }

    /// Whether guesses have begun or ceased to be of use, which is news that cannot wait for a prompt.
    pub fn has_other_guesses(&self, steps_guess: bool) -> bool {
        (steps_guess && self.guesses.chance() > 0.0) != (self.guess_chance > 0.0)
    }

    /// The time that the mailbox's work has taken since `began`, against what it was measured to cost.
    fn slowness_since(&self, began: Instant, layer: usize) -> Option<f64> {
        let [experts, uses] = self.mailbox.load();
        self.costs.get(layer).map(|costs| began.elapsed().as_secs_f64() / costs.core_seconds(experts, uses))
    }

    /// For each number of a layer's missed experts, how many the link takes. The peer's never cross it.
    pub fn link_shares(&self, layer: usize) -> impl Iterator<Item = u8> {
        let left = 1.0 - self.peer.as_ref().map_or(0.0, |peer| peer.share(layer));
        let left = move |misses: u32| (left * f64::from(misses)).ceil() as usize;
        let costs = self.decode_costs(layer);
        (0..=256).map(move |misses| costs.decode_link_share(left(misses)).min(255) as u8)
    }

    /// As the card's table of shares has them.
    fn decode_costs(&self, layer: usize) -> MissCosts {
        let chance = if self.guesses.covers(layer + DISTANCE) { self.guess_chance } else { 0.0 };
        crowded(self.costs[layer].with(self.decode_slowness[1]), chance)
    }

    /// What a miss adds to a layer that has many.
    pub fn miss_seconds(&self) -> Option<f64> {
        const MANY: usize = 8;
        let costs = self.largest_expert()?.0.with(self.decode_slowness[1]);
        Some(costs.decode_seconds(MANY, costs.decode_link_share(MANY)) / MANY as f64)
    }

    /// For keys of so many bytes.
    pub fn key_costs(&self, key_bytes: usize) -> Option<KeyCosts> {
        let (costs, bytes) = self.largest_expert()?;
        Some(KeyCosts::like(costs, key_bytes as f64 / bytes as f64))
    }

    /// Whether the link is free to bring experts on a guess.
    pub fn can_guess(&self) -> bool {
        self.guesses.covers_any()
            && self.costs.first().is_some_and(MissCosts::may_copy_ahead)
            && self.store.pinned_bytes() > 0
    }

    /// Before a decode step: each attention layer will read so many bytes of pages over the link.
    pub fn expect_page_reads(&mut self, bytes: usize) {
        self.layer_page_seconds =
            self.largest_expert().map_or(0.0, |(costs, each)| costs.link_read * bytes as f64 / each as f64);
    }

    /// For how long the attention of these layers has the link in this step.
    fn page_seconds(&self, layers: &[Layer]) -> f64 {
        self.layer_page_seconds * layers.iter().filter(|it| matches!(it.mixer, Mixer::Attention(_))).count() as f64
    }

    /// Its costs and its bytes.
    fn largest_expert(&self) -> Option<(MissCosts, usize)> {
        self.costs.iter().copied().zip(self.expert_bytes.iter().copied()).max_by_key(|&(_, bytes)| bytes)
    }

    /// Sees to what the card has posted, if anything, and says whether it has.
    pub fn serve(&mut self, cache: &Cache, link: &Stream) -> bool {
        // In this order, since the card posts a layer's guesses before its work for the cores.
        let waiting = self.mailbox.posted().map(|(layer, _)| layer);
        let Some(posted) = self.guesses.posted().filter(|it| !it.has_cores || waiting == Some(it.by)) else {
            return waiting.is_some() && self.serve_cores();
        };
        let (before, began) = (self.decode_costs(posted.by), Instant::now());
        let layers = &self.model.layers[self.layers.clone()];
        let sources = Sources {
            cache,
            store: &self.store,
            link,
            cores: &*self.cores,
            experts: experts_of(&layers[posted.by + DISTANCE]).expect("only experts are guessed at"),
            costs: self.decode_costs(posted.by + DISTANCE),
            read_seconds: self.costs[posted.by].link_read,
            page_seconds: self.page_seconds(&layers[posted.by + 1..=posted.by + DISTANCE]),
        };
        if posted.has_cores && self.peer.is_none() {
            self.mailbox.serve(layers, &self.store, &*self.cores, |[experts, uses]| {
                self.guesses.fetch(posted, before.core_seconds(experts, uses), &sources);
            });
            self.guesses.note_answer();
            self.decode_slowness[0].observe(self.slowness_since(began, posted.by));
        } else {
            self.guesses.fetch(posted, if posted.has_cores { before.core_start } else { 0.0 }, &sources);
            if posted.has_cores && self.serve_cores() {
                self.guesses.note_answer();
            }
        }
        true
    }

    /// `serve`, for the mailbox alone.
    pub(super) fn serve_cores(&mut self) -> bool {
        let layers = &self.model.layers[self.layers.clone()];
        match self.peer.as_mut().map(|peer| peer.serve(&mut self.mailbox, layers, &self.store, &*self.cores)) {
            Some(Ok(has_served)) => return has_served,
            Some(Err(error)) => {
                tracing::warn!("The cores take over the peer's experts, because {error}");
                self.failed_peer = self.peer.take();
            }
            None => {}
        }
        let Some((layer, _)) = self.mailbox.posted() else { return false };
        let began = Instant::now();
        self.mailbox.serve(layers, &self.store, &*self.cores, |_| {});
        self.decode_slowness[0].observe(self.slowness_since(began, layer));
        true
    }

    pub fn peer_misses(&self) -> u64 {
        self.peer.iter().chain(&self.failed_peer).map(|peer| peer.served).sum()
    }

    pub fn rest(&mut self) {
        if self.profile.is_due() {
            self.profile.save(&self.popularity);
        }
    }
}

impl Drop for Tier {
    fn drop(&mut self) {
        self.cores.forget_expected();
        self.profile.save(&self.popularity);
    }
}
