//! A lone reply's step in which the front stages run ahead.

use esker_device::{Result, Screening, Step};

use super::Scheduler;
use crate::sequence::Sequence;

/// Makes `step` the sequence's last token alone.
fn fill(step: &mut Step, Sequence { reply, holding, .. }: &Sequence, is_tentative: bool) {
    let (push, length) = (if is_tentative { Step::push_tentative_run } else { Step::push_run }, reply.tokens.len());
    step.clear();
    push(step, &reply.tokens, length - 1..length, &holding.pages, holding.state);
    reply.pictures.place(step);
}

impl Scheduler {
    /// Whether there is such a step to run. Other replies or a prompt would come between a guess and its commit.
    pub(super) fn can_run_ahead(&self) -> bool {
        let is_drafting = self.speculator.most_drafts() > 0 && self.pipeline.has_several_stages();
        is_drafting && matches!(&self.running[..], [lone] if lone.reply.wants_token() && lone.reply.most_drafts() > 0)
    }

    /// The reply is the step's member.
    pub(super) fn decode_ahead(&mut self) -> Result<()> {
        let Scheduler { pipeline, running, speculator, step, settings, .. } = self;
        let guess = if std::mem::take(&mut self.has_guessed_right) && pipeline.settle_guess(true)? {
            speculator.guess_one(running, step, pipeline)?
        } else {
            pipeline.settle_guess(false)?;
            fill(pipeline.front_step(settings.pages())?, &running[0], false);
            pipeline.beside_front(|pipeline| speculator.guess_one(running, step, pipeline))?
        };
        if let Some(token) = guess {
            let step = pipeline.front_step(settings.pages())?;
            running[0].reply.tokens.push(token);
            fill(step, &running[0], true);
            running[0].reply.tokens.pop();
        }
        let mut drawn = [0];
        self.push_run(0, self.running[0].reply.tokens.len());
        self.pipeline.run_back(&self.step, guess.is_some(), &mut drawn)?;
        self.hand_out(&mut drawn, &Screening::default())?;
        self.speculator.record_run(0, &drawn, 0..1, &Screening::default());
        self.has_guessed_right = guess == Some(drawn[0]);
        self.running[0].reply.count_drafts(guess.is_some().into(), self.has_guessed_right.into());
        self.save_at_ends()
    }
}
