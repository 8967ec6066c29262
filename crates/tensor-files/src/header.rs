//! What the formats have in common.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crossgemm_api::{Error, Result};
use crossgemm_broadcast::Strided;

use crate::{Bytes, Stored, gguf, npy, npz, pipe, safetensors};

/// The most axes of an array, as in NumPy.
const MAX_AXES: usize = 64;

pub(crate) enum Format {
    Npy,
    Npz,
    Safetensors,
    Gguf,
}

impl Format {
    /// The first bytes that tell a format.
    pub const PREFIX: u64 = 64;

    /// Tells a file's format from its content, and its length.
    pub fn of(file: &File) -> Result<(Self, u64)> {
        let len = file.metadata().map_err(unreadable)?.len();
        Ok((Self::starting(&read_bytes(file, 0, len.min(Self::PREFIX), len)?)?, len))
    }

    pub fn starting(first: &[u8]) -> Result<Self> {
        match first {
            _ if first.starts_with(npy::MAGIC) => Ok(Self::Npy),
            _ if first.starts_with(gguf::MAGIC) => Ok(Self::Gguf),
            _ if npz::MAGICS.iter().any(|magic| first.starts_with(magic)) => Ok(Self::Npz),
            _ if safetensors::recognises(first) => Ok(Self::Safetensors),
            _ => Err(Error::invalid(foreign(first))),
        }
    }
}

/// Where one array is in a file, and in what form.
#[derive(Clone, Debug)]
pub(crate) struct Header {
    pub stored: Stored,
    pub big_endian: bool,
    pub axes: Strided,
    /// The position of the first element, in bytes.
    pub start: u64,
    /// The only bits of each integer's magnitude that are read, if not all are.
    pub bits: Option<Range<u32>>,
}

impl Header {
    /// The position after the last element.
    pub fn end(&self) -> u64 {
        let bytes = self.axes.count().unwrap_or(usize::MAX).saturating_mul(self.stored.size());
        self.start.saturating_add(bytes as u64)
    }
}

/// Opens a regular file, or the copy of a pipe. Errors here are worded to follow its name.
pub(crate) fn open_file(path: &Path) -> Result<File> {
    if let Some(copy) = pipe::copy(path) {
        return copy.map_err(unreadable);
    }
    // Opening a pipe would wait for its writer.
    match path.metadata().map_err(unreadable)? {
        kind if kind.is_dir() => Err(Error::invalid("is a folder")),
        kind if kind.is_file() => File::open(path).map_err(unreadable),
        _ => Err(Error::invalid("is not a regular file; save it to one first")),
    }
}

fn foreign(first: &[u8]) -> String {
    let hint = match first {
        [] => return "is empty".into(),
        _ if npy::MAGIC.starts_with(first) => return "is truncated within its header".into(),
        [0x1f, 0x8b, ..] => "; it is compressed with gzip: unpack it",
        _ if first.starts_with(b"version https://git-lfs") => {
            "; it is a Git LFS pointer: run `git lfs pull`"
        }
        _ => "",
    };
    format!("is not a .npy, .npz, safetensors or GGUF file{hint}")
}

pub(crate) fn unreadable(error: std::io::Error) -> Error {
    Error::invalid(format!("cannot be read: {error}"))
}

pub(crate) fn absurd() -> Error {
    Error::invalid("has a header that claims a shape too large for any file")
}

/// Refuses a header that has more than `limit` of something.
pub(crate) fn check_limit(count: usize, limit: usize, what: &str) -> Result<()> {
    if count <= limit {
        return Ok(());
    }
    Err(Error::invalid(format!("has a header beyond the limit of {limit} {what}")))
}

pub(crate) fn check_axes(count: usize) -> Result<()> {
    check_limit(count, MAX_AXES, "axes")
}

pub(crate) fn check_length(claimed: u64, len: u64) -> Result<()> {
    if claimed <= len {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "is truncated: its header claims {} ({claimed} bytes), but the file has {len} bytes",
        Bytes(claimed)
    )))
}

/// `count` bytes at `start` of a file that has `len`.
pub(crate) fn read_bytes(file: &File, start: u64, count: u64, len: u64) -> Result<Vec<u8>> {
    check_length(start.saturating_add(count), len)?;
    let mut bytes = vec![0; count as usize];
    file.read_exact_at(&mut bytes, start).map_err(unreadable)?;
    Ok(bytes)
}
