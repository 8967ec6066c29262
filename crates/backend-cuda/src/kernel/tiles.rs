//! The tiled kernels, as data: each is a configuration of one of the sources in `kernels/`.

use std::hash::{Hash, Hasher};

use super::Math::{self, BF16, F16, F32, F64, I8, Tf32};
use crate::chip::{Arch, Chip};

/// A kernel in which a block computes `sides[0]` × `sides[1]` elements of C.
#[derive(Debug)]
pub(crate) struct Tile {
    pub name: &'static str,
    pub sides: [u32; 2],
    pub maths: &'static [Math],
    pub family: Family,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Family {
    Hopper(Hopper),
    Staged(Staged),
}

/// A configuration of `wgmma.cu`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hopper {
    /// Warpgroups that multiply.
    pub consumers: u32,
    /// The sums in each of their threads.
    pub sums: u32,
    /// Whether two consumers take whole tiles in turn, so that one multiplies while the other
    /// stores. Otherwise they share each tile.
    pub ping_pong: bool,
}

/// A configuration of `pipeline.cuh`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Staged {
    pub unit: Unit,
    /// The depth of a k tile, in bytes.
    pub depth_bytes: u32,
    pub warps: [u32; 2],
    /// 0 if fragments come straight from global memory.
    pub stages: u32,
    pub padded: bool,
    pub asynchronous: bool,
    /// Blocks that the registers of one SM must hold.
    pub blocks: u32,
    /// The k steps in the loop body of `simt.cu`.
    pub unroll: u32,
    /// The share of its unit's peak that it reaches on large products.
    pub efficiency: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unit {
    Wmma,
    Simt,
    Dmma,
}

const HALVES: &[Math] = &[F16, BF16];
const TENSOR: &[Math] = &[F16, BF16, Tf32, I8];

macro_rules! wgmma {
    ($m:literal x $n:literal, $consumers:literal, $maths:expr) => {
        Tile {
            name: concat!("wgmma-", $m, "x", $n),
            sides: [$m, $n],
            maths: $maths,
            family: Family::Hopper(Hopper {
                consumers: $consumers,
                sums: $m * $n / 128 / $consumers,
                ping_pong: false,
            }),
        }
    };
}

macro_rules! ping_pong {
    ($m:literal x $n:literal, $maths:expr) => {
        Tile {
            name: concat!("wgmma-", $m, "x", $n, "-pingpong"),
            sides: [$m, $n],
            maths: $maths,
            family: Family::Hopper(Hopper { consumers: 2, sums: $m * $n / 128, ping_pong: true }),
        }
    };
}

const fn staged(name: &'static str, sides: [u32; 2], maths: &'static [Math], form: Staged) -> Tile {
    Tile { name, sides, maths, family: Family::Staged(form) }
}

const WMMA: Staged = Staged {
    unit: Unit::Wmma,
    depth_bytes: 64,
    warps: [2, 2],
    stages: 4,
    padded: true,
    asynchronous: true,
    blocks: 2,
    unroll: 0,
    efficiency: 0.0,
};
/// The ladder's steps copy through registers into one stage, until the last.
const STEP: Staged =
    Staged { warps: [4, 2], stages: 1, padded: false, asynchronous: false, ..WMMA };
const SIMT: Staged = Staged { unit: Unit::Simt, stages: 3, unroll: 16, ..WMMA };
const DMMA: Staged = Staged { unit: Unit::Dmma, depth_bytes: 128, ..WMMA };

/// Hopper tiles come in many widths, so that one of them fills the SMs.
#[rustfmt::skip]
pub(crate) static TILES: &[Tile] = &[
    ping_pong!(128 x 192, TENSOR),
    ping_pong!(128 x 176, HALVES),
    ping_pong!(128 x 160, HALVES),
    ping_pong!(128 x 144, HALVES),
    ping_pong!(128 x 128, TENSOR),
    ping_pong!(192 x 128, HALVES),
    ping_pong!(64 x 256, HALVES),
    wgmma!(128 x 256, 2, TENSOR),
    wgmma!(128 x 192, 2, TENSOR),
    wgmma!(128 x 160, 2, HALVES),
    wgmma!(128 x 144, 2, HALVES),
    wgmma!(128 x 128, 2, TENSOR),
    wgmma!(128 x 112, 2, HALVES),
    wgmma!(128 x 96, 2, HALVES),
    wgmma!(128 x 80, 2, HALVES),
    wgmma!(128 x 64, 2, TENSOR),
    wgmma!(128 x 32, 2, HALVES),
    wgmma!(256 x 128, 2, HALVES),
    wgmma!(192 x 192, 3, HALVES),
    wgmma!(192 x 128, 3, HALVES),
    wgmma!(192 x 64, 3, HALVES),
    wgmma!(64 x 224, 1, HALVES),
    wgmma!(64 x 192, 1, HALVES),
    wgmma!(64 x 160, 1, HALVES),
    wgmma!(64 x 144, 1, HALVES),
    wgmma!(64 x 128, 1, TENSOR),
    wgmma!(64 x 96, 1, HALVES),
    wgmma!(64 x 64, 1, TENSOR),
    wgmma!(64 x 48, 1, HALVES),
    wgmma!(64 x 32, 1, TENSOR),
    wgmma!(64 x 16, 1, HALVES),

    staged("wmma-128x128", [128, 128], TENSOR, Staged { efficiency: 0.34, ..WMMA }),
    staged("wmma-128x256", [128, 256], HALVES, Staged { warps: [2, 4], depth_bytes: 128, stages: 3, blocks: 1, efficiency: 0.44, ..WMMA }),
    staged("wmma-64x64", [64, 64], TENSOR, Staged { depth_bytes: 128, stages: 3, blocks: 4, efficiency: 0.25, ..WMMA }),
    staged("wmma-16x64", [16, 64], TENSOR, Staged { warps: [1, 4], depth_bytes: 256, stages: 2, blocks: 4, efficiency: 0.08, ..WMMA }),
    // Turing has no `cp.async`, and 64 KiB of shared memory.
    staged("wmma-sync", [128, 128], &[F16, I8], Staged { stages: 1, depth_bytes: 64, asynchronous: false, efficiency: 0.26, ..WMMA }),
    staged("wmma-step1", [16, 16], HALVES, Staged { warps: [1, 1], depth_bytes: 32, stages: 0, blocks: 16, ..STEP }),
    staged("wmma-step2", [64, 32], HALVES, Staged { blocks: 4, ..STEP }),
    staged("wmma-step3", [128, 128], HALVES, STEP),
    staged("wmma-step4", [128, 128], HALVES, Staged { stages: 2, padded: true, asynchronous: true, ..STEP }),

    staged("simt-128x256", [128, 256], &[F32], Staged { warps: [4, 2], blocks: 1, depth_bytes: 128, unroll: 8, efficiency: 0.80, ..SIMT }),
    staged("simt-128x128", [128, 128], &[F32], Staged { warps: [4, 1], unroll: 8, depth_bytes: 128, efficiency: 0.76, ..SIMT }),
    staged("simt-64x64", [64, 64], &[F32, F64, BF16], Staged { blocks: 4, efficiency: 0.5, ..SIMT }),
    staged("simt-128x32", [128, 32], &[F32], Staged { warps: [4, 1], blocks: 4, efficiency: 0.5, ..SIMT }),
    staged("simt-16x128", [16, 128], &[F32, F64, BF16], Staged { warps: [1, 4], depth_bytes: 128, blocks: 4, efficiency: 0.3, ..SIMT }),

    staged("dmma-128x64", [128, 64], &[F64], Staged { stages: 3, efficiency: 0.81, ..DMMA }),
    staged("dmma-64x64", [64, 64], &[F64], Staged { stages: 3, blocks: 3, efficiency: 0.80, ..DMMA }),
    staged("dmma-64x32", [64, 32], &[F64], Staged { stages: 3, blocks: 4, efficiency: 0.6, ..DMMA }),
    staged("dmma-16x64", [16, 64], &[F64], Staged { warps: [1, 4], blocks: 4, efficiency: 0.3, ..DMMA }),
];

/// The bytes of a warp's output block in `output.cuh`, for sums of one byte.
const BLOCK_ELEMENTS: u32 = 16 * 36;

impl Tile {
    /// Whether it exists on `chip` for `math`.
    pub fn runs(&self, chip: &Chip, math: Math) -> bool {
        self.maths.contains(&math)
            && match self.family {
                Family::Hopper(_) => chip.arch == Arch::HOPPER,
                Family::Staged(form) => {
                    let ampere = chip.arch >= Arch::AMPERE;
                    let fits = self.staged_bytes(&form, math) <= chip.shared_bytes;
                    fits && match form.unit {
                        Unit::Wmma => ampere || matches!(math, F16 | I8),
                        // From Ampere on, bf16 has Tensor Cores.
                        Unit::Simt => !ampere || math != BF16,
                        Unit::Dmma => ampere,
                    }
                }
            }
    }

    /// Whether the planner may choose it unasked. The ladder's steps are there to be measured.
    pub fn is_automatic(&self) -> bool {
        !matches!(self.family, Family::Staged(form) if form.efficiency == 0.0)
    }

    /// Whether it also comes in a form that is fast with GELU and SiLU. Their code is slow to
    /// compile, so only the main tiles do, for the layouts of a layer.
    pub fn has_activated_form(&self, math: Math, along_k: [bool; 2]) -> bool {
        let main = self.maths == TENSOR || matches!(self.sides, [128, 96] | [64, 192]);
        let Family::Hopper(form) = self.family else { return false };
        (main || form.ping_pong) && math != I8 && along_k[0]
    }

    /// Whether it can read input `index` when that is contiguous along its side.
    pub fn reads_across_k(&self, math: Math, index: usize) -> bool {
        match self.family {
            // `wgmma` transposes 16-bit types only, and the narrowest box that we stage is 64 bytes.
            Family::Hopper(_) => math.size() == 2 && self.sides[index].is_multiple_of(32),
            // WMMA would load other types element by element.
            Family::Staged(form) => form.unit != Unit::Wmma || math.size() == 2,
        }
    }

    /// The depth of a k tile, in elements.
    pub fn depth(&self, math: Math) -> u32 {
        let bytes = match self.family {
            Family::Hopper(_) => Hopper::LINE,
            Family::Staged(form) => form.depth_bytes,
        };
        bytes / math.size() as u32
    }

    /// The shared memory of a staged kernel, whichever way its inputs lie.
    pub fn staged_bytes(&self, form: &Staged, math: Math) -> u32 {
        let (depth, pad) = (self.depth(math), form.pad(math));
        let elements = |side: u32| match form.unit {
            Unit::Simt => depth * (side + pad),
            _ => side * depth + side.max(depth) * pad,
        };
        let ring = form.stages.max(1) * self.sides.map(elements).iter().sum::<u32>();
        let blocks = form.threads() / 32 * BLOCK_ELEMENTS;
        (ring * math.size() as u32).max(blocks * math.dtype().accumulator().size() as u32)
    }
}

impl PartialEq for Tile {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Tile {}

impl Hash for Tile {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self, state);
    }
}

impl Staged {
    pub fn threads(&self) -> u32 {
        32 * self.warps[0] * self.warps[1]
    }

    /// The elements after each staged line.
    pub fn pad(&self, math: Math) -> u32 {
        u32::from(self.padded) * (16 / math.size() as u32).max(4)
    }
}

impl Hopper {
    /// The bytes of one staged row of a k tile.
    pub const LINE: u32 = 128;

    /// The elements across one box of an input that is contiguous along its side.
    pub fn box_width(side: u32) -> u32 {
        if side.is_multiple_of(64) { 64 } else { 32 }
    }

    /// The registers of a consumer thread, if the producers must give up theirs for it.
    pub fn registers(&self) -> Option<u32> {
        match self.consumers {
            3 if self.sums > 32 => Some(160),
            2 if self.sums >= 64 => Some(240),
            _ => None,
        }
    }

    pub fn threads(&self) -> u32 {
        128 * self.consumers + if self.registers().is_some() { 128 } else { 64 }
    }

    /// Blocks that the registers of one SM hold.
    pub fn blocks(&self) -> u32 {
        if self.consumers == 1 && self.sums <= 64 { 2 } else { 1 }
    }

    /// The scratch memory that one block needs to hand the sums of a tile to another, as `Baton` in
    /// `wgmma_relay.cuh` lays it out.
    pub fn baton_bytes(&self) -> usize {
        4 * (32 * self.sums as usize * 4 + 128)
    }

    /// The shared memory for `stages` stages of `rows` rows of A and B together.
    pub fn shared_bytes(&self, stages: u32, rows: u32) -> u32 {
        stages * (rows * Self::LINE + 16) + self.consumers * 64 * Self::LINE
    }
}
