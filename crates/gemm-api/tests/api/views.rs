//! Views are checked against a list of every element's offset.

use std::collections::HashSet;

use crossgemm_api::ErrorKind::{InvalidInput, OutOfMemory, Overlap};
use crossgemm_api::{DType, Layout, MatMut, MatRef, Matrix};
use proptest::prelude::*;

use crate::{assert_fails, seeded};

pub fn small_layout() -> impl Strategy<Value = Layout> {
    let stride = || -14isize..15;
    (0usize..3, 0usize..5, 0usize..5, stride(), stride(), stride()).prop_map(
        |(batch, rows, cols, item, row, col)| {
            Layout::strided(rows, cols, row, col).batched(batch, item)
        },
    )
}

/// The index of each element, in row-major order.
pub fn offsets(layout: Layout, first: usize) -> Vec<isize> {
    let along = |len: usize, stride: isize| (0..len as isize).map(move |at| at * stride);
    let rows = along(layout.batch(), layout.batch_stride())
        .flat_map(|item| along(layout.rows(), layout.row_stride()).map(move |row| item + row));
    rows.flat_map(|row| along(layout.cols(), layout.col_stride()).map(move |col| row + col))
        .map(|offset| offset + first as isize)
        .collect()
}

proptest! {
    #![proptest_config(seeded(4000))]

    #[test]
    fn a_view_exists_exactly_when_its_elements_do(layout in small_layout(), first in 0usize..45) {
        let mut data = [0f32; 40];
        let offsets = offsets(layout, first);
        let fits = offsets.iter().all(|offset| (0..40).contains(offset));
        prop_assert_eq!(MatRef::at_offset(&data, first, layout).is_ok(), fits);
        if MatMut::at_offset(&mut data, first, layout).is_ok() {
            prop_assert!(fits && offsets.iter().collect::<HashSet<_>>().len() == offsets.len());
        }
    }

    #[test]
    fn extreme_layouts_never_wrap_into_range(
        shape in prop::array::uniform3(prop::sample::select(&[0, 1, 2, 3, 1 << 32, 1 << 62, 1 << 63, usize::MAX])),
        strides in prop::array::uniform3(prop::sample::select(&[0, 1, -1, 1 << 32, 1 << 62, isize::MAX, isize::MIN])),
        first in prop::sample::select(&[0, 3, 1 << 62, usize::MAX]),
    ) {
        let layout = Layout::strided(shape[1], shape[2], strides[1], strides[2]).batched(shape[0], strides[0]);
        let mut data = [0f32; 8];
        if MatRef::at_offset(&data, first, layout).is_ok() && !layout.is_empty() {
            let reach = [0, 1, 2].map(|axis| (shape[axis] - 1) as i128 * strides[axis] as i128);
            let end = |pick: fn(i128, i128) -> i128| reach.iter().map(|&r| pick(r, 0)).sum::<i128>();
            prop_assert!(first as i128 + end(i128::min) >= 0 && first as i128 + end(i128::max) < 8);
        }
        if MatMut::at_offset(&mut data, first, layout).is_ok() && !layout.is_empty() {
            prop_assert!(shape.iter().product::<usize>() <= 8);
        }
    }
}

#[test]
fn a_broadcast_larger_than_memory_is_refused() {
    assert!(MatRef::new(&[1f32], Layout::strided(1 << 20, 1 << 20, 0, 0)).is_ok());
    assert_fails(
        MatRef::new(&[1f32], Layout::strided(4, 1 << 60, 0, 0)),
        InvalidInput,
        "overflows",
    );
}

#[test]
fn an_output_may_not_repeat_an_element() {
    assert_fails(MatMut::new(&mut [0f32; 9], Layout::strided(2, 2, 1, 1)), Overlap, "itself");
    assert!(MatMut::new(&mut [0f32; 2], Layout::strided(1, 2, 0, 1)).is_ok());
}

#[test]
fn bytes_must_be_aligned_and_of_the_type_asked_for() {
    let words = [0u32; 3];
    let (bytes, one) = (bytemuck::cast_slice::<_, u8>(&words), Layout::row_major(1, 1));
    assert_fails(MatRef::from_bytes(&bytes[1..], DType::F32, 0, one), InvalidInput, "aligned");
    assert_fails(MatRef::from_bytes(&bytes[..3], DType::F32, 0, one), InvalidInput, "outside");
    let view = MatRef::from_bytes(bytes, DType::F32, 2, one).unwrap();
    assert!(view.typed::<f32>().is_ok());
    assert_fails(view.typed::<f64>(), InvalidInput, "holds f32, not f64");
}

#[test]
fn slices_keep_within_the_view() {
    let matrix = Matrix::<f32>::batch_zeros(2, 3, 4).unwrap();
    let part = matrix.view().slice_rows(1..3).unwrap().slice_cols(4..4).unwrap();
    assert_eq!(part.layout(), Layout::strided(2, 0, 4, 1).batched(2, 12));
    assert_fails(matrix.view().slice_batch(1..3), InvalidInput, "2×3×4 matrix has no items 1..3");
    assert_fails(matrix.t().slice_cols(0..4), InvalidInput, "no columns 0..4");
}

#[test]
fn a_matrix_needs_the_right_count_and_enough_memory() {
    assert_fails(Matrix::from_vec(2, 3, vec![0f32; 5]), InvalidInput, "5 elements");
    assert_fails(Matrix::<f32>::from_vec(1 << 32, 1 << 32, vec![]), InvalidInput, "0 elements");
    for side in [1 << 28, 1 << 31, usize::MAX] {
        assert_fails(Matrix::<f64>::zeros(side, side), OutOfMemory, "out of host memory");
    }
}

#[test]
fn names_read_back() {
    for &dtype in DType::ALL {
        assert_eq!(format!(" {dtype} ").to_uppercase().parse::<DType>().unwrap(), dtype);
    }
    assert_fails("fp8".parse::<DType>(), InvalidInput, "f16, bf16, f32, f64, i8, i32");
}

#[test]
fn a_stack_of_stacks_holds_them_all() {
    let one = Layout::row_major(4, 5);
    assert_eq!(one.stacked(3).stacked(2), one.stacked(6));
}
