//! A plan as `crossgemm plan` prints it.

use crossgemm_api::backend::Spec;
use crossgemm_api::{Facts, Result};

use super::model::PIPES;
use super::tiling::Raster;
use super::{Plan, STREAMING, Target};
use crate::chip::{Chip, L0A_BYTES, L0B_BYTES, L0C_BYTES, L1_BYTES};
use crate::kernel::Call;

/// Plans `spec` for `chip` and lists the outcome.
pub fn describe(chip: Chip, spec: &Spec) -> Result<Facts> {
    let plan = Plan::new(&STREAMING.at_once(spec).0.into(), Target::new(chip))?;
    let steps = Vec::from_iter(plan.kernels().iter().map(ToString::to_string));
    let mut facts = Facts::new()
        .with("arch", chip.name)
        .with("kernel", plan.name())
        .with("steps", steps.join(", "))
        .with("launches", plan.steps.len())
        .with("scratch_bytes", plan.scratch.iter().sum::<usize>());

    if let Some((shape, tiling, timing)) = plan.cube {
        let block = tiling.block;
        facts.set("cores", tiling.cores());
        match tiling.raster {
            Raster::Grid { rows, cols } => {
                let [down, across] = tiling.core_tiles(&shape).unwrap_or_default();
                let (m, n) = (shape.m.min(down * block.m), shape.n.min(across * block.n));
                facts.set("tile_order", "grid");
                facts.set("grid", format!("{rows}x{cols}"));
                facts.set("per_core", format!("{m}x{n}"));
            }
            Raster::Swizzled { group_m, .. } => {
                facts.set("tile_order", "swizzled");
                facts.set("band", group_m);
            }
        }
        facts.set("tiles_per_core", tiling.tiles_per_core(&shape));
        facts.set("base_block", format!("{}x{}x{}", block.m, block.n, block.k(shape.input)));
        facts.set("step_k", tiling.step_k);
        facts.set("split_k", plan.splits);
        let buffers = [
            ("l1", block.l1_bytes(), L1_BYTES),
            ("l0a", 2 * block.m * block.k_bytes, L0A_BYTES),
            ("l0b", 2 * block.n * block.k_bytes, L0B_BYTES),
            ("l0c", block.accumulators() * block.m * block.n * 4, L0C_BYTES),
        ];
        for (name, used, capacity) in buffers {
            facts.set(format!("{name}_bytes"), used);
            facts.set(format!("{name}_used_share"), used as f64 / capacity as f64);
        }
        for (pipe, share) in PIPES.into_iter().zip(timing.busy) {
            facts.set(format!("{}_busy_share", pipe.to_lowercase()), share);
        }
        facts.set("l2_hit_share", timing.l2_hits);
    }
    let cube_steps = plan.steps.iter().filter(|step| matches!(step.call, Call::Gemm(..)));
    let cube_seconds: f64 = cube_steps.map(|step| step.seconds).sum();
    let on_cube =
        plan.cube.map(|(.., timing)| timing).filter(|_| 2.0 * cube_seconds >= plan.seconds());
    Ok(facts
        .with("modelled_seconds", plan.seconds())
        .with("modelled_tflops", spec.flops() / plan.seconds() / 1e12)
        .with("bottleneck", on_cube.map_or("vector kernels", |timing| timing.bottleneck())))
}
