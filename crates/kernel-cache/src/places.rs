//! Where kernels and plugins are looked for.

use std::env;
use std::path::{Path, PathBuf};

/// Whether every user may write `path`, so that code found there cannot be trusted.
pub fn is_world_writable(path: &Path) -> bool {
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        path.metadata().is_ok_and(|metadata| metadata.mode() & 0o002 != 0)
    }
    #[cfg(not(unix))]
    {
        let _ = path;
        false
    }
}

/// `<exe>/../lib/crossgemm`, then the `lib/crossgemm` that the shared library which holds this
/// code lies in or beside, if that is another installation's.
pub fn installed_folders() -> Vec<PathBuf> {
    let exe = env::current_exe().ok();
    let beside_exe = exe.and_then(|exe| Some(exe.parent()?.parent()?.join("lib/crossgemm")));
    // The loader may have reached the library by a link or a relative path.
    let paths = own_file().into_iter().flat_map(|file| [Ok(file.clone()), file.canonicalize()]);
    let own = paths.flatten().find_map(|file| installation(&file));
    let mut folders: Vec<_> = beside_exe.into_iter().chain(own).collect();
    folders.dedup();
    folders
}

/// The `lib/crossgemm` that `file` lies in or beside.
fn installation(file: &Path) -> Option<PathBuf> {
    let folder = file.parent()?;
    let folder = if folder.ends_with("lib") { folder.join("crossgemm") } else { folder.to_owned() };
    (folder.is_absolute() && folder.ends_with("lib/crossgemm") && folder.is_dir()).then_some(folder)
}

/// The program or shared library that holds this code.
#[cfg(unix)]
pub fn own_file() -> Option<PathBuf> {
    use std::os::unix::ffi::OsStrExt;
    // SAFETY: `Dl_info` is plain pointers; on success its name is a string of the dynamic linker
    // that lasts while this code is loaded.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr(own_file as *const _, &mut info) != 0 && !info.dli_fname.is_null();
        let name = found.then(|| std::ffi::CStr::from_ptr(info.dli_fname).to_bytes())?;
        Some(std::ffi::OsStr::from_bytes(name).into())
    }
}

/// The program or shared library that holds this code.
#[cfg(not(unix))]
pub fn own_file() -> Option<PathBuf> {
    None
}

pub(crate) fn bundles() -> Vec<PathBuf> {
    let listed = env::var_os("CROSSGEMM_KERNEL_PATH").unwrap_or_default();
    let installed = installed_folders().into_iter().map(|folder| folder.join("kernels"));
    let all = env::split_paths(&listed).chain(installed);
    all.filter(|folder| !folder.as_os_str().is_empty() && !is_world_writable(folder)).collect()
}

pub(crate) fn cache_folder() -> Option<PathBuf> {
    let setting = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    // A relative one would bring in code from the working directory.
    let absolute = |name| setting(name).filter(|path| path.is_absolute());
    let user = || absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")));
    setting("CROSSGEMM_CACHE_DIR").or_else(|| Some(user()?.join("crossgemm")))
}
