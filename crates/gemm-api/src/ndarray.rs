//! Conversions to and from the `ndarray` crate. None of them copies an element.
//!
//! One axis is a column, two are a matrix, three are a batch, and four a batch of batches.

use ndarray::{Array, ArrayBase, ArrayRef, ArrayView, ArrayViewMut, Axis, Data, DataMut};
use ndarray::{Dimension, Ix1, Ix2, Ix3, Ix4, RawData, ShapeBuilder, StrideShape};

use crate::view::{Place, View};
use crate::{Element, Error, Layout, MatMut, MatRef, Matrix, Result};

/// Which of a layout's axes an array with `ndim` of them has.
fn kept_axes(ndim: usize) -> std::ops::Range<usize> {
    if ndim == 1 { 2..3 } else { 4 - ndim..4 }
}

/// ndarray sees to it that the pointer is aligned, that offsets in bytes fit `isize`, and that the
/// elements of a mutable array are distinct.
#[inline]
fn view<'a, T: Element>(first: *const T, shape: &[usize], strides: &[isize]) -> View<'a> {
    let mut layout = Layout { shape: [1; 4], strides: [0; 4] };
    layout.shape[kept_axes(shape.len())].copy_from_slice(shape);
    layout.strides[kept_axes(shape.len())].copy_from_slice(strides);
    let fits = layout.len().is_some_and(|len| len <= isize::MAX as usize / size_of::<T>());
    let place = if fits { Place::Host } else { Place::Oversized };
    View { first: first.cast_mut().cast(), dtype: T::DTYPE, layout, place, raw: false }
}

/// The shape of `layout` in `D`, if the axes that `D` lacks have length 1.
fn shape<D: Dimension>(layout: Layout) -> Result<D> {
    let mut shape = D::default();
    let kept = kept_axes(shape.ndim());
    if (0..4).any(|axis| !kept.contains(&axis) && layout.shape[axis] != 1) {
        let what = ["one column", "one matrix", "one batch"][shape.ndim() - 1];
        return Err(Error::invalid(format!("{layout} is not {what}; use an array with more axes")));
    }
    shape.slice_mut().copy_from_slice(&layout.shape[kept]);
    Ok(shape)
}

fn too_large(layout: Layout) -> Error {
    Error::invalid(format!("ndarray cannot describe a {layout} matrix"))
}

/// The elements of a host view that holds `T`. `wrap` gets their lowest address and strides that
/// are not negative, as ndarray's `from_shape_ptr` needs them.
fn array<T, S: RawData, D: Dimension>(
    view: View,
    wrap: impl FnOnce(StrideShape<D>, *mut T) -> ArrayBase<S, D>,
) -> Result<ArrayBase<S, D>> {
    view.require_host()?;
    let (layout, shape) = (view.layout, shape::<D>(view.layout)?);
    if layout.is_empty() {
        ArrayView::<T, D>::from_shape(shape.clone(), &[]).map_err(|_| too_large(layout))?;
        return Ok(wrap(shape.into(), std::ptr::dangling_mut()));
    }
    let strides = &layout.canonical().strides[kept_axes(shape.ndim())];
    let mut steps = shape.clone();
    steps.slice_mut().iter_mut().zip(strides).for_each(|(step, s)| *step = s.unsigned_abs());
    let lowest = layout.span().ok_or_else(|| too_large(layout))?.start;
    let mut array = wrap(shape.strides(steps), view.first.cast::<T>().wrapping_offset(lowest));
    (0..strides.len()).filter(|&axis| strides[axis] < 0).for_each(|a| array.invert_axis(Axis(a)));
    Ok(array)
}

macro_rules! conversions {
    ($($dim:ty),+) => {$(
        impl<'a, T: Element> From<ArrayView<'a, T, $dim>> for MatRef<'a, T> {
            #[inline]
            fn from(array: ArrayView<'a, T, $dim>) -> Self {
                Self::wrap(view(array.as_ptr(), array.shape(), array.strides()))
            }
        }

        impl<'a, T: Element> From<ArrayViewMut<'a, T, $dim>> for MatMut<'a, T> {
            #[inline]
            fn from(mut array: ArrayViewMut<'a, T, $dim>) -> Self {
                Self::wrap(view(array.as_mut_ptr(), array.shape(), array.strides()))
            }
        }

        impl<'a, T: Element> From<&'a ArrayRef<T, $dim>> for MatRef<'a, T> {
            #[inline]
            fn from(array: &'a ArrayRef<T, $dim>) -> Self {
                array.view().into()
            }
        }

        impl<'a, T: Element> From<&'a mut ArrayRef<T, $dim>> for MatMut<'a, T> {
            #[inline]
            fn from(array: &'a mut ArrayRef<T, $dim>) -> Self {
                array.view_mut().into()
            }
        }

        impl<'a, T: Element, S: Data<Elem = T>> From<&'a ArrayBase<S, $dim>> for MatRef<'a, T> {
            #[inline]
            fn from(array: &'a ArrayBase<S, $dim>) -> Self {
                array.view().into()
            }
        }

        impl<'a, T: Element, S> From<&'a mut ArrayBase<S, $dim>> for MatMut<'a, T>
        where
            S: DataMut<Elem = T>,
        {
            #[inline]
            fn from(array: &'a mut ArrayBase<S, $dim>) -> Self {
                array.view_mut().into()
            }
        }

        impl<'a, T: Element> TryFrom<MatRef<'a, T>> for ArrayView<'a, T, $dim> {
            type Error = Error;

            fn try_from(matrix: MatRef<'a, T>) -> Result<Self> {
                // SAFETY: the elements are initialised, aligned and borrowed for 'a.
                array(matrix.0, |shape, lowest| unsafe { Self::from_shape_ptr(shape, lowest) })
            }
        }

        impl<'a, T: Element> TryFrom<MatMut<'a, T>> for ArrayViewMut<'a, T, $dim> {
            type Error = Error;

            fn try_from(matrix: MatMut<'a, T>) -> Result<Self> {
                // SAFETY: the elements are initialised, aligned, distinct and exclusive for 'a.
                array(matrix.0, |shape, lowest| unsafe { Self::from_shape_ptr(shape, lowest) })
            }
        }

        impl<T: Element> TryFrom<Matrix<T>> for Array<T, $dim> {
            type Error = Error;

            fn try_from(matrix: Matrix<T>) -> Result<Self> {
                let layout = matrix.view().layout();
                Self::from_shape_vec(shape::<$dim>(layout)?, matrix.into_vec())
                    .map_err(|_| too_large(layout))
            }
        }
    )+};
}
conversions!(Ix1, Ix2, Ix3, Ix4);
