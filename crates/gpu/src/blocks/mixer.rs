//! An attention or delta-net block: a projection, the mixer's core, and a projection back.

mod keys;

use std::ops::Range;

use esker_device::{Result, Run};
use esker_model::{DeltaNet, Mixer, Model};
use esker_plan::pool::ALIGN;

use super::Reader;
use crate::catalog::{Catalog, Constant, Hardware, Queue};
use crate::compiler::{KernelSpec, Kernels};
use crate::mixer::{AttentionCore, AttentionRoom, CacheShape, DeltaCore, MixerIo, PageParts, RamWiring};
use crate::products::{Projection, Source};
use crate::rows::CardRow;
use crate::scratch::{Extent, Pass, Rows, Scratch};
use crate::sequences::{SequenceBytes, Sequences};

pub enum Core {
    Attention(Box<AttentionCore>),
    DeltaNet(Box<DeltaCore>),
}

/// What sizes a core's scratch.
enum Room {
    Attention(AttentionRoom),
    DeltaNet(Box<DeltaNet>),
}

pub struct MixerBlock {
    room: Room,
    reader: Reader,
    input: Projection,
    output: Projection,
    mixed_width: usize,
    constants: Constant,
    /// Of the layers before. This one's parts of a page or of a state follow theirs.
    before: SequenceBytes,
}

impl MixerBlock {
    /// Adds the layer's needs to `sequence`.
    pub fn new(
        catalog: &mut Catalog,
        model: &Model,
        reader: Reader,
        mixer: &Mixer,
        cache: CacheShape,
        sequence: &mut SequenceBytes,
    ) -> Result<Self> {
        let Hardware { arch, sms, .. } = catalog.hardware;
        let (inputs, output, (constants, zero_bytes), room, bytes) = match mixer {
            Mixer::Attention(layer) => {
                let indexer = layer.indexer.iter().flat_map(|indexer| [&indexer.q_proj, &indexer.k_proj]);
                let inputs = [&layer.q, &layer.k, &layer.v].into_iter().chain(indexer).collect();
                let constants = AttentionCore::constants(model, layer);
                let room = AttentionRoom::new(model, layer, cache, arch, sms)?;
                let (PageParts { body, index }, visible_tokens) = (room.page_bytes(), room.visible_tokens());
                let block = room.block_bytes();
                let bytes = SequenceBytes { body, index, state: 0, widest_layer: body, block, visible_tokens };
                (inputs, &layer.output, (constants, 0), Room::Attention(room), bytes)
            }
            Mixer::DeltaNet(layer) => {
                let inputs = vec![&layer.qkv, &layer.gate, &layer.beta, &layer.alpha];
                let constants = DeltaCore::constants(layer);
                let bytes = SequenceBytes { state: DeltaCore::state_bytes(layer), ..SequenceBytes::default() };
                (inputs, &layer.output, constants, Room::DeltaNet(layer.clone()), bytes)
            }
        };
        Ok(Self {
            room,
            input: Projection::new(catalog, reader.source, &inputs)?,
            output: Projection::new(catalog, Source::Plain, &[output])?,
            mixed_width: output.cols,
            constants: catalog.values_and_zeros(&constants, zero_bytes),
            before: std::mem::replace(sequence, sequence.and(bytes)),
            reader,
        })
    }

    /// The kernels that `core` needs.
    pub fn specs(&self, arch: crate::Arch) -> Result<Vec<KernelSpec>> {
        match &self.room {
            Room::Attention(room) => Ok(room.specs()),
            Room::DeltaNet(layer) => DeltaCore::specs(layer, arch),
        }
    }

    pub fn core(&self, model: &Model, kernels: &Kernels, constants: u64) -> Result<Core> {
        let (constants, SequenceBytes { body, index, state, .. }) = (self.constants.address(constants), self.before);
        Ok(match &self.room {
            Room::Attention(room) => {
                Core::Attention(AttentionCore::new(kernels, *room, constants, PageParts { body, index })?.into())
            }
            Room::DeltaNet(layer) => Core::DeltaNet(DeltaCore::new(kernels, model, layer, constants, state)?.into()),
        })
    }

    fn body_part(&self) -> Range<usize> {
        let bytes = if let Room::Attention(room) = &self.room { room.page_bytes().body } else { 0 };
        self.before.body..self.before.body + bytes
    }

    fn chosen_bytes(&self) -> usize {
        if let Room::Attention(room) = &self.room { room.chosen_bytes() } else { 0 }
    }

    pub fn scratch(&self, extent: Extent, decoding: bool) -> Scratch<usize> {
        let chunk = extent.chunk;
        let (core_bytes, kept) = match (&self.room, decoding) {
            (Room::Attention(room), true) => (0, room.decode_bytes()),
            (Room::Attention(room), false) => (room.prompt_bytes(chunk), 0),
            (Room::DeltaNet(_), true) => (0, 0),
            (Room::DeltaNet(layer), false) => (DeltaCore::prompt_scratch_bytes(layer, chunk), 0),
        };
        let (projected, mixed) = (self.projected_bytes(chunk), Rows::bytes(chunk, self.mixed_width) + core_bytes);
        let own = Scratch {
            first: if decoding { projected } else { projected + mixed },
            second: if decoding { mixed } else { 0 },
            attention: kept,
            blocks: extent.span * self.chosen_bytes(),
            ..Scratch::default()
        };
        own.or(self.reader.scratch(extent)).or(self.input.scratch(chunk)).or(self.output.scratch(chunk))
    }

    fn projected_bytes(&self, rows: usize) -> usize {
        Rows::bytes(rows, self.input.outputs()).next_multiple_of(ALIGN)
    }

    /// Where the core's results go, and its scratch in a prompt.
    fn after_projected(&self, pass: &Pass) -> u64 {
        if pass.decoding { pass.scratch.second } else { pass.scratch.first + self.projected_bytes(pass.rows) as u64 }
    }

    /// `row_table` describes all of the step's rows, and `runs` its sequences. A prompt's passes come in order.
    pub fn run(
        &self,
        queue: &Queue,
        core: &Core,
        pass: &Pass,
        (row_table, ram): (u64, RamWiring),
        runs: &[Run],
        sequences: &Sequences,
    ) -> Result<()> {
        let projected = Rows::new(pass.scratch.first, self.input.outputs());
        let mixed = Rows::new(self.after_projected(pass), self.mixed_width);
        let io = |first: usize, count, scratch| MixerIo {
            rows: CardRow::address(row_table, first),
            count,
            projected: projected.skip_rows(first - pass.first).address,
            stride: projected.stride,
            out: mixed.skip_rows(first - pass.first).address,
            chosen: pass.scratch.blocks + (first * self.chosen_bytes()) as u64,
            scratch,
            ram,
        };
        self.reader.read(queue, pass)?;
        self.input.run(queue, pass, self.reader.input(pass), projected)?;
        if pass.decoding {
            let io = io(0, pass.rows, pass.scratch.attention);
            match core {
                Core::Attention(core) => core.decode(&queue.stream, &io)?,
                Core::DeltaNet(core) => core.decode(&queue.stream, &io)?,
            }
        } else {
            if pass.first == 0 {
                sequences.fetch_staged(&queue.stream, self.body_part())?;
            }
            for (rows, start) in pass.pieces(runs) {
                let io = io(rows.start, rows.len(), mixed.skip_rows(pass.rows).address);
                match core {
                    Core::Attention(core) => core.prompt(&queue.stream, &io, start)?,
                    Core::DeltaNet(core) => core.prompt(&queue.stream, &io)?,
                }
            }
            if runs.last().is_some_and(|run| run.rows.end == pass.first + pass.rows) {
                sequences.return_staged(&queue.stream, self.body_part())?;
            }
        }
        self.output.run(queue, pass, mixed, self.reader.sink(pass))
    }
}
