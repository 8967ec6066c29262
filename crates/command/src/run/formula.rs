//! The arguments that `run` takes in both commands.

use std::path::PathBuf;

use crossgemm_api::{Activation, DType, c128};
use crossgemm_tensor_files::{Stored, Tensor};

use crate::flags;

pub const HELP: &str = "\
An operand is x.npy, x.npz:NAME or MODEL:NAME, where MODEL is a .safetensors or .gguf file, an index
or a folder; the name may be left out if there is one tensor. With --transpose-b, B may be a quantised
weight. Shapes and types follow numpy.matmul, and integers are multiplied exactly.
The result is activation(alpha·A·B + beta·C + bias) + residual.";

// What is computed, from which files.
#[derive(clap::Args)]
pub struct Formula {
    /// The left operand
    pub a: PathBuf,

    /// The right operand
    pub b: PathBuf,

    /// Swap the last two axes of A
    #[arg(long)]
    pub transpose_a: bool,

    /// Swap the last two axes of B, as for a weight stored n×k
    #[arg(long)]
    pub transpose_b: bool,

    /// Multiply by the complex conjugate of A
    #[arg(long)]
    pub conj_a: bool,

    /// Multiply by the complex conjugate of B
    #[arg(long)]
    pub conj_b: bool,

    /// Multiply an i8 or FP8 A by these scales: one, one for each row, or one for each 128 along k
    /// in each row. A matrix has its axes in the order of A's file
    #[arg(long, value_name = "FILE")]
    pub a_scale: Option<PathBuf>,

    /// The same for B: one, one for each column, or one for each 128 along k in each column or in
    /// each 128 of them
    #[arg(long, value_name = "FILE")]
    pub b_scale: Option<PathBuf>,

    /// Scale the product, by a number such as -2 or 0.5+2j
    #[arg(long, value_name = "X", default_value = "1", allow_hyphen_values = true)]
    #[arg(value_parser = flags::scalar)]
    pub alpha: c128,

    /// Scale the operand of --c
    #[arg(long, value_name = "X", allow_hyphen_values = true, value_parser = flags::scalar)]
    pub beta: Option<c128>,

    /// Add this operand, which is broadcast to the result's shape; needs --beta
    #[arg(long, value_name = "FILE", requires = "beta")]
    pub c: Option<PathBuf>,

    /// Add this vector to every row
    #[arg(long, value_name = "FILE")]
    pub bias: Option<PathBuf>,

    /// Apply this function before the one rounding
    #[arg(long, value_name = "NAME", default_value = "none", ignore_case = true)]
    #[arg(value_parser = flags::activation())]
    pub activation: Activation,

    /// Multiply the activation of the first half of the columns by the second half, as in SwiGLU
    #[arg(long, conflicts_with_all = ["beta", "c"])]
    pub gated: bool,

    /// Add this operand last, after the activation; it is broadcast to the result's shape
    #[arg(long, value_name = "FILE")]
    pub residual: Option<PathBuf>,

    /// Convert A and B to f16, bf16, f32, f64, c64, c128 or i8; also confirms that a V2 .npy holds
    /// bf16 [default: the type that NumPy promotes them to]
    #[arg(long, value_name = "T", value_parser = flags::dtype)]
    pub dtype: Option<DType>,

    /// The result's type, such as f32 from 16-bit inputs or i64 from narrower integers [default:
    /// the inputs' type; i32 for i8; f32 for FP8 or with scales]
    #[arg(long, value_name = "T", value_parser = flags::stored)]
    pub out_dtype: Option<Stored>,
}

impl Formula {
    /// Alpha and beta.
    pub fn scalars(&self) -> [c128; 2] {
        [self.alpha, self.beta.unwrap_or_default()]
    }

    /// An operand that comes through a pipe, if there is one.
    pub fn piped(&self) -> Option<&PathBuf> {
        let others = [&self.a_scale, &self.b_scale, &self.c, &self.bias, &self.residual];
        let mut all = [&self.a, &self.b].into_iter().chain(others.into_iter().flatten());
        all.find(|operand| Tensor::is_piped(operand))
    }
}
