//! Cases for the paths that random shapes and layouts seldom reach.

use crossgemm_api::{DType, Element, Layout, MatRef, Matrix, Precision, Product};
use proptest::prelude::*;
use proptest::sample::select;

use crate::fenced::Placement;
use crate::{Case, DEVICES, Residual, cases, check_many};

/// Any case, with nothing but alpha and an activation applied to its product.
fn plain() -> impl Strategy<Value = Case> {
    cases().prop_map(|case| Case {
        scalars: (case.scalars.0, 0.0),
        bias: false,
        gated: false,
        residual: Residual::None,
        precision: Precision::Native,
        outer_batch: 1,
        ..case
    })
}

/// Where something is added to the product, C is not symmetric and must not be mirrored.
#[test]
fn a_matrix_times_its_own_transpose() {
    let shapes = prop_oneof![
        4 => (Just(1), 30..150usize, 10..140usize),
        1 => (2..4usize, 30..80usize, 30..100usize),
        1 => (Just(1), 32..60usize, 600..1500usize),
    ];
    let unscaled = |case: &Case| case.types[0].size() > 1 || case.types[2] == DType::I32;
    let any = prop_oneof![3 => plain(), 1 => cases()].prop_filter("scaled", unscaled);
    let grams = (any, shapes).prop_map(|(case, (batch, side, k))| Case {
        shape: [batch, side, side, k],
        outer_batch: 1,
        broadcast: [case.broadcast[0]; 2],
        gated: false,
        gram: true,
        ..case
    });
    check_many(grams, 100);
}

#[test]
fn a_matrix_with_a_step_times_a_few_vectors() {
    let rows = prop_oneof![3 => Just(1), 1 => 2..5usize];
    let forms = (any::<bool>(), any::<bool>(), select(&[2, 2, -1, -1, 3, -2]));
    let stepped = (cases(), (rows, 1..300usize, 1..400usize), forms).prop_map(
        |(mut case, (few, many, k), (is_b, by_columns, step))| {
            case.placements[usize::from(is_b)] = Placement::stepped(by_columns, step);
            let shape = if is_b { [1, few, many, k] } else { [1, many, few, k] };
            Case { shape, outer_batch: 1, ..case }
        },
    );
    check_many(stepped, 150);
}

#[test]
fn an_outer_product_too_large_for_a_cache() {
    let shapes = (290..330usize, 3700..4200usize);
    let outer = (plain(), shapes, any::<bool>()).prop_map(|(mut case, (m, n), adds)| {
        case.placements[..3].fill(Placement::stepped(false, 1));
        let scalars = if adds { (2.0, -3.0) } else { (1.0, 0.0) };
        Case {
            shape: [1, m, n, 1],
            types: [DType::F64; 4],
            scalars,
            relu: false,
            threads: 1,
            ..case
        }
    });
    check_many(outer, 6);
}

/// The epilogue cuts a single row, or column, into several.
#[test]
fn one_long_line_with_any_epilogue() {
    let lines = (cases(), 120..700usize, 1..70usize, any::<bool>());
    let lines = lines.prop_map(|(case, long, k, is_row)| Case {
        shape: if is_row { [1, 1, long, k] } else { [1, long, 1, k] },
        outer_batch: 1,
        ..case
    });
    check_many(lines, 200);
}

#[test]
fn long_products_with_short_sides() {
    let (long, short) = (|| 200..3000usize, || 1..9usize);
    let shapes = prop_oneof![
        (long(), short(), short()),
        (long(), 1..5usize, 1..5usize),
        (short(), long(), short()),
        (Just(1), Just(1), 100..120_000usize),
        (20..200usize, 20..300usize, 1..5usize),
        (16..40usize, prop_oneof![60..600usize, 4090..4120usize], Just(1)),
        (20..120usize, 17..200usize, 20..200usize),
        (60..260usize, 100..260usize, 32..100usize),
        (Just(1), 30..600usize, 5..400usize),
        (30..2000usize, Just(1), 5..200usize),
        (30..300usize, 1..5usize, 30..300usize),
    ];
    let dense = (plain(), shapes, select(&[DType::F32, DType::F64]), any::<[bool; 3]>()).prop_map(
        |(mut case, (m, n, k), dtype, [is_dense, b_by_columns, adds])| {
            if is_dense {
                case.placements[..3].fill(Placement::stepped(false, 1));
                case.placements[1] = Placement::stepped(b_by_columns, 1);
            }
            let scalars = (case.scalars.0, if adds { -3.0 } else { 0.0 });
            Case { shape: [1, m, n, k], types: [dtype; 4], scalars, ..case }
        },
    );
    check_many(dense, 400);
}

#[test]
fn a_vector_times_many_short_lines() {
    let many = prop_oneof![4 => 4..300usize, 2 => 300..2500usize, 1 => 60_000..70_000usize];
    let lines = (many, prop_oneof![2..10usize, 1..70usize], any::<[bool; 4]>());
    let any = prop_oneof![3 => plain(), 1 => cases()];
    let short = (any, lines, select(&[DType::F32, DType::F64])).prop_map(
        |(mut case, (many, short, [is_b, along_k, has_no_gaps, adds]), dtype)| {
            let short = if many > 2500 { short.min(6) } else { short };
            let [side, k] = if along_k { [many, short] } else { [short, many] };
            if has_no_gaps {
                case.placements[..3].fill(Placement::stepped(false, 1));
                case.placements[usize::from(is_b)] = Placement::stepped(is_b == along_k, 1);
            }
            let scalars = (case.scalars.0, f64::from(adds && !case.gated));
            let shape = if is_b { [1, 1, side, k] } else { [1, side, 1, k] };
            Case { shape, types: [dtype; 4], scalars, precision: Precision::Native, ..case }
        },
    );
    check_many(short, 400);
}

/// Short lines share a vector with their neighbours and with padding, where 0·∞ would make a NaN.
fn an_infinity_stays_in_its_column<T: Element + PartialEq>(convert: fn(f64) -> T) {
    let shapes = (2..10).flat_map(|short| [(67, short, true), (short, 101, false)]);
    for (n, k, by_columns) in shapes {
        let layout = if by_columns { Layout::col_major(k, n) } else { Layout::row_major(k, n) };
        let a = vec![convert(1.0); k];
        let a = MatRef::new(&a, Layout::row_major(1, k)).unwrap();
        for kernel in DEVICES[0].kernels().unwrap().iter().filter(|it| !it.contains('-')) {
            for place in 0..n * k {
                let mut b = vec![convert(1.0); n * k];
                b[place] = convert(f64::INFINITY);
                let mut wanted = vec![convert(k as f64); n];
                wanted[if by_columns { place / k } else { place % n }] = b[place];
                let (b, mut c) = (MatRef::new(&b, layout).unwrap(), Matrix::zeros(1, n).unwrap());
                DEVICES[0].execute(Product::new(a, b, &mut c).kernel(kernel)).unwrap();
                assert!(wanted == c.into_vec(), "{kernel}, {layout:?}, element {place}");
            }
        }
    }
}

#[test]
fn short_lines_keep_their_infinities_apart() {
    an_infinity_stays_in_its_column(|x| x as f32);
    an_infinity_stays_in_its_column(|x| x);
}

/// In the cramped device's caches these are large enough for an interleaved copy of A. They are also
/// large enough for bf16 in pairs.
#[test]
fn products_of_many_whole_tiles() {
    let types = select(&[DType::F32, DType::F64, DType::BF16, DType::BF16, DType::F16]);
    let large = (cases(), types, 64..200usize, 64..150usize, 64..600usize).prop_map(
        |(case, dtype, m, n, k)| Case {
            shape: [1, m, n, k],
            types: [dtype; 4],
            outer_batch: 1,
            precision: Precision::Native,
            ..case
        },
    );
    check_many(large, 40);
}
