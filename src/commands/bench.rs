//! `esker bench`.

mod profile;
mod sweep;

use std::io::{Write, stdout};
use std::ops::ControlFlow;
use std::sync::mpsc::channel;
use std::time::Instant;

use anyhow::{Result, bail};
use esker::engine::{Engine, Event, Generator, Request, Summary};
use esker_device::Counters;
use esker_plan::Forecast;
use esker_quant::Random;

use super::ModelArgs;
use crate::terminal::{self, LogLevel};

/// Prompts are runs of this many consecutive token ids, so that routing drifts as it does within a topic.
const RUN_TOKENS: usize = 128;
const WARM_UP_PROMPT: usize = 1024;
const DECODE_PROMPT: usize = 32;
/// An agent's turn: a tool's result, then a short answer.
const TURN_READ: usize = 1000;
const TURN_REPLY: usize = 128;
const MIB: f64 = (1 << 20) as f64;

#[derive(clap::Args)]
pub struct Args {
    /// Tokens generated to time decoding; 0 skips it
    #[arg(long, value_name = "TOKENS", default_value_t = 384)]
    decode: usize,

    /// Prompt lengths to time; 0 skips them
    #[arg(long, value_name = "TOKENS,...", value_delimiter = ',', default_value = "128,1024,8192")]
    read: Vec<usize>,

    /// Also time an agent's turn (1,000 tokens read, 128 generated) on a conversation of this length
    #[arg(long, value_name = "TOKENS")]
    depth: Option<u32>,

    /// Times to repeat each measurement
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,

    /// Chooses the prompts
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,

    /// Show where the card's time goes, kernel by kernel, in place of the speeds
    #[arg(long, conflicts_with = "json")]
    profile: bool,

    /// Try the plans next to the automatic one, and print a report to send to us
    #[arg(long, conflicts_with_all = ["json", "profile", "decode", "read", "depth"])]
    sweep: bool,

    /// Also log what misses cost, and how each layer of a read shared them out
    #[arg(long)]
    trace: bool,

    /// Print the medians as one line of JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    model: ModelArgs,
}

struct Figure {
    key: String,
    /// Rising.
    samples: Vec<f64>,
    predicted: Option<f64>,
}

struct Bench {
    engine: Engine,
    forecast: Option<Forecast>,
    random: Random,
    runs: usize,
    figures: Vec<Figure>,
}

pub fn run(args: Args, log_level: &LogLevel) -> Result<()> {
    if args.trace {
        log_level.reload(tracing::Level::DEBUG)?;
    }
    if args.sweep {
        return sweep::run(&args);
    } else if args.profile {
        let (files, mut random) = (args.model.open()?, Random::new(args.seed));
        let lengths = args.read.iter().filter(|&&length| length > 0);
        let prompts = lengths.map(|&length| fresh(&mut random, files.model().vocabulary(), length)).collect();
        return profile::run(&files, prompts);
    }
    let began = Instant::now();
    let files = args.model.open()?;
    let engine = files.engine(1, &terminal::progress)?;
    let forecast = files.plan().map(|plan| plan.forecast.clone());
    let mut bench =
        Bench { engine, forecast, random: Random::new(args.seed), runs: args.runs.into(), figures: Vec::new() };
    bench.note("start_s", began.elapsed().as_secs_f64());

    let context = bench.engine.limits().context;
    let prompt = bench.fresh(WARM_UP_PROMPT.min(context / 2));
    bench.complete(prompt, args.decode.max(1))?;
    if args.decode > 0 && bench.fits("decoding", DECODE_PROMPT.saturating_add(args.decode)) {
        bench.decode(args.decode.max(2))?;
    }
    for &length in args.read.iter().filter(|&&length| length > 0) {
        if bench.fits("a read", length.saturating_add(1)) {
            bench.read(length)?;
        }
    }
    if let Some(depth) = args.depth.map(|depth| depth.max(1) as usize)
        && bench.fits("the agent's turns", depth + 1 + bench.runs * (TURN_READ + TURN_REPLY))
    {
        bench.agent_turns(depth)?;
    }
    bench.note_memory()?;
    Ok(writeln!(stdout(), "{}", if args.json { bench.json() } else { bench.table() })?)
}

impl Bench {
    fn decode(&mut self, tokens: usize) -> Result<()> {
        let before = self.engine.counters();
        let (mut drafted, mut accepted) = (0, 0);
        self.measure("decode_tps", |bench| {
            let prompt = bench.fresh(DECODE_PROMPT);
            let (_, summary) = bench.complete(prompt, tokens)?;
            (drafted, accepted) = (drafted + summary.drafted_tokens, accepted + summary.accepted_tokens);
            Ok(summary.decode_speed())
        })?;
        let depth = DECODE_PROMPT + tokens / 2;
        self.predict(|forecast| forecast.decode_tps(depth));
        if drafted > 0 {
            if self.forecast.is_some() {
                tracing::info!("Predictions leave speculation out; --spec 0 compares like with like");
            }
            let steps = (self.runs * (tokens - 1) - accepted) as f64;
            self.note("drafts_per_step", drafted as f64 / steps);
            self.note("acceptance", accepted as f64 / drafted as f64);
        }
        let after = self.engine.counters();
        let change = |count: fn(&Counters) -> u64| (count(&after) - count(&before)) as f64;
        if after.dropped_drafts > 0 && drafted > 0 {
            self.note("dropped_drafts", change(|it| it.dropped_drafts) / drafted as f64);
        }
        let uses = change(|it| it.hits + it.link_misses + it.core_misses);
        if uses > 0.0 {
            self.note("hit_rate", change(|it| it.hits) / uses);
            self.predict(|forecast| forecast.hit_rate(depth));
            self.note("link_miss_rate", change(|it| it.link_misses) / uses);
            self.note("core_miss_rate", change(|it| it.core_misses) / uses);
            if after.guessed > 0 {
                self.note("guessed_per_token", change(|it| it.guessed) / (self.runs * tokens) as f64);
            }
            if after.peer_misses > 0 {
                self.note("peer_miss_rate", change(|it| it.peer_misses) / uses);
            }
            self.note("admissions_per_token", change(|it| it.admissions) / (self.runs * tokens) as f64);
            self.note("experts_cached", after.experts_cached as f64);
            self.note("experts", after.experts as f64);
        }
        Ok(())
    }

    fn read(&mut self, length: usize) -> Result<()> {
        self.measure(&format!("read_{length}_tps"), |bench| {
            let prompt = bench.fresh(length);
            let (_, summary) = bench.complete(prompt, 1)?;
            tracing::debug!(tokens = length, us = summary.read_time.as_micros(), "read");
            Ok(summary.read_speed())
        })?;
        self.predict(|forecast| length as f64 / forecast.read_seconds(length, 0));
        Ok(())
    }

    fn agent_turns(&mut self, depth: usize) -> Result<()> {
        let opening = self.fresh(depth);
        let (mut history, _) = self.complete(opening, 1)?;
        let before = self.engine.counters();
        self.measure("agent_turn_ms", |bench| {
            history.extend(bench.fresh(TURN_READ));
            let summary;
            (history, summary) = bench.complete(std::mem::take(&mut history), TURN_REPLY)?;
            Ok(1000.0 * (summary.read_time + summary.decode_time).as_secs_f64())
        })?;
        self.predict(|it| 1000.0 * (it.read_seconds(TURN_READ, depth) + TURN_REPLY as f64 / it.decode_tps(depth)));
        let after = self.engine.counters();
        let (found, missed) = (after.found_blocks - before.found_blocks, after.missed_blocks - before.missed_blocks);
        if missed > 0 {
            self.note("block_hit_rate", found as f64 / (found + missed) as f64);
        }
        Ok(())
    }

    fn note_memory(&mut self) -> Result<()> {
        self.note("vram_mib", self.engine.counters().vram_bytes as f64 / MIB);
        self.note("peak_ram_mib", esker_os::resident()?.peak as f64 / MIB);
        Ok(())
    }

    fn fits(&self, what: &str, tokens: usize) -> bool {
        let context = self.engine.limits().context;
        if tokens > context {
            tracing::warn!("Skipping {what}: {tokens} tokens do not fit the context of {context}");
        }
        tokens <= context
    }

    fn fresh(&mut self, length: usize) -> Vec<u32> {
        fresh(&mut self.random, self.engine.limits().vocabulary, length)
    }

    /// Returns the prompt with its greedy reply.
    fn complete(&self, mut tokens: Vec<u32>, count: usize) -> Result<(Vec<u32>, Summary)> {
        let request = Request::new(tokens.clone(), count);
        let (sender, result) = channel();
        let sink = move |event| {
            match event {
                Event::Token { token, .. } => tokens.push(token),
                Event::Finished(summary) => _ = sender.send(Ok((std::mem::take(&mut tokens), summary))),
                Event::Failed(failure) => _ = sender.send(Err(failure)),
                Event::Started { .. } | Event::Reading { .. } => {}
            }
            ControlFlow::Continue(())
        };
        self.engine.submit(request, Box::new(sink))?;
        let Ok(result) = result.recv() else { bail!(esker::engine::Refusal::Stopped) };
        Ok(result?)
    }

    fn measure(&mut self, key: &str, mut sample: impl FnMut(&mut Self) -> Result<f64>) -> Result<()> {
        tracing::info!("Measuring {key}");
        let mut samples = (0..self.runs).map(|_| sample(self)).collect::<Result<Vec<_>>>()?;
        samples.sort_by(f64::total_cmp);
        self.figures.push(Figure { key: key.to_owned(), samples, predicted: None });
        Ok(())
    }

    fn note(&mut self, key: &str, value: f64) {
        self.figures.push(Figure { key: key.to_owned(), samples: vec![value], predicted: None });
    }

    /// For the last figure.
    fn predict(&mut self, predict: impl FnOnce(&Forecast) -> f64) {
        if let Some(figure) = self.figures.last_mut() {
            figure.predicted = self.forecast.as_ref().map(predict).map(rounded);
        }
    }

    fn json(&self) -> String {
        let medians = self.figures.iter().map(|figure| (figure.key.clone(), figure.median().into()));
        let predicted =
            self.figures.iter().filter_map(|it| Some((format!("predicted_{}", it.key), it.predicted?.into())));
        serde_json::Value::Object(medians.chain(predicted).collect()).to_string()
    }

    fn table(&self) -> String {
        let line = |figure: &Figure| {
            let spread = match figure.samples[..] {
                [least, .., most] => format!("  ({} to {})", rounded(least), rounded(most)),
                _ => String::new(),
            };
            let predicted = figure.predicted.map_or_else(String::new, |value| format!("  predicted {value}"));
            format!("{:<22}{:>10}{spread}{predicted}", figure.key, figure.median())
        };
        self.figures.iter().map(line).collect::<Vec<_>>().join("\n")
    }
}

impl Figure {
    fn median(&self) -> f64 {
        rounded((self.samples[(self.samples.len() - 1) / 2] + self.samples[self.samples.len() / 2]) / 2.0)
    }
}

fn fresh(random: &mut Random, vocabulary: usize, length: usize) -> Vec<u32> {
    let starts = std::iter::repeat_with(|| random.below(vocabulary));
    starts.flat_map(|start| start..start + RUN_TOKENS).map(|id| (id % vocabulary) as u32).take(length).collect()
}

fn rounded(value: f64) -> f64 {
    let scale = if value < 10.0 { 1000.0 } else { 10.0 };
    (value * scale).round() / scale
}
