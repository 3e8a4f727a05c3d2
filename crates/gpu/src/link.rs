//! Copies to the card, and the pinned ring through which everything goes that is not pinned itself.

use std::io;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use esker_device::{Cores, Error, Result};

use crate::driver::{Context, Event, PinnedBuffer, Stream};
use crate::streaming_copy::copy_for_link;

const SEGMENTS: usize = 4;
pub const SEGMENT_BYTES: usize = 8 << 20;

/// Staged copies that take so many times as long as pinned ones are waiting for more than the link.
const STAGING_NOISE: f64 = 1.25;

/// Of a layer's experts.
const USUAL_BATCH: usize = 4;

/// What one worker fills at a time: small enough to share out one expert.
pub const PIECE_BYTES: usize = 128 << 10;

/// Writes the bytes that belong at an offset.
pub type Fill<'a> = &'a (dyn Fn(usize, &mut [u8]) -> io::Result<()> + Sync);

/// The `Fill` of bytes that are in memory already.
pub fn copy_from(bytes: &[u8]) -> impl Fn(usize, &mut [u8]) -> io::Result<()> + Sync {
    |offset, out| {
        copy_for_link(out, &bytes[offset..][..out.len()]);
        Ok(())
    }
}

/// Has the cores fill `out` in pieces of `piece` bytes. `out` starts at `offset` of what `fill` describes.
pub fn fill_in_parallel(cores: &dyn Cores, out: &mut [u8], offset: usize, piece: usize, fill: Fill) -> Result<()> {
    let (count, failure) = (out.len().div_ceil(piece), Mutex::new(None));
    let pieces = Mutex::new(out.chunks_mut(piece).enumerate());
    cores.parallel(count, &|_| {
        let next = pieces.lock().unwrap_or_else(PoisonError::into_inner).next();
        if let Some(Err(error)) = next.map(|(index, bytes)| fill(offset + index * piece, bytes)) {
            *failure.lock().unwrap_or_else(PoisonError::into_inner) = Some(error);
        }
    });
    match failure.into_inner().unwrap_or_else(PoisonError::into_inner) {
        Some(error) => Err(Error::Fault(format!("cannot read the model: {error}; check its file and its disk"))),
        None => Ok(()),
    }
}

/// Hands a stream's work to the card. Windows holds it back in a batch until somebody asks for it. Under WSL
/// the same scheduler is at work, and shows by the card's watchdog.
pub fn flush(stream: &Stream) -> Result<()> {
    if cfg!(windows) || stream.context().card().drives_display { stream.is_done().map(drop) } else { Ok(()) }
}

/// The stream that copies to the card, beside the one that computes.
pub struct Link {
    pub stream: Stream,
    ring: PinnedBuffer,
    /// For each segment, the end of the copies out of it.
    drained: Vec<Event>,
    segment: usize,
    used: usize,
    order: Event,
}

impl Link {
    pub fn new(context: &Context) -> Result<Self> {
        Ok(Self {
            stream: Stream::new(context)?,
            ring: PinnedBuffer::new(context, SEGMENTS * SEGMENT_BYTES)?,
            drained: (0..SEGMENTS).map(|_| Event::new(context)).collect::<Result<_>>()?,
            segment: 0,
            used: 0,
            order: Event::new(context)?,
        })
    }

    /// Queues a copy of `bytes` bytes that the cores produce, in whole pieces of `piece` bytes but for the last.
    pub fn send(&mut self, cores: &dyn Cores, to: u64, bytes: usize, piece: usize, fill: Fill) -> Result<()> {
        let mut done = 0;
        while done < bytes {
            if SEGMENT_BYTES - self.used < piece {
                self.drained[self.segment].record(&self.stream)?;
                (self.segment, self.used) = ((self.segment + 1) % SEGMENTS, 0);
                self.drained[self.segment].synchronize()?;
            }
            let size = (bytes - done).min((SEGMENT_BYTES - self.used) / piece * piece);
            let part = &mut self.ring.as_mut_slice::<u8>()[self.segment * SEGMENT_BYTES + self.used..][..size];
            fill_in_parallel(cores, part, done, piece, fill)?;
            // SAFETY: this part is not written again before its segment's event has been reached.
            unsafe { self.stream.upload_async(to + done as u64, part.as_ptr(), size) }?;
            (done, self.used) = (done + size, (self.used + size).next_multiple_of(256));
        }
        Ok(())
    }

    /// `send`, for `rows` rows of `values` floats. `fill` writes whole rows, and gets the number of the first.
    pub fn send_rows(
        &mut self,
        cores: &dyn Cores,
        to: u64,
        [rows, values]: [usize; 2],
        fill: impl Fn(usize, &mut [f32]) + Sync,
    ) -> Result<()> {
        let row_bytes = 4 * values;
        self.send(cores, to, rows * row_bytes, PIECE_BYTES.next_multiple_of(row_bytes), &|offset, out| {
            fill(offset / row_bytes, bytemuck::cast_slice_mut(out));
            Ok(())
        })
    }

    /// Holds later work on `other` back until the copies so far are done.
    pub fn precede(&self, other: &Stream) -> Result<()> {
        self.order.record(&self.stream)?;
        other.wait(&self.order)
    }

    /// Holds later copies back until the work so far on `other` is done.
    pub fn follow(&self, other: &Stream) -> Result<()> {
        self.order.record(other)?;
        self.stream.wait(&self.order)
    }

    /// The seconds for which `send` of `bytes` bytes to `to` holds the cores up, where a copy from pinned RAM takes
    /// `pinned_seconds`. `read` gets a number too, and gives other bytes for each.
    pub fn measure_staging(
        &mut self,
        cores: &dyn Cores,
        (to, bytes): (u64, usize),
        pinned_seconds: f64,
        read: impl Fn(usize, usize, &mut [u8]) -> io::Result<()> + Sync,
    ) -> Result<f64> {
        let (count, mut copy) = ((self.ring.bytes() / bytes).clamp(2, 16), vec![1; bytes]);
        let median = |round: usize, work: &mut dyn FnMut(Fill, bool) -> Result<()>| -> Result<f64> {
            let mut seconds = [0.0; 3];
            for (trial, seconds) in (3 * round..).zip(&mut seconds) {
                let start = Instant::now();
                for number in 1..=count {
                    work(&|offset, out| read(trial * count + number, offset, out), number == count)?;
                }
                *seconds = start.elapsed().as_secs_f64() / count as f64;
            }
            seconds.sort_by(f64::total_cmp);
            Ok(seconds[1])
        };
        let alone = median(0, &mut |fill, _| fill_in_parallel(cores, &mut copy, 0, PIECE_BYTES, fill))?;
        let sent = median(1, &mut |fill, is_last| {
            self.send(cores, to, bytes, PIECE_BYTES, fill)?;
            if is_last { self.stream.synchronize() } else { Ok(()) }
        })?;
        // On some machines the link reads what the cores have just written far more slowly than either works alone.
        Ok(if sent > STAGING_NOISE * pinned_seconds { sent } else { alone.min(sent) })
    }

    /// Times batches of copies of `bytes` bytes each into `room`, which holds at least one. Gives the seconds for a copy.
    pub fn measure(&self, room: Range<u64>, bytes: usize) -> Result<f64> {
        const COPIES: usize = 8;
        let (context, size) = (self.stream.context(), bytes.min(self.ring.bytes()));
        let (start, end) = (Event::timed(context)?, Event::timed(context)?);
        let from = std::ptr::slice_from_raw_parts(self.ring.host().cast_const(), size);
        let copies = (room.start..=room.end - size as u64).step_by(size).take(USUAL_BATCH).map(|to| (to, from));
        let each = copies.clone().count();
        let batches = COPIES.div_ceil(each);
        for batch in 0..=batches {
            // SAFETY: nothing writes the ring before the wait below.
            unsafe { self.stream.upload_all(copies.clone()) }?;
            if batch == 0 {
                start.record(&self.stream)?;
            }
        }
        end.record(&self.stream)?;
        let seconds = end.elapsed_since(&start)?.as_secs_f64().max(1e-9);
        Ok(seconds / (batches * each) as f64 * bytes as f64 / size as f64)
    }
}
