//! The suite's shapes, and how their operands lie in memory.

use crossgemm::Layout;
use crossgemm_benches::Shape;

/// These are not in `shapes.csv`, whose operands are all separate matrices.
const GRAMS: [&str; 2] = ["gram,1,1000,1000,500,nk", "gram,1,200,200,5000,kn"];

pub fn shapes() -> Vec<Shape> {
    let grams = GRAMS.map(|row| row.parse().expect("it is well formed"));
    Shape::suite("cpu").into_iter().chain(grams).collect()
}

/// Whether A is B's own memory, transposed: A·Aᵀ if B is `nk`, and Bᵀ·B if it is `kn`.
#[inline]
pub fn is_gram(shape: &Shape) -> bool {
    shape.class == "gram" && shape.m == shape.n && shape.batch == 1
}

/// Those of A, B and C.
pub fn layouts(shape: &Shape) -> [Layout; 3] {
    let [a, b, c] = shape.layouts();
    [if is_gram(shape) { b.t() } else { a }, b, c]
}
