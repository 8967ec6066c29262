use std::fmt::Write;
use std::process::Command;

use crossgemm_api::quant::ScaleType;
use crossgemm_api::{Activation, DType};
use proptest::prelude::*;

use super::*;
use crate::kernel::HEADERS;

/// A structure's name and size, and the name, offset and size of each of its fields.
pub(crate) struct Twin {
    pub name: &'static str,
    pub size: usize,
    pub fields: &'static [(&'static str, usize, usize)],
}

#[test]
fn each_structure_and_code_matches_its_twin_in_the_kernels() {
    let header = |name| HEADERS.iter().find(|header| header.0 == name).unwrap().1;
    let declarations =
        ["params.cuh", "reproducible_params.cuh", "linear_params.cuh"].map(header).concat();
    let mut source = declarations.replace("#include", "//").replace("#pragma", "//");
    let mut assert_equal = |theirs: String, ours: usize| {
        writeln!(source, "static_assert({theirs} == {ours}, \"{theirs}\");").unwrap();
    };
    let twins: Vec<_> = TWINS.iter().chain(reproducible::TWINS).chain(linear::TWINS).collect();
    assert_eq!(twins.len(), declarations.matches("\nstruct ").count(), "a structure has no twin");
    let mut bindings = String::new();
    for Twin { name, size, fields } in twins {
        assert_equal(format!("sizeof({name})"), *size);
        for &(field, offset, size) in *fields {
            assert_equal(format!("__builtin_offsetof({name}, {field})"), offset);
            assert_equal(format!("sizeof({name}::{field})"), size);
        }
        // This compiles only if no further field hides in the padding.
        let names: Vec<_> = fields.iter().map(|field| field.0).collect();
        writeln!(bindings, "void all({name} twin) {{ auto [{}] = twin; }}", names.join(","))
            .unwrap();
    }
    let types = DType::ALL
        .iter()
        .filter(|it| !it.is_complex())
        .map(|&dtype| (dtype.name(), dtype as usize));
    let activations = Activation::ALL.iter().map(|&own| (own.name(), own as usize));
    for (name, code) in types.chain(activations) {
        assert_equal(name.to_uppercase().replace('-', "_"), code);
    }
    for &kind in ScaleType::ALL {
        assert_equal(format!("SCALE_{}", kind.name().to_uppercase()), kind as usize);
    }

    let file = tempfile::Builder::new().suffix(".cpp").tempfile().unwrap();
    std::fs::write(&file, source + &bindings).unwrap();
    let compiler =
        Command::new("c++").args(["-std=c++17", "-fsyntax-only"]).arg(file.path()).output();
    let compiler = compiler.unwrap();
    assert!(compiler.status.success(), "{}", String::from_utf8_lossy(&compiler.stderr));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_divisor_is_exact_on_either_side_of_a_multiple(bits in 0..31u32, value: u32, number in 0..1u32 << 31) {
        let value = (value >> (31 - bits)).max(1);
        let Divisor { factor, shift, .. } = Divisor::new(value);
        let multiple = number - number % value;
        for number in [number, multiple, multiple.saturating_sub(1), (1 << 31) - 1] {
            prop_assert_eq!((u64::from(number) * u64::from(factor)) >> shift, u64::from(number / value));
        }
    }
}
