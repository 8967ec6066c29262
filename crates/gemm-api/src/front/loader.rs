//! Opening a shared library and vetting its table.

use std::path::Path;

use crate::abi::{self, Table};
use crate::{Error, ErrorKind, Result};

fn rejected(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Plugin, message)
}

/// Loads the plugin at the absolute `path`, for good, and returns its table.
///
/// # Safety
///
/// The file's initialisers and its entry point run; they must keep to the header.
pub(super) unsafe fn open(path: &Path) -> Result<*const Table> {
    check_complete(path)?;
    #[cfg(unix)]
    // SAFETY: the caller trusts the file.
    let library = unsafe {
        use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
        Library::open(Some(path), RTLD_NOW | RTLD_LOCAL).map(libloading::Library::from)
    };
    #[cfg(not(unix))]
    // SAFETY: the caller trusts the file.
    let library = unsafe { libloading::Library::new(path) };
    let library = library.map_err(|error| {
        let cause = std::error::Error::source(&error).map_or(error.to_string(), |e| e.to_string());
        rejected(format!("cannot be loaded ({cause}); rebuild it for this machine or remove it"))
    })?;
    // Its threads, thread-local destructors and static text must outlive every caller.
    let library = std::mem::ManuallyDrop::new(library);
    // SAFETY: the header gives the entry point this type.
    let entry = unsafe { library.get::<unsafe extern "C" fn() -> *const Table>(abi::ENTRY) };
    let entry = entry.map_err(|_| {
        rejected(format!("is not a crossgemm plugin: it exports no `{}`; remove it", abi::ENTRY))
    })?;
    // SAFETY: the caller trusts the file.
    Ok(unsafe { entry() })
}

/// Refuses a cut-off ELF file, on which the dynamic linker would die of SIGBUS. The section table
/// comes last, so a file that holds all of it is whole.
fn check_complete(path: &Path) -> Result<()> {
    let mut header = [0u8; 64];
    let unreadable = |error| rejected(format!("cannot be read: {error}"));
    let metadata = path.metadata().map_err(unreadable)?;
    // Opening a pipe would wait for ever.
    if !metadata.is_file() {
        return Err(rejected("is not a file"));
    }
    let (mut file, length) = (std::fs::File::open(path).map_err(unreadable)?, metadata.len());
    let whole_header = std::io::Read::read_exact(&mut file, &mut header).is_ok();
    if !whole_header || !header.starts_with(b"\x7fELF\x02\x01") {
        return Ok(());
    }
    let field = |at: usize, len: usize| {
        header[at..at + len].iter().rev().fold(0u64, |value, &byte| value << 8 | u64::from(byte))
    };
    let end = field(0x28, 8).saturating_add(field(0x3a, 2) * field(0x3c, 2));
    if end > length {
        return Err(rejected(format!("is truncated: {length} of {end} bytes; copy it again")));
    }
    Ok(())
}

/// Copies a table of any length into this release's form, if it is usable.
///
/// # Safety
///
/// `table` is null or starts with its own size, and its texts are static.
pub(super) unsafe fn read_table(table: *const Table) -> Result<Table> {
    if table.is_null() {
        return Err(rejected("returned no function table"));
    }
    // SAFETY: the caller's promise; zeros are null pointers and absent functions.
    let table = unsafe { abi::read_prefixed(table) };
    if table.size < std::mem::offset_of!(Table, name) as u64 {
        return Err(rejected("must set `size` to sizeof(crossgemm_backend)"));
    }
    if table.abi_version != abi::VERSION {
        return Err(rejected(format!(
            "has ABI version {}, but this crossgemm loads version {}; rebuild it with this \
             release's header",
            table.abi_version,
            abi::VERSION
        )));
    }
    if table.device_count.is_none() || table.open.is_none() || table.gemm.is_none() {
        return Err(rejected(format!(
            "has a table of {} bytes that lacks `device_count`, `open` or `gemm`",
            table.size
        )));
    }
    if (table.problem_size as usize) < abi::MIN_PROBLEM_SIZE {
        return Err(rejected("must set `problem_size` to sizeof(crossgemm_problem)"));
    }
    // SAFETY: the caller's promise.
    let name = unsafe { table.name.get() };
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-' || c == '_';
    if name.is_empty() || name == "auto" || !name.chars().all(allowed) {
        return Err(rejected(format!(
            "has the name `{name}`; use lower-case letters, digits, `-` and `_`, and not `auto`"
        )));
    }
    Ok(table)
}
