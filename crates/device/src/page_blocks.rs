//! The part of a row's sparse attention that a card leaves to the cores, because its pages lie in RAM.

use esker_quant::Format;

use crate::KvType;
use crate::reference::math::dot;

/// Values that share a scale in a quantised token.
const BLOCK_VALUES: usize = 32;

/// How a card keeps one KV head of one token: `CachedToken` of `attention_cache.cuh`.
///
/// In F16 it is K and then V. Otherwise their blocks' codes come in pieces of 16 bytes, the first piece of every block
/// before any second one, and the blocks' scales follow.
#[derive(Clone, Copy, Debug)]
pub struct CardToken {
    pub kv: KvType,
    pub head_size: usize,
}

impl CardToken {
    pub fn bytes(self) -> usize {
        self.kv.format().row_bytes(2 * self.head_size).next_multiple_of(16)
    }

    /// Of a quantised token: each block's codes, the code of zero, and its scale as the bytes of an F16.
    #[inline(always)]
    pub fn block(self, token: &[u8], block: usize) -> ([u8; BLOCK_VALUES], f32, [u8; 2]) {
        let (blocks, pieces) = (2 * self.head_size / BLOCK_VALUES, token.as_chunks::<16>().0);
        let mut codes = [0; BLOCK_VALUES];
        let (zero, all_pieces) = if self.kv == KvType::Int8 {
            codes.as_chunks_mut().0.copy_from_slice(&[pieces[block], pieces[blocks + block]]);
            (128.0, 2 * blocks)
        } else {
            codes
                .as_chunks_mut()
                .0
                .iter_mut()
                .zip(pieces[block])
                .for_each(|(pair, both)| *pair = [both & 15, both >> 4]);
            (8.0, blocks)
        };
        (codes, zero, token.as_chunks().0[8 * all_pieces + block])
    }

    /// K and then V.
    pub fn decode(self, token: &[u8]) -> Vec<f32> {
        if self.kv == KvType::F16 {
            return from_halves(token);
        }
        let blocks = (0..2 * self.head_size / BLOCK_VALUES).map(|block| self.block(token, block));
        let values = |(codes, zero, scale): ([u8; BLOCK_VALUES], f32, [u8; 2])| {
            let scale = from_halves(&scale)[0];
            codes.map(|code| (f32::from(code) - zero) * scale)
        };
        blocks.flat_map(values).collect()
    }
}

fn from_halves(bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / 2];
    esker_quant::decode(Format::F16, bytes, &mut values);
    values
}

/// Some of a row's chosen blocks, at least one.
pub struct PageBlocks<'a> {
    pub token: CardToken,
    pub kv_heads: usize,
    pub block_tokens: usize,
    pub count: usize,
    /// The tokens of one of them, by its number and a KV head.
    pub tokens: &'a (dyn Fn(usize, usize) -> &'a [u8] + Sync),
    /// H × d F16 values, in the order of the keys'.
    pub queries: &'a [u8],
    /// Of the scores.
    pub scale: f32,
}

impl PageBlocks<'_> {
    /// `Cores::attend`, in plain arithmetic.
    pub fn attend_plainly(&self, means: &mut [f32], log_weights: &mut [f32]) {
        let (size, group) = (self.token.head_size, log_weights.len() / self.kv_heads);
        let past = |kv_head| {
            let tokens = (0..self.count).flat_map(|block| (self.tokens)(block, kv_head).chunks(self.token.bytes()));
            Vec::from_iter(tokens.map(|token| self.token.decode(token)))
        };
        let (pasts, queries) = (Vec::from_iter((0..self.kv_heads).map(past)), from_halves(self.queries));
        for (head, (query, mean)) in queries.chunks(size).zip(means.chunks_mut(size)).enumerate() {
            let past = &pasts[head / group];
            let scores = Vec::from_iter(past.iter().map(|token| self.scale * dot(query, &token[..size])));
            let largest = scores.iter().copied().fold(f32::MIN, f32::max);
            log_weights[head] = largest + scores.iter().map(|score| (score - largest).exp()).sum::<f32>().ln();
            let weights = Vec::from_iter(scores.iter().map(|score| (score - log_weights[head]).exp()));
            for (at, mean) in mean.iter_mut().enumerate() {
                *mean = past.iter().zip(&weights).map(|(token, weight)| weight * token[size + at]).sum();
            }
        }
    }
}
