//! The list of cases. Shapes are written m, n, k.

mod field;
mod golden;
mod layers;
mod quantised;
mod reproducible;
mod sweeps;

use crossgemm_api::{DType, Precision};

use crate::case::{Case, Types};

const F16: Types = Types::of(DType::F16);
const BF16: Types = Types::of(DType::BF16);
const F32: Types = Types::of(DType::F32);
const F64: Types = Types::of(DType::F64);
const I8: Types = Types::of(DType::I8);
const TF32: Types = F32.with(Precision::Tf32);

/// Each way of multiplying. Every sweep covers them all.
const MAIN: [Types; 6] = [F16, BF16, F32, TF32, F64, I8];
/// Those, and f32 output from 16-bit inputs.
const USUAL: [Types; 8] = [F16, BF16, F32, TF32, F64, I8, F16.to(DType::F32), BF16.to(DType::F32)];
/// The other combinations that a caller may ask for.
const RARE: [Types; 6] = [
    F16.to(DType::BF16),
    BF16.to(DType::F16),
    F32.to(DType::F16),
    F32.to(DType::BF16),
    BF16.with(Precision::Tf32),
    F64.with(Precision::Tf32),
];

/// A and B by rows and by columns, with C by rows.
const TRANSPOSES: [&[u8; 3]; 4] = [b"ntn", b"nnn", b"ttn", b"tnn"];

pub(crate) fn all() -> Vec<Case> {
    let mut cases = golden::cases();
    field::add(&mut cases);
    reproducible::add(&mut cases);
    sweeps::add(&mut cases);
    layers::add(&mut cases);
    quantised::add(&mut cases);
    cases
}
