//! The attention kernels' one parameter, and the scratch that it points into.

use bytemuck::{Pod, Zeroable};

use super::shape::Shape;
use crate::mixer::{ALIGNMENT, MixerIo};
use crate::rows::CardRow;

/// `AttentionArguments` of `attention.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Arguments {
    pub rows: u64,
    pub projected: u64,
    pub out: u64,
    pub constants: u64,
    pub page_offset: u64,
    pub index_offset: u64,
    pub queries: u64,
    pub partials: u64,
    pub weights: u64,
    pub index_queries: u64,
    pub scores: u64,
    pub chosen: u64,
    pub places: u64,
    pub block_cache: u64,
    pub desks: u64,
    pub handshake: u64,
    pub desk_bytes: u32,
    pub layer: u32,
    pub count: u32,
    pub stride: u32,
    pub splits: u32,
    pub score_stride: u32,
    pub epsilon: f32,
    pub scale: f32,
    pub decoding: u32,
    pub partials_each: u32,
}

/// What a call's scratch holds.
#[derive(Clone, Copy)]
pub struct Scratch {
    /// Rows with queries.
    pub rows: usize,
    /// Partial sums of one head each.
    pub partials: usize,
    pub scores: usize,
    /// Addresses of blocks.
    pub places: usize,
}

/// Bytes of one row's queries, indexer queries and chosen blocks.
fn row_bytes(shape: &Shape) -> [usize; 3] {
    let (index_values, chosen) = shape.index.map_or((0, 0), |it| (it.heads * it.head_size, it.blocks_kept));
    [shape.heads * shape.head_size * size_of::<u16>(), index_values * size_of::<u16>(), chosen * size_of::<u32>()]
}

impl Scratch {
    /// Where the queries, indexer queries, weights, partial sums, scores and places start, and the end.
    fn offsets(&self, shape: &Shape) -> [usize; 7] {
        let [queries, index_queries, _] = row_bytes(shape).map(|bytes| self.rows * bytes);
        let [weights, partials, scores] =
            [2 * self.partials, self.partials * shape.head_size, self.scores].map(|values| values * size_of::<f32>());
        let mut end = 0;
        [0, queries, index_queries, weights, partials, scores, self.places * size_of::<u64>()].map(|bytes| {
            end += bytes.next_multiple_of(ALIGNMENT);
            end
        })
    }

    pub fn bytes(&self, shape: &Shape) -> usize {
        self.offsets(shape)[6]
    }
}

impl Arguments {
    /// These arguments, for one call.
    pub fn bind(&self, shape: &Shape, io: &MixerIo, scratch: Scratch) -> Self {
        let [queries, index_queries, weights, partials, scores, places, _] =
            scratch.offsets(shape).map(|offset| io.scratch + offset as u64);
        let &MixerIo { rows, projected, out, chosen, .. } = io;
        let (count, stride) = (io.count as u32, io.stride as u32);
        let own = Self { rows, projected, out, chosen, count, stride, ..*self };
        Self { queries, partials, weights, index_queries, scores, places, ..own }
    }

    /// These arguments, for `count` rows from `first` on.
    pub fn part(&self, shape: &Shape, first: usize, count: usize) -> Self {
        let skip = |bytes: usize| (first * bytes) as u64;
        let [queries, index_queries, chosen] = row_bytes(shape).map(skip);
        Self {
            rows: self.rows + skip(size_of::<CardRow>()),
            projected: self.projected + skip(self.stride as usize * size_of::<f32>()),
            out: self.out + skip(shape.heads * shape.head_size * size_of::<f32>()),
            queries: self.queries + queries,
            index_queries: self.index_queries + index_queries,
            chosen: self.chosen + chosen,
            count: count as u32,
            ..*self
        }
    }
}
