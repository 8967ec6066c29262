//! Sharing a process with another user of ACL, such as torch_npu.

use std::ptr::null_mut;

use crossgemm_api::backend::{Buffer as _, Queue};
use crossgemm_api::{DType, Layout};

use super::products::{element, holding, queue};
use super::rules::Launch;
use super::{Graph, Rig, assert_says, run};
use crate::acl::acl;
use crate::kernel::Kernel;
use crate::probe::Probe;
use crate::sim::Fault;

#[test]
fn launches_log_nothing_and_are_not_blamed_for_an_earlier_failure() {
    let rig = Rig::new();
    let launch = Launch::new(&rig.context());
    // SAFETY: there is no such device. The message and the code are left unread.
    assert_ne!(unsafe { rig.simulator.runtime.acl.aclrtSetDevice(-1) }, 0);
    let before = rig.counters().log_lines;
    (0..3).for_each(|_| launch.queue(0).unwrap());
    assert_eq!(rig.counters().log_lines, before);
}

#[test]
fn a_buffer_dropped_during_a_capture_is_freed_later_and_the_device_lives() {
    let rig = Rig::new();
    let context = rig.context();
    let (launch, theirs) = (Launch::new(&context), context.stream().unwrap());
    launch.queue(0).unwrap();
    rig.graph(&theirs, Graph::BeginCapture);
    drop(launch.input);
    assert_says(context.synchronize(), "107027 (a graph is being captured");
    rig.graph(&theirs, Graph::EndCapture);
    assert_eq!(rig.counters().alive[1], 2);

    context.synchronize().unwrap();
    assert_eq!(rig.counters().alive[1], 1);
    launch.output.read(0, &mut [0; 8]).unwrap();
    drop((launch.stream, launch.output, theirs, context));
    rig.assert_clean();
}

#[test]
fn a_call_with_scratch_memory_is_captured_and_outlives_the_growth_of_that() {
    let rig = Rig::new();
    let npu = rig.open();
    let stream = npu.launcher.context.stream().unwrap();
    let (mut input, output) = (holding(&npu, 2, &[(0, 3.0)]), holding(&npu, 2, &[(0, 0.0)]));
    let one = Layout::row_major(1, 1);
    let call =
        |input: &_| queue(&npu, [(input, one), (input, one), (&output, one)], 2.0, stream.raw());

    rig.graph(&stream, Graph::BeginCapture);
    assert_says(npu.trusted(Kernel::Epilogue), "make the call once before the capture");
    rig.graph(&stream, Graph::EndCapture);
    call(&input);
    stream.synchronize().unwrap();

    rig.graph(&stream, Graph::BeginCapture);
    call(&input);
    rig.graph(&stream, Graph::EndCapture);
    run(&npu, &Probe { output: DType::F16, alpha: 2.0, ..Probe::new(DType::F16, [300, 300, 3]) })
        .unwrap();
    input.write(0, &crossgemm_api::f16::from_f32(5.0).to_ne_bytes()).unwrap();
    rig.graph(&stream, Graph::Replay);
    stream.synchronize().unwrap();
    assert_eq!(element(&output, 0), 50.0);
}

#[test]
fn opening_a_device_does_not_make_it_the_current_one() {
    let rig = Rig::new();
    let _npu = rig.open();
    // SAFETY: the pointer is to a temporary.
    let current = unsafe { acl!(rig.simulator.runtime, aclrtGetCurrentContext(&mut null_mut())) };
    assert_says(current, "no context");
}

#[test]
fn a_cube_that_faults_on_nan_is_admitted() {
    let rig = Rig::new();
    rig.inject(Fault::NanFaults, 0);
    let npu = rig.open();
    assert!(npu.target.cube_relu);
    npu.trusted(Kernel::Epilogue).unwrap();
    let (nan, one) = (holding(&npu, 2, &[(0, f32::NAN)]), Layout::row_major(1, 1));
    let output = holding(&npu, 2, &[]);
    queue(&npu, [(&nan, one), (&nan, one), (&output, one)], 1.0, 0);
    assert_says(npu.launcher.context.synchronize(), "an input of the cube is NaN");
}
