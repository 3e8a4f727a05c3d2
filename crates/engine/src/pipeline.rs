//! The stages that together run a model.

mod ahead;
mod flow;

use std::ops::Range;

use esker_device::{
    Counters, DECODE_ROWS, Device, Input, KernelTime, Op, PageId, Part, Result, Screening, StateId, Step, Storage,
    TowerDevice, drafting, forward,
};
use esker_model::Model;

/// A device, and the layers that it was opened for.
pub struct Stage {
    pub device: Box<dyn Device>,
    pub layers: Range<usize>,
}

pub struct Pipeline {
    devices: Vec<Box<dyn Device>>,
    /// For each device. The last list ends with the head's ops.
    ops: Vec<Vec<Op>>,
    /// For the last device, if the model has a draft layer: a first draft, and a chained one.
    drafting: Option<[Vec<Op>; 2]>,
    /// For each device.
    storage: Vec<Storage>,
    /// The residual on its way from one stage to the next.
    handed_over: Vec<f32>,
    /// The same for spans that flow, and where the last one starts in its step.
    circling: Vec<Vec<f32>>,
    first_row: usize,
    /// Once the first stages have run ahead of the others.
    front: Option<ahead::Front>,
    residual_width: usize,
    vocabulary: usize,
    dropped_drafts: u64,
    tower: Option<Box<dyn TowerDevice>>,
}

/// `residual` has room for the step's. If `is_under_way`, it holds what earlier stages have left.
fn run_stages(
    devices: &mut [Box<dyn Device>],
    ops: &[Vec<Op>],
    step: &Step,
    is_under_way: bool,
    residual: &mut [f32],
    tokens: &mut [u32],
) -> Result<()> {
    devices[0].run(step, if is_under_way { Input::Residual(residual) } else { Input::Embeddings }, &ops[0], tokens)?;
    for stage in 1..devices.len() {
        let input = match devices[stage - 1].residual_address() {
            Some(address) => Input::OnCard { address, taken: &|| {} },
            None => {
                devices[stage - 1].residual(residual)?;
                Input::Residual(residual)
            }
        };
        devices[stage].run(step, input, &ops[stage], tokens)?;
    }
    Ok(())
}

impl Pipeline {
    /// # Panics
    /// Unless `stages` cover the model's layers in order.
    pub fn new(model: &Model, stages: Vec<Stage>) -> Self {
        let covered = stages.iter().flat_map(|stage| stage.layers.clone());
        assert!(covered.eq(0..model.layers.len()), "stages must cover the model's layers in order");
        let mut ops: Vec<_> = stages.iter().map(|stage| forward(model, stage.layers.clone())).collect();
        let at_head = [Op::Sample].into_iter().chain(model.draft.as_ref().map(|_| Op::Follow));
        ops.last_mut().expect("a pipeline needs a stage").extend(at_head);
        Self {
            drafting: model.draft.as_ref().map(|_| [false, true].map(|chained| drafting(model, chained))),
            storage: stages.iter().map(|stage| stage.device.storage()).collect(),
            devices: stages.into_iter().map(|stage| stage.device).collect(),
            ops,
            handed_over: Vec::with_capacity(DECODE_ROWS * model.residual_width()),
            circling: Vec::new(),
            first_row: 0,
            front: None,
            residual_width: model.residual_width(),
            vocabulary: model.vocabulary(),
            dropped_drafts: 0,
            tower: None,
        }
    }

    /// Lets prompts hold pictures, where no stage runs a tower. Its embeddings are as wide as the model's.
    pub fn set_tower(&mut self, tower: Box<dyn TowerDevice>) {
        self.tower = Some(tower);
    }

    pub fn tower(&mut self) -> Option<&mut dyn TowerDevice> {
        match &mut self.tower {
            Some(tower) => Some(&mut **tower),
            None => self.devices.iter_mut().find_map(|device| device.tower()),
        }
    }

    pub(crate) fn devices(&self) -> &[Box<dyn Device>] {
        &self.devices
    }

    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// Whether a sequence has a state that cannot be rewound.
    pub fn is_recurrent(&self) -> bool {
        self.ops.iter().flatten().any(|op| op.is_recurrent())
    }

    /// Takes a step through the whole model, and writes one token for each draw.
    pub fn run(&mut self, step: &Step, tokens: &mut [u32]) -> Result<()> {
        self.first_row = 0;
        self.handed_over.resize(if self.has_several_stages() { step.rows.len() * self.residual_width } else { 0 }, 0.0);
        run_stages(&mut self.devices, &self.ops, step, false, &mut self.handed_over, tokens)?;
        self.dropped_drafts += u64::from(self.screening().dropped.count_ones());
        Ok(())
    }

    /// Of the last `run`.
    pub fn screening(&self) -> Screening {
        self.devices.iter().map(|device| device.screening()).fold(Screening::default(), Screening::join)
    }

    /// Settles the last step's tentative runs.
    pub fn commit(&mut self, step: &Step, kept: &[usize]) -> Result<()> {
        self.devices.iter_mut().try_for_each(|device| device.commit(step, kept))
    }

    pub fn has_draft_layer(&self) -> bool {
        self.drafting.is_some()
    }

    /// Has the draft layer guess the token after each of the step's rows. There must be such a layer.
    pub fn draft(&mut self, step: &Step, chained: bool, tokens: &mut [u32], confidences: &mut [f32]) -> Result<()> {
        let (ops, last) = (self.drafting.as_ref().expect("a draft layer"), self.devices.len() - 1);
        self.devices[last].run(step, Input::Embeddings, &ops[usize::from(chained)], tokens)?;
        self.devices[last].confidences(confidences)
    }

    /// Of the last step: rows × V values.
    pub fn logits(&mut self, rows: Range<usize>, out: &mut [f32]) -> Result<()> {
        let last = self.devices.len() - 1;
        self.devices[last].logits(rows.start - self.first_row..rows.end - self.first_row, out)
    }

    pub fn copy_state(&mut self, from: StateId, to: StateId) -> Result<()> {
        self.devices.iter_mut().try_for_each(|device| device.copy_state(from, to))
    }

    /// Lets each stage shelve up to so many `states`, within `bytes` for all. Returns the bytes that they take.
    pub(crate) fn shelve_states(&mut self, states: usize, bytes: usize) -> usize {
        let each: usize = self.storage.iter().map(|storage| storage.state_bytes).sum();
        let states = states.min(bytes.checked_div(each).unwrap_or(0));
        self.devices.iter_mut().map(|device| device.shelve_states(states)).sum()
    }

    pub fn copy_page(&mut self, from: PageId, to: PageId) -> Result<()> {
        self.devices.iter_mut().try_for_each(|device| device.copy_page(from, to))
    }

    /// Stage after stage, which is also how a part's bytes lie.
    pub fn storage(&self) -> &[Storage] {
        &self.storage
    }

    pub fn read_part(&mut self, part: Part, mut out: &mut [u8]) -> Result<()> {
        self.devices.iter_mut().zip(&self.storage).try_for_each(|(device, storage)| {
            device.read_part(part, out.split_off_mut(..storage.bytes(part)).expect("room for the part"))
        })
    }

    pub fn write_part(&mut self, part: Part, mut bytes: &[u8]) -> Result<()> {
        self.devices.iter_mut().zip(&self.storage).try_for_each(|(device, storage)| {
            device.write_part(part, bytes.split_off(..storage.bytes(part)).expect("the whole part"))
        })
    }

    pub fn rest(&mut self) {
        self.devices.iter_mut().for_each(|device| device.rest());
    }

    pub fn start_profile(&mut self) {
        self.devices.iter_mut().for_each(|device| device.start_profile());
    }

    /// Stage after stage.
    pub fn finish_profile(&mut self) -> Result<Vec<KernelTime>> {
        Ok(self.devices.iter_mut().map(|device| device.finish_profile()).collect::<Result<Vec<_>>>()?.concat())
    }

    /// Summed over the stages.
    pub fn counters(&self) -> Counters {
        let mut sum = Counters { dropped_drafts: self.dropped_drafts, ..Counters::default() };
        for counters in self.devices.iter().map(|device| device.counters()) {
            sum.hits += counters.hits;
            sum.link_misses += counters.link_misses;
            sum.core_misses += counters.core_misses;
            sum.guessed += counters.guessed;
            sum.peer_misses += counters.peer_misses;
            sum.core_keys += counters.core_keys;
            sum.found_blocks += counters.found_blocks;
            sum.missed_blocks += counters.missed_blocks;
            sum.experts_cached += counters.experts_cached;
            sum.experts += counters.experts;
            sum.admissions += counters.admissions;
            sum.vram_bytes += counters.vram_bytes;
        }
        sum
    }
}
