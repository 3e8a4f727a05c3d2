//! The real binary, on a machine that pins little or whose VRAM another program takes.

use std::process::{Command, Stdio};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use esker_fake_driver::{Call, FakeCard, FakeRig};

use super::PATIENCE;
use crate::{esker, fixture, output, succeed_with};

/// Naming the architecture skips the self-test, whose pins and kernels would count too.
pub fn run(rig: &FakeRig, flags: &str) -> Command {
    let mut command = esker("run", fixture("qwen3moe.gguf"));
    command.args("hello --raw --max-tokens 4 --temperature 0 --threads 1 --expert-cache 5 --gpu-arch 86".split(' '));
    command.env("LD_LIBRARY_PATH", rig.folder()).args(flags.split_whitespace());
    command
}

#[test]
fn refused_pins_give_the_same_reply_and_one_line() {
    let rig = FakeRig::new(&[FakeCard::new(86)]);
    let (expected, _) = succeed_with(&mut run(&rig, ""), b"");
    let all = rig.peak_pinned_bytes();
    assert!(all < 64 << 20, "this model would lack nothing under a limit of 64 MiB");
    for (limit, line) in [(all - 1, "The system pins only"), (0, "so the model runs on the processor")] {
        rig.limit_pinning(limit);
        let (reply, log) = succeed_with(&mut run(&rig, ""), b"");
        let lines: Vec<_> = log.lines().filter(|line| line.contains(" pin") && !line.starts_with("VRAM")).collect();
        assert!(reply == expected && lines.len() == 1 && lines[0].contains(line), "{reply}\n{log}");
    }
    let named = output(&mut run(&rig, "--gpus 0"), b"");
    let log = String::from_utf8_lossy(&named.stderr);
    assert!(named.status.code() == Some(1) && log.contains("could not pin") && log.contains("--gpus none"), "{log}");
}

#[test]
fn a_card_whose_buffers_do_not_fit_into_64_mib_of_pins_is_left_out() {
    let rig = FakeRig::new(&[FakeCard::new(86); 2]);
    let (expected, log) = succeed_with(&mut run(&rig, "--optimize prompt"), b"");
    // Two, unless the cards were timed very differently.
    let cards = log.matches("\nVRAM").count();
    rig.limit_pinning(64 << 20);
    let (reply, log) = succeed_with(&mut run(&rig, "--optimize prompt"), b"");
    let counts = ["\nVRAM", "\nLeaving card"].map(|line| log.matches(line).count());
    assert!(reply == expected && counts == [1, cards - 1], "{log}");
}

#[test]
fn the_first_cards_experts_leave_pins_for_the_second_cards_buffers() {
    let rig = FakeRig::new(&[FakeCard::new(86); 2]);
    let (expected, _) = succeed_with(&mut run(&rig, "--gpus 0,1 --layer-split 1"), b"");
    let (all, registered) = (rig.peak_pinned_bytes(), rig.calls(Call::Register));
    let model = esker_model::open(&fixture("qwen3moe.gguf"), &Default::default()).unwrap().model;
    let layer_bytes = |layer: &esker_model::Layer| match &layer.ffn {
        esker_model::FeedForward::Experts(experts) => experts.count() * experts.expert_bytes(),
        esker_model::FeedForward::Dense(_) => 0,
    };
    // Room for both cards' own buffers, and for no layer of experts beside them.
    rig.limit_pinning(all - model.layers.iter().map(layer_bytes).sum::<usize>() as u64);
    let (reply, log) = succeed_with(&mut run(&rig, "--gpus 0,1 --layer-split 1"), b"");
    assert!(registered > 1 && reply == expected && log.contains("The system pins only 0 of"), "{reply}\n{log}");
}

#[test]
fn vram_that_is_taken_after_the_plan_leads_to_a_new_plan_if_it_was_needed() {
    let rig = FakeRig::new(&[FakeCard::new(86); 2]);
    // In the shared cache, another test's probe could change which card seems the faster.
    let cache = tempfile::tempdir().unwrap();
    let run = || {
        let mut command = run(&rig, "");
        command.env("XDG_CACHE_HOME", cache.path());
        command
    };
    let (expected, log) = succeed_with(&mut run(), b"");
    let card_of = |log: &str| log.rsplit_once("\nCard ").unwrap().1[..1].parse::<usize>().unwrap();
    let (card, board) = (card_of(&log), rig.board());

    let FakeCard { memory_bytes, context_bytes, .. } = FakeCard::new(86);
    for (left, is_enough) in [(2 << 30, true), (16 << 20, false)] {
        board.taken_bytes[card].store(0, SeqCst);
        // The speeds are known by now, so the first module is loaded after the plan.
        board.hold(Call::Load, 0);
        let child = run().stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let start = Instant::now();
        while !board.is_holding(Call::Load) {
            assert!(start.elapsed() < PATIENCE);
            std::thread::sleep(Duration::from_millis(5));
        }
        board.taken_bytes[card].store(memory_bytes - context_bytes - left, SeqCst);
        board.release(Call::Load);
        let result = child.wait_with_output().unwrap();
        let log = String::from_utf8_lossy(&result.stderr);
        assert!(result.stdout == expected.as_bytes(), "{log}");
        assert_eq!([!log.contains("Planning anew"), card_of(&log) == card], [is_enough; 2], "{log}");
    }
}
