//! The processor as a `Device`.

mod drafting;
mod states;

use std::ops::Range;
use std::sync::Arc;

use esker_device::{
    Capacity, Cores, DECODE_ROWS, Device, Error, ExpertUse, Input, NgramTable, Op, PAGE_TOKENS, PageId, Part, Result,
    StateId, Step, Storage, View,
};
use esker_model::{Layer, Mixer, Model, Read};

use crate::Workers;
use crate::kernels::vector::Convolution;
use crate::layout::Layout;
use crate::memory::Buffer;
use crate::ops::attention::{AttentionMixer, AttentionScratch};
use crate::ops::delta_net::DeltaMixer;
use crate::ops::feed_forward::FeedForward;
use crate::ops::ngram::NgramLayer;
use crate::ops::products::{Activations, even_parts, multiply};
use crate::ops::residual::Reader;
use crate::ops::{Chunk, sampling};
use crate::sequences::{Slots, broken};

/// The RAM that a `Cpu` takes beside the model's weights, in bytes. All of it is taken on first use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RamNeeds {
    /// For the largest step.
    pub scratch: usize,
    /// For each page of the KV cache.
    pub page: usize,
    /// For each recurrent state.
    pub state: usize,
}

impl RamNeeds {
    /// With every page and state in use.
    pub fn total(&self, capacity: &Capacity) -> usize {
        self.scratch + capacity.pages * self.page + capacity.states * self.state
    }
}

pub struct Cpu {
    model: Arc<Model>,
    capacity: Capacity,
    workers: Arc<Workers>,
    layout: Layout,
    /// By the model's layer.
    convolutions: Vec<Convolutions>,
    table: Option<NgramTable>,
    pages: Slots<u8>,
    states: Slots<f32>,
    /// The last step's rows, N D values each.
    residual: Buffer<f32>,
    rows: usize,
    routing: Vec<u32>,
    /// By the model's layer and expert: the rows that it has served.
    uses: Vec<Vec<u64>>,
    scratch: Scratch,
    /// The residual of each draw's row.
    drawn: Vec<f32>,
    /// For each draw, V logits; then V values of scratch for each.
    logits: Buffer<f32>,
    journal: states::Journal,
    drafting: drafting::Drafting,
}

struct Convolutions {
    delta_net: Option<Convolution>,
    ngram: Option<Convolution>,
}

impl Convolutions {
    fn of(layer: &Layer) -> Convolutions {
        let delta_net = match &layer.mixer {
            Mixer::DeltaNet(net) => Some(Convolution::new(&net.conv, net.taps, 1)),
            Mixer::Attention(_) => None,
        };
        Convolutions { delta_net, ngram: layer.ngram.as_ref().map(|it| Convolution::new(&it.conv, it.taps, it.order)) }
    }
}

/// For one chunk.
struct Scratch {
    reader: Reader,
    projected: Buffer<f32>,
    heads: Activations,
    attention: AttentionScratch,
    feed_forward: FeedForward,
    /// A block's D values for each row.
    output: Buffer<f32>,
}

fn expert_count(layer: &Layer) -> usize {
    if let esker_model::FeedForward::Experts(experts) = &layer.ffn { experts.count() } else { 0 }
}

impl Cpu {
    /// Fails if the kernels cannot run the model.
    pub fn ram_needs(model: &Model, capacity: &Capacity) -> Result<RamNeeds> {
        let layout = Layout::new(model, capacity)?;
        let scratch = layout.scratch_bytes(model, capacity)
            + NgramTable::ram_bytes(model, capacity)
            + states::Journal::bytes(model, &layout)
            + drafting::Drafting::bytes(model, capacity);
        let state = layout.state_floats * size_of::<f32>();
        Ok(RamNeeds { scratch, page: layout.page_bytes, state })
    }

    pub fn open(model: Arc<Model>, capacity: &Capacity, workers: Arc<Workers>) -> Result<Cpu> {
        let layout = Layout::new(&model, capacity)?;
        let scratch = Scratch {
            reader: Reader::new(&model, &layout)?,
            projected: Buffer::new(layout.chunk * layout.projected)?,
            heads: Activations::new(layout.chunk, layout.heads)?,
            attention: AttentionScratch::new(&layout, capacity.span)?,
            feed_forward: FeedForward::new(&model, &layout)?,
            output: Buffer::new(layout.chunk * model.width)?,
        };
        Ok(Cpu {
            convolutions: model.layers.iter().map(Convolutions::of).collect(),
            table: NgramTable::open(&model, capacity)?,
            pages: Slots::new(capacity.pages, layout.page_bytes),
            states: Slots::new(capacity.states, layout.state_floats),
            residual: Buffer::new(capacity.span * model.residual_width())?,
            rows: 0,
            routing: Vec::with_capacity(capacity.span * layout.uses),
            uses: model.layers.iter().map(|layer| vec![0; expert_count(layer)]).collect(),
            scratch,
            drawn: Vec::with_capacity(DECODE_ROWS * model.residual_width()),
            logits: Buffer::new(2 * DECODE_ROWS * model.vocabulary())?,
            journal: states::Journal::new(&model, &layout)?,
            drafting: drafting::Drafting::new(&model, capacity)?,
            capacity: capacity.clone(),
            model,
            workers,
            layout,
        })
    }

    /// Takes the step's pages and states, and checks what keeps tasks from writing to the same place.
    fn admit(&mut self, step: &Step) -> Result<()> {
        let covered = step.runs.iter().try_fold(0, |next, run| (run.rows.start == next).then_some(run.rows.end));
        if step.rows.len() > self.capacity.span || step.draws.len() > DECODE_ROWS || covered != Some(step.rows.len()) {
            return Err(broken("is too large, or has rows outside its runs"));
        }
        for (index, run) in step.runs.iter().enumerate() {
            let (pages, end) = (&step.pages[run.pages.clone()], run.start + run.rows.len());
            if end > self.capacity.context.min(pages.len() * PAGE_TOKENS) {
                return Err(broken("outruns its pages or the context"));
            }
            let written = &pages[run.start / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS)];
            let is_shared = |page| step.pages.iter().filter(|&other| other == page).count() > 1;
            if step.runs[..index].iter().any(|other| other.state == run.state) || written.iter().any(is_shared) {
                return Err(broken("writes to a page or state that it names twice"));
            }
            self.states.take(run.state.0)?;
            pages.iter().try_for_each(|page| self.pages.take(page.0).map(drop))?;
        }
        Ok(())
    }

    fn apply(&mut self, step: &Step, op: Op, index: usize, rows: Range<usize>) -> Result<()> {
        let (model, workers) = (&*self.model, &*self.workers);
        let (pages, states) = (&self.pages, &self.states);
        let journal = step.runs.iter().any(|run| run.is_tentative).then(|| self.journal.of(op));
        let chunk = Chunk { workers, model, step, pages, states, journal, first_row: rows.start, rows: rows.len() };
        let (layer, place, convolutions) = (&model.layers[index], self.layout.places[index], &self.convolutions[index]);
        let residual = &mut self.residual[rows.start * model.residual_width()..rows.end * model.residual_width()];
        let Scratch { reader, projected, heads, attention, feed_forward, output } = &mut self.scratch;

        if let (Op::Ngram(_), Some(layer), Some(convolution), Some(table)) =
            (op, &layer.ngram, &convolutions.ngram, &mut self.table)
        {
            NgramLayer { chunk, layer, convolution, place: place.ngram }.run(
                table.rows()?,
                residual,
                reader,
                projected,
            );
            return Ok(());
        }
        let read = if matches!(op, Op::Attention(_) | Op::DeltaNet(_)) { &layer.mixer_read } else { &layer.ffn_read };
        let x = reader.read(workers, model, read, residual, projected);
        match (op, &layer.mixer, &convolutions.delta_net, &layer.ffn) {
            (Op::Attention(_), Mixer::Attention(layer), _, _) => {
                let mixer = AttentionMixer { chunk, layer, kv: self.capacity.kv, place: place.mixer };
                mixer.run(x, projected, attention, heads, output);
            }
            (Op::DeltaNet(_), Mixer::DeltaNet(layer), Some(convolution), _) => {
                DeltaMixer { chunk, layer, convolution, place: place.mixer }.run(x, projected, heads, output);
            }
            (Op::Dense(_), _, _, esker_model::FeedForward::Dense(glu)) => feed_forward.dense(workers, glu, x, output),
            (Op::Experts(_), _, _, esker_model::FeedForward::Experts(layer)) => {
                self.routing.resize(rows.end * layer.used, 0);
                let routing = &mut self.routing[rows.start * layer.used..];
                feed_forward.experts(workers, layer, x, projected, routing, output);
                routing.iter().for_each(|&expert| self.uses[index][expert as usize] += 1);
            }
            _ => return Err(broken("runs an op that its layer lacks")),
        }
        reader.add(workers, model, output, residual);
        Ok(())
    }

    fn sample(&mut self, step: &Step, tokens: &mut [u32]) -> Result<()> {
        let (width, vocabulary, level) = (self.model.residual_width(), self.model.vocabulary(), self.workers.level);
        self.drawn.clear();
        step.draws.iter().for_each(|draw| self.drawn.extend_from_slice(&self.residual[draw.row * width..][..width]));
        // Rounding to 8-bit blocks can hide a value that is not finite.
        if !sampling::all_finite(level, &self.drawn) {
            return Err(Error::NotFinite);
        }
        self.scratch.head(&self.workers, &self.model, self.drafting.head(&self.model), &self.drawn, &mut self.logits);
        self.drafting.weigh(level, self.logits.chunks_exact(vocabulary).take(step.draws.len()));

        let mut results = [const { Ok(0) }; DECODE_ROWS];
        let (results, rows) = (&mut results[..step.draws.len()], self.logits.grid(2 * step.draws.len(), vocabulary));
        self.workers.each_row(results, 1, |index, result| {
            // SAFETY: each draw has two rows of its own.
            let (logits, scratch) = unsafe { (rows.write(index), rows.write(step.draws.len() + index)) };
            result[0] = sampling::draw(level, step, &step.draws[index], logits, scratch);
        });
        tokens.iter_mut().zip(results).try_for_each(|(token, result)| result.clone().map(|drawn| *token = drawn))
    }
}

impl Scratch {
    fn head(&mut self, workers: &Workers, model: &Model, read: &Read, residual: &[f32], logits: &mut [f32]) {
        let x = self.reader.read(workers, model, read, residual, &mut self.projected);
        let logits = &mut logits[..x.len() * model.vocabulary()];
        multiply(workers, &model.output, x, logits);
        if model.logit_scale != 1.0 {
            workers
                .each_row(logits, model.vocabulary(), |_, row| row.iter_mut().for_each(|it| *it /= model.logit_scale));
        }
    }
}

impl Device for Cpu {
    fn run(&mut self, step: &Step, input: Input<'_>, ops: &[Op], tokens: &mut [u32]) -> Result<()> {
        self.admit(step)?;
        self.table.iter_mut().for_each(|table| table.start(step, ops));
        self.workers.wake();
        self.rows = step.rows.len();
        let width = self.model.residual_width();
        self.workers.each_row(&mut self.residual[..self.rows * width], width, |row, out| match input {
            Input::Embeddings => step.embed(&self.model, row, out),
            Input::Residual(residual) => out.copy_from_slice(&residual[row * width..][..width]),
            Input::OnCard { .. } => unreachable!("a card offers its residual only to another card"),
        });
        self.drafting.is_guessing = ops.contains(&Op::Guess);
        for (index, &op) in ops.iter().enumerate() {
            step.check_interrupt()?;
            match op.layer() {
                None => self.apply_at_head(step, op, tokens)?,
                Some(layer) if self.capacity.layers.contains(&layer) => {
                    self.apply_from(step, op, layer, step.first_needed_row(&ops[index..]))?
                }
                Some(_) => return Err(broken("runs a layer of another device")),
            }
        }
        Ok(())
    }

    fn commit(&mut self, step: &Step, kept: &[usize]) -> Result<()> {
        self.repeat_recurrences(step, kept);
        self.carry_kept(step, kept)
    }

    fn confidences(&mut self, out: &mut [f32]) -> Result<()> {
        out.copy_from_slice(&self.drafting.confidences[..out.len()]);
        Ok(())
    }

    fn residual(&mut self, out: &mut [f32]) -> Result<()> {
        out.copy_from_slice(&self.residual[..self.rows * self.model.residual_width()]);
        Ok(())
    }

    fn logits(&mut self, rows: Range<usize>, out: &mut [f32]) -> Result<()> {
        let (width, first) = (self.model.residual_width(), rows.start);
        for rows in even_parts(rows, self.layout.chunk) {
            let residual = &self.residual[..self.rows * width][rows.start * width..rows.end * width];
            let out = &mut out[(rows.start - first) * self.model.vocabulary()..];
            self.scratch.head(&self.workers, &self.model, self.drafting.head(&self.model), residual, out);
        }
        Ok(())
    }

    fn routing(&mut self, out: &mut [u32]) -> Result<()> {
        out.copy_from_slice(&self.routing);
        Ok(())
    }

    fn chosen_blocks(&mut self, out: &mut [u32]) -> Result<()> {
        out.copy_from_slice(&self.scratch.attention.chosen[..out.len()]);
        Ok(())
    }

    fn copy_state(&mut self, from: StateId, to: StateId) -> Result<()> {
        self.copy_whole(from, to)
    }

    fn copy_page(&mut self, from: PageId, to: PageId) -> Result<()> {
        self.pages.copy(from.0, to.0)
    }

    fn storage(&self) -> Storage {
        let state_bytes = self.layout.state_floats * size_of::<f32>();
        Storage { layout: states::layout_name(self.workers.level), page_bytes: self.layout.page_bytes, state_bytes }
    }

    fn read_part(&mut self, part: Part, out: &mut [u8]) -> Result<()> {
        self.with_bytes_of(part, |workers, own| states::copy_bytes(workers, out, own))
    }

    fn write_part(&mut self, part: Part, bytes: &[u8]) -> Result<()> {
        self.with_bytes_of(part, |workers, own| states::copy_bytes(workers, own, bytes))
    }

    fn view(&self, view: &mut View) {
        for layer in self.capacity.layers.clone() {
            view.experts.extend(self.uses[layer].iter().map(|&uses| ExpertUse {
                layer,
                used: uses as f32,
                on_card: false,
            }));
        }
    }

    fn rest(&mut self) {
        self.workers.rest();
    }
}

impl Drop for Cpu {
    fn drop(&mut self) {
        self.workers.rest();
    }
}
