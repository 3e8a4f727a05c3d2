//! Runs a case's steps on a card, and judges them.

use esker_device::PAGE_TOKENS;
use esker_gpu::compiler::{Compiler, KernelSpec};
use esker_gpu::driver::{Context, DeviceBuffer, Stream};
use esker_gpu::mixer::{AttentionCore, AttentionRoom, CacheShape, DeltaCore, MixerIo, PageParts};
use esker_gpu::rows::CardRow;
use esker_model::{Attention, Mixer};

use super::case::Case;

/// Bytes of other layers before and after this one's, in each page and state.
const MARGIN: usize = 512;
/// Any F16 or F32 made of this byte is a NaN.
const GARBAGE: u8 = 0xff;

/// The next tokens of some sequences: each number, then how many.
#[derive(Clone, Debug)]
pub enum Step {
    Prompt(usize, usize),
    Decode(Vec<(usize, usize)>),
}

/// For each sequence and token, its output.
type Outputs = Vec<Vec<Vec<f32>>>;

enum Core {
    Attention(Box<AttentionCore>, AttentionRoom),
    Delta(DeltaCore),
}

fn room(case: &Case, layer: &Attention, arch: esker_gpu::Arch, sms: usize) -> esker_device::Result<AttentionRoom> {
    AttentionRoom::new(&case.model, layer, CacheShape { kv: case.kv, context: case.model.context }, arch, sms)
}

pub fn specs(case: &Case, arch: esker_gpu::Arch) -> esker_device::Result<Vec<KernelSpec>> {
    match case.mixer() {
        Mixer::Attention(layer) => Ok(room(case, layer, arch, 1)?.specs()),
        Mixer::DeltaNet(layer) => DeltaCore::specs(layer, arch),
    }
}

pub struct Bench<'a> {
    case: &'a Case,
    stream: Stream,
    core: Core,
    /// This layer's parts of a page, which lie side by side here, or of a state.
    layer_bytes: usize,
    output_width: usize,
    _constants: DeviceBuffer,
}

impl<'a> Bench<'a> {
    pub fn new(context: &Context, compiler: &Compiler, case: &'a Case) -> Self {
        let (model, stream) = (&case.model, Stream::new(context).unwrap());
        let specs = specs(case, compiler.target(context.card()).unwrap().arch).unwrap();
        let kernels = compiler.build(context, &specs, |_, _| {}).unwrap();
        let (core, layer_bytes, output_width, _constants) = match case.mixer() {
            Mixer::Attention(layer) => {
                let constants = upload(&stream, &AttentionCore::constants(model, layer));
                let room = room(case, layer, kernels.arch(), context.sms() as usize).unwrap();
                let PageParts { body, index } = room.page_bytes();
                let offsets = PageParts { body: MARGIN, index: MARGIN + body };
                let core = AttentionCore::new(&kernels, room, constants.address(), offsets).unwrap();
                (Core::Attention(Box::new(core), room), body + index, layer.output.cols, constants)
            }
            Mixer::DeltaNet(layer) => {
                let (values, zero_bytes) = DeltaCore::constants(layer);
                let constants = upload(&stream, &[values, vec![0.0; zero_bytes / size_of::<f32>()]].concat());
                let core = DeltaCore::new(&kernels, model, layer, constants.address(), MARGIN).unwrap();
                (Core::Delta(core), DeltaCore::state_bytes(layer), layer.output.cols, constants)
            }
        };
        assert!(layer_bytes.is_multiple_of(256));
        Self { case, stream, core, layer_bytes, output_width, _constants }
    }

    /// The largest error of a row, as a share of its RMS. Panics unless decoding row by row gives the same bits.
    pub fn judge(&self, steps: &[Step], expected: &[Vec<Option<Vec<f32>>>]) -> f32 {
        let outputs = self.run(steps);
        let single = |step: &Step| match step {
            Step::Prompt(..) => vec![step.clone()],
            Step::Decode(runs) => runs.iter().flat_map(|&(it, rows)| vec![Step::Decode(vec![(it, 1)]); rows]).collect(),
        };
        let singles = self.run(&steps.iter().flat_map(single).collect::<Vec<_>>());
        let mut worst: f32 = 0.0;
        for (sequence, expected) in expected.iter().enumerate() {
            assert_eq!(outputs[sequence].len(), expected.len(), "the steps do not cover sequence {sequence}");
            for (index, (actual, expected)) in outputs[sequence].iter().zip(expected).enumerate() {
                assert!(actual.iter().all(|value| value.is_finite()), "sequence {sequence}, token {index}: not finite");
                assert!(*actual == singles[sequence][index], "sequence {sequence}, token {index}: other bits alone");
                let Some(expected) = expected else { continue };
                let error: f32 = actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
                worst = worst.max((error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt());
            }
        }
        worst
    }

    /// Starts from pages and states full of NaN. Pages are in falling order, and alternate between the sequences.
    pub fn run(&self, steps: &[Step]) -> Outputs {
        let sequences = self.case.sequences.len();
        let pages = match self.core {
            Core::Attention(..) => self.case.model.context.div_ceil(PAGE_TOKENS),
            Core::Delta(_) => 1,
        };
        let place_bytes = self.layer_bytes + 2 * MARGIN;
        let memory = self.garbage(sequences * pages * place_bytes);
        let place =
            |sequence, page| memory.address() + (((pages - 1 - page) * sequences + sequence) * place_bytes) as u64;
        let table =
            |sequence| upload(&self.stream, &(0..pages).map(|page| [place(sequence, page); 2]).collect::<Vec<_>>());
        let tables: Vec<_> = (0..sequences).map(table).collect();

        let mut outputs: Outputs = vec![Vec::new(); sequences];
        for step in steps {
            let runs = match step {
                &Step::Prompt(sequence, rows) => vec![(sequence, rows)],
                Step::Decode(runs) => runs.clone(),
            };
            let (mut rows, mut projected) = (Vec::new(), Vec::new());
            for &(sequence, count) in &runs {
                let (tokens, start) = (&self.case.sequences[sequence], outputs[sequence].len());
                for index in start..start + count {
                    let run_rows = if index == start && matches!(step, Step::Decode(_)) { count as u32 } else { 0 };
                    let (position, pages, state) =
                        (tokens.positions[index], tables[sequence].address(), place(sequence, 0));
                    rows.push(CardRow { index: index as u32, position, run_rows, pages, state, ..CardRow::default() });
                    projected.extend(&tokens.projected[index]);
                    projected.resize((projected.len() + 1).next_multiple_of(4), f32::NAN);
                }
            }
            let values = self.launch(step, &rows, &projected);
            let mut results = values.chunks(self.output_width).map(<[f32]>::to_vec);
            runs.iter().for_each(|&(sequence, count)| outputs[sequence].extend(results.by_ref().take(count)));
        }
        let mut bytes = vec![0; memory.bytes()];
        self.stream.download(&mut bytes, memory.address()).unwrap();
        let mut margins =
            bytes.chunks(place_bytes).flat_map(|it| it[..MARGIN].iter().chain(&it[place_bytes - MARGIN..]));
        assert!(margins.all(|&byte| byte == GARBAGE), "another layer's bytes were changed");
        outputs
    }

    fn launch(&self, step: &Step, rows: &[CardRow], projected: &[f32]) -> Vec<f32> {
        let (stream, count, start) = (&self.stream, rows.len(), rows[0].index as usize);
        let scratch = self.garbage(match (&self.core, step) {
            (Core::Attention(_, room), Step::Prompt(..)) => room.prompt_bytes(count),
            (Core::Attention(_, room), Step::Decode(_)) => room.decode_bytes(),
            (Core::Delta(_), Step::Prompt(..)) => match self.case.mixer() {
                Mixer::DeltaNet(layer) => DeltaCore::prompt_scratch_bytes(layer, count),
                Mixer::Attention(_) => unreachable!(),
            },
            (Core::Delta(_), Step::Decode(_)) => 0,
        });
        let mut values = vec![0.0; count * self.output_width];
        let buffers =
            [upload(stream, rows), upload(stream, projected), self.garbage(size_of_val(&values[..])), scratch];
        let stride = projected.len() / count;
        let [rows, projected, out, scratch] = buffers.each_ref().map(DeviceBuffer::address);
        let chosen =
            self.garbage(if let Core::Attention(_, room) = &self.core { count * room.chosen_bytes() } else { 0 });
        let io =
            MixerIo { rows, count, projected, stride, out, chosen: chosen.address(), scratch, ram: Default::default() };
        match (&self.core, step) {
            (Core::Attention(core, _), Step::Prompt(..)) => core.prompt(stream, &io, start),
            (Core::Attention(core, _), Step::Decode(_)) => core.decode(stream, &io),
            (Core::Delta(core), Step::Prompt(..)) => core.prompt(stream, &io),
            (Core::Delta(core), Step::Decode(_)) => core.decode(stream, &io),
        }
        .unwrap();
        stream.download(&mut values, out).unwrap();
        values
    }

    fn garbage(&self, bytes: usize) -> DeviceBuffer {
        let buffer = DeviceBuffer::new(self.stream.context(), bytes).unwrap();
        self.stream.memset(buffer.address(), GARBAGE, bytes).unwrap();
        buffer
    }
}

fn upload<T: bytemuck::Pod>(stream: &Stream, values: &[T]) -> DeviceBuffer {
    let buffer = DeviceBuffer::new(stream.context(), size_of_val(values)).unwrap();
    stream.upload(buffer.address(), values).unwrap();
    buffer
}
