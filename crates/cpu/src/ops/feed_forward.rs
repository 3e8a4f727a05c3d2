//! Dense feed-forward blocks, and experts with their router.

use bytemuck::{Pod, Zeroable};
use esker_device::Result;
use esker_model::{Experts, Model};

use super::glu::{Glu, GluPlan};
use super::products::{Activations, Ready, project};
use crate::Workers;
use crate::kernels::{Weights, vector};
use crate::layout::Layout;
use crate::memory::{Buffer, Grid};

/// One of a row's experts.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Choice {
    expert: u32,
    weight: f32,
    /// Its place among the uses, which are sorted by expert.
    place: u32,
}

pub struct FeedForward {
    plan: GluPlan,
    hidden: Activations,
    /// D values for each use.
    outputs: Buffer<f32>,
    /// For each row, its k experts, best first, and then the shared one.
    choices: Vec<Choice>,
    /// The row of each use.
    inputs: Vec<u32>,
    /// Where each expert's uses end.
    ends: Vec<u32>,
}

fn whole(glu: &esker_model::Glu, uses: std::ops::Range<usize>) -> Glu<'_> {
    Glu { gate: Weights::of(&glu.gate), up: Weights::of(&glu.up), down: Weights::of(&glu.down), uses }
}

impl FeedForward {
    pub fn new(model: &Model, layout: &Layout) -> Result<FeedForward> {
        let uses = layout.chunk * layout.uses;
        Ok(FeedForward {
            plan: GluPlan::with_capacity(layout.glus, uses, layout.hidden + model.width),
            hidden: Activations::new(uses, layout.hidden)?,
            outputs: Buffer::new(uses * model.width)?,
            choices: vec![Choice::zeroed(); uses],
            inputs: vec![0; uses],
            ends: vec![0; layout.glus],
        })
    }

    pub fn dense(&mut self, workers: &Workers, glu: &esker_model::Glu, x: Ready<'_>, out: &mut [f32]) {
        let rows = x.len();
        self.inputs.iter_mut().zip(0..rows as u32).for_each(|(input, row)| *input = row);
        let (hidden, out) = (self.hidden.operand(rows, glu.gate.rows), Grid::new(out, glu.down.rows));
        // SAFETY: there is one block, and `hidden` and `out` are borrowed exclusively.
        unsafe {
            self.plan.run((workers, &mut || {}), 1, &|_| whole(glu, 0..rows), x.picked(&self.inputs), hidden, out)
        };
    }

    /// `routing` gets k experts for each row. `projected` is scratch.
    pub fn experts(
        &mut self,
        workers: &Workers,
        layer: &Experts,
        x: Ready<'_>,
        projected: &mut [f32],
        routing: &mut [u32],
        out: &mut [f32],
    ) {
        let (rows, width, shared) = (x.len(), layer.down.rows, layer.shared.as_ref());
        let per_row = layer.used + usize::from(shared.is_some());
        let choices = &mut self.choices[..rows * per_row];
        let [logits, shared_logits] =
            project(workers, [Some(&layer.router), shared.map(|it| &it.weight)], x, projected);
        workers.each_row(choices, per_row, |row, choices| {
            // SAFETY: the product is done.
            let (logits, shared_logit) = unsafe { (logits.read(row), shared_logits.read(row)) };
            let (routed, shared) = choices.split_at_mut(layer.used);
            route(logits, routed);
            for (choice, &logit) in shared.iter_mut().zip(shared_logit) {
                *choice = Choice { expert: layer.count() as u32, weight: vector::sigmoid(logit), place: 0 };
            }
        });
        let routed = choices.chunks_exact(per_row).flat_map(|choices| &choices[..layer.used]);
        routing.iter_mut().zip(routed).for_each(|(out, choice)| *out = choice.expert);

        let ends = &mut self.ends[..layer.count() + 1];
        sort_uses(choices, per_row, ends, &mut self.inputs);
        let (ends, choices) = (&*ends, &*choices);
        let glu = |expert: usize| {
            let uses = expert.checked_sub(1).map_or(0, |before| ends[before] as usize)..ends[expert] as usize;
            match shared {
                Some(shared) if expert == layer.count() => whole(&shared.glu, uses),
                _ => {
                    let stacks = [&layer.gate, &layer.up, &layer.down];
                    let [gate, up, down] = stacks.map(|stack| Weights::like(stack, stack.expert(expert)));
                    Glu { gate, up, down, uses }
                }
            }
        };
        let count = layer.count() + usize::from(shared.is_some());
        let hidden = self.hidden.operand(choices.len(), layer.gate.rows.max(shared.map_or(0, |it| it.glu.gate.rows)));
        let outputs = self.outputs.grid(choices.len(), width);
        // SAFETY: each expert's uses end where the next one's start, and the buffers are borrowed exclusively.
        unsafe { self.plan.run((workers, &mut || {}), count, &glu, x.picked(&self.inputs), hidden, outputs) };

        // Rows are cut in parts, so that a single one is not fetched from the other cores' caches by one core.
        let part = if rows < workers.threads() && width.is_multiple_of(256) { 256 } else { width };
        let outputs = &self.outputs[..];
        workers.each_row(&mut out[..rows * width], part, |index, out| {
            let (row, first) = (index * part / width, index * part % width);
            out.fill(0.0);
            for choice in &choices[row * per_row..][..per_row] {
                let output = &outputs[choice.place as usize * width + first..][..part];
                vector::add_scaled(workers.level, out, choice.weight, output);
            }
        });
    }
}

/// The largest logits, the lower expert first among equals, weighted by their softmax.
fn route(logits: &[f32], best: &mut [Choice]) {
    let used = best.len();
    for (expert, &logit) in logits.iter().enumerate() {
        if expert < used || logit > best[used - 1].weight {
            let mut rank = expert.min(used - 1);
            while rank > 0 && logit > best[rank - 1].weight {
                best[rank] = best[rank - 1];
                rank -= 1;
            }
            best[rank] = Choice { expert: expert as u32, weight: logit, place: 0 };
        }
    }
    let largest = best[0].weight;
    best.iter_mut().for_each(|choice| choice.weight = (choice.weight - largest).exp());
    let total: f32 = best.iter().map(|choice| choice.weight).sum();
    best.iter_mut().for_each(|choice| choice.weight /= total);
}

/// A counting sort by expert.
fn sort_uses(choices: &mut [Choice], per_row: usize, ends: &mut [u32], inputs: &mut [u32]) {
    ends.fill(0);
    choices.iter().for_each(|choice| ends[choice.expert as usize] += 1);
    let mut start = 0;
    for end in ends.iter_mut() {
        start += std::mem::replace(end, start);
    }
    for (index, choice) in choices.iter_mut().enumerate() {
        let end = &mut ends[choice.expert as usize];
        choice.place = *end;
        inputs[*end as usize] = (index / per_row) as u32;
        *end += 1;
    }
}
