//! Tables of compiled kernels. The planner and the loops see only these, so they exist once
//! for all types and instruction sets.

mod build;
mod entry;

#[cfg(any(target_arch = "x86_64", all(target_arch = "aarch64", target_endian = "little")))]
pub use build::bf16_pairs;
#[cfg(target_arch = "x86_64")]
pub use build::with_half_vectors;
pub use build::{floats, fp8, integers};
use crossgemm_api::{DType, Error, Result};
pub use entry::Entry;
pub(crate) use entry::{entry, entry_points};

use crate::kernels::dot::Dots;
use crate::kernels::epilogue::EpilogueBlock;
use crate::kernels::pack::Pack;
use crate::kernels::scaled::{Rescale, ScaledDots};
use crate::kernels::shallow::Shallow;
use crate::kernels::tile::Tile;
use crate::kernels::underflow::Rows;

pub type TileFn = unsafe fn(&mut Tile);
pub type DotFn = unsafe fn(&Dots);
pub type ShallowFn = unsafe fn(&Shallow);

/// A type of C, and the epilogue that writes it.
#[derive(Clone, Copy)]
pub struct Output {
    pub dtype: DType,
    pub size: usize,
    pub epilogue: unsafe fn(&EpilogueBlock),
}

/// The micro-kernels of one width.
#[derive(Clone, Copy)]
pub struct TileKernels {
    /// By their rows less one.
    by_rows: [Option<TileFn>; 8],
    /// The tallest, for several tiles in one call. Only for floats.
    pub repeated: Option<TileFn>,
}

impl TileKernels {
    const NONE: Self = Self { by_rows: [None; 8], repeated: None };

    #[inline(always)]
    pub fn of(&self, rows: usize) -> TileFn {
        self.by_rows[rows.wrapping_sub(1) % 8].expect("no tile is taller than the tallest")
    }
}

/// A dot-product kernel and the block it works in.
#[derive(Clone, Copy)]
pub struct DotKernel {
    pub rows: usize,
    pub columns: usize,
    pub run: DotFn,
}

/// What a set has whose operands are words as they lie.
#[derive(Clone, Copy)]
pub struct InPlace {
    /// Dots in a cache, by their rows less one, and by their columns less one.
    pub few_rows: &'static [DotFn],
    pub few_columns: [DotFn; 4],
    /// For one row, against long columns or rows in a cache.
    pub aligned_dots: DotFn,
    pub aligned_axpys: DotFn,
    /// For one row, against short columns or rows, where vectors have shuffles.
    pub short_dots: Option<DotFn>,
    pub short_axpys: Option<DotFn>,
    /// For products of few terms.
    pub outer: ShallowFn,
    pub short_rows: Option<ShallowFn>,
}

/// What a set has for inputs with scales.
#[derive(Clone, Copy)]
pub struct ScaledKernels {
    pub rescale: unsafe fn(&Rescale),
    /// For 1, 2, up to 4 and more rows.
    pub dots: [unsafe fn(&ScaledDots); 4],
}

/// What a set has whose tiles flush subnormal numbers.
#[derive(Clone, Copy)]
pub struct Flushing {
    pub least_exponent: unsafe fn(&Rows) -> u16,
    /// A slower set for the same packed words, which flushes nothing.
    pub careful: &'static KernelSet,
}

/// The types of A and B, and that of the accumulators when the epilogue gets them.
pub type Types = [DType; 3];

/// The types of a product of two such inputs, where i8 has no scales.
#[inline(always)]
pub const fn types_of(input: DType) -> Types {
    [input, input, input.accumulator()]
}

/// Everything that multiplies one combination of [`Types`] on one instruction set.
pub struct KernelSet {
    /// The types of A and B.
    pub inputs: [DType; 2],
    /// Bytes of an element of each, and of an accumulator, which fills a lane.
    pub a_size: usize,
    pub b_size: usize,
    pub acc_size: usize,
    /// Lanes in a vector.
    pub lanes: usize,
    /// Elements in a word.
    pub k_group: usize,
    /// Packed B holds each byte plus 128.
    pub offset_b: bool,
    /// A and B are words as they lie, so the kernels can read both operands in place.
    pub direct: bool,
    /// Vectors in the widest tile.
    pub nr_vectors: usize,
    /// Rows of the tallest tile, and the kernels, by vectors less one.
    pub mr: [usize; 4],
    pub tiles: [TileKernels; 4],
    /// The same, for a B in place that ends inside the last vector. Only in direct sets.
    pub masked: [TileKernels; 4],
    /// Half a vector, and less, where there are such registers. Wide masked moves are slow.
    pub half_vector: [TileKernels; 2],
    /// The widest tile, on a B of narrower floats in place.
    pub widening: TileKernels,
    /// The tallest tile of each width, which packs a B in place as it goes. Only for floats, but not FP8.
    pub packing: [Option<TileFn>; 4],
    /// The widest and tallest tile, as it interleaves A and as it reads that copy. Only for floats,
    /// but not FP8.
    pub interleaving: Option<[TileFn; 2]>,
    /// By rising rows.
    pub dots: &'static [DotKernel],
    /// For one row, against long columns.
    pub long_dots: DotKernel,
    /// Every direct set has these.
    pub in_place: Option<InPlace>,
    /// By their rows less one. Only for floats, but not FP8.
    pub axpys: &'static [DotFn],
    /// Dots and axpys on a B without consecutive elements. Only for floats, but not FP8.
    pub stepped: Option<[DotFn; 2]>,
    pub pack_a: unsafe fn(&Pack),
    pub pack_b: unsafe fn(&Pack),
    /// Only for 8-bit inputs with a floating-point output.
    pub scaled: Option<ScaledKernels>,
    /// Only for bf16 in pairs. Such a set has nothing but tiles, and packs both operands for them.
    pub flushing: Option<Flushing>,
    /// The types that C, and what is added to it, may have. The first is the accumulators' own.
    pub outputs: &'static [Output],
}

impl KernelSet {
    /// Bytes of a vector.
    #[inline]
    pub fn vector_bytes(&self) -> usize {
        self.acc_size * self.lanes
    }

    /// Columns of the widest tile.
    #[inline]
    pub fn nr(&self) -> usize {
        self.nr_vectors * self.lanes
    }

    /// The vectors that hold `lanes` lanes. Like `words`, it shifts because dividing is slow
    /// enough to show in tiny products.
    #[inline]
    pub fn vectors_for(&self, lanes: usize) -> usize {
        lanes.saturating_add(self.lanes - 1) >> self.lanes.trailing_zeros()
    }

    /// The words that hold `elements` elements.
    #[inline]
    pub fn words(&self, elements: usize) -> usize {
        elements.saturating_add(self.k_group - 1) >> self.k_group.trailing_zeros()
    }

    /// The kernels for the first tile of `columns` columns of words, the rows of their tallest,
    /// and their columns. Only a direct set stops reading B inside a vector.
    #[inline(always)]
    pub fn tiles_for(
        &self,
        columns: usize,
        last_lanes: &mut usize,
    ) -> (&TileKernels, usize, usize) {
        let width = columns.min(self.nr());
        let last = ((width - 1) >> self.lanes.trailing_zeros()) % 4;
        *last_lanes = ((width - 1) & (self.lanes - 1)) + 1;
        let kernels = if *last_lanes == self.lanes || !self.direct {
            &self.tiles[last]
        } else if 2 * width <= self.lanes && self.half_vector[0].by_rows[0].is_some() {
            &self.half_vector[usize::from(2 * width < self.lanes)]
        } else {
            &self.masked[last]
        };
        (kernels, self.mr[last], width)
    }

    /// Whether B holds floats of 8 or 16 bits.
    #[inline]
    pub fn widens(&self) -> bool {
        self.widening.by_rows[0].is_some()
    }

    /// Whether packed weights hold B's own elements, which many rows pack once more into words.
    #[inline]
    pub fn repacks_weights(&self) -> bool {
        self.widens() || self.flushing.is_some()
    }

    /// The rows of packed weights that hold `elements` elements along k.
    #[inline]
    pub fn packed_rows(&self, elements: usize) -> usize {
        if self.repacks_weights() { elements } else { self.words(elements) }
    }

    /// Whether the tile kernels can read a B with consecutive columns where it lies.
    #[inline]
    pub fn reads_in_place(&self) -> bool {
        self.direct || self.widens()
    }

    #[inline]
    pub fn output(&self, dtype: DType) -> Result<&'static Output> {
        let found = self.outputs.iter().find(|output| output.dtype == dtype);
        found.ok_or_else(|| Error::unsupported(format!("no kernel adds or writes {dtype}")))
    }

    /// The dot kernel that covers `m` rows in the least time.
    pub fn dot_kernel(&self, m: usize) -> DotKernel {
        if let Some(kernel) = self.dots.iter().find(|kernel| kernel.rows >= m) {
            return *kernel;
        }
        let time = |kernel: &&DotKernel| m.min(48).div_ceil(kernel.rows) * (kernel.rows + 1);
        // The tallest has too few columns to read B well more than once.
        let able = self.dots.iter().filter(|kernel| kernel.rows < 8);
        *able.min_by_key(time).expect("every set has dot kernels")
    }
}
