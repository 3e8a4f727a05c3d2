//! Where sequences' pages and states lie. Each takes the next bytes of the pool's low end when it is first used.
//!
//! A page's index stays on the card, and so does its body while the `Budget` has frames left. From then on the newest
//! pages of the running sequences have the frames, and other bodies lie in pinned RAM. Kernels reach a body wherever it
//! is. A prompt would read one many times, so it gets a copy above the low end, one layer's part at a time.
//! Between prompts that room is sparse attention's block cache.

mod block_cache;
mod budget;
mod ram;
mod states;

use std::cmp::Reverse;
use std::ops::Range;

use block_cache::BlockCache;
pub use block_cache::BlockTable;
pub use budget::{Budget, SequenceBytes};
use esker_device::{Capacity, DECODE_ROWS, PAGE_TOKENS, PageId, Result, Run, Step};
use ram::{Ram, RamPlace};

use crate::driver::{Context, Stream};

#[derive(Clone, Copy, Default, PartialEq)]
enum Body {
    #[default]
    Unused,
    Card(u64),
    Ram(RamPlace),
}

impl Body {
    fn frame(&mut self) -> Option<&mut u64> {
        if let Body::Card(frame) = self { Some(frame) } else { None }
    }
}

#[derive(Clone, Copy, Default)]
struct Page {
    body: Body,
    index: u64,
    /// The last step that named it, and how many pages of its sequence followed it then. The least loses its frame.
    claim: (u64, Reverse<usize>),
    /// Where this step's prompt finds the running layer's part, if not in the body.
    staged: Option<u64>,
}

pub struct Sequences {
    pub bytes: SequenceBytes,
    pages: Vec<Page>,
    states: Vec<Body>,
    /// For states that never run.
    shelf: Ram,
    start: u64,
    end: u64,
    /// What `end` and what follows it never pass.
    limit: u64,
    free_frames: usize,
    ram: Ram,
    steps: u64,
    /// The staged pages, and whether the step writes to them.
    staged: Vec<(PageId, bool)>,
    most_block_bytes: usize,
    pub block_cache: BlockCache,
    /// Whether the step is a decode step whose sparse attention may choose blocks in RAM.
    pub fetches_blocks: bool,
}

impl Sequences {
    pub fn new(capacity: &Capacity, bytes: SequenceBytes, budget: Budget, pool: u64) -> Self {
        let most_in_ram = budget.pages_in_ram(capacity);
        Self {
            bytes,
            pages: vec![Page::default(); capacity.pages],
            states: vec![Body::Unused; capacity.states],
            shelf: Ram::new(bytes.state, 0),
            start: pool,
            end: pool,
            limit: pool + budget.bytes as u64,
            free_frames: budget.frames,
            ram: Ram::new(bytes.body, most_in_ram),
            steps: 0,
            staged: Vec::with_capacity(most_in_ram),
            most_block_bytes: bytes.block_cache_bytes(capacity, budget),
            block_cache: BlockCache::new(bytes.block),
            fetches_blocks: false,
        }
    }

    /// The first address that they leave free.
    pub fn end(&self) -> u64 {
        self.end + (self.staged.len() * self.bytes.widest_layer + self.block_cache.bytes()) as u64
    }

    /// The most that they ever take.
    pub fn most_bytes(&self) -> usize {
        (self.limit - self.start) as usize
    }

    /// From the pool's start: all that outlasts a step.
    pub fn used_bytes(&self) -> usize {
        (self.end - self.start) as usize
    }

    /// Between steps. The caller brings the `used_bytes` to the new `pool`.
    pub fn move_to(&mut self, pool: u64) {
        self.unstage();
        self.block_cache.close();
        let old = self.start;
        let pages = self.pages.iter_mut().flat_map(|Page { body, index, .. }| [Some(index), body.frame()]);
        let all = pages.chain(self.states.iter_mut().map(Body::frame)).flatten();
        let all = all.chain([&mut self.start, &mut self.end, &mut self.limit]);
        all.filter(|address| **address != 0).for_each(|address| *address = *address - old + pool);
    }

    /// Pins now all the RAM that pages can need. Fails with the bytes that were pinned, and those needed.
    pub fn pin_all(&mut self, context: &Context) -> Result<(), [usize; 2]> {
        self.ram.pin_all(context)
    }

    /// The most that one layer reads from RAM of these pages, whose step has been placed.
    pub fn unstaged_bytes(&self, pages: &[PageId]) -> usize {
        let pages = pages.iter().map(|page| &self.pages[page.0 as usize]);
        pages.filter(|page| matches!(page.body, Body::Ram(_)) && page.staged.is_none()).count()
            * self.bytes.widest_layer
    }

    /// Gives a page a frame, for work on it outside any step.
    pub fn place_page(&mut self, page: PageId, stream: &Stream) -> Result<()> {
        self.begin_step();
        self.pages[page.0 as usize].claim = (self.steps, Reverse(0));
        self.bring(page, stream)
    }

    /// Pages that move are queued on `stream`. They go only into frames that earlier steps have cleared of experts.
    /// A step that drafts names only some of the running sequences, so it takes no frames from the others for old pages.
    pub fn place_all(&mut self, step: &Step, drafts: bool, stream: &Stream) -> Result<()> {
        self.begin_step();
        for run in &step.runs {
            for (age, page) in pages_of(step, run).iter().rev().enumerate() {
                let claim = &mut self.pages[page.0 as usize].claim;
                *claim = (self.steps, Reverse(age)).max(*claim);
            }
        }
        // The strongest claims come first, so that no page loses a frame that it has only just been given. Of those
        // that are only read, one may return in each step: sequences that take turns then cost the link little.
        let mut may_return = !drafts;
        for age in 0..step.runs.iter().map(|run| run.pages.len()).max().unwrap_or(0) {
            for run in &step.runs {
                let pages = pages_of(step, run);
                let Some(place) = pages.len().checked_sub(age + 1) else { continue };
                let is_only_read = place < run.start / PAGE_TOKENS;
                if !(self.is_in_ram(pages[place]) && is_only_read) || std::mem::take(&mut may_return) {
                    self.bring(pages[place], stream)?;
                }
            }
        }
        if step.rows.len() > DECODE_ROWS {
            self.block_cache.close();
            step.runs.iter().for_each(|run| self.stage(step, run));
        } else if self.bytes.block > 0 {
            self.open_block_cache(step);
        }
        Ok(())
    }

    fn open_block_cache(&mut self, step: &Step) {
        let mut in_ram = 0;
        for run in &step.runs {
            let pages = pages_of(step, run);
            in_ram += pages.iter().filter(|&&page| self.is_in_ram(page)).count();
            let written = &pages[run.start / PAGE_TOKENS..];
            if written.iter().any(|&page| self.is_in_ram(page)) {
                self.block_cache.close();
            }
        }
        self.fetches_blocks = in_ram > 0;
        if self.fetches_blocks {
            self.block_cache.open([self.start, self.end], self.most_block_bytes.min(in_ram * self.bytes.body));
        }
    }

    /// `PagePlace` of `rows.cuh`.
    pub fn page(&self, page: PageId) -> [u64; 2] {
        let Page { body, index, staged, .. } = self.pages[page.0 as usize];
        let own = || match body {
            Body::Unused => 0,
            Body::Card(frame) => frame,
            Body::Ram(place) => self.ram.address(place),
        };
        [staged.map_or_else(own, |address| address + 1), index]
    }

    pub fn is_in_ram(&self, page: PageId) -> bool {
        matches!(self.pages[page.0 as usize].body, Body::Ram(_))
    }

    /// A part of the body of a page that `is_in_ram`.
    ///
    /// # Safety
    /// The card's writes to it are over, and there are none while the slice lives.
    pub unsafe fn in_ram(&self, page: PageId, part: Range<usize>) -> &[u8] {
        let Body::Ram(place) = self.pages[page.0 as usize].body else { panic!("{page:?} is not in RAM") };
        // SAFETY: passed on from the caller.
        unsafe { self.ram.bytes(place, part) }
    }

    /// Queues a copy of a page that has a place, into the one that `place_page` has last seen to.
    pub fn copy_page(&self, from: PageId, to: PageId, stream: &Stream) -> Result<()> {
        let (source, [frame, index]) = (self.pages[from.0 as usize], self.page(to));
        match source.body {
            Body::Unused => return Ok(()),
            Body::Card(address) => stream.copy(frame, address, self.bytes.body)?,
            Body::Ram(place) => self.ram.upload(stream, [(frame, place)], 0..self.bytes.body)?,
        }
        stream.copy(index, source.index, self.bytes.index)
    }

    /// Queues the copies that a prompt needs before it runs the layer that has this `part` of each body.
    pub fn fetch_staged(&self, stream: &Stream, part: Range<usize>) -> Result<()> {
        self.ram.upload(stream, self.staged_places().map(|(address, place, _)| (address, place)), part)
    }

    /// Queues the copies that it needs after that layer.
    pub fn return_staged(&self, stream: &Stream, part: Range<usize>) -> Result<()> {
        let mut written = self.staged_places().filter(|&(.., is_written)| is_written);
        written.try_for_each(|(address, place, _)| self.ram.download(stream, address, place, part.clone()))
    }

    pub fn stages_pages(&self) -> bool {
        self.staged_places().next().is_some()
    }

    fn staged_places(&self) -> impl Iterator<Item = (u64, RamPlace, bool)> {
        self.staged.iter().filter_map(|&(page, is_written)| match self.pages[page.0 as usize] {
            Page { body: Body::Ram(place), staged: Some(address), .. } => Some((address, place, is_written)),
            _ => None,
        })
    }

    fn begin_step(&mut self) {
        self.steps += 1;
        self.fetches_blocks = false;
        self.unstage();
    }

    fn unstage(&mut self) {
        self.staged.drain(..).for_each(|(page, _)| self.pages[page.0 as usize].staged = None);
    }

    fn grow(&mut self, bytes: usize) -> u64 {
        self.block_cache.close();
        let end = self.end + budget::aligned(bytes) as u64;
        std::mem::replace(&mut self.end, end)
    }

    /// Gives a page a free frame, or else that of the weakest claim below its own, or else a place in RAM.
    fn bring(&mut self, page: PageId, stream: &Stream) -> Result<()> {
        let (number, whole) = (page.0 as usize, 0..self.bytes.body);
        let Page { body, index, claim, .. } = self.pages[number];
        if index == 0 {
            self.pages[number].index = self.grow(self.bytes.index);
        }
        if matches!(body, Body::Card(_)) {
            return Ok(());
        } else if self.free_frames > 0 {
            self.free_frames -= 1;
            self.pages[number].body = Body::Card(self.grow(self.bytes.body));
            return Ok(());
        }
        let holders = self.pages.iter_mut().filter(|other| other.claim < claim);
        let holders =
            holders.filter_map(|other| if let Body::Card(at) = other.body { Some((other, at)) } else { None });
        if let Some((weakest, frame)) = holders.min_by_key(|(other, _)| other.claim) {
            self.block_cache.close();
            let place = self.ram.take(stream.context())?;
            self.ram.download(stream, frame, place, whole.clone())?;
            weakest.body = Body::Ram(place);
            self.pages[number].body = Body::Card(frame);
            if let Body::Ram(place) = body {
                self.ram.upload(stream, [(frame, place)], whole)?;
                self.ram.release(place);
            }
        } else if body == Body::Unused {
            self.pages[number].body = Body::Ram(self.ram.take(stream.context())?);
        }
        Ok(())
    }

    /// Stages a run's pages from RAM, the newest first and as far as the budget has room, unless its rows together
    /// read fewer tokens than the pages hold.
    fn stage(&mut self, step: &Step, run: &Run) {
        let tokens = run.start + run.rows.len();
        if run.rows.len() * self.bytes.visible_tokens.min(tokens) <= tokens {
            return;
        }
        for (place, &id) in pages_of(step, run).iter().enumerate().rev() {
            let address = self.end();
            let (page, fits) = (&mut self.pages[id.0 as usize], address + self.bytes.widest_layer as u64 <= self.limit);
            if fits && matches!(page.body, Body::Ram(_)) && page.staged.is_none() {
                page.staged = Some(address);
                self.staged.push((id, place >= run.start / PAGE_TOKENS));
            }
        }
    }
}

/// Those that hold a token by the end of the run.
fn pages_of<'a>(step: &'a Step, run: &Run) -> &'a [PageId] {
    &step.pages[run.pages.clone()][..(run.start + run.rows.len()).div_ceil(PAGE_TOKENS)]
}
