//! How fast the cores run experts in each format, beside how fast they can read RAM and multiply at all.
//!
//!     cargo run --release -p esker-cpu --example expert_speed -- [THREADS] [portable|avx2|avxvnni|avx512]

mod ceilings;
mod experts;
mod spans;

use std::error::Error;
use std::sync::Mutex;

use esker_cpu::{Isa, Workers};
use esker_device::Cores;
use esker_os::HugeBuffer;
use esker_quant::{Format, random_rows};

use crate::ceilings::read_speed;
use crate::experts::{expert_time, layer_of};

/// D and F of Qwen3.6-35B-A3B, at which every format is timed, and of Qwen3.8-Flash-Next.
const QWEN36: [usize; 2] = [2048, 512];
const FLASH_NEXT: [usize; 2] = [2560, 640];

/// Several times the largest cache.
const POOL_BYTES: usize = 1 << 30;
const PROMPT_ROWS: usize = 32;

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let threads = arguments.next().map(|text| text.parse()).transpose()?;
    let isa = arguments.next().map(|text| text.parse()).transpose()?.unwrap_or_else(Isa::best);
    let workers = Workers::new(threads, isa)?;
    workers.wake();

    let mut pool = HugeBuffer::new(POOL_BYTES)?;
    pool.fill(1);
    let mut next_part = 0;
    let speeds = [0, 1, 2, 3].map(|power| read_speed(&workers, &pool, &mut next_part, 1 << power));
    let best_streams = 1 << (0..speeds.len()).max_by(|&a, &b| speeds[a].total_cmp(&speeds[b])).unwrap_or(0);
    println!("{} threads at {isa}{}", workers.threads(), if workers.uses_gathers() { ", with gathers" } else { "" });
    println!("RAM read in 1, 2, 4 and 8 streams a thread: {:.1?} GB/s", speeds.map(|speed| speed / 1e9));
    print!("\n| Format | 8 experts, GB/s | Of RAM read | 1, 2, 4 experts, µs | 2, 4 rows each, times as long ");
    println!("| {PROMPT_ROWS} rows each, GMAC/s |\n|---|---|---|---|---|---|");
    let [first, second] = [Format::IQ2_S, Format::IQ3_XXS]
        .map(|format| (format!("Flash-Next: {format}, IQ4_NL"), layer_of(FLASH_NEXT, format, Format::IQ4_NL)));
    let mixed = [("Qwen3.6: Q4_K, Q5_K".to_owned(), layer_of(QWEN36, Format::Q4_K, Format::Q5_K)), first, second];
    let mut span_lines = Vec::new();
    let quantised = Format::ALL.iter().filter(|it| !it.is_float());
    for (name, layer) in quantised.map(|&it| (it.to_string(), layer_of(QWEN36, it, it))).chain(mixed) {
        let expert =
            [&layer.gate, &layer.up, &layer.down].map(|it| random_rows(it.format, it.rows, it.cols, 0.02, 2)).concat();
        let places: Vec<_> = pool.chunks_exact_mut(expert.len()).map(Mutex::new).collect();
        workers.parallel(places.len(), &|index| _ = places[index].lock().map(|mut it| it.copy_from_slice(&expert)));
        // Again for each row, since what a shared machine has to spare comes and goes.
        let ceiling = read_speed(&workers, &pool, &mut next_part, best_streams);
        let mut next = 0;
        let [eight, one, two, four, two_rows, four_rows, prompt] =
            [[8, 1], [1, 1], [2, 1], [4, 1], [8, 2], [8, 4], [8, PROMPT_ROWS]]
                .map(|[count, rows]| expert_time(&workers, &layer, &pool, &mut next, &vec![rows; count], false));
        let speed = 8.0 * expert.len() as f64 / eight;
        let products = (8 * PROMPT_ROWS * 3 * layer.gate.rows * layer.gate.cols) as f64 / prompt;
        let [speed, share, products] = [speed / 1e9, 100.0 * speed / ceiling, products / 1e9];
        let [one, two, four] = [one, two, four].map(|seconds| seconds * 1e6);
        print!("| {name} | {speed:.1} | {share:.0}% | {one:.0}, {two:.0}, {four:.0} ");
        println!("| {:.2}, {:.2} | {products:.0} |", two_rows / eight, four_rows / eight);
        if layer.gate.format != layer.down.format {
            span_lines
                .extend(spans::cells(&workers, &layer, &pool, best_streams).map(|it| format!("| {name} | {it} |")));
        }
    }
    println!("\n{}\n{}", spans::heading(), span_lines.join("\n"));
    Ok(())
}
