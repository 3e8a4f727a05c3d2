//! Pages, states and residuals on their way to and from ordinary RAM. The cores copy beside the link, through pinned memory.

use esker_device::{PageId, Part, Result, StateId, Storage};

use super::Gpu;
use crate::driver::{Context, PinnedBuffer};
use crate::link::{PIECE_BYTES, copy_from, fill_in_parallel};
use crate::sequences::SequenceBytes;

/// The link fills one half of the landing while the cores empty the other.
const HALF_BYTES: usize = 4 << 20;

pub fn landing(context: &Context) -> Result<PinnedBuffer> {
    PinnedBuffer::new(context, 2 * HALF_BYTES)
}

impl Gpu {
    pub(super) fn part_sizes(&self) -> Storage {
        let SequenceBytes { body, index, state, .. } = self.sequences.bytes;
        Storage { layout: "card 1", page_bytes: body + index, state_bytes: state }
    }

    /// Puts the part on the card. Returns the address and the bytes of each of its pieces.
    fn place(&mut self, part: Part) -> Result<[(u64, usize); 2]> {
        let SequenceBytes { body, index, state, .. } = self.sequences.bytes;
        let pieces = match part {
            Part::Page(page) => {
                self.place_pages(|sequences, stream| sequences.place_page(page, stream))?;
                let [body_address, index_address] = self.sequences.page(page);
                [(body_address, body), (index_address, index)]
            }
            Part::State(number) => {
                self.place_state(number)?;
                [(self.sequences.state(number), state), (0, 0)]
            }
        };
        self.make_room(self.pool_end())?;
        Ok(pieces)
    }

    pub(super) fn download_part(&mut self, part: Part, out: &mut [u8]) -> Result<()> {
        self.cores.wake();
        // Fresh RAM costs more to touch than to fill, and a half has too few huge pages to keep the cores busy.
        fill_in_parallel(&*self.cores, out, 0, esker_os::HUGE_PAGE_BYTES, &|_, piece| {
            piece.iter_mut().step_by(4096).for_each(|byte| *byte = 0);
            Ok(())
        })?;
        match part {
            Part::Page(page) if self.sequences.is_in_ram(page) => return self.copy_from_ram(page, out),
            Part::State(state) if self.sequences.is_shelved(state) => return self.copy_from_shelf(state, out),
            _ => {}
        }
        let [(first, bytes), (second, _)] = self.place(part)?;
        self.download(first, &mut out[..bytes])?;
        self.download(second, &mut out[bytes..])
    }

    /// Leaves the page where it is: a frame for it would be that of a newer one.
    fn copy_from_ram(&self, page: PageId, out: &mut [u8]) -> Result<()> {
        let (body, index) = out.split_at_mut(self.sequences.bytes.body);
        self.queue.stream.synchronize()?;
        // SAFETY: only this stream writes pages, and it is idle.
        let held = unsafe { self.sequences.in_ram(page, 0..body.len()) };
        fill_in_parallel(&*self.cores, body, 0, PIECE_BYTES, &copy_from(held))?;
        self.download(self.sequences.page(page)[1], index)
    }

    fn copy_from_shelf(&self, state: StateId, out: &mut [u8]) -> Result<()> {
        self.queue.stream.synchronize()?;
        // SAFETY: only this stream writes states, and it is idle.
        let held = unsafe { self.sequences.shelved(state) };
        fill_in_parallel(&*self.cores, out, 0, PIECE_BYTES, &copy_from(held))
    }

    pub(super) fn upload_part(&mut self, part: Part, from: &[u8]) -> Result<()> {
        let [(first, bytes), (second, _)] = self.place(part)?;
        self.cores.wake();
        self.link.follow(&self.queue.stream)?;
        for (to, from) in [(first, &from[..bytes]), (second, &from[bytes..])] {
            self.link.send(&*self.cores, to, from.len(), PIECE_BYTES, &copy_from(from))?;
        }
        self.link.precede(&self.queue.stream)
    }

    pub(super) fn download(&self, from: u64, out: &mut [u8]) -> Result<()> {
        let (stream, total) = (&self.queue.stream, out.len());
        let half = |index: usize| self.landing.host().wrapping_add(index % 2 * HALF_BYTES);
        let fetch = |index: usize| {
            let bytes = total.saturating_sub(index * HALF_BYTES).min(HALF_BYTES);
            // SAFETY: the half is read only after the wait below, and was last read before this call.
            unsafe { stream.download_async(half(index), from + (index * HALF_BYTES) as u64, bytes) }
        };
        fetch(0)?;
        for (index, out) in out.chunks_mut(HALF_BYTES).enumerate() {
            stream.synchronize()?;
            fetch(index + 1)?;
            // SAFETY: this half has arrived, and the copy under way writes the other.
            let arrived = unsafe { std::slice::from_raw_parts(half(index), out.len()) };
            fill_in_parallel(&*self.cores, out, 0, PIECE_BYTES, &copy_from(arrived))?;
        }
        Ok(())
    }
}
