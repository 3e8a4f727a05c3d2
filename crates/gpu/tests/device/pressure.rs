//! Memory that runs short after the start: the system's budget of VRAM, pinned RAM, and the room for graphs.

use std::sync::Arc;
use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::Relaxed;

use esker_device::conformance::{Answers, Formats, Schedule, Shape};
use esker_device::{Capacity, Device, Error, Input, PAGE_TOKENS, PageId, StateId, Step, forward};
use esker_fake_driver::Call;
use esker_gpu::{Gpu, Options, VramBudget};

use crate::{MIB, answers, caching, judge, one_page, open, rig};

/// What is set is reported once, and is then taken as met.
#[derive(Debug)]
struct Budget(AtomicIsize);

impl VramBudget for Budget {
    fn spare_bytes(&self) -> Option<isize> {
        Some(self.0.swap(0, Relaxed))
    }
}

#[test]
fn the_expert_cache_follows_the_budget_down_and_up_and_changes_no_bit() {
    const AMPLE: isize = 1 << 40;
    let model = Shape { layers: 8, ..Shape::SMALL_HYBRID }.build(Formats::PUBLISHED, 1);
    let capacity = one_page(&model, 32);
    let (tokens, ops): (Vec<u32>, _) = ((0..48).collect(), forward(&model, capacity.layers.clone()));
    let logits = |gpu: &mut Gpu, rows: std::ops::Range<usize>| {
        let (mut step, mut logits) = (Step::default(), vec![0f32; model.vocabulary()]);
        step.push_run(&tokens, rows.clone(), &[PageId(0)], StateId(0));
        gpu.run(&step, Input::Embeddings, &ops, &mut []).unwrap();
        gpu.logits(rows.len() - 1..rows.len(), &mut logits).unwrap();
        gpu.rest();
        logits
    };
    let (budget, rig) = (Arc::new(Budget(AMPLE.into())), rig(86));
    let options = Options { link_fraction: Some(1.0), vram_budget: Some(budget.clone()), ..Options::default() };
    let mut pressed = open(&rig, &model, &capacity, &options).unwrap();
    let mut free = open(&crate::rig(86), &model, &capacity, &Options::default()).unwrap();
    let mut after = |spare_bytes, rows: std::ops::Range<usize>| {
        budget.0.store(spare_bytes, Relaxed);
        assert!(logits(&mut pressed, rows.clone()) == logits(&mut free, rows));
        (pressed.counters().experts_cached, pressed.counters().vram_bytes)
    };
    let (all, first_bytes) = after(0, 0..3);
    let (fewer, _) = after(-3 * MIB as isize, 3..4);
    let (fewest, least_bytes) = after(-AMPLE, 4..5);
    after(-AMPLE, 5..22);
    assert!(all > fewer && fewer > fewest && least_bytes < first_bytes, "{all} {fewer} {fewest}");

    // Another program is quicker, and the pool keeps its size.
    rig.board().fail_once(Call::Allocate, 1);
    assert_eq!(after(AMPLE, 22..23).1, least_bytes);
    assert_eq!(after(AMPLE, 23..24), (all, first_bytes));
    after(0, 24..25);
}

#[test]
fn a_card_that_must_shrink_anchors_the_experts_for_which_ram_has_no_room() {
    let mut shape = Shape { layers: 4, ..Shape::SMALL_MOE };
    shape.experts.as_mut().unwrap().count = 48;
    let model = shape.build(Formats::PUBLISHED, 1);
    let answers = Answers::compute(&model, Schedule::new(shape.vocabulary).decode(0, 3).step(&[(0, 20)])).unwrap();
    let budget = Arc::new(Budget((1 << 40).into()));
    let options = Options { anchored: 12, vram_budget: Some(budget.clone()), ..Options::default() };
    let mut gpu = open(&rig(86), &model, &answers.capacity(), &options).unwrap();
    for spare_bytes in [0, -(1 << 40), 8 << 20] {
        budget.0.store(spare_bytes, Relaxed);
        gpu.rest();
        assert!(answers.judge(&mut gpu).unwrap().passes());
        assert_eq!(gpu.summary().anchored_bytes > 0, spare_bytes != 0);
    }
}

fn forking() -> Answers {
    let model = Shape::SMALL_MOE.build(Formats::PUBLISHED, 1);
    let schedule = Schedule::new(model.vocabulary()).step(&[(0, 3)]).fork(0, 1).decode(1, 2).decode(0, 2);
    Answers::compute(&model, schedule).unwrap()
}

fn one_page_on_the_card() -> Options {
    Options { resident_tokens: Some(PAGE_TOKENS), ..caching(4, Some(1.0)) }
}

#[test]
fn experts_give_their_pins_up_to_pages_that_leave_the_card() {
    let (rig, answers) = (rig(86), forking());
    let mut gpu = open(&rig, answers.model(), &answers.capacity(), &one_page_on_the_card()).unwrap();
    rig.limit_pinning(rig.peak_pinned_bytes());
    let report = answers.judge(&mut gpu).unwrap();
    assert!(report.passes() && gpu.counters().core_misses > 0, "{report}");
}

#[test]
fn under_a_limit_on_pinning_pages_get_their_ram_at_the_start_or_the_context_is_refused() {
    let (rig, answers) = (rig(86), forking());
    let start = |capacity: &Capacity| open(&rig, answers.model(), capacity, &one_page_on_the_card());
    drop(start(&answers.capacity()).unwrap());
    rig.limit_pinning(rig.peak_pinned_bytes() - 1);
    let mut gpu = start(&answers.capacity()).unwrap();
    rig.fail_after(Call::Pin, 0);
    assert!(answers.judge(&mut gpu).unwrap().passes());
    drop(gpu);

    rig.stop_failing(Call::Pin);
    let Err(Error::Memory(message)) = start(&Capacity { pages: 1024, ..answers.capacity() }) else { panic!() };
    assert!(message.contains("MiB of pinned RAM") && message.contains("pins only 0;"), "{message}");
}

#[test]
fn with_no_room_for_a_graph_steps_run_without_one() {
    let rig = rig(86);
    rig.fail_after(Call::Instantiate, 1);
    judge(&rig, &answers(&Shape::SMALL_MOE, 0), &caching(6, Some(0.5)));
    assert_eq!(rig.calls(Call::Instantiate), 2);
}
