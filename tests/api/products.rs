//! Products through `Gemm`.

use crossgemm::ErrorKind::{InvalidInput, OutOfMemory, Overlap, Unavailable, Unsupported};
use crossgemm::{
    Activation, DType, Device, DeviceMatrix, Gemm, Layout, MatMut, MatRef, Matrix, Precision,
    Product, Registry, Report, Stream, Weights, bf16,
};

use crate::{assert_fails, six};

fn matrix(rows: usize, data: &[f32]) -> Matrix<f32> {
    Matrix::from_vec(rows, data.len() / rows, data.to_vec()).unwrap()
}

fn cpu() -> Gemm {
    Gemm::on("cpu").unwrap()
}

#[test]
fn handles_cross_threads() {
    fn shared<T: Send + Sync>() {}
    shared::<(Gemm, Device, DeviceMatrix<f32>, Weights<f32>, Stream, Report, crossgemm::Error)>();
    shared::<(MatRef<f32>, MatMut<f32>, Product, Registry)>();
}

#[test]
fn run_broadcasts_batches_and_widens_on_request() {
    let a = matrix(2, &[1., 2., 3., 4.]);
    let b = Matrix::batch_from_vec(2, 2, 2, vec![1., 0., 0., 1., 2., 0., 0., 2.]).unwrap();
    let c = Gemm::auto().run(&a, &b).unwrap();
    assert_eq!((c.batch(), c.as_slice()), (2, &[1., 2., 3., 4., 2., 4., 6., 8.][..]));

    let ones = Matrix::from_vec(1, 257, vec![bf16::ONE; 257]).unwrap();
    assert_eq!(Gemm::auto().run(&ones, ones.t()).unwrap().as_slice(), [bf16::from_f32(256.0)]);
    assert_eq!(Gemm::auto().run_as::<_, f32>(&ones, ones.t()).unwrap().as_slice(), [257.0]);
    let least = Matrix::from_vec(1, 2, vec![i8::MIN; 2]).unwrap();
    assert_eq!(Gemm::auto().run(&least, least.t()).unwrap().as_slice(), [32768]);
}

#[test]
fn the_general_call_writes_only_its_part_of_the_callers_memory() {
    let (a, bias) = (matrix(2, &[1., 2., 3., 4.]), matrix(1, &[-100., 1.]));
    let mut wide = matrix(2, &[9., 1., 1., 9., 1., 1.]);
    let product = Product::new(&a, a.t(), wide.view_mut().slice_cols(1..3).unwrap());
    cpu().execute(product.alpha(2.0).beta(3.0).bias(&bias).activation(Activation::Relu)).unwrap();
    assert_eq!(wide.as_slice(), [9., 0., 26., 9., 0., 54.]);
}

#[test]
fn empty_products_succeed() {
    let zeros = |rows, cols| Matrix::<f32>::zeros(rows, cols).unwrap();
    assert_eq!(Gemm::auto().run(&zeros(0, 3), &zeros(3, 2)).unwrap(), zeros(0, 2));
    assert_eq!(Gemm::auto().run(&zeros(2, 0), &zeros(0, 2)).unwrap(), zeros(2, 2));
    let report = Gemm::auto().run_into(&zeros(0, 1 << 40), &zeros(1 << 40, 0), &mut zeros(0, 0));
    assert_eq!(report.unwrap().kernel(), "none");
}

#[test]
fn an_output_too_large_for_memory_is_an_error() {
    let column = MatRef::new(&[1f32], Layout::strided(1 << 28, 1, 0, 0)).unwrap();
    assert_fails(Gemm::auto().run(column, column.t()), OutOfMemory, "268435456×268435456 f32");
}

#[test]
fn a_product_into_its_own_input_is_refused_and_changes_nothing() {
    let (mut x, layout) = ([1f32, 2., 3., 4.], Layout::row_major(2, 2));
    let first = x.as_mut_ptr().cast();
    // SAFETY: both views are of `x`, and validation stops the call before either is used.
    let (input, output) = unsafe {
        let input = MatRef::from_raw(first, DType::F32, layout, None).unwrap();
        (input, MatMut::from_raw(first, DType::F32, layout, None).unwrap())
    };
    assert_fails(Gemm::auto().run_into(input, input, output), Overlap, "separate memory");
    assert_eq!(x, [1., 2., 3., 4.]);
}

#[test]
fn a_named_device_is_that_device_or_an_error() {
    for name in ["cpu", "cpu:0", " CPU : 0 "] {
        assert_eq!(Gemm::on(name).unwrap().device().unwrap().name(), "cpu:0");
    }
    assert_eq!(six(&Gemm::on("auto").unwrap()).unwrap(), 6.0);
    assert_fails(Gemm::on("cpu:1"), Unavailable, "the last device is cpu:0");
    assert_fails(Gemm::on("tpu"), Unavailable, "no back end `tpu`; those present: cpu");
    for name in ["cpu:", "cpu:-1", "cpu:0:0", "cpu:99999999999999999999"] {
        assert_fails(Gemm::on(name), InvalidInput, "write it as cpu or cpu:0");
    }
}

#[test]
fn the_caller_learns_what_ran_and_can_force_a_kernel() {
    let (a, mut c) = (matrix(1, &[2.]), matrix(1, &[0.]));
    let report = Gemm::auto().execute(Product::new(&a, &a, &mut c).kernel("portable")).unwrap();
    assert_eq!((report.device().name(), report.kernel()), ("cpu:0", "portable"));
    let absent = Gemm::auto().execute(Product::new(&a, &a, &mut c).kernel("absent"));
    assert_fails(absent, Unsupported, "`absent`");

    let verdicts = Gemm::auto().explain(Product::new(&a, &a, &mut c)).unwrap();
    let chosen: Vec<_> = verdicts.iter().filter(|it| it.is_chosen()).map(|it| it.name()).collect();
    assert_eq!(chosen, ["cpu:0"]);
    assert!(verdicts.len() >= Registry::global().libraries().len());
}

/// Whichever accelerators this machine lacks give a reason, and take nothing from the CPU.
#[test]
fn a_missing_driver_is_an_error_only_when_its_device_is_demanded() {
    for library in Registry::global().libraries() {
        if let Err(reason) = library.device_count() {
            assert_fails(Gemm::on(library.name()), Unavailable, &reason.to_string());
        }
    }
    assert_eq!(six(&Gemm::auto()).unwrap(), 6.0);
}

#[test]
fn a_device_keeps_the_precision_of_the_gemm_that_it_came_from() {
    let (a, b) = (matrix(1, &[1e12, 1.]), matrix(2, &[0., 1.]));
    let run = |execute: &dyn Fn(Product) -> crossgemm::Result<Report>| {
        let mut c = matrix(1, &[7.]);
        execute(Product::new(&a, &b, &mut c)).unwrap();
        c.as_slice()[0]
    };
    let gemm = cpu().precision(Precision::Reproducible);
    let (device, plain) = (gemm.device().unwrap(), cpu().device().unwrap());
    assert_eq!(device, plain);
    // The 1 is lost beside 1e12 only in the reproducible precision.
    assert_eq!(run(&|product| gemm.execute(product)), 0.0);
    assert_eq!(run(&|product| device.execute(product)), 0.0);
    assert_eq!(run(&|product| Gemm::from(device).execute(product)), 0.0);
    assert_eq!(run(&|product| device.upload(&a)?.device().execute(product)), 0.0);
    assert_eq!(run(&|product| device.execute(product.precision(Precision::Native))), 1.0);
    assert_eq!(run(&|product| plain.execute(product)), 1.0);
}

#[test]
fn the_memory_of_the_cpu_is_the_hosts() {
    let (mut x, mut y, layout) = ([1f32, 2., 3., 4.], [0f32; 4], Layout::row_major(2, 2));
    let (device, first) = (cpu().device().ok(), x.as_mut_ptr().cast());
    // SAFETY: the views are of `x` and `y`, and validation stops the call that would write `x`.
    let (input, output, aliased) = unsafe {
        let output = MatMut::from_raw(y.as_mut_ptr().cast(), DType::F32, layout, device).unwrap();
        let input = MatRef::from_raw(first, DType::F32, layout, device).unwrap();
        (input, output, MatMut::from_raw(first, DType::F32, layout, None).unwrap())
    };
    assert_fails(Gemm::auto().run_into(input, input, aliased), Overlap, "separate memory");
    Gemm::auto().run_into(input, input, output).unwrap();
    assert_eq!(y, [7., 10., 15., 22.]);
}

#[test]
fn a_failing_main_prints_the_message() {
    let error = cpu().run(&matrix(1, &[1., 2.]), &matrix(1, &[3.])).unwrap_err();
    let words = "cannot multiply 1×2 by 1×1: A has 2 columns but B has 1 rows (InvalidInput)";
    assert_eq!(format!("{error:?}"), words);
}

#[test]
fn two_batch_axes_broadcast_each_by_itself() {
    let one = Layout::row_major(1, 1);
    let a = MatRef::new(&[1f32, 2.], one.outer_batched(2, 1)).unwrap();
    let b = MatRef::new(&[3f32, 5., 7.], one.stacked(3)).unwrap();
    let c = cpu().run(a, b).unwrap();
    assert_eq!((c.batch(), c.as_slice()), (6, &[3., 5., 7., 6., 10., 14.][..]));

    let device = cpu().device().unwrap();
    let crossed = MatRef::new(c.as_slice(), one.batched(2, 3).outer_batched(3, 1)).unwrap();
    let resident = device.upload(crossed).unwrap();
    assert_eq!(resident.download().unwrap().as_slice(), [3., 6., 5., 10., 7., 14.]);
    assert_eq!(cpu().run(b, &device.pack(a).unwrap()).unwrap(), c);
    assert_fails(cpu().run(a, crossed), InvalidInput, "2×1×1×1 by 3×2×1×1: the batches differ");
}

/// Conformance holds a back end to what it declares, and this holds the declarations.
#[test]
fn the_built_in_back_ends_declare_what_the_manual_promises() {
    use crossgemm::backend::Features;
    let floats = Features::F16 | Features::BF16 | Features::F32;
    let everywhere = floats | Features::I8 | Features::EPILOGUE | Features::REPRODUCIBLE;
    for library in Registry::global().libraries().iter().filter(|it| it.path().is_none()) {
        let mut promised = everywhere | Features::F64;
        match library.name() {
            // Grouped calls come whole only if no operand is on the host.
            "cpu" => promised = Features::all() - Features::GROUPED,
            "cuda" => promised = Features::all() - Features::UNALIGNED,
            "ascend" | "ascend-sim" => {
                promised =
                    Features::all() - Features::F64 - Features::UNALIGNED - Features::OUTER_BATCH;
            }
            _ => {}
        }
        assert!(library.features().contains(promised), "{library:?}");
    }
}
