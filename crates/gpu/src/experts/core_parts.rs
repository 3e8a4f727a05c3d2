//! The [two parts](esker_plan::parts) of the cores' share of a span's layer, and the stream in which their rows cross
//! the link while the card multiplies.
//!
//! The early part's sums join the residual before the last chunk's own, and the late part's after them.

use std::time::Instant;

use esker_device::{Cores, Result};
use esker_model::{Experts, Layer};
use esker_plan::share::MissCosts;

use super::Tier;
use super::core_rows::{CoreRows, ExpertUses};
use crate::blocks::{CoreShare, ExpertBlock, Wiring};
use crate::catalog::Queue;
use crate::driver::{Context, Event, Stream};
use crate::link::flush;
use crate::scratch::Pass;

/// The most rows in each part. They bound the pinned RAM, at about 150 MiB.
pub const ROOM: [usize; 2] = [8192, 4096];

#[derive(Clone, Copy)]
pub enum Part {
    Early,
    Late,
}

/// A span at one layer's experts.
pub struct SpanLayer<'a> {
    pub queue: &'a Queue,
    pub block: &'a ExpertBlock,
    pub wiring: Wiring,
    pub span: Pass,
    /// Is called now and then while the cores work.
    pub goes_on: &'a dyn Fn(),
}

pub struct CoreParts {
    stream: Stream,
    order: Event,
    /// By part: its rows, what it has of them until it has run, and when the card has sent those.
    rows: [CoreRows; 2],
    shares: [Option<CoreShare>; 2],
    sent: [Event; 2],
    /// The late part has no row before this one.
    cut: usize,
    /// Whether the card's own stream may still have to wait for this one.
    is_ahead: bool,
    /// What the parts should take the cores by the start's costs, and what they have taken.
    expected_seconds: f64,
    taken_seconds: f64,
}

impl CoreParts {
    pub fn new(context: &Context, layers: &[Layer], width: usize, span: usize) -> Result<Self> {
        let rows = |part: usize| CoreRows::new(context, layers, width, span.min(ROOM[part]));
        Ok(Self {
            stream: Stream::urgent(context)?,
            order: Event::new(context)?,
            rows: [rows(0)?, rows(1)?],
            shares: [None; 2],
            sent: [Event::new(context)?, Event::new(context)?],
            cut: 0,
            is_ahead: false,
            expected_seconds: 0.0,
            taken_seconds: 0.0,
        })
    }

    pub fn begin(&mut self, cut: usize) {
        (self.cut, self.expected_seconds, self.taken_seconds) = (cut, 0.0, 0.0);
    }

    /// What both parts should take the cores by the start's costs, or 0 once both have run.
    pub fn pending_seconds(&self) -> f64 {
        if self.shares.iter().any(Option::is_some) { self.expected_seconds } else { 0.0 }
    }

    pub fn list(
        &mut self,
        part: Part,
        (layer, costs): (&Experts, &MissCosts),
        cores: &dyn Cores,
        chosen: &[u32],
        experts: impl Iterator<Item = ExpertUses> + Clone,
    ) {
        let share = self.rows[part as usize].list(layer, cores, chosen, experts.clone());
        let count = experts.filter(|expert| expert.count > 0).count();
        self.expected_seconds += share.map_or(0.0, |share| costs.core_seconds(count, share.use_count));
        self.shares[part as usize] = share;
    }

    /// Has the card send both parts' rows, whose routing it has finished.
    pub fn hand_over(&mut self, SpanLayer { queue, block, span, .. }: &SpanLayer) -> Result<()> {
        for (share, sent) in self.shares.iter().zip(&self.sent) {
            let Some(share) = share else { continue };
            self.is_ahead = true;
            block.hand_over((queue, &self.stream), span, share)?;
            sent.record(&self.stream)?;
        }
        flush(&self.stream)
    }

    /// Holds later work on `other` back until the rows so far have crossed.
    pub fn precede(&mut self, other: &Stream) -> Result<()> {
        if self.is_ahead {
            self.order.record(&self.stream)?;
            flush(&self.stream)?;
            other.wait(&self.order)?;
            self.is_ahead = false;
        }
        Ok(())
    }

    /// Holds the sums that are still to come back until the work so far on `other` is done.
    pub fn follow(&self, other: &Stream) -> Result<()> {
        if self.shares.iter().all(Option::is_none) {
            return Ok(());
        }
        self.order.record(other)?;
        self.stream.wait(&self.order)
    }

    /// Drops what a read that has failed or was interrupted has left.
    pub fn abandon(&mut self, other: &Stream) -> Result<()> {
        self.shares = [None; 2];
        self.precede(other)
    }
}

impl Tier {
    /// The first row that lacks the late part's sums, if the rows before it can go on without.
    pub fn awaited_row(&self) -> Option<usize> {
        let CoreParts { shares, cut, .. } = self.core_parts;
        shares[Part::Late as usize].and(Some(cut)).filter(|&cut| cut > 0)
    }

    /// Has the cores run a part. The card's next work waits for its sums.
    pub(super) fn run_part(&mut self, own: &SpanLayer, part: Part) -> Result<()> {
        let (SpanLayer { queue, block, wiring, span, goes_on }, parts) = (own, &mut self.core_parts);
        if let Some(share) = parts.shares[part as usize].take() {
            parts.sent[part as usize].synchronize()?;
            let (began, layers) = (Instant::now(), &self.model.layers[self.layers.clone()]);
            parts.rows[part as usize].run(
                &mut self.mailbox,
                (layers, wiring.layer),
                &self.store,
                &*self.cores,
                goes_on,
            );
            parts.taken_seconds += began.elapsed().as_secs_f64();
            parts.is_ahead = true;
            block.take_back((queue, &parts.stream), span, wiring, &share)?;
            flush(&parts.stream)?;
        }
        parts.precede(&queue.stream)
    }

    pub fn finish_layer(&mut self, own: &SpanLayer) -> Result<()> {
        self.run_part(own, Part::Late)?;
        let CoreParts { expected_seconds, taken_seconds, .. } = self.core_parts;
        self.prompt_slowness.observe((expected_seconds > 0.0).then(|| taken_seconds / expected_seconds));
        Ok(())
    }
}
