//! The planner: a pure function from a chip and a shape to the plan with the lowest modelled time.

mod candidates;
mod cost;
#[cfg(feature = "refit")]
pub mod refit;
mod request;
#[cfg(test)]
mod tests;
mod tiling;

use candidates::Candidates;
use cost::FITTED;
pub(crate) use cost::limited_by;
use crossgemm_api::{Error, Facts, Result};
pub(crate) use request::{DIRECT, kernel_names};
use request::{Kernel, Request, name_of};
pub(crate) use tiling::Tiling;

use crate::chip::Chip;
use crate::kernel::TILES;
use crate::shape::Shape;

/// Tiled kernels count rows, columns, k and work tiles in 31 bits, with room for a ragged edge.
pub(crate) const LIMIT: usize = (1 << 31) - (1 << 12);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Plan {
    pub name: &'static str,
    /// `None` for the kernel with one thread per element.
    pub tiling: Option<Tiling>,
    pub seconds: f64,
}

/// The best plan, or the best one with the kernel that the caller forces.
pub(crate) fn choose(chip: &Chip, shape: &Shape, forced: Option<&str>) -> Result<Plan> {
    let request = Request::parse(forced)?;
    let may_be_direct = match request.kernel {
        Kernel::Any => !shape.batch_invariant || shape.k == 0 || shape.k >= LIMIT,
        Kernel::Direct => true,
        Kernel::Tiled { .. } => false,
    };
    let mut best = may_be_direct.then(|| (FITTED.direct(chip, shape), None));
    each_tiling(chip, shape, &request, &mut |shape, tiling| {
        let seconds = FITTED.tiled(chip, shape, &tiling);
        if best.is_none_or(|(least, _)| seconds < least) {
            best = Some((seconds, Some(tiling)));
        }
    });
    let (seconds, tiling) = best.ok_or_else(|| {
        let kernel =
            forced.map_or("no kernel can".into(), |name| format!("the kernel {name} cannot"));
        let invariant = if shape.batch_invariant { "batch-invariant " } else { "" };
        let (math, arch) = (shape.math.name(), chip.arch);
        Error::unsupported(format!("{kernel} run this {invariant}{math} product on {arch}"))
    })?;
    let name = match (request.kernel, tiling) {
        (Kernel::Tiled { tile, width }, _) => name_of(tile, width),
        (_, Some(tiling)) => name_of(tiling.tile, tiling.sides[1]),
        (_, None) => DIRECT,
    };
    Ok(Plan { name: request.listed.unwrap_or(name), tiling, seconds })
}

/// Offers each tiling that `request` allows, with the shape as that tiling sees it.
fn each_tiling(
    chip: &Chip,
    shape: &Shape,
    request: &Request,
    offer: &mut dyn FnMut(&Shape, Tiling),
) {
    let sizes = [shape.sides[0], shape.sides[1], shape.k, shape.batch];
    if !sizes.iter().all(|size| (1..LIMIT).contains(size)) {
        return;
    }
    let chosen = || TILES.iter().filter(|tile| tile.is_chosen(chip, shape.math));
    // A row's bits depend on the instruction and on how k is cut, but not on the tile.
    let fastest = chosen().next().map(|tile| tile.instruction());
    for tile in TILES {
        let is_wanted = match request.kernel {
            Kernel::Any if shape.batch_invariant && Some(tile.instruction()) != fastest => false,
            Kernel::Any => tile.is_chosen(chip, shape.math),
            Kernel::Direct => false,
            Kernel::Tiled { tile: forced, .. } => forced == tile && tile.runs(chip, shape.math),
        };
        for swapped in request::allowed(request.swap).filter(|_| is_wanted) {
            let shape = &if swapped { shape.swapped() } else { *shape };
            let is_forced = matches!(request.kernel, Kernel::Tiled { .. });
            Candidates { chip, shape, tile, swapped, request }.each(&mut |tiling| {
                if is_forced || (tiling.variant(shape).is_chosen(chip) && !tiling.has_idle_twin()) {
                    offer(shape, tiling);
                }
            });
        }
    }
}

impl Plan {
    pub fn describe(&self, chip: &Chip, shape: &Shape) -> Facts {
        let mut facts = Facts::new().with("arch", chip.arch.to_string()).with("kernel", self.name);
        if let Some(tiling) = &self.tiling {
            let pair = |sides: &[u32]| format!("{}x{}", sides[0], sides[1]);
            let mut repacked = tiling.repacked;
            if tiling.swapped {
                repacked.reverse();
            }
            facts = facts
                .with("tile", format!("{}x{}", pair(&tiling.sides), tiling.tile.depth(shape.math)))
                .with("stages", tiling.stages)
                .with("cluster", pair(&tiling.cluster))
                .with("cluster_splits", tiling.cluster[2])
                .with("grid", pair(&tiling.tiles))
                .with("splits", tiling.splits)
                .with("waves", f64::from(tiling.work_tiles) / f64::from(tiling.slots))
                // The released names of stream-K and affinity.
                .with("relayed", tiling.head > 0)
                .with("seated", tiling.affinity)
                .with("swapped", tiling.swapped)
                .with("repacks_a", repacked[0])
                .with("repacks_b", repacked[1]);
        }
        facts.with("modelled_seconds", self.seconds)
    }
}
