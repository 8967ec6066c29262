//! Scaled products, grouped products and mixtures, on the CPU and composed for a back end without them.

use crossgemm::ErrorKind::InvalidInput;
use crossgemm::formats::Weight;
use crossgemm::{
    Activation, Element, Gemm, Layout, MatRef, Matrix, Mixture, Product, Result, f8e4m3, f8e5m2,
};
use crossgemm_conformance::Suite;

use crate::assert_fails;
use crate::plain::plain;

fn both() -> [Gemm; 2] {
    [Gemm::on("cpu").unwrap(), plain()]
}

fn matrix<T: Element>(rows: usize, data: &[T]) -> Matrix<T> {
    Matrix::from_vec(rows, data.len() / rows, data.to_vec()).unwrap()
}

/// Three matrices of one row.
fn stack(data: &[f32]) -> MatRef<'_, f32> {
    MatRef::new(data, Layout::row_major(1, data.len() / 3).stacked(3)).unwrap()
}

#[test]
fn the_composed_forms_conform() {
    let groups = ["scaled/", "grouped/", "moe/"];
    let suite = groups.into_iter().fold(Suite::new().kernel("default"), Suite::case);
    let outcome = suite.run(plain().device().unwrap());
    assert!(outcome.is_success() && outcome.passed() > 50, "{outcome}");
}

#[test]
fn scales_multiply_rows_and_columns() {
    // 1 and 2, and −1 and 0.5.
    let a = matrix(2, &[0x38, 0x40].map(f8e4m3::from_bits));
    let b = matrix(1, &[0xbc, 0x38].map(f8e5m2::from_bits));
    let (rows, cols) = (matrix(2, &[1f32, 10.]), matrix(1, &[3f32, 4.]));
    for gemm in both() {
        let mut c = matrix(2, &[f32::NAN; 4]);
        gemm.execute(Product::new(&a, &b, &mut c).a_scale(&rows).b_scale(&cols)).unwrap();
        assert_eq!(c.as_slice(), [-3., 2., -60., 40.]);
    }
}

#[test]
fn bad_scales_are_refused() {
    let (codes, floats, gemm) = (matrix(2, &[1i8; 4]), matrix(2, &[1f32; 4]), Gemm::auto());
    let (one, wide, mut c) = (matrix(1, &[1f32]), matrix(1, &[1f64]), matrix(2, &[0f32; 4]));
    let fails = |product: Product, words| assert_fails(gemm.execute(product), InvalidInput, words);
    fails(Product::new(&codes, &codes, &mut c), "unless they have scales");
    fails(Product::new(&codes, &codes, &mut c).a_scale(&floats), "1 or 2 rows");
    fails(Product::new(&codes, &codes, &mut c).b_scale(&wide), "must hold f32");
    fails(Product::new(&floats, &floats, &mut c).a_scale(&one), "i8 or FP8 inputs");
}

#[test]
fn each_group_meets_its_own_weight_and_bias() {
    let (x, w) = (matrix(3, &[1f32, 2., 3.]), [1f32, 2., 7., 7., -4., 8.]);
    let (ends, bias) = (matrix(1, &[2, 2, 3]), matrix(3, &[0f32, 0., 7., 7., 100., 200.]));
    let weight = Weight::dense(&w, &[3, 2, 1]).unwrap().quantise("mxfp4").unwrap();
    for gemm in both() {
        let packed = weight.pack::<f32>(gemm.device().unwrap()).unwrap();
        for b in [stack(&w), (&packed).into()] {
            let mut y = matrix(3, &[f32::NAN; 6]);
            gemm.execute(Product::new(&x, b, &mut y).groups(&ends).bias(&bias)).unwrap();
            assert_eq!(y.as_slice(), [1., 2., 2., 4., 88., 224.]);
        }
    }
}

#[test]
fn bad_ends_are_refused_before_anything_is_written() {
    let (x, w, mut y) = (matrix(3, &[1f32; 3]), [1f32; 3], matrix(3, &[9f32; 3]));
    for gemm in both() {
        let mut fails = |ends: &[i32], words| {
            let ends = matrix(1, ends);
            let outcome = gemm.execute(Product::new(&x, stack(&w), &mut y).groups(&ends));
            assert_fails(outcome, InvalidInput, words);
        };
        for ends in [[2, 1, 3], [-1, 2, 3], [1, 2, 4], [1, 2, 2]] {
            fails(&ends, "must rise to the 3 rows");
        }
        fails(&[1, 3], "one end for each matrix");
        let outcome = gemm.execute(Product::new(&x, stack(&w), &mut y).groups(&x));
        assert_fails(outcome, InvalidInput, "must be i32");
        assert_eq!(y.as_slice(), [9.; 3]);
    }
}

/// The tokens 1 and 2 through three experts with one hidden element, each with weights of 1 and ½.
fn mix(gemm: &Gemm, gate_up: &[f32], experts: &[i32]) -> Result<Vec<f32>> {
    let (x, down, experts) = (matrix(2, &[1f32, 2.]), [1f32, 10., 100.], matrix(2, experts));
    let (weights, mut y) = (matrix(2, &[1f32, 0.5, 1., 0.5]), matrix(2, &[f32::NAN; 2]));
    let layer = Mixture::new(&x, stack(gate_up), stack(&down), &experts, &weights, &mut y);
    gemm.mix(layer.activation(Activation::Relu))?;
    Ok(y.as_slice().to_vec())
}

#[test]
fn a_mixture_sums_each_tokens_experts() {
    let gate_up = [1., 2., -1., 5., 3., 1.];
    for gemm in both() {
        assert_eq!(mix(&gemm, &gate_up, &[2, 0, 1, 2]).unwrap(), [301., 600.]);
        assert_fails(mix(&gemm, &gate_up, &[0, 1, 3, 2]), InvalidInput, "expert 3 of 3");
        assert_fails(mix(&gemm, &gate_up, &[0, -1, 1, 2]), InvalidInput, "expert -1");
        assert_fails(mix(&gemm, &gate_up, &[0, 1]), InvalidInput, "2×top_k");
        assert_fails(mix(&gemm, &[1.; 12], &[0; 4]), InvalidInput, "does not lead into");
    }
}

#[test]
fn the_cpu_scales_int8_sums_that_would_leave_an_i32() {
    let k = 200_000;
    let (a, half) = (matrix(1, &vec![-128i8; k]), matrix(1, &[0.5f32]));
    let mut c = matrix(1, &[0f32]);
    let product = Product::new(&a, a.t(), &mut c).a_scale(&half);
    assert!(!Gemm::on("cpu").unwrap().execute(product).unwrap().is_composed());
    assert_eq!(c.as_slice(), [8192.0 * k as f32]);
}
