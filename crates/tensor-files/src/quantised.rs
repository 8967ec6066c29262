//! Telling a quantised weight from an ordinary tensor.
//!
//! A safetensors file does not mark them. Each format stores integer codes, and beside them the
//! scales under a related name. Multiplying the codes alone would give a wrong product.

use std::collections::HashMap;
use std::path::Path;

use crossgemm_api::{Error, Result};
use safetensors::tensor::{Dtype, Metadata};
use serde_json::value::RawValue;

/// How the name of the codes ends, how that of the scales ends in its place, and who writes them so.
const FORMATS: &[(&str, &[&str], &str)] = &[
    ("qweight", &["scales", "qzeros", "wscales"], "GPTQ or AWQ"),
    ("weight_packed", &["weight_scale"], "compressed-tensors"),
    ("blocks", &["scales"], "MXFP4"),
    ("weight", &["SCB"], "bitsandbytes"),
    ("q_weight", &["q_scale"], "EXL2"),
    ("W_q", &["scale"], "HQQ"),
    ("_data", &["_scale"], "Quanto"),
    ("qdata", &["scale"], "torchao"),
    ("weight", &["scale", "scales", "weight_scaler"], "codes with a scale"),
    ("", &["_scale", "_scales", "_scale_inv", ".scale", ".scales"], "codes with a scale"),
];

/// What follows the name of a 4-bit weight of bitsandbytes, which may store its codes as any type.
const BITSANDBYTES: [&str; 3] =
    [".absmax", ".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4"];

/// Far more than the index of any model.
const MAX_INDEX: u64 = 100_000_000;

/// Refuses the tensor `name` of the file at `path` if it holds a quantised weight's codes.
pub(crate) fn refuse(path: &Path, table: &Metadata, name: &str, dtype: Dtype) -> Result<()> {
    let are_values =
        matches!(dtype, Dtype::F16 | Dtype::BF16 | Dtype::F32 | Dtype::F64 | Dtype::BOOL);
    let shards = if are_values { Vec::new() } else { names_in_all_shards(path) };
    let exists = |other: &String| table.info(other).is_some() || shards.contains(other);
    let beside =
        |stem: &str, ends: &[&str]| ends.iter().map(|end| [stem, end].concat()).find(exists);

    let scaled = FORMATS.iter().filter(|_| !are_values).find_map(|&(codes, scales, format)| {
        Some((format, beside(name.strip_suffix(codes)?, scales)?))
    });
    let found = beside(name, &BITSANDBYTES).map(|scales| ("bitsandbytes", scales)).or(scaled);
    let why = match (found, name.rsplit('.').next(), dtype) {
        (Some((format, scales)), ..) => format!("{format}), which mean nothing without `{scales}`"),
        (None, Some("qweight" | "weight_packed"), Dtype::I32) => "several to a word)".into(),
        _ => return Ok(()),
    };
    Err(Error::unsupported(format!(
        "holds `{name}` as quantised {dtype} codes ({why}; dequantise the weight, and save it as \
         f16, bf16 or f32"
    )))
}

/// The tensors of the model that `path` is a shard of, since a weight's scales may be in the next
/// one. The index of `model-00001-of-00002.safetensors` is `model.safetensors.index.json`.
fn names_in_all_shards(path: &Path) -> Vec<String> {
    let read = || {
        let (model, _) = path.file_name()?.to_str()?.rsplit_once("-of-")?.0.rsplit_once('-')?;
        let index = path.with_file_name(format!("{model}.safetensors.index.json"));
        index.metadata().ok().filter(|file| file.is_file() && file.len() <= MAX_INDEX)?;
        let text = std::fs::read_to_string(index).ok()?;
        let object = |text| serde_json::from_str::<HashMap<String, &RawValue>>(text).ok();
        Some(object(object(&text)?.get("weight_map")?.get())?.into_keys().collect())
    };
    read().unwrap_or_default()
}
