//! `esker check`.

use std::io::{Write, stdout};
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use clap::Parser;
use esker::devices::{self, DeviceOptions, Wishes};
use esker::{ModelFiles, Options};
use esker_device::conformance::{
    Answers, Formats, Phase, Report, Schedule, Shape, TOLERANCE, TowerAnswers, TowerShape,
};
use esker_device::{KvType, PAGE_TOKENS};
use esker_gpu::TowerLoad;
use esker_model::{Mixer, Model, Tower};
use esker_quant::Format;

use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    /// The model to check [default: random weights at real models' shapes, in every format]
    model: Option<String>,

    /// Check with these device flags too, as in --also "--isa avx2 --threads 4"; may be repeated
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true, value_parser = Arrangement::parse_flags)]
    also: Vec<Arrangement>,

    /// Without MODEL: only these shapes, each by the start of its name; `tower` is the vision tower
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = shape, conflicts_with = "model")]
    shapes: Vec<Subject>,

    /// Without MODEL: only these formats
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = format, conflicts_with = "model")]
    formats: Vec<Format>,

    /// Use 91 tokens in place of 349, and stay within one page of the KV cache
    #[arg(long)]
    short: bool,

    /// Then take steps at this depth too. The tokens before go into the KV cache alone, which is quick
    #[arg(long, value_name = "TOKENS", value_parser = clap::value_parser!(u32).range(..=1 << 20))]
    depth: Option<u32>,

    /// Then read this many more tokens in one step
    #[arg(long, value_name = "TOKENS", default_value_t = 0)]
    read: u16,

    /// Then decode this many more tokens one by one, which turns a small expert cache over
    #[arg(long, value_name = "TOKENS", default_value_t = 0)]
    decode: u16,

    #[command(flatten)]
    options: Options,
}

#[derive(Clone)]
enum Subject {
    Model(Shape),
    Tower,
}

#[derive(Clone, Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
struct Arrangement {
    #[arg(skip)]
    flags: String,

    #[command(flatten)]
    devices: DeviceOptions,
}

impl Arrangement {
    fn parse_flags(flags: &str) -> Result<Arrangement> {
        let first_line = |error: clap::Error| error.to_string().lines().take(1).collect::<String>();
        let parsed = Arrangement::try_parse_from(flags.split_whitespace()).map_err(first_line);
        Ok(Arrangement { flags: flags.to_owned(), ..parsed.map_err(|line| anyhow!(line.replacen("error: ", "", 1)))? })
    }
}

pub fn run(args: Args) -> Result<()> {
    let mut verdicts = Vec::new();
    if let Some(model) = &args.model {
        let files = ModelFiles::open(model, &args.options, &terminal::progress)?;
        verdicts = check(&args, files.model(), &files.model().name.escape_debug().to_string())?;
        if let Some(load) = files.tower_load() {
            verdicts.extend(check_tower(&args, load.tower.clone(), "its tower")?);
        }
    } else {
        let all = Vec::from_iter(Shape::REAL.map(Subject::Model).into_iter().chain([Subject::Tower]));
        let subjects = if args.shapes.is_empty() { &all } else { &args.shapes };
        let formats = if args.formats.is_empty() { Format::ALL } else { &args.formats };
        for subject in subjects {
            for &format in formats {
                verdicts.extend(match subject {
                    Subject::Model(shape) => {
                        check(&args, &shape.build(Formats::all(format), 1), &format!("{} {format}", shape.name))
                    }
                    Subject::Tower => {
                        check_tower(&args, Arc::new(TowerShape::PUBLISHED.build(format, 1)), &format!("tower {format}"))
                    }
                }?);
            }
        }
    }
    let (failed, total) = (verdicts.iter().filter(|&&passed| !passed).count(), verdicts.len());
    ensure!(failed == 0, "{failed} of {total} checks failed; please report this output, with your card and processor");
    Ok(writeln!(stdout(), "{total} of {total} checks are within {}% RMS of the reference", 100.0 * TOLERANCE)?)
}

/// Whether each arrangement passes. All are judged by one run of the reference.
fn check(args: &Args, model: &Model, title: &str) -> Result<Vec<bool>> {
    // With 8-bit activations a few in a hundred of K and V round to the next 4-bit level, which alone is over 3%.
    let rounds = |mixer: &Mixer| matches!(mixer, Mixer::Attention(it) if it.k.format.block_values() > 1);
    ensure!(
        args.options.kv != KvType::Q4_0 || !model.layers.iter().any(|layer| rounds(&layer.mixer)),
        "--kv q4_0 can be checked only on weights that are not quantised; run esker check --kv q4_0 --formats f16"
    );
    let answers = Answers::compute(model, schedule(args, model))?;
    let mut verdicts = Vec::new();
    for (title, devices) in arrangements(args, title) {
        let (report, cache) = judge(&answers, devices)?;
        let worst = |phase| {
            let errors = report.findings.iter().filter(|finding| finding.phase == phase).map(|it| it.error());
            100.0 * errors.fold(0.0, f64::max)
        };
        let (prompt, decode) = (worst(Phase::Prompt), worst(Phase::Decode));
        let verdict = if report.passes() { "ok" } else { "FAILED" };
        writeln!(stdout(), "{verdict:<6} prompt {prompt:>6.3}%  decode {decode:>6.3}%  {title}{cache}")?;
        if args.model.is_some() || !report.passes() {
            writeln!(stdout(), "{report}")?;
        }
        verdicts.push(report.passes());
    }
    Ok(verdicts)
}

/// The tower runs beside a small model, where the plan puts it.
fn check_tower(args: &Args, tower: Arc<Tower>, title: &str) -> Result<Vec<bool>> {
    let answers = TowerAnswers::compute(tower.clone(), TowerAnswers::CELLS)?;
    let (model, load) =
        (Shape::SMALL_DENSE.build(Formats::PUBLISHED, 1), TowerLoad { tower, most_cells: TowerAnswers::CELLS.count() });
    let wishes = Wishes { context: Some(PAGE_TOKENS), span: Some(PAGE_TOKENS), ..Wishes::default() };
    let judge = |(title, options)| {
        let mut pipeline =
            devices::open_seeing(&model, Some(&load), options, &wishes, &terminal::progress)?.into_pipeline(&model);
        let error = answers.judge(pipeline.tower().expect("it was opened with one"))?;
        let verdict = if error <= TOLERANCE { "ok" } else { "FAILED" };
        writeln!(stdout(), "{verdict:<6} worst cell {:>6.3}%{:12}  {title}", 100.0 * error, "")?;
        Ok(error <= TOLERANCE)
    };
    arrangements(args, title).map(judge).collect()
}

/// Each with its title.
fn arrangements<'a>(args: &'a Args, title: &'a str) -> impl Iterator<Item = (String, &'a DeviceOptions)> {
    let others = args.also.iter().map(move |it| (format!("{title} with {}", it.flags), &it.devices));
    std::iter::once((title.to_owned(), &args.options.devices)).chain(others)
}

fn schedule(args: &Args, model: &Model) -> Schedule {
    let vocabulary = model.vocabulary();
    let mut schedule = if args.short { Schedule::short(vocabulary) } else { Schedule::full(vocabulary) };
    if !args.short {
        schedule = schedule.past_sparse_limit(model);
    }
    if let Some(depth) = args.depth {
        schedule = schedule.at_depth(depth as usize);
    }
    if args.read > 0 {
        schedule = schedule.step(&[(0, args.read.into())]);
    }
    schedule.decode(0, args.decode.into()).rewinds().with_kv(args.options.kv)
}

/// Also says what the expert caches did, if there are any.
fn judge(answers: &Answers, options: &DeviceOptions) -> Result<(Report, String)> {
    let capacity = answers.capacity();
    let context = Some(capacity.pages * PAGE_TOKENS);
    let (span, parallel) = (Some(capacity.span), capacity.states);
    let wishes = Wishes { context, span, parallel, saved_prefixes: 0, kv: capacity.kv, ..Wishes::default() };
    let stages = devices::open(answers.model(), options, &wishes, &terminal::progress)?.stages;
    let (mut report, mut cache) = (Report::default(), String::new());
    for mut stage in stages {
        report.findings.extend(answers.judge_layers(&mut *stage.device, stage.layers)?.findings);
        let counters = stage.device.counters();
        let esker_device::Counters { hits, link_misses, core_misses, admissions, core_keys, .. } = counters;
        if hits + link_misses + core_misses > 0 {
            cache += &format!(" ({hits} hits, {link_misses} by link, {core_misses} by cores, {admissions} admitted)");
        }
        if counters.missed_blocks > 0 {
            cache += &format!(" ({} blocks found, {} by link)", counters.found_blocks, counters.missed_blocks);
        }
        if core_keys > 0 {
            cache += &format!(" ({core_keys} keys by cores)");
        }
    }
    Ok((report, cache))
}

fn shape(name: &str) -> Result<Subject, String> {
    let models = || Shape::REAL.into_iter().chain(Shape::SMALL).map(|shape| (shape.name, Subject::Model(shape)));
    let known = || models().chain([("tower", Subject::Tower)]);
    let names = || known().map(|(name, _)| name).collect::<Vec<_>>().join(", ");
    let found = known().find(|(known, _)| known.starts_with(name));
    found.map(|(_, subject)| subject).ok_or_else(|| format!("choose from {}", names()))
}

fn format(name: &str) -> Result<Format, String> {
    let names = || Format::ALL.iter().map(|format| format.name()).collect::<Vec<_>>().join(", ");
    let found = Format::ALL.iter().find(|format| format.name().eq_ignore_ascii_case(name));
    found.copied().ok_or_else(|| format!("choose from {}", names()))
}
