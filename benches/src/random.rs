//! Shapes that nothing was tuned on.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::{BLayout, Shape};

/// A name, the ranges of batch, m, n and k, and what n and k are multiples of.
pub type Class = (&'static str, [(u32, u32); 4], usize);

/// The classes for a CPU.
pub const CPU: &[Class] = &[
    ("tiny", [(1, 1), (2, 40), (2, 40), (2, 40)], 1),
    ("small", [(1, 1), (40, 250), (40, 250), (40, 250)], 1),
    ("large", [(1, 1), (250, 1400), (250, 1400), (250, 1400)], 1),
    ("prefill", [(1, 1), (17, 300), (700, 5000), (500, 3000)], 1),
    ("decode", [(1, 1), (1, 16), (1000, 8000), (1000, 6000)], 1),
    ("tall", [(1, 1), (1000, 20000), (1, 48), (16, 1000)], 1),
    ("deep", [(1, 1), (4, 100), (4, 100), (5000, 60000)], 1),
    ("shallow", [(1, 1), (200, 2000), (200, 2000), (2, 64)], 1),
    ("batched", [(8, 300), (8, 200), (8, 200), (8, 130)], 1),
    ("any", [(1, 1), (1, 2000), (1, 2000), (1, 2000)], 1),
    ("vector", [(1, 1), (1, 1), (30, 6000), (30, 6000)], 1),
    ("dot", [(1, 1), (1, 1), (1, 1), (1000, 10_000_000)], 1),
    ("outer", [(1, 1), (30, 4000), (30, 4000), (1, 1)], 1),
    ("n3", [(1, 1), (100, 30000), (3, 3), (3, 1000)], 1),
    ("k3", [(1, 1), (100, 30000), (3, 1000), (3, 3)], 1),
    ("gram", [(1, 1), (20, 1500), (20, 1500), (20, 5000)], 1),
];

/// The classes for a GPU.
pub const GPU: &[Class] = &[
    ("small", [(1, 1), (64, 1000), (64, 1000), (64, 1000)], 8),
    ("medium", [(1, 1), (700, 3000), (700, 3000), (700, 3000)], 8),
    ("large", [(1, 1), (2500, 8000), (2500, 8000), (2000, 8000)], 64),
    ("prefill", [(1, 1), (65, 2500), (2000, 20000), (2000, 14000)], 128),
    ("decode", [(1, 1), (1, 64), (1500, 30000), (1500, 16000)], 128),
    ("tall", [(1, 1), (3000, 60000), (8, 128), (256, 8000)], 8),
    ("deep", [(1, 1), (32, 700), (32, 700), (8000, 100000)], 8),
    ("shallow", [(1, 1), (2000, 12000), (2000, 12000), (16, 512)], 16),
    ("batched", [(8, 600), (16, 600), (16, 600), (16, 256)], 8),
    ("odd", [(1, 1), (100, 5000), (100, 5000), (100, 5000)], 1),
];

/// `count` shapes, taken in turn from each class with sides drawn log-uniformly.
pub fn shapes(classes: &[Class], count: usize, seed: u64) -> Vec<Shape> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    let draw = |&(class, ranges, grain): &Class| {
        let [batch, m, n, k] = ranges.map(|(low, high)| {
            let (low, high) = (f64::from(low), f64::from(high));
            (low * (high / low).powf(random.random())).round() as usize
        });
        let b_layout = if random.random() { BLayout::Kn } else { BLayout::Nk };
        let [n, k] = [n, k].map(|side| side.next_multiple_of(grain));
        let n = if class == "gram" { m } else { n };
        Shape { class: class.to_owned(), batch, m, n, k, b_layout }
    };
    classes.iter().cycle().take(count).map(draw).collect()
}

/// The n and k of linear layers in public models: Llama 3 (8B, 70B, 1B), Llama 2 13B, Qwen2.5 (7B, 14B,
/// 32B), Gemma 2 (9B, 27B), Phi-3 and Mistral Small. Each has its attention's input and output, its
/// gate and up together, and its down projection.
#[rustfmt::skip]
const MODELS: &[[[usize; 2]; 4]] = &[
    [[6144, 4096], [4096, 4096], [28672, 4096], [4096, 14336]],
    [[10240, 8192], [8192, 8192], [57344, 8192], [8192, 28672]],
    [[3072, 2048], [2048, 2048], [16384, 2048], [2048, 8192]],
    [[15360, 5120], [5120, 5120], [27648, 5120], [5120, 13824]],
    [[4608, 3584], [3584, 3584], [37888, 3584], [3584, 18944]],
    [[7168, 5120], [5120, 5120], [27648, 5120], [5120, 13824]],
    [[7168, 5120], [5120, 5120], [55296, 5120], [5120, 27648]],
    [[8192, 3584], [3584, 4096], [28672, 3584], [3584, 14336]],
    [[8192, 4608], [4608, 4096], [73728, 4608], [4608, 36864]],
    [[9216, 3072], [3072, 3072], [16384, 3072], [3072, 8192]],
    [[6144, 5120], [5120, 4096], [65536, 5120], [5120, 32768]],
];
const LAYERS: [&str; 4] = ["qkv", "out", "gate-up", "down"];

/// `count` linear layers of public models, each kind in turn, with m drawn log-uniformly from 1 to 4096.
pub fn layers(count: usize, seed: u64) -> Vec<Shape> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    let draw = |(kind, class): (usize, &&str)| {
        let [n, k] = MODELS[random.random_range(0..MODELS.len())][kind];
        let m = 4096f64.powf(random.random()).round() as usize;
        Shape { class: (*class).to_owned(), batch: 1, m, n, k, b_layout: BLayout::Nk }
    };
    LAYERS.iter().enumerate().cycle().take(count).map(draw).collect()
}
