//! The command line.

mod commands;
mod terminal;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

#[derive(Parser)]
#[command(version, about, max_term_width = 120)]
enum Command {
    /// Hold a conversation in the terminal
    Chat(commands::chat::Args),
    /// Write one reply to standard output
    Run(commands::run::Args),
    /// Serve OpenAI's and Anthropic's APIs over HTTP
    Serve(Box<commands::serve::Args>),
    /// Print a text's perplexity, save its logits, or compare them with saved ones
    Score(commands::score::Args),
    /// Show where a model would go and how fast it would run, loading no weights
    Plan(commands::plan::Args),
    /// Measure this machine, and print it as a rig file
    Probe(commands::probe::Args),
    /// Measure speeds, the cache's hit rate and memory
    Bench(commands::bench::Args),
    /// Examine the driver, cards, RAM and disks, and say what to do about each finding
    Doctor(commands::doctor::Args),
    /// Compare this machine's kernels with the reference, layer by layer
    Check(commands::check::Args),
    /// Download a model, and print where it is
    Pull(commands::pull::Args),
    /// List the known models, whether each fits and how fast it would run, and what is stored
    Models(commands::models::Args),
    /// Delete a stored model
    Rm(commands::models::RemoveArgs),
    /// Print a script that completes commands and flags in a shell
    Completions(commands::completions::Args),
}

fn main() -> ExitCode {
    let log_level = terminal::start_log();
    let mut words = std::env::args_os().collect();
    let hints = match commands::serve::translate(&mut words) {
        Ok(hints) => hints,
        Err(error) => return terminal::report(&error),
    };
    let result = match Command::parse_from(words) {
        Command::Chat(args) => commands::chat::run(args),
        Command::Run(args) => commands::run::run(args),
        Command::Serve(args) => commands::serve::run(*args, hints),
        Command::Score(args) => commands::score::run(args),
        Command::Plan(args) => commands::plan::run(args),
        Command::Probe(args) => commands::probe::run(args),
        Command::Bench(args) => commands::bench::run(args, &log_level),
        Command::Doctor(args) => commands::doctor::run(args),
        Command::Check(args) => commands::check::run(args),
        Command::Pull(args) => commands::pull::run(args),
        Command::Models(args) => commands::models::list(args),
        Command::Rm(args) => commands::models::remove(args),
        Command::Completions(args) => commands::completions::run(args, Command::command()),
    };
    terminal::end_progress();
    result.map_or_else(|error| terminal::report(&error), |()| ExitCode::SUCCESS)
}
