//! Telling a quantised weight from an ordinary tensor.
//!
//! A safetensors file does not mark them. Each format stores integer codes, and beside them the
//! scales under a related name. Multiplying the codes alone would give a wrong product.

use crossgemm_api::{Error, Result};

use crate::gguf;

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

/// Refuses the tensor `name` of type `dtype` if it holds a quantised weight's codes. `exists` tells
/// which others there are. The error is worded to follow the file's name.
pub fn refuse(name: &str, dtype: &str, exists: &dyn Fn(&str) -> bool) -> Result<()> {
    let are_values = matches!(dtype, "F16" | "BF16" | "F32" | "F64" | "BOOL");
    let beside = |stem: &str, ends: &[&str]| {
        ends.iter().map(|end| [stem, end].concat()).find(|other| exists(other))
    };
    let scaled = FORMATS.iter().filter(|_| !are_values).find_map(|&(codes, scales, format)| {
        Some((format, beside(name.strip_suffix(codes)?, scales)?))
    });
    let found = beside(name, &BITSANDBYTES).map(|scales| ("bitsandbytes", scales)).or(scaled);
    let why = match (found, name.rsplit('.').next(), dtype) {
        (Some((format, scales)), ..) => format!("{format}), which mean nothing without `{scales}`"),
        (None, Some("qweight" | "weight_packed"), "I32") => "several to a word)".into(),
        _ if gguf::TYPES.iter().any(|row| row.1 == dtype && row.2 > 1) => {
            "in GGUF's blocks)".into()
        }
        _ => return Ok(()),
    };
    Err(Error::unsupported(format!(
        "holds `{name}` as quantised {dtype} codes ({why}; a weight in a format that crossgemm reads \
         can be the right operand, under its unquantised name, and any other must be dequantised"
    )))
}
