//! Writing an output that gets its name only when it is complete.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crossgemm_api::strided::{self, Strides};
use crossgemm_api::{Error, Layout, Result};
use crossgemm_broadcast::Strided;
use rustix::fs::FlockOperation;
use serde::{Deserialize, Serialize};

use crate::destination::{DEFAULT_NAME, Destination, allocate, has_extension, split, unwritable};
use crate::tensor::about;
use crate::unfinished::{Unfinished, identity, remove_if_stopped};
use crate::{Bytes, Stored, Tensor, npy, npz, safetensors};

/// An output file in the making, dense and in C order, beside the place where it belongs.
///
/// Dropping it removes it, and leaves any earlier file of its name as it was. So does a signal that
/// ends the process, for which it may install handlers.
#[derive(Debug)]
pub struct Draft {
    unfinished: Unfinished,
    destination: Destination,
    writer: Writer,
    /// The array's name in a `.npz`. It is drafted as a `.npy`, since zip needs its checksum.
    member: Option<String>,
}

/// What another process needs to join a [`Draft`].
#[derive(Debug, Deserialize, Serialize)]
pub struct Address {
    path: Vec<u8>,
    /// The device and inode of a draft without a name, whose path means another file, or none, on
    /// another machine or in another container.
    identity: Option<(u64, u64)>,
    extent: Extent,
}

/// Where the elements are in the file, in bytes.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
struct Extent {
    start: u64,
    element: usize,
    bytes: usize,
}

/// Writes elements of a [`Draft`]. Writers in several processes may fill separate regions.
#[derive(Debug)]
pub struct Writer {
    /// What errors call the file.
    name: PathBuf,
    file: File,
    extent: Extent,
}

impl Draft {
    /// Starts `x.npy`, `x.npz[:name]` or `x.safetensors[:name]`, and reserves its disk space. It may
    /// replace one of the `inputs`, but no other tensor.
    pub fn create(
        operand: impl AsRef<Path>,
        dtype: impl Into<Stored>,
        shape: &[usize],
        inputs: &[&Tensor],
    ) -> Result<Self> {
        let (path, name) = split(operand.as_ref());
        Self::start(path, name, dtype.into(), shape, inputs).map_err(about(path))
    }

    fn start(
        path: &Path,
        name: Option<&str>,
        dtype: Stored,
        shape: &[usize],
        inputs: &[&Tensor],
    ) -> Result<Self> {
        let bytes = Strided::row_major(shape).count().and_then(|n| n.checked_mul(dtype.size()));
        let bytes = bytes.ok_or_else(|| Error::invalid("would be too large for any disk"))?;
        let member = has_extension(path, "npz").then(|| name.unwrap_or(DEFAULT_NAME).to_owned());
        let header = if has_extension(path, "safetensors") {
            safetensors::header(name.unwrap_or(DEFAULT_NAME), dtype, shape, bytes)?
        } else if member.is_some() {
            npy::header(dtype, shape)?
        } else if !has_extension(path, "npy") {
            return Err(Error::invalid("must end in .npy, .npz or .safetensors"));
        } else if name.is_some() {
            return Err(Error::invalid("is a .npy file, whose one array has no name"));
        } else {
            npy::header(dtype, shape)?
        };

        let destination = Destination::claim(path, name, inputs)?;
        let unfinished = destination.start()?;
        let file = unfinished.file.try_clone().map_err(unwritable)?;
        let extent = Extent { start: header.len() as u64, element: dtype.size(), bytes };
        reserve(&file, extent.start.saturating_add(bytes as u64))?;
        file.write_all_at(&header, 0).map_err(unwritable)?;
        let writer = Writer { name: path.to_owned(), file, extent };
        Ok(Self { unfinished, destination, writer, member })
    }

    /// For [`Writer::join`] in other processes. It may hold only on this machine, until
    /// [`Draft::publish`] is called.
    pub fn address(&self) -> Address {
        let path = self.unfinished.path().into_os_string().into_vec();
        Address { path, identity: self.unfinished.unnamed(), extent: self.writer.extent }
    }

    /// Lets other machines see the draft, under a temporary name, which SIGKILL would leave behind.
    pub fn publish(&mut self) -> Result<()> {
        self.unfinished.name().map_err(unwritable).map_err(about(&self.writer.name))?;
        self.writer.sync()
    }

    /// This process's writer.
    pub fn writer(&self) -> &Writer {
        &self.writer
    }

    /// Gives the file its name. Every other writer must have called [`Writer::sync`].
    pub fn commit(self) -> Result<()> {
        self.writer.sync()?;
        let finish = || {
            let Some(name) = &self.member else { return self.destination.fill(self.unfinished) };
            let archive = self.destination.start()?;
            npz::write(&archive.file, name, &self.unfinished.file).map_err(unwritable)?;
            drop(self.unfinished);
            self.destination.fill(archive)
        };
        finish().map_err(about(&self.writer.name))
    }
}

/// The bytes that are free on the disk of `file`, or any number if it does not tell.
pub(crate) fn free_space(file: &File) -> u64 {
    let disk = rustix::fs::fstatvfs(file).ok().filter(|disk| disk.f_blocks > 0);
    disk.map_or(u64::MAX, |disk| disk.f_bfree.saturating_mul(disk.f_frsize))
}

fn reserve(file: &File, len: u64) -> Result<()> {
    // Asking for more than there is would fill the disk for everyone before it failed.
    let free = free_space(file);
    if len > free {
        let (len, free) = (Bytes(len), Bytes(free));
        return Err(Error::invalid(format!("needs {len}, but its disk has {free} of free space")));
    }
    allocate(file, len).and_then(|()| file.set_len(len)).map_err(unwritable)
}

impl Writer {
    /// Opens the draft of another process. Errors of later writes call it `name`.
    pub fn join(address: &Address, name: &Path) -> Result<Self> {
        let path = Path::new(OsStr::from_bytes(&address.path));
        let join = || {
            match address.identity {
                // If the draft's own process is killed, this one can clear up.
                None => remove_if_stopped(path),
                unnamed if unnamed == identity(path).ok() => {}
                _ => return Err(Error::invalid("is not the draft")),
            }
            let file = File::options().read(true).write(true).open(path).map_err(unwritable)?;
            // Without a lock, Linux's NFS client widens a write to whole pages, and so undoes what
            // another machine wrote beside it. File systems that refuse locks do not do that.
            let _ = rustix::fs::fcntl_lock(&file, FlockOperation::NonBlockingLockShared);
            Ok(Self { name: name.to_owned(), file, extent: address.extent })
        };
        join().map_err(about(path))
    }

    /// Writes `bytes` as the elements from `offset` on.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let Extent { start, element, bytes: len } = self.extent;
        let position = offset.saturating_mul(element);
        let written = if position.saturating_add(bytes.len()) <= len {
            self.file.write_all_at(bytes, start + position as u64).map_err(unwritable)
        } else {
            Err(Error::invalid(format!("has no room for {} bytes at {offset}", bytes.len())))
        };
        written.map_err(about(&self.name))
    }

    /// Writes `dense`, in C order, as the matrices of `layout` whose first element is at `offset`.
    pub fn write_block(&self, offset: usize, layout: Layout, dense: &[u8]) -> Result<()> {
        let ((shape, to), size) = (strided::axes(layout), self.extent.element);
        let strides = Strides { shape, from: strided::dense(shape), to };
        strides.runs(strides.all()).try_for_each(|(from, to, len)| {
            let run = &dense[from as usize * size..][..len * size];
            self.write_at(offset.wrapping_add_signed(to), run)
        })
    }

    /// Lets the disk start on what was written so far, which shortens [`Writer::sync`].
    pub fn start_sync(&self) {
        #[cfg(target_os = "linux")]
        // SAFETY: the call touches no memory. A failure shows again in `sync`.
        unsafe {
            let file = std::os::fd::AsRawFd::as_raw_fd(&self.file);
            libc::sync_file_range(file, 0, 0, libc::SYNC_FILE_RANGE_WRITE);
        }
    }

    /// Waits until what was written is on the disk. Network file systems report failures only now.
    pub fn sync(&self) -> Result<()> {
        self.file.sync_data().map_err(unwritable).map_err(about(&self.name))
    }
}
