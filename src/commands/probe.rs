//! `esker probe`.

use std::io::{Write, stdout};

use anyhow::Result;
use esker::devices::{DeviceOptions, Gpus, Machine, link_speed};
use esker_cpu::Isa;

#[derive(clap::Args)]
pub struct Args {
    /// The cards to measure, as nvidia-smi numbers them, then AMD's [default: all]
    #[arg(long, value_name = "none|N,...")]
    gpus: Option<Gpus>,

    /// Threads that compute [default: one for each physical core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,

    /// The processor's instruction set [default: the best that it has]
    #[arg(long, value_name = "portable|avx2|avxvnni|avx512")]
    isa: Option<Isa>,

    /// Use only this many of each card's multiprocessors
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    sms: Option<u32>,

    /// Slow each card's link to this many GB/s
    #[arg(long, value_name = "GBS", value_parser = link_speed)]
    link_gbs: Option<f64>,
}

pub fn run(Args { gpus, threads, isa, sms, link_gbs }: Args) -> Result<()> {
    let machine = Machine::open(&DeviceOptions { gpus, threads, isa, sms, link_gbs, ..DeviceOptions::default() })?;
    Ok(writeln!(stdout(), "{}", machine.rig(true)?.to_json())?)
}
