//! The ops around the draft layer. Each step that drafts is one graph, and the host only looks up its embeddings.

use esker_device::{DECODE_ROWS, Op, Result, StateId, Step};
use esker_model::Model;

use super::{Gpu, misplaced};
use crate::blocks::{Core, DraftBlock, Head, Joined, WEIGHED_SLICES};
use crate::driver::{Context, PinnedBuffer};
use crate::scratch::{Pass, Scratch};

pub struct Drafting {
    /// Of a decode step's rows.
    embeddings: PinnedBuffer,
    /// What `weigh_guesses` writes.
    slices: PinnedBuffer,
    pub has_guessed: bool,
}

impl Drafting {
    pub fn new(context: &Context, model: &Model) -> Result<Self> {
        Ok(Self {
            embeddings: PinnedBuffer::new(context, 4 * DECODE_ROWS * model.width)?,
            slices: PinnedBuffer::new(context, 8 * DECODE_ROWS * WEIGHED_SLICES)?,
            has_guessed: false,
        })
    }

    /// Before a step is launched.
    pub fn prepare(&mut self, model: &Model, step: &Step, ops: &[Op]) {
        self.has_guessed = ops.contains(&Op::Guess);
        if step.rows.len() <= DECODE_ROWS && ops.contains(&Op::Follow) {
            let rows = self.embeddings.as_mut_slice().chunks_exact_mut(model.width).take(step.rows.len());
            rows.enumerate().for_each(|(row, out)| step.embed(model, row, out));
        }
    }

    pub fn confidences(&self, out: &mut [f32]) {
        for (out, slices) in out.iter_mut().zip(self.slices.as_slice::<[f32; 2]>().chunks_exact(WEIGHED_SLICES)) {
            let largest = slices.iter().map(|slice| slice[0]).fold(f32::MIN, f32::max);
            *out = slices.iter().map(|[own, sum]| sum * (own - largest).exp()).sum::<f32>().recip();
        }
    }
}

impl Gpu {
    fn draft_block(&self, op: Op) -> Result<&DraftBlock> {
        self.blocks.draft.as_ref().ok_or_else(|| misplaced(op))
    }

    /// What reads the last step's logits.
    pub(super) fn head(&self) -> Result<&Head> {
        let draft = self.blocks.draft.as_ref().filter(|_| self.drafting.has_guessed);
        draft.map(|block| &block.head).or(self.blocks.head.as_ref()).ok_or_else(|| misplaced(Op::Sample))
    }

    /// For a decode step.
    pub(super) fn enqueue_draft_op(&self, step: &Step, op: Op, pass: &Pass) -> Result<()> {
        let (block, rows) = (self.draft_block(op)?, self.exchange.row_table());
        match op {
            Op::Follow => self.follow_step(step, pass, || Ok(())),
            Op::Join { chained } => block.join(&self.queue, pass, rows, Joined::Drafting { chained }).map(drop),
            _ => {
                let head = Pass { scratch: Scratch { residual: pass.scratch.residual, ..self.head_scratch }, ..*pass };
                block.guess(&self.queue, &head, self.logits)?;
                block.weigh(&self.queue, pass, rows, self.logits, self.drafting.slices.address())?;
                self.sampler.enqueue(&self.queue.stream, self.logits, pass.rows)
            }
        }
    }

    /// `Op::Follow` in a decode step. What comes after `release` reads nothing that the host writes.
    pub(super) fn follow_step(&self, step: &Step, pass: &Pass, release: impl FnOnce() -> Result<()>) -> Result<()> {
        self.follow(step, pass, self.drafting.embeddings.address(), release)
    }

    fn follow(&self, step: &Step, pass: &Pass, embeddings: u64, release: impl FnOnce() -> Result<()>) -> Result<()> {
        let block = self.draft_block(Op::Follow)?;
        let joined = block.join(&self.queue, pass, self.exchange.row_table(), Joined::Following(embeddings))?;
        release()?;
        let layer = self.blocks.layers.len() - 1;
        let Core::Attention(core) = &self.mixer_cores[layer] else { return Err(misplaced(Op::Follow)) };
        let is_last = pass.first + pass.rows == step.rows.len();
        self.blocks.layers[layer].mixer.store_keys(
            &self.queue,
            core,
            &joined,
            self.exchange.row_table(),
            is_last,
            &self.sequences,
        )
    }

    pub(super) fn follow_span(&mut self, step: &Step, span: &Pass) -> Result<()> {
        let (model, embedded) = (&*self.model, span.scratch.embedded);
        self.link.send_rows(&*self.cores, embedded, [span.rows, model.width], |first, out| {
            (first..).zip(out.chunks_exact_mut(model.width)).for_each(|(row, out)| step.embed(model, row, out));
        })?;
        self.link.precede(&self.queue.stream)?;
        span.chunks(self.chunk.min(DraftBlock::CHUNK))
            .try_for_each(|pass| self.follow(step, &pass, embedded, || Ok(())))?;
        step.saves.iter().try_for_each(|save| self.carry(save.row, save.state))
    }

    /// Makes a row of the last step the one that the `state` has last seen.
    pub(super) fn carry(&self, row: usize, state: StateId) -> Result<()> {
        let (Some(block), bytes) = (&self.blocks.draft, 4 * self.model.residual_width()) else { return Ok(()) };
        let (from, start) = (self.last.scratch.residual + (row * bytes) as u64, block.carried[0] as usize);
        self.sequences.save_part(from, state, start..start + bytes, &self.queue.stream)
    }
}
