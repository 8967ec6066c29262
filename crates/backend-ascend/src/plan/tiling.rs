//! The base block, stepK and the way tiles are shared among cores.

use crossgemm_api::DType;

use crate::kernel::Block;

/// The product that the cube kernel computes.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub input: DType,
    pub output: DType,
}

impl Shape {
    /// The batch of products that cuts k into at most `splits` parts, which start on 64 elements.
    pub fn split(self, splits: usize) -> Self {
        let k = self.k.div_ceil(splits).next_multiple_of(64).min(self.k);
        Self { batch: self.batch * self.k.div_ceil(k), k, ..self }
    }

    /// The tiles down and across each matrix of C.
    pub fn tiles(&self, block: &Block) -> [usize; 2] {
        [self.m.div_ceil(block.m), self.n.div_ceil(block.n)]
    }
}

/// Which core computes which tile, and when.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Raster {
    /// Each core of a grid owns one rectangle of every matrix of C.
    Grid { rows: usize, cols: usize },
    /// Tiles are dealt to the cores in turn, down the columns of groups of `group_m` tile rows.
    Swizzled { cores: usize, group_m: usize },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    pub block: Block,
    /// The slices of k that one TLOAD brings.
    pub step_k: usize,
    pub raster: Raster,
}

impl Tiling {
    pub fn cores(&self) -> usize {
        match self.raster {
            Raster::Grid { rows, cols } => rows * cols,
            Raster::Swizzled { cores, .. } => cores,
        }
    }

    /// The tiles down and across a core's rectangle, if it has one.
    pub fn core_tiles(&self, shape: &Shape) -> Option<[usize; 2]> {
        let Raster::Grid { rows, cols } = self.raster else { return None };
        let [down, across] = shape.tiles(&self.block);
        Some([down.div_ceil(rows), across.div_ceil(cols)])
    }

    /// The tiles of the busiest core.
    pub fn tiles_per_core(&self, shape: &Shape) -> usize {
        let [down, across] = shape.tiles(&self.block);
        match self.core_tiles(shape) {
            Some([down, across]) => shape.batch * down * across,
            None => (shape.batch * down * across).div_ceil(self.cores()),
        }
    }
}
