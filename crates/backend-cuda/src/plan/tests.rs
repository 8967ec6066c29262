use crossgemm_api::backend::{Operand, Spec};
use crossgemm_api::{DType, ErrorKind, Layout};
use proptest::prelude::*;

use super::*;
use crate::call::Call;
use crate::kernel::Family;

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
fn only_hopper_gets_wgmma() {
    let large = layer(5000, 5120, 5120);
    assert!(tiling("sm_90", &large).tile.name.starts_with("wgmma"));
    for arch in ["sm_75", "sm_80", "sm_89", "sm_100", "sm_120"] {
        assert!(tiling(arch, &large).tile.name.starts_with("wmma"), "{arch}");
    }
}

#[test]
fn few_tiles_and_deep_k_are_split_unless_scratch_is_short() {
    let deep = layer(128, 128, 100_000);
    assert!(tiling("sm_90", &deep).splits >= 16);
    assert!(!tiling("sm_90", &Shape { scratch: false, ..deep }).needs_scratch());
}

#[test]
fn a_thin_last_wave_is_relayed_unless_scratch_is_short() {
    let uneven = layer(2560, 2560, 16_384);
    assert!(tiling("sm_90", &uneven).head > 0);
    assert!(!tiling("sm_90", &Shape { scratch: false, ..uneven }).needs_scratch());
}

#[test]
fn a_thin_last_wave_of_f32_is_evened_out_by_a_split() {
    let square = |side| Layout::row_major(side, side);
    let splits = |side| tiling("sm_90", &shape_of(DType::F32, square(side), square(side))).splits;
    assert!(splits(3072) > 1, "2.2 waves");
    assert_eq!(splits(4096), 1, "3.9 waves");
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
    assert!(tiling("sm_90", &Shape { scratch: false, ..odd }).tile.name.starts_with("wmma"));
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
        m in side(), n in side(), k in side(), batch in 1..4usize, by_column: [bool; 2], slow_activation: bool,
    ) {
        let dense = |i: usize| if by_column[i] { Layout::col_major } else { Layout::row_major };
        let shape = shape_of(dtype, dense(0)(m, k).stacked(batch), dense(1)(k, n).stacked(batch));
        let (shape, chip) = (Shape { slow_activation, ..shape }, Chip::typical(arch).unwrap());
        let plan = choose(&chip, &shape, None).unwrap();
        prop_assert!(plan.seconds > 0.0 && plan.seconds.is_finite());
        let Some(tiling @ Tiling { tile, along_k, .. }) = plan.tiling else { return Ok(()) };
        let shape = if tiling.swapped { shape.swapped() } else { shape };
        let variant = tiling.variant(&shape);
        prop_assert!(Variant::all(&chip).contains(&variant));
        for (i, along_k) in along_k.into_iter().enumerate() {
            prop_assert!((tiling.tiles[i] * tiling.cluster[i] * tile.sides[i]) as usize >= shape.sides[i]);
            prop_assert!(tiling.repacked[i] || along_k == shape.inputs[i].along_k);
        }
        let (depth, splits) = (tiling.turns * tile.depth(shape.math) as usize, tiling.splits as usize);
        prop_assert!(depth * splits >= k && depth * (splits - 1) < k);
        if let Some([units, helpers]) = tiling.relay() {
            prop_assert!(tiling.units > tiling.slots && splits == 1);
            prop_assert!((units.div_ceil(helpers) + 1) * tiling.head <= tiling.turns as u32);
        }
        if let Family::Hopper(form) = tile.family {
            prop_assert!(form.ping_pong || tiling.head == 0);
            prop_assert!(!form.ping_pong || splits == 1);
            prop_assert!((0..2).all(|i| tiling.repacked[i] || shape.inputs[i].vectors));
            prop_assert!(form.shared_bytes(tiling.stages, tiling.staged[0] + tiling.staged[1]) <= chip.shared_bytes);
        }
    }
}
