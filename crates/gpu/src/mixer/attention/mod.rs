//! Attention over the paged cache, dense and sparse.
//!
//! | | Kernels |
//! |---|---|
//! | Dense decode step | `decode`, `merge` |
//! | Dense prompt | `store`, `prompt`, and `merge` if it pays to split the keys |
//! | Sparse decode step | `store`, `scores`, `select`, `fetch` if pages lie in RAM, `sparse`, `merge` |
//! | Sparse prompt | As a dense one while tokens see all before them, then `scores`, `select`, `sparse` |

mod arguments;
mod room;
mod shape;

use std::f64::consts::TAU;

use arguments::Arguments;
use bytemuck::Zeroable;
use esker_device::{DECODE_ROWS, Result};
use esker_model::{Attention, Model};
pub use room::{AttentionRoom, CacheShape};
pub use shape::PageParts;
use shape::{DECODE_MERGE_LANES, IndexShape, PROMPT_TILE_ROWS, SCORE_GROUP_ROWS, SCORE_TILE_BLOCKS, Shape};

use super::{Launcher, MixerIo, RamWiring};
use crate::compiler::Kernels;
use crate::desks::{DeskWiring, SparseLayer};
use crate::driver::Stream;

/// What the merge loads in one trip to memory.
const MOST_DECODE_SPLITS: usize = 8 * DECODE_MERGE_LANES;
const MOST_PROMPT_SPLITS: usize = 32;
/// A prompt is split into at most this many blocks for each that the card runs at once. It bounds the scratch.
const MOST_SPLIT_WAVES: usize = 2;
/// A block's queries, its partial sums and their merging move as many bytes as the K and V of this many tokens:
/// 2 + 4 + 4 bytes a value for each of its rows, against 2 + 2.
const BLOCK_COST_KEYS: usize = PROMPT_TILE_ROWS * 10 / 4;
/// A prompt's scratch holds the scores of this many rows at the full context, and of more at a shorter one.
const SCORED_ROWS: usize = 128;

/// One attention layer on a card.
pub struct AttentionCore {
    shape: Shape,
    room: AttentionRoom,
    store: Launcher,
    prompt: Launcher,
    prompt_merge: Launcher,
    sliced: Launcher,
    decode_merge: Launcher,
    selection: Option<Selection>,
    /// Blocks of `prompt` that the card runs at once.
    prompt_slots: usize,
    decode_splits: usize,
    /// With the fields that are the same in every call.
    arguments: Arguments,
}

/// The kernels that choose a row's blocks, and bring them to the card.
struct Selection {
    index: IndexShape,
    scores: Launcher,
    select: Launcher,
    fetch: Launcher,
    /// Blocks of `scores` that the card runs at once.
    score_slots: usize,
}

impl AttentionCore {
    /// `AttentionConstants` of `attention.cuh`, to upload at a multiple of 16.
    pub fn constants(model: &Model, layer: &Attention) -> Vec<f32> {
        let mut constants = Vec::new();
        for (&frequency, &component) in model.rope.frequencies.iter().zip(&model.rope.components) {
            let turns = f64::from(frequency) / TAU;
            constants.extend([turns as f32, (turns - f64::from(turns as f32)) as f32, f32::from(component), 0.0]);
        }
        for gains in [&layer.q_norm, &layer.k_norm] {
            constants.extend(gains.clone().unwrap_or_else(|| vec![1.0; layer.head_size]));
        }
        constants.extend(layer.indexer.iter().flat_map(|indexer| indexer.q_norm.iter().chain(&indexer.k_norm)));
        constants
    }

    /// `constants` is their address, and `offsets` are the starts of this layer's parts of a page.
    pub fn new(kernels: &Kernels, room: AttentionRoom, constants: u64, offsets: PageParts) -> Result<Self> {
        let AttentionRoom { shape, sms, .. } = room;
        let selection = |(index, [scores, select, fetch]): (IndexShape, [super::Recipe; 3])| {
            let (scores, select, fetch) = (scores.load(kernels)?, select.load(kernels)?, fetch.load(kernels)?);
            Ok(Selection { index, score_slots: scores.resident_blocks(sms)?, scores, select, fetch })
        };
        let (prompt, sliced) = (shape.prompt().load(kernels)?, shape.sliced().load(kernels)?);
        let (page_offset, index_offset) = (offsets.body as u64, offsets.index as u64);
        let (epsilon, scale) = (shape.epsilon, shape.scale * std::f32::consts::LOG2_E);
        Ok(Self {
            shape,
            room,
            store: shape.store().load(kernels)?,
            prompt_merge: shape.prompt_merge().load(kernels)?,
            decode_merge: shape.decode_merge().load(kernels)?,
            selection: shape.index.zip(shape.indexer()).map(selection).transpose()?,
            prompt_slots: prompt.resident_blocks(sms)?.min(room.prompt_slots),
            decode_splits: (sliced.resident_blocks(sms)? / shape.kv_heads).clamp(1, room.decode_splits),
            prompt,
            sliced,
            arguments: Arguments { constants, page_offset, index_offset, epsilon, scale, ..Zeroable::zeroed() },
        })
    }

    pub fn sparse_layer(&self) -> Option<SparseLayer> {
        let (Shape { heads, kv_heads, scale, .. }, token) = (self.shape, self.shape.token());
        let IndexShape { block_tokens, blocks_kept, .. } = self.shape.index?;
        let page_offset = self.arguments.page_offset as usize;
        Some(SparseLayer { token, heads, kv_heads, block_tokens, blocks_kept, scale, page_offset })
    }

    pub fn decode(&self, stream: &Stream, io: &MixerIo) -> Result<()> {
        assert!((1..=DECODE_ROWS).contains(&io.count), "a decode step of {} rows", io.count);
        let bound = self.arguments.bind(&self.shape, io, self.room.decode(io.count));
        let RamWiring { block_cache, handshake, desks: DeskWiring { desks, desk_bytes, layer } } = io.ram;
        let (bound, splits) = (Arguments { block_cache, handshake, ..bound }, self.decode_splits as u32);
        let partials_each = splits + u32::from(desks != 0);
        let mut arguments = Arguments { splits, partials_each, decoding: 1, desks, desk_bytes, layer, ..bound };
        if let Some(selection) = &self.selection {
            arguments.score_stride = self.room.longest_stride as u32;
            self.store(stream, &arguments)?;
            selection.choose(stream, io.count, &arguments)?;
            if block_cache != 0 {
                let shares = self.shape.seen_blocks().div_ceil(selection.fetch.threads / 32) + usize::from(desks != 0);
                selection.fetch.launch(stream, [io.count, shares, 1], true, &arguments)?;
            }
        }
        let grid = [io.count, self.decode_splits, self.shape.kv_heads];
        self.sliced.launch(stream, grid, true, &arguments)?;
        self.merge(stream, &self.decode_merge, DECODE_MERGE_LANES, &arguments)
    }

    /// `start` is the first row's index.
    pub fn prompt(&self, stream: &Stream, io: &MixerIo, start: usize) -> Result<()> {
        let scratch = self.room.prompt(io.count);
        let arguments = Arguments { splits: 1, partials_each: 1, ..self.arguments.bind(&self.shape, io, scratch) };
        self.store(stream, &arguments)?;
        let dense_rows =
            self.shape.index.map_or(io.count, |it| it.visible_tokens().saturating_sub(start).min(io.count));
        if dense_rows > 0 {
            self.attend_densely(stream, arguments.part(&self.shape, 0, dense_rows), start)?;
        }
        let Some(selection) = self.selection.as_ref().filter(|_| dense_rows < io.count) else { return Ok(()) };
        let score_stride = selection.index.score_stride(start + io.count);
        assert!(score_stride <= self.room.longest_stride, "a sequence is longer than the context");
        let (arguments, batch) =
            (Arguments { score_stride: score_stride as u32, ..arguments }, scratch.scores / score_stride);
        for first in (dense_rows..io.count).step_by(batch) {
            let count = batch.min(io.count - first);
            selection.choose(stream, count.div_ceil(SCORE_GROUP_ROWS), &arguments.part(&self.shape, first, count))?;
        }
        let count = io.count - dense_rows;
        self.sliced.launch(
            stream,
            [count, 1, self.shape.kv_heads],
            false,
            &arguments.part(&self.shape, dense_rows, count),
        )
    }

    /// Fills the pages for rows of any runs, and attends to nothing.
    pub fn store_only(&self, stream: &Stream, io: &MixerIo, decoding: bool) -> Result<()> {
        let scratch = if decoding { self.room.decode(io.count) } else { self.room.prompt(io.count) };
        self.store(stream, &Arguments { decoding: decoding.into(), ..self.arguments.bind(&self.shape, io, scratch) })
    }

    fn store(&self, stream: &Stream, arguments: &Arguments) -> Result<()> {
        let grid = [arguments.count as usize, self.shape.stored_heads().div_ceil(self.store.threads / 32), 1];
        self.store.launch(stream, grid, arguments.decoding != 0, arguments)
    }

    fn attend_densely(&self, stream: &Stream, arguments: Arguments, start: usize) -> Result<()> {
        let (rows, kv_heads) = (arguments.count as usize, self.shape.kv_heads);
        let tiles = self.prompt_tiles(rows);
        let splits = prompt_splits(tiles * kv_heads, self.prompt_slots, start + rows.div_ceil(2), start + rows);
        let arguments = Arguments { splits: splits as u32, partials_each: splits as u32, ..arguments };
        self.prompt.launch(stream, [kv_heads * splits, tiles, 1], false, &arguments)?;
        if splits == 1 { Ok(()) } else { self.merge(stream, &self.prompt_merge, 1, &arguments) }
    }

    fn merge(&self, stream: &Stream, merge: &Launcher, lanes: usize, arguments: &Arguments) -> Result<()> {
        let pieces = (self.shape.heads * self.shape.head_size / 4 * lanes).div_ceil(merge.threads);
        merge.launch(stream, [arguments.count as usize, pieces, 1], arguments.decoding != 0, arguments)
    }

    fn prompt_tiles(&self, rows: usize) -> usize {
        (rows * self.shape.heads / self.shape.kv_heads).div_ceil(PROMPT_TILE_ROWS)
    }
}

impl Selection {
    /// Lists the chosen blocks of the rows, which `scores` takes in this many groups.
    fn choose(&self, stream: &Stream, groups: usize, arguments: &Arguments) -> Result<()> {
        let decoding = arguments.decoding != 0;
        // In a decode step one run may have all the rows.
        let slots = if decoding { self.score_slots } else { self.score_slots / groups };
        let shares = slots.clamp(1, (arguments.score_stride as usize).div_ceil(SCORE_TILE_BLOCKS));
        self.scores.launch(stream, [shares, groups, 1], decoding, arguments)?;
        self.select.launch(stream, [arguments.count as usize, 1, 1], decoding, arguments)
    }
}

/// Into how many splits to cut the keys of `blocks` blocks, of which the card runs `slots` at once. The card is done
/// when it has run all its waves, and no sooner than its longest block. Time is counted in keys.
fn prompt_splits(blocks: usize, slots: usize, mean_keys: usize, most_keys: usize) -> usize {
    let time = |&splits: &usize| {
        let block = |keys: usize| keys.div_ceil(splits) + if splits > 1 { BLOCK_COST_KEYS } else { 0 };
        ((blocks * splits).div_ceil(slots) * block(mean_keys)).max(block(most_keys))
    };
    (1..=(MOST_SPLIT_WAVES * slots / blocks).min(MOST_PROMPT_SPLITS)).min_by_key(time).unwrap_or(1)
}

#[cfg(test)]
mod tests {
    use super::prompt_splits;

    #[test]
    fn keys_are_split_only_where_blocks_are_few_and_long() {
        // Qwen3.6 on 132 SMs: 128 rows on 16,384 tokens, 128 rows alone, and 4,096 rows.
        assert_eq!(prompt_splits(16, 132, 16_448, 16_512), 8);
        assert_eq!(prompt_splits(16, 132, 64, 128), 1);
        assert_eq!(prompt_splits(512, 132, 18_432, 20_480), 1);
    }
}
