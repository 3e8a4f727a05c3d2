//! Compiles kernels at first use, for the card and the model's shapes, and keeps the results on disk.

mod cache;
mod hiprtc;
mod locate;
mod nvrtc;
mod program;
mod spec;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc;

use esker_device::Error;
use esker_plan::Arch;
pub use hiprtc::Hiprtc;
pub use nvrtc::Nvrtc;
pub use program::Compiled;
#[cfg(test)]
pub(crate) use program::ProgramApi;
pub use spec::{KernelSpec, SOURCES, Sources};

use crate::driver::{Card, Context, Kernel, Module};

/// What to compile to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub arch: Arch,
    /// PTX, which the driver translates for any card of `arch` or later, in place of a cubin.
    pub ptx: bool,
}

/// One maker's compiler.
#[derive(Clone)]
pub enum Toolchain {
    Nvidia(Nvrtc),
    Amd(Hiprtc),
}

impl From<Nvrtc> for Toolchain {
    fn from(nvrtc: Nvrtc) -> Self {
        Self::Nvidia(nvrtc)
    }
}

impl From<Hiprtc> for Toolchain {
    fn from(hiprtc: Hiprtc) -> Self {
        Self::Amd(hiprtc)
    }
}

#[derive(Clone)]
pub struct Compiler {
    toolchain: Toolchain,
    cache_folder: PathBuf,
    arch: Option<u32>,
    is_portable: bool,
    sources: Vec<(&'static str, &'static str)>,
}

impl Compiler {
    pub fn new(toolchain: impl Into<Toolchain>, cache_folder: &Path) -> Self {
        let (toolchain, cache_folder) = (toolchain.into(), cache_folder.join("kernels"));
        Self { toolchain, cache_folder, arch: None, is_portable: false, sources: SOURCES.into() }
    }

    /// With its maker's compiler. `arch` is that of `with_arch`, and `on_fetch` that of `Nvrtc::find`.
    pub fn for_card(
        card: &Card,
        cache_folder: &Path,
        arch: Option<u32>,
        on_fetch: impl FnOnce(),
    ) -> Result<Self, Error> {
        let toolchain = match card.arch {
            Arch::Sm(own) => {
                Toolchain::Nvidia(Nvrtc::find(cache_folder, arch.unwrap_or(own), card.driver_version(), on_fetch)?)
            }
            Arch::Gfx(_) => Toolchain::Amd(Hiprtc::find(card.arch, card.driver_version())?),
        };
        let compiler = Self::new(toolchain, cache_folder).with_arch(arch);
        compiler.target(card)?;
        Ok(compiler)
    }

    /// Runs the path of an older architecture of NVIDIA's, whatever the card.
    #[must_use]
    pub fn with_arch(self, arch: Option<u32>) -> Self {
        Self { arch, ..self }
    }

    /// Takes the portable form of every intrinsic. On NVIDIA's cards that is the oldest path.
    #[must_use]
    pub fn portable(self) -> Self {
        Self { is_portable: true, ..self }
    }

    /// Adds source files to Esker's own, or replaces those of the same name.
    #[must_use]
    pub fn with_sources(mut self, sources: &Sources) -> Self {
        self.sources.splice(..0, sources.iter().copied());
        self
    }

    /// What `build` compiles to for this card.
    pub fn target(&self, card: &Card) -> Result<Target, Error> {
        let unsupported = |cause: String| Error::Unsupported(format!("{} ({}) {cause}", card.name, card.arch));
        let (nvrtc, card_arch) = match (&self.toolchain, card.arch) {
            (Toolchain::Nvidia(nvrtc), Arch::Sm(arch)) => (nvrtc, arch),
            (Toolchain::Amd(_), arch @ Arch::Gfx(_)) if self.arch.is_none() => return Ok(Target { arch, ptx: false }),
            (Toolchain::Amd(_), Arch::Gfx(_)) => return Err(unsupported("has one path only; drop --gpu-arch".into())),
            _ => return Err(unsupported(format!("needs {}'s compiler", card.arch.maker()))),
        };
        let arch = if self.is_portable { Arch::OLDEST_SM } else { self.arch.unwrap_or(card_arch) };
        if arch > card_arch {
            return Err(unsupported(format!("cannot run the sm_{arch} path; choose sm_{card_arch} or older")));
        }
        if arch < Arch::OLDEST_SM {
            return Err(unsupported(format!("has no path older than sm_{}; pass --gpus none", Arch::OLDEST_SM)));
        }
        let (major, minor) = nvrtc.version();
        let target = nvrtc.target(arch);
        let target = target.ok_or_else(|| unsupported(format!("needs NVRTC 12.9, not {major}.{minor}; install it")))?;
        Ok(Target { ptx: target.arch != card.arch, ..target })
    }

    /// Such as `NVRTC 12.9`.
    pub fn name(&self) -> String {
        match &self.toolchain {
            Toolchain::Nvidia(nvrtc) => format!("NVRTC {}.{}", nvrtc.version().0, nvrtc.version().1),
            Toolchain::Amd(_) => "hipRTC".into(),
        }
    }

    /// Changes whenever any kernel could compile to something else for this card.
    pub fn identity(&self, card: &Card) -> Result<String, Error> {
        let mut sources = xxhash_rust::xxh3::Xxh3::new();
        self.sources.iter().for_each(|(_, text)| sources.update(text.as_bytes()));
        Ok(format!("{} {:?} {:016x}", self.release(), self.options(self.target(card)?, &[]), sources.digest()))
    }

    pub(crate) fn cache_folder(&self) -> &Path {
        &self.cache_folder
    }

    /// Compiles and loads the kernels. `progress` gets the modules compiled and to compile, if any are not on disk.
    pub fn build(
        &self,
        context: &Context,
        specs: &[KernelSpec],
        progress: impl FnMut(usize, usize),
    ) -> Result<Kernels, Error> {
        let target = self.target(context.card())?;
        let mut kernels = HashMap::new();
        for (first, compiled) in self.compile(target, specs, progress)? {
            let module = Module::load(context, &compiled.image, target.arch, first.file, first.variant())?;
            for spec in specs.iter().filter(|spec| spec.shares_module(first)) {
                if !kernels.contains_key(spec) {
                    kernels.insert(spec.clone(), module.kernel(spec.entry)?);
                }
            }
        }
        Ok(Kernels { arch: target.arch, kernels })
    }

    /// Compiles the modules of `specs` in parallel, and gives each with its first spec. Needs no driver.
    pub fn compile<'a>(
        &self,
        target: Target,
        specs: &'a [KernelSpec],
        mut progress: impl FnMut(usize, usize),
    ) -> Result<Vec<(&'a KernelSpec, Compiled)>, Error> {
        let mut jobs: Vec<Job> = Vec::new();
        for spec in specs {
            if !jobs.iter().any(|job| job.spec.shares_module(spec)) {
                jobs.push(self.job(target, spec)?);
            }
        }
        let mut modules: Vec<_> = jobs.iter().map(|job| job.entry.read()).collect();
        let missing: Vec<_> = (0..jobs.len()).filter(|&index| modules[index].is_none()).collect();
        let workers = std::thread::available_parallelism().map_or(1, usize::from).min(missing.len());
        let next = AtomicUsize::new(0);
        std::thread::scope(|scope| {
            let (sender, results) = mpsc::channel();
            for _ in 0..workers {
                let (sender, jobs, missing, next) = (sender.clone(), &jobs, &missing, &next);
                let work = move || {
                    while let Some(&index) = missing.get(next.fetch_add(1, Relaxed))
                        && sender.send((index, self.run(&jobs[index], target))).is_ok()
                    {}
                };
                // The compilers recurse deeply on unrolled code, and expect a main thread's stack.
                let spawned = std::thread::Builder::new().stack_size(32 << 20).spawn_scoped(scope, work);
                spawned.map_err(|error| Error::Memory(format!("cannot start a compiler thread: {error}; free RAM")))?;
            }
            drop(sender);
            for done in 0..missing.len() {
                progress(done, missing.len());
                let (index, compiled) = results.recv().expect("a worker reports each job");
                modules[index] = Some(compiled?);
            }
            Ok(())
        })?;
        if !missing.is_empty() {
            // Each thread leaves some 15 MiB, which the plan has already given to experts.
            esker_os::release_free_heap();
            progress(missing.len(), missing.len());
        }
        Ok(jobs.iter().map(|job| job.spec).zip(modules.into_iter().flatten()).collect())
    }

    fn release(&self) -> String {
        match &self.toolchain {
            Toolchain::Nvidia(nvrtc) => format!("{:?}", nvrtc.version()),
            Toolchain::Amd(hiprtc) => hiprtc.identity.clone(),
        }
    }

    fn options(&self, target: Target, defines: &[(String, String)]) -> Vec<String> {
        match &self.toolchain {
            Toolchain::Nvidia(nvrtc) => nvrtc.options(target, defines),
            Toolchain::Amd(_) => {
                let portable = Hiprtc::PORTABLE.into_iter().filter(|_| self.is_portable).map(Into::into);
                Hiprtc::options(target.arch).into_iter().chain(portable).chain(define_options(defines)).collect()
            }
        }
    }

    fn job<'a>(&self, target: Target, spec: &'a KernelSpec) -> Result<Job<'a>, Error> {
        let (files, options) = (spec.files(&self.sources)?, self.options(target, &spec.defines));
        let version = self.release();
        let texts = files.iter().flat_map(|&(name, text)| [name, text]);
        let inputs = texts.chain(options.iter().chain([&version]).map(String::as_str));
        Ok(Job { spec, entry: cache::Entry::new(&self.cache_folder, spec.file, inputs), files, options })
    }

    fn run(&self, job: &Job, target: Target) -> Result<Compiled, Error> {
        let compiled = match &self.toolchain {
            Toolchain::Nvidia(nvrtc) => nvrtc.compile(&job.files, &job.options, target.ptx),
            Toolchain::Amd(hiprtc) => hiprtc.compile(&job.files, &job.options),
        };
        let compiled = compiled.map_err(|log| {
            Error::Fault(format!(
                "{} [{}] does not compile for {}; report this, and pass --gpus none meanwhile: {log}",
                job.spec.file,
                job.spec.variant(),
                target.arch
            ))
        })?;
        if let Err(error) = job.entry.write(&compiled) {
            tracing::debug!("cannot keep {} in {}: {error}", job.spec.file, self.cache_folder.display());
        }
        Ok(compiled)
    }
}

fn define_options(defines: &[(String, String)]) -> impl Iterator<Item = String> {
    defines.iter().map(|(name, value)| format!("-D{name}={value}"))
}

struct Job<'a> {
    spec: &'a KernelSpec,
    files: Vec<(&'static str, &'static str)>,
    options: Vec<String>,
    entry: cache::Entry,
}

/// Loaded kernels, by the spec that asked for each.
pub struct Kernels {
    arch: Arch,
    kernels: HashMap<KernelSpec, Kernel>,
}

impl Kernels {
    /// # Panics
    /// If `spec` was not among those built.
    pub fn get(&self, spec: &KernelSpec) -> Kernel {
        self.kernels.get(spec).unwrap_or_else(|| panic!("{spec:?} was not built")).clone()
    }

    /// The architecture whose path the kernels take.
    pub fn arch(&self) -> Arch {
        self.arch
    }
}
