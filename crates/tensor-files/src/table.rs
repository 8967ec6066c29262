//! The tensors of one safetensors or GGUF file, by name.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::BufReader;
use std::ops::Range;

use crossgemm_api::{Error, Result};
use crossgemm_broadcast::{Strided, Tuple};

use crate::header::Format;
use crate::{gguf, safetensors};

/// The largest models have some 300,000, and spread them over many files.
pub(crate) const MAX_TENSORS: usize = 500_000;

/// Real names have up to some 200.
pub(crate) const MAX_NAME: usize = 4096;

/// The most tensors that an error lists.
const MAX_LISTED: usize = 400;

/// One tensor.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The type as its format names it, such as `BF16`, `F8_E4M3` or `Q4_K`.
    pub dtype: String,
    /// In elements, with the fastest axis last.
    pub shape: Vec<usize>,
    /// Its place in the file.
    pub bytes: Range<u64>,
}

pub(crate) type Table = BTreeMap<String, Entry>;

pub(crate) fn read(file: &File) -> Result<Table> {
    match Format::of(file)? {
        (Format::Safetensors, len) => safetensors::table(file, len),
        (Format::Gguf, len) => gguf::table(BufReader::with_capacity(1 << 16, file), len),
        (Format::Npy, _) => Err(Error::invalid("is a .npy file, whose one array has no name")),
        (Format::Npz, _) => Err(Error::invalid(
            "is a zip archive, as .npz and PyTorch files are; a model is in safetensors or GGUF",
        )),
    }
}

/// The bytes of a tensor whose type has the name `dtype` in either format.
pub fn stored_bytes(dtype: &str, shape: &[usize]) -> Result<usize> {
    let bits = match (gguf::TYPES.iter().find(|row| row.1 == dtype), safetensors::bits(dtype)) {
        (Some(&(_, _, block, _)), _) if !shape.last().unwrap_or(&1).is_multiple_of(block) => {
            let shape = Tuple(shape);
            return Err(Error::invalid(format!(
                "rows of {shape} are not whole {dtype} blocks of {block}"
            )));
        }
        (Some(&(_, _, block, bytes)), _) => [block, 8 * bytes],
        (_, Some(bits)) => [1, bits],
        _ => return Err(Error::invalid(format!("`{dtype}` is no type of safetensors or GGUF"))),
    };
    let bits = Strided::row_major(shape).count().and_then(|it| (it / bits[0]).checked_mul(bits[1]));
    let absurd = || Error::invalid(format!("the shape {} is too large for any file", Tuple(shape)));
    Ok(bits.ok_or_else(absurd)?.div_ceil(8))
}

/// Some of the `names`, a line each with what `describe` adds, first those that are most like `wanted`.
pub fn listing<'a>(
    names: impl Iterator<Item = &'a str>,
    wanted: &str,
    mut describe: impl FnMut(&str) -> String,
) -> String {
    let unlike = |name: &str| {
        let missing = wanted.split('.').filter(|part| !name.split('.').any(|own| own == *part));
        missing.count()
    };
    let mut names = Vec::from_iter(names);
    names.sort_by_cached_key(|&name| (unlike(name), name));
    let line = |name: &&str| format!("\n  {}{}", name.escape_debug(), describe(name));
    let mut lines: String = names.iter().take(MAX_LISTED).map(line).collect();
    if names.len() > MAX_LISTED {
        lines += &format!("\n  and {} more", names.len() - MAX_LISTED);
    }
    lines
}
