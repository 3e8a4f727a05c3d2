//! The instruction sets that the kernels are built for.

use std::fmt;
use std::str::FromStr;

use esker_device::{Error, Result};

use crate::simd::Level;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Isa {
    Portable,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// That with AVX-VNNI, as Intel's desktop processors have since the 12th generation.
    AvxVnni,
    /// AVX-512 with VNNI.
    Avx512,
}

impl Isa {
    pub const ALL: [Isa; 4] = [Isa::Portable, Isa::Avx2, Isa::AvxVnni, Isa::Avx512];

    /// The fastest that this processor has.
    pub fn best() -> Isa {
        Isa::available().pop().unwrap_or(Isa::Portable)
    }

    /// All that this processor has, slowest first.
    pub fn available() -> Vec<Isa> {
        Isa::ALL.into_iter().filter(|&isa| Level::detect(isa).is_some()).collect()
    }

    pub fn name(self) -> &'static str {
        match self {
            Isa::Portable => "portable",
            Isa::Avx2 => "avx2",
            Isa::AvxVnni => "avxvnni",
            Isa::Avx512 => "avx512",
        }
    }

    pub(crate) fn level(self) -> Result<Level> {
        Level::detect(self).ok_or_else(|| {
            let best = Isa::best();
            Error::Unsupported(format!(
                "this processor cannot run the {self} kernels; use --isa {best} or leave it out"
            ))
        })
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Isa {
    type Err = String;

    fn from_str(text: &str) -> Result<Isa, String> {
        let found = Isa::ALL.into_iter().find(|isa| isa.name().eq_ignore_ascii_case(text));
        found.ok_or_else(|| format!("unknown instruction set {text:?}; choose portable, avx2, avxvnni or avx512"))
    }
}
