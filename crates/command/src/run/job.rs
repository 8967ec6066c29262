//! From the arguments to checked shapes and types. Only headers are read here.

use anyhow::{Context, Result, anyhow, bail, ensure};
use crossgemm_api::{Activation, DType, Precision};
use crossgemm_broadcast::{Matmul, Strided, Tuple, output_shape};
use crossgemm_tensor_files::{Draft, Stored, Tensor, input_type};

use super::blocks::Addend;
use super::{Formula, Panels, Right};
use crate::flags::Method;

/// How to get what an integer product cannot do.
pub(super) const USE_FLOATS: &str = "--dtype f32 or --dtype f64 computes in floating point instead";

pub struct Job<'a> {
    pub formula: &'a Formula,
    pub method: &'a Method,
    /// The forced kernel, or nothing.
    pub kernel: &'a str,
    pub a: Tensor,
    pub b: Right,
    /// The operand that beta scales, unless by 0.
    pub c: Option<Addend>,
    pub bias: Option<Tensor>,
    pub residual: Option<Addend>,
    pub beta: f64,
    pub dtype: DType,
    pub out_dtype: DType,
    pub output: Strided,
    /// If the product is gated, B stands for its first half here.
    pub matmul: Matmul,
    /// Whether C, the bias or the residual has values that the device's epilogue would have to
    /// round first. The device then gives only alpha·A·B, and the host does the rest.
    pub has_host_epilogue: bool,
}

impl<'a> Job<'a> {
    pub fn new(args: &'a Formula, method: &'a Method, kernel: Option<&'a str>) -> Result<Self> {
        let (precision, kernel) = (method.precision, kernel.unwrap_or(""));
        let (a, b) = (Tensor::open(&args.a)?, Right::open(&args.b)?);
        let c = args.c.as_ref().map(Tensor::open).transpose()?;
        let bias = args.bias.as_ref().map(Tensor::open).transpose()?;
        let residual = args.residual.as_ref().map(Tensor::open).transpose()?;
        let beta = args.beta.unwrap_or(0.0);
        ensure!(c.is_some() || beta == 0.0, "--beta needs --c, the operand that it scales");

        let (output, matmul) = shapes(&a, &b, args)?;
        let (dtype, out_dtype) = types(&a, &b, c.as_ref(), args)?;
        for tensor in c.iter().chain(&bias).chain(&residual) {
            let beside_bf16 = [dtype, out_dtype].into_iter().find(|&dtype| dtype == DType::BF16);
            tensor.check_typed(beside_bf16.or(args.dtype))?;
        }
        let has_epilogue = bias.is_some() || residual.is_some() || args.gated;
        if dtype == DType::I8 && (has_epilogue || args.activation != Activation::None) {
            bail!("an i8 product takes no bias, activation, gating or residual; {USE_FLOATS}");
        }
        ensure!(
            precision != Precision::Reproducible
                || matches!(args.activation, Activation::None | Activation::Relu),
            "--precision reproducible takes no {}, whose bits differ between devices",
            args.activation
        );
        if let Some(bias) = &bias {
            check_bias(bias, matmul.layouts()[1].cols() * (1 + usize::from(args.gated)))?;
        }
        let addend = |flag: &str, tensor: Tensor| {
            let axes = tensor.axes().broadcast_to(output.shape());
            let axes = axes.with_context(|| format!("{flag} {tensor} does not fit the result"))?;
            anyhow::Ok(Addend { tensor, axes })
        };
        let c = c.map(|c| addend("--c", c)).transpose()?.filter(|_| beta != 0.0);
        let residual = residual.map(|it| addend("--residual", it)).transpose()?;

        let (formula, has_host_epilogue) = (args, false);
        let job = Self {
            formula,
            method,
            kernel,
            a,
            b,
            c,
            bias,
            residual,
            beta,
            dtype,
            out_dtype,
            output,
            matmul,
            has_host_epilogue,
        };
        Ok(Self { has_host_epilogue: job.needs_host_epilogue()?, ..job })
    }

    fn needs_host_epilogue(&self) -> Result<bool> {
        if self.dtype.accumulator() != DType::F32 || self.output.count() == Some(0) {
            return Ok(false);
        }
        let may_round = |it: &Addend, dtype| !it.tensor.stored().fits(dtype);
        // Going by C's values would let one row decide how the others are rounded.
        let rounds_c = match &self.c {
            Some(c) if self.method.batch_invariant => may_round(c, self.out_dtype),
            Some(c) => !c.tensor.fits(self.out_dtype)?,
            None => false,
        };
        // The bits of a reproducible product are specified with the bias in f32.
        let bias = self.bias.as_ref().filter(|_| self.method.precision != Precision::Reproducible);
        Ok(rounds_c
            || self.residual.as_ref().is_some_and(|it| may_round(it, DType::F32))
            || !bias.map_or(Ok(true), |bias| bias.fits(DType::F32))?)
    }

    /// Every array that it may have, with its name on the command line.
    pub fn operands(&self) -> [(&'static str, Option<&Tensor>); 5] {
        [
            ("A", Some(&self.a)),
            ("B", self.b.array()),
            ("--c", self.c.as_ref().map(|it| &it.tensor)),
            ("--bias", self.bias.as_ref()),
            ("--residual", self.residual.as_ref().map(|it| &it.tensor)),
        ]
    }

    /// The columns of B for each of the output.
    pub fn widening(&self) -> usize {
        1 + usize::from(self.formula.gated)
    }

    /// The whole product as one panel.
    pub fn panels(&self) -> Panels<'_> {
        Panels::whole(&self.matmul, self.formula.gated)
    }

    /// Starts the output file.
    pub fn draft(&self) -> Result<Draft> {
        let inputs = Vec::from_iter(self.operands().into_iter().filter_map(|(_, it)| it));
        Ok(Draft::create(&self.formula.output, self.out_dtype, self.output.shape(), &inputs)?)
    }

    /// The memory that [`Job::multiply`] takes for each element of a panel of the output.
    pub fn scratch_bytes(&self) -> usize {
        let residual = self.residual_dtype();
        match self.has_host_epilogue {
            true => {
                self.widening() * size_of::<f32>() + (1 + residual.iter().len()) * size_of::<f64>()
            }
            false => residual.map_or(0, DType::size),
        }
    }

    /// The type in which the device gets the residual: its own, if the output could have that.
    pub(super) fn residual_dtype(&self) -> Option<DType> {
        let (own, wide) =
            (self.residual.as_ref()?.tensor.stored().dtype(), self.dtype.accumulator());
        Some(own.filter(|own| own.accumulator() == wide).unwrap_or(wide))
    }

    pub fn output_bytes(&self) -> usize {
        self.output.count().unwrap_or(usize::MAX).saturating_mul(self.out_dtype.size())
    }

    pub fn describe_output(&self) -> String {
        format!("the {} {} output", Tuple(self.output.shape()), self.out_dtype)
    }
}

fn shapes(a: &Tensor, b: &Right, args: &Formula) -> Result<(Strided, Matmul)> {
    if b.quantised().is_some() {
        let shape = b.axes().shape();
        ensure!(
            shape.len() == 2,
            "{b} is a stack of {}; add [INDEX] to pick a matrix",
            Tuple(shape)
        );
        ensure!(args.transpose_b, "{b} is a quantised n×k weight, which needs --transpose-b");
    }
    let axes =
        |axes: &Strided, transpose: bool| if transpose { axes.clone().t() } else { axes.clone() };
    let (left, right) = (|ta| axes(a.axes(), ta), |tb| axes(b.axes(), tb));
    let shape = |ta, tb| output_shape(left(ta).shape(), right(tb).shape());
    let (ta, tb) = (args.transpose_a, args.transpose_b);
    let shape = shape(ta, tb).map_err(|error| {
        let flips = [(ta, !tb, tb, "--transpose-b"), (!ta, tb, ta, "--transpose-a")];
        match flips.into_iter().find(|&(ta, tb, ..)| shape(ta, tb).is_ok()) {
            Some((.., true, flag)) => anyhow!("{error}; they would fit without {flag}"),
            Some((.., false, flag)) => anyhow!("{error}; they would fit with {flag}"),
            None => error.into(),
        }
    })?;
    let (mut shape, mut right) = (shape, Vec::from_iter(right(tb).axes()));
    if args.gated {
        let ([_, .., (n, _)], Some(last)) = (&mut right[..], shape.last_mut()) else {
            bail!("--gated needs a matrix, but {b} is a vector")
        };
        ensure!(
            *n % 2 == 0,
            "--gated needs as many columns for the gate as for up, but {b} has {n}"
        );
        (*n, *last) = (*n / 2, *n / 2);
    }
    let output = Strided::row_major(&shape);
    let matmul = Matmul::new(&left(ta), &Strided::new(right), &output)?;
    Ok((output, matmul))
}

/// The types of the inputs and of the output.
fn types(a: &Tensor, b: &Right, c: Option<&Tensor>, args: &Formula) -> Result<(DType, DType)> {
    let dtype = match b {
        Right::Array(b) => input_type(a, b, args.dtype)?,
        Right::Quantised(_) => {
            a.check_typed(args.dtype)?;
            let own = a.stored().dtype().filter(|it| it.accumulator() == DType::F32);
            let dtype = args.dtype.or(own).or(a.stored().promote(Stored::Native(DType::F32)));
            dtype.filter(|it| it.accumulator() == DType::F32).with_context(|| {
                format!(
                    "the quantised {b} multiplies f16, bf16 or f32; pass --dtype f32 to convert {a}"
                )
            })?
        }
    };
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
            ensure!(
                gives(out) || b.array().is_some(),
                "the quantised {b} cannot give {out}, as {c} asks; pass --out-dtype f32"
            );
            Ok((if gives(out) { dtype } else { out }, out))
        }
        (None, _) => Ok((dtype, dtype.output())),
    }
}

fn check_bias(bias: &Tensor, cols: usize) -> Result<()> {
    let shape = bias.axes().shape();
    let is_row = shape.iter().rev().skip(1).all(|&len| len == 1);
    ensure!(
        is_row && bias.count() == cols,
        "--bias {bias} is {}, but must be {}: one element for each column of B",
        Tuple(shape),
        Tuple(&[cols])
    );
    Ok(())
}
