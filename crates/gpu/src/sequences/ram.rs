//! Places in pinned RAM for pages' bodies, or for states. It is pinned as they come, so a context costs no RAM until it
//! is used.

use std::ops::Range;

use esker_device::{Error, Result};

use crate::driver::{Context, PinnedBuffer, Stream};

/// Pinned in one go: a pause of some milliseconds, and few pieces for the driver to keep.
const PIECE_BYTES: usize = 32 << 20;

#[derive(Clone, Copy, PartialEq)]
pub struct RamPlace(usize);

/// Only the card writes it, in the order of one stream.
pub struct Ram {
    body_bytes: usize,
    most_places: usize,
    piece_places: usize,
    pieces: Vec<PinnedBuffer>,
    free: Vec<RamPlace>,
}

impl Ram {
    pub fn new(body_bytes: usize, most_places: usize) -> Self {
        let piece_places = PIECE_BYTES.div_ceil(body_bytes.max(1));
        let pieces = Vec::with_capacity(most_places.div_ceil(piece_places));
        Self { body_bytes, most_places, piece_places, pieces, free: Vec::with_capacity(most_places) }
    }

    pub fn take(&mut self, context: &Context) -> Result<RamPlace> {
        if self.free.is_empty() {
            self.pin_piece(context).map_err(|error| {
                Error::Pinning(format!(
                    "the KV cache has outgrown the card, and RAM cannot take its older pages: {error}; lower \
                     --pin-gib or --context, use --kv int8, or close other programs"
                ))
            })?;
        }
        Ok(self.free.pop().expect("the budget has a place for each page without a frame"))
    }

    /// One that is pinned already.
    pub fn take_pinned(&mut self) -> Option<RamPlace> {
        self.free.pop()
    }

    pub fn pinned_bytes(&self) -> usize {
        self.pinned_places() * self.body_bytes
    }

    /// Fails with the bytes that were pinned, and those needed.
    pub fn pin_all(&mut self, context: &Context) -> Result<(), [usize; 2]> {
        while self.pinned_places() < self.most_places {
            let places = [self.pinned_places(), self.most_places];
            self.pin_piece(context).map_err(|_| places.map(|places| places * self.body_bytes))?;
        }
        Ok(())
    }

    fn pinned_places(&self) -> usize {
        self.most_places.min(self.pieces.len() * self.piece_places)
    }

    fn pin_piece(&mut self, context: &Context) -> Result<()> {
        let places = self.pinned_places()..self.most_places.min(self.pinned_places() + self.piece_places);
        self.pieces.push(PinnedBuffer::new(context, places.len() * self.body_bytes)?);
        self.free.extend(places.rev().map(RamPlace));
        Ok(())
    }

    pub fn release(&mut self, place: RamPlace) {
        self.free.push(place);
    }

    /// Where kernels see it.
    pub fn address(&self, place: RamPlace) -> u64 {
        let (piece, offset) = self.locate(place);
        piece.address() + offset as u64
    }

    /// Queues copies of this `part` of bodies to addresses on the card.
    pub fn upload(
        &self,
        stream: &Stream,
        bodies: impl IntoIterator<Item = (u64, RamPlace)>,
        part: Range<usize>,
    ) -> Result<()> {
        let source = |place| std::ptr::slice_from_raw_parts(self.host(place, &part), part.len());
        // SAFETY: the bytes are within a piece, which the driver keeps for as long as work may use it.
        unsafe { stream.upload_all(bodies.into_iter().map(|(address, place)| (address, source(place)))) }
    }

    /// Queues one the other way.
    pub fn download(&self, stream: &Stream, address: u64, place: RamPlace, part: Range<usize>) -> Result<()> {
        // SAFETY: as in `upload`, and the host looks at them only once the card has gone past this copy.
        unsafe { stream.download_async(self.host(place, &part), address, part.len()) }
    }

    /// # Safety
    /// The card's writes to this `part` of the body are over, and there are none while the slice lives.
    pub unsafe fn bytes(&self, place: RamPlace, part: Range<usize>) -> &[u8] {
        // SAFETY: the bytes are within a piece, which is initialised, and the caller rules out writers.
        unsafe { std::slice::from_raw_parts(self.host(place, &part), part.len()) }
    }

    fn host(&self, place: RamPlace, part: &Range<usize>) -> *mut u8 {
        assert!(part.end <= self.body_bytes, "{part:?} is not within a body");
        let (piece, offset) = self.locate(place);
        piece.host().wrapping_add(offset + part.start)
    }

    fn locate(&self, RamPlace(place): RamPlace) -> (&PinnedBuffer, usize) {
        (&self.pieces[place / self.piece_places], place % self.piece_places * self.body_bytes)
    }
}
