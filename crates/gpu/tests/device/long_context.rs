//! Pages that leave the card, on the stand-in driver.

use std::sync::{Arc, Once};
use std::time::Duration;

use esker_device::conformance::{Answers, AttentionShape, Formats, IndexerShape, Schedule, Shape};
use esker_device::{
    Capacity, Cores, Device, Draw, Error, Input, KvType, Misses, Op, PAGE_TOKENS, PageBlocks, PageId, Part, StateId,
    Step, drafting,
};
use esker_fake_driver::Call;
use esker_gpu::plain_cores::PlainCores;
use esker_gpu::{Gpu, Options};
use esker_model::{Mixer, Model};
use esker_quant::Format;

use crate::{MIB, least_cap_mib, open, open_with, rig};

fn shape() -> Shape {
    let indexer = Some(IndexerShape { heads: 2, head_size: 64, blocks_kept: 7 });
    let attention = AttentionShape { indexer, ..Shape::SMALL_DENSE.attention };
    Shape { layers: 3, width: 64, vocabulary: 64, feed_forward: 64, attention, ..Shape::SMALL_DENSE }
}

/// A dense layer and two sparse ones, so that each part of a page has an offset.
fn model() -> Model {
    let mut model = shape().build(Formats::all(Format::F16), 1);
    let Mixer::Attention(first) = &mut model.layers[0].mixer else { unreachable!() };
    first.indexer = None;
    model
}

fn resident(tokens: usize) -> Options {
    Options { resident_tokens: Some(tokens), ..Options::default() }
}

/// Prompts and decode steps read pages in RAM and write to them, and sequences take each other's frames.
#[test]
fn answers_hold_wherever_the_pages_lie() {
    let model = model();
    let schedule = Schedule::new(model.vocabulary()).with_kv(KvType::Int8).step(&[(0, 20)]).at_depth(240);
    let schedule = schedule.at_depth(500).step(&[(2, 20), (0, 1), (1, 9)]).fork(1, 2).decode(2, 2).decode(0, 1);
    let answers = Answers::compute(&model, schedule).unwrap();
    for pages in [1, 2] {
        let mut gpu = open(&rig(86), &model, &answers.capacity(), &resident(pages * PAGE_TOKENS)).unwrap();
        let report = answers.judge(&mut gpu).unwrap();
        assert!(report.passes(), "with {pages} pages on the card\n{report}");
    }
}

/// Sparse layers that keep some tiles and a part of one, and have experts.
fn sparse_with_experts(layers: usize) -> Model {
    let indexer = Some(IndexerShape { heads: 2, head_size: 64, blocks_kept: 43 });
    let attention = AttentionShape { indexer, ..Shape::SMALL_DENSE.attention };
    let shape = Shape { layers, width: 64, vocabulary: 64, attention, ..Shape::SMALL_MOE };
    shape.build(Formats::all(Format::F16), 1)
}

#[test]
fn the_cores_attend_to_their_share_of_the_blocks_in_ram_but_only_beside_misses() {
    let model = sparse_with_experts(2);
    let core_keys = |arch, kv, cached, link_fraction| {
        let schedule = Schedule::new(model.vocabulary()).with_kv(kv).step(&[(0, 20)]).at_depth(730);
        let answers = Answers::compute(&model, schedule.verify(&[(0, 3, 2)]).decode(0, 1)).unwrap();
        let options = Options { most_cached_experts: cached, link_fraction, ..resident(PAGE_TOKENS) };
        let mut gpu = open(&rig(arch), &model, &answers.capacity(), &options).unwrap();
        let report = answers.judge(&mut gpu).unwrap();
        assert!(report.passes(), "{kv} with {link_fraction:?} for the link\n{report}");
        gpu.counters().core_keys
    };
    let [all, half] = [0.0, 0.5].map(|fraction| core_keys(86, KvType::F16, Some(2), Some(fraction)));
    assert!(0 < half && half < all, "{half} of {all}");
    assert!(core_keys(90, KvType::Int8, Some(2), Some(0.0)) > 0 && core_keys(60, KvType::Q4_0, Some(2), Some(0.0)) > 0);
    assert_eq!([core_keys(86, KvType::F16, Some(2), Some(1.0)), core_keys(86, KvType::F16, None, Some(0.0))], [0, 0]);
}

/// Decodes one token at `index` in a sparse layer. Returns the blocks that the card has found, and those it has missed.
fn fetched_blocks(gpu: &mut Gpu, index: usize) -> [u64; 2] {
    let (mut step, before, pages) = (Step::default(), gpu.counters(), Vec::from_iter((0..8).map(PageId)));
    step.push_run(&[0; 8 * PAGE_TOKENS], index..index + 1, &pages, StateId(0));
    gpu.run(&step, Input::Embeddings, &[Op::Attention(1)], &mut []).unwrap();
    let after = gpu.counters();
    [after.found_blocks - before.found_blocks, after.missed_blocks - before.missed_blocks]
}

#[test]
fn a_block_crosses_the_link_once_until_a_page_leaves_the_card() {
    let mut gpu = open(&rig(86), &model(), &longest(), &resident(PAGE_TOKENS)).unwrap();
    assert_eq!(fetched_blocks(&mut gpu, 0), [0, 0]);
    for index in [PAGE_TOKENS, 2 * PAGE_TOKENS] {
        // The same row chooses the same blocks, and all but its own are in RAM.
        let all = 7 * Shape::SMALL_DENSE.attention.kv_heads as u64;
        assert_eq!([(); 3].map(|()| fetched_blocks(&mut gpu, index)), [[0, all], [all, 0], [all, 0]]);
    }
}

/// With few pages the cache has fewer slots than a step wants, and with more it has room for several steps.
#[test]
fn answers_hold_when_blocks_are_found_replaced_or_left_in_ram() {
    let model = sparse_with_experts(6);
    let schedule = Schedule::new(model.vocabulary()).step(&[(0, 20)]).at_depth(760).verify(&[(0, 5, 2)]).decode(0, 4);
    let answers = Answers::compute(&model, schedule).unwrap();
    let found = [0, 20].map(|more| {
        let capacity = Capacity { pages: answers.capacity().pages + more, ..answers.capacity() };
        let options = Options { most_cached_experts: Some(2), link_fraction: Some(1.0), ..resident(PAGE_TOKENS) };
        let mut gpu = open(&rig(86), &model, &capacity, &options).unwrap();
        let report = answers.judge(&mut gpu).unwrap();
        assert!(report.passes(), "with {more} more pages\n{report}");
        gpu.counters().found_blocks
    });
    assert!(0 < found[0] && found[0] < found[1], "{found:?}");
}

/// Attend too late for the card when they are first asked.
struct Late(Once);

impl Cores for Late {
    fn run_experts(&self, misses: &Misses, out: &mut [f32]) {
        PlainCores.run_experts(misses, out);
    }

    fn attend(&self, blocks: &PageBlocks, means: &mut [f32], log_weights: &mut [f32]) {
        self.0.call_once(|| std::thread::sleep(Duration::from_millis(1500)));
        PlainCores.attend(blocks, means, log_weights);
    }

    fn parallel(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        PlainCores.parallel(count, task);
    }

    fn wake(&self) {}

    fn rest(&self) {}
}

#[test]
fn cores_that_attend_too_late_void_one_step() {
    let (model, rig) = (sparse_with_experts(2), rig(86));
    let schedule = Schedule::new(model.vocabulary()).step(&[(0, 20)]).at_depth(260);
    let answers = Answers::compute(&model, schedule).unwrap();
    let options = Options { most_cached_experts: Some(2), link_fraction: Some(0.0), ..resident(PAGE_TOKENS) };
    let mut gpu = open_with(&rig, &model, &answers.capacity(), &options, Arc::new(Late(Once::new()))).unwrap();
    assert!(matches!(answers.judge(&mut gpu), Err(Error::Stalled)));
    let report = answers.judge(&mut gpu).unwrap();
    assert!(report.passes(), "{report}");
}

fn longest() -> Capacity {
    Capacity { layers: 0..3, context: 1 << 18, pages: 1 << 10, states: 2, span: 512, kv: KvType::Int8 }
}

#[test]
fn a_page_crosses_the_link_once_for_a_prompt_and_returns_when_it_is_among_the_newest() {
    let (model, rig) = (model(), rig(86));
    let mut gpu = open(&rig, &model, &longest(), &resident(3 * PAGE_TOKENS)).unwrap();
    // The pages hold anything, which changes no copy.
    let mut copies = |sequence: u32, tokens: std::ops::Range<usize>| {
        let (mut step, before) = (Step::default(), rig.calls(Call::Copy));
        let pages: Vec<_> = (0..8).map(|page| PageId(8 * sequence + page)).collect();
        step.push_run(&[0; 8 * PAGE_TOKENS], tokens, &pages, StateId(sequence));
        gpu.run(&step, Input::Embeddings, &[Op::Attention(0)], &mut []).unwrap();
        rig.calls(Call::Copy) - before
    };
    copies(0, 0..1);
    let for_any_prompt = copies(0, 1..101);
    // A fourth and a fifth page each push the oldest out.
    assert_eq!([256, 512, 768, 1024, 1025].map(|index| copies(0, index..index + 1)), [0, 0, 1, 1, 0]);
    assert_eq!(copies(0, 1026..1126), for_any_prompt + 2);
    // Another sequence takes two frames, and the pages that lost them trade places with its own, one a step.
    assert_eq!([0, 256].map(|index| copies(1, index..index + 1)), [1, 1]);
    assert_eq!([1126, 1127, 1128].map(|index| copies(0, index..index + 1)), [2, 2, 0]);
}

#[test]
fn a_step_that_drafts_for_one_sequence_leaves_the_other_its_pages() {
    let (model, rig) = (shape().build_with_draft(Formats::all(Format::F16), 1), rig(86));
    let mut gpu = open(&rig, &model, &Capacity { layers: 0..4, ..longest() }, &resident(2 * PAGE_TOKENS)).unwrap();
    // The pages hold anything, so a draw may find no finite logit.
    let mut copies = |sequences: u32, ops: &[Op]| {
        let (mut step, before) = (Step::default(), rig.calls(Call::Copy));
        for sequence in 0..sequences {
            step.push_run(&[0; 300], 299..300, &[0, 1].map(|page| PageId(2 * sequence + page)), StateId(sequence));
        }
        step.draws.extend(ops.contains(&Op::Guess).then(|| Draw::greedy(0)));
        assert!(matches!(gpu.run(&step, Input::Embeddings, ops, &mut [0]), Ok(()) | Err(Error::NotFinite)));
        rig.calls(Call::Copy) - before
    };
    let (trunk, guess) = ([Op::Attention(0)], drafting(&model, false));
    copies(2, &trunk);
    assert_eq!([copies(1, &guess), copies(2, &trunk), copies(1, &trunk)], [0, 0, 2]);
}

#[test]
fn a_page_is_saved_with_the_same_bytes_from_ram_and_no_page_moves_for_it() {
    let (model, rig) = (model(), rig(86));
    let mut gpu = open(&rig, &model, &longest(), &resident(PAGE_TOKENS)).unwrap();
    let (first, mut bytes) = (Part::Page(PageId(0)), vec![0; gpu.storage().page_bytes]);
    let expected = Vec::from_iter((0..bytes.len()).map(|index| (index % 251) as u8));
    gpu.write_part(first, &expected).unwrap();
    gpu.write_part(Part::Page(PageId(1)), &bytes).unwrap();
    let before = rig.calls(Call::Copy);
    gpu.read_part(first, &mut bytes).unwrap();
    // Only its index comes from the card.
    assert!(bytes == expected && rig.calls(Call::Copy) == before + 1);
}

#[test]
fn a_card_too_small_for_the_context_keeps_what_fits_and_takes_ram_only_when_it_must() {
    let (model, rig) = (model(), rig(86));
    let whole = open(&rig, &model, &longest(), &Options::default()).unwrap().summary().clone();
    assert_eq!(whole.resident_tokens, 1 << 18);

    let (rig, cap) = (crate::rig(86), (least_cap_mib(&model, &longest(), &Options::default()) + 1) * MIB);
    let options = Options { vram_bytes: Some(cap), ..Options::default() };
    let mut gpu = open(&rig, &model, &longest(), &options).unwrap();
    assert!(cap + 64 * MIB < whole.vram_bytes && gpu.summary().resident_tokens == 512, "{:?}", gpu.summary());

    rig.fail_after(Call::Pin, 0);
    let start = || Schedule::new(model.vocabulary()).with_kv(KvType::Int8).step(&[(0, 3)]);
    let mut judge = |schedule| Answers::compute(&model, schedule).unwrap().judge(&mut gpu);
    assert!(judge(start().fork(0, 1).decode(1, 1)).unwrap().passes());
    let Err(Error::Pinning(message)) = judge(start().fork(0, 1).fork(0, 1)) else { panic!("no RAM was pinned") };
    assert!(message.contains("outgrown the card") && message.contains("--pin-gib"), "{message}");

    // At the far end of the context, with room to stage only a few pages. Those before hold anything.
    rig.stop_failing(Call::Pin);
    let (tokens, pages): (_, Vec<_>) = (vec![0; 1 << 18], (0..1 << 10).map(PageId).collect());
    for (rows, staged) in [(262_000..262_001, None), (262_001..262_018, Some(1..100)), (262_018..262_020, None)] {
        let (mut step, before, mut chosen) = (Step::default(), rig.calls(Call::Copy), vec![0; 7 * rows.len()]);
        step.push_run(&tokens, rows, &pages, StateId(0));
        gpu.run(&step, Input::Embeddings, &[Op::Attention(2)], &mut []).unwrap();
        assert!(staged.is_none_or(|staged| staged.contains(&(rig.calls(Call::Copy) - before))));
        gpu.chosen_blocks(&mut chosen).unwrap();
        assert!(chosen.chunks(7).all(|row| row.is_sorted_by(|a, b| a < b) && row[6] < 262_020 / 4), "{chosen:?}");
    }
    assert!(rig.peak_bytes(0) <= cap as u64);
}

#[test]
fn a_context_that_ram_cannot_hold_either_is_refused() {
    let options = Options { ram_bytes: Some(MIB), ..resident(1024) };
    let Err(Error::Memory(message)) = open(&rig(86), &model(), &longest(), &options) else { panic!("not refused") };
    assert!(message.contains("context of 262144 tokens") && message.contains("lower --context"), "{message}");
}
