//! Standard input and other pipes.
//!
//! A pipe may carry `.npy` arrays one after another, and each operand that names it takes the next.
//! Any other format is copied whole, and serves all of them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crossgemm_api::{Error, Result};

use crate::header::{Format, Header, check_length, unreadable};
use crate::npy;
use crate::spool::Spool;

enum Pipe {
    /// It stays open, or its writer would be stopped after the first array.
    Arrays {
        input: File,
        taken: usize,
    },
    Copied(File),
}

/// The pipes that have been read from, by device and inode.
fn pipes() -> MutexGuard<'static, BTreeMap<(u64, u64), Pipe>> {
    static PIPES: Mutex<BTreeMap<(u64, u64), Pipe>> = Mutex::new(BTreeMap::new());
    PIPES.lock().unwrap_or_else(PoisonError::into_inner)
}

fn is_standard_input(path: &Path) -> bool {
    path == "-" || (path == "/dev/stdin" && !path.is_file())
}

/// Whether `path` is `-`, for standard input, or a pipe.
pub(crate) fn is_pipe(path: &Path) -> bool {
    is_standard_input(path) || path.metadata().is_ok_and(|it| it.file_type().is_fifo())
}

fn open(path: &Path) -> io::Result<File> {
    match is_standard_input(path) {
        true => io::stdin().as_fd().try_clone_to_owned().map(File::from),
        false => File::open(path),
    }
}

fn identity(path: &Path) -> io::Result<(u64, u64)> {
    let metadata = if is_standard_input(path) { open(path)?.metadata() } else { path.metadata() };
    metadata.map(|it| (it.dev(), it.ino()))
}

/// The next array of a pipe. `None` stands for another format, which [`copy`] then has.
pub(crate) fn next_array(path: &Path) -> Result<Option<(File, Header)>> {
    let (key, mut pipes) = (identity(path).map_err(unreadable)?, pipes());
    let (input, taken) = match pipes.get(&key) {
        Some(Pipe::Copied(_)) => return Ok(None),
        Some(Pipe::Arrays { input, taken }) => (input.try_clone(), *taken),
        None => (open(path), 0),
    };
    let input = input.map_err(unreadable)?;
    if input.is_terminal() {
        return Err(Error::invalid("is a terminal; pipe an array into it, or name a file"));
    }
    let mut first = Vec::new();
    (&input).take(npy::MAGIC.len() as u64).read_to_end(&mut first).map_err(unreadable)?;
    if first == npy::MAGIC {
        let mut rest = first.as_slice().chain(&input);
        let header = npy::read(&mut rest, u64::MAX)?;
        let bytes = header.end() - header.start;
        let (file, len) = Spool::with_room(bytes)?.fill(rest.take(bytes), unreadable)?;
        check_length(header.end(), header.start + len)?;
        pipes.insert(key, Pipe::Arrays { input, taken: taken + 1 });
        return Ok(Some((file, Header { start: 0, ..header })));
    }
    if taken > 0 {
        let message = format!("has no .npy array after its first {taken}; each operand takes one");
        return Err(Error::invalid(message));
    }
    (&input).take(Format::PREFIX).read_to_end(&mut first).map_err(unreadable)?;
    Format::starting(&first)?;
    let (file, _) = Spool::with_room(0)?.fill(first.as_slice().chain(&input), unreadable)?;
    pipes.insert(key, Pipe::Copied(file));
    Ok(None)
}

/// All that a pipe carried, if [`next_array`] has copied it.
pub(crate) fn copy(path: &Path) -> Option<io::Result<File>> {
    match pipes().get(&identity(path).ok().filter(|_| is_pipe(path))?)? {
        Pipe::Copied(file) => Some(file.try_clone().and_then(|mut it| it.rewind().map(|()| it))),
        Pipe::Arrays { .. } => None,
    }
}
