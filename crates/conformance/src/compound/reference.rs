//! What the output of a compound case must be: sums in f64, with the bounds of `docs/numerics.md`.

use crossgemm_api::{DType, Precision};

use super::{Compound, Gate, Numbers, Scale, Side};
use crate::seeded::{activate, up_factor};

/// A value, and how far a right result may be from it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Near {
    pub value: f64,
    pub error: f64,
}

/// The multiply-adds that are worked out. Of a larger product, some columns in each row are.
const MOST_WORK: usize = 1 << 23;
const EPSILON: f64 = f32::EPSILON as f64;

/// Half a unit in the last place.
fn rounding(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 1.0 / 2048.0,
        DType::BF16 => 1.0 / 256.0,
        _ => EPSILON,
    }
}

impl Near {
    fn rounded(self, dtype: DType) -> Self {
        // The least normal f16 bounds what an underflow loses.
        let size = (self.value.abs() + self.error).max(1.0 / 16384.0);
        Self { error: self.error + rounding(dtype) * size, ..self }
    }
}

impl Compound {
    /// One sum with its bias, for row `line` of matrix `item` of the weights.
    fn sum(&self, side: &Side, item: usize, line: usize, row: &[Near]) -> Near {
        let scale_line = if self.scales[1] == Scale::Blocks { line / 128 } else { line };
        let mut factor = (row.len() + 8) as f64 * EPSILON;
        if self.weights.is_some() {
            factor += rounding(self.inputs[0]);
            // These codes fill a short accumulator.
            factor += if self.precision == Precision::Fp8 { 1.0 / 256.0 } else { 0.0 };
        }
        let bias = side.bias.as_ref().map_or(0.0, |bias| bias.at(item, 0, line));
        let mut sum = Near { value: bias, error: factor * bias.abs() };
        let weights = &side.b.values[(item * side.b.shape[1] + line) * row.len()..];
        for (block, (row, weights)) in row.chunks(128).zip(weights.chunks(128)).enumerate() {
            let scale = side.scale.as_ref().map_or(1.0, |it| it.at(item, scale_line, block));
            for (x, &weight) in row.iter().zip(weights) {
                let weight = f64::from(weight) * scale;
                sum.value += x.value * weight;
                sum.error += (factor * x.value.abs() + x.error) * weight.abs();
            }
        }
        sum
    }

    /// Column `col` of the first product, with `old` added before its activation.
    fn activated(&self, side: &Side, item: usize, col: usize, row: &[Near], old: f64) -> Near {
        let (gate, up) = match self.gate {
            Gate::None => (col, None),
            Gate::Halves => (col, Some(self.n + col)),
            Gate::Interleaved => (2 * col, Some(2 * col + 1)),
        };
        let Near { value, error } = self.sum(side, item, gate, row);
        let up = up.map_or(Near { value: 1.0, error: 0.0 }, |line| {
            let up = self.sum(side, item, line, row);
            Near { value: up_factor(self.activation, up.value), ..up }
        });
        // No activation is steeper than 1.2.
        let gate = activate(self.activation, value + old);
        let error = 1.2 * error + 16.0 * EPSILON * (value.abs() + old.abs());
        Near {
            value: gate * up.value,
            error: error * (up.value.abs() + up.error) + gate.abs() * up.error,
        }
    }

    /// Adds what the precision allows a row to lose. FP8 holds the numbers of the first product.
    fn quantise(&self, row: &mut [Near], is_first: bool) {
        let most = row.iter().fold(0.0, |most, x| (x.value.abs() + x.error).max(most));
        for x in row {
            x.error += match self.precision {
                Precision::Int8 => most / 254.0,
                Precision::Fp8 if !is_first => {
                    (x.value.abs() + x.error) / 16.0 + most / 448.0 / 1024.0
                }
                _ => 0.0,
            };
        }
    }

    fn mixed(&self, numbers: &Numbers, token: usize, x: &[Near]) -> Vec<Near> {
        let mut sums = vec![Near::default(); self.k];
        for place in 0..self.top_k {
            let [expert, weight] = numbers.routing.each_ref().map(|it| it.at(0, token, place));
            let first = |col| self.activated(&numbers.sides[0], expert as usize, col, x, 0.0);
            let mut hidden =
                Vec::from_iter((0..self.n).map(|col| first(col).rounded(self.inputs[0])));
            self.quantise(&mut hidden, false);
            for (col, sum) in sums.iter_mut().enumerate() {
                let term = self
                    .sum(&numbers.sides[1], expert as usize, col, &hidden)
                    .rounded(self.inputs[0]);
                sum.value += weight * term.value;
                sum.error += weight * (term.error + 4.0 * EPSILON * term.value.abs());
            }
        }
        sums
    }

    /// Each element of the output. Those that are not worked out have an infinite error, and a row past
    /// the last group is `None`.
    pub(super) fn expected(&self, numbers: &Numbers) -> Vec<Option<Vec<Near>>> {
        let step = self.work().div_ceil(MOST_WORK);
        let golden: Option<Vec<f64>> = self.golden("c").map(bytemuck::pod_collect_to_vec);
        let one_row = |index: usize| {
            let (item, row) = (index / self.m, index % self.m);
            let scale =
                |inner| numbers.a_scale.as_ref().map_or(1.0, |it| it.at(item, row, inner / 128));
            let value =
                |inner| Near { value: numbers.a.at(item, row, inner) * scale(inner), error: 0.0 };
            let mut x = Vec::from_iter((0..self.k).map(value));
            self.quantise(&mut x, true);
            let mut sums = if self.top_k > 0 {
                self.mixed(numbers, row, &x)
            } else {
                let group = || self.ends.iter().position(|&end| i64::from(end) > row as i64);
                let matrix = if self.ends.is_empty() { item } else { group()? };
                Vec::from_iter((0..self.n).map(|col| {
                    if !(col + 7 * row).is_multiple_of(step) {
                        return Near { value: 0.0, error: f64::INFINITY };
                    }
                    let addend = numbers.addend.at(item, row, col);
                    let own =
                        self.activated(&numbers.sides[0], matrix, col, &x, self.beta * addend);
                    let residual = if self.has_residual { addend } else { 0.0 };
                    Near {
                        value: own.value + residual,
                        error: own.error + EPSILON * residual.abs(),
                    }
                }))
            };
            for (col, sum) in sums.iter_mut().enumerate() {
                sum.value =
                    golden.as_ref().map_or(sum.value, |it| it[index * self.columns() + col]);
                *sum = sum.rounded(self.output);
            }
            Some(sums)
        };
        (0..self.batch * self.m).map(one_row).collect()
    }
}
