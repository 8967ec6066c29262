//! The check of `.ci/checks/cuda.sh`: kernels compile without a warning.

use std::collections::HashSet;
use std::env;

use super::*;
use crate::chip::Chip;

/// A kernel that fails to compile if NVRTC says anything: a spill, or that ptxas has serialised it.
struct Strict(Kernel);

impl Job for Strict {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn key(&self) -> Key {
        self.0.key()
    }

    fn compiler(&self) -> Result<&str> {
        self.0.compiler()
    }

    fn compile(&self) -> Result<Vec<u8>> {
        let Output { code, log } = self.0.compile_with(&["--ptxas-options=--warn-on-spills"])?;
        if log.is_empty() {
            return Ok(code);
        }
        let (name, arch, nvrtc) = (self.name(), self.0.arch, self.compiler()?);
        Err(Error::invalid(format!("{name} for {arch} with {nvrtc}:\n{log}")))
    }
}

/// `CHECK_KERNELS` lists `ARCH:all`, `ARCH:sample` (each tile and type in one layout) or `ARCH:TEXT`
/// (the kernels with TEXT in their names). Those that pass are kept in the folder `CHECK_PASSED`,
/// and are not compiled again.
#[test]
#[ignore = "needs NVRTC; .ci/checks/cuda.sh runs it"]
fn kernels_compile_without_warnings_or_spills() {
    let wanted = env::var("CHECK_KERNELS").unwrap_or_else(|_| "sm_90:sample".to_owned());
    let mut kernels = Vec::new();
    for (arch, which) in wanted.split_whitespace().map(|word| word.split_once(':').unwrap()) {
        let (chip, mut seen) = (Chip::typical(arch).unwrap(), HashSet::new());
        for variant in Variant::all(&chip) {
            let source = variant.source();
            let mut kind = variant;
            if let Variant::Tiled { along_k, .. } = &mut kind {
                *along_k = [true; 2];
            }
            if which == "all"
                || (which == "sample" && seen.insert(kind))
                || source.label.contains(which)
            {
                kernels.push(Strict(Kernel { source, arch: chip.arch, driver: None }));
            }
        }
    }
    assert!(!kernels.is_empty(), "no kernel matches {wanted}");
    let temporary = tempfile::tempdir().unwrap();
    let passed = Cache::at(env::var_os("CHECK_PASSED").unwrap_or(temporary.path().into()));
    let outcome = compile::warm(&passed, &kernels, None, &mut |_| {});
    outcome.unwrap_or_else(|error| panic!("{error}"));
}
