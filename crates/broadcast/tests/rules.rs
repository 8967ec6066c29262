//! The rules against NumPy's answers, and the calls against plain indexing.

use crossgemm_api::{ErrorKind, Layout};
use crossgemm_broadcast::{Matmul, Strided, output_shape};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[test]
fn shapes_are_numpys() {
    let cases: [[&[usize]; 3]; 9] = [
        [&[3], &[3], &[]],
        [&[2, 3], &[3], &[2]],
        [&[3], &[3, 4], &[4]],
        [&[3], &[5, 3, 4], &[5, 4]],
        [&[5, 2, 3], &[3], &[5, 2]],
        [&[1, 2, 3], &[3, 4], &[1, 2, 4]],
        [&[5, 1, 2, 3], &[7, 3, 4], &[5, 7, 2, 4]],
        [&[0, 2, 3], &[1, 3, 4], &[0, 2, 4]],
        [&[2, 0], &[0, 4], &[2, 4]],
    ];
    for [a, b, c] in cases {
        assert_eq!(*output_shape(a, b).unwrap(), *c);
    }
}

#[test]
fn refusals_name_the_axes() {
    let why = |a: &[usize], b: &[usize]| output_shape(a, b).unwrap_err().to_string();
    assert_eq!(
        why(&[2, 3], &[4]),
        "cannot multiply (2, 3) by (4,): A has 3 columns but B has 4 elements"
    );
    assert!(why(&[], &[3]).ends_with("A is a scalar"));
    assert!(why(&[2, 1, 1], &[0, 1, 1]).ends_with("batches of 2 and 0 do not broadcast"));
    assert!(Strided::row_major(&[2]).broadcast_to(&[2, 3]).is_err());
    assert_eq!(Strided::row_major(&[2, 1]).broadcast_to(&[4, 2, 3]).unwrap().strides(), [0, 1, 0]);
}

fn dense(a: &[usize], b: &[usize]) -> crossgemm_api::Result<Matmul> {
    let c = Strided::row_major(&output_shape(a, b)?);
    Matmul::new(&Strided::row_major(a), &Strided::row_major(b), &c)
}

#[test]
fn dense_batches_merge_into_one_call() {
    for b in [&[2, 1, 3, 5, 6][..], &[5, 6]] {
        let matmul = dense(&[2, 1, 3, 4, 5], b).unwrap();
        assert_eq!(matmul.offsets().len(), 1);
        assert_eq!(matmul.layouts()[2], Layout::row_major(4, 6).stacked(6));
    }
}

#[test]
fn only_a_third_batch_axis_takes_more_calls_and_it_is_the_shortest() {
    let calls = |a: &[usize], b: &[usize]| {
        let matmul = dense(a, b).unwrap();
        (matmul.offsets().len(), matmul.layouts()[2].outer_batch(), matmul.layouts()[2].batch())
    };
    assert_eq!(calls(&[1024, 256, 1, 100], &[256, 100, 100]), (1, 1024, 256));
    assert_eq!(calls(&[7, 1, 5, 2, 2], &[3, 1, 2, 2]), (3, 7, 5));
}

#[test]
fn huge_shapes_neither_overflow_nor_loop() {
    let huge = 1 << 40;
    assert_eq!(dense(&[huge, 0], &[0, huge]).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(dense(&[huge, 1, 0, 0], &[huge, 0, 0]).unwrap().offsets().len(), 1);
}

/// An operand with these matrix axes, some of the batch axes or 1 in their place, and any strides.
fn operand(batch: Vec<usize>, matrix: [usize; 2], k: usize) -> impl Strategy<Value = Strided> {
    let strides = prop::collection::vec(-9..9isize, 5);
    (1..=batch.len() + 2, any::<[bool; 3]>(), strides, 0..3).prop_map(
        move |(rank, ones, strides, order)| {
            let batch = batch.iter().zip(ones).map(|(&len, one)| if one { 1 } else { len });
            let all: Vec<_> = batch.chain(matrix).collect();
            let shape = if rank == 1 { &[k][..] } else { &all[all.len() - rank..] };
            match order {
                0 => Strided::row_major(shape),
                1 => Strided::col_major(shape),
                _ => Strided::new(shape.iter().copied().zip(strides)),
            }
        },
    )
}

fn operands() -> impl Strategy<Value = (Strided, Strided)> {
    (prop::collection::vec(1..4usize, 0..=3), 1..3usize, 1..3usize, 1..3usize).prop_flat_map(
        |(batch, m, n, k)| (operand(batch.clone(), [m, k], k), operand(batch, [k, n], k)),
    )
}

/// The offset of every element, in C order.
fn every_offset(array: &Strided) -> Vec<isize> {
    array.axes().fold(vec![0], |firsts, (len, stride)| {
        firsts.iter().flat_map(|first| (0..len as isize).map(move |i| first + i * stride)).collect()
    })
}

/// The offsets in A, B and C of every term, from arrays that all have the same axes.
fn terms(arrays: [Strided; 3], firsts: [isize; 3]) -> impl Iterator<Item = [isize; 3]> {
    let all = arrays.map(|array| every_offset(&array));
    (0..all[0].len()).map(move |term| std::array::from_fn(|i| firsts[i] + all[i][term]))
}

/// `array` with an axis of length 1 that has `later` axes after it.
fn widened(array: &Strided, later: usize) -> Strided {
    let mut axes: Vec<_> = array.axes().collect();
    axes.insert(axes.len() - later, (1, 0));
    Strided::new(axes)
}

/// Stacks of matrices, each spread over the axes (batch…, m, k, n).
fn spread(a: &Strided, b: &Strided, c: &Strided) -> [Strided; 3] {
    let mut shape = c.shape().to_vec();
    shape.insert(shape.len() - 1, *a.shape().last().unwrap());
    [widened(a, 0), widened(b, 2), widened(c, 1)].map(|array| array.broadcast_to(&shape).unwrap())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_calls_make_every_term_once((a, b) in operands()) {
        let c = Strided::row_major(&output_shape(a.shape(), b.shape()).unwrap());
        let matmul = Matmul::new(&a, &b, &c).unwrap();
        let [la, lb, lc] = matmul.layouts().map(|it| {
            let inner = Strided::from(it);
            Strided::new([(it.outer_batch(), it.outer_stride())].into_iter().chain(inner.axes()))
        });
        let mut made: Vec<_> =
            matmul.offsets().flat_map(|firsts| terms(spread(&la, &lb, &lc), firsts)).collect();

        let a = if a.shape().len() == 1 { widened(&a, 1) } else { a };
        let b = if b.shape().len() == 1 { widened(&b, 0) } else { b };
        let c = Strided::row_major(&output_shape(a.shape(), b.shape()).unwrap());
        let mut wanted: Vec<_> = terms(spread(&a, &b, &c), [0; 3]).collect();
        made.sort();
        wanted.sort();
        prop_assert_eq!(made, wanted);
    }
}
