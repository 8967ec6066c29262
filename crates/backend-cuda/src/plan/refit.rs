//! Fitting the cost model to measurements. `gpu-ratios sweep` times the plans that [`plans_to_time`]
//! names, and `gpu-ratios refit` hands the times to [`refit`].

use std::collections::HashSet;
use std::fmt::Write;

use crossgemm_api::backend::Spec;
use crossgemm_api::{Error, Result};

use super::cost::{FITTED, Model};
use super::{Request, Tiling, choose, each_tiling, name_of};
use crate::call::Call;
use crate::chip::{Chip, MOST_CLUSTER_BLOCKS};
use crate::shape::Shape;

/// Plans that the model puts this far behind the best are not worth timing.
const HOPELESS: f64 = 1.7;

/// The first GPU, which must be a Hopper, as the numbers in which such cards differ.
pub fn card() -> Result<String> {
    let Chip { bandwidth, l2_bytes, clusters, .. } = crate::Gpu::open(0)?.counted_chip()?;
    let numbers = [bandwidth, l2_bytes as f64].into_iter().chain(clusters.map(f64::from));
    Ok(numbers.map(|number| number.to_string()).collect::<Vec<_>>().join(" "))
}

fn chip_of(card: &str) -> Result<Chip> {
    let numbers: Vec<f64> = card.split(' ').map_while(|number| number.parse().ok()).collect();
    let Ok([bandwidth, l2_bytes, clusters @ ..]) =
        <[f64; 2 + MOST_CLUSTER_BLOCKS]>::try_from(numbers)
    else {
        return Err(Error::invalid(format!("`{card}` does not describe a card")));
    };
    let (l2_bytes, clusters) = (l2_bytes as u64, clusters.map(|count| count as u32));
    Ok(Chip { sms: clusters[0], bandwidth, l2_bytes, clusters, ..Chip::typical("sm_90")? })
}

/// The full names of up to `most` plans for `spec` on `card`: the model's favourites, and the best
/// of each other kind, so that the fit also sees where the model is wrong.
pub fn plans_to_time(card: &str, spec: &Spec, most: usize) -> Result<Vec<String>> {
    let (chip, shape) = (chip_of(card)?, Call::new(spec)?.shape());
    let mut plans = Vec::new();
    each_tiling(&chip, &shape, &Request::default(), &mut |shape, tiling| {
        plans.push((FITTED.tiled(&chip, shape, &tiling), tiling));
    });
    plans.sort_by(|x, y| x.0.total_cmp(&y.0));
    let bar = plans.first().map_or(0.0, |best| best.0 * HOPELESS);
    let (mut kinds, mut names) = (HashSet::new(), Vec::new());
    for (rank, (_, tiling)) in plans.into_iter().take_while(|plan| plan.0 <= bar).enumerate() {
        let Tiling {
            tile, sides, swapped, cluster: [m, n, k], splits, affinity, head, blocks, ..
        } = tiling;
        let [swap, affinity, stream_k] = [swapped, affinity, head > 0].map(u8::from);
        let name = format!(
            "{}/swap={swap}/cluster={m}x{n}x{k}/split={splits}/affinity={affinity}/stream-k={stream_k}/blocks={blocks}",
            name_of(tile, sides[1])
        );
        let is_new_kind =
            kinds.insert((tile, swap, m * n > 1, k > 1, splits.min(5), stream_k, blocks));
        if (rank < most / 2 || is_new_kind) && names.len() < most && !names.contains(&name) {
            names.push(name);
        }
    }
    Ok(names)
}

/// The measured plans of one product.
struct Product {
    shape: Shape,
    plans: Vec<(Tiling, f64)>,
}

impl Product {
    /// The logarithms of each plan's modelled and measured time.
    fn logarithms(&self, chip: &Chip, model: &Model) -> Vec<(f64, f64)> {
        let both = |&(tiling, seconds): &(Tiling, f64)| {
            let shape = if tiling.swapped { self.shape.swapped() } else { self.shape };
            (model.tiled(chip, &shape, &tiling).ln(), seconds.ln())
        };
        self.plans.iter().map(both).collect()
    }
}

/// How much slower than the best plan the model's choice is, as a logarithm. With some `doubt`, it is
/// the mean over choices whose modelled times are about that near the least.
fn regret(times: &[(f64, f64)], doubt: f64) -> f64 {
    let least = |pick: fn(&(f64, f64)) -> f64| times.iter().map(pick).fold(f64::INFINITY, f64::min);
    let (modelled, measured) = (least(|time| time.0), least(|time| time.1));
    let weight = |time: &(f64, f64)| ((modelled - time.0) / doubt).exp();
    let total: f64 = times.iter().map(weight).sum();
    times.iter().map(|time| weight(time) * (time.1 - measured)).sum::<f64>() / total
}

/// What the fit minimises. Choosing well matters most, and above all not badly;
/// the times themselves choose between devices.
fn loss(times: &[(f64, f64)]) -> f64 {
    let errors = times.iter().map(|(modelled, measured)| (modelled - measured).abs());
    let regret = regret(times, 0.01);
    regret * (1.0 + 10.0 * regret) + 0.4 * errors.sum::<f64>() / times.len() as f64
}

/// Fits the constants to the seconds of named plans of products on `card`. Returns the new text of
/// `cost/fitted.rs`, and how much slower than the best plan the choice is on average, before and after.
pub fn refit(card: &str, sweep: &[(Spec, Vec<(String, f64)>)]) -> Result<(String, [f64; 2])> {
    let (chip, mut products) = (chip_of(card)?, Vec::new());
    for (spec, times) in sweep {
        let shape = Call::new(spec)?.shape();
        let tiling = |name| choose(&chip, &shape, Some(name)).ok()?.tiling;
        let plans: Vec<_> =
            times.iter().filter_map(|(name, time)| Some((tiling(name)?, *time))).collect();
        products.extend((!plans.is_empty()).then_some(Product { shape, plans }));
    }
    if products.is_empty() {
        return Err(Error::invalid("the sweep has no plan that this planner knows"));
    }
    type Measure = dyn Fn(&[(f64, f64)]) -> f64;
    let mean = |model: &Model, of: &Measure| {
        products.iter().map(|product| of(&product.logarithms(&chip, model))).sum::<f64>()
            / products.len() as f64
    };

    // A pattern search on the logarithms: a step doubles while it helps, and otherwise turns and shrinks.
    let mut model = FITTED;
    let (mut least, mut steps) = (mean(&model, &loss), vec![0.1f64; model.constants().len()]);
    for _ in 0..120 {
        for (index, step) in steps.iter_mut().enumerate() {
            let mut trial = model;
            *trial.constants()[index].1 *= step.exp();
            let outcome = mean(&trial, &loss);
            if outcome < least - 1e-7 {
                (model, least, *step) = (trial, outcome, (2.0 * *step).clamp(-0.5, 0.5));
            } else {
                *step *= if step.abs() < 0.002 { -50.0 } else { -0.7 };
            }
        }
    }

    let regrets = [FITTED, model].map(|model| mean(&model, &|times| regret(times, 1e-9)).exp_m1());
    let mut text = "//! The fitted constants of the model. `gpu-ratios refit` rewrites this file.\n\nuse super::Model;\n\n".to_owned();
    text += "pub(in crate::plan) const FITTED: Model = Model {\n";
    for (name, value) in model.constants() {
        // Writing to a string cannot fail.
        let _ = writeln!(text, "    {name}: {value:.3e},");
    }
    Ok((text + "};\n", regrets))
}
