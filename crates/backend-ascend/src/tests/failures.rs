//! Injected failures come back as errors, leak nothing and leave no wrong result unnoticed.

use crossgemm_api::backend::{Buffer as _, Engine, Memory, Operand, Problem, Queue, Spec};
use crossgemm_api::{Activation, DType, ErrorKind, Layout, Precision};

use super::rules::Launch;
use super::{Rig, assert_says, run};
use crate::AscendEngine;
use crate::kernel::{BLOCKS, Kernel};
use crate::probe::Probe;
use crate::sim::Fault;

/// A call that takes three kernels and several scratch buffers.
fn composed(memory: Memory) -> Probe {
    Probe {
        output: DType::F16,
        a: Layout::strided(20, 9, 18, 2),
        c: Layout::strided(20, 7, 14, 2),
        bias: Some((DType::F16, 2)),
        beta: 1.0,
        residual: Some(DType::F16),
        memory: [Memory::Device, memory, memory, memory],
        ..Probe::new(DType::F16, [20, 7, 9])
    }
}

#[test]
fn a_failed_allocation_or_launch_at_any_point_leaves_the_device_usable() {
    let faults = [
        (Fault::OutOfMemory, ErrorKind::OutOfMemory, "(out of memory)"),
        (Fault::LaunchRefused, ErrorKind::Device, "was not launched"),
    ];
    for (fault, kind, words) in faults {
        for probe in [Memory::Host, Memory::Device].map(composed) {
            let rig = Rig::new();
            let npu = rig.open();
            // The first rounds strike in the kernels' self-tests, which must not count against them.
            rig.inject(fault, 1);
            assert_says(run(&npu, &probe), words);
            rig.inject(fault, 6);
            assert_says(run(&npu, &probe), words);
            run(&npu, &probe).unwrap();
            let mut successes = 0;
            loop {
                rig.inject(fault, successes);
                let outcome @ Err(_) = run(&npu, &probe) else { break };
                assert_eq!(assert_says(outcome, words).kind(), kind);
                run(&npu, &probe).unwrap();
                successes += 1;
            }
            assert!(successes >= 4, "{fault:?} struck only {successes} times");
            drop(npu);
            rig.assert_clean();
        }
    }
}

#[test]
fn a_fault_or_timeout_in_any_kernel_fails_the_call_and_every_later_one() {
    for (fault, words) in
        [(Fault::Exception, "507015 (a kernel faulted)"), (Fault::Timeout, "507014")]
    {
        for (memory, successes) in [(Memory::Host, 0), (Memory::Host, 3), (Memory::Device, 6)] {
            let (rig, probe) = (Rig::new(), composed(memory));
            let npu = rig.open();
            run(&npu, &probe).unwrap();
            rig.inject(fault, successes);
            assert_eq!(assert_says(run(&npu, &probe), words).kind(), ErrorKind::Device);
            assert_says(run(&npu, &probe), "the device has failed");
            drop(npu);
            rig.assert_clean();
        }
    }
}

#[test]
fn a_failed_host_call_says_whether_c_is_untouched() {
    for (precision, batch) in [(Precision::Native, 1), (Precision::Reproducible, 2)] {
        for fault in [Fault::OutOfMemory, Fault::LaunchRefused, Fault::Exception] {
            let rig = Rig::new();
            let engine = AscendEngine::started(rig.open());
            let call = || {
                let (mut a, mut c) = (vec![1f32; 1600 * batch], vec![7f32; 1600 * batch]);
                let [a_view, c_view] = [&mut a, &mut c].map(|data| {
                    let layout = Layout::row_major(40, 40).stacked(batch);
                    Operand::new(DType::F32, layout).at(data.as_mut_ptr().cast(), Memory::Host)
                });
                let spec = Spec::from_operands(a_view, a_view, c_view).unwrap();
                let spec = spec.with_scalars(1.0, 1.0).with_precision(precision);
                // SAFETY: the operands are the vectors.
                (engine.gemm(&unsafe { Problem::new(spec) }), c)
            };
            assert!(call().1.iter().all(|&x| x == 47.0));
            for successes in 0.. {
                rig.inject(fault, successes);
                let (Err(error), c) = call() else { break };
                assert_eq!(error.output_untouched(), c.iter().all(|&x| x == 7.0), "{error}");
                if fault == Fault::Exception {
                    break;
                }
            }
        }
    }
}

#[test]
fn a_fault_that_a_destructor_meets_is_not_lost() {
    let rig = Rig::new();
    let mut launch = Launch::new(&rig.context());
    launch.output.clear().unwrap();
    rig.inject(Fault::Exception, 0);
    launch.queue(0).unwrap();
    drop(launch.input);
    assert_says(launch.stream.synchronize(), "injected kernel fault");
    assert_says(launch.output.read(0, &mut [0; 8]), "injected kernel fault");
}

#[test]
fn a_device_that_fails_its_first_self_test_is_rejected() {
    let faults = [
        (Fault::WrongSum, "C[0, 0, 0] is"),
        (Fault::Exception, "507015"),
        (Fault::Timeout, "507014"),
        (Fault::OutOfMemory, "207001"),
    ];
    for (fault, words) in faults {
        let rig = Rig::new();
        rig.inject(fault, 1);
        let error = assert_says(rig.simulator.open(rig.id), words);
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.to_string().contains("kernel `gemm-128x256-f16`"), "{error}");
        rig.assert_clean();
    }
}

#[test]
fn a_kernel_that_fails_its_self_test_is_never_used_or_estimated() {
    let rig = Rig::new();
    let npu = rig.open();
    rig.inject(Fault::WrongSum, 0);
    let kernel = Kernel::Gemm(DType::F32, BLOCKS[0]);
    assert_eq!(assert_says(npu.trusted(kernel), "self-test").kind(), ErrorKind::Device);

    let launches = rig.counters().launches;
    assert_says(run(&npu, &Probe::new(DType::F32, [4, 4, 4])), "self-test");
    assert_eq!(rig.counters().launches, launches);
    run(&npu, &Probe::new(DType::F16, [4, 4, 4])).unwrap();

    let operand = Operand::new(DType::F32, Layout::row_major(4, 4));
    let spec = Spec::from_operands(operand, operand, operand).unwrap();
    assert_says(AscendEngine::started(npu).estimate(&spec), "self-test");
}

#[test]
fn relu_leaves_the_cube_if_that_drops_nan() {
    let probe = Probe::new(DType::F16, [9, 9, 9]);
    let probe = Probe { activation: Activation::Relu, specials: true, ..probe };
    for drops_nan in [false, true] {
        let rig = Rig::new();
        if drops_nan {
            rig.inject(Fault::ReluDropsNan, 0);
        }
        let npu = rig.open();
        run(&npu, &probe).unwrap();
        let launches = rig.counters().launches;
        run(&npu, &probe).unwrap();
        assert_eq!(rig.counters().launches - launches, if drops_nan { 2 } else { 1 });
    }
}

#[test]
fn more_memory_than_the_device_has_is_an_error() {
    let error = assert_says(Rig::new().context().buffer(1 << 40), "allocating 1099511627776 bytes");
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
}
