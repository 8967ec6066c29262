//! Choosing a tiling by its modelled time.

use super::model;
use super::tiling::{Raster, Shape, Tiling};
use crate::chip::Chip;
use crate::kernel::{BLOCKS, Block};

/// Only the reference design has been timed on hardware, and the model misses those times by
/// about this share. Another tiling must be modelled faster by more than that to replace it.
const MARGIN: f64 = 0.05;

const GROUPS_M: [usize; 4] = [3, 4, 6, 8];

/// The grid with the least work per core, then the squarest rectangle, then the fewest rows.
fn grid(shape: &Shape, block: &Block, cores: usize) -> Raster {
    let [down, across] = shape.tiles(block);
    let rectangles = (1..=cores).map(|rows| (down.div_ceil(rows), across.div_ceil(cores / rows)));
    let best = rectangles.min_by_key(|&(h, w)| (h * w, h * block.m + w * block.n));
    let (height, width) = best.unwrap_or((down, across));
    Raster::Grid { rows: down.div_ceil(height), cols: across.div_ceil(width) }
}

/// The tiling for `shape`, with the block `forced` if there is one.
pub fn choose(shape: &Shape, chip: &Chip, forced: Option<Block>) -> Tiling {
    let block = forced.unwrap_or(BLOCKS[0]);
    let reference =
        Tiling { block, step_k: block.max_step_k, raster: grid(shape, &block, chip.cores) };
    let seconds = |tiling: &Tiling| model::cube(shape, tiling, chip).seconds;
    let mut best = (seconds(&reference) * (1.0 - MARGIN), reference);
    for block in BLOCKS.into_iter().filter(|&block| forced.is_none_or(|forced| forced == block)) {
        let [down, across] = shape.tiles(&block);
        let cores = chip.cores.min(shape.batch * down * across);
        let swizzled =
            GROUPS_M.map(|group_m| Raster::Swizzled { cores, group_m: group_m.min(down) });
        for raster in [grid(shape, &block, chip.cores)].into_iter().chain(swizzled) {
            for step_k in [4, 2, 1].into_iter().filter(|&step| step <= block.max_step_k) {
                let tiling = Tiling { block, step_k, raster };
                let time = seconds(&tiling);
                if time < best.0 {
                    best = (time, tiling);
                }
            }
        }
    }
    best.1
}
