//! Steps on single vectors, whose lengths are multiples of `GRAIN`.

use std::array::from_fn;

use esker_model::GateFunction;

use crate::simd::{Level, Simd, dispatch};

/// The lanes of the widest vector.
pub const GRAIN: usize = 16;

#[inline(always)]
pub fn lanes<S: Simd>(_: S) -> usize {
    S::LANES
}

pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

pub fn dot(level: Level, a: &[f32], b: &[f32]) -> f32 {
    dispatch!(level, s => {
        let mut sum = s.zero();
        for (a, b) in a.chunks_exact(lanes(s)).zip(b.chunks_exact(lanes(s))) {
            sum = s.fma(s.load(a), s.load(b), sum);
        }
        s.sum(sum)
    })
}

pub fn scale(level: Level, x: &mut [f32], factor: f32) {
    dispatch!(level, s => for x in x.chunks_exact_mut(lanes(s)) {
        s.store(s.mul(s.load(x), s.splat(factor)), x);
    })
}

/// `sum += weight · x`.
pub fn add_scaled(level: Level, sum: &mut [f32], weight: f32, x: &[f32]) {
    dispatch!(level, s => for (sum, x) in sum.chunks_exact_mut(lanes(s)).zip(x.chunks_exact(lanes(s))) {
        s.store(s.fma(s.splat(weight), s.load(x), s.load(sum)), sum);
    })
}

/// The RMS norm of each run of `group` values. `gains` are as long as `x`.
pub fn normalize(level: Level, x: &mut [f32], group: usize, gains: &[f32], epsilon: f32) {
    for (x, gains) in x.chunks_exact_mut(group).zip(gains.chunks_exact(group)) {
        let factor = 1.0 / (dot(level, x, x) / group as f32 + epsilon).sqrt();
        dispatch!(level, s => for (x, gains) in x.chunks_exact_mut(lanes(s)).zip(gains.chunks_exact(lanes(s))) {
            s.store(s.mul(s.mul(s.load(x), s.splat(factor)), s.load(gains)), x);
        })
    }
}

/// `x ⊙= function(gates)`, at any length.
pub fn gate(level: Level, x: &mut [f32], gates: &[f32], function: GateFunction) {
    let (x, rest) = x.split_at_mut(x.len() / GRAIN * GRAIN);
    if !rest.is_empty() {
        let [mut padded, rest_gates]: [[f32; GRAIN]; 2] =
            [&*rest, &gates[x.len()..]].map(|it| from_fn(|at| *it.get(at).unwrap_or(&0.0)));
        gate(level, &mut padded, &rest_gates, function);
        rest.copy_from_slice(&padded[..rest.len()]);
    }
    dispatch!(level, s => for (x, gates) in x.chunks_exact_mut(lanes(s)).zip(gates.chunks_exact(lanes(s))) {
        let numerator = if function == GateFunction::Silu { s.mul(s.load(x), s.load(gates)) } else { s.load(x) };
        s.store(s.times_sigmoid(numerator, s.load(gates)), x);
    })
}

/// `sum += weight · σ(gates) ⊙ x`.
pub fn add_gated(level: Level, sum: &mut [f32], weight: f32, x: &[f32], gates: &[f32]) {
    dispatch!(level, s => {
        let terms = x.chunks_exact(lanes(s)).zip(gates.chunks_exact(lanes(s)));
        for (sum, (x, gates)) in sum.chunks_exact_mut(lanes(s)).zip(terms) {
            s.store(s.fma(s.splat(weight), s.times_sigmoid(s.load(x), s.load(gates)), s.load(sum)), sum);
        }
    })
}

/// Values beyond F16's range become its largest.
#[inline(always)]
pub fn store_clamped<S: Simd>(s: S, values: S::Floats, out: &mut [u8]) {
    s.store_halves(s.min(s.splat(65504.0), s.max(s.splat(-65504.0), values)), out);
}

pub fn to_halves(level: Level, x: &[f32], out: &mut [u8]) {
    dispatch!(level, s => for (x, out) in x.chunks_exact(lanes(s)).zip(out.chunks_exact_mut(2 * lanes(s))) {
        store_clamped(s, s.load(x), out);
    })
}

/// `sum += weight · halves`.
pub fn add_halves(level: Level, sum: &mut [f32], weight: f32, halves: &[u8]) {
    dispatch!(level, s => for (sum, x) in sum.chunks_exact_mut(lanes(s)).zip(halves.chunks_exact(2 * lanes(s))) {
        s.store(s.fma(s.splat(weight), s.load_halves(x), s.load(sum)), sum);
    })
}

/// A causal convolution along time, for each channel on its own, followed by SiLU.
pub struct Convolution {
    taps: usize,
    dilation: usize,
    /// For each `GRAIN` channels, `taps` × `GRAIN`.
    weights: Vec<f32>,
}

impl Convolution {
    /// `weights` is channels × `taps`.
    pub fn new(weights: &[f32], taps: usize, dilation: usize) -> Convolution {
        let turned = weights.chunks_exact(GRAIN * taps).flat_map(|group| {
            (0..taps).flat_map(move |tap| (0..GRAIN).map(move |channel| group[channel * taps + tap]))
        });
        Convolution { taps, dilation, weights: turned.collect() }
    }

    /// Past values that each channel keeps.
    pub fn memory(&self) -> usize {
        (self.taps - 1) * self.dilation
    }

    /// Replaces one token's channels, from `first_channel` on, and moves their `history` on by a token.
    pub fn advance(&self, level: Level, first_channel: usize, history: &mut [f32], x: &mut [f32]) {
        let (taps, memory) = (self.taps, self.memory());
        let weights = self.weights[first_channel * taps..].as_chunks::<GRAIN>().0;
        let history = history.as_chunks_mut::<GRAIN>().0;
        dispatch!(level, s => for (group, x) in x.as_chunks_mut::<GRAIN>().0.iter_mut().enumerate() {
            let (weights, history) = (&weights[group * taps..][..taps], &mut history[group * memory..][..memory]);
            for at in (0..GRAIN).step_by(lanes(s)) {
                let mut newer = s.load(&x[at..]);
                let mut sum = s.mul(s.load(&weights[taps - 1][at..]), newer);
                for tap in 0..taps - 1 {
                    sum = s.fma(s.load(&weights[tap][at..]), s.load(&history[tap * self.dilation][at..]), sum);
                }
                for past in history.iter_mut().rev() {
                    let older = s.load(&past[at..]);
                    s.store(newer, &mut past[at..]);
                    newer = older;
                }
                s.store(s.times_sigmoid(sum, sum), &mut x[at..]);
            }
        })
    }
}
