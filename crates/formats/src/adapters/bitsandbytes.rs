//! The 4-bit formats of bitsandbytes, NF4 and FP4. Their blocks run through the flattened tensor.

use crossgemm_api::quant::{Codebook, Rows, ScaleType, Scheme, Source};
use crossgemm_api::{Error, Result};
use serde::Deserialize;

use super::Parts;
use crate::{Tensor, Weight};

/// The quantiles of a normal distribution that NF4 has. A weight is read with the table stored in it.
pub const NF4: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// What a tensor of JSON tells of the weight.
#[derive(Deserialize)]
struct State {
    shape: Vec<usize>,
    blocksize: usize,
    nested_blocksize: Option<usize>,
    nested_offset: Option<f64>,
}

/// Scales that are quantised in their turn.
struct Nested<'a> {
    table: [f32; 256],
    scales: Tensor<'a>,
    block: usize,
    offset: f32,
}

struct Flattened<'a> {
    shape: [usize; 2],
    scheme: Scheme,
    block: usize,
    /// Two to a byte, the first in its high half.
    codes: &'a [u8],
    scales: Tensor<'a>,
    nested: Option<Nested<'a>>,
}

pub fn weight<'a>(parts: &Parts<'a, '_>) -> Result<Option<Weight<'a>>> {
    let state_of = |format: &str| format!("*.quant_state.bitsandbytes__{format}");
    let format = ["nf4", "fp4"].into_iter().find(|format| parts.has(&state_of(format)));
    let Some(format) = format.or(parts.has("*.absmax").then_some("nf4")) else { return Ok(None) };
    let json = parts.required(&state_of(format))?;
    let state: State = serde_json::from_slice(json.bytes)
        .map_err(|error| Error::invalid(format!("`{}` is damaged: {error}", json.name)))?;

    // The codes' bytes may be stored as any type.
    let codes = parts.required("*")?;
    let count = state.shape.iter().try_fold(1usize, |all, &len| all.checked_mul(len));
    let count = count.filter(|count| count.div_ceil(2) == codes.bytes.len() && *count > 0);
    let (Some(count), Some(&k), block @ 1..) = (count, state.shape.last(), state.blocksize) else {
        return Err(codes.unfit(format_args!(
            "have the shape {:?} in blocks of {}",
            state.shape, state.blocksize
        )));
    };
    let blocks = count.div_ceil(block);
    let nested = match (state.nested_blocksize, state.nested_offset) {
        (None, None) => None,
        (Some(block @ 1..), Some(offset)) => Some(Nested {
            table: parts.required("*.nested_quant_map")?.floats()?,
            scales: parts
                .required("*.nested_absmax")?
                .of_type(&["F32"])?
                .of_shape(&[blocks.div_ceil(block)])?,
            block,
            offset: offset as f32,
        }),
        _ => return Err(json.unfit("have both a nested_blocksize and a nested_offset, or neither")),
    };
    let scales =
        parts.required("*.absmax")?.of_type(&[if nested.is_some() { "U8" } else { "F32" }])?;

    // A group lies within one row and one block.
    let group = (1..=block.min(k))
        .rfind(|&it| block.is_multiple_of(it) && k.is_multiple_of(it))
        .unwrap_or(1);
    let table = Codebook::Table(parts.required("*.quant_map")?.floats()?);
    let source = Flattened {
        shape: [count / k, k],
        scheme: Scheme::new(4, table, group, ScaleType::F32),
        block,
        codes: codes.bytes,
        scales: scales.of_shape(&[blocks])?,
        nested,
    };
    Weight::quantised(format, &state.shape, source).map(Some)
}

impl Source for Flattened<'_> {
    fn shape(&self) -> [usize; 2] {
        self.shape
    }

    fn scheme(&self) -> Scheme {
        self.scheme
    }

    fn read(&self, first: usize, rows: Rows) -> Result<()> {
        let (start, Rows { mut codes, numbers: [scales, ..], .. }) = (first * self.shape[1], rows);
        if let (1, Some(code)) = (start % 2, codes.first_mut()) {
            *code = self.codes[start / 2] & 15;
            codes = &mut codes[1..];
        }
        let (bytes, (pairs, last)) = (&self.codes[start.div_ceil(2)..], codes.as_chunks_mut());
        pairs.iter_mut().zip(bytes).for_each(|(pair, byte)| *pair = [byte >> 4, byte & 15]);
        last.iter_mut().for_each(|code| *code = bytes[pairs.len()] >> 4);

        for (place, scale) in (start..).step_by(self.scheme.group).zip(scales) {
            let block = place / self.block;
            *scale = match &self.nested {
                None => f32::from_bits(self.scales.word(block)),
                Some(Nested { table, scales, block: outer, offset }) => {
                    let factor = f32::from_bits(scales.word(block / outer));
                    table[usize::from(self.scales.bytes[block])] * factor + offset
                }
            };
        }
        Ok(())
    }
}
