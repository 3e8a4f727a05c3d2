//! Times the kernels on experts that are in no cache.

use esker_cpu::Workers;
use esker_device::{Cores, ExpertJob, Misses, ROUNDED_BLOCK, Rows};
use esker_model::{Experts, Matrix, MatrixStack};
use esker_quant::{Format, Random};

use crate::ceilings::time;

pub fn layer_of([width, inner]: [usize; 2], format: Format, down: Format) -> Experts {
    let stack = |format, rows, cols| MatrixStack { format, rows, cols, stride: 0, data: Vec::new().into() };
    let router = Matrix { format, rows: 0, cols: width, data: Vec::new().into() };
    let (gate, up, down) = (stack(format, inner, width), stack(format, inner, width), stack(down, width, inner));
    Experts { used: 8, router, gate, up, down, shared: None }
}

/// The seconds for experts with so many `uses` each, of which `next` counts those in the pool that have been run. In a
/// `span` each use has a row of its own, which comes rounded.
pub fn expert_time(
    workers: &Workers,
    layer: &Experts,
    pool: &[u8],
    next: &mut usize,
    uses: &[usize],
    span: bool,
) -> f64 {
    let all_uses = uses.iter().sum();
    let all_rows = if span { all_uses } else { uses[0] };
    let values = Random::new(1).values(layer.gate.cols, 1.0);
    let codes = Vec::from_iter(values.iter().map(|value| (20.0 * value).clamp(-63.0, 63.0) as i8)).repeat(all_rows);
    let (values, scales) = (values.repeat(all_rows), &vec![0.05; codes.len() / ROUNDED_BLOCK]);
    let x = if span { Rows::Rounded { codes: &codes, scales } } else { Rows::Floats(&values) };
    let inputs: Vec<u32> = (0..all_uses).map(|index| (index % all_rows) as u32).collect();
    // On whole cache lines, as the engine's are.
    let (mut jobs, mut room) = (Vec::new(), vec![1.0; inputs.len() * layer.gate.cols + 16]);
    let start = room.as_ptr().align_offset(64);
    let out = &mut room[start..][..inputs.len() * layer.gate.cols];
    time(|| {
        jobs.clear();
        let mut end = 0;
        for count in uses {
            (*next, end) = ((*next + 1) % (pool.len() / layer.expert_bytes()), end + count);
            jobs.push(ExpertJob { offset: *next * layer.expert_bytes(), uses: end - count..end });
        }
        workers.run_experts(&Misses { layer, weights: pool, jobs: &jobs, inputs: &inputs, x }, out);
    })
}
