//! Who holds which pages and states, and the prefixes that are kept on the devices for later prompts.
//!
//! Full pages are shared freely. A partly filled page is written only by the sequence that started it: whoever else
//! continues from the middle of a shared page gets a copy. A prefix that has to leave goes to the archive.
//!
//! Sequences run in the first states, and are saved to the others. Those never run, so a device may shelve them.

use std::time::Duration;

use esker_device::{PAGE_TOKENS, PageId, Result, StateId};

use crate::archive::{Archive, Entry, common_length, usable_length};
use crate::places::Places;
use crate::{Pipeline, Settings};

/// A sequence's memory on the devices.
pub(crate) struct Holding {
    /// Tokens that have gone through the model.
    pub fed: usize,
    pub pages: Vec<PageId>,
    pub state: StateId,
    /// Its request said that later prompts would share it, or it is parked.
    pub is_hinted: bool,
}

struct Prefix {
    /// `holding.fed` of them.
    tokens: Vec<u32>,
    holding: Holding,
    /// Saved at a request's hint, so more than one prompt may want it. The end of a reply is used up by its sequel.
    is_branch_point: bool,
    was_archived: bool,
}

pub(crate) struct Prefixes {
    pages: Places,
    states: Places,
    running_states: usize,
    /// Least recently used first.
    saved: Vec<Prefix>,
    most_saved: usize,
    /// States that the step in progress saves to.
    reserved: usize,
    is_recurrent: bool,
    archive: Archive,
}

impl Prefixes {
    pub fn new(settings: &Settings, is_recurrent: bool, archive: Archive) -> Self {
        Self {
            pages: Places::new(settings.pages()),
            states: Places::new(settings.states()),
            running_states: settings.parallel,
            saved: Vec::with_capacity(settings.saved_prefixes + 1),
            most_saved: settings.saved_prefixes,
            reserved: 0,
            is_recurrent,
            archive,
        }
    }

    /// The most states that one prompt saves. The end of its reply takes another place.
    pub fn most_saves(&self) -> usize {
        if self.is_recurrent { self.most_saved.saturating_sub(1).max(1) } else { 0 }
    }

    /// The most of `tokens`, the last apart, that any known prefix starts with too.
    pub fn longest_shared(&self, tokens: &[u32]) -> usize {
        let tokens = &tokens[..tokens.len() - 1];
        let known = self.saved.iter().map(|prefix| &prefix.tokens[..]).chain(self.archive.known());
        known.map(|other| common_length(other, tokens)).max().unwrap_or(0)
    }

    /// Gives a sequence pages for all of `tokens`, starting from the longest known prefix that leaves one to feed.
    /// The caller has made sure that the running sequences leave that many pages, and a state.
    pub fn start(&mut self, tokens: &[u32], pipeline: &mut Pipeline) -> Result<Holding> {
        let wanted = &tokens[..tokens.len() - 1];
        let lengths = self.saved.iter().map(|prefix| usable_length(&prefix.tokens, wanted, self.is_recurrent));
        let best = lengths.enumerate().filter(|&(_, length)| length > 0).max_by_key(|&(_, length)| length);
        let (mut holding, filled) = match (self.archive.find(wanted, best.map_or(0, |(_, length)| length)), best) {
            (Some((entry, length)), _) => self.restore(&entry, &wanted[..length], pipeline),
            (None, Some((index, length))) => self.claim(index, length, pipeline),
            (None, None) => (self.share(Vec::new(), 0), Ok(())),
        };
        if let Err(error) = filled {
            self.release(holding);
            return Err(error);
        }
        assert!(self.grow(&mut holding, tokens.len(), pipeline), "a sequence was admitted with no room");
        Ok(holding)
    }

    /// Adds pages until `tokens` fit. False if running sequences hold all the others.
    pub fn grow(&mut self, holding: &mut Holding, tokens: usize, pipeline: &mut Pipeline) -> bool {
        while holding.pages.len() * PAGE_TOKENS < tokens {
            match self.pages.take() {
                Some(page) => holding.pages.push(PageId(page)),
                None if self.saved.is_empty() => return false,
                None => self.evict(pipeline),
            }
        }
        true
    }

    /// A state for a step to save to, if there can be one. `fill_reserved` must follow.
    pub fn reserve_state(&mut self, pipeline: &mut Pipeline) -> Option<StateId> {
        if self.reserved == self.most_saved {
            return None;
        }
        if self.saved.len() + self.reserved == self.most_saved {
            self.evict(pipeline);
        }
        self.reserved += 1;
        Some(self.take_saved_state())
    }

    /// `prefix` is the tokens that the state has seen and their sequence, unless the step has failed.
    pub fn fill_reserved(&mut self, state: StateId, prefix: Option<(&[u32], &Holding)>) {
        self.reserved -= 1;
        let Some((tokens, &Holding { ref pages, is_hinted, .. })) = prefix else { return self.states.release(state.0) };
        self.drop_needless(tokens);
        let pages = pages[..tokens.len().div_ceil(PAGE_TOKENS)].to_vec();
        pages.iter().for_each(|page| self.pages.share(page.0));
        let holding = Holding { fed: tokens.len(), pages, state, is_hinted };
        self.saved.push(Prefix { tokens: tokens.to_vec(), holding, is_branch_point: true, was_archived: false });
    }

    /// Keeps a copy of a running sequence, which has been fed `tokens`.
    pub fn save(&mut self, tokens: &[u32], holding: &Holding, pipeline: &mut Pipeline) -> Result<()> {
        let Some(state) = self.reserve_state(pipeline) else { return Ok(()) };
        let copied = pipeline.copy_state(holding.state, state);
        self.fill_reserved(state, copied.is_ok().then_some((tokens, holding)));
        copied
    }

    /// Runs a step of one sequence. If that fails, the sequence has the state that it had before.
    pub fn undoably(
        &mut self,
        holding: &Holding,
        pipeline: &mut Pipeline,
        step: impl FnOnce(&mut Pipeline) -> Result<()>,
    ) -> Result<()> {
        if !self.is_recurrent || holding.fed == 0 {
            return step(pipeline);
        }
        let spare = self.take_saved_state();
        let ran = pipeline
            .copy_state(holding.state, spare)
            .and_then(|()| step(pipeline).or_else(|error| pipeline.copy_state(spare, holding.state).and(Err(error))));
        self.states.release(spare.0);
        ran
    }

    /// Keeps a sequence that has ended, or that must wait.
    pub fn keep(&mut self, mut tokens: Vec<u32>, mut holding: Holding, pipeline: &mut Pipeline) {
        tokens.truncate(holding.fed);
        if tokens.is_empty() || self.saved.iter().any(|prefix| prefix.tokens == tokens) {
            return self.release(holding);
        }
        holding.pages.drain(holding.fed.div_ceil(PAGE_TOKENS)..).for_each(|page| self.pages.release(page.0));
        self.drop_needless(&tokens);
        let saved = self.take_saved_state();
        // A device that fails here tells the next step.
        if self.move_state(&mut holding, saved, pipeline).is_err() {
            return self.release(holding);
        }
        self.saved.push(Prefix { tokens, holding, is_branch_point: false, was_archived: false });
        if self.saved.len() > self.most_saved {
            self.evict(pipeline);
        }
    }

    pub fn release(&mut self, holding: Holding) {
        holding.pages.iter().for_each(|page| self.pages.release(page.0));
        self.states.release(holding.state.0);
    }

    pub fn record_reading(&mut self, tokens: usize, time: Duration) {
        self.archive.odds.reading.record(tokens, time);
    }

    /// Copies the saved prefixes to the archive, until it `must_yield`.
    pub fn archive_all(&mut self, pipeline: &mut Pipeline, must_yield: &mut dyn FnMut() -> bool) {
        for prefix in self.saved.iter_mut().filter(|prefix| !prefix.was_archived) {
            prefix.was_archived = self.archive.store(&prefix.tokens, &prefix.holding, pipeline, must_yield);
            if !prefix.was_archived {
                return;
            }
        }
    }

    /// Before the devices go.
    pub fn close(&mut self, pipeline: &mut Pipeline) {
        if self.archive.outlives_process() {
            self.archive_all(pipeline, &mut || false);
        }
    }

    /// Continues from the first `length` tokens of a saved prefix.
    fn claim(&mut self, index: usize, length: usize, pipeline: &mut Pipeline) -> (Holding, Result<()>) {
        let mut prefix = self.saved.remove(index);
        let (mut holding, copied) = if length == prefix.tokens.len() && !prefix.is_branch_point {
            let running = self.take_running_state();
            let moved = self.move_state(&mut prefix.holding, running, pipeline);
            (prefix.holding, moved)
        } else {
            let holding = self.share(prefix.holding.pages[..length.div_ceil(PAGE_TOKENS)].to_vec(), length);
            let copied = self.copy_state(prefix.holding.state, holding.state, pipeline);
            self.saved.push(prefix);
            (holding, copied)
        };
        let filled = copied.and_then(|()| self.own_last_page(&mut holding, pipeline));
        (holding, filled)
    }

    /// Continues from `tokens`, with which `entry` starts. Full pages that are still on the devices need no copy.
    fn restore(&mut self, entry: &Entry, tokens: &[u32], pipeline: &mut Pipeline) -> (Holding, Result<()>) {
        let present = self.saved.iter().map(|it| &it.holding.pages[..common_length(&it.tokens, tokens) / PAGE_TOKENS]);
        let present = present.max_by_key(|pages| pages.len()).unwrap_or_default().to_vec();
        let first_missing = present.len();
        let mut holding = self.share(present, tokens.len());
        assert!(self.grow(&mut holding, tokens.len(), pipeline), "a sequence was admitted with no room");
        let filled = entry.write_to(&holding, first_missing, pipeline);
        (holding, filled)
    }

    /// One more holder of `pages`, with a state of its own.
    fn share(&mut self, pages: Vec<PageId>, fed: usize) -> Holding {
        pages.iter().for_each(|page| self.pages.share(page.0));
        Holding { fed, pages, state: self.take_running_state(), is_hinted: false }
    }

    fn take_running_state(&mut self) -> StateId {
        StateId(self.states.take().expect("a state for each sequence"))
    }

    fn take_saved_state(&mut self) -> StateId {
        StateId(self.states.take_from(self.running_states).expect("a state for each saved prefix, and a spare"))
    }

    fn copy_state(&self, from: StateId, to: StateId, pipeline: &mut Pipeline) -> Result<()> {
        if self.is_recurrent { pipeline.copy_state(from, to) } else { Ok(()) }
    }

    fn move_state(&mut self, holding: &mut Holding, to: StateId, pipeline: &mut Pipeline) -> Result<()> {
        let from = std::mem::replace(&mut holding.state, to);
        self.states.release(from.0);
        self.copy_state(from, to, pipeline)
    }

    fn own_last_page(&mut self, holding: &mut Holding, pipeline: &mut Pipeline) -> Result<()> {
        let Some(last) = holding.pages.get_mut(holding.fed / PAGE_TOKENS) else { return Ok(()) };
        while self.pages.is_shared(last.0) {
            match self.pages.take() {
                Some(page) => {
                    let shared = std::mem::replace(last, PageId(page));
                    self.pages.release(shared.0);
                    return pipeline.copy_page(shared, *last);
                }
                None => self.evict(pipeline),
            }
        }
        Ok(())
    }

    /// Forgets a prefix that serves no prompt which `tokens` would not.
    fn drop_needless(&mut self, tokens: &[u32]) {
        let is_needless =
            |prefix: &Prefix| usable_length(tokens, &prefix.tokens, self.is_recurrent) == prefix.tokens.len();
        if let Some(index) = self.saved.iter().position(is_needless) {
            let prefix = self.saved.remove(index);
            self.release(prefix.holding);
        }
    }

    /// Moves the least recently used prefix to the archive.
    fn evict(&mut self, pipeline: &mut Pipeline) {
        let prefix = self.saved.remove(0);
        self.archive.store_if_worthwhile(&prefix.tokens, &prefix.holding, pipeline);
        self.release(prefix.holding);
    }
}
