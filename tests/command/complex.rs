//! Complex files, scalars and conjugation.

use serde_json::json;

use crate::support::{Folder, dict, encode, npy_header};

/// Saves complex numbers, given as their parts in turn.
fn save(folder: &Folder, name: &str, descr: &str, shape: &[usize], parts: &[f64]) {
    let real = descr.replace("c8", "f4").replace("c16", "f8");
    folder.write(name, [npy_header(1, &dict(descr, shape)), encode(&real, parts)].concat());
}

/// With `z.npy`, which holds (1+2j, 3-1j).
fn folder() -> Folder {
    let folder = Folder::with_operands();
    save(&folder, "z.npy", "<c8", &[2], &[1., 2., 3., -1.]);
    folder
}

#[test]
fn conjugation_and_scalars() {
    let folder = folder();
    save(&folder, "w.npy", ">c16", &[2], &[0., 1., 2., 0.]);
    save(&folder, "c.npy", "<c8", &[], &[1., 1.]);
    for (words, dtype, parts) in [
        ("z.npy z.npy", "c64", [5., -2.]),
        ("z.npy z.npy --conj-a", "c64", [15., 0.]),
        ("z.npy w.npy --conj-b", "c128", [8., -3.]),
        ("z.npy w.npy --dtype complex64", "c64", [4., -1.]),
        ("z.npy z.npy --alpha -1j --beta (2+1j) --c c.npy", "c64", [-1., -2.]),
    ] {
        let result = folder.json(&format!("run {words}"));
        assert_eq!(
            [&result["out_dtype"], &result["values"]],
            [&json!(dtype), &json!(parts)],
            "{words}"
        );
    }
}

#[test]
fn real_operands_are_promoted() {
    let folder = folder();
    assert_eq!(folder.ok("run z.npy a.npy"), "  13.0-2.0j  17.0-1.0j  21.0+0.0j\n");
    assert_eq!(folder.json("run a.npy b.npy --alpha 1j")["values"][1][0], json!([0., 139.]));
    let with_bias = folder.json("run a.npy b.npy --bias z.npy");
    assert_eq!(with_bias["values"][0], json!([[59., 2.], [67., -1.]]));
}

#[test]
fn no_imaginary_part_is_dropped() {
    let folder = folder();
    folder.refuses("z.npy z.npy --dtype f32", &["z.npy is complex", "not f32"]);
    folder.refuses("a.npy b.npy --alpha 1j --out-dtype f64", &["is complex", "not f64"]);
    folder.refuses("z.npy z.npy --activation relu", &["--activation"]);
    folder.refuses("z.npy z.npy --alpha 1+2k", &["0.5+2j"]);
}
