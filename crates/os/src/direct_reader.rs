//! Small reads that go round the system's cache of files, and so push nothing out of RAM.

use std::fs::File;
use std::io;
use std::ops::Range;

use crate::system::{self, ReadQueue};
use crate::{MappedFile, PAGE_BYTES};

/// The most reads that one thread has under way.
pub const READS_AT_ONCE: usize = 16;

/// One thread's handle on a file.
#[derive(Debug)]
pub struct DirectReader {
    file: File,
    /// For each read under way, `room` bytes that hold a run of whole, aligned pages, which is what disks transfer.
    buffer: Vec<u8>,
    room: usize,
    queue: Option<ReadQueue>,
}

/// Where the pages start that hold `bytes` from `offset` on, and where those lie in them.
fn in_pages(offset: usize, bytes: usize) -> (usize, Range<usize>) {
    let skipped = offset % PAGE_BYTES;
    (offset - skipped, skipped..skipped + bytes)
}

impl DirectReader {
    /// For reads of up to `most_bytes`. `None` where the file system has no such reads.
    pub fn open(mapped: &MappedFile, most_bytes: usize) -> Option<DirectReader> {
        let (file, room) =
            (system::open_direct(mapped.path()).ok()?, (most_bytes.div_ceil(PAGE_BYTES) + 1) * PAGE_BYTES);
        let mut reader = DirectReader { file, buffer: vec![0; room + PAGE_BYTES], room, queue: None };
        // Some file systems refuse only when they are asked to read.
        reader.read_at(0, &mut [0]).is_ok().then_some(reader)
    }

    /// Lets `read_each` have `READS_AT_ONCE` under way, and says whether the system can do that. Dropping the reader
    /// then takes some hundredths of a second.
    pub fn add_queue(&mut self) -> bool {
        self.queue = ReadQueue::new();
        if self.queue.is_some() {
            self.buffer = vec![0; READS_AT_ONCE * self.room + PAGE_BYTES];
        }
        self.queue.is_some()
    }

    pub fn read_at(&mut self, offset: usize, out: &mut [u8]) -> io::Result<()> {
        let ((start, wanted), aligned) = (in_pages(offset, out.len()), self.buffer.as_ptr().align_offset(PAGE_BYTES));
        let pages = &mut self.buffer[aligned..][..wanted.end.next_multiple_of(PAGE_BYTES)];
        // The file's last page may be short.
        if system::read_once(&self.file, start as u64, pages)? < wanted.end {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        out.copy_from_slice(&pages[wanted]);
        Ok(())
    }

    /// Fills an equal part of `out` from each of 1 to `READS_AT_ONCE` offsets. `beside` is called once: while
    /// they are under way, or without a queue before them.
    pub fn read_each(&mut self, offsets: &[usize], out: &mut [u8], beside: Option<&mut dyn FnMut()>) -> io::Result<()> {
        let (bytes, aligned) = (out.len() / offsets.len(), self.buffer.as_ptr().align_offset(PAGE_BYTES));
        let reads = offsets.iter().zip(self.buffer[aligned..].chunks_exact_mut(self.room)).map(|(&offset, room)| {
            let (start, wanted) = in_pages(offset, bytes);
            (start, &mut room[..wanted.end.next_multiple_of(PAGE_BYTES)])
        });
        let arrived = if let Some(queue) = &mut self.queue {
            queue.read(&self.file, reads, beside)
        } else {
            beside.into_iter().for_each(|work| work());
            [0; READS_AT_ONCE]
        };
        for (index, (&offset, out)) in offsets.iter().zip(out.chunks_exact_mut(bytes)).enumerate() {
            match in_pages(offset, bytes).1 {
                wanted if arrived[index] >= wanted.end => {
                    out.copy_from_slice(&self.buffer[aligned + index * self.room..][wanted]);
                }
                // It uses the first read's room, and names the cause if it fails too.
                _ => self.read_at(offset, out)?,
            }
        }
        Ok(())
    }
}
