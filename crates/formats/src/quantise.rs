//! Rounding a dense weight to the nearest values of a format.

use crossgemm_api::quant::{Codebook, Rows, ScaleType, Scheme, Shift, Source};
use crossgemm_api::{Error, Matrix, Result};

use crate::codes::E2M1;
use crate::named::TARGETS;
use crate::stack::Pieces;

/// The rows of `fp8-block` that share their scales.
const BLOCK_ROWS: usize = 128;

/// The scales are worked out at the start, and the codes whenever rows are read.
pub struct Quantiser<'a> {
    values: Pieces<'a>,
    shape: [usize; 2],
    scheme: Scheme,
    /// For each row and group, the least and greatest of its values and 0.
    ranges: Vec<f32>,
}

/// Rounds a small number to the nearest integer, in a way that is vectorised.
#[inline(always)]
fn nearest(value: f32) -> i32 {
    const SHIFT: f32 = (3 << 22) as f32;
    ((value + SHIFT).to_bits() as i32).wrapping_sub(SHIFT.to_bits() as i32)
}

impl<'a> Quantiser<'a> {
    /// `shape` counts the rows of all the matrices, each of which has `n`.
    pub fn new(values: Pieces<'a>, shape: [usize; 2], n: usize, format: &str) -> Result<Self> {
        let (_, mut scheme) =
            *TARGETS.iter().find(|(name, _)| *name == format).ok_or_else(|| {
                let known = TARGETS.map(|(name, _)| name).join(", ");
                Error::invalid(format!("cannot quantise to `{format}`; use one of {known}"))
            })?;
        let ([rows, k], mut row) = (shape, vec![0.0; shape[1]]);
        let each = 2 * k.div_ceil(scheme.group);
        let mut ranges = Matrix::<f32>::zeros(rows, each)?.into_vec();
        for (index, ranges) in ranges.chunks_mut(each).enumerate() {
            values.read(index * k, &mut row);
            for (group, range) in row.chunks(scheme.group).zip(ranges.chunks_mut(2)) {
                // The bits of magnitudes are ordered as they are, with infinity and NaN last.
                let most = |sign: u32| {
                    let size = |it: &f32| ((it.to_bits() ^ sign) as i32).max(0);
                    f32::from_bits(group.iter().map(size).fold(0, i32::max) as u32)
                };
                range.copy_from_slice(&[-most(1 << 31), most(0)]);
            }
            if !ranges.iter().all(|it| it.is_finite()) {
                return Err(Error::invalid(format!(
                    "row {index} of the weight is not finite in f32"
                )));
            }
        }
        let blocks = ranges.chunks_mut(n * each).flat_map(|it| it.chunks_mut(BLOCK_ROWS * each));
        for block in blocks.filter(|_| format == "fp8-block") {
            for place in 0..each {
                let widest =
                    block[place..].iter().step_by(each).max_by(|x, y| x.abs().total_cmp(&y.abs()));
                let widest = widest.copied().unwrap_or(0.0);
                block[place..].iter_mut().step_by(each).for_each(|it| *it = widest);
            }
        }
        // bf16 has the range that f16 lacks.
        let suits_f16 = |it: &[f32]| it[0] == it[1] || (1e-3..9e5).contains(&(it[1] - it[0]));
        if scheme.scale_type == ScaleType::F16 && !ranges.chunks(2).all(suits_f16) {
            scheme.scale_type = ScaleType::BF16;
        }
        Ok(Self { values, shape, scheme, ranges })
    }

    /// What the codes and scales would take in a file.
    pub fn bytes(&self) -> usize {
        let [rows, k] = self.shape;
        let numbers: usize =
            self.scheme.numbers(k).iter().map(|(kind, each)| kind.size() * each).sum();
        rows * ((k * self.scheme.bits as usize).div_ceil(8) + numbers)
    }

    /// The scale of a group whose values are from `least` to `most`.
    fn scale(&self, [least, most]: [f32; 2]) -> f32 {
        let (kind, size) = (self.scheme.scale_type, most.max(-least));
        let wanted = match self.scheme.codebook {
            Codebook::Unsigned => most / 15.0 - least / 15.0,
            Codebook::Signed => size / 127.0,
            // As in the OCP's specification: the largest value gets FP4's highest exponent.
            Codebook::Table(_) => return kind.decode(kind.encode(size).saturating_sub(2)),
            _ => size / 448.0,
        };
        // Rounded up, it still reaches every value.
        let bits = kind.encode(wanted);
        kind.decode(bits + u32::from(kind.decode(bits) < wanted || bits == 0))
    }

    fn encode(&self, values: &[f32], scale: f32, zero_point: i32, codes: &mut [u8]) {
        let pairs = codes.iter_mut().zip(values.iter().map(|value| value / scale));
        match self.scheme.codebook {
            Codebook::Unsigned => {
                pairs.for_each(|(code, x)| *code = (nearest(x) + zero_point).clamp(0, 15) as u8)
            }
            Codebook::Signed => {
                pairs.for_each(|(code, x)| *code = (nearest(x).clamp(-127, 127) + 128) as u8)
            }
            Codebook::Table(_) => pairs.for_each(|(code, x)| {
                // A tie goes to the even code.
                let passes = |below: usize| {
                    let middle = (E2M1[below] + E2M1[below + 1]) / 2.0;
                    u8::from(if below % 2 == 1 { x.abs() >= middle } else { x.abs() > middle })
                };
                *code = (0..7).map(passes).sum::<u8>() | u8::from(x.is_sign_negative()) << 3;
            }),
            _ => pairs.for_each(|(code, x)| *code = ScaleType::E4M3.encode(x) as u8),
        }
    }
}

impl Source for Quantiser<'_> {
    fn shape(&self) -> [usize; 2] {
        self.shape
    }

    fn scheme(&self) -> Scheme {
        self.scheme
    }

    fn read(&self, first: usize, rows: Rows) -> Result<()> {
        let (k, group, [scales, zero_points, ..]) =
            (self.shape[1], self.scheme.group, rows.numbers);
        let (groups, mut values) = (k.div_ceil(group), vec![0.0; k]);
        let ranges = &self.ranges.as_chunks().0[first * groups..];
        for (row, codes) in rows.codes.chunks_mut(k).enumerate() {
            self.values.read((first + row) * k, &mut values);
            for (own, (values, codes)) in
                (row * groups..).zip(values.chunks(group).zip(codes.chunks_mut(group)))
            {
                scales[own] = self.scale(ranges[own]);
                let zero_point = nearest(-ranges[own][0] / scales[own]);
                if self.scheme.shift == Shift::ZeroPoint {
                    zero_points[own] = zero_point as f32;
                }
                self.encode(values, scales[own], zero_point, codes);
            }
        }
        Ok(())
    }
}
