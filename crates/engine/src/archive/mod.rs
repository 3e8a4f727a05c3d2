//! Conversations that are not on the devices: in RAM, and on disk.
//!
//! An entry is some tokens, their pages and the state after them. Entries share the full pages of what they have in
//! common, so they form a prefix tree.

mod block;
mod disk;
mod file;
mod odds;

use std::io;
use std::sync::Arc;
use std::time::Instant;

use block::{Block, Claim, Meter};
use disk::{Disk, Manifest};
use esker_device::{PAGE_TOKENS, PageId, Part, Result, StateId};
use odds::Odds;

use crate::pictures::{TELLING_MARKS, is_mark};
use crate::prefixes::Holding;
use crate::{Options, Pipeline, Settings};

/// What an entry takes beside its blocks, at most: for each page, and for itself.
const PAGE_OVERHEAD_BYTES: usize = 4 * PAGE_TOKENS + 256;
const ENTRY_OVERHEAD_BYTES: usize = 1024;

/// Two entries that have this many tokens in common at the end of one are taken to agree before them too.
const TELLING_TOKENS: usize = 32;

/// A picture's first few cells do not count alone, since their marks could be another's.
pub(crate) fn common_length(a: &[u32], b: &[u32]) -> usize {
    let whole = a.chunks_exact(64).zip(b.chunks_exact(64)).take_while(|(a, b)| a == b).count() * 64;
    let common = whole + a[whole..].iter().zip(&b[whole..]).take_while(|(a, b)| a == b).count();
    let marks = a[..common].iter().rev().take(TELLING_MARKS).take_while(|&&token| is_mark(token)).count();
    if marks < TELLING_MARKS { common - marks } else { common }
}

/// How many of `tokens` a prefix saves reading. A recurrent state is of use only if they go on from its very end.
pub(crate) fn usable_length(prefix: &[u32], tokens: &[u32], is_recurrent: bool) -> usize {
    let common = common_length(prefix, tokens);
    if is_recurrent && common < prefix.len() { 0 } else { common }
}

pub(crate) struct Entry {
    tokens: Vec<u32>,
    /// The pages, and then the state, which only `Archive::begun` lacks.
    blocks: Vec<Arc<Block>>,
    _overhead: Claim,
}

impl Entry {
    /// Fills the holding's state, and its pages from number `first` on.
    pub fn write_to(&self, holding: &Holding, first: usize, pipeline: &mut Pipeline) -> Result<()> {
        let mut pages = holding.pages.iter().zip(&self.blocks).skip(first);
        pages.try_for_each(|(&page, block)| pipeline.write_part(Part::Page(page), &block.bytes))?;
        pipeline.write_part(Part::State(holding.state), &self.blocks[self.blocks.len() - 1].bytes)
    }
}

/// The lengths of blocks.
#[derive(Clone, Copy)]
struct Sizes {
    page: usize,
    state: usize,
}

impl Sizes {
    /// Of each block of an entry.
    fn of(self, tokens: usize) -> impl Iterator<Item = usize> {
        std::iter::repeat_n(self.page, tokens.div_ceil(PAGE_TOKENS)).chain([self.state])
    }
}

struct Held {
    /// The writer and a restore in progress hold it too.
    entry: Arc<Entry>,
    /// When it was stored or last served a prompt.
    used: u64,
}

pub(crate) struct Archive {
    held: Vec<Held>,
    /// The last prefix whose copying gave way to a request, cut where that stopped. It serves only to share pages.
    begun: Option<Entry>,
    meter: Meter,
    limit: usize,
    sizes: Sizes,
    is_recurrent: bool,
    /// Counts prompts.
    clock: u64,
    disk: Option<Disk>,
    pub odds: Odds,
}

impl Archive {
    /// It takes at most `limit` bytes of RAM.
    pub fn open(pipeline: &Pipeline, settings: &Settings, options: &Options, limit: usize) -> io::Result<Archive> {
        let bytes = |part| pipeline.storage().iter().map(|storage| storage.bytes(part)).sum();
        let sizes = Sizes { page: bytes(Part::Page(PageId(0))), state: bytes(Part::State(StateId(0))) };
        let (layout, is_recurrent) = (format!("{} {:?}", settings.kv, pipeline.storage()), pipeline.is_recurrent());
        let disk =
            options.folder.as_ref().map(|folder| Disk::open(folder, &layout, sizes, is_recurrent)).transpose()?;
        Ok(Archive {
            held: Vec::new(),
            begun: None,
            meter: Meter::default(),
            limit,
            sizes,
            is_recurrent,
            clock: 0,
            disk: disk.flatten(),
            odds: Odds::default(),
        })
    }

    pub fn outlives_process(&self) -> bool {
        self.disk.is_some()
    }

    /// The tokens of each entry in RAM.
    pub fn known(&self) -> impl Iterator<Item = &[u32]> {
        self.held.iter().map(|held| &held.entry.tokens[..])
    }

    /// The entry that saves reading the most of a prompt's `tokens`, and how many, if that is more than `beyond`.
    pub fn find(&mut self, tokens: &[u32], beyond: usize) -> Option<(Arc<Entry>, usize)> {
        self.clock += 1;
        let in_ram = self.best(tokens).map_or(0, |(_, length)| length);
        self.odds.note_prompt(tokens, in_ram.max(beyond + 1));
        let mut on_disk =
            self.disk.as_ref().map(|disk| disk.candidates(tokens, in_ram.max(beyond))).unwrap_or_default();
        while on_disk.pop().is_some_and(|name| !self.load(name)) {}
        let (index, length) = self.best(tokens).filter(|&(_, length)| length >= beyond.max(1))?;
        self.held[index].used = self.clock;
        (length > beyond).then(|| (self.held[index].entry.clone(), length))
    }

    /// As `store`, for a prefix that must leave the devices while requests wait.
    pub fn store_if_worthwhile(&mut self, tokens: &[u32], holding: &Holding, pipeline: &mut Pipeline) {
        let saved = tokens.len() - self.best(tokens).map_or(0, |(_, length)| length);
        let bytes = self.sizes.of(tokens.len()).skip(self.shared_pages(tokens).len()).sum();
        if holding.is_hinted || self.odds.favour(tokens, saved, bytes) {
            self.store(tokens, holding, pipeline, &mut || false);
        }
    }

    /// Copies a prefix from the devices, unless it is here already or can never fit. Before each page it asks whether it
    /// `must_yield`. If so it returns false, and a later call goes on from there.
    pub fn store(
        &mut self,
        tokens: &[u32],
        holding: &Holding,
        pipeline: &mut Pipeline,
        must_yield: &mut dyn FnMut() -> bool,
    ) -> bool {
        if self.best(tokens).is_some_and(|(_, length)| length == tokens.len()) {
            return true;
        }
        let (began, mut bytes, mut has_yielded) = (Instant::now(), 0, false);
        let read = |index: usize, block: &mut Block| {
            has_yielded = must_yield();
            if has_yielded {
                return Ok(false);
            }
            bytes += block.bytes.len();
            let part = holding.pages.get(index).map_or(Part::State(holding.state), |&page| Part::Page(page));
            pipeline.read_part(part, &mut block.bytes).map(|()| true).map_err(io::Error::other)
        };
        match self.insert(tokens.to_vec(), read) {
            Ok(entry) => entry.into_iter().zip(&self.disk).for_each(|(entry, disk)| disk.write(entry)),
            Err(error) => tracing::warn!("A conversation could not be kept in RAM: {error}"),
        }
        self.odds.copying.record(bytes, began.elapsed());
        !has_yielded
    }

    fn best(&self, tokens: &[u32]) -> Option<(usize, usize)> {
        let lengths = self.known().map(|known| usable_length(known, tokens, self.is_recurrent));
        lengths.enumerate().max_by_key(|&(_, length)| length)
    }

    /// The most full pages of `tokens` that any entry has.
    fn shared_pages(&self, tokens: &[u32]) -> &[Arc<Block>] {
        let entries = self.held.iter().map(|held| &*held.entry).chain(&self.begun);
        let shared = entries.map(|entry| &entry.blocks[..common_length(&entry.tokens, tokens) / PAGE_TOKENS]);
        shared.max_by_key(|blocks| blocks.len()).unwrap_or_default()
    }

    /// Whether the conversation of this name is in RAM now.
    fn load(&mut self, name: u128) -> bool {
        let Some(mut reader) = self.disk.as_ref().map(Disk::reader) else { return false };
        let Some(Manifest { tokens, checksums }) = reader.manifest(name) else { return false };
        let read = |index: usize, block: &mut Block| reader.block(checksums[index], block).map(|()| true);
        self.insert(tokens, read).is_ok_and(|entry| entry.is_some())
    }

    /// Adds an entry if it fits. `fill` is given those of its blocks that no other entry has, each with its number.
    /// It returns false to leave the rest for later.
    fn insert(
        &mut self,
        mut tokens: Vec<u32>,
        mut fill: impl FnMut(usize, &mut Block) -> io::Result<bool>,
    ) -> io::Result<Option<Arc<Entry>>> {
        let mut blocks = self.shared_pages(&tokens).to_vec();
        let overhead = ENTRY_OVERHEAD_BYTES + tokens.len().div_ceil(PAGE_TOKENS) * PAGE_OVERHEAD_BYTES;
        let cost = |from: usize| overhead + self.sizes.of(tokens.len()).skip(from).map(Block::cost).sum::<usize>();
        let (alone, needed) = (cost(0), cost(blocks.len()));
        if alone > self.limit {
            return Ok(None);
        }
        self.begun.take_if(|begun| tokens.starts_with(&begun.tokens));
        if !self.make_room(needed) {
            return Ok(None);
        }
        for (index, length) in self.sizes.of(tokens.len()).enumerate().skip(blocks.len()) {
            let mut block = Block::new(length, &self.meter)?;
            if !fill(index, &mut block)? {
                tokens.truncate(index * PAGE_TOKENS);
                self.begun = Some(Entry { tokens, blocks, _overhead: self.meter.claim(overhead) });
                return Ok(None);
            }
            blocks.push(Arc::new(block));
        }
        if !self.is_recurrent {
            self.held.retain(|held| !tokens.starts_with(&held.entry.tokens));
        }
        let entry = Arc::new(Entry { tokens, blocks, _overhead: self.meter.claim(overhead) });
        self.held.push(Held { entry: entry.clone(), used: self.clock });
        Ok(Some(entry))
    }

    /// False if entries that are being restored leave too little.
    fn make_room(&mut self, bytes: usize) -> bool {
        while self.meter.bytes() + bytes > self.limit {
            if self.begun.take().is_some() {
                continue;
            }
            let is_idle = |&index: &usize| Arc::strong_count(&self.held[index].entry) == 1;
            let worths = (0..self.held.len()).filter(is_idle).map(|index| (index, self.worth(&self.held[index])));
            match worths.min_by(|a, b| a.1.total_cmp(&b.1)) {
                Some((index, _)) => drop(self.held.remove(index)),
                None if self.disk.as_ref().is_some_and(Disk::finish_writing) => {}
                None => return false,
            }
        }
        true
    }

    /// The reading that an entry saves over the one before it in its conversation, for each byte that only it holds
    /// and each prompt since it was of use. So a long conversation's states thin out with age, and the state after a
    /// long system turn outlasts them.
    fn worth(&self, Held { entry, used }: &Held) -> f64 {
        let precedes = |other: &&[u32]| {
            let tail = other.len().saturating_sub(TELLING_TOKENS)..other.len();
            other.len() < entry.tokens.len() && other[tail.clone()] == entry.tokens[tail]
        };
        let saved = entry.tokens.len() - self.known().filter(precedes).map(<[u32]>::len).max().unwrap_or(0);
        let own = entry.blocks.iter().filter(|block| Arc::strong_count(block) == 1);
        let bytes = ENTRY_OVERHEAD_BYTES + own.map(|block| block.claim.bytes).sum::<usize>();
        saved as f64 / bytes as f64 / (self.clock - used + 1) as f64
    }
}
