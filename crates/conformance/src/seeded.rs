//! Pseudo-random operands and their reference product.
//!
//! Each row of A is one of a few dozen distinct rows, picked by a hash of its position, and
//! likewise each column of B. The reference is then a small table however large the product is,
//! and still a misplaced row, column or tile shows.

use crossgemm_api::{Activation, DType, Precision};

use crate::buffer::round;
use crate::case::{Case, Expected, Residual, Values};
use crate::check::bound_factor;
use crate::quantised::Golden;

const DISTINCT_ROWS: usize = 61;
const DISTINCT_COLS: usize = 67;

/// The kind of numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Draw {
    /// Small integers, never 0, whose sums are exact in any order. int8 gets its whole range.
    Integers,
    /// Numbers that use every bit of the type.
    Reals,
}

pub(crate) struct Seeded {
    case: Case,
    draw: Draw,
    /// The distinct rows of A and columns of B, k numbers each.
    lines: [Vec<f64>; 2],
    /// The distinct line that each row of A and column of B is, item after item.
    picks: [Vec<u8>; 2],
    /// Σab and Σ|ab| for each distinct row and column.
    sums: Vec<(f64, f64)>,
}

/// SplitMix64's finaliser over a position, so that any element can be drawn by itself.
pub(crate) fn hash(stream: u64, index: usize) -> u64 {
    let mut x = (index as u64 + (stream << 56)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

fn number(draw: Draw, dtype: DType, bits: u64) -> f64 {
    match (draw, dtype) {
        (_, DType::I8) => f64::from(bits as i8),
        (_, DType::I32) => f64::from(bits as i32 >> 8),
        (Draw::Integers, _) => [-4., -3., -2., -1., 1., 2., 3., 4.][bits as usize % 8],
        (Draw::Reals, _) => round(dtype, bits as i64 as f64 / (1u64 << 63) as f64),
    }
}

/// A row of A that int8 holds exactly: each run of 16 that the weight has together reaches 127.
fn fill_int8(golden: &Golden, seed: usize, row: &mut [f64]) {
    for place in 0..golden.k {
        let value = number(Draw::Integers, DType::I8, hash(8, seed + place)).max(-127.0);
        let column = golden.column_order.as_ref().map_or(place, |order| order[place] as usize);
        row[column] = if place % 16 == 0 { 127f64.copysign(value) } else { value };
    }
}

/// Σab to about twice f64's precision, and Σ|ab|.
fn dot(a: &[f64], b: &[f64], compensate: bool) -> (f64, f64) {
    let (mut sum, mut lost, mut magnitude) = (0f64, 0f64, 0f64);
    for (&a, &b) in a.iter().zip(b) {
        let product = a * b;
        let next = sum + product;
        if compensate {
            let taken = next - sum;
            lost += (sum - (next - taken)) + (product - taken) + a.mul_add(b, -product);
        }
        sum = next;
        magnitude += product.abs();
    }
    (sum + lost, magnitude)
}

const _: () = assert!(Activation::ALL.len() == 6, "give the new activation an arm below");

pub(crate) fn activate(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Relu => x.max(0.0),
        Activation::Gelu => 0.5 * x * libm::erfc(-x * std::f64::consts::FRAC_1_SQRT_2),
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::GeluTanh => {
            let inner = (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3));
            0.5 * x * (1.0 + inner.tanh())
        }
        Activation::SwigluOai => x.min(7.0) / (1.0 + (-1.702 * x.min(7.0)).exp()),
        Activation::None => x,
        _ => unreachable!(),
    }
}

/// What the activation is multiplied by in a gated product.
pub(crate) fn up_factor(activation: Activation, up: f64) -> f64 {
    if activation == Activation::SwigluOai { up.clamp(-7.0, 7.0) + 1.0 } else { up }
}

impl Seeded {
    pub fn new(case: &Case, draw: Draw) -> Self {
        let (k, input) = (case.k, case.types.input);
        let counts = [case.items_of(0) * case.m, case.items_of(1) * case.width()];
        let columns = case.weights.map_or(counts[1].min(DISTINCT_COLS), |golden| golden.n);
        let distinct = [counts[0].min(DISTINCT_ROWS), columns];
        let seed = (case.m * 31 + case.n) * 31 + k;
        let mut lines = [0, 1].map(|side| {
            let draw = |index| number(draw, input, hash(side as u64 + 1, seed + index));
            (0..distinct[side] * k).map(draw).collect::<Vec<_>>()
        });
        let mut picks: [Vec<_>; 2] = [0, 1].map(|side| {
            let pick = |line| match line < distinct[side] {
                true => line as u8,
                false => (hash(side as u64 + 3, line) % distinct[side] as u64) as u8,
            };
            (0..counts[side]).map(pick).collect()
        });
        let may_round = case.types.precision == Precision::Int8;
        if let Some(golden) = case.weights {
            lines[1] = golden.values.iter().map(|&value| value.into()).collect();
            picks[1] = (0..counts[1]).map(|column| golden.row_at(column) as u8).collect();
            if may_round && draw == Draw::Integers {
                lines[0]
                    .chunks_mut(k)
                    .enumerate()
                    .for_each(|(row, a)| fill_int8(golden, seed + row * k, a));
            }
        }
        // Products of narrower types are exact in f64, and their sums far better than f32's.
        let compensate = input == DType::F64 && draw == Draw::Reals;
        let mut sums = vec![(0.0, 0.0); DISTINCT_ROWS * DISTINCT_COLS];
        for (row, a) in lines[0].chunks(k.max(1)).enumerate() {
            for (col, b) in lines[1].chunks(k.max(1)).enumerate() {
                let (sum, mut magnitude) = dot(a, b, compensate);
                if may_round && draw == Draw::Reals {
                    // Each of A may move by half a step of int8, and none is above 1. This is that
                    // error, as a magnitude which the plainest case's bound turns back into it.
                    let plainest =
                        bound_factor(&Case { activation: Activation::None, ..case.clone() });
                    magnitude += b.iter().map(|it| it.abs()).sum::<f64>() / 253.0 / plainest;
                }
                sums[row * DISTINCT_COLS + col] = (sum, magnitude);
            }
        }
        Self { case: case.clone(), draw, lines, picks, sums }
    }

    fn pick(&self, side: usize, item: usize, line: usize) -> usize {
        usize::from(self.picks[side][item * [self.case.m, self.case.width()][side] + line])
    }
}

impl Values for Seeded {
    fn a(&self, item: usize, row: usize, inner: usize) -> f64 {
        self.lines[0][self.pick(0, item, row) * self.case.k + inner]
    }

    fn b(&self, item: usize, inner: usize, col: usize) -> f64 {
        self.lines[1][self.pick(1, item, col) * self.case.k + inner]
    }

    fn c(&self, item: usize, row: usize, col: usize) -> f64 {
        let index = (item * self.case.m + row) * self.case.n + col;
        number(self.draw, self.case.types.output, hash(5, index))
    }

    fn bias(&self, col: usize) -> f64 {
        self.case.bias.map_or(0.0, |(dtype, _)| number(self.draw, dtype, hash(6, col)))
    }

    fn residual(&self, item: usize, row: usize, col: usize) -> f64 {
        let (dtype, item) = match self.case.residual {
            None => return 0.0,
            Some(Residual::InPlace) => return self.c(item, row, col),
            Some(Residual::Apart(dtype, ..)) => (dtype, item),
            Some(Residual::Shared(dtype)) => (dtype, 0),
        };
        number(self.draw, dtype, hash(7, (item * self.case.m + row) * self.case.n + col))
    }

    fn expected(&self, item: usize, row: usize, col: usize) -> Expected {
        let Case { alpha, beta, activation, .. } = self.case;
        let [a, b] = self.case.inputs_of(item);
        let sums = &self.sums[self.pick(0, a, row) * DISTINCT_COLS..];
        let biased = |col| {
            let ((sum, magnitude), bias) = (sums[self.pick(1, b, col)], self.bias(col));
            (alpha * sum + bias, alpha.abs() * magnitude + bias.abs())
        };
        let old = if beta == 0.0 { 0.0 } else { beta * self.c(item, row, col) };
        let (gate, magnitude) = biased(col);
        let (mut value, mut magnitude) = (activate(activation, gate + old), magnitude + old.abs());
        let mut is_exact = self.draw == Draw::Integers
            && self.case.weights.is_none()
            && matches!(activation, Activation::None | Activation::Relu);
        let residual = self.residual(item, row, col);
        if self.case.gated {
            let (sum, of_sum) = biased(self.case.n + col);
            let up = up_factor(activation, sum);
            let of_up = of_sum + f64::from(activation == Activation::SwigluOai);
            magnitude *= up.abs() + bound_factor(&self.case) * of_up;
            magnitude += value.abs() * of_up;
            value *= up;
            // The product of two sums can outgrow f32's integers.
            is_exact &= [value, value + residual].iter().all(|&it| round(DType::F32, it) == it);
        }
        match is_exact {
            true => Expected::Exact(value + residual),
            false => {
                Expected::Near { value: value + residual, magnitude: magnitude + residual.abs() }
            }
        }
    }
}
