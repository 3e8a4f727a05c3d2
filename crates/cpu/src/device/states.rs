//! Recurrent states beyond plain advancing: saved within a span, held back for tentative runs, and as bytes.

use std::ops::Range;

use esker_device::{Cores, DECODE_ROWS, Op, Part, Result, Run, StateId, Step};
use esker_model::{Mixer, Model};
use esker_os::HUGE_PAGE_BYTES;

use super::Cpu;
use crate::Workers;
use crate::kernels::vector::lanes;
use crate::layout::Layout;
use crate::memory::{Buffer, Grid};
use crate::ops::Chunk;
use crate::ops::delta_net::DeltaMixer;
use crate::ops::ngram::NgramLayer;
use crate::ops::products::even_parts;
use crate::simd::{Level, dispatch};

/// Floats that one task copies.
const COPY_FLOATS: usize = 16 << 10;

/// A delta net's state lies in strips as wide as the vectors.
pub fn layout_name(level: Level) -> &'static str {
    if dispatch!(level, s => lanes(s)) == 16 { "processor 1, 16 lanes" } else { "processor 1, 8 lanes" }
}

/// What tentative runs leave for their commit.
pub struct Journal {
    /// For each layer, `DECODE_ROWS` rows for its n-gram op and as many for its delta net.
    rows: Buffer<f32>,
    width: usize,
    /// For each run, an op's part of its state as it was before the op.
    set_aside: Buffer<f32>,
    /// The runs that are being committed.
    kept: Step,
    /// The recurrent ops that have written since the last commit.
    ops: Vec<Op>,
}

impl Journal {
    /// Of `rows` and of `set_aside`.
    fn floats(model: &Model, layout: &Layout) -> [usize; 2] {
        let largest_part = layout.places.iter().map(|place| place.end - place.ngram).max().unwrap_or(0);
        [2 * model.layers.len() * DECODE_ROWS * layout.projected, DECODE_ROWS * largest_part]
    }

    pub fn bytes(model: &Model, layout: &Layout) -> usize {
        Self::floats(model, layout).iter().sum::<usize>() * size_of::<f32>()
    }

    pub fn new(model: &Model, layout: &Layout) -> Result<Journal> {
        let [rows, set_aside] = Self::floats(model, layout).map(Buffer::new);
        let kept = Step { runs: Vec::with_capacity(DECODE_ROWS), ..Step::default() };
        let ops = Vec::with_capacity(2 * model.layers.len());
        Ok(Journal { rows: rows?, width: layout.projected, set_aside: set_aside?, kept, ops })
    }

    pub fn of(&self, op: Op) -> Grid<'_, f32> {
        let index = 2 * op.layer().unwrap_or(0) + usize::from(matches!(op, Op::Ngram(_)));
        self.rows.shared(index * DECODE_ROWS * self.width, DECODE_ROWS, self.width)
    }
}

impl Cpu {
    /// The floats of a state that `op` changes.
    fn state_part(&self, op: Op, layer: usize) -> Option<Range<usize>> {
        let place = self.layout.places[layer];
        match (op, &self.model.layers[layer].mixer) {
            (Op::DeltaNet(_), _) => Some(place.mixer..place.end),
            (Op::Ngram(_), Mixer::DeltaNet(_)) => Some(place.ngram..place.mixer),
            (Op::Ngram(_), Mixer::Attention(_)) => Some(place.ngram..place.end),
            _ => None,
        }
    }

    /// Takes a step's rows through an op of a layer, chunk by chunk. A recurrent op takes all.
    pub(super) fn apply_from(&mut self, step: &Step, op: Op, layer: usize, first_row: usize) -> Result<()> {
        let apply =
            |cpu: &mut Cpu, rows| even_parts(rows, cpu.layout.chunk).try_for_each(|it| cpu.apply(step, op, layer, it));
        let Some(part) = self.state_part(op, layer) else { return apply(self, first_row..self.rows) };
        let tentative = || step.runs.iter().filter(|run| run.is_tentative).enumerate();
        if tentative().next().is_some() && !self.journal.ops.contains(&op) {
            self.journal.ops.push(op);
        }
        tentative().for_each(|(index, run)| self.copy(self.aside(index, &part), self.within(run.state, &part)));
        for (rows, save) in step.cut_at_saves(0..self.rows) {
            apply(self, rows)?;
            if let Some(save) = save {
                self.states.take(save.state.0)?;
                self.copy(self.within(save.state, &part), self.within(step.run_of(save.row).state, &part));
            }
        }
        tentative().for_each(|(index, run)| self.copy(self.within(run.state, &part), self.aside(index, &part)));
        Ok(())
    }

    fn aside(&self, index: usize, part: &Range<usize>) -> Grid<'_, f32> {
        self.journal.set_aside.shared(index * part.len(), 1, part.len())
    }

    fn within(&self, state: StateId, part: &Range<usize>) -> Grid<'_, f32> {
        self.states.grid(state.0, part.start, [1, part.len()])
    }

    fn copy(&self, to: Grid<'_, f32>, from: Grid<'_, f32>) {
        assert!(to.address(0) != from.address(0));
        self.workers.tasks(to.width().div_ceil(COPY_FLOATS), |task, _| {
            let first = task * COPY_FLOATS;
            let [to, from] = [to, from].map(|grid| grid.columns(first, COPY_FLOATS.min(to.width() - first)));
            // SAFETY: the grids lie in different buffers, no op is under way, and each piece goes to one call.
            unsafe { to.write(0).copy_from_slice(from.read(0)) };
        });
    }

    pub(super) fn repeat_recurrences(&mut self, step: &Step, kept: &[usize]) {
        let tentative = step.runs.iter().zip(kept).filter(|&(run, &kept)| run.is_tentative && kept > 0);
        self.journal.kept.runs.clear();
        self.journal
            .kept
            .runs
            .extend(tentative.map(|(run, kept)| Run { rows: run.rows.start..run.rows.start + kept, ..run.clone() }));
        while let Some(op) = self.journal.ops.pop() {
            let Some(index) = op.layer() else { continue };
            let (workers, model, pages, states) = (&*self.workers, &*self.model, &self.pages, &self.states);
            let (step, rows) = (&self.journal.kept, self.rows);
            let chunk = Chunk { workers, model, step, pages, states, journal: None, first_row: 0, rows };
            let (layer, place, convolutions) =
                (&model.layers[index], self.layout.places[index], &self.convolutions[index]);
            match (op, &layer.ngram, &convolutions.ngram, &layer.mixer, &convolutions.delta_net) {
                (Op::Ngram(_), Some(layer), Some(convolution), _, _) => {
                    // SAFETY: no other op is under way.
                    unsafe { NgramLayer { chunk, layer, convolution, place: place.ngram }.repeat(self.journal.of(op)) };
                }
                (_, _, _, Mixer::DeltaNet(layer), Some(convolution)) => {
                    let mixer = DeltaMixer { chunk, layer, convolution, place: place.mixer };
                    let outputs = self.scratch.heads.floats.grid(rows, layer.output.cols);
                    // SAFETY: likewise.
                    unsafe { mixer.repeat(self.journal.of(op), outputs) };
                }
                _ => {}
            }
        }
    }

    pub(super) fn copy_whole(&mut self, from: StateId, to: StateId) -> Result<()> {
        let all = 0..self.layout.state_floats;
        [from, to].into_iter().try_for_each(|state| self.states.take(state.0).map(drop))?;
        if from != to && !all.is_empty() {
            self.workers.wake();
            self.copy(self.within(to, &all), self.within(from, &all));
        }
        Ok(())
    }

    pub(super) fn with_bytes_of(&mut self, part: Part, work: impl FnOnce(&Workers, &mut [u8])) -> Result<()> {
        let bytes: &mut [u8] = match part {
            Part::Page(page) => self.pages.take(page.0)?,
            Part::State(state) => bytemuck::cast_slice_mut(self.states.take(state.0)?),
        };
        self.workers.wake();
        work(&self.workers, bytes);
        Ok(())
    }
}

/// A huge page at a time, since fresh RAM costs more to touch than to fill.
pub fn copy_bytes(workers: &Workers, to: &mut [u8], from: &[u8]) {
    let (whole, rest) = to.split_at_mut(from.len() / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES);
    rest.copy_from_slice(&from[whole.len()..]);
    workers.each_row(whole, HUGE_PAGE_BYTES, |page, to| to.copy_from_slice(&from[page * to.len()..][..to.len()]));
}
