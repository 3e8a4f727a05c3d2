//! Spans whose missing experts the link and the cores share.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use esker_device::conformance::{Answers, Formats, Schedule, Shape};
use esker_device::{Cores, Device, Draw, Input, Misses, Op, PageId, Rows, StateId, Step, forward};
use esker_gpu::plain_cores::PlainCores;
use esker_gpu::{Gpu, Options};
use esker_model::{FeedForward, Model};
use esker_quant::Format;

use crate::{caching, judge, one_page, open, open_with, rig, tiny_flash_next};

#[test]
fn the_cores_outputs_reach_every_chunk_of_a_span() {
    // Float products read the residual while the cores' sums may be on their way to it.
    let [rounded, floats] = [Formats::PUBLISHED, Formats::all(Format::F16)].map(|it| Shape::SMALL_HYBRID.build(it, 1));
    for model in [rounded, floats, tiny_flash_next()] {
        let schedule = Schedule::new(model.vocabulary()).step(&[(0, 70)]);
        let options = Options { chunk: Some(32), ..caching(6, Some(0.5)) };
        judge(&rig(86), &Answers::compute(&model, schedule).unwrap(), &options);
    }
}

/// Notes each call's uses, and the largest sum of two neighbouring codes if its rows are rounded.
struct Watching {
    bounds_pairs: bool,
    calls: Mutex<Vec<(usize, Option<i16>)>>,
}

impl Cores for Watching {
    fn run_experts(&self, misses: &Misses, out: &mut [f32]) {
        let largest_pair = match misses.x {
            Rows::Floats(_) => None,
            Rows::Rounded { codes, .. } => {
                codes.chunks(2).map(|pair| (i16::from(pair[0]) + i16::from(pair[1])).abs()).max()
            }
        };
        self.calls.lock().unwrap().push((misses.inputs.len(), largest_pair));
        PlainCores.run_experts(misses, out);
    }

    fn bounds_pairs(&self) -> bool {
        self.bounds_pairs
    }

    fn parallel(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        (0..count).rev().for_each(task);
    }

    fn wake(&self) {}

    fn rest(&self) {}
}

/// Judges one span that the cores run all experts of, and returns their calls.
fn on_cores(model: &Model, rows: usize, bounds_pairs: bool) -> Vec<(usize, Option<i16>)> {
    let answers = Answers::compute(model, Schedule::new(model.vocabulary()).step(&[(0, rows)])).unwrap();
    let (rig, cores) = (rig(86), Arc::new(Watching { bounds_pairs, calls: Mutex::default() }));
    let mut gpu = open_with(&rig, model, &answers.capacity(), &caching(0, Some(0.0)), cores.clone()).unwrap();
    cores.calls.lock().unwrap().clear();
    let report = answers.judge(&mut gpu).unwrap();
    assert!(report.passes(), "{report}");
    cores.calls.lock().unwrap().clone()
}

#[test]
fn the_cores_take_any_number_of_uses_in_rounds() {
    let shape = Shape::SMALL_MOE;
    let (rows, used) = (600, shape.experts.as_ref().unwrap().used);
    let calls = on_cores(&shape.build(Formats::PUBLISHED, 1), rows, true);
    assert_eq!(calls.iter().map(|call| call.0).sum::<usize>(), rows * used);
    assert!(calls.len() > 2 && calls.iter().all(|call| call.0 <= 512), "{calls:?}");
}

#[test]
fn rows_reach_the_cores_in_the_form_that_their_products_take() {
    let shape = Shape::SMALL_MOE;
    let largest_pair =
        |formats, bounds_pairs| on_cores(&shape.build(formats, 1), 20, bounds_pairs).iter().map(|call| call.1).max();
    assert!(matches!(largest_pair(Formats::PUBLISHED, true), Some(Some(126..=128))));
    assert!(matches!(largest_pair(Formats::PUBLISHED, false), Some(Some(200..))));
    assert_eq!(largest_pair(Formats { gate_up: Format::F16, ..Formats::PUBLISHED }, true), Some(None));
}

fn span_of(model: &Model, rows: usize) -> Step {
    let (tokens, mut step) =
        (Vec::from_iter((0..rows).map(|row| (row * 37 % model.vocabulary()) as u32)), Step::default());
    step.push_run(&tokens, 0..rows, &[PageId(0)], StateId(0));
    step
}

/// The residual after a span whose ops cannot overlap.
fn op_by_op(gpu: &mut Gpu, model: &Model, rows: usize) -> Vec<f32> {
    let (step, mut residual) = (span_of(model, rows), vec![0.0; rows * model.residual_width()]);
    for (index, op) in forward(model, 0..model.layers.len()).into_iter().enumerate() {
        let input = if index == 0 { Input::Embeddings } else { Input::Residual(&residual) };
        gpu.run(&step, input, &[op], &mut []).and_then(|()| gpu.residual(&mut residual)).unwrap();
    }
    residual
}

/// The residual after a whole span, and its drawn row's logits.
fn read_whole(gpu: &mut Gpu, model: &Model, rows: usize, wants_only_draws: bool) -> [Vec<f32>; 2] {
    let step = Step { draws: vec![Draw::greedy(rows - 3)], wants_only_draws, ..span_of(model, rows) };
    let ops = [forward(model, 0..model.layers.len()), vec![Op::Sample]].concat();
    gpu.run(&step, Input::Embeddings, &ops, &mut [0]).unwrap();
    let [mut residual, mut logits] = [rows * model.residual_width(), model.vocabulary()].map(|count| vec![0.0; count]);
    gpu.residual(&mut residual).and_then(|()| gpu.logits(rows - 3..rows - 2, &mut logits)).unwrap();
    [residual, logits]
}

/// The relative error of each row of so many values.
fn errors(expected: &[f32], found: &[f32], width: usize) -> Vec<f32> {
    let error = |(expected, found): (&[f32], &[f32])| {
        let squares = expected.iter().zip(found).map(|(expected, found)| (expected - found).powi(2));
        (squares.sum::<f32>() / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
    };
    expected.chunks(width).zip(found.chunks(width)).map(error).collect()
}

/// Takes far longer for many uses than the stand-in card for no expert. Notes each job's layer and expert.
#[derive(Default)]
struct Slow(Mutex<Vec<[usize; 2]>>);

impl Cores for Slow {
    fn run_experts(&self, misses: &Misses, out: &mut [f32]) {
        self.0.lock().unwrap().extend(misses.jobs.iter().map(|job| [misses.weights.as_ptr().addr(), job.offset]));
        std::thread::sleep(Duration::from_millis(if misses.inputs.len() > 100 { 40 } else { 0 }));
        PlainCores.run_experts(misses, out);
    }

    fn bounds_pairs(&self) -> bool {
        false
    }

    fn parallel(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        (0..count).for_each(task);
    }

    fn wake(&self) {}

    fn rest(&self) {}
}

#[test]
fn a_mixer_that_is_cut_for_slow_cores_gives_what_a_whole_one_does() {
    const ROWS: usize = 100;
    let hybrid = Shape { layers: 6, ..Shape::SMALL_HYBRID }.build(Formats::all(Format::F16), 1);
    let flash = tiny_flash_next();
    let last_two = flash.layers[flash.trunk_layers() - 2..][..2].iter().cycle().take(6).cloned().collect();
    for model in [hybrid, Model { layers: last_two, draft: None, ..flash }] {
        let (rig, capacity, cores) = (rig(86), one_page(&model, ROWS), Arc::new(Slow::default()));
        let expected = op_by_op(&mut open(&rig, &model, &capacity, &caching(0, Some(0.0))).unwrap(), &model, ROWS);
        let mut gpu = open_with(&rig, &model, &capacity, &caching(0, Some(0.0)), cores.clone()).unwrap();
        // Timings decide, so a busy machine may need another try. The third mixer of each kind is the first to be cut.
        let cuts_both_kinds = |_| {
            cores.0.lock().unwrap().clear();
            let [found, _] = read_whole(&mut gpu, &model, ROWS, false);
            let errors = errors(&expected, &found, model.residual_width());
            assert!(errors.iter().all(|&error| error < 0.002), "{errors:?}");
            let jobs = cores.0.lock().unwrap();
            let twice = jobs.iter().enumerate().filter(|&(index, job)| jobs[..index].contains(job));
            BTreeSet::from_iter(twice.map(|(_, [layer, _])| layer)).len() == 2
        };
        assert!((0..5).any(cuts_both_kinds));
    }
}

#[test]
fn only_the_rows_from_a_draw_on_need_the_last_experts() {
    for model in [Shape::SMALL_HYBRID.build(Formats::all(Format::F16), 1), tiny_flash_next()] {
        for options in [Options::default(), caching(0, Some(0.0)), caching(3, Some(1.0))] {
            let (rig, width) = (rig(86), model.residual_width());
            let mut gpu = open(&rig, &model, &one_page(&model, 20), &options).unwrap();
            let [[all, expected], [some, found]] = [false, true].map(|only| read_whole(&mut gpu, &model, 20, only));
            let has_passed = errors(&all, &some, width).into_iter().map(|error| error < 0.002);
            assert!(has_passed.eq((0..20).map(|row| row >= 17)), "{:?}", errors(&all, &some, width));
            assert!(errors(&expected, &found, found.len())[0] < 0.002);
        }
    }
}

#[test]
fn guesses_for_the_next_layer_wait_until_the_card_is_done_with_their_places() {
    const ROWS: usize = 40;
    let model = Shape { layers: 6, ..Shape::SMALL_HYBRID }.build(Formats::PUBLISHED, 1);
    let (rig, capacity) = (rig(86), one_page(&model, ROWS));
    let [expected, found] = [Options::default(), caching(0, Some(1.0))]
        .map(|options| read_whole(&mut open(&rig, &model, &capacity, &options).unwrap(), &model, ROWS, false));
    assert!(expected == found);
}

#[test]
fn a_span_is_the_same_however_many_experts_are_pinned() {
    const ROWS: usize = 40;
    let model = Shape { layers: 6, ..Shape::SMALL_HYBRID }.build(Formats::PUBLISHED, 1);
    let FeedForward::Experts(experts) = &model.layers[0].ffn else { panic!("no experts") };
    let (rig, capacity) = (rig(86), one_page(&model, ROWS));
    let read = |options| read_whole(&mut open(&rig, &model, &capacity, &options).unwrap(), &model, ROWS, false);
    let expected = read(Options::default());
    for quarters in 0..4 {
        let pinned_bytes = Some(model.layers.len() * experts.count() * experts.expert_bytes() * quarters / 4);
        assert!(read(Options { pinned_bytes, ..caching(12, Some(1.0)) }) == expected, "{quarters} quarters");
    }
}
