//! Where a vision tower runs. It changes no choice on a card, so a tower that is not at work costs no expert its slot.

use crate::{Plan, Planner, Refusal, Stage, Wishes};

/// For the largest picture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TowerNeeds {
    /// Of a card's pool, while it works.
    pub borrowed_bytes: usize,
    /// Its weights and scratch, on the processor.
    pub ram_bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct PlacedTower {
    pub needs: TowerNeeds,
    /// `None` for the processor.
    pub stage: Option<usize>,
}

impl Stage {
    /// The pool from which `bytes` can be borrowed when the context is full, if the card allows it. Experts that have no
    /// copy in RAM cannot make way.
    fn pool_lending(&self, bytes: usize) -> Option<usize> {
        let memory = &self.memory;
        let pool = memory.sequence_bytes + memory.anchored_bytes + bytes;
        (memory.driver_bytes + memory.weight_bytes + pool <= memory.limit_bytes).then_some(pool.max(memory.pool_bytes))
    }
}

impl Planner<'_> {
    /// `plan`, with the tower on the fastest card that can lend it room. If none can, its RAM is set aside first.
    pub fn plan_with_tower(&self, wishes: &Wishes, tower: Option<TowerNeeds>) -> Result<Plan, Refusal> {
        let mut plan = self.plan(wishes)?;
        let Some(needs) = tower else { return Ok(plan) };
        let speed = |stage: usize| plan.forecast.stages[stage].1.card.products;
        let lenders = plan.stages.iter().enumerate().rev();
        let lenders = lenders.filter_map(|(index, stage)| Some((index, stage.pool_lending(needs.borrowed_bytes)?)));
        let lender = lenders.max_by(|a, b| speed(a.0).total_cmp(&speed(b.0)));
        if let Some((stage, pool_bytes)) = lender {
            plan.stages[stage].memory.pool_bytes = pool_bytes;
        } else {
            let ram_bytes = Some(self.ram_bytes(wishes).saturating_sub(needs.ram_bytes));
            plan = self.plan(&Wishes { ram_bytes, ..wishes.clone() })?;
        }
        Ok(Plan { tower: Some(PlacedTower { needs, stage: lender.map(|(stage, _)| stage) }), ..plan })
    }
}
