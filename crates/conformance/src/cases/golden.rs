//! Cases whose answers come from the NumPy scripts in `golden/`.
//!
//! A golden file is safetensors with the metadata `format` = `1`. Every other metadata entry is a
//! case: its key is the case's label, and its value is
//! `<output type> <precision> <activation> <alpha> <beta>`. The case's tensors are `<label>:a` and
//! `:b`, optionally `:c` and `:bias`, all batch × rows × columns, and one kind of answer:
//!
//! | Tensors | Each element must be |
//! |---|---|
//! | `:exact` | this value, rounded once |
//! | `:near`, `:magnitude` | this value within the bound |
//! | `:bits`, in the output's type | these very bits |

use std::sync::Arc;

use crossgemm_api::DType;
use safetensors::{Dtype, SafeTensors};

use super::TRANSPOSES;
use crate::buffer::decode;
use crate::case::{Case, Data, Expected, Types, Values};
use crate::placement::{Route, Spacing};

/// Every golden file. One for another precision only needs adding here.
const FILES: &[&[u8]] = &[
    include_bytes!("../../golden/native.safetensors"),
    include_bytes!("../../golden/reproducible.safetensors"),
];

struct Tensor {
    dtype: DType,
    shape: [usize; 3],
    bytes: &'static [u8],
}

impl Tensor {
    fn find(file: &SafeTensors<'static>, label: &str, part: &str) -> Option<Self> {
        let tensor = file.tensor(&format!("{label}:{part}")).ok()?;
        let dtype = match tensor.dtype() {
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            Dtype::F32 => DType::F32,
            Dtype::F64 => DType::F64,
            Dtype::I8 => DType::I8,
            Dtype::I32 => DType::I32,
            _ => return None,
        };
        Some(Self { dtype, shape: tensor.shape().try_into().ok()?, bytes: tensor.data() })
    }

    fn bits(&self, item: usize, row: usize, col: usize) -> u64 {
        let ([batch, rows, cols], size) = (self.shape, self.dtype.size());
        let bytes = &self.bytes[((item % batch * rows + row) * cols + col) * size..][..size];
        bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte))
    }

    fn get(&self, item: usize, row: usize, col: usize) -> f64 {
        decode(self.dtype, self.bits(item, row, col))
    }
}

enum Answer {
    Exact(Tensor),
    Near(Tensor, Tensor),
    Bits(Tensor),
}

struct Golden {
    a: Tensor,
    b: Tensor,
    c: Option<Tensor>,
    bias: Option<Tensor>,
    answer: Answer,
}

impl Values for Golden {
    fn a(&self, item: usize, row: usize, inner: usize) -> f64 {
        self.a.get(item, row, inner)
    }

    fn b(&self, item: usize, inner: usize, col: usize) -> f64 {
        self.b.get(item, inner, col)
    }

    fn c(&self, item: usize, row: usize, col: usize) -> f64 {
        self.c.as_ref().map_or(0.0, |c| c.get(item, row, col))
    }

    fn bias(&self, col: usize) -> f64 {
        self.bias.as_ref().map_or(0.0, |bias| bias.get(0, 0, col))
    }

    fn expected(&self, item: usize, row: usize, col: usize) -> Expected {
        match &self.answer {
            Answer::Exact(value) => Expected::Exact(value.get(item, row, col)),
            Answer::Near(value, magnitude) => Expected::Near {
                value: value.get(item, row, col),
                magnitude: magnitude.get(item, row, col),
            },
            Answer::Bits(bits) => Expected::Bits(bits.bits(item, row, col)),
        }
    }
}

fn case(file: &SafeTensors<'static>, label: &str, options: &str) -> Option<Case> {
    let options: Vec<_> = options.split(' ').collect();
    let [output, precision, activation, alpha, beta] = options[..] else { return None };
    let tensor = |part| Tensor::find(file, label, part);
    let answer = tensor("exact").map(Answer::Exact).or_else(|| tensor("bits").map(Answer::Bits));
    let answer = answer.or_else(|| Some(Answer::Near(tensor("near")?, tensor("magnitude")?)))?;
    let golden =
        Golden { a: tensor("a")?, b: tensor("b")?, c: tensor("c"), bias: tensor("bias"), answer };

    let ([a_batch, m, k], [b_batch, _, n]) = (golden.a.shape, golden.b.shape);
    let types = Types::of(golden.a.dtype).to(output.parse().ok()?).with(precision.parse().ok()?);
    // What follows a `#` only keeps the keys apart; the case's name has the types anyway.
    let mut case = Case::new(label.split('#').next()?, types, [m, n, k])
        .batches([a_batch, b_batch])
        .scalars(alpha.parse().ok()?, beta.parse().ok()?)
        .activation(activation.parse().ok()?);
    case.bias = golden.bias.as_ref().map(|bias| (bias.dtype, Spacing::Dense));
    Some(case.data(Data::Given(Arc::new(golden))))
}

fn read(bytes: &'static [u8]) -> Option<Vec<Case>> {
    let (_, header) = SafeTensors::read_metadata(bytes).ok()?;
    let mut entries: std::collections::BTreeMap<_, _> =
        header.metadata().clone()?.into_iter().collect();
    entries.remove("format").filter(|format| format == "1")?;
    let file = SafeTensors::deserialize(bytes).ok()?;
    entries.iter().map(|(label, options)| case(&file, label, options)).collect()
}

/// The cases as their files hold them.
pub(super) fn stored() -> impl Iterator<Item = Case> {
    FILES.iter().flat_map(|file| read(file).expect("the golden files are valid"))
}

pub(super) fn cases() -> Vec<Case> {
    let presentations = |case: Case| {
        let mut cases = Vec::from(TRANSPOSES.map(|order| case.clone().order(order)));
        cases[0] = cases[0].clone().quick_if(true);
        cases.push(case.clone().spaced(Spacing::Dense).route(Route::Host));
        cases.push(case.order(b"ntt").spaced(Spacing::Odd).route(Route::Packed));
        cases
    };
    stored().flat_map(presentations).collect()
}
