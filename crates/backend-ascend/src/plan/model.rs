//! The timing model. Rates are per core and per cycle.
//!
//! Two constants are fitted to the four published times of the reference design. The others are
//! hardware figures from the CANN runtime's platform files and from PTO's cost model, or are marked
//! as assumed.

use crossgemm_api::DType;

use super::tiling::{Raster, Shape, Tiling};
use crate::chip::Chip;

/// Fitted: the cycles that each TLOAD takes beyond moving its bytes.
const LOAD_CYCLES: f64 = 180.0;
/// Fitted: the time that a launch takes beyond its pipes' work.
const LAUNCH_SECONDS: f64 = 5e-6;

/// Assumed, not measured: copies from pageable memory over PCIe 4.0 ×16.
pub const LINK_BYTES_PER_SECOND: f64 = 10e9;

/// Assumed: the values that a cube core's two vector cores widen, at ten instructions for 64.
const WIDENED_VALUES: f64 = 12.8;
/// Assumed: the cycles of a scalar load or store that hits the core's cache.
const SCALAR_CYCLES: f64 = 8.0;

const MEMORY_BYTES: f64 = 32.0;
const L2_BYTES: f64 = 110.0;
const L0A_BYTES: f64 = 256.0;
const L0B_BYTES: f64 = 128.0;
const STORE_BYTES: f64 = 40.6;
/// The cycles that each TMATMUL takes beyond its fractals.
const MATMUL_CYCLES: f64 = 6.0;

/// The cube kernel's stages, in the order of [`Timing::busy`].
pub const PIPES: [&str; 4] = ["TLOAD", "TEXTRACT", "TMATMUL", "TSTORE"];

/// A modelled run of the cube kernel.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub seconds: f64,
    /// The share of that time in which each of [`PIPES`] works on the busiest core.
    pub busy: [f64; 4],
    /// The share of loaded bytes that come from L2.
    pub l2_hits: f64,
}

impl Timing {
    /// The busiest pipe, or the launch if that takes longer.
    pub fn bottleneck(&self) -> &'static str {
        let shares = PIPES.into_iter().zip(self.busy);
        let shares = shares.chain([("launch", LAUNCH_SECONDS / self.seconds)]);
        shares.max_by(|x, y| x.1.total_cmp(&y.1)).map_or("launch", |(name, _)| name)
    }
}

pub fn cube(shape: &Shape, tiling: &Tiling, chip: &Chip) -> Timing {
    let block = tiling.block;
    let (rows, cols) = (shape.m.min(block.m), shape.n.min(block.n));
    let k_bytes = shape.k * shape.input.size();
    let slices = k_bytes.div_ceil(block.k_bytes);
    let panels = slices.div_ceil(tiling.step_k) as f64;
    // The core works on fractals of 16 lines by 32 bytes.
    let [down, across, deep] =
        [rows.div_ceil(16), cols.div_ceil(16), k_bytes.div_ceil(32)].map(|count| count as f64);

    // Each pipe's cycles for one tile.
    let misses = miss_share(shape, tiling, chip);
    let cycles_per_byte = misses / MEMORY_BYTES + (1.0 - misses) / L2_BYTES;
    let load = (rows + cols) as f64 * deep * 32.0 * cycles_per_byte + 2.0 * panels * LOAD_CYCLES;
    let extract = 512.0 * deep * (down / L0A_BYTES + across / L0B_BYTES);
    let passes = if shape.input == DType::F32 { 2.0 } else { 1.0 };
    let matmul = down * across * deep * passes + slices as f64 * MATMUL_CYCLES;
    let store = (rows * cols * shape.output.size()) as f64 / STORE_BYTES;

    let compute = extract.max(matmul);
    let period = if block.accumulators() == 2 {
        load.max(compute).max(store)
    } else {
        // The cube waits for the store, and the loads get at most two panels ahead of the cube.
        let stall = store - panels.min(2.0) / panels * (load - compute);
        (load + stall.max(0.0)).max(compute + store)
    };
    // Nothing overlaps the first panel's load or the last tile's store.
    let last = load.max(compute) + load.min(compute) / panels + store;
    let tiles = tiling.tiles_per_core(shape) as f64;
    let hertz = chip.megahertz as f64 * 1e6;
    let seconds = LAUNCH_SECONDS + ((tiles - 1.0) * period + last) / hertz;
    let busy = [load, extract, matmul, store].map(|cycles| tiles * cycles / hertz / seconds);
    Timing { seconds, busy, l2_hits: 1.0 - misses }
}

/// The share of loaded bytes that miss L2.
///
/// In either order the cores hold a few strips of A while they sweep across B in waves, and cores
/// that load the same strip in one wave miss it only once.
fn miss_share(shape: &Shape, tiling: &Tiling, chip: &Chip) -> f64 {
    let [down, across] = shape.tiles(&tiling.block).map(|tiles| tiles as f64);
    let (held, abreast) = match tiling.raster {
        Raster::Grid { rows, cols } => (rows as f64, cols as f64),
        Raster::Swizzled { cores, group_m } => {
            (group_m as f64, (cores as f64 / group_m as f64).max(1.0))
        }
    };
    let (sweeps, waves) = ((down / held).ceil(), (across / abreast).max(1.0));
    let [m, n, k] = [shape.m, shape.n, shape.k].map(|len| len as f64);
    let [a, b] = [m * k, k * n].map(|elements| elements * shape.input.size() as f64);
    let c = m * n * shape.output.size() as f64;

    let l2 = chip.l2_bytes as f64;
    let a_misses = lost(a / sweeps, (b + c / sweeps) / waves, l2);
    let a_fetched = a * (1.0 + (waves - 1.0) * a_misses);
    let b_misses = lost(b, (a_fetched + c) / sweeps, l2);
    let b_fetched = b * (1.0 + (sweeps - 1.0) * b_misses);
    ((a_fetched + b_fetched) / (a * across + b * down)).min(1.0)
}

/// The share of `reused` bytes that a cache with random replacement loses between two uses, while
/// `other` bytes enter it. The lost bytes enter again too, so the share s solves
/// s = x / (1 + x) with x = (other + s·reused) / capacity.
fn lost(reused: f64, other: f64, capacity: f64) -> f64 {
    let linear = capacity + other - reused;
    2.0 * other / (linear + (linear * linear + 4.0 * reused * other).sqrt())
}

fn launch_seconds(cycles: f64, cores: usize, chip: &Chip) -> f64 {
    LAUNCH_SECONDS + cycles / cores.min(chip.cores) as f64 / (chip.megahertz as f64 * 1e6)
}

/// A vector kernel that moves `bytes` through memory in that many loads and stores.
pub fn vector_seconds(bytes: f64, transfers: usize, cores: usize, chip: &Chip) -> f64 {
    launch_seconds(bytes / MEMORY_BYTES + transfers as f64 * LOAD_CYCLES, cores, chip)
}

/// The epilogue of `elements` in `tiles`, with `parts` arrays of sums and `others` in memory. The
/// cube has just written the sums, so they are in L2 if they take no more than half of it.
pub fn epilogue_seconds(
    elements: usize,
    tiles: usize,
    parts: usize,
    others: &[DType],
    chip: &Chip,
) -> f64 {
    let sums = 4.0 * parts as f64 * elements as f64;
    let rate = if 2.0 * sums <= chip.l2_bytes as f64 { L2_BYTES } else { MEMORY_BYTES };
    let bytes = elements as f64 * others.iter().map(|it| it.size()).sum::<usize>() as f64;
    let transfers = (tiles * (parts + others.len())) as f64;
    launch_seconds(sums / rate + bytes / MEMORY_BYTES + transfers * LOAD_CYCLES, tiles, chip)
}

/// Widening `values` into L2, in `tiles` of that many `loads`. Transfers overlap the arithmetic.
pub fn widen_seconds(
    values: usize,
    per_byte: usize,
    wide: DType,
    tiles: usize,
    loads: usize,
    chip: &Chip,
) -> f64 {
    let each = 1.0 / per_byte as f64 / MEMORY_BYTES + wide.size() as f64 / L2_BYTES;
    let moving = values as f64 * each + (tiles * (loads + per_byte)) as f64 * LOAD_CYCLES;
    launch_seconds(moving.max(values as f64 / WIDENED_VALUES), tiles, chip)
}

/// The counting sort, which has eight accesses for a pair and three for an expert.
pub fn route_seconds(pairs: usize, experts: usize, chip: &Chip) -> f64 {
    launch_seconds((8 * pairs + 3 * experts) as f64 * SCALAR_CYCLES, 1, chip)
}
