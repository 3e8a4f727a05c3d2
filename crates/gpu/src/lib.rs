//! NVIDIA's and AMD's cards: the driver, the run-time compiler, the kernels, and the `Device` built from them.

mod blocks;
mod catalog;
pub mod compiler;
mod desks;
pub mod driver;
mod entry;
mod exchange;
mod experts;
mod gpu;
mod inbox;
mod link;
pub mod mixer;
mod piece;
pub mod plain_cores;
mod products;
mod regrouping;
pub mod rows;
pub mod sampling;
mod scratch;
mod screening;
pub mod self_test;
mod sequences;
mod slow_reads;
mod stand_in;
mod streaming_copy;
mod tower;
mod trial;

pub use esker_plan::Arch;
pub use gpu::{Footprint, Gpu, Options, Progress, Summary, VramBudget, kernel_specs};
pub use tower::TowerLoad;
pub use trial::{Trial, staging_speed};
