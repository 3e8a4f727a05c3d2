//! Fills a decode step with each reply's newest token, and with the drafts that are worth checking after it.

mod acceptance;
mod costs;
mod lookup;
mod policy;
mod screen;

use std::ops::Range;
use std::time::{Duration, Instant};

use acceptance::Kind;
use esker_device::{DECODE_ROWS, Draw, PAGE_TOKENS, Result, Screening, Step};
pub(crate) use lookup::Lookup;
use policy::{Policy, Window};
use screen::Screen;

use crate::pictures::is_mark;
use crate::sequence::Sequence;
use crate::{MAX_DRAFTS, Pipeline, Speculation};

pub(crate) struct Speculator {
    policy: Policy,
    screen: Screen,
    /// The first belong to the runs of the step in progress.
    windows: Vec<Window>,
}

impl Speculator {
    pub fn new(speculation: Speculation) -> Self {
        let windows = (0..DECODE_ROWS).map(|_| Window::new()).collect();
        Self { policy: Policy::new(speculation), screen: Screen::new(), windows }
    }

    pub fn most_drafts(&self) -> usize {
        self.policy.speculation.drafts.unwrap_or(MAX_DRAFTS).min(MAX_DRAFTS)
    }

    /// Leaves each of `members` with the drafts to check assumed. Each has its first draw prepared, or wants no token.
    /// `step` has no rows, before and after.
    pub fn draft(
        &mut self,
        members: &[usize],
        running: &mut [Sequence],
        step: &mut Step,
        pipeline: &mut Pipeline,
    ) -> Result<()> {
        let most = self.most_drafts().min(DECODE_ROWS - members.len());
        let (policy, windows) = (&mut self.policy, &mut self.windows[..members.len()]);
        policy.begin_step();
        for (window, &index) in windows.iter_mut().zip(members) {
            (window.sequence, window.most) = (index, most.min(room_for_drafts(&running[index])));
            open(window, &mut running[index], policy, pipeline.has_draft_layer());
        }
        while policy.wants_round(windows) {
            guess(windows, running, step, policy, pipeline)?;
        }
        for (window, count) in windows.iter().zip(policy.allot(windows)) {
            let reply = &mut running[window.sequence].reply;
            reply.retract(count);
            while reply.assumed() < count && reply.assume(window.drafts[reply.assumed()].token, step) {}
        }
        Ok(())
    }

    /// As `draft` for a lone reply and at most one draft, which is returned and not assumed.
    pub fn guess_one(
        &mut self,
        running: &mut [Sequence],
        step: &mut Step,
        pipeline: &mut Pipeline,
    ) -> Result<Option<u32>> {
        let windows = &mut self.windows[..1];
        (windows[0].sequence, windows[0].most) = (0, room_for_drafts(&running[0]).min(1));
        open(&mut windows[0], &mut running[0], &self.policy, pipeline.has_draft_layer());
        guess(windows, running, step, &mut self.policy, pipeline)?;
        Ok(windows[0].drafts.first().map(|draft| draft.token))
    }

    /// For `Step::most_miss_seconds`. Drafts of a fixed number are all run to the end.
    pub fn most_miss_seconds(&self) -> Option<f32> {
        let Policy { costs, speculation, .. } = &self.policy;
        if speculation.drafts.is_some() { None } else { self.screen.limit(costs.likely_step(1) as f32) }
    }

    /// What the model drew for run number `run`, as far as its drafts stood. The run had these `rows` of the step.
    pub fn record_run(&mut self, run: usize, drawn: &[u32], rows: Range<usize>, screening: &Screening) {
        let (window, sound) = (&self.windows[run], screening.sound_rows(rows.clone()));
        self.policy.record(window, drawn, (sound < rows.len()).then(|| sound - 1));
        let right = window.drafts.iter().zip(drawn).take_while(|&(draft, &token)| draft.token == token).count();
        self.screen.record(screening, rows, right, right < drawn.len());
    }

    pub fn record_step(&mut self, rows: usize, time: Duration) {
        self.policy.costs.record_step(rows, time.as_secs_f64());
    }
}

fn room_for_drafts(Sequence { reply, holding, .. }: &Sequence) -> usize {
    reply.most_drafts().min(holding.pages.len() * PAGE_TOKENS - reply.tokens.len())
}

/// Fills the window from the context, or leaves it to the draft layer if that is likelier to be right.
fn open(window: &mut Window, Sequence { reply, .. }: &mut Sequence, policy: &Policy, has_layer: bool) {
    window.drafts.clear();
    (window.is_open, window.unused) = (has_layer && window.most > 0, None);
    let found = (window.most > 0).then(|| reply.lookup.find(&reply.tokens)).flatten();
    let Some(found) = found.filter(|found| !is_mark(reply.tokens[found.end])) else { return };
    for index in 0..window.most {
        // A match may run on into its own drafts.
        let own = || window.drafts[found.end + index - reply.tokens.len()].token;
        let token = reply.tokens.get(found.end + index).copied().unwrap_or_else(own);
        if is_mark(token) {
            break;
        }
        window.push(token, Kind::LookedUp(found.length + index), &policy.acceptance);
    }
    window.is_open &= policy.acceptance.of_layer(false) > window.drafts[0].survival;
    if window.is_open {
        window.unused = window.drafts.drain(..).next();
    }
}

/// Has the draft layer add a draft to each open window. It draws as the model will, with the same seed, so where the
/// two distributions are alike they mostly pick the same token, at any temperature.
fn guess(
    windows: &mut [Window],
    running: &mut [Sequence],
    step: &mut Step,
    policy: &mut Policy,
    pipeline: &mut Pipeline,
) -> Result<()> {
    let (began, mut chained) = (Instant::now(), false);
    for window in windows.iter_mut().filter(|window| window.is_open) {
        let Sequence { reply, holding, .. } = &mut running[window.sequence];
        chained = !window.drafts.is_empty();
        window.is_open = window.drafts.last().is_none_or(|last| reply.assume(last.token, step));
        if window.is_open {
            let length = reply.tokens.len();
            step.draws.extend(reply.draws(0).next_back().map(|draw| Draw { row: step.rows.len(), ..draw }));
            step.push_run(&reply.tokens, length - 1..length, &holding.pages, holding.state);
            reply.pictures.place(step);
        }
    }
    let (mut tokens, mut confidences, rows) = ([0; DECODE_ROWS], [0.0; DECODE_ROWS], step.rows.len());
    if rows == 0 {
        return Ok(());
    }
    pipeline.draft(step, chained, &mut tokens[..rows], &mut confidences[..rows])?;
    step.clear_rows();
    policy.costs.record_round(began.elapsed().as_secs_f64());

    for (window, (token, confidence)) in
        windows.iter_mut().filter(|it| it.is_open).zip(tokens.into_iter().zip(confidences))
    {
        let is_sure = confidence >= policy.speculation.least_confidence;
        if is_sure {
            let token = running[window.sequence].reply.outcome_of(window.drafts.len(), token);
            window.push(token, Kind::Guessed { chained, confidence }, &policy.acceptance);
        }
        window.is_open = is_sure && window.drafts.len() < window.most;
    }
    Ok(())
}
