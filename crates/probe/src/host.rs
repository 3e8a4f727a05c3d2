//! The RAM's bandwidth, and the cores' speed on experts.

use std::hint::black_box;
use std::sync::Mutex;
use std::time::Duration;

use esker_cpu::Workers;
use esker_device::{Cores, DECODE_ROWS, Error, ExpertJob, Misses, Result, Rows};
use esker_gpu::driver::Context;
use esker_model::{Experts, Matrix, MatrixStack};
use esker_os::{HUGE_PAGE_BYTES, HugeBuffer};
use esker_plan::rig::CoreSpeeds;
use esker_quant::{Format, Random, random_rows};

use crate::timing::{in_turn, rounded, speed_over};

/// For one figure in one pass, and for all.
const FIGURE: Duration = Duration::from_millis(30);
const ALL_PASSES: Duration = Duration::from_millis(2000);

/// An expert of Qwen3.6-35B-A3B.
const WIDTH: usize = 2048;
const INNER: usize = 512;
const WEIGHTS: usize = 3 * INNER * WIDTH;

/// Caches grow with the cores, and the experts must be in none.
const POOL_BYTES_PER_THREAD: usize = 48 << 20;
const POOL_BYTES: [usize; 2] = [128 << 20, 768 << 20];

/// A layer's misses, and the rows of each in a prompt: more than a decode step has, whose kernels differ.
const EXPERTS_AT_ONCE: usize = 4;
const PROMPT_ROWS: usize = 2 * DECODE_ROWS;

/// The RAM's GB/s for the cores and the link of `card` together, what each core does, and the GB/s at which all stage
/// experts for that card. Together the workers are like so many fast `cores`.
pub fn measure(workers: &Workers, cores: f64, card: Option<&Context>) -> Result<(f64, CoreSpeeds, Option<f64>)> {
    let available = esker_os::ram().map_or(usize::MAX, |ram| ram.available);
    let bytes = (workers.threads() * POOL_BYTES_PER_THREAD).min(available / 4).clamp(POOL_BYTES[0], POOL_BYTES[1]);
    let mut pool = spread_over_nodes(workers, bytes)?;
    workers.wake();
    let measured = in_turn(ALL_PASSES, || one_pass(workers, &mut pool, card));
    workers.rest();
    let [reading, stream_gbs, lookup_gmacs, prompt_gmacs, staging_gbs] = measured?;
    let per_core = |speed: f64| rounded(speed / cores);
    let speeds = CoreSpeeds {
        stream_gbs: per_core(stream_gbs),
        lookup_gmacs: per_core(lookup_gmacs),
        prompt_gmacs: per_core(prompt_gmacs),
    };
    Ok((reading.max(stream_gbs), speeds, Some(staging_gbs).filter(|&gbs| gbs > rounded(0.0))))
}

/// A page lies on the NUMA node of the core that first writes it. All workers load a model's experts, so all write here.
fn spread_over_nodes(workers: &Workers, bytes: usize) -> Result<HugeBuffer> {
    let mut pool = HugeBuffer::new(bytes)
        .map_err(|error| Error::Memory(format!("cannot take RAM to measure with: {error}; close other programs")))?;
    write_in_parallel(workers, pool.chunks_mut(HUGE_PAGE_BYTES), |page| page.fill(1));
    Ok(pool)
}

fn write_in_parallel<'a>(
    workers: &Workers,
    parts: impl Iterator<Item = &'a mut [u8]>,
    write: impl Fn(&mut [u8]) + Sync,
) {
    let parts: Vec<_> = parts.map(Mutex::new).collect();
    workers.parallel(parts.len(), &|index| _ = parts[index].lock().map(|mut part| write(&mut part)));
}

/// For all workers: the RAM's GB/s, the `CoreSpeeds`, and the GB/s of staging, which is 0 where that cannot be timed.
fn one_pass(workers: &Workers, pool: &mut [u8], card: Option<&Context>) -> Result<[f64; 5]> {
    let plain = Layer::fill(workers, Format::Q4_K, pool);
    let (alone, expert_bytes) = (plain.reading_gbs(workers)?, plain.experts.expert_bytes());
    // Few threads cannot keep the RAM busy.
    let beside_link = card.map(|card| crate::cards::beside_uploads(card, || plain.reading_gbs(workers))).transpose()?;
    let (one_row, many_rows) = (plain.gmacs(workers, 1)?, plain.gmacs(workers, PROMPT_ROWS)?);
    let stream_gbs = one_row * expert_bytes as f64 / WEIGHTS as f64;
    // The first row counts for at most half of the time.
    let all_time = PROMPT_ROWS as f64 / many_rows;
    let further_rows = (PROMPT_ROWS - 1) as f64 / (all_time - (1.0 / one_row).min(all_time / 2.0));
    // Flash-Next's packs mix these two evenly, and their books differ in size.
    let mut lookup_time = 0.0;
    for format in [Format::IQ2_S, Format::IQ3_XXS] {
        lookup_time += 0.5 / Layer::fill(workers, format, pool).gmacs(workers, 1)?;
    }
    let staging = card.and_then(|card| esker_gpu::staging_speed(card, workers, pool).ok()).unwrap_or(0.0);
    Ok([alone.max(beside_link.unwrap_or(0.0)), stream_gbs, 1.0 / lookup_time, further_rows, staging / 1e9])
}

/// As many copies of one expert as the pool holds.
struct Layer<'a> {
    experts: Experts,
    weights: &'a [u8],
}

impl<'a> Layer<'a> {
    fn fill(workers: &Workers, format: Format, pool: &'a mut [u8]) -> Self {
        let stack = |rows, cols| MatrixStack { format, rows, cols, stride: 0, data: Vec::new().into() };
        let router = Matrix { format, rows: 0, cols: WIDTH, data: Vec::new().into() };
        let (gate, up, down) = (stack(INNER, WIDTH), stack(INNER, WIDTH), stack(WIDTH, INNER));
        let expert = random_rows(format, 3 * INNER, WIDTH, 0.02, 1);
        write_in_parallel(workers, pool.chunks_exact_mut(expert.len()), |place| place.copy_from_slice(&expert));
        Self { experts: Experts { used: EXPERTS_AT_ONCE, router, gate, up, down, shared: None }, weights: pool }
    }

    fn count(&self) -> usize {
        self.weights.len() / self.experts.expert_bytes()
    }

    /// Comparing equal copies reads both at full speed.
    fn reading_gbs(&self, workers: &Workers) -> Result<f64> {
        let (pairs, bytes) = (self.count() / 2, self.experts.expert_bytes());
        let expert = |index: usize| &self.weights[index * bytes..][..bytes];
        speed_over(FIGURE, 1e9, |passes| {
            workers.parallel(passes * pairs, &|at| _ = black_box(expert(at % pairs) == expert(pairs + at % pairs)));
            Ok(passes * 2 * pairs * bytes)
        })
    }

    fn gmacs(&self, workers: &Workers, rows: usize) -> Result<f64> {
        let x = Random::new(1).values(rows * WIDTH, 1.0);
        let inputs: Vec<u32> = (0..EXPERTS_AT_ONCE * rows).map(|index| (index % rows) as u32).collect();
        let (mut out, mut next) = (vec![0.0; inputs.len() * WIDTH], 0);
        speed_over(FIGURE, 1e9, |calls| {
            for _ in 0..calls {
                let jobs: [_; EXPERTS_AT_ONCE] = std::array::from_fn(|job| {
                    next = (next + 1) % self.count();
                    ExpertJob { offset: next * self.experts.expert_bytes(), uses: job * rows..(job + 1) * rows }
                });
                let misses = Misses {
                    layer: &self.experts,
                    weights: self.weights,
                    jobs: &jobs,
                    inputs: &inputs,
                    x: Rows::Floats(&x),
                };
                workers.run_experts(&misses, &mut out);
            }
            Ok(calls * inputs.len() * WEIGHTS)
        })
    }
}

/// The words of its brand string, which tell one model from another with as many cores.
pub fn processor_name() -> Vec<u32> {
    #[cfg(target_arch = "x86_64")]
    return (0x8000_0002..=0x8000_0004)
        .map(std::arch::x86_64::__cpuid)
        .flat_map(|it| [it.eax, it.ebx, it.ecx, it.edx])
        .collect();
    #[cfg(not(target_arch = "x86_64"))]
    Vec::new()
}
