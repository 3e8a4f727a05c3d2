//! The parameters of the kernels in `experts.cu`.

use bytemuck::{Pod, Zeroable};
use esker_plan::guesses::guessed_ranks;

use crate::catalog::{Catalog, KernelId};
use crate::compiler::KernelSpec;

pub const BATCH_BYTES: usize = 16;

pub struct RoutingKernels {
    pub choose: KernelId,
    pub route: KernelId,
    pub group: KernelId,
    pub combine: KernelId,
}

impl RoutingKernels {
    pub fn new(catalog: &mut Catalog, [width, streams]: [usize; 2], experts: usize, used: usize) -> Self {
        let module = KernelSpec::new("experts.cu", "").define("WIDTH", width).define("STREAMS", streams);
        let module =
            module.define("EXPERTS", experts).define("USED", used).define("GUESSED", guessed_ranks(experts, used));
        let [choose, route, group, combine] =
            ["choose", "route", "group", "combine"].map(|entry| catalog.kernel(module.with_entry(entry), 0));
        Self { choose, route, group, combine }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ChooseParameters {
    pub logits: u64,
    pub table: u64,
    pub vacancies: u64,
    pub link_share: u64,
    pub chosen: u64,
    pub weights: u64,
    pub on_cores: u64,
    pub jobs: u64,
    pub handshake: u64,
    pub mailbox: u64,
    pub mailbox_x: u64,
    pub input: u64,
    pub gains: u64,
    pub board: u64,
    pub next_board: u64,
    pub next_logits: u64,
    pub next_table: u64,
    pub landed: u64,
    pub landing: u64,
    pub screen: u64,
    pub logits_stride: u32,
    pub rows: u32,
    pub layer: u32,
    pub job_tokens: u32,
    pub epsilon: f32,
    pub place_bytes: u32,
    pub screen_role: u32,
    pub padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RouteParameters {
    pub logits: u64,
    pub chosen: u64,
    pub weights: u64,
    pub logits_stride: u32,
    pub rows: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct GroupParameters {
    pub chosen: u64,
    pub table: u64,
    pub sorted: u64,
    pub batches: u64,
    pub uses: u32,
    pub batch_tokens: u32,
    pub batch_places: u32,
    pub padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct CombineParameters {
    pub outputs: u64,
    pub core_outputs: u64,
    pub on_cores: u64,
    pub weights: u64,
    pub shared_output: u64,
    pub shared_logit: u64,
    pub stream_weights: u64,
    pub residual: u64,
    pub handshake: u64,
    pub mailbox: u64,
    pub ahead: u64,
    pub ahead_bytes: u64,
    pub shared_logit_stride: u32,
    pub scale: f32,
}

#[cfg(all(test, target_os = "linux", target_arch = "x86_64"))]
mod tests {
    use esker_device::reference::math::{self, softmax};
    use esker_fake_driver::{FakeCard, FakeRig};
    use esker_quant::Random;

    use super::*;
    use crate::catalog::{Hardware, Start};
    use crate::driver::{DeviceBuffer, Stream};
    use crate::stand_in;

    const ROWS: usize = 64;

    /// Distinct values, many ties, one value, and slopes that put all of the best into one or two lanes.
    fn logit(row: usize, expert: usize, random: &mut Random) -> f32 {
        match row {
            0 => -3.0,
            1 => expert as f32 / 8.0,
            2 => expert as f32 / -8.0,
            _ if row.is_multiple_of(2) => random.below(row) as f32,
            _ => 8.0 * random.uniform() - 4.0,
        }
    }

    #[test]
    fn rows_get_their_best_experts_in_order_however_those_lie_and_tie() {
        let rig = FakeRig::new(&[FakeCard::new(86)]);
        let (context, compiler) = stand_in::open(&rig);
        for (experts, used) in [(4, 4), (60, 1), (256, 8), (500, 16)] {
            let mut catalog = Catalog::new(Hardware { arch: context.card().arch, sms: 2 });
            let route = RoutingKernels::new(&mut catalog, [64, 1], experts, used).route;
            let kernels = compiler.build(&context, &catalog.specs(), |_, _| {}).unwrap();
            let queue = catalog.into_queue(Stream::new(&context).unwrap(), &kernels, 0).unwrap();
            let mut random = Random::new(1);
            let all = Vec::from_iter((0..ROWS * experts).map(|at| logit(at / experts, at % experts, &mut random)));
            let buffers = [(); 3].map(|()| DeviceBuffer::new(&context, 4 * all.len()).unwrap());
            let [logits, chosen, weights] = buffers.each_ref().map(DeviceBuffer::address);
            queue.stream.upload(logits, &all).unwrap();
            let (logits_stride, rows) = (experts as u32, ROWS as u32);
            let parameters = RouteParameters { logits, chosen, weights, logits_stride, rows };
            queue.launch(route, [ROWS / 4, 1], 128, Start::AfterEarlier, &parameters).unwrap();
            let (mut picks, mut shares) = (vec![0u32; ROWS * used], vec![0f32; ROWS * used]);
            queue.stream.download(&mut picks, chosen).unwrap();
            queue.stream.download(&mut shares, weights).unwrap();
            for (row, logits) in all.chunks(experts).enumerate() {
                let best = math::best(logits, used);
                let own = Vec::from_iter(picks[row * used..][..used].iter().map(|&expert| expert as usize));
                assert_eq!(own, best, "{used} of {experts}, row {row}");
                let expected = softmax(&Vec::from_iter(best.iter().map(|&expert| logits[expert])));
                let are_close = expected.iter().zip(&shares[row * used..]).all(|(a, b)| (a - b).abs() < 1e-5);
                assert!(are_close, "{used} of {experts}, row {row}");
            }
        }
    }
}
