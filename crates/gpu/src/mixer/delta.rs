//! The gated delta net: one kernel for a decode step, one for its commit, two for a prompt. `delta.cuh` has the layouts.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use esker_device::{DECODE_ROWS, Result, Run};
use esker_model::{DeltaNet, GateFunction, Model};
use esker_plan::Arch;

use super::{ALIGNMENT, Launcher, MixerIo, Recipe, padded_bytes, require};
use crate::compiler::{KernelSpec, Kernels};
use crate::driver::{Launch, Stream};

/// `CHUNK_TOKENS` of `delta_chunk.cuh`.
const CHUNK_TOKENS: usize = 32;

/// `DeltaArguments` of `delta.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Arguments {
    rows: u64,
    projected: u64,
    out: u64,
    scratch: u64,
    constants: u64,
    journal: u64,
    state_offset: u64,
    count: u32,
    stride: u32,
    epsilon: f32,
    padding: u32,
}

/// `MOST_LAYERS` of `delta_commit.cu`.
const COMMIT_LAYERS: usize = 48;

/// `CommitArguments` of `delta_commit.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct CommitArguments {
    layers: [[u64; 2]; COMMIT_LAYERS],
    count: u32,
    is_fresh: u32,
}

/// One delta-net layer on a card.
pub struct DeltaCore {
    decode: Launcher,
    prepare: Launcher,
    scan: Launcher,
    commit: Launcher,
    /// The layer's bytes of a state.
    pub state_part: Range<usize>,
    head_size: usize,
    key_heads: usize,
    value_heads: usize,
    /// With the fields that are the same in every call.
    arguments: Arguments,
}

impl DeltaCore {
    /// The kernels that `new` needs, or why the layer cannot run on a card.
    pub fn specs(layer: &DeltaNet, arch: Arch) -> Result<Vec<KernelSpec>> {
        Ok(recipes(layer, arch)?.map(|recipe| recipe.spec).into())
    }

    /// `DeltaConstants` of `delta.cuh`, to upload at a multiple of 16, and the bytes of zeros that follow for the
    /// layer's journal.
    pub fn constants(layer: &DeltaNet) -> (Vec<f32>, usize) {
        let by_tap = (0..layer.taps).flat_map(|tap| layer.conv.iter().skip(tap).step_by(layer.taps));
        let values: Vec<f32> = by_tap.chain(&layer.norm).chain(&layer.a).chain(&layer.dt_bias).copied().collect();
        let bytes = journal_offset(layer) + DECODE_ROWS * layer.value_heads * note_bytes(layer.head_size);
        let zeros = bytes - size_of_val(&values[..]);
        (values, zeros)
    }

    /// This layer's part of a sequence's state.
    pub fn state_bytes(layer: &DeltaNet) -> usize {
        let head_values = layer.head_size * (layer.head_size + 3 * (layer.taps - 1));
        layer.value_heads * head_values * size_of::<f32>()
    }

    /// `constants` is their address, and `state_offset` the start of this layer's part of a state, in bytes.
    pub fn new(
        kernels: &Kernels,
        model: &Model,
        layer: &DeltaNet,
        constants: u64,
        state_offset: usize,
    ) -> Result<Self> {
        let [decode, prepare, scan, commit] = recipes(layer, kernels.arch())?.map(|recipe| recipe.load(kernels));
        let (state_part, journal) =
            (state_offset..state_offset + Self::state_bytes(layer), constants + journal_offset(layer) as u64);
        let (state_offset, epsilon) = (state_offset as u64, model.epsilon);
        Ok(Self {
            decode: decode?,
            prepare: prepare?,
            scan: scan?,
            commit: commit?,
            state_part,
            head_size: layer.head_size,
            key_heads: layer.key_heads,
            value_heads: layer.value_heads,
            arguments: Arguments { constants, journal, state_offset, epsilon, ..Zeroable::zeroed() },
        })
    }

    pub fn prompt_scratch_bytes(layer: &DeltaNet, rows: usize) -> usize {
        (rows.div_ceil(CHUNK_TOKENS) * chunk_bytes(layer)).next_multiple_of(ALIGNMENT)
    }

    /// Needs no scratch.
    pub fn decode(&self, stream: &Stream, io: &MixerIo) -> Result<()> {
        assert!((1..=DECODE_ROWS).contains(&io.count), "a decode step of {} rows", io.count);
        let shared_bytes = (self.decode.shared_bytes / DECODE_ROWS * io.count) as u32;
        let launch = Launch { shared_bytes, ..self.decode.shape([self.value_heads, io.count, 1], true) };
        stream.launch(&self.decode.kernel, launch, &self.arguments(io))
    }

    pub fn prompt(&self, stream: &Stream, io: &MixerIo) -> Result<()> {
        let arguments = self.arguments(io);
        self.prepare.launch(stream, [io.count.div_ceil(CHUNK_TOKENS), self.key_heads, 1], false, &arguments)?;
        self.scan.launch(stream, [self.value_heads, 1, 1], false, &arguments)
    }

    /// Advances the `state` of a tentative `run` by its first `kept` rows. Layers of one shape share a launch.
    pub fn commit<'a>(
        stream: &Stream,
        cores: impl Iterator<Item = &'a Self>,
        run: &Run,
        state: u64,
        kept: usize,
    ) -> Result<()> {
        let shape = |core: &Self| (core.value_heads, core.head_size, core.state_part.len());
        let mut arguments =
            CommitArguments { count: kept as u32, is_fresh: (run.start == 0).into(), ..Zeroable::zeroed() };
        let (mut cores, mut layers) = (cores.peekable(), 0);
        while let Some(core) = cores.next() {
            let notes =
                core.arguments.journal + (run.rows.start * core.value_heads * note_bytes(core.head_size)) as u64;
            arguments.layers[layers] = [state + core.arguments.state_offset, notes];
            layers += 1;
            if layers == COMMIT_LAYERS || cores.peek().is_none_or(|next| shape(next) != shape(core)) {
                core.commit.launch(stream, [core.value_heads, std::mem::take(&mut layers), 1], false, &arguments)?;
            }
        }
        Ok(())
    }

    fn arguments(&self, io: &MixerIo) -> Arguments {
        let &MixerIo { rows, count, projected, stride, out, scratch, .. } = io;
        Arguments { rows, projected, out, scratch, count: count as u32, stride: stride as u32, ..self.arguments }
    }
}

const DECAYS_BYTES: usize = 2 * CHUNK_TOKENS * size_of::<f32>();

/// The size of `Chunk` in `delta_chunk.cuh`.
fn chunk_bytes(layer: &DeltaNet) -> usize {
    let token_values =
        (2 * layer.key_heads + layer.value_heads) * layer.head_size + 2 * layer.value_heads * CHUNK_TOKENS;
    CHUNK_TOKENS * token_values * size_of::<u16>() + layer.value_heads * DECAYS_BYTES
}

fn journal_offset(layer: &DeltaNet) -> usize {
    ((layer.conv.len() + layer.head_size + 2 * layer.value_heads) * size_of::<f32>()).next_multiple_of(ALIGNMENT)
}

/// The size of `Note` in `delta.cuh`.
fn note_bytes(head_size: usize) -> usize {
    (5 * head_size + 4) * size_of::<f32>()
}

/// Decode, prepare, scan and commit.
fn recipes(layer: &DeltaNet, arch: Arch) -> Result<[Recipe; 4]> {
    let &DeltaNet { key_heads, value_heads, head_size: size, taps, .. } = layer;
    require(matches!(size, 64 | 128), format_args!("delta-net heads of size {size}"), "64 or 128")?;
    require((2..=8).contains(&taps), format_args!("a convolution of {taps} taps"), "2 to 8")?;
    let heads = format_args!("{value_heads} value heads for {key_heads} key heads");
    require(value_heads.is_multiple_of(key_heads), heads, "as many for each key head")?;
    let spec = |file, entry| {
        KernelSpec::new(file, entry)
            .define("KEY_HEADS", key_heads)
            .define("VALUE_HEADS", value_heads)
            .define("HEAD_SIZE", size)
            .define("TAPS", taps)
            .define("SIGMOID_GATE", u8::from(layer.gate_function == GateFunction::Sigmoid))
            .define("STATE_BYTES", DeltaCore::state_bytes(layer))
            .define("CHUNK_BYTES", chunk_bytes(layer))
            .define("NOTE_BYTES", note_bytes(size))
    };
    let float_rows = |rows: usize, cols: usize| rows * (cols + 4) * size_of::<f32>();
    let products_bytes = padded_bytes(2 * CHUNK_TOKENS, size) + float_rows(2 * CHUNK_TOKENS, CHUNK_TOKENS);
    let stages = if arch.copies_in_background() { 2 } else { 1 };
    let stage_bytes =
        padded_bytes(3 * CHUNK_TOKENS, size) + padded_bytes(2 * CHUNK_TOKENS, CHUNK_TOKENS) + DECAYS_BYTES;
    let scan = spec("delta_scan.cu", "delta_scan").define("STAGES", stages);
    Ok([
        Recipe::new(spec("delta_decode.cu", "delta_decode"), 4 * size, float_rows(DECODE_ROWS, 4 * size)),
        Recipe::new(spec("delta_prepare.cu", "delta_prepare"), 256, products_bytes),
        Recipe::new(scan, 2 * size, stages * stage_bytes + float_rows(CHUNK_TOKENS, size)),
        Recipe::new(spec("delta_commit.cu", "delta_commit"), 4 * size, 0),
    ])
}
