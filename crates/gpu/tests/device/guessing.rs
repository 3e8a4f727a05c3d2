//! Experts that are copied to the card two layers early, on a guess.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use esker_device::conformance::{Formats, Shape};
use esker_device::{Cores, Counters, Device, Input, Misses, PageId, StateId, Step, forward};
use esker_fake_driver::FakeRig;
use esker_gpu::plain_cores::PlainCores;
use esker_gpu::{Gpu, Options};
use esker_model::{Experts, FeedForward, Model};

use crate::{caching, one_page, open, open_with, rig};

/// The residuals of some tokens, so many to a step.
fn decode(rig: &FakeRig, model: &Model, options: &Options, window: usize) -> (Vec<f32>, Counters) {
    decode_on(open(rig, model, &one_page(model, 16), options).unwrap(), model, window)
}

fn decode_on(mut gpu: Gpu, model: &Model, window: usize) -> (Vec<f32>, Counters) {
    let (tokens, ops) = ([3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8], forward(model, 0..model.layers.len()));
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
fn steps_guess_though_ram_lacks_the_anchored_experts() {
    let mut shape = Shape { layers: 4, ..Shape::SMALL_MOE };
    shape.experts.as_mut().unwrap().count = 24;
    let model = shape.build(Formats::PUBLISHED, 1);
    let (residuals, counters) = decode(&rig(86), &model, &Options { anchored: 6, ..caching(32, Some(1.0)) }, 1);
    assert!(residuals == decode(&rig(86), &model, &Options::default(), 1).0 && counters.guessed > 0, "{counters:?}");
}

#[test]
fn nothing_is_guessed_where_the_link_may_not_or_cannot_bring_it() {
    let model = Shape { layers: 4, ..Shape::SMALL_MOE }.build(Formats::PUBLISHED, 1);
    for options in [caching(8, Some(0.0)), Options { pinned_bytes: Some(0), ..caching(8, None) }] {
        let (_, counters) = decode(&rig(86), &model, &options, 6);
        assert!(counters.guessed == 0 && counters.core_misses > 0, "{counters:?}");
    }
}

/// Notes the addresses of the experts that it is told to expect, and for each one that it runs whether it was last told so.
#[derive(Default)]
struct Expecting {
    /// By the address of a layer's router.
    expected: Mutex<HashMap<usize, Vec<usize>>>,
    foreseen: Mutex<Vec<bool>>,
}

impl Cores for Expecting {
    fn run_experts(&self, misses: &Misses, out: &mut [f32]) {
        if let Some(expected) = self.expected.lock().unwrap().get(&misses.layer.router.data.as_ptr().addr()) {
            let run = misses.jobs.iter().map(|job| misses.matrices(job)[0].1.as_ptr().addr());
            self.foreseen.lock().unwrap().extend(run.map(|it| expected.contains(&it)));
        }
        PlainCores.run_experts(misses, out);
    }

    unsafe fn expect(&self, layer: &Experts, experts: &mut dyn Iterator<Item = &[u8]>) {
        let addresses = experts.map(|expert| expert.as_ptr().addr()).collect();
        self.expected.lock().unwrap().insert(layer.router.data.as_ptr().addr(), addresses);
    }

    fn parallel(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        PlainCores.parallel(count, task);
    }

    fn wake(&self) {}

    fn rest(&self) {}
}

#[test]
fn the_cores_hear_of_the_guessed_experts_that_are_not_pinned_and_of_the_runners_up() {
    let (model, rig) = (Shape { layers: 4, ..Shape::SMALL_MOE }.build(Formats::PUBLISHED, 1), rig(86));
    let FeedForward::Experts(experts) = &model.layers[0].ffn else { panic!("no experts") };
    let options = Options { pinned_bytes: Some(8 * experts.expert_bytes()), ..caching(0, None) };
    let cores = Arc::new(Expecting::default());
    decode_on(open_with(&rig, &model, &one_page(&model, 16), &options, cores.clone()).unwrap(), &model, 1);
    // A copy that is promised too late leaves its expert to the cores unforeseen.
    let (expected, all) = (cores.expected.lock().unwrap(), cores.foreseen.lock().unwrap());
    assert!(all.len() > 40 && 4 * all.iter().filter(|&&was| was).count() > 3 * all.len(), "{all:?}");
    assert!(expected.values().all(|list| list.len() > experts.used), "{expected:?}");
}
