//! The cost model: seconds for reading and for decoding, continuous in every speed and size of the machine.

mod misses;
mod rates;
mod stage;

pub(crate) use misses::DecodeMisses;
pub(crate) use rates::{CardRates, HostRates, PeerRates};
pub(crate) use stage::StageCosts;
pub use stage::{SpanSeconds, TokenSeconds};

use crate::Aim;
use crate::shape::{Shape, Work};

/// Of a read on the cores alone, against the probe's products. Both 8-layer stand-ins reach 0.55 to 0.95 on a Xeon and on Zen 3.
const WHOLE_READ_SPEED: f64 = 0.75;

/// What a plan is judged by: a cold read, then turns that each read a little and reply.
#[derive(Clone, Copy, Debug)]
pub struct Conversation {
    pub cold_tokens: usize,
    pub turn_tokens: usize,
    /// The conversation's length at its middle turn.
    pub depth: usize,
}

impl Conversation {
    pub const TURNS: usize = 10;
    pub const REPLY_TOKENS: usize = 256;
    /// A context of this many tokens holds all of it.
    pub(crate) const CONTEXT: usize = 32_768;

    pub fn within(context: usize) -> Self {
        let (cold_tokens, turn_tokens) = (context.min(16_384), context.min(1000));
        let depth = cold_tokens + Self::TURNS * (turn_tokens + Self::REPLY_TOKENS) / 2;
        Self { cold_tokens, turn_tokens, depth: depth.min(context - turn_tokens) }
    }
}

impl Aim {
    /// What a second of the cold read, of one turn's read, and of one token counts for. The phases that an aim leaves
    /// out still count a little, so that they are not ruined for a gain that nobody could measure.
    pub(crate) fn weights(self) -> [f64; 3] {
        let (turns, little) = (Conversation::TURNS as f64, 0.01);
        let tokens = turns * Conversation::REPLY_TOKENS as f64;
        match self {
            Aim::Turn => [1.0, turns, tokens],
            Aim::Decode => [little, little * turns, tokens],
            Aim::Prompt => [1.0, little * turns, little * tokens],
        }
    }
}

/// For one `Conversation`, with no speculation.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Predicted {
    /// Of the cold read.
    pub prompt_tps: f64,
    pub decode_tps: f64,
    /// One turn's read.
    pub turn_read_s: f64,
    pub conversation_s: f64,
}

impl Predicted {
    fn new(conversation: &Conversation, seconds: [f64; 3]) -> Self {
        let [cold, turn, token] = seconds;
        Self {
            prompt_tps: conversation.cold_tokens as f64 / cold,
            decode_tps: 1.0 / token,
            turn_read_s: turn,
            conversation_s: weigh(Aim::Turn, seconds),
        }
    }

    /// With no card. Attention and the delta net count only as a share of the products.
    pub(crate) fn on_cores(shape: &Shape, host: &HostRates, conversation: &Conversation) -> Self {
        let work = Work::sum(&shape.layers);
        let used = shape.used as f64 * work.expert_layers / work.experts.max(1.0);
        let token = host.first_use(work.dense_bytes + shape.head.dense_bytes, 0.0)
            + host.first_use(used * work.expert_bytes, used * work.lookup_weights);
        let row = (work.dense_weights + used * work.expert_weights) / (WHOLE_READ_SPEED * host.products);
        let read = |tokens: usize| token + tokens as f64 * row;
        Self::new(conversation, [read(conversation.cold_tokens), read(conversation.turn_tokens), token])
    }
}

pub(crate) fn weigh(aim: Aim, seconds: [f64; 3]) -> f64 {
    aim.weights().iter().zip(seconds).map(|(weight, seconds)| weight * seconds).sum()
}

/// So many spans of a read follow each other through the stages before the engine looks up, for new requests and to
/// keep what it has read.
pub const SPANS_IN_FLOW: usize = 8;

/// A read, cut as the engine cuts it.
pub(crate) struct Spans {
    /// How many spans lead a flow, and how many follow another.
    pub first: f64,
    pub later: f64,
    pub rows: f64,
}

impl Spans {
    pub fn new(tokens: usize, span: usize) -> Self {
        let flows = tokens.div_ceil(span.saturating_mul(SPANS_IN_FLOW)).max(1);
        let count = flows * tokens.div_ceil(flows).div_ceil(span).max(1);
        Self { first: flows as f64, later: (count - flows) as f64, rows: tokens as f64 / count as f64 }
    }
}

/// Predicts a plan's speed at any length and depth.
#[derive(Clone, Debug)]
pub struct Forecast {
    /// With each one's card.
    pub(crate) stages: Vec<(usize, StageCosts)>,
    pub(crate) span: usize,
}

impl Forecast {
    /// Each stage's part in one span of a read of `tokens` on a conversation of `depth`.
    pub fn span_seconds(&self, tokens: usize, depth: usize) -> impl Iterator<Item = SpanSeconds> {
        self.stages.iter().map(move |(_, stage)| stage.span(tokens, depth, self.span))
    }

    /// A flow's first span passes every stage. Each later one follows at the pace of the slowest card, or of the cores and
    /// RAM that all cards share.
    pub fn read_seconds(&self, tokens: usize, depth: usize) -> f64 {
        let each: Vec<_> = self.span_seconds(tokens, depth).collect();
        let on_card = |gpu: usize| -> f64 {
            self.stages.iter().zip(&each).filter(|(stage, _)| stage.0 == gpu).map(|(_, it)| it.total()).sum()
        };
        let shared = each.iter().map(|it| it.host).sum();
        let pace = self.stages.iter().map(|&(gpu, _)| on_card(gpu)).fold(shared, f64::max);
        let Spans { first, later, .. } = Spans::new(tokens, self.span);
        first * each.iter().map(SpanSeconds::total).sum::<f64>() + later * pace
    }

    /// Each stage's part in a token, long after the last read.
    pub fn token_seconds(&self, depth: usize) -> impl Iterator<Item = TokenSeconds> {
        self.stages.iter().map(move |(_, stage)| stage.token(depth as f64, stage.decoding_share(depth as f64)))
    }

    pub fn decode_tps(&self, depth: usize) -> f64 {
        1.0 / self.token_seconds(depth).map(|token| token.total()).sum::<f64>()
    }

    /// The share of a token's experts that are on their card.
    pub fn hit_rate(&self, depth: usize) -> f64 {
        let layers = self.stages.iter().map(|(_, stage)| stage.work.expert_layers);
        let hits: f64 = self.token_seconds(depth).zip(layers.clone()).map(|(it, layers)| it.hit_rate * layers).sum();
        hits / layers.sum::<f64>().max(1.0)
    }

    /// The cold read, one turn's read, and one token of a reply.
    pub(crate) fn phases(&self, conversation: &Conversation) -> [f64; 3] {
        let &Conversation { cold_tokens, turn_tokens, depth } = conversation;
        let reply = |(_, stage): &(usize, StageCosts)| {
            let reads = [stage.span(cold_tokens, 0, self.span), stage.span(turn_tokens, depth, self.span)];
            stage.reply_token(depth as f64, reads)
        };
        [self.read_seconds(cold_tokens, 0), self.read_seconds(turn_tokens, depth), self.stages.iter().map(reply).sum()]
    }

    pub(crate) fn predict(&self, conversation: &Conversation) -> Predicted {
        Predicted::new(conversation, self.phases(conversation))
    }
}
