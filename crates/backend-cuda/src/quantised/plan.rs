//! Which way a product with quantised weights takes. Its times are modelled, and not fitted.

use crossgemm_api::backend::{Memory, Operand, Role, Spec};
use crossgemm_api::quant::Scheme;
use crossgemm_api::{DType, Error, Facts, Layout, Result};

use super::weights::{STEP, STRIP, layout};
use crate::call::Call;
use crate::chip::{Arch, Chip};
use crate::driver::Geometry;
use crate::kernel::MMA_TILES;
use crate::plan;

/// The name of the kernel that decodes in registers.
pub(crate) const FUSED: &str = "quantised-mma";

/// Each pass of that kernel decodes anew, so for more rows a decoded panel is faster.
const MOST_FUSED_ROWS: usize = 64;
/// The fewest warps that share the steps of a block, if it has so many.
const LEAST_WARPS: usize = 4;
/// The bytes of one warp's sums of one row, as in `quantised_mma.cu`.
const SUMS_BYTES: usize = 4 * (2 * STRIP + 4);

/// The most scratch memory for a panel of decoded weights, unless 256 columns take more.
const PANEL_BYTES: usize = 32 << 20;

/// The weights that an SM decodes in a cycle, and the time of a launch.
const WEIGHTS_PER_CYCLE: f64 = 16.0;
const LAUNCH_SECONDS: f64 = 3e-6;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Plan {
    /// Each of the `passes` takes so many `tiles` of 8 rows.
    Fused { tiles: u32, passes: u32, size: Geometry },
    /// The columns of C in each. They depend on nothing but the weights, as batch invariance needs.
    Panels { columns: usize },
}

impl Plan {
    pub fn new(chip: &Chip, spec: &Spec) -> Result<Self> {
        let ([outer, batch, m, n], k, halves) =
            (spec.extent(), spec.k(), 1 + spec.up().iter().len());
        let tiles = MMA_TILES
            .into_iter()
            .find(|&tiles| m <= 8 * tiles as usize)
            .unwrap_or(MMA_TILES[MMA_TILES.len() - 1]);
        let (across, passes) = (n.div_ceil(2 * STRIP / halves), m.div_ceil(8 * tiles as usize));
        let blocks = i32::try_from(across.saturating_mul(passes)).ok().filter(|_| {
            chip.arch >= Arch::AMPERE
                && matches!(spec.a().dtype(), DType::F16 | DType::BF16)
                && (outer, batch) == (1, 1)
                && k > 0
                && m <= i32::MAX as usize
                && (halves == 1 || n.is_multiple_of(STRIP))
        });
        let is_wanted = match spec.kernel() {
            Some(name) => name == FUSED,
            None => m <= MOST_FUSED_ROWS && !spec.batch_invariant(),
        };
        match blocks.filter(|_| is_wanted) {
            Some(blocks) => {
                // An SM's warps are shared out among the blocks that it gets.
                let filling = if tiles < 4 { 16 } else { 12 };
                let each = filling / (blocks as usize).div_ceil(chip.sms as usize);
                let warps = each.max(LEAST_WARPS).min(k.div_ceil(STEP));
                let shared_bytes = (warps * 8 * tiles as usize * SUMS_BYTES) as u32;
                let size =
                    Geometry { shared_bytes, ..Geometry::plain(blocks as u32, 32 * warps as u32) };
                Ok(Self::Fused { tiles, passes: passes as u32, size })
            }
            None if spec.kernel() == Some(FUSED) => Err(Error::unsupported(format!(
                "the kernel {FUSED} cannot run this product on {}",
                chip.arch
            ))),
            None => {
                let most = (PANEL_BYTES / halves / row_bytes(spec).max(1) / 256).max(1) * 256;
                Ok(Self::Panels {
                    columns: n.div_ceil(n.div_ceil(most)).next_multiple_of(256).min(n),
                })
            }
        }
    }

    /// Its facts, of which `modelled_seconds` is the last, and that time.
    pub fn describe(self, chip: &Chip, spec: &Spec, scheme: Scheme) -> Result<(Facts, f64)> {
        let rows = spec.n().saturating_mul(1 + spec.up().iter().len());
        let (_, weights) = layout(scheme, [rows, spec.k()])?;
        let reading = f64::from(weights.strips) * weights.strip_bytes as f64 / chip.bandwidth;
        let decoding =
            rows as f64 * spec.k() as f64 / (WEIGHTS_PER_CYCLE * f64::from(chip.sms) * chip.hertz);
        let (facts, seconds) = match self {
            Self::Fused { tiles, passes, size } => {
                let facts = Facts::new().with("arch", chip.arch.to_string()).with("kernel", FUSED);
                let facts = facts
                    .with("rows", 8 * tiles)
                    .with("passes", passes)
                    .with("warps", size.threads / 32);
                (facts, LAUNCH_SECONDS + reading.max(decoding * f64::from(passes)))
            }
            Self::Panels { columns } => {
                let shape = Call::new(&panel(spec, 0..columns, 256))?.shape();
                let (dense, panels) =
                    (plan::choose(chip, &shape, spec.kernel())?, spec.n().div_ceil(columns));
                let facts = dense.describe(chip, &shape).with("decoded_panels", panels);
                (facts, reading + decoding + panels as f64 * (LAUNCH_SECONDS + dense.seconds))
            }
        };
        Ok((facts.with("modelled_seconds", seconds), seconds))
    }
}

/// The bytes between the decoded rows of the weights.
pub(super) fn row_bytes(spec: &Spec) -> usize {
    spec.k().next_multiple_of(STEP) * spec.a().dtype().size()
}

/// The dense call for some `columns` of C, whose weights are decoded at `address`: the gate's, then up's.
pub(super) fn panel<'a>(
    spec: &Spec<'a>,
    columns: std::ops::Range<usize>,
    address: usize,
) -> Spec<'a> {
    let ([outer, batch, m, _], dtype) = (spec.extent(), spec.a().dtype());
    let decoded = |spec: Spec<'a>| {
        let lines =
            Layout::strided(spec.k(), spec.n(), 1, (row_bytes(&spec) / dtype.size()) as isize);
        let roles = [Role::B, Role::Up].into_iter().filter(|&role| spec.operand(role).is_some());
        roles.enumerate().fold(spec, |dense, (half, role)| {
            let first =
                std::ptr::without_provenance_mut(address + half * spec.n() * row_bytes(&spec));
            dense.with_operand(role, Operand::new(dtype, lines).at(first, Memory::Device))
        })
    };
    // Packed weights cannot be cut, so the whole is dense first.
    decoded(decoded(spec.without_b_scheme()).part([0..outer, 0..batch, 0..m, columns]))
}
