//! Reading a span of a prompt: layer by layer, in chunks, in scratch borrowed from the pool's high end.

use esker_device::{Input, Op, Result, Step};
use esker_model::{Layer, Mixer};

use super::{Gpu, expert_block, misplaced};
use crate::entry::Entry;
use crate::experts::{NextLayer, SpanLayer};
use crate::link::flush;
use crate::scratch::{Extent, Pass, Rows, Scratch};

impl Gpu {
    pub(super) fn read(&mut self, step: &Step, input: Input, ops: &[Op]) -> Result<()> {
        self.cores.wake();
        self.revise_link_shares()?;
        let span = self.borrow_scratch(step.rows.len())?;
        self.last = span;
        self.describe(step)?;
        self.exchange.receive(&self.queue, self.cache.table_address(0), &span.scratch, [0, 0])?;
        let short_chunk = self.chunk.min(self.pace.most_rows_in_kernel(self.row_seconds(step)));
        let model = self.model.clone();
        let entry = Entry { model: &model, step, input };
        self.link.follow(&self.queue.stream)?;
        if let Input::OnCard { address, taken } = input {
            self.take_residual(address, &span).map(|()| taken())?;
        } else {
            entry.send_residual(&mut self.link, &*self.cores, &span.scratch)?;
            self.link.precede(&self.queue.stream)?;
        }
        for (index, &op) in ops.iter().enumerate() {
            self.expect_progress(step);
            if let Err(interrupted) = step.check_interrupt() {
                // The next step rewrites what the queued work still reads.
                return self.queue.stream.context().synchronize().and(Err(interrupted));
            }
            if let Op::Ngram(_) = op {
                // Only now, so that the disk works while the card runs the layers before.
                self.health.pause();
                let patience = self.patience();
                let table = self.table.as_mut().ok_or_else(|| misplaced(op))?.rows()?;
                self.health.expect_within(patience);
                entry.send_looked_up(&mut self.link, &*self.cores, &span.scratch, &table)?;
                self.link.precede(&self.queue.stream)?;
            }
            match op {
                Op::Experts(layer) => self.read_experts(step, layer, &span, &ops[index..])?,
                Op::Attention(layer) | Op::DeltaNet(layer) => {
                    self.read_mixer(step, op, layer - self.blocks.range.start, &span, short_chunk)?
                }
                Op::Sample => self.sample(step, &span)?,
                Op::Follow => self.follow_span(step, &span)?,
                _ => self.read_rows(step, op, &span, short_chunk)?,
            }
            // Windows' watchdog times a whole batch of launches.
            flush(&self.queue.stream)?;
        }
        self.expect_progress(step);
        self.exchange.send(&self.queue, 0)?;
        if self.cache.cached() == self.cache.experts() {
            self.cores.rest();
        }
        self.finish()
    }

    /// The card's time for one of the step's rows in its slowest layer.
    pub(super) fn row_seconds(&self, step: &Step) -> f64 {
        let keys = step.runs.iter().map(|run| run.start + run.rows.len()).max().unwrap_or(0);
        self.pace.row_seconds(keys, self.sequences.bytes.visible_tokens, self.sequences.unstaged_bytes(&step.pages))
    }

    fn borrow_scratch(&mut self, rows: usize) -> Result<Pass> {
        self.park_picture()?;
        let sizes = self.blocks.scratch(Extent { span: rows, chunk: rows.min(self.chunk) }, false);
        let start = self.pool_end() - sizes.bytes() as u64;
        let mut area_bytes = 0;
        if let Some(tier) = &mut self.tier {
            let layer_seconds = self.pace.prompt_row_seconds * rows as f64;
            // Only decode steps run the draft layer's experts.
            let layers = self.blocks.trunk_layers();
            // The area pushes more experts out, which then need room in it too.
            loop {
                let slots = self.sequences.end()..start - area_bytes as u64;
                let needed = tier.area_bytes(&self.cache, layers, slots, rows, layer_seconds);
                if needed <= area_bytes {
                    break;
                }
                area_bytes = needed;
            }
            tier.begin_span(start - area_bytes as u64..start, layer_seconds);
        }
        self.make_room(start - area_bytes as u64)?;
        Ok(Pass { scratch: sizes.at(start), first: 0, rows, decoding: false })
    }

    /// Whether a layer wants no n-gram rows or pages from the link before its experts.
    fn wants_only_experts(&self, layer: usize) -> bool {
        let Layer { ngram, mixer, .. } = &self.model.layers[self.blocks.range.start + layer];
        ngram.is_none() && !(matches!(mixer, Mixer::Attention(_)) && self.sequences.stages_pages())
    }

    fn read_rows(&self, step: &Step, op: Op, rows: &Pass, short_chunk: usize) -> Result<()> {
        if op.is_recurrent() {
            return self.read_saving(step, op, rows);
        }
        rows.chunks(short_chunk)
            .try_for_each(|pass| self.enqueue(step, op, &pass).and_then(|()| flush(&self.queue.stream)))
    }

    /// Stops at the rows for which the cores still have experts of the layer before, and has them run those.
    fn read_mixer(&mut self, step: &Step, op: Op, layer: usize, span: &Pass, short_chunk: usize) -> Result<()> {
        let Some(tier) = &mut self.tier else { return self.read_rows(step, op, span, short_chunk) };
        let cut = tier.awaited_row();
        tier.mixer_times.start(&self.queue.stream)?;
        self.read_rows(step, op, &Pass { rows: cut.unwrap_or(span.rows), ..*span }, short_chunk)?;
        let tier = self.tier.as_mut().expect("it was there a moment ago");
        tier.mixer_times.stop(&self.queue.stream, tier.kind(layer), cut.is_some())?;
        let Some(cut) = cut else { return Ok(()) };
        flush(&self.queue.stream)?;
        let (patience, wiring) = (self.step_patience(step), self.wiring(layer - 1, 0));
        let (block, goes_on) = (expert_block(&self.blocks, layer - 1)?, &|| self.health.expect_within(patience));
        let tier = self.tier.as_mut().expect("it awaits a row");
        tier.finish_layer(&SpanLayer { queue: &self.queue, block, wiring, span: *span, goes_on })?;
        self.read_rows(step, op, &Pass { first: cut, rows: span.rows - cut, ..*span }, short_chunk)
    }

    /// `ops` are this one and those after it.
    fn read_experts(&mut self, step: &Step, layer: usize, span: &Pass, ops: &[Op]) -> Result<()> {
        let first = step.first_needed_row(ops);
        if first == span.rows {
            return Ok(());
        }
        // The block makes the span's other buffers anew.
        let residual = span.scratch.residual + Rows::bytes(first, self.model.residual_width()) as u64;
        let span = &Pass { scratch: Scratch { residual, ..span.scratch }, rows: span.rows - first, ..*span };
        let mixer_follows = [Op::Attention(layer + 1), Op::DeltaNet(layer + 1)].iter().any(|op| ops.get(1) == Some(op));
        let next_ops = ops.iter().position(|&op| op == Op::Experts(layer + 1)).map(|at| &ops[at..]);
        let next_is_spared = next_ops.is_some_and(|ops| step.first_needed_row(ops) > 0);

        let layer = layer - self.blocks.range.start;
        let (block, wiring) = (expert_block(&self.blocks, layer)?, self.wiring(layer, 0));
        self.last_routing = span.scratch.chosen;
        span.chunks(self.chunk).try_for_each(|pass| block.route(&self.queue, &pass))?;
        let misses = |layer| self.cache.missing(layer).next().is_some();
        let next = if !next_is_spared && layer + 1 < self.blocks.trunk_layers() && misses(layer + 1) {
            let (block, leaves_link_free) =
                (expert_block(&self.blocks, layer + 1)?, self.wants_only_experts(layer + 1));
            Some(NextLayer { block, leaves_link_free, mixer_follows })
        } else {
            None
        };
        let (is_complete, patience) = (!misses(layer), self.step_patience(step));
        match &mut self.tier {
            Some(tier) if !is_complete => {
                let goes_on = &|| self.health.expect_within(patience);
                let own = SpanLayer { queue: &self.queue, block, wiring, span: *span, goes_on };
                tier.stream_layer(&mut self.cache, &mut self.link, &own, self.chunk, next)
            }
            _ => span.chunks(self.chunk).try_for_each(|pass| {
                block.begin(&self.queue, &pass)?;
                block.multiply(&self.queue, &pass, wiring.table)?;
                block.combine(&self.queue, &pass, &wiring)
            }),
        }
    }
}
