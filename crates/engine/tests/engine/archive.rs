//! Conversations in RAM and on disk.

use std::fs;
use std::path::{Path, PathBuf};

use esker_engine::{FinishReason, Folder, Options, Request, Settings, Speculation};
use esker_quant::Random;

use crate::ledger::{Rig, expected, prompt};
use crate::reuse::turn;
use crate::{submit, submit_together};

/// What a page or a state takes in RAM, however small it is.
const BLOCK_BYTES: usize = 2 << 20;

pub fn options(blocks: usize, folder: Option<&Path>) -> Options {
    let folder = folder.map(|path| Folder { path: path.join("kept"), bytes: u64::MAX, model: vec![1] });
    let cache_bytes = blocks * BLOCK_BYTES + BLOCK_BYTES / 2;
    Options { speculation: Speculation::OFF, cache_bytes, folder, ..Options::default() }
}

pub fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let list = |folder: &Path| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let all = list(&folder.join("kept")).flat_map(|inner| list(&inner));
    all.filter(|path| path.extension().is_some_and(|it| it == extension)).collect()
}

#[test]
fn each_turn_reads_from_the_last_shared_boundary_though_thinking_is_dropped_and_others_come_between() {
    let rig = Rig::with(Settings::new(8192, 8192), &options(64, None), true, None);
    let (opening, mut history, mut boundaries, mut shared) = (prompt(1, 5), prompt(2, 4000), vec![4000], 0);
    for number in 0..3 {
        history.extend(prompt(10 + number, 300));
        boundaries.push(history.len());
        rig.take_steps();
        assert_eq!(turn(&rig, &[&history, &opening], &boundaries).1, shared);
        assert_eq!(rig.take_steps()[0], [history.len() + 5 - shared]);
        shared = history.len();
        history.extend(prompt(20 + number, 40));
        boundaries.push(history.len());
        assert_eq!(turn(&rig, &[&prompt(30 + number, 200)], &[50, 120, 195]).1, 0);
    }
    assert_eq!(turn(&rig, &[&history[..4000], &prompt(3, 100)], &[4000, 4095]).1, 4000);
    assert_eq!(turn(&rig, &[&history[..4680], &prompt(4, 100)], &boundaries[..5]).1, 4680);
}

#[test]
fn pages_that_are_still_on_the_device_are_not_copied_back() {
    let rig = Rig::with(Settings { saved_prefixes: 2, ..Settings::new(4096, 4096) }, &options(64, None), true, None);
    let (first, _) = turn(&rig, &[&prompt(1, 1100)], &[1050]);
    turn(&rig, &[&prompt(2, 20)], &[0]);
    assert_eq!(turn(&rig, &[&first[..1050], &[7]], &[0]).1, 1050);
    assert_eq!(rig.log().parts_written, 2);
}

#[test]
fn devices_may_shelve_states_in_half_of_the_limit_and_the_archive_has_what_they_leave() {
    let rig = |saved_prefixes, cache_bytes| {
        let settings = Settings { saved_prefixes, ..Settings::new(4096, 4096) };
        Rig::with(settings, &Options { cache_bytes, ..options(0, None) }, true, None)
    };
    assert_eq!([0, 63, 64, 1000].map(|bytes| rig(4, bytes).log().shelved_states), [0, 1, 2, 5]);
    let cached = |beside_entry: usize| {
        let rig = rig(0, 2 * BLOCK_BYTES + 2304 + beside_entry);
        let (first, _) = turn(&rig, &[&prompt(1, 20)], &[0]);
        turn(&rig, &[&first, &[7]], &[0]).1
    };
    assert_eq!([15, 16].map(cached), [0, 27]);
}

#[test]
fn the_limit_counts_shared_pages_once_and_keeps_what_saves_most() {
    let cached = |blocks| {
        let rig =
            Rig::with(Settings { saved_prefixes: 0, ..Settings::new(4096, 4096) }, &options(blocks, None), true, None);
        let (first, _) = turn(&rig, &[&prompt(1, 1050)], &[0]);
        let (second, _) = turn(&rig, &[&first, &[7]], &[0]);
        // Too long to be kept themselves.
        [&first, &second].map(|text| turn(&rig, &[text, &prompt(2, 2000)], &[0]).1)
    };
    assert_eq!(cached(5), [0, 0]);
    assert_eq!(cached(7), [0, 1066]);
    assert_eq!(cached(8), [1057, 1066]);

    let rig = Rig::with(Settings { saved_prefixes: 0, ..Settings::new(4096, 4096) }, &options(20, None), true, None);
    let (system, _) = turn(&rig, &[&prompt(1, 2000)], &[0]);
    (0..12).for_each(|seed| _ = turn(&rig, &[&prompt(2 + seed, 20)], &[0]));
    assert_eq!(turn(&rig, &[&system, &[7]], &[0]).1, 2007);
}

#[test]
fn an_idle_engine_stops_copying_for_a_request_and_later_copies_only_the_rest() {
    let rig = Rig::with(Settings { saved_prefixes: 1, ..Settings::new(4096, 4096) }, &options(64, None), true, None);
    rig.log().most_parts_read = Some(2);
    let mut text = turn(&rig, &[&prompt(1, 2100)], &[0]).0;
    rig.await_parts_read(3);
    text.push(7);
    let pending = submit(&rig.engine, Request { save_points: vec![0], ..Request::new(text.clone(), 4) });
    // The reply could not end if the engine began a fourth page first.
    rig.log().most_parts_read = Some(3);
    text.extend(pending.wait().unwrap().0);
    rig.log().most_parts_read = None;
    rig.await_parts_read(10);

    // Another conversation takes all of the device's pages.
    turn(&rig, &[&prompt(2, 4000)], &[0]);
    assert_eq!(rig.log().parts_written, 0);
    assert_eq!(turn(&rig, &[&text, &[7]], &[0]).1, text.len() - 1);
    let log = rig.log();
    assert!(log.parts_written == 10 && (10 + 17..=10 + 17 + 2).contains(&log.parts_read), "{}", log.parts_read);
}

#[test]
fn a_parked_reply_goes_on_without_being_read_again() {
    let rig = Rig::with(Settings { parallel: 4, ..Settings::new(1024, 1024) }, &options(64, None), true, None);
    let pending = submit_together(&rig, (0..4).map(|seed| Request::new(prompt(seed, 200), 600)));
    for (seed, pending) in (0..).zip(pending) {
        assert_eq!(pending.wait().unwrap().0, expected(&prompt(seed, 200), 600));
    }
    assert_eq!(rig.take_steps().iter().flatten().sum::<usize>(), 4 * 799);
    assert!(rig.log().parts_written > 0);
}

/// The cached tokens of a prompt, on an engine that is started for it.
fn after_restart(settings: Settings, options: &Options, text: &[u32]) -> usize {
    turn(&Rig::with(settings, options, true, None), &[text], &[600]).1
}

#[test]
fn files_outlive_a_restart_are_private_and_serve_only_their_own_model_and_kv_type() {
    let (folder, settings, text) = (tempfile::tempdir().unwrap(), Settings::new(2048, 2048), prompt(1, 700));
    let own = options(64, Some(folder.path()));
    assert_eq!(after_restart(settings, &own, &text), 0);
    assert_eq!((files(folder.path(), "conversation").len(), files(folder.path(), "block").len()), (2, 5));
    #[cfg(unix)]
    for path in files(folder.path(), "block")[0].ancestors().take(3) {
        assert_eq!(
            std::os::unix::fs::PermissionsExt::mode(&path.metadata().unwrap().permissions()) & 0o077,
            0,
            "{path:?}"
        );
    }
    let with = |change: fn(&mut Folder)| {
        let mut options = own.clone();
        change(options.folder.as_mut().unwrap());
        options
    };
    assert_eq!(after_restart(settings, &with(|folder| folder.model = vec![2]), &text), 0);
    assert_eq!(after_restart(Settings { kv: esker_device::KvType::Int8, ..settings }, &own, &text), 0);
    assert_eq!(after_restart(settings, &own, &text), 600);

    let running = Rig::with(settings, &own, true, None);
    assert_eq!(after_restart(settings, &own, &text), 0);
    drop(running);
    assert_eq!(after_restart(settings, &with(|folder| folder.bytes = 4000), &text), 0);
    assert_eq!(files(folder.path(), "conversation").len(), 4);
}

#[test]
fn forks_edits_cancellations_evictions_and_restarts_never_mix_conversations() {
    for seed in 0..12 {
        let (mut random, folder) = (Random::new(seed), tempfile::tempdir().unwrap());
        let (parallel, saved_prefixes) = (1 + random.below(4), [0, 1, 3, 4, 6, 2][seed as usize / 2]);
        let settings = Settings { parallel, saved_prefixes, ..Settings::new(1200, 20 + random.below(400)) };
        let mut options = options([9, 0, 30][seed as usize % 3], (seed % 3 != 1).then_some(folder.path()));
        options.speculation.drafts = [None, Some(0), Some(3), Some(15)][random.below(4)];
        options.folder.iter_mut().for_each(|folder| folder.bytes = 40_000);
        let is_recurrent = seed % 2 == 0;
        let start = || Rig::with(settings, &options, is_recurrent, is_recurrent.then_some(7));
        let (mut rig, mut known, mut cached, mut restored) = (start(), vec![Vec::new()], 0, 0);
        for round_number in 0..24 {
            let mut round = Vec::new();
            for _ in 0..1 + random.below(4) {
                let mut text: Vec<u32> = known[known.len() - 1 - random.below(known.len().min(7))].clone();
                if text.len() > 900 || random.below(4) == 0 {
                    text.truncate(random.below(text.len().min(900) + 1));
                }
                text.extend(prompt(random.bits(), 1 + random.below(240)));
                let save_points = vec![random.below(text.len()), text.len().saturating_sub(random.below(8))];
                known.push(text[..save_points[1]].to_vec());
                let count = random.below(40);
                let pending = submit(&rig.engine, Request { save_points, ..Request::new(text.clone(), count) });
                round.push((text, count, pending));
            }
            if round_number % 8 == 5 {
                restored += rig.log().parts_written;
                drop(rig);
                rig = start();
            }
            for (text, count, pending) in round {
                if random.below(5) == 0 {
                    pending.cancel.cancel();
                }
                let (tokens, summary) = pending.wait().unwrap();
                assert_eq!(tokens, expected(&text, tokens.len()), "seed {seed}");
                assert!(tokens.len() == count || summary.reason == FinishReason::Cancelled, "seed {seed}");
                cached += summary.cached_tokens;
                known.push([text, tokens].concat());
            }
        }
        assert_eq!((cached > 0, restored > 0), (saved_prefixes > 0 || seed % 3 != 1, seed % 3 != 1), "seed {seed}");
        drop(rig);
        if options.folder.is_some() {
            let sizes = ["block", "conversation"]
                .iter()
                .flat_map(|it| files(folder.path(), it))
                .map(|it| it.metadata().unwrap().len());
            assert!((1..=40_000).contains(&sizes.sum::<u64>()), "seed {seed}");
        }
    }
}
