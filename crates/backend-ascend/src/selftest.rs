//! What a kernel must get right on a device before it is trusted there.
//!
//! The probes take each path of the kernel, on ragged edges and at odd addresses.

use crossgemm_api::backend::Memory;
use crossgemm_api::quant::{Codebook, ScaleType, Scheme, Shift};
use crossgemm_api::{Activation, DType, Error, ErrorKind, Layout, Result};

use crate::acl::Entry;
use crate::kernel::{BLOCKS, Block, Kernel, REORDER_SPAN};
use crate::launch::{Entries, Launcher};
use crate::plan::Target;
use crate::plan::tiling::{Raster, Tiling};
use crate::probe::{Probe, Scales, mixture};

/// The kernel whose self-test decides whether a device is accepted at all.
pub const FIRST: Kernel = Kernel::Gemm(DType::F16, BLOCKS[0]);

/// Groups of 40 rows: a short one, an empty one, one whose end falls, and three rows after the last.
const ENDS: &[i32] = &[3, 3, 36, -5, 37];

const REMEDY: &str = "check the device with `npu-smi info`, then see docs/ascend.md";

/// Tests `kernel`. The outer error is the device's, and the inner one a wrong result.
pub fn run(
    launcher: &Launcher,
    mut target: Target,
    kernel: Kernel,
    entries: Entries,
) -> Result<Result<()>> {
    // With few cores, each takes several pieces and so reuses its buffers.
    target.chip.cores = 2;
    target.cube_relu = matches!(kernel, Kernel::Gemm(..));
    // The widened weights then take several panels.
    target.chip.l2_bytes = 64 << 10;
    let raster = Raster::Grid { rows: 1, cols: 1 };
    target.tiling = Some(Tiling { block: BLOCKS[0], step_k: 4, raster });
    let whole =
        |probes: Vec<Probe>| Vec::from_iter(probes.into_iter().map(|probe| (probe, target)));
    let probes = match kernel {
        Kernel::Gemm(input, block) => {
            let tiled = |(probe, tiling)| (probe, Target { tiling, ..target });
            let mut probes = Vec::from_iter(cube_probes(input, block).into_iter().map(tiled));
            // Summing the parts takes the epilogue, so the first kernel has this in that one's test.
            probes.extend((kernel != FIRST).then(|| split_probe(input, block, target)));
            probes
        }
        Kernel::Epilogue => {
            [whole(epilogue_probes()), vec![split_probe(DType::F16, BLOCKS[0], target)]].concat()
        }
        Kernel::Repack => whole(repack_probes()),
        Kernel::Widen => whole(widen_probes()),
        Kernel::Reorder => whole(reorder_probes()),
        Kernel::Route | Kernel::Gather => {
            return explained(kernel, "a mixture", mixture::run(launcher, target, entries));
        }
    };
    for (probe, target) in probes {
        let what = format!("{} times {} into {}", probe.a, probe.b, probe.output);
        if let Err(wrong) = explained(kernel, &what, probe.run(launcher, target, entries))? {
            return Ok(Err(wrong));
        }
    }
    Ok(Ok(()))
}

/// Adds the kernel, `what` it was computing and a remedy to either error of a probe.
fn explained(kernel: Kernel, what: &str, outcome: Result<Result<()>>) -> Result<Result<()>> {
    let failed = |error: Error| {
        let postponed = |remedy| format!("cannot have its self-test: {error}; {remedy}");
        let fate = match error.kind() {
            ErrorKind::OutOfMemory => postponed("free some device memory"),
            ErrorKind::Unavailable if error.to_string().contains("being captured") => {
                postponed("make the call once before the capture")
            }
            _ => format!("failed its self-test on {what}: {error}; {REMEDY}"),
        };
        Error::new(error.kind(), format!("kernel `{kernel}` {fate}"))
    };
    outcome.map(|verdict| verdict.map_err(failed)).map_err(failed)
}

/// Whether the ReLU in the cube's store lets NaN through, which the vendor does not document.
pub fn cube_relu_keeps_nan(launcher: &Launcher, target: Target, first: Entry) -> Result<bool> {
    let probe = Probe::new(DType::F16, [5, 17, 3]);
    let tiling = Tiling { block: BLOCKS[0], step_k: 1, raster: Raster::Grid { rows: 1, cols: 1 } };
    let target = Target { cube_relu: true, tiling: Some(tiling), ..target };
    let probe = Probe { activation: Activation::Relu, specials: true, ..probe };
    Ok(probe.run(launcher, target, &|_| Ok(first))?.is_ok())
}

fn cube_probes(input: DType, block: Block) -> Vec<(Probe, Option<Tiling>)> {
    // A whole tile and three ragged ones, of which the last needs barriers; three panels of k.
    let (m, n, k) = (block.m + 17, block.n + 21, 2 * block.max_step_k * block.k(input) + 5);
    let plain =
        Probe { c: Layout::strided(m, n, n as isize + 3, 1), ..Probe::new(input, [m, n, k]) };
    let (a, b) = (Layout::col_major(m, k), Layout::col_major(k, n));
    let mut probes = [plain, Probe { a, ..plain }, Probe { b, ..plain }, Probe { a, b, ..plain }];
    if input != DType::I8 {
        let bias = Some((DType::F32, 1));
        probes[0] = Probe { specials: true, ..probes[0] };
        probes[1] = Probe { output: DType::F16, specials: true, ..probes[1] };
        probes[2] = Probe { output: DType::BF16, specials: true, bias, ..probes[2] };
        probes[3] = Probe { activation: Activation::Relu, bias, ..probes[3] };
    }
    let rasters = [
        Raster::Grid { rows: 1, cols: 1 },
        Raster::Swizzled { cores: 1, group_m: 1 },
        Raster::Grid { rows: 2, cols: 2 },
        Raster::Swizzled { cores: 2, group_m: 2 },
    ];
    let tiling = |raster| Some(Tiling { block, step_k: block.max_step_k, raster });
    let mut probes: Vec<_> = probes.into_iter().zip(rasters.map(tiling)).collect();

    // A batch of single rows, which the cube runs in a mode of their own, and an idle core.
    let rows = Probe::new(input, [1, 19, 3]);
    let [a, b, c] = [rows.a, rows.b, rows.c].map(|layout| layout.stacked(3));
    probes.push((Probe { a, b, c, ..rows }, tiling(Raster::Swizzled { cores: 4, group_m: 1 })));

    if input.size() == 2 {
        let memory = [Memory::Device, Memory::Host, Memory::Device, Memory::Device];
        probes
            .push((Probe { nz: true, memory, ..Probe::new(input, [3, n, k]) }, tiling(rasters[1])));
    }

    let bias = (input != DType::I8).then_some((DType::F32, 1));
    let groups = Probe { bias, ..Probe::new(input, [40, 35, 3]) }.grouped(ENDS);
    probes.push((groups, tiling(Raster::Swizzled { cores: 2, group_m: 1 })));
    probes
}

/// A batch whose k is cut into three parts, of which the last is short.
fn split_probe(input: DType, block: Block, target: Target) -> (Probe, Target) {
    let one = Probe::new(input, [5, 19, 150]);
    let [a, b, c] = [one.a, one.b, one.c].map(|layout| layout.stacked(2));
    let tiling = Tiling { block, step_k: 1, raster: Raster::Swizzled { cores: 2, group_m: 1 } };
    (Probe { a, b, c, ..one }, Target { tiling: Some(tiling), splits: 3, ..target })
}

fn epilogue_probes() -> Vec<Probe> {
    let (m, n) = (83, 261);
    let c = Layout::strided(m, n, n as isize + 3, 1);
    let plain = Probe { c, alpha: 0.5, specials: true, ..Probe::new(DType::F16, [m, n, 7]) };
    let scaled = Probe { beta: -2.0, ..plain };
    let integers = Probe { c, alpha: 0.0, beta: 1.0, ..Probe::new(DType::I8, [m, n, 7]) };
    let small = Probe { bias: Some((DType::F16, 1)), ..Probe::new(DType::F16, [40, n, 7]) };
    let gated = Probe { gated: true, residual: Some(DType::BF16), ..small };
    let int8 = |columns| Probe {
        input: DType::I8,
        scales: Some(Scales { columns, along_k: false }),
        ..small
    };
    vec![
        Probe { bias: Some((DType::F32, 1)), ..plain },
        Probe { output: DType::F16, bias: Some((DType::BF16, 1)), ..scaled },
        Probe { output: DType::BF16, bias: Some((DType::F16, 1)), ..scaled },
        Probe { activation: Activation::Relu, ..scaled },
        Probe { activation: Activation::Gelu, ..plain },
        Probe { activation: Activation::Silu, ..plain },
        Probe { alpha: 0.0, ..plain },
        integers,
        Probe { activation: Activation::GeluTanh, ..plain },
        Probe { activation: Activation::SwigluOai, ..gated },
        Probe { activation: Activation::Silu, ..gated }.grouped(ENDS),
        int8(1),
        Probe { gated: true, ..int8(128) },
    ]
}

fn widen_probes() -> Vec<Probe> {
    let (m, n, k) = (40, 261, 133);
    let weights = |input, bits, codebook, group, shift| Probe {
        scheme: Some(Scheme::new(bits, codebook, group, ScaleType::F32).with_shift(shift)),
        ..Probe::new(input, [m, n, k])
    };
    let scaled = |input, columns, along_k| Probe {
        output: DType::F32,
        scales: Some(Scales { columns, along_k }),
        ..Probe::new(input, [m, n, k])
    };
    vec![
        // The last group is one byte that holds one code.
        weights(DType::F16, 4, Codebook::Unsigned, 66, Shift::ZeroPoint).grouped(ENDS),
        weights(DType::BF16, 6, Codebook::Unsigned, 16, Shift::Offset),
        weights(DType::F32, 8, Codebook::Signed, k, Shift::None),
        // k runs across A and down B, and then the other way.
        scaled(DType::F8E4M3, 128, true),
        Probe {
            a: Layout::col_major(m, k),
            b: Layout::col_major(k, n),
            ..scaled(DType::I8, 1, true)
        },
        scaled(DType::F8E5M2, 1, false),
    ]
}

fn reorder_probes() -> Vec<Probe> {
    let scheme = Some(Scheme::new(4, Codebook::Signed, 128, ScaleType::F32));
    let reordered = |input, sides| Probe { scheme, reordered: true, ..Probe::new(input, sides) };
    let one = reordered(DType::F32, [3, 5, 133]);
    vec![
        Probe { specials: true, ..reordered(DType::F16, [40, 5, 133]) }.grouped(ENDS),
        // One A meets two orders.
        Probe { a: one.a.batched(2, 0), b: one.b.stacked(2), c: one.c.stacked(2), ..one },
        // A full span and a ragged one.
        reordered(DType::BF16, [2, 3, REORDER_SPAN + 37]),
    ]
}

fn repack_probes() -> Vec<Probe> {
    let (m, n, k) = (70, 5, 1100);
    let plain = Probe::new(DType::F16, [m, n, k]);
    let strided = Layout::strided;
    vec![
        // Single elements in bursts, and whole rows one at a time.
        Probe { a: strided(m, k, 2 * k as isize, 2), b: strided(k, n, -(n as isize), 1), ..plain },
        // Long rows, and an output with gaps.
        Probe { a: strided(m, k, -(k as isize), 1), c: strided(m, n, 3 * n as isize, 2), ..plain },
        // A pitch beyond TLOAD's 16 bits.
        Probe { a: strided(3, k, 70_001, 1), ..Probe::new(DType::F16, [3, n, k]) },
        // Rows so long that the cube reads them in segments.
        Probe::new(DType::F16, [2, 2, 66_000]),
    ]
}
