//! The vision tower against the reference, and its room in the pool.

use esker_device::conformance::{TowerAnswers, TowerShape};
use esker_device::{Cells, TowerDevice};
use esker_gpu::TowerLoad;

use super::*;

/// No activation is rounded below F16.
const TOLERANCE: f64 = 0.005;

const WIDE: TowerShape = TowerShape { heads: 2, head_size: 128, feed_forward: 256, ..TowerShape::SMALL };

fn picture(shape: TowerShape, format: Format, cells: Cells) -> TowerAnswers {
    TowerAnswers::compute(Arc::new(shape.build(format, 1)), cells).unwrap()
}

fn load(picture: &TowerAnswers) -> TowerLoad {
    TowerLoad { tower: picture.tower.clone(), most_cells: picture.pixels.cells.count() }
}

fn capacity(model: &Model) -> Capacity {
    one_page(model, 64)
}

fn error_on(arch: u32, picture: &TowerAnswers) -> f64 {
    let (rig, model) = (rig(arch), Shape::SMALL_MOE.build(Formats::PUBLISHED, 1));
    let options = Options { tower: Some(load(picture)), ..Options::default() };
    picture.judge(&mut open(&rig, &model, &capacity(&model), &options).unwrap()).unwrap()
}

fn assert_matches(arch: u32, shape: TowerShape, format: Format, cells: Cells) {
    let error = error_on(arch, &picture(shape, format, cells));
    assert!(error <= TOLERANCE, "{format} on {arch} is off by {error} with {shape:?}");
}

#[test]
fn the_tower_matches_on_nvidias_paths() {
    for arch in [60, 86] {
        assert_matches(arch, TowerShape::SMALL, Format::Q8_0, TowerAnswers::CELLS);
    }
}

/// A model's own matrices of such a width are regrouped, which the tower's kernels do not expect.
#[test]
fn the_tower_matches_where_rows_are_multiples_of_256() {
    for format in [Format::Q8_0, Format::Q6_K] {
        assert_matches(86, WIDE, format, Cells { rows: 1, cols: 1 });
    }
}

#[test]
fn the_tower_matches_on_amds() {
    assert_matches(1201, TowerShape::SMALL, Format::F16, TowerAnswers::CELLS);
}

/// Later keys then outscore the first tile's by far, so that the running softmax must raise its level.
#[test]
fn the_tower_matches_where_attention_is_sharp() {
    let mut tower = TowerShape::SMALL.build(Format::Q8_0, 1);
    tower.blocks[0].attention_norm.gains.iter_mut().for_each(|gain| *gain *= 2.5);
    let error = error_on(86, &TowerAnswers::compute(Arc::new(tower), TowerAnswers::CELLS).unwrap());
    assert!(error <= esker_device::conformance::TOLERANCE, "{error}");
}

#[test]
fn the_tower_matches_at_shapes_that_need_padding_everywhere() {
    let odd = TowerShape { heads: 3, head_size: 12, feed_forward: 45, blocks: 3, patch_side: 3, output_width: 40 };
    assert_matches(86, odd, Format::BF16, Cells { rows: 1, cols: 1 });
    assert_matches(86, odd, Format::F32, Cells { rows: 17, cols: 2 });
}

#[test]
#[ignore = "takes minutes; `.ci/amd --all` runs it"]
fn the_tower_matches_in_every_format_and_on_each_generation_of_amd() {
    for arch in [75, 90, 1030, 1100, 1201] {
        assert_matches(arch, TowerShape::SMALL, Format::Q8_0, TowerAnswers::CELLS);
    }
    Format::ALL.iter().for_each(|&format| assert_matches(86, WIDE, format, Cells { rows: 1, cols: 3 }));
}

/// A cap at which some experts lack a slot, with a tower whose room takes some of the others.
fn crowded() -> (Model, TowerAnswers, Options) {
    let mut shape = Shape { layers: 8, ..Shape::SMALL_MOE };
    shape.experts.as_mut().unwrap().count = 16;
    let model = shape.build(Formats::PUBLISHED, 1);
    let picture = picture(TowerShape { blocks: 4, ..TowerShape::SMALL }, Format::Q8_0, Cells { rows: 3, cols: 4 });
    let vram_bytes = Some((least_cap_mib(&model, &capacity(&model), &Options::default()) + 3) * MIB);
    let options = Options { vram_bytes, link_fraction: Some(1.0), tower: Some(load(&picture)), ..Options::default() };
    (model, picture, options)
}

#[test]
fn the_tower_takes_slots_only_while_it_works_and_steps_run_between_its_ops() {
    let ((model, picture, options), rig) = (crowded(), rig(86));
    let ops: Vec<_> = forward(&model, 0..model.layers.len()).into_iter().chain([Op::Sample]).collect();
    let tokens: Vec<u32> = (0..64).collect();
    // Decode steps leave the room alone, and a prompt takes it.
    let steps = [0..1, 1..3, 3..40, 40..41, 41..60];
    let logits = |gpu: &mut Gpu, range: &std::ops::Range<usize>| {
        let (mut step, mut logits) = (Step::default(), vec![0f32; model.vocabulary()]);
        step.push_run(&tokens, range.clone(), &[PageId(0)], StateId(0));
        gpu.run(&step, Input::Embeddings, &ops, &mut []).unwrap();
        gpu.logits(range.len() - 1..range.len(), &mut logits).map(|()| logits).unwrap()
    };
    let mut blind = open(&rig, &model, &capacity(&model), &Options { tower: None, ..options.clone() }).unwrap();
    let (slots, expected) = (blind.counters().experts_cached, steps.each_ref().map(|it| logits(&mut blind, it)));
    assert!(blind.tower().is_none() && slots < blind.counters().experts);
    drop(blind);

    let mut gpu = open(&rig, &model, &capacity(&model), &options).unwrap();
    assert_eq!(gpu.counters().experts_cached, slots);
    gpu.begin(picture.pixels.clone()).unwrap();
    for (range, expected) in steps.iter().zip(expected) {
        assert!(gpu.advance().unwrap().is_none() && gpu.counters().experts_cached < slots);
        assert!(logits(&mut gpu, range) == expected, "{range:?}");
    }
    let interrupted = gpu.advance().unwrap().unwrap();
    assert!(picture.error(&interrupted) <= TOLERANCE);

    gpu.begin(picture.pixels.clone()).and_then(|()| gpu.advance()).unwrap();
    gpu.give_up();
    assert!(gpu.encode(picture.pixels.clone()).unwrap() == interrupted);
    assert!(rig.peak_bytes(0) <= options.vram_bytes.unwrap() as u64);
}

#[test]
fn a_card_declines_a_tower_whose_largest_picture_does_not_fit() {
    let (model, picture, options) = crowded();
    let options = Options { tower: Some(TowerLoad { most_cells: 16384, ..load(&picture) }), ..options };
    assert!(open(&rig(86), &model, &capacity(&model), &options).unwrap().tower().is_none());
}

/// For the published head, and weights in Q8_0 and F16.
pub fn specs(arch: Arch) -> Vec<esker_gpu::compiler::KernelSpec> {
    let tower = Arc::new(TowerShape::SMALL.build(Format::Q8_0, 1));
    assert_eq!(tower.head_size(), TowerShape::PUBLISHED.head_size);
    TowerLoad { tower, most_cells: 1 }.kernel_specs(arch)
}

#[test]
#[ignore = "needs NVRTC 12.9 on the library path; .ci/run installs it"]
fn the_tower_compiles_without_spills() {
    let compiler = real_nvrtc();
    for arch in NVIDIA_ARCHS {
        for (spec, module) in compiler.compile(Target { arch, ptx: false }, &specs(arch), |_, _| {}).unwrap() {
            assert!(
                module.log.contains("spill stores") && module.spills().is_empty(),
                "{arch} {spec:?} {}",
                module.log
            );
        }
    }
}
