//! The data for the planner's cost model: times each promising plan of a shape, and refits the model
//! to such times.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use crossgemm::backend::{Operand, Spec};
use crossgemm::{DType, Precision};
use crossgemm_benches::{Contender, Number, Shape, Timing, interleave};
use crossgemm_cuda::refit;

use crate::workbench::{Form, Fusion, Workbench};

const MOST_PLANS: usize = 48;

fn spec(dtype: DType, fusion: Fusion, shape: &Shape) -> Result<Spec<'static>> {
    let [a, b, c] = shape.layouts();
    let c = Operand::new(dtype.output(), c);
    let spec = Spec::from_operands(Operand::new(dtype, a), Operand::new(dtype, b), c)?;
    match fusion {
        Fusion::Plain => Ok(spec),
        Fusion::Beta => Ok(spec.with_scalars(1.0, 1.0)),
        Fusion::Residual | Fusion::Gated => bail!("a sweep is plain, or has beta"),
    }
}

/// Prints `card` and the card's numbers, and then `type fusion shape kernel seconds`, apart by tabs, for the peer, our own choice and each plan.
pub fn run<T: Number, C: Number>(
    bench: &mut Workbench<T, C>,
    shape: &Shape,
    fusion: Fusion,
) -> Result<()> {
    if bench.precision != Precision::Native || C::DTYPE != T::DTYPE.output() {
        bail!("a sweep has the native precision and output type");
    }
    // Large products first warm the chip to its power limit, and vary more.
    let large = shape.flops() > if T::DTYPE.size() <= 2 { 1e11 } else { 1e10 };
    let card = refit::card()?;
    println!("card\t{card}");
    let plans = refit::plans_to_time(
        &card,
        &spec(T::DTYPE, fusion, shape)?,
        MOST_PLANS >> u8::from(large),
    )?;
    let names: Vec<_> = ["cublas", ""].into_iter().map(str::to_owned).chain(plans).collect();
    let (matmul, best) = bench.tuned_peer(shape, fusion)?;
    let mut graphs = Vec::new();
    for name in &names {
        let call = |bench: &mut Workbench<T, C>, call| match name.as_str() {
            "cublas" => bench.theirs(shape, fusion, &matmul, best, call),
            kernel => bench.ours(shape, Form { kernel, fusion, ..Form::default() }, call).map(drop),
        };
        // SAFETY: the graphs are dropped in this function.
        graphs.push(unsafe { bench.graph(shape, 1.5e-4, call).context(name.clone())? });
    }
    let contenders =
        names.iter().zip(&graphs).map(|(name, graph)| Contender::new(name, || graph.sample()));
    let mut contenders: Vec<_> = contenders.collect();
    if large {
        interleave(&mut contenders, 1)?;
    }
    let Shape { class, batch, m, n, k, b_layout } = shape;
    let product =
        format!("{}\t{}\t{class},{batch},{m},{n},{k},{}", T::DTYPE, fusion.name(), b_layout.name());
    for Timing { name, seconds, .. } in interleave(&mut contenders, 4)? {
        println!("{product}\t{name}\t{seconds:.4e}");
    }
    Ok(())
}

/// Rewrites the model's constants, in the checkout that this program was built from.
pub fn refit(sweeps: &[PathBuf]) -> Result<()> {
    let (mut products, mut last) = (Vec::<(Spec, Vec<_>)>::new(), String::new());
    let mut card = String::new();
    for path in sweeps {
        let text = std::fs::read_to_string(path)
            .with_context(|| format!("cannot read {}", path.display()))?;
        for line in text.lines() {
            if let Some(numbers) = line.strip_prefix("card\t") {
                numbers.clone_into(&mut card);
            }
            let [dtype, fusion, shape, name, seconds] = Vec::from_iter(line.split('\t'))[..] else {
                continue;
            };
            let product = [dtype, fusion, shape].concat();
            if product != last {
                let fusion =
                    clap::ValueEnum::from_str(fusion, false).map_err(anyhow::Error::msg)?;
                products.push((spec(dtype.parse()?, fusion, &shape.parse()?)?, Vec::new()));
                last = product;
            }
            if let Some((_, plans)) = products.last_mut().filter(|_| name.contains('/')) {
                plans.push((name.to_owned(), seconds.parse()?));
            }
        }
    }
    let (text, [before, after]) = refit::refit(&card, &products)?;
    let target = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../crates/backend-cuda/src/plan/cost/fitted.rs");
    std::fs::write(&target, text).with_context(|| format!("cannot write {}", target.display()))?;
    let (count, [before, after]) = (products.len(), [before, after].map(|regret| 100.0 * regret));
    println!(
        "over {count} products, the choice was {before:.1}% behind the best plan, and is now {after:.1}%"
    );
    Ok(())
}
