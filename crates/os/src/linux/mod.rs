//! Linux.

mod cpus;
mod memory;
mod read_queue;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::ptr::NonNull;

pub use cpus::{busy_limit, cores, pin_thread};
use memmap2::{Mmap, UncheckedAdvice};
pub use memory::{ram, release_free_heap, resident};
pub use read_queue::ReadQueue;

use crate::video_memory::{PciAddress, Segment};
use crate::{Advice, MemoryBudget};

pub fn allocate(len: usize) -> io::Result<NonNull<u8>> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: a fresh anonymous mapping at an address of the kernel's choice.
    let base = unsafe { libc::mmap(std::ptr::null_mut(), len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
    if base == libc::MAP_FAILED {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: a hint about the mapping just made. A kernel without huge pages refuses it, and small ones serve.
    unsafe { libc::madvise(base, len, libc::MADV_HUGEPAGE) };
    NonNull::new(base.cast()).ok_or_else(|| io::ErrorKind::OutOfMemory.into())
}

/// # Safety
/// The arguments are one call to `allocate`, and nothing refers to the memory.
pub unsafe fn free(base: NonNull<u8>, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { libc::munmap(base.as_ptr().cast(), len) };
}

fn checked(status: libc::c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

pub fn open(path: &Path) -> io::Result<File> {
    File::open(path)
}

pub fn read_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    file.read_exact_at(out, offset)
}

pub fn open_direct(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_DIRECT).open(path)
}

pub fn read_once(file: &File, offset: u64, out: &mut [u8]) -> io::Result<usize> {
    loop {
        match file.read_at(out, offset) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}

pub fn advise(map: &Mmap, range: Range<usize>, advice: Advice) {
    let (offset, len) = (range.start, range.len());
    _ = match advice {
        Advice::Random => map.advise_range(memmap2::Advice::Random, offset, len),
        // SAFETY: the mapping is shared and read-only, so a dropped page comes back from the file as it was.
        Advice::Release => unsafe { map.unchecked_advise_range(UncheckedAdvice::DontNeed, offset, len) },
    };
}

pub fn user_cache_dir() -> Option<PathBuf> {
    let chosen = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    chosen.or_else(|| Some(std::env::home_dir()?.join(".cache")))
}

/// Makes the terminal obey escape codes, as those of Linux always do.
pub fn prepare_terminal() {}

/// Linux sets no budgets: an allocation that does not fit fails.
#[derive(Debug)]
pub enum Adapter {}

impl Adapter {
    pub fn at(_: PciAddress) -> Option<Adapter> {
        None
    }

    pub fn budget(&self, _: Segment) -> Option<MemoryBudget> {
        match *self {}
    }
}
