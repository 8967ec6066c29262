//! The planner and the timing model, without a device.

use crossgemm_api::backend::{Backend, Operand, Role, Spec};
use crossgemm_api::quant::{Codebook, ScaleType, Scheme};
use crossgemm_api::{Activation, DType, ErrorKind, Facts, Layout, Value};

use super::assert_says;
use crate::Ascend;
use crate::chip::{CHIPS, Chip, L0A_BYTES, L0B_BYTES, L0C_BYTES, L1_BYTES};
use crate::kernel::{BLOCKS, SEGMENT};
use crate::plan::search::choose;
use crate::plan::tiling::{Raster, Shape, Tiling};
use crate::plan::{Job, Plan, Target, model};

fn spec(input: DType, output: DType, [a, b, c]: [Layout; 3]) -> Spec<'static> {
    let (a, b) = (Operand::new(input, a), Operand::new(input, b));
    Spec::from_operands(a, b, Operand::new(output, c)).unwrap()
}

fn dense([m, n, k]: [usize; 3]) -> [Layout; 3] {
    [Layout::row_major(m, k), Layout::col_major(k, n), Layout::row_major(m, n)]
}

fn plan(arch: &str, input: DType, sides: [usize; 3]) -> Facts {
    Ascend::plan(Some(arch), &spec(input, input.output(), dense(sides))).unwrap()
}

fn text(facts: &Facts, key: &str) -> String {
    facts.get(key).unwrap_or_else(|| panic!("no {key} in\n{facts}")).to_string()
}

fn shape([m, n, k]: [usize; 3]) -> Shape {
    Shape { batch: 1, m, n, k, input: DType::F16, output: DType::F32 }
}

const REFERENCE: Tiling =
    Tiling { block: BLOCKS[0], step_k: 4, raster: Raster::Grid { rows: 4, cols: 6 } };

/// From the README of `kernels/manual/a2a3/gemm_performance` in pto-isa: the side, the seconds on
/// a 24-core A3, and how far the model may miss.
const PUBLISHED: [(usize, f64, f64); 4] = [
    (1536, 0.0388e-3, 0.25),
    (3072, 0.2067e-3, 0.1),
    (6144, 1.5060e-3, 0.1),
    (7680, 3.1680e-3, 0.1),
];

#[test]
fn the_reference_shape_gets_the_reference_design() {
    let facts = plan("Ascend910B1", DType::F16, [6144; 3]);
    let keys = ["grid", "per_core", "base_block", "step_k", "l0b_bytes", "l0c_bytes", "bottleneck"];
    let expected = ["4x6", "1536x1024", "128x256x64", "4", "65536", "131072", "TLOAD"];
    assert_eq!(keys.map(|key| text(&facts, key)), expected);
}

#[test]
fn the_model_meets_the_published_times() {
    for (side, measured, tolerance) in PUBLISHED {
        let timing = model::cube(&shape([side; 3]), &REFERENCE, &Chip::REFERENCE);
        let error = timing.seconds / measured - 1.0;
        println!(
            "{side}: {:.4} ms, {:+.1}%, busy {:.3?}",
            timing.seconds * 1e3,
            error * 100.0,
            timing.busy
        );
        assert!(error.abs() < tolerance, "{side}: {error}");
        assert_eq!(timing.bottleneck(), "TLOAD");

        let facts = plan("Ascend910B1", DType::F16, [side; 3]);
        assert!((seconds(&facts) / measured - 1.0).abs() < tolerance, "{facts}");
        assert_eq!(text(&facts, "bottleneck"), "TLOAD");
    }
}

/// CATLASS's optimisation guide times this shape at 48.6 µs on 20 cores with 256×128 tiles, and at
/// 72.5 µs with 128×256. Nothing was fitted to it.
#[test]
fn the_block_is_turned_so_that_one_wave_fills_20_cores() {
    let (shape, chip) =
        (Shape { output: DType::F16, ..shape([1024, 576, 6144]) }, Chip::named("910B3").unwrap());
    let tiling = choose(&shape, &chip, None);
    assert_eq!((tiling.block.name, tiling.cores()), ("gemm-256x128", 20));
    let seconds = model::cube(&shape, &tiling, &chip).seconds;
    assert!((seconds / 48.6e-6 - 1.0).abs() < 0.1, "{seconds}");
}

#[test]
fn tiles_are_swizzled_when_b_outgrows_l2_or_no_grid_divides_them() {
    for (arch, side) in [("Ascend910B1", 16384), ("Ascend910B4", 6144), ("Ascend910B3", 4352)] {
        assert_eq!(text(&plan(arch, DType::F16, [side; 3]), "tile_order"), "swizzled", "{arch}");
    }
}

#[test]
fn skinny_shapes_and_batches_use_most_cores() {
    let shapes =
        [[1, 768, 5120], [1, 4096, 4096], [16, 4096, 14336], [4096, 8, 4096], [256, 256, 65536]];
    let batch = Shape { batch: 512, ..shape([64; 3]) };
    for chip in ["910B1", "910B4"].map(|name| Chip::named(name).unwrap()) {
        for shape in shapes.map(shape).into_iter().chain([batch]) {
            let tiling = choose(&shape, &chip, None);
            assert!(2 * tiling.cores() >= chip.cores, "{shape:?} got {tiling:?}");
        }
    }
}

#[test]
fn every_block_fits_the_core() {
    for block in BLOCKS {
        assert!(block.l1_bytes() <= L1_BYTES);
        assert!(
            2 * block.m * block.k_bytes <= L0A_BYTES && 2 * block.n * block.k_bytes <= L0B_BYTES
        );
        assert!(
            block.accumulators() >= 1 && block.accumulators() * block.m * block.n * 4 <= L0C_BYTES
        );
        assert_eq!(SEGMENT % (block.k_bytes * block.max_step_k), 0);
    }
}

#[test]
fn every_plan_stays_within_the_chip_and_below_its_peak() {
    let sides = [1, 17, 300, 4097, 70_000];
    let shapes =
        sides.iter().flat_map(|&m| sides.iter().flat_map(move |&n| sides.map(|k| [m, n, k])));
    for (sides @ [m, n, k], chip) in shapes.flat_map(|sides| CHIPS.map(|chip| (sides, chip))) {
        let tiling = choose(&shape(sides), &chip, None);
        let timing = model::cube(&shape(sides), &tiling, &chip);
        assert!((1..=chip.cores).contains(&tiling.cores()), "{tiling:?}");
        assert!(
            timing.busy.iter().chain([&timing.l2_hits]).all(|x| (0.0..=1.0).contains(x)),
            "{timing:?}"
        );
        let peak = 4096e6 * (chip.cores * chip.megahertz) as f64;
        assert!((m * n * k) as f64 / timing.seconds < peak, "{sides:?} {timing:?}");
    }
}

#[test]
fn only_what_the_cube_lacks_is_composed() {
    let [a, b, c] = dense([40, 30, 20]);
    let half = |layouts| spec(DType::F16, DType::F16, layouts).with_kernel("gemm-64x64");
    let biased = |spec: Spec<'static>| {
        spec.with_bias(Operand::new(DType::F32, Layout::row_major(1, 30))).unwrap()
    };
    let (plain, by_columns) = (half([a, b, c]), half([a, b, Layout::col_major(40, 30)]));
    let cases = [
        (plain, "cube"),
        (biased(plain).with_activation(Activation::Relu), "cube"),
        (by_columns, "cube"),
        (half([Layout::strided(40, 20, 65_535, 1), b, c]), "cube"),
        (half([Layout::strided(40, 20, 65_536, 1), b, c]), "repack, cube"),
        (biased(by_columns), "cube, repack"),
        (plain.with_scalars(2.0, 0.0), "cube, epilogue"),
        (plain.with_scalars(1.0, 1.0), "cube, epilogue"),
        (plain.with_activation(Activation::Gelu), "cube, epilogue"),
        (plain.with_scalars(0.0, 2.0), "epilogue"),
    ];
    for (spec, expected) in cases {
        let steps = text(&Ascend::plan(None, &spec).unwrap(), "steps");
        assert_eq!(steps.replace("gemm-64x64-f16", "cube"), expected, "{spec:?}");
    }
}

#[test]
fn a_batch_invariant_call_has_one_block_for_every_m() {
    let blocks = |invariant| {
        let block = |m| {
            let spec = spec(DType::F16, DType::F16, dense([m, 768, 5120]));
            text(&Ascend::plan(None, &spec.with_batch_invariant(invariant)).unwrap(), "base_block")
        };
        std::collections::HashSet::from([1, 17, 300, 5000].map(block)).len()
    };
    assert!(blocks(false) > 1 && blocks(true) == 1);
}

fn seconds(facts: &Facts) -> f64 {
    let Some(&Value::Real(seconds)) = facts.get("modelled_seconds") else { panic!("{facts}") };
    seconds
}

#[test]
fn a_deep_product_of_few_tiles_is_split_unless_it_is_batch_invariant() {
    let deep = spec(DType::F16, DType::F16, dense([256, 256, 32768]));
    let facts = Ascend::plan(None, &deep).unwrap();
    println!("{facts}");
    assert_eq!([text(&facts, "split_k"), text(&facts, "launches")], ["12", "2"]);
    assert!(seconds(&facts) < 45e-6, "{facts}");
    assert_eq!(
        text(&Ascend::plan(None, &deep.with_batch_invariant(true)).unwrap(), "split_k"),
        "1"
    );
    assert_eq!(text(&plan("Ascend910B1", DType::F16, [1536; 3]), "split_k"), "1");
}

#[test]
fn no_block_step_or_number_of_parts_beats_the_plan_of_a_deep_product() {
    let deep = spec(DType::F16, DType::F16, dense([256, 256, 32768])).into();
    let target = Target::new(Chip::REFERENCE);
    let planned = Plan::new(&deep, target).unwrap();
    println!(
        "launches of {:?} us",
        Vec::from_iter(planned.steps.iter().map(|it| it.seconds * 1e6))
    );
    for block in BLOCKS {
        let mut times = Vec::new();
        for (step_k, group_m) in (1..=block.max_step_k).flat_map(|it| [1, 2, 4, 8].map(|m| (it, m)))
        {
            let raster = Raster::Swizzled { cores: target.chip.cores, group_m };
            let tiling = Some(Tiling { block, step_k, raster });
            let plan = |splits| Plan::new(&deep, Target { tiling, splits, ..target }).unwrap();
            times.extend((1..=96).map(plan).map(|plan| (plan.seconds(), plan.splits)));
        }
        let (best, splits) = times.into_iter().min_by(|x, y| x.0.total_cmp(&y.0)).unwrap();
        println!("{}: {:.1} us in {splits} parts", block.name, best * 1e6);
        assert!(planned.seconds() <= best * 1.001, "{} in {splits} parts", block.name);
    }
}

#[test]
fn grouped_decoding_takes_little_more_than_reading_the_experts_in_use() {
    for (rows, experts, n, k) in [(2, 8, 28672, 4096), (8, 128, 1536, 2048), (64, 256, 4096, 7168)]
    {
        let [a, b, c] = dense([rows, n, k]);
        let layouts = [a.batched(experts, 0), b.stacked(experts), c.batched(experts, 0)];
        let ends = Operand::new(DType::I32, Layout::row_major(1, experts));
        let grouped = spec(DType::F16, DType::F16, layouts).with_operand(Role::GroupEnds, ends);
        let facts = Ascend::plan(None, &grouped).unwrap();
        // 24 cores at 1850 MHz read 32 bytes a cycle each.
        let ratio = seconds(&facts) / ((rows * n * k * 2) as f64 / (24.0 * 1850e6 * 32.0));
        println!(
            "{rows} of {experts} experts of {n}x{k}: {:.1} us, {ratio:.2}",
            seconds(&facts) * 1e6
        );
        assert!((1.0..1.26).contains(&ratio), "{ratio} in {facts}");
    }
}

#[test]
fn quantised_weights_are_widened_in_panels_that_fit_l2() {
    let scheme = Scheme::new(4, Codebook::Signed, 32, ScaleType::F16).into();
    for (side, launches) in [(4096, "2"), (28672, "10")] {
        let plain = spec(DType::F16, DType::F16, dense([16, side, 8192]));
        let facts = Ascend::plan(None, &plain.with_b_scheme(&scheme).unwrap()).unwrap();
        println!(
            "{side}: {} against {}",
            seconds(&facts),
            seconds(&Ascend::plan(None, &plain).unwrap())
        );
        assert_eq!(text(&facts, "launches"), launches, "{facts}");
        assert!(text(&facts, "scratch_bytes").parse::<usize>().unwrap() <= 96 << 20, "{facts}");
    }
}

#[test]
fn reordered_columns_add_one_launch_and_a_copy_of_a() {
    let scheme = Scheme::new(4, Codebook::Signed, 32, ScaleType::F16).into();
    for (m, most) in [(16, 1.06), (4096, 1.4)] {
        let spec = spec(DType::F16, DType::F16, dense([m, 4096, 8192]));
        let spec = spec.with_b_scheme(&scheme).unwrap();
        let [plain, reordered] = [false, true].map(|is_reordered| {
            Plan::new(&Job { spec, is_reordered }, Target::new(Chip::REFERENCE)).unwrap()
        });
        println!("{m} rows, reordered: {} against {}", reordered.seconds(), plain.seconds());
        assert_eq!(reordered.steps.len(), plain.steps.len() + 1);
        assert_eq!(reordered.scratch, [&[m * 8192 * 2], &plain.scratch[..]].concat());
        assert!((1.01..most).contains(&(reordered.seconds() / plain.seconds())));
    }
}

#[test]
fn what_cannot_be_planned_is_named() {
    let plain = spec(DType::F32, DType::F32, dense([8; 3]));
    let double = Ascend::plan(None, &spec(DType::F64, DType::F64, dense([8; 3])));
    assert_eq!(assert_says(double, "do not multiply f64").kind(), ErrorKind::Unsupported);
    assert_says(Ascend::plan(None, &plain.with_kernel("wgmma")), "use one of gemm-128x256");
    assert_says(Ascend::plan(Some("Ascend910B"), &plain), "not an Ascend A2 or A3 chip");
    let vast = spec(DType::F16, DType::F16, dense([1 << 40; 3]));
    assert_says(Ascend::plan(None, &vast), "larger than any device");
    let scheme = Scheme::new(8, Codebook::Signed, 32, ScaleType::F16).into();
    for (sides, words) in
        [([1, 1 << 33, 32], "longer than"), ([1, 1 << 24, 1 << 24], "larger than")]
    {
        let quantised = spec(DType::F16, DType::F16, dense(sides)).with_b_scheme(&scheme).unwrap();
        assert_says(Ascend::plan(None, &quantised), words);
    }
    assert_eq!(Chip::named(" ascend910b4-1").unwrap().l2_bytes, 168 << 20);
}
