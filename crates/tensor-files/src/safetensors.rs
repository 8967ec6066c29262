//! The header of a safetensors file.

use std::collections::HashMap;
use std::fs::File;

use crossgemm_api::{DType, Error, Result};
use safetensors::tensor::{Dtype, Metadata, TensorInfo};
use serde_json::value::RawValue;

use crate::Stored;
use crate::header::{check_axes, check_length, check_limit, read_bytes};
use crate::table::{Entry, MAX_NAME, MAX_TENSORS, Table};

/// The format's own limit.
const MAX_HEADER: usize = 100_000_000;

/// The format needs three levels: the table, a tensor and its shape.
const MAX_NESTING: usize = 8;

/// The entry that is no tensor.
const METADATA: &str = "__metadata__";

const TYPES: [(Dtype, Stored); 16] = [
    (Dtype::F16, Stored::Native(DType::F16)),
    (Dtype::BF16, Stored::Native(DType::BF16)),
    (Dtype::F32, Stored::Native(DType::F32)),
    (Dtype::F64, Stored::Native(DType::F64)),
    (Dtype::C64, Stored::Native(DType::C64)),
    (Dtype::F8_E4M3, Stored::Native(DType::F8E4M3)),
    (Dtype::F8_E5M2, Stored::Native(DType::F8E5M2)),
    (Dtype::I8, Stored::Native(DType::I8)),
    (Dtype::I32, Stored::Native(DType::I32)),
    (Dtype::I16, Stored::Signed(2)),
    (Dtype::I64, Stored::Signed(8)),
    (Dtype::U8, Stored::Unsigned(1)),
    (Dtype::U16, Stored::Unsigned(2)),
    (Dtype::U32, Stored::Unsigned(4)),
    (Dtype::U64, Stored::Unsigned(8)),
    (Dtype::BOOL, Stored::Bool),
];

/// Whether a file starts as this format does, which has no magic: a length, then a JSON object.
pub(crate) fn recognises(first: &[u8]) -> bool {
    let Some((size, text)) = first.split_first_chunk::<8>() else { return false };
    size.iter().any(|byte| !matches!(byte, b' '..=b'~' | b'\t' | b'\n' | b'\r'))
        && text.trim_ascii_start().starts_with(b"{")
}

/// The header, and the position of the first tensor.
pub(crate) fn read(file: &File, len: u64) -> Result<(Metadata, u64)> {
    let size: u64 = bytemuck::pod_read_unaligned(&read_bytes(file, 0, 8, len)?);
    check_length(size.saturating_add(8), len)?;
    check_limit(size as usize, MAX_HEADER, "bytes")?;
    let text = read_bytes(file, 8, size, len)?;
    check_limits(&text)?;
    let table = parse(&text)
        .map_err(|error| Error::invalid(format!("has a damaged safetensors header: {error}")))?;
    Ok((table, 8 + size))
}

/// Counts what parsing would spend memory on, in one pass over the JSON that spends none.
fn check_limits(text: &[u8]) -> Result<()> {
    // For each open bracket: which it is, and how many items it has so far.
    let mut open = Vec::new();
    let mut bytes = text.iter();
    while let Some(byte) = bytes.next() {
        match (byte, &mut open[..]) {
            (b'"', open) => {
                let left = bytes.len();
                while bytes.find(|byte| matches!(byte, b'"' | b'\\')) == Some(&b'\\') {
                    bytes.next();
                }
                if open.len() == 1 {
                    check_limit(
                        (left - bytes.len()).saturating_sub(1),
                        MAX_NAME,
                        "bytes in a name",
                    )?;
                }
            }
            (b'{' | b'[', _) => {
                open.push((*byte, 1));
                check_limit(open.len(), MAX_NESTING, "levels of nesting")?;
            }
            (b'}' | b']', _) => drop(open.pop()),
            (b',', [.., (b'[', axes)]) => {
                *axes += 1;
                check_axes(*axes)?;
            }
            (b',', [(_, entries)]) => {
                // One entry may be the metadata.
                check_limit(*entries, MAX_TENSORS, "tensors")?;
                *entries += 1;
            }
            _ => {}
        }
    }
    Ok(())
}

/// `Metadata`'s own parser would first copy the whole document into a tree many times its size.
fn parse(text: &[u8]) -> std::result::Result<Metadata, Box<dyn std::error::Error>> {
    let mut entries: HashMap<String, &RawValue> = serde_json::from_slice(text)?;
    entries.remove(METADATA);
    let mut tensors = Vec::<(_, TensorInfo)>::with_capacity(entries.len());
    for (name, entry) in entries {
        let info =
            serde_json::from_str(entry.get()).map_err(|error| format!("`{name}`: {error}"))?;
        tensors.push((name, info));
    }
    tensors.sort_unstable_by_key(|(_, info)| info.data_offsets);
    Ok(Metadata::new(None, tensors)?)
}

pub(crate) fn table(file: &File, len: u64) -> Result<Table> {
    let (header, data) = read(file, len)?;
    check_length(data.saturating_add(header.data_len() as u64), len)?;
    let entry = |name: String| {
        let TensorInfo { dtype, shape, data_offsets: (start, end) } = header.info(&name)?.clone();
        let bytes = data + start as u64..data + end as u64;
        Some((name, Entry { dtype: dtype.to_string(), shape, bytes }))
    };
    Ok(header.offset_keys().into_iter().filter_map(entry).collect())
}

/// The bits of an element of the type with this name.
pub(crate) fn bits(dtype: &str) -> Option<usize> {
    serde_json::from_value::<Dtype>(dtype.into()).ok().map(|dtype| dtype.bitsize())
}

/// The type with this name, if it can be read. GGUF has the same names for its plain types.
pub(crate) fn stored(dtype: &str) -> Option<Stored> {
    TYPES.iter().find(|row| row.0.to_string() == dtype).map(|row| row.1)
}

/// The bytes before the elements of a file that holds one tensor of `bytes` bytes.
pub(crate) fn header(name: &str, stored: Stored, shape: &[usize], bytes: usize) -> Result<Vec<u8>> {
    let found = TYPES.iter().find(|row| row.1 == stored);
    let (dtype, _) = *found.ok_or_else(|| Error::unsupported(format!("cannot hold {stored}")))?;
    if name == METADATA {
        return Err(Error::invalid("cannot hold a tensor of that name, which the format reserves"));
    }
    let info = TensorInfo { dtype, shape: shape.to_vec(), data_offsets: (0, bytes) };
    let mut text = serde_json::json!({ name: info }).to_string().into_bytes();
    // The format allows trailing spaces, and aligned elements can be mapped.
    text.resize((8 + text.len()).next_multiple_of(64) - 8, b' ');
    Ok([&(text.len() as u64).to_le_bytes()[..], &text].concat())
}
