//! The time of the kernels that `pipeline.cuh` drives.

use super::{input_bytes, limited_by};
use crate::call::Shape;
use crate::chip::Chip;
use crate::kernel::{Math, Staged, Unit};
use crate::plan::Tiling;

/// Cycles for a round trip to memory, which the stages in flight share.
const ROUND_TRIP: f64 = 1000.0;
/// Cycles of an SM per element: loaded singly, turned as it is loaded, and stored.
const SINGLE_LOAD: f64 = 1.0 / 8.0;
const TURNED_LOAD: f64 = 1.0 / 14.0;
const STORE: f64 = 1.0 / 3.0;
/// The share of memory's peak rate that can be had, and L2's rate over memory's.
const MEMORY_SHARE: f64 = 0.85;
const L2_RATIO: f64 = 2.0;

/// Multiply-adds per cycle of one SM.
fn peak(chip: &Chip, unit: Unit, math: Math) -> f64 {
    match (unit, math, chip.arch.0) {
        (Unit::Wmma, _, arch) => {
            let bytes = if arch == 80 {
                2048.0
            } else if chip.is_wide() {
                4096.0
            } else {
                1024.0
            };
            bytes / math.size() as f64
        }
        (_, Math::F64, _) if !chip.is_wide() => 2.0,
        (Unit::Dmma, _, 90) => 128.0,
        (Unit::Dmma, ..) | (Unit::Simt, _, ..=80) => 64.0,
        (Unit::Simt, Math::F64, _) => 48.0,
        (Unit::Simt, ..) => 128.0,
    }
}

pub(super) fn seconds(chip: &Chip, shape: &Shape, tiling: &Tiling, form: &Staged) -> f64 {
    let (sides, depth) =
        (tiling.tile.sides.map(f64::from), f64::from(tiling.tile.depth(shape.math)));
    let rate = peak(chip, form.unit, shape.math) * form.efficiency.max(0.05);
    let (mut turn, mut stall) = (sides[0] * sides[1] * depth / rate, 0.0);
    for (index, side) in sides.into_iter().enumerate() {
        if form.unit == Unit::Simt && tiling.along_k[index] {
            turn += side * depth * TURNED_LOAD;
        } else if !shape.inputs[index].vectors && !tiling.repacked[index] {
            turn += side * depth * SINGLE_LOAD;
            // Small elements cannot be copied asynchronously.
            stall += if shape.math.size() < 4 { ROUND_TRIP } else { 0.0 };
        }
    }
    let (blocks, turns) = (f64::from(tiling.units), tiling.turns as f64);
    let waves = f64::from(tiling.units.div_ceil(tiling.slots));
    // A first wave spreads over the chip. A later one takes the first places that come free, and
    // the blocks of an SM end together.
    let placed = if waves > 1.0 { waves * f64::from(tiling.slots) } else { blocks };
    let per_sm = (placed / f64::from(chip.sms)).ceil();
    let stored = sides[0].min(shape.sides[0] as f64) * sides[1].min(shape.sides[1] as f64);
    // A block that is made to share its SM leaves gaps if it is alone there.
    let gaps = if form.blocks > 1 { 1.2 } else { 1.0 };
    let alone = gaps * turn + stall + ROUND_TRIP / f64::from(form.stages.max(2) - 1) / 2.0;
    let cycles = (per_sm * turn).max(waves * alone) * turns + waves * (ROUND_TRIP + stored * STORE);

    let bandwidth = MEMORY_SHARE * chip.bandwidth;
    let l2 = blocks * turns * depth * shape.math.size() as f64 * (sides[0] + sides[1]);
    let memory =
        input_bytes(shape, 0) + input_bytes(shape, 1) + shape.elements() * shape.output_size as f64;
    limited_by([cycles / chip.hertz, l2 / (L2_RATIO * bandwidth), memory / bandwidth])
}
