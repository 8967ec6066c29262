//! Times each kernel in each of the ways that the planner could run it.

use anyhow::Result;
use crossgemm::Value;
use crossgemm::backend::{Operand, Spec};
use crossgemm_benches::{BLayout, Contender, Number, Shape, Timing, interleave};

use crate::workbench::{Form, Workbench};

/// Plans that the model puts this far behind the best, or after this many, are not timed.
const HOPELESS: f64 = 1.6;
const MOST_PLANS: usize = 72;

/// Prints `type,class,batch,m,n,k,layout,kernel,seconds` for the peer, our own choice and each plan.
pub fn run<T: Number, C: Number>(
    bench: &mut Workbench<T, C>,
    shape: &Shape,
    only: &[String],
) -> Result<()> {
    let (Shape { class, batch, m, n, k, .. }, group) = (shape, bench.group());
    let layout = if shape.b_layout == BLayout::Kn { "kn" } else { "nk" };
    let names: Vec<_> = ["cublas".to_owned(), String::new()]
        .into_iter()
        .chain(plans(bench, shape, only)?)
        .collect();
    let (matmul, best) = bench.tuned_peer(shape)?;
    let mut graphs = Vec::new();
    for name in &names {
        let call = |bench: &mut Workbench<T, C>, call| match name.as_str() {
            "cublas" => bench.theirs(shape, &matmul, best, call),
            kernel => bench.ours(shape, Form { kernel, epilogue: None }, call).map(drop),
        };
        // SAFETY: the graphs are dropped in this function.
        graphs.push(unsafe { bench.graph(shape, 1.5e-4, call)? });
    }
    // Large products first warm the chip to its power limit, and vary more.
    let large = shape.flops() > 1e11;
    let mut contenders: Vec<_> = names
        .iter()
        .zip(&graphs)
        .map(|(name, graph)| Contender::new(name, || graph.sample()))
        .collect();
    if large {
        interleave(&mut contenders, 2)?;
    }
    for Timing { name, seconds, .. } in interleave(&mut contenders, 6)? {
        println!("{group},{class},{batch},{m},{n},{k},{layout},{name},{seconds:.4e}");
    }
    Ok(())
}

/// The full names of the most promising plans.
fn plans<T: Number, C: Number>(
    bench: &Workbench<T, C>,
    shape: &Shape,
    only: &[String],
) -> Result<Vec<String>> {
    let ([a, b, c], device) = (shape.layouts(), bench.gpu.device);
    let [a, b] = [a, b].map(|layout| Operand::new(T::DTYPE, layout));
    let spec =
        Spec::from_operands(a, b, Operand::new(C::DTYPE, c))?.with_precision(bench.precision);
    let arch = device.describe()?.get("arch").map(Value::to_string);
    let mut tiles = device.kernels()?;
    tiles.retain(|tile| {
        let wanted = only.is_empty() || only.iter().any(|name| tile.starts_with(name));
        wanted && tile.contains('-') && !tile.contains('/')
    });
    let mut plans = Vec::new();
    let choices: [&[&str]; 5] = [
        &["/swap=0", "/swap=1"],
        &[
            "/cluster=1x1",
            "/cluster=2x1",
            "/cluster=1x2",
            "/cluster=2x2",
            "/cluster=4x1",
            "/cluster=1x4",
        ],
        &["", "/split=1"],
        &["/seat=0", "/seat=1"],
        &["/relay=0", "/relay=1"],
    ];
    let requests = choices.into_iter().fold(tiles, |names, options| {
        names
            .iter()
            .flat_map(|name| options.iter().map(move |option| format!("{name}{option}")))
            .collect()
    });
    for request in requests {
        let Ok(facts) = device.library().plan(arch.as_deref(), &spec.with_kernel(&request)) else {
            continue;
        };
        let fact = |key| facts.get(key).map(Value::to_string).unwrap_or_default();
        let [swap, seat, relay] =
            ["swapped", "seated", "relayed"].map(|key| u8::from(fact(key) == "true"));
        let (tile, cluster, splits) = (fact("kernel"), fact("cluster"), fact("splits"));
        let name = format!(
            "{tile}/swap={swap}/cluster={cluster}/split={splits}/seat={seat}/relay={relay}"
        );
        if plans.iter().all(|(_, other)| *other != name) {
            plans.push((fact("modelled_seconds").parse::<f64>()?, name));
        }
    }
    plans.sort_by(|x, y| x.0.total_cmp(&y.0));
    let bar = plans.first().map_or(0.0, |best| best.0 * HOPELESS);
    let most = if shape.flops() > 1e11 { MOST_PLANS / 2 } else { MOST_PLANS };
    Ok(plans.into_iter().take_while(|plan| plan.0 <= bar).take(most).map(|plan| plan.1).collect())
}
