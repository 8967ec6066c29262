//! What `--backend` stands for.

use anyhow::Result;
use crossgemm::{Gemm, Library, Registry};
use crossgemm_command::flags::Method;

/// `method` on the device `backend`, or on the one that suits each call.
pub fn gemm(method: &Method, backend: Option<&str>, registry: &'static Registry) -> Result<Gemm> {
    let gemm = match named(backend) {
        Some(name) => Gemm::from(registry.device(name)?),
        None => Gemm::auto_in(registry),
    };
    Ok(gemm.precision(method.precision).threads(method.threads))
}

fn named(backend: Option<&str>) -> Option<&str> {
    backend.filter(|name| !name.trim().eq_ignore_ascii_case("auto"))
}

/// What `--backend` means to a subcommand that needs no hardware.
pub struct Targets {
    pub libraries: Vec<Library>,
    /// Whether the user chose the one back end, so that its failure is the command's.
    pub is_named: bool,
    /// The architecture of the device, if `NAME:N` named one.
    pub arch: Option<String>,
}

impl Targets {
    /// The back end that is named, or else all but the simulators.
    pub fn new(backend: Option<&str>, registry: &Registry) -> Result<Self> {
        let (library, arch) = match named(backend) {
            Some(name) if name.contains(':') => {
                let device = registry.device(name)?;
                (device.library(), device.describe()?.get("arch").map(ToString::to_string))
            }
            Some(name) => (registry.library(name)?, None),
            None => {
                let all = registry.libraries().iter().copied();
                let libraries = all.filter(|library| !library.is_explicit_only()).collect();
                return Ok(Self { libraries, is_named: false, arch: None });
            }
        };
        Ok(Self { libraries: vec![library], is_named: true, arch })
    }
}
