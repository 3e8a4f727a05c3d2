//! The parameters of the kernels in `experts.cu`.

use bytemuck::{Pod, Zeroable};
use esker_model::Model;

use crate::catalog::{Catalog, KernelId};
use crate::compiler::KernelSpec;

pub const BATCH_BYTES: usize = 16;

pub struct RoutingKernels {
    pub choose: KernelId,
    pub route: KernelId,
    pub assign: KernelId,
    pub group: KernelId,
    pub combine: KernelId,
}

impl RoutingKernels {
    pub fn new(catalog: &mut Catalog, model: &Model, experts: usize, used: usize) -> Self {
        let module = KernelSpec::new("experts.cu", "").define("WIDTH", model.width).define("STREAMS", model.streams);
        let module = module.define("EXPERTS", experts).define("USED", used);
        let [choose, route, assign, group, combine] =
            ["choose", "route", "assign", "group", "combine"].map(|entry| catalog.kernel(module.with_entry(entry), 0));
        Self { choose, route, assign, group, combine }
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
    pub landed: u64,
    pub landing: u64,
    pub logits_stride: u32,
    pub rows: u32,
    pub layer: u32,
    pub job_tokens: u32,
    pub epsilon: f32,
    pub place_bytes: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RouteParameters {
    pub logits: u64,
    pub chosen: u64,
    pub weights: u64,
    pub on_cores: u64,
    pub logits_stride: u32,
    pub rows: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct AssignParameters {
    pub uses: u64,
    pub on_cores: u64,
    pub count: u32,
    pub padding: u32,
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
