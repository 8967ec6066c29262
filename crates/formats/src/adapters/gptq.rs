//! GPTQ and AWQ, which store the weight transposed. Both have `qweight`, `qzeros` and `scales`.

use crossgemm_api::quant::{Codebook, Rows, Scheme, Shift, Source};
use crossgemm_api::{Error, Result};
use serde::Deserialize;
use serde_json::Value;

use super::Parts;
use crate::codes::{column_order, reorder, spread_nibbles};
use crate::{Tensor, Weight};

/// The nibble of an AWQ word that holds each of its eight rows.
const AWQ_NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

#[derive(Deserialize)]
struct Config {
    quant_method: Option<String>,
    #[serde(alias = "w_bit")]
    bits: u32,
    /// −1 stands for k.
    #[serde(alias = "q_group_size")]
    group_size: i64,
    /// GPTQ's.
    desc_act: Option<bool>,
    checkpoint_format: Option<String>,
    format: Option<String>,
    #[serde(default)]
    is_marlin_format: bool,
    #[serde(default)]
    meta: Value,
    /// AWQ's.
    version: Option<Value>,
    zero_point: Option<bool>,
}

/// How the zero points are stored.
#[derive(Clone, Copy, PartialEq)]
enum Variant {
    /// Less one in every field of the word.
    GptqV1,
    GptqV2,
    Awq,
}

struct Transposed<'a> {
    variant: Variant,
    shape: [usize; 2],
    scheme: Scheme,
    codes: Tensor<'a>,
    zero_points: Tensor<'a>,
    scales: Tensor<'a>,
    order: Option<Vec<u32>>,
}

impl Config {
    fn variant(&self, parts: &Parts) -> Result<Variant> {
        // The files that hold nothing but these settings once had no method, but keys of their own.
        let by_keys = if self.desc_act.is_some() {
            "gptq"
        } else if self.zero_point.is_some() {
            "awq"
        } else {
            "an unnamed method"
        };
        let method = self.quant_method.as_deref().unwrap_or(by_keys).to_lowercase();
        let format = self.checkpoint_format.as_deref().or(self.format.as_deref());
        let layout = match &*method {
            "gptq" if self.is_marlin_format => "marlin",
            "gptq" => format.unwrap_or("gptq"),
            "awq" => self.version.as_ref().and_then(Value::as_str).or(format).unwrap_or("gemm"),
            _ => return Err(parts.unsupported(method)),
        };
        match (&*method, &*layout.to_lowercase(), self.bits) {
            ("gptq", "gptq", 2 | 4 | 8) => Ok(Variant::GptqV1),
            ("gptq", "gptq_v2", 2 | 4 | 8) => Ok(Variant::GptqV2),
            ("awq", "gemm", 4) if self.zero_point != Some(false) => Ok(Variant::Awq),
            ("awq", "gemm", 4) => Err(parts.unsupported("awq without zero points")),
            (_, layout, bits) => Err(parts
                .unsupported(format_args!("{method} in {bits} bits and the layout `{layout}`"))),
        }
    }

    /// GPTQModel from 0.9 on subtracts from the whole word, so a zero point of 0 borrows from the next.
    fn borrows(&self) -> bool {
        let tools = &self.meta["quantizer"];
        tools.as_array().map_or(std::slice::from_ref(tools), Vec::as_slice).iter().any(|tool| {
            let version = tool.as_str().and_then(|it| it.strip_prefix("gptqmodel:")).unwrap_or("");
            Vec::from_iter(version.split('.').map_while(|it| it.parse::<u32>().ok())) >= vec![0, 9]
        })
    }
}

pub fn weight<'a>(parts: &Parts<'a, '_>) -> Result<Option<Weight<'a>>> {
    let Some(codes) = parts.optional("qweight")? else { return Ok(None) };
    let config: Config = parts.required_config("the method (GPTQ or AWQ) and the layout")?;
    let (variant, bits) = (config.variant(parts)?, config.bits);
    let (per_word, [rows, columns]) = (32 / bits as usize, codes.of_type(&["I32"])?.matrix()?);
    let g_idx = match config.desc_act {
        _ if variant == Variant::Awq => None,
        Some(true) => Some(parts.required("g_idx")?),
        _ => parts.optional("g_idx")?,
    };
    let [n, k] = match (variant, g_idx.and_then(|it| it.shape.first())) {
        (Variant::Awq, _) => [columns * per_word, rows],
        (_, Some(&k)) if k.div_ceil(per_word) == rows => [columns, k],
        _ => [columns, rows * per_word],
    };
    let group = match config.group_size {
        -1 => k,
        size @ 1.. => size as usize,
        size => return Err(Error::invalid(format!("the group_size is {size}"))),
    };
    let scales = parts.required("scales")?.of_shape(&[k.div_ceil(group), n])?;
    let zero_points = parts.required("qzeros")?.of_type(&["I32"])?;
    let source = Transposed {
        variant,
        shape: [n, k],
        scheme: Scheme::new(bits, Codebook::Unsigned, group, scales.scale_type()?)
            .with_shift(Shift::ZeroPoint),
        codes,
        zero_points: zero_points.of_shape(&[k.div_ceil(group), n.div_ceil(per_word)])?,
        scales,
        order: g_idx.map(|it| column_order(it, k, group)).transpose()?.flatten(),
    };
    if variant == Variant::GptqV1 && !config.borrows() && source.has_wrapped_zero_point() {
        return Err(Error::unsupported(format!(
            "`{}` has a zero point of 0 in GPTQ's first format, which tools store in different \
             ways, and the configuration does not name GPTQModel 0.9 or later as the quantizer; \
             convert it to gptq_v2 with the tool that wrote it",
            zero_points.name
        )));
    }
    let method = if variant == Variant::Awq { "awq" } else { "gptq" };
    Weight::quantised(&format!("{method}-int{bits}"), &[n, k], source).map(Some)
}

/// Transposes eight words of eight bytes.
#[inline(always)]
fn transpose(words: &mut [u64; 8]) {
    for (step, mask) in [(1, 0x00ff_00ff_00ff_00ff), (2, 0x0000_ffff_0000_ffff), (4, 0xffff_ffff)] {
        for row in (0..8).filter(|row| row & step == 0) {
            let swapped = (words[row] >> (8 * step) ^ words[row + step]) & mask;
            words[row] ^= swapped << (8 * step);
            words[row + step] ^= swapped;
        }
    }
}

impl Transposed<'_> {
    fn per_word(&self) -> usize {
        32 / self.scheme.bits as usize
    }

    #[inline(always)]
    fn field(&self, word: u32, index: usize) -> u32 {
        word >> (index as u32 * self.scheme.bits) & ((1 << self.scheme.bits) - 1)
    }

    fn has_wrapped_zero_point(&self) -> bool {
        let wraps = |word: u32| (0..self.per_word()).any(|it| self.field(!word, it) == 0);
        (0..self.zero_points.bytes.len() / 4).any(|index| wraps(self.zero_points.word(index)))
    }

    fn zero_point(&self, row: usize, group: usize) -> u32 {
        let (words, own) = (self.shape[0].div_ceil(self.per_word()), row % self.per_word());
        let word = self.zero_points.word(group * words + row / self.per_word());
        match self.variant {
            Variant::GptqV1 => {
                self.field(word.wrapping_add(u32::MAX / self.field(u32::MAX, 0)), own)
            }
            Variant::GptqV2 => self.field(word, own),
            Variant::Awq => self.field(word, AWQ_NIBBLES[own]),
        }
    }

    /// A word of GPTQ has a run of one row's codes. They are gathered a cache line of rows at a time.
    fn read_gptq(&self, first: usize, codes: &mut [u8]) {
        const ROWS: usize = 16;
        let ([n, k], words) = (self.shape, self.codes.shape[0]);
        let (mut gathered, stored) =
            (vec![[0; 4]; ROWS * (words + 16)], self.codes.bytes.as_chunks().0);
        for (top, codes) in (first..).step_by(ROWS).zip(codes.chunks_mut(ROWS * k)) {
            for (index, line) in stored[top..].chunks(n).enumerate() {
                let places = gathered[index..].iter_mut().step_by(words + 16);
                places.zip(line).for_each(|(place, word)| *place = *word);
            }
            for (codes, row) in codes.chunks_mut(k).zip(gathered.chunks(words + 16)) {
                crate::codes::unpack(self.scheme.bits, row.as_flattened(), codes);
            }
        }
    }

    /// A word of AWQ has one column of eight rows. They are read in squares of eight words.
    fn read_awq(&self, first: usize, codes: &mut [u8]) {
        let ([n, k], rows) = (self.shape, first..first + codes.len() / self.shape[1]);
        // Gathered in a loop of their own, the words' cache misses overlap.
        let (span, stored) =
            (rows.start / 8..rows.end.div_ceil(8), self.codes.bytes.as_chunks::<4>().0);
        let mut gathered = Vec::with_capacity(k * span.len());
        stored.chunks(n / 8).for_each(|line| gathered.extend_from_slice(&line[span.clone()]));
        for left in (0..k).step_by(8) {
            for (own, across) in span.clone().enumerate() {
                let word = |column: usize| {
                    u32::from_le_bytes(gathered[(left + column).min(k - 1) * span.len() + own])
                };
                let mut square = std::array::from_fn(|column| spread_nibbles(word(column)));
                transpose(&mut square);
                for (row, nibble) in
                    (8 * across..).zip(AWQ_NIBBLES).filter(|it| rows.contains(&it.0))
                {
                    let (place, run) =
                        (&mut codes[(row - first) * k..][left..k], square[nibble].to_le_bytes());
                    match place.first_chunk_mut() {
                        Some(whole) => *whole = run,
                        None => place.copy_from_slice(&run[..k - left]),
                    }
                }
            }
        }
    }
}

impl Source for Transposed<'_> {
    fn shape(&self) -> [usize; 2] {
        self.shape
    }

    fn scheme(&self) -> Scheme {
        self.scheme
    }

    fn column_order(&self) -> Option<&[u32]> {
        self.order.as_deref()
    }

    fn read(&self, first: usize, rows: Rows) -> Result<()> {
        let Rows { count, codes, numbers: [scales, zero_points, ..], .. } = rows;
        match self.variant {
            Variant::Awq => self.read_awq(first, codes),
            _ => self.read_gptq(first, codes),
        }
        reorder(self.column_order(), codes);
        let ([n, k], kind, mut run) = (self.shape, self.scheme.scale_type, vec![0.0; count]);
        let groups = k.div_ceil(self.scheme.group);
        for group in 0..groups {
            kind.read(&self.scales.bytes[(group * n + first) * kind.size()..], &mut run);
            for (row, &scale) in run.iter().enumerate() {
                scales[row * groups + group] = scale;
                zero_points[row * groups + group] = self.zero_point(first + row, group) as f32;
            }
        }
        Ok(())
    }
}
