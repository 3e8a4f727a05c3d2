//! Flash attention: queries that share a KV head take in F16 keys and values a tile at a time.

use std::array::from_fn;

use super::ahead::{Ahead, Fetcher};
use super::floats::{F16, TILE_INPUTS, load, tile};
use super::vector::{GRAIN, lanes};
use crate::simd::{Level, Simd, dispatch};

/// Keys in a tile. With their values they fit the first-level cache at a head size of 256.
pub const TILE_KEYS: usize = 32;

/// A token's K and its V.
pub type Rows<'a> = [&'a [u8]; 2];

/// Some tokens of one KV head, whose K and V have `size` values each.
pub struct Keys<All, Unpack> {
    pub size: usize,
    pub count: usize,
    pub rows: All,
    /// Unless the rows are F16: writes K and then V as that, once for all queries.
    pub unpack: Option<Unpack>,
}

/// Rows of d F16 values. Places past `count` repeat a valid row.
struct KeyTile {
    keys: [*const u8; TILE_KEYS],
    values: [*const u8; TILE_KEYS],
    count: usize,
}

/// A query's running state is d weighted sums of values, the largest score so far, and the sum of the weights.
pub fn state_len(size: usize) -> usize {
    size + GRAIN
}

pub fn start(state: &mut [f32], size: usize) {
    state.fill(0.0);
    state[size] = f32::MIN;
}

/// The output of a head, from its states over separate parts of the keys. Returns the logarithm of all their weights.
pub fn finish<'a>(level: Level, states: impl Iterator<Item = &'a [f32]> + Clone, out: &mut [f32]) -> f32 {
    let size = out.len();
    let largest = states.clone().fold(f32::MIN, |largest, state| largest.max(state[size]));
    let share = |state: &[f32]| (state[size] - largest).exp();
    let total: f32 = states.clone().map(|state| share(state) * state[size + 1]).sum();
    out.fill(0.0);
    states.for_each(|state| super::vector::add_scaled(level, out, share(state) / total, &state[..size]));
    largest + total.ln()
}

/// Each query, already scaled, takes in the first `visible(query)` keys. `unpacked` is room for a tile.
pub fn absorb<'a>(
    level: Level,
    mut keys: Keys<impl Iterator<Item = Rows<'a>>, impl Fn(Rows<'a>, &mut [u8])>,
    queries: &[f32],
    states: &mut [f32],
    visible: &dyn Fn(usize) -> usize,
    unpacked: &mut [u8],
) {
    let Keys { size, count, .. } = keys;
    let (mut rows, mut ahead) = ([[Rows::default(); TILE_KEYS]; 2], Ahead::new());
    let mut locate = |first: usize, rows: &mut [Rows<'a>; TILE_KEYS], ahead: &mut Ahead| {
        let rows = &mut rows[..count.saturating_sub(first).min(TILE_KEYS)];
        rows.fill_with(|| keys.rows.next().expect("there are `count`"));
        ahead.list(rows.as_flattened());
    };
    let [mut rows, mut next] = rows.each_mut();
    locate(0, next, &mut ahead);
    ahead.in_steps(1).finish();
    for first in (0..count).step_by(TILE_KEYS) {
        std::mem::swap(&mut rows, &mut next);
        locate(first + TILE_KEYS, next, &mut ahead);
        let count = TILE_KEYS.min(count - first);
        if let Some(unpack) = &keys.unpack {
            rows[..count]
                .iter()
                .zip(unpacked.chunks_exact_mut(4 * size))
                .for_each(|(rows, halves)| unpack(*rows, halves));
        }
        let row = |place: usize, part: usize| match keys.unpack {
            Some(_) => unpacked[2 * size * (2 * place + part)..][..2 * size].as_ptr(),
            None => rows[place][part][..2 * size].as_ptr(),
        };
        let [keys, values] = [0, 1].map(|part| from_fn(|place| row(place.min(count - 1), part)));
        let visible = |query| visible(query).saturating_sub(first);
        let tile = KeyTile { keys, values, count };
        // SAFETY: the rows were cut to `size` values, from slices that outlive the call.
        unsafe { absorb_tile(level, &tile, size, queries, states, &visible, &ahead) };
    }
}

/// # Safety
/// The tile's rows have `size` values, and nobody writes them during the call.
unsafe fn absorb_tile(
    level: Level,
    keys: &KeyTile,
    size: usize,
    queries: &[f32],
    states: &mut [f32],
    visible: &dyn Fn(usize) -> usize,
    next_tile: &Ahead,
) {
    assert!(size.is_multiple_of(GRAIN));
    dispatch!(level, s => {
        // Vectors of 16 lanes come with twice the registers.
        let (all, most, mut first) = (queries.len() / size, TILE_INPUTS * lanes(s) / 8, 0);
        // For each group of queries, scores and values each take a step for every four vectors of the tile.
        let ahead = &mut next_tile.in_steps(all.div_ceil(most) * 2 * (TILE_KEYS * size / lanes(s) / 4));
        while first < all {
            let few = if all - first >= most { most } else { TILE_INPUTS.min(all - first) };
            let queries = &queries[first * size..][..few * size];
            let states = &mut states[first * state_len(size)..][..few * state_len(size)];
            let visible = |query| visible(first + query);
            // SAFETY: passed on from the caller.
            unsafe {
                match few {
                    1 => absorb_few::<_, 1>(s, keys, queries, states, from_fn(visible), ahead),
                    2 => absorb_few::<_, 2>(s, keys, queries, states, from_fn(visible), ahead),
                    6 if most == 6 => absorb_few::<_, 6>(s, keys, queries, states, from_fn(visible), ahead),
                    _ => absorb_few::<_, 3>(s, keys, queries, states, from_fn(visible), ahead),
                }
            }
            first += few;
        }
        ahead.finish();
    })
}

#[inline(always)]
unsafe fn absorb_few<S: Simd, const QUERIES: usize>(
    s: S,
    keys: &KeyTile,
    queries: &[f32],
    states: &mut [f32],
    visible: [usize; QUERIES],
    ahead: &mut Fetcher,
) {
    let size = queries.len() / QUERIES;
    let count = visible.into_iter().fold(0, usize::max).min(keys.count);
    let x: [*const f32; QUERIES] = from_fn(|query| queries[query * size..].as_ptr());
    let mut weights = [[0.0; TILE_KEYS]; QUERIES];
    for (index, &four) in keys.keys.as_chunks().0[..count.div_ceil(4)].iter().enumerate() {
        // SAFETY: keys and queries have `size` values.
        let scores = unsafe {
            tile::<S, F16, QUERIES, false>(
                s,
                four,
                x,
                size,
                #[inline(always)]
                || ahead.step(),
            )
        };
        for query in 0..QUERIES {
            weights[query][4 * index..][..4].copy_from_slice(&scores[query]);
        }
    }
    let mut fades = [0.0; QUERIES];
    for query in 0..QUERIES {
        weights[query][visible[query].min(count)..].fill(f32::NEG_INFINITY);
        fades[query] = weigh(s, &mut weights[query], &mut states[query * state_len(size) + size..]);
    }
    let values = &keys.values[..count];
    let wide = size - size % (4 * S::LANES);
    // SAFETY: the columns lie within `size`.
    unsafe {
        for col in (0..wide).step_by(4 * S::LANES) {
            add_values::<S, QUERIES, 4>(s, values, &weights, fades, col, states, ahead);
        }
        for col in (wide..size).step_by(S::LANES) {
            add_values::<S, QUERIES, 1>(s, values, &weights, fades, col, states, ahead);
        }
    }
}

/// Turns scores into weights, and returns the factor that brings the earlier sums to their level.
#[inline(always)]
fn weigh<S: Simd>(s: S, scores: &mut [f32; TILE_KEYS], running: &mut [f32]) -> f32 {
    let mut peak = s.splat(running[0]);
    for scores in scores.chunks_exact(lanes(s)) {
        peak = s.max(peak, s.load(scores));
    }
    let largest = s.largest(peak);
    let mut total = s.zero();
    for scores in scores.chunks_exact_mut(lanes(s)) {
        let weights = s.exp(s.sub(s.load(scores), s.splat(largest)));
        s.store(weights, scores);
        total = s.add(total, weights);
    }
    let fade = if largest == running[0] { 1.0 } else { s.largest(s.exp(s.splat(running[0] - largest))) };
    (running[0], running[1]) = (largest, running[1] * fade + s.sum(total));
    fade
}

#[inline(always)]
unsafe fn add_values<S: Simd, const QUERIES: usize, const VECTORS: usize>(
    s: S,
    values: &[*const u8],
    weights: &[[f32; TILE_KEYS]; QUERIES],
    fades: [f32; QUERIES],
    col: usize,
    states: &mut [f32],
    ahead: &mut Fetcher,
) {
    let stride = states.len() / QUERIES;
    let mut sums = [[s.zero(); VECTORS]; QUERIES];
    for (key, &row) in (0..TILE_KEYS).zip(values) {
        ahead.step();
        #[allow(clippy::needless_range_loop, reason = "it is the inner index")]
        for at in 0..VECTORS {
            // SAFETY: promised by the caller.
            let value = unsafe { load::<S, F16>(s, row, col + at * S::LANES) };
            for query in 0..QUERIES {
                sums[query][at] = s.fma(s.splat(weights[query][key]), value, sums[query][at]);
            }
        }
    }
    for query in 0..QUERIES {
        let state = &mut states[query * stride + col..][..VECTORS * S::LANES];
        for at in 0..VECTORS {
            let state = &mut state[at * S::LANES..];
            s.store(s.fma(s.load(state), s.splat(fades[query]), sums[query][at]), state);
        }
    }
}
