//! Standard error: log lines, the progress bar and the last word on a failure.

use std::cell::RefCell;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::{Mutex, MutexGuard, PoisonError};

use esker::{Progress, Unit};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, fmt, reload};

static BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);

thread_local! {
    static RECORD: RefCell<Option<Vec<u8>>> = const { RefCell::new(None) };
}

/// Sets how much is logged.
pub type LogLevel = reload::Handle<LevelFilter, Registry>;

pub fn start_log() -> LogLevel {
    esker_os::prepare_terminal();
    let (filter, level) = reload::Layer::new(LevelFilter::INFO);
    let lines = fmt::layer().without_time().with_level(false).with_target(false).with_writer(|| AboveBar);
    Registry::default().with(filter).with(lines).init();
    level
}

/// Also returns the lines that `work` logs on this thread.
pub fn recording<T>(work: impl FnOnce() -> T) -> (T, Vec<String>) {
    RECORD.set(Some(Vec::new()));
    let result = work();
    (result, String::from_utf8_lossy(&RECORD.take().unwrap_or_default()).lines().map(str::to_owned).collect())
}

/// Draws one bar for the task in hand. Where standard error is no terminal, names each task once.
pub fn progress(progress: Progress) {
    let mut current = bar();
    current.take_if(|bar| bar.message() != progress.task);
    let bar = current.get_or_insert_with(|| {
        let (template, total) = match progress.unit {
            Unit::Bytes => (
                "{wide_msg}\n{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left",
                indicatif::HumanBytes(progress.total).to_string(),
            ),
            Unit::Items => ("{msg} {wide_bar} {pos}/{len}", progress.total.to_string()),
        };
        let style = ProgressStyle::with_template(template);
        let bar = ProgressBar::new(progress.total).with_style(style.expect("a valid template"));
        if bar.is_hidden() {
            writeln!(io::stderr(), "{} ({total})", progress.task).ok();
        }
        // What an interrupted download left does not count towards the speed.
        bar.set_position(progress.done);
        bar.reset_eta();
        bar.with_message(progress.task.to_owned()).with_finish(ProgressFinish::AndClear)
    });
    bar.set_length(progress.total);
    bar.set_position(progress.done);
    if progress.done >= progress.total {
        bar.finish_and_clear();
    }
}

pub fn end_progress() {
    bar().take();
}

/// A reader that stops listening, as `head` does, is no failure.
pub fn report(error: &anyhow::Error) -> ExitCode {
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    writeln!(io::stderr(), "error: {error}").ok();
    ExitCode::FAILURE
}

fn bar() -> MutexGuard<'static, Option<ProgressBar>> {
    BAR.lock().unwrap_or_else(PoisonError::into_inner)
}

struct AboveBar;

impl Write for AboveBar {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        RECORD.with_borrow_mut(|record| record.iter_mut().for_each(|record| record.extend(line)));
        match &*bar() {
            Some(bar) => bar.suspend(|| io::stderr().write_all(line))?,
            None => io::stderr().write_all(line)?,
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}
