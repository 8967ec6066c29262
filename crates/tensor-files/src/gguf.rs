//! The header of a GGUF file: metadata, which is skipped, then a table of tensors.
//!
//! Nothing is allocated for a count or a length that the file merely claims.

use std::io::{Read, Seek};

use crossgemm_api::{Error, Result};

use crate::header::{absurd, check_axes, check_length, check_limit, unreadable};
use crate::table::{Entry, MAX_NAME, MAX_TENSORS, Table, stored_bytes};

pub(crate) const MAGIC: &[u8] = b"GGUF";

/// The largest vocabularies take some 15 MB.
const MAX_HEADER: usize = 100_000_000;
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

/// The numbers of the types of metadata that are not just skipped.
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

    fn name(&mut self) -> Result<String> {
        let length = self.number::<u64>()? as usize;
        check_limit(length, MAX_NAME, "bytes in a name")?;
        let mut bytes = vec![0; length];
        self.fill(&mut bytes)?;
        String::from_utf8(bytes).map_err(|_| damaged("a name is not UTF-8"))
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
            (_, None) => Err(damaged(&format!("metadata has the unknown type {kind}"))),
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

/// Reads a file of `len` bytes that starts with [`MAGIC`].
pub(crate) fn table(input: impl Read + Seek, len: u64) -> Result<Table> {
    let mut parser = Parser { input, position: 0, len };
    parser.skip(MAGIC.len() as u64)?;
    match parser.number::<u32>()? {
        2 | 3 => {}
        version if version.swap_bytes() <= 3 && version > 0 => {
            return Err(Error::unsupported("is big-endian GGUF; convert it to little-endian"));
        }
        version => {
            return Err(Error::unsupported(format!("is GGUF of version {version}, not 2 or 3")));
        }
    }
    let (tensors, pairs) = (parser.number::<u64>()?, parser.number::<u64>()?);
    check_limit(tensors as usize, MAX_TENSORS, "tensors")?;
    check_limit(pairs as usize, MAX_TENSORS, "items of metadata")?;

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
