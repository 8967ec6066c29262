//! Quantised weights, in the CPU's kernels and composed for a back end without any.

use crossgemm::ErrorKind::InvalidInput;
use crossgemm::formats::Weight;
use crossgemm::{DType, Gemm, Layout, MatRef, Matrix, Precision, Product, bf16};
use crossgemm_conformance::Suite;

use crate::assert_fails;
use crate::plain::plain;

const SHAPE: [usize; 2] = [70, 300];

fn waves(count: usize) -> Vec<f32> {
    (0..count).map(|at| (at as f32).sin()).collect()
}

#[test]
fn the_composed_forms_conform() {
    let suite = Suite::new().kernel("default").case("quantised/");
    let outcome = suite.run(plain().device().unwrap());
    assert!(outcome.is_success() && outcome.passed() > 100, "{outcome}");
}

#[test]
fn a_reproducible_product_has_the_bits_of_that_with_the_decoded_weights() {
    let ([n, k], values) = (SHAPE, waves(SHAPE[0] * SHAPE[1]));
    let weight = Weight::dense(&values, &SHAPE).unwrap().quantise("int4").unwrap();
    let (x, decoded) = (Matrix::from_vec(3, k, waves(3 * k)).unwrap(), weight.decode().unwrap());
    let dense = MatRef::new(decoded.as_slice(), Layout::col_major(k, n)).unwrap();
    for gemm in [Gemm::on("cpu").unwrap(), plain()] {
        let packed = weight.pack::<f32>(gemm.device().unwrap()).unwrap();
        assert_eq!(packed.decode().unwrap().as_slice(), decoded.as_slice());
        let gemm = gemm.precision(Precision::Reproducible);
        assert_eq!(
            gemm.run(&x, &packed).unwrap().as_slice(),
            gemm.run(&x, dense).unwrap().as_slice()
        );
    }
}

#[test]
fn a_pack_keeps_the_size_of_its_format() {
    let (values, cpu) = (waves(1 << 18), Gemm::on("cpu").unwrap().device().unwrap());
    for format in ["int4", "int8", "fp8", "fp8-block", "mxfp4"] {
        let weight = Weight::dense(&values, &[256, 1024]).unwrap().quantise(format).unwrap();
        let packed = weight.pack::<bf16>(cpu).unwrap().bytes();
        assert!(packed * 100 <= weight.bytes() * 115, "{format} takes {packed} bytes");
    }
}

#[test]
fn other_types_and_shapes_are_refused() {
    let ([n, k], values) = (SHAPE, waves(SHAPE[0] * SHAPE[1]));
    let weight = Weight::dense(&values, &SHAPE).unwrap().quantise("int8").unwrap();
    let cpu = Gemm::on("cpu").unwrap().device().unwrap();
    assert_fails(weight.pack_as(cpu, DType::F64), InvalidInput, "not f64");
    let (x, mut y) = (Matrix::<f32>::zeros(1, k + 1).unwrap(), Matrix::<f32>::zeros(1, n).unwrap());
    let packed = weight.pack::<f32>(cpu).unwrap();
    assert_fails(cpu.execute(Product::new(&x, &packed, &mut y)), InvalidInput, "301");
}
