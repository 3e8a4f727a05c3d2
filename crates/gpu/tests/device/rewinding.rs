//! Commits, saves within a span, and parts that pass through the host.

use esker_device::Device;
use esker_device::conformance::{Answers, Drafts, Formats, Schedule, Shape, commits_are_exact};
use esker_fake_driver::Call;
use esker_gpu::Options;

use crate::{MIB, caching, judge, least_cap_mib, open, rig, tiny_flash_next};

#[test]
fn states_rewind_exactly_are_saved_within_spans_and_leave_the_card() {
    for model in [Shape::SMALL_HYBRID.build(Formats::PUBLISHED, 1), tiny_flash_next()] {
        let answers = Answers::compute(&model, Schedule::new(model.vocabulary()).rewinds()).unwrap();
        judge(&rig(86), &answers, &Options::default());
        let mut gpu = open(&rig(86), &model, &Drafts::capacity(&model, 32), &Options::default()).unwrap();
        assert!(commits_are_exact(&model, &mut gpu).unwrap(), "{}", model.name);
    }
}

#[test]
fn states_are_the_same_from_the_shelf() {
    let model = tiny_flash_next();
    let schedule = Schedule::new(model.vocabulary()).step(&[(0, 3)]).fork(0, 3).carry(3, 4).step(&[(4, 2)]);
    let answers = Answers::compute(&model, schedule.fork(3, 5).rewinds().step(&[(3, 1), (5, 1)])).unwrap();
    for places in [1, 3] {
        let mut gpu = open(&rig(86), &model, &answers.capacity(), &caching(6, None)).unwrap();
        assert_eq!(gpu.shelve_states(places), places * gpu.storage().state_bytes);
        let report = answers.judge(&mut gpu).unwrap();
        assert!(report.passes(), "{report}");
    }
}

#[test]
fn shelved_states_leave_their_room_to_experts_if_any_want_it_and_ram_can_be_pinned() {
    let mut shape = Shape { layers: 8, ..Shape::SMALL_HYBRID };
    shape.experts.as_mut().unwrap().count = 32;
    let schedule = (1..7).fold(Schedule::new(shape.vocabulary).step(&[(0, 2)]), |it, to| it.fork(0, to));
    let answers = Answers::compute(&shape.build(Formats::PUBLISHED, 1), schedule.decode(0, 8)).unwrap();
    let (model, capacity) = (answers.model(), answers.capacity());
    let capped = Options {
        vram_bytes: Some((least_cap_mib(model, &capacity, &Options::default()) + 5) * MIB),
        ..Options::default()
    };
    let outcome = |options: &Options, refused_pin: Option<u64>| {
        let rig = rig(86);
        let mut gpu = open(&rig, model, &capacity, options).unwrap();
        refused_pin.into_iter().for_each(|earlier| rig.fail_after(Call::Pin, earlier));
        let shelved = gpu.shelve_states(6) / gpu.storage().state_bytes;
        assert!(answers.judge(&mut gpu).unwrap().passes());
        (shelved, gpu.counters().experts_cached)
    };
    let (shelving, refused) = (outcome(&capped, None), outcome(&capped, Some(1)));
    assert!((shelving.0, refused.0) == (6, 0) && shelving.1 > refused.1, "{shelving:?} {refused:?}");
    assert_eq!(outcome(&Options { shelf_bytes: Some(0), ..capped.clone() }, None).0, 0);
    assert_eq!(outcome(&Options { pinned_bytes: Some(0), ..capped }, None).0, 0);
    assert_eq!(outcome(&Options::default(), None).0, 0);
}

#[test]
fn an_ngram_history_holds_after_tokens_that_the_check_skips() {
    let model = tiny_flash_next();
    let schedule = Schedule::new(model.vocabulary()).step(&[(0, 12)]).at_depth(70);
    judge(&rig(86), &Answers::compute(&model, schedule).unwrap(), &Options::default());
}
