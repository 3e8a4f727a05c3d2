//! Cores that run missed experts in plain arithmetic, on the calling thread. The self-test runs before any worker.

use esker_device::{Cores, Misses};
use esker_model::MatrixStack;

pub struct PlainCores;

fn product((stack, bytes): (&MatrixStack, &[u8])) -> impl Fn(&[f32]) -> Vec<f32> + use<> {
    let mut weights = vec![0.0; stack.rows * stack.cols];
    esker_quant::decode(stack.format, bytes, &mut weights);
    move |x| weights.chunks_exact(x.len()).map(|row| row.iter().zip(x).map(|(w, x)| w * x).sum()).collect()
}

impl Cores for PlainCores {
    fn run_experts(&self, misses: &Misses, out: &mut [f32]) {
        let width = misses.layer.gate.cols;
        for job in misses.jobs {
            let [gate, up, down] = misses.matrices(job).map(product);
            for place in job.uses.clone() {
                let x = &misses.x.to_floats(misses.inputs[place] as usize, width);
                let hidden: Vec<_> =
                    gate(x).iter().zip(up(x)).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
                out[place * width..][..width].copy_from_slice(&down(&hidden));
            }
        }
    }

    fn parallel(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        (0..count).for_each(task);
    }

    fn wake(&self) {}

    fn rest(&self) {}
}
