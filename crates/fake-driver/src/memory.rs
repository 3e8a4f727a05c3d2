//! Allocations, pins and copies.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;

use crate::board::{Call, Peering};
use crate::exports;
use crate::machine::{
    Card, Failure, ILLEGAL_ADDRESS, INVALID_VALUE, MACHINE, OUT_OF_MEMORY, Result, UNKNOWN, admit, current, healthy,
    lock, require,
};
use crate::mapping::{Mapping, POISON};
use crate::queue::Work;
use crate::stream::{Stream, require_no_capture};

const ALREADY_REGISTERED: i32 = 712;
const PEER_ACCESS_UNSUPPORTED: i32 = 217;
const NOT_SUPPORTED: i32 = 801;
const DEVICE_MAP: u32 = 2;
const ALIGNMENT: usize = 256;
/// A card hands out memory in pages of this size, and packs only small buffers together.
const CARD_PAGE_BYTES: usize = 2 << 20;

/// Ends as near its guard as alignment allows. The slack between them must keep its poison.
struct Buffer {
    bytes: usize,
    card: &'static Card,
    mapping: Mapping,
}

struct Pin {
    bytes: usize,
    /// For allocated memory it differs from the host's address, as it may on Windows.
    address: usize,
    _twins: Option<[Mapping; 2]>,
}

/// By first address.
struct Memory {
    buffers: BTreeMap<usize, Buffer>,
    pins: BTreeMap<usize, Pin>,
}

static MEMORY: Mutex<Memory> = Mutex::new(Memory { buffers: BTreeMap::new(), pins: BTreeMap::new() });

impl Memory {
    fn pin_at(&self, host: usize) -> Option<(usize, &Pin)> {
        let (&start, pin) = self.pins.range(..=host).next_back()?;
        (host < start + pin.bytes).then_some((start, pin))
    }

    fn add_pin(&mut self, host: usize, pin: Pin) -> Result {
        let total = (self.pins.values().map(|pin| pin.bytes).sum::<usize>() + pin.bytes) as u64;
        require(total <= MACHINE.board.pin_limit_bytes.load(SeqCst), OUT_OF_MEMORY, "out of memory")?;
        let overlaps = self.pin_at(host).is_some() || self.pins.range(host..host + pin.bytes).next().is_some();
        require(!overlaps, ALREADY_REGISTERED, "part of the range is already pinned")?;
        MACHINE.board.peak_pinned_bytes.fetch_max(total, SeqCst);
        self.pins.insert(host, pin);
        Ok(())
    }
}

fn charge(bytes: usize) -> u64 {
    bytes.next_multiple_of(if bytes > CARD_PAGE_BYTES / 2 { CARD_PAGE_BYTES } else { 2 * ALIGNMENT }) as u64
}

fn require_on_card(address: usize, bytes: usize) -> Result {
    let memory = lock(&MEMORY);
    let holds = |start: usize, length: usize| start <= address && address.saturating_add(bytes) <= start + length;
    let in_buffer = memory.buffers.range(..=address).next_back().is_some_and(|(&at, buffer)| holds(at, buffer.bytes));
    let known = in_buffer || memory.pins.values().any(|pin| holds(pin.address, pin.bytes));
    require(known, INVALID_VALUE, "the range lies in no single allocation of the card")
}

fn is_pinned(host: usize, bytes: usize) -> Result<bool> {
    let memory = lock(&MEMORY);
    let Some((start, pin)) = memory.pin_at(host) else { return Ok(false) };
    require(host + bytes <= start + pin.bytes, INVALID_VALUE, "the copy runs past the end of a pinned range")?;
    Ok(true)
}

/// Finds writes just past a buffer's end, which its guard is too far away to catch.
pub fn check_slack(card: &Card) -> Result {
    for (start, buffer) in lock(&MEMORY).buffers.iter().filter(|(_, buffer)| buffer.card.index == card.index) {
        let end = start + buffer.bytes;
        // SAFETY: the slack is mapped while the buffer is listed.
        let slack = unsafe { std::slice::from_raw_parts(end as *const u8, buffer.mapping.end() - end) };
        if slack != &[POISON; ALIGNMENT][..slack.len()] {
            return Err(Failure(
                ILLEGAL_ADDRESS,
                format!("a write past the end of a buffer of {} bytes", buffer.bytes),
            ));
        }
    }
    Ok(())
}

fn unpin(host: usize) -> Result {
    require_no_capture()?;
    MACHINE.cards.iter().for_each(Card::drain);
    require(lock(&MEMORY).pins.remove(&host).is_some(), INVALID_VALUE, "the address starts no pinned range")
}

exports! {
    fn cuMemGetInfo_v2(free: *mut u64, total: *mut u64) {
        let card = healthy()?;
        (*free, *total) = (card.shape.memory_bytes - card.used_bytes(), card.shape.memory_bytes)
    }
    fn cuMemAlloc_v2(address: *mut usize, bytes: usize) {
        let card = healthy()?;
        require_no_capture()?;
        admit(Call::Allocate, OUT_OF_MEMORY)?;
        require(bytes > 0, INVALID_VALUE, "an empty allocation")?;
        card.take(charge(bytes))?;
        let mapping = Mapping::poisoned(bytes)?;
        *address = mapping.end() - bytes.next_multiple_of(ALIGNMENT);
        lock(&MEMORY).buffers.insert(*address, Buffer { bytes, card, mapping })
    }
    fn cuMemFree_v2(address: usize) {
        require_no_capture()?;
        current()?.drain();
        let buffer = lock(&MEMORY).buffers.remove(&address).ok_or(Failure(INVALID_VALUE, "no such buffer".into()))?;
        buffer.card.held_bytes.fetch_sub(charge(buffer.bytes), SeqCst)
    }
    fn cuMemHostAlloc(host: *mut usize, bytes: usize, flags: u32) {
        healthy()?;
        require_no_capture()?;
        admit(Call::Pin, OUT_OF_MEMORY)?;
        require(bytes > 0 && flags & DEVICE_MAP != 0, INVALID_VALUE, "empty or unmapped pinned memory")?;
        let twins = Mapping::twins(bytes)?;
        *host = twins[0].start;
        lock(&MEMORY).add_pin(*host, Pin { bytes, address: twins[1].start, _twins: Some(twins) })?
    }
    fn cuMemHostRegister_v2(host: usize, bytes: usize, flags: u32) {
        healthy()?;
        require_no_capture()?;
        admit(Call::Register, OUT_OF_MEMORY)?;
        require(bytes > 0 && flags & DEVICE_MAP != 0, INVALID_VALUE, "empty or unmapped pinned memory")?;
        lock(&MEMORY).add_pin(host, Pin { bytes, address: host, _twins: None })?
    }
    fn cuMemFreeHost(host: usize) { unpin(host)? }
    fn cuMemHostUnregister(host: usize) { unpin(host)? }
    fn cuMemHostGetDevicePointer_v2(address: *mut usize, host: usize, _flags: u32) {
        let memory = lock(&MEMORY);
        let (start, pin) = memory.pin_at(host).ok_or(Failure(INVALID_VALUE, "the memory is not pinned".into()))?;
        *address = pin.address + (host - start)
    }

    fn cuMemcpyHtoDAsync_v2(to: usize, from: usize, bytes: usize, stream: &Stream) {
        admit(Call::Copy, UNKNOWN)?;
        require_on_card(to, bytes)?;
        stream.copy(to, from, bytes, is_pinned(from, bytes)?)?
    }
    fn cuMemcpyBatchAsync_v2(
        to: *const usize,
        from: *const usize,
        bytes: *const usize,
        count: usize,
        attributes: &[u32; 6],
        first_copy: &usize,
        attribute_count: usize,
        stream: &Stream,
    ) {
        // So that older cards try the way without batches.
        require(current()?.shape.arch >= 75, NOT_SUPPORTED, "this card takes no batches")?;
        require([attributes[0] as usize, *first_copy, attribute_count] == [1, 0, 1], INVALID_VALUE, "other attributes")?;
        // A batch has no order.
        for index in (0..count).rev() {
            let [to, from, bytes] = [to, from, bytes].map(|list| *list.add(index));
            admit(Call::Copy, UNKNOWN)?;
            require_on_card(to, bytes)?;
            require(bytes > 0 && is_pinned(from, bytes)?, INVALID_VALUE, "the source is empty or not pinned")?;
            stream.copy(to, from, bytes, true)?
        }
    }
    fn cuMemcpyDtoHAsync_v2(to: usize, from: usize, bytes: usize, stream: &Stream) {
        admit(Call::Copy, UNKNOWN)?;
        require_on_card(from, bytes)?;
        stream.copy(to, from, bytes, is_pinned(to, bytes)?)?
    }
    fn cuMemcpyDtoDAsync_v2(to: usize, from: usize, bytes: usize, stream: &Stream) {
        admit(Call::Copy, UNKNOWN)?;
        require_on_card(to, bytes).and(require_on_card(from, bytes))?;
        require(to.abs_diff(from) >= bytes, INVALID_VALUE, "the ranges of a copy overlap")?;
        stream.copy(to, from, bytes, true)?
    }
    fn cuDeviceCanAccessPeer(can: *mut i32, device: i32, peer: i32) {
        *can = (device != peer && MACHINE.board.peering.load(SeqCst) != 0).into()
    }
    fn cuCtxEnablePeerAccess(_peer: usize, _flags: u32) {
        healthy()?;
        require(MACHINE.board.peering.load(SeqCst) != 0, PEER_ACCESS_UNSUPPORTED, "the cards cannot reach each other")?
    }
    fn cuMemcpyPeerAsync(to: usize, _into: usize, from: usize, _source: usize, bytes: usize, stream: &Stream) {
        admit(Call::PeerCopy, UNKNOWN)?;
        require_on_card(to, bytes).and(require_on_card(from, bytes))?;
        let gives_zeros = MACHINE.board.peering.load(SeqCst) == Peering::Zeros as u64;
        stream.submit(if gives_zeros { Work::Fill { to, value: 0, bytes } } else { Work::Copy { to, from, bytes } })?
    }
    fn cuStreamWriteValue32_v2(stream: &Stream, to: usize, word: u32, _flags: u32) {
        require_on_card(to, size_of::<u32>())?;
        stream.submit(Work::Signal { to, word })?
    }
    fn cuMemsetD8Async(to: usize, value: u8, bytes: usize, stream: &Stream) {
        require_on_card(to, bytes)?;
        stream.submit(Work::Fill { to, value, bytes })?
    }
}
