//! The memory that a model's layers take on a card, known without opening one. `Gpu::open` uses the same sums.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

use esker_device::{Capacity, DECODE_ROWS, PAGE_TOKENS, Result};
use esker_model::Model;
use esker_plan::pool::LayerExperts;
use esker_plan::{Arch, SequenceRoom, Sizes};

use super::decode::most_recordings;
use super::open::LINK_SHARE_BYTES;
use crate::blocks::Blocks;
use crate::catalog::{Catalog, Hardware};
use crate::experts::{Store, shapes};
use crate::scratch::{Extent, Scratch};
use crate::sequences::SequenceBytes;

/// The driver hands out memory in pages of this size.
const CARD_PAGE_BYTES: usize = 2 << 20;

/// What the driver may still take after the pool: for each graph, and for pinned RAM's page tables.
const GRAPH_BYTES: usize = 2 << 20;
const PINNED_BYTES_PER_TABLE_BYTE: usize = 512;

const DECODE_EXTENT: Extent = Extent { span: DECODE_ROWS, chunk: DECODE_ROWS };

/// What is left to the driver when the pool is sized. It is the same however much is pinned.
pub(super) fn driver_reserve(shapes: &[LayerExperts], has_ngram: bool) -> usize {
    Store::bytes(shapes) / PINNED_BYTES_PER_TABLE_BYTE + most_recordings(has_ngram) * GRAPH_BYTES + 4 * CARD_PAGE_BYTES
}

/// The buffers of decode steps, which never move.
pub(super) struct Work {
    pub decode: Scratch<usize>,
    pub head: Scratch<usize>,
    pub logit_bytes: usize,
    layers: usize,
}

impl Work {
    pub fn new(blocks: &Blocks, model: &Model) -> Self {
        Self {
            decode: blocks.scratch(DECODE_EXTENT, true),
            head: blocks.head.as_ref().map_or_else(Scratch::default, |head| head.scratch()),
            logit_bytes: if blocks.head.is_some() { 4 * DECODE_ROWS * model.vocabulary() } else { 0 },
            layers: blocks.layers.len(),
        }
    }

    pub fn bytes(&self) -> usize {
        self.decode.bytes() + self.head.bytes() + self.logit_bytes + self.layers * LINK_SHARE_BYTES
    }
}

/// One layer as if it had a card to itself. The last one has the output head too.
struct Alone {
    blocks: Blocks,
    constant_bytes: usize,
    work: Work,
    /// A bit that it shares with the layers whose scratch is the same. Past 64 kinds, others share it too.
    kind: u64,
}

/// A model on cards of one kind.
pub struct Footprint {
    layers: Vec<Alone>,
    shapes: Vec<LayerExperts>,
    capacity: Capacity,
    resident_tokens: Option<usize>,
    /// By kinds of layer, span and chunk. A search asks for the same few many times.
    scratch_bytes: RefCell<BTreeMap<(u64, usize, usize), usize>>,
}

impl Footprint {
    /// `capacity` is for the whole model. Fails if the card's kernels cannot run it.
    pub fn new(
        model: &Model,
        capacity: &Capacity,
        resident_tokens: Option<usize>,
        arch: Arch,
        sms: usize,
    ) -> Result<Self> {
        let (mut catalog, mut kinds) = (Catalog::new(Hardware { arch, sms }), Vec::new());
        let alone = |layer| {
            let before = catalog.constant_bytes();
            let blocks = Blocks::new(&mut catalog, model, layer..layer + 1, capacity.into())?;
            let scratch = [DECODE_EXTENT, Extent { span: 8192, chunk: 4096 }].map(|it| blocks.scratch(it, false));
            let kind = kinds.iter().position(|known| *known == scratch).unwrap_or_else(|| {
                kinds.push(scratch);
                kinds.len() - 1
            });
            let (work, kind) = (Work::new(&blocks, model), 1 << (kind % 64));
            Ok(Alone { constant_bytes: catalog.constant_bytes() - before, work, kind, blocks })
        };
        let layers = (0..model.layers.len()).map(alone).collect::<Result<_>>()?;
        Ok(Self {
            layers,
            shapes: shapes(&model.layers),
            capacity: capacity.clone(),
            resident_tokens,
            scratch_bytes: RefCell::default(),
        })
    }

    fn room(&self, layers: Range<usize>, span: usize, resident_tokens: Option<usize>, bytes: usize) -> SequenceRoom {
        let each = self.layers[layers].iter().map(|layer| layer.blocks.sequence_bytes);
        let sizes = each.fold(SequenceBytes::default(), SequenceBytes::and);
        let capacity = Capacity { span, ..self.capacity.clone() };
        let budget = sizes.within(&capacity, resident_tokens, bytes);
        SequenceRoom {
            bytes: budget.bytes,
            state_bytes: sizes.least(&Capacity { pages: 0, ..capacity.clone() }, None).bytes,
            saved_state_bytes: capacity.states.saturating_sub(1) * sizes.state,
            token_bytes: (sizes.body + sizes.index) as f64 / PAGE_TOKENS as f64,
            resident_tokens: budget.frames * PAGE_TOKENS,
            ram_bytes: budget.pages_in_ram(&capacity) * sizes.body,
            block_cache_bytes: sizes.block_cache_bytes(&capacity, budget),
        }
    }
}

impl Sizes for Footprint {
    fn weight_bytes(&self, layers: Range<usize>) -> usize {
        self.layers[layers].iter().map(|layer| layer.constant_bytes).sum()
    }

    fn work_bytes(&self, layers: Range<usize>) -> usize {
        let own = &self.layers[layers];
        let decode = own.iter().map(|layer| layer.work.decode).fold(Scratch::default(), Scratch::or);
        own.last().map_or(0, |last| Work { decode, layers: own.len(), ..last.work }.bytes())
    }

    fn reserve_bytes(&self, layers: Range<usize>) -> usize {
        let has_ngram = self.layers[layers.clone()].iter().any(|layer| layer.blocks.has_ngram());
        driver_reserve(&self.shapes[layers], has_ngram)
    }

    fn sequences(&self, layers: Range<usize>, span: usize, bytes: usize) -> SequenceRoom {
        self.room(layers, span, self.resident_tokens, bytes)
    }

    fn sequences_keeping(&self, layers: Range<usize>, resident_tokens: usize) -> SequenceRoom {
        self.room(layers, 0, self.resident_tokens.or(Some(resident_tokens)), usize::MAX)
    }

    fn scratch_bytes(&self, layers: Range<usize>, span: usize, chunk: usize) -> usize {
        let kinds = self.layers[layers].iter().fold(0, |kinds, layer| kinds | layer.kind);
        *self.scratch_bytes.borrow_mut().entry((kinds, span, chunk)).or_insert_with(|| {
            let alike = self.layers.iter().filter(|layer| layer.kind & kinds != 0);
            let each = alike.map(|layer| layer.blocks.scratch(Extent { span, chunk }, false));
            each.fold(Scratch::default(), Scratch::or).bytes()
        })
    }
}
