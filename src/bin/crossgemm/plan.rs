//! `crossgemm plan`.

use anyhow::{Result, bail};
use crossgemm::backend::{Operand, Spec};
use crossgemm::{DType, Layout, Registry};
use crossgemm_api::strided;
use crossgemm_broadcast::Strided;
use crossgemm_command::flags::{self, Method};
use crossgemm_command::layer::Layer;
use crossgemm_command::output;
use serde_json::json;

use crate::target::Targets;

#[derive(clap::Args)]
pub struct Args {
    /// Rows of A and C
    m: usize,

    /// Columns of C, and of B unless it is gated
    n: usize,

    /// Columns of A and rows of B
    k: usize,

    /// Plan for this back end, or for the architecture of the device NAME:N [default: all]
    #[arg(long, value_name = "NAME[:N]")]
    backend: Option<String>,

    /// Plan for this architecture, such as sm_90 or avx2 [default: the back end's usual one]
    #[arg(long)]
    arch: Option<String>,

    /// The inputs' type [default: f32 on the CPU, f16 elsewhere]
    #[arg(long, value_name = "T", value_parser = flags::dtype)]
    dtype: Option<DType>,

    /// The output's type [default: the inputs' type; i32 for i8]
    #[arg(long, value_name = "T", value_parser = flags::dtype)]
    out_dtype: Option<DType>,

    /// The number of products
    #[arg(long, value_name = "N", default_value = "1")]
    batch: usize,

    /// A is stored k×m
    #[arg(long)]
    transpose_a: bool,

    /// B is stored n×k, as weights are
    #[arg(long)]
    transpose_b: bool,

    /// Force this kernel
    #[arg(long, value_name = "NAME")]
    kernel: Option<String>,

    #[command(flatten)]
    layer: Layer,

    #[command(flatten)]
    method: Method,

    /// Print the plans as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args, registry: &'static Registry) -> Result<()> {
    let Args { batch, m, n, k, .. } = *args;
    let targets = Targets::new(args.backend.as_deref(), registry)?;
    let arch = args.arch.as_deref().or(targets.arch.as_deref());
    let scheme = args.layer.scheme()?.map(Into::into);
    let (mut plans, mut declined) = (Vec::new(), Vec::new());
    for &library in &targets.libraries {
        let spec = spec(args, args.dtype.unwrap_or(flags::usual_dtype(library)))?;
        let spec = scheme.as_ref().map_or(Ok(spec), |scheme| spec.with_b_scheme(scheme))?;
        match library.plan(arch, &spec) {
            Ok(facts) => plans.push((library.name(), spec.a().dtype(), spec.c().dtype(), facts)),
            Err(error) if targets.is_named => return Err(error.into()),
            Err(error) => declined.push((library.name(), error)),
        }
    }
    if plans.is_empty() {
        let reasons: String = declined.iter().map(|(_, error)| format!("\n  {error}")).collect();
        bail!("no back end has a plan for this product{reasons}");
    }
    if !args.json {
        let count = if batch == 1 { String::new() } else { format!("{batch} of ") };
        for (name, dtype, out, facts) in &plans {
            let facts = output::indented(facts);
            let words = args.layer.words();
            output::print(format_args!(
                "{name}: {count}{m}×{n}×{k}, {dtype} to {out}{words}\n{facts}"
            ))?;
        }
        return declined.iter().try_for_each(|(_, error)| output::print(error));
    }
    let plans = plans.iter().map(|(name, dtype, out, facts)| {
        let plan = output::facts_json(facts);
        json!({"backend": name, "dtype": dtype.name(), "out_dtype": out.name(), "plan": plan})
    });
    let declined =
        declined.iter().map(|(name, error)| json!({"backend": name, "reason": error.to_string()}));
    output::print_json(&json!({
        "format": output::JSON_FORMAT,
        "batch": batch,
        "m": m,
        "n": n,
        "k": k,
        "weights": args.layer.format,
        "plans": plans.collect::<Vec<_>>(),
        "declined": declined.collect::<Vec<_>>(),
    }))
}

fn spec(args: &Args, dtype: DType) -> Result<Spec<'_>> {
    /// No address space is larger, and planners may count an operand's bytes and tiles in 64 bits.
    const MAX_ELEMENTS: usize = 1 << 48;
    let operand = |dtype, rows, cols, transposed: bool| {
        let dense = if transposed { Layout::col_major } else { Layout::row_major };
        let layout = dense(rows, cols).stacked(args.batch);
        match Strided::from(layout).count() {
            Some(..=MAX_ELEMENTS) => Ok(Operand::new(dtype, layout)),
            _ => bail!("a {layout} matrix is too large for any memory"),
        }
    };
    let a = operand(dtype, args.m, args.k, args.transpose_a)?;
    let both =
        operand(dtype, args.k, args.n.saturating_mul(args.layer.widening()), args.transpose_b)?;
    let ([outer, batch, ..], strides) = strided::axes(both.layout());
    let b = Operand::new(dtype, strided::layout([outer, batch, args.k, args.n], strides));
    let c = operand(args.out_dtype.unwrap_or(dtype.output()), args.m, args.n, false)?;
    let mut spec = Spec::from_operands(a, b, c)?
        .with_activation(args.layer.activation)
        .with_precision(args.method.precision)
        .with_batch_invariant(args.method.batch_invariant)
        .with_threads(args.method.threads)
        .with_kernel(args.kernel.as_deref().unwrap_or(""));
    if args.layer.residual {
        spec = spec.with_residual(c)?;
    }
    Ok(if args.layer.gated { spec.with_up(b, None)? } else { spec })
}
