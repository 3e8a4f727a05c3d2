//! One step: filling it, running it, and handing out its results.

use std::time::Instant;

use esker_device::{DECODE_ROWS, Error, Result, Save, Screening};

use super::Scheduler;
use crate::sequence::Sequence;
use crate::spans::span_end;
use crate::{Failure, FinishReason};

impl Scheduler {
    /// The reader that has waited longest goes first, and others join it if their spans fit. If its span has a picture
    /// that must be encoded, the step is an op of the tower instead.
    pub(super) fn read(&mut self, now: Instant) -> Result<()> {
        let mut readers: Vec<usize> = (0..self.running.len()).filter(|&it| self.running[it].is_reading()).collect();
        readers.sort_by_key(|&index| self.running[index].last_span);
        let span = self.settings.span;
        let most = if self.running.len() == 1 { self.pipeline.rows_in_flow(span) } else { span };
        for index in readers {
            let Sequence { reply, holding, last_span } = &mut self.running[index];
            let end = span_end(holding.fed, reply.tokens.len(), most, &reply.save_points);
            if let Some(picture) = self.sight.recall(&mut reply.pictures, holding.fed..end) {
                if self.step.rows.is_empty() && self.sight.is_free_for(picture) {
                    *last_span = Some(now);
                    if let Err(error) = self.sight.advance(picture, self.pipeline.tower()) {
                        reply.fail(Failure::Picture(error.to_string()));
                    }
                    return Ok(());
                }
            } else if self.step.rows.len() + end - holding.fed <= most {
                *last_span = Some(now);
                if self.enlist(index, end) {
                    self.push_run(index, end);
                }
            }
        }
        self.pipeline.settle_guess(false)?;
        let mut drawn = [0; DECODE_ROWS];
        let ran = match self.step.rows.len() {
            0 => return Ok(()),
            1..=DECODE_ROWS => self.pipeline.run(&self.step, &mut drawn[..self.step.draws.len()]),
            _ => self.run_spans(&mut drawn[..self.step.draws.len()]),
        };
        // They can take hundreds of MiB, and few steps have any.
        self.step.embeddings = Vec::new();
        if let Err(Error::Interrupted) = ran {
            return Ok(());
        }
        ran?;
        self.hand_out(&mut drawn, &Screening::default())?;
        self.save_at_ends()
    }

    pub(super) fn decode(&mut self) -> Result<()> {
        for index in 0..self.running.len() {
            let Sequence { reply, holding, .. } = &mut self.running[index];
            let length = reply.tokens.len();
            if length - holding.fed == 1 {
                // Drafts make do with the pages that there are.
                let drafts = self.speculator.most_drafts().min(reply.most_drafts());
                self.prefixes.grow(holding, length + drafts, &mut self.pipeline);
                self.enlist(index, length);
            }
        }
        if self.members.is_empty() {
            return Ok(());
        } else if !self.can_run_ahead() {
            return self.decode_together();
        }
        let (began, before) = (Instant::now(), self.running[0].holding.fed);
        if self.contest.runs_ahead() { self.decode_ahead() } else { self.decode_together() }?;
        self.contest.record(self.running[0].holding.fed - before, began.elapsed());
        Ok(())
    }

    /// Each member's newest token and its drafts go through one stage after the other.
    fn decode_together(&mut self) -> Result<()> {
        self.pipeline.settle_guess(false)?;
        self.speculator.draft(&self.members, &mut self.running, &mut self.step, &mut self.pipeline)?;
        for run in 0..self.members.len() {
            self.push_run(self.members[run], self.running[self.members[run]].reply.tokens.len());
        }

        self.step.most_miss_seconds = self.speculator.most_miss_seconds();
        let (mut drawn, began) = ([0; DECODE_ROWS], Instant::now());
        self.pipeline.run(&self.step, &mut drawn[..self.step.draws.len()])?;
        let (mut time, screening) = (began.elapsed(), self.pipeline.screening());
        let taken = self.hand_out(&mut drawn, &screening)?;
        if self.step.runs.iter().any(|run| run.is_tentative) {
            let began = Instant::now();
            self.pipeline.commit(&self.step, &taken[..self.members.len()])?;
            time += began.elapsed();
        }
        self.speculator.record_step(self.step.rows.len(), time);
        for (number, run) in self.step.runs.iter().enumerate() {
            let first = self.step.draws.partition_point(|draw| draw.row < run.rows.start);
            self.speculator.record_run(number, &drawn[first..][..taken[number]], run.rows.clone(), &screening);
        }
        self.save_at_ends()
    }

    /// Makes a sequence the step's next member, to be fed up to `end`. False if its mask fails.
    fn enlist(&mut self, index: usize, end: usize) -> bool {
        let reply = &mut self.running[index].reply;
        if end == reply.tokens.len()
            && reply.wants_token()
            && let Err(failure) = reply.prepare_draw(&mut self.step)
        {
            reply.fail(failure);
            return false;
        }
        self.members.push(index);
        true
    }

    pub(super) fn push_run(&mut self, index: usize, end: usize) {
        let (Sequence { reply, holding, .. }, step) = (&self.running[index], &mut self.step);
        if reply.assumed() > 0 {
            step.push_tentative_run(&reply.tokens, holding.fed..end, &holding.pages, holding.state);
        } else {
            step.push_run(&reply.tokens, holding.fed..end, &holding.pages, holding.state);
        }
        step.draws.extend(reply.draws(step.rows.len() - 1));
        step.upcoming.clear();
        step.upcoming.extend(reply.tokens[end..].iter().take(self.settings.span));
        reply.pictures.place(step);
    }

    /// Runs a step that is no decode step. States are saved from within it, and a lone reader's cancellation ends it.
    fn run_spans(&mut self, drawn: &mut [u32]) -> Result<()> {
        for (run, &index) in self.step.runs.iter().zip(&self.members) {
            let points = self.running[index].reply.save_points.iter();
            for point in points.filter(|&&point| point > run.start && point <= run.start + run.rows.len()) {
                let row = run.rows.start + point - run.start - 1;
                self.step
                    .saves
                    .extend(self.prefixes.reserve_state(&mut self.pipeline).map(|state| Save { row, state }));
            }
        }
        self.step.wants_only_draws = true;
        let began = Instant::now();
        let ran = if let [index] = self.members[..] {
            let Sequence { reply, holding, .. } = &self.running[index];
            self.step.interrupt = Some(reply.cancel.0.clone());
            let span = self.settings.span;
            self.prefixes.undoably(holding, &mut self.pipeline, |pipeline| pipeline.flow(&self.step, span, drawn))
        } else {
            self.pipeline.run(&self.step, drawn)
        };
        if ran.is_ok() {
            self.prefixes.record_reading(self.step.rows.len(), began.elapsed());
        }
        for (run, &index) in self.step.runs.iter().zip(&self.members) {
            let Sequence { reply, holding, .. } = &self.running[index];
            for save in self.step.saves.iter().filter(|save| run.rows.contains(&save.row)) {
                let tokens = &reply.tokens[..run.start + save.row - run.rows.start + 1];
                self.prefixes.fill_reserved(save.state, ran.is_ok().then_some((tokens, holding)));
            }
        }
        ran
    }

    /// Gives each member what was drawn for it. Returns how many of its draws each has taken.
    pub(super) fn hand_out(&mut self, mut drawn: &mut [u32], screening: &Screening) -> Result<[usize; DECODE_ROWS]> {
        let mut all_taken = [0; DECODE_ROWS];
        for ((run, &index), taken) in self.step.runs.iter().zip(&self.members).zip(&mut all_taken) {
            let Sequence { reply, holding, .. } = &mut self.running[index];
            let draws = self.step.draws.iter().filter(|draw| run.rows.contains(&draw.row)).count();
            if let Some(own) = drawn.split_off_mut(..draws).filter(|_| draws > 0) {
                let rows = run.rows.end - draws..run.rows.end;
                let sound = &mut own[..screening.sound_rows(rows.clone())];
                *taken = reply.settle(sound, rows, &mut self.pipeline, &mut self.logits)?;
            }
            holding.fed = run.start + run.rows.len() - (draws - *taken);
            reply.pictures.release(holding.fed);
            if draws == 0 && holding.fed < reply.tokens.len() {
                reply.report_reading(holding.fed);
            } else if !reply.wants_token() {
                reply.end(FinishReason::Length);
            }
        }
        Ok(all_taken)
    }

    /// A decode step saves no state itself.
    pub(super) fn save_at_ends(&mut self) -> Result<()> {
        for &index in self.members.iter().filter(|_| self.step.rows.len() <= DECODE_ROWS) {
            let Sequence { reply, holding, .. } = &self.running[index];
            if reply.save_points.contains(&holding.fed) {
                self.prefixes.save(&reply.tokens[..holding.fed], holding, &mut self.pipeline)?;
            }
        }
        Ok(())
    }
}
