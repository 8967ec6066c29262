//! The list of compound cases. Shapes are written m, n, k.

use crossgemm_api::DType::{self, BF16, F8E4M3, F8E5M2, F16, F32, I8};
use crossgemm_api::{Activation, Precision};

use super::{Compound, Data, Gate, Scale};
use crate::placement::{Route, Spacing};
use crate::quantised::{GOLDEN, Golden};

const BLOCKS: [Scale; 2] = [Scale::Runs, Scale::Blocks];
const LINES: [Scale; 2] = [Scale::Line; 2];

/// Groups of 70 rows in all: empty ones at both ends and within, and one of a single row.
const RAGGED: [i32; 7] = [0, 19, 19, 20, 57, 70, 70];

fn product(inputs: [DType; 2], output: DType, [m, n, k]: [usize; 3]) -> Compound {
    Compound {
        is_quick: false,
        inputs,
        output,
        precision: Precision::Native,
        batch: 1,
        m,
        n,
        k,
        scales: if inputs[0].size() == 1 { BLOCKS } else { [Scale::None; 2] },
        ends: Vec::new(),
        top_k: 0,
        gate: Gate::None,
        activation: Activation::None,
        has_bias: false,
        has_residual: false,
        beta: 0.0,
        weights: None,
        is_b_by_rows: false,
        spacing: Spacing::Aligned,
        route: Route::Resident,
        batch_invariant: false,
        data: Data::Seeded,
    }
}

fn quantised(golden: &'static Golden, dtype: DType, [m, n]: [usize; 2]) -> Compound {
    Compound {
        weights: Some(golden),
        route: Route::Packed,
        ..product([dtype; 2], dtype, [m, n, golden.k])
    }
}

impl Compound {
    fn quick(self) -> Self {
        Self { is_quick: true, ..self }
    }

    fn gated(self, gate: Gate, activation: Activation) -> Self {
        Self { gate, activation, has_bias: true, ..self }
    }

    fn grouped(self, ends: &[i32]) -> Self {
        Self { ends: ends.to_vec(), ..self }
    }

    fn mixture(self, experts: usize, top_k: usize) -> Self {
        Self {
            ends: vec![0; experts],
            top_k,
            gate: Gate::Halves,
            activation: Activation::Silu,
            ..self
        }
    }

    /// Itself with each option in turn.
    fn options(self) -> [Self; 11] {
        let own = || self.clone();
        let host = if self.weights.is_some() { Route::PackedHost } else { Route::Host };
        [
            own().gated(Gate::Halves, Activation::Silu),
            own().gated(Gate::Interleaved, Activation::SwigluOai),
            Self { has_residual: true, ..own().gated(Gate::Halves, Activation::Gelu) },
            Self { has_bias: true, ..own() },
            Self { has_residual: true, activation: Activation::Relu, ..own() },
            Self { beta: 0.5, output: F32, ..own() },
            Self { spacing: Spacing::Bare, is_b_by_rows: true, ..own() },
            Self { spacing: Spacing::Reversed, ..own().gated(Gate::Halves, Activation::None) },
            Self { route: host, ..own().gated(Gate::Interleaved, Activation::GeluTanh) },
            Self { route: Route::PackedHost, has_bias: true, ..own() },
            Self { batch_invariant: true, ..own() },
        ]
    }
}

pub(crate) fn all() -> Vec<Compound> {
    let mut cases = Vec::new();
    scaled(&mut cases);
    grouped(&mut cases);
    mixtures(&mut cases);
    cases
}

fn scaled(cases: &mut Vec<Compound>) {
    let golden = |label, case| Compound { data: Data::Golden(label), ..case }.quick();
    cases.push(golden("blocks", product([F8E4M3; 2], F32, [5, 131, 140])));
    cases.push(golden("lines", Compound { scales: LINES, ..product([I8; 2], BF16, [7, 9, 150]) }));
    let scales = [
        BLOCKS,
        LINES,
        [Scale::Tensor; 2],
        [Scale::Runs; 2],
        [Scale::None, Scale::Blocks],
        [Scale::Runs, Scale::Line],
    ];
    let pairs = [[F8E4M3; 2], [I8; 2], [F8E4M3, F8E5M2], [F8E5M2, F8E4M3], [F8E5M2; 2]];
    for (turn, inputs) in pairs.into_iter().enumerate() {
        for (index, scales) in scales.into_iter().enumerate() {
            let shape = [[37, 259, 300], [1, 131, 1100], [150, 136, 400]][(turn + index) % 3];
            let case = product(inputs, [BF16, F16, F32][(turn + index / 2) % 3], shape);
            cases.push(Compound { scales, is_quick: index == 0 || turn == 0, ..case });
        }
        for (side, shape) in [[256, 3, 20], [3, 256, 20]].into_iter().enumerate() {
            let case = product(inputs, F32, shape);
            cases.push(Compound { data: Data::Codes(side), scales: [Scale::Tensor; 2], ..case });
        }
        // An accumulator of 14 bits would stop at a quarter of these sums.
        let deep = product(inputs, F32, [2, 3, 70_000]);
        cases.push(Compound { data: Data::Ones, scales: LINES, is_quick: turn == 0, ..deep });
    }
    for inputs in [[F8E4M3; 2], [I8; 2]] {
        cases.extend(product(inputs, BF16, [21, 200, 520]).options());
        cases.push(Compound { batch: 3, ..product(inputs, F16, [40, 130, 130]) });
        cases.push(product(inputs, BF16, [9, 1, 1]));
        cases.push(Compound { has_bias: true, ..product(inputs, BF16, [9, 24, 0]) });
        // More tiles than a large GPU has places for.
        cases.push(Compound { scales: LINES, ..product(inputs, BF16, [600, 6000, 640]) });
    }
    cases.extend(product([F8E4M3; 2], F16, [300, 136, 700]).options());
    cases.push(product([F8E4M3; 2], BF16, [600, 3000, 640]).gated(Gate::Halves, Activation::Silu));
    for label in ["fp8-block", "fp8-e5m2-rows", "int8-rows"] {
        let precision = if label == "int8-rows" { Precision::Int8 } else { Precision::Fp8 };
        let case =
            |dtype, shape| Compound { precision, ..quantised(Golden::named(label), dtype, shape) };
        cases.extend([case(BF16, [5, 70]).quick(), case(F32, [290, 200]), case(F16, [400, 328])]);
        cases.extend(case(BF16, [140, 128]).options());
    }
}

fn grouped(cases: &mut Vec<Compound>) {
    let golden = product([F16; 2], F16, [20, 11, 40]).grouped(&[3, 3, 12, 20]);
    cases.push(Compound { data: Data::Golden("grouped"), has_bias: true, ..golden }.quick());
    for (input, output) in [(BF16, BF16), (F16, F16), (F8E4M3, BF16), (I8, F16), (F32, F32)] {
        let case = |shape, ends| product([input; 2], output, shape).grouped(ends);
        cases.push(case([70, 139, 300], &RAGGED).quick());
        cases.push(case([3, 130, 4200], &[0, 2, 3]));
        cases.push(case([40, 24, 70], &[40]));
        cases.push(case([9, 24, 0], &[4, 9]));
        // On the device these are clamped, and leave the last rows alone.
        cases.push(case([70, 72, 64], &[-5, 30, 10, i32::MIN, 61]));
        cases.push(case([70, 72, 64], &[50, i32::MAX, 3]));
        if input != F16 {
            cases.extend(case([70, 136, 200], &RAGGED).options());
        }
        if input != F32 {
            let many = Vec::from_iter((1..=100).map(|group| group * group / 25));
            cases.push(product([input; 2], output, [400, 200, 130]).grouped(&many));
            // One group has more than a band of tiles.
            let tall = case([3000, 700, 260], &[290, 2700, 2700, 3000]);
            cases.extend([tall.clone().gated(Gate::Halves, Activation::Silu), tall]);
        }
    }
    for (turn, golden) in GOLDEN.iter().enumerate() {
        let case = quantised(golden, [BF16, F16][turn % 2], [70, 70]).grouped(&RAGGED);
        cases.push(Compound { is_quick: turn % 8 == 0, ..case });
    }
    for (label, dtype, precision) in [
        ("gptq4-v2-act-order", F32, Precision::Native),
        ("gpt-oss", BF16, Precision::Native),
        ("int4", BF16, Precision::Native),
        ("fp8-block", BF16, Precision::Fp8),
    ] {
        let case = |shape, ends| Compound {
            precision,
            ..quantised(Golden::named(label), dtype, shape).grouped(ends)
        };
        cases.extend(case([70, 64], &RAGGED).options());
        cases.push(case([500, 200], &[130, 500]));
        cases.push(case([700, 70], &[290, 700]).gated(Gate::Halves, Activation::Silu));
    }
}

fn mixtures(cases: &mut Vec<Compound>) {
    let golden = product([BF16; 2], BF16, [6, 24, 40]).mixture(4, 2);
    cases.push(Compound { data: Data::Golden("swiglu"), ..golden.clone() }.quick());
    let gpt_oss = golden.gated(Gate::Interleaved, Activation::SwigluOai);
    cases.push(
        Compound { data: Data::Golden("gpt-oss"), inputs: [F32; 2], output: F32, ..gpt_oss }
            .quick(),
    );
    for dtype in [BF16, F16, F32] {
        let case =
            |shape, experts, top_k| product([dtype; 2], dtype, shape).mixture(experts, top_k);
        let usual = case([37, 72, 136], 5, 2);
        cases.push(case([1, 40, 75], 70, 8).quick());
        cases.push(case([1100, 16, 24], 3, 2));
        cases.push(usual.clone().gated(Gate::Interleaved, Activation::SwigluOai));
        cases.push(Compound { batch_invariant: true, ..case([150, 72, 300], 4, 2) });
        cases.push(Compound { spacing: Spacing::Reversed, is_b_by_rows: true, ..usual.clone() });
        cases.extend(
            [Route::Host, Route::Packed, Route::PackedHost]
                .map(|route| Compound { route, ..usual.clone() }),
        );
    }
    for (label, precision) in [
        ("gpt-oss", Precision::Native),
        ("gptq4-v2-act-order", Precision::Native),
        ("Q4_K", Precision::Int8),
        ("fp8-block", Precision::Fp8),
    ] {
        let golden = Golden::named(label);
        let case = Compound { precision, ..quantised(golden, BF16, [9, golden.k]).mixture(3, 2) };
        cases.push(case.clone().gated(Gate::Interleaved, Activation::SwigluOai));
        cases.push(Compound { batch_invariant: true, ..case });
    }
}
