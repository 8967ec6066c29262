//! The header of a `.npy` file, versions 1 to 3.

use std::io::Read;

use crossgemm_api::{DType, Error, Result};
use crossgemm_broadcast::{Strided, Tuple};
use py_literal::Value;

use crate::Stored;
use crate::header::{Header, absurd, check_axes, check_length, check_limit, unreadable};

pub(crate) const MAGIC: &[u8] = b"\x93NUMPY";

/// Far more than a plain array's header needs, even padded to a page.
const MAX_HEADER: usize = 1 << 20;

/// The limits on the header's text without its padding, which parses in a time exponential in its
/// nesting. A plain array needs some 70 characters, and two brackets.
const MAX_TEXT: usize = 1024;
const MAX_BRACKETS: usize = 4;

/// How `numpy.dtype` spells each type: the codes that may follow a byte order, and the names.
const TYPES: [(Stored, &[&str], &[&str]); 16] = [
    (Stored::Native(DType::F16), &["f2", "e"], &["float16", "half"]),
    (Stored::Native(DType::F32), &["f4", "f"], &["float32", "single"]),
    (Stored::Native(DType::F64), &["f8", "d"], &["float64", "double", "float", "float_"]),
    (Stored::Native(DType::C64), &["c8", "F"], &["complex64", "csingle"]),
    (Stored::Native(DType::C128), &["c16", "D"], &["complex128", "cdouble", "complex"]),
    (Stored::Native(DType::BF16), &[], &["bfloat16"]),
    (Stored::Native(DType::I8), &["i1", "b"], &["int8", "byte"]),
    (Stored::Signed(2), &["i2", "h"], &["int16", "short"]),
    (Stored::Native(DType::I32), &["i4", "i"], &["int32", "intc"]),
    (
        Stored::Signed(8),
        &["i8", "l", "q", "p", "n"],
        &["int64", "int", "int_", "intp", "long", "longlong"],
    ),
    (Stored::Unsigned(1), &["u1", "B"], &["uint8", "ubyte"]),
    (Stored::Unsigned(2), &["u2", "H"], &["uint16", "ushort"]),
    (Stored::Unsigned(4), &["u4", "I"], &["uint32", "uintc"]),
    (
        Stored::Unsigned(8),
        &["u8", "L", "Q", "P", "N"],
        &["uint64", "uint", "uintp", "ulong", "ulonglong"],
    ),
    (Stored::Bool, &["b1", "?"], &["bool", "bool_"]),
    (Stored::Untyped, &["V2"], &[]),
];

/// NumPy starts the data at a multiple of this.
const ALIGNMENT: usize = 64;

fn damaged(why: impl std::fmt::Display) -> Error {
    Error::invalid(format!("has a damaged .npy header: {why}"))
}

/// Reads up to the elements of a file that has at most `len` bytes.
pub(crate) fn read(input: &mut impl Read, len: u64) -> Result<Header> {
    let mut start = 0;
    let mut next = |count: u64| {
        let mut bytes = Vec::new();
        input.by_ref().take(count).read_to_end(&mut bytes).map_err(unreadable)?;
        check_length(start + count, start + bytes.len() as u64)?;
        start += count;
        Ok::<_, Error>(bytes)
    };
    if next(MAGIC.len() as u64)? != MAGIC {
        return Err(Error::invalid("is not a .npy file"));
    }
    let field = match next(2)?[..] {
        [1, 0] => 2,
        [2 | 3, 0] => 4,
        ref version => {
            return Err(Error::invalid(format!(
                "is a .npy file of version {}.{}; versions 1.0, 2.0 and 3.0 can be read",
                version[0], version[1]
            )));
        }
    };
    let size = next(field)?;
    let size = size.iter().rev().fold(0, |size, &byte| size << 8 | u64::from(byte));
    check_limit(size as usize, MAX_HEADER, "bytes")?;
    let entries = parse(&next(size)?)?;
    let entry = |key: &str| {
        let found = entries.iter().rfind(|(own, _)| own.as_string().is_some_and(|own| own == key));
        found.map(|(_, value)| value).ok_or_else(|| damaged(format_args!("missing key '{key}'")))
    };

    let (stored, big_endian) = element(entry("descr")?.as_string().ok_or_else(structured)?)?;
    let (Value::Tuple(shape) | Value::List(shape)) = entry("shape")? else {
        return Err(damaged("its shape is not a tuple"));
    };
    check_axes(shape.len())?;
    let length = |len: &Value| match len.as_integer().filter(|&len| *len >= 0.into()) {
        Some(len) => usize::try_from(len).map_err(|_| absurd()),
        None => Err(damaged(format_args!("{len} is not the length of an axis"))),
    };
    let shape = shape.iter().map(length).collect::<Result<Vec<_>>>()?;
    // NumPy refuses these even if another axis is 0.
    let count = shape.iter().try_fold(stored.size(), |count, &len| count.checked_mul(len.max(1)));
    count.ok_or_else(absurd)?;
    let axes = match entry("fortran_order")?.as_boolean() {
        Some(false) => Strided::row_major(&shape),
        Some(true) => Strided::col_major(&shape),
        None => return Err(damaged("its fortran_order is neither True nor False")),
    };
    let header = Header { stored, big_endian, axes, start, bits: None };
    check_length(header.end(), len).map(|()| header)
}

/// The type that `descr` names, and whether it is big-endian.
fn element(descr: &str) -> Result<(Stored, bool)> {
    let code = descr.strip_prefix(['<', '>', '=', '|']).unwrap_or(descr);
    match TYPES.iter().find(|(_, codes, names)| codes.contains(&code) || names.contains(&descr)) {
        Some(&(stored, ..)) => Ok((stored, descr.starts_with('>') && stored.size() > 1)),
        None => {
            let kind = match code.chars().next() {
                Some('O' | 'o') => "pickled objects",
                _ => "elements",
            };
            let descr = descr.escape_debug();
            Err(Error::invalid(format!(
                "holds {kind} of type `{descr}`; save it as f16, bf16, f32, f64, c64, c128 or integers"
            )))
        }
    }
}

fn structured() -> Error {
    Error::invalid("holds a structured array; save the one field that is the operand")
}

/// The entries of the header, which is a Python dictionary.
fn parse(bytes: &[u8]) -> Result<Vec<(Value, Value)>> {
    let mut text = String::from_utf8_lossy(bytes).split_whitespace().collect::<Vec<_>>().join(" ");
    if text.contains("[(") {
        return Err(structured());
    }
    check_limit(text.matches(['(', '[', '{']).count(), MAX_BRACKETS, "nested brackets")?;
    // Up to three commas end the entries.
    check_axes(text.matches(',').count().saturating_sub(3))?;
    check_limit(text.len(), MAX_TEXT, "characters besides its padding")?;
    // Python 2 wrote an L after a length.
    for digit in '0'..='9' {
        text = text.replace(&format!("{digit}L"), &digit.to_string());
    }
    match text.parse() {
        Ok(Value::Dict(entries)) => Ok(entries),
        _ => Err(damaged("it is not a Python dictionary")),
    }
}

/// The bytes before the elements of an array in C order.
pub(crate) fn header(stored: Stored, shape: &[usize]) -> Result<Vec<u8>> {
    let saved = if stored == Stored::Native(DType::BF16) { Stored::Untyped } else { stored };
    let code = TYPES.iter().find(|row| row.0 == saved).and_then(|row| row.1.first());
    let code = code.ok_or_else(|| Error::unsupported(format!("cannot hold {stored}")))?;
    let descr = format!("{}{code}", if stored.size() == 1 { '|' } else { '<' });
    let shape = Tuple(shape);
    let text = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': {shape}, }}");
    let size = (10 + text.len() + 1).next_multiple_of(ALIGNMENT) - 10;
    let field = u16::try_from(size).map_err(|_| Error::invalid("cannot hold so many axes"))?;
    let text = format!("{text:width$}\n", width = size - 1);
    Ok([MAGIC, &[1, 0], &field.to_le_bytes(), text.as_bytes()].concat())
}
