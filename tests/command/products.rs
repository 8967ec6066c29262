//! Shapes, types and options.

use crate::support::{A, AB, B, Folder, array, decode};

#[test]
fn the_shipped_example_multiplies() {
    let folder = Folder::new();
    let data = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/data");
    std::os::unix::fs::symlink(data, folder.path("data")).unwrap();
    let shown = folder.ok("run data/a.npy data/b.npy -o c.npy");
    assert!(shown.starts_with("c.npy: (2, 2) f32 from cpu:0"), "{shown}");
    assert!(shown.ends_with("   58.0   64.0\n  139.0  154.0\n"), "{shown}");
    assert_eq!(folder.load("c.npy"), array("<f4", &[2, 2], &AB));
}

#[test]
fn vectors_lose_their_axis() {
    let folder = Folder::with_operands();
    folder.save("v.npy", "<f4", &[3], &[1., 0., -1.]);
    assert_eq!(folder.product("a.npy v.npy"), array("<f4", &[2], &[-2., -2.]));
    assert_eq!(folder.product("v.npy b.npy"), array("<f4", &[2], &[-4., -4.]));
    assert_eq!(folder.product("v.npy v.npy --transpose-b"), array("<f4", &[], &[2.]));
}

#[test]
fn batches_broadcast() {
    let folder = Folder::new();
    folder.save("x.npy", "<f4", &[2, 1, 1, 2], &[1., 2., 3., 4.]);
    folder.save("y.npy", "<f4", &[3, 2, 1], &[1., 0., 0., 1., 10., 1.]);
    let product = folder.product("x.npy y.npy");
    assert_eq!(product, array("<f4", &[2, 3, 1, 1], &[1., 2., 12., 3., 4., 34.]));
}

#[test]
fn empty_arrays_multiply() {
    let folder = Folder::with_operands();
    folder.save("none.npy", "<f4", &[0, 3], &[]);
    folder.save("flat.npy", "<f8", &[2, 0], &[]);
    assert_eq!(folder.product("none.npy b.npy"), array("<f4", &[0, 2], &[]));
    assert_eq!(folder.product("flat.npy none.npy"), array("<f8", &[2, 3], &[0.; 6]));
    folder.save("no-items.npy", "<f4", &[0, 4, 3], &[]);
    assert_eq!(folder.product("no-items.npy b.npy"), array("<f4", &[0, 4, 2], &[]));
    let scaled = folder.product("flat.npy none.npy --beta 2 --c a.npy");
    assert_eq!(scaled.values, A.map(|x| 2. * x));
}

#[test]
fn operands_are_transposed() {
    let both = Folder::with_operands().product("b.npy a.npy --transpose-a --transpose-b");
    assert_eq!(both.values, [58., 139., 64., 154.]);
}

#[test]
fn c_is_scaled_and_broadcast() {
    let folder = Folder::with_operands();
    folder.save("column.npy", "<f2", &[2, 1], &[100., 200.]);
    folder.save("nan.npy", "<f4", &[], &[f64::NAN]);
    let sum = folder.product("a.npy b.npy --alpha -1e0 --beta 2 --c column.npy");
    assert_eq!(sum, array("<f4", &[2, 2], &[142., 136., 261., 246.]));
    assert_eq!(folder.product("a.npy b.npy --beta 0 --c nan.npy").values, AB);
}

#[test]
fn c_is_broadcast_along_some_of_the_batch_axes() {
    let folder = Folder::new();
    folder.save("x.npy", "<f4", &[2, 3, 1, 1], &A);
    folder.save("inner.npy", "<f4", &[3, 1, 1], &[10., 20., 30.]);
    folder.save("outer.npy", "<f4", &[2, 1, 1, 1], &[10., 20.]);
    let sum = |c: &str| folder.product(&format!("x.npy x.npy --beta 1 --c {c}.npy")).values;
    assert_eq!(sum("inner"), [11., 24., 39., 26., 45., 66.]);
    assert_eq!(sum("outer"), [11., 14., 19., 36., 45., 56.]);
}

#[test]
fn a_wider_c_widens_the_result() {
    let folder = Folder::with_operands();
    folder.save("c.npy", "<f8", &[], &[1e-12]);
    let wide = folder.product("a.npy b.npy --beta 1 --c c.npy");
    assert_eq!(wide, array("<f8", &[2, 2], &AB.map(|x| x + 1e-12)));
    assert_eq!(folder.product("a.npy b.npy --beta 1 --c c.npy --out-dtype f32").descr, "<f4");
}

#[test]
fn types_are_promoted_as_in_numpy() {
    let folder = Folder::new();
    for [a, b, c] in [
        ["<f2", "<f2", "<f2"],
        ["<f2", "<f4", "<f4"],
        ["<f8", "<f4", "<f8"],
        ["|i1", "<f2", "<f2"],
        ["<u2", "<f2", "<f4"],
        ["<f4", "<i8", "<f8"],
        ["|i1", "|i1", "<i4"],
    ] {
        folder.save("a.npy", a, &[2, 3], &A);
        folder.save("b.npy", b, &[3, 2], &B);
        assert_eq!(folder.product("a.npy b.npy"), array(c, &[2, 2], &AB), "{a} by {b}");
    }
}

#[test]
fn the_flag_that_a_refusal_names_settles_it() {
    let folder = Folder::with_operands();
    folder.save("whole.npy", "<i8", &[1], &[-128.]);
    assert_eq!(folder.product("whole.npy whole.npy --dtype float64"), array("<f8", &[], &[16384.]));
    assert_eq!(folder.product("whole.npy whole.npy --dtype i8"), array("<i4", &[], &[16384.]));

    folder.save("v2.npy", "<V2", &[2, 3], &A);
    folder.refuses("v2.npy b.npy", &["v2.npy holds untyped", "--dtype bf16"]);
    folder.refuses("v2.npy b.npy --dtype f16", &["--dtype bf16"]);
    assert_eq!(folder.product("v2.npy b.npy --dtype bf16"), array("<V2", &[2, 2], &AB));

    folder.refuses("a.npy b.npy --out-dtype f64", &["--dtype f64"]);
    assert_eq!(folder.product("a.npy b.npy --out-dtype f64 --dtype f64").descr, "<f8");
}

#[test]
fn sixteen_bit_inputs_can_give_f32() {
    let folder = Folder::new();
    folder.save("x.npy", "<f2", &[2], &[256., 1.]);
    assert_eq!(folder.product("x.npy x.npy").values, [f64::INFINITY]);
    assert_eq!(folder.product("x.npy x.npy --out-dtype f32"), array("<f4", &[], &[65537.]));
}

#[test]
fn the_bias_comes_before_the_activation() {
    let folder = Folder::with_operands();
    folder.save("bias.npy", "<f8", &[2], &[-59., -63.]);
    assert_eq!(folder.product("a.npy b.npy --bias bias.npy").values, [-1., 1., 80., 91.]);
    for (name, at_one) in [("relu", 1.0), ("gelu", 0.841_344_746), ("silu", 0.731_058_579)] {
        let got = folder.product(&format!("a.npy b.npy --bias bias.npy --activation {name}"));
        let wanted = [at_one - 1., at_one, 80., 91.];
        assert!(got.values.iter().zip(wanted).all(|(x, y)| (x - y).abs() < 1e-5), "{name} {got:?}");
    }
}

#[test]
fn the_summary_names_the_device_kernel_and_precision() {
    let folder = Folder::with_operands();
    let summary =
        folder.json("run a.npy b.npy -o c.npy --backend cpu --kernel portable --precision tf32");
    let fields = ["device", "kernel", "precision", "out_dtype"].map(|name| summary[name].clone());
    assert_eq!(fields, ["cpu:0", "portable", "tf32", "f32"]);
    assert_eq!(folder.load("c.npy").values, AB);
}

#[test]
fn reproducible_bits_depend_on_no_kernel_or_row_position() {
    let folder = Folder::new();
    let values: Vec<_> = (0..9 * 301).map(|index| f64::from(index).sin()).collect();
    folder.save("x.npy", "<f4", &[9, 301], &values);
    folder.save("row.npy", "<f4", &[301], &values[8 * 301..]);
    let flags = "x.npy --transpose-b --backend cpu --precision reproducible";
    let whole = folder.product(&format!("x.npy {flags}"));
    let row = folder.product(&format!("row.npy {flags} --kernel portable --threads 1"));
    assert_eq!(row.values, whole.values[8 * 9..]);
    let square: f64 = values[8 * 301..].iter().map(|x| x * x).sum();
    assert!((row.values[8] - square).abs() < 1e-4, "{row:?}");
    folder.refuses(&format!("x.npy {flags} --activation gelu"), &["gelu"]);
}

#[test]
fn what_is_added_is_not_narrowed_first() {
    let folder = Folder::new();
    for (inputs, addend, value, flags, wanted) in [
        ("<f2", "<f4", 1e5, "--out-dtype f16 --beta 0.001 --c", 101.),
        ("<f2", "<i4", 1e5, "--dtype f16 --beta 0.001 --c", 101.),
        ("<f2", "<f4", 1e5, "--dtype f16 --precision reproducible --beta 0.001 --c", 101.),
        ("<f2", "<f4", 2049., "--out-dtype f16 --alpha -2048 --beta 1 --c", 1.),
        ("<f2", "<f4", 1e-10, "--out-dtype f16 --beta 1e10 --c", 2.),
        ("<f4", "<f2", 257., "--dtype bf16 --alpha -256 --beta 1 --c", 1.),
        ("<f4", "<f8", 1e40, "--out-dtype f32 --beta 1e-38 --c", 101.),
        ("<f4", "<f8", 1e40, "--out-dtype f32 --activation relu --beta -1e-38 --c", 0.),
        ("<f2", "<f4", 1e5, "--alpha -99999 --bias", 1.),
        ("<f4", "<i4", 16777217., "--alpha -16777216 --bias", 1.),
        ("<f4", "<f8", 16777217., "--alpha -16777216 --activation gelu --bias", 0.841_344_746),
        ("<f4", "<f8", 16777217., "--alpha -16777216 --activation silu --bias", 0.731_058_579),
    ] {
        folder.save("one.npy", inputs, &[1, 1], &[1.]);
        folder.save("x.npy", addend, &[1], &[value]);
        let got = folder.product(&format!("one.npy one.npy {flags} x.npy")).values[0];
        assert!((got - wanted).abs() < 1e-7, "{flags} {value}: {got}");
    }
    folder.save("int.npy", "<i4", &[1, 1], &[70000.]);
    folder.save("half.npy", "<f2", &[1, 1], &[0.5]);
    assert_eq!(folder.product("int.npy half.npy").values, [35000.]);
}

#[test]
fn a_wide_c_reaches_every_panel() {
    let (folder, side) = (Folder::new(), 1600);
    let ramp = |step: f64| Vec::from_iter((0..side).map(|index| (index % 31) as f64 * step));
    folder.save("a.npy", "<f2", &[side, 1], &ramp(1.));
    folder.save("b.npy", "<f2", &[1, side], &ramp(1.));
    folder.save("c.npy", "<f4", &[side, 1], &ramp(1e5));
    folder.save("bias.npy", "<f4", &[side], &ramp(3.));
    folder.ok("run a.npy b.npy --dtype f16 --beta 2e-5 --c c.npy --bias bias.npy -o out.npy");
    let (bytes, ramp) = (folder.read("out.npy"), ramp(1.));
    for (row, x) in bytes[128..].chunks(2 * side).zip(&ramp).step_by(7) {
        assert!(decode("<f2", row).into_iter().eq(ramp.iter().map(|y| x * y + 2. * x + 3. * y)));
    }
}
