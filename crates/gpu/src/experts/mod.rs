//! Where a card's experts are, and how the missing ones get run.

mod cache;
mod core_parts;
mod core_rows;
mod costs;
mod disk;
mod guesses;
mod mailbox;
mod mixer_times;
mod peer;
mod profile;
mod sharing;
mod staging;
mod store;
mod streaming;
mod tier;
mod traffic;
mod vacancies;

use std::io;

pub use cache::{Cache, SlotLending};
pub use core_parts::SpanLayer;
pub use disk::{anchor, first_holders};
use esker_model::{Experts, FeedForward, Layer};
use esker_plan::pool::{ALIGN, LayerExperts};
pub use guesses::Guesses;
pub use peer::Peer;
pub use profile::Profile;
pub use store::{Holders, Store};
pub use streaming::NextLayer;
pub use tier::Tier;
pub use vacancies::Vacancies;

/// Marks an entry of the expert table that is not on the card. The rest is the address in pinned RAM, or 0.
pub const IN_RAM: u64 = 1;

pub fn experts_of(layer: &Layer) -> Option<&Experts> {
    if let FeedForward::Experts(experts) = &layer.ffn { Some(experts) } else { None }
}

/// Each layer's number of experts, and the room that one takes wherever it lies.
pub fn shapes(layers: &[Layer]) -> Vec<LayerExperts> {
    let shape = |experts: &Experts| LayerExperts {
        count: experts.count(),
        bytes_each: experts.expert_bytes().next_multiple_of(ALIGN),
    };
    layers.iter().map(|layer| experts_of(layer).map_or(LayerExperts { count: 0, bytes_each: 0 }, shape)).collect()
}

/// Reads from `offset` of an expert, which is its gate, up and down matrices back to back, and then padding.
fn read_expert(experts: &Experts, expert: usize, mut offset: usize, mut out: &mut [u8]) -> io::Result<()> {
    for stack in [&experts.gate, &experts.up, &experts.down] {
        let (part, rest) = out.split_at_mut(stack.matrix_bytes().saturating_sub(offset).min(out.len()));
        if !part.is_empty() {
            stack.data.read_into(expert * stack.stride + offset, part)?;
        }
        (offset, out) = (offset.saturating_sub(stack.matrix_bytes()), rest);
    }
    Ok(())
}
