//! The header of a GGUF file: metadata, then a table of tensors.
//!
//! Nothing is allocated for a count or a length that the file merely claims.

use std::io::{Read, Seek};

use crossgemm_api::{Error, Result};
use serde_json::{Map, Value};

use crate::header::{absurd, check_axes, check_length, check_limit, unreadable};
use crate::table::{Entry, MAX_NAME, MAX_TENSORS, Table, stored_bytes};

pub(crate) const MAGIC: &[u8] = b"GGUF";

/// The largest vocabularies take some 15 MB.
const MAX_HEADER: usize = 100_000_000;
/// The largest vocabularies make about a million values.
const MAX_VALUES: usize = 1 << 22;
/// Real files have no array within an array.
const MAX_NESTING: usize = 8;

/// ggml's types: the number, the name, and the elements and bytes of a block.
#[rustfmt::skip]
pub(crate) const TYPES: &[(u32, &str, usize, usize)] = &[
    (0, "F32", 1, 4), (1, "F16", 1, 2), (2, "Q4_0", 32, 18), (3, "Q4_1", 32, 20),
    (6, "Q5_0", 32, 22), (7, "Q5_1", 32, 24), (8, "Q8_0", 32, 34), (9, "Q8_1", 32, 36),
    (10, "Q2_K", 256, 84), (11, "Q3_K", 256, 110), (12, "Q4_K", 256, 144), (13, "Q5_K", 256, 176),
    (14, "Q6_K", 256, 210), (15, "Q8_K", 256, 292), (16, "IQ2_XXS", 256, 66), (17, "IQ2_XS", 256, 74),
    (18, "IQ3_XXS", 256, 98), (19, "IQ1_S", 256, 50), (20, "IQ4_NL", 32, 18), (21, "IQ3_S", 256, 110),
    (22, "IQ2_S", 256, 82), (23, "IQ4_XS", 256, 136), (24, "I8", 1, 1), (25, "I16", 1, 2),
    (26, "I32", 1, 4), (27, "I64", 1, 8), (28, "F64", 1, 8), (29, "IQ1_M", 256, 56),
    (30, "BF16", 1, 2), (34, "TQ1_0", 256, 54), (35, "TQ2_0", 256, 66), (39, "MXFP4", 32, 17),
    (40, "NVFP4", 64, 36), (41, "Q1_0", 128, 18),
];

/// The numbers of the types of metadata that the table of tensors depends on.
const U32: u32 = 4;
const STRING: u32 = 8;
const ARRAY: u32 = 9;
/// The bytes of each type of metadata; 0 for strings and arrays.
const VALUE_BYTES: [u64; 13] = [1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8];

struct Parser<R> {
    input: R,
    position: u64,
    len: u64,
}

impl<R: Read + Seek> Parser<R> {
    fn advance(&mut self, bytes: u64) -> Result<()> {
        self.position = self.position.saturating_add(bytes);
        check_length(self.position, self.len)?;
        check_limit(self.position as usize, MAX_HEADER, "bytes")
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.advance(bytes.len() as u64)?;
        self.input.read_exact(bytes).map_err(unreadable)
    }

    fn number<T: bytemuck::Pod>(&mut self) -> Result<T> {
        let mut number = T::zeroed();
        self.fill(bytemuck::bytes_of_mut(&mut number)).map(|()| number)
    }

    fn skip(&mut self, bytes: u64) -> Result<()> {
        self.advance(bytes)?;
        self.input.seek_relative(bytes as i64).map_err(unreadable)
    }

    /// Reads up to the metadata, and gives the numbers of tensors and of items of metadata.
    fn start(&mut self) -> Result<(u64, u64)> {
        self.skip(MAGIC.len() as u64)?;
        match self.number::<u32>()? {
            2 | 3 => {}
            version if version.swap_bytes() <= 3 && version > 0 => {
                return Err(Error::unsupported("is big-endian GGUF; convert it to little-endian"));
            }
            version => {
                return Err(Error::unsupported(format!(
                    "is GGUF of version {version}, not 2 or 3"
                )));
            }
        }
        let (tensors, pairs) = (self.number::<u64>()?, self.number::<u64>()?);
        check_limit(tensors as usize, MAX_TENSORS, "tensors")?;
        check_limit(pairs as usize, MAX_TENSORS, "items of metadata")?;
        Ok((tensors, pairs))
    }

    fn name(&mut self) -> Result<String> {
        let length = self.number::<u64>()? as usize;
        check_limit(length, MAX_NAME, "bytes in a name")?;
        String::from_utf8(self.bytes(length)?).map_err(|_| damaged("a name is not UTF-8"))
    }

    fn bytes(&mut self, length: usize) -> Result<Vec<u8>> {
        self.advance(length as u64)?;
        let mut bytes = vec![0; length];
        self.input.read_exact(&mut bytes).map_err(unreadable).map(|()| bytes)
    }

    /// One value of metadata. It adds itself and what it holds to `count`.
    fn value(&mut self, kind: u32, depth: usize, count: &mut usize) -> Result<Value> {
        *count += 1;
        check_limit(*count, MAX_VALUES, "values of metadata")?;
        check_limit(depth, MAX_NESTING, "levels of nesting")?;
        Ok(match kind {
            0 => self.number::<u8>()?.into(),
            1 => self.number::<i8>()?.into(),
            2 => self.number::<u16>()?.into(),
            3 => self.number::<i16>()?.into(),
            U32 => self.number::<u32>()?.into(),
            5 => self.number::<i32>()?.into(),
            6 => self.number::<f32>()?.into(),
            7 => (self.number::<u8>()? != 0).into(),
            STRING => {
                let length = self.number::<u64>()? as usize;
                String::from_utf8_lossy(&self.bytes(length)?).into()
            }
            ARRAY => {
                let (kind, length) = (self.number()?, self.number::<u64>()?);
                (0..length).map(|_| self.value(kind, depth + 1, count)).collect::<Result<_>>()?
            }
            10 => self.number::<u64>()?.into(),
            11 => self.number::<i64>()?.into(),
            12 => self.number::<f64>()?.into(),
            _ => return Err(unknown_type(kind)),
        })
    }

    fn skip_values(&mut self, kind: u32, count: u64, depth: usize) -> Result<()> {
        check_limit(depth, MAX_NESTING, "levels of nesting")?;
        match (kind, VALUE_BYTES.get(kind as usize)) {
            (STRING, _) => (0..count).try_for_each(|_| self.number().and_then(|it| self.skip(it))),
            (ARRAY, _) => (0..count).try_for_each(|_| {
                let (kind, count) = (self.number()?, self.number()?);
                self.skip_values(kind, count, depth + 1)
            }),
            (_, Some(bytes)) => self.skip(count.saturating_mul(*bytes)),
            (_, None) => Err(unknown_type(kind)),
        }
    }

    /// A tensor, whose place counts from the start of the data.
    fn tensor(&mut self, name: &str) -> Result<Entry> {
        let axes = self.number::<u32>()? as usize;
        check_axes(axes)?;
        let shape: Result<Vec<_>> = (0..axes).map(|_| Ok(self.number::<u64>()? as usize)).collect();
        let (mut shape, number, start) = (shape?, self.number::<u32>()?, self.number::<u64>()?);
        // The file has the fastest axis first.
        shape.reverse();
        // A type that is newer than this table only keeps its own tensors from being read.
        let Some(&(_, dtype, ..)) = TYPES.iter().find(|row| row.0 == number) else {
            return Ok(Entry { dtype: format!("ggml type {number}"), shape, bytes: start..start });
        };
        let bytes =
            stored_bytes(dtype, &shape).map_err(|it| damaged(&format!("`{name}`: {it}")))?;
        let end = start.checked_add(bytes as u64).ok_or_else(absurd)?;
        Ok(Entry { dtype: dtype.to_owned(), shape, bytes: start..end })
    }
}

fn damaged(why: &str) -> Error {
    Error::invalid(format!("has a damaged GGUF header: {why}"))
}

fn unknown_type(kind: u32) -> Error {
    damaged(&format!("metadata has the unknown type {kind}"))
}

/// The metadata of a file of `len` bytes that starts with [`MAGIC`].
pub(crate) fn metadata(input: impl Read + Seek, len: u64) -> Result<Map<String, Value>> {
    let (mut parser, mut count) = (Parser { input, position: 0, len }, 0);
    let pairs = 0..parser.start()?.1;
    let pair = |_| {
        let (key, kind) = (parser.name()?, parser.number()?);
        Ok((key, parser.value(kind, 0, &mut count)?))
    };
    pairs.map(pair).collect()
}

/// The tensors of such a file.
pub(crate) fn table(input: impl Read + Seek, len: u64) -> Result<Table> {
    let mut parser = Parser { input, position: 0, len };
    let (tensors, pairs) = parser.start()?;

    let mut alignment = 32u32;
    for _ in 0..pairs {
        match (&*parser.name()?, parser.number()?) {
            ("general.alignment", U32) => alignment = parser.number()?,
            ("general.alignment", _) => return Err(damaged("its alignment is not a u32")),
            (_, kind) => parser.skip_values(kind, 1, 0)?,
        }
    }
    if !alignment.is_power_of_two() {
        return Err(damaged(&format!("its alignment, {alignment}, is not a power of two")));
    }

    let mut table = Table::new();
    for _ in 0..tensors {
        let name = parser.name()?;
        if table.contains_key(&name) {
            return Err(damaged(&format!("two tensors are called `{name}`")));
        }
        let entry = parser.tensor(&name)?;
        table.insert(name, entry);
    }

    let (data, mut taken) = (parser.position.next_multiple_of(alignment.into()), 0);
    let mut in_order = Vec::from_iter(&mut table);
    in_order.sort_by_key(|(_, entry)| (entry.bytes.start, entry.bytes.end));
    for (name, Entry { bytes, .. }) in in_order {
        if !bytes.start.is_multiple_of(alignment.into()) {
            return Err(damaged(&format!("`{name}` does not start on a multiple of {alignment}")));
        }
        if bytes.start < std::mem::replace(&mut taken, bytes.end) {
            return Err(damaged(&format!("`{name}` overlaps the tensor before it")));
        }
        check_length(data.saturating_add(bytes.end), len)?;
        *bytes = data + bytes.start..data + bytes.end;
    }
    Ok(table)
}
