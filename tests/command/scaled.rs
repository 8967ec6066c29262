//! FP8 operands, and the scales of 8-bit ones.

use std::os::unix::fs::FileExt;

use crate::support::{Folder, array, encode, safetensors};

/// 1, 2, −1 and 0.5 in each kind of FP8.
const E4M3: [u8; 4] = [0x38, 0x40, 0xb8, 0x30];
const E5M2: [u8; 4] = [0x3c, 0x40, 0xbc, 0x38];

/// `a` and `b` of those values, 2×2 and with one kind each, and scales for rows and columns.
fn with_fp8() -> Folder {
    let folder = Folder::new();
    let tensors = [
        ("a", "F8_E4M3", &[2, 2][..], E4M3.into()),
        ("b", "F8_E5M2", &[2, 2], E5M2.into()),
        ("w", "F8_E4M3", &[2, 2], E4M3.into()),
        ("w_scale", "F32", &[2, 1], encode("<f4", &[2., 4.])),
    ];
    folder.write("m", safetensors(&tensors, 0));
    folder.save("one.npy", "<f8", &[], &[3.]);
    folder.save("two.npy", "<f4", &[2], &[1., 10.]);
    folder.save("eye.npy", "<f2", &[2, 2], &[1., 0., 0., 1.]);
    folder.save("codes.npy", "|i1", &[2, 2], &[1., 2., 3., 4.]);
    folder
}

#[test]
fn fp8_multiplies_as_it_is_or_is_promoted() {
    let (folder, square) = (with_fp8(), [-1., 3., -1.5, -1.75]);
    assert_eq!(folder.product("m:a m:b"), array("<f4", &[2, 2], &square));
    assert_eq!(folder.product("m:b m:a --out-dtype f16"), array("<f2", &[2, 2], &square));
    assert_eq!(folder.product("m:a m:b --dtype f64"), array("<f8", &[2, 2], &square));
    assert_eq!(folder.product("m:a eye.npy"), array("<f2", &[2, 2], &[1., 2., -1., 0.5]));
    assert_eq!(folder.product("eye.npy eye.npy --residual m:b").values, [2., 2., -1., 1.5]);
}

#[test]
fn scales_apply_to_all_to_rows_or_to_columns() {
    let folder = with_fp8();
    for (words, values) in [
        ("m:a m:b --a-scale one.npy", [-3., 9., -4.5, -5.25]),
        ("m:a m:b --a-scale two.npy --b-scale two.npy", [-1., 30., -15., -175.]),
        ("m:w m:b --a-scale m:w_scale", [-2., 6., -6., -7.]),
        ("m:a m:w --transpose-b --b-scale m:w_scale", [10., 0., 0., 5.]),
        ("codes.npy codes.npy --b-scale two.npy --bias two.npy", [8., 110., 16., 230.]),
    ] {
        assert_eq!(folder.product(words), array("<f4", &[2, 2], &values), "{words}");
    }
}

#[test]
fn block_scales_follow_the_panels() {
    // An f64 residual takes enough scratch memory for the output to be cut into panels.
    let (folder, [m, n, k]) = (Folder::new(), [1500, 1500, 130]);
    let counting = |count: usize| Vec::from_iter((0..count).map(|at| (at % 31) as f64));
    let (of_a, of_b) = (counting(m * 2), counting(usize::div_ceil(2 * n, 128) * 2));
    folder.save("a.npy", "|i1", &[m, k], &vec![1.; m * k]);
    folder.save("w.npy", "|i1", &[2 * n, k], &vec![1.; 2 * n * k]);
    folder.save("sa.npy", "<f4", &[m, 2], &of_a);
    folder.save("sw.npy", "<f4", &[of_b.len() / 2, 2], &of_b);
    folder.save("zero.npy", "<f8", &[], &[0.]);
    let sum = |row: usize, col: usize| {
        let (of_a, of_b) = (&of_a[row * 2..], &of_b[col / 128 * 2..]);
        128. * of_a[0] * of_b[0] + 2. * of_a[1] * of_b[1]
    };
    let words = "a.npy w.npy --transpose-b --a-scale sa.npy --b-scale sw.npy --residual zero.npy";
    // Only sampled, and never widened whole: other tests measure memory from this process's peak.
    for (flag, cols) in [("", 2 * n), ("--gated", n)] {
        folder.ok(&format!("run {words} {flag} -o out.npy"));
        let file = std::fs::File::open(folder.path("out.npy")).unwrap();
        let start = file.metadata().unwrap().len() - (m * cols * 4) as u64;
        for at in (0..m * cols).step_by(997) {
            let (row, col, mut bytes) = (at / cols, at % cols, [0; 4]);
            file.read_exact_at(&mut bytes, start + 4 * at as u64).unwrap();
            let up = if cols == n { sum(row, n + col) } else { 1. };
            assert_eq!(
                f32::from_le_bytes(bytes),
                (sum(row, col) * up) as f32,
                "{flag} {row} {col}"
            );
        }
    }
}

#[test]
fn errors_name_the_cause() {
    let folder = with_fp8();
    folder.save("three.npy", "<f4", &[3], &[1.; 3]);
    folder.save("batch.npy", "|i1", &[2, 2, 2], &[1.; 8]);
    for (words, cause) in [
        ("m:w m:b", "`w_scale`"),
        ("m:a m:b --a-scale three.npy", "1 or 2 along m"),
        ("m:a m:b --b-scale eye.npy", "along k"),
        ("m:a m:b --b-scale batch.npy", "two axes"),
        ("batch.npy codes.npy --a-scale two.npy", "one number"),
        ("eye.npy m:b --b-scale one.npy", "both i8 or both FP8"),
        ("m:a m:b --b-scale one.npy --dtype f32", "--dtype"),
        ("m:a codes.npy", "f8e4m3"),
        ("m:a m:b --out-dtype f64", "f16, bf16 or f32"),
        ("eye.npy eye.npy --out-dtype f8e4m3", "input type"),
        ("eye.npy eye.npy --dtype f8e4m3", "to FP8"),
    ] {
        folder.refuses(words, &[cause]);
    }
}
