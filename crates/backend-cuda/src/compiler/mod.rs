//! Compiling kernels with NVRTC.

mod nvrtc;
mod search;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::LazyLock;

use crossgemm_accelerator::compile::{self, Job};
use crossgemm_accelerator::with_large_stack;
use crossgemm_api::{DType, Error, ErrorKind, Result};
use crossgemm_cache::{Cache, Key};
use nvrtc::{Nvrtc, Output};

use crate::chip::Arch;
use crate::kernel::{Source, Variant};

/// A kernel for an architecture, and for a driver of this version if it is to run here.
struct Kernel {
    source: Source,
    arch: Arch,
    driver: Option<u32>,
}

impl Kernel {
    fn options(&self) -> Vec<String> {
        let arch = format!("-arch={}", self.arch.target());
        [&arch, "-std=c++17", "-default-device"].map(str::to_owned).into()
    }

    /// Compiles it with further `options`, which may only change the log.
    fn compile_with(&self, options: &[&str]) -> Result<Output> {
        let Source { label, entry, prelude, text } = &self.source;
        let (mut all, headers) = (self.options(), self.source.headers());
        all.extend(options.iter().map(|&option| option.to_owned()));
        search::find(self.arch, self.driver)?
            .compile(&format!("{entry}.cu"), &format!("{prelude}#line 1\n{text}"), &headers, &all)
            .map_err(|error| error.context(format!("cannot compile {label}")))
    }
}

impl Job for Kernel {
    fn name(&self) -> &str {
        &self.source.label
    }

    fn key(&self) -> Key {
        let (Source { label, prelude, text, .. }, options) = (&self.source, self.options());
        let inputs = [&**prelude, text].into_iter().chain(options.iter().map(String::as_str));
        let inputs = inputs.chain(self.source.headers().into_iter().map(|header| header.1));
        Key::new(&format!("{label}-{}", self.arch.target()), inputs)
    }

    fn compiler(&self) -> Result<&str> {
        let nvrtc = search::find(self.arch, self.driver).map_err(|error| match self.driver {
            Some(_) => Error::unsupported(format!(
                "no usable kernels are stored for {}, and the search {error}",
                self.arch
            )),
            None => error,
        });
        nvrtc.map(Nvrtc::version)
    }

    fn compile(&self) -> Result<Vec<u8>> {
        let Output { code, log } = self.compile_with(&[])?;
        if !log.is_empty() {
            tracing::warn!(kernel = self.name(), log, "NVRTC warns");
        }
        Ok(code)
    }

    /// The newest first: newer releases make faster code.
    fn preferred_compilers(&self) -> &[String] {
        static RELEASES: LazyLock<Vec<String>> = LazyLock::new(|| {
            (120..160).rev().map(|release| Nvrtc::name(release / 10, release % 10)).collect()
        });
        &RELEASES
    }
}

/// Hands the kernel's code and entry point to `load`.
pub(crate) fn obtain<T>(
    arch: Arch,
    variant: Variant,
    driver_version: u32,
    load: impl Fn(&[u8], &str) -> Result<T>,
) -> Result<T> {
    let kernel = Kernel { source: variant.source(), arch, driver: Some(driver_version) };
    compile::obtain(&Cache::from_env(), &kernel, |code| load(code, kernel.source.entry))
}

/// Whether [`obtain`] would run the compiler.
pub(crate) fn must_compile(arch: Arch, variant: Variant, driver_version: u32) -> bool {
    let kernel = Kernel { source: variant.source(), arch, driver: Some(driver_version) };
    let (cache, key) = (Cache::from_env(), kernel.key());
    let is_cached = |compiler| cache.cached(&key, compiler).is_some();
    let is_bundled = cache.bundled(&key, &[]).next().is_some();
    !is_bundled && with_large_stack(|| kernel.compiler().is_ok_and(|own| !is_cached(own)))
}

/// Fails if this node can get no kernels for `arch`, so that the GPU is passed over with a reason.
pub(crate) fn check_available(arch: Arch, driver_version: u32) -> Result<()> {
    // One small kernel stands for all.
    obtain(arch, Variant::Direct(DType::I8), driver_version, |_, _| Ok(()))
        .map_err(|error| Error::new(ErrorKind::Unavailable, error.to_string()))
}

/// The NVRTC that this node would compile with.
pub(crate) fn version(arch: Arch, driver_version: u32) -> Option<&'static str> {
    with_large_stack(|| search::find(arch, Some(driver_version))).ok().map(Nvrtc::version)
}

/// Compiles `variants` into the folder `out` or into the cache.
pub(crate) fn warm(
    arch: Arch,
    variants: &[Variant],
    out: Option<&Path>,
    progress: &mut dyn FnMut(&str),
) -> Result<()> {
    let kernel = |variant: &Variant| Kernel { source: variant.source(), arch, driver: None };
    let kernels: Vec<_> = variants.iter().map(kernel).collect();
    compile::warm(&Cache::from_env(), &kernels, out, progress)
}
