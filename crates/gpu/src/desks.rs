//! Where a decode step's sparse attention leaves blocks in RAM to the cores. See `attention_desk.cuh`.
//!
//! The cores read those faster than a slow link does. Each row has a desk.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use esker_device::{CardToken, Cores, DECODE_ROWS, PAGE_TOKENS, PageBlocks, PageId, Result, Step};
use esker_plan::keys::KeyCosts;
use esker_plan::share::Slowness;

use crate::driver::{Context, PinnedBuffer};
use crate::rows::Lending;
use crate::sequences::Sequences;

// Bytes of `Desk`.
const POSTED: usize = 0;
const ANSWERED: usize = 128;
const MEANS: usize = 256;

/// The runs that tell the cores' speed: those of a few steps.
const TIMED_RUNS: f64 = 64.0;

/// A layer of sparse attention, as the cores need to know it.
#[derive(Clone, Copy)]
pub struct SparseLayer {
    pub token: CardToken,
    pub heads: usize,
    pub kv_heads: usize,
    pub block_tokens: usize,
    pub blocks_kept: usize,
    pub scale: f32,
    /// Where its part of a page's body starts.
    pub page_offset: usize,
}

impl SparseLayer {
    /// The bytes of a desk's means, queries, logarithms of weights and blocks.
    fn desk_parts(&self) -> [usize; 4] {
        let values = self.heads * self.token.head_size;
        [4 * values, 2 * values, 4 * self.heads, 4 * self.blocks_kept]
    }

    fn key_bytes(&self) -> usize {
        self.kv_heads * self.token.bytes()
    }
}

/// How a layer's kernels reach the cores. All is null where they must not.
#[derive(Clone, Copy, Debug, Default)]
pub struct DeskWiring {
    pub desks: u64,
    pub desk_bytes: u32,
    pub layer: u32,
}

pub struct Desks {
    memory: PinnedBuffer,
    desk_bytes: usize,
    layers: Vec<Option<SparseLayer>>,
    /// Of one token in the widest layer.
    pub key_bytes: usize,
    /// The most that a row chooses in a layer.
    most_keys: usize,
    /// The pages that the step leaves to the cores, and for each row where its own start among them.
    pages: Vec<PageId>,
    rows: Vec<(usize, Lending)>,
    /// As the start has measured them on experts, and how far off those are.
    costs: Option<KeyCosts>,
    slowness: Slowness,
    /// Tokens that the cores have attended to, over all rows and layers.
    pub keys: u64,
}

impl Desks {
    /// `None` if no layer is sparse. A sequence has at most so many `tokens`.
    pub fn new(context: &Context, layers: Vec<Option<SparseLayer>>, tokens: usize) -> Result<Option<Self>> {
        let most = |of: fn(&SparseLayer) -> usize| layers.iter().flatten().map(of).max();
        let Some(key_bytes) = most(SparseLayer::key_bytes) else { return Ok(None) };
        let desk_bytes = (MEANS + most(|layer| layer.desk_parts().iter().sum()).unwrap_or(0)).next_multiple_of(MEANS);
        Ok(Some(Self {
            memory: PinnedBuffer::new(context, DECODE_ROWS * desk_bytes)?,
            pages: Vec::with_capacity(DECODE_ROWS * tokens.div_ceil(PAGE_TOKENS)),
            rows: Vec::with_capacity(DECODE_ROWS),
            costs: None,
            slowness: Slowness::new(TIMED_RUNS),
            keys: 0,
            most_keys: most(|layer| layer.blocks_kept * layer.block_tokens).unwrap_or(0),
            desk_bytes,
            key_bytes,
            layers,
        }))
    }

    pub fn wiring(&self, layer: usize) -> DeskWiring {
        let (desks, desk_bytes) = (self.memory.address(), self.desk_bytes as u32);
        self.layers[layer].map_or_else(DeskWiring::default, |_| DeskWiring { desks, desk_bytes, layer: layer as u32 })
    }

    fn flag(&self, row: usize, offset: usize) -> &AtomicU32 {
        assert!(row < DECODE_ROWS && offset < MEANS);
        // SAFETY: the word is within the buffer, aligned, and only ever accessed whole, here and on the card.
        unsafe { AtomicU32::from_ptr(self.memory.host().add(row * self.desk_bytes + offset).cast()) }
    }

    /// Precedes every step, once its pages are placed. Without `costs` the card attends to everything.
    pub fn open(&mut self, step: &Step, sequences: &Sequences, costs: Option<KeyCosts>) {
        // A void step may have left posts.
        (0..self.rows.len()).for_each(|row| self.flag(row, POSTED).store(0, Ordering::Relaxed));
        self.pages.clear();
        self.rows.clear();
        self.costs = costs;
        let Some(costs) = costs.map(|costs| costs.with(self.slowness)) else { return };
        for run in &step.runs {
            let only_read = &step.pages[run.pages.clone()][..run.start / PAGE_TOKENS];
            let in_ram = only_read.iter().take_while(|&&page| sequences.is_in_ram(page)).count();
            let seen = (self.most_keys as f64 / run.start as f64).min(1.0);
            let share = costs.share(seen * (in_ram * PAGE_TOKENS) as f64);
            let lent = &only_read[..if share.cores > 0.0 { in_ram } else { 0 }];
            let row = (self.pages.len(), Lending::new(lent.len() * PAGE_TOKENS, share));
            self.rows.extend(run.rows.clone().map(|_| row));
            self.pages.extend(lent);
        }
        if self.pages.is_empty() {
            self.rows.clear();
        }
        self.slowness.observe(None);
    }

    /// Of a row of the open step.
    pub fn lending(&self, row: usize) -> Lending {
        self.rows.get(row).map_or_else(Lending::default, |&(_, lending)| lending)
    }

    /// About what the cores read in a layer for such a row, if it sees this `share` of its past.
    pub fn expected_bytes(&self, row: usize, share: f64) -> f64 {
        let lending = self.lending(row);
        lending.share().core_keys(share * f64::from(lending.tokens_in_ram)) * self.key_bytes as f64
    }

    /// Answers a row that has posted, if any has, and says whether.
    pub fn serve(&mut self, sequences: &Sequences, cores: &dyn Cores) -> bool {
        let mut posts = (0..self.rows.len()).map(|row| (row, self.flag(row, POSTED).load(Ordering::Acquire) as usize));
        let Some((row, post)) = posts.find(|&(_, post)| post != 0) else { return false };
        let (began, layer) = (Instant::now(), self.layers[post >> 16].expect("only sparse layers post"));
        let (count, (first_page, lending)) = (post & 0xffff, self.rows[row]);
        let pages = &self.pages[first_page..][..lending.tokens_in_ram as usize / PAGE_TOKENS];
        let mut rest = &mut self.memory.as_mut_slice::<u8>()[row * self.desk_bytes + MEANS..];
        let [means, queries, log_weights, blocks] =
            layer.desk_parts().map(|bytes| rest.split_off_mut(..bytes).expect("a desk has room for any layer"));
        let (blocks, SparseLayer { token, kv_heads, block_tokens, scale, .. }) =
            (bytemuck::cast_slice::<_, u32>(blocks), layer);
        let tokens = |rank: usize, kv_head: usize| {
            // A card that has given up waiting may be writing a later layer's.
            let first = blocks[rank] as usize * block_tokens % (pages.len() * PAGE_TOKENS);
            let start = layer.page_offset + (kv_head * PAGE_TOKENS + first % PAGE_TOKENS) * token.bytes();
            // SAFETY: the step only reads these pages, and the card has posted, so its earlier work is done.
            unsafe { sequences.in_ram(pages[first / PAGE_TOKENS], start..start + block_tokens * token.bytes()) }
        };
        let work = PageBlocks { token, kv_heads, block_tokens, count, tokens: &tokens, queries, scale };
        cores.attend(&work, bytemuck::cast_slice_mut(means), bytemuck::cast_slice_mut(log_weights));
        self.flag(row, POSTED).store(0, Ordering::Relaxed);
        self.flag(row, ANSWERED).store(1, Ordering::Release);

        let keys = count * block_tokens;
        self.slowness.observe(self.costs.map(|costs| began.elapsed().as_secs_f64() / costs.core_seconds(keys as f64)));
        self.keys += keys as u64;
        true
    }
}
