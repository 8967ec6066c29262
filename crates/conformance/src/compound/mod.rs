//! Cases with scales, groups of rows or routing: what they are, and their numbers.

mod cases;
mod reference;
mod trial;

use std::sync::LazyLock;

pub(crate) use cases::all;
use crossgemm_api::backend::Features;
use crossgemm_api::{Activation, DType, Device, Precision};
use safetensors::SafeTensors;
pub(crate) use trial::Trial;

use crate::buffer::{decode, round};
use crate::placement::{Route, Spacing};
use crate::quantised::Golden;
use crate::seeded::hash;

/// What `golden/compound.py` wrote: tensors of f32 named `<label> <role>`. The outputs, `c`, are f64.
static GOLDEN: LazyLock<SafeTensors> = LazyLock::new(|| {
    let file = include_bytes!("../../golden/compound.safetensors");
    SafeTensors::deserialize(file).expect("the golden file is valid")
});

/// What shares a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Scale {
    None,
    Tensor,
    /// A row of A, or a column of B.
    Line,
    /// 128 of a line's elements.
    Runs,
    /// 128×128.
    Blocks,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Gate {
    None,
    Halves,
    Interleaved,
}

/// Where the inputs' values come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Data {
    /// Small integers, whose sums in a block of k even a short accumulator holds.
    Seeded,
    Ones,
    /// Each of the 256 codes times 1: in the rows of A for side 0, or in the columns of B.
    Codes(usize),
    /// The golden file, under this label.
    Golden(&'static str),
}

/// A product, or with `top_k` a mixture of experts whose hidden rows have n columns.
#[derive(Clone)]
pub(crate) struct Compound {
    pub is_quick: bool,
    inputs: [DType; 2],
    output: DType,
    precision: Precision,
    batch: usize,
    m: usize,
    n: usize,
    k: usize,
    scales: [Scale; 2],
    /// Those of the groups, or one for each expert, which is not read.
    ends: Vec<i32>,
    top_k: usize,
    gate: Gate,
    activation: Activation,
    has_bias: bool,
    has_residual: bool,
    beta: f64,
    weights: Option<&'static Golden>,
    /// Whether B is stored k×n.
    is_b_by_rows: bool,
    spacing: Spacing,
    route: Route,
    batch_invariant: bool,
    data: Data,
}

/// The numbers of one operand, item after item and row after row.
struct Tensor {
    shape: [usize; 3],
    values: Vec<f32>,
}

impl Tensor {
    /// A side of 1 serves every index.
    #[inline]
    fn at(&self, item: usize, row: usize, col: usize) -> f64 {
        let [items, rows, cols] = self.shape;
        self.values[(item % items * rows + row % rows) * cols + col % cols].into()
    }
}

/// One product's weights, n×k, and what belongs to them.
struct Side {
    b: Tensor,
    scale: Option<Tensor>,
    bias: Option<Tensor>,
}

struct Numbers {
    a: Tensor,
    a_scale: Option<Tensor>,
    /// The second is that of a mixture's down product.
    sides: Vec<Side>,
    /// The residual or the old C.
    addend: Tensor,
    /// A mixture's experts and their weights.
    routing: [Tensor; 2],
}

impl Compound {
    pub fn group(&self) -> &'static str {
        match (self.top_k, self.ends.len()) {
            (0, 0) => "scaled",
            (0, _) => "grouped",
            _ => "moe",
        }
    }

    /// Whether `device` has to run it: the front end builds it from plain products if need be.
    pub fn is_required_of(&self, device: Device) -> bool {
        let floats = Features::F16 | Features::BF16 | Features::F32 | Features::I8;
        let invariance = if self.batch_invariant { Features::BATCH_INVARIANT } else { floats };
        device.library().features().contains(floats | invariance | Features::EPILOGUE)
            && !self.has_bad_ends()
    }

    /// Whether a device that keeps the ends in host memory refuses them.
    fn has_bad_ends(&self) -> bool {
        self.group() == "grouped"
            && (!self.ends.is_sorted() || self.ends.last() != Some(&(self.m as i32)))
    }

    /// Multiply-adds.
    pub fn work(&self) -> usize {
        self.batch * self.m * self.top_k.max(1) * self.width() * self.k
    }

    /// The rows of the weights.
    fn width(&self) -> usize {
        self.n * if self.gate == Gate::None { 1 } else { 2 }
    }

    fn matrices(&self) -> usize {
        self.ends.len().max(self.batch)
    }

    /// The columns of the output.
    fn columns(&self) -> usize {
        if self.top_k > 0 { self.k } else { self.n }
    }

    /// Everything that tells it from the other cases.
    pub fn name(&self) -> String {
        let Self { inputs: [a, b], output, m, n, k, scales: [of_a, of_b], .. } = self;
        let (b, order) = (
            self.weights.map_or(b.name(), |it| &it.label),
            ["nk", "kn"][usize::from(self.is_b_by_rows)],
        );
        let parts = [
            (true, format!("{}/{a}-by-{b}-to-{output}/{m}x{n}x{k}", self.group())),
            (true, format!("{order}/{}/{}", self.spacing.name(), self.route.name())),
            (self.precision != Precision::Native, self.precision.to_string()),
            (self.batch > 1, format!("batch{}", self.batch)),
            (self.scales != [Scale::None; 2], format!("{of_a:?}-{of_b:?}").to_lowercase()),
            (
                !self.ends.is_empty(),
                format!("of{}-to{}", self.ends.len(), self.ends.last().unwrap_or(&0)),
            ),
            (self.top_k > 0, format!("top{}", self.top_k)),
            (self.has_bias, "bias".into()),
            (self.activation != Activation::None, self.activation.to_string()),
            (self.gate != Gate::None, format!("{:?}", self.gate).to_lowercase()),
            (self.has_residual, "residual".into()),
            (self.beta != 0.0, format!("beta{}", self.beta)),
            (self.batch_invariant, "batch-invariant".into()),
            (self.data != Data::Seeded, format!("{:?}", self.data).to_lowercase().replace('"', "")),
        ];
        Vec::from_iter(parts.into_iter().filter_map(|(has, part)| has.then_some(part))).join("/")
    }

    /// The bytes of a golden case's tensor.
    fn golden(&self, role: &str) -> Option<&'static [u8]> {
        let Data::Golden(label) = self.data else { return None };
        GOLDEN.tensor(&format!("{label} {role}")).ok().map(|tensor| tensor.data())
    }

    /// `draw` gets an element's position and random bits.
    fn tensor(
        &self,
        role: &str,
        shape: [usize; 3],
        draw: impl Fn([usize; 3], u64) -> f64,
    ) -> Tensor {
        let stream = role.bytes().map(u64::from).sum::<u64>() % 251;
        let position =
            |index| [index / shape[2] / shape[1], index / shape[2] % shape[1], index % shape[2]];
        let values = match self.golden(role) {
            Some(bytes) => bytemuck::pod_collect_to_vec(bytes),
            None => Vec::from_iter(
                (0..shape.iter().product())
                    .map(|index| draw(position(index), hash(stream, index)) as f32),
            ),
        };
        assert_eq!(
            values.len(),
            shape.iter().product::<usize>(),
            "the golden {role} has its shape"
        );
        Tensor { shape, values }
    }

    fn input(&self, side: usize, role: &str, shape: [usize; 3]) -> Tensor {
        // These keep the sums of 16-bit inputs where the activations bend.
        let unit = if self.inputs[side].size() == 1 { 1.0 } else { [0.25, 1.0 / 32.0][side] };
        self.tensor(role, shape, |[item, line, inner], bits| match (self.data, self.weights) {
            (_, Some(golden)) if side == 1 => {
                golden.values[golden.row_at(item * shape[1] + line) * golden.k + inner].into()
            }
            (Data::Ones, _) => 1.0,
            (Data::Codes(_), _) if inner > 0 => 0.0,
            (Data::Codes(own), _) if own == side => decode(self.inputs[side], line as u64),
            (Data::Codes(_), _) => 1.0,
            // With 7 as a row's greatest number, FP8 holds all the others.
            _ if inner == 0 => 7.0 * unit,
            _ => ((bits % 15) as f64 - 7.0) * unit,
        })
    }

    fn scale(&self, side: usize, items: usize, lines: usize) -> Option<Tensor> {
        let blocks = self.k.div_ceil(128);
        let [lines, blocks] = match self.scales[side] {
            Scale::None => return None,
            Scale::Tensor => [1, 1],
            Scale::Line => [lines, 1],
            Scale::Runs => [lines, blocks],
            Scale::Blocks => [lines.div_ceil(128), blocks],
        };
        let draw = |_, bits| (1.0 + (bits % 1000) as f64 / 333.0) / 32.0;
        Some(self.tensor(["a_scale", "b_scale"][side], [items, lines, blocks], draw))
    }

    fn numbers(&self) -> Numbers {
        let Self { batch, m, n, k, top_k, output, .. } = *self;
        let (matrices, experts) = (self.matrices(), self.ends.len().max(1));
        let real = |_, bits| round(output, (bits % 4001) as f64 / 1000.0 - 2.0);
        let side = |[b, bias]: [&str; 2], [rows, depth]: [usize; 2]| Side {
            b: self.input(1, b, [matrices, rows, depth]),
            scale: self.scale(1, matrices, rows),
            bias: self.has_bias.then(|| self.tensor(bias, [experts, 1, rows], real)),
        };
        let mut sides = vec![side(["b", "bias"], [self.width(), k])];
        sides.extend((top_k > 0).then(|| side(["down", "down_bias"], [k, n])));
        // Low experts get more tokens, and a token may name one twice.
        let expert =
            |_, bits: u64| (bits % experts as u64).min((bits >> 32) % experts as u64) as f64;
        Numbers {
            a: self.input(0, "a", [batch, m, k]),
            a_scale: self.scale(0, batch, m),
            sides,
            addend: self.tensor("addend", [batch, m, self.columns()], real),
            routing: [
                self.tensor("experts", [1, m, top_k], expert),
                self.tensor("weights", [1, m, top_k], |_, bits| (1 + bits % 64) as f64 / 64.0),
            ],
        }
    }
}
