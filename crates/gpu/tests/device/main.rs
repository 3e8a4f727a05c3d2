//! The card as a whole, on the stand-in driver: every op against the reference, the cache, the hand-shake, the cap.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod amd;
mod disk;
mod guessing;
mod keeping;
mod long_context;
mod mixer;
mod peer;
mod pressure;
mod rewinding;
mod screening;
mod self_test;
mod sketch;
mod spans;
mod streams;
mod tower;

use std::path::Path;
use std::sync::Arc;

use esker_device::conformance::{Answers, Drafts, Formats, Schedule, Shape};
use esker_device::{Capacity, Cores, Counters, Device, Draw, Error, Input, Op, PageId, StateId, Step, forward};
use esker_fake_driver::{FakeCard, FakeRig};
use esker_gpu::compiler::{Compiler, Hiprtc, Nvrtc, Target, Toolchain};
use esker_gpu::driver::{Card, Context, Driver};
use esker_gpu::{Arch, Gpu, Options, kernel_specs, plain_cores};
use esker_model::Model;
use esker_quant::Format;

const MIB: usize = 1 << 20;

/// The cards for which the real NVRTC compiles.
const NVIDIA_ARCHS: [Arch; 6] = [Arch::Sm(60), Arch::Sm(75), Arch::Sm(86), Arch::Sm(89), Arch::Sm(90), Arch::Sm(120)];

fn cache_folder() -> &'static Path {
    Path::new(env!("CARGO_TARGET_TMPDIR"))
}

fn toolchain(rig: &FakeRig, card: &Card) -> Toolchain {
    match card.arch {
        Arch::Sm(_) => Nvrtc::load_from(&rig.nvrtc_path()).unwrap().into(),
        Arch::Gfx(_) => Hiprtc::load_from(&rig.hiprtc_path()).unwrap().into(),
    }
}

fn compiler(rig: &FakeRig, card: &Card) -> Compiler {
    Compiler::new(toolchain(rig, card), cache_folder())
}

fn real_nvrtc() -> Compiler {
    Compiler::new(Nvrtc::load_from(Path::new("libnvrtc.so.12")).unwrap(), cache_folder())
}

fn tiny_flash_next() -> Model {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/qwen4exp.gguf");
    esker_model::open(&path, &Default::default()).unwrap().model
}

/// Room for one sequence of one page.
fn one_page(model: &Model, span: usize) -> Capacity {
    Capacity { layers: 0..model.layers.len(), context: 256, pages: 1, states: 1, span, kv: Default::default() }
}

fn open(rig: &FakeRig, model: &Model, capacity: &Capacity, options: &Options) -> Result<Gpu, Error> {
    open_with(rig, model, capacity, options, Arc::new(plain_cores::PlainCores))
}

fn open_with(
    rig: &FakeRig,
    model: &Model,
    capacity: &Capacity,
    options: &Options,
    cores: Arc<dyn Cores>,
) -> Result<Gpu, Error> {
    let context = Context::new(&Driver::load_from(&rig.driver_path())?, 0, None)?;
    let compiler = compiler(rig, context.card());
    Gpu::open(&context, &compiler, Arc::new(model.clone()), capacity, cores, options, &mut |_| {})
}

fn rig(arch: u32) -> FakeRig {
    FakeRig::new(&[FakeCard::new(arch)])
}

fn answers(shape: &Shape, decoded: usize) -> Answers {
    let schedule = Schedule::short(shape.vocabulary).decode(0, decoded);
    Answers::compute(&shape.build(Formats::PUBLISHED, 1), schedule).unwrap()
}

fn judge(rig: &FakeRig, answers: &Answers, options: &Options) -> Counters {
    let mut gpu = open(rig, answers.model(), &answers.capacity(), options).unwrap();
    let report = answers.judge(&mut gpu).unwrap();
    assert!(report.passes(), "{options:?}\n{report}");
    gpu.counters()
}

fn caching(experts: usize, link_fraction: Option<f64>) -> Options {
    Options { most_cached_experts: Some(experts), link_fraction, ..Options::default() }
}

#[test]
fn every_op_matches_the_reference() {
    for shape in &Shape::SMALL {
        let counters = judge(&rig(86), &answers(shape, 0), &Options::default());
        assert_eq!((counters.link_misses + counters.core_misses, counters.experts_cached), (0, counters.experts));
    }
}

#[test]
fn every_op_matches_on_a_card_without_tensor_cores() {
    judge(&rig(60), &answers(&Shape::SMALL_MOE, 0), &caching(6, Some(0.5)));
}

#[test]
fn every_op_matches_on_a_card_whose_kernels_overlap() {
    let answers = answers(&Shape::SMALL_MOE, 0);
    judge(&rig(90), &answers, &caching(6, Some(0.5)));
    judge(&rig(90), &answers, &Options::default());
}

#[test]
fn misses_are_right_wherever_they_run() {
    let answers = answers(&Shape::SMALL_HYBRID, 0);
    let ran = |options| {
        let counters = judge(&rig(86), &answers, &options);
        [counters.hits, counters.link_misses, counters.core_misses].map(|uses| uses > 0)
    };
    assert_eq!(ran(caching(0, Some(0.0))), [false, false, true]);
    assert_eq!(ran(caching(0, Some(1.0))), [false, true, false]);
    assert_eq!(ran(caching(6, Some(0.5))), [true, true, true]);
    assert_eq!(ran(Options { pinned_bytes: Some(0), ..caching(6, Some(1.0)) }), [true, false, true]);
}

#[test]
fn answers_hold_while_the_cache_turns_over() {
    let counters = judge(&rig(86), &answers(&Shape::SMALL_MOE, 24), &caching(6, None));
    assert!(counters.admissions > 0 && counters.experts_cached == 6, "{counters:?}");
}

#[test]
fn a_refused_pin_costs_only_speed() {
    let rig = rig(86);
    rig.fail_after(esker_fake_driver::Call::Register, 1);
    assert!(judge(&rig, &answers(&Shape::SMALL_HYBRID, 0), &caching(6, Some(1.0))).core_misses > 0);
}

/// The least cap that opens, from the refusal of one that does not.
fn least_cap_mib(model: &Model, capacity: &Capacity, options: &Options) -> usize {
    let (rig, options) = (rig(86), Options { vram_bytes: Some(MIB), ..options.clone() });
    let Err(Error::Memory(message)) = open(&rig, model, capacity, &options) else { panic!("1 MiB was not refused") };
    assert!(message.contains("offers 1 MiB") && message.contains("raise --vram-mib"), "{message}");
    assert!(rig.peak_bytes(0) < FakeCard::new(86).context_bytes + 16 * MIB as u64, "it allocated before it refused");
    message.split_once("needs ").unwrap().1.split_once(':').unwrap().0.parse().unwrap()
}

#[test]
fn pages_and_scratch_borrow_from_the_cache_within_the_cap() {
    let mut shape = Shape { layers: 8, ..Shape::SMALL_MOE };
    shape.experts.as_mut().unwrap().count = 16;
    let schedule =
        Schedule::new(shape.vocabulary).decode(0, 2).step(&[(0, 150)]).fork(0, 1).decode(1, 3).step(&[(1, 20)]);
    let answers = Answers::compute(&shape.build(Formats::PUBLISHED, 1), schedule).unwrap();
    let (rig, cap) = (rig(86), (least_cap_mib(answers.model(), &answers.capacity(), &Options::default()) + 1) * MIB);
    let options = Options { vram_bytes: Some(cap), ..Options::default() };
    let cached_at_first = open(&rig, answers.model(), &answers.capacity(), &options).unwrap().counters().experts_cached;
    let counters = judge(&rig, &answers, &options);
    assert!(counters.experts_cached < cached_at_first && cached_at_first < counters.experts, "{counters:?}");
    assert!(rig.peak_bytes(0) <= cap as u64);
}

#[test]
fn too_little_ram_is_refused() {
    let (answers, options) = (answers(&Shape::SMALL_MOE, 0), Options { ram_bytes: Some(MIB), ..caching(2, None) });
    let Err(Error::Memory(message)) = open(&rig(86), answers.model(), &answers.capacity(), &options) else { panic!() };
    assert!(message.contains("but 1 MiB may be used") && message.contains("--ram-mib"), "{message}");
}

#[test]
fn with_all_experts_on_the_card_neither_batches_nor_the_cache_change_a_bit() {
    let model = Shape::SMALL_HYBRID.build(Formats::PUBLISHED, 1);
    let capacity = one_page(&model, 16);
    let (tokens, vocabulary) = ([3, 1, 4, 1, 5, 9, 2], model.vocabulary());
    let ops: Vec<_> = forward(&model, capacity.layers.clone()).into_iter().chain([Op::Sample]).collect();
    let logits = |options: Options, window: usize| {
        let mut gpu = open(&rig(86), &model, &capacity, &options).unwrap();
        let mut logits = vec![0f32; tokens.len() * vocabulary];
        for (index, out) in logits.chunks_mut(window * vocabulary).enumerate() {
            let (mut step, rows) = (Step::default(), out.len() / vocabulary);
            step.push_run(&tokens, index * window..index * window + rows, &[PageId(0)], StateId(0));
            step.draws.push(Draw::greedy(rows - 1));
            gpu.run(&step, Input::Embeddings, &ops, &mut [0]).unwrap();
            gpu.logits(0..rows, out).unwrap();
        }
        logits
    };
    let one_by_one = logits(Options::default(), 1);
    assert!(one_by_one == logits(Options::default(), 7));
    assert!(one_by_one == logits(caching(5, Some(1.0)), 3));
}

#[test]
#[ignore = "needs NVRTC 12.9 on the library path; .ci/run installs it"]
fn the_device_compiles_for_every_architecture() {
    let compiler = real_nvrtc();
    let code_books = Formats { dense: Format::Q6_K, gate_up: Format::IQ2_S, down: Format::IQ4_NL };
    let qwen36 = Shape { vocabulary: 3 * 8192, ..Shape::QWEN36 }.build_with_draft(Formats::PUBLISHED, 1);
    let models = [qwen36, Shape::SMALL_MOE.build(code_books, 1), tiny_flash_next()];
    for arch in NVIDIA_ARCHS {
        let mut specs = kernel_specs(&models[0], arch, 28).unwrap();
        specs.extend(
            kernel_specs(&models[1], arch, 28).unwrap().into_iter().filter(|spec| spec.variant().contains("IQ")),
        );
        specs.extend(
            kernel_specs(&models[2], arch, 28).unwrap().into_iter().filter(|spec| spec.variant().contains("STREAMS")),
        );
        let modules = compiler.compile(Target { arch, ptx: false }, &specs, |_, _| {}).unwrap();
        assert!(modules.len() > 30 && modules.iter().all(|(_, module)| module.image.starts_with(b"\x7fELF")));
    }
}
