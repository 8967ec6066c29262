//! Compiling a kernel into a shared library, caching it and loading it.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, OnceLock};

use crossgemm_accelerator::compile::{Job, obtain, warm};
use crossgemm_accelerator::lock;
use crossgemm_api::{Error, ErrorKind, Result};
use crossgemm_cache::{Cache, Key};
use libloading::Library;

use crate::acl::Entry;

/// A file's relative path and its text.
pub type File = (&'static str, Cow<'static, str>);

/// The source of one shared library. Its first file is the one to compile.
#[derive(Clone, Debug)]
pub struct Unit {
    pub name: String,
    pub files: Vec<File>,
    pub options: Vec<String>,
}

/// A compiler on this node.
#[derive(Clone, Debug)]
pub struct Compiler {
    program: PathBuf,
    /// Arguments that depend on the node, such as include paths.
    arguments: Vec<OsString>,
    version: String,
    /// Changes whenever the output could.
    identity: String,
}

impl Compiler {
    /// Asks `program` for its version. `headers` identifies those that `arguments` bring in.
    pub fn new(program: PathBuf, arguments: Vec<OsString>, headers: &str) -> std::io::Result<Self> {
        let output = Command::new(&program).args(&arguments).arg("--version").output()?;
        if !output.status.success() {
            let text = String::from_utf8_lossy(&output.stderr);
            return Err(std::io::Error::other(format!("{}: {}", output.status, text.trim())));
        }
        let text = String::from_utf8_lossy(&output.stdout);
        let version = text.lines().next().unwrap_or_default().to_owned();
        let identity = format!("{text}\n{arguments:?}\n{headers}");
        Ok(Self { program, arguments, version, identity })
    }
}

/// How kernels become code for one kind of device.
pub struct Toolchain {
    name: &'static str,
    flags: &'static [&'static str],
    /// Files that every unit may include.
    headers: Vec<File>,
    find_compiler: Box<dyn Fn() -> Result<Compiler> + Send + Sync>,
    compiler: OnceLock<Result<Compiler>>,
    cache: Cache,
    loaded: Mutex<HashMap<String, Entry>>,
}

impl Toolchain {
    /// `find_compiler` runs at most once, and only when a kernel is in no bundle.
    pub fn new(
        name: &'static str,
        flags: &'static [&'static str],
        headers: Vec<File>,
        cache: Cache,
        find_compiler: impl Fn() -> Result<Compiler> + Send + Sync + 'static,
    ) -> Self {
        let (compiler, loaded) = Default::default();
        let find_compiler = Box::new(find_compiler);
        Self { name, flags, headers, find_compiler, compiler, cache, loaded }
    }

    fn compiler(&self) -> Result<&Compiler> {
        self.compiler.get_or_init(&self.find_compiler).as_ref().map_err(Error::clone)
    }

    /// The first line of the compiler's version, or `none`.
    pub fn version(&self) -> &str {
        self.compiler().map_or("none", |compiler| &compiler.version)
    }

    /// Fails if `unit` is neither compiled already nor can be.
    pub fn check(&self, unit: &Unit) -> Result<()> {
        self.compiler().map(drop).or_else(|_| self.code(unit).map(drop))
    }

    /// The entry point of a unit that exports `crossgemm_launch`. Its library stays loaded.
    pub fn entry(&self, unit: &Unit) -> Result<Entry> {
        let mut loaded = lock(&self.loaded);
        if let Some(&entry) = loaded.get(&unit.name) {
            return Ok(entry);
        }
        // The runtime keeps pointers into a library whose kernels it has registered.
        let library = std::mem::ManuallyDrop::new(self.load(unit)?);
        // SAFETY: every kernel source defines this function with the type of `Entry`.
        let entry = unsafe { library.get::<Entry>(c"crossgemm_launch") };
        let entry = entry.map_err(|e| unavailable(&unit.name, "loaded", &cause(&e)))?;
        Ok(*loaded.entry(unit.name.clone()).or_insert(*entry))
    }

    /// Compiles `unit` unless it is stored, and loads it.
    pub fn load(&self, unit: &Unit) -> Result<Library> {
        obtain(&self.cache, &Build(self, unit), |code| {
            // Clusters often mount the temporary folder `noexec`.
            load_from_file(code)
                .or_else(|first| load_from_memory(code).ok_or(first))
                .map_err(|reason| unavailable(&unit.name, "loaded", &reason))
        })
    }

    /// The shared library of `unit`.
    pub fn code(&self, unit: &Unit) -> Result<Vec<u8>> {
        obtain(&self.cache, &Build(self, unit), |code| Ok(code.to_vec()))
    }

    /// Compiles `units` into the folder `out`, or into the cache.
    pub fn warm(
        &self,
        units: &[Unit],
        out: Option<&Path>,
        progress: &mut dyn FnMut(&str),
    ) -> Result<()> {
        let builds: Vec<_> = units.iter().map(|unit| Build(self, unit)).collect();
        warm(&self.cache, &builds, out, progress)
    }
}

struct Build<'a>(&'a Toolchain, &'a Unit);

impl Job for Build<'_> {
    fn name(&self) -> &str {
        &self.1.name
    }

    fn key(&self) -> Key {
        let Self(toolchain, unit) = self;
        let files = unit.files.iter().chain(&toolchain.headers);
        let inputs = files.flat_map(|(path, text)| [*path, text]);
        let inputs = inputs.chain(toolchain.flags.iter().copied());
        let inputs = inputs.chain(unit.options.iter().map(String::as_str));
        // Even a device kernel comes inside a library for the host.
        let host = [std::env::consts::ARCH, std::env::consts::OS];
        Key::new(&format!("{}-{}", toolchain.name, unit.name), inputs.chain(host))
    }

    fn compiler(&self) -> Result<&str> {
        Ok(&self.0.compiler()?.identity)
    }

    fn compile(&self) -> Result<Vec<u8>> {
        let (Self(toolchain, unit), compiler) = (self, self.0.compiler()?);
        let program = compiler.program.display();
        let run = || {
            let folder = tempfile::tempdir()?;
            for (name, text) in unit.files.iter().chain(&toolchain.headers) {
                let path = folder.path().join(name);
                std::fs::create_dir_all(path.parent().unwrap_or(&path))?;
                std::fs::write(path, &**text)?;
            }
            let library = folder.path().join("library.so");
            let output = Command::new(&compiler.program)
                .args(&compiler.arguments)
                .args(toolchain.flags)
                .args(&unit.options)
                .args([OsStr::new("-I"), folder.path().as_os_str()])
                .arg(folder.path().join(unit.files[0].0))
                .args([OsStr::new("-o"), library.as_os_str()])
                .output()?;
            if output.status.success() {
                return std::fs::read(library);
            }
            let log = String::from_utf8_lossy(&output.stderr);
            tracing::debug!(%log, "the compiler failed");
            // A message has little room, and warnings may come first.
            let errors: Vec<_> =
                log.lines().filter(|line| line.contains("error")).take(5).collect();
            let log = if errors.is_empty() { log.trim().to_owned() } else { errors.join("\n") };
            let (status, remedy) = (output.status, "use a release that docs/ascend.md names");
            Err(std::io::Error::other(format!("{program} failed ({status}):\n{log}; {remedy}")))
        };
        run().map_err(|error| unavailable(&unit.name, "compiled", &error))
    }
}

fn unavailable(name: &str, verb: &str, reason: &dyn std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unavailable, format!("`{name}` cannot be {verb}: {reason}"))
}

/// The dynamic linker's own words.
pub fn cause(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}

/// Opens a shared library with every symbol resolved. `global` offers its symbols to later ones.
///
/// # Safety
///
/// Loading runs the library's initialisers.
pub unsafe fn open_library(path: &Path, global: bool) -> Result<Library, String> {
    #[cfg(unix)]
    {
        use libloading::os::unix;
        let flags = unix::RTLD_NOW | if global { unix::RTLD_GLOBAL } else { unix::RTLD_LOCAL };
        // SAFETY: the caller's promise.
        unsafe { unix::Library::open(Some(path), flags) }.map(Into::into).map_err(|e| cause(&e))
    }
    #[cfg(not(unix))]
    {
        let _ = (path, global);
        Err("Ascend NPUs need Linux".to_owned())
    }
}

fn load_from_file(code: &[u8]) -> Result<Library, String> {
    // The dynamic linker takes a name that it has seen before for the same library.
    let file = tempfile::Builder::new().prefix("crossgemm-").rand_bytes(16).tempfile();
    let mut file = file.map_err(|error| error.to_string())?;
    file.write_all(code).map_err(|error| error.to_string())?;
    // SAFETY: only this user can write the file, which holds what this crate's source compiled to.
    unsafe { open_library(&file.into_temp_path(), false) }
}

#[cfg(target_os = "linux")]
fn load_from_memory(code: &[u8]) -> Option<Library> {
    use std::os::fd::{FromRawFd, IntoRawFd};
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"crossgemm".as_ptr(), libc::MFD_CLOEXEC) };
    // SAFETY: the descriptor is new, and nothing else owns it.
    let mut file = (descriptor >= 0).then(|| unsafe { std::fs::File::from_raw_fd(descriptor) })?;
    file.write_all(code).ok()?;
    // It stays open, so that its name is never another library's.
    let path = format!("/proc/self/fd/{}", file.into_raw_fd());
    // SAFETY: the file holds what this crate's source compiled to.
    unsafe { open_library(Path::new(&path), false) }.ok()
}

#[cfg(not(target_os = "linux"))]
fn load_from_memory(_: &[u8]) -> Option<Library> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::Kernel;

    #[test]
    #[cfg(target_os = "linux")]
    fn libraries_loaded_from_memory_stay_apart() {
        let load = |kernel: Kernel| {
            let code = crate::sim::TOOLCHAIN.code(&kernel.unit()).unwrap();
            let library = Box::leak(Box::new(load_from_memory(&code).unwrap()));
            // SAFETY: the symbol is only compared.
            unsafe { *library.get::<usize>(c"crossgemm_launch").unwrap() }
        };
        assert_ne!(load(Kernel::Repack), load(Kernel::Epilogue));
    }
}
