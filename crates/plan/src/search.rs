//! Finds the cheapest cards, order, cuts, span and chunks.
//!
//! A plan's cost is the sum of its stages' times, plus the later spans of a read at the pace of its slowest part. The
//! search adds one card at a time, and keeps for each number of layers every partial plan that no other beats in
//! sum, pace and RAM at once. Any card may come last, since that one gets the head; the others keep the rig's order,
//! which costs next to nothing because layers are alike.

use std::cell::OnceCell;
use std::ops::Range;

use crate::Wishes;
use crate::cost::{Conversation, Spans};
use crate::offers::Offer;
use crate::site::{Card, Fit, Site, chunks};

/// A shorter span would cut a turn's read in two, and a longer one is more than the cold read.
const SPANS: [usize; 5] = [8192, 4096, 2048, 16_384, 1024];

/// The fewest rows that a device's step may hold.
const LEAST_SPAN: usize = 16;

#[derive(Clone, Copy, Default)]
struct Cost {
    /// The leading spans of each read through these stages, and the replies.
    sum: f64,
    /// The later spans through the slowest stage, and through the host, which all share.
    slowest: f64,
    host: f64,
    /// With no expert anchored, and with as many as can be.
    ram_bytes: [usize; 2],
}

impl Cost {
    fn then(self, next: Self) -> Self {
        Self {
            sum: self.sum + next.sum,
            slowest: self.slowest.max(next.slowest),
            host: self.host + next.host,
            ram_bytes: [0, 1].map(|index| self.ram_bytes[index] + next.ram_bytes[index]),
        }
    }

    fn pace(&self) -> f64 {
        self.slowest.max(self.host)
    }

    fn total(&self) -> f64 {
        self.sum + self.pace()
    }

    fn beats(&self, other: &Self) -> bool {
        let takes_less = self.ram_bytes[0] <= other.ram_bytes[0] && self.ram_bytes[1] <= other.ram_bytes[1];
        self.sum <= other.sum && self.pace() <= other.pace() && takes_less
    }
}

#[derive(Clone)]
pub(crate) struct Placed {
    /// Among the offers.
    pub card: usize,
    pub layers: Range<usize>,
    pub chunk: usize,
}

#[derive(Clone)]
pub(crate) struct Found {
    pub span: usize,
    pub stages: Vec<Placed>,
    pub peer: Option<Offer>,
    /// Whether its cards anchor the experts for which RAM has no room.
    pub anchors: bool,
    pub cost: f64,
}

#[derive(Clone, Default)]
struct Partial {
    cost: Cost,
    stages: Vec<Placed>,
}

/// What stages count as needing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RamNeeds {
    /// All experts of a card from which any can leave.
    Copies,
    /// Only those that it cannot anchor. What anchoring costs in misses is left out.
    Anchoring,
    None,
}

pub(crate) struct Search<'a> {
    cards: &'a [Card<'a>],
    wishes: &'a Wishes,
    layers: usize,
    conversation: Conversation,
    /// `None` if any plan fits it.
    ram_bytes: Option<usize>,
    /// It may change between searches, which then share their prices.
    pub needs: RamNeeds,
    tables: OnceCell<Vec<Table>>,
    /// By card, first layer and last layer.
    sites: Vec<OnceCell<Site<'a>>>,
}

/// What is known for one span.
struct Table {
    span: usize,
    /// For each site, the chunks worth having and their costs.
    options: Vec<OnceCell<Vec<(usize, Cost)>>>,
    /// From `least_sums`.
    rest: Vec<f64>,
}

impl<'a> Search<'a> {
    pub fn new(cards: &'a [Card<'a>], wishes: &'a Wishes, ram_bytes: Option<usize>) -> Self {
        let Card { shape, context, .. } = cards[0];
        let layers = shape.layers();
        Self {
            cards,
            wishes,
            layers,
            conversation: Conversation::within(context),
            ram_bytes,
            needs: RamNeeds::Copies,
            tables: OnceCell::new(),
            sites: std::iter::repeat_with(OnceCell::new).take(cards.len() * layers * layers).collect(),
        }
    }

    /// The spans to try, as the engine would have them.
    pub fn spans(wishes: &Wishes, context: usize) -> Vec<usize> {
        let mut spans = Vec::new();
        for span in wishes.span.as_ref().map_or(&SPANS[..], std::slice::from_ref) {
            let span = context.min(*span).max(LEAST_SPAN);
            spans.extend((!spans.contains(&span)).then_some(span));
        }
        spans
    }

    /// The cheapest plan that costs less than `bound`.
    pub fn cheapest(&self, mut bound: f64) -> Option<Found> {
        let (count, mut best) = (self.cards.len(), None);
        let table = |span| {
            let table = Table { span, options: vec![OnceCell::new(); self.sites.len()], rest: Vec::new() };
            Table { rest: self.least_sums(&table), ..table }
        };
        let tables = || Self::spans(self.wishes, self.cards[0].context).into_iter().map(table).collect();
        for table @ &Table { span, .. } in self.tables.get_or_init(tables) {
            for last in if self.wishes.fixes_cards() { count - 1 } else { 0 }..count {
                if let Some(Partial { cost, stages }) = self.ending_with(last, table, bound) {
                    (best, bound) = (
                        Some(Found {
                            span,
                            stages,
                            peer: None,
                            anchors: self.needs == RamNeeds::Anchoring,
                            cost: cost.total(),
                        }),
                        cost.total(),
                    );
                }
            }
        }
        best
    }

    /// By first layer: the least that the rest of the model could add, if every card could be used again and again.
    /// With few cards, finding that out would take longer than the search that it shortens.
    fn least_sums(&self, table: &Table) -> Vec<f64> {
        let mut rest = vec![0.0; self.layers + 1];
        for start in (1..if self.cards.len() > 3 { self.layers } else { 0 }).rev() {
            let stages = (0..self.cards.len()).flat_map(|card| self.stages(table, card, start, self.ends(start)));
            rest[start] = stages.map(|(it, cost)| cost.sum + rest[it.layers.end]).fold(f64::INFINITY, f64::min);
        }
        rest
    }

    /// The cheapest plan below `bound` whose last stage is on card `last`.
    fn ending_with(&self, last: usize, table: &Table, bound: f64) -> Option<Partial> {
        let trunk = self.cards[0].shape.trunk_layers;
        // By the number of layers placed.
        let mut fronts = vec![Vec::new(); self.layers + 1];
        fronts[0].push(Partial::default());
        for card in (0..self.cards.len()).filter(|&card| card != last).chain([last]) {
            // Falling, so that no plan takes the card twice.
            for start in (0..self.layers).rev() {
                let (before, after) = fronts.split_at_mut(start + 1);
                if before[start].is_empty() {
                    continue;
                }
                let ends = self.ends(start).filter(|&end| if card == last { end == self.layers } else { end < trunk });
                for (placed, cost) in self.stages(table, card, start, ends) {
                    let end = placed.layers.end;
                    self.extend(&before[start], &placed, cost, bound - table.rest[end], &mut after[end - start - 1]);
                }
                if self.wishes.fixes_cards() {
                    before[start].clear();
                }
            }
        }
        fronts.pop()?.into_iter().min_by(|a, b| a.cost.total().total_cmp(&b.cost.total()))
    }

    /// The stages worth having on a card from `start` to each of the rising `ends`, as far as they fit.
    fn stages(
        &self,
        table: &Table,
        card: usize,
        start: usize,
        ends: impl Iterator<Item = usize>,
    ) -> impl Iterator<Item = (Placed, Cost)> {
        let options = ends.map(move |end| {
            let place = (card * self.layers + start) * self.layers + end - 1;
            let site = || self.sites[place].get_or_init(|| Site::new(&self.cards[card], start..end));
            (end, table.options[place].get_or_init(|| self.options(site(), table.span)))
        });
        options.take_while(|(_, options)| !options.is_empty()).flat_map(move |(end, options)| {
            options.iter().map(move |&(chunk, cost)| (Placed { card, layers: start..end, chunk }, cost))
        })
    }

    /// Where a stage that starts at `start` may end.
    fn ends(&self, start: usize) -> Range<usize> {
        match self.wishes.cuts() {
            Some(cuts) => {
                let end = cuts.iter().copied().find(|&cut| cut > start).unwrap_or(self.layers);
                end..end + 1
            }
            None => start + 1..self.layers + 1,
        }
    }

    fn extend(&self, from: &[Partial], placed: &Placed, added: Cost, bound: f64, front: &mut Vec<Partial>) {
        let ram_bytes = match self.needs {
            RamNeeds::Copies => added.ram_bytes[0],
            RamNeeds::Anchoring => added.ram_bytes[1],
            RamNeeds::None => 0,
        };
        let added = Cost { ram_bytes: [ram_bytes; 2], ..added };
        for partial in from {
            let cost = partial.cost.then(added);
            let is_hopeless = cost.total() >= bound || self.ram_bytes.is_some_and(|most| cost.ram_bytes[0] > most);
            if !is_hopeless && !front.iter().any(|other| other.cost.beats(&cost)) {
                front.retain(|other| !cost.beats(&other.cost));
                front.push(Partial { cost, stages: [&partial.stages[..], std::slice::from_ref(placed)].concat() });
            }
        }
    }

    fn options(&self, site: &Site, span: usize) -> Vec<(usize, Cost)> {
        let mut options: Vec<(usize, Cost)> = Vec::new();
        for fit in chunks(span).map(|chunk| site.fit(span, chunk)).filter(|fit| site.holds(fit)) {
            let cost = self.price(site, &fit, span);
            let is_beaten = options.iter().any(|(_, larger)| larger.beats(&cost));
            if !is_beaten {
                options.retain(|(_, larger)| !cost.beats(larger));
                options.push((fit.chunk, cost));
            }
            // Each halving frees half as much as the last and costs twice as much, so only RAM can still be gained.
            if is_beaten && cost.ram_bytes[0] == 0 {
                break;
            }
        }
        options
    }

    fn price(&self, site: &Site, fit: &Fit, span: usize) -> Cost {
        let (Conversation { cold_tokens, turn_tokens, depth }, costs) = (self.conversation, site.costs(fit));
        let [cold, turn] = [costs.span(cold_tokens, 0, span), costs.span(turn_tokens, depth, span)];
        let [colds, turns, tokens] = self.wishes.aim.weights();
        let (cold_spans, turn_spans) = (Spans::new(cold_tokens, span), Spans::new(turn_tokens, span));
        let (first, later) = (
            [colds * cold_spans.first, turns * turn_spans.first],
            [colds * cold_spans.later, turns * turn_spans.later],
        );
        let ram_bytes = |_| [*fit, site.anchoring(*fit, 1.0)].map(|fit| site.ram_bytes(&fit));
        Cost {
            sum: first[0] * cold.total()
                + first[1] * turn.total()
                + tokens * costs.reply_token(depth as f64, [cold, turn]),
            slowest: later[0] * cold.total() + later[1] * turn.total(),
            host: later[0] * cold.host + later[1] * turn.host,
            ram_bytes: self.ram_bytes.map_or([0; 2], ram_bytes),
        }
    }
}
