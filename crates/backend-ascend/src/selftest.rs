//! What a kernel must get right on a device before it is trusted there.
//!
//! The probes take each path of the kernel, on ragged edges and at odd addresses.

use crossgemm_api::{Activation, DType, Error, ErrorKind, Layout, Result};

use crate::acl::Entry;
use crate::kernel::{BLOCKS, Block, Kernel};
use crate::launch::{Entries, Launcher};
use crate::plan::Target;
use crate::plan::tiling::{Raster, Tiling};
use crate::probe::Probe;

/// The kernel whose self-test decides whether a device is accepted at all.
pub const FIRST: Kernel = Kernel::Gemm(DType::F16, BLOCKS[0]);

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
    let probes = match kernel {
        Kernel::Gemm(input, block) => cube_probes(input, block),
        Kernel::Epilogue => epilogue_probes().into_iter().map(|probe| (probe, None)).collect(),
        Kernel::Repack => repack_probes().into_iter().map(|probe| (probe, None)).collect(),
    };
    let reference =
        Tiling { block: BLOCKS[0], step_k: 4, raster: Raster::Grid { rows: 1, cols: 1 } };
    for (probe, tiling) in probes {
        let target = Target { tiling: Some(tiling.unwrap_or(reference)), ..target };
        let failed = |error: Error| {
            let remedy = match error.kind() {
                ErrorKind::OutOfMemory => Some("free some device memory"),
                ErrorKind::Unavailable if error.to_string().contains("being captured") => {
                    Some("make the call once before the capture")
                }
                _ => None,
            };
            if let Some(remedy) = remedy {
                let message =
                    format!("kernel `{kernel}` cannot have its self-test: {error}; {remedy}");
                return Error::new(error.kind(), message);
            }
            let Probe { a, b, output, .. } = probe;
            let what =
                format!("kernel `{kernel}` failed its self-test on {a} times {b} into {output}");
            Error::new(error.kind(), format!("{what}: {error}; {REMEDY}"))
        };
        if let Err(wrong) = probe.run(launcher, target, entries).map_err(failed)? {
            return Ok(Err(failed(wrong)));
        }
    }
    Ok(Ok(()))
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
    probes
}

fn epilogue_probes() -> Vec<Probe> {
    let (m, n) = (83, 261);
    let c = Layout::strided(m, n, n as isize + 3, 1);
    let plain = Probe { c, alpha: 0.5, specials: true, ..Probe::new(DType::F16, [m, n, 7]) };
    let scaled = Probe { beta: -2.0, ..plain };
    let integers = Probe { c, alpha: 0.0, beta: 1.0, ..Probe::new(DType::I8, [m, n, 7]) };
    vec![
        Probe { bias: Some((DType::F32, 1)), ..plain },
        Probe { output: DType::F16, bias: Some((DType::BF16, 1)), ..scaled },
        Probe { output: DType::BF16, bias: Some((DType::F16, 1)), ..scaled },
        Probe { activation: Activation::Relu, ..scaled },
        Probe { activation: Activation::Gelu, ..plain },
        Probe { activation: Activation::Silu, ..plain },
        Probe { alpha: 0.0, ..plain },
        integers,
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
