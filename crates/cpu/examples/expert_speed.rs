//! How fast the cores run experts in each format, beside how fast they can read RAM and multiply at all.
//!
//!     cargo run --release -p esker-cpu --example expert_speed -- [THREADS] [portable|avx2|avxvnni|avx512]

use std::error::Error;
use std::hint::black_box;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use esker_cpu::{Isa, Workers};
use esker_device::{Cores, ExpertJob, Misses, ROUNDED_BLOCK, Rows};
use esker_model::{Experts, Matrix, MatrixStack};
use esker_os::HugeBuffer;
use esker_quant::{Format, Random, random_rows};

/// D and F of Qwen3.6-35B-A3B, at which every format is timed, and of Qwen3.8-Flash-Next.
const QWEN36: [usize; 2] = [2048, 512];
const FLASH_NEXT: [usize; 2] = [2560, 640];

/// Several times the largest cache.
const POOL_BYTES: usize = 1 << 30;
const TIME_PER_FIGURE: Duration = Duration::from_millis(40);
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

/// The median seconds that a call takes.
fn time(mut call: impl FnMut()) -> f64 {
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < 3 || start.elapsed() < TIME_PER_FIGURE {
        let call_start = Instant::now();
        call();
        times.push(call_start.elapsed());
    }
    times.sort();
    times[times.len() / 2].as_secs_f64()
}

/// Starts to bring a line into the second-level cache.
fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Bytes a second when each thread touches every cache line of so many runs of memory side by side, and prefetches.
/// `next` counts the parts of the pool that have been read, so that none is still in a cache.
fn read_speed(workers: &Workers, pool: &[u8], next: &mut usize, streams: usize) -> f64 {
    const TASK_BYTES: usize = 256 << 10;
    // Short, like a call for experts, so that most calls are not interrupted on a busy machine.
    let part_bytes = (48 * TASK_BYTES * workers.threads()).min(POOL_BYTES / 4);
    let (run, ahead) = (TASK_BYTES / streams, (4096 / streams).max(1024));
    let seconds = time(|| {
        *next += 1;
        let part = &pool[*next % (POOL_BYTES / part_bytes) * part_bytes..][..part_bytes];
        workers.parallel(part_bytes / TASK_BYTES, &|task| {
            let (bytes, mut all) = (&part[task * TASK_BYTES..][..TASK_BYTES], 0);
            for line in (0..run).step_by(64) {
                for at in (0..streams).map(|stream| stream * run + line) {
                    prefetch(bytes.as_ptr().wrapping_add(at + ahead));
                    all ^= bytes[at];
                }
            }
            black_box(all);
        });
    });
    part_bytes as f64 / seconds
}

/// Multiplications a second of a plain loop on registers: for each block of 32, its 8-bit products, and the four float
/// operations that its scales and offset take. It decodes nothing.
#[cfg(target_arch = "x86_64")]
fn product_speed(workers: &Workers) -> Option<f64> {
    const ROUNDS: usize = 2000;
    // Six blocks at a time. Registers 12 and 13 hold random bytes, and 14 ordinary floats.
    macro_rules! blocks {
        ($kind:literal, $step:literal, $total:literal, $values:expr) => {
            std::arch::asm!(
                concat!("vmovups ", $kind, "12, [rsi]; vmovups ", $kind, "13, [rsi + 64]; vmovups ", $kind, "14, [rsi + 128]"),
                ".irp sum,6,7,8,9,10,11; vxorps xmm\\sum, xmm\\sum, xmm\\sum; .endr",
                "2:",
                ".irp dot,0,1,2,3,4,5; vxorps xmm\\dot, xmm\\dot, xmm\\dot; .endr",
                concat!(".rept 8; .irp dot,0,1,2,3,4,5; ", $step, "; .endr; .endr"),
                concat!(".irp dot,0,1,2,3,4,5; ", $total, "; vcvtdq2ps ", $kind, "\\dot, ", $kind, "\\dot; .endr"),
                concat!(".irp sum,6,7,8,9,10,11; vmulps ", $kind, "15, ", $kind, "14, ", $kind, "14"),
                concat!("vfmadd231ps ", $kind, "\\sum, ", $kind, "14, ", $kind, "14; vfmadd231ps ", $kind, "\\sum, ", $kind, "0, ", $kind, "15; .endr"),
                "dec rcx; jnz 2b; vzeroupper",
                in("rsi") $values, inout("rcx") ROUNDS => _, clobber_abi("sysv64"), options(nostack, readonly),
            )
        };
    }
    let lanes = match workers.isa() {
        Isa::Avx512 => 16,
        Isa::Avx2 | Isa::AvxVnni => 8,
        Isa::Portable => return None,
    };
    let (mut bytes, isa, tasks) = ([0u8; 192], workers.isa(), 16 * workers.threads());
    Random::new(1).fill(&mut bytes);
    bytes[128..].copy_from_slice(bytemuck::cast_slice(&Random::new(2).values(16, 1.0)));
    // SAFETY: the workers have these instructions, which read only `bytes`.
    let task = |_| unsafe {
        match isa {
            Isa::Avx512 => blocks!("zmm", "vpdpbusd zmm\\dot, zmm12, zmm13", "", bytes.as_ptr()),
            Isa::AvxVnni => blocks!("ymm", "{{vex}} vpdpbusd ymm\\dot, ymm12, ymm13", "", bytes.as_ptr()),
            _ => blocks!(
                "ymm",
                "vpmaddubsw ymm15, ymm12, ymm13; vpaddw ymm\\dot, ymm\\dot, ymm15",
                "vpmaddwd ymm\\dot, ymm\\dot, ymm13",
                bytes.as_ptr()
            ),
        }
    };
    Some((tasks * ROUNDS * 6 * 32 * lanes) as f64 / time(|| workers.parallel(tasks, &task)))
}

#[cfg(not(target_arch = "x86_64"))]
fn product_speed(_: &Workers) -> Option<f64> {
    None
}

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
    let (mut jobs, mut out) = (Vec::new(), vec![0.0; inputs.len() * layer.gate.cols]);
    time(|| {
        jobs.clear();
        for job in 0..count {
            *next = (*next + 1) % (pool.len() / layer.expert_bytes());
            jobs.push(ExpertJob { offset: *next * layer.expert_bytes(), uses: job * rows..(job + 1) * rows });
        }
        workers.run_experts(&Misses { layer, weights: pool, jobs: &jobs, inputs: &inputs, x }, &mut out);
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
        {
            let (read, one_use) =
                (expert.len() as f64 / ceiling, (3 * layer.gate.rows * layer.gate.cols) as f64 / peak);
            // One expert again and again stays in the caches, so this is arithmetic alone.
            let cached = expert_time(&workers, &layer, &pool[..expert.len()], &mut 0, [48, 1], true) / 48.0;
            let decoding = cached - one_use;
            let cells = SPAN_USES.map(|uses| {
                let count = (512 / uses).min(48);
                let each = expert_time(&workers, &layer, &pool, &mut next, [count, uses], true) / count as f64;
                let [plain, decoded] = [0.0, decoding].map(|it| 100.0 * read.max(it + uses as f64 * one_use) / each);
                format!("{:.0} ({plain:.0}%, {decoded:.0}%)", 1e6 * each)
            });
            let [read, one_use, decoding] = [read, one_use, decoding].map(|seconds| 1e6 * seconds);
            span_lines.push(format!("| {name} | {read:.0} | {one_use:.2} | {decoding:.0} | {} |", cells.join(" | ")));
        }
    }
    let uses = SPAN_USES.map(|uses| uses.to_string()).join(" | ");
    println!(
        "\n| In a span: µs for an expert, and the share of the ceiling without and with decoding | A plain read \
         | A use's plain products | Decoding | {uses} |"
    );
    println!("{}|\n{}", "|---".repeat(4 + SPAN_USES.len()), span_lines.join("\n"));
    Ok(())
}
