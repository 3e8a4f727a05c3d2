use std::ops::ControlFlow;
use std::sync::mpsc::channel;

use esker_device::conformance::{Formats, Shape};
use esker_device::reference::Reference;
use esker_engine::{
    Allowed, Engine, Event, FinishReason, Generator, Options, Pipeline, Request, Sampling, Settings, Speculation,
    Stage, Summary, TokenMask,
};
use esker_model::Model;
use esker_quant::Format;

use crate::ledger::{Rig, expected, prompt};
use crate::{complete, submit};

fn options(drafts: Option<usize>, least_confidence: f32) -> Options {
    Options { speculation: Speculation { drafts, least_confidence }, ..Options::default() }
}

fn drafting(drafts: usize, least_confidence: f32, right_in_ten: u64) -> Rig {
    let settings = Settings { parallel: 4, ..Settings::new(2048, 64) };
    Rig::with(settings, &options(Some(drafts), least_confidence), true, Some(right_in_ten))
}

/// Checks the reply.
fn reply(rig: &Rig, count: usize) -> Summary {
    let (tokens, summary) = complete(&rig.engine, Request::new(prompt(1, 40), count));
    assert_eq!((tokens, summary.generated_tokens), (expected(&prompt(1, 40), count), count));
    summary
}

#[test]
fn a_window_ends_with_the_reply_and_its_drafts_are_counted() {
    let rig = drafting(3, 0.0, 10);
    let summary = reply(&rig, 11);
    assert_eq!(rig.take_steps(), [[40], [4], [4], [2]]);
    assert_eq!((summary.drafted_tokens, summary.accepted_tokens), (7, 7));
    let summary = reply(&drafting(3, 0.0, 0), 11);
    assert_eq!((summary.drafted_tokens, summary.accepted_tokens), (24, 0));
}

#[test]
fn guesses_that_the_layer_is_unsure_of_are_dropped() {
    let share = |least_confidence| {
        let summary = reply(&drafting(1, least_confidence, 6), 1000);
        summary.accepted_tokens as f64 / summary.drafted_tokens as f64
    };
    assert!((share(0.0) - 0.6).abs() < 0.06 && (share(0.5) - 0.75).abs() < 0.06);
}

#[test]
fn drafts_that_a_card_drops_change_no_reply_even_if_they_were_right() {
    let settings = Settings { parallel: 4, ..Settings::new(2048, 64) };
    let rig = Rig::with(settings, &options(None, 0.0), true, Some(7));
    rig.log().dropped = Some([0; 2]);
    let mut seed = 0;
    while rig.log().dropped.unwrap().iter().any(|&count| count < 20) {
        let texts = Vec::from_iter((0..=seed % 3).map(|user| prompt(10 * seed + user, 40)));
        let replies = Vec::from_iter(texts.iter().map(|text| submit(&rig.engine, Request::new(text.clone(), 300))));
        for (text, reply) in texts.iter().zip(replies) {
            assert_eq!(reply.wait().unwrap().0, expected(text, 300));
        }
        seed += 1;
        assert!(seed < 200, "{:?}", rig.log().dropped);
    }
    assert!(rig.engine.counters().dropped_drafts > 0);
}

#[test]
fn a_stop_string_or_token_within_the_drafts_ends_the_reply_there() {
    // After the first token come a, EN, D, b and c. The sink finds END when it is sent D, the last token allowed.
    let (rig, text) = (drafting(5, 0.0, 10), prompt(1, 40));
    let answer = expected(&text, 6);
    for max_tokens in [4, 5, 100] {
        let (sender, events) = channel();
        let mut sent = Vec::new();
        let sink = move |event| {
            match event {
                Event::Token { token, .. } => sent.push(token),
                Event::Finished(summary) => sender.send((sent.clone(), summary)).unwrap(),
                _ => {}
            }
            if sent.len() == 4 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        rig.engine.submit(Request::new(text.clone(), max_tokens), Box::new(sink)).unwrap();
        let (sent, summary) = events.recv().unwrap();
        assert_eq!((&sent[..], summary.generated_tokens, summary.reason), (&answer[..4], 4, FinishReason::Cancelled));

        let sequel = [&text[..], &sent, &[9]].concat();
        let (tokens, summary) =
            complete(&rig.engine, Request { save_points: vec![0], ..Request::new(sequel.clone(), 3) });
        assert_eq!((tokens, summary.cached_tokens), (expected(&sequel, 3), 43));
    }
    let (tokens, summary) = complete(&rig.engine, Request { stop_tokens: vec![answer[3]], ..Request::new(text, 100) });
    assert_eq!((&tokens[..], summary.reason, summary.generated_tokens), (&answer[..3], FinishReason::Stop, 4));
}

/// A draft layer that is the model's only layer over again, so that it is often right and often wrong.
fn model() -> Model {
    let shape = Shape { layers: 1, width: 64, vocabulary: 32, feed_forward: 32, experts: None, ..Shape::SMALL_HYBRID };
    let mut model = shape.build_with_draft(Formats::all(Format::F32), 1);
    let draft = model.draft.as_mut().unwrap();
    let passes_embedding = (0..64 * 128).map(|index| f32::from(index / 128 == index % 128));
    draft.join.data = passes_embedding.flat_map(f32::to_le_bytes).collect::<Vec<u8>>().into();
    Model { residual_scale: 0.5, ..model }
}

fn engine(model: &Model, drafts: Option<usize>, pipeline_windows: Option<bool>) -> Engine {
    let (settings, all) = (Settings { parallel: 3, ..Settings::new(1024, 64) }, model.layers.len());
    let stage = |layers: std::ops::Range<usize>| Stage {
        device: Box::new(Reference::new(model, settings.capacity(layers.clone()))),
        layers,
    };
    let stages = if all > 1 { vec![stage(0..1), stage(1..all)] } else { vec![stage(0..1)] };
    Engine::start(Pipeline::new(model, stages), settings, &Options { pipeline_windows, ..options(drafts, 0.0) })
        .unwrap()
}

/// Forbids the token after the last one, and forces every seventh.
struct Rule(Vec<u32>);

impl TokenMask for Rule {
    fn allowed(&mut self, bits: &mut [u32]) -> Result<Allowed, String> {
        bits.fill(!(2 << self.0.last().map_or(0, |last| last % 31)));
        Ok(if self.0.len() % 7 == 6 { Allowed::Only(self.0.len() as u32 % 32) } else { Allowed::Masked })
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        self.0.push(token);
        Ok(())
    }

    fn rewind(&mut self, count: usize) -> Result<(), String> {
        self.0.truncate(self.0.len() - count);
        Ok(())
    }
}

/// Greedy, sampled, and sampled with every cut, penalty and a mask.
fn requests() -> [Request; 3] {
    let plain = || Request { top_logprobs: Some(0), ..Request::new((0..20).map(|index| index % 7).collect(), 50) };
    let sampled = Sampling { temperature: 0.5, seed: Some(3), ..Sampling::default() };
    let limited = Sampling {
        top_k: 5,
        top_p: 0.9,
        min_p: 0.05,
        repeat_penalty: 1.2,
        repeat_window: 4,
        presence_penalty: 0.2,
        frequency_penalty: 0.05,
        ..sampled.clone()
    };
    [
        plain(),
        Request { sampling: sampled, ..plain() },
        Request { sampling: limited, mask: Some(Box::new(Rule(Vec::new()))), ..plain() },
    ]
}

#[test]
fn drafts_change_no_reply_alone_or_in_a_batch() {
    let replies = |engine: &Engine, together: bool| -> Vec<Vec<Event>> {
        let pending = requests().into_iter().map(|request| submit(engine, request).events);
        let all = |events: std::sync::mpsc::Receiver<Event>| events.iter().collect();
        if together { pending.collect::<Vec<_>>().into_iter().map(all).collect() } else { pending.map(all).collect() }
    };
    let tokens = |events: &[Event]| -> Vec<(u32, f32)> {
        let token = |event: &Event| {
            if let Event::Token { token, logprobs } = event { Some((*token, logprobs.as_ref()?.chosen)) } else { None }
        };
        events.iter().filter_map(token).collect()
    };
    let with_layer = model();
    let without = Model { draft: None, layers: with_layer.layers[..1].to_vec(), ..with_layer.clone() };
    let plain = replies(&engine(&without, Some(0), None), false);
    for (model, drafts, ahead, together) in [
        (&with_layer, Some(3), Some(false), false),
        (&with_layer, Some(15), Some(false), true),
        (&with_layer, None, None, true),
        (&with_layer, Some(3), Some(true), false),
        (&with_layer, Some(3), None, false),
        (&without, Some(4), None, false),
    ] {
        let engine = engine(model, drafts, ahead);
        for (index, (events, plain)) in replies(&engine, together).iter().zip(&plain).enumerate() {
            assert!(tokens(events) == tokens(plain) && tokens(plain).len() == 50, "{drafts:?} drafts, request {index}");
            let Some(&Event::Finished(Summary { drafted_tokens, accepted_tokens, .. })) = events.last() else {
                panic!()
            };
            let must_draft = drafts.is_some() && (model.draft.is_some() || index == 0);
            assert!(
                !must_draft || accepted_tokens > 0 && (index == 0 || accepted_tokens < drafted_tokens),
                "{drafts:?} drafts, request {index}: {accepted_tokens} of {drafted_tokens}"
            );
        }
    }
}

#[test]
fn sampled_speculation_keeps_the_distribution() {
    const REPLIES: u64 = 300;
    let (model, text) = (model(), vec![1, 2, 3]);
    let engine = engine(&model, Some(3), None);
    // Each token's rank among the model's probabilities, spread over its own share of them, is uniform.
    let (mut bins, mut drafted, mut accepted, mut random) = ([0.0f64; 10], 0, 0, esker_quant::Random::new(1));
    let layers = 0..model.layers.len();
    let device = Box::new(Reference::new(&model, Settings::new(16, 16).capacity(layers.clone())));
    let mut scorer = Pipeline::new(&model, vec![Stage { device, layers }]);
    for seed in 0..REPLIES {
        let sampling = Sampling { temperature: 1.0, seed: Some(seed), ..Sampling::default() };
        let (tokens, summary) = complete(&engine, Request { sampling, ..Request::new(text.clone(), 6) });
        (drafted, accepted) = (drafted + summary.drafted_tokens, accepted + summary.accepted_tokens);
        let count = |row: usize, logits: &[f32]| {
            if let Some(&token) = row.checked_sub(text.len()).and_then(|index| tokens.get(index + 1)) {
                let all = esker_device::reference::math::softmax(logits);
                let own = all[token as usize];
                let rank = all.iter().filter(|&&other| other > own).sum::<f32>() + random.uniform() * own;
                bins[((10.0 * rank) as usize).min(9)] += 1.0;
            }
            Ok::<_, esker_device::Error>(())
        };
        scorer.score(&[&text[..], &tokens].concat(), 16, count).unwrap();
    }
    let mean = bins.iter().sum::<f64>() / 10.0;
    let chi_squared: f64 = bins.iter().map(|count| (count - mean).powi(2) / mean).sum();
    // With nine degrees of freedom, chance passes 27.9 once in a thousand times.
    assert!(mean == 150.0 && chi_squared < 27.9, "{bins:?}");
    assert!(accepted > 300 && drafted > accepted + 300, "{accepted} of {drafted}");
}
