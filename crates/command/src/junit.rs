//! The file of `conform --junit`, which never shows an earlier run's success.

use std::cell::Cell;
use std::fs::File;
use std::io::Read;
use std::iter::once;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use crossgemm_conformance::{junit_document, junit_error};

/// It is written in place, as `cp` would, so it keeps its owner and may be a pipe.
pub struct JunitFile {
    path: PathBuf,
    has_results: Cell<bool>,
}

impl JunitFile {
    /// Reports a run that did not finish, which is what a crash or a kill leaves. A path that
    /// cannot be written shows now, before the long run that it would tell of.
    pub fn begin(path: &Path) -> Result<Self> {
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
        let folder = folder.unwrap_or(Path::new("."));
        let (name, place) = (path.display(), folder.display());
        ensure!(folder.is_dir(), "cannot write the JUnit file: there is no folder {place}");
        ensure!(
            !first_bytes(path).contains(&0),
            "--junit {name} holds binary data, which would be lost; write to a new file"
        );
        let junit = Self { path: path.into(), has_results: false.into() };
        // A pipe or a terminal takes one document only.
        if path.metadata().ok().is_none_or(|file| file.is_file() || file.is_dir()) {
            junit.write_error("the run did not finish")?;
        }
        Ok(junit)
    }

    /// Reports the results.
    pub fn write(&self, suites: impl Iterator<Item = String>) -> Result<()> {
        self.put(suites).inspect(|()| self.has_results.set(true))
    }

    /// Reports the error that ended the run, unless there are results.
    pub fn fail(&self, error: &anyhow::Error) {
        if !self.has_results.get() {
            let _ = self.write_error(&format!("{error:#}"));
        }
    }

    /// Reports a command line that cannot be parsed. Its words may mean something else, so only an
    /// earlier report is replaced.
    pub fn fail_usage(error: &clap::Error) {
        let words: Vec<_> = std::env::args_os().collect();
        let paths = words.windows(2).filter_map(|pair| match pair[1].as_bytes() {
            _ if pair[0] == "--junit" => Some(&*pair[1]),
            word => word.strip_prefix(b"--junit=").map(OsStrExt::from_bytes),
        });
        for path in paths.map(PathBuf::from).filter(|_| error.use_stderr()) {
            if String::from_utf8_lossy(&first_bytes(&path)).contains("<testsuite") {
                let junit = Self { path, has_results: false.into() };
                let _ = junit.write_error(error.to_string().trim_end());
            }
        }
    }

    fn write_error(&self, message: &str) -> Result<()> {
        self.put(once(junit_error("conform", message)))
    }

    fn put(&self, suites: impl Iterator<Item = String>) -> Result<()> {
        std::fs::write(&self.path, junit_document(suites))
            .with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// The start of a regular file, if there is one.
fn first_bytes(path: &Path) -> Vec<u8> {
    let mut bytes = Vec::new();
    if path.is_file() {
        let _ = File::open(path).and_then(|file| file.take(256).read_to_end(&mut bytes));
    }
    bytes
}
