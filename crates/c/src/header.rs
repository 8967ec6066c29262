//! The header agrees with the Rust structs, as C and as C++, beside the back ends' header.

use std::fmt::Write;
use std::process::Command;

use crate::abi::{self, DeviceInfo, Moe, Prefixed, Product, Report, Tensor, WeightsInfo};

#[test]
fn the_header_agrees_with_rust() {
    let mut facts = abi::layouts();
    for (name, value) in [
        ("NONE", abi::GATING_NONE),
        ("HALVES", abi::GATING_HALVES),
        ("INTERLEAVED", abi::GATING_INTERLEAVED),
    ] {
        facts.push((format!("CROSSGEMM_GATING_{name}"), value as usize));
    }
    let include = concat!(env!("CARGO_MANIFEST_DIR"), "/../../include");
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("layout.c");
    for (compiler, language, headers) in [
        ("cc", ["-xc", "-std=c11"], ["crossgemm.h", "crossgemm_backend.h", "assert.h"]),
        ("c++", ["-xc++", "-std=c++11"], ["crossgemm_backend.h", "crossgemm.h", "assert.h"]),
    ] {
        let mut source = headers.map(|header| format!("#include <{header}>\n")).concat();
        for (expression, value) in &facts {
            writeln!(source, "static_assert({expression} == {value}, \"{expression}\");").unwrap();
        }
        std::fs::write(&path, source).unwrap();
        let strict = ["-fsyntax-only", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-I", include];
        let status = Command::new(compiler).args(language).args(strict).arg(&path).status();
        assert!(status.unwrap().success(), "{compiler}");
    }
}

#[test]
fn the_first_release_s_structs_are_still_taken() {
    assert_eq!([Tensor::SHORTEST, Product::SHORTEST, Moe::SHORTEST], [104, 160, 112]);
    assert_eq!([DeviceInfo::SHORTEST, Report::SHORTEST, WeightsInfo::SHORTEST], [272, 208, 168]);
}
