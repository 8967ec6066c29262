//! A residual, gating and batch invariance.

use serde_json::json;

use crate::support::{Folder, array};

#[test]
fn the_residual_comes_after_the_activation() {
    let folder = Folder::with_operands();
    folder.save("bias.npy", "<f4", &[2], &[-59., -63.]);
    for descr in ["<f2", "<f4", "<f8", "|i1"] {
        folder.save("r.npy", descr, &[2, 1], &[-5., -100.]);
        let got = folder.product("a.npy b.npy --bias bias.npy --activation relu --residual r.npy");
        assert_eq!(got, array("<f4", &[2, 2], &[-5., -4., -20., -9.]), "{descr}");
    }
    folder.save("r.npy", "<f4", &[], &[-1e5]);
    let flags = "--dtype f16 --alpha 1000 --residual r.npy";
    assert_eq!(folder.product(&format!("a.npy b.npy {flags}")).values[1], -36000.);
}

#[test]
fn the_gate_is_the_first_half() {
    let folder = Folder::with_operands();
    folder.save("nk.npy", "<f4", &[2, 3], &[7., 9., 11., 8., 10., 12.]);
    folder.save("bias.npy", "<f4", &[2], &[-59., -63.]);
    for residual in ["<f4", "<f8"] {
        folder.save("r.npy", residual, &[1], &[0.5]);
        for b in ["b.npy", "nk.npy --transpose-b"] {
            let flags = "--gated --activation relu --bias bias.npy --residual r.npy";
            let got = folder.product(&format!("a.npy {b} {flags}"));
            assert_eq!(got, array("<f4", &[2, 1], &[0.5, 80. * 91. + 0.5]), "{b} {residual}");
        }
    }
    let flags = "--gated --activation gelu_tanh --alpha 0 --bias ones.npy";
    folder.save("ones.npy", "<f4", &[2], &[1., 2.]);
    let got = folder.product(&format!("a.npy b.npy {flags}")).values[0];
    assert!((got - 2. * 0.841_191_99).abs() < 1e-5, "{got}");
}

#[test]
fn what_cannot_be_gated_or_added() {
    let folder = Folder::with_operands();
    folder.save("v.npy", "<f4", &[3], &[1.; 3]);
    for (words, cause) in [
        ("b.npy a.npy --gated", "a.npy has 3"),
        ("a.npy v.npy --gated", "v.npy is a vector"),
        ("a.npy b.npy --gated --beta 1 --c v.npy", "--gated"),
        ("a.npy b.npy --gated --bias v.npy", "must be (2,)"),
        ("a.npy b.npy --gated --dtype i8", "--dtype f32"),
        ("a.npy b.npy --residual v.npy", "--residual v.npy does not fit"),
    ] {
        folder.refuses(words, &[cause]);
    }
}

#[test]
fn a_batch_invariant_row_has_the_same_bits_alone() {
    let folder = Folder::new();
    let values: Vec<_> = (0..70 * 901).map(|index| f64::from(index).sin()).collect();
    folder.save("x.npy", "<f4", &[70, 901], &values);
    folder.save("row.npy", "<f4", &[901], &values[69 * 901..]);
    let flags = "x.npy --transpose-b --backend cpu --batch-invariant";
    let row = folder.product(&format!("row.npy {flags} --threads 1"));
    assert_eq!(row.values, folder.product(&format!("x.npy {flags}")).values[69 * 70..]);
}

#[test]
fn bench_and_plan_take_an_epilogue() {
    let (folder, flags) = (Folder::new(), "--backend cpu --activation silu --gated --residual");
    for more in ["--dtype f16", "--dtype f64 --transfers"] {
        let report = folder.json(&format!("bench --shape 2x5x3x700:nk --seconds 0 {flags} {more}"));
        let result = &report["results"][0];
        let flops = result["gflops"].as_f64().unwrap() * result["seconds"].as_f64().unwrap() * 1e9;
        assert_eq!((flops.round(), &report["gated"]), (84_000., &json!(true)));
    }
    let plan = folder.ok(&format!("plan 5 3 700 {flags}"));
    assert!(plan.contains("f32 to f32, silu, gated, residual"), "{plan}");
}
