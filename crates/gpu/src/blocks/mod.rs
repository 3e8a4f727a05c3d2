//! A model's layers as sequences of launches.

mod core_rows;
mod dense;
mod draft;
mod experts;
mod head;
mod landing;
mod mixer;
mod ngram;
mod reader;
mod routing;
mod sketch;

use std::ops::Range;

pub use core_rows::CoreShare;
pub use dense::DenseBlock;
pub use draft::{DraftBlock, Joined, WEIGHED_SLICES};
use esker_device::Result;
use esker_model::{FeedForward, Model};
use esker_plan::guesses::DISTANCE;
pub use experts::{ExpertBlock, Wiring, expert_stacks};
pub use head::Head;
pub use landing::Landing;
pub use mixer::{Core, MixerBlock};
use ngram::NgramBlock;
use reader::Reader;
use sketch::Sketch;

use crate::catalog::Catalog;
use crate::compiler::{KernelSpec, Kernels};
use crate::mixer::CacheShape;
use crate::sampling::Sampler;
use crate::scratch::{Extent, Scratch};
use crate::sequences::SequenceBytes;

pub enum FeedForwardBlock {
    Dense(Box<DenseBlock>),
    Experts(Box<ExpertBlock>),
}

pub struct LayerBlocks {
    pub ngram: Option<NgramBlock>,
    pub mixer: MixerBlock,
    pub ffn: FeedForwardBlock,
}

pub struct Blocks {
    pub range: Range<usize>,
    pub layers: Vec<LayerBlocks>,
    pub head: Option<Head>,
    pub draft: Option<DraftBlock>,
    pub sequence_bytes: SequenceBytes,
    /// Kernels that are launched without the catalog.
    pub other_specs: Vec<KernelSpec>,
}

impl Blocks {
    pub fn new(catalog: &mut Catalog, model: &Model, range: Range<usize>, cache: CacheShape) -> Result<Self> {
        let (mut layers, mut sequence_bytes, mut other_specs) = (Vec::new(), SequenceBytes::default(), Vec::new());
        let trunk = &model.layers[..model.trunk_layers()];
        for (index, layer) in range.clone().zip(&model.layers[range.clone()]) {
            let ngram = layer
                .ngram
                .as_ref()
                .map(|ngram| NgramBlock::new(catalog, model, ngram, &mut sequence_bytes))
                .transpose()?;
            let reader = Reader::new(catalog, model, &layer.mixer_read)?;
            let mixer = MixerBlock::new(catalog, model, reader, &layer.mixer, cache, &mut sequence_bytes)?;
            other_specs.extend(mixer.specs(catalog.hardware.arch)?);
            let reader = Reader::new(catalog, model, &layer.ffn_read)?;
            let ffn = match &layer.ffn {
                FeedForward::Dense(glu) => FeedForwardBlock::Dense(DenseBlock::new(catalog, reader, glu)?.into()),
                FeedForward::Experts(experts) => FeedForwardBlock::Experts(
                    ExpertBlock::new(catalog, model, reader, experts, trunk.get(index + DISTANCE))?.into(),
                ),
            };
            layers.push(LayerBlocks { ngram, mixer, ffn });
        }
        let head = (range.end == model.layers.len()).then(|| Head::new(catalog, model)).transpose()?;
        let draft = head.as_ref().zip(model.draft.as_deref());
        let draft =
            draft.map(|(head, draft)| DraftBlock::new(catalog, model, draft, head, &mut sequence_bytes)).transpose()?;
        other_specs.extend(Sampler::specs(model.vocabulary()));
        Ok(Self { range, layers, head, draft, sequence_bytes, other_specs })
    }

    /// Each layer's mixer core, for constants that start at `constants`.
    pub fn cores(&self, model: &Model, kernels: &Kernels, constants: u64) -> Result<Vec<Core>> {
        self.layers.iter().map(|layer| layer.mixer.core(model, kernels, constants)).collect()
    }

    /// All but a draft layer, which comes last.
    pub fn trunk_layers(&self) -> usize {
        self.layers.len() - usize::from(self.draft.is_some())
    }

    pub fn has_ngram(&self) -> bool {
        self.layers.iter().any(|layer| layer.ngram.is_some())
    }

    pub fn scratch(&self, extent: Extent, decoding: bool) -> Scratch<usize> {
        let layer_scratch = |layer: &LayerBlocks| {
            let ngram = layer.ngram.as_ref().map_or_else(Scratch::default, |block| block.scratch(extent));
            layer.mixer.scratch(extent, decoding).or(ngram).or(match &layer.ffn {
                FeedForwardBlock::Dense(block) => block.scratch(extent),
                FeedForwardBlock::Experts(block) => block.scratch(extent, decoding),
            })
        };
        let draft = self.draft.as_ref().map_or_else(Scratch::default, |block| block.scratch(extent));
        self.layers.iter().map(layer_scratch).fold(draft, Scratch::or)
    }
}
