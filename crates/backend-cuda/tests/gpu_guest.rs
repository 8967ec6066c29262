//! What the fake driver assumes of the real one. Run with
//! `cargo test --release -p crossgemm-cuda --test gpu_guest -- --ignored`.

use std::ptr::null_mut;

use crossgemm_api::{Library, Matrix, Precision, Product};
use crossgemm_cuda::Cuda;
use cudarc::driver::{CudaContext, sys};

/// One panel, several, split k, and the reproducible stages.
fn host_products() {
    let gpu = Library::built_in::<Cuda>().unwrap().device(0).unwrap();
    let ones = |rows, cols| Matrix::from_vec(rows, cols, vec![1f32; rows * cols]).unwrap();
    for ([m, n, k], precision) in [
        ([300, 200, 101], Precision::Native),
        ([4096, 4096, 2048], Precision::Tf32),
        ([64, 64, 50_000], Precision::Tf32),
        ([500, 500, 500], Precision::Reproducible),
    ] {
        let (a, b, mut c) = (ones(m, k), ones(k, n), ones(m, n));
        gpu.execute(Product::new(&a, &b, &mut c).precision(precision)).unwrap();
        assert!(c.as_slice().iter().all(|&x| x == k as f32), "{m}×{n}×{k}");
    }
}

/// It is one test, so that the first products are the process's first calls.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn host_products_run_on_a_small_stack_beside_another_threads_capture() {
    let _context = CudaContext::new(0).unwrap();
    let (mut stream, mut graph, mut managed) = (null_mut(), null_mut(), 0);
    // SAFETY: the context is current, and each handle is used only after it is made.
    unsafe {
        let global = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32;
        sys::cuMemAllocManaged(&mut managed, 256, global).result().unwrap();
        assert_eq!(crossgemm_cuda::device_of(managed as usize + 8).unwrap(), 0);
        for flags in
            [sys::CUstream_flags::CU_STREAM_NON_BLOCKING, sys::CUstream_flags::CU_STREAM_DEFAULT]
        {
            sys::cuStreamCreate(&mut stream, flags as u32).result().unwrap();
            let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
            sys::cuStreamBeginCapture_v2(stream, mode).result().unwrap();
            let small = std::thread::Builder::new().stack_size(64 << 10);
            small.spawn(host_products).unwrap().join().unwrap();
            sys::cuMemsetD8Async(managed, 1, 256, stream).result().unwrap();
            sys::cuStreamEndCapture(stream, &mut graph).result().unwrap();
        }
    }
}
