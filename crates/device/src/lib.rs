//! What a device must do, and a slow, obvious reference that judges the fast ones.

pub mod conformance;
mod contract;
mod cores;
mod forward;
mod health;
mod kv;
mod ngram_table;
mod page_blocks;
pub mod reference;
mod step;
mod storage;
mod tower;
mod view;

pub use contract::*;
pub use cores::*;
pub use forward::{drafting, forward};
pub use health::Health;
pub use kv::KvType;
pub use ngram_table::{NgramRows, NgramTable};
pub use page_blocks::{CardToken, PageBlocks};
pub use step::*;
pub use storage::{Part, Storage};
pub use tower::*;
pub use view::{ExpertUse, View};
