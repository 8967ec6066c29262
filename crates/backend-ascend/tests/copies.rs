//! Copies within a simulated device. The conformance suite has their strides and their order.

use crossgemm_api::{DType, Layout, Library, MatRef, Matrix};
use crossgemm_ascend::AscendSim;
use crossgemm_conformance::Suite;

#[test]
fn copies_conform_and_need_no_buffer_that_the_host_can_read() {
    let npu = Library::built_in::<AscendSim>().unwrap().device(0).unwrap();
    let suite = Suite::new().kernel("default").case("behaviour/copies");
    assert_eq!(suite.list(npu).len(), 2);
    let outcome = suite.run(npu);
    assert!(outcome.is_success(), "{outcome}");

    let source = npu.upload(&Matrix::from_vec(2, 2, vec![1, 2, 3, 4]).unwrap()).unwrap();
    let (mut target, layout) = (npu.zeros::<i32>(2, 2).unwrap(), Layout::col_major(2, 2));
    // SAFETY: the layout is within the matrix, which outlives the copy.
    let raw = unsafe { MatRef::from_raw(source.as_ptr(), DType::I32, layout, Some(npu)) };
    npu.copy(raw.unwrap(), target.view_mut().erase()).unwrap();
    assert_eq!(target.download().unwrap().as_slice(), [1, 3, 2, 4]);
}
