//! The ops around the draft layer. A state ends with the residuals of `Op::Follow` and of `Op::Guess`.

use esker_device::{Capacity, DECODE_ROWS, Op, Result, StateId, Step};
use esker_model::{Model, Read};

use super::{Cpu, broken};
use crate::kernels::vector;
use crate::memory::Buffer;
use crate::ops::products::{Activations, even_parts, multiply};
use crate::ops::sampling;
use crate::simd::Level;

/// Rows that are joined in one product.
const JOIN_ROWS: usize = 128;

pub struct Drafting {
    /// Changes places with the device's residual while the draft layer runs.
    residual: Buffer<f32>,
    /// For each row and stream, 2 D values.
    inputs: Activations,
    pub is_guessing: bool,
    pub confidences: [f32; DECODE_ROWS],
}

impl Drafting {
    /// The floats of `residual`, and the rows of `inputs`.
    fn sizes(model: &Model, capacity: &Capacity) -> [usize; 2] {
        if model.draft.is_some() { [capacity.span * model.residual_width(), JOIN_ROWS * model.streams] } else { [0; 2] }
    }

    pub fn bytes(model: &Model, capacity: &Capacity) -> usize {
        let [floats, rows] = Self::sizes(model, capacity);
        floats * size_of::<f32>() + Activations::bytes(rows, 2 * model.width)
    }

    pub fn new(model: &Model, capacity: &Capacity) -> Result<Drafting> {
        let [floats, rows] = Self::sizes(model, capacity);
        let (residual, inputs) = (Buffer::new(floats)?, Activations::new(rows, 2 * model.width)?);
        Ok(Drafting { residual, inputs, is_guessing: false, confidences: [0.0; DECODE_ROWS] })
    }

    /// How the last step's logits are read.
    pub fn head<'a>(&self, model: &'a Model) -> &'a Read {
        model.draft.as_ref().filter(|_| self.is_guessing).map_or(&model.output_read, |draft| &draft.output_read)
    }

    pub fn weigh<'a>(&mut self, level: Level, rows: impl Iterator<Item = &'a [f32]>) {
        if self.is_guessing {
            self.confidences.iter_mut().zip(rows).for_each(|(out, logits)| *out = sampling::confidence(level, logits));
        }
    }
}

impl Cpu {
    pub(super) fn apply_at_head(&mut self, step: &Step, op: Op, tokens: &mut [u32]) -> Result<()> {
        match op {
            Op::Join { chained } => self.join(step, chained),
            Op::Follow => self.follow(step),
            Op::Guess => {
                step.runs.iter().try_for_each(|run| self.carry(run.rows.start, run.state, true))?;
                self.sample(step, tokens)
            }
            _ => self.sample(step, tokens),
        }
    }

    fn follow(&mut self, step: &Step) -> Result<()> {
        let layer = self.model.trunk_layers();
        self.join(step, false)?;
        let attended = self.apply_from(step, Op::Attention(layer), layer, 0);
        std::mem::swap(&mut self.residual, &mut self.drafting.residual);
        attended?;
        let ends = step.runs.iter().filter(|run| !run.is_tentative).map(|run| (run.rows.end - 1, run.state));
        let mut wanted = ends.chain(step.saves.iter().map(|save| (save.row, save.state)));
        wanted.try_for_each(|(row, state)| self.carry(row, state, false))
    }

    /// The draft layer's part of a commit.
    pub(super) fn carry_kept(&mut self, step: &Step, kept: &[usize]) -> Result<()> {
        let drafts = self.has_draft_layer();
        let mut tentative = step.runs.iter().zip(kept).filter(|&(run, &kept)| drafts && run.is_tentative && kept > 0);
        tentative.try_for_each(|(run, kept)| self.carry(run.rows.start + kept - 1, run.state, false))
    }

    fn has_draft_layer(&self) -> bool {
        self.model.draft.is_some() && self.capacity.layers.end == self.model.layers.len()
    }

    fn carried_at(&self, chained: bool) -> usize {
        self.layout.state_floats - (1 + usize::from(chained)) * self.model.residual_width()
    }

    fn carry(&mut self, row: usize, state: StateId, chained: bool) -> Result<()> {
        let (width, at) = (self.model.residual_width(), self.carried_at(chained));
        self.states.take(state.0)?[at..][..width].copy_from_slice(&self.residual[row * width..][..width]);
        Ok(())
    }

    /// Leaves the trunk's residual in `Drafting::residual`.
    fn join(&mut self, step: &Step, chained: bool) -> Result<()> {
        let (model, workers) = (&*self.model, &*self.workers);
        let draft = model.draft.as_ref().filter(|_| self.has_draft_layer());
        let draft = draft.ok_or_else(|| broken("drafts with no draft layer"))?;
        let head = if chained { &draft.output_read } else { &model.output_read };
        let (width, all, carried) = (model.width, model.residual_width(), self.carried_at(chained));
        let normalize = |x: &mut [f32], gains: &[f32]| vector::normalize(workers.level, x, width, gains, model.epsilon);
        let (trunk, states) = (&self.residual[..], &self.states);
        for rows in even_parts(0..self.rows, JOIN_ROWS) {
            let inputs = self.drafting.inputs.fill(workers, [rows.len() * model.streams, 2 * width], |index, out| {
                let (row, first) = (rows.start + index / model.streams, index % model.streams * width);
                let ((embedding, hidden), run) = (out.split_at_mut(width), step.run_of(row));
                step.embed(model, row, embedding);
                normalize(embedding, &draft.embedding_norm);
                if row > run.rows.start {
                    hidden.copy_from_slice(&trunk[(row - 1) * all + first..][..width]);
                } else if run.start > 0 {
                    // SAFETY: states are only read here.
                    hidden.copy_from_slice(unsafe { states.grid(run.state.0, carried + first, [1, width]).read(0) });
                } else {
                    hidden.fill(0.0);
                }
                if let Read::Norm(gains) = head {
                    normalize(hidden, gains);
                }
                normalize(hidden, &draft.hidden_norm[first..]);
            });
            multiply(workers, &draft.join, inputs, &mut self.drafting.residual[rows.start * all..rows.end * all]);
        }
        std::mem::swap(&mut self.residual, &mut self.drafting.residual);
        Ok(())
    }
}
