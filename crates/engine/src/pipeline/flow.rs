//! Several spans of one prompt at once, each on another stage.
//!
//! Each stage has a thread that takes the spans in order. Two buffers circle between neighbours, so that one stage can
//! fill the next span's while the other still reads its own. A card whose neighbour copies from it directly needs
//! neither, and waits until its residual has been taken.

use std::sync::mpsc::{Receiver, Sender, channel};

use esker_device::{DECODE_ROWS, Device, Draw, Input, Op, Result, Row, Run, Save, Step};
use esker_plan::SPANS_IN_FLOW;

use super::Pipeline;

enum Residual {
    InRam(Vec<f32>),
    OnCard { address: u64, taken: Sender<()> },
}

/// One end of the way between two stages. Residuals go forward, and their buffers come back.
struct End<Arriving, Leaving> {
    arriving: Receiver<Arriving>,
    leaving: Sender<Leaving>,
}

impl Pipeline {
    /// The most rows that `flow` takes of one sequence.
    pub fn rows_in_flow(&self, span: usize) -> usize {
        // No part may be as short as a decode step, which cannot save states.
        if self.devices.len() > 1 && span > 2 * DECODE_ROWS { span.saturating_mul(SPANS_IN_FLOW) } else { span }
    }

    /// Like `run`, but a step of one run may be longer than `span`. Afterwards only its last span has logits.
    pub fn flow(&mut self, step: &Step, span: usize, tokens: &mut [u32]) -> Result<()> {
        if step.rows.len() <= span {
            return self.run(step, tokens);
        }
        let (spans, width) = (cut(step, span), self.residual_width);
        self.first_row = step.rows.len() - spans[spans.len() - 1].rows.len();
        let (spans, ops) = (&spans, &self.ops);
        let (head, earlier) = self.devices.split_last_mut().expect("a pipeline has a stage");
        let mut buffers = std::mem::take(&mut self.circling);
        let (ran, ends) = std::thread::scope(|scope| {
            let (mut from, mut threads) = (None, Vec::new());
            for (device, ops) in earlier.iter_mut().zip(ops) {
                let ((fill, filled), (empty, emptied)) = (channel(), channel());
                (0..2).for_each(|_| _ = empty.send(buffers.pop().unwrap_or_default()));
                let from = from.replace(End { arriving: filled, leaving: empty });
                let to = End { arriving: emptied, leaving: fill };
                threads.push(scope.spawn(move || {
                    let ran = pass(&mut **device, ops, spans, width, from, Some(&to), &mut []);
                    (ran, to.arriving)
                }));
            }
            let ran = pass(&mut **head, &ops[threads.len()], spans, width, from, None, tokens);
            let joined =
                threads.into_iter().map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            let (results, ends): (Vec<_>, Vec<_>) = joined.unzip();
            (results.into_iter().chain([ran]).collect(), ends)
        });
        self.circling = ends.iter().flat_map(Receiver::try_iter).collect();
        ran
    }
}

/// One stage's part. It stops early, with no error of its own, when a neighbour has failed.
fn pass(
    device: &mut dyn Device,
    ops: &[Op],
    spans: &[Step],
    width: usize,
    from: Option<End<Residual, Vec<f32>>>,
    to: Option<&End<Vec<f32>, Residual>>,
    tokens: &mut [u32],
) -> Result<()> {
    for span in spans {
        if let Some(from) = &from {
            match from.arriving.recv() {
                Ok(Residual::InRam(residual)) => {
                    device.run(span, Input::Residual(&residual), ops, tokens)?;
                    _ = from.leaving.send(residual);
                }
                Ok(Residual::OnCard { address, taken }) => {
                    device.run(span, Input::OnCard { address, taken: &|| _ = taken.send(()) }, ops, tokens)?;
                }
                Err(_) => break,
            }
        } else {
            device.run(span, Input::Embeddings, ops, tokens)?;
        }
        let Some(to) = to else { continue };
        if let Some(address) = device.residual_address() {
            let (taken, news) = channel();
            _ = to.leaving.send(Residual::OnCard { address, taken });
            let Ok(()) = news.recv() else { break };
        } else {
            let Ok(mut residual) = to.arriving.recv() else { break };
            residual.resize(span.rows.len() * width, 0.0);
            device.residual(&mut residual)?;
            _ = to.leaving.send(Residual::InRam(residual));
        }
    }
    Ok(())
}

/// Into the fewest steps of up to `span` rows, all of about one length.
fn cut(step: &Step, span: usize) -> Vec<Step> {
    let [run] = &step.runs[..] else { panic!("only a step of one run flows") };
    let (total, count) = (step.rows.len(), step.rows.len().div_ceil(span));
    let width = step.embeddings.len() / step.rows.iter().filter(|row| row.embedding.is_some()).count().max(1);
    let part = |index: usize| {
        let (start, end) = (total * index / count, total * (index + 1) / count);
        let draws = step.draws.iter().filter(|draw| (start..end).contains(&draw.row));
        let saves = step.saves.iter().filter(|save| (start..end).contains(&save.row));
        let upcoming = step.rows[end..].iter().map(|row| row.token).chain(step.upcoming.iter().copied());
        let mut embeddings = Vec::new();
        let mut take = |index: u32| {
            embeddings.extend_from_slice(&step.embeddings[index as usize * width..][..width]);
            (embeddings.len() / width - 1) as u32
        };
        let rows = step.rows[start..end].iter().map(|row| Row { embedding: row.embedding.map(&mut take), ..*row });
        Step {
            rows: rows.collect(),
            runs: vec![Run { rows: 0..end - start, start: run.start + start, ..run.clone() }],
            draws: draws.map(|draw| Draw { row: draw.row - start, ..draw.clone() }).collect(),
            saves: saves.map(|save| Save { row: save.row - start, ..*save }).collect(),
            upcoming: upcoming.take(span).collect(),
            pages: step.pages.clone(),
            embeddings,
            adjustments: step.adjustments.clone(),
            masks: step.masks.clone(),
            interrupt: step.interrupt.clone(),
            most_miss_seconds: None,
            wants_only_draws: step.wants_only_draws,
        }
    };
    (0..count).map(part).collect()
}
