//! A device that stores tokens in place of keys and a hash in place of a state. It allocates nothing in a step.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use esker_device::conformance::{Formats, Shape};
use esker_device::{
    Counters, DECODE_ROWS, Device, Error, Input, Op, PAGE_TOKENS, PageId, Part, Result, Row, Screening, StateId, Step,
    Storage, TowerDevice,
};
use esker_engine::{Engine, Options, Pipeline, Settings, Speculation, Stage};
use esker_quant::{Format, Random};

pub const VOCABULARY: usize = 320;

/// A step that holds this token fails.
pub const POISON: u32 = VOCABULARY as u32 - 1;

/// A step that holds this token lasts until it is interrupted.
pub const SLOW: u32 = POISON - 1;

#[derive(Default)]
pub struct Log {
    /// Rows of each run of each step, when not `None`.
    pub steps: Option<Vec<Vec<usize>>>,
    pub is_resting: bool,
    pub is_stuck: bool,
    pub highest_page: u32,
    /// Those for which it was offered RAM.
    pub shelved_states: usize,
    pub parts_written: usize,
    pub parts_read: usize,
    /// So many parts can be read. The next waits until this is raised.
    pub most_parts_read: Option<usize>,
    /// When not `None`, wrong drafts miss more experts than most right ones, and these count the wrong and the right
    /// ones that were dropped.
    pub dropped: Option<[usize; 2]>,
}

/// Panics rather than hang.
fn await_log(log: &Mutex<Log>, holds: impl Fn(&Log) -> bool) {
    let began = Instant::now();
    while !holds(&log.lock().unwrap()) {
        assert!(began.elapsed() < Duration::from_secs(60), "waited in vain");
        std::thread::yield_now();
    }
}

pub struct Rig {
    pub engine: Engine,
    log: Arc<Mutex<Log>>,
}

impl Rig {
    /// With no drafts, and no cache beyond the device.
    pub fn new(settings: Settings, is_recurrent: bool) -> Rig {
        Rig::with(settings, &Options { speculation: Speculation::OFF, ..Options::default() }, is_recurrent, None)
    }

    /// A draft layer is right for this many tokens in ten. It is sure of all but half of its misses.
    pub fn with(settings: Settings, options: &Options, is_recurrent: bool, right_in_ten: Option<u64>) -> Rig {
        Rig::seeing(settings, options, is_recurrent, right_in_ten, None)
    }

    /// The tower gives one value for each cell.
    pub fn seeing(
        settings: Settings,
        options: &Options,
        is_recurrent: bool,
        right_in_ten: Option<u64>,
        tower: Option<Box<dyn TowerDevice>>,
    ) -> Rig {
        let shape = if is_recurrent { Shape::SMALL_HYBRID } else { Shape::SMALL_DENSE };
        let build = if right_in_ten.is_some() { Shape::build_with_draft } else { Shape::build };
        let model = build(&shape, Formats::all(Format::Q8_0), 1);
        let log = Arc::new(Mutex::new(Log { steps: Some(Vec::new()), ..Log::default() }));
        let ledger = Ledger {
            pages: vec![[0; PAGE_TOKENS]; settings.pages()],
            states: vec![[0; 2]; settings.states()],
            after: [0; DECODE_ROWS],
            confidences: [0.0; DECODE_ROWS],
            screening: Screening::default(),
            awaits_commit: false,
            span: settings.span.max(DECODE_ROWS),
            parallel: settings.parallel,
            is_recurrent,
            right_in_ten: right_in_ten.unwrap_or(0),
            counters: Counters::default(),
            log: log.clone(),
        };
        let stages = vec![Stage { device: Box::new(ledger), layers: 0..model.layers.len() }];
        let mut pipeline = Pipeline::new(&model, stages);
        tower.into_iter().for_each(|tower| pipeline.set_tower(tower));
        Rig { engine: Engine::start(pipeline, settings, options).unwrap(), log }
    }

    /// No step ends while this is held.
    pub fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().unwrap()
    }

    pub fn await_parts_read(&self, count: usize) {
        await_log(&self.log, |log| log.parts_read >= count);
    }

    pub fn take_steps(&self) -> Vec<Vec<usize>> {
        self.log().steps.replace(Vec::new()).unwrap()
    }
}

pub fn prompt(seed: u64, length: usize) -> Vec<u32> {
    let mut random = Random::new(seed);
    (0..length).map(|_| random.below(SLOW as usize) as u32).collect()
}

/// The reply that a ledger gives if nothing is mixed up.
pub fn expected(prompt: &[u32], count: usize) -> Vec<u32> {
    let mut hash = chain(0, prompt.iter().copied());
    let mut next = || {
        let token = token_for(hash);
        hash = chain(hash, [token]);
        token
    };
    (0..count).map(|_| next()).collect()
}

/// What a ledger stores for the token at `index`: the token itself, if it is text at its own position.
pub fn stamp(index: usize, token: u32, embedding: Option<f32>, position: [u32; 3]) -> u32 {
    let is_plain = embedding.is_none() && position == [index as u32; 3];
    if is_plain { token } else { chain(token.into(), position.into_iter().chain(embedding.map(f32::to_bits))) as u32 }
}

fn stamp_of(step: &Step, row: usize, index: usize) -> u32 {
    let Row { token, previous, embedding, position } = step.rows[row];
    assert!(previous.into_iter().flatten().chain([token]).all(|token| (token as usize) < VOCABULARY));
    stamp(index, token, embedding.map(|row| step.embeddings[row as usize]), position)
}

pub fn chain(hash: u64, tokens: impl IntoIterator<Item = u32>) -> u64 {
    tokens.into_iter().fold(hash, |hash, token| Random::new(hash ^ u64::from(token)).bits())
}

pub fn token_for(hash: u64) -> u32 {
    (hash % u64::from(SLOW)) as u32
}

struct Ledger {
    pages: Vec<[u32; PAGE_TOKENS]>,
    /// The trunk's hash, and the draft layer's.
    states: Vec<[u64; 2]>,
    /// The hash after each row of a tentative run.
    after: [u64; DECODE_ROWS],
    confidences: [f32; DECODE_ROWS],
    screening: Screening,
    awaits_commit: bool,
    span: usize,
    parallel: usize,
    is_recurrent: bool,
    right_in_ten: u64,
    counters: Counters,
    log: Arc<Mutex<Log>>,
}

impl Ledger {
    fn guess(&mut self, step: &Step, chained: bool, tokens: &mut [u32]) {
        for (index, run) in step.runs.iter().enumerate() {
            let state = &mut self.states[run.state.0 as usize];
            state[1] = chain(state[usize::from(chained)], [stamp_of(step, index, run.start)]);
            let luck = (state[1] >> 32) % 20;
            tokens[index] = token_for(state[1].wrapping_add((luck >= 2 * self.right_in_ten).into()));
            self.confidences[index] = if luck >= 10 + self.right_in_ten { 0.1 } else { 0.9 };
        }
    }

    fn bytes_of(&mut self, part: Part) -> &mut [u8] {
        match part {
            Part::Page(page) => bytemuck::bytes_of_mut(&mut self.pages[page.0 as usize]),
            Part::State(state) => bytemuck::bytes_of_mut(&mut self.states[state.0 as usize]),
        }
    }
}

impl Device for Ledger {
    fn run(&mut self, step: &Step, _: Input<'_>, ops: &[Op], tokens: &mut [u32]) -> Result<()> {
        assert!(step.rows.len() <= self.span && !self.awaits_commit);
        assert!(step.rows.len() > DECODE_ROWS || step.saves.is_empty());
        assert!(step.runs.iter().all(|run| (run.state.0 as usize) < self.parallel), "a state that is saved to runs");
        let mut named = step.adjustments.iter().map(|it| it.token).chain(step.upcoming.iter().copied());
        assert!(named.all(|token| (token as usize) < VOCABULARY));
        self.screening = Screening::default();
        if let Op::Join { chained } = ops[0] {
            self.guess(step, chained, tokens);
            return Ok(());
        }
        let mut log = self.log.lock().unwrap();
        log.is_resting = false;
        log.highest_page = step.pages.iter().fold(log.highest_page, |highest, page| highest.max(page.0));
        log.steps.iter_mut().for_each(|steps| steps.push(step.runs.iter().map(|run| run.rows.len()).collect()));
        for run in &step.runs {
            let page = |index: usize| step.pages[run.pages.clone()][index / PAGE_TOKENS].0 as usize;
            let mut hash = chain(0, (0..run.start).map(|it| self.pages[page(it)][it % PAGE_TOKENS]));
            let agrees = run.start == 0 || self.states[run.state.0 as usize][0] == hash;
            assert!(!self.is_recurrent || agrees, "the state and the pages tell different stories");
            for (index, row) in (run.start..).zip(run.rows.clone()) {
                let mut stamp = stamp_of(step, row, index);
                if let Some(dropped) = log.dropped.as_mut().filter(|_| run.is_tentative && index > run.start) {
                    let is_right = stamp == token_for(hash);
                    let seconds = if is_right && (hash >> 40) % 8 > 0 { 0.1 } else { 1.0 };
                    (self.screening.miss_seconds[row], self.screening.least_seconds[row]) = (seconds, seconds);
                    if step.most_miss_seconds.is_some_and(|most| seconds > most) || self.screening.has_dropped(row - 1)
                    {
                        self.screening.dropped |= 1 << row;
                        dropped[usize::from(is_right)] += 1;
                        stamp = !stamp;
                    }
                }
                self.pages[page(index)][index % PAGE_TOKENS] = stamp;
                hash = chain(hash, [stamp]);
                *if run.is_tentative { &mut self.after[row] } else { &mut self.states[run.state.0 as usize][0] } = hash;
                step.saves
                    .iter()
                    .filter(|save| save.row == row)
                    .for_each(|save| self.states[save.state.0 as usize][0] = hash);
                if let Some(draw) = step.draws.iter().position(|draw| draw.row == row) {
                    tokens[draw] = token_for(hash);
                }
            }
            self.awaits_commit |= run.is_tentative;
        }
        self.counters.hits += 3;
        self.counters.core_misses += 1;
        if step.rows.iter().any(|row| row.token == SLOW) {
            log.is_stuck = true;
            drop(log);
            while step.check_interrupt().is_ok() {
                std::thread::yield_now();
            }
        }
        step.check_interrupt()?;
        if step.rows.iter().any(|row| row.token == POISON) { Err(Error::NotFinite) } else { Ok(()) }
    }

    fn commit(&mut self, step: &Step, kept: &[usize]) -> Result<()> {
        for (run, &kept) in step.runs.iter().zip(kept).filter(|(run, _)| run.is_tentative) {
            self.states[run.state.0 as usize][0] = self.after[run.rows.clone()][kept - 1];
        }
        self.awaits_commit = false;
        Ok(())
    }

    fn screening(&self) -> Screening {
        self.screening
    }

    fn confidences(&mut self, out: &mut [f32]) -> Result<()> {
        out.copy_from_slice(&self.confidences[..out.len()]);
        Ok(())
    }

    fn storage(&self) -> Storage {
        Storage { layout: "ledger", page_bytes: 4 * PAGE_TOKENS, state_bytes: 16 }
    }

    fn read_part(&mut self, part: Part, out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(self.bytes_of(part));
        self.log.lock().unwrap().parts_read += 1;
        await_log(&self.log, |log| log.most_parts_read.is_none_or(|most| log.parts_read <= most));
        Ok(())
    }

    fn write_part(&mut self, part: Part, bytes: &[u8]) -> Result<()> {
        self.bytes_of(part).copy_from_slice(bytes);
        self.log.lock().unwrap().parts_written += 1;
        Ok(())
    }

    fn residual(&mut self, _: &mut [f32]) -> Result<()> {
        unreachable!("a ledger is the only stage")
    }

    fn logits(&mut self, _: Range<usize>, out: &mut [f32]) -> Result<()> {
        out.fill(0.0);
        Ok(())
    }

    fn routing(&mut self, _: &mut [u32]) -> Result<()> {
        unreachable!("the engine does not ask")
    }

    fn copy_state(&mut self, from: StateId, to: StateId) -> Result<()> {
        assert_ne!(from, to);
        self.states[to.0 as usize] = self.states[from.0 as usize];
        Ok(())
    }

    fn shelve_states(&mut self, states: usize) -> usize {
        self.log.lock().unwrap().shelved_states = states;
        states * self.storage().state_bytes
    }

    fn copy_page(&mut self, from: PageId, to: PageId) -> Result<()> {
        assert_ne!(from, to);
        self.pages[to.0 as usize] = self.pages[from.0 as usize];
        Ok(())
    }

    fn rest(&mut self) {
        self.log.lock().unwrap().is_resting = true;
    }

    fn counters(&self) -> Counters {
        self.counters
    }
}
