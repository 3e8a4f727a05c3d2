//! From a rig, a model's shape and wishes to a plan.

use std::rc::Rc;

use crate::cost::{CardRates, DecodeMisses, HostRates};
use crate::offers::{self, Offer};
use crate::rig::Gpu;
use crate::search::{Found, RamNeeds, Search};
use crate::shape::Work;
use crate::site::{Card, Site, least_share_in_ram};
use crate::{Conversation, Forecast, MIB, Plan, Predicted, Refusal, Rig, Shape, Sizes, Wishes};

/// A shorter context than this is not chosen unasked.
const LEAST_CONTEXT: usize = 4096;

/// The most by which a context that nobody asked for may slow the usual conversation.
const CLEAR_GAIN: f64 = 1.1;

#[derive(Clone, Copy)]
pub struct Planner<'a> {
    pub rig: &'a Rig,
    pub shape: &'a Shape,
    /// For a card and a context.
    pub sizes: &'a dyn Fn(&Gpu, usize) -> Rc<dyn Sizes>,
}

impl<'a> Planner<'a> {
    pub fn plan(&self, wishes: &Wishes) -> Result<Plan, Refusal> {
        let (offers, peer) = offers::offers(self.rig, wishes)?;
        peer.iter().try_for_each(|peer| self.check_peer(peer))?;
        self.check_split(wishes, offers.len())?;
        let choose = |offers: Vec<Offer>| {
            let chosen = match wishes.context {
                Some(context) => self.search(&offers, wishes, context).map(|found| (context, found)),
                None => self.longest_context(&offers, wishes),
            };
            chosen.map(|(context, found)| self.describe(&offers, wishes, context, &found))
        };
        let plan = choose(offers.clone()).or_else(|| choose(self.leaving_ram(&offers, wishes)?));
        let least_context = wishes.context.unwrap_or(self.shape.context.min(LEAST_CONTEXT));
        plan.ok_or_else(|| match peer.and_then(|_| self.search_stages(&offers, wishes, least_context, f64::INFINITY)) {
            Some(_) => self.refuse_peer(wishes),
            None => self.refuse(&offers, wishes, least_context),
        })
    }

    /// In unified memory a pool would take all of the RAM. If the model is larger than that, some must be left for the
    /// experts that come from the disk. `None` if no card is of that kind.
    pub(crate) fn leaving_ram(&self, offers: &[Offer], wishes: &Wishes) -> Option<Vec<Offer>> {
        let work = Work::sum(&self.shape.layers);
        let passing = (least_share_in_ram(&work) * work.expert_bytes) as usize;
        let most = offers::spare_ram_bytes(self.rig, wishes).saturating_sub(passing + MIB);
        let cut = |&it: &Offer| if it.unified { Offer { limit_bytes: it.limit_bytes.min(most), ..it } } else { it };
        offers.iter().any(|offer| offer.unified).then(|| offers.iter().map(cut).collect())
    }

    /// What the cores would do with no card.
    pub fn on_cores(&self, wishes: &Wishes, context: usize) -> Predicted {
        let host = HostRates::new(self.rig, wishes.threads, None);
        Predicted::on_cores(self.shape, &host, &Conversation::within(context))
    }

    /// The RAM that may be used.
    pub fn ram_bytes(&self, wishes: &Wishes) -> usize {
        offers::ram_bytes(self.rig, wishes)
    }

    /// The model's own context, halved until it fits without clearly slowing a conversation of the usual length.
    fn longest_context(&self, offers: &[Offer], wishes: &Wishes) -> Option<(usize, Found)> {
        let halve = |&context: &usize| (context > LEAST_CONTEXT).then_some((context / 2).max(LEAST_CONTEXT));
        std::iter::successors(Some(self.shape.context), halve).find_map(|context| {
            let found = self.search(offers, wishes, context)?;
            let is_cramped = context > Conversation::CONTEXT
                && self.search_below(offers, wishes, Conversation::CONTEXT, found.cost / CLEAR_GAIN).is_some();
            (!is_cramped).then_some((context, found))
        })
    }

    pub(crate) fn search(&self, offers: &[Offer], wishes: &Wishes, context: usize) -> Option<Found> {
        self.search_below(offers, wishes, context, f64::INFINITY)
    }

    fn search_below(&self, offers: &[Offer], wishes: &Wishes, context: usize, bound: f64) -> Option<Found> {
        if let Ok((_, Some(peer))) = offers::offers(self.rig, wishes) {
            return self.search_with_peer(offers, peer, wishes, context, bound);
        }
        let found = self.search_stages(offers, wishes, context, bound);
        if wishes.fixes_cards() || wishes.cuts().is_some() {
            return found;
        }
        self.best_pair(offers, wishes, context, found.as_ref().map_or(bound, |found| found.cost)).or(found)
    }

    /// The cheapest of the best plans whose experts RAM holds, that anchor some on the cards, and that may leave some on the
    /// disk. They count on all the pinning that the system allows, so that a cap on it changes no buffer's size.
    pub(crate) fn search_stages(&self, offers: &[Offer], wishes: &Wishes, context: usize, bound: f64) -> Option<Found> {
        let wishes = &Wishes { pinned_bytes: None, ..wishes.clone() };
        let (experts, ram) = (Work::sum(&self.shape.layers).expert_bytes, offers::spare_ram_bytes(self.rig, wishes));
        let cards = self.cards(offers, wishes, context, self.host(wishes, experts, experts));
        let pages = cards[0].sizes.sequences(0..self.shape.layers(), 0, 0).ram_bytes;
        if experts as usize + pages <= ram && !offers.iter().any(|offer| offer.unified) {
            return Search::new(&cards, wishes, None).cheapest(bound);
        }
        // Only once the stages are known is it known how much RAM their experts get.
        let describe = |found: &Found| self.describe(offers, wishes, context, found);
        let mut search = Search::new(&cards, wishes, Some(ram));
        search.needs = if wishes.maps_experts { RamNeeds::Copies } else { RamNeeds::Anchoring };
        let in_ram = search.cheapest(bound).and_then(|found| {
            let plan = describe(&found);
            if plan.stages.iter().all(|stage| stage.anchored == 0) {
                return Some(found);
            }
            let anchoring = Some(Found { cost: plan.cost(wishes.aim), ..found }).filter(|found| found.cost < bound);
            search.needs = RamNeeds::Copies;
            search.cheapest(anchoring.as_ref().map_or(bound, |found| found.cost)).or(anchoring)
        });
        let bound = in_ram.as_ref().map_or(bound, |found| found.cost);
        search.needs = RamNeeds::None;
        if search.cheapest(bound).is_none() {
            // The disk is no better than more RAM.
            return in_ram;
        }
        let cards = self.cards(offers, wishes, context, self.host(wishes, experts, (ram as f64).min(experts - 1.0)));
        let on_disk = Search::new(&cards, wishes, Some(ram)).cheapest(f64::INFINITY);
        let on_disk = on_disk.map(|found| Found { cost: describe(&found).cost(wishes.aim), ..found });
        on_disk.filter(|found| found.cost < bound).or(in_ram)
    }

    fn most_pinned_bytes(&self, wishes: &Wishes) -> usize {
        offers::pinnable_bytes(self.rig).min(wishes.pinned_bytes.unwrap_or(usize::MAX))
    }

    /// When RAM has room for `room` bytes of the `wanted` that would go there.
    pub(crate) fn host(&self, wishes: &Wishes, wanted: f64, room: f64) -> HostRates {
        let pinnable = self.most_pinned_bytes(wishes) as f64;
        let share = |part: f64, whole: f64| if part < whole { part.max(0.0) / whole.max(1.0) } else { 1.0 };
        let (in_ram, pinned) = (share(room, wanted), share(pinnable, room.min(wanted)));
        HostRates { in_ram, pinned, ..HostRates::new(self.rig, wishes.threads, wishes.link_fraction) }
    }

    pub(crate) fn cards(&self, offers: &[Offer], wishes: &Wishes, context: usize, host: HostRates) -> Vec<Card<'a>> {
        let (shape, work) = (self.shape, Work::sum(&self.shape.layers));
        let card = |&offer: &Offer| {
            let gpu = &self.rig.gpus[offer.gpu];
            let rates = CardRates::new(gpu, &host);
            let misses = DecodeMisses::new(&work, shape.used, &rates, &host);
            let most_slots = wishes.most_cached_experts.unwrap_or(usize::MAX);
            Card { offer, sizes: (self.sizes)(gpu, context), shape, host, rates, misses, context, most_slots }
        };
        offers.iter().map(card).collect()
    }

    pub(crate) fn describe(&self, offers: &[Offer], wishes: &Wishes, context: usize, found: &Found) -> Plan {
        let (cards, span) = (self.cards(offers, wishes, context, self.host(wishes, 0.0, 0.0)), found.span);
        let ram_bytes = |anchoring: f64| {
            let fits = found.stages.iter().map(|it| {
                let site = Site::new(&cards[it.card], it.layers.clone());
                site.anchoring(site.fit(span, it.chunk), anchoring)
            });
            fits.fold((0, 0), |sum, fit| (sum.0 + fit.expert_ram_bytes, sum.1 + fit.other_ram_bytes))
        };
        let (all, others) = ram_bytes(0.0);
        let room = offers::spare_ram_bytes(self.rig, wishes).saturating_sub(others);
        let anchoring =
            if found.anchors && all > room { (all - room) as f64 / (all - ram_bytes(1.0).0) as f64 } else { 0.0 };
        let (experts, _) = ram_bytes(anchoring);
        let host = self.host(wishes, experts as f64, room as f64);
        let host = self.host_with_peer(host, found.peer, found.stages.len(), experts.max(1) as f64);
        let cards = self.cards(offers, wishes, context, host);
        let (mut stages, mut forecast) = (Vec::new(), Forecast { stages: Vec::new(), span });
        let pinnable = offers::pinnable_bytes(self.rig).saturating_sub(others);
        let mut spare_ram = room.min(pinnable).saturating_sub(experts);
        for placed in &found.stages {
            let site = Site::new(&cards[placed.card], placed.layers.clone());
            let fullest = site.anchoring(site.fit(span, placed.chunk), anchoring);
            let fit = if anchoring > 0.0 { fullest } else { site.yield_pages(fullest, spare_ram) };
            spare_ram -= fit.other_ram_bytes.saturating_sub(fullest.other_ram_bytes);
            stages.push(site.stage(&fit));
            forecast.stages.push((offers[placed.card].gpu, site.costs(&fit)));
        }
        let pinned = stages.iter().map(|stage| stage.ram_bytes + stage.page_ram_bytes).sum();
        let spare_pinned = self.most_pinned_bytes(wishes).saturating_sub(pinned) / stages.len();
        stages.iter_mut().for_each(|stage| stage.spare_pinned_bytes = spare_pinned);
        let peer = found.peer.zip(host.peer).and_then(|(offer, rates)| self.describe_peer(offer, rates.share, &stages));
        let predicted = forecast.predict(&Conversation::within(context));
        Plan { stages, peer, context, span, predicted, forecast, tower: None }
    }
}
