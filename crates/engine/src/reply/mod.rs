//! One request on its way through the engine: its tokens, how the next is drawn, and what its owner is told.

mod window;

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::time::Instant;

use esker_device::{Counters, DECODE_ROWS, Draw, Error};

use crate::penalties::Penalties;
use crate::pictures::Pictures;
use crate::speculation::Lookup;
use crate::{Cancel, Event, Failure, FinishReason, Limits, Logprobs, Pipeline, Request, Sink, Summary, TokenMask};

pub(crate) struct Reply {
    /// The prompt, then what was drawn, and during a step the drafts. Pictures are marks here.
    pub tokens: Vec<u32>,
    pub pictures: Pictures,
    /// Rising.
    pub save_points: Vec<usize>,
    pub has_hints: bool,
    pub lookup: Lookup,
    pub cancel: Cancel,
    top_logprobs: Option<usize>,
    /// Set when no more steps are wanted.
    pub outcome: Option<Result<FinishReason, Failure>>,
    /// Tokens of prompt and reply at which the reply ends.
    limit: usize,
    vocabulary: usize,
    stop_tokens: Vec<u32>,
    /// The settings that all draws have in common.
    draw: Draw,
    seed: u64,
    penalties: Penalties,
    mask: Option<Box<dyn TokenMask>>,
    /// The draws of the step in progress.
    window: Vec<window::Pending>,
    sink: Sink,
    summary: Summary,
    queued: Instant,
    started: Option<Instant>,
    first_token: Option<(Instant, Counters)>,
}

impl Reply {
    /// Takes all the memory that the reply can need.
    pub fn new(request: Request, limits: &Limits, sink: Sink, cancel: Cancel) -> Self {
        let Request { prompt: mut tokens, sampling, mut save_points, .. } = request;
        let max_tokens = request.max_tokens.min(limits.context - tokens.len());
        tokens.reserve_exact(max_tokens);
        save_points.sort_unstable();
        Self {
            pictures: Pictures::new(request.pictures, &mut tokens),
            has_hints: !save_points.is_empty(),
            save_points,
            lookup: Lookup::new(tokens.len() + max_tokens),
            top_logprobs: request.top_logprobs,
            outcome: None,
            limit: tokens.len() + max_tokens,
            vocabulary: limits.vocabulary,
            stop_tokens: request.stop_tokens,
            draw: Draw {
                // Below this, dividing a logit could overflow, and the draw is greedy in all but name.
                temperature: if sampling.temperature < 1e-6 { 0.0 } else { sampling.temperature },
                top_k: sampling.top_k,
                top_p: sampling.top_p,
                min_p: sampling.min_p,
                ..Draw::greedy(0)
            },
            seed: sampling.seed.unwrap_or_else(|| RandomState::new().hash_one(0)),
            penalties: Penalties::new(&sampling, &tokens, max_tokens),
            mask: request.mask,
            window: Vec::with_capacity(DECODE_ROWS),
            sink,
            cancel,
            summary: Summary { prompt_tokens: tokens.len(), ..Summary::default() },
            queued: Instant::now(),
            started: None,
            first_token: None,
            tokens,
        }
    }

    /// Of one draw.
    pub fn most_adjustments(&self) -> usize {
        self.penalties.most_adjustments().min(self.vocabulary)
    }

    pub fn has_started(&self) -> bool {
        self.started.is_some()
    }

    pub fn wants_token(&self) -> bool {
        self.tokens.len() < self.limit
    }

    /// Notices a cancellation too.
    pub fn has_ended(&mut self) -> bool {
        if self.cancel.is_cancelled() {
            self.end(FinishReason::Cancelled);
        }
        self.outcome.is_some()
    }

    pub fn end(&mut self, reason: FinishReason) {
        self.outcome.get_or_insert(Ok(reason));
    }

    pub fn fail(&mut self, failure: impl Into<Failure>) {
        self.outcome = Some(Err(failure.into()));
    }

    pub fn start(&mut self, cached_tokens: usize) {
        self.started = Some(Instant::now());
        self.summary.cached_tokens = cached_tokens;
        self.send(Event::Started { cached_tokens });
    }

    pub fn report_reading(&mut self, done: usize) {
        if self.first_token.is_none() {
            self.send(Event::Reading { done, total: self.tokens.len() });
        }
    }

    /// Takes what the step's draws from `rows` picked, as far as the drafts stand and the reply goes on. Returns how many
    /// draws that was, and leaves their outcomes in `drawn`. `drawn` comes without those of dropped rows.
    pub fn settle(
        &mut self,
        drawn: &mut [u32],
        rows: Range<usize>,
        pipeline: &mut Pipeline,
        logits: &mut [f32],
    ) -> Result<usize, Error> {
        let (drafts, now) = (self.assumed(), Instant::now());
        let first = self.tokens.len() - drafts;
        drawn.iter_mut().enumerate().for_each(|(index, token)| *token = self.outcome_of(index, *token));
        let standing = self.tokens[first..].iter().zip(&*drawn).take_while(|(draft, token)| draft == token).count();
        let standing = standing.min(drawn.len() - 1);
        self.retract(standing);
        self.window.clear();
        let mut taken = 0;
        for (&token, row) in drawn[..=standing].iter().zip(rows) {
            if token as usize >= self.vocabulary {
                return Err(Error::NotFinite);
            }
            if self.stop_tokens.contains(&token) {
                self.end(FinishReason::Stop);
            } else {
                if self.top_logprobs.is_some() {
                    pipeline.logits(row..row + 1, logits)?;
                }
                let logprobs = self.top_logprobs.map(|count| Logprobs::from_logits(logits, token, count));
                self.send(Event::Token { token, logprobs });
                if taken == standing {
                    self.append(token);
                }
            }
            taken += 1;
            if self.outcome.is_some() {
                self.tokens.truncate(first + taken);
                break;
            }
        }
        self.summary.generated_tokens += taken;
        self.count_drafts(drafts, taken.min(standing));
        let (first_token, _) = *self.first_token.get_or_insert_with(|| (now, pipeline.counters()));
        self.summary.decode_time = now - first_token;
        Ok(taken)
    }

    pub fn count_drafts(&mut self, checked: usize, accepted: usize) {
        self.summary.drafted_tokens += checked;
        self.summary.accepted_tokens += accepted;
    }

    /// Sends the last event, and returns the tokens.
    pub fn finish(mut self, counters: &Counters) -> Vec<u32> {
        let now = Instant::now();
        let started = self.started.unwrap_or(now);
        let summary = Summary {
            queue_time: started - self.queued,
            read_time: self.first_token.map_or(now, |(first, _)| first) - started,
            hit_rate: self.first_token.and_then(|(_, before)| hit_rate(&before, counters)),
            ..self.summary
        };
        let event = match self.outcome.take().unwrap_or(Ok(FinishReason::Cancelled)) {
            Ok(reason) => Event::Finished(Summary { reason, ..summary }),
            Err(failure) => Event::Failed(failure),
        };
        self.send(event);
        self.tokens
    }

    fn send(&mut self, event: Event) {
        if (self.sink)(event).is_break() {
            self.end(FinishReason::Cancelled);
        }
    }
}

fn hit_rate(before: &Counters, after: &Counters) -> Option<f64> {
    let uses = |counters: &Counters| counters.hits + counters.link_misses + counters.core_misses;
    let uses = uses(after) - uses(before);
    (uses > 0).then(|| (after.hits - before.hits) as f64 / uses as f64)
}
