//! Random inputs, and a check of the outputs.

use anyhow::{Result, ensure};
use crossgemm_api::{Element, Layout, bf16, f16};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::Shape;

/// An element type that the benchmarks can fill and check.
pub trait Number: Element {
    /// The relative error of one rounding.
    const ROUNDING: f64;
    /// The element that stands for a standard normal value.
    fn from_normal(value: f64) -> Self;
    /// Its exact value.
    fn value(self) -> f64;
}

macro_rules! numbers {
    ($($type:ty: $rounding:expr, $from:expr;)+) => {$(
        impl Number for $type {
            const ROUNDING: f64 = $rounding;
            fn from_normal(value: f64) -> Self {
                $from(value)
            }
            fn value(self) -> f64 {
                self.into()
            }
        }
    )+};
}
numbers! {
    f16: 1.0 / 2048.0, f16::from_f64;
    bf16: 1.0 / 256.0, bf16::from_f64;
    f32: f32::EPSILON as f64 / 2.0, |x| x as f32;
    f64: f64::EPSILON / 2.0, |x| x;
    i8: 0.0, |x| (x * 40.0) as i8;
    i32: 0.0, |x| x as i32;
}

/// `length` standard normal values. A GPU's clock depends on its data, so zeros would flatter it.
pub fn normal<T: Number>(length: usize, seed: u64) -> Vec<T> {
    let mut values = vec![T::zeroed(); length];
    fill_normal(&mut values, seed);
    values
}

/// As [`normal`], in place. The values repeat after a prime number of them, to be quick to make.
pub fn fill_normal<T: Number>(values: &mut [T], seed: u64) {
    const PERIOD: usize = 262_139;
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut draw = || {
        let (radius, turn): (f64, f64) = (1.0 - random.random::<f64>(), random.random());
        T::from_normal((-2.0 * radius.ln()).sqrt() * (std::f64::consts::TAU * turn).cos())
    };
    let period: Vec<T> = (0..values.len().min(PERIOD)).map(|_| draw()).collect();
    values.chunks_mut(PERIOD).for_each(|part| part.copy_from_slice(&period[..part.len()]));
}

/// Checks the first and last elements of C = A·B, and 62 between, against sums in f64. Each may be
/// off by `tolerance`·Σ|a||b| and its own rounding.
pub fn check<T: Number, C: Number>(
    shape: &Shape,
    a: &[T],
    b: &[T],
    c: &[C],
    tolerance: f64,
) -> Result<()> {
    check_with(shape, c, |place| {
        let (sum, size) = dot(shape, a, b, place);
        (sum, tolerance * size)
    })
}

/// The element of A·B at an item, row and column, and its Σ|a||b|.
pub fn dot<T: Number>(shape: &Shape, a: &[T], b: &[T], [item, row, col]: [usize; 3]) -> (f64, f64) {
    let [a_layout, b_layout, _] = shape.layouts();
    let at = |layout: Layout, row: usize, col: usize| {
        item * layout.batch_stride() as usize
            + row * layout.row_stride() as usize
            + col * layout.col_stride() as usize
    };
    let terms =
        (0..shape.k).map(|p| a[at(a_layout, row, p)].value() * b[at(b_layout, p, col)].value());
    terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()))
}

/// As [`check`], where `wanted` gives the value at an item, row and column, and its allowed error.
pub fn check_with<C: Number>(
    shape: &Shape,
    c: &[C],
    wanted: impl Fn([usize; 3]) -> (f64, f64),
) -> Result<()> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(0);
    let between: Vec<_> = (0..62).map(|_| random.random_range(0..c.len())).collect();
    for index in between.into_iter().chain([0, c.len() - 1]) {
        let (sum, error) =
            wanted([index / shape.n / shape.m, index / shape.n % shape.m, index % shape.n]);
        let (got, bound) = (c[index].value(), error + C::ROUNDING * sum.abs().max(1e-4));
        ensure!(
            (got - sum).abs() <= bound,
            "wrong result: element {index} of {shape} is {got}, not {sum}"
        );
    }
    Ok(())
}
