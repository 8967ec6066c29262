//! A program written against 0.1.0's Rust API.

use crossgemm::backend::{Operand, Spec};
use crossgemm::{
    Activation, DType, ErrorKind, Gemm, Layout, MatMut, MatRef, Matrix, Precision, Product,
    Registry, Result, bf16, f16,
};

pub fn main() -> Result<()> {
    let a = Matrix::from_vec(2, 3, vec![1f32, 2., 3., 4., 5., 6.])?;
    let b = Matrix::from_vec(3, 1, vec![1f32, 1., 1.])?;
    assert_eq!(Gemm::auto().run(&a, &b)?.as_slice(), [6., 15.]);
    let cpu = Gemm::on("cpu")?.threads(1).precision(Precision::Reproducible);
    let narrow: Matrix<f16> = cpu.run_as(b.t(), a.t())?;
    assert_eq!(narrow.into_vec(), [6., 15.].map(f16::from_f32));
    let bytes = Matrix::batch_from_vec(2, 1, 1, vec![-128i8, 3])?;
    assert_eq!(Gemm::default().run(&bytes, &bytes)?.as_slice(), [16384, 9]);
    assert_eq!(cpu.run(&a, &a).unwrap_err().kind(), ErrorKind::InvalidInput);

    // Views, a broadcast operand and the whole epilogue.
    let x = [1., 2., -3., 4.].map(bf16::from_f32);
    let w = [1., 0., 0., 1., 1., 1.].map(bf16::from_f32);
    let (bias, mut y) = ([0f32, 0., 10.], [1f32; 6]);
    let product = Product::new(
        MatRef::new(&x, Layout::row_major(1, 2).stacked(2))?,
        MatRef::new(&w, Layout::row_major(3, 2))?.t(),
        MatMut::new(&mut y, Layout::row_major(1, 3).batched(2, 3))?,
    )
    .alpha(2.0)
    .beta(1.0)
    .bias(MatRef::new(&bias, Layout::row_major(1, 3))?)
    .activation(Activation::Relu)
    .kernel("portable");
    let spec = product.spec()?;
    assert_eq!((spec.batch(), spec.m(), spec.n(), spec.k()), (2, 1, 3, 2));
    let report = Gemm::on("cpu:0")?.execute(product)?;
    assert_eq!((report.device().name(), report.kernel()), ("cpu:0", "portable"));
    assert_eq!(y, [3., 5., 17., 0., 9., 13.]);

    // A negative stride, and a type that is known only at run time.
    let upside_down = MatRef::at_offset(a.as_slice(), 3, Layout::strided(2, 3, -3, 1))?;
    let mut c = Matrix::<f32>::zeros(2, 1)?;
    cpu.run_into(upside_down.erase(), b.view().erase(), &mut c)?;
    assert_eq!(c.as_slice(), [15., 6.]);
    assert!(Gemm::auto().explain(Product::new(&a, &b, &mut c))?[0].is_chosen());

    // Resident matrices, packed weights and a stream.
    let device = Registry::global().device("cpu")?;
    let weights = device.pack(&Matrix::from_vec(2, 2, vec![0f32, 2., 2., 0.])?)?;
    let x = device.upload(&Matrix::from_vec(1, 2, vec![1f32, 3.])?)?;
    let (mut y, stream) = (device.zeros::<f32>(1, 2)?, device.stream()?);
    device.execute(Product::new(&x, &weights, &mut y).stream(&stream))?;
    stream.synchronize()?;
    assert_eq!(y.download()?.as_slice(), [6., 2.]);

    // Plans and estimates without operands.
    let square = Operand::new(DType::F32, Layout::row_major(64, 64));
    let spec = Spec::from_operands(square, square, square)?.with_scalars(1.0, 0.5);
    assert!(device.estimate(&spec)?.seconds() > 0.0);
    assert!(device.library().plan(None, &spec)?.get("kernel").is_some());
    assert!(device.describe()?.get("memory_bytes").is_some());
    Ok(())
}
