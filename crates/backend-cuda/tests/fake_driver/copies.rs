//! Copies within the device, which the imitation really makes.

use crossgemm_api::{DType, DeviceMatrix, Layout, MatMut, MatRef, Matrix};

use crate::node::{Node, on_node};
use crate::{LAUNCH_FAILED, assert_says, gpu};

const INVALID_VALUE: i64 = 1;
const LEN: usize = 100_000;

fn counting() -> Matrix<i32> {
    Matrix::from_vec(1, LEN, (1..=LEN as i32).collect()).unwrap()
}

/// Copies between the middles of two arrays, checks the result against the same copy on the host, and
/// counts the driver's 1D copies, 2D copies and copies to the host.
fn copy(node: &Node, from: Layout, to: Layout) -> [i64; 3] {
    let (gpu, host) = (gpu().unwrap(), counting());
    let (source, mut target) = (gpu.upload(&host).unwrap(), gpu.zeros(1, LEN).unwrap());
    let functions = ["cuMemcpyDtoDAsync_v2", "cuMemcpy2DAsync_v2", "cuMemcpyDtoHAsync_v2"];
    functions.iter().for_each(|function| node.set(function, 0));
    gpu.copy(source.view_as(LEN / 2, from).unwrap(), target.view_mut_as(LEN / 2, to).unwrap())
        .unwrap();
    let calls = functions.map(|function| node.get(function));

    let mut wanted = vec![0; LEN];
    let from = MatRef::at_offset(host.as_slice(), LEN / 2, from).unwrap();
    gpu.copy(from, MatMut::at_offset(&mut wanted, LEN / 2, to).unwrap()).unwrap();
    assert!(wanted.iter().any(|&it| it != 0) && target.download().unwrap().into_vec() == wanted);
    calls
}

#[test]
fn a_copy_takes_the_fewest_calls_and_stays_on_the_device() {
    on_node(|node| {
        let dense = Layout::row_major(5, 8).stacked(3);
        for (from, to, calls) in [
            (dense, dense, [1, 0, 0]),
            (dense.t(), dense.t(), [1, 0, 0]),
            // New rows for each head of a cache, from heads that are apart or side by side.
            (dense, dense.batched(3, 800), [0, 1, 0]),
            (Layout::strided(5, 8, 24, 1).batched(3, 8), dense.batched(3, 800), [0, 3, 0]),
            (Layout::col_major(5, 8), Layout::row_major(5, 8), [0, 5, 0]),
            (Layout::strided(5, 8, 0, 1), Layout::row_major(5, 8), [5, 0, 0]),
            (Layout::strided(5, 8, 8, -1), Layout::row_major(5, 8), [0, 8, 0]),
            (Layout::row_major(5, 8), Layout::strided(5, 8, -9, 1), [5, 0, 0]),
        ] {
            assert_eq!(copy(node, from, to), calls, "{from:?} to {to:?}");
        }
    });
}

#[test]
fn a_copy_that_the_driver_cannot_make_well_goes_through_the_host() {
    on_node(|node| {
        let (reversed, row) = (Layout::strided(1, 40_000, 0, -1), Layout::row_major(1, 40_000));
        assert_eq!(copy(node, reversed, row), [0, 0, 1]);
        node.refuse("cuMemcpy2DAsync_v2", INVALID_VALUE, 0);
        assert_eq!(copy(node, Layout::strided(5, 8, 9, 1), Layout::row_major(5, 8)), [0, 1, 1]);
    });
}

#[test]
fn a_copy_is_queued_on_its_stream_without_a_wait() {
    on_node(|node| {
        let gpu = gpu().unwrap();
        let (mut source, stream) = (gpu.upload(&counting()).unwrap(), gpu.stream().unwrap());
        let mut target: DeviceMatrix<i32> = gpu.zeros(1, LEN).unwrap();
        let waits = || node.get("cuCtxSynchronize") + node.get("cuStreamSynchronize");
        let before = waits();
        (0..3).for_each(|_| stream.copy(&source, &mut target).unwrap());
        assert_eq!((waits(), node.get("last stream")), (before, stream.raw() as i64));

        // Nor does one after the host's own copies, or else it could not be captured.
        target.download().unwrap();
        source.copy_from(&counting()).unwrap();
        let before = waits();
        stream.copy(&source, &mut target).unwrap();
        assert_eq!(waits(), before);

        node.refuse("cuMemcpyDtoDAsync_v2", LAUNCH_FAILED, 0);
        assert_says(stream.copy(&source, &mut target), "cannot copy within the device");
    });
}

#[test]
fn the_host_reaches_a_callers_own_device_memory() {
    on_node(|_| {
        let (gpu, layout) = (gpu().unwrap(), Layout::strided(2, 2, 3, 1));
        let memory = gpu.zeros::<i32>(1, 5).unwrap();
        // SAFETY: the layout is within the matrix, which is not used meanwhile.
        let raw = unsafe { MatMut::from_raw(memory.as_ptr(), DType::I32, layout, Some(gpu)) };
        let mut raw = raw.unwrap().typed::<i32>().unwrap();
        let mut host = Matrix::from_vec(2, 2, vec![1, 2, 3, 4]).unwrap();
        gpu.copy(&host, &mut raw).unwrap();
        gpu.copy(raw.view().t(), &mut host).unwrap();
        assert_eq!(host.as_slice(), [1, 3, 2, 4]);
        assert_eq!(memory.download().unwrap().as_slice(), [1, 2, 0, 3, 4]);
    });
}
