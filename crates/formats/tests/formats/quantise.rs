//! Quantising a dense weight.

use crossgemm_api::Result;
use crossgemm_formats::Weight;
use proptest::prelude::*;
use proptest::sample::select;

use crate::{assert_refused, seeded};

fn rounded(values: &[f32], shape: &[usize], format: &str) -> Result<Vec<f32>> {
    Ok(Weight::dense(values, shape)?.quantise(format)?.decode()?.into_vec())
}

#[test]
fn the_values_of_a_format_are_kept() {
    for (format, row) in [
        ("int4", [-3., 12., 0., 1., 5.]),
        ("int8", [-127., 100., 0., 1., 5.]),
        ("fp8", [-448., 0.015625, 0., 1.125, 5.]),
        ("fp8-block", [-448., 0.015625, 0., 1.125, 5.]),
        ("mxfp4", [-6., 0.5, 0., 1.5, 3.]),
    ] {
        assert_eq!(rounded(&row, &[1, 5], format).unwrap(), row, "{format}");
        assert_eq!(rounded(&[0.0; 5], &[1, 5], format).unwrap(), [0.0; 5], "{format}");
    }
}

#[test]
fn what_cannot_be_quantised_is_refused() {
    assert_refused(rounded(&[1., f32::NAN], &[2, 1], "int4"), "row 1");
    assert_refused(rounded(&[f32::NEG_INFINITY], &[1, 1], "fp8"), "not finite");
    assert_refused(rounded(&[1.], &[1, 1], "int3"), "use one of int4");
    assert_refused(rounded(&[1.], &[1, 2], "int4"), "shape (1, 2)");
    assert_refused(rounded(&[], &[0, 2], "int4"), "not empty");
}

/// Each format, and the greatest error as a part of the greatest magnitude.
const BOUNDS: &[(&str, f32)] = &[
    ("int4", 1.01 / 15.0),
    ("int8", 1.01 / 254.0),
    ("fp8", 1.01 / 28.0),
    ("fp8-block", 1.01 / 28.0),
    ("mxfp4", 0.25),
];

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn the_error_is_within_half_a_step(
        (format, bound) in select(BOUNDS),
        (k, values) in (1..300usize).prop_flat_map(|k| (Just(k), prop::collection::vec(-1f32..1.0, 3 * k))),
        exponent in -60..60,
    ) {
        let values = Vec::from_iter(values.iter().map(|it| it * 2f32.powi(exponent)));
        let largest = values.iter().fold(0.0, |most, it| it.abs().max(most));
        for (got, value) in rounded(&values, &[3, k], format).unwrap().iter().zip(&values) {
            prop_assert!((got - value).abs() <= bound * largest, "{value} became {got}");
        }
    }
}
