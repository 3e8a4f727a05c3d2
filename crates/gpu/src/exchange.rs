//! What a step takes from the host and gives back, through mapped memory. See `exchange.cu`.

use bytemuck::{Pod, Zeroable};
use esker_device::{Capacity, DECODE_ROWS, NgramRows, PAGE_TOKENS, Result, Step};
use esker_model::Model;

use crate::catalog::{Catalog, KernelId, Queue, Start};
use crate::compiler::KernelSpec;
use crate::desks::Desks;
use crate::driver::{DeviceBuffer, PinnedBuffer, Stream};
use crate::entry::Entry;
use crate::inbox::Inbox;
use crate::rows::CardRow;
use crate::scratch::Scratch;
use crate::screening::{RowMisses, Screen};
use crate::sequences::{BlockTable, Sequences};

/// The most changes to the expert table that travel with a step.
pub const MOST_UPDATES: usize = 1024;

/// The tables start with the rows that are drawn from, the screen and the block cache. The row table and the pages'
/// addresses follow.
const DRAWN_BYTES: usize = 4 * DECODE_ROWS;
const SCREEN_END: usize = DRAWN_BYTES + size_of::<Screen>();
const HEAD_BYTES: usize = SCREEN_END + size_of::<BlockTable>();

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct TableUpdate {
    pub index: u64,
    pub entry: u64,
}

/// `Handshake` of `handshake.cuh`. It heads the report, and each layer's routing follows.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Handshake {
    last_ticket: u32,
    awaited: u32,
    pub timed_out: u32,
    pub link_uses: u32,
    pub arrived: u32,
    pub overdue: u32,
    watched: u32,
    answered: u32,
    /// Those found in the block cache, and those missed.
    pub blocks: [u32; 2],
    pub dropped_rows: u32,
    padding: u32,
    pub rows: [RowMisses; DECODE_ROWS],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ReceiveParameters {
    inbox: u64,
    updates: u64,
    expert_table: u64,
    host_tables: u64,
    tables: u64,
    from: [u64; 2],
    to: [u64; 2],
    words: [u32; 2],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SendParameters {
    from: u64,
    to: u64,
    flag: u64,
    words: u32,
    padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PickParameters {
    from: u64,
    to: u64,
    rows: u64,
    row_words: u32,
    padding: u32,
}

#[derive(Clone, Copy)]
pub struct ExchangeKernels {
    receive: KernelId,
    send: KernelId,
    pick: KernelId,
}

impl ExchangeKernels {
    pub fn new(catalog: &mut Catalog) -> Self {
        let [receive, send, pick] =
            ["receive", "send", "pick_rows"].map(|entry| catalog.kernel(KernelSpec::new("exchange.cu", entry), 0));
        Self { receive, send, pick }
    }
}

pub struct Exchange {
    kernels: ExchangeKernels,
    inbox: Inbox,
    updates: PinnedBuffer,
    host_tables: PinnedBuffer,
    tables: DeviceBuffer,
    /// A decode step's residual, and its rows of the n-gram table.
    entering: [PinnedBuffer; 2],
    host_report: PinnedBuffer,
    report: DeviceBuffer,
    width: usize,
    residual_width: usize,
    /// The words of routing that a row leaves, over all layers.
    uses_per_row: usize,
}

impl Exchange {
    pub fn new(
        stream: &Stream,
        kernels: ExchangeKernels,
        model: &Model,
        capacity: &Capacity,
        uses_per_row: usize,
    ) -> Result<Self> {
        let context = stream.context();
        let pages = DECODE_ROWS * capacity.context.div_ceil(PAGE_TOKENS);
        // `receive` reads the first 4 KiB unasked.
        let table_bytes = (HEAD_BYTES + capacity.span * size_of::<CardRow>() + 16 * pages).next_multiple_of(4096);
        let report_bytes = size_of::<Handshake>() + 4 * DECODE_ROWS * uses_per_row;
        let report = DeviceBuffer::new(context, report_bytes)?;
        stream.memset(report.address(), 0, report_bytes)?;
        let entering = |width| PinnedBuffer::new(context, 4 * DECODE_ROWS * width);
        Ok(Self {
            kernels,
            inbox: Inbox::new(context)?,
            updates: PinnedBuffer::new(context, MOST_UPDATES * size_of::<TableUpdate>())?,
            host_tables: PinnedBuffer::new(context, table_bytes)?,
            tables: DeviceBuffer::new(context, table_bytes)?,
            entering: [entering(model.residual_width())?, entering(model.width)?],
            host_report: PinnedBuffer::new(context, report_bytes)?,
            report,
            width: model.width,
            residual_width: model.residual_width(),
            uses_per_row,
        })
    }

    pub fn row_table(&self) -> u64 {
        self.tables.address() + HEAD_BYTES as u64
    }

    pub fn screen_address(&self) -> u64 {
        self.tables.address() + DRAWN_BYTES as u64
    }

    /// For the step that is described next.
    pub fn set_screen(&mut self, screen: &Screen) {
        self.host_tables.as_mut_slice()[DRAWN_BYTES..SCREEN_END].copy_from_slice(bytemuck::bytes_of(screen));
    }

    pub fn block_cache_address(&self) -> u64 {
        self.tables.address() + SCREEN_END as u64
    }

    pub fn handshake_address(&self) -> u64 {
        self.report.address()
    }

    /// Where a decode step's routing starts on the card.
    pub fn routing_address(&self) -> u64 {
        self.report.address() + size_of::<Handshake>() as u64
    }

    /// Describes a step for `receive`. The last one has sent its results.
    pub fn describe(&mut self, step: &Step, sequences: &Sequences, desks: Option<&Desks>, updates: &[TableUpdate]) {
        let row_bytes = step.rows.len() * size_of::<CardRow>();
        let page_table = self.row_table() + row_bytes as u64;
        let (head, rest) = self.host_tables.as_mut_slice::<u8>().split_at_mut(HEAD_BYTES);
        let (rows, pages) = rest.split_at_mut(row_bytes);
        head[SCREEN_END..].copy_from_slice(bytemuck::bytes_of(&sequences.block_cache.table));
        for (to, draw) in bytemuck::cast_slice_mut::<u8, u32>(head).iter_mut().zip(&step.draws) {
            *to = draw.row as u32;
        }
        let (rows, pages) = (bytemuck::cast_slice_mut::<u8, CardRow>(rows), bytemuck::cast_slice_mut::<u8, u64>(pages));
        let mut used = 0;
        for run in &step.runs {
            for (offset, row) in run.rows.clone().enumerate() {
                rows[row] = CardRow {
                    index: (run.start + offset) as u32,
                    position: step.rows[row].position,
                    run_rows: if offset == 0 { run.rows.len() as u32 } else { 0 },
                    is_tentative: run.is_tentative.into(),
                    pages: page_table + 8 * used as u64,
                    state: sequences.state(run.state),
                    lending: desks.map(|desks| desks.lending(row)).unwrap_or_default(),
                };
            }
            for &page in &step.pages[run.pages.clone()] {
                pages[used..][..2].copy_from_slice(&sequences.page(page));
                used += 2;
            }
        }
        self.updates.as_mut_slice()[..updates.len()].copy_from_slice(updates);
        let table_words = (HEAD_BYTES + row_bytes + 8 * used).next_multiple_of(16) as u32 / 4;
        self.inbox.open_step(table_words, updates.len() as u32);
    }

    /// Leaves a decode step's residual for `receive`.
    pub fn enter(&mut self, entry: &Entry) {
        entry.write(self.entering[0].as_mut_slice());
    }

    /// Leaves its `rows` of the n-gram table, and nothing else, for a second `receive`. The card is idle.
    pub fn resume(&mut self, table: &NgramRows, rows: usize) {
        table.write(0, &mut self.entering[1].as_mut_slice()[..rows * self.width]);
        self.inbox.open_step(0, 0);
    }

    /// A step's first kernel. It also brings what `enter` has left: so many rows of residual, and of the n-gram table.
    pub fn receive(&self, queue: &Queue, expert_table: u64, scratch: &Scratch, rows: [usize; 2]) -> Result<()> {
        let words = [rows[0] * self.residual_width, rows[1] * self.width];
        let parameters = ReceiveParameters {
            inbox: self.inbox.addresses()[0],
            updates: self.updates.address(),
            expert_table,
            host_tables: self.host_tables.address(),
            tables: self.tables.address(),
            from: self.entering.each_ref().map(PinnedBuffer::address),
            to: [scratch.residual, scratch.looked_up],
            words: words.map(|words| words as u32),
        };
        let blocks = (words[0] + words[1]).div_ceil(1024).max(8);
        queue.launch(self.kernels.receive, [blocks, 1], 256, Start::AfterEarlier, &parameters)
    }

    /// Copies the `draws` rows that are drawn from.
    pub fn pick_drawn(&self, queue: &Queue, from: u64, to: u64, draws: usize) -> Result<()> {
        let parameters =
            PickParameters { from, to, rows: self.tables.address(), row_words: self.residual_width as u32, padding: 0 };
        queue.launch(self.kernels.pick, [draws, 1], 256, Start::Early, &parameters)
    }

    /// Tells the host that the step's results are there. It also brings back the routing of `routed_rows` rows.
    pub fn send(&self, queue: &Queue, routed_rows: usize) -> Result<()> {
        self.report(queue, routed_rows, self.inbox.addresses()[1])
    }

    /// Brings it back ahead of the step's end, after the last experts.
    pub fn send_routing(&self, queue: &Queue, rows: usize) -> Result<()> {
        self.report(queue, rows, self.inbox.addresses()[2])
    }

    fn report(&self, queue: &Queue, routed_rows: usize, flag: u64) -> Result<()> {
        let parameters = SendParameters {
            from: self.report.address(),
            to: self.host_report.address(),
            flag,
            words: (size_of::<Handshake>() / 4 + routed_rows * self.uses_per_row) as u32,
            padding: 0,
        };
        queue.launch(self.kernels.send, [1, 1], 256, Start::Early, &parameters)
    }

    pub fn is_finished(&self) -> bool {
        self.inbox.is_finished()
    }

    pub fn is_routed(&self) -> bool {
        self.inbox.is_routed()
    }

    /// As the last finished step left it.
    pub fn handshake(&self) -> Handshake {
        self.host_report.as_slice()[0]
    }

    /// Of the last routed decode step: layer after layer, rows × k experts.
    pub fn routing(&self) -> &[u32] {
        &self.host_report.as_slice()[size_of::<Handshake>() / 4..]
    }
}
