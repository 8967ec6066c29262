//! The tilings that are worth modelling.

use super::request::{Kernel, Request, allowed};
use super::{LIMIT, Tiling};
use crate::chip::Chip;
use crate::kernel::{Family, Instruction, StorePath, Tile, Wgmma};
use crate::params::GATE_LINES;
use crate::shape::{Loads, Shape};

/// The most scratch memory for the splits of k.
const SPLIT_BYTES: usize = 256 << 20;
/// The fewest k tiles that are worth cutting.
const DEEP: usize = 4;

/// What a block that has its SM to itself asks of L2 before the kernel ahead has ended: about what
/// memory could have sent meanwhile.
const PREFETCHED_BYTES: u32 = 48 << 10;
/// The most staging buffers of a consumer.
const BUFFERS: u32 = 4;

/// Clusters that share loads, and then those that also cut k.
const CLUSTERS: [[u32; 3]; 10] = [
    [1, 1, 1],
    [2, 1, 1],
    [1, 2, 1],
    [4, 1, 1],
    [1, 4, 1],
    [1, 1, 2],
    [1, 1, 3],
    [1, 1, 4],
    [2, 1, 2],
    [1, 2, 2],
];

/// The ways to run one kernel on one orientation of a shape.
pub(super) struct Candidates<'a> {
    pub chip: &'a Chip,
    pub shape: &'a Shape,
    pub tile: &'static Tile,
    pub swapped: bool,
    pub request: &'a Request,
}

impl Candidates<'_> {
    pub fn each(&self, offer: &mut dyn FnMut(Tiling)) {
        let Self { shape, tile, request, .. } = *self;
        let is_wgmma = tile.instruction() == Instruction::Wgmma;
        // Only a staged store can gate rows.
        if shape.inputs[0].gated && !(is_wgmma && shape.stores[0].path != StorePath::General) {
            return;
        }
        let clusters = match &request.cluster {
            Some(cluster) if is_wgmma => std::slice::from_ref(cluster),
            _ if is_wgmma => &CLUSTERS,
            _ => &CLUSTERS[..1],
        };
        let clusters = clusters.iter().filter(|&&cluster| shape.clusters || cluster == [1; 3]);
        for repacked in [[false, false], [true, false], [false, true], [true, true]] {
            let [Some(a), Some(b)] = [0, 1].map(|index| self.k_major(index, repacked[index]))
            else {
                continue;
            };
            for &cluster in clusters.clone() {
                for width in tile.widths(shape.math).filter(|&width| self.suits(width, cluster, b))
                {
                    let tiling = self.tiling(self.capped(width), repacked, [a, b], cluster);
                    tiling.into_iter().for_each(|tiling| self.occupy(tiling, offer));
                }
            }
        }
    }

    /// Whether the kernel reads input `index` along k, if it can and should read it so.
    fn k_major(&self, index: usize, repacked: bool) -> Option<bool> {
        let (access, instruction) = (self.shape.inputs[index], self.tile.instruction());
        let as_it_is = access.k_major || self.tile.reads_side_major(self.shape.math);
        let (least, best) = match instruction {
            Instruction::Wgmma => (Loads::Tma, Loads::Tma),
            _ => (Loads::Elements, Loads::Vectors),
        };
        if !repacked {
            return (as_it_is && access.loads >= least).then_some(access.k_major);
        }
        // `simt.cu` transposes an input that lies along k as it loads it, which a repack can spare it.
        let k_major =
            access.gated || (instruction != Instruction::Simt && (access.k_major || !as_it_is));
        (self.shape.scratch && (k_major != access.k_major || access.loads < best))
            .then_some(k_major)
    }

    /// What the lines of input `index` come in: each block that shares it loads whole groups.
    fn grain(&self, index: usize, cluster: [u32; 3]) -> u32 {
        let gated = self.shape.inputs[index].gated;
        if gated { 2 * GATE_LINES as u32 * cluster[1 - index] } else { 8 }
    }

    /// The width, or the greatest that the kernel has with this call's epilogue.
    fn capped(&self, width: u32) -> u32 {
        match self.tile.family {
            Family::Wgmma(form) => width.min(form.with_store(self.shape.stores[0].path).max_width),
            Family::Multistage(_) => width,
        }
    }

    /// Whether to try a width: the one asked for, or the least that makes so many tiles.
    fn suits(&self, width: u32, cluster: [u32; 3], k_major: bool) -> bool {
        let Self { chip, shape, tile, .. } = *self;
        let (Family::Wgmma(form), Kernel::Any) = (tile.family, self.request.kernel) else {
            return !matches!(self.request.kernel, Kernel::Tiled { width: asked, .. } if asked != width);
        };
        let step = Wgmma::width_step(shape.math).max(self.grain(1, cluster));
        let across = |width: u32| shape.sides[1].div_ceil((width * cluster[1]) as usize);
        let down = shape.sides[0].div_ceil((tile.sides[0] * cluster[0]) as usize) * shape.batch;
        let is_least = width < form.min_width + step || across(width - step) > across(width);
        // Stores and side-major loads are fastest in whole lines.
        let is_round = width.is_multiple_of(if k_major { 64 } else { 32 }) && across(width) > 1;
        let size = cluster.iter().product::<u32>() as usize;
        let blocks = down.saturating_mul(across(width) * size) / form.blocks() as usize;
        // Narrow tiles and cuts of k are for filling the chip.
        let most_waves = match (cluster[2], 2 * width < form.max_width && across(width) > 1) {
            (1, false) => usize::MAX,
            (1, true) => 4,
            _ => 1,
        };
        let has_sharers = (0..2)
            .all(|i| shape.sides[i] > ([tile.sides[0], width][i] * (cluster[i] - 1)) as usize);
        (is_least || is_round) && has_sharers && blocks.div_ceil(chip.sms as usize) <= most_waves
    }

    /// The tiling as far as it does not depend on how many blocks share an SM.
    fn tiling(
        &self,
        width: u32,
        repacked: [bool; 2],
        k_major: [bool; 2],
        mut cluster: [u32; 3],
    ) -> Option<Tiling> {
        let Self { chip, shape, tile, swapped, .. } = *self;
        let sides = [tile.sides[0], width];
        let tiles = [0, 1].map(|i| (shape.sides[i] as u32).div_ceil(sides[i] * cluster[i]));
        let work_tiles = (tiles[0] as usize * tiles[1] as usize).checked_mul(shape.batch)?;
        let all_k_tiles = shape.k.div_ceil(tile.depth(shape.math) as usize);
        let k_tiles = all_k_tiles.div_ceil(cluster[2] as usize);
        cluster[2] = all_k_tiles.div_ceil(k_tiles) as u32;
        let read_once = [0, 1]
            .map(|i| tiles[1 - i] == 1 && tiles[i] > 1 && shape.inputs[i].items == shape.batch);
        Some(Tiling {
            tile,
            sides,
            swapped,
            repacked,
            k_major,
            cluster,
            tiles,
            splits: 1,
            k_tiles,
            work_tiles: u32::try_from(work_tiles).ok().filter(|_| work_tiles < LIMIT)?,
            blocks: 0,
            slots: 0,
            head: 0,
            group_rows: 0,
            staged: sides,
            stages: 0,
            buffers: 1,
            affinity: false,
            read_once,
            evicts_output: shape.elements() * shape.output_bytes_each() > chip.l2_bytes as f64,
            prefetched: [0; 2],
        })
    }

    /// Offers the tiling with each number of blocks on an SM that may be the best.
    fn occupy(&self, tiling: Tiling, offer: &mut dyn FnMut(Tiling)) {
        let Self { chip, shape, tile, request, .. } = *self;
        let most = match tile.family {
            Family::Wgmma(form) if tiling.sides[1] <= 128 => form.blocks(),
            Family::Wgmma(_) => 1,
            Family::Multistage(form) => form
                .blocks
                .min((chip.shared_bytes + 1024) / (tile.shared_bytes(&form, shape.math) + 1024)),
        };
        // Two blocks hide each other's ends, and one has the deeper pipeline.
        let least = if tile.instruction() == Instruction::Wgmma { 1 } else { most };
        for blocks in (least..=most)
            .filter(|&blocks| request.blocks.is_none_or(|asked| asked.clamp(least, most) == blocks))
        {
            let slots = chip.clusters[tiling.cluster_size() as usize - 1] * blocks;
            // A cluster that cuts k is not persistent, so a second wave would start cold.
            if tiling.cluster[2] > 1 && tiling.work_tiles > slots && request.cluster.is_none() {
                continue;
            }
            // The group that makes the patch of C in flight square.
            let [height, width] = [0, 1].map(|i| f64::from(tiling.sides[i] * tiling.cluster[i]));
            let groups = f64::from(tiling.tiles[0]) / (f64::from(slots) * width / height).sqrt();
            let [down, across] = tiling.tiles;
            // In a narrow C, the few tiles that read the same rows of A do better side by side.
            let is_narrow = across <= 4 && down > 4 * across;
            let group_rows =
                if is_narrow { 1 } else { down.div_ceil(groups.round().max(1.0) as u32) };
            let tiling = Tiling { blocks, slots, group_rows, ..tiling };
            let tiling = match tile.family {
                Family::Wgmma(form) => self.with_pipeline(tiling, &form),
                Family::Multistage(form) => Some(Tiling { stages: form.stages, ..tiling }),
            };
            tiling.filter(|_| slots > 0).into_iter().for_each(|tiling| self.cut_k(tiling, offer));
        }
    }

    /// Divides the shared memory of a `wgmma` kernel.
    fn with_pipeline(&self, mut tiling: Tiling, form: &Wgmma) -> Option<Tiling> {
        let Self { chip, shape, .. } = *self;
        let Tiling { sides, cluster, k_major, blocks, read_once, .. } = tiling;
        let (grain, staged) = ([0, 1].map(|i| self.grain(i, cluster)), &mut tiling.staged);
        if (0..2).any(|i| !sides[i].is_multiple_of(grain[i])) {
            return None;
        }
        if k_major[0] && staged[0] == 64 {
            staged[0] = (shape.sides[0] as u32).next_multiple_of(grain[0]).min(64);
        }
        if !k_major[1] {
            staged[1] = staged[1].next_multiple_of(Wgmma::BOX_WIDTH);
        }
        let lines = staged[0] + staged[1];
        let stages_with = |buffers| {
            let room = chip.shared_bytes_each(blocks) - form.shared_bytes(0, lines, buffers);
            (room / (lines * Wgmma::LINE + 16)).min(32)
        };
        // As much of an addend as can be arrives during the main loop, in the fewest buffers that do
        // as well: each further round waits for memory.
        if shape.stores[0].path != StorePath::General && shape.stores[0].addend {
            let fits = |&buffers: &u32| stages_with(buffers) >= stages_with(1).min(4);
            let fillings = tiling.fillings(shape, form);
            tiling.buffers = fillings.div_ceil(fillings.div_ceil((1..=BUFFERS).rfind(fits)?));
        }
        tiling.stages = stages_with(tiling.buffers);
        // Blocks that share an input would all ask for the same lines.
        let own = |i: usize| {
            (PREFETCHED_BYTES * cluster[1 - i] / (sides[i] * Wgmma::LINE)).min(tiling.stages)
        };
        tiling.prefetched = [0, 1].map(|i| own(i) * u32::from(read_once[i] && blocks == 1));
        // The blocks of a cluster pass their partial sums through the stages.
        let holds_partials = sides[0] * sides[1] * 4 <= tiling.stages * lines * Wgmma::LINE;
        let may_cut = holds_partials && !form.ping_pong && !shape.batch_invariant;
        (tiling.stages >= 2 && (cluster[2] == 1 || may_cut)).then_some(tiling)
    }

    /// Offers the tiling with each count of splits, with and without stream-K.
    fn cut_k(&self, whole: Tiling, offer: &mut dyn FnMut(Tiling)) {
        let is_wgmma = self.tile.instruction() == Instruction::Wgmma;
        // Splitting pays when it fills one wave, or evens out the first few. On Hopper, clusters do
        // the first for a few splits, and stream-K the second.
        // Rows of partial sums should be whole lines of the cache.
        let is_round = whole.sides[1].is_multiple_of(32) || whole.tiles[1] == 1 || !is_wgmma;
        let deep = u32::from(whole.k_tiles >= DEEP && is_round);
        let fill = deep * (whole.slots / whole.work_tiles);
        let few = deep * u32::from(!is_wgmma && whole.work_tiles < 6 * whole.slots);
        let automatic = [1, fill, fill / 2, fill * 3 / 4, 2 * few, 3 * few, 4 * few];
        let counts = self.request.split.as_ref().map_or(&automatic[..], std::slice::from_ref);
        for (index, &count) in counts.iter().enumerate() {
            let is_new = count > 0 && !counts[..index].contains(&count);
            let Some(tiling) = is_new.then(|| self.split(whole, count)).flatten() else { continue };
            let head = self.head(&tiling);
            for stream_k in allowed(if head > 0 { self.request.stream_k } else { Some(false) }) {
                self.place(Tiling { head: head * u32::from(stream_k), ..tiling }, offer);
            }
        }
    }

    /// `whole` with k cut into at most `count` parts, none of them empty.
    fn split(&self, whole: Tiling, count: u32) -> Option<Tiling> {
        let shape = self.shape;
        let all_k_tiles = shape.k.div_ceil(self.tile.depth(shape.math) as usize);
        let k_tiles = all_k_tiles.div_ceil((count * whole.cluster[2]) as usize);
        let parts = all_k_tiles.div_ceil(k_tiles) as u32;
        let splits = parts / whole.cluster[2];
        if splits == 1 || !parts.is_multiple_of(whole.cluster[2]) {
            return Some(whole).filter(|_| count == 1 || self.request.split.is_some());
        }
        let work_tiles =
            whole.work_tiles.checked_mul(splits).filter(|&all| (all as usize) < LIMIT)?;
        let tiling = Tiling { splits, k_tiles, work_tiles, evicts_output: false, ..whole };
        let fits = shape.scratch && tiling.split_bytes(shape) <= SPLIT_BYTES;
        let is_ping_pong = matches!(self.tile.family, Family::Wgmma(form) if form.ping_pong);
        (fits && !is_ping_pong && !shape.batch_invariant && !shape.inputs[0].gated)
            .then_some(tiling)
    }

    /// The k tiles that a helper would take of each shared tile in stream-K, or 0 if there is none.
    fn head(&self, tiling: &Tiling) -> u32 {
        let Family::Wgmma(form) = self.tile.family else { return 0 };
        let shared = tiling.work_tiles % tiling.slots;
        // Where two blocks share an SM, the other one already fills the gap.
        let is_whole = tiling.splits == 1 && tiling.cluster[2] == 1 && tiling.blocks == 1;
        if shared == 0 || !is_whole || !self.shape.scratch || self.shape.batch_invariant {
            return 0;
        }
        // A helper's heads together take no longer than the rest of one tile. Unless its twin goes on
        // meanwhile, it also takes the time of a few k tiles to write each one's partial sums.
        let heads = shared.div_ceil(tiling.slots - shared);
        let writing = if form.ping_pong { 0 } else { 5 * (heads - 1) };
        (tiling.k_tiles as u32).saturating_sub(writing) / (heads + 1)
    }

    /// Offers the tiling as it is, and with affinity if it has one block on every SM.
    fn place(&self, tiling: Tiling, offer: &mut dyn FnMut(Tiling)) {
        let size = tiling.cluster_size();
        let is_persistent = self.tile.instruction() == Instruction::Wgmma && tiling.cluster[2] == 1;
        // The blocks of one split would crowd one group of SMs, unless they share their loads.
        let is_spread = size == 2 || (size == 1 && tiling.splits == 1);
        let is_possible = is_persistent && is_spread && tiling.slots == self.chip.sms / size;
        for affinity in allowed(if is_possible { self.request.affinity } else { Some(false) }) {
            offer(Tiling { affinity, ..tiling });
        }
    }
}
