//! With `batch_invariant`, a row's bits do not depend on the other rows of its call.

use crossgemm_api::{Activation, Element, Layout, MatRef, Matrix, Precision, Product, bf16};

use crate::DEVICES;

const ROWS: usize = 260;

fn waves<T: Element>(rows: usize, cols: usize, near: fn(f64) -> T) -> Matrix<T> {
    let values = (0..rows * cols).map(|i| near((i as f64).sqrt().mul_add(1e3, 0.5).sin()));
    Matrix::from_vec(rows, cols, values.collect()).unwrap()
}

/// Each run of rows, on any threads, caches and layouts, equals that part of the whole product.
/// The output has the accumulator's type, so that no rounding hides a difference.
fn check<T: Element, C: Element + PartialEq>(near: fn(f64) -> T, [n, k]: [usize; 2], gated: bool) {
    let wide = if gated { 2 * n } else { n };
    let (a, b, bias) = (waves(ROWS, k, near), waves(k, wide, near), waves(1, wide, near));
    let stored = DEVICES[0].upload(b.t()).unwrap().download().unwrap();
    let run = |device: usize, b: MatRef<T>, rows: std::ops::Range<usize>, threads: usize| {
        let mut c = Matrix::<C>::zeros(rows.len(), n).unwrap();
        let mut product = Product::new(a.view().slice_rows(rows).unwrap(), b, &mut c);
        if gated {
            product = product.gated().alpha(0.3).bias(&bias).activation(Activation::Silu);
        }
        DEVICES[device].execute(product.batch_invariant(true).threads(threads)).unwrap();
        c.into_vec()
    };
    let whole = run(0, b.view(), 0..ROWS, 1);
    for device in 0..2 {
        let packed = DEVICES[device].pack(&b).unwrap();
        for (form, b) in [b.view(), stored.t(), (&packed).into()].into_iter().enumerate() {
            for m in [1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 25, 33, 49, 257] {
                let (top, threads) = (m % 4, 1 + (m + form) % 5);
                let same = run(device, b, top..top + m, threads) == whole[top * n..][..m * n];
                assert!(same, "{} {m}×{n}×{k}, form {form}, gated: {gated}", T::DTYPE);
            }
        }
    }
}

#[test]
fn a_row_has_the_same_bits_in_any_batch() {
    for (index, shape) in
        [[1, 40], [3, 6000], [20, 64], [70, 600], [300, 200]].into_iter().enumerate()
    {
        for gated in [false, true] {
            check::<f32, f32>(|x| x as f32, shape, gated);
        }
        check::<f64, f64>(|x| x, shape, index % 2 == 0);
        check::<bf16, f32>(bf16::from_f64, shape, index % 2 == 1);
    }
}

#[test]
fn a_scaled_row_has_the_same_bits_in_any_batch() {
    let [n, k] = [70, 700];
    let (a, b) = (waves(ROWS, k, |x| (x * 127.0) as i8), waves(n, k, |x| (x * 127.0) as i8));
    let (of_a, of_b) = (waves(ROWS, 6, |x| x as f32), waves(6, n, |x| x as f32));
    let run = |b: MatRef<i8>, rows: std::ops::Range<usize>, device: usize| {
        let mut c = Matrix::<f32>::zeros(rows.len(), n).unwrap();
        let product = Product::new(a.view().slice_rows(rows.clone()).unwrap(), b, &mut c);
        let product = product.a_scale(of_a.view().slice_rows(rows).unwrap()).b_scale(&of_b);
        DEVICES[device].execute(product.batch_invariant(true).threads(1 + 2 * device)).unwrap();
        c.into_vec()
    };
    let (whole, packed) = (run(b.t(), 0..ROWS, 0), DEVICES[1].pack(b.t()).unwrap());
    for m in [1, 2, 5, 17, 49] {
        for b in [b.t(), (&packed).into()] {
            assert!(run(b, 3..3 + m, 1) == whole[3 * n..][..m * n], "{m} rows");
        }
    }
}

#[test]
fn mirroring_a_product_with_a_transpose_changes_no_bit() {
    let a = waves(150, 700, |x| x as f32);
    let copy = a.clone();
    for (precision, threads) in
        [(Precision::Native, 1), (Precision::Native, 3), (Precision::Reproducible, 2)]
    {
        let [mirrored, whole] = [&a, &copy].map(|b| {
            let mut c = Matrix::<f32>::zeros(150, 150).unwrap();
            let product = Product::new(&a, b.t(), &mut c).alpha(0.3).precision(precision);
            DEVICES[0].execute(product.batch_invariant(true).threads(threads)).unwrap();
            c.into_vec()
        });
        assert!(mirrored == whole, "{precision}, {threads} threads");
    }
}

/// One row reads B in aligned vectors, so its terms reach other lanes when B moves.
fn moving_the_operands_changes_no_bit<T: Element + PartialEq>(convert: fn(f64) -> T) {
    let sides = [(1, 4003), (1, 131), (150, 333), (333, 150), (301, 5), (5, 301)];
    for ((n, k), by_columns) in sides.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let (a, b) = (waves(1, k, convert), waves(n, k, convert));
        let layout = if by_columns { Layout::row_major(n, k).t() } else { Layout::row_major(k, n) };
        for kernel in DEVICES[0].kernels().unwrap().iter().filter(|it| !it.contains('-')) {
            let moved = |shift: usize| {
                let padded = |it: &Matrix<T>, by| [&vec![convert(9.0); by], it.as_slice()].concat();
                let (skips, mut c) = ([shift * 3 % 7, shift], Matrix::<T>::zeros(1, n).unwrap());
                let (a, b) = (padded(&a, skips[0]), padded(&b, skips[1]));
                let a = MatRef::new(&a[skips[0]..], Layout::row_major(1, k)).unwrap();
                let b = MatRef::new(&b[skips[1]..], layout).unwrap();
                DEVICES[0].execute(Product::new(a, b, &mut c).kernel(kernel)).unwrap();
                c.into_vec()
            };
            let first = moved(0);
            assert!((1..20).all(|shift| moved(shift) == first), "{kernel}, 1×{n}×{k}, {layout:?}");
        }
    }
}

#[test]
fn a_product_has_the_same_bits_at_any_address() {
    moving_the_operands_changes_no_bit(|x| x as f32);
    moving_the_operands_changes_no_bit(|x| x);
}
