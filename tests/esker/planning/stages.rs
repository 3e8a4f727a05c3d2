//! Probing and running plans on the stand-in driver.

use std::process::Command;

use esker_fake_driver::{Call, FakeCard, FakeRig, Peering};
use esker_plan::Rig;

use crate::stand_in::assert_logits;
use crate::{esker, figures, fixture, succeed_with};

fn on<'a>(command: &'a mut Command, rig: &FakeRig, flags: &str) -> &'a mut Command {
    command.env("LD_LIBRARY_PATH", rig.folder()).args(["--threads", "1"]).args(flags.split_whitespace())
}

#[test]
fn a_probe_sees_each_card_and_later_starts_reuse_its_speeds() {
    let busy = FakeCard { others_bytes: 1 << 30, ..FakeCard::new(86) };
    let machine = FakeRig::new(&[FakeCard::new(86), FakeCard::new(52), busy]);
    let (text, log) = succeed_with(on(&mut esker("probe", "--sms=2"), &machine, ""), b"");
    let rig = Rig::from_json(&text).unwrap();
    assert_eq!(rig.gpus.iter().map(|gpu| gpu.free_mib.unwrap()).collect::<Vec<_>>(), [4096, 0, 3072]);
    assert!(log.contains("Leaving card 1 out"), "{log}");
    for gpu in [&rig.gpus[0], &rig.gpus[2]] {
        assert!(gpu.stream_gbs.and(gpu.products_tmacs).and(gpu.link_together_gbs).is_some(), "{text}");
    }

    let launches = machine.calls(Call::Launch);
    let plan = figures(on(&mut esker("plan", fixture("qwen3moe.gguf")), &machine, "--layer-split 1"));
    assert_eq!(machine.calls(Call::Launch), launches);
    assert!(plan["gpus"].as_array().unwrap().iter().all(|gpu| gpu != 1), "{plan}");
}

#[test]
fn logits_hold_over_two_to_four_stages() {
    let machine = FakeRig::new(&[FakeCard::new(86); 2]);
    // Spans of 16 are decode steps.
    for (model, flags) in [
        ("qwen3moe", "--prefill 37 --gpus 1,0 --layer-split 1"),
        ("qwen35", "--prefill 37 --gpus 0,0"),
        ("qwen35moe", "--prefill 16 --gpus 0,1,0 --expert-cache 5"),
        ("qwen4exp", "--prefill 37 --gpus 0,1,1,0 --expert-cache 3 --vram-mib 300,260,200,200"),
    ] {
        assert_logits(&machine, model, flags);
    }
}

#[test]
fn the_cards_take_what_was_planned() {
    let machine = FakeRig::new(&[FakeCard::new(86); 2]);
    let (model, flags) = (fixture("qwen4exp.gguf"), "--gpus 0,1 --layer-split 2 --context 1000000");
    let plan = figures(on(&mut esker("plan", &model), &machine, flags));
    let probed = [0, 1].map(|card| machine.peak_bytes(card));
    succeed_with(on(&mut esker("run", &model), &machine, flags).args(["hello", "--raw", "--max-tokens", "2"]), b"");
    for card in [0, 1] {
        let mib = |key: &str| plan["stages"][card][key].as_u64().unwrap();
        // The stand-in takes nothing for graphs. Small tables come out of the probe's allowance.
        let (most, taken) = (mib("vram_mib") - mib("reserve_mib"), machine.peak_bytes(card));
        let planned = most - esker_probe::KERNEL_MIB as u64..=most;
        assert!(taken > probed[card] && planned.contains(&(taken >> 20)), "{taken} bytes: {plan}");
    }
}

#[test]
fn spans_that_flow_through_cards_give_the_reply_of_one_card() {
    let machine = FakeRig::new(&[FakeCard::new(86); 2]);
    let reply = |flags| {
        let mut command = esker("run", fixture("qwen4exp.gguf"));
        command.args([&"flow ".repeat(25), "--raw", "--max-tokens", "4", "--temperature", "0", "--prefill", "40"]);
        succeed_with(on(&mut command, &machine, flags), b"")
    };
    let (flowed, log) = reply("--gpus 0,1,1 --expert-cache 4 --pcie-frac 1");
    assert!(log.contains("101 tokens read"), "the prompt must be several spans: {log}");
    assert_eq!(flowed, reply("--gpus 0").0, "{log}");
}

#[test]
fn a_sweep_measures_the_plan_and_its_neighbours() {
    let machine = FakeRig::new(&[FakeCard::new(86); 2]);
    let flags = "--sweep --runs 1 --context 64 --spec 0";
    let (report, _) = succeed_with(on(&mut esker("bench", fixture("qwen3moe.gguf")), &machine, flags), b"");
    let plans: Vec<_> = report.lines().filter(|line| line.starts_with("--gpus")).collect();
    assert!(plans.len() > 1 && plans.iter().any(|line| line.contains("--layer-split")), "{report}");
    assert_eq!(Rig::from_json(&report[report.find('{').unwrap()..]).unwrap().gpus.len(), 2);
}

#[test]
fn a_slowed_link_changes_no_logit() {
    let machine = FakeRig::new(&[FakeCard::new(86)]);
    assert_logits(&machine, "qwen3moe", "--prefill 16 --expert-cache 3 --pcie-frac 1 --kv-resident 256 --link-gbs 0.1");
}

#[test]
fn a_direct_copy_is_used_only_after_a_test_copy_has_come_out_right() {
    let machine = FakeRig::new(&[FakeCard::new(86); 2]);
    let copies_on = |peering| {
        machine.offer_peering(peering);
        let before = machine.calls(Call::PeerCopy);
        let log = assert_logits(&machine, "qwen3moe", "--prefill 37 --gpus 0,1 --layer-split 1");
        (machine.calls(Call::PeerCopy) - before, log)
    };
    let (test_copies, log) = copies_on(Peering::Zeros);
    assert!(test_copies > 0 && log.contains("through RAM, because a direct copy came out wrong"), "{log}");
    // Which way is quicker is for the clock to say.
    let (copies, log) = copies_on(Peering::Right);
    assert!(!log.contains("came out wrong") && (copies > test_copies) == log.contains("go straight"), "{log}");
}

#[test]
fn logits_hold_with_a_card_that_holds_only_experts() {
    let machine = FakeRig::new(&[FakeCard::new(86); 2]);
    // Some experts go each way, then all to the peer, and then its card is the stages' own.
    for (model, flags, held) in [
        ("qwen35moe", "--prefill 16 --gpus 0,1 --peer-device 1 --vram-mib 999,113 --pcie-frac 0.5", 20),
        ("qwen3moe", "--prefill 1 --gpus 0 --peer-device 1", 16),
        ("qwen4exp", "--prefill 16 --gpus 0,0,0 --peer-device 0", 40),
    ] {
        let log = assert_logits(&machine, model, &format!("--expert-cache 3 {flags}"));
        assert!(log.contains(&format!("with {held} experts and no layers")) && !log.contains("take over"), "{log}");
    }
}

#[test]
fn a_trace_accounts_for_each_use_that_a_read_misses() {
    let machine = FakeRig::new(&[FakeCard::new(86)]);
    let log = |trace| {
        let flags = format!("{trace} --runs 1 --decode 0 --read 40 --context 64 --expert-cache 3 --pcie-frac 0");
        succeed_with(on(&mut esker("bench", fixture("qwen3moe.gguf")), &machine, &flags), b"").1
    };
    let traced = log("--trace");
    let uses_in = |kind: &str| -> usize {
        let lists = traced.lines().filter(|line| line.starts_with(kind)).filter_map(|it| it.split(['[', ']']).nth(1));
        lists.flat_map(|list| list.split(", ").flat_map(str::parse::<usize>)).sum()
    };
    assert!(uses_in("routed ") > 40 && uses_in("routed ") == uses_in("cores "), "{traced}");
    assert!(traced.contains("read tokens=40 us=") && !log("").contains("routed "), "{traced}");
}
