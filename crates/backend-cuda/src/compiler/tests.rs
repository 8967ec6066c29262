//! The check of `.ci/checks/cuda.sh`: kernels compile without a warning.

use std::collections::HashSet;
use std::env;

use super::*;
use crate::chip::Chip;

/// Compiles a kernel into its log, which tells of spills and of `wgmma` that ptxas has serialised.
struct Log(Kernel);

impl Job for Log {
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
        if let Some(folder) = env::var_os("CHECK_CODE") {
            Cache::at(folder).store(&self.key(), self.compiler()?, &code).unwrap();
        }
        Ok(log.into_bytes())
    }
}

/// `CHECK_KERNELS` lists `ARCH:all`, `ARCH:sample` (each tile and type in one layout) or `ARCH:TEXT`
/// (the kernels with TEXT in their names). The logs are kept in the folder `CHECK_LOGS`, so that
/// only what has changed is compiled again. The folder `CHECK_CODE` gets that code, as a cache.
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
            if let Variant::Tiled { k_major, .. } = &mut kind {
                *k_major = [true; 2];
            }
            // Linear kernels that differ only in the kind of float of a size count as one.
            let kind = match source.label.starts_with("linear") {
                true => source.label.replace("bf16", "f16").replace("e5m2", "e4m3"),
                false => kind.source().label.to_string(),
            };
            if which == "all"
                || (which == "sample" && seen.insert(kind))
                || source.label.contains(which)
            {
                kernels.push(Log(Kernel { source, arch: chip.arch, driver: None }));
            }
        }
    }
    assert!(!kernels.is_empty(), "no kernel matches {wanted}");
    let temporary = tempfile::tempdir().unwrap();
    let logs = Cache::at(env::var_os("CHECK_LOGS").unwrap_or(temporary.path().into()));
    compile::warm(&logs, &kernels, None, &mut |_| {}).unwrap();
    let mut warnings = Vec::new();
    for kernel in &kernels {
        let (name, arch, nvrtc) = (kernel.name(), kernel.0.arch, kernel.compiler().unwrap());
        let log = String::from_utf8(logs.cached(&kernel.key(), nvrtc).unwrap()).unwrap();
        warnings.extend((!log.is_empty()).then(|| format!("{name}, {arch}, {nvrtc}: {log}")));
    }
    assert!(warnings.is_empty(), "{}", warnings.join("\n"));
}
