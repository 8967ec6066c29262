//! Cases whose B is a golden quantised weight.

use crossgemm_api::{Activation, DType, Precision};

use super::{BF16, F16, F32};
use crate::case::{Case, Residual, Types};
use crate::placement::{Route, Spacing};
use crate::quantised::{GOLDEN, Golden};

const INT8: Types = F32.with(Precision::Int8);

pub(super) fn add(cases: &mut Vec<Case>) {
    for golden in GOLDEN.iter() {
        // With f32 no weight may be rounded, and integers lose nothing in int8, so these two show
        // any wrong code. Their rows are made of every height of kernel.
        for (turn, [m, n]) in [[3, golden.n], [1, 200], [8, 131], [37, 70]].into_iter().enumerate()
        {
            cases.push(Case::quantised(golden, F32, [m, n]).reals().quick_if(turn % 3 == 0));
            cases.push(Case::quantised(golden, INT8, [m, n]).quick_if(turn % 3 == 0));
        }
        for types in [F16, BF16, BF16.with(Precision::Int8)] {
            let case = |m| Case::quantised(golden, types, [m, 65]).reals();
            cases.extend([5, 13, 30, 70].map(|m| case(m).quick_if(m == 13 && types != BF16)));
        }
        // An even n lets a kernel store pairs, as a model's layers do.
        for types in [F16, BF16] {
            let case = |m| Case::quantised(golden, types, [m, 134]).reals();
            cases.extend([1, 8, 11, 150].map(|m| case(m).quick_if(m == 11 && types == BF16)));
        }
    }
    for label in ["Q4_K", "gptq4-v2-act-order", "fp8-block"] {
        for types in [F32, INT8, BF16, F16.to(DType::F32)] {
            options(cases, &|shape| Case::quantised(Golden::named(label), types, shape), types);
        }
    }
}

/// What works with dense weights works with these.
fn options(cases: &mut Vec<Case>, case: &dyn Fn([usize; 2]) -> Case, types: Types) {
    let residual = Residual::Apart(types.output, b'n', Spacing::Aligned);
    for m in [2, 21] {
        let biased = |n| case([m, n]).bias(types.input, Spacing::Dense).scalars(1.0 / 256.0, 0.0);
        let gated = |n| biased(n).gated(true).activation(Activation::Silu);
        cases.push(gated(70).quick_if(m == 2));
        cases.push(gated(128).residual(residual).route(Route::PackedHost));
        cases.push(biased(90).activation(Activation::Gelu).residual(Residual::InPlace));
        cases.push(case([m, 75]).accumulating().order(b"tnt"));
        cases.push(case([m, 75]).spaced(Spacing::Reversed).route(Route::PackedHost));
        cases.push(case([m, 40]).spaced(Spacing::Bare));
        cases.push(case([m, 40]).batches([3, 1]).outer_batches([2, 1]).spaced(Spacing::Odd));
    }
    cases.push(case([4, 40]).scalars(0.0, 2.0));
    cases.push(case([330, 140]).route(Route::PackedHost).threads(3));
    // More columns than are decoded at a time where that is done outside the kernel.
    cases.push(case([2, 9000]).gated(true).scalars(1.0 / 256.0, 0.0));
    if types == BF16 {
        // More tiles than a large GPU has places for.
        cases.push(case([100, 9088]).bias(types.input, Spacing::Dense).residual(residual));
        cases.push(case([70, 9088]).gated(true).scalars(1.0 / 256.0, 0.0));
    }
}
