//! The C header and the Rust structures agree, and a Rust back end reads any length of problem.

use std::fmt::Write;
use std::mem::offset_of;
use std::process::Command;

use crossgemm_api::abi::{self, Estimate, Operand, Problem, Sink, Str, Table};
use crossgemm_api::backend::{self, Backend, Engine, Features, Memory};
use crossgemm_api::quant::{ScaleType, Shift};
use crossgemm_api::{Activation, DType, Error, ErrorKind, Precision, Result};

const HEADER: &str = include_str!("../../../../include/crossgemm_backend.h");

/// C expressions for the size of a structure and each field's place, with Rust's values.
macro_rules! layout {
    ($rust:ty = $c:ident: $($field:ident)+) => {{
        fn size_of_field<T>(_: fn(&$rust) -> &T) -> usize {
            size_of::<T>()
        }
        let c = stringify!($c);
        let mut facts = vec![(format!("sizeof({c})"), size_of::<$rust>())];
        let mut covered = 0;
        $(
            let (field, size) = (stringify!($field), size_of_field(|it| &it.$field));
            facts.push((format!("offsetof({c}, {field})"), offset_of!($rust, $field)));
            facts.push((format!("sizeof((({c} *)0)->{field})"), size));
            covered += size;
        )+
        assert_eq!(covered, size_of::<$rust>(), "{c} has padding or a field that is not listed");
        facts
    }};
}

#[test]
fn the_header_agrees_with_rust_as_c_and_as_cpp() {
    let mut facts = [
        layout!(Str = crossgemm_str: data length),
        layout!(Operand = crossgemm_operand: data dtype memory batch_stride row_stride col_stride),
        layout!(Problem = crossgemm_problem:
            size batch m n k alpha beta a b c kernel stream threads precision bias activation
            outer_batch a_outer_stride b_outer_stride c_outer_stride residual residual_outer_stride
            up up_outer_stride up_bias batch_invariant b_scheme b_item interleaved a_scale
            a_scale_outer_stride b_scale b_scale_outer_stride b_scale_block b_scale_cols b_column
            up_column group_ends),
        layout!(abi::Mixture = crossgemm_mixture: size gate_up down top_k experts weights),
        layout!(abi::Copying = crossgemm_copying: size batch rows cols source target stream),
        layout!(abi::Scheme = crossgemm_scheme:
            size bits codebook table group scale_type shift super_group super_scale_type
            super_divides),
        layout!(abi::Rows = crossgemm_rows: count codes scales shifts super_scales super_offsets),
        layout!(abi::Source = crossgemm_source: size n k scheme column_order context read matrices),
        layout!(Estimate = crossgemm_estimate: seconds startup_seconds),
        layout!(Sink = crossgemm_sink: context emit),
        layout!(Table = crossgemm_backend:
            size abi_version problem_size name version flags probe_seconds device_count open gemm
            describe kernels estimate plan warm synchronize buffer_create buffer_write buffer_read
            buffer_destroy stream_create stream_synchronize stream_destroy packed_create
            packed_destroy features packed_read quantised_create mix copy),
    ]
    .concat();
    let mut constant = |name: String, value: u32| {
        facts.push((format!("CROSSGEMM_{}", name.to_uppercase()), value as usize));
    };
    DType::ALL.iter().for_each(|&it| constant(it.to_string(), it as u32));
    Memory::ALL.iter().for_each(|&it| constant(format!("memory_{it}"), it as u32));
    Precision::ALL.iter().for_each(|&it| constant(format!("precision_{it}"), it as u32));
    Activation::ALL.iter().for_each(|&it| constant(format!("activation_{it}"), it as u32));
    ScaleType::ALL.iter().for_each(|&it| constant(format!("scale_{it}"), it as u32));
    Shift::ALL.iter().for_each(|&it| constant(format!("shift_{it}"), it as u32));
    for (name, feature) in Features::all().iter_names() {
        constant(format!("feature_{name}"), feature.bits() as u32);
    }
    for (name, value) in [
        ("abi_version", abi::VERSION),
        ("message_capacity", abi::MESSAGE_CAPACITY as u32),
        ("flag_explicit_only", abi::FLAG_EXPLICIT_ONLY as u32),
        ("value_text", abi::VALUE_TEXT),
        ("value_integer", abi::VALUE_INTEGER),
        ("value_real", abi::VALUE_REAL),
        ("value_flag", abi::VALUE_FLAG),
        ("codebook_unsigned", abi::CODEBOOK_UNSIGNED),
        ("codebook_signed", abi::CODEBOOK_SIGNED),
        ("codebook_table", abi::CODEBOOK_TABLE),
        ("codebook_e4m3", abi::CODEBOOK_E4M3),
        ("codebook_e5m2", abi::CODEBOOK_E5M2),
        ("ok", abi::OK as u32),
    ] {
        constant(name.to_owned(), value);
    }
    for (index, (name, _)) in STATUSES.iter().enumerate() {
        constant(name.to_string(), call(&Problem { m: index as u64 + 2, ..problem() }).0 as u32);
    }

    let mut source = format!("#include <assert.h>\n#include <stddef.h>\n{HEADER}");
    for (expression, value) in facts {
        writeln!(source, "static_assert({expression} == {value}, \"{expression}\");").unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("layout.c");
    std::fs::write(&path, source).unwrap();
    for (compiler, language) in [("cc", ["-xc", "-std=c11"]), ("c++", ["-xc++", "-std=c++11"])] {
        let strict = ["-fsyntax-only", "-Wall", "-Wextra", "-Wpedantic", "-Werror"];
        let status = Command::new(compiler).args(language).args(strict).arg(&path).status();
        assert!(status.unwrap().success(), "{compiler}");
    }
}

#[test]
fn version_1_keeps_its_shortest_forms() {
    assert_eq!((abi::VERSION, abi::MIN_TABLE_SIZE, abi::MIN_PROBLEM_SIZE), (1, 88, 208));
}

const STATUSES: [(&str, ErrorKind); 7] = [
    ("unsupported", ErrorKind::Unsupported),
    ("invalid_input", ErrorKind::InvalidInput),
    ("out_of_memory", ErrorKind::OutOfMemory),
    ("unavailable", ErrorKind::Unavailable),
    ("device_error", ErrorKind::Device),
    ("plugin_error", ErrorKind::Plugin),
    ("overlap", ErrorKind::Overlap),
];

/// Fails with the status that m picks, or else names the activation as its kernel.
struct Echo;

impl Backend for Echo {
    const NAME: &'static str = "echo";
    const VERSION: &'static str = "0";
    type Engine = Self;

    fn device_count() -> Result<u32> {
        Ok(1)
    }

    fn open(_: u32) -> Result<Self> {
        Ok(Self)
    }
}

impl Engine for Echo {
    fn gemm(&self, problem: &backend::Problem) -> Result<&'static str> {
        match problem.m().checked_sub(2) {
            Some(index) => Err(Error::new(STATUSES[index].1, "as asked")),
            None => Ok(problem.activation().name()),
        }
    }
}

fn problem() -> Problem {
    // SAFETY: zeros are null pointers and absent options.
    let zeros: Problem = unsafe { std::mem::zeroed() };
    let (size, a) = (size_of::<Problem>() as u64, Operand { dtype: DType::F32 as u32, ..zeros.a });
    Problem { size, batch: 1, m: 1, n: 1, a, b: a, c: a, activation: 1, ..zeros }
}

/// Calls `Echo` as a front end in C would.
fn call(problem: &Problem) -> (abi::Status, &'static str) {
    let (mut kernel, mut message) = (Str::new(""), [0; abi::MESSAGE_CAPACITY]);
    let gemm = backend::plugin_table::<Echo>().gemm.unwrap();
    // SAFETY: the engine has no size and reads no operand, and the rest is as the header asks.
    unsafe {
        let status = gemm(std::ptr::dangling_mut(), problem, &mut kernel, message.as_mut_ptr());
        (status, kernel.get())
    }
}

#[test]
fn a_rust_back_end_ignores_what_lies_past_an_older_problem() {
    assert_eq!(call(&problem()), (abi::OK, "relu"));
    let older = Problem { size: abi::MIN_PROBLEM_SIZE as u64, ..problem() };
    assert_eq!(call(&older), (abi::OK, "none"));
}

#[test]
fn a_rust_back_end_declines_codes_from_a_later_release() {
    let known = problem();
    for newer in [
        Problem { precision: 99, ..known },
        Problem { activation: 1 << 32, ..known },
        Problem { b: Operand { dtype: 99, ..known.b }, ..known },
        Problem { c: Operand { memory: 99, ..known.c }, ..known },
        Problem { bias: Operand { dtype: 99, ..known.b }, ..known },
    ] {
        assert_eq!(call(&newer).0, 1);
    }
}
