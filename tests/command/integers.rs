//! Integer arrays are multiplied exactly, or refused.

use serde_json::json;

use crate::support::{A, AB, B, Folder, array, dict, npy_header};

/// Saves values that f64 would round.
fn save_i64(folder: &Folder, name: &str, shape: &[usize], values: &[i64]) {
    let elements = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    folder.write(name, [npy_header(1, &dict("<i8", shape)), elements].concat());
}

#[test]
fn the_result_has_numpys_type() {
    let folder = Folder::new();
    for [a, b, c] in [["<i8", "<i8", "<i8"], [">i4", "|u1", "<i4"], ["<u4", "<i2", "<i8"]] {
        folder.save("a.npy", a, &[2, 3], &A);
        folder.save("b.npy", b, &[3, 2], &B);
        assert_eq!(folder.product("a.npy b.npy"), array(c, &[2, 2], &AB), "{a} by {b}");
    }
    let halved = array("<f8", &[2, 2], &AB.map(|it| it / 2.));
    assert_eq!(folder.product("a.npy b.npy --alpha 0.5"), halved);
}

#[test]
fn sums_that_f64_would_round_are_exact() {
    let folder = Folder::new();
    save_i64(&folder, "a.npy", &[2, 2], &[i64::MAX, i64::MAX - 1, (1 << 40) + 1, 1 << 40]);
    save_i64(&folder, "b.npy", &[2], &[(1 << 60) + 1, -(1 << 60) - 1]);
    assert_eq!(
        folder.json("run a.npy b.npy")["values"],
        json!([(1i64 << 60) + 1, (1i64 << 60) + 1])
    );
}

#[test]
fn a_result_that_does_not_fit_is_refused_with_its_place() {
    let folder = Folder::new();
    folder.save("a.npy", "|u1", &[2, 1], &[1., 200.]);
    let words = "a.npy a.npy --transpose-b";
    folder.refuses(words, &["at (1, 1) is 40000", "not fit u8", "--out-dtype i64"]);
    assert_eq!(folder.product(&format!("{words} --out-dtype i64")).values, [1., 200., 200., 4e4]);

    save_i64(&folder, "large.npy", &[1], &[1 << 40]);
    folder.refuses("large.npy large.npy", &["1208925819614629174706176", "--dtype f64"]);
    assert_eq!(folder.product("large.npy large.npy --dtype f64").values, [2f64.powi(80)]);
}

#[test]
fn i8_takes_an_epilogue_and_any_k_but_never_wraps() {
    let folder = Folder::new();
    folder.save("x.npy", "|i1", &[1, 1], &[-128.]);
    folder.save("most.npy", "<i4", &[1], &[i32::MAX.into()]);
    let product = folder.product("x.npy x.npy --alpha -2 --bias most.npy");
    assert_eq!(product, array("<i4", &[1, 1], &[f64::from(i32::MAX - 32768)]));
    folder.refuses("x.npy x.npy --beta 1 --c most.npy", &["does not fit i32"]);

    folder.save("long.npy", "|i1", &[1 << 17], &vec![-128.; 1 << 17]);
    folder.refuses("long.npy long.npy", &["is 2147483648", "--out-dtype i64"]);
}
