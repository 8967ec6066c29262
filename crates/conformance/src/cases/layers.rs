//! Seeded cases of a model's layers: a residual, gating and batch invariance.

use crossgemm_api::{Activation, DType, Precision};

use super::sweeps::{ODD, VECTORS};
use super::{MAIN, TRANSPOSES, USUAL};
use crate::case::{Case, Residual, Types};
use crate::placement::{Route, Spacing};

pub(super) fn add(cases: &mut Vec<Case>) {
    for types in USUAL.into_iter().filter(|types| !types.is_integer()) {
        let like_c = Residual::Apart(types.output, b'n', Spacing::Aligned);
        let plain = |label, shape| Case::new(label, types, shape).order(b"ntn");
        let residual = |shape| plain("residual", shape).residual(like_c);
        let gated = |shape| plain("gated", shape).gated(true).activation(Activation::Relu);
        let invariant = |shape| plain("invariant", shape).batch_invariant(true).reals();
        for case in [&residual as &dyn Fn(_) -> _, &gated, &invariant] {
            shapes(cases, types, case);
        }
        residuals(cases, types, &residual);
        gates(cases, types, &gated);
        for (turn, route) in Route::ALL.into_iter().enumerate() {
            let all = gated([21, 72, 48]).residual(like_c).bias(types.input, Spacing::Dense);
            let all = all.route(route).scalars(0.125, 0.0);
            cases.push(all.clone().batch_invariant(turn % 2 == 0));
            if types.precision == Precision::Native && turn < 2 {
                cases.push(Case { types: types.with(Precision::Reproducible), ..all });
            }
        }
    }
}

/// What every option meets: each layout, route and kind of kernel.
fn shapes(cases: &mut Vec<Case>, types: Types, case: &dyn Fn([usize; 3]) -> Case) {
    let is_main = MAIN.contains(&types);
    cases.push(case([37, 67, 45]).quick_if(is_main));
    cases.push(case([48, 80, 64]).spaced(Spacing::Bare).quick_if(is_main));
    cases.push(case([2320, 2192, 80]));
    if !is_main {
        return;
    }
    for order in TRANSPOSES.into_iter().chain([b"ntt", b"tnt"]) {
        cases.extend([ODD, VECTORS].map(|shape| case(shape).order(order)));
    }
    for order in [b"ntn", b"nnn"] {
        let skinny = [[1, 264, 512], [2, 203, 1027], [16, 136, 144], [139, 1, 75], [520, 8, 208]];
        cases.extend(skinny.map(|shape| case(shape).order(order)));
        cases.push(case([7, 5, 3]).order(order).spaced(Spacing::Dense).route(Route::Host));
    }
    for spacing in [Spacing::Odd, Spacing::Shifted, Spacing::Spread, Spacing::Reversed] {
        cases.push(case([37, 70, 51]).spaced(spacing));
    }
    for route in Route::ALL {
        cases.extend([[33, 72, 48], [1, 300, 200]].map(|shape| case(shape).route(route)));
    }
    for batches in [[3, 3], [3, 1], [1, 3]] {
        cases.push(case([20, 24, 40]).batches(batches));
        cases.push(case([20, 24, 40]).batches(batches).route(Route::Packed));
        cases.push(case([24, 1, 40]).batches(batches).spaced(Spacing::Dense).route(Route::Host));
    }
    cases.push(case([20, 24, 40]).batches([3, 3]).outer_batches([2, 2]).spaced(Spacing::Heads));
    // The epilogue comes once, after all the parts of a split k.
    cases.extend([[40, 48, 8200], [256, 256, 64], [24, 40, 0]].map(case));
    cases.push(case([330, 700, 90]).route(Route::Host).threads(3));
    cases.push(case([130, 300, 700]).route(Route::PackedHost).threads(1));
    // More than the front end composes at a time.
    cases.push(case([1100, 1030, 16]).route(Route::Host));
    cases.push(case([384, 4096, 2048]).spaced(Spacing::Dense).route(Route::Packed));
}

fn residuals(cases: &mut Vec<Case>, types: Types, case: &dyn Fn([usize; 3]) -> Case) {
    let wide = types.input.accumulator();
    let dtypes: &[_] = if wide == DType::F32 { &[DType::F16, DType::BF16, wide] } else { &[wide] };
    for &dtype in dtypes {
        for (order, spacing) in [
            (b'n', Spacing::Dense),
            (b't', Spacing::Aligned),
            (b'n', Spacing::Shifted),
            (b't', Spacing::Reversed),
        ] {
            cases.push(case([40, 136, 32]).residual(Residual::Apart(dtype, order, spacing)));
        }
    }
    for &activation in Activation::ALL {
        let layer = case(VECTORS).bias(wide, Spacing::Dense).activation(activation);
        cases.push(layer.clone().scalars(0.125, 2.0));
        cases.push(layer.order(b"ntt").reals().scalars(0.3, 0.0));
    }
    let shared = case([20, 24, 40]).batches([3, 1]).residual(Residual::Shared(types.output));
    cases.extend([Spacing::Dense, Spacing::Aligned].map(|spacing| shared.clone().spaced(spacing)));
    let shapes = [[35, 41, 29], VECTORS, [1, 264, 512], [40, 48, 8200], [130, 150, 1100]];
    for (turn, shape) in shapes.into_iter().enumerate() {
        let in_place = case(shape).residual(Residual::InPlace).activation(Activation::Relu);
        cases.push(in_place.clone().quick_if(turn == 0 && MAIN.contains(&types)));
        cases.push(in_place.clone().route(Route::Host));
        cases.push(in_place.order(b"nnt").accumulating());
    }
}

fn gates(cases: &mut Vec<Case>, types: Types, case: &dyn Fn([usize; 3]) -> Case) {
    for &activation in Activation::ALL {
        // An eighth keeps integer sums where the activations bend.
        let case = |shape| case(shape).activation(activation).scalars(0.125, 0.0);
        let biased = case([35, 72, 40]).bias(types.input, Spacing::Dense);
        cases.push(biased.quick_if(activation == Activation::Silu && MAIN.contains(&types)));
        cases.push(case(ODD).bias(types.input.accumulator(), Spacing::Spread).order(b"nnt"));
        cases.push(case([5, 136, 520]).bias(types.input, Spacing::Dense).route(Route::Packed));
        cases.push(case(VECTORS).reals());
    }
    cases.push(case([24, 40, 0]).bias(types.input, Spacing::Reversed));
}
