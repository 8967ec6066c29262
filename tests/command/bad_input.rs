//! Each bad input gets an error that names the cause, and changes nothing.

use crate::support::{A, Folder, dict, encode, npy_header, safetensors};

#[test]
fn shapes_that_do_not_fit() {
    let folder = Folder::with_operands();
    folder.save("scalar.npy", "<f4", &[], &[1.]);
    folder.save("two.npy", "<f4", &[2, 1, 1], &[1.; 2]);
    folder.save("three.npy", "<f4", &[3, 1, 1], &[1.; 3]);
    folder.refuses("a.npy a.npy", &["(2, 3) by (2, 3)", "3 columns", "fit with --transpose-b"]);
    folder.refuses("a.npy b.npy --transpose-b", &["fit without --transpose-b"]);
    folder.refuses("a.npy scalar.npy", &["B is a scalar"]);
    folder.refuses("two.npy three.npy", &["batches of 2 and 3"]);
    folder.refuses("a.npy b.npy --beta 1 --c a.npy", &["--c a.npy", "(2, 3)", "(2, 2)"]);
    folder.refuses("a.npy b.npy --bias two.npy", &["--bias two.npy", "must be (2,)"]);
}

#[test]
fn flags_that_do_not_fit() {
    let folder = Folder::with_operands();
    for (flags, cause) in [
        ("--beta 2", "--c"),
        ("--c a.npy", "--beta"),
        ("--dtype f8", "f16, bf16, f32, f64"),
        ("--dtype i32", "output type"),
        ("--out-dtype i32", "i8 by i8"),
        ("--precision fast", "reproducible"),
        ("--activation tanh", "gelu"),
        ("--backend tpu", "no back end `tpu`"),
        ("--backend cpu:7", "there is no cpu:7"),
        ("--backend cpu --kernel best", "no kernel `best`"),
        ("--dtype i8 --alpha 2", "--dtype f32"),
        ("--dtype i8 --activation relu", "--dtype f32"),
    ] {
        folder.refuses(&format!("a.npy b.npy {flags}"), &[cause]);
    }
    folder.save("half.npy", "<f4", &[1], &[0.5]);
    folder.refuses("half.npy half.npy --dtype i8", &["half.npy holds 0.5"]);
}

#[test]
fn a_missing_tensor_lists_those_present() {
    let folder = Folder::with_operands();
    let tensor = |name| (name, "F32", &[2, 3][..], encode("<f4", &A));
    folder.write("m.safetensors", safetensors(&[tensor("up"), tensor("down")], 0));
    folder.refuses("m.safetensors:gate b.npy", &["no tensor `gate`", "up  F32 (2, 3)", "down"]);
    folder.refuses("m.safetensors b.npy", &["holds 2 tensors", "up", "down"]);
    folder.refuses("a.npy:up b.npy", &["leave out `:up`"]);
}

#[test]
fn files_that_are_missing_or_foreign() {
    let folder = Folder::with_operands();
    folder.refuses("absent.npy b.npy", &["absent.npy", "No such file"]);
    folder.refuses(". b.npy", &["is a folder"]);
    folder.refuses("/dev/null b.npy", &["not a regular file"]);
    for (content, cause) in [
        (&b""[..], "is empty"),
        (b"1,2,3\n4,5,6\n", "is not a .npy, .npz, safetensors or GGUF"),
        (b"{\"data\":{\"a\": 1}}", "is not a .npy, .npz, safetensors or GGUF"),
        (b"PK\x03\x04 and so on", "damaged or truncated zip archive"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\x93NUMPY\x04\0\0\0\0\0", "version 4.0"),
        (b"\x02\0\0\0\0\0\0\0{]", "damaged safetensors header"),
    ] {
        folder.write("x.npy", content);
        folder.refuses("x.npy b.npy", &["x.npy", cause]);
    }
}

#[test]
fn files_cut_short_anywhere() {
    let folder = Folder::with_operands();
    let tensors = safetensors(&[("w", "F32", &[2, 3], encode("<f4", &A))], 0);
    for whole in [folder.read("a.npy"), tensors] {
        for len in [9, 10, 40, whole.len() - 24, whole.len() - 1] {
            folder.write("cut", &whole[..len]);
            folder.refuses("cut b.npy", &["cut is truncated"]);
        }
    }
}

#[test]
fn headers_that_claim_too_much_or_make_no_sense() {
    let folder = Folder::with_operands();
    for (text, cause) in [
        (dict("<f4", &[1 << 20, 1 << 20]), "claims 4.0 TiB"),
        (dict("<f4", &[1 << 40, 1 << 40]), "too large for any file"),
        (dict("<f4", &[2, 3]).replace('2', "-2"), "damaged"),
        (dict("<f4", &[2, 3]).replace("shape", "size"), "missing key 'shape'"),
        ("(".repeat(3), "damaged"),
        (dict("<c32", &[1]), "`<c32`"),
        (dict("|O", &[1]), "pickled objects"),
        (dict("<U3", &[1]), "`<U3`"),
        (dict("<f4", &[1]).replace("'<f4'", "[('x', '<f4')]"), "structured"),
    ] {
        folder.write("x.npy", [npy_header(2, &text), vec![0; 64]].concat());
        folder.refuses("x.npy b.npy", &["x.npy", cause]);
    }
    folder.write("x.npy", b"\x93NUMPY\x02\0\xff\xff\xff\xff{}");
    folder.refuses("x.npy b.npy", &["limit of 1048576 bytes"]);

    let text = br#"{"w":{"dtype":"I8","shape":[1099511627776],"data_offsets":[0,1099511627776]}}"#;
    for (size, cause) in [(text.len(), "claims 1.0 TiB"), (1 << 50, "claims 1.0 PiB")] {
        folder.write("x.safetensors", [&size.to_le_bytes()[..], text].concat());
        folder.refuses("x.safetensors b.npy", &[cause]);
    }
}

#[test]
fn an_output_too_large_for_memory() {
    let folder = Folder::new();
    for (side, cause) in [(1 << 22, "64.0 TiB is too large for memory"), (1 << 40, "any memory")] {
        folder.save("tall.npy", "<f4", &[side, 0], &[]);
        folder.refuses("tall.npy tall.npy --transpose-b", &[cause]);
    }
}
