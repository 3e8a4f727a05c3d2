//! How long a span takes through a mixer, whole and up to its middle. That tells what a `Cut` gains and costs.

use esker_device::Result;
use esker_plan::parts::Cut;

use crate::driver::{Context, Event, Stream};
use crate::products::Batches;

pub struct MixerTimes {
    events: [Event; 2],
    /// The place in `seconds` of what they have timed, until that has been noted.
    timed: Option<(usize, bool)>,
    /// By `Tier::kind`: this span's last mixers that were whole and cut.
    seconds: [[Option<f64>; 2]; 2],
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
            self.seconds[kind][usize::from(is_cut)] =
                Some(self.events[1].elapsed_since(&self.events[0])?.as_secs_f64());
        }
        Ok(())
    }

    /// In the middle of so many rows, between two tiles. Until one has been timed, it counts as free.
    pub fn cut(&self, kind: usize, rows: usize) -> Option<Cut> {
        let (row, [whole, early]) = ((rows / 2).next_multiple_of(Batches::TOKENS), self.seconds[kind]);
        let (whole, share) = (whole.filter(|_| row < rows)?, row as f64 / rows as f64);
        let early_seconds = early.unwrap_or(share * whole);
        // Each pass has a fixed time f and the rows' r. Then `whole` is f + r, and the early one f + share r.
        let extra_seconds = ((early_seconds - share * whole) / (1.0 - share)).max(0.0);
        Some(Cut { row, early_seconds, extra_seconds })
    }
}
