//! NVRTC, loaded from a path of our choosing, which cudarc's binding cannot do.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::Path;

use crossgemm_accelerator::{ForkGuard, Inside};
use crossgemm_api::{Error, ErrorKind, Result};
use libloading::Library;

use crate::chip::Arch;

type Program = *mut c_void;
type Texts = *const *const c_char;
type Size = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type Read = unsafe extern "C" fn(Program, *mut u8) -> c_int;

/// NVRTC has locks of its own, and so has the search for it.
pub(super) fn enter() -> Result<Inside<'static>> {
    static GUARD: ForkGuard = ForkGuard::new();
    let message = "NVRTC was busy when this process was forked; spawn the process instead";
    GUARD.enter().ok_or_else(|| Error::new(ErrorKind::Unavailable, message))
}

/// A kernel's machine code, and the warnings that came with it.
pub(super) struct Output {
    pub code: Vec<u8>,
    pub log: String,
}

pub(super) struct Nvrtc {
    create: unsafe extern "C" fn(
        *mut Program,
        *const c_char,
        *const c_char,
        c_int,
        Texts,
        Texts,
    ) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, Texts) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    log: (Size, Read),
    cubin: (Size, Read),
    major: u32,
    /// The architectures that it compiles for, as major·10 + minor.
    archs: Vec<c_int>,
    version: String,
}

impl Nvrtc {
    /// Loads the library for good. The error says why that failed.
    pub fn load(path: &Path) -> Result<Self, String> {
        let explain = |error: libloading::Error| match std::error::Error::source(&error) {
            Some(cause) => cause.to_string(),
            None => error.to_string(),
        };
        // SAFETY: the path names NVRTC, whose functions have the types of `nvrtc.h` given here, and
        // the libraries are never unloaded.
        unsafe {
            let library = std::mem::ManuallyDrop::new(Library::new(path).map_err(explain)?);
            macro_rules! symbol {
                ($name:literal) => {
                    *library.get($name).map_err(explain)?
                };
            }
            let version: unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int =
                symbol!("nvrtcVersion");
            let (mut major, mut minor) = (0, 0);
            version(&mut major, &mut minor);
            // NVRTC opens this by name alone, which fails outside the loader's search path.
            if path.is_absolute() {
                let builtins = path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"));
                std::mem::forget(Library::new(&builtins));
            }
            let [count_archs, list_archs]: [unsafe extern "C" fn(*mut c_int) -> c_int; 2] =
                [symbol!("nvrtcGetNumSupportedArchs"), symbol!("nvrtcGetSupportedArchs")];
            let mut count = 0;
            count_archs(&mut count);
            let mut archs = vec![0; count as usize];
            list_archs(archs.as_mut_ptr());
            Ok(Self {
                archs,
                create: symbol!("nvrtcCreateProgram"),
                compile: symbol!("nvrtcCompileProgram"),
                destroy: symbol!("nvrtcDestroyProgram"),
                log: (symbol!("nvrtcGetProgramLogSize"), symbol!("nvrtcGetProgramLog")),
                cubin: (symbol!("nvrtcGetCUBINSize"), symbol!("nvrtcGetCUBIN")),
                major: major as u32,
                version: Self::name(major, minor),
            })
        }
    }

    /// What a release is called, in messages and in the names of stored kernels.
    pub fn name(major: c_int, minor: c_int) -> String {
        format!("NVRTC {major}.{minor}")
    }

    /// Fails unless it makes code for `arch` that a driver of the version `driver` can load.
    pub fn check(&self, arch: Arch, driver: Option<u32>) -> Result<(), String> {
        let target = arch.target();
        if self.major < 12 || driver.is_some_and(|driver| self.major > driver / 1000) {
            Err(format!("{} does not suit this driver", self.version))
        } else if !self.archs.iter().any(|n| target.trim_end_matches('a') == format!("sm_{n}")) {
            Err(format!("{} cannot compile for {arch}", self.version))
        } else {
            Ok(())
        }
    }

    pub fn version(&self) -> &str {
        &self.version
    }

    /// Compiles `text`. An error holds the log.
    pub fn compile(
        &self,
        name: &str,
        text: &str,
        headers: &[(&str, &str)],
        options: &[String],
    ) -> Result<Output> {
        let _inside = enter()?;
        let main = CTexts::new([text, name]);
        let (names, contents) =
            (CTexts::new(headers.iter().map(|h| h.0)), CTexts::new(headers.iter().map(|h| h.1)));
        let flags = CTexts::new(options.iter().map(String::as_str));
        let mut program = std::ptr::null_mut();
        // SAFETY: every text outlives the program, the counts are those of the arrays, and each
        // buffer has the size that NVRTC asked for.
        unsafe {
            let read = |program, (size, read): (Size, Read)| {
                let mut length = 0;
                size(program, &mut length);
                let mut bytes = vec![0; length];
                if length > 0 {
                    read(program, bytes.as_mut_ptr());
                }
                bytes
            };
            let (text, name, count) = (main.pointers[0], main.pointers[1], headers.len() as c_int);
            let (contents, names) = (contents.pointers.as_ptr(), names.pointers.as_ptr());
            let mut status = (self.create)(&mut program, text, name, count, contents, names);
            if status == 0 {
                status = (self.compile)(program, options.len() as c_int, flags.pointers.as_ptr());
            }
            let (code, log) = (read(program, self.cubin), read(program, self.log));
            (self.destroy)(&mut program);
            let log = String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_owned();
            if status == 0 {
                return Ok(Output { code, log });
            }
            let message = format!("{} failed with status {status}: {log}", self.version);
            Err(Error::new(ErrorKind::Unavailable, message))
        }
    }
}

/// An array of C strings.
struct CTexts {
    pointers: Vec<*const c_char>,
    _owners: Vec<CString>,
}

impl CTexts {
    fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> Self {
        let owners: Vec<_> =
            texts.into_iter().map(|text| CString::new(text).unwrap_or_default()).collect();
        Self { pointers: owners.iter().map(|text| text.as_ptr()).collect(), _owners: owners }
    }
}
