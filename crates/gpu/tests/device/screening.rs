//! Drafts that keep missing too many experts, and get none from then on.

use esker_device::conformance::{Formats, Shape};
use esker_device::{Capacity, Counters, Device, Input, PageId, Screening, StateId, Step, forward};
use esker_fake_driver::FakeRig;
use esker_gpu::{Gpu, Options};
use esker_model::Model;

use crate::{caching, one_page, open, rig};

fn for_two(rig: &FakeRig, model: &Model, options: &Options) -> Gpu {
    open(rig, model, &Capacity { pages: 2, states: 2, ..one_page(model, 16) }, options).unwrap()
}

/// Of a step with a run of four rows and one of three, of which nothing is kept.
fn run(gpu: &mut Gpu, model: &Model, most_miss_seconds: Option<f32>) -> (Vec<Vec<f32>>, Screening, Counters) {
    let mut step = Step::default();
    step.push_tentative_run(&[3, 3, 4, 3], 0..4, &[PageId(0)], StateId(0));
    step.push_tentative_run(&[3, 3, 3], 0..3, &[PageId(1)], StateId(1));
    step.most_miss_seconds = most_miss_seconds;
    gpu.run(&step, Input::Embeddings, &forward(model, 0..model.layers.len()), &mut []).unwrap();
    let mut residuals = vec![0f32; step.rows.len() * model.width];
    gpu.residual(&mut residuals).unwrap();
    gpu.commit(&step, &[0, 0]).unwrap();
    (residuals.chunks(model.width).map(Vec::from).collect(), gpu.screening(), gpu.counters())
}

#[test]
fn a_dear_draft_is_dropped_with_the_rest_of_its_run_and_other_rows_keep_their_bits() {
    let model = Shape { layers: 4, ..Shape::SMALL_MOE }.build(Formats::PUBLISHED, 1);
    for options in [caching(0, Some(1.0)), caching(0, Some(0.0))] {
        let rig = rig(86);
        let gpu = &mut for_two(&rig, &model, &options);
        let (whole, unlimited, before) = run(gpu, &model, None);
        let least = unlimited.least_seconds;
        // The same token uses the same experts at first, and an expert counts for the first row that misses it.
        assert!(least[1] == 0.0 && least[2] > least[3], "{least:?}");
        let limit = least[2].midpoint(least[3]);
        let (residuals, Screening { dropped, .. }, counters) = run(gpu, &model, Some(limit));
        assert_eq!((unlimited.dropped, dropped), (0, 0b1100));
        for (row, (own, whole)) in residuals.iter().zip(&whole).enumerate() {
            assert!(own.iter().all(|value| value.is_finite()) && (own != whole) == (dropped >> row & 1 == 1), "{row}");
        }
        let misses = |counters: Counters| counters.link_misses + counters.core_misses;
        // Of seven rows in four layers, two are spared the last three or all.
        let spared = 28 * (2 * misses(before) - misses(counters)) / misses(before);
        assert!(counters.hits == 0 && [6, 8].contains(&spared), "{counters:?}");
    }
}

#[test]
fn nothing_is_dropped_on_a_card_that_has_all_experts() {
    let model = Shape::SMALL_MOE.build(Formats::PUBLISHED, 1);
    assert_eq!(run(&mut for_two(&rig(86), &model, &Options::default()), &model, Some(0.0)).1.dropped, 0);
}
