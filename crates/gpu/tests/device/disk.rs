//! Experts that RAM does not hold.

use esker_device::Device;
use esker_device::conformance::{Answers, Formats, Schedule, Shape};
use esker_gpu::Options;

use crate::{MIB, caching, least_cap_mib, open, rig};

#[test]
fn answers_hold_with_most_experts_on_the_disk() {
    let mut shape = Shape { layers: 1, ..Shape::SMALL_MOE };
    let experts = shape.experts.as_mut().unwrap();
    // A step of 16 rows then wants more experts than RAM has places.
    (experts.count, experts.used) = (48, 4);
    let schedule = Schedule::new(shape.vocabulary).step(&[(0, 16)]).decode(0, 8).step(&[(0, 40)]).decode(0, 8);
    let answers = Answers::compute(&shape.build(Formats::PUBLISHED, 1), schedule).unwrap();
    for link_fraction in [None, Some(1.0)] {
        let options = Options { expert_ram_bytes: Some(0), ..caching(6, link_fraction) };
        let mut gpu = open(&rig(86), answers.model(), &answers.capacity(), &options).unwrap();
        assert_eq!(gpu.summary().experts_on_disk_bytes, 2 * gpu.summary().experts_in_ram_bytes);
        let report = answers.judge(&mut gpu).unwrap();
        assert!(report.passes(), "{options:?}\n{report}");
        assert!(gpu.counters().core_misses > 0 && gpu.counters().admissions > 0, "{:?}", gpu.counters());
    }
}

#[test]
fn anchored_experts_stay_through_prompts_and_admissions() {
    let mut shape = Shape { layers: 4, ..Shape::SMALL_MOE };
    let experts = shape.experts.as_mut().unwrap();
    (experts.count, experts.used) = (48, 4);
    let schedule = Schedule::new(shape.vocabulary).decode(0, 8).step(&[(0, 40)]).fork(0, 1).decode(1, 16);
    let answers = Answers::compute(&shape.build(Formats::PUBLISHED, 1), schedule.step(&[(0, 16)])).unwrap();
    let (model, capacity, anchoring) =
        (answers.model(), answers.capacity(), Options { anchored: 12, ..Options::default() });
    let least = least_cap_mib(model, &capacity, &anchoring);
    assert!(least > least_cap_mib(model, &capacity, &Options::default()));
    // With the least VRAM, and with no slot but theirs.
    let tight = Options { vram_bytes: Some(least * MIB), ..anchoring.clone() };
    for options in [tight, Options { most_cached_experts: Some(48), ..anchoring }] {
        let mut gpu = open(&rig(86), model, &capacity, &options).unwrap();
        let summary = gpu.summary().clone();
        assert_eq!((3 * summary.anchored_bytes, summary.experts_on_disk_bytes), (summary.experts_in_ram_bytes, 0));
        let (report, counters) = (answers.judge(&mut gpu).unwrap(), gpu.counters());
        assert!(report.passes(), "{options:?}\n{report}");
        assert!(counters.hits > 0 && counters.link_misses + counters.core_misses > 0, "{counters:?}");
        assert_eq!(counters.admissions > 0, options.most_cached_experts.is_none(), "{counters:?}");
    }
}

#[test]
fn answers_hold_with_mapped_experts_on_the_cores_and_over_the_link() {
    let answers = crate::answers(&Shape::SMALL_MOE, 0);
    let options = Options { maps_experts: true, ram_bytes: Some(0), ..caching(6, Some(0.5)) };
    assert!(crate::judge(&rig(86), &answers, &options).core_misses > 0);
}
