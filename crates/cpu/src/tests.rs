//! The device and the pool against the reference.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use esker_device::conformance::{Answers, Formats, Schedule, Shape};
use esker_device::reference::sampling;
use esker_device::{
    Adjustment, Capacity, Cores, Device, Draw, Error, Input, KvType, Op, PageId, StateId, Step, forward,
};
use esker_model::Model;
use esker_quant::{Format, Random};

use crate::simd::Level;
use crate::{Cpu, Isa, Workers};

pub fn workers(threads: usize, level: Level) -> Arc<Workers> {
    Workers::at_level(Some(threads), Isa::Portable, level).unwrap()
}

fn judge(model: Model, schedule: Schedule, levels: &[Level]) {
    let answers = Answers::compute(&model, schedule).unwrap();
    let model = Arc::new(model);
    for &level in levels {
        let mut cpu = Cpu::open(model.clone(), &answers.capacity(), workers(2, level)).unwrap();
        let report = answers.judge(&mut cpu).unwrap();
        assert!(report.passes(), "{} at {level:?}\n{report}", model.name);
    }
}

#[test]
fn small_models_conform_at_every_level() {
    for shape in Shape::SMALL {
        for formats in [Formats::PUBLISHED, Formats::all(Format::F16)] {
            judge(shape.build(formats, 1), Schedule::full(shape.vocabulary), &Level::all());
        }
    }
}

/// On float weights, since rounded activations would move some values to a neighbouring 4-bit level.
#[test]
fn quantised_caches_conform() {
    for (kv, shape) in [KvType::Int8, KvType::Q4_0].into_iter().flat_map(|kv| Shape::SMALL.map(|shape| (kv, shape))) {
        let schedule = Schedule::short(shape.vocabulary).at_depth(300).with_kv(kv);
        judge(shape.build(Formats::all(Format::F16), 1), schedule, &Level::all());
    }
}

#[test]
fn real_shapes_conform() {
    let levels: Vec<Level> = Isa::available()[1..].iter().map(|isa| isa.level().unwrap()).collect();
    for shape in Shape::REAL {
        judge(shape.build(Formats::PUBLISHED, 2), Schedule::short(shape.vocabulary), &levels);
    }
}

#[test]
fn a_step_of_several_chunks_conforms() {
    let shape = Shape::SMALL_HYBRID;
    let schedule = Schedule::new(shape.vocabulary).step(&[(0, 30), (1, 1040), (2, 9)]).decode(1, 2);
    judge(shape.build(Formats::PUBLISHED, 3), schedule, &[Isa::best().level().unwrap()]);
}

/// The logits of the last 16 of 316 tokens, read in steps of `rows`.
fn last_logits(model: &Arc<Model>, workers: Arc<Workers>, rows: usize) -> Vec<f32> {
    let capacity = Capacity {
        layers: 0..model.layers.len(),
        context: 512,
        pages: 2,
        states: 1,
        span: 300,
        kv: Default::default(),
    };
    let mut cpu = Cpu::open(model.clone(), &capacity, workers).unwrap();
    let tokens: Vec<u32> = (0..316).map(|index| index * 7 % model.vocabulary() as u32).collect();
    let mut logits = vec![0.0; 16 * model.vocabulary()];
    for range in std::iter::once(0..300).chain((300..316).step_by(rows).map(|first| first..first + rows)) {
        let mut step = Step::default();
        step.push_run(&tokens, range.clone(), &[PageId(1), PageId(0)], StateId(0));
        cpu.run(&step, Input::Embeddings, &forward(model, capacity.layers.clone()), &mut []).unwrap();
        if let Some(first) = range.start.checked_sub(300) {
            cpu.logits(0..rows, &mut logits[first * model.vocabulary()..][..rows * model.vocabulary()]).unwrap();
        }
    }
    logits
}

#[test]
fn decode_steps_give_the_bits_of_single_steps_on_any_number_of_threads() {
    for shape in Shape::SMALL {
        let model = Arc::new(shape.build(Formats::PUBLISHED, 4));
        for isa in Isa::available() {
            let logits = |threads, rows| last_logits(&model, Workers::new(Some(threads), isa).unwrap(), rows);
            let single = logits(1, 1);
            assert!(single.iter().any(|&logit| logit != 0.0));
            assert!(logits(5, 16) == single && logits(2, 2) == single, "{} at {isa}", shape.name);
        }
    }
}

/// On one thread, whose allocations are the ones counted. The model has every kind of layer.
#[test]
fn decode_steps_allocate_nothing() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/qwen4exp.gguf");
    let model = Arc::new(esker_model::open(&path, &Default::default()).unwrap().model);
    let capacity =
        Capacity { layers: 0..model.layers.len(), context: 512, pages: 2, states: 1, span: 16, kv: KvType::F16 };
    let ops: Vec<Op> = forward(&model, capacity.layers.clone()).into_iter().chain([Op::Sample]).collect();
    let mut cpu = Cpu::open(model, &capacity, Workers::new(Some(1), Isa::best()).unwrap()).unwrap();
    let tokens: Vec<u32> = (0..300).map(|place| place * 7 % 101).collect();
    let mut start = 0;
    let steps = [1, 16, 3].into_iter().cycle().take(45).map(|rows| {
        let mut step = Step::default();
        step.push_run(&tokens, start..start + rows, &[PageId(0), PageId(1)], StateId(0));
        step.draws.push(Draw { temperature: 0.7, top_k: 20, top_p: 0.9, ..Draw::greedy(rows - 1) });
        start += rows;
        step
    });
    let mut prepared = Vec::new();
    let preparing = allocation_counter::measure(|| prepared.extend(steps));
    let running = allocation_counter::measure(|| {
        prepared.iter().for_each(|step| cpu.run(step, Input::Embeddings, &ops, &mut [0]).unwrap());
    });
    assert!(preparing.count_total > 0, "the allocator is not counting");
    assert_eq!(running.count_total, 0);
}

#[test]
fn draws_match_the_reference() {
    let mut random = Random::new(7);
    for case in 0..600 {
        let vocabulary = [5, 333, 3000][case % 3];
        let mut logits = random.values(vocabulary, [0.3, 3.0, 9.0][case / 3 % 3]);
        if random.below(2) == 0 {
            logits.iter_mut().for_each(|logit| *logit = logit.round());
        }
        let mut step = Step::default();
        step.adjustments.extend([1, 4].map(|token| Adjustment { token, repeat: 1.3, bias: random.normal() }));
        step.masks.extend((0..2 * vocabulary.div_ceil(32)).map(|_| random.bits() as u32 | 1));
        let draw = Draw {
            row: 0,
            temperature: [0.0, 0.6, 1.0, 2.5][random.below(4)],
            top_k: [0, 0, 1, 4, 40, 2000][random.below(6)],
            top_p: [1.0, 0.951, 0.503, 0.0][random.below(4)],
            min_p: [0.0, 0.0, 0.05, 1.0][random.below(4)],
            seed: random.bits(),
            adjustments: 0..random.below(3),
            mask: (random.below(3) == 0).then_some(1),
        };
        let expected = sampling::draw(&step, &draw, &logits).unwrap();
        for level in Level::all() {
            let found =
                crate::ops::sampling::draw(level, &step, &draw, &mut logits.clone(), &mut vec![0.0; vocabulary]);
            assert_eq!(found.unwrap(), expected, "{level:?} {draw:?}");
        }
    }
}

#[test]
fn a_residual_that_is_not_finite_is_an_error() {
    let model = Arc::new(Shape::SMALL_DENSE.build(Formats::PUBLISHED, 8));
    let capacity =
        Capacity { layers: 0..model.layers.len(), context: 16, pages: 1, states: 1, span: 16, kv: Default::default() };
    let mut cpu = Cpu::open(model.clone(), &capacity, Workers::new(Some(1), Isa::best()).unwrap()).unwrap();
    let mut step = Step::default();
    step.push_run(&[0], 0..1, &[PageId(0)], StateId(0));
    step.draws.push(Draw::greedy(0));
    let mut residual = vec![1.0; model.width];
    residual[5] = f32::INFINITY;
    assert!(matches!(cpu.run(&step, Input::Residual(&residual), &[Op::Sample], &mut [0]), Err(Error::NotFinite)));
}

#[test]
fn every_task_runs_once_with_many_threads_and_callers_awake_or_asleep() {
    let workers = Workers::new(Some(9), Isa::Portable).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                for round in 0..2000 {
                    if round % 100 < 50 {
                        workers.wake()
                    } else {
                        workers.rest()
                    }
                    let calls: Vec<AtomicU32> = (0..round % 23).map(|_| 0.into()).collect();
                    workers.parallel(calls.len(), &|index| _ = calls[index].fetch_add(1, Ordering::Relaxed));
                    assert!(calls.into_iter().all(|calls| calls.into_inner() == 1));
                }
            });
        }
    });
}

#[test]
fn sleeping_workers_wake_for_a_job() {
    let workers = Workers::new(Some(3), Isa::Portable).unwrap();
    let all_present = std::sync::Barrier::new(3);
    for _ in 0..5 {
        std::thread::sleep(std::time::Duration::from_millis(5));
        workers.parallel(3, &|_| _ = all_present.wait());
    }
}

#[test]
fn a_panic_in_a_task_reaches_the_caller_and_the_pool_goes_on() {
    let workers = Workers::new(Some(3), Isa::Portable).unwrap();
    let job = std::panic::AssertUnwindSafe(|| workers.parallel(50, &|index| assert_ne!(index, 31)));
    assert!(std::panic::catch_unwind(job).is_err());
    let calls = AtomicU32::new(0);
    workers.parallel(50, &|_| _ = calls.fetch_add(1, Ordering::Relaxed));
    assert_eq!(calls.into_inner(), 50);
}

#[test]
fn bad_choices_name_the_cure() {
    for isa in Isa::ALL {
        assert_eq!(isa.to_string().to_uppercase().parse(), Ok(isa));
        match Workers::new(Some(1), isa) {
            Ok(_) => assert!(Isa::available().contains(&isa)),
            Err(error) => assert!(error.to_string().contains(&format!("--isa {}", Isa::best()))),
        }
    }
    assert!("neon".parse::<Isa>().unwrap_err().contains("avx2"));
    assert!(Workers::new(Some(0), Isa::Portable).err().unwrap().to_string().contains("--threads"));
}

#[test]
fn only_the_rows_from_a_draw_on_need_the_last_experts() {
    let model = Arc::new(Shape::SMALL_HYBRID.build(Formats::all(Format::F16), 1));
    let (layers, tokens) = (0..model.layers.len(), Vec::from_iter(0..20));
    let capacity =
        Capacity { layers: layers.clone(), context: 256, pages: 1, states: 1, span: 20, kv: Default::default() };
    let mut cpu = Cpu::open(model.clone(), &capacity, workers(2, Isa::best().level().unwrap())).unwrap();
    let [all, some, none] =
        [(vec![17], false), (vec![19, 17], true), (vec![], true)].map(|(draws, wants_only_draws)| {
            let mut step =
                Step { draws: draws.into_iter().map(Draw::greedy).collect(), wants_only_draws, ..Step::default() };
            step.push_run(&tokens, 0..20, &[PageId(0)], StateId(0));
            let (ops, mut residual) =
                ([forward(&model, layers.clone()), vec![Op::Sample]].concat(), vec![0.0; 20 * model.width]);
            cpu.run(&step, Input::Embeddings, &ops, &mut [0; 2][..step.draws.len()]).unwrap();
            cpu.residual(&mut residual).map(|()| residual).unwrap()
        });
    let passed = |found: &[f32]| {
        let rows = all.chunks(model.width).zip(found.chunks(model.width));
        Vec::from_iter(rows.map(|(all, found)| all.iter().zip(found).all(|(all, found)| (all - found).abs() < 1e-4)))
    };
    assert_eq!([passed(&some), passed(&none)], [Vec::from_iter((0..20).map(|row| row >= 17)), vec![false; 20]]);
}
