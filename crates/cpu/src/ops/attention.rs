//! Attention over the pages of the KV cache.
//!
//! A prompt is shared out by rows, several to a task so that they read each key together. A decode step is shared out
//! by segments of the past, whose bounds depend on the row's own position alone.

use std::ops::Range;

use esker_device::{DECODE_ROWS, KvType, PAGE_TOKENS, Result};
use esker_model::{Attention, GateFunction};

use super::indexer::Indexing;
use super::products::{Activations, Ready, multiply, project};
use super::rotation::Rotation;
use super::{Chunk, Token};
use crate::kernels::attention::{Keys, Rows, TILE_KEYS, absorb, finish, start, state_len};
use crate::kernels::{UNPACKED_BYTES, kv, vector};
use crate::layout::{Layout, attention_matrices, keys_bytes};
use crate::memory::{Buffer, Grid};
use crate::pool::{LOCAL_FLOATS, Local};

pub const MAX_SEGMENTS: usize = 16;
const MIN_SEGMENT_KEYS: usize = 2 * TILE_KEYS;
/// The most values in the queries of one task. They and their states stay in the second-level cache.
pub const MAX_GROUP_VALUES: usize = 48 * 256;
const _: () = assert!(3 * MAX_GROUP_VALUES <= LOCAL_FLOATS && 4 * TILE_KEYS * MAX_GROUP_VALUES <= UNPACKED_BYTES);

pub struct AttentionScratch {
    /// For each row, segment and head, the state of `kernels::attention`.
    states: Buffer<f32>,
    /// For each row of the step, the blocks that sparse attention chose, in order.
    pub chosen: Buffer<u32>,
    ranks: Buffer<u64>,
}

impl AttentionScratch {
    pub fn new(layout: &Layout, span: usize) -> Result<AttentionScratch> {
        Ok(AttentionScratch {
            states: Buffer::new(layout.attention_rows() * layout.attention_states)?,
            chosen: Buffer::new(span * layout.blocks_kept)?,
            ranks: Buffer::new(DECODE_ROWS * layout.blocks)?,
        })
    }
}

/// The tokens that a row attends to, numbered from 0.
#[derive(Clone, Copy)]
struct Past<'a> {
    token: Token<'a>,
    /// Chosen blocks, which come before the tokens from `rest` on.
    blocks: &'a [u32],
    block_tokens: usize,
    rest: usize,
}

impl Past<'_> {
    fn len(&self) -> usize {
        self.blocks.len() * self.block_tokens + self.token.index + 1 - self.rest
    }

    /// A key's index in the sequence.
    fn index(&self, key: usize) -> usize {
        match key.checked_sub(self.blocks.len() * self.block_tokens) {
            Some(beyond) => self.rest + beyond,
            None => self.blocks[key / self.block_tokens] as usize * self.block_tokens + key % self.block_tokens,
        }
    }

    fn segment_keys(&self, segments: usize) -> usize {
        self.len().div_ceil(segments).next_multiple_of(MIN_SEGMENT_KEYS)
    }
}

/// A layer on one chunk.
pub struct AttentionMixer<'a> {
    pub chunk: Chunk<'a>,
    pub layer: &'a Attention,
    pub kv: KvType,
    /// Where the layer's keys start in a page. Its values follow, and then the indexer's parts.
    pub place: usize,
}

impl<'a> AttentionMixer<'a> {
    pub fn run(
        &self,
        x: Ready<'_>,
        projected: &mut [f32],
        scratch: &mut AttentionScratch,
        heads: &mut Activations,
        out: &mut [f32],
    ) {
        let (chunk @ Chunk { workers, rows, .. }, layer) = (self.chunk, self.layer);
        let size = layer.head_size;
        let [index_q, index_k, q, k, v] = project(workers, attention_matrices(layer), x, projected);
        let place = self.place + 2 * keys_bytes(layer, self.kv);
        let indexing = layer.indexer.as_ref().map(|indexer| Indexing { chunk, indexer, place });
        workers.batched(rows, |row, local| {
            let token = chunk.token(row);
            let rotation = Rotation::new(chunk, token.position, local.floats);
            // SAFETY: each row, and with it its token's place in a page, goes to one call.
            unsafe {
                self.store(token, &rotation, q.write(row), k.write(row), v.read(row));
                indexing.inspect(|it| it.store(token, &rotation, index_q.write(row), index_k.read(row)));
            }
        });
        let chosen = &mut scratch.chosen[chunk.first_row * indexing.map_or(0, |it| it.indexer.blocks_kept)..];
        // SAFETY: the queries and the pages are only read from here on, apart from what `choose` writes.
        indexing.inspect(|it| unsafe { it.choose(index_q, &mut scratch.ranks, chosen) });

        let chosen = &*chosen;
        let segments = if chunk.is_decode() { MAX_SEGMENTS } else { 1 };
        let states = scratch.states.grid(rows * segments, layer.heads * state_len(size));
        self.attend_all(q, chosen, segments, states);
        workers.each_row(&mut heads.floats[..rows * layer.output.cols], size, |index, out| {
            let (row, head) = (index / layer.heads, index % layer.heads);
            let past = self.past(row, chosen);
            let states = states.columns(head * state_len(size), state_len(size));
            let used = 0..past.len().div_ceil(past.segment_keys(segments));
            // SAFETY: the states and the queries are only read here.
            unsafe {
                finish(workers.level, used.map(|segment| states.read(row * segments + segment)), out);
                if layer.gated {
                    vector::gate(workers.level, out, &q.read(row)[(2 * head + 1) * size..], GateFunction::Sigmoid);
                }
            }
        });
        multiply(workers, &layer.output, heads.fill(workers, [rows, layer.output.cols], |_, _| {}), out);
    }

    fn query_stride(&self) -> usize {
        self.layer.head_size << usize::from(self.layer.gated)
    }

    /// The keys and the values of one KV head, in the page of a token.
    fn cached(&self, token: Token<'_>, index: usize, kv_head: usize) -> [Grid<'a, u8>; 2] {
        let row_bytes = self.kv.format().row_bytes(self.layer.head_size);
        let keys = self.place + kv_head * PAGE_TOKENS * row_bytes;
        [keys, keys + keys_bytes(self.layer, self.kv)]
            .map(|at| self.chunk.page(token.pages, index, at, [PAGE_TOKENS, row_bytes]))
    }

    /// Readies a token's queries, and writes its keys and values into its page.
    unsafe fn store(&self, token: Token<'_>, rotation: &Rotation<'_>, q: &mut [f32], k: &mut [f32], v: &[f32]) {
        let (layer, level, size) = (self.layer, self.chunk.workers.level, self.layer.head_size);
        for head in q.chunks_exact_mut(self.query_stride()) {
            rotation.apply(&mut head[..size], layer.q_norm.as_deref());
            self.kv.spread(&mut head[..size]);
            vector::scale(level, &mut head[..size], layer.scale);
        }
        for (kv_head, (key, value)) in k.chunks_exact_mut(size).zip(v.chunks_exact(size)).enumerate() {
            rotation.apply(key, layer.k_norm.as_deref());
            self.kv.spread(key);
            for (from, to) in [&*key, value].into_iter().zip(self.cached(token, token.index, kv_head)) {
                // SAFETY: the caller owns the token's place.
                kv::pack(level, self.kv, from, unsafe { to.write(token.index % PAGE_TOKENS) });
            }
        }
    }

    fn past<'b>(&'b self, row: usize, chosen: &'b [u32]) -> Past<'b> {
        let token = self.chunk.token(row);
        match &self.layer.indexer {
            Some(indexer) if (token.index + 1) / indexer.block_tokens > indexer.blocks_kept => {
                let blocks = &chosen[row * indexer.blocks_kept..][..indexer.blocks_kept];
                let rest = token.index + 1 - (token.index + 1) % indexer.block_tokens;
                Past { token, blocks, block_tokens: indexer.block_tokens, rest }
            }
            _ => Past { token, blocks: &[], block_tokens: 1, rest: 0 },
        }
    }

    fn attend_all(&self, q: Grid<'_, f32>, chosen: &[u32], segments: usize, states: Grid<'_, f32>) {
        let (chunk, layer) = (self.chunk, self.layer);
        let group_values = layer.heads / layer.kv_heads * layer.head_size;
        let together = if chunk.is_decode() { 1 } else { (MAX_GROUP_VALUES / group_values).min(TILE_KEYS) };
        let longest = (0..chunk.rows).map(|row| self.past(row, chosen).len()).max().unwrap_or(0);
        let used_segments = segments.min(longest.div_ceil(MIN_SEGMENT_KEYS));
        let groups = chunk.rows.div_ceil(together);
        chunk.workers.tasks(layer.kv_heads * used_segments * groups, |task, mut local| {
            let (kv_head, segment) = (task / groups / used_segments, task / groups % used_segments);
            // Later rows have more to read, so they go first.
            let mut first = (groups - 1 - task % groups) * together;
            let end = chunk.rows.min(first + together);
            while first < end {
                let is_dense = |&row: &usize| self.past(row, chosen).blocks.is_empty();
                let dense = (first..end.min(chunk.piece(chunk.run_of(first)).rows.end)).take_while(is_dense).count();
                let rows = first..first + dense.max(1);
                let past = self.past(rows.end - 1, chosen);
                let keys = past.segment_keys(segments);
                let keys = segment * keys..past.len().min((segment + 1) * keys);
                // SAFETY: the queries and pages are only read, and these states are this task's alone.
                unsafe {
                    let found = self.attend(q.rows(rows.clone()), kv_head, past, keys, &mut local);
                    let len = found.len() / rows.len();
                    for (row, found) in rows.clone().zip(found.chunks_exact(len)) {
                        states.columns(kv_head * len, len).write(row * segments + segment).copy_from_slice(found);
                    }
                }
                first = rows.end;
            }
        });
    }

    /// The states of one KV head's queries for consecutive rows, over some keys of the last row's `past`.
    unsafe fn attend<'b>(
        &self,
        q: Grid<'_, f32>,
        kv_head: usize,
        past: Past<'_>,
        keys: Range<usize>,
        local: &'b mut Local<'_>,
    ) -> &'b [f32] {
        let (size, group) = (self.layer.head_size, self.layer.heads / self.layer.kv_heads);
        let (queries, states) = local.floats.split_at_mut(q.height() * group * size);
        let states = &mut states[..q.height() * group * state_len(size)];
        for (index, query) in queries.chunks_exact_mut(size).enumerate() {
            let head = q.columns((kv_head * group + index % group) * self.query_stride(), size);
            // SAFETY: nobody writes the queries.
            query.copy_from_slice(unsafe { head.read(index / group) });
        }
        states.chunks_exact_mut(state_len(size)).for_each(|state| start(state, size));

        let (level, first) = (self.chunk.workers.level, keys.start);
        let rows = keys.clone().map(|key| {
            let index = past.index(key);
            // SAFETY: nobody writes the pages.
            self.cached(past.token, index, kv_head).map(|page| unsafe { page.read(index % PAGE_TOKENS) })
        });
        let unpack = |rows: Rows<'_>, halves: &mut [u8]| {
            rows.iter().zip(halves.chunks_mut(2 * size)).for_each(|(row, out)| kv::unpack(level, self.kv, row, out));
        };
        let keys = Keys { size, count: keys.len(), rows, unpack: (self.kv != KvType::F16).then_some(unpack) };
        let visible = |query: usize| (past.len() + query / group + 1).saturating_sub(q.height() + first);
        absorb(level, keys, queries, states, &visible, local.unpacked);
        states
    }
}
