//! The steps between the products, on the host and in f32.

use crossgemm::{Element, bf16, f16};

/// A type that products take.
pub trait Float: Element {
    fn from_f32(value: f32) -> Self;
}

impl Float for f32 {
    fn from_f32(value: f32) -> Self {
        value
    }
}

impl Float for f16 {
    fn from_f32(value: f32) -> Self {
        f16::from_f32(value)
    }
}

impl Float for bf16 {
    fn from_f32(value: f32) -> Self {
        bf16::from_f32(value)
    }
}

/// RMSNorm: divides each row by its root mean square, and multiplies it by the `gains`.
pub fn normalise<T: Float>(rows: &[f32], gains: &[f32], epsilon: f32) -> Vec<T> {
    let one = |row: &[f32]| {
        let mean = row.iter().map(|x| x * x).sum::<f32>() / row.len() as f32;
        let scale = 1.0 / (mean + epsilon).sqrt();
        Vec::from_iter(row.iter().zip(gains).map(|(x, gain)| T::from_f32(x * scale * gain)))
    };
    rows.chunks(gains.len()).flat_map(one).collect()
}

/// The rotary position embedding, which turns pairs of a head's numbers by the token's position.
pub struct Rotary {
    pub frequencies: Vec<f64>,
    /// llama.cpp orders the rows of the queries' and keys' weights so that a pair is two neighbours.
    /// For Transformers it is one number from each half of the head.
    pub pairs_neighbours: bool,
}

impl Rotary {
    /// Turns every head of rows of `width` numbers, of which the first is at `position`.
    pub fn apply<T: Float>(&self, mut rows: Vec<f32>, width: usize, position: usize) -> Vec<T> {
        let pairs = self.frequencies.len();
        let (step, apart) = if self.pairs_neighbours { (2, 1) } else { (1, pairs) };
        for (position, row) in (position..).zip(rows.chunks_mut(width)) {
            for (pair, frequency) in self.frequencies.iter().enumerate() {
                let (sin, cos) = (position as f64 * frequency).sin_cos();
                let (sin, cos, at) = (sin as f32, cos as f32, pair * step);
                for head in row.chunks_mut(2 * pairs) {
                    let (x, y) = (head[at], head[at + apart]);
                    (head[at], head[at + apart]) = (x * cos - y * sin, x * sin + y * cos);
                }
            }
        }
        rows.into_iter().map(T::from_f32).collect()
    }
}

/// The softmax of each head's scores, where the last `new` of `length` tokens each have a row. A token
/// gives no weight to those after it.
pub fn causal_softmax<T: Float>(mut scores: Vec<f32>, new: usize, length: usize) -> Vec<T> {
    for (index, row) in scores.chunks_mut(length).enumerate() {
        let (seen, later) = row.split_at_mut(length - new + index % new + 1);
        let most = seen.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        seen.iter_mut().for_each(|score| *score = (*score - most).exp());
        let sum: f32 = seen.iter().sum();
        seen.iter_mut().for_each(|score| *score /= sum);
        later.fill(0.0);
    }
    scores.into_iter().map(T::from_f32).collect()
}

/// The token with the greatest logit, if all are finite.
pub fn likeliest(logits: &[f32]) -> Option<u32> {
    let best = (0..).zip(logits).min_by(|(_, x), (_, y)| y.total_cmp(x))?;
    logits.iter().all(|logit| logit.is_finite()).then_some(best.0)
}
