//! What the planner asks of the code that will run the plan, so that no size is worked out twice.

use std::ops::Range;

/// The bytes that some of a model's layers take on one kind of card, with one context. A range that ends the model
/// has the head too.
pub trait Sizes {
    /// The dense weights, which a decode step reads whole.
    fn weight_bytes(&self, layers: Range<usize>) -> usize;

    /// The buffers of decode steps.
    fn work_bytes(&self, layers: Range<usize>) -> usize;

    /// What is left for the driver to take later.
    fn reserve_bytes(&self, layers: Range<usize>) -> usize;

    /// The room for the context when at most `bytes` are spare, or else the least that it takes.
    fn sequences(&self, layers: Range<usize>, span: usize, bytes: usize) -> SequenceRoom;

    /// The room for the context when `resident_tokens` stay on the card, unless the user has fixed their number.
    fn sequences_keeping(&self, layers: Range<usize>, resident_tokens: usize) -> SequenceRoom;

    /// What a prompt borrows from the pool, apart from the room for experts on their way through.
    fn scratch_bytes(&self, layers: Range<usize>, span: usize, chunk: usize) -> usize;
}

#[derive(Clone, Copy, Debug)]
pub struct SequenceRoom {
    /// On the card, with the whole context in use.
    pub bytes: usize,
    /// Of that, the recurrent states, and the part of those that one user leaves in RAM where it can be pinned.
    pub state_bytes: usize,
    pub saved_state_bytes: usize,
    /// A token's keys and values. Those of `resident_tokens` stay on the card, and the others take `ram_bytes`.
    pub token_bytes: f64,
    pub resident_tokens: usize,
    pub ram_bytes: usize,
    /// Of `bytes`, the most that holds copies of blocks from RAM while decoding.
    pub block_cache_bytes: usize,
}
