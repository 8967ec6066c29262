//! Choosing a tiling by its modelled time.

use super::model;
use super::tiling::{Raster, Shape, Tiling};
use crate::chip::Chip;
use crate::kernel::{BLOCKS, Block, EPILOGUE_TILE};

/// Only the reference design has been timed on hardware, and the model misses those times by
/// about this share. Another tiling must be modelled faster by more than that to replace it.
const MARGIN: f64 = 0.05;

/// A shallower part of k cannot pay for the launch that sums the parts.
const LEAST_SPLIT_DEPTH: usize = 256;

const GROUPS_M: [usize; 4] = [3, 4, 6, 8];

/// The grid with the least work per core, then the squarest rectangle, then the fewest rows.
fn grid(shape: &Shape, block: &Block, cores: usize) -> Raster {
    let [down, across] = shape.tiles(block);
    let rectangles = (1..=cores).map(|rows| (down.div_ceil(rows), across.div_ceil(cores / rows)));
    let best = rectangles.min_by_key(|&(h, w)| (h * w, h * block.m + w * block.n));
    let (height, width) = best.unwrap_or((down, across));
    Raster::Grid { rows: down.div_ceil(height), cols: across.div_ceil(width) }
}

fn blocks(forced: Option<Block>) -> impl Iterator<Item = Block> {
    BLOCKS.into_iter().filter(move |&block| forced.is_none_or(|forced| forced == block))
}

/// The parts to cut k into: 1, or as many as give every core one tile of some block.
pub fn splits(shape: &Shape, chip: &Chip, forced: Option<Block>) -> usize {
    let seconds =
        |shape: &Shape, block| model::cube(shape, &choose(shape, chip, block), chip).seconds;
    let (mut best, mut unsplit) = (None::<(f64, usize)>, None);
    for block in blocks(forced) {
        let tiles = shape.batch * shape.tiles(&block).iter().product::<usize>();
        let wanted = (chip.cores / tiles).min(shape.k / LEAST_SPLIT_DEPTH);
        if wanted < 2 {
            continue;
        }
        let parts = Shape { output: shape.input.accumulator(), ..shape.split(wanted) };
        let splits = parts.batch / shape.batch;
        let tiles =
            shape.batch * shape.m.div_ceil(EPILOGUE_TILE[0]) * shape.n.div_ceil(EPILOGUE_TILE[1]);
        let elements = shape.batch * shape.m * shape.n;
        let time = seconds(&parts, Some(block))
            + model::epilogue_seconds(elements, tiles, splits, &[shape.output], chip);
        let limit = *unsplit.get_or_insert_with(|| seconds(shape, forced) * (1.0 - MARGIN));
        if time < best.map_or(limit, |(time, _)| time) {
            best = Some((time, splits));
        }
    }
    best.map_or(1, |(_, splits)| splits)
}

/// The tiling for groups of rows. Their tiles are dealt in turn, down whole columns, to every core.
pub fn choose_for_groups(shape: &Shape, chip: &Chip, forced: Option<Block>) -> Tiling {
    let dealt = |block: Block| {
        let raster = Raster::Swizzled { cores: chip.cores, group_m: shape.tiles(&block)[0] };
        Tiling { block, step_k: block.max_step_k, raster }
    };
    let seconds = |tiling: &Tiling| model::cube(shape, tiling, chip).seconds;
    let best = blocks(forced).map(dealt).min_by(|x, y| seconds(x).total_cmp(&seconds(y)));
    best.unwrap_or(dealt(BLOCKS[0]))
}

/// The tiling for `shape`, with the block `forced` if there is one.
pub fn choose(shape: &Shape, chip: &Chip, forced: Option<Block>) -> Tiling {
    let block = forced.unwrap_or(BLOCKS[0]);
    let reference =
        Tiling { block, step_k: block.max_step_k, raster: grid(shape, &block, chip.cores) };
    let seconds = |tiling: &Tiling| model::cube(shape, tiling, chip).seconds;
    let mut best = (seconds(&reference) * (1.0 - MARGIN), reference);
    for block in blocks(forced) {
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
