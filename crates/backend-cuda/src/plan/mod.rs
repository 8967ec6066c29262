//! The planner: a pure function from a chip and a shape to the plan with the lowest modelled time.

mod candidates;
mod cost;
mod request;
#[cfg(test)]
mod tests;

use candidates::Candidates;
use crossgemm_api::{Error, Facts, Result};
pub(crate) use request::kernel_names;
use request::{DIRECT, Request};

use crate::call::Shape;
use crate::chip::Chip;
use crate::kernel::{TILES, Tile, Variant};

/// Tiled kernels count rows, columns and units of work in 31 bits, with room for a ragged edge.
const LIMIT: usize = (1 << 31) - (1 << 12);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Plan {
    pub name: &'static str,
    /// `None` for the kernel with one thread per element.
    pub tiling: Option<Tiling>,
    pub seconds: f64,
}

/// How a tiled kernel runs. Pairs are for A and B, or for m and n, after any swap.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tiling {
    pub tile: &'static Tile,
    /// Whether it computes Cᵀ = Bᵀ·Aᵀ.
    pub swapped: bool,
    /// Whether the input is first copied into scratch memory.
    pub repacked: [bool; 2],
    /// Whether the kernel reads the input along k.
    pub along_k: [bool; 2],
    /// The blocks of a cluster.
    pub cluster: [u32; 2],
    /// The clusters that cover C.
    pub tiles: [u32; 2],
    pub splits: u32,
    /// The k tiles of each split.
    pub turns: usize,
    /// Clusters × splits × batch.
    pub units: u32,
    /// The clusters that run at once.
    pub slots: u32,
    /// The k tiles of each unit of the last wave that idle clusters take over, or 0; see
    /// `wgmma_relay.cuh`.
    pub head: u32,
    /// The tile rows that are worked on together; see `locate` in `common.cuh`.
    pub band: u32,
    /// The rows of A and the columns of B that a block stages.
    pub staged: [u32; 2],
    pub stages: u32,
    /// Whether neighbouring tiles go to neighbouring SMs; see `launch/topology.rs`.
    pub seated: bool,
    /// Whether L2 should drop the input first.
    pub read_once: [bool; 2],
    /// Whether L2 should drop the output first, as one that is too large to keep.
    pub streams_output: bool,
}

/// The best plan, or the best one with the kernel that the caller forces.
pub(crate) fn choose(chip: &Chip, shape: &Shape, forced: Option<&str>) -> Result<Plan> {
    let request = Request::parse(forced)?;
    let mut best = (request.kernel.is_none() || request.kernel == Some(DIRECT)).then(|| Plan {
        name: DIRECT,
        tiling: None,
        seconds: cost::direct(chip, shape),
    });
    let tiled =
        shape.k > 0 && shape.batch > 0 && shape.sides.iter().all(|side| (1..LIMIT).contains(side));
    for tile in TILES.iter().filter(|tile| tiled && tile.runs(chip, shape.math)) {
        if request.kernel.map_or(!tile.is_automatic(), |name| name != tile.name) {
            continue;
        }
        for swapped in [false, true] {
            let shape = if swapped { shape.swapped() } else { *shape };
            let candidates = Candidates { chip, shape: &shape, tile, swapped, request: &request };
            candidates.each(&mut |tiling| {
                let seconds = cost::tiled(chip, &shape, &tiling);
                if best.is_none_or(|best| seconds < best.seconds) {
                    let name = request.listed.unwrap_or(tile.name);
                    best = Some(Plan { name, tiling: Some(tiling), seconds });
                }
            });
        }
    }
    best.ok_or_else(|| {
        let (name, math, arch) = (forced.unwrap_or_default(), shape.math.name(), chip.arch);
        Error::unsupported(format!("the kernel {name} cannot run this {math} product on {arch}"))
    })
}

impl Tiling {
    pub fn cluster_size(&self) -> u32 {
        self.cluster[0] * self.cluster[1]
    }

    /// The scratch memory for the sums of all splits, whose rows are padded to 4.
    pub fn split_bytes(&self, shape: &Shape) -> usize {
        let size = shape.math.dtype().accumulator().size();
        let factors = [shape.batch, shape.sides[0], shape.sides[1].next_multiple_of(4), size];
        factors.into_iter().fold(self.splits as usize, usize::saturating_mul)
    }

    /// Whether the kernel's form for GELU and SiLU runs. With splits, they are applied later.
    pub fn is_activated(&self, shape: &Shape) -> bool {
        shape.slow_activation
            && self.splits == 1
            && self.tile.has_activated_form(shape.math, self.along_k)
    }

    pub fn variant(&self, shape: &Shape) -> Variant {
        let Self { tile, along_k, .. } = *self;
        Variant::Tiled { tile, math: shape.math, along_k, activated: self.is_activated(shape) }
    }

    /// The units that a relay hands over, and the clusters that help with them.
    pub fn relay(&self) -> Option<[u32; 2]> {
        let units = self.units % self.slots;
        (self.head > 0).then_some([units, self.slots - units])
    }

    pub fn needs_scratch(&self) -> bool {
        self.splits > 1 || self.head > 0 || self.repacked.contains(&true)
    }
}

impl Plan {
    pub fn describe(&self, chip: &Chip, shape: &Shape) -> Facts {
        let mut facts = Facts::new().with("arch", chip.arch.to_string()).with("kernel", self.name);
        if let Some(tiling) = &self.tiling {
            let pair = |[m, n]: [u32; 2]| format!("{m}x{n}");
            let mut repacked = tiling.repacked;
            if tiling.swapped {
                repacked.reverse();
            }
            facts = facts
                .with(
                    "tile",
                    format!("{}x{}", pair(tiling.tile.sides), tiling.tile.depth(shape.math)),
                )
                .with("stages", tiling.stages)
                .with("cluster", pair(tiling.cluster))
                .with("grid", pair(tiling.tiles))
                .with("splits", tiling.splits)
                .with("waves", f64::from(tiling.units) / f64::from(tiling.slots))
                .with("relayed", tiling.head > 0)
                .with("seated", tiling.seated)
                .with("swapped", tiling.swapped)
                .with("repacks_a", repacked[0])
                .with("repacks_b", repacked[1]);
        }
        facts.with("modelled_seconds", self.seconds)
    }
}
