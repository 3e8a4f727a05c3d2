//! The card's view of a step's rows.

use bytemuck::{Pod, Zeroable};
use esker_plan::keys::KeyShare;

/// `Row` of `rows.cuh`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct CardRow {
    pub index: u32,
    pub position: [u32; 3],
    pub run_rows: u32,
    pub is_tentative: u32,
    pub pages: u64,
    pub state: u64,
    pub lending: Lending,
}

/// What a row's sparse attention leaves to the cores: the last fields of `Row`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Lending {
    pub tokens_in_ram: u32,
    link_keys: u16,
    cores_share: u16,
}

impl Lending {
    const WHOLE_SHARE: f64 = 256.0;

    pub fn new(tokens_in_ram: usize, KeyShare { link_keys, cores }: KeyShare) -> Self {
        let cores_share = (cores * Self::WHOLE_SHARE).round() as u16;
        Self { tokens_in_ram: tokens_in_ram as u32, link_keys: link_keys as u16, cores_share }
    }

    pub fn share(self) -> KeyShare {
        KeyShare { link_keys: self.link_keys.into(), cores: f64::from(self.cores_share) / Self::WHOLE_SHARE }
    }
}

impl CardRow {
    /// Of one row in the table at `table`.
    pub fn address(table: u64, row: usize) -> u64 {
        table + (row * size_of::<Self>()) as u64
    }
}
