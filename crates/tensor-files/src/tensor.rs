//! An array in a file.

use std::ffi::OsStr;
use std::fmt;
use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use crossgemm_api::strided::{self, Strides};
use crossgemm_api::{DType, Error, Layout, Result};
use crossgemm_broadcast::Strided;
use memmap2::{Mmap, MmapOptions};

use crate::convert::holds;
use crate::header::{Format, Header, open_file, unreadable};
use crate::npz::{Archive, Member};
use crate::unfinished::identity;
use crate::{Array, Buffer, Entry, Model, Stored, gather, npy, pipe, quantised, safetensors};

/// An array in an open `.npy`, `.npz`, safetensors or GGUF file. It prints as the operand that
/// named it.
#[derive(Clone, Debug)]
pub struct Tensor {
    operand: PathBuf,
    contents: Arc<Contents>,
    header: Header,
}

#[derive(Debug)]
struct Contents {
    file: File,
    /// A member of an archive is unpacked when its elements are first wanted.
    member: Option<(Member, OnceLock<Result<File>>)>,
}

/// What a path leads to.
enum Opened {
    Array(File, Header),
    Archive(File),
    /// Anything else, which is for [`Model::open`] to read or to refuse.
    Model,
}

fn open_path(path: &Path) -> Result<Opened> {
    if pipe::is_pipe(path)
        && let Some((file, header)) = pipe::next_array(path)?
    {
        return Ok(Opened::Array(file, header));
    }
    match open_file(path).and_then(|file| Format::of(&file).map(|format| (file, format))) {
        Ok((mut file, (Format::Npy, len))) => {
            npy::read(&mut file, len).map(|header| Opened::Array(file, header))
        }
        Ok((file, (Format::Npz, _))) => Ok(Opened::Archive(file)),
        _ => Ok(Opened::Model),
    }
}

/// The arrays of a `.npy` or `.npz` file, or `None` for any other path.
pub fn arrays(path: &Path) -> Result<Option<Vec<Array>>> {
    let list = |opened| match opened {
        Opened::Array(_, header) => {
            let form = Ok((header.stored, header.axes.shape().into()));
            Ok(Some(vec![Array { name: String::new(), bytes: header.end() - header.start, form }]))
        }
        Opened::Archive(file) => Archive::open(&file)?.list().map(Some),
        Opened::Model => Ok(None),
    };
    open_path(path).and_then(list).map_err(about(path))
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
    /// Opens `x.npy`, `x.npz:name`, or `MODEL:name` for anything that [`Model::open`] takes. The
    /// name may be left out if there is one tensor. Only headers are read, unless the file is a
    /// pipe, or `-` for standard input.
    pub fn open(operand: impl AsRef<Path>) -> Result<Self> {
        Self::open_as(operand.as_ref(), false)
    }

    /// [`Tensor::open`], for a caller that applies the scales. It does not refuse quantised codes.
    pub fn open_codes(operand: impl AsRef<Path>) -> Result<Self> {
        Self::open_as(operand.as_ref(), true)
    }

    /// A tensor of a model that is already open.
    pub fn of(model: &Model, name: &str) -> Result<Self> {
        let operand = format!("{}:{name}", model.path().display());
        Self::in_model(Path::new(&operand), model, Some(name), false)
    }

    fn open_as(operand: &Path, has_scales: bool) -> Result<Self> {
        let (path, name) = Self::split(operand);
        match (open_path(path).map_err(about(path))?, name) {
            (Opened::Array(file, header), None) => Ok(Self::new(operand, file, None, header)),
            (Opened::Array(..), Some(name)) => Err(about(path)(Error::invalid(format!(
                "is a .npy file, whose one array has no name; leave out `:{name}`"
            )))),
            (Opened::Archive(file), _) => {
                let found = Archive::open(&file).and_then(|mut archive| archive.find(name));
                let (member, header) = found.map_err(about(path))?;
                Ok(Self::new(operand, file, Some(member), header))
            }
            (Opened::Model, _) => Self::in_model(operand, &Model::open(path)?, name, has_scales),
        }
    }

    fn new(operand: &Path, file: File, member: Option<Member>, header: Header) -> Self {
        let contents = Contents { file, member: member.map(|it| (it, OnceLock::new())) };
        Self { operand: operand.to_owned(), contents: Arc::new(contents), header }
    }

    /// The file that has the elements.
    fn file(&self) -> Result<&File> {
        let Contents { file, member } = &*self.contents;
        let Some((member, unpacked)) = member else { return Ok(file) };
        unpacked.get_or_init(|| member.unpack(file)).as_ref().map_err(Error::clone)
    }

    fn in_model(
        operand: &Path,
        model: &Model,
        name: Option<&str>,
        has_scales: bool,
    ) -> Result<Self> {
        let refuse = |why: String| about(model.path())(Error::invalid(why));
        let name = match (name, model.names().next(), model.names().count()) {
            (_, None, _) => return Err(refuse("holds no tensors".into())),
            (Some(name), ..) | (None, Some(name), 1) => name,
            (None, _, count) => {
                let all = model.listing("");
                return Err(refuse(format!(
                    "holds {count} tensors; add `:NAME` to choose one of{all}"
                )));
            }
        };
        let (shard, Entry { dtype, shape, bytes }) = model.find(name)?;
        if !has_scales {
            quantised::refuse(name, dtype, &|other| model.has(other))
                .map_err(about(model.path()))?;
        }
        let stored = safetensors::stored(dtype).ok_or_else(|| {
            refuse(format!("holds `{name}` as {dtype}; save it as f16, bf16, f32, f64 or integers"))
        })?;
        let file = shard.open()?.0.try_clone().map_err(unreadable).map_err(about(&shard.path))?;
        let (axes, start) = (Strided::row_major(shape), bytes.start);
        let header = Header { stored, big_endian: false, axes, start, bits: None };
        Ok(Self::new(operand, file, None, header))
    }

    /// The path and the name in an operand `PATH:name`.
    pub fn split(operand: &Path) -> (&Path, Option<&str>) {
        split(operand, |path| path.exists() || pipe::is_pipe(path))
    }

    /// Whether an operand is in a pipe or standard input, which only one process can read.
    pub fn is_piped(operand: &Path) -> bool {
        pipe::is_pipe(Self::split(operand).0)
    }

    /// These `bits` of the magnitude of each of its integers, shifted down and with their signs.
    pub fn bits(&self, bits: Range<u32>) -> Self {
        Self { header: Header { bits: Some(bits), ..self.header.clone() }, ..self.clone() }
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
        let own = self.contents.file.metadata();
        own.is_ok_and(|own| identity(path).ok() == Some((own.dev(), own.ino())))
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
        let (size, alignment) = (stored.size(), stored.real().size());
        let usable = stored.dtype() == Some(dtype) && !big_endian && start % alignment as u64 == 0;
        if !usable
            || self.header.bits.is_some()
            || elements.is_empty()
            || elements.end > self.count()
        {
            return None;
        }
        let mut options = MmapOptions::new();
        options.offset(start + (elements.start * size) as u64).len(elements.len() * size);
        // SAFETY: the caller's promise.
        unsafe { options.map(self.file().ok()?) }.ok()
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
        let strides = Strides::between(from, to);
        self.file()
            .and_then(|file| gather::copy(file, &self.header, offset, strides, dtype, target))
            .map_err(about(&self.operand))
    }
}

impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.operand.display().fmt(f)
    }
}
