//! ndarray's arrays as operands and results.

use crossgemm::{ErrorKind, Gemm, Layout, MatMut, MatRef, Matrix, Product, Result, c128};
use ndarray::{Array, Array1, Array2, Array3, ArrayView1, ArrayView2, ArrayView3, ArrayViewMut2};
use ndarray::{ArrayRef2, Dimension, ShapeBuilder, arr1, arr2, s};

fn integers<D: Dimension>(shape: impl ShapeBuilder<Dim = D>) -> Array<f64, D> {
    let mut values = (0..).map(|index: i32| f64::from(index * index % 13 - 6));
    Array::from_shape_simple_fn(shape, || values.next().unwrap())
}

#[test]
fn views_with_any_strides_agree_with_dot() -> Result<()> {
    let (x, y) = (integers((40, 40)), integers((40, 40).f()));
    for row_step in [1, 2, -1, -3] {
        for col_step in [1, 2, -1, -3] {
            let a = x.slice(s![1..;row_step, ..;col_step]);
            let b = y.slice(s![..;col_step, 5..;row_step]);
            assert_eq!(Array2::try_from(Gemm::auto().run(a, b)?)?, a.dot(&b));

            let (mut c, mut expected) = (x.clone(), x.clone());
            let block = s![1..;row_step, 5..;row_step];
            Gemm::auto().run_into(b.t(), a.t(), c.slice_mut(block).reversed_axes())?;
            expected.slice_mut(block).assign(&a.dot(&b));
            assert_eq!(c, expected);
        }
    }
    Ok(())
}

#[test]
fn complex_arrays_agree_with_dot() -> Result<()> {
    let a = integers((5, 7)).mapv(|it| c128::new(it, it * it - 9.0));
    let mut gram = Array2::<c128>::zeros((7, 7));
    Gemm::auto().execute(Product::new(a.t(), &a, &mut gram).conj_a(true))?;
    assert_eq!(gram, a.t().mapv(|it| it.conj()).dot(&a));
    Ok(())
}

#[test]
fn three_axes_are_a_batch_and_one_is_a_column() -> Result<()> {
    let (a, b, bias) = (integers((3, 4, 5)), integers((5, 2)), arr1(&[10., 20.]));
    let mut c = Array3::<f64>::zeros((3, 4, 2));
    Gemm::auto().execute(Product::new(&a, b.broadcast((3, 5, 2)).unwrap(), &mut c).bias(&bias))?;
    for (a, c) in a.outer_iter().zip(c.outer_iter()) {
        assert_eq!(c, a.dot(&b) + &bias);
    }
    let b: &ArrayRef2<f64> = &b;
    assert_eq!(Array1::try_from(Gemm::auto().run(b, &bias)?)?, b.dot(&bias));
    Ok(())
}

#[test]
fn interleaved_parts_of_one_array_are_no_overlap() -> Result<()> {
    let mut x = integers((4, 8));
    let (a, mut c) = x.multi_slice_mut((s![.., ..;2], s![.., 1..;2]));
    Gemm::auto().run_into(&a, &a, &mut c)?;
    assert_eq!(c, a.dot(&a));
    Ok(())
}

#[test]
fn a_shared_array_is_copied_before_it_is_written() -> Result<()> {
    let a = integers((3, 3)).into_shared();
    let mut c = a.clone();
    Gemm::auto().run_into(&a, &a, &mut c)?;
    assert_eq!((a.view(), c.view()), (integers((3, 3)).view(), a.dot(&a).view()));
    Ok(())
}

#[test]
fn views_come_out_as_they_went_in() -> Result<()> {
    let x = integers((3, 4, 5));
    let (row, none) = (x.slice(s![..1, ..1, ..]), x.slice(s![.., ..0, ..]));
    for view in [x.slice(s![..;-1, 1.., ..;-2]), row.broadcast((2, 3, 5)).unwrap(), none] {
        let back = ArrayView3::try_from(MatRef::from(view))?;
        assert_eq!(back, view);
        assert!(view.is_empty() || back.as_ptr() == view.as_ptr());
    }

    let mut data = [1f32, 2., 3., 4.];
    let flipped = MatMut::at_offset(&mut data, 2, Layout::strided(2, 2, -2, 1))?;
    ArrayViewMut2::try_from(flipped)?.assign(&arr2(&[[5., 6.], [7., 8.]]));
    assert_eq!(data, [7., 8., 5., 6.]);
    // The stride of an axis of length 1 is free.
    let row = MatRef::new(&data, Layout::strided(1, 2, isize::MIN, 2))?;
    assert_eq!(ArrayView2::try_from(row)?, arr2(&[[7., 5.]]));
    Ok(())
}

#[test]
fn what_does_not_fit_is_refused() -> Result<()> {
    let batch = Matrix::<f32>::batch_zeros(2, 3, 1)?;
    let resident = Gemm::on("cpu")?.device()?.upload(&batch)?;
    let vast = MatRef::<f32>::new(&[], Layout::row_major(0, usize::MAX))?;
    for (error, words) in [
        (ArrayView1::try_from(batch.view()).unwrap_err(), "not one column"),
        (ArrayView3::try_from(resident.view()).unwrap_err(), "host memory"),
        (ArrayView2::try_from(vast).unwrap_err(), "cannot describe"),
        (Array2::try_from(batch.clone()).unwrap_err(), "2×3×1 is not one matrix"),
    ] {
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(words));
    }
    Ok(())
}

#[test]
fn a_broadcast_larger_than_memory_is_refused() {
    let one = arr2(&[[1f64]]);
    let (a, b) = (one.broadcast((1, 1 << 62)).unwrap(), one.broadcast((1 << 62, 1)).unwrap());
    let error = Gemm::auto().run(a, b).unwrap_err();
    assert!(error.to_string().contains("overflows the address space"), "{error}");
}
