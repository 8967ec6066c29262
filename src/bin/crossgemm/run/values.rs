//! The elements of a small result, as text and as JSON.

use anyhow::Result;
use bytemuck::pod_read_unaligned as read;
use crossgemm::{DType, bf16, f16};
use crossgemm_command::output;
use crossgemm_tensor_files::Stored;
use serde_json::{Number, Value};

/// Prints a line for each row, and an empty one between matrices.
pub fn print(elements: &[u8], stored: Stored, shape: &[usize]) -> Result<()> {
    let cells = Vec::from_iter(elements.chunks(stored.size()).map(|it| element(it, stored).0));
    let width = cells.iter().map(String::len).max().unwrap_or(0) + 2;
    let [cols, rows] = [0, 1].map(|axis| shape.iter().nth_back(axis).map_or(1, |&len| len.max(1)));
    cells.chunks(cols).enumerate().try_for_each(|(index, row)| {
        let gap = if index > 0 && index % rows == 0 { "\n" } else { "" };
        let row: String = row.iter().map(|cell| format!("{cell:>width$}")).collect();
        output::print(format_args!("{gap}{row}"))
    })
}

/// Nested lists, as NumPy's `tolist` gives, but one empty list for no elements.
pub fn json(elements: &[u8], stored: Stored, shape: &[usize]) -> Value {
    match shape {
        _ if elements.is_empty() => Value::Array(Vec::new()),
        [] => element(elements, stored).1,
        [len, rest @ ..] => {
            elements.chunks(elements.len() / len).map(|part| json(part, stored, rest)).collect()
        }
    }
}

/// One element as text and as JSON, where a number that is not finite can only be text, and a
/// complex one is a pair.
fn element(bytes: &[u8], stored: Stored) -> (String, Value) {
    fn float(value: impl std::fmt::Debug + Into<f64>) -> (String, Value) {
        let text = format!("{value:?}");
        let json = Number::from_f64(value.into()).map_or_else(|| text.clone().into(), Value::from);
        (text, json)
    }
    match stored {
        Stored::Native(DType::F16) => float(read::<f16>(bytes)),
        Stored::Native(DType::BF16) => float(read::<bf16>(bytes)),
        Stored::Native(DType::F32) => float(read::<f32>(bytes)),
        Stored::Native(DType::F64) => float(read::<f64>(bytes)),
        _ if stored.is_complex() => {
            let (re, im) = bytes.split_at(bytes.len() / 2);
            let [re, im] = [re, im].map(|part| element(part, stored.real()));
            let sign = if im.0.starts_with('-') { "" } else { "+" };
            (format!("{}{sign}{}j", re.0, im.0), Value::Array(vec![re.1, im.1]))
        }
        Stored::Bool => ((bytes[0] != 0).to_string(), (bytes[0] != 0).into()),
        _ => {
            let value = stored.integer(bytes);
            (value.to_string(), Number::from_i128(value).into())
        }
    }
}
