use crossgemm_api::backend::{Operand, Spec};
use crossgemm_api::{DType, ErrorKind, Layout};
use proptest::prelude::*;

use super::*;
use crate::call::Call;
use crate::kernel::{Family, Math, StorePath, Variant};
use crate::shape::{Loads, Store};

const ARCHES: [&str; 9] =
    ["sm_75", "sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_100", "sm_110", "sm_120"];

fn shape_of(dtype: DType, a: Layout, b: Layout) -> Shape {
    let c = Operand::new(dtype.output(), a.product(b).unwrap());
    let spec = Spec::from_operands(Operand::new(dtype, a), Operand::new(dtype, b), c).unwrap();
    Call::new(&spec).unwrap().shape()
}

/// f16 activations against a weight stored n×k.
fn layer(m: usize, n: usize, k: usize) -> Shape {
    shape_of(DType::F16, Layout::row_major(m, k), Layout::col_major(k, n))
}

fn tiling(arch: &str, shape: &Shape) -> Tiling {
    choose(&Chip::typical(arch).unwrap(), shape, None).unwrap().tiling.unwrap()
}

#[test]
fn each_architecture_gets_its_fastest_instruction() {
    let large = layer(5000, 5120, 5120);
    assert!(tiling("sm_90", &large).tile.name.starts_with("wgmma"));
    assert!(tiling("sm_75", &large).tile.name.starts_with("wmma"));
    for arch in ARCHES.into_iter().filter(|arch| !["sm_75", "sm_90"].contains(arch)) {
        assert!(tiling(arch, &large).tile.name.starts_with("mma"), "{arch}");
    }
}

#[test]
fn large_products_of_every_type_get_a_tiled_kernel_on_every_architecture() {
    let square = Layout::row_major(4096, 4096);
    for (arch, math) in ARCHES.into_iter().flat_map(|arch| Math::ALL.map(|math| (arch, math))) {
        // FP8 has the linear kernels instead.
        if math.size() == 1 && math != Math::I8 {
            continue;
        }
        let shape = Shape { math, ..shape_of(math.dtype(), square, square) };
        let plan = choose(&Chip::typical(arch).unwrap(), &shape, None).unwrap();
        assert!(plan.tiling.is_some_and(|tiling| tiling.sides[0] >= 16), "{math:?} on {arch}");
    }
}

#[test]
fn f32_leaves_the_f64_tensor_cores_alone_where_they_are_slow() {
    let square = Layout::row_major(4096, 4096);
    let h20 = Chip { has_fast_f64: false, ..Chip::typical("sm_90").unwrap() };
    assert!(
        choose(&h20, &shape_of(DType::F32, square, square), None).unwrap().name.starts_with("simt")
    );
}

#[test]
fn clusters_that_do_not_fit_the_chip_are_not_planned() {
    let mut chip = Chip::typical("sm_90").unwrap();
    chip.clusters[1..].fill(0);
    for shape in [layer(64, 4096, 14_336), layer(900, 1100, 1208), layer(8192, 8192, 8192)] {
        assert_eq!(choose(&chip, &shape, None).unwrap().tiling.unwrap().cluster_size(), 1);
    }
}

#[test]
fn the_released_names_and_choices_are_accepted() {
    let (chip, shape) = (Chip::typical("sm_90").unwrap(), layer(3000, 3000, 3000));
    let widths: [(&str, &str, &[u32]); 7] = [
        ("128", "-pingpong", &[128, 144, 160, 176, 192]),
        ("192", "-pingpong", &[128]),
        ("64", "-pingpong", &[256]),
        ("128", "", &[32, 64, 80, 96, 112, 128, 144, 160, 192, 256]),
        ("256", "", &[128]),
        ("192", "", &[64, 128, 192]),
        ("64", "", &[16, 32, 48, 64, 96, 128, 144, 160, 192, 224]),
    ];
    for (height, ending, widths) in widths {
        for name in widths.iter().map(|width| format!("wgmma-{height}x{width}{ending}")) {
            assert_eq!(choose(&chip, &shape, Some(&name)).unwrap().name, name);
        }
    }
    let name = "wgmma-128x192-pingpong/cluster=2x1/seat=1/relay=1";
    let tiling = choose(&chip, &shape, Some(name)).unwrap().tiling.unwrap();
    assert!(tiling.affinity && tiling.head > 0 && tiling.cluster == [2, 1, 1]);
}

#[test]
fn few_tiles_and_deep_k_are_split_unless_scratch_is_short() {
    let deep = layer(128, 128, 100_000);
    let plan = tiling("sm_90", &deep);
    assert!(plan.splits > 1 && plan.splits * plan.cluster[2] >= 16);
    assert!(!tiling("sm_90", &Shape { scratch: false, ..deep }).needs_scratch());
}

#[test]
fn a_thin_last_wave_is_shared_by_stream_k_unless_scratch_is_short() {
    // 400 tiles on 132 SMs. Left to itself, the planner would find a width that fills the waves.
    let (chip, uneven) = (Chip::typical("sm_90").unwrap(), layer(2560, 2560, 16_384));
    let tiling = |shape| choose(&chip, &shape, Some("wgmma-128x128-pingpong")).unwrap().tiling;
    assert!(tiling(uneven).unwrap().head > 0);
    assert!(!tiling(Shape { scratch: false, ..uneven }).unwrap().needs_scratch());
}

#[test]
fn rows_that_straddle_cache_lines_are_shared_more_widely() {
    let sharers = |k| tiling("sm_90", &layer(900, 1100, k)).cluster_size();
    assert!(sharers(1208) > sharers(1216));
}

#[test]
fn odd_strides_are_repacked_for_wgmma_unless_scratch_is_short() {
    let odd = layer(3000, 3000, 3001);
    let plan = tiling("sm_90", &odd);
    assert!(plan.tile.name.starts_with("wgmma") && plan.repacked == [true; 2]);
    assert!(tiling("sm_90", &Shape { scratch: false, ..odd }).tile.name.starts_with("mma"));
}

#[test]
fn sizes_past_the_tiled_kernels_go_to_the_direct_one() {
    let chip = Chip::typical("sm_90").unwrap();
    for shape in [layer(1 << 31, 2, 8), layer(5, 5, 0)] {
        assert_eq!(choose(&chip, &shape, None).unwrap().name, DIRECT);
    }
}

#[test]
fn a_forced_kernel_is_used_or_declined() {
    let (chip, shape) = (Chip::typical("sm_80").unwrap(), layer(300, 300, 512));
    let forced = |name| choose(&chip, &shape, Some(name));
    assert_eq!(forced("wmma-step2").unwrap().name, "wmma-step2");
    assert_eq!(forced("wmma-64x64/split=4").unwrap().tiling.unwrap().splits, 4);
    for name in ["wgmma-128x256", "dmma-64x64", "nonsense"] {
        assert_eq!(forced(name).unwrap_err().kind(), ErrorKind::Unsupported);
    }
    assert_eq!(forced("wmma-64x64/cluster=3x1").unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn every_listed_kernel_runs_some_product() {
    for arch in ["sm_75", "sm_86", "sm_90"] {
        let chip = Chip::typical(arch).unwrap();
        let square = Layout::row_major(512, 512);
        let shapes = [DType::F16, DType::F32, DType::F64].map(|t| shape_of(t, square, square.t()));
        for name in kernel_names(&chip) {
            let runs = |shape| choose(&chip, shape, Some(name)).is_ok_and(|plan| plan.name == name);
            assert!(shapes.iter().any(runs), "{name} on {arch}");
        }
    }
}

fn side() -> impl Strategy<Value = usize> {
    (0..15u32, 1..1usize << 15, prop::bool::ANY).prop_map(|(bits, side, even)| {
        (side >> bits).max(1).next_multiple_of(if even { 16 } else { 1 })
    })
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_plan_covers_the_product_with_a_kernel_that_is_compiled_ahead_and_fits(
        arch in prop::sample::select(vec!["sm_75", "sm_80", "sm_86", "sm_90", "sm_90", "sm_120"]),
        dtype in prop::sample::select(vec![DType::F16, DType::BF16, DType::F32, DType::F64, DType::I8]),
        path in prop::sample::select(vec![StorePath::Plain, StorePath::Linear, StorePath::Activated, StorePath::Fused, StorePath::General]),
        m in side(), n in side(), k in side(), batch in 1..4usize, by_column: [bool; 2], batch_invariant: bool,
    ) {
        let dense = |i: usize| if by_column[i] { Layout::col_major } else { Layout::row_major };
        let shape = shape_of(dtype, dense(0)(m, k).stacked(batch), dense(1)(k, n).stacked(batch));
        let stores = shape.stores.map(|store| Store { path, addend: path != StorePath::Plain, ..store });
        let (shape, chip) = (Shape { stores, batch_invariant, ..shape }, Chip::typical(arch).unwrap());
        let plan = choose(&chip, &shape, None).unwrap();
        prop_assert!(plan.seconds > 0.0 && plan.seconds.is_finite());
        if batch_invariant {
            let one_row = Shape { sides: [1, n], batch: 1, ..shape };
            let [own, other] = [plan, choose(&chip, &one_row, None).unwrap()].map(|plan| plan.tiling.unwrap());
            prop_assert_eq!(own.tile.instruction(), other.tile.instruction());
            prop_assert_eq!((own.splits, own.cluster[2], own.head), (1, 1, 0));
        }
        let Some(tiling @ Tiling { tile, k_major, .. }) = plan.tiling else { return Ok(()) };
        let shape = if tiling.swapped { shape.swapped() } else { shape };
        let variant = tiling.variant(&shape);
        prop_assert!(Variant::all(&chip).contains(&variant) && variant.is_chosen(&chip));
        for (i, k_major) in k_major.into_iter().enumerate() {
            prop_assert!((tiling.tiles[i] * tiling.cluster[i] * tiling.sides[i]) as usize >= shape.sides[i]);
            prop_assert!(tiling.repacked[i] || k_major == shape.inputs[i].k_major);
        }
        let (depth, parts) = (tiling.k_tiles * tile.depth(shape.math) as usize, (tiling.splits * tiling.cluster[2]) as usize);
        prop_assert!(depth * parts >= k && depth * (parts - 1) < k);
        if let Some([shared, helpers]) = tiling.stream_k() {
            prop_assert_eq!(parts, 1);
            prop_assert!((shared.div_ceil(helpers) + 1) * tiling.head <= tiling.k_tiles as u32);
        }
        if let Family::Wgmma(form) = tile.family {
            prop_assert!(!form.ping_pong || parts == 1);
            prop_assert!((0..2).all(|i| tiling.repacked[i] || shape.inputs[i].loads == Loads::Tma));
            let lines = tiling.staged[0] + tiling.staged[1];
            prop_assert!(form.shared_bytes(tiling.stages, lines, tiling.buffers) <= chip.shared_bytes);
        }
    }
}
