//! The kernels in `kernels/`: their compiled variants and their arguments.

use std::fmt;

use crossgemm_api::{Activation, DType};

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

/// One compiled library.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    Gemm(DType, Block),
    Epilogue,
    Repack,
}

impl Kernel {
    pub fn all() -> impl Iterator<Item = Self> {
        let cubes = INPUTS.into_iter().flat_map(|input| BLOCKS.map(|b| Self::Gemm(input, b)));
        cubes.chain([Self::Epilogue, Self::Repack])
    }

    /// What they all are compiled from.
    pub fn units() -> Vec<Unit> {
        Self::all().map(Self::unit).collect()
    }

    /// What it is compiled from.
    pub fn unit(self) -> Unit {
        let (file, text) = match self {
            Self::Gemm(..) => {
                ("gemm_performance.cpp", include_str!("../kernels/gemm_performance.cpp"))
            }
            Self::Epilogue => ("epilogue.cpp", include_str!("../kernels/epilogue.cpp")),
            Self::Repack => ("repack.cpp", include_str!("../kernels/repack.cpp")),
        };
        let options = match self {
            Self::Gemm(input, block) => vec![
                format!("-DINPUT={}", type_code(input).unwrap_or(-1)),
                format!("-DBASE_M={}", block.m),
                format!("-DBASE_N={}", block.n),
                format!("-DBASE_K={}", block.k(input)),
                format!("-DMAX_STEP_K={}", block.max_step_k),
            ],
            _ => Vec::new(),
        };
        let common = ("common.hpp", include_str!("../kernels/common.hpp").into());
        Unit { name: self.to_string(), files: vec![(file, text.into()), common], options }
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gemm(input, block) => write!(f, "{}-{input}", block.name),
            Self::Epilogue => f.write_str("epilogue"),
            Self::Repack => f.write_str("repack"),
        }
    }
}

/// The types and activations of `common.hpp`, in its order. The planner declines any other.
pub const TYPES: [DType; 5] = [DType::F16, DType::BF16, DType::F32, DType::I8, DType::I32];
pub const ACTIVATIONS: [Activation; 4] =
    [Activation::None, Activation::Relu, Activation::Gelu, Activation::Silu];

pub fn type_code(dtype: DType) -> Option<i64> {
    TYPES.iter().position(|&known| known == dtype).map(|code| code as i64)
}

pub fn activation_code(activation: Activation) -> Option<i64> {
    ACTIVATIONS.iter().position(|&known| known == activation).map(|code| code as i64)
}

/// `kSegment` in `gemm_performance.cpp`.
pub const SEGMENT: usize = 32768;

// These mirror the structs of the same names in `kernels/`, which describe the fields.

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct InputLayout {
    pub by_columns: i64,
    pub line_pitch: i64,
    pub segment_pitch: i64,
    pub batch_pitch: i64,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct GemmArgs {
    pub batch: i64,
    pub m: i64,
    pub n: i64,
    pub k: i64,
    pub a: InputLayout,
    pub b: InputLayout,
    pub c: MatrixLayout,
    pub has_bias: i64,
    pub relu: i64,
    pub step_k: i64,
    pub cores: i64,
    pub group_m: i64,
    pub grid_m: i64,
    pub core_tiles_m: i64,
    pub core_tiles_n: i64,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct MatrixLayout {
    pub dtype: i64,
    pub row_pitch: i64,
    pub batch_pitch: i64,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct EpilogueArgs {
    pub batch: i64,
    pub m: i64,
    pub n: i64,
    pub product: MatrixLayout,
    pub old: MatrixLayout,
    pub out: MatrixLayout,
    pub has_product: i64,
    pub has_old: i64,
    pub has_bias: i64,
    pub activation: i64,
    pub blocks: i64,
    pub alpha: f32,
    pub beta: f32,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RepackArgs {
    pub extent: [i64; 3],
    pub source_pitch: [i64; 3],
    pub target_pitch: [i64; 3],
    pub width: i64,
    pub burst: i64,
    pub blocks: i64,
}

/// A kernel with its arguments other than addresses.
#[derive(Clone, Copy, Debug)]
pub enum Call {
    Gemm(DType, Block, GemmArgs),
    Epilogue(EpilogueArgs),
    Repack(RepackArgs),
}

impl Call {
    pub fn kernel(&self) -> Kernel {
        match *self {
            Self::Gemm(input, block, _) => Kernel::Gemm(input, block),
            Self::Epilogue(_) => Kernel::Epilogue,
            Self::Repack(_) => Kernel::Repack,
        }
    }

    /// The blocks to launch, and the address of the kernel's argument struct.
    pub fn raw(&self) -> (u32, *const std::ffi::c_void) {
        match self {
            Self::Gemm(.., args) => (args.cores as u32, std::ptr::from_ref(args).cast()),
            Self::Epilogue(args) => (args.blocks as u32, std::ptr::from_ref(args).cast()),
            Self::Repack(args) => (args.blocks as u32, std::ptr::from_ref(args).cast()),
        }
    }
}
