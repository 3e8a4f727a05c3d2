//! What holds on any machine.

use esker_plan::rig::{Cpu, Gpu, Os, Ram};
use esker_plan::{Plan, Rig};
use esker_quant::Random;

use super::hollow::stand_in;
use super::{plan, planning, rig};

/// The search compares sums that were added in another order.
const ROUNDING: f64 = 1.0 + 1e-9;

fn between(random: &mut Random, least: f64, most: f64) -> f64 {
    least * (most / least).powf(f64::from(random.below(1000) as u32) / 1000.0)
}

fn random_rig(random: &mut Random, cards: usize) -> Rig {
    let mut rig = rig("3060");
    rig.os = [Os::Linux, Os::Windows][random.below(2)];
    rig.cpu.cores = 1 + random.below(24);
    (rig.ram.gib, rig.ram.bandwidth_gbs) = (between(random, 4.0, 64.0), between(random, 15.0, 200.0));
    let card = |_| Gpu {
        vram_gib: between(random, 2.0, 12.0),
        bandwidth_gbs: between(random, 150.0, 1800.0),
        sms: 20 + random.below(150),
        boost_ghz: between(random, 1.0, 2.8),
        arch: format!("sm_{}", [60, 61, 75, 86, 120][random.below(5)]),
        link_gbs: between(random, 0.8, 55.0),
        ..rig.gpus[0].clone()
    };
    rig.gpus = (0..cards).map(card).collect();
    rig
}

fn assert_fits(plan: &Plan, rig: &Rig, layers: usize) {
    assert!(plan.stages.iter().flat_map(|stage| stage.layers.clone()).eq(0..layers));
    assert!(
        plan.stages.iter().map(|it| it.ram_bytes + it.page_ram_bytes).sum::<usize>() as f64
            <= rig.ram.gib * f64::from(1 << 30)
    );
    let pinned = || plan.pinned_bytes() + plan.stages.iter().map(|it| it.spare_pinned_bytes).sum::<usize>();
    assert!(rig.os == Os::Linux || pinned() as f64 <= rig.ram.gib * f64::from(1 << 29));
    for stage in &plan.stages {
        let memory = &stage.memory;
        assert_eq!(plan.gpus().iter().filter(|&&gpu| gpu == stage.gpu).count(), 1);
        assert!(memory.bytes() as f64 <= rig.gpus[stage.gpu].vram_gib * f64::from(1 << 30));
        let ends = memory.sequence_bytes + memory.scratch_bytes;
        assert!(ends + memory.anchored_bytes <= memory.pool_bytes);
        assert!(stage.ram_bytes > 0 || memory.anchored_bytes == memory.slot_bytes);
        assert!(stage.ram_bytes > 0 || stage.experts_cached == stage.experts);
    }
    assert!(plan.predicted.conversation_s.is_normal());
}

#[test]
fn every_plan_fits_and_better_hardware_never_predicts_worse() {
    let upgrades: [fn(&mut Rig, usize, f64); 8] = [
        |rig, card, by| rig.gpus[card].vram_gib *= by,
        |rig, card, by| rig.gpus[card].bandwidth_gbs *= by,
        |rig, card, by| rig.gpus[card].boost_ghz *= by,
        |rig, card, by| rig.gpus[card].link_gbs *= by,
        |rig, _, by| rig.ram.gib *= by,
        |rig, _, by| rig.ram.bandwidth_gbs *= by,
        |rig, _, _| rig.cpu.cores += 1,
        |rig, card, _| rig.gpus.push(rig.gpus[card].clone()),
    ];
    let (models, mut planned) = ([stand_in("qwen36 --layers 8"), stand_in("flash-next --layers 8")], 0);
    for seed in 0..24 {
        let mut random = Random::new(seed);
        let (model, cards) = (&models[random.below(2)], 1 + random.below(3));
        let planning = planning(model, &random_rig(&mut random, cards), "--context 32768");
        let Ok(plan) = planning.cheapest() else { continue };
        assert_fits(&plan, &planning.rig, 8);
        planned += 1;
        for (index, upgrade) in upgrades.iter().enumerate() {
            let mut better = planning.rig.clone();
            upgrade(&mut better, random.below(cards), between(&mut random, 1.01, 2.0));
            let other = planning.with_planner(&better, |planner| planner.plan(&planning.wishes)).unwrap();
            assert_fits(&other, &better, 8);
            let (before, after) = (plan.predicted.conversation_s, other.predicted.conversation_s);
            assert!(after <= ROUNDING * before, "seed {seed}, upgrade {index}: {before} s, then {after}");
        }
    }
    assert!((12..=24).contains(&planned), "{planned} of the rigs had a plan");
}

#[test]
fn the_search_finds_what_trying_every_cut_finds() {
    let model = stand_in("flash-next --layers 8");
    for seed in 0..6 {
        let mut rig = random_rig(&mut Random::new(seed), 3);
        rig.ram.gib = 64.0;
        rig.gpus.iter_mut().for_each(|gpu| gpu.vram_gib += 1.0);
        let mut planning = planning(&model, &rig, "--context 32768 --gpus 0,1,2 --layer-split auto");
        let found = planning.cheapest().unwrap().predicted.conversation_s;
        let tried = (1..7).flat_map(|first| (first + 1..8).map(move |second| vec![first, second])).filter_map(|cuts| {
            planning.wishes.split = Some(esker_plan::Split::At(cuts));
            planning.cheapest().ok().map(|plan| plan.predicted.conversation_s)
        });
        assert_eq!(found, tried.fold(f64::INFINITY, f64::min), "seed {seed}");
    }
}

#[test]
fn the_choice_among_many_cards_is_no_worse_than_among_any_three() {
    let (model, rig) = (stand_in("flash-next --layers 8"), random_rig(&mut Random::new(7), 5));
    let mut planning = planning(&model, &Rig { os: Os::Linux, ram: super::rig("3060").ram, ..rig }, "--context 32768");
    let found = planning.cheapest().unwrap().predicted.conversation_s;
    for (first, second) in (0..5).flat_map(|first| (0..first).map(move |second| (first, second))) {
        planning.wishes.gpus = Some((0..5).filter(|&card| card != first && card != second).collect());
        assert!(planning.cheapest().ok().is_none_or(|plan| found <= ROUNDING * plan.predicted.conversation_s));
    }
}

#[test]
fn a_card_that_would_only_slow_the_others_is_left_out() {
    let mut rig = rig("5090");
    rig.gpus.insert(0, super::rig("3xp100").gpus.remove(0));
    assert_eq!(plan(&stand_in("qwen36"), &rig, "--context 32768").gpus(), [1]);
}

#[test]
fn with_too_little_ram_the_disk_holds_the_rest_and_slows_it() {
    let (model, rig) = (stand_in("flash-next"), rig("5070"));
    // Left to itself, the planner may shorten the context to keep off the disk.
    let within = |mib| plan(&model, &rig, &format!("--context 131072 --ram-mib {mib}"));
    let plans = [16_000, 24_000, 48_000, 56_000].map(|mib| (mib, within(mib)));
    for (mib, plan) in &plans {
        assert_eq!(plan.uses_disk(), *mib < 56_000);
        assert!(plan.ram_bytes() + plan.stages[0].page_ram_bytes <= (mib - 1024) << 20);
    }
    assert!(plans.is_sorted_by(|less, more| less.1.predicted.conversation_s > more.1.predicted.conversation_s));
}

#[test]
fn what_ram_lacks_stays_on_the_cards_if_they_have_room_and_no_more_than_that() {
    for (model, name, gib) in [("qwen36", "3060", 17.0), ("flash-next", "5090", 40.0), ("flash-next", "2x3090", 32.0)] {
        let (model, mut rig) = (stand_in(model), rig(name));
        let ample = plan(&model, &Rig { ram: Ram { gib: 128.0, ..rig.ram }, ..rig.clone() }, "--context 32768");
        rig.ram.gib = gib;
        let short = plan(&model, &rig, "--context 32768");
        assert_fits(&short, &rig, model.layers.len());
        let (spare, anchored) = ((0.9 * gib - 1.0) * 1024.0, short.stages.iter().map(|it| it.anchored).sum::<usize>());
        let unused_mib = spare - (short.ram_bytes() >> 20) as f64;
        assert!(!short.uses_disk() && anchored > 0 && (0.0..128.0).contains(&unused_mib), "{name}: {unused_mib} MiB");
        assert!((1.0..1.3).contains(&(short.predicted.conversation_s / ample.predicted.conversation_s)), "{name}");
    }
}

#[test]
fn a_flag_fixes_one_choice() {
    let (model, rig) = (stand_in("qwen36"), rig("2x2080ti"));
    let plan = |flags: &str| plan(&model, &rig, &format!("--context 32768 {flags}"));
    assert_eq!(plan("--prefill 3000").span, 3000);
    assert_eq!(plan("--layer-split 7").split(), [7]);
    assert_eq!(plan("--gpus 1").gpus(), [1]);
    assert_eq!(plan("--gpus 1,0 --layer-split auto").gpus(), [1, 0]);
    assert!(plan("--expert-cache 100").stages.iter().all(|stage| stage.experts_cached == 100));
    let limits = |flags| plan(flags).stages.iter().map(|stage| stage.memory.limit_bytes >> 20).collect::<Vec<_>>();
    assert_eq!(limits("--gpus 0,0 --vram-mib 4000,6000"), [4000, 6000]);
    assert_eq!(limits("--gpus 0,0 --vram-reserve-mib 1264"), [5000, 5000]);
    let link_share = |flags| plan(flags).forecast.token_seconds(0).next().unwrap().link_share;
    assert!(link_share("--gpus 0 --pcie-frac 0") == 0.0 && link_share("--gpus 0 --pcie-frac 1") > 0.999);
}

#[test]
fn pages_yield_to_experts_only_in_sparse_attention_and_where_ram_is_spare() {
    let (sparse, rig) = (stand_in("flash-next"), rig("h200"));
    let stage = |model, flags: &str| plan(model, &rig, &format!("--vram-mib 12000 {flags}")).stages.remove(0);
    let chosen = stage(&sparse, "");
    assert!(chosen.most_resident_tokens == Some(chosen.resident_tokens) && chosen.resident_tokens <= 32_768);
    assert_eq!(stage(&sparse, "--kv-resident 51200").resident_tokens, 51_200);
    assert_eq!(stage(&sparse, "--ram-mib 40000").most_resident_tokens, None);
    assert_eq!(stage(&stand_in("qwen36"), "").most_resident_tokens, None);
}

#[test]
fn efficiency_cores_count_for_less_and_threads_reach_only_their_own_nodes() {
    let model = stand_in("flash-next --layers 8");
    let seconds = |[cores, efficiency_cores, numa_nodes]: [usize; 3], ram_gbs: f64, flags: &str| {
        let mut rig = rig("3060");
        (rig.cpu, rig.ram.bandwidth_gbs) = (Cpu { cores, efficiency_cores, numa_nodes, ..rig.cpu }, ram_gbs);
        plan(&model, &rig, &format!("--context 32768 --vram-mib 4000 {flags}")).predicted.conversation_s
    };
    let hybrid = |flags| seconds([8, 4, 1], 200.0, flags);
    assert!(seconds([8, 0, 1], 200.0, "") < hybrid("") && hybrid("") < hybrid("--threads 4"));
    assert_eq!(hybrid("--threads 4"), seconds([4, 0, 1], 200.0, ""));
    assert_eq!(seconds([16, 0, 2], 30.0, "--threads 8"), seconds([8, 0, 1], 15.0, ""));
    assert!(seconds([16, 0, 2], 30.0, "--threads 8") > seconds([16, 0, 1], 30.0, "--threads 8"));
}

#[test]
fn a_draft_layer_is_paid_for_in_memory_and_in_time() {
    let [with, without] = [true, false].map(|has_draft| {
        let shape = &esker_device::conformance::Shape::SMALL_HYBRID;
        let formats = esker_device::conformance::Formats::PUBLISHED;
        let model = if has_draft { shape.build_with_draft(formats, 1) } else { shape.build(formats, 1) };
        plan(&model, &rig("3060"), "--context 4096 --prefill 1024")
    });
    let [more, less] = [&with.stages[0], &without.stages[0]];
    assert!(more.trunk == less.trunk && more.experts > less.experts);
    assert!(more.memory.weight_bytes > less.memory.weight_bytes);
    assert!(more.memory.sequence_bytes > less.memory.sequence_bytes);
    assert!(with.predicted.decode_tps < without.predicted.decode_tps);
}

/// With 47 GiB of experts, a start has taken 950 MiB more, and a first one was killed with 1 GiB to spare.
#[test]
fn experts_leave_the_system_its_share_of_the_ram_that_is_available() {
    let (model, mut rig) = (stand_in("flash-next"), rig("5090"));
    for available in [30.0, 48.5] {
        rig.ram.available_gib = Some(available);
        let spare = available - plan(&model, &rig, "--gpus 0 --context 32768").ram_bytes() as f64 / f64::from(1 << 30);
        assert!((1.45..2.0).contains(&spare), "{spare} of {available} GiB");
    }
}
