//! Positioned reads. Windows lets one read at a time through a plain handle, so these handles are overlapped.

use std::fs::File;
use std::io;
use std::os::windows::fs::OpenOptionsExt;
use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::path::Path;
use std::ptr::{null, null_mut};

use windows_sys::Win32::Foundation::{ERROR_HANDLE_EOF, ERROR_IO_PENDING};
use windows_sys::Win32::Storage::FileSystem::{FILE_FLAG_NO_BUFFERING, FILE_FLAG_OVERLAPPED, ReadFile};
use windows_sys::Win32::System::IO::{GetOverlappedResult, OVERLAPPED, OVERLAPPED_0, OVERLAPPED_0_0};
use windows_sys::Win32::System::Threading::CreateEventW;

use super::checked;
use crate::READS_AT_ONCE;

/// A read's length has 32 bits, and must be whole sectors if it goes round the cache.
const LONGEST_READ: usize = 1 << 30;

/// For mapping and for this module's reads. The standard library cannot read from such a handle.
pub fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(FILE_FLAG_OVERLAPPED).open(path)
}

pub fn open_direct(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(FILE_FLAG_OVERLAPPED | FILE_FLAG_NO_BUFFERING).open(path)
}

pub fn read_at(file: &File, mut offset: u64, mut out: &mut [u8]) -> io::Result<()> {
    while !out.is_empty() {
        let count = read_once(file, offset, out)?;
        if count == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        out = &mut out[count..];
        offset += count as u64;
    }
    Ok(())
}

/// Gives 0 at the end of the file.
pub fn read_once(file: &File, offset: u64, out: &mut [u8]) -> io::Result<usize> {
    // The file's own signal would be set by any thread's read.
    let finished = event()?;
    let position = OVERLAPPED_0_0 { Offset: offset as u32, OffsetHigh: (offset >> 32) as u32 };
    let mut request = OVERLAPPED {
        Anonymous: OVERLAPPED_0 { Anonymous: position },
        hEvent: finished.as_raw_handle(),
        ..OVERLAPPED::default()
    };
    let (handle, len, mut count) = (file.as_raw_handle(), out.len().min(LONGEST_READ) as u32, 0);
    let is = |error: &io::Error, code: u32| error.raw_os_error() == Some(code as i32);
    // SAFETY: a read that has started is waited for, so the buffer, the request and the event outlive it.
    let outcome = unsafe {
        match checked(ReadFile(handle, out.as_mut_ptr(), len, null_mut(), &raw mut request)) {
            Err(error) if !is(&error, ERROR_IO_PENDING) => Err(error),
            _ => checked(GetOverlappedResult(handle, &raw const request, &mut count, 1)),
        }
    };
    match outcome {
        Err(error) if is(&error, ERROR_HANDLE_EOF) => Ok(0),
        outcome => outcome.map(|()| count as usize),
    }
}

/// Windows gets one read at a time from each thread.
#[derive(Debug)]
pub enum ReadQueue {}

impl ReadQueue {
    pub fn new() -> Option<ReadQueue> {
        None
    }

    pub fn read<'a>(
        &mut self,
        _: &File,
        _: impl Iterator<Item = (usize, &'a mut [u8])>,
        _: Option<&mut dyn FnMut()>,
    ) -> [usize; READS_AT_ONCE] {
        match *self {}
    }
}

fn event() -> io::Result<OwnedHandle> {
    // SAFETY: an event with no name and no attributes, which is reset by hand and starts unset.
    let handle = unsafe { CreateEventW(null(), 1, 0, null()) };
    if handle.is_null() {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the handle is open, and nothing else has it.
    Ok(unsafe { OwnedHandle::from_raw_handle(handle) })
}
