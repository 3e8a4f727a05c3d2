//! Spans whose missing experts the link and the cores share.

use std::sync::{Arc, Mutex};

use esker_device::conformance::{Answers, Formats, Schedule, Shape};
use esker_device::{Cores, Misses, Rows};
use esker_gpu::Options;
use esker_gpu::plain_cores::PlainCores;
use esker_model::Model;

use crate::{caching, judge, open_with, rig, tiny_flash_next};

#[test]
fn the_cores_outputs_reach_every_chunk_of_a_span() {
    for model in [Shape::SMALL_HYBRID.build(Formats::PUBLISHED, 1), tiny_flash_next()] {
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
    assert_eq!(largest_pair(Formats { gate_up: esker_quant::Format::F16, ..Formats::PUBLISHED }, true), Some(None));
}
