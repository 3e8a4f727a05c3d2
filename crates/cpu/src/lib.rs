//! Runs models on the processor: SIMD kernels, picked at run time, on a pool of pinned threads.
//!
//! From the bottom up: `simd` is the vector operations of each instruction set, `formats` a decoder for each block
//! format, `kernels` what one thread does, `ops` how a step is shared out among threads, and `device` the whole.

mod device;
mod formats;
mod isa;
mod kernels;
mod layout;
mod memory;
mod ops;
mod pool;
mod sequences;
mod simd;
#[cfg(test)]
mod tests;
mod tower;
mod warming;
mod workers;

pub use device::{Cpu, RamNeeds};
pub use isa::Isa;
pub use tower::CpuTower;
pub use workers::Workers;
