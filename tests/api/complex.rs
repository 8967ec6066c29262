//! Complex products.

use crossgemm::ErrorKind::{InvalidInput, Unsupported};
use crossgemm::{
    Activation, DType, Gemm, Layout, MatRef, Matrix, Precision, Product, Result, c64, c128,
};
use crossgemm_conformance::Suite;

use crate::assert_fails;

#[test]
fn any_layout_place_option_and_size_conforms() -> Result<()> {
    let outcome = Suite::new().kernel("default").case("complex").run(Gemm::on("cpu")?.device()?);
    assert!(outcome.is_success() && outcome.skipped() == 0, "{outcome}");
    Ok(())
}

fn noise(rows: usize, cols: usize) -> Matrix<c64> {
    let value = |at: usize| c64::new((at as f32).sin(), (3.0 * at as f32).cos());
    Matrix::from_vec(rows, cols, (0..rows * cols).map(value).collect()).unwrap()
}

#[test]
fn reproducible_bits_are_those_of_four_real_products() -> Result<()> {
    let (a, b) = (noise(9, 70), noise(70, 5));
    let gemm = Gemm::on("cpu")?.precision(Precision::Reproducible);
    let parts = |it: &Matrix<c64>| {
        let layout = it.view().layout();
        [0, 1].map(|part| {
            let values = it.as_slice().iter().map(|z| [z.re, z.im][part]).collect();
            Matrix::from_vec(layout.rows(), layout.cols(), values).unwrap()
        })
    };
    let ([a_re, a_im], [b_re, b_im]) = (parts(&a), parts(&b));
    let (mut re, mut im) = (gemm.run(&a_re, &b_re)?, gemm.run(&a_re, &b_im)?);
    gemm.execute(Product::new(&a_im, &b_im, &mut re).alpha(-1.0).beta(1.0))?;
    gemm.execute(Product::new(&a_im, &b_re, &mut im).beta(1.0))?;
    assert_eq!(parts(&gemm.run(&a, &b)?), [re, im]);
    Ok(())
}

#[test]
fn a_batch_invariant_row_is_the_same_alone() -> Result<()> {
    let (a, b, gemm) = (noise(300, 90), noise(90, 1100), Gemm::on("cpu")?);
    for alpha in [c128::ONE, c128::new(0.3, 0.7)] {
        let [all, one] = [300, 1].map(|rows| {
            let (a, mut c) = (a.view().slice_rows(0..rows)?, Matrix::<c64>::zeros(rows, 1100)?);
            let product = Product::new(a, &b, &mut c).complex_alpha(alpha).batch_invariant(true);
            gemm.execute(product).map(|_| c)
        });
        assert_eq!(all?.as_slice()[..1100], *one?.as_slice());
    }
    Ok(())
}

#[test]
fn packed_weights_multiply_but_have_no_real_values() -> Result<()> {
    let (a, b, gemm) = (noise(3, 4), noise(4, 5), Gemm::on("cpu")?);
    let weights = gemm.device()?.pack(&b)?;
    assert_eq!(gemm.run(&a, &weights)?, gemm.run(&a, &b)?);
    assert_fails(weights.decode(), InvalidInput, "complex weights");
    Ok(())
}

#[test]
fn what_a_zero_scalar_multiplies_is_not_read() -> Result<()> {
    let one = |value| Matrix::from_vec(1, 1, vec![value]).unwrap();
    let (nan, i) = (one(c128::new(f64::NAN, f64::NAN)), one(c128::I));
    let mut c = nan.clone();
    Gemm::auto().execute(Product::new(&i, &i, &mut c).complex_alpha(c128::I))?;
    assert_eq!(c, one(-c128::I));
    Gemm::auto().execute(Product::new(&nan, &nan, &mut c).alpha(0.0).complex_beta(c128::I))?;
    assert_eq!(c, one(c128::ONE));
    // A later real scalar replaces a complex one whole.
    Gemm::auto().execute(Product::new(&i, &i, &mut c).complex_alpha(c128::I).alpha(2.0))?;
    assert_eq!(c, one(c128::new(-2.0, 0.0)));
    Ok(())
}

#[test]
fn elements_need_only_the_alignment_of_their_parts() -> Result<()> {
    let parts = [1f64, 2., 1., 2.];
    for start in 0..2 {
        // SAFETY: two parts follow `start`, and nothing writes them.
        let z = unsafe {
            MatRef::from_raw(
                parts[start..].as_ptr().cast(),
                DType::C128,
                Layout::row_major(1, 1),
                None,
            )
        };
        let (z, mut c) = (z?, Matrix::<c128>::zeros(1, 1)?);
        Gemm::auto().execute(Product::new(z, z, &mut c).conj_a(true))?;
        assert_eq!(c.as_slice(), [c128::new(5.0, 0.0)]);
    }
    Ok(())
}

#[test]
fn options_without_a_complex_meaning_are_refused() -> Result<()> {
    let (z, x) = (Matrix::<c64>::zeros(2, 2)?, Matrix::<f32>::zeros(2, 2)?);
    let (mut c, gemm) = (z.clone(), Gemm::on("cpu")?);
    let refused =
        |product: Product, words| assert_fails(gemm.execute(product), InvalidInput, words);
    refused(Product::new(&z, &z, &mut c).activation(Activation::Relu), "takes no activation");
    refused(Product::new(&z, &z, &mut c).gated(), "takes no gating");
    refused(Product::new(&z, &z, &mut c).a_scale(&x), "takes no scales");
    refused(Product::new(&z, &z, &mut c).groups(&Matrix::from_vec(1, 1, vec![2])?), "no groups");
    refused(Product::new(&z, &x, &mut c), "A holds c64 but B holds f32");
    refused(Product::new(&z, &z, &mut x.clone()), "c64 inputs give c64 output, not f32");
    refused(Product::new(&z, &z, &mut c).residual(&x), "residual of f32");
    refused(Product::new(&x, &x, &mut x.clone()).complex_beta(c128::I), "beta is 0+1i, but the");
    assert_fails(Product::new(&z, &z, &mut c).into_problem(), InvalidInput, "through a device");
    let forced = Product::new(&z, &z, &mut c).complex_beta(c128::I).kernel("none such");
    assert_fails(gemm.execute(forced), Unsupported, "none such");
    Ok(())
}
