//! Experts that cross the link in a decode step stay on the card, and the slots that the draft layer has.

use esker_device::conformance::{Formats, Schedule, Shape};
use esker_device::{Device, Draw, Input, Op, PageId, StateId, Step, View, drafting};
use esker_gpu::Options;

use crate::{caching, one_page, open, rig};

#[test]
fn what_crosses_the_link_is_a_hit_at_the_next_step_and_gives_the_same_bits() {
    let shape = Shape { layers: 1, ..Shape::SMALL_MOE };
    let (model, used) = (shape.build(Formats::PUBLISHED, 1), shape.experts.as_ref().unwrap().used);
    let capacity = Schedule::short(shape.vocabulary).capacity(0..1);
    let mut gpu = open(&rig(86), &model, &capacity, &caching(2 * used, Some(1.0))).unwrap();
    let mut kept = 0;
    for token in 0..6 {
        let mut step = Step::default();
        step.push_run(&[token], 0..1, &[PageId(0)], StateId(0));
        let [(first, misses), (second, misses_again)] = [(); 2].map(|()| {
            let (before, mut residual) = (gpu.counters().link_misses, vec![0f32; model.width]);
            gpu.run(&step, Input::Embeddings, &[Op::Experts(0)], &mut []).unwrap();
            gpu.residual(&mut residual).unwrap();
            (residual, gpu.counters().link_misses - before)
        });
        assert!(first == second);
        kept += misses.saturating_sub(misses_again);
    }
    assert!(kept > 2, "{kept} misses were spared");
}

#[test]
fn a_step_that_drafts_takes_no_slots() {
    let model = Shape { layers: 1, ..Shape::SMALL_MOE }.build_with_draft(Formats::PUBLISHED, 1);
    let mut gpu = open(&rig(86), &model, &one_page(&model, 16), &caching(12, Some(1.0))).unwrap();
    for token in 0..8 {
        let mut step = Step::default();
        step.push_run(&[token], 0..1, &[PageId(0)], StateId(0));
        gpu.run(&step, Input::Embeddings, &[Op::Experts(0)], &mut []).unwrap();
        let before = gpu.counters().admissions;
        step.draws.push(Draw::greedy(0));
        gpu.run(&step, Input::Embeddings, &drafting(&model, false), &mut [0]).unwrap();
        assert_eq!(gpu.counters().admissions, before);
    }
    assert!(gpu.counters().link_misses > 8);
}

#[test]
fn the_draft_layer_lends_its_slots_while_it_rests_and_no_bit_changes() {
    let model = Shape { layers: 1, ..Shape::SMALL_MOE }.build_with_draft(Formats::PUBLISHED, 1);
    let rig = rig(86);
    let mut gpus =
        [caching(8, Some(1.0)), Options::default()].map(|it| open(&rig, &model, &one_page(&model, 16), &it).unwrap());
    let (experts, guess) = ([Op::Experts(0)], drafting(&model, false));
    // Runs so many steps, and returns the experts that each layer then has on the card.
    let mut cached_after = |steps: u32, kinds: &[&[Op]]| {
        for (token, ops) in (0..steps).flat_map(|token| kinds.iter().map(move |&ops| (token, ops))) {
            let mut step = Step::default();
            step.push_run(&[token], 0..1, &[PageId(0)], StateId(0));
            step.draws.extend(ops.contains(&Op::Guess).then(|| Draw::greedy(0)));
            let [found, expected] = gpus.each_mut().map(|gpu| {
                let mut residual = vec![0f32; model.width];
                gpu.run(&step, Input::Embeddings, ops, &mut [0]).and_then(|()| gpu.residual(&mut residual)).unwrap();
                residual
            });
            assert!(found == expected, "{ops:?} at {token}");
        }
        let mut view = View::default();
        gpus[0].view(&mut view);
        [0, 1].map(|layer| view.experts.iter().filter(|it| it.layer == layer && it.on_card).count())
    };
    assert_eq!(cached_after(100, &[&experts]), [7, 1]);
    assert_eq!(cached_after(50, &[&experts, &guess]), [4, 4]);
}
