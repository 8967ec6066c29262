//! `.npz` files: zip archives of `.npy` files.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek};

use crossgemm_api::{Error, Result};
use crossgemm_broadcast::Tuple;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::header::{Header, check_length, check_limit, unreadable};
use crate::spool::Spool;
use crate::table::{MAX_TENSORS, listing};
use crate::{Bytes, Stored, npy};

/// An archive starts with a member, or if it has none with the end of its directory.
pub(crate) const MAGICS: [&[u8]; 2] = [b"PK\x03\x04", b"PK\x05\x06"];

/// Deflate cannot shrink anything more: at best, 2 bits stand for 258 bytes.
const MAX_RATIO: u64 = 1032;

/// One array of a `.npy` or `.npz` file.
#[derive(Debug)]
pub struct Array {
    /// Empty in a `.npy` file.
    pub name: String,
    /// What it takes in the file.
    pub bytes: u64,
    /// Its type and shape, or why it cannot be read.
    pub form: Result<(Stored, Vec<usize>)>,
}

/// A member whose header has been read, but whose elements have not.
#[derive(Debug)]
pub(crate) struct Member {
    index: usize,
    /// The bytes of the `.npy` header, and of the elements.
    sizes: [u64; 2],
    is_deflated: bool,
}

pub(crate) struct Archive<'a> {
    zip: ZipArchive<BufReader<&'a File>>,
    len: u64,
    /// The index of each array, by its name without `.npy`.
    arrays: BTreeMap<String, usize>,
}

fn damaged(why: impl Display) -> Error {
    Error::invalid(format!("is a damaged or truncated zip archive: {why}"))
}

impl<'a> Archive<'a> {
    pub fn open(file: &'a File) -> Result<Self> {
        let mut zip = ZipArchive::new(BufReader::new(file)).map_err(damaged)?;
        check_limit(zip.len(), MAX_TENSORS, "members")?;
        if zip.has_overlapping_entries().map_err(damaged)? {
            return Err(damaged("its members overlap"));
        }
        let arrays = zip.file_names().enumerate().filter_map(|(index, name)| {
            // macOS adds a twin of each file, with its attributes.
            let name = name.ok().filter(|name| !name.starts_with("__MACOSX/"))?;
            Some((name.strip_suffix(".npy")?.to_owned(), index))
        });
        Ok(Self { arrays: arrays.collect(), len: file.metadata().map_err(unreadable)?.len(), zip })
    }

    /// A member of any kind other than the array `name`, if there is one.
    pub fn other_than(&self, name: &str) -> Option<String> {
        let mut all = self.zip.file_names_raw().map(String::from_utf8_lossy);
        all.find(|other| other.strip_suffix(".npy") != Some(name)).map(Into::into)
    }

    pub fn members(&self) -> usize {
        self.zip.len()
    }

    fn check_has_arrays(&self) -> Result<()> {
        match (self.arrays.len(), self.zip.len()) {
            (0, 0) => Err(Error::invalid("holds no arrays")),
            (0, _) => Err(Error::invalid(
                "is a zip archive but no .npz, since it holds no .npy file; if it is PyTorch's, \
                 save it as safetensors",
            )),
            _ => Ok(()),
        }
    }

    pub fn list(&mut self) -> Result<Vec<Array>> {
        self.check_has_arrays()?;
        let arrays = self.arrays.clone();
        let array = |(name, index)| {
            let bytes = self.zip.by_index_data(index).map_or(0, |it| it.compressed_size());
            let form = self.member(index).map(|(_, it)| (it.stored, it.axes.shape().into()));
            Array { name, bytes, form }
        };
        Ok(arrays.into_iter().map(array).collect())
    }

    /// The array `name`, or the only one. The header's start is in what [`Member::unpack`] gives.
    pub fn find(&mut self, name: Option<&str>) -> Result<(Member, Header)> {
        self.check_has_arrays()?;
        let get = |name: &str| self.arrays.get_key_value(name);
        let found = match name {
            Some(name) => get(name).or_else(|| get(name.strip_suffix(".npy")?)),
            None => self.arrays.first_key_value().filter(|_| self.arrays.len() == 1),
        };
        let Some((name, index)) = found.map(|(name, index)| (name.clone(), *index)) else {
            let all = self.listing(name.unwrap_or(""));
            return Err(Error::invalid(match name {
                Some(name) => format!("has no array `{name}`; it holds{all}"),
                None => {
                    format!("holds {} arrays; add `:NAME` to choose one of{all}", self.arrays.len())
                }
            }));
        };
        let about = |error: Error| {
            Error::new(error.kind(), format!("has `{}`, which {error}", name.escape_debug()))
        };
        let (member, header) = self.member(index).map_err(about)?;
        if member.is_deflated {
            Spool::with_room(member.sizes[1]).map_err(about)?;
        }
        Ok((member, header))
    }

    fn listing(&mut self, wanted: &str) -> String {
        let arrays = self.arrays.clone();
        listing(arrays.keys().map(String::as_str), wanted, |name| match self.member(arrays[name]) {
            Ok((_, it)) => format!("  {} {}", it.stored, Tuple(it.axes.shape())),
            Err(_) => String::new(),
        })
    }

    fn member(&mut self, index: usize) -> Result<(Member, Header)> {
        let entry = self.zip.by_index_data(index).map_err(damaged)?;
        let (packed, size) = (entry.compressed_size(), entry.size());
        let is_deflated = match entry.compression() {
            _ if entry.encrypted() => return Err(Error::unsupported("is encrypted")),
            CompressionMethod::Stored => false,
            CompressionMethod::Deflated => true,
            _ => return Err(Error::unsupported("is neither stored nor deflated; unpack it")),
        };
        if size > packed.saturating_mul(if is_deflated { MAX_RATIO } else { 1 }) {
            let size = Bytes(size);
            return Err(Error::invalid(format!(
                "claims {size}, more than {packed} bytes can hold"
            )));
        }
        let mut input = self.zip.by_index(index).map_err(damaged)?;
        let place = input.data_start().ok_or_else(|| damaged("a member has no start"))?;
        check_length(place.saturating_add(packed), self.len)?;
        let header = npy::read(&mut input, size)?;
        if header.end() < size {
            let extra = Bytes(size - header.end());
            return Err(Error::invalid(format!("has {extra} after the end of its array")));
        }
        let member = Member { index, sizes: [header.start, size - header.start], is_deflated };
        Ok((member, Header { start: if is_deflated { 0 } else { place + header.start }, ..header }))
    }
}

impl Member {
    /// Verifies the checksum, and gives a file with the elements: `archive` itself, or a copy.
    pub fn unpack(&self, archive: &File) -> Result<File> {
        let mut zip = ZipArchive::new(BufReader::new(archive)).map_err(damaged)?;
        let mut input = zip.by_index(self.index).map_err(damaged)?;
        let [header, elements] = self.sizes;
        io::copy(&mut (&mut input).take(header), &mut io::sink()).map_err(damaged)?;
        let (file, len) = match self.is_deflated {
            true => Spool::with_room(elements)?.fill(input, damaged)?,
            false => {
                let mut input = BufReader::with_capacity(1 << 18, input);
                let len = io::copy(&mut input, &mut io::sink()).map_err(damaged)?;
                (archive.try_clone().map_err(unreadable)?, len)
            }
        };
        check_length(header + elements, header + len).map(|()| file)
    }
}

/// Writes an archive whose one member is the `.npy` file `array`, stored as `numpy.savez` does.
pub(crate) fn write(archive: &File, name: &str, mut array: &File) -> io::Result<()> {
    let mut zip = ZipWriter::new(archive);
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
    zip.start_file(format!("{name}.npy"), options.large_file(true))?;
    array.rewind()?;
    io::copy(&mut BufReader::with_capacity(1 << 18, array), &mut zip)?;
    zip.finish()?.sync_data()
}
