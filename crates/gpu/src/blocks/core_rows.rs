//! Launches `core_rows.cu`.

use bytemuck::{Pod, Zeroable};
use esker_device::{Result, RowForm};

use super::Reader;
use crate::catalog::{Catalog, KernelId, Queue, Start};
use crate::compiler::KernelSpec;
use crate::driver::Stream;
use crate::scratch::Pass;

/// As in `core_rows.cu`.
const ADD_THREADS: u32 = 256;

/// Enough to keep the fastest link full. Each takes the place of a product's block for as long as it waits.
const ADD_BLOCKS: usize = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SendParameters {
    input: u64,
    gains: u64,
    weights: u64,
    uses: u64,
    rows: u64,
    use_weights: u64,
    values: u64,
    scales: u64,
    use_count: u32,
    row_count: u32,
    width: u32,
    bounds_pairs: u32,
    epsilon: f32,
    padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct AddParameters {
    residual: u64,
    stream_weights: u64,
    rows: u64,
    sums: u64,
    width: u32,
    streams: u32,
    scale: f32,
    row_count: u32,
}

/// The cores' share of one layer of a span, as the card sees it in RAM.
#[derive(Clone, Copy)]
pub struct CoreShare {
    pub use_count: usize,
    pub row_count: usize,
    pub width: usize,
    pub form: RowForm,
    /// Lists of the span's uses and rows.
    pub uses: u64,
    pub rows: u64,
    /// The card writes these three, and the cores their `sums`.
    pub use_weights: u64,
    pub values: u64,
    pub scales: u64,
    pub sums: u64,
}

pub struct RowKernels {
    send: KernelId,
    add: KernelId,
}

impl RowKernels {
    pub fn new(catalog: &mut Catalog) -> Self {
        let [send, add] =
            ["send_rows", "add_rows"].map(|entry| catalog.kernel(KernelSpec::new("core_rows.cu", entry), 0));
        Self { send, add }
    }

    pub fn send(
        &self,
        (queue, stream): (&Queue, &Stream),
        reader: &Reader,
        span: &Pass,
        share: &CoreShare,
    ) -> Result<()> {
        let parameters = SendParameters {
            input: reader.input(span).address,
            gains: queue.address(reader.source.gains()),
            weights: span.scratch.weights,
            uses: share.uses,
            rows: share.rows,
            use_weights: share.use_weights,
            values: share.values,
            scales: if share.form == RowForm::Floats { 0 } else { share.scales },
            use_count: share.use_count as u32,
            row_count: share.row_count as u32,
            width: share.width as u32,
            bounds_pairs: u32::from(share.form == RowForm::Rounded { bounds_pairs: true }),
            epsilon: reader.source.epsilon(),
            padding: 0,
        };
        queue.launch_in(stream, self.send, [share.row_count.div_ceil(4), 1], 128, Start::AfterEarlier, &parameters)?;
        stream.add_ballast_out(share.row_count * share.form.row_bytes(share.width))
    }

    pub fn add(
        &self,
        (queue, stream): (&Queue, &Stream),
        reader: &Reader,
        span: &Pass,
        share: &CoreShare,
    ) -> Result<()> {
        let sink = reader.sink(span);
        let parameters = AddParameters {
            residual: sink.rows.address,
            stream_weights: sink.stream_weights,
            rows: share.rows,
            sums: share.sums,
            width: share.width as u32,
            streams: sink.adds as u32,
            scale: sink.scale,
            row_count: share.row_count as u32,
        };
        queue.launch_in(stream, self.add, [ADD_BLOCKS, 1], ADD_THREADS, Start::AfterEarlier, &parameters)
    }
}
