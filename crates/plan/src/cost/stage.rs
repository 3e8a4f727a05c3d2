//! One stage's time for a token and for a span.
//!
//! The constants are fitted to both stand-ins on an H200: to kernel profiles, and to reads of 128 to 8,192 tokens.

use super::misses::{CORE_START_SECONDS, PromptMisses, token_disk_seconds, used_share};
use super::{CardRates, Conversation, DecodeMisses, HostRates, Spans};
use crate::keys::KeyCosts;
use crate::shape::Work;

/// The host's work between two steps of a stage, and sampling.
const STEP_SECONDS: f64 = 25e-6;
/// A step is cut in two at an n-gram layer, and waits there for the table's rows.
const NGRAM_SECONDS: f64 = 70e-6;
/// What a prompt adds for each of a decode step's kernels: it has about three, and few rows leave much of the card idle.
const PROMPT_LAUNCH_SECONDS: f64 = 33e-6;
/// What a layer of a decode step loses when it stops at its router, as it must if RAM lacks any expert.
const STOP_SECONDS: f64 = 40e-6;
/// The time to decode a weight from a code book, against one of Q4_K.
const LOOKUP_COST: f64 = 2.0;
/// Speeds against that of a dense product.
const ATTENTION_SPEED: f64 = 1.0;
const SPARSE_ATTENTION_SPEED: f64 = 0.24;
/// The usual staging area: all that a layer lacks, and part of what the next one does.
const STAGED_LAYERS: f64 = 1.3;

/// The cores' attention over pages in RAM, against their products in a prompt.
const CORE_ATTENTION_SPEED: f64 = 0.12;
/// What the last, part-filled tile of an expert that a chunk uses costs beyond its rows, in rows. Most of it is decoding.
const PADDING_ROWS: f64 = 22.0;
/// Memory traffic outside the products, for each value that they read or write.
const ACTIVATION_BYTES: f64 = 4.0;
/// The delta net's time for a value of state and a row, in dense MACs. A head runs on one multiprocessor.
const STATE_MACS: f64 = 6.6;
/// Not measured: 256 tokens at 100 a second. A reply's true length would tie each stage's cost to all the others.
const REPLY_SECONDS: f64 = 2.5;

#[derive(Clone, Copy, Debug)]
pub struct StageCosts {
    pub card: CardRates,
    pub host: HostRates,
    pub misses: DecodeMisses,
    pub work: Work,
    /// The head's, if the stage has it.
    pub head_weights: f64,
    /// With the head's.
    pub weight_bytes: f64,
    pub used: f64,
    pub most_keys: f64,
    pub residual_bytes: f64,
    /// Whether the residual goes on to another stage, and whether other stages' links work at the same time.
    pub hands_over: bool,
    pub has_company: bool,
    /// The pool less the recurrent states.
    pub pool_bytes: f64,
    /// A token's keys and values, and how many tokens keep them on the card.
    pub token_bytes: f64,
    pub resident_tokens: f64,
    pub block_cache_bytes: f64,
    /// Scratch for each row of a span, and for each row of a chunk.
    pub span_row_bytes: f64,
    pub chunk_row_bytes: f64,
    pub chunk: f64,
    /// The largest share of the experts that may be cached.
    pub most_cached: f64,
    /// The share of the experts that never leaves the card, if others do.
    pub anchored: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct TokenSeconds {
    /// Reading weights, state and keys.
    pub memory: f64,
    /// Starting kernels, and the host's part of a step.
    pub launches: f64,
    /// Waiting for missed experts, and the part of that which is for the disk.
    pub misses: f64,
    pub disk: f64,
    pub hit_rate: f64,
    /// The share of the misses that crosses the link.
    pub link_share: f64,
}

impl TokenSeconds {
    pub fn total(&self) -> f64 {
        self.memory + self.launches + self.misses
    }
}

#[derive(Clone, Copy, Debug)]
pub struct SpanSeconds {
    pub card: f64,
    /// Waiting for missed experts, and the part of that which is for the disk.
    pub misses: f64,
    pub disk: f64,
    /// Bringing the residual, and handing it on; and bringing pages from RAM.
    pub copies: f64,
    /// For how long, meanwhile, the cores or RAM are busy.
    pub host: f64,
    /// The share of the experts that stays cached beside the scratch.
    pub cached: f64,
}

impl SpanSeconds {
    pub fn total(&self) -> f64 {
        self.card + self.misses + self.copies
    }
}

impl StageCosts {
    /// What a conversation leaves of the pool.
    fn room(&self, depth: f64) -> f64 {
        self.pool_bytes - depth.min(self.resident_tokens) * self.token_bytes
    }

    /// The share of a conversation's keys and values that is in RAM.
    fn in_ram(&self, depth: f64) -> f64 {
        (depth - self.resident_tokens).max(0.0) / depth.max(1.0)
    }

    /// How many tokens' worth of those the block cache holds while decoding.
    fn in_block_cache(&self, depth: f64) -> f64 {
        (depth * self.in_ram(depth)).min(self.block_cache_bytes / self.token_bytes.max(1.0))
    }

    /// The share of the experts that is cached while decoding.
    pub fn decoding_share(&self, depth: f64) -> f64 {
        let room = self.room(depth) - self.in_block_cache(depth) * self.token_bytes;
        if room >= self.work.expert_bytes { 1.0 } else { room / self.work.expert_bytes }.clamp(0.0, self.most_cached)
    }

    /// The same while reading, when the staging area pushes more experts out.
    fn reading_share(&self, rows: f64, depth: f64) -> f64 {
        let Work { expert_bytes, expert_layers, .. } = self.work;
        let scratch = rows * self.span_row_bytes + rows.min(self.chunk) * self.chunk_row_bytes;
        let (room, area) = (self.room(depth) - scratch, STAGED_LAYERS * expert_bytes / expert_layers);
        let share = if room >= expert_bytes || expert_layers == 0.0 {
            1.0
        } else if room > area {
            (room - area) / (expert_bytes - area)
        } else {
            0.0
        };
        share.min(self.most_cached)
    }

    /// The share of all experts that a row uses.
    fn used_part(&self) -> f64 {
        self.used * self.work.expert_layers / self.work.experts.max(1.0)
    }

    /// The experts' weights, as so many of Q4_K that take as long to decode.
    fn decoded_weights(&self) -> f64 {
        self.work.expert_weights + (LOOKUP_COST - 1.0) * self.work.lookup_weights
    }

    pub fn token(&self, depth: f64, cached: f64) -> TokenSeconds {
        let Self { card, work, .. } = self;
        let apply = |bytes: f64, weights: f64| (bytes / card.stream).max(weights / card.decode_products);
        let experts = apply(self.used_part() * work.expert_bytes, self.used_part() * self.decoded_weights());
        let keys = depth.min(self.most_keys) * self.token_bytes;
        let sequence = 8.0 * work.state_values + keys;
        let (expert_bytes, host) = (work.expert_bytes / work.experts.max(1.0), &self.host);
        let memory =
            apply(self.weight_bytes, work.dense_weights + self.head_weights) + experts + sequence / card.stream;
        let fetches = if self.in_ram(depth) > 0.0 { work.sparse_layers } else { 0.0 };
        let kernels = (work.launches + fetches) * card.kernel_seconds;
        let busy = (memory + kernels) / work.expert_layers.max(1.0);
        let [hit_rate, wait, link_share] = self.misses.expect([cached, self.anchored], expert_bytes, busy);
        let disk = work.expert_layers * token_disk_seconds(cached, self.used, expert_bytes, host);
        let stops = if host.in_ram < 1.0 { work.expert_layers } else { 0.0 };
        TokenSeconds {
            memory: memory + self.distant_key_seconds(depth, cached),
            launches: STEP_SECONDS + work.ngram_layers * NGRAM_SECONDS + kernels + stops * STOP_SECONDS,
            misses: work.expert_layers * wait + disk,
            disk,
            hit_rate,
            link_share,
        }
    }

    /// For a token's keys and values that lie in RAM. Where attention is sparse and steps wait for the cores, those may help.
    /// The block cache counts as full, and as if all blocks were equally likely.
    fn distant_key_seconds(&self, depth: f64, cached: f64) -> f64 {
        let missed = self.in_ram(depth) - self.in_block_cache(depth) / depth.max(1.0);
        let (Self { work, host, .. }, keys) = (self, depth.min(self.most_keys) * missed);
        let link = self.token_bytes / self.card.link_read;
        if work.sparse_layers == 0.0 || cached >= 1.0 || host.in_ram < 1.0 {
            return keys * link;
        }
        let core_each =
            (self.token_bytes / host.stream).max(work.sparse_key_products / (CORE_ATTENTION_SPEED * host.products));
        let (core_start, link_fraction) = (work.sparse_layers * CORE_START_SECONDS, host.link_fraction);
        KeyCosts { link, core_start, core_each, link_fraction }.seconds(keys)
    }

    /// The mean token of a conversation's replies. The slots that a cold read or a turn's read has borrowed are empty
    /// until the link has filled them again.
    pub fn reply_token(&self, depth: f64, [cold, turn]: [SpanSeconds; 2]) -> f64 {
        let (share, turns) = (self.decoding_share(depth), Conversation::TURNS as f64);
        let emptied = (share - (cold.cached + (turns - 1.0) * turn.cached) / turns).max(0.0);
        if emptied == 0.0 {
            return self.token(depth, share).total();
        }
        let refill = emptied * self.work.expert_bytes / self.card.link;
        self.token(depth, share - emptied * refill / (refill + 2.0 * REPLY_SECONDS)).total()
    }

    /// The mean span of a read of `tokens` on a conversation of `depth`.
    pub fn span(&self, tokens: usize, depth: usize, span: usize) -> SpanSeconds {
        let Self { work, host, .. } = self;
        let Spans { later, rows, .. } = Spans::new(tokens, span);
        let middle = depth as f64 + tokens as f64 / 2.0;
        let link = if self.has_company && later > 0.0 { self.card.link_together } else { self.card.link };
        let experts = self.expert_seconds(rows);
        let (card, cached) =
            (experts + self.seconds_beside_experts(rows, middle), self.reading_share(rows, middle + rows / 2.0));
        let ([wait, busy], disk) = if cached < 1.0 && work.expert_layers > 0.0 {
            let misses = PromptMisses::new(work, rows, self.used, cached, link, host);
            (misses.expect(card / work.expert_layers, experts / work.expert_layers), misses.disk_seconds)
        } else {
            ([0.0; 2], 0.0)
        };
        let bytes = rows * self.residual_bytes;
        let crossing = (bytes / link).max(host.copy(bytes));
        let crossings = if self.hands_over { 2.0 } else { 1.0 };
        SpanSeconds {
            card,
            misses: work.expert_layers * (wait + disk),
            disk: work.expert_layers * disk,
            copies: crossings * crossing + middle * self.in_ram(middle) * self.token_bytes / link,
            host: work.expert_layers * (busy + disk) + crossings * host.copy(bytes),
            cached,
        }
    }

    fn product_seconds(&self, bytes: f64, macs: f64) -> f64 {
        (bytes / self.card.stream).max(macs / self.card.products)
    }

    /// For the experts' products with a span, chunk by chunk.
    fn expert_seconds(&self, span_rows: f64) -> f64 {
        let chunks = (span_rows / self.chunk).ceil();
        let rows = span_rows / chunks;
        let uses_each = rows * self.used_part();
        let touched = used_share(uses_each, rows);
        let padding = PADDING_ROWS * self.decoded_weights() / self.work.expert_weights.max(1.0);
        let macs = (uses_each + touched * padding) * self.work.expert_macs;
        chunks * self.product_seconds(touched * self.work.expert_bytes, macs)
    }

    fn seconds_beside_experts(&self, rows: f64, depth: f64) -> f64 {
        let Self { card, work, .. } = self;
        let chunks = (rows / self.chunk).ceil();
        let chunk = work.launches * PROMPT_LAUNCH_SECONDS
            + self.product_seconds(self.weight_bytes, rows / chunks * work.dense_macs);
        let heads = work.state_heads / work.delta_layers.max(1.0);
        let mixing = depth * (work.key_products + work.index_products) / ATTENTION_SPEED
            + depth.min(self.most_keys) * work.sparse_key_products / SPARSE_ATTENTION_SPEED
            + STATE_MACS * work.state_values * (card.sms / heads.max(1.0)).max(1.0);
        let row = mixing / card.products + ACTIVATION_BYTES * work.activations / card.stream;
        STEP_SECONDS + chunks * chunk + rows * row
    }
}
