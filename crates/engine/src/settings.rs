//! The sizes that an engine and its devices agree on.

use std::ops::Range;

use esker_device::{Capacity, DECODE_ROWS, KvType, PAGE_TOKENS};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    /// Tokens in the longest sequence. All sequences, running or saved, share this much KV cache.
    pub context: usize,
    /// The most prompt tokens in one step.
    pub span: usize,
    /// Replies in progress at once, from 1 to `DECODE_ROWS`.
    pub parallel: usize,
    /// Prefixes kept on the devices for later prompts. Each holds a recurrent state and its pages.
    pub saved_prefixes: usize,
    /// Requests that may wait for their turn.
    pub queue: usize,
    pub kv: KvType,
}

impl Settings {
    /// For one user. Two conversations that take turns each keep their last prompt and their last reply.
    pub fn new(context: usize, span: usize) -> Self {
        Self { context, span, parallel: 1, saved_prefixes: 4, queue: 64, kv: KvType::F16 }
    }

    pub fn pages(&self) -> usize {
        self.context.div_ceil(PAGE_TOKENS)
    }

    pub fn states(&self) -> usize {
        self.parallel + self.saved_states()
    }

    /// Those that never run. The one more lets a read that is interrupted keep its earlier spans.
    pub(crate) fn saved_states(&self) -> usize {
        self.saved_prefixes + 1
    }

    /// What the device for `layers` must be opened with.
    pub fn capacity(&self, layers: Range<usize>) -> Capacity {
        let span = self.span.min(self.context).max(DECODE_ROWS);
        Capacity { layers, context: self.context, pages: self.pages(), states: self.states(), span, kv: self.kv }
    }
}
