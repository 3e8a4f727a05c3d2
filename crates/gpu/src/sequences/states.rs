//! Where recurrent states lie. One that runs has a frame on the card for good. One that is only saved to and copied
//! lies on the shelf, in pinned RAM, if that has a place: the pool then holds so many more experts.

use std::ops::Range;

use esker_device::{Result, StateId};

use super::ram::{Ram, RamPlace};
use super::{Body, Sequences};
use crate::driver::{Context, Stream};

impl Sequences {
    /// Gives the shelf as many of these `places` as the system pins. Returns their bytes.
    pub fn open_shelf(&mut self, context: &Context, places: usize) -> usize {
        assert!(self.shelf.pinned_bytes() == 0, "the shelf is open already");
        self.shelf = Ram::new(self.bytes.state, places);
        _ = self.shelf.pin_all(context);
        self.shelf.pinned_bytes()
    }

    /// Gives a state a frame. If it was on the shelf, returns its place there, for `unshelve`.
    #[must_use]
    pub fn place_state(&mut self, state: StateId) -> Option<RamPlace> {
        let shelved = match self.states[state.0 as usize] {
            Body::Card(_) => return None,
            Body::Ram(place) => Some(place),
            Body::Unused => None,
        };
        self.unstage();
        self.states[state.0 as usize] = Body::Card(self.grow(self.bytes.state));
        shelved
    }

    /// Follows `place_state`, once no expert lies in the frame.
    pub fn unshelve(&mut self, state: StateId, place: RamPlace, stream: &Stream) -> Result<()> {
        self.shelf.release(place);
        self.shelf.upload(stream, [(self.state(state), place)], 0..self.bytes.state)
    }

    /// Gives a place to a state that may never run.
    pub fn place_saved_state(&mut self, state: StateId) {
        if self.states[state.0 as usize] == Body::Unused {
            match self.shelf.take_pinned() {
                Some(place) => self.states[state.0 as usize] = Body::Ram(place),
                None => _ = self.place_state(state),
            }
        }
    }

    pub fn is_shelved(&self, state: StateId) -> bool {
        matches!(self.states[state.0 as usize], Body::Ram(_))
    }

    /// The address of a state that has a frame.
    pub fn state(&self, state: StateId) -> u64 {
        let Body::Card(frame) = self.states[state.0 as usize] else { panic!("{state:?} has no frame") };
        frame
    }

    /// Queues a copy from an address on the card to this `part` of a state that has a place.
    pub fn save_part(&self, from: u64, to: StateId, part: Range<usize>, stream: &Stream) -> Result<()> {
        match self.states[to.0 as usize] {
            Body::Ram(place) => self.shelf.download(stream, from, place, part),
            _ => stream.copy(self.state(to) + part.start as u64, from, part.len()),
        }
    }

    /// Queues a copy between two states that have places, of which one at most is on the shelf.
    pub fn copy_state(&self, from: StateId, to: StateId, stream: &Stream) -> Result<()> {
        let whole = 0..self.bytes.state;
        match self.states[from.0 as usize] {
            Body::Ram(place) => self.shelf.upload(stream, [(self.state(to), place)], whole),
            _ => self.save_part(self.state(from), to, whole, stream),
        }
    }

    /// The bytes of a state that `is_shelved`.
    ///
    /// # Safety
    /// The card's writes to it are over, and there are none while the slice lives.
    pub unsafe fn shelved(&self, state: StateId) -> &[u8] {
        let Body::Ram(place) = self.states[state.0 as usize] else { panic!("{state:?} is not shelved") };
        // SAFETY: passed on from the caller.
        unsafe { self.shelf.bytes(place, 0..self.bytes.state) }
    }
}
