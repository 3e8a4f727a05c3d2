//! How fast the cores run experts in each format, beside how fast they can read RAM and multiply at all.
//!
//!     cargo run --release -p esker-cpu --example expert_speed -- [THREADS] [portable|avx2|avxvnni|avx512]

mod ceilings;

use std::error::Error;
use std::sync::Mutex;

use esker_cpu::{Isa, Workers};
use esker_device::{Cores, ExpertJob, Misses, ROUNDED_BLOCK, Rows};
use esker_model::{Experts, Matrix, MatrixStack};
use esker_os::HugeBuffer;
use esker_quant::{Format, Random, random_rows};

use crate::ceilings::{decode_speed, product_speed, read_speed, time};

/// D and F of Qwen3.6-35B-A3B, at which every format is timed, and of Qwen3.8-Flash-Next.
const QWEN36: [usize; 2] = [2048, 512];
const FLASH_NEXT: [usize; 2] = [2560, 640];

/// Several times the largest cache.
const POOL_BYTES: usize = 1 << 30;
const PROMPT_ROWS: usize = 32;
/// Of an expert that a card leaves to the cores in a span.
const SPAN_USES: [usize; 6] = [1, 3, 6, 12, 24, 48];

const FORMATS: [Format; 19] = {
    use Format::*;
    [
        Q8_0, Q6_K, Q5_1, Q5_K, Q5_0, Q4_K, Q4_0, IQ4_NL, IQ4_XS, MXFP4, Q3_K, IQ3_S, IQ3_XXS, Q2_K, IQ2_S, IQ2_XS,
        Q2_0, IQ2_XXS, IQ1_M,
    ]
};

fn layer_of([width, inner]: [usize; 2], format: Format, down: Format) -> Experts {
    let stack = |format, rows, cols| MatrixStack { format, rows, cols, stride: 0, data: Vec::new().into() };
    let router = Matrix { format, rows: 0, cols: width, data: Vec::new().into() };
    let (gate, up, down) = (stack(format, inner, width), stack(format, inner, width), stack(down, width, inner));
    Experts { used: 8, router, gate, up, down, shared: None }
}

/// The seconds that so many experts take with so many rows each. None of them is in a cache. In a `span` each use has a
/// row of its own, which comes rounded.
fn expert_time(
    workers: &Workers,
    layer: &Experts,
    pool: &[u8],
    next: &mut usize,
    [count, rows]: [usize; 2],
    span: bool,
) -> f64 {
    let all_rows = if span { count * rows } else { rows };
    let values = Random::new(1).values(all_rows * layer.gate.cols, 1.0);
    let codes = Vec::from_iter(values.iter().map(|value| (20.0 * value).clamp(-63.0, 63.0) as i8));
    let scales = &vec![0.05; values.len() / ROUNDED_BLOCK];
    let x = if span { Rows::Rounded { codes: &codes, scales } } else { Rows::Floats(&values) };
    let inputs: Vec<u32> = (0..count * rows).map(|index| (index % all_rows) as u32).collect();
    // On whole cache lines, as the engine's are.
    let (mut jobs, mut room) = (Vec::new(), vec![0.0; inputs.len() * layer.gate.cols + 16]);
    let start = room.as_ptr().align_offset(64);
    let out = &mut room[start..][..inputs.len() * layer.gate.cols];
    time(|| {
        jobs.clear();
        for job in 0..count {
            *next = (*next + 1) % (pool.len() / layer.expert_bytes());
            jobs.push(ExpertJob { offset: *next * layer.expert_bytes(), uses: job * rows..(job + 1) * rows });
        }
        workers.run_experts(&Misses { layer, weights: pool, jobs: &jobs, inputs: &inputs, x }, out);
    })
}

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
    for (name, layer) in FORMATS.map(|it| (it.to_string(), layer_of(QWEN36, it, it))).into_iter().chain(mixed) {
        let expert =
            [&layer.gate, &layer.up, &layer.down].map(|it| random_rows(it.format, it.rows, it.cols, 0.02, 2)).concat();
        let places: Vec<_> = pool.chunks_exact_mut(expert.len()).map(Mutex::new).collect();
        workers.parallel(places.len(), &|index| _ = places[index].lock().map(|mut it| it.copy_from_slice(&expert)));
        // Again for each row, since what a shared machine has to spare comes and goes.
        let ceiling = read_speed(&workers, &pool, &mut next_part, best_streams);
        let mut next = 0;
        let [eight, one, two, four, two_rows, four_rows, prompt] =
            [[8, 1], [1, 1], [2, 1], [4, 1], [8, 2], [8, 4], [8, PROMPT_ROWS]]
                .map(|shape| expert_time(&workers, &layer, &pool, &mut next, shape, false));
        let speed = 8.0 * expert.len() as f64 / eight;
        let products = (8 * PROMPT_ROWS * 3 * layer.gate.rows * layer.gate.cols) as f64 / prompt;
        let [speed, share, products] = [speed / 1e9, 100.0 * speed / ceiling, products / 1e9];
        let [one, two, four] = [one, two, four].map(|seconds| seconds * 1e6);
        print!("| {name} | {speed:.1} | {share:.0}% | {one:.0}, {two:.0}, {four:.0} ");
        println!("| {:.2}, {:.2} | {products:.0} |", two_rows / eight, four_rows / eight);
        if layer.gate.format != layer.down.format
            && let Some(peak) = product_speed(&workers)
            && let [Some(gate), Some(down)] = [&layer.gate, &layer.down].map(|it| decode_speed(&workers, it.format))
        {
            let weights = (layer.gate.rows * layer.gate.cols) as f64;
            let (read, one_use) = (expert.len() as f64 / ceiling, 3.0 * weights / peak);
            // One expert again and again stays in the caches, so this is arithmetic alone. It may beat plain gathers.
            let cached = expert_time(&workers, &layer, &pool[..expert.len()], &mut 0, [48, 1], true) / 48.0;
            let decodings = [2.0 * weights / gate + weights / down, cached - one_use];
            let decoding = decodings[0].min(decodings[1]);
            let cells = SPAN_USES.map(|uses| {
                let count = (512 / uses).min(48);
                let each = expert_time(&workers, &layer, &pool, &mut next, [count, uses], true) / count as f64;
                let [plain, decoded] = [0.0, decoding].map(|it| 100.0 * read.max(it + uses as f64 * one_use) / each);
                format!("{:.0} ({plain:.0}%, {decoded:.0}%)", 1e6 * each)
            });
            let ([read, one_use], [plain, own]) = ([read, one_use].map(|it| 1e6 * it), decodings.map(|it| 1e6 * it));
            let cells = cells.join(" | ");
            span_lines.push(format!("| {name} | {read:.0} | {one_use:.2} | {plain:.1}, {own:.1} | {cells} |"));
        }
    }
    let uses = SPAN_USES.map(|uses| uses.to_string()).join(" | ");
    println!(
        "\n| In a span: µs for an expert, and the share of the ceiling without and with decoding | A plain read \
         | A use's plain products | Decoding: plain, and our own | {uses} |"
    );
    println!("{}|\n{}", "|---".repeat(4 + SPAN_USES.len()), span_lines.join("\n"));
    Ok(())
}
