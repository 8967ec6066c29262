//! From the arguments to checked shapes and types. Elements are read only where the types depend on
//! their values.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use crossgemm_api::{Activation, DType, Precision, c128};
use crossgemm_broadcast::{Matmul, Strided, Tuple, output_shape};
use crossgemm_tensor_files::{Draft, Stored, Tensor};

use super::blocks::Addend;
use super::integers::Integers;
use super::scales::Scales;
use super::types::{self, Types, USE_FLOATS};
use super::{Formula, Panels, Right};
use crate::flags::Method;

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
    pub beta: c128,
    /// Those of A and of B.
    pub(super) scales: [Option<Scales>; 2],
    /// The type of A, and of B unless they are the two kinds of FP8.
    pub dtype: DType,
    pub b_dtype: DType,
    /// The type that the device sums into, if the product is of [`Integers`]; else the output's.
    pub(super) out_dtype: DType,
    /// The output's type.
    pub result: Stored,
    pub(super) integers: Option<Integers>,
    pub output: Strided,
    /// If the product is gated, B stands for its first half here.
    pub matmul: Matmul,
    /// Whether C, the bias or the residual has values that the device's epilogue would have to
    /// round first. The device then gives only alpha·A·B, and the host does the rest. Of integers
    /// it gives only A·B.
    pub has_host_epilogue: bool,
}

impl<'a> Job<'a> {
    pub fn new(args: &'a Formula, method: &'a Method, kernel: Option<&'a str>) -> Result<Self> {
        let (precision, kernel) = (method.precision, kernel.unwrap_or(""));
        let a = match args.a_scale {
            Some(_) => Tensor::open_codes(&args.a)?,
            None => Tensor::open(&args.a)?,
        };
        let b = match args.b_scale {
            Some(_) => Right::Array(Tensor::open_codes(&args.b)?),
            None => Right::open(&args.b)?,
        };
        let c = args.c.as_ref().map(Tensor::open).transpose()?;
        let bias = args.bias.as_ref().map(Tensor::open).transpose()?;
        let residual = args.residual.as_ref().map(Tensor::open).transpose()?;
        let beta = args.beta.unwrap_or_default();
        ensure!(c.is_some() || beta == c128::ZERO, "--beta needs --c, the operand that it scales");

        let (output, matmul) = shapes(&a, &b, args)?;
        let addends = Vec::from_iter(c.iter().chain(&bias).chain(&residual));
        let k = matmul.layouts()[0].cols();
        let ([dtype, b_dtype, out_dtype], result, integers) =
            match types::choose(&a, &b, c.as_ref(), &addends, k, args)? {
                Types::Native(types) => (types, types[2].into(), None),
                Types::Integers(result) => {
                    let b = b.array().expect("integers are in an array");
                    let integers = Integers::new([&a, b], k)?;
                    (
                        [integers.dtype, integers.dtype, integers.dtype.output()],
                        result,
                        Some(integers),
                    )
                }
            };
        let scales = scales(&a, &b, args)?;
        let factors = scales.iter().flatten().map(|it| &it.tensor);
        for tensor in addends.into_iter().chain(factors) {
            let beside_bf16 = [dtype, out_dtype].into_iter().find(|&dtype| dtype == DType::BF16);
            tensor.check_typed(beside_bf16.or(args.dtype))?;
        }
        let has_epilogue = bias.is_some() || residual.is_some() || args.gated;
        if integers.is_none()
            && out_dtype == DType::I32
            && (has_epilogue || args.activation != Activation::None)
        {
            bail!(
                "a product with --dtype i8 takes no bias, activation, gating or residual; {USE_FLOATS}"
            );
        }
        ensure!(
            !dtype.is_complex() || (args.activation == Activation::None && !args.gated),
            "a complex product takes neither --activation nor --gated"
        );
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
        let c = c.map(|c| addend("--c", c)).transpose()?.filter(|_| beta != c128::ZERO);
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
            scales,
            dtype,
            b_dtype,
            out_dtype,
            result,
            integers,
            output,
            matmul,
            has_host_epilogue,
        };
        Ok(Self { has_host_epilogue: job.needs_host_epilogue()?, ..job })
    }

    fn needs_host_epilogue(&self) -> Result<bool> {
        if self.out_dtype.accumulator() != DType::F32 || self.output.count() == Some(0) {
            return Ok(self.integers.is_some());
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
    pub fn operands(&self) -> [(&'static str, Option<&Tensor>); 7] {
        [
            ("A", Some(&self.a)),
            ("B", self.b.array()),
            ("--a-scale", self.scales[0].as_ref().map(|it| &it.tensor)),
            ("--b-scale", self.scales[1].as_ref().map(|it| &it.tensor)),
            ("--c", self.c.as_ref().map(|it| &it.tensor)),
            ("--bias", self.bias.as_ref()),
            ("--residual", self.residual.as_ref().map(|it| &it.tensor)),
        ]
    }

    /// Whether it sums 8-bit inputs in floating point. No panel may then cut k.
    pub fn is_scaled(&self) -> bool {
        self.dtype.size() == 1 && self.out_dtype != DType::I32
    }

    /// Whether the output can hold the sums so far without loss, so that a panel may cut k.
    pub fn may_split_k(&self) -> bool {
        self.out_dtype == self.dtype.accumulator()
            && self.method.precision != Precision::Reproducible
            && !(self.has_host_epilogue || self.formula.gated || self.is_scaled())
    }

    /// Whether [`Job::multiply`] makes a copy of each panel of A and B, as large as the panel.
    pub fn copies_inputs(&self) -> bool {
        self.integers.as_ref().is_some_and(Integers::is_split)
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
    pub fn draft(&self, path: &Path) -> Result<Draft> {
        let inputs = Vec::from_iter(self.operands().into_iter().filter_map(|(_, it)| it));
        Ok(Draft::create(path, self.result, self.output.shape(), &inputs)?)
    }

    /// The memory that [`Job::multiply`] takes for each element of a panel of the output.
    pub fn scratch_bytes(&self) -> usize {
        let residual = self.residual_dtype();
        match self.has_host_epilogue {
            true if self.integers.is_some() => Integers::scratch_bytes(self.widening()),
            true => {
                self.widening() * size_of::<f32>() + (1 + residual.iter().len()) * size_of::<f64>()
            }
            false => residual.map_or(0, DType::size),
        }
    }

    /// The type in which the device gets the residual: its own, if the output could have that.
    pub(super) fn residual_dtype(&self) -> Option<DType> {
        let (own, wide) =
            (self.residual.as_ref()?.tensor.stored().dtype(), self.out_dtype.accumulator());
        Some(own.filter(|own| own.accumulator() == wide && own.size() > 1).unwrap_or(wide))
    }

    pub fn output_bytes(&self) -> usize {
        self.output.count().unwrap_or(usize::MAX).saturating_mul(self.result.size())
    }

    pub fn describe_output(&self) -> String {
        format!("the {} {} output", Tuple(self.output.shape()), self.result)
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

fn scales(a: &Tensor, b: &Right, args: &Formula) -> Result<[Option<Scales>; 2]> {
    let shapes = [a.axes().shape(), b.axes().shape()];
    let k_axes = [usize::from(!args.transpose_a), usize::from(args.transpose_b)];
    let open = |side: usize, path| {
        let (shape, k_axis) = (shapes[side], k_axes[side]);
        let sides =
            shapes.iter().all(|it| it.len() == 2).then(|| [shape[1 - k_axis], shape[k_axis]]);
        Scales::new(Tensor::open(path)?, side == 1, k_axis, sides)
    };
    Ok([
        args.a_scale.as_ref().map(|path| open(0, path)).transpose()?,
        args.b_scale.as_ref().map(|path| open(1, path)).transpose()?,
    ])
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
