//! The modelled time of a plan. The constants are fitted to the output of `gpu-ratios sweep` on
//! Hopper; other chips are scaled from their specifications.

mod hopper;
mod staged;

use super::Tiling;
use crate::call::{Shape, Store};
use crate::chip::Chip;
use crate::kernel::Family;

/// Seconds from the end of one kernel to the first data of the next.
const LAUNCH: f64 = 1.4e-6;
/// Seconds for the kernel that adds splits: at all, per split, per byte of partial sums, and per
/// element of an output whose rows are not contiguous.
const SPLIT: f64 = 1.66e-6;
const SPLIT_EACH: f64 = 1.7e-8;
const SPLIT_BYTE: f64 = 6.94e-13;
const SPLIT_SCATTER: f64 = 7.21e-11;
/// Seconds for a repack, and its passes over the input.
const REPACK: f64 = 1.49e-6;
const REPACK_PASSES: f64 = 2.81;

/// The time of work that several limits hold back at once: the largest, and more if others are near.
fn limited_by<const N: usize>(times: [f64; N]) -> f64 {
    times.iter().map(|time| time.powi(4)).sum::<f64>().sqrt().sqrt()
}

fn input_bytes(shape: &Shape, index: usize) -> f64 {
    [shape.items(index), shape.sides[index], shape.k, shape.math.size()]
        .map(|x| x as f64)
        .iter()
        .product()
}

pub(super) fn direct(chip: &Chip, shape: &Shape) -> f64 {
    let k = shape.k as f64;
    // One thread's loads go 8 at a time, and an SM finishes about 6 multiply-adds a cycle.
    let cycles = (k * 120.0).max(shape.elements() * (k + 8.0) / (f64::from(chip.sms) * 6.0));
    LAUNCH + cycles / chip.hertz
}

pub(super) fn tiled(chip: &Chip, shape: &Shape, tiling: &Tiling) -> f64 {
    let mut seconds = LAUNCH
        + match &tiling.tile.family {
            Family::Hopper(form) => hopper::seconds(chip, shape, tiling, form),
            Family::Staged(form) => staged::seconds(chip, shape, tiling, form),
        };
    for index in (0..2).filter(|&index| tiling.repacked[index]) {
        seconds += REPACK + REPACK_PASSES * input_bytes(shape, index) / chip.bandwidth;
    }
    if tiling.splits > 1 {
        seconds += SPLIT
            + SPLIT_EACH * f64::from(tiling.splits)
            + SPLIT_BYTE * tiling.split_bytes(shape) as f64;
        if shape.stores[0] == Store::General {
            seconds += SPLIT_SCATTER * shape.elements();
        }
    }
    seconds
}
