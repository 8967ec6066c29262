//! A file that vanishes unless it is finished, however its process ends.
//!
//! Where the file system allows, it has no name (`O_TMPFILE`), so that even SIGKILL leaves nothing.
//! Otherwise it has a temporary one, which a handler removes when a signal ends the process.

use std::ffi::{CString, c_char, c_int};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicPtr, Ordering};

use rustix::fs::{AtFlags, CWD};
use tempfile::{NamedTempFile, TempPath};

/// The name to remove if the process is stopped. It is never freed.
static PARTIAL: AtomicPtr<c_char> = AtomicPtr::new(std::ptr::null_mut());

#[derive(Debug)]
pub(crate) struct Unfinished {
    pub file: File,
    folder: PathBuf,
    name: Option<TempPath>,
}

impl Unfinished {
    pub fn create(folder: &Path, mode: u32) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).mode(mode);
        #[cfg(target_os = "linux")]
        if let Ok(file) = options.clone().custom_flags(libc::O_TMPFILE).open(folder) {
            let new = Self { file, folder: folder.into(), name: None };
            // Without its entry in /proc, it could never be given a name.
            if identity(&new.path()).is_ok_and(|it| Some(it) == new.unnamed()) {
                return Ok(new);
            }
        }
        let (file, name) = named(folder, |path| options.create_new(true).open(path))?.into_parts();
        Ok(Self { file, folder: folder.into(), name: Some(name) })
    }

    /// Where other processes find it. Until it has a name, they must be on this machine.
    pub fn path(&self) -> PathBuf {
        match &self.name {
            Some(name) => name.to_path_buf(),
            None => format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd()).into(),
        }
    }

    /// Its [`identity`], for as long as it has no name.
    pub fn unnamed(&self) -> Option<(u64, u64)> {
        let file = self.file.metadata().ok().filter(|_| self.name.is_none())?;
        Some((file.dev(), file.ino()))
    }

    /// Gives it a temporary name, if it has none.
    pub fn name(&mut self) -> io::Result<()> {
        if self.name.is_none() {
            self.name = Some(named(&self.folder, |path| self.link(path))?.into_temp_path());
        }
        Ok(())
    }

    fn link(&self, path: &Path) -> io::Result<()> {
        Ok(rustix::fs::linkat(CWD, self.path(), CWD, path, AtFlags::SYMLINK_FOLLOW)?)
    }

    /// Puts it at `path` in one step.
    pub fn finish(mut self, path: &Path) -> io::Result<()> {
        // Only a rename replaces a file, and that needs a name for a moment.
        if self.name.is_none() && self.link(path).is_ok() {
            return Ok(());
        }
        self.name()?;
        self.name.map_or(Ok(()), |name| name.persist(path).map_err(|failure| failure.error))
    }
}

/// The device and inode of a file, which all its names share.
pub(crate) fn identity(path: &Path) -> io::Result<(u64, u64)> {
    path.metadata().map(|file| (file.dev(), file.ino()))
}

fn named<T>(
    folder: &Path,
    mut make: impl FnMut(&Path) -> io::Result<T>,
) -> io::Result<NamedTempFile<T>> {
    tempfile::Builder::new().prefix(".crossgemm-").suffix(".partial").make_in(folder, |path| {
        remove_if_stopped(path);
        make(path)
    })
}

/// Removes the temporary name of the latest draft, if it has one, ahead of a sudden exit. It may be
/// called in a signal handler.
pub fn remove_partial() {
    let path = PARTIAL.load(Ordering::Acquire);
    if !path.is_null() {
        // SAFETY: the path ends in a NUL and is never freed.
        unsafe { libc::unlink(path) };
    }
}

/// Removes `path` if a signal ends the process. Signals that are ignored or handled stay so.
pub(crate) fn remove_if_stopped(path: &Path) {
    use libc::{SIG_DFL, SIGCHLD, SIGCONT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH};
    use libc::{raise, sigaction, sighandler_t, signal};
    const NOT_FATAL: [c_int; 8] =
        [SIGCHLD, SIGCONT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH];
    /// Linux's last real-time signal.
    const LAST: c_int = 64;

    extern "C" fn stop(number: c_int) {
        remove_partial();
        // SAFETY: both calls are allowed in a handler.
        unsafe {
            signal(number, SIG_DFL);
            raise(number);
        }
    }
    let Ok(path) = CString::new(path.as_os_str().as_bytes()) else { return };
    PARTIAL.store(path.into_raw(), Ordering::Release);
    for number in (1..=LAST).filter(|number| !NOT_FATAL.contains(number)) {
        // SAFETY: `sigaction` is plain numbers, and the handler has the type that `signal` expects.
        unsafe {
            let mut old: sigaction = std::mem::zeroed();
            if sigaction(number, std::ptr::null(), &mut old) == 0 && old.sa_sigaction == SIG_DFL {
                signal(number, stop as *const () as sighandler_t);
            }
        }
    }
}
