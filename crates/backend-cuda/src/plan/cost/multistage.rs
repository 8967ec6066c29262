//! The time of the kernels that `multistage.cuh` drives.

use super::{Model, REFERENCE_BANDWIDTH, flag, limited_by};
use crate::chip::Chip;
use crate::kernel::{Instruction, Math, Multistage, StorePath};
use crate::plan::Tiling;
use crate::shape::{Loads, Shape};

/// Multiply-adds per cycle of one SM, from the chips' specifications.
pub(super) fn peak(chip: &Chip, instruction: Instruction, math: Math) -> f64 {
    match (instruction, math, chip.arch.0) {
        (Instruction::Wgmma | Instruction::Mma | Instruction::Wmma, _, arch) => {
            let bytes = match arch {
                // Only the newer instructions reach the peak of these.
                90..110 => 2560.0,
                80 => 2048.0,
                _ => 1024.0,
            };
            bytes / math.size() as f64
        }
        (Instruction::Dmma, ..) | (_, Math::F64, _) if !chip.has_fast_f64 => 2.0,
        (Instruction::Dmma, _, 90) => 128.0,
        (Instruction::Simt, Math::F64, ..=80) => 32.0,
        (Instruction::Dmma, ..) | (Instruction::Simt, _, ..=80) | (_, Math::F64, _) => 64.0,
        (Instruction::Simt, ..) => 128.0,
    }
}

impl Model {
    pub(super) fn multistage(
        &self,
        chip: &Chip,
        shape: &Shape,
        tiling: &Tiling,
        form: &Multistage,
    ) -> f64 {
        let (sides, warps) = (tiling.sides.map(f64::from), form.warps.map(f64::from));
        let (depth, lines) =
            (f64::from(tiling.tile.depth(shape.math)), f64::from(form.depth_bytes) / 128.0);
        let slowness = match form.instruction {
            Instruction::Wgmma | Instruction::Mma | Instruction::Wmma => self.mma,
            Instruction::Dmma => self.dmma,
            Instruction::Simt => self.simt,
        };
        let arithmetic =
            sides[0] * sides[1] * depth / peak(chip, form.instruction, shape.math) * slowness;
        // Each warp reads its rows and columns. `simt` sends each element to several lanes.
        let reads = if form.instruction == Instruction::Simt { 2.0 } else { 1.0 };
        let fragments = (sides[0] * warps[1] + sides[1] * warps[0]) * lines * reads * self.fragment;
        let (mut copies, mut stall, mut l2_bytes) = (0.0, 0.0, 0.0);
        for (index, side) in sides.into_iter().enumerate() {
            let by_elements = shape.inputs[index].loads < Loads::Vectors && !tiling.repacked[index];
            let transposes = form.instruction == Instruction::Simt && tiling.k_major[index];
            let each = if by_elements {
                64.0 / shape.math.size() as f64
            } else {
                1.0 + 3.0 * flag(transposes)
            };
            copies += side * lines * each * self.copy;
            // Small elements cannot be copied asynchronously.
            stall += self.round_trip * flag(by_elements && shape.math.size() < 4);
            l2_bytes += side.min(shape.sides[index] as f64) * lines * 128.0;
        }
        let k_tile =
            limited_by([arithmetic, fragments]) + copies + warps[0] * warps[1] * self.barrier;

        let store = tiling.store(shape);
        let stored = sides[0].min(shape.sides[0] as f64) * sides[1].min(shape.sides[1] as f64);
        let is_plain = store.path == StorePath::Plain && !store.transposed;
        let storing = stored * if is_plain { self.plain_store } else { self.general_store };

        let (blocks, k_tiles, sms) =
            (f64::from(tiling.work_tiles), tiling.k_tiles as f64, f64::from(chip.sms));
        // A first wave spreads over the chip. A later one takes the first places that come free, so
        // that some SMs get more than their share.
        let waves = f64::from(tiling.work_tiles.div_ceil(tiling.slots));
        let (even, whole) = ((blocks / sms).ceil(), waves * f64::from(tiling.slots) / sms);
        let per_sm = even + (whole - even) * self.last_wave.min(1.0) * flag(waves > 1.0);
        // An SM has four schedulers.
        let alone = k_tile * self.alone * (4.0 / (warps[0] * warps[1])).max(1.0) + stall;
        let latency = limited_by([alone, self.copy_trip / f64::from(form.stages.max(2) - 1)]);
        let cycles = limited_by([
            (per_sm * (k_tile * k_tiles + storing)).powi(2),
            (waves * (latency * k_tiles + storing + self.round_trip)).powi(2),
        ])
        .sqrt();

        let l2 =
            blocks * k_tiles * l2_bytes * self.copy_l2_byte * REFERENCE_BANDWIDTH / chip.bandwidth;
        let written = shape.elements() * shape.output_bytes_each();
        let memory =
            (shape.input_bytes(0) + shape.input_bytes(1) + written) * self.memory / chip.bandwidth;
        limited_by([cycles / chip.hertz, l2, memory])
    }
}
