//! Draws tokens on the card. The settings travel through mapped memory, so one graph serves them all.

use bytemuck::{Pod, Zeroable};
use esker_device::{DECODE_ROWS, Error, Step};

use crate::compiler::{KernelSpec, Kernels};
use crate::driver::{Context, DeviceBuffer, Kernel, Launch, PinnedBuffer, Stream};

// As in `sample.cuh` and `sample.cu`.
const GROUP_TOKENS: usize = 256;
const SLICE_TOKENS: usize = 2048;
const SLICE_THREADS: u32 = 256;
const TOKEN_THREADS: u32 = 1024;
const SUMMARY_BYTES: usize = 16;
const NOT_FINITE: u32 = u32::MAX;

/// `Draw` of `sample.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct CardDraw {
    seed: u64,
    temperature: f32,
    top_k: u32,
    top_p: f32,
    min_p: f32,
    is_masked: u32,
    padding: u32,
}

/// `Adjustment` of `sample.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct CardAdjustment {
    token: u32,
    repeat: f32,
    bias: f32,
}

/// `Parameters` of `sample.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Parameters {
    keys: u64,
    summaries: u64,
    fetched_draws: u64,
    fetched_starts: u64,
    draws: u64,
    slice_starts: u64,
    masks: u64,
    adjustments: u64,
    tokens: u64,
}

/// Has room for `DECODE_ROWS` draws, each of which may adjust every token.
pub struct Sampler {
    vocabulary: usize,
    fetch_draws: Kernel,
    sample_groups: Kernel,
    sample_token: Kernel,
    summaries: DeviceBuffer,
    /// `draws` and then `slice_starts`.
    fetched: DeviceBuffer,
    draws: PinnedBuffer,
    slice_starts: PinnedBuffer,
    masks: PinnedBuffer,
    adjustments: PinnedBuffer,
    tokens: PinnedBuffer,
}

impl Sampler {
    pub fn specs(vocabulary: usize) -> Vec<KernelSpec> {
        let spec = |entry| KernelSpec::new("sample.cu", entry).define("VOCABULARY", vocabulary);
        vec![spec("sample_groups"), spec("sample_token"), spec("fetch_draws")]
    }

    /// `kernels` must hold `specs(vocabulary)`.
    pub fn new(context: &Context, kernels: &Kernels, vocabulary: usize) -> Result<Self, Error> {
        let specs = Self::specs(vocabulary);
        let slots = vocabulary.div_ceil(GROUP_TOKENS).next_multiple_of(TOKEN_THREADS as usize);
        let start_bytes = 4 * (vocabulary.div_ceil(SLICE_TOKENS) + 1);
        let per_draw = |bytes| PinnedBuffer::new(context, DECODE_ROWS * bytes);
        Ok(Self {
            vocabulary,
            sample_groups: kernels.get(&specs[0]),
            sample_token: kernels.get(&specs[1]),
            fetch_draws: kernels.get(&specs[2]),
            fetched: DeviceBuffer::new(context, DECODE_ROWS * (size_of::<CardDraw>() + start_bytes))?,
            summaries: DeviceBuffer::new(context, DECODE_ROWS * slots * SUMMARY_BYTES)?,
            draws: per_draw(size_of::<CardDraw>())?,
            slice_starts: per_draw(start_bytes)?,
            masks: per_draw(4 * vocabulary.div_ceil(32))?,
            adjustments: per_draw(vocabulary * size_of::<CardAdjustment>())?,
            tokens: per_draw(4)?,
        })
    }

    /// Sets the step's draws out for the card, which must be done with the last ones. Makes no driver call.
    pub fn prepare(&mut self, step: &Step) {
        let (vocabulary, mask_words) = (self.vocabulary, self.vocabulary.div_ceil(32));
        let boundaries = vocabulary.div_ceil(SLICE_TOKENS) + 1;
        for (index, draw) in step.draws.iter().enumerate() {
            self.draws.as_mut_slice()[index] = CardDraw {
                seed: draw.seed,
                temperature: draw.temperature,
                top_k: if (draw.top_k as usize) < vocabulary { draw.top_k } else { 0 },
                top_p: draw.top_p,
                min_p: draw.min_p,
                is_masked: draw.mask.is_some().into(),
                padding: 0,
            };
            if let Some(set) = draw.mask {
                let mask = &step.masks[set * mask_words..][..mask_words];
                self.masks.as_mut_slice()[index * mask_words..][..mask_words].copy_from_slice(mask);
            }
            let (adjustments, first) = (&step.adjustments[draw.adjustments.clone()], index * vocabulary);
            for (to, from) in self.adjustments.as_mut_slice()[first..].iter_mut().zip(adjustments) {
                *to = CardAdjustment { token: from.token, repeat: from.repeat, bias: from.bias };
            }
            let starts = &mut self.slice_starts.as_mut_slice()[index * boundaries..][..boundaries];
            for (slice, start) in starts.iter_mut().enumerate() {
                let before = adjustments.partition_point(|it| (it.token as usize) < slice * SLICE_TOKENS);
                *start = (first + before) as u32;
            }
        }
    }

    /// Queues the draws from `logits`, one row of V values for each, which are overwritten.
    pub fn enqueue(&self, stream: &Stream, logits: u64, draws: usize) -> Result<(), Error> {
        if draws == 0 {
            return Ok(());
        }
        let parameters = Parameters {
            keys: logits,
            summaries: self.summaries.address(),
            fetched_draws: self.fetched.address(),
            fetched_starts: self.fetched.address() + self.draws.bytes() as u64,
            draws: self.draws.address(),
            slice_starts: self.slice_starts.address(),
            masks: self.masks.address(),
            adjustments: self.adjustments.address(),
            tokens: self.tokens.address(),
        };
        let launch = |grid, block| Launch { grid, block, shared_bytes: 0, dependent: true };
        let (slices, draws) = (self.vocabulary.div_ceil(SLICE_TOKENS) as u32, draws as u32);
        stream.launch(&self.fetch_draws, launch([draws, 1, 1], 128), &parameters)?;
        stream.launch(&self.sample_groups, launch([slices, draws, 1], SLICE_THREADS), &parameters)?;
        stream.launch(&self.sample_token, launch([draws, 1, 1], TOKEN_THREADS), &parameters)
    }

    /// Reads the tokens drawn, once the stream has finished.
    pub fn tokens(&self, tokens: &mut [u32]) -> Result<(), Error> {
        tokens.copy_from_slice(&self.tokens.as_slice()[..tokens.len()]);
        if tokens.contains(&NOT_FINITE) { Err(Error::NotFinite) } else { Ok(()) }
    }
}
