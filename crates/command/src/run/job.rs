//! From the arguments to checked shapes and types. Only headers are read here.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use crossgemm_broadcast::{Matmul, Strided, Tuple, output_shape};
use crossgemm_tensor_files::{Draft, Stored, Tensor, input_type};

use super::blocks::Addend;
use crate::flags::{self, Method};
use crossgemm_api::{Activation, DType, Layout, Precision};

pub const HELP: &str = "\
An operand is x.npy or x.safetensors:NAME; the name may be left out if the file holds one tensor.
Shapes follow numpy.matmul. The result is activation(alpha·A·B + beta·C + bias).";

/// How to get what an integer product cannot do.
pub(super) const USE_FLOATS: &str = "--dtype f32 or --dtype f64 computes in floating point instead";

// What is computed, from which files.
#[derive(clap::Args)]
pub struct Formula {
    /// The left operand
    pub a: PathBuf,

    /// The right operand
    pub b: PathBuf,

    /// Where the result goes: x.npy, x.safetensors or x.safetensors:NAME
    #[arg(short, long, value_name = "FILE")]
    pub output: PathBuf,

    /// Swap the last two axes of A
    #[arg(long)]
    pub transpose_a: bool,

    /// Swap the last two axes of B, as for a weight stored n×k
    #[arg(long)]
    pub transpose_b: bool,

    /// Scale the product
    #[arg(long, value_name = "X", default_value = "1", allow_hyphen_values = true)]
    pub alpha: f64,

    /// Scale the operand of --c
    #[arg(long, value_name = "X", allow_hyphen_values = true)]
    pub beta: Option<f64>,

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

    /// Convert A and B to f16, bf16, f32, f64 or i8; also confirms that a V2 .npy holds bf16
    /// [default: the type that NumPy promotes them to]
    #[arg(long, value_name = "T", value_parser = flags::dtype)]
    pub dtype: Option<DType>,

    /// The result's type, such as f32 from 16-bit inputs [default: the inputs' type; i32 for i8]
    #[arg(long, value_name = "T", value_parser = flags::dtype)]
    pub out_dtype: Option<DType>,
}

pub struct Job<'a> {
    pub formula: &'a Formula,
    pub method: &'a Method,
    /// The forced kernel, or nothing.
    pub kernel: &'a str,
    pub a: Tensor,
    pub b: Tensor,
    /// The operand that beta scales, unless by 0.
    pub c: Option<Addend>,
    pub bias: Option<Tensor>,
    pub beta: f64,
    pub dtype: DType,
    pub out_dtype: DType,
    pub output: Strided,
    pub matmul: Matmul,
    /// Whether C or the bias has values that the device's epilogue would have to round first. The
    /// device then gives only alpha·A·B, and the host does the rest.
    pub has_host_epilogue: bool,
}

impl<'a> Job<'a> {
    pub fn new(args: &'a Formula, method: &'a Method, kernel: Option<&'a str>) -> Result<Self> {
        let (precision, kernel) = (method.precision, kernel.unwrap_or(""));
        let (a, b) = (Tensor::open(&args.a)?, Tensor::open(&args.b)?);
        let c = args.c.as_ref().map(Tensor::open).transpose()?;
        let bias = args.bias.as_ref().map(Tensor::open).transpose()?;
        let beta = args.beta.unwrap_or(0.0);
        ensure!(c.is_some() || beta == 0.0, "--beta needs --c, the operand that it scales");

        let (output, matmul) = shapes(&a, &b, args)?;
        let (dtype, out_dtype) = types(&a, &b, c.as_ref(), args)?;
        for tensor in c.iter().chain(&bias) {
            let beside_bf16 = [dtype, out_dtype].into_iter().find(|&dtype| dtype == DType::BF16);
            tensor.check_typed(beside_bf16.or(args.dtype))?;
        }
        if dtype == DType::I8 && (bias.is_some() || args.activation != Activation::None) {
            bail!("an i8 product takes no bias or activation; {USE_FLOATS}");
        }
        if let Some(bias) = &bias {
            check_bias(bias, matmul.layouts()[2])?;
        }
        let addend = |flag: &str, tensor: Tensor| {
            let axes = tensor.axes().broadcast_to(output.shape());
            let axes = axes.with_context(|| format!("{flag} {tensor} does not fit the result"))?;
            anyhow::Ok(Addend { tensor, axes })
        };
        let c = c.map(|c| addend("--c", c)).transpose()?.filter(|_| beta != 0.0);

        // The bits of a reproducible product are specified with the bias in the accumulator's type.
        let own_bias = bias.iter().filter(|_| precision != Precision::Reproducible);
        let addends = c.iter().map(|c| (&c.tensor, out_dtype));
        let mut has_host_epilogue = false;
        for (addend, held_as) in addends.chain(own_bias.map(|bias| (bias, dtype.accumulator()))) {
            has_host_epilogue |= dtype.accumulator() == DType::F32 && !addend.fits(held_as)?;
        }
        if precision == Precision::Reproducible {
            ensure!(
                matches!(args.activation, Activation::None | Activation::Relu),
                "--precision reproducible takes no {}, whose bits differ between devices",
                args.activation
            );
        }
        has_host_epilogue &= output.count() != Some(0);
        Ok(Self {
            formula: args,
            method,
            kernel,
            a,
            b,
            c,
            bias,
            beta,
            dtype,
            out_dtype,
            output,
            matmul,
            has_host_epilogue,
        })
    }

    /// Starts the output file.
    pub fn draft(&self) -> Result<Draft> {
        let c = self.c.as_ref().map(|c| &c.tensor);
        let inputs = Vec::from_iter([&self.a, &self.b].into_iter().chain(c).chain(&self.bias));
        Ok(Draft::create(&self.formula.output, self.out_dtype, self.output.shape(), &inputs)?)
    }

    /// The memory that [`Job::multiply`] takes for each element of a panel of the output.
    pub fn scratch_bytes(&self) -> usize {
        if self.has_host_epilogue { size_of::<f32>() + size_of::<f64>() } else { 0 }
    }

    pub fn output_bytes(&self) -> usize {
        self.output.count().unwrap_or(usize::MAX).saturating_mul(self.out_dtype.size())
    }

    pub fn describe_output(&self) -> String {
        format!("the {} {} output", Tuple(self.output.shape()), self.out_dtype)
    }
}

fn shapes(a: &Tensor, b: &Tensor, args: &Formula) -> Result<(Strided, Matmul)> {
    let axes = |tensor: &Tensor, transpose: bool| {
        let axes = tensor.axes().clone();
        if transpose { axes.t() } else { axes }
    };
    let shape = |ta, tb| output_shape(axes(a, ta).shape(), axes(b, tb).shape());
    let (ta, tb) = (args.transpose_a, args.transpose_b);
    let shape = shape(ta, tb).map_err(|error| {
        let flips = [(ta, !tb, tb, "--transpose-b"), (!ta, tb, ta, "--transpose-a")];
        match flips.into_iter().find(|&(ta, tb, ..)| shape(ta, tb).is_ok()) {
            Some((.., true, flag)) => anyhow!("{error}; they would fit without {flag}"),
            Some((.., false, flag)) => anyhow!("{error}; they would fit with {flag}"),
            None => error.into(),
        }
    })?;
    let output = Strided::row_major(&shape);
    let matmul = Matmul::new(&axes(a, ta), &axes(b, tb), &output)?;
    Ok((output, matmul))
}

/// The types of the inputs and of the output.
fn types(a: &Tensor, b: &Tensor, c: Option<&Tensor>, args: &Formula) -> Result<(DType, DType)> {
    let dtype = input_type(a, b, args.dtype)?;
    let gives = |out: DType| out.accumulator() == dtype.accumulator() && out != DType::I8;
    match (args.out_dtype, c) {
        (Some(out), _) if gives(out) => Ok((dtype, out)),
        (Some(out @ (DType::I8 | DType::I32)), _) => {
            bail!("{dtype} inputs cannot give {out} output; the integer product is i8 by i8 to i32")
        }
        (Some(out), _) => {
            bail!("{dtype} inputs cannot give {out} output; pass --dtype {out} to convert them")
        }
        // As in NumPy's `a @ b + c`, a wider C widens the result.
        (None, Some(c)) if args.dtype.is_none() => {
            let out = Stored::Native(dtype.output()).promote(c.stored()).unwrap_or(dtype.output());
            Ok((if gives(out) { dtype } else { out }, out))
        }
        (None, _) => Ok((dtype, dtype.output())),
    }
}

fn check_bias(bias: &Tensor, c: Layout) -> Result<()> {
    let shape = bias.axes().shape();
    let is_row = shape.iter().rev().skip(1).all(|&len| len == 1);
    ensure!(
        is_row && bias.count() == c.cols(),
        "--bias {bias} is {}, but must be {}: one element for each column of the result",
        Tuple(shape),
        Tuple(&[c.cols()])
    );
    Ok(())
}
