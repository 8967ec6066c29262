//! Batch invariance: any run of rows, computed by itself, has the bits that it has in the whole.

use std::collections::BTreeSet;

use crossgemm_api::backend::{Features, Memory};
use crossgemm_api::{Activation, DType, Device, Precision, Value};

use crate::behaviour::{Checked, combine};
use crate::case::{Case, Residual, Types};
use crate::placement::{Route, Spacing};
use crate::quantised::Golden;
use crate::run::Miss;
use crate::trial::Trial;

/// The most changes of plan that are tried for one shape.
const BOUNDARIES: usize = 48;

pub(crate) fn check(device: Device, quick: bool) -> Checked {
    let tf32 = Types::of(DType::F32).with(Precision::Tf32);
    let floats = [DType::F16, DType::BF16, DType::F32, DType::F64].map(Types::of);
    let small = quick || device.library().is_explicit_only();
    let cases = |types| {
        let case = |shape| Case::new("", types, shape).order(b"ntn").batch_invariant(true).reals();
        let fused = |case: Case| {
            let residual = Residual::Apart(types.output, b'n', Spacing::Aligned);
            let case = case.gated(true).bias(types.input, Spacing::Dense).residual(residual);
            case.activation(Activation::Silu)
        };
        // An output of the accumulator's type shows every change in the order of the sum.
        let wide = |case| Case { types: types.to(types.input.accumulator()), ..case };
        match small {
            true => vec![wide(case([70, 24, 300]))],
            false => vec![
                wide(case([2100, 136, 528])),
                wide(case([300, 24, 4112])).route(Route::Packed),
                wide(case([300, 1, 1030])).order(b"nnn").route(Route::Host),
                wide(case([140, 67, 333])).order(b"nnt").spaced(Spacing::Odd).route(Route::Host),
                wide(case([70, 40, 520])).batches([3, 1]).spaced(Spacing::Dense),
                case([260, 1032, 272]).route(Route::Packed),
                fused(case([300, 72, 528])),
            ],
        }
    };
    let checked = |case: Case| match rows_agree(device, &case, small) {
        Err(Miss::Declined(error))
            if device
                .library()
                .features()
                .contains(case.features() | Features::BATCH_INVARIANT) =>
        {
            Err(format!("declined {}, though it declares that ({error})", case.name()).into())
        }
        other => other,
    };
    let int8 = Types::of(DType::F32).with(Precision::Int8);
    let quantised =
        [Types::of(DType::BF16).to(DType::F32), Types::of(DType::F32), int8].map(|types| {
            let shape = if small { [70, 24] } else { [300, 136] };
            Case::quantised(Golden::named("Q4_K"), types, shape).batch_invariant(true).reals()
        });
    combine(floats.into_iter().chain([tf32]).flat_map(cases).chain(quantised).map(checked))
}

fn rows_agree(device: Device, case: &Case, small: bool) -> Checked {
    let mut trial = Trial::new(case, device)?;
    trial.launch("")?;
    trial.fetch()?;
    trial.check()?;
    let mut heights = BTreeSet::from([1, 2, 5, 16, 17, 65]);
    if !small {
        heights
            .extend((3..=33).chain([48, 63, 64, 96, 127, 128, 129, 200, 256, 257, 1000, case.m]));
        heights.extend(changes_of_plan(device, case).into_iter().flat_map(|m| [m - 1, m]));
    }
    for (turn, &m) in heights.range(..=case.m).enumerate() {
        let (first, threads) = (37 * turn % (case.m - m + 1), [1, 0, 3, 2, 7][turn % 5]);
        trial.launch_rows("", first..first + m, threads)?;
        trial.fetch()?;
        if !trial.is_as_accepted() {
            let rows = format!("{m} rows from row {first}, with threads = {threads},");
            return Err(format!("{rows} have other bits than within {}", case.name()).into());
        }
    }
    Ok(())
}

/// The values of m at which the words of the back end's plan change, such as its kernel's name.
fn changes_of_plan(device: Device, case: &Case) -> Vec<usize> {
    let arch = device.describe().ok().and_then(|facts| facts.get("arch").map(Value::to_string));
    let memory = if case.route == Route::Host { Memory::Host } else { Memory::Device };
    let words = |m: usize| {
        let spec = Case { m, ..case.clone() }.spec(memory).ok()?;
        let facts = device.library().plan(arch.as_deref(), &spec).ok()?;
        let is_word = |value: &&Value| matches!(value, Value::Text(_) | Value::Flag(_));
        Some(Vec::from_iter(facts.iter().map(|(_, value)| value).filter(is_word).cloned()))
    };
    let plans = Vec::from_iter((1..=case.m).map(words));
    let changes = Vec::from_iter((2..=case.m).filter(|m| plans[m - 1] != plans[m - 2]));
    changes.iter().copied().step_by(changes.len().div_ceil(BOUNDARIES).max(1)).collect()
}
