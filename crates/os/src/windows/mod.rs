//! Windows.

mod adapter;
mod cpus;
mod files;

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::ptr::NonNull;

pub use adapter::Adapter;
pub use cpus::{busy_limit, cores, pin_thread};
pub use files::{ReadQueue, open, open_direct, read_at, read_once};
use memmap2::Mmap;
use windows_sys::Win32::System::Console::{
    ENABLE_PROCESSED_OUTPUT, ENABLE_VIRTUAL_TERMINAL_PROCESSING, GetConsoleMode, GetStdHandle, STD_ERROR_HANDLE,
    SetConsoleMode,
};
use windows_sys::Win32::System::Memory::{
    MEM_COMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_READWRITE, VirtualAlloc, VirtualFree, VirtualUnlock,
};
use windows_sys::Win32::System::ProcessStatus::{K32GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS};
use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};
use windows_sys::Win32::System::Threading::GetCurrentProcess;

use crate::{Advice, Ram, Resident};

fn checked(succeeded: i32) -> io::Result<()> {
    if succeeded != 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// The whole length counts against the commit limit at once, but takes RAM only as it is touched.
pub fn allocate(len: usize) -> io::Result<NonNull<u8>> {
    // SAFETY: fresh pages at an address of the system's choice.
    let base = unsafe { VirtualAlloc(std::ptr::null(), len, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE) };
    NonNull::new(base.cast()).ok_or_else(io::Error::last_os_error)
}

/// # Safety
/// The arguments are one call to `allocate`, and nothing refers to the memory.
pub unsafe fn free(base: NonNull<u8>, _len: usize) {
    // SAFETY: the caller's promise.
    unsafe { VirtualFree(base.as_ptr().cast(), 0, MEM_RELEASE) };
}

pub fn advise(map: &Mmap, range: Range<usize>, advice: Advice) {
    let (start, len) = (map[range.clone()].as_ptr().cast_mut().cast(), range.len());
    match advice {
        // Windows takes this hint only for a whole file, as it is opened.
        Advice::Random => {}
        // SAFETY: unlocking pages that are not locked moves them from the working set to the standby list, from
        // which the system takes what it needs. Their contents stay.
        Advice::Release => _ = unsafe { VirtualUnlock(start, len) },
    }
}

pub fn ram() -> io::Result<Ram> {
    let mut status = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
    // SAFETY: the structure states its own size.
    checked(unsafe { GlobalMemoryStatusEx(&mut status) })?;
    // The second figure is what this process may still commit.
    let available = status.ullAvailPhys.min(status.ullAvailPageFile);
    Ok(Ram { total: status.ullTotalPhys as usize, available: available as usize })
}

pub fn resident() -> io::Result<Resident> {
    let mut counters = PROCESS_MEMORY_COUNTERS::default();
    // SAFETY: the call writes at most the size that it is given.
    checked(unsafe { K32GetProcessMemoryInfo(GetCurrentProcess(), &mut counters, size_of_val(&counters) as u32) })?;
    Ok(Resident { now: counters.WorkingSetSize, peak: counters.PeakWorkingSetSize })
}

/// This is left to the heap of Windows. What that keeps has not been measured.
pub fn release_free_heap() {}

pub fn user_cache_dir() -> Option<PathBuf> {
    let chosen = std::env::var_os("LOCALAPPDATA").map(PathBuf::from).filter(|dir| dir.is_absolute());
    chosen.or_else(|| Some(std::env::home_dir()?.join("AppData").join("Local")))
}

/// Makes the terminal obey escape codes on standard error. The classic console prints them until it is asked.
pub fn prepare_terminal() {
    let mut mode = 0;
    // SAFETY: the calls check the handle, and write only `mode`.
    unsafe {
        let console = GetStdHandle(STD_ERROR_HANDLE);
        if GetConsoleMode(console, &mut mode) != 0 {
            SetConsoleMode(console, mode | ENABLE_PROCESSED_OUTPUT | ENABLE_VIRTUAL_TERMINAL_PROCESSING);
        }
    }
}
