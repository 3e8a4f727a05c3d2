//! The memory that an attention layer needs. It follows from the shapes alone, so a plan knows it with no card at hand.

use esker_device::{Capacity, DECODE_ROWS, KvType, Result};
use esker_model::{Attention, Model};
use esker_plan::Arch;

use super::arguments::Scratch;
use super::shape::{PROMPT_TILE_ROWS, PageParts, Shape};
use super::{MOST_DECODE_SPLITS, MOST_PROMPT_SPLITS, MOST_SPLIT_WAVES, SCORED_ROWS};
use crate::compiler::KernelSpec;

/// What shapes attention, apart from the model and the card.
#[derive(Clone, Copy, Debug)]
pub struct CacheShape {
    pub kv: KvType,
    /// Tokens in the longest sequence.
    pub context: usize,
}

impl From<&Capacity> for CacheShape {
    fn from(&Capacity { kv, context, .. }: &Capacity) -> Self {
        Self { kv, context }
    }
}

#[derive(Clone, Copy)]
pub struct AttentionRoom {
    pub(super) shape: Shape,
    pub(super) sms: usize,
    /// The most blocks of the prompt kernel that count as running at once.
    pub(super) prompt_slots: usize,
    pub(super) decode_splits: usize,
    /// Scores of a row at the full context; 0 without an indexer.
    pub(super) longest_stride: usize,
}

impl AttentionRoom {
    /// Fails if the layer cannot run on a card.
    pub fn new(model: &Model, layer: &Attention, cache: CacheShape, arch: Arch, sms: usize) -> Result<Self> {
        let shape = Shape::new(model, layer, cache.kv, arch)?;
        let most_tiles = shape.index.map_or(usize::MAX, |it| it.visible_tokens().div_ceil(shape.sliced_tile_keys()));
        let splits = shape.decode_blocks_per_sm() * sms / shape.kv_heads;
        Ok(Self {
            shape,
            sms,
            prompt_slots: if shape.head_size == 256 { sms } else { 2 * sms },
            decode_splits: splits.clamp(1, most_tiles.min(MOST_DECODE_SPLITS)),
            longest_stride: shape.index.map_or(0, |index| index.score_stride(cache.context)),
        })
    }

    /// The kernels that `AttentionCore::new` needs.
    pub fn specs(&self) -> Vec<KernelSpec> {
        self.shape.recipes().map(|recipe| recipe.spec).collect()
    }

    pub fn page_bytes(&self) -> PageParts {
        self.shape.page_bytes()
    }

    /// The most tokens that a row reads.
    pub fn visible_tokens(&self) -> usize {
        self.shape.index.map_or(usize::MAX, |index| index.visible_tokens())
    }

    /// Of one KV head's tokens in a block that sparse attention chooses.
    pub fn block_bytes(&self) -> usize {
        self.shape.index.map_or(0, |index| index.block_tokens * self.shape.token().bytes())
    }

    /// Of a row in `MixerIo::chosen`.
    pub fn chosen_bytes(&self) -> usize {
        self.shape.index.map_or(0, |index| index.blocks_kept * size_of::<u32>())
    }

    /// Layers may share this scratch.
    pub fn decode_bytes(&self) -> usize {
        self.decode(DECODE_ROWS).bytes(&self.shape)
    }

    /// Enough for any prompt of up to `rows` rows.
    pub fn prompt_bytes(&self, rows: usize) -> usize {
        self.prompt(rows).bytes(&self.shape)
    }

    pub(super) fn decode(&self, rows: usize) -> Scratch {
        let partials_each = self.decode_splits + usize::from(self.shape.index.is_some());
        let (partials, places) = (rows * self.shape.heads * partials_each, rows * self.shape.seen_blocks());
        Scratch { rows, partials, scores: rows * self.longest_stride, places }
    }

    pub(super) fn prompt(&self, rows: usize) -> Scratch {
        let split_rows = MOST_SPLIT_WAVES * self.prompt_slots * PROMPT_TILE_ROWS;
        let partials = split_rows.min(rows * self.shape.heads * MOST_PROMPT_SPLITS);
        Scratch { rows, partials, scores: rows.min(SCORED_ROWS) * self.longest_stride, places: 0 }
    }
}
