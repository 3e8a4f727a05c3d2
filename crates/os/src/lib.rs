//! All that differs between Linux and Windows: mapping, huge pages, direct reads, memory figures and budgets,
//! topology and affinity.

mod direct_reader;
mod huge_buffer;
mod mapped_file;
mod page_faults;
mod store;
mod topology;
mod video_memory;

#[cfg_attr(target_os = "linux", path = "linux/mod.rs")]
#[cfg_attr(windows, path = "windows/mod.rs")]
mod system;

pub use direct_reader::{DirectReader, READS_AT_ONCE};
pub use huge_buffer::{HUGE_PAGE_BYTES, HugeBuffer};
pub use mapped_file::{Advice, MappedFile};
pub use page_faults::exit_at_once;
pub use store::{await_turn, cache_dir, write_atomically};
pub use system::{pin_thread, prepare_terminal, ram, release_free_heap, resident};
pub use topology::{Core, Topology};
pub use video_memory::{MemoryBudget, VideoMemory};

/// The smallest page on every supported machine.
const PAGE_BYTES: usize = 4096;

/// The machine's RAM in bytes, within the limits of this process's container.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ram {
    pub total: usize,
    /// What can be taken without swapping. Cached files count as available.
    pub available: usize,
}

/// This process's bytes in RAM, touched pages of mapped files included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resident {
    pub now: usize,
    pub peak: usize,
}
