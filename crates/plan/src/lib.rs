//! Policy, as pure functions from measurements to plain data. Knows no device.
//!
//! A [`Planner`] takes a [`Rig`], a model's [`Shape`] and [`Wishes`], and gives the cheapest [`Plan`].

mod arch;
pub mod cache;
mod cost;
pub mod guesses;
pub mod keys;
mod neighbours;
mod offers;
pub mod parts;
mod peering;
mod plan;
mod planner;
pub mod pool;
mod refusal;
pub mod rig;
mod search;
mod shape;
pub mod share;
mod site;
mod sizes;
mod tower;
mod wishes;

pub use arch::Arch;
pub use cost::{Conversation, Forecast, Predicted, SPANS_IN_FLOW, SpanSeconds, TokenSeconds};
pub use plan::{Memory, Peer, Plan, Stage};
pub use planner::Planner;
pub use refusal::Refusal;
pub use rig::Rig;
pub use shape::Shape;
pub use site::{LARGEST_CHUNK, LEAST_IN_RAM};
pub use sizes::{SequenceRoom, Sizes};
pub use tower::{PlacedTower, TowerNeeds};
pub use wishes::{Aim, Split, Wishes};

const MIB: usize = 1 << 20;
const GIB: f64 = (1 << 30) as f64;
