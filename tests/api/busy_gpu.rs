//! `Gemm::auto()` beside a GPU that fails, on the CUDA back end's imitation of the driver.
#![cfg(all(feature = "cuda", target_os = "linux"))]

#[path = "../../crates/backend-cuda/tests/fake_driver/node.rs"]
mod node;

use crossgemm::{Gemm, Matrix, Product};

/// Adds products into C until `function` has refused one with `status`.
fn assert_falls_back(function: &str, status: i64) {
    node::on_node(|node| {
        node.refuse(function, status, 0);
        let (gemm, side) = (Gemm::auto().threads(1), 1024);
        let a = Matrix::from_vec(side, side, vec![1f32; side * side]).unwrap();
        let mut c = Matrix::<f32>::zeros(side, side).unwrap();
        for calls in 1..1000 {
            let report = gemm.execute(Product::new(&a, &a, &mut c).beta(1.0)).unwrap();
            assert_eq!(report.device().name(), "cpu:0");
            if node.get(function) > 0 {
                let verdicts = gemm.explain(Product::new(&a, &a, &mut c)).unwrap();
                assert!(c.as_slice().iter().all(|&x| x == (calls * side) as f32));
                let cause = format!("CUDA error {status}");
                return assert!(
                    verdicts.iter().any(|it| it.to_string().contains(&cause)),
                    "{verdicts:?}"
                );
            }
        }
        panic!("the GPU was never tried");
    });
}

#[test]
fn a_refused_context_sends_the_call_to_the_cpu() {
    assert_falls_back("cuDevicePrimaryCtxRetain", 46);
}

#[test]
fn so_does_a_full_card() {
    assert_falls_back("cuMemAllocFromPoolAsync", 2);
}

#[test]
fn so_does_a_refused_launch() {
    assert_falls_back("cuLaunchKernelEx", 701);
}
