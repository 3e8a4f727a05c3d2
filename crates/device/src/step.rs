//! A step: some tokens of some sequences, and what to sample from them.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::Op;

/// Tokens in one page of the KV cache. A page holds them for every attention layer of a device.
pub const PAGE_TOKENS: usize = 256;

/// Steps of up to this many rows are decode steps: with all experts on one device, each row gets the bits that it
/// would get in a step of its own. It is also the most runs, and the most draws, in any step.
pub const DECODE_ROWS: usize = 16;

/// A page of the KV cache. The engine hands out the lowest free number, so that devices can take memory on first use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PageId(pub u32);

/// A place for one sequence's recurrent state, in every layer of a device. Numbered like pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StateId(pub u32);

/// Flat lists, refilled for each step, so that the token loop allocates nothing.
#[derive(Clone, Debug, Default)]
pub struct Step {
    pub rows: Vec<Row>,
    /// Cover `rows` in order. No two belong to one sequence.
    pub runs: Vec<Run>,
    pub draws: Vec<Draw>,
    pub pages: Vec<PageId>,
    /// Rows of D values that stand in for token embeddings.
    pub embeddings: Vec<f32>,
    pub adjustments: Vec<Adjustment>,
    /// Bit sets of ⌈V / 32⌉ words each: bit t mod 32 of word t / 32 allows token t.
    pub masks: Vec<u32>,
    /// Tokens that later steps will add to the last run's sequence. A device may start to fetch what they need.
    pub upcoming: Vec<u32>,
    /// By rising row. A decode step has none.
    pub saves: Vec<Save>,
    /// Once this is set, a device may give up a step that is no decode step, with `Error::Interrupted`.
    pub interrupt: Option<Arc<AtomicBool>>,
    /// A device may drop a draft whose `Screening::least_seconds` pass this. A draft is a tentative run's row after its first.
    pub most_miss_seconds: Option<f32>,
    /// Only the logits of the draws' rows will be asked for, so a device may heed `first_needed_row`.
    pub wants_only_draws: bool,
}

/// What a decode step with drafts has found about their missed experts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Screening {
    /// By row: what its misses add to a whole step, going by the layers that it has passed. Those that an earlier row
    /// has too do not count.
    pub miss_seconds: [f32; DECODE_ROWS],
    /// The most that they were sure to add, after any of the earlier layers.
    pub least_seconds: [f32; DECODE_ROWS],
    /// A bit for each row that got no experts from some layer on. Such rows end their runs, their results are finite but
    /// wrong, and they must not be kept.
    pub dropped: u32,
}

impl Screening {
    pub fn has_dropped(&self, row: usize) -> bool {
        row < DECODE_ROWS && self.dropped >> row & 1 == 1
    }

    /// How many of `rows`, which are one run's, were not dropped.
    pub fn sound_rows(&self, rows: Range<usize>) -> usize {
        rows.take_while(|&row| !self.has_dropped(row)).count()
    }

    /// Of a step that has passed through both devices. Each keeps to the limit on its own.
    pub fn join(self, other: Self) -> Self {
        Self {
            miss_seconds: std::array::from_fn(|row| self.miss_seconds[row].max(other.miss_seconds[row])),
            least_seconds: std::array::from_fn(|row| self.least_seconds[row].max(other.least_seconds[row])),
            dropped: self.dropped | other.dropped,
        }
    }
}

/// A copy of a run's recurrent state as it is after one of its rows. It cuts the mixers' work there, but not the span.
#[derive(Clone, Copy, Debug)]
pub struct Save {
    pub row: usize,
    /// Belongs to no run of the step.
    pub state: StateId,
}

#[derive(Clone, Copy, Debug)]
pub struct Row {
    pub token: u32,
    /// The tokens one and two places back, or `None` before the start. N-gram layers hash them.
    pub previous: [Option<u32>; 2],
    /// A row of `Step::embeddings` to use in place of the token's embedding.
    pub embedding: Option<u32>,
    /// Time, row and column. All three are equal in text.
    pub position: [u32; 3],
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug)]
pub struct Run {
    pub rows: Range<usize>,
    /// Tokens of the sequence before this run. At 0 the recurrent state counts as zero, whatever its place holds.
    pub start: usize,
    /// The sequence's pages in `Step::pages`, enough for `start + rows.len()` tokens.
    pub pages: Range<usize>,
    pub state: StateId,
    /// Only in a decode step: the state advances with `Device::commit`, which must follow. K and V are stored at once,
    /// and a later run overwrites those of rows that were not kept.
    pub is_tentative: bool,
}

/// One token to choose from a row's logits. In order:
///
/// 1. `adjustments` are applied, and tokens outside `mask` are dropped.
/// 2. At temperature 0 the largest logit wins, and the lowest token among equals.
/// 3. Otherwise logits are divided by the temperature, and cut by `top_k`, then by `top_p` of what is left, then by
///    `min_p`. Each cut is a threshold on the logit, so equal logits stay or go together.
/// 4. The token with the largest logit + `gumbel(seed, token)` wins. That samples the softmax in any order of work.
#[derive(Clone, Debug)]
pub struct Draw {
    pub row: usize,
    pub temperature: f32,
    /// Keeps the logits that are at least the k-th largest. 0 keeps all.
    pub top_k: u32,
    /// Keeps a token if the tokens with larger logits hold less than this share of the probability. The best always
    /// stays, and 1 keeps all.
    pub top_p: f32,
    /// Keeps tokens at least this share as likely as the best.
    pub min_p: f32,
    /// Differs for every draw of a reply.
    pub seed: u64,
    /// In `Step::adjustments`, by rising token, each token at most once.
    pub adjustments: Range<usize>,
    /// Which set of `Step::masks`.
    pub mask: Option<usize>,
}

impl Draw {
    pub fn greedy(row: usize) -> Draw {
        Draw { row, temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 0, adjustments: 0..0, mask: None }
    }
}

/// Penalties and bias for one token: a positive logit is divided by `repeat`, any other multiplied; then `bias` is added.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Adjustment {
    pub token: u32,
    pub repeat: f32,
    pub bias: f32,
}

/// The noise of `Draw`: SplitMix64's output number `token + 1`, cut to 23 bits, through the Gumbel quantile function.
pub fn gumbel(seed: u64, token: u32) -> f32 {
    let mut z = seed.wrapping_add((u64::from(token) + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    let uniform = (((z ^ (z >> 31)) >> 41) as f32 + 0.5) / (1 << 23) as f32;
    -(-uniform.ln()).ln()
}

impl Step {
    pub fn clear(&mut self) {
        self.clear_rows();
        self.adjustments.clear();
        self.masks.clear();
    }

    /// Keeps the adjustments and masks, for other draws.
    pub fn clear_rows(&mut self) {
        self.rows.clear();
        self.runs.clear();
        self.draws.clear();
        self.pages.clear();
        self.embeddings.clear();
        self.upcoming.clear();
        self.saves.clear();
        self.interrupt = None;
        self.most_miss_seconds = None;
        self.wants_only_draws = false;
    }

    /// Adds a run of `tokens[range]`. `tokens` and `pages` are the sequence's own, from its start.
    pub fn push_run(&mut self, tokens: &[u32], range: Range<usize>, pages: &[PageId], state: StateId) {
        let pages = &pages[..range.end.div_ceil(PAGE_TOKENS)];
        self.runs.push(Run {
            rows: self.rows.len()..self.rows.len() + range.len(),
            start: range.start,
            pages: self.pages.len()..self.pages.len() + pages.len(),
            state,
            is_tentative: false,
        });
        self.pages.extend_from_slice(pages);
        self.rows.extend(range.map(|index| Row {
            token: tokens[index],
            previous: [1, 2].map(|back| index.checked_sub(back).map(|earlier| tokens[earlier])),
            embedding: None,
            position: [index as u32; 3],
        }));
    }

    /// As `push_run`, for a token and the drafts after it.
    pub fn push_tentative_run(&mut self, tokens: &[u32], range: Range<usize>, pages: &[PageId], state: StateId) {
        let index = self.runs.len();
        self.push_run(tokens, range, pages, state);
        self.runs[index].is_tentative = true;
    }

    /// For a device to ask between the ops of a long step.
    pub fn check_interrupt(&self) -> crate::Result<()> {
        let is_set = self.interrupt.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed));
        if is_set { Err(crate::Error::Interrupted) } else { Ok(()) }
    }

    /// No row before this one has to pass the first of `ops`, which are all that are left of the step's.
    pub fn first_needed_row(&self, ops: &[Op]) -> usize {
        match ops {
            [Op::Experts(_), Op::Sample] if self.wants_only_draws => {
                self.draws.iter().map(|draw| draw.row).min().unwrap_or(self.rows.len())
            }
            _ => 0,
        }
    }

    /// `rows` in pieces, each of which ends at a save or with them.
    pub fn cut_at_saves(&self, rows: Range<usize>) -> impl Iterator<Item = (Range<usize>, Option<Save>)> {
        let (mut start, end) = (rows.start, rows.end);
        let saves = self.saves.iter().filter(move |save| rows.contains(&save.row));
        let ends = saves.map(|&save| (save.row + 1, Some(save))).chain([(end, None)]);
        ends.map(move |(end, save)| (std::mem::replace(&mut start, end)..end, save))
            .filter(|(rows, _)| !rows.is_empty())
    }

    pub fn run_of(&self, row: usize) -> &Run {
        &self.runs[self.runs.partition_point(|run| run.rows.end <= row)]
    }

    /// Writes the residual with which `row` enters the model: N D values, or its first D.
    pub fn embed(&self, model: &esker_model::Model, row: usize, out: &mut [f32]) {
        let (first, rest) = out.split_at_mut(model.width);
        let Row { token, embedding, .. } = self.rows[row];
        if let Some(index) = embedding {
            first.copy_from_slice(&self.embeddings[index as usize * model.width..][..model.width]);
        } else {
            esker_quant::decode(model.token_embd.format, model.token_embd.row(token as usize), first);
            first.iter_mut().for_each(|value| *value *= model.embedding_scale);
        }
        rest.chunks_exact_mut(model.width).for_each(|stream| stream.copy_from_slice(first));
    }
}
