//! Direct reads that are under way together. It is the older of the kernel's two ways, which containers allow.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use crate::READS_AT_ONCE;

/// The kernel holds the reads of a longer call back until it has prepared them all, and the disk idles meanwhile.
const UNBATCHED_READS: usize = 2;

/// `struct iocb` of `linux/aio_abi.h`. What is left at zero asks for a plain read.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Request {
    number: u64,
    key_and_flags: u64,
    opcode_and_priority: u32,
    file: u32,
    buffer: u64,
    bytes: u64,
    offset: u64,
    rest: [u64; 2],
}

/// `struct io_event`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Completion {
    number: u64,
    request: u64,
    result: i64,
    rest: i64,
}

#[derive(Debug)]
pub struct ReadQueue(libc::c_ulong);

impl ReadQueue {
    /// `None` where the kernel has no such queues, or none left.
    pub fn new() -> Option<ReadQueue> {
        let mut context: libc::c_ulong = 0;
        // SAFETY: the kernel writes one handle.
        (unsafe { libc::syscall(libc::SYS_io_setup, READS_AT_ONCE, &raw mut context) } == 0).then(|| ReadQueue(context))
    }

    /// Reads from each offset into its buffer, and gives the bytes that arrived: none for a read that failed or was
    /// not taken. With work to do `beside` them, they are in a hurry: the thread then polls, since waking takes as
    /// long as a read.
    pub fn read<'a>(
        &mut self,
        file: &File,
        reads: impl Iterator<Item = (usize, &'a mut [u8])>,
        beside: Option<&mut dyn FnMut()>,
    ) -> [usize; READS_AT_ONCE] {
        let (mut requests, mut count) = ([Request::default(); READS_AT_ONCE], 0);
        for (request, (offset, buffer)) in requests.iter_mut().zip(reads) {
            let (file, bytes, buffer) = (file.as_raw_fd() as u32, buffer.len() as u64, buffer.as_mut_ptr() as u64);
            *request = Request { number: count, file, buffer, bytes, offset: offset as u64, ..*request };
            count += 1;
        }
        let (pointers, mut arrived) = (requests.each_mut().map(std::ptr::from_mut), [0; READS_AT_ONCE]);
        let (no_time, polls) = (libc::timespec { tv_sec: 0, tv_nsec: 0 }, beside.is_some());
        // SAFETY: the buffers are borrowed until this function returns, which is after every read that was taken.
        let submit = |some: &[_]| unsafe { libc::syscall(libc::SYS_io_submit, self.0, some.len(), some.as_ptr()) };
        let calls = pointers[..count as usize].chunks(if polls { UNBATCHED_READS } else { READS_AT_ONCE });
        let mut left: libc::c_long = calls.map(|some| submit(some).max(0)).sum();
        // Unwinding would end the buffers' loan early.
        let outcome = beside.map_or(Ok(()), |work| catch_unwind(AssertUnwindSafe(work)));
        while left > 0 {
            let mut done = [Completion::default(); READS_AT_ONCE];
            let patience = if polls { &raw const no_time } else { std::ptr::null() };
            // SAFETY: there is room for `left` completions.
            let count =
                unsafe { libc::syscall(libc::SYS_io_getevents, self.0, left, left, done.as_mut_ptr(), patience) };
            if count < 0 && io::Error::last_os_error().kind() != io::ErrorKind::Interrupted {
                // That waits for the reads. No later ones are taken.
                drop(std::mem::replace(self, ReadQueue(0)));
                break;
            }
            done[..count.max(0) as usize].iter().for_each(|it| arrived[it.number as usize] = it.result.max(0) as usize);
            left -= count.max(0);
        }
        outcome.map_or_else(|panic| resume_unwind(panic), |()| arrived)
    }
}

impl Drop for ReadQueue {
    fn drop(&mut self) {
        // SAFETY: the handle is this value's own, or 0, which the kernel refuses.
        unsafe { libc::syscall(libc::SYS_io_destroy, self.0) };
    }
}
