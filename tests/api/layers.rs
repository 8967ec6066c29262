//! Residuals, gating and batch invariance, fused by the CPU and composed for a back end without them.

use crossgemm::ErrorKind::{InvalidInput, Overlap, Unsupported};
use crossgemm::backend::{Backend, Features};
use crossgemm::{
    Activation, DType, Gemm, Layout, Library, MatMut, MatRef, Matrix, Precision, Product, Result,
    Value,
};
use crossgemm_conformance::Suite;
use crossgemm_cpu::{Cpu, CpuEngine};

use crate::assert_fails;
use crate::plain::plain;

fn matrix(rows: usize, data: &[f32]) -> Matrix<f32> {
    Matrix::from_vec(rows, data.len() / rows, data.to_vec()).unwrap()
}

#[test]
fn a_gated_layer_with_a_residual_is_the_same_fused_or_composed() {
    let (x, w) = (matrix(1, &[1., 2.]), matrix(2, &[1., -1., 3., 5., 1., -1., 0., 1.]));
    let (bias, residual) = (matrix(4, &[1., 0., 2., 0.]), matrix(1, &[100., 200.]));
    for gemm in [Gemm::auto(), plain(), Gemm::auto().precision(Precision::Reproducible)] {
        let mut y = matrix(1, &[f32::NAN; 2]);
        let product = Product::new(&x, &w, &mut y).bias(&bias).gated().residual(&residual);
        let report = gemm.execute(product.activation(Activation::Relu)).unwrap();
        assert_eq!(y.as_slice(), [4. * 5. + 100., 200.]);
        assert!(
            report.is_composed() || report.device().library().features().contains(Features::GATED)
        );
    }
}

#[test]
fn the_composed_forms_conform() {
    let groups = ["residual/", "gated/", "gelu_tanh", "outer-batch/"];
    let suite = groups.into_iter().fold(Suite::new().kernel("default"), Suite::case);
    let outcome = suite.run(plain().device().unwrap());
    assert!(outcome.is_success() && outcome.passed() > 1000, "{outcome}");
}

#[test]
fn a_plan_says_that_it_is_composed() {
    let (x, w, mut y) = (matrix(1, &[1.]), matrix(1, &[1., 2.]), matrix(1, &[0.]));
    let spec = Product::new(&x, &w, &mut y).gated().spec().unwrap();
    let facts = plain().device().unwrap().library().plan(None, &spec).unwrap();
    assert_eq!(
        [facts.get("composed"), facts.get("calls")],
        [Some(&Value::Flag(true)), Some(&2.into())]
    );
}

#[test]
fn what_cannot_be_composed_is_refused_by_name_at_every_entry() {
    let (x, mut y, device) = (matrix(1, &[3.]), matrix(1, &[0.]), plain().device().unwrap());
    let product = Product::new(&x, &x, &mut y).batch_invariant(true);
    let (spec, words) = (product.spec().unwrap(), "does not implement `batch_invariant`");
    assert_fails(device.estimate(&spec), Unsupported, words);
    assert_fails(device.library().plan(None, &spec), Unsupported, words);
    assert_fails(device.execute(product), Unsupported, words);
    // Exact sums are invariant on any back end.
    let exact = Product::new(&x, &x, &mut y).precision(Precision::Reproducible);
    device.execute(exact.batch_invariant(true)).unwrap();
    assert_eq!(y.as_slice(), [9.]);

    let exact = Product::new(&x, &x, &mut y).precision(Precision::Reproducible);
    let outcome = Gemm::on("cpu").unwrap().execute(exact.activation(Activation::GeluTanh));
    assert_fails(outcome, Unsupported, "gelu_tanh");
}

#[test]
fn what_does_not_fit_is_named() {
    let zeros = |rows, cols| Matrix::<f32>::zeros(rows, cols).unwrap();
    let (x, w, wide, mut y) = (zeros(2, 3), zeros(3, 4), zeros(3, 8), zeros(2, 4));
    let refused =
        |product: Product, words| assert_fails(product.spec().map(drop), InvalidInput, words);
    refused(
        Product::new(&x, &w, &mut y).gated(),
        "B is 3×4, but a gated product with an output of 2×4",
    );
    refused(Product::new(&x, &wide, &mut y).gated().bias(&zeros(1, 4)), "the bias is 1×4");
    refused(Product::new(&x, &wide, &mut y).gated().beta(1.0), "takes no beta");
    refused(Product::new(&x, &w, &mut y).residual(&zeros(4, 2)), "the residual is 4×2");
    let doubles = Matrix::<f64>::zeros(2, 4).unwrap();
    refused(Product::new(&x, &w, &mut y).residual(&doubles), "a residual of f64");
    let (bytes, sums) = (Matrix::<i8>::zeros(2, 2).unwrap(), Matrix::<i32>::zeros(2, 2).unwrap());
    refused(Product::new(&bytes, &bytes, &mut sums.clone()).residual(&sums), "takes no residual");
    let mut half = Matrix::<i32>::zeros(2, 1).unwrap();
    refused(Product::new(&bytes, &bytes, &mut half).gated(), "cannot be gated");
}

#[test]
fn a_residual_may_be_the_output_but_not_a_part_or_the_transpose_of_it() {
    let (a, layout) = (matrix(2, &[1., 0., 0., -1.]), Layout::row_major(2, 2));
    let mut data = [1f32, 2., 3., 4., 5.];
    let first = data.as_mut_ptr();
    let run = |shift: usize, of_residual: Layout| {
        // SAFETY: both views lie within `data`, and a call that would race is refused.
        let (residual, c) = unsafe {
            let residual =
                MatRef::from_raw(first.add(shift).cast(), DType::F32, of_residual, None)?;
            (residual, MatMut::from_raw(first.cast(), DType::F32, layout, None)?)
        };
        Gemm::auto().execute(Product::new(&a, &a, c).residual(residual))
    };
    assert_fails(run(1, layout), Overlap, "the residual");
    assert_fails(run(0, layout.t()), Overlap, "the residual");
    run(0, layout).unwrap();
    assert_eq!(data, [2., 2., 3., 5., 5.]);
}

#[test]
fn warming_reaches_the_device_and_its_failures() {
    Gemm::on("cpu").unwrap().warm().unwrap();
    struct Broken;
    impl Backend for Broken {
        const NAME: &'static str = "broken";
        const VERSION: &'static str = "0";
        type Engine = CpuEngine;

        fn device_count() -> Result<u32> {
            Ok(1)
        }

        fn open(ordinal: u32) -> Result<CpuEngine> {
            Cpu::open(ordinal)
        }

        fn warm(
            arch: Option<&str>,
            _: Option<&std::path::Path>,
            _: &mut dyn FnMut(&str),
        ) -> Result<()> {
            Err(crossgemm::Error::invalid(format!("has an architecture: {}", arch.is_some())))
        }
    }
    let broken = Gemm::from(Library::built_in::<Broken>().unwrap().device(0).unwrap());
    assert_fails(broken.warm(), InvalidInput, "has an architecture: true");
}
