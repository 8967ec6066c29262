//! Seeded products of any shape, stride and offset, on every kernel. The data are small integers,
//! so each result must be exact.
#![cfg(unix)]

mod fenced;
mod invariance;
mod paths;
mod subnormals;

use std::sync::LazyLock;

use crossgemm_api::backend::{Backend, Features};
use crossgemm_api::{
    Activation, DType, Device, ErrorKind, Library, Precision, Product, Result, bf16, f16,
};
use crossgemm_cpu::{Cpu, CpuEngine};
use fenced::{Fenced, Placement, placements};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

/// The CPU with caches so small that small products need many blocks.
struct Cramped;

impl Backend for Cramped {
    const NAME: &'static str = "cramped";
    const VERSION: &'static str = "0";
    const FEATURES: Features = Cpu::FEATURES;
    type Engine = CpuEngine;

    fn device_count() -> Result<u32> {
        Ok(2)
    }

    fn open(ordinal: u32) -> Result<CpuEngine> {
        let engine = Cpu::open(0)?;
        Ok(if ordinal == 0 { engine } else { engine.with_caches(2 << 10, 32 << 10) })
    }
}

static DEVICES: LazyLock<[Device; 2]> = LazyLock::new(|| {
    let library = Library::built_in::<Cramped>().unwrap();
    [0, 1].map(|ordinal| library.device(ordinal).unwrap())
});

#[derive(Clone, Copy, Debug)]
enum Residual {
    None,
    Apart(Placement),
    InC,
}

#[derive(Clone, Debug)]
struct Case {
    /// Batch, m, n and k.
    shape: [usize; 4],
    /// Of A, B, the output, and the bias and residual.
    types: [DType; 4],
    /// Of A, B, the output, and the bias and scales.
    placements: [Placement; 4],
    /// For the scales of A and of B, the lines and the elements of k that share one.
    scale_blocks: [[usize; 2]; 2],
    outer_batch: usize,
    /// Of A and B, along the outer and the inner batch axis.
    broadcast: [[bool; 2]; 2],
    scalars: (f64, f64),
    bias: bool,
    relu: bool,
    gated: bool,
    interleaved: bool,
    residual: Residual,
    precision: Precision,
    batch_invariant: bool,
    /// B is A's own memory, transposed.
    gram: bool,
    threads: usize,
    device: usize,
    seed: u64,
}

/// A block that is as long as any axis.
const ALL: usize = usize::MAX;

fn shapes() -> impl Strategy<Value = [usize; 4]> {
    let side = || prop_oneof![Just(1), 1..14usize, 1..70usize, select(&[16, 32, 48, 64, 128])];
    prop_oneof![
        6 => (Just(1), side(), side(), side()),
        3 => (2..7usize, side(), side(), side()),
        1 => (1..3usize, side(), side(), Just(0)),
        2 => (Just(1), 1..14usize, 60..500usize, 1..200usize),
        2 => (Just(1), 60..500usize, 1..14usize, 1..200usize),
        2 => (1..3usize, 1..30usize, 1..30usize, 500..4000usize),
        1 => (1..3usize, 1..6usize, 130..700usize, 100..300usize),
        1 => (1..3usize, Just(1), 1..90usize, 60..1500usize),
        2 => (Just(1), 1..24usize, 1..8usize, 20..700usize),
        1 => (Just(1), 50..170usize, 50..300usize, 1..150usize),
    ]
    .prop_map(<[usize; 4]>::from)
}

fn cases() -> impl Strategy<Value = Case> {
    use DType::{BF16, F8E4M3, F8E5M2, F16, F32, F64, I8, I32};
    let narrow = || select(&[F16, BF16, F32]);
    let fp8 = || select(&[F8E4M3, F8E5M2]);
    let types = prop_oneof![
        Just([F32; 4]),
        Just([F64; 4]),
        Just([I8, I8, I32, I32]),
        [narrow(), narrow(), narrow()].prop_map(|[input, c, bias]| [input, input, c, bias]),
        [narrow(), narrow()].prop_map(|[c, bias]| [I8, I8, c, bias]),
        [fp8(), fp8(), narrow(), narrow()],
    ];
    let along_k = || select(&[ALL, ALL, 128]);
    let scale_blocks = [[select(&[1, ALL]), along_k()], [select(&[1, 128, ALL]), along_k()]];
    let scalars = (select(&[1.0, 1.0, 1.0, 1.0, -2.0, 0.5, 0.0]), select(&[0.0, 0.0, 1.0, -3.0]));
    let sometimes = || proptest::bool::weighted(0.25);
    let placed = [placements(), placements(), placements(), placements()];
    let outer = prop_oneof![3 => Just(1), 1 => 2..4usize];
    let batches = (outer, [0; 2].map(|_| [sometimes(), sometimes()]));
    let residual = prop_oneof![4 => Just(Residual::None), 2 => placements().prop_map(Residual::Apart), 1 => Just(Residual::InC)];
    let epilogue = (scalars, [0; 3].map(|_| sometimes()), any::<bool>(), residual);
    let precision = prop_oneof![7 => Just(Precision::Native), 1 => Just(Precision::Reproducible)];
    let options = (precision, sometimes(), 1..6usize, 0..2usize);
    (shapes(), (types, scale_blocks), placed, batches, epilogue, options, any::<u64>()).prop_map(
        |(shape, (types, scale_blocks), placements, batches, epilogue, options, seed)| {
            let (outer_batch, broadcast) = batches;
            let (mut scalars, [mut bias, mut relu, mut gated], interleaved, mut residual) =
                epilogue;
            let (precision, batch_invariant, threads, device) = options;
            if types[2] == I32 {
                (scalars, bias, relu) = ((1.0, f64::abs(scalars.1).min(1.0)), false, false);
            }
            if types[2] == I32 || precision == Precision::Reproducible {
                (gated, residual) = (false, Residual::None);
            }
            if gated {
                scalars.1 = 0.0;
            }
            Case {
                shape,
                types,
                placements,
                scale_blocks,
                outer_batch,
                broadcast,
                scalars,
                bias,
                relu,
                gated,
                interleaved,
                residual,
                precision,
                batch_invariant,
                gram: false,
                threads,
                device,
                seed,
            }
        },
    )
}

/// Makes a scale for each block of these matrices, and multiplies their `values` by it.
fn scale(
    values: &mut [i32],
    shape: [usize; 4],
    block: [usize; 2],
    case: &Case,
    seed: &mut u64,
) -> Fenced {
    let [outer, batch, rows, cols] = shape;
    let [down, across] = [rows.div_ceil(block[0]).max(1), cols.div_ceil(block[1]).max(1)];
    let mut scales = Fenced::new(DType::F32, [outer, batch, down, across], case.placements[3]);
    let factors = scales.fill(seed);
    for (index, value) in values.iter_mut().enumerate() {
        let (item, row, col) = (index / cols / rows, index / cols % rows, index % cols);
        *value *= factors[(item * down + row / block[0]) * across + col / block[1]];
    }
    scales
}

fn check(case: &Case) {
    let ([batch, m, n, k], [input, b_type, output, bias_type]) = (case.shape, case.types);
    let ((alpha, beta), device, mut seed) = (case.scalars, DEVICES[case.device], case.seed);
    let (outer, wide) = (case.outer_batch, if case.gated { 2 * n } else { n });
    let [[a_outer, a_batch], [b_outer, b_batch]] = case
        .broadcast
        .map(|shared| [0, 1].map(|axis| if shared[axis] { 1 } else { [outer, batch][axis] }));
    let mut a = Fenced::new(input, [a_outer, a_batch, m, k], case.placements[0]);
    let mut b = Fenced::new(b_type, [b_outer, b_batch, k, wide], case.placements[1]);
    let mut bias = Fenced::new(bias_type, [1, 1, 1, wide], case.placements[3]);
    let bits = if output == DType::I32 { 8 } else { 3 };
    let [mut a_values, mut b_values] =
        [&mut a, &mut b].map(|it| it.fill_with_bits(&mut seed, bits));
    if case.gram {
        let at = |index: usize| index / (k * n) * m * k + index % n * k + index / n % k;
        b_values = (0..a_values.len()).map(|index| a_values[at(index)]).collect();
    }
    let b = if case.gram { a.view().t() } else { b.view() };
    let bias_values = bias.fill(&mut seed);
    let scales = (input.size() == 1 && output != DType::I32).then(|| {
        let [of_a, [columns, rows]] = case.scale_blocks;
        [
            scale(&mut a_values, [a_outer, a_batch, m, k], of_a, case, &mut seed),
            scale(&mut b_values, [b_outer, b_batch, k, wide], [rows, columns], case, &mut seed),
        ]
    });

    let mut sums = vec![0; outer * batch * m * wide];
    for (index, row) in sums.chunks_mut(wide).enumerate() {
        let item = |outers, items| index / m / batch % outers * items + index / m % items;
        let (a_row, b_first) =
            ((item(a_outer, a_batch) * m + index % m) * k, item(b_outer, b_batch) * k * wide);
        for p in 0..k {
            let (factor, b_row, mut j) = (a_values[a_row + p], &b_values[b_first + p * wide..], 0);
            while j < wide {
                row[j] += factor * b_row[j];
                j += 1;
            }
        }
    }

    let apart = match case.residual {
        Residual::Apart(placement) => {
            let mut matrix = Fenced::new(bias_type, [outer, batch, m, n], placement);
            Some((matrix.fill(&mut seed), matrix))
        }
        Residual::None | Residual::InC => None,
    };
    let weights = device.pack(b).unwrap();
    let kernels = device.kernels().unwrap();
    let runs = kernels.iter().map(|kernel| (kernel.as_str(), b)).chain([("", (&weights).into())]);
    let mut wanted = None;
    for (kernel, b) in runs {
        let mut c = Fenced::new(output, [outer, batch, m, n], case.placements[2].aligned());
        let (count, in_c) = (outer * batch * m * n, matches!(case.residual, Residual::InC));
        let old = if beta == 0.0 && !in_c { vec![0; count] } else { c.fill(&mut seed.clone()) };
        let (added, residual) = match &apart {
            Some((values, matrix)) => (values.clone(), Some(matrix.view())),
            // SAFETY: a product may be given its own output as the residual.
            None if in_c => (old.clone(), Some(unsafe { c.alias() })),
            None => (vec![0; count], None),
        };
        let mut product = Product::new(a.view(), b, c.view_mut()).alpha(alpha).beta(beta);
        product = product.precision(case.precision).batch_invariant(case.batch_invariant);
        if let Some(residual) = residual {
            product = product.residual(residual);
        }
        if case.gated {
            product = if case.interleaved { product.gated_interleaved() } else { product.gated() };
        }
        if let Some([of_a, of_b]) = &scales {
            product = product.a_scale(of_a.view()).b_scale(of_b.view());
        }
        if case.bias {
            product = product.bias(bias.view());
        }
        if case.relu {
            product = product.activation(Activation::Relu);
        }
        match device.execute(product.kernel(kernel).threads(case.threads)) {
            // The kernels named `base-extension` are for i8 alone.
            Err(e)
                if e.kind() == ErrorKind::Unsupported
                    && input != DType::I8
                    && kernel.contains('-') =>
            {
                continue;
            }
            outcome => assert!(outcome.unwrap().kernel() == kernel || kernel.is_empty()),
        }
        let exact = |index: usize| {
            let half = |column: usize| {
                let bias = if case.bias { bias_values[column] } else { 0 };
                alpha * f64::from(sums[index / n * wide + column]) + f64::from(bias)
            };
            let [gate, up] = match case.gated && case.interleaved {
                true => [index % n * 2, index % n * 2 + 1],
                false => [index % n, index % n + n],
            };
            let mut x = half(gate) + beta * f64::from(old[index]);
            if case.relu {
                x = x.max(0.0);
            }
            // From here on, a value may have more digits than the accumulator.
            let rounded =
                |x: f64| if output.accumulator() == DType::F32 { f64::from(x as f32) } else { x };
            if case.gated {
                x = rounded(x * half(up));
            }
            x = rounded(x + f64::from(added[index]));
            match output {
                DType::F16 => f16::from_f32(x as f32).to_f64(),
                DType::BF16 => bf16::from_f32(x as f32).to_f64(),
                _ => x,
            }
        };
        let wanted: &Vec<f64> = wanted.get_or_insert_with(|| (0..count).map(exact).collect());
        for (index, (got, wanted)) in c.into_values().iter().zip(wanted).enumerate() {
            assert_eq!(got, wanted, "kernel `{kernel}`, row {}, column {}", index / n, index % n);
        }
    }
}

/// Checks `count` cases, scaled by `PROPTEST_CASES` over 1500 if that is set.
fn check_many(cases: impl Strategy<Value = Case>, count: u32) {
    let mut config =
        Config { failure_persistence: None, max_shrink_iters: 300, ..Config::default() };
    let usual = if std::env::var_os("PROPTEST_CASES").is_none() { 1500 } else { config.cases };
    config.cases = (u64::from(count) * u64::from(usual)).div_ceil(1500) as u32;
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    let outcome = TestRunner::new(config).run(&cases, |case| {
        check(&case);
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

#[test]
fn every_kernel_is_exact_and_stays_inside_its_operands() {
    check_many(cases(), 1500);
}
