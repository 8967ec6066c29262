//! The packed formats of compressed-tensors, and that library's configuration.

use std::collections::BTreeMap;

use crossgemm_api::quant::{Codebook, Scheme, Shift};
use crossgemm_api::{Error, Result};
use serde::Deserialize;

use super::planes::Planes;
use super::{Parts, scaled};
use crate::codes::column_order;
use crate::{Tensor, Weight, named};

#[derive(Deserialize)]
pub struct Config {
    pub quant_method: Option<String>,
    format: Option<String>,
    #[serde(default)]
    config_groups: BTreeMap<String, Group>,
}

#[derive(Deserialize)]
struct Group {
    weights: Option<Settings>,
}

/// How some of the model's weights are quantised.
#[derive(Clone, Deserialize, PartialEq)]
pub struct Settings {
    pub num_bits: u32,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub symmetric: Option<bool>,
    group_size: Option<i64>,
    block_structure: Option<[usize; 2]>,
    actorder: Option<serde_json::Value>,
}

impl Settings {
    /// The rows and columns that share a scale, unless that is a whole row or the whole tensor.
    pub fn block(&self) -> Option<[usize; 2]> {
        let group =
            self.group_size.and_then(|size| usize::try_from(size).ok()).map(|size| [1, size]);
        self.block_structure.or(group).filter(|block| !block.contains(&0))
    }
}

impl Config {
    pub fn settings(&self) -> impl Iterator<Item = &Settings> {
        self.config_groups.values().filter_map(|group| group.weights.as_ref())
    }
}

pub fn weight<'a>(parts: &Parts<'a, '_>) -> Result<Option<Weight<'a>>> {
    let Some(codes) = parts.optional("weight_packed")? else { return Ok(None) };
    let scales = parts.required("weight_scale")?;
    if codes.of_type(&["I32", "U8"])?.dtype == "I32" {
        return integers(parts, codes, scales).map(Some);
    }
    match scales.of_type(&["F8_E4M3", "U8", "F8_E8M0"])?.dtype {
        "F8_E4M3" => scaled::fp4(
            "nvfp4",
            named::nvfp4(true),
            codes,
            scales,
            Some(parts.required("weight_global_scale")?),
        ),
        _ => scaled::fp4("mxfp4", named::MXFP4, codes, scales, None),
    }
    .map(Some)
}

fn integers<'a>(
    parts: &Parts<'a, '_>,
    codes: Tensor<'a>,
    scales: Tensor<'a>,
) -> Result<Weight<'a>> {
    let config: Config = parts.required_config("the bits and the groups")?;
    if let Some(format) = config.format.as_ref().filter(|it| it.contains("marlin")) {
        return Err(parts.unsupported(format_args!("the layout `{format}`")));
    }
    let (true_shape, [n, words]) = (parts.required("weight_shape")?, codes.matrix()?);
    let k = match true_shape.integers(2)?[..] {
        [rows, k] if rows == n as i64 && (1..=32 * words).contains(&(k as usize)) => k as usize,
        _ => {
            return Err(
                true_shape.unfit(format_args!("hold the shape that the codes have: {codes:?}"))
            );
        }
    };

    // The layers that each of the settings is for are named by class or by pattern, which only the
    // model's code could resolve. The tensors' shapes tell as well.
    let group = |it: &Settings| it.block().map_or(k, |[_, group]| group);
    let fits = |it: &&Settings| {
        it.kind.as_deref() != Some("float")
            && k.saturating_mul(it.num_bits as usize).div_ceil(32) == words
            && scales.has_shape(&[n, k.div_ceil(group(it))])
    };
    let fitting = Vec::from_iter(config.settings().filter(fits));
    let essence = |it: &Settings| (it.num_bits, group(it).min(k));
    let settings =
        fitting.first().filter(|first| fitting.iter().all(|it| essence(it) == essence(first)));
    let (bits, group) = essence(settings.ok_or_else(|| {
        let count = if fitting.is_empty() { "none" } else { "several" };
        Error::invalid(format!(
            "{count} of the config_groups fit rows of {k} weights where {codes:?} and {scales:?}"
        ))
    })?);
    if ![2, 4, 8].contains(&bits) {
        return Err(parts.unsupported(format_args!("integers of {bits} bits")));
    }

    let part = |name, is_needed: fn(&Settings) -> bool| match fitting.iter().all(|it| is_needed(it))
    {
        true => parts.required(name).map(Some),
        false => parts.optional(name),
    };
    let zero_points = part("weight_zero_point", |it| it.symmetric == Some(false))?.map(|tensor| {
        let lines = if tensor.dtype == "I8" { n } else { (n * bits as usize).div_ceil(32) };
        tensor.of_type(&["I32", "I8"])?.of_shape(&[lines, k.div_ceil(group)])
    });
    let g_idx = part("weight_g_idx", |it| it.actorder.as_ref().is_some_and(|it| it == "group"))?;
    // An order that was never set is filled with −1.
    let g_idx = g_idx.filter(|it| it.bytes.iter().any(|&byte| byte != 0xff));
    let (codebook, shift) = match zero_points {
        Some(_) => (Codebook::Unsigned, Shift::ZeroPoint),
        None => (Codebook::Signed, Shift::None),
    };
    let scheme = Scheme::new(bits, codebook, group, scales.scale_type()?).with_shift(shift);
    let source = Planes {
        zero_points: zero_points.transpose()?,
        order: g_idx.map(|it| column_order(it, k, group)).transpose()?.flatten(),
        ..Planes::new([n, k], scheme, codes, scales)
    };
    Weight::quantised(&format!("int{bits}"), &[n, k], source)
}
