//! The kernels in `kernels/`: their compiled variants and their arguments.

use std::fmt;

use crossgemm_api::{Activation, DType};

pub use crate::arguments::*;
use crate::compile::Unit;

/// The tile of C that a cube core holds at once, and the slice of k that one TMATMUL adds to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Block {
    /// What a caller writes to force it.
    pub name: &'static str,
    pub m: usize,
    pub n: usize,
    /// The slice of k, in bytes so that one figure serves every input type.
    pub k_bytes: usize,
    /// The slices that an L1 panel has room for; a power of two.
    pub max_step_k: usize,
}

/// The reference design comes first. The smaller blocks keep all cores busy on skinny shapes; each
/// slice is as deep as half of L0A and L0B allows.
pub const BLOCKS: [Block; 5] = [
    Block { name: "gemm-128x256", m: 128, n: 256, k_bytes: 128, max_step_k: 4 },
    Block { name: "gemm-256x128", m: 256, n: 128, k_bytes: 128, max_step_k: 4 },
    Block { name: "gemm-128x128", m: 128, n: 128, k_bytes: 256, max_step_k: 2 },
    Block { name: "gemm-64x64", m: 64, n: 64, k_bytes: 512, max_step_k: 2 },
    Block { name: "gemm-32x32", m: 32, n: 32, k_bytes: 1024, max_step_k: 2 },
];

/// The types that the cube multiplies.
pub const INPUTS: [DType; 4] = [DType::F16, DType::BF16, DType::F32, DType::I8];

impl Block {
    /// The slice of k in elements.
    pub fn k(&self, input: DType) -> usize {
        self.k_bytes / input.size()
    }

    /// Both slots of L1, each with a panel of A, a panel of B and a bias.
    pub fn l1_bytes(&self) -> usize {
        2 * ((self.m + self.n) * self.k_bytes * self.max_step_k + 1024)
    }

    /// With two accumulators in L0C, one tile's store overlaps the next tile's products.
    pub fn accumulators(&self) -> usize {
        (crate::chip::L0C_BYTES / (self.m * self.n * 4)).min(2)
    }
}

/// The rows and columns that each of these vector kernels works on at once.
pub const EPILOGUE_TILE: [usize; 2] = [16, 256];
pub const WIDEN_TILE: [usize; 2] = [32, 256];
pub const GATHER_TILE: [usize; 2] = [1, 4096];
pub const REORDER_TILE: [usize; 2] = [1, 2048];

/// One compiled library.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    Gemm(DType, Block),
    Epilogue,
    Repack,
    Widen,
    Route,
    Gather,
    Reorder,
}

impl Kernel {
    pub fn all() -> impl Iterator<Item = Self> {
        let cubes = INPUTS.into_iter().flat_map(|input| BLOCKS.map(|b| Self::Gemm(input, b)));
        cubes.chain([
            Self::Epilogue,
            Self::Repack,
            Self::Widen,
            Self::Route,
            Self::Gather,
            Self::Reorder,
        ])
    }

    /// What they all are compiled from.
    pub fn units() -> Vec<Unit> {
        Self::all().map(Self::unit).collect()
    }

    /// What it is compiled from.
    pub fn unit(self) -> Unit {
        macro_rules! source {
            ($name:literal) => {
                ($name, include_str!(concat!("../kernels/", $name)).into())
            };
        }
        let tile = |[rows, cols]: [usize; 2]| {
            vec![format!("-DTILE_ROWS={rows}"), format!("-DTILE_COLS={cols}")]
        };
        let (file, options) = match self {
            Self::Gemm(input, block) => {
                let options = vec![
                    format!("-DINPUT={}", type_code(input).unwrap_or(-1)),
                    format!("-DBASE_M={}", block.m),
                    format!("-DBASE_N={}", block.n),
                    format!("-DBASE_K={}", block.k(input)),
                    format!("-DMAX_STEP_K={}", block.max_step_k),
                ];
                (source!("gemm_performance.cpp"), options)
            }
            Self::Epilogue => (source!("epilogue.cpp"), tile(EPILOGUE_TILE)),
            Self::Repack => (source!("repack.cpp"), Vec::new()),
            Self::Widen => (source!("widen.cpp"), tile(WIDEN_TILE)),
            Self::Route => (source!("route.cpp"), Vec::new()),
            Self::Gather => (source!("gather.cpp"), tile(GATHER_TILE)),
            Self::Reorder => (source!("reorder.cpp"), tile(REORDER_TILE)),
        };
        let files = vec![file, source!("common.hpp"), source!("tiles.hpp")];
        Unit { name: self.to_string(), files, options }
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gemm(input, block) => write!(f, "{}-{input}", block.name),
            Self::Epilogue => f.write_str("epilogue"),
            Self::Repack => f.write_str("repack"),
            Self::Widen => f.write_str("widen"),
            Self::Route => f.write_str("route"),
            Self::Gather => f.write_str("gather"),
            Self::Reorder => f.write_str("reorder"),
        }
    }
}

/// The types and activations of `common.hpp`, in its order. The planner declines any other.
pub const TYPES: [DType; 5] = [DType::F16, DType::BF16, DType::F32, DType::I8, DType::I32];
pub const ACTIVATIONS: [Activation; 6] = [
    Activation::None,
    Activation::Relu,
    Activation::Gelu,
    Activation::Silu,
    Activation::GeluTanh,
    Activation::SwigluOai,
];

pub fn type_code(dtype: DType) -> Option<i64> {
    TYPES.iter().position(|&known| known == dtype).map(|code| code as i64)
}

pub fn activation_code(activation: Activation) -> Option<i64> {
    ACTIVATIONS.iter().position(|&known| known == activation).map(|code| code as i64)
}

/// `kSegment` in `gemm_performance.cpp`.
pub const SEGMENT: usize = 32768;

/// `kSpan` and `kHead` in `reorder.cpp`.
pub const REORDER_SPAN: usize = 32768;
pub const REORDER_HEAD: usize = 8;

/// A kernel with its arguments other than addresses.
#[derive(Clone, Copy, Debug)]
pub enum Call {
    Gemm(DType, Block, GemmArgs),
    Epilogue(EpilogueArgs),
    Repack(RepackArgs),
    Widen(WidenArgs),
    Route(RouteArgs),
    Gather(GatherArgs),
    Reorder(ReorderArgs),
}

impl Call {
    pub fn kernel(&self) -> Kernel {
        match *self {
            Self::Gemm(input, block, _) => Kernel::Gemm(input, block),
            Self::Epilogue(_) => Kernel::Epilogue,
            Self::Repack(_) => Kernel::Repack,
            Self::Widen(_) => Kernel::Widen,
            Self::Route(_) => Kernel::Route,
            Self::Gather(_) => Kernel::Gather,
            Self::Reorder(_) => Kernel::Reorder,
        }
    }

    /// The blocks to launch, and the address of the kernel's argument struct.
    pub fn raw(&self) -> (u32, *const std::ffi::c_void) {
        match self {
            Self::Gemm(.., args) => (args.cores as u32, std::ptr::from_ref(args).cast()),
            Self::Epilogue(args) => (args.blocks as u32, std::ptr::from_ref(args).cast()),
            Self::Widen(args) => (args.blocks as u32, std::ptr::from_ref(args).cast()),
            Self::Route(args) => (1, std::ptr::from_ref(args).cast()),
            Self::Gather(args) => (args.blocks as u32, std::ptr::from_ref(args).cast()),
            Self::Reorder(args) => (args.blocks as u32, std::ptr::from_ref(args).cast()),
            Self::Repack(args) => (args.blocks as u32, std::ptr::from_ref(args).cast()),
        }
    }
}
