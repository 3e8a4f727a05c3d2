//! For unit tests: a card on the stand-in driver.
#![cfg(all(test, target_os = "linux", target_arch = "x86_64"))]

use esker_fake_driver::FakeRig;

use crate::Arch;
use crate::compiler::{Compiler, Hiprtc, Nvrtc};
use crate::driver::{Context, Driver};

/// The rig's first card, and its maker's compiler, which keeps its kernels among the build's temporary files.
pub fn open(rig: &FakeRig) -> (Context, Compiler) {
    let context = Context::new(&Driver::load_from(&rig.driver_path()).unwrap(), 0, None).unwrap();
    let folder = std::env::current_exe().unwrap().ancestors().nth(3).unwrap().join("tmp");
    let compiler = match context.card().arch {
        Arch::Sm(_) => Compiler::new(Nvrtc::load_from(&rig.nvrtc_path()).unwrap(), &folder),
        Arch::Gfx(_) => Compiler::new(Hiprtc::load_from(&rig.hiprtc_path()).unwrap(), &folder),
    };
    (context, compiler)
}
