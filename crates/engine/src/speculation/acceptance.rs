//! How often each kind of draft has stood, lately.

/// Of the draft layer's confidence.
const BANDS: usize = 8;

/// Outcomes that a rate remembers, about. Acceptance changes with the text, from prose to code say, within a reply.
const MEMORY: f64 = 64.0;

/// A rate's first guess counts as this many outcomes.
const PRIOR_WEIGHT: f64 = 2.0;

/// The same for the rates that decide whether the draft layer runs at all. Once it does not, outcomes are few, so a
/// short run of bad luck must not stop it. These fade as real ones come.
const LAYER_HEAD_START: Tally = Tally { stood: 12.0 * LAYER_PRIOR, tried: 12.0 };

/// Published rates of first drafts lie between 0.6 and 0.9.
const LAYER_PRIOR: f64 = 0.7;

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    /// After a match of this length.
    LookedUp(usize),
    Guessed {
        chained: bool,
        confidence: f32,
    },
}

#[derive(Clone, Copy, Default)]
struct Tally {
    stood: f64,
    tried: f64,
}

impl Tally {
    fn rate(self, prior: f64) -> f64 {
        (self.stood + PRIOR_WEIGHT * prior) / (self.tried + PRIOR_WEIGHT)
    }

    fn add(&mut self, stood: bool) {
        self.stood += f64::from(stood) - self.stood / MEMORY;
        self.tried += 1.0 - self.tried / MEMORY;
    }
}

pub(super) struct Acceptance {
    /// By the logarithm of the match's length.
    looked_up: [Tally; 7],
    /// First drafts and chained ones: by confidence, and over all.
    guessed: [[Tally; BANDS]; 2],
    layer: [Tally; 2],
    /// Of `layer`'s tries, those in each band.
    in_band: [[f64; BANDS]; 2],
}

fn band(confidence: f32) -> usize {
    ((confidence * BANDS as f32) as usize).min(BANDS - 1)
}

fn order(length: usize) -> usize {
    length.ilog2().min(6) as usize
}

impl Acceptance {
    pub fn new() -> Self {
        Self {
            looked_up: Default::default(),
            guessed: Default::default(),
            layer: [LAYER_HEAD_START; 2],
            in_band: Default::default(),
        }
    }

    /// That a draft stands, if those before it do.
    pub fn chance(&self, kind: Kind) -> f64 {
        match kind {
            Kind::LookedUp(length) => self.looked_up[order(length)].rate(1.0 - 2.0 / length as f64),
            Kind::Guessed { chained, confidence } => {
                self.guessed[usize::from(chained)][band(confidence)].rate(confidence.clamp(0.0, 1.0).into())
            }
        }
    }

    /// The same for a guess that the draft layer has yet to make.
    pub fn of_layer(&self, chained: bool) -> f64 {
        let first = self.layer[0].rate(LAYER_PRIOR);
        if chained { self.layer[1].rate(first) } else { first }
    }

    /// For each band of confidence that such a guess may fall in: how likely that is, and its chance there.
    pub fn kinds_of_guess(&self, chained: bool) -> impl Iterator<Item = (f64, f64)> {
        let (counts, all) = (self.in_band[usize::from(chained)], self.layer[usize::from(chained)].tried);
        let middle = move |band: usize| Kind::Guessed { chained, confidence: (band as f32 + 0.5) / BANDS as f32 };
        (0..BANDS).map(move |band| (counts[band] / all, self.chance(middle(band))))
    }

    pub fn record(&mut self, kind: Kind, stood: bool) {
        match kind {
            Kind::LookedUp(length) => self.looked_up[order(length)].add(stood),
            Kind::Guessed { chained, confidence } => {
                self.guessed[usize::from(chained)][band(confidence)].add(stood);
                self.layer[usize::from(chained)].add(stood);
                let counts = &mut self.in_band[usize::from(chained)];
                counts.iter_mut().for_each(|count| *count -= *count / MEMORY);
                counts[band(confidence)] += 1.0;
            }
        }
    }
}
