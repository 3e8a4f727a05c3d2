//! The mapped words with which the host opens a step, and the card closes it. See `exchange.cu`.

use std::sync::atomic::{AtomicU32, Ordering};

use esker_device::Result;

use crate::driver::{Context, PinnedBuffer};

// Words of `Inbox` in `exchange.cu`.
const TABLE_WORDS: usize = 0;
const UPDATES: usize = 1;
/// On a cache line of their own, as the host spins on them.
const FINISHED: usize = 32;
const ROUTED: usize = 33;

pub struct Inbox(PinnedBuffer);

impl Inbox {
    pub fn new(context: &Context) -> Result<Self> {
        PinnedBuffer::new(context, 4 * (ROUTED + 1)).map(Self)
    }

    /// Where the card sees it, and the words by which `send` says that the step is finished, or routed.
    pub fn addresses(&self) -> [u64; 3] {
        [0, FINISHED, ROUTED].map(|word| self.0.address() + 4 * word as u64)
    }

    /// The last step has finished with them, and the next launch follows these stores.
    pub fn open_step(&mut self, table_words: u32, updates: u32) {
        for (index, value) in [(TABLE_WORDS, table_words), (UPDATES, updates), (FINISHED, 0), (ROUTED, 0)] {
            self.word(index).store(value, Ordering::Relaxed);
        }
    }

    /// If so, all that the step has written to mapped memory can be read.
    pub fn is_finished(&self) -> bool {
        self.word(FINISHED).load(Ordering::Acquire) != 0
    }

    /// If so, the step has done with all experts, and its routing can be read.
    pub fn is_routed(&self) -> bool {
        self.word(ROUTED).load(Ordering::Acquire) != 0 || self.is_finished()
    }

    fn word(&self, index: usize) -> &AtomicU32 {
        // SAFETY: each of the constants is within the buffer, and its word is only accessed whole, here and on the card.
        unsafe { AtomicU32::from_ptr(self.0.host().cast::<u32>().add(index)) }
    }
}
