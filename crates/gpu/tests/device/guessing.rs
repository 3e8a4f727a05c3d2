//! Experts that are copied to the card two layers early, on a guess.

use esker_device::conformance::{Formats, Shape};
use esker_device::{Counters, Device, Input, PageId, StateId, Step, forward};
use esker_fake_driver::FakeRig;
use esker_gpu::Options;
use esker_model::Model;

use crate::{caching, one_page, open, rig};

/// The residuals of some tokens, so many to a step.
fn decode(rig: &FakeRig, model: &Model, options: &Options, window: usize) -> (Vec<f32>, Counters) {
    let (capacity, tokens) = (one_page(model, 16), [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8]);
    let (mut gpu, ops) = (open(rig, model, &capacity, options).unwrap(), forward(model, capacity.layers.clone()));
    let mut residuals = vec![0f32; tokens.len() * model.width];
    for (index, out) in residuals.chunks_mut(window * model.width).enumerate() {
        let mut step = Step::default();
        step.push_run(&tokens, index * window..(index + 1) * window, &[PageId(0)], StateId(0));
        gpu.run(&step, Input::Embeddings, &ops, &mut []).unwrap();
        gpu.residual(out).unwrap();
    }
    (residuals, gpu.counters())
}

#[test]
fn guessed_experts_arrive_and_change_no_bit() {
    let model = Shape { layers: 4, ..Shape::SMALL_MOE }.build(Formats::PUBLISHED, 1);
    let (expected, counters) = decode(&rig(86), &model, &Options::default(), 1);
    assert_eq!(counters.guessed, 0);
    for (cached, window) in [(0, 1), (8, 1), (8, 6)] {
        let (residuals, counters) = decode(&rig(86), &model, &caching(cached, Some(1.0)), window);
        println!("{counters:?}");
        assert!(residuals == expected && counters.guessed > 0, "{counters:?}");
    }
}

#[test]
fn nothing_is_guessed_where_the_link_may_not_or_cannot_bring_it() {
    let model = Shape { layers: 4, ..Shape::SMALL_MOE }.build(Formats::PUBLISHED, 1);
    for options in [caching(8, Some(0.0)), Options { pinned_bytes: Some(0), ..caching(8, None) }] {
        let (_, counters) = decode(&rig(86), &model, &options, 6);
        assert!(counters.guessed == 0 && counters.core_misses > 0, "{counters:?}");
    }
}
