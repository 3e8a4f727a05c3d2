//! Recurrent states beyond plain advancing: copied, saved within a span, and committed after a tentative run.

use std::ops::Range;

use esker_device::{Op, Result, StateId, Step};

use super::Gpu;
use crate::blocks::Core;
use crate::mixer::DeltaCore;
use crate::scratch::Pass;

fn delta_net(core: &Core) -> Option<&DeltaCore> {
    if let Core::DeltaNet(core) = core { Some(core) } else { None }
}

impl Gpu {
    /// Gives a state a frame, which may still hold experts unless the state comes from the shelf.
    pub(super) fn place_state(&mut self, state: StateId) -> Result<()> {
        let Some(place) = self.sequences.place_state(state) else { return Ok(()) };
        self.make_room(self.pool_end())?;
        self.sequences.unshelve(state, place, &self.queue.stream)
    }

    /// Only queues the work.
    pub(super) fn copy_whole_state(&mut self, from: StateId, to: StateId) -> Result<()> {
        self.sequences.place_saved_state(from);
        if self.sequences.is_shelved(from) {
            self.place_state(to)?;
        } else {
            self.sequences.place_saved_state(to);
        }
        self.make_room(self.pool_end())?;
        self.sequences.copy_state(from, to, &self.queue.stream)
    }

    /// The bytes of a state that `op` changes.
    fn state_part(&self, op: Op) -> Option<&Range<usize>> {
        let layer = op.layer()? - self.blocks.range.start;
        match op {
            Op::Ngram(_) => self.blocks.layers[layer].ngram.as_ref().map(|block| &block.state_part),
            _ => delta_net(&self.mixer_cores[layer]).map(|core| &core.state_part),
        }
    }

    /// Takes rows of a span through a recurrent op, in chunks that end at its saves.
    pub(super) fn read_saving(&self, step: &Step, op: Op, span: &Pass) -> Result<()> {
        for (rows, save) in step.cut_at_saves(span.first..span.first + span.rows) {
            let piece = Pass { first: rows.start, rows: rows.len(), ..*span };
            piece.chunks(self.chunk).try_for_each(|pass| self.enqueue(step, op, &pass))?;
            if let Some((save, part)) = save.zip(self.state_part(op)) {
                let from = self.sequences.state(step.run_of(save.row).state) + part.start as u64;
                self.sequences.save_part(from, save.state, part.clone(), &self.queue.stream)?;
            }
        }
        Ok(())
    }

    /// Only queues the work.
    pub(super) fn commit_runs(&self, step: &Step, kept: &[usize]) -> Result<()> {
        for (run, &kept) in step.runs.iter().zip(kept).filter(|&(run, &kept)| run.is_tentative && kept > 0) {
            let state = self.sequences.state(run.state);
            self.carry(run.rows.start + kept - 1, run.state)?;
            DeltaCore::commit(&self.queue.stream, self.mixer_cores.iter().filter_map(delta_net), run, state, kept)?;
        }
        Ok(())
    }
}
