//! `esker bench --profile`: where the card's time goes.

use std::io::{Write, stdout};
use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, ensure};
use esker::ModelFiles;
use esker::engine::Pipeline;
use esker_device::{Cells, Draw, KernelTime, PageId, Pixels, StateId, Step};
use esker_quant::Random;

use crate::terminal;

/// Enough tokens to average over. Each is slow here, as its kernels run one at a time.
const DECODED: usize = 32;

/// A token and its usual drafts.
const WINDOW: usize = 3;

/// Encodes the largest square picture if a card has a tower. Reads each prompt, and then decodes after the last one.
pub fn run(files: &ModelFiles, prompts: Vec<Vec<u32>>) -> Result<()> {
    let (mut pipeline, settings) = files.pipeline(&files.wishes(), &terminal::progress)?;
    let is_on_card = files.plan().is_some_and(|plan| plan.tower.is_some_and(|tower| tower.stage.is_some()));
    if let Some(load) = files.tower_load().filter(|_| is_on_card) {
        let side = load.most_cells.isqrt();
        let mut values = vec![0; 3 * (side * load.tower.cell_side()).pow(2)];
        Random::new(1).fill(&mut values);
        pipeline.start_profile();
        pipeline
            .tower()
            .map(|tower| tower.encode(Pixels { cells: Cells { rows: side, cols: side }, values }))
            .transpose()?;
        print(&format!("Encoding a picture of {side} × {side} tokens"), &pipeline.finish_profile()?)?;
    }
    let pages: Vec<_> = (0..settings.pages() as u32).map(PageId).collect();
    let advance = |pipeline: &mut Pipeline, tokens: &[u32], range: Range<usize>| -> Result<u32> {
        let (mut step, mut next) = (Step { wants_only_draws: range.len() > WINDOW, ..Step::default() }, [0; WINDOW]);
        let next = &mut next[..if range.len() == WINDOW { WINDOW } else { 1 }];
        step.draws.extend((range.len() - next.len()..range.len()).map(Draw::greedy));
        step.push_run(tokens, range, &pages, StateId(0));
        pipeline.run(&step, next)?;
        Ok(next[next.len() - 1])
    };
    let mut tokens = Vec::new();
    for prompt in prompts {
        tokens = prompt;
        ensure!(
            tokens.len() + (1 + WINDOW) * DECODED <= settings.context,
            "{} tokens do not fit; lower --read",
            tokens.len()
        );
        pipeline.start_profile();
        let mut next = 0;
        for start in (0..tokens.len()).step_by(settings.span) {
            next = advance(&mut pipeline, &tokens, start..tokens.len().min(start + settings.span))?;
        }
        print(&format!("Reading {} tokens", tokens.len()), &pipeline.finish_profile()?)?;
        tokens.push(next);
    }
    ensure!(!tokens.is_empty(), "--profile needs a prompt; give --read a length above 0");
    pipeline.start_profile();
    for _ in 0..DECODED {
        tokens.push(advance(&mut pipeline, &tokens, tokens.len() - 1..tokens.len())?);
    }
    print(&format!("Decoding {DECODED} tokens after them"), &pipeline.finish_profile()?)?;

    // Consecutive ids, as in the prompts.
    let (first, last) = (tokens.len() - 1, tokens[tokens.len() - 1]);
    tokens.extend((1..WINDOW * DECODED).map(|ahead| ((last as usize + ahead) % files.model().vocabulary()) as u32));
    pipeline.start_profile();
    for start in (first..tokens.len()).step_by(WINDOW) {
        advance(&mut pipeline, &tokens, start..start + WINDOW)?;
    }
    print(&format!("{DECODED} steps of {WINDOW} rows, as drafts are checked"), &pipeline.finish_profile()?)?;

    if pipeline.has_draft_layer() {
        pipeline.start_profile();
        for token in tokens.split_off(tokens.len() - DECODED) {
            let (mut step, index) = (Step::default(), tokens.len());
            tokens.push(token);
            step.draws.push(Draw::greedy(0));
            step.push_run(&tokens, index..index + 1, &pages, StateId(0));
            pipeline.draft(&step, false, &mut [0], &mut [0.0])?;
        }
        print(&format!("{DECODED} guesses of the draft layer"), &pipeline.finish_profile()?)?;
    }
    Ok(())
}

fn print(title: &str, times: &[KernelTime]) -> Result<()> {
    ensure!(!times.is_empty(), "--profile times a card's kernels, and no card is in use; drop the flag");
    let (mut out, total) = (stdout(), times.iter().map(|time| time.total).sum::<Duration>().as_secs_f64());
    writeln!(out, "{title}: {:.2} ms in kernels\n share  launches   µs each  kernel", 1e3 * total)?;
    for KernelTime { name, variant, launches, total: own } in times {
        let (share, each) = (100.0 * own.as_secs_f64() / total, 1e6 * own.as_secs_f64() / *launches as f64);
        writeln!(out, "{share:>5.1}% {launches:>9} {each:>9.1}  {name} {variant}")?;
    }
    Ok(writeln!(out)?)
}
