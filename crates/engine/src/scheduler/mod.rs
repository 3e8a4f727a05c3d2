//! Continuous batching: who runs, and what each step holds.
//!
//! A step either reads prompts, or their pictures, or decodes every reply. While both have work they get equal time, so
//! a long read slows the replies but never stops them. When pages run out the youngest sequence is parked in the
//! conversation cache, and waits.

mod ahead;
mod contest;
mod steps;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use esker_device::{DECODE_ROWS, Error, PAGE_TOKENS, Step};

use self::contest::Contest;
use crate::archive::Archive;
use crate::engine::Shared;
use crate::prefixes::{Holding, Prefixes};
use crate::reply::Reply;
use crate::sequence::Sequence;
use crate::sight::Sight;
use crate::spans::choose_save_points;
use crate::speculation::Speculator;
use crate::{Failure, Options, Pipeline, Settings};

/// A client that sends its requests back to back has sent the next by now, and is not kept waiting by archiving.
const IDLE_AFTER: Duration = Duration::from_millis(50);

pub(crate) struct Scheduler {
    pipeline: Pipeline,
    settings: Settings,
    shared: Arc<Shared>,
    prefixes: Prefixes,
    speculator: Speculator,
    contest: Contest,
    /// Whether the front stages have run the lone reply's newest token, as a guess in its last step.
    has_guessed_right: bool,
    sight: Sight,
    waiting: VecDeque<Reply>,
    /// Oldest first.
    running: Vec<Sequence>,
    step: Step,
    /// For each run of `step`, its place in `running`.
    members: Vec<usize>,
    /// Time owed to decoding before the next span.
    decode_credit: Duration,
    /// One row.
    logits: Vec<f32>,
}

/// That one step can prepare, those that are dropped again included.
fn most_draws(settings: &Settings) -> usize {
    settings.parallel * DECODE_ROWS
}

impl Scheduler {
    pub fn new(
        pipeline: Pipeline,
        settings: Settings,
        options: &Options,
        archive: Archive,
        shared: Arc<Shared>,
    ) -> Self {
        let mut step = Step::default();
        step.rows.reserve(DECODE_ROWS);
        step.runs.reserve(DECODE_ROWS);
        step.draws.reserve(DECODE_ROWS);
        step.pages.reserve(settings.parallel * settings.pages());
        step.masks.reserve(most_draws(&settings) * pipeline.vocabulary().div_ceil(32));
        Self {
            prefixes: Prefixes::new(&settings, pipeline.is_recurrent(), archive),
            speculator: Speculator::new(options.speculation),
            contest: Contest::new(options.pipeline_windows),
            has_guessed_right: false,
            sight: Sight::default(),
            waiting: VecDeque::with_capacity(settings.queue + settings.parallel),
            running: Vec::with_capacity(settings.parallel),
            members: Vec::with_capacity(DECODE_ROWS),
            decode_credit: Duration::ZERO,
            logits: vec![0.0; pipeline.vocabulary()],
            step,
            pipeline,
            settings,
            shared,
        }
    }

    /// Works until the inbox closes.
    pub fn serve(&mut self, inbox: &Receiver<Reply>) {
        while self.receive(inbox) {
            self.admit();
            self.retire();
            self.advance();
            self.shared.watch.refresh_if_seen(&self.pipeline);
            self.retire();
        }
        self.prefixes.close(&mut self.pipeline);
    }

    /// Ends every request that is left: as cancelled, or with `failure`.
    pub fn abandon(self, inbox: Receiver<Reply>, failure: Option<Failure>) {
        let running = self.running.into_iter().map(|sequence| sequence.reply);
        let counters = self.pipeline.counters();
        for mut reply in running.chain(self.waiting).chain(inbox.try_iter()) {
            reply.outcome = failure.clone().map(Err);
            reply.finish(&counters);
        }
    }

    /// Sleeps while there is nothing to do. False when the inbox has closed.
    fn receive(&mut self, inbox: &Receiver<Reply>) -> bool {
        loop {
            match inbox.try_recv() {
                Ok(reply) => self.waiting.push_back(reply),
                Err(TryRecvError::Disconnected) => return false,
                Err(TryRecvError::Empty) if self.running.is_empty() && self.waiting.is_empty() => {
                    self.pipeline.rest();
                    let next = inbox.recv_timeout(IDLE_AFTER).ok().or_else(|| self.idle(inbox));
                    self.waiting.extend(next);
                }
                Err(TryRecvError::Empty) => return true,
            }
        }
    }

    /// Copies the saved prefixes to RAM and disk while nobody waits, so that they can later be dropped at no cost.
    fn idle(&mut self, inbox: &Receiver<Reply>) -> Option<Reply> {
        let mut next = Err(TryRecvError::Empty);
        self.prefixes.archive_all(&mut self.pipeline, &mut || {
            next = inbox.try_recv();
            !matches!(next, Err(TryRecvError::Empty))
        });
        if !matches!(next, Err(TryRecvError::Empty)) {
            return next.ok();
        }
        self.pipeline.rest();
        inbox.recv().ok()
    }

    /// Starts waiting requests in order, for as long as the next one fits.
    fn admit(&mut self) {
        while let Some(index) = self.waiting.iter_mut().position(Reply::has_ended) {
            let reply = self.dequeue(index);
            self.finish(reply);
        }
        while self.waiting.front().is_some_and(|reply| self.has_room_for(reply)) {
            let mut reply = self.dequeue(0);
            self.has_guessed_right = false;
            let shared = self.prefixes.longest_shared(&reply.tokens);
            match self.prefixes.start(&reply.tokens, &mut self.pipeline) {
                Ok(mut holding) => {
                    holding.pages.reserve(self.settings.pages() - holding.pages.len());
                    holding.is_hinted = reply.has_hints;
                    if !reply.has_started() {
                        let (hints, total, most) = (&reply.save_points, reply.tokens.len(), self.prefixes.most_saves());
                        reply.save_points = choose_save_points(hints, total, holding.fed, shared, most);
                        reply.start(holding.fed);
                    }
                    self.running.push(Sequence { reply, holding, last_span: None });
                    self.step.adjustments.clear();
                    let adjustments: usize = self.running.iter().map(|it| it.reply.most_adjustments()).sum();
                    self.step.adjustments.reserve(DECODE_ROWS * adjustments);
                }
                Err(error) => {
                    reply.fail(error);
                    self.finish(reply);
                }
            }
        }
    }

    fn has_room_for(&self, reply: &Reply) -> bool {
        let held: usize = self.running.iter().map(|sequence| sequence.holding.pages.len()).sum();
        let needed = reply.tokens.len().div_ceil(PAGE_TOKENS);
        self.running.len() < self.settings.parallel && held + needed <= self.settings.pages()
    }

    fn dequeue(&mut self, index: usize) -> Reply {
        let reply = self.waiting.remove(index).expect("a waiting request");
        if !reply.has_started() {
            self.shared.waiting.fetch_sub(1, Ordering::Relaxed);
        }
        reply
    }

    fn retire(&mut self) {
        while let Some(index) = self.running.iter_mut().position(|sequence| sequence.reply.has_ended()) {
            let Sequence { reply, holding, .. } = self.running.remove(index);
            let is_sound = !matches!(reply.outcome, Some(Err(Failure::Device(_))));
            let tokens = self.finish(reply);
            if is_sound {
                self.prefixes.keep(tokens, holding, &mut self.pipeline)
            } else {
                self.prefixes.release(holding)
            }
        }
        self.sight.keep_only(self.running.iter_mut().filter_map(Sequence::next_picture), self.pipeline.tower());
    }

    fn finish(&mut self, reply: Reply) -> Vec<u32> {
        let counters = self.pipeline.counters();
        self.shared.publish(counters);
        self.shared.watch.refresh(&self.pipeline);
        reply.finish(&counters)
    }

    /// Runs one step.
    fn advance(&mut self) {
        self.find_pages();
        self.step.clear();
        self.members.clear();
        let readers = self.running.iter().filter(|sequence| sequence.is_reading()).count();
        let reads = readers > 0 && (readers == self.running.len() || self.decode_credit.is_zero());
        let began = Instant::now();
        match if reads { self.read(began) } else { self.decode() } {
            Ok(()) => {}
            Err(Error::Stalled) => self.send_members_back(),
            Err(error) => self.members.iter().for_each(|&index| self.running[index].reply.fail(error.clone())),
        }
        self.decode_credit = if reads { began.elapsed() } else { self.decode_credit.saturating_sub(began.elapsed()) };
    }

    /// After a void step its members wait again. A recurrent state is spoilt, so they read on from a saved one.
    fn send_members_back(&mut self) {
        self.members.sort_unstable();
        while let Some(index) = self.members.pop() {
            let Sequence { mut reply, holding, .. } = self.running.remove(index);
            reply.withdraw();
            if self.pipeline.is_recurrent() {
                self.prefixes.release(holding);
            } else {
                self.prefixes.keep(reply.tokens.clone(), Holding { is_hinted: true, ..holding }, &mut self.pipeline);
            }
            self.waiting.push_front(reply);
        }
    }

    /// Gives every sequence a place for its newest token. The oldest always gets one, since the pages hold a context.
    fn find_pages(&mut self) {
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            if self.prefixes.grow(&mut sequence.holding, sequence.reply.tokens.len(), &mut self.pipeline) {
                index += 1;
            } else if let Some(youngest) = self.running.pop() {
                let parked = Holding { is_hinted: true, ..youngest.holding };
                self.prefixes.keep(youngest.reply.tokens.clone(), parked, &mut self.pipeline);
                self.waiting.push_front(youngest.reply);
            }
        }
    }
}
