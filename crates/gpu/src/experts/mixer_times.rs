//! How long a span takes through a mixer, whole and up to its middle. That tells what a `Cut` gains and costs.

use esker_device::Result;
use esker_plan::parts::Cut;

use crate::driver::{Context, Event, Stream};
use crate::products::Batches;

pub struct MixerTimes {
    events: [Event; 2],
    /// The kind of mixer that they have timed and whether it was cut, until that has been noted.
    timed: Option<(usize, bool)>,
    /// By `Tier::kind`.
    seconds: [Seconds; 2],
}

/// Of this span's mixers of one kind.
#[derive(Clone, Copy, Default)]
struct Seconds {
    /// The last two that were whole. A span's first is often held up.
    whole: [Option<f64>; 2],
    early: Option<f64>,
}

impl MixerTimes {
    pub fn new(context: &Context) -> Result<Self> {
        Ok(Self { events: [Event::timed(context)?, Event::timed(context)?], timed: None, seconds: Default::default() })
    }

    pub fn forget(&mut self) {
        (self.timed, self.seconds) = Default::default();
    }

    pub fn start(&self, stream: &Stream) -> Result<()> {
        self.events[0].record(stream)
    }

    pub fn stop(&mut self, stream: &Stream, kind: usize, is_cut: bool) -> Result<()> {
        self.timed = Some((kind, is_cut));
        self.events[1].record(stream)
    }

    /// Once the card is past the last `stop`.
    pub fn note(&mut self) -> Result<()> {
        if let Some((kind, is_cut)) = self.timed.take() {
            let (own, seconds) =
                (&mut self.seconds[kind], Some(self.events[1].elapsed_since(&self.events[0])?.as_secs_f64()));
            if is_cut { own.early = seconds } else { own.whole = [own.whole[1], seconds] }
        }
        Ok(())
    }

    /// In the middle of so many rows, between two tiles. Until one has been timed, it counts as free.
    pub fn cut(&self, kind: usize, rows: usize) -> Option<Cut> {
        let (row, Seconds { whole: [older, newer], early }) =
            ((rows / 2).next_multiple_of(Batches::TOKENS), self.seconds[kind]);
        let (whole, share) = (older.filter(|_| row < rows)?.min(newer?), row as f64 / rows as f64);
        let early_seconds = early.unwrap_or(share * whole);
        // Each pass has a fixed time f and the rows' r. Then `whole` is f + r, and the early one f + share r.
        let extra_seconds = ((early_seconds - share * whole) / (1.0 - share)).max(0.0);
        Some(Cut { row, early_seconds, extra_seconds })
    }
}
