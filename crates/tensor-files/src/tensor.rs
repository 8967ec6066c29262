//! An array in a file.

use std::ffi::OsStr;
use std::fmt;
use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crossgemm_api::strided::{self, Strides};
use crossgemm_api::{DType, Error, Layout, Result};
use crossgemm_broadcast::Strided;
use memmap2::{Mmap, MmapOptions};

use crate::convert::holds;
use crate::header::{Header, unreadable};
use crate::unfinished::identity;
use crate::{Buffer, Stored, gather};

/// An array in an open `.npy` or safetensors file. It prints as the operand that named it.
#[derive(Debug)]
pub struct Tensor {
    operand: PathBuf,
    file: File,
    header: Header,
}

/// Splits `FILE:NAME` at the last colon that has a file before it. Both parts may hold colons.
pub(crate) fn split(operand: &Path, is_file: impl Fn(&Path) -> bool) -> (&Path, Option<&str>) {
    let bytes = operand.as_os_str().as_bytes();
    let colons = (0..bytes.len()).rev().filter(|&at| bytes[at] == b':');
    let mut parts = colons.filter_map(|at| {
        let name = str::from_utf8(&bytes[at + 1..]).ok()?;
        Some((Path::new(OsStr::from_bytes(&bytes[..at])), Some(name).filter(|n| !n.is_empty())))
    });
    let whole = (operand, None);
    if is_file(operand) { whole } else { parts.find(|(path, _)| is_file(path)).unwrap_or(whole) }
}

/// Puts the name of the file in front of an error that is worded to follow it.
pub(crate) fn about(path: &Path) -> impl Fn(Error) -> Error {
    move |error| Error::new(error.kind(), format!("{} {error}", path.display()))
}

impl Tensor {
    /// Opens `x.npy`, `x.safetensors:name`, or `x.safetensors` if it holds one tensor. Only the
    /// header is read.
    pub fn open(operand: impl AsRef<Path>) -> Result<Self> {
        let operand = operand.as_ref();
        let (path, name) = split(operand, Path::exists);
        let open = || {
            // Opening a pipe would wait for its writer.
            match path.metadata().map_err(unreadable)? {
                kind if kind.is_dir() => return Err(Error::invalid("is a folder")),
                kind if kind.is_file() => {}
                _ => return Err(Error::invalid("is not a regular file; save it to one first")),
            }
            let file = File::open(path).map_err(unreadable)?;
            let header = Header::read(&file, path, name)?;
            Ok(Self { operand: operand.to_owned(), file, header })
        };
        open().map_err(about(path))
    }

    /// The type of its elements.
    pub fn stored(&self) -> Stored {
        self.header.stored
    }

    /// Its shape, and its strides in the file: dense, in C or Fortran order.
    pub fn axes(&self) -> &Strided {
        &self.header.axes
    }

    /// The number of its elements.
    pub fn count(&self) -> usize {
        self.axes().count().expect("the header was checked")
    }

    pub(crate) fn is_in(&self, path: &Path) -> bool {
        self.file.metadata().is_ok_and(|own| identity(path).ok() == Some((own.dev(), own.ino())))
    }

    /// Whether converting it to the float type `dtype` would keep every value. Unless the types
    /// alone tell, this reads up to the first value that would change.
    pub fn fits(&self, dtype: DType) -> Result<bool> {
        const STEP: usize = 1 << 16;
        if self.stored().fits(dtype) {
            return Ok(true);
        }
        for first in (0..self.count()).step_by(STEP) {
            let part = Layout::row_major(1, STEP.min(self.count() - first));
            if !holds(dtype, bytemuck::cast_slice(&self.read(first, part, DType::F64)?.0))? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Refuses [`Stored::Untyped`] elements unless `dtype`, the type asked for, holds bf16 values.
    pub fn check_typed(&self, dtype: Option<DType>) -> Result<()> {
        match (self.stored(), dtype) {
            (Stored::Untyped, Some(DType::BF16 | DType::F32 | DType::F64)) => Ok(()),
            (Stored::Untyped, _) => Err(Error::invalid(format!(
                "{self} holds untyped 2-byte elements (V2), as NumPy saves bf16; pass --dtype \
                 bf16 if that is what they are"
            ))),
            _ => Ok(()),
        }
    }

    /// Maps a range of the elements, or gives `None` if they cannot be used as `dtype` where they
    /// are: because of their type, byte order or alignment, or the file system.
    ///
    /// # Safety
    ///
    /// Nothing may change or shorten the file while the mapping lasts.
    pub unsafe fn map(&self, elements: Range<usize>, dtype: DType) -> Option<Mmap> {
        let Header { stored, big_endian, start, .. } = self.header;
        let size = stored.size();
        let usable = stored.dtype() == Some(dtype) && !big_endian && start % size as u64 == 0;
        if !usable || elements.is_empty() || elements.end > self.count() {
            return None;
        }
        let mut options = MmapOptions::new();
        options.offset(start + (elements.start * size) as u64).len(elements.len() * size);
        // SAFETY: the caller's promise.
        unsafe { options.map(&self.file) }.ok()
    }

    /// Reads the matrices of `layout` whose first element is at `offset`, converted to `dtype`.
    ///
    /// Only the result stays in memory. It comes with its layout, which is dense in the file's
    /// order of axes and keeps any stride of 0.
    pub fn read(&self, offset: usize, layout: Layout, dtype: DType) -> Result<(Buffer, Layout)> {
        let (Strides { shape, from, to }, dense) = Strides::compacting(layout);
        let bytes = shape.iter().fold(dtype.size(), |bytes, &len| bytes.saturating_mul(len));
        let mut buffer =
            Buffer::zeroed(bytes).map_err(|it| it.context(format!("{self} as {dtype}")))?;
        let [from, to] = [from, to].map(|strides| strided::layout(shape, strides));
        self.read_into(offset, from, dtype, &mut buffer, to)?;
        Ok((buffer, dense))
    }

    /// Reads the elements `from`, of which the first is at `offset`, converts them to `dtype`, and
    /// puts them at `to` in `target`. The shapes must be equal, and no stride negative.
    pub fn read_into(
        &self,
        offset: usize,
        from: Layout,
        dtype: DType,
        target: &mut [u8],
        to: Layout,
    ) -> Result<()> {
        let within = |axes: Layout, offset: usize, count: usize| {
            let end = axes.span().filter(|span| span.start == 0).map(|span| span.end as usize);
            end.and_then(|end| end.checked_add(offset)).is_some_and(|end| end <= count)
        };
        if from.is_empty() && to.is_empty() {
            return Ok(());
        }
        let fits = within(from, offset, self.count()) && within(to, 0, target.len() / dtype.size());
        if strided::axes(from).0 != strided::axes(to).0 || !fits {
            return Err(Error::invalid(format!("{self} has no block {from:?} at {offset}")));
        }
        gather::copy(&self.file, &self.header, offset, Strides::between(from, to), dtype, target)
            .map_err(about(&self.operand))
    }
}

impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.operand.display().fmt(f)
    }
}
