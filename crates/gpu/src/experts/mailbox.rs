//! The mapped memory in which the card leaves work for the cores, and finds their results.

use std::sync::atomic::{AtomicU32, Ordering};

use esker_device::{Cores, DECODE_ROWS, ExpertJob, Misses, Result, Rows};
use esker_model::Layer;

use super::{Store, experts_of};
use crate::driver::{Context, PinnedBuffer};

/// That the cores run at a time: more than a decode step has, and few enough for their outputs to stay in the caches.
pub const MOST_USES: usize = 512;

/// Of inputs: those of a decode step, or a few more for timing the kernels that spans use.
pub const MOST_ROWS: usize = DECODE_ROWS + 8;

// Words of `Mailbox` in `experts.cu`.
const POSTED: usize = 0;
const LAYER: usize = 1;
const USES: usize = 2;
const ANSWERED: usize = 32;
const EXPERTS: usize = 64;
const ROWS: usize = EXPERTS + 256;
const WORDS: usize = ROWS + 256;

pub struct Mailbox {
    words: PinnedBuffer,
    inputs: PinnedBuffer,
    outputs: PinnedBuffer,
    width: usize,
    answered: u32,
    jobs: Vec<ExpertJob>,
    rows: Vec<u32>,
    /// Uses of decode steps that the cores have run, and that have not been counted yet.
    pub served: u64,
}

impl Mailbox {
    pub fn new(context: &Context, width: usize) -> Result<Self> {
        Ok(Self {
            words: PinnedBuffer::new(context, 4 * WORDS)?,
            inputs: PinnedBuffer::new(context, 4 * MOST_ROWS * width)?,
            outputs: PinnedBuffer::new(context, 4 * MOST_USES * width)?,
            width,
            answered: 0,
            jobs: Vec::with_capacity(MOST_USES),
            rows: Vec::with_capacity(MOST_USES),
            served: 0,
        })
    }

    /// Where the card sees the mailbox, the cores' inputs and their outputs.
    pub fn addresses(&self) -> [u64; 3] {
        [&self.words, &self.inputs, &self.outputs].map(PinnedBuffer::address)
    }

    /// The cores' inputs and their outputs.
    pub fn rows(&mut self) -> (&[f32], &mut [f32]) {
        (self.inputs.as_slice(), self.outputs.as_mut_slice())
    }

    fn word(&self, index: usize) -> &AtomicU32 {
        assert!(index < WORDS);
        // SAFETY: the word is within the buffer, aligned, and only ever accessed whole, here and on the card.
        unsafe { AtomicU32::from_ptr(self.words.host().cast::<u32>().add(index)) }
    }

    /// The layer and the number of uses that a decode step has posted, if it waits for any.
    pub fn posted(&self) -> Option<(usize, usize)> {
        let number = |index| self.word(index).load(Ordering::Relaxed) as usize;
        (self.word(POSTED).load(Ordering::Acquire) != self.answered).then(|| (number(LAYER), number(USES)))
    }

    /// A posted use's expert and row.
    pub fn posted_use(&self, place: usize) -> (u32, u32) {
        [EXPERTS, ROWS].map(|list| self.word(list + place).load(Ordering::Relaxed)).into()
    }

    /// A card that has given up waiting may have posted again since. It says so, and its step is void.
    pub fn answer(&mut self, uses: usize) {
        (self.answered, self.served) = (self.word(POSTED).load(Ordering::Relaxed), self.served + uses as u64);
        self.word(ANSWERED).store(self.answered, Ordering::Release);
    }

    /// Forgets what a void step has left. It has finished.
    pub fn discard(&mut self) {
        self.answer(0);
    }

    /// Runs what a decode step has posted, if anything, and says whether it has. While the other workers start on it,
    /// this thread calls `beside` with its `load`.
    pub fn serve(
        &mut self,
        layers: &[Layer],
        store: &Store,
        cores: &dyn Cores,
        mut beside: impl FnMut([usize; 2]),
    ) -> bool {
        let Some((layer, uses)) = self.posted() else { return false };
        self.clear();
        for place in 0..uses {
            let (expert, row) = self.posted_use(place);
            self.add(store.offset(layer, expert), row);
        }
        let load = self.load();
        self.with_misses((None, 0), layers, layer, store, |misses, out| {
            cores.run_experts_beside(misses, out, &mut || beside(load))
        });
        self.answer(uses);
        true
    }

    pub fn clear(&mut self) {
        self.jobs.clear();
        self.rows.clear();
    }

    /// The experts and the uses that have been added since `clear`.
    pub fn load(&self) -> [usize; 2] {
        [self.jobs.len(), self.rows.len()]
    }

    /// Adds a use of the expert at `offset` on a row of the inputs. An expert's uses come together.
    pub fn add(&mut self, offset: usize, row: u32) {
        match self.jobs.last_mut() {
            Some(job) if job.offset == offset => job.uses.end += 1,
            _ => self.jobs.push(ExpertJob { offset, uses: self.rows.len()..self.rows.len() + 1 }),
        }
        self.rows.push(row);
    }

    /// Runs the uses added since `clear`. The card has written their inputs.
    pub fn run(&mut self, layers: &[Layer], layer: usize, store: &Store, cores: &dyn Cores) {
        self.run_from(0, layers, layer, store, cores);
    }

    /// `run`, for uses whose outputs start at place `first`.
    pub fn run_from(&mut self, first: usize, layers: &[Layer], layer: usize, store: &Store, cores: &dyn Cores) {
        self.with_misses((None, first), layers, layer, store, |misses, out| cores.run_experts(misses, out));
    }

    /// `run`, on other inputs. Returns the outputs.
    pub fn run_on(&mut self, x: Rows, layers: &[Layer], layer: usize, store: &Store, cores: &dyn Cores) -> &[f32] {
        self.with_misses((Some(x), 0), layers, layer, store, |misses, out| cores.run_experts(misses, out));
        self.outputs.as_slice()
    }

    fn with_misses(
        &mut self,
        (x, first): (Option<Rows>, usize),
        layers: &[Layer],
        layer: usize,
        store: &Store,
        run: impl FnOnce(&Misses, &mut [f32]),
    ) {
        let (Some(experts), Some(&last_row)) = (experts_of(&layers[layer]), self.rows.iter().max()) else { return };
        let x = x.unwrap_or_else(|| Rows::Floats(&self.inputs.as_slice()[..(last_row as usize + 1) * self.width]));
        let misses = Misses { layer: experts, weights: store.weights(layer), jobs: &self.jobs, inputs: &self.rows, x };
        run(&misses, &mut self.outputs.as_mut_slice()[first * self.width..][..self.rows.len() * self.width]);
    }
}
