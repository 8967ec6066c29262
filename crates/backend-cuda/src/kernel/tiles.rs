//! The tiled kernels, as data: each is a configuration of one of the sources in `kernels/`.

use std::hash::{Hash, Hasher};

use super::Math::{self, BF16, F16, F32, F64, I8, Tf32};
use super::StorePath::{self, Activated, Fused, General};
use crate::chip::{Arch, Chip};

/// A kernel in which a block computes a tile of C.
#[derive(Debug)]
pub(crate) struct Tile {
    /// In a `wgmma` kernel's name, `N` stands for the tile's width.
    pub name: &'static str,
    /// Its height, and its greatest width.
    pub sides: [u32; 2],
    pub maths: &'static [Math],
    pub family: Family,
    /// The last epilogue with which the planner may choose it unasked: if both inputs are contiguous
    /// along k, and otherwise. Rare calls get fewer tiles, so that fewer are compiled.
    last_stores: [Option<StorePath>; 2],
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Family {
    Wgmma(Wgmma),
    Multistage(Multistage),
}

/// A configuration of `wgmma.cu`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wgmma {
    /// Warpgroups that multiply.
    pub consumers: u32,
    /// The strips of 64 rows that each of them has.
    pub strips: u32,
    pub min_width: u32,
    pub max_width: u32,
    /// Whether two consumers take whole tiles in turn, so that one multiplies while the other
    /// stores. Otherwise they share each tile.
    pub ping_pong: bool,
}

/// A configuration of `multistage.cuh`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Multistage {
    pub instruction: Instruction,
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
}

/// What multiplies. Kernels with the same one add the terms of k alike, whatever their tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Instruction {
    Wgmma,
    Mma,
    Wmma,
    Dmma,
    Simt,
}

const HALVES: &[Math] = &[F16, BF16];
const TENSOR: &[Math] = &[F16, BF16, Tf32, I8];
const WIDE: &[Math] = &[F32, F64];
/// Turing has no Tensor Cores for bf16 and TF32.
const ANY_FLOAT: &[Math] = &[F32, F64, BF16, Tf32];

const fn wgmma(name: &'static str, height: u32, maths: &'static [Math], form: Wgmma) -> Tile {
    Tile { family: Family::Wgmma(form), ..tile(name, [height, form.max_width], maths, MMA) }
}

const fn tile(
    name: &'static str,
    sides: [u32; 2],
    maths: &'static [Math],
    form: Multistage,
) -> Tile {
    Tile { name, sides, maths, family: Family::Multistage(form), last_stores: [Some(General); 2] }
}

const fn up_to(last_stores: [Option<StorePath>; 2], tile: Tile) -> Tile {
    Tile { last_stores, ..tile }
}

const fn unchosen(tile: Tile) -> Tile {
    up_to([None; 2], tile)
}

const fn step(name: &'static str, sides: [u32; 2], form: Multistage) -> Tile {
    unchosen(tile(name, sides, HALVES, form))
}

const SHARED: Wgmma =
    Wgmma { consumers: 2, strips: 1, min_width: 8, max_width: 256, ping_pong: false };
const PING_PONG: Wgmma = Wgmma { ping_pong: true, ..SHARED };

const MMA: Multistage = Multistage {
    instruction: Instruction::Mma,
    depth_bytes: 128,
    warps: [2, 2],
    stages: 3,
    padded: false,
    asynchronous: true,
    blocks: 2,
    unroll: 0,
};
const WMMA: Multistage = Multistage { instruction: Instruction::Wmma, padded: true, ..MMA };
/// The ladder's steps copy through registers into one stage, until the last.
const STEP: Multistage = Multistage {
    warps: [4, 2],
    depth_bytes: 64,
    stages: 1,
    padded: false,
    asynchronous: false,
    ..WMMA
};
const DMMA: Multistage = Multistage { instruction: Instruction::Dmma, ..WMMA };
const SIMT: Multistage = Multistage { instruction: Instruction::Simt, unroll: 16, ..WMMA };

/// The instructions are in the order of their speed. A consumer thread holds at most 192
/// accumulators, or 96 if there are three consumers, which bounds the widths.
#[rustfmt::skip]
pub(crate) static TILES: &[Tile] = &[
    up_to([Some(Fused), Some(Activated)], wgmma("wgmma-128xN-pingpong", 128, TENSOR, Wgmma { strips: 2, min_width: 112, max_width: 192, ..PING_PONG })),
    up_to([Some(Activated), None], wgmma("wgmma-64xN-pingpong", 64, HALVES, Wgmma { min_width: 128, ..PING_PONG })),
    wgmma("wgmma-128xN", 128, TENSOR, SHARED),
    up_to([Some(Activated), None], wgmma("wgmma-192xN", 192, HALVES, Wgmma { consumers: 3, min_width: 16, max_width: 192, ..SHARED })),
    up_to([Some(Fused); 2], wgmma("wgmma-64xN", 64, TENSOR, Wgmma { consumers: 1, max_width: 224, ..SHARED })),
    // A swap makes these tiles of those above. They remain because their names are released.
    unchosen(wgmma("wgmma-192xN-pingpong", 192, HALVES, Wgmma { strips: 3, min_width: 96, max_width: 128, ..PING_PONG })),
    unchosen(wgmma("wgmma-256xN", 256, HALVES, Wgmma { strips: 2, min_width: 128, max_width: 128, ..SHARED })),

    // A warp of 64×64 is the most that registers hold, and the least that shared memory can feed.
    tile("mma-128x256", [128, 256], TENSOR, Multistage { warps: [2, 4], blocks: 1, ..MMA }),
    // Half the depth fits the 99 KiB of consumer chips, and two blocks on an A100's SM.
    tile("mma-128x128", [128, 128], TENSOR, Multistage { depth_bytes: 64, stages: 4, ..MMA }),
    tile("mma-64x128", [64, 128], HALVES, Multistage { stages: 4, ..MMA }),
    tile("mma-64x64", [64, 64], TENSOR, Multistage { blocks: 4, ..MMA }),
    tile("mma-16x64", [16, 64], TENSOR, Multistage { warps: [1, 4], stages: 4, blocks: 4, ..MMA }),

    tile("wmma-128x128", [128, 128], TENSOR, Multistage { depth_bytes: 64, stages: 4, ..WMMA }),
    tile("wmma-128x256", [128, 256], HALVES, Multistage { warps: [2, 4], blocks: 1, ..WMMA }),
    tile("wmma-64x64", [64, 64], TENSOR, Multistage { blocks: 3, ..WMMA }),
    tile("wmma-16x64", [16, 64], TENSOR, Multistage { warps: [1, 4], depth_bytes: 256, stages: 2, blocks: 4, ..WMMA }),
    // One stage, for Turing, which has no `cp.async` and 64 KiB of shared memory.
    tile("wmma-sync", [128, 128], &[F16, I8], Multistage { stages: 1, depth_bytes: 64, ..WMMA }),
    step("wmma-step1", [16, 16], Multistage { warps: [1, 1], depth_bytes: 32, stages: 0, blocks: 16, ..STEP }),
    step("wmma-step2", [64, 32], Multistage { blocks: 2, ..STEP }),
    step("wmma-step3", [128, 128], Multistage { blocks: 1, ..STEP }),
    step("wmma-step4", [128, 128], Multistage { stages: 2, padded: true, asynchronous: true, blocks: 1, ..STEP }),

    tile("dmma-128x64", [128, 64], &[F64], DMMA),
    tile("dmma-64x128", [64, 128], WIDE, Multistage { warps: [2, 4], stages: 4, blocks: 1, ..DMMA }),
    tile("dmma-64x64", [64, 64], WIDE, Multistage { blocks: 3, ..DMMA }),
    tile("dmma-64x32", [64, 32], WIDE, Multistage { stages: 4, blocks: 3, ..DMMA }),
    tile("dmma-32x64", [32, 64], WIDE, Multistage { warps: [2, 4], depth_bytes: 256, blocks: 2, ..DMMA }),
    tile("dmma-32x32", [32, 32], WIDE, Multistage { stages: 4, blocks: 4, ..DMMA }),
    tile("dmma-16x64", [16, 64], WIDE, Multistage { warps: [1, 4], stages: 4, blocks: 4, ..DMMA }),
    tile("dmma-16x16", [16, 16], WIDE, Multistage { warps: [1, 1], depth_bytes: 64, stages: 2, blocks: 20, ..DMMA }),

    tile("simt-128x256", [128, 256], &[F32], Multistage { warps: [4, 2], blocks: 1, unroll: 8, ..SIMT }),
    tile("simt-128x128", [128, 128], &[F32], Multistage { warps: [4, 1], unroll: 8, ..SIMT }),
    tile("simt-64x64", [64, 64], ANY_FLOAT, Multistage { depth_bytes: 64, blocks: 3, ..SIMT }),
    tile("simt-128x32", [128, 32], &[F32], Multistage { warps: [4, 1], depth_bytes: 64, blocks: 4, ..SIMT }),
    tile("simt-16x128", [16, 128], ANY_FLOAT, Multistage { warps: [1, 4], blocks: 3, ..SIMT }),
    tile("simt-16x32", [16, 32], WIDE, Multistage { warps: [1, 1], depth_bytes: 64, stages: 2, blocks: 12, ..SIMT }),
];

/// The accumulators in a warp's output block; see `finish_tile` in `multistage.cuh`.
const BLOCK_ELEMENTS: u32 = 16 * 36;

impl Tile {
    pub fn instruction(&self) -> Instruction {
        match self.family {
            Family::Wgmma(_) => Instruction::Wgmma,
            Family::Multistage(form) => form.instruction,
        }
    }

    /// Whether it can be forced on `chip` for `math`.
    pub fn runs(&self, chip: &Chip, math: Math) -> bool {
        let Chip { arch, shared_bytes, .. } = *chip;
        let ampere = arch >= Arch::AMPERE;
        let has_instruction = match self.instruction() {
            Instruction::Wgmma => arch == Arch::HOPPER,
            Instruction::Mma => ampere,
            Instruction::Wmma => ampere || matches!(math, F16 | I8),
            Instruction::Dmma => ampere && (math == F64 || arch == Arch::HOPPER),
            Instruction::Simt => !ampere || WIDE.contains(&math),
        };
        let fits = match self.family {
            Family::Wgmma(_) => true,
            Family::Multistage(form) => self.shared_bytes(&form, math) <= shared_bytes,
        };
        self.maths.contains(&math) && has_instruction && fits
    }

    /// Whether the planner considers it on `chip` for `math`.
    pub fn is_chosen(&self, chip: &Chip, math: Math) -> bool {
        let (is_hopper, is_large) = (chip.arch == Arch::HOPPER, self.sides[1] > 64);
        let is_superseded = match self.instruction() {
            Instruction::Wmma => chip.arch >= Arch::AMPERE,
            Instruction::Dmma => !chip.has_fast_f64 || (is_hopper && is_large),
            // The narrow ones still serve small products that TMA cannot address.
            Instruction::Mma => is_hopper && is_large,
            // Beside Hopper's f64 Tensor Cores, only the small tiles of f32 ever win.
            Instruction::Simt => {
                is_hopper && chip.has_fast_f64 && (math == F64 || is_large || self.sides[0] > 64)
            }
            Instruction::Wgmma => false,
        };
        self.is_automatic() && !is_superseded && self.runs(chip, math)
    }

    fn is_automatic(&self) -> bool {
        self.last_stores[0].is_some()
    }

    /// Whether the planner considers it with this layout and epilogue.
    pub fn is_chosen_with(&self, k_major: [bool; 2], store: StorePath) -> bool {
        Some(store) <= self.last_stores[usize::from(k_major != [true; 2])]
    }

    /// The widths that its tile can have.
    pub fn widths(&self, math: Math) -> impl Iterator<Item = u32> + Clone + use<> {
        match self.family {
            Family::Wgmma(form) => form.widths(Wgmma::width_step(math)),
            Family::Multistage(_) => (self.sides[1]..=self.sides[1]).step_by(1),
        }
    }

    /// Whether it can read an input that is contiguous along its side. Tensor Cores transpose
    /// 16-bit types only.
    pub fn reads_side_major(&self, math: Math) -> bool {
        matches!(self.instruction(), Instruction::Dmma | Instruction::Simt) || math.size() == 2
    }

    /// The epilogue that it has for a call that suits `store`. Unrolled code is slow to compile, so
    /// only chosen tiles have all of it, and for the layouts of a layer.
    pub fn store_for(&self, store: StorePath, math: Math, k_major: [bool; 2]) -> StorePath {
        let is_layer = self.is_automatic() && k_major.contains(&true);
        match (self.family, store) {
            (Family::Multistage(_), _) => General,
            (_, StorePath::Linear) if !is_layer || math == I8 => Fused,
            (_, Activated) if !is_layer || !HALVES.contains(&math) => Fused,
            _ => store,
        }
    }

    /// The depth of a k tile, in elements.
    pub fn depth(&self, math: Math) -> u32 {
        let bytes = match self.family {
            Family::Wgmma(_) => Wgmma::LINE,
            Family::Multistage(form) => form.depth_bytes,
        };
        bytes / math.size() as u32
    }

    /// The shared memory of a multistage kernel, whichever way its inputs lie.
    pub fn shared_bytes(&self, form: &Multistage, math: Math) -> u32 {
        let (depth, pads) = (self.depth(math), form.pads(math));
        let elements = |side: u32| match form.instruction {
            Instruction::Simt => depth * (side + pads[1]),
            _ => (side * (depth + pads[0])).max(depth * (side + pads[1])),
        };
        let stages = form.stages.max(1) * self.sides.map(elements).iter().sum::<u32>();
        let blocks = form.threads() / 32 * BLOCK_ELEMENTS;
        (stages * math.size() as u32).max(blocks * math.dtype().accumulator().size() as u32)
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

impl Multistage {
    pub fn threads(&self) -> u32 {
        32 * self.warps[0] * self.warps[1]
    }

    /// The elements after each staged line that runs along k, and along the side. They put what a
    /// warp reads at once into different banks: 8 lines of 16 bytes, or for `dmma`, 8 × 4 elements.
    pub fn pads(&self, math: Math) -> [u32; 2] {
        let pad = u32::from(self.padded) * (16 / math.size() as u32).max(4);
        [pad, if self.instruction == Instruction::Dmma { 32 / math.size() as u32 } else { pad }]
    }
}

impl Wgmma {
    /// The bytes of one staged line of a k tile.
    pub const LINE: u32 = 128;
    /// The elements across one box of an input that is contiguous along its side.
    pub const BOX_WIDTH: u32 = 64;

    /// The int8 instruction has no others, and TF32 gains little from them.
    pub fn width_step(math: Math) -> u32 {
        if math.size() == 2 { 8 } else { 16 }
    }

    pub fn widths(&self, step: u32) -> std::iter::StepBy<std::ops::RangeInclusive<u32>> {
        (self.min_width.next_multiple_of(step)..=self.max_width).step_by(step as usize)
    }

    /// The step between the widths of a kernel's instructions, of which a tile takes the first that
    /// covers it. Compiling takes time with the square of their number, so only the kernels of a
    /// model's layers have one for each width.
    pub fn instruction_step(math: Math, k_major: [bool; 2], store: StorePath) -> u32 {
        let is_layer = k_major == [true; 2] && store <= Activated;
        if is_layer { Self::width_step(math) } else { 16 }
    }

    /// The form with this epilogue. Some need so many registers that tiles are narrower.
    pub fn with_store(self, store: StorePath) -> Self {
        let spare = match store {
            StorePath::Plain | StorePath::Linear | Fused => 48,
            Activated => 56,
            General => 96,
        };
        Self {
            max_width: self.max_width.min((self.registers() - spare) * 2 / self.strips / 32 * 32),
            ..self
        }
    }

    /// The registers of a consumer thread, once any that the producers give up are added.
    pub fn registers(&self) -> u32 {
        [168, 240, 160][self.consumers as usize - 1]
    }

    pub fn threads(&self) -> u32 {
        128 * self.consumers + if self.consumers > 1 { 128 } else { 64 }
    }

    /// Blocks that the registers of one SM hold.
    pub fn blocks(&self) -> u32 {
        if self.consumers == 1 { 2 } else { 1 }
    }

    /// The columns of partial sums that a consumer loads at a time; see `add_to` in `wgmma_fixup.cuh`.
    pub fn fix_up_columns(&self) -> u32 {
        match self.registers() - self.strips * self.max_width / 2 {
            97.. => 128,
            49.. => 64,
            _ => 32,
        }
    }

    /// The scratch memory for one block's tile in stream-K, as `StreamKSlot` lays it out.
    pub fn stream_k_bytes(&self, width: u32) -> usize {
        let consumers = if self.ping_pong { 1 } else { self.consumers };
        (consumers * (128 + 2 * self.strips * 64 * width * 4)) as usize
    }

    /// The shared memory for `stages` stages of `lines` lines of A and B together, with their
    /// barriers, and for each consumer's bias, `buffers` staging buffers and their barriers.
    pub fn shared_bytes(&self, stages: u32, lines: u32, buffers: u32) -> u32 {
        stages * (lines * Self::LINE + 16)
            + self.consumers * (1024 + buffers * 64 * Self::LINE + 32)
    }
}
