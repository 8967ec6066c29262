//! Finding the CANN installation: its runtime, its compiler and the PTO headers.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use crossgemm_api::{Error, ErrorKind, Result};
use crossgemm_cache::Cache;

use crate::acl::Runtime;
use crate::compile::{Compiler, Toolchain, open_library};
use crate::npu::Npu;

/// The ACL runtime reads this itself: it hides the other devices and numbers the rest from 0.
pub const VISIBLE_DEVICES: &str = "ASCEND_RT_VISIBLE_DEVICES";

const SET_UP: &str = "install CANN 9.1 and source its set_env.sh";

const FLAGS: &[&str] =
    &["-fPIC", "-shared", "-xcce", "-O2", "-std=c++17", "--npu-arch=dav-2201", "-DMEMORY_BASE"];

/// Where to look.
#[derive(Clone, Debug, Default)]
pub struct Places {
    /// Roots of CANN installations.
    pub homes: Vec<PathBuf>,
    /// Folders of programs, searched before the installations.
    pub path: Vec<PathBuf>,
    /// A checkout of pto-isa, used instead of the installation's headers.
    pub pto: Option<PathBuf>,
}

/// The value of an environment variable, unless it is empty.
pub fn setting(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

pub struct Cann {
    homes: Vec<PathBuf>,
    runtime: OnceLock<Result<&'static Runtime>>,
    toolchain: Arc<Toolchain>,
}

impl Cann {
    pub fn from_env() -> Self {
        let named = ["ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME"].into_iter().filter_map(setting);
        let usual = ["/usr/local/Ascend/cann", "/usr/local/Ascend/ascend-toolkit/latest"];
        let homes = named.map(PathBuf::from).chain(usual.map(PathBuf::from)).collect();
        let path = setting("PATH").unwrap_or_default();
        let path = std::env::split_paths(&path).filter(|folder| folder.is_absolute()).collect();
        let pto = setting("CROSSGEMM_PTO_PATH").map(PathBuf::from);
        Self::new(Places { homes, path, pto }, Cache::from_env())
    }

    pub fn new(places: Places, cache: Cache) -> Self {
        let homes = places.homes.clone();
        let toolchain = Toolchain::new("ascend", FLAGS, vec![], cache, move || places.bisheng());
        Self { homes, runtime: OnceLock::new(), toolchain: Arc::new(toolchain) }
    }

    pub fn toolchain(&self) -> &Toolchain {
        &self.toolchain
    }

    fn runtime(&self) -> Result<&'static Runtime> {
        self.runtime.get_or_init(|| self.load_runtime()).clone()
    }

    fn load_runtime(&self) -> Result<&'static Runtime> {
        const NAME: &str = "libascendcl.so";
        let installed = self.homes.iter().map(|home| home.join("lib64").join(NAME));
        let mut reason = String::new();
        // An installation's failure says more than that of the linker's own search, so it is last.
        for path in [PathBuf::from(NAME)].into_iter().chain(installed.filter(|path| path.is_file()))
        {
            // SAFETY: the vendor's library, where the user's environment says it is. It is global
            // because a kernel's library expects the runtime's symbols to be there already.
            match unsafe { open_library(&path, true).map(|library| Runtime::new(library)) } {
                Ok(runtime) => return runtime,
                Err(error) => reason = error,
            }
        }
        let message = format!(
            "the ACL runtime cannot be loaded ({reason}); on a node with an Ascend NPU, {SET_UP}"
        );
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    pub fn device_count(&self) -> Result<u32> {
        let reason = match self.runtime()?.device_count() {
            Ok(0) => "ACL finds no NPU".to_owned(),
            Ok(count) => return Ok(count),
            Err(error) => error.to_string(),
        };
        let remedy = match std::env::var_os(VISIBLE_DEVICES) {
            Some(value) => format!(
                "{VISIBLE_DEVICES} is {value:?}: unset it, or list ids from `npu-smi info` in \
                 ascending order"
            ),
            None => "check `npu-smi info`, and that this user may open /dev/davinci*".to_owned(),
        };
        Err(Error::new(ErrorKind::Unavailable, format!("{reason}; {remedy}")))
    }

    pub fn open(&self, ordinal: u32) -> Result<Npu> {
        Npu::open(self.runtime()?, ordinal, self.toolchain.clone())
    }
}

impl Places {
    fn bisheng(&self) -> Result<Compiler> {
        let missing = |reason: String| {
            let remedy = "or point CROSSGEMM_KERNEL_PATH at kernels from `crossgemm warm --backend \
                          ascend --out DIR`";
            Error::new(ErrorKind::Unavailable, format!("{reason}, {remedy}"))
        };
        let within = ["bin", "tools/bisheng_compiler/bin", "compiler/ccec_compiler/bin"];
        let installed = self.homes.iter().flat_map(|home| within.map(|folder| home.join(folder)));
        let folders = self.path.iter().cloned().chain(installed);
        let program = folders.map(|folder| folder.join("bisheng")).find(|path| path.is_file());
        let program = program
            .ok_or_else(|| missing(format!("the compiler `bisheng` is missing; {SET_UP}")))?;

        let include = self.pto_include().map_err(missing)?;
        let mut headers = String::new();
        fingerprint(&include.join("pto"), &mut headers);
        Compiler::new(program.clone(), vec!["-I".into(), include.into()], &headers).map_err(
            |error| missing(format!("{} does not run ({error}); {SET_UP}", program.display())),
        )
    }

    /// The folder that holds `pto/`, in a version that has the newest parts that the kernels use.
    fn pto_include(&self) -> Result<PathBuf, String> {
        let roots = if self.pto.is_some() { self.pto.as_slice() } else { &self.homes };
        let mut reason = match &self.pto {
            Some(root) => format!("{} holds no PTO headers", root.display()),
            None => "the PTO headers are missing".to_owned(),
        };
        for include in roots.iter().flat_map(|root| [root.join("include"), root.clone()]) {
            let has = |(header, name): (&str, &str)| {
                let text = std::fs::read(include.join("pto/common").join(header));
                text.map(|text| String::from_utf8_lossy(&text).contains(name))
            };
            match [("pto_tile.hpp", "TileAccCompact"), ("pto_instr.hpp", "TCOLEXPANDADD")].map(has)
            {
                [Ok(true), Ok(true)] => return Ok(include),
                [Ok(_), _] => {
                    reason = format!("the PTO headers in {} are too old", include.display())
                }
                [Err(_), _] => {}
            }
        }
        Err(format!("{reason}; set CROSSGEMM_PTO_PATH to a checkout of pto-isa 9.1"))
    }
}

/// Lists the name, size and time of every file under `folder`.
fn fingerprint(folder: &Path, list: &mut String) {
    let mut entries: Vec<_> = folder.read_dir().into_iter().flatten().flatten().collect();
    entries.sort_by_key(|entry| entry.file_name());
    for entry in entries {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            fingerprint(&entry.path(), list);
        } else if let Ok(file) = entry.path().metadata() {
            *list +=
                &format!("{:?} {} {:?}\n", entry.file_name(), file.len(), file.modified().ok());
        }
    }
}
