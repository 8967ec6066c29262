//! Seeded cases over shapes, layouts, routes and options.

use crossgemm_api::{Activation, DType};

use super::{MAIN, RARE, TRANSPOSES, USUAL};
use crate::case::{Case, Types};
use crate::placement::{Route, Spacing};

/// Ragged in every direction against any tile.
pub(super) const ODD: [usize; 3] = [67, 131, 73];
/// Ragged against tiles of 32 and more, but a whole number of 16-byte vectors in every type.
pub(super) const VECTORS: [usize; 3] = [144, 80, 112];

pub(super) fn add(cases: &mut Vec<Case>) {
    for types in USUAL {
        ragged(cases, types);
        scalars(cases, types);
        large(cases, types);
        if !types.is_integer() {
            epilogue(cases, types);
        }
    }
    for types in MAIN {
        strides(cases, types);
        routes(cases, types);
        skinny(cases, types);
        depth(cases, types);
        batches(cases, types);
        folds(cases, types);
        outer_batches(cases, types);
        blocks(cases, types);
    }
    for types in RARE {
        for order in TRANSPOSES {
            let case = Case::new("types", types, VECTORS).order(order);
            cases.push(case.clone().quick_if(order == b"ntn"));
            cases.push(case.reals().scalars(0.3, -1.7).route(Route::Host));
        }
    }
}

fn ragged(cases: &mut Vec<Case>, types: Types) {
    let is_main = MAIN.contains(&types);
    for order in TRANSPOSES {
        let case = |shape| Case::new("ragged", types, shape).order(order);
        cases.push(case([129, 67, 75]).quick_if(is_main));
        cases.push(case([144, 272, 80]).spaced(Spacing::Bare).quick_if(is_main));
        cases.push(case([67, 33, 45]).spaced(Spacing::Bare).quick_if(is_main));
        let shapes = [[1, 1, 1], [7, 5, 3], [17, 33, 15], [63, 65, 31], [65, 257, 33]];
        cases.extend(shapes.map(case));
        cases.extend([[257, 63, 97], [208, 96, 336], [255, 513, 130], [392, 264, 200]].map(case));
        cases.extend([ODD, VECTORS, [300, 280, 520]].map(|shape| case(shape).reals()));

        let tiles = |shape| Case::new("tiles", types, shape).order(order).spaced(Spacing::Dense);
        cases.push(tiles([256, 256, 128]).quick_if(is_main && order == b"ntn"));
        cases.extend([[16, 16, 16], [64, 64, 64], [128, 128, 32], [128, 256, 64]].map(tiles));
        cases.push(tiles([256, 512, 384]).reals());
    }
}

fn strides(cases: &mut Vec<Case>, types: Types) {
    use Spacing::{Aligned, Dense, Flipped, Odd, Pitch, Reversed, Shifted, Spread};
    let case = |shape, order| Case::new("strides", types, shape).order(order);
    for (turn, order) in TRANSPOSES.into_iter().chain([b"nnt", b"ntt", b"tnt", b"ttt"]).enumerate()
    {
        for (index, spacing) in [Odd, Shifted, Dense, Spread, Flipped, Reversed].iter().enumerate()
        {
            let case = case([37, 70, 51], order).spaced(*spacing);
            cases.push(case.clone().quick_if(turn == index));
            cases.push(case.route(Route::Host).accumulating());
        }
        cases.push(case([131, 259, 150], order).spaced(Odd));
        if order[2] == b't' {
            cases.push(case(VECTORS, order).quick_if(order == b"ntt"));
            cases.push(case(ODD, order).accumulating());
            continue;
        }
        // One awkward operand among good ones, which a planner that looks at the others misses.
        for (operand, spacing) in (0..3).flat_map(|operand| [(operand, Odd), (operand, Shifted)]) {
            let spacing = std::array::from_fn(|at| if at == operand { spacing } else { Aligned });
            cases.push(case(VECTORS, order).spacing(spacing).quick_if(turn == 0 && operand == 2));
        }
        // Lines that start at multiples of 4 and of 8 bytes, but not of 16.
        for pitch in [4, 8].map(|bytes| 144 + bytes / types.input.size()) {
            if pitch > 144 {
                cases.push(case([72, 80, 112], order).spaced(Pitch(pitch)));
            }
        }
        // Past a 16-bit field.
        cases.push(case([9, 10, 11], order).spaced(Pitch(70_000)));
    }
}

fn routes(cases: &mut Vec<Case>, types: Types) {
    for route in Route::ALL {
        let case = |shape| Case::new("routes", types, shape).route(route);
        for order in TRANSPOSES {
            cases.push(case(ODD).order(order).quick_if(order == b"ntn"));
        }
        cases.push(case(VECTORS).spaced(Spacing::Dense).accumulating());
        cases.push(case([35, 41, 29]).order(b"nnt").spaced(Spacing::Reversed).accumulating());
        cases.push(case([1, 300, 200]).order(b"ntn"));
        cases.push(case([5, 523, 700]).reals());
        cases.push(case([150, 1, 90]));
        cases.push(case([20, 24, 40]).batches([3, 3]));
        cases.push(case([20, 24, 40]).batches([3, 1]).order(b"ntn").accumulating());
        cases.push(case([20, 24, 40]).batches([1, 3]).spaced(Spacing::Flipped));
        cases.push(case([300, 700, 290]).order(b"ntn").spaced(Spacing::Dense));
    }
}

fn scalars(cases: &mut Vec<Case>, types: Types) {
    let pairs: &[_] = match types.is_integer() {
        true => &[(1.0, 1.0), (0.0, 1.0), (0.0, 0.0)],
        false => &[(1.0, 1.0), (-0.5, 2.0), (3.0, 0.0), (0.0, -2.0), (0.0, 1.0), (0.0, 0.0)],
    };
    for (turn, order) in TRANSPOSES.into_iter().enumerate() {
        let case = |shape| Case::new("scalars", types, shape).order(order);
        for &(alpha, beta) in pairs {
            cases.push(case(ODD).scalars(alpha, beta).quick_if(turn == 0));
            if turn < 2 {
                let route = [Route::Resident, Route::Host][turn];
                cases.push(case(VECTORS).scalars(alpha, beta).route(route));
            }
        }
        cases.push(case([256, 256, 64]).spaced(Spacing::Dense).accumulating());
        if !types.is_integer() {
            cases.push(case(ODD).reals().scalars(0.3, -1.7));
        }
    }
    for route in [Route::Host, Route::Resident, Route::Packed] {
        let case = |label, shape| Case::new(label, types, shape).route(route);
        cases.push(case("scalars", [19, 21, 0]));
        cases.push(case("scalars", [19, 21, 0]).order(b"nnt").batches([2, 2]).accumulating());
        cases.extend([[0, 5, 3], [5, 0, 3]].map(|shape| case("empty", shape)));
        cases.push(case("empty", [2, 3, 4]).batches([0, 1]));
    }
}

fn epilogue(cases: &mut Vec<Case>, types: Types) {
    let wide = types.input.accumulator();
    let case = |shape| Case::new("epilogue", types, shape).order(b"ntn");
    for (turn, &activation) in Activation::ALL.iter().enumerate() {
        let case = |shape| case(shape).activation(activation);
        // An eighth keeps integer sums where the activations bend.
        let biased = |shape, dtype| case(shape).bias(dtype, Spacing::Dense).scalars(0.125, 0.0);
        cases.push(biased(ODD, types.input).quick_if(turn != 3));
        cases.push(biased(VECTORS, wide).order(TRANSPOSES[turn % 4]).scalars(0.125, 2.0));
        cases.push(biased([37, 70, 51], wide).order(b"nnt").route(Route::Host));
        cases.push(biased([256, 256, 64], types.input).spaced(Spacing::Dense).scalars(1.0, 0.0));
        cases.push(biased([1, 264, 512], types.input).route(Route::Packed));
        cases.push(biased([13, 136, 1040], wide));
        cases.push(biased([90, 1, 70], wide));
        cases.push(biased([24, 40, 0], wide).scalars(1.0, 1.0));
        cases.push(biased([20, 24, 40], types.input).batches([3, 3]).route(Route::Stream));
        cases.push(case([40, 72, 8]).bias(wide, Spacing::Dense).reals().scalars(2.5, 0.7));
        if activation != Activation::None {
            cases.push(case(VECTORS));
            cases.push(case([40, 72, 8]).reals().scalars(4.0, 0.0));
        }
    }
    let dtypes: &[_] = if wide == DType::F32 { &[DType::F16, DType::BF16, wide] } else { &[wide] };
    for &dtype in dtypes {
        for spacing in [Spacing::Shifted, Spacing::Spread, Spacing::Reversed, Spacing::Bare] {
            cases.push(case([20, 136, 32]).bias(dtype, spacing));
        }
    }
    for route in Route::ALL {
        cases.push(case([33, 72, 48]).bias(wide, Spacing::Dense).route(route));
    }
    // The bias and the activation come once, after all the parts of a split k.
    let deep = case([40, 48, 8200]).bias(wide, Spacing::Dense).activation(Activation::Relu);
    cases.push(deep.accumulating());
}

fn skinny(cases: &mut Vec<Case>, types: Types) {
    for side in 1..=64usize {
        let is_edge = side <= 4 || [0, 1, 15].contains(&(side % 16)) || [7, 8, 9].contains(&side);
        for (turn, order) in TRANSPOSES.into_iter().enumerate() {
            if is_edge || turn == 0 || turn == side % 4 {
                let case = |shape| Case::new("skinny", types, shape).order(order);
                let quick = turn < 2 && [1, 7, 16, 33].contains(&side);
                cases.push(case([side, 136, 144]).quick_if(quick));
                cases.push(case([139, side, 75]).quick_if(quick && side < 16));
            }
        }
    }
    for side in [1, 2, 5, 8, 16, 24, 64] {
        for order in [b"ntn", b"nnn"] {
            let case = |shape| Case::new("skinny", types, shape).order(order);
            cases.push(case([side, 512, 1024]).spaced(Spacing::Dense).reals());
            cases.push(case([side, 203, 1027]).accumulating().quick_if(side == 2));
            cases.push(case([side, 77, 333]).spaced(Spacing::Odd));
            cases.push(case([side, 48, 64]).batches([3, 3]));
            cases.push(case([520, side, 1040]).spaced(Spacing::Dense).accumulating());
        }
    }
}

fn depth(cases: &mut Vec<Case>, types: Types) {
    // A pipeline that reads past k meets NaN at one of these.
    for k in 1..=520 {
        let case = Case::new("every-k", types, [8, 24, k]);
        cases.push(case.clone().order(b"ntn").quick_if([1, 17, 65, 519].contains(&k)));
        if k <= 132 {
            cases.push(case.order(TRANSPOSES[1 + k % 3]));
            cases.push(Case::new("every-k", types, [1, 9, k]).order(TRANSPOSES[k / 2 % 2]));
        }
    }
    for order in TRANSPOSES {
        let case = |shape| Case::new("deep", types, shape).order(order);
        cases.push(case([17, 24, 2100]).quick_if(order == b"ntn"));
        cases.push(case([1, 1, 70_001]));
        cases.push(case([72, 136, 4112]).accumulating());
        cases.push(case([48, 40, 8192]).reals());
        cases.push(case([16, 16, 4096]).batches([3, 3]).route(Route::Stream));
    }
    cases.push(Case::new("deep", types, [3, 5, (1 << 17) - 1]).order(b"ntn"));
}

fn batches(cases: &mut Vec<Case>, types: Types) {
    for order in TRANSPOSES {
        let case = |shape, batches| Case::new("batch", types, shape).order(order).batches(batches);
        for batches in [[3, 3], [3, 1], [1, 3]] {
            cases.push(case([33, 72, 40], batches).quick_if(order == b"ntn"));
            cases.push(case([64, 64, 64], batches).spaced(Spacing::Dense).accumulating());
            cases.push(case([9, 7, 11], batches).spaced(Spacing::Odd));
        }
        cases.push(case([136, 264, 72], [2, 2]).reals());
        cases.push(case([4, 4, 4], [300, 300]).spaced(Spacing::Dense));
        cases.push(case([64, 64, 32], [290, 290]).spaced(Spacing::Dense));
    }
}

/// Batches that the front end makes part of m or n, and near misses that it must not.
fn folds(cases: &mut Vec<Case>, types: Types) {
    for (turn, order) in [b"nnn", b"ntn", b"ntt", b"ttt"].into_iter().enumerate() {
        let case = |shape, batches| {
            Case::new("folded", types, shape).order(order).batches(batches).spaced(Spacing::Dense)
        };
        let route = [Route::Resident, Route::Host, Route::Stream, Route::Packed][turn];
        let shapes = [([70, 1, 40], [1, 19]), ([1, 70, 40], [19, 1]), ([40, 8, 24], [1, 5])];
        for (shape, batches) in shapes.into_iter().chain([([8, 40, 24], [5, 1])]) {
            cases.push(case(shape, batches).quick_if(turn == 2));
            cases.push(case(shape, batches).spaced(Spacing::Reversed).route(route).accumulating());
            if !types.is_integer() {
                cases.push(case(shape, batches).bias(types.input, Spacing::Dense).route(route));
            }
        }
    }
}

fn outer_batches(cases: &mut Vec<Case>, types: Types) {
    use Spacing::{Aligned, Dense, Flipped, Heads, Odd};
    let case = |shape, [outer_a, a, outer_b, b]: [usize; 4]| {
        Case::new("outer-batch", types, shape).outer_batches([outer_a, outer_b]).batches([a, b])
    };
    let broadcasts =
        [[2, 3, 2, 3], [3, 2, 1, 2], [2, 3, 2, 1], [1, 3, 2, 3], [3, 1, 1, 2], [1, 3, 2, 1]];
    for (turn, axes) in broadcasts.into_iter().enumerate() {
        let order = TRANSPOSES[turn % 4];
        cases.push(case([33, 72, 40], axes).order(order).quick_if(turn == 0));
        cases.push(case([48, 64, 32], axes).order(b"ntn").spaced(Heads).quick_if(turn == 2));
        cases.push(case([9, 7, 11], axes).order(b"nnt").spaced(Odd).accumulating());
        cases.push(case([20, 24, 40], axes).order(order).spaced(Flipped).route(Route::Host));
        cases.push(case([1, 24, 40], axes).spaced(Dense));
        cases.push(case([24, 1, 40], axes).spaced(Dense).route(Route::Host));
    }
    for route in Route::ALL {
        cases.push(case([20, 24, 40], [3, 2, 1, 2]).spacing([Heads, Aligned, Heads]).route(route));
        cases.push(case([20, 24, 40], [2, 3, 2, 3]).route(route).accumulating());
    }
    cases.push(case([16, 16, 2100], [2, 2, 2, 2]).order(b"ntn").reals());
    cases.push(case([136, 264, 72], [2, 3, 2, 3]).spaced(Heads).route(Route::Stream));
    cases.push(case([19, 21, 0], [2, 3, 2, 3]).accumulating());
    if !types.is_integer() {
        let biased = case([33, 72, 40], [2, 3, 2, 3]).bias(types.input, Dense);
        cases.push(biased.activation(Activation::Relu));
    }
}

/// Long enough in one direction to cross a CPU's cache blocks and to be shared among threads.
fn blocks(cases: &mut Vec<Case>, types: Types) {
    let shapes = [[610, 90, 1100], [45, 8300, 70], [8300, 45, 70], [330, 1100, 180]];
    for (turn, shape) in shapes.into_iter().enumerate() {
        let case = Case::new("blocks", types, shape).route(Route::Host);
        cases.push(case.clone().order(TRANSPOSES[turn]).threads(1));
        cases.push(case.order(TRANSPOSES[3 - turn]).accumulating().threads(3));
    }
}

/// More tiles than an accelerator has cores, so that each core takes several in turn.
fn large(cases: &mut Vec<Case>, types: Types) {
    let case = |shape| Case::new("large", types, shape).order(b"ntn");
    if !MAIN.contains(&types) {
        return cases.push(case([2320, 2192, 208]));
    }
    for order in TRANSPOSES {
        cases.push(case([2320, 2192, 208]).order(order));
    }
    cases.push(case([4096, 3072, 704]).spaced(Spacing::Dense));
    cases.push(case([2049, 2307, 131]).spaced(Spacing::Dense).accumulating());
    cases.push(case([1000, 1000, 1000]).order(b"nnn").spaced(Spacing::Dense).reals());
    cases.push(case([1536, 1536, 1536]).spaced(Spacing::Dense).route(Route::Host));
    cases.push(case([256, 256, 32768]).spaced(Spacing::Dense));
    cases.push(case([384, 4096, 2048]).spaced(Spacing::Dense).route(Route::Packed));
    cases.push(case([520, 528, 128]).batches([24, 24]).route(Route::Stream));
    for m in [1, 16, 64] {
        cases.push(case([m, 18_440, 4096 / m.isqrt()]).spaced(Spacing::Dense));
    }
    if !types.is_integer() {
        let fused = case([2320, 2192, 80]).bias(types.input, Spacing::Dense);
        cases.push(fused.activation(Activation::Relu).accumulating());
        for (k, activation) in [(80, Activation::Silu), (832, Activation::Gelu)] {
            let fused = case([4100, 2192, k]).bias(types.input, Spacing::Dense);
            cases.push(fused.activation(activation));
        }
    }
}
