//! The types of a product: those that the flags ask for, or else NumPy's.

use anyhow::{Context, Result, bail, ensure};
use crossgemm_api::{Activation, DType};
use crossgemm_tensor_files::{Stored, Tensor};

use super::integers::MAX_I8_K;
use super::{Formula, Right};

/// How to get what an integer product cannot do.
pub(super) const USE_FLOATS: &str = "--dtype f32 or --dtype f64 computes in floating point instead";

pub(super) enum Types {
    /// Those of A, B and the output, which a device takes as they are.
    Native([DType; 3]),
    /// The output's, for integers that no device multiplies as they are.
    Integers(Stored),
}

/// `addends` are those of C, the bias and the residual that there are. Each sum has `k` terms.
pub(super) fn choose(
    a: &Tensor,
    b: &Right,
    c: Option<&Tensor>,
    addends: &[&Tensor],
    k: usize,
    args: &Formula,
) -> Result<Types> {
    if let Some(dtype) = complex_type(a, b, c, addends, args)? {
        return Ok(Types::Native([dtype; 3]));
    }
    if let Some(types) = scaled_types(a, b, args)? {
        return Ok(Types::Native(types));
    }
    let integers = b.array().and_then(|b| a.stored().promote_integers(b.stored()));
    let dtype = match integers.filter(|_| args.dtype.is_none()) {
        Some(own) if stays_whole(addends, args) => return integer_types(own, c, addends, k, args),
        // As in NumPy, a fraction makes floats of them.
        Some(_) => DType::F64,
        None => input_type(a, b, args.dtype)?,
    };
    let (dtype, out) = with_output(dtype, b, c, args)?;
    Ok(Types::Native([dtype, dtype, out]))
}

/// The type of every operand, if one of them, a scalar or a flag is complex.
fn complex_type(
    a: &Tensor,
    b: &Right,
    c: Option<&Tensor>,
    addends: &[&Tensor],
    args: &Formula,
) -> Result<Option<DType>> {
    let tensors = || [a].into_iter().chain(b.array()).chain(addends.iter().copied());
    let asked = [args.dtype.map(Stored::Native), args.out_dtype];
    let tensor = tensors().find(|it| it.stored().is_complex());
    let scalar = args.scalars().into_iter().find(|it| it.im != 0.0);
    let cause = match (tensor, scalar, asked.into_iter().flatten().find(|it| it.is_complex())) {
        (Some(tensor), ..) => format!("{tensor} is complex"),
        (_, Some(scalar), _) => format!("{scalar} is complex"),
        (.., Some(asked)) => format!("{asked} is complex"),
        _ => return Ok(None),
    };
    if let Some(real) = asked.into_iter().flatten().find(|it| !it.is_complex()) {
        bail!("{cause}, so the product is c64 or c128, not {real}");
    }
    let Some(b) = b.array().filter(|_| args.a_scale.is_none() && args.b_scale.is_none()) else {
        bail!("{cause}, but a product of scaled or quantised operands is real");
    };
    [a, b].iter().try_for_each(|it| it.check_typed(args.dtype))?;
    let widen = |dtype: DType, it: &Tensor| it.stored().promote(dtype.into()).unwrap_or(dtype);
    let own = [a, b].into_iter().chain(c).fold(DType::C64, widen);
    // As in NumPy, integers turn into the wider type unless they meet a complex array.
    let are_integers = a.stored().promote_integers(b.stored()).is_some() && tensor.is_none();
    let own = if are_integers { DType::C128 } else { own };
    let dtype = args.dtype.or(args.out_dtype.and_then(Stored::dtype)).unwrap_or(own);
    ensure!(
        args.out_dtype.is_none_or(|out| out == dtype.into()),
        "a complex product has one type, but --dtype and --out-dtype differ"
    );
    Ok(Some(dtype))
}

/// Whether the epilogue makes integers of integers.
fn stays_whole(addends: &[&Tensor], args: &Formula) -> bool {
    args.scalars().iter().all(|it| it.re.fract() == 0.0)
        && matches!(args.activation, Activation::None | Activation::Relu)
        && addends.iter().all(|it| it.stored().range().is_some())
}

/// `own` is the type that NumPy promotes A and B to.
fn integer_types(
    own: Stored,
    c: Option<&Tensor>,
    addends: &[&Tensor],
    k: usize,
    args: &Formula,
) -> Result<Types> {
    let is_plain = args.alpha.re == 1.0
        && addends.is_empty()
        && !args.gated
        && args.activation == Activation::None;
    let is_i8 = own == DType::I8.into();
    let out = match args.out_dtype {
        Some(out) if out.range().is_some() => out,
        Some(out) => bail!("integers cannot give {out} output; pass --dtype {out} to convert them"),
        None if is_i8 => DType::I32.into(),
        None if own == Stored::Bool && !is_plain => {
            bail!("a product of bools is a bool, which takes no arithmetic; --out-dtype i64 counts")
        }
        None => c.and_then(|c| own.promote_integers(c.stored())).unwrap_or(own),
    };
    Ok(match is_i8 && is_plain && out == DType::I32.into() && k <= MAX_I8_K {
        true => Types::Native([DType::I8, DType::I8, DType::I32]),
        false => Types::Integers(out),
    })
}

/// The types of A, B and the output, if the inputs stay FP8, or are i8 with scales.
fn scaled_types(a: &Tensor, b: &Right, args: &Formula) -> Result<Option<[DType; 3]>> {
    let has_scales = args.a_scale.is_some() || args.b_scale.is_some();
    let own = [Some(a), b.array()].map(|it| it?.stored().dtype());
    let is_converted = args.dtype.is_some_and(|asked| own != [Some(asked); 2]);
    let (left, right) = match own {
        [Some(left), Some(right)] if left.is_fp8() && right.is_fp8() && !is_converted => {
            (left, right)
        }
        _ if args.dtype.is_some_and(DType::is_fp8) => {
            bail!("--dtype cannot convert {a} and {b} to FP8")
        }
        _ if !has_scales => return Ok(None),
        _ if args.dtype == Some(DType::I8) && b.array().is_some() => (DType::I8, DType::I8),
        [Some(DType::I8), Some(DType::I8)] if !is_converted => (DType::I8, DType::I8),
        _ if b.array().is_none() => bail!("--a-scale needs --b-scale for the quantised {b}"),
        _ => {
            bail!("scales need {a} and {b} to be both i8 or both FP8, and not converted by --dtype")
        }
    };
    match args.out_dtype.unwrap_or(DType::F32.into()) {
        Stored::Native(out) if out.is_half_or_single() => Ok(Some([left, right, out])),
        out => bail!("FP8 or scaled inputs give f16, bf16 or f32 output, not {out}"),
    }
}

/// The type in which to multiply: the one that `--dtype` asks for, or else NumPy's.
fn input_type(a: &Tensor, b: &Right, asked: Option<DType>) -> Result<DType> {
    a.check_typed(asked)?;
    let Some(b) = b.array() else {
        let multiplies = |it: &DType| it.is_half_or_single();
        let own = a.stored().dtype().filter(multiplies);
        let dtype = asked.or(own).or(a.stored().promote(DType::F32.into()));
        return dtype.filter(multiplies).with_context(|| {
            format!(
                "the quantised {b} multiplies f16, bf16 or f32; pass --dtype f32 to convert {a}"
            )
        });
    };
    ensure!(
        asked != Some(DType::I32),
        "i32 is an output type; integer arrays need no --dtype, or use --dtype i8 or --dtype f64"
    );
    b.check_typed(asked)?;
    asked.or(a.stored().promote(b.stored())).with_context(|| {
        let [left, right] = [a, b].map(Tensor::stored);
        format!(
            "{a} holds {left} and {b} holds {right}, which have no common type; pass --dtype f32"
        )
    })
}

/// The types of the inputs and of the output, where the inputs alone would have `dtype`.
fn with_output(
    dtype: DType,
    b: &Right,
    c: Option<&Tensor>,
    args: &Formula,
) -> Result<(DType, DType)> {
    let gives = |out: DType| out.accumulator() == dtype.accumulator() && out.size() > 1;
    match (args.out_dtype, c) {
        (Some(Stored::Native(out)), _) if gives(out) => Ok((dtype, out)),
        (Some(out), _) if out.range().is_some() => {
            bail!(
                "{dtype} inputs cannot give {out} output; integer arrays can, and i8 by i8 gives i32"
            )
        }
        (Some(Stored::Native(out)), _) if out.is_fp8() => bail!("{out} is an input type only"),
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
