//! Right results in the corners that belong to this hardware. The conformance suite has the rest.

use crossgemm_api::backend::{Buffer as _, Memory, Operand, Problem, Queue, Spec};
use crossgemm_api::quant::{Codebook, ScaleType, Scheme, Shift};
use crossgemm_api::{Activation, DType, Layout, Library, Matrix, Mixture, Precision, Product, f16};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::{Rig, run};
use crate::AscendSim;
use crate::acl::Buffer;
use crate::chip::Chip;
use crate::kernel::{ACTIVATIONS, BLOCKS, INPUTS, Kernel};
use crate::npu::Npu;
use crate::plan::Target;
use crate::plan::tiling::{Raster, Tiling};
use crate::probe::{Probe, Scales};

fn check<S: Strategy>(
    cases: u32,
    strategy: S,
    test: impl Fn(S::Value) -> crossgemm_api::Result<()>,
) {
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..Config::default()
    };
    let test = |value| test(value).map_err(|error| TestCaseError::fail(error.to_string()));
    TestRunner::new(config).run(&strategy, test).unwrap();
}

#[test]
fn the_quick_conformance_suite_passes() {
    let device = Library::built_in::<AscendSim>().unwrap().device(0).unwrap();
    let outcome = crossgemm_conformance::Suite::new().quick(true).run(device);
    assert!(outcome.is_success(), "{outcome}");
}

#[test]
fn every_kernel_passes_its_self_test() {
    let rig = Rig::new();
    let npu = rig.open();
    for kernel in Kernel::all() {
        npu.trusted(kernel).unwrap();
    }
    drop(npu);
    rig.assert_clean();
}

#[test]
fn a_512_cube_is_right_on_24_and_20_cores() {
    for name in ["Ascend910B1", "Ascend910B4"] {
        let npu = Rig::of(Chip::named(name).unwrap()).open();
        run(&npu, &Probe::new(DType::F16, [512; 3])).unwrap();
    }
}

/// Any layout without repeats: the axes in any order, with gaps, and in either direction.
fn layout(shape: [usize; 3]) -> impl Strategy<Value = Layout> {
    let axis = (select(&[0, 0, 0, 1, 5][..]), select(&[1, 1, 1, -1][..]));
    let raster = prop_oneof![Just(vec![2, 1, 0]), Just(vec![2, 1, 0]).prop_shuffle()];
    (raster, [axis.clone(), axis.clone(), axis]).prop_map(move |(raster, axes)| {
        let (mut strides, mut step) = ([0; 3], 1);
        for axis in raster {
            let (gap, sign) = axes[axis];
            strides[axis] = sign * (step + gap);
            step = (step + gap) * shape[axis] as isize;
        }
        Layout::strided(shape[1], shape[2], strides[1], strides[2]).batched(shape[0], strides[0])
    })
}

fn any_call() -> impl Strategy<Value = Probe> {
    let side = || prop_oneof![1 => Just(1), 4 => 1..70usize, 1 => 250..280usize];
    let layouts = (1..4usize, side(), side(), side()).prop_flat_map(|(batch, m, n, k)| {
        let input = |shape| {
            let shared =
                |(l, shared): (Layout, bool)| if shared { l.batched(l.batch(), 0) } else { l };
            (layout(shape), any::<bool>()).prop_map(shared)
        };
        (input([batch, m, k]), input([batch, k, n]), layout([batch, m, n]))
    });
    let float = || select(&INPUTS[..3]);
    let types =
        (select(&INPUTS[..]), float(), prop::option::of((float(), select(&[1, 1, 3, -1][..]))));
    let scalars = (select(&[1.0, 1.0, 0.0, -0.5][..]), select(&[0.0, 0.0, 1.0, 2.0][..]));
    let memory = prop::array::uniform4(select(&[Memory::Device, Memory::Device, Memory::Host][..]));
    let all = (layouts, types, scalars, select(&ACTIVATIONS[..]), memory);
    all.prop_map(|((a, b, c), (input, output, bias), (alpha, beta), activation, memory)| {
        let plain = Probe { a, b, c, memory, ..Probe::new(input, [0; 3]) };
        let unit = |scalar: f32| f32::from(scalar != 0.0);
        match input {
            DType::I8 => Probe { alpha: unit(alpha), beta: unit(beta), ..plain },
            _ => Probe { output, bias, alpha, beta, activation, specials: true, ..plain },
        }
    })
}

#[test]
fn any_layout_memory_and_epilogue_is_right() {
    let npu = Rig::new().open();
    check(1000, any_call(), |probe| run(&npu, &probe));
}

#[test]
fn any_layer_is_right_in_any_layout() {
    let npu = Rig::new().open();
    let scheme = |bits, group, shift| {
        Scheme::new(bits, Codebook::Unsigned, group, ScaleType::F32).with_shift(shift)
    };
    let schemes = [
        scheme(3, 7, Shift::ZeroPoint),
        scheme(4, 32, Shift::Offset),
        scheme(4, 999, Shift::ZeroPoint),
    ];
    let scales =
        (select(&[1, 128][..]), any::<bool>(), select(&[DType::F8E4M3, DType::F8E5M2][..]));
    let ends = select(vec![&[][..], &[], &[1, 1, 30, 2], &[0, 17, i32::MAX]]);
    let options = (0..4, any::<[bool; 2]>(), select(schemes.to_vec()), scales, ends);
    check(270, (any_call(), options), |(call, (kind, [gated, adds], scheme, scales, ends))| {
        let plain = Probe {
            input: DType::F16,
            output: DType::F32,
            beta: 0.0,
            specials: false,
            memory: [Memory::Device; 4],
            ..call
        };
        let (columns, along_k, input) = scales;
        let b = Layout::col_major(plain.b.rows(), plain.b.cols());
        let probe = match kind {
            0 => Probe { gated, ..plain },
            1 => Probe { gated, input, scales: Some(Scales { columns, along_k }), ..plain },
            _ => Probe {
                scheme: Some(scheme),
                reordered: kind == 3,
                b: b.stacked(plain.b.batch()),
                ..plain
            },
        };
        let probe = Probe { residual: adds.then_some(DType::F16), ..probe };
        run(&npu, &if ends.is_empty() { probe } else { Probe { b, ..probe }.grouped(ends) })
    });
}

#[test]
fn a_resident_mixture_is_not_composed() {
    let npu = Library::built_in::<AscendSim>().unwrap().device(0).unwrap();
    let upload = |batch, rows, cols, values: &[f32]| {
        let mut matrix = Matrix::<f32>::batch_zeros(batch, rows, cols).unwrap();
        matrix.as_mut_slice().copy_from_slice(values);
        npu.upload(&matrix).unwrap()
    };
    let (x, weights) = (upload(1, 1, 1, &[2.0]), upload(1, 1, 2, &[0.5, 1.0]));
    let (gate_up, down) = (upload(2, 1, 2, &[1.0, 3.0, 2.0, 5.0]), upload(2, 1, 1, &[7.0, -1.0]));
    let experts = npu.upload(&Matrix::from_vec(1, 2, vec![1, 0]).unwrap()).unwrap();
    let mut y = npu.zeros::<f32>(1, 1).unwrap();
    let layer = Mixture::new(&x, &gate_up, &down, &experts, &weights, &mut y);
    assert!(!npu.mix(layer.activation(Activation::Relu)).unwrap().is_composed());
    assert_eq!(y.download().unwrap().as_slice(), [0.5 * -40.0 + 12.0 * 7.0]);
}

#[test]
fn packed_16_bit_weights_are_multiplied_and_read_back_up_to_and_beyond_the_depth_of_nz() {
    let npu = Library::built_in::<AscendSim>().unwrap().device(0).unwrap();
    for (k, n) in [(5, 19), (65_536, 17), (65_537, 2)] {
        let weight = |index: usize| (index % 7) as f32 - 3.0;
        let w =
            Matrix::from_vec(n, k, (0..n * k).map(weight).map(f16::from_f32).collect()).unwrap();
        let packed = npu.pack(w.view().t()).unwrap();
        assert!(packed.decode().unwrap().as_slice().iter().copied().eq((0..n * k).map(weight)));

        let x = Matrix::from_vec(1, k, vec![f16::ONE; k]).unwrap();
        let sums =
            Vec::from_iter((0..n).map(|row| (row * k..(row + 1) * k).map(weight).sum::<f32>()));
        for precision in [Precision::Native, Precision::Reproducible] {
            let mut y = Matrix::<f32>::zeros(1, n).unwrap();
            npu.execute(Product::new(&x, &packed, &mut y).precision(precision)).unwrap();
            assert_eq!(y.as_slice(), sums);
        }
    }
}

#[test]
fn a_split_of_k_is_right_across_the_segments_of_long_rows() {
    let npu = Rig::new().open();
    let raster = Raster::Swizzled { cores: 3, group_m: 1 };
    let target = Target {
        tiling: Some(Tiling { block: BLOCKS[4], step_k: 2, raster }),
        splits: 7,
        ..npu.target
    };
    let probe = Probe { alpha: 0.5, beta: 2.0, ..Probe::new(DType::F16, [3, 2, 70_001]) };
    probe.run(&npu.launcher, target, &|kernel| npu.trusted(kernel)).unwrap().unwrap();
}

#[test]
fn any_tiling_computes_every_tile_once() {
    let npu = Rig::new().open();
    let block = BLOCKS[4];
    let shape = (1..4usize, 1..330usize, 1..330usize, select(&[3, 600, 1100][..]));
    let raster = prop_oneof![
        (1..7usize, 1..5usize).prop_map(|(rows, cols)| Raster::Grid { rows, cols }),
        (1..25usize, 1..9usize).prop_map(|(cores, group_m)| Raster::Swizzled { cores, group_m }),
    ];
    check(60, (shape, raster, 1..=block.max_step_k), |((batch, m, n, k), raster, step_k)| {
        let one = Probe::new(DType::F16, [m, n, if m * n < 9000 { k } else { 3 }]);
        let [a, b, c] = [one.a, one.b, one.c].map(|layout| layout.stacked(batch));
        let target = Target { tiling: Some(Tiling { block, step_k, raster }), ..npu.target };
        Probe { a, b, c, ..one }.run(&npu.launcher, target, &|kernel| npu.trusted(kernel))?
    });
}

#[test]
fn leading_dimensions_around_and_beyond_16_bits_are_right() {
    let npu = Rig::new().open();
    for long in [65_535, 65_536, 98_305] {
        for (input, [m, n, k]) in
            [(DType::F16, [3, 2, long]), (DType::I8, [long, 3, 2]), (DType::F32, [2, long, 3])]
        {
            let rows = Probe::new(input, [m, n, k]);
            let columns = Probe { a: Layout::col_major(m, k), b: Layout::col_major(k, n), ..rows };
            let [a, b, c] = [rows.a, columns.b, rows.c].map(|layout| layout.stacked(2));
            let gaps = Probe { a: Layout::strided(m, k, 2 * k as isize, 2), ..rows };
            let on_host = Probe { memory: [Memory::Host; 4], ..columns };
            for probe in [rows, columns, Probe { a, b, c, ..rows }, gaps, on_host] {
                run(&npu, &probe).unwrap_or_else(|error| panic!("{error} in {probe:?}"));
            }
        }
    }
}

#[test]
fn strided_host_operands_of_several_chunks_are_right() {
    let (m, n) = (2100, 1025);
    let c = Layout::strided(m, n, n as isize + 1, 1);
    let probe =
        Probe { c, beta: 1.0, memory: [Memory::Host; 4], ..Probe::new(DType::F16, [m, n, 1]) };
    run(&Rig::new().open(), &probe).unwrap();
}

#[test]
fn host_operands_larger_than_the_device_pass_through_it() {
    let rig = Rig::with_memory(Chip::REFERENCE, 6 << 20);
    let npu = rig.open();
    let on_host = |sides| Probe { memory: [Memory::Host; 4], ..Probe::new(DType::F16, sides) };
    let (large_c, large_b, item) =
        (on_host([1400, 1300, 9]), on_host([3, 900, 4000]), on_host([300, 300, 5]));
    let [a, b, c] = [item.a.stacked(20), item.b.batched(20, 0), item.c.stacked(20)];
    for probe in [
        large_b,
        Probe {
            c: Layout::col_major(1400, 1300),
            bias: Some((DType::F16, 2)),
            beta: 2.0,
            ..large_c
        },
        Probe {
            a,
            b,
            c,
            memory: [Memory::Host, Memory::Device, Memory::Host, Memory::Host],
            ..item
        },
    ] {
        run(&npu, &probe).unwrap();
    }
    // With most of the memory taken, the panels shrink until they and their scratch memory fit.
    let taken = npu.launcher.context.buffer(4 << 20).unwrap();
    run(&npu, &Probe { output: DType::F16, alpha: 0.5, ..large_c }).unwrap();
    drop((taken, npu));
    rig.assert_clean();
}

/// C = alpha·A·B on f16 matrices at the start of these buffers.
pub fn queue(npu: &Npu, operands: [(&Buffer, Layout); 3], alpha: f64, stream: usize) {
    let [a, b, c] = operands.map(|(buffer, layout)| {
        let first = std::ptr::without_provenance_mut(buffer.address());
        Operand::new(DType::F16, layout).at(first, Memory::Device)
    });
    let spec = Spec::from_operands(a, b, c).unwrap().with_scalars(alpha, 0.0).with_stream(stream);
    // SAFETY: the layouts lie within the buffers, which wait for queued work when dropped.
    npu.gemm(&unsafe { Problem::new(spec) }).unwrap();
}

pub fn holding(npu: &Npu, bytes: usize, values: &[(usize, f32)]) -> Buffer {
    let mut buffer = npu.launcher.context.buffer(bytes).unwrap();
    for (index, value) in values {
        buffer.write(2 * index, &f16::from_f32(*value).to_ne_bytes()).unwrap();
    }
    buffer
}

pub fn element(buffer: &Buffer, index: usize) -> f32 {
    let mut bytes = [0; 2];
    buffer.read(2 * index, &mut bytes).unwrap();
    f16::from_ne_bytes(bytes).into()
}

#[test]
fn offsets_have_64_bits() {
    // The host backs only the pages that are touched.
    let (npu, far) = (Rig::new().open(), (1usize << 31) + 3);
    let a = holding(&npu, 2 * far + 2, &[(0, 2.0), (far, 3.0)]);
    let b = holding(&npu, 4, &[(0, 5.0), (1, 7.0)]);
    let c = holding(&npu, 2 * far + 2, &[]);
    let (one, far_rows) = (Layout::row_major(1, 1), Layout::strided(2, 1, far as isize, 1));
    let far_items = one.batched(2, far as isize);
    for (layouts, alpha, expected) in [
        ([far_items, one.stacked(2), far_items], 1.0, [10.0, 21.0]),
        ([far_items, one.stacked(2), far_items], 2.0, [20.0, 42.0]),
        ([far_rows, one, far_rows], 1.0, [10.0, 15.0]),
    ] {
        queue(&npu, [(&a, layouts[0]), (&b, layouts[1]), (&c, layouts[2])], alpha, 0);
        npu.launcher.context.synchronize().unwrap();
        assert_eq!([element(&c, 0), element(&c, far)], expected);
    }
}

#[test]
fn warm_resident_calls_neither_allocate_nor_wait_and_share_scratch_in_order() {
    let rig = Rig::new();
    let npu = rig.open();
    let streams = [(); 2].map(|()| npu.launcher.context.stream().unwrap());
    let inputs = [2.0, 3.0].map(|value| holding(&npu, 6, &[(0, value), (2, 1.0)]));
    let outputs = [(); 2].map(|()| holding(&npu, 2, &[]));
    let call = |i: usize| {
        // A stride of 0 sends A through scratch memory.
        let (a, b) = (Layout::strided(1, 2, 0, 0), Layout::strided(2, 1, 2, 1));
        let operands = [(&inputs[i], a), (&inputs[i], b), (&outputs[i], Layout::row_major(1, 1))];
        queue(&npu, operands, 1.0, streams[i].raw());
    };
    call(0);
    npu.launcher.context.synchronize().unwrap();

    let before = rig.counters();
    call(0);
    call(1);
    let after = rig.counters();
    assert_eq!((after.mallocs, after.waits), (before.mallocs, before.waits));
    assert_eq!(after.launches - before.launches, 4);
    // The simulator runs only what is waited for, so the first result is there only if the second
    // stream waited for the first one's use of the scratch memory.
    streams[1].synchronize().unwrap();
    assert_eq!(outputs.each_ref().map(|output| element(output, 0)), [6.0, 12.0]);
}
