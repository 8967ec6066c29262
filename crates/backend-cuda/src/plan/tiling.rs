//! How a tiled kernel runs one product.

use crate::kernel::{Family, Tile, Variant, Wgmma};
use crate::shape::{Shape, Store};

/// Pairs are for A and B, or for m and n, after any swap.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tiling {
    pub tile: &'static Tile,
    /// The rows and columns of a block's tile.
    pub sides: [u32; 2],
    /// Whether it computes Cᵀ = Bᵀ·Aᵀ.
    pub swapped: bool,
    /// Whether the input is first copied into scratch memory.
    pub repacked: [bool; 2],
    /// Whether the kernel reads the input along k.
    pub k_major: [bool; 2],
    /// The blocks of a cluster along m, n and k.
    pub cluster: [u32; 3],
    /// The clusters that cover C.
    pub tiles: [u32; 2],
    /// The parts of k that a second kernel adds.
    pub splits: u32,
    /// The k tiles that a block multiplies for one work tile.
    pub k_tiles: usize,
    /// Clusters × splits × batch.
    pub work_tiles: u32,
    /// The blocks that share an SM, and the clusters that run at once.
    pub blocks: u32,
    pub slots: u32,
    /// With stream-K, the k tiles of each shared tile that a helper takes; otherwise 0.
    pub head: u32,
    /// The tile rows that are worked on together; see `locate` in `common.cuh`.
    pub group_rows: u32,
    /// The lines of A and of B in a stage.
    pub staged: [u32; 2],
    pub stages: u32,
    /// The staging buffers of each consumer.
    pub buffers: u32,
    /// Whether neighbouring tiles go to neighbouring SMs; see `launch/topology.rs`.
    pub affinity: bool,
    /// Whether L2 should drop the input first.
    pub read_once: [bool; 2],
    /// Whether L2 should drop the output first, as one that is too large to keep.
    pub evicts_output: bool,
    /// The k tiles of the input to ask of L2 before the kernel ahead has ended.
    pub prefetched: [u32; 2],
}

impl Tiling {
    pub fn cluster_size(&self) -> u32 {
        self.cluster.iter().product()
    }

    /// The blocks of a cluster that share their loads.
    pub fn sharers(&self) -> u32 {
        self.cluster[0] * self.cluster[1]
    }

    /// The scratch memory for the partial sums of all splits, whose rows are padded to 4.
    pub fn split_bytes(&self, shape: &Shape) -> usize {
        let size = shape.math.dtype().accumulator().size();
        let factors = [shape.batch, shape.sides[0], shape.sides[1].next_multiple_of(4), size];
        factors.into_iter().fold(self.splits as usize, usize::saturating_mul)
    }

    /// How the tiled kernel stores.
    pub fn store(&self, shape: &Shape) -> Store {
        let store = if self.splits > 1 { Store::PARTIALS } else { shape.stores[0] };
        match self.tile.family {
            Family::Wgmma(_) => {
                Store { path: self.tile.store_for(store.path, shape.math, self.k_major), ..store }
            }
            Family::Multistage(_) => store,
        }
    }

    /// How often a consumer fills a staging buffer for one tile.
    pub fn fillings(&self, shape: &Shape, form: &Wgmma) -> u32 {
        let each = Wgmma::LINE / shape.output_size as u32;
        (form.strips * self.sides[1].div_ceil(each)).div_ceil(self.cluster[2])
    }

    pub fn variant(&self, shape: &Shape) -> Variant {
        let store = self.tile.store_for(self.store(shape).path, shape.math, self.k_major);
        Variant::Tiled { tile: self.tile, math: shape.math, k_major: self.k_major, store }
    }

    /// The step between the widths of the instructions of its `wgmma` kernel.
    pub fn instruction_step(&self, shape: &Shape) -> u32 {
        Wgmma::instruction_step(shape.math, self.k_major, self.store(shape).path)
    }

    /// With stream-K, the work tiles that are shared, and the clusters that help with them.
    pub fn stream_k(&self) -> Option<[u32; 2]> {
        let shared = self.work_tiles % self.slots;
        (self.head > 0).then_some([shared, self.slots - shared])
    }

    /// Whether it is ping-pong with a single tile for each block, which leaves one consumer idle.
    pub fn has_idle_twin(&self) -> bool {
        let is_ping_pong = matches!(self.tile.family, Family::Wgmma(form) if form.ping_pong);
        is_ping_pong && self.work_tiles <= self.slots
    }

    pub fn needs_scratch(&self) -> bool {
        self.splits > 1 || self.head > 0 || self.repacked.contains(&true)
    }
}
