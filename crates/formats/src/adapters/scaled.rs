//! FP4, FP8 and int8 codes in the weight's own shape, beside their scales.

use crossgemm_api::Result;
use crossgemm_api::quant::{Codebook, Scheme, Shift};
use serde::Deserialize;

use super::planes::Planes;
use super::{Parts, compressed};
use crate::{Tensor, Weight, named};

/// The methods whose bytes are these, in rows.
const METHODS: [&str; 4] = ["compressed-tensors", "fp8", "fbgemm_fp8", "modelopt"];

/// The axes before the last `trailing`, and how many rows they make.
fn rows<'a>(codes: &Tensor<'a>, trailing: usize) -> Result<(&'a [usize], usize)> {
    match codes.shape.len().checked_sub(trailing) {
        Some(axes @ (1 | 2)) if !codes.bytes.is_empty() => {
            Ok((&codes.shape[..axes], codes.shape[..axes].iter().product()))
        }
        _ => Err(codes.unfit("hold a matrix with elements, or a stack of them")),
    }
}

/// Two codes to a byte, the first in its low half.
pub fn fp4<'a>(
    format: &str,
    scheme: Scheme,
    codes: Tensor<'a>,
    scales: Tensor<'a>,
    global_scale: Option<Tensor>,
) -> Result<Weight<'a>> {
    let (axes, rows) = rows(&codes, 1)?;
    let k = 2 * codes.bytes.len() / rows;
    let scales = scales.of_shape(&[axes, &[k.div_ceil(scheme.group)]].concat())?;
    let [global_scale] = global_scale.map_or(Ok([1.0]), Tensor::floats)?;
    let source = Planes { global_scale, ..Planes::new([rows, k], scheme, codes, scales) };
    Weight::quantised(format, &[axes, &[k]].concat(), source)
}

/// gpt-oss's MXFP4, whose last two axes are a row's groups and their 16 bytes.
pub fn gpt_oss<'a>(parts: &Parts<'a, '_>) -> Result<Option<Weight<'a>>> {
    let names = [["*_blocks", "*_scales"], ["*.blocks", "*.scales"]];
    let Some([codes, scales]) = names.into_iter().find(|[codes, _]| parts.has(codes)) else {
        return Ok(None);
    };
    let codes = parts.required(codes)?.of_type(&["U8"])?;
    let (axes, rows) = rows(&codes, 2)?;
    let [groups, 16] = codes.shape[axes.len()..] else {
        return Err(codes.unfit("have a last axis of 16"));
    };
    let scales = parts
        .required(scales)?
        .of_type(&["U8", "F8_E8M0"])?
        .of_shape(&[axes, &[groups]].concat())?;
    let source = Planes::new([rows, 32 * groups], named::MXFP4, codes, scales);
    Weight::quantised("mxfp4", &[axes, &[32 * groups]].concat(), source).map(Some)
}

/// The NVFP4 of NVIDIA's Model Optimizer, whose global scale multiplies.
pub fn model_optimizer<'a>(parts: &Parts<'a, '_>) -> Result<Option<Weight<'a>>> {
    let Some(global_scale) = parts.optional("weight_scale_2")? else { return Ok(None) };
    let (codes, scales) = (
        parts.required("*")?.of_type(&["U8"])?,
        parts.required("weight_scale")?.of_type(&["F8_E4M3"])?,
    );
    fp4("nvfp4", named::nvfp4(false), codes, scales, Some(global_scale)).map(Some)
}

#[derive(Deserialize)]
struct BlockConfig {
    weight_block_size: Option<[usize; 2]>,
}

/// FP8 or int8, with a scale for the tensor, each row, each group or each block.
pub fn bytes<'a>(parts: &Parts<'a, '_>) -> Result<Option<Weight<'a>>> {
    let Some(codes) = parts.optional("*")? else { return Ok(None) };
    let (mut format, mut codebook) = match codes.dtype {
        "F8_E4M3" => ("fp8", Codebook::E4M3),
        "F8_E5M2" => ("fp8-e5m2", Codebook::E5M2),
        "I8" => ("int8", Codebook::Signed),
        _ => return Ok(None),
    };
    // In spite of its name, the first multiplies too.
    let Some(name) = ["weight_scale_inv", "weight_scale"].into_iter().find(|it| parts.has(it))
    else {
        return Ok(None);
    };
    let (scales, (axes, rows)) = (parts.required(name)?, rows(&codes, 1)?);
    let (n, k) = (axes[axes.len() - 1], codes.bytes.len() / rows);

    let config = parts.config::<compressed::Config>()?;
    let method = config.as_ref().and_then(|it| it.quant_method.as_deref());
    if let Some(method) = method.filter(|it| !METHODS.contains(it)) {
        return Err(parts.unsupported(method));
    }
    let is_own = |it: &&compressed::Settings| {
        it.num_bits == 8 && (it.kind.as_deref() == Some("float")) == (codes.dtype != "I8")
    };
    let settings =
        Vec::from_iter(config.iter().flat_map(compressed::Config::settings).filter(is_own));
    let block = parts.config::<BlockConfig>()?.and_then(|it| it.weight_block_size);
    let block = block.or((name == "weight_scale_inv").then_some([128, 128]));
    let mut blocks =
        Vec::from_iter(block.into_iter().chain(settings.iter().filter_map(|it| it.block())));
    blocks.retain(|block| !block.contains(&0));
    blocks.extend([[1, k], [n, k]]);

    let grid = |[rows, columns]: [usize; 2]| {
        [&axes[..axes.len() - 1], &[n.div_ceil(rows), k.div_ceil(columns)]].concat()
    };
    let block = blocks.iter().find(|&&block| scales.has_shape(&grid(block))).unwrap_or(&blocks[0]);
    let scales = scales.of_shape(&grid(*block))?;
    let is_asymmetric =
        !settings.is_empty() && settings.iter().all(|it| it.symmetric == Some(false));
    let zero_points = match codes.dtype {
        "I8" if is_asymmetric || parts.has("weight_zero_point") => {
            codebook = Codebook::Unsigned;
            Some(parts.required("weight_zero_point")?.of_type(&["I8"])?.of_shape(&grid(*block))?)
        }
        _ => None,
    };
    if codebook == Codebook::E4M3 && block[0] > 1 && *block != [n, k] {
        format = "fp8-block";
    }
    let shift = if zero_points.is_some() { Shift::ZeroPoint } else { Shift::None };
    let scheme = Scheme::new(8, codebook, block[1], scales.scale_type()?).with_shift(shift);
    let source = Planes {
        block_rows: block[0],
        n,
        zero_points,
        ..Planes::new([rows, k], scheme, codes, scales)
    };
    Weight::quantised(format, codes.shape, source).map(Some)
}
