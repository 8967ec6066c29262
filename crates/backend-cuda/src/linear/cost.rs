//! The modelled time of a linear kernel.
//!
//! The constants are fitted to forced tilings on an H200, as `gpu-ratios quantised --kernel` times them.
//! Those for 16-bit weights are estimates.

use super::{Tiling, Work};
use crate::chip::Chip;
use crate::kernel::{Codes, Decoder};
use crate::plan::limited_by;

impl Work {
    /// The groups that are likely to have rows.
    pub(super) fn likely_groups(&self) -> f64 {
        let (groups, m) = (f64::from(self.groups.max(1)), self.m as f64);
        (groups * (1.0 - (-m / groups).exp())).max(1.0)
    }

    /// The rows of tiles that those make, if their sizes fall off as in a geometric distribution.
    pub(super) fn likely_strips(&self, width: u32) -> f64 {
        let goes_on = 1.0 - self.likely_groups() / self.m as f64;
        self.likely_groups() / (1.0 - goes_on.max(0.0).powi(width as i32))
    }

    /// The cycles of a k tile.
    pub(super) fn k_tile(&self, tiling: &Tiling) -> f64 {
        // Two stages do not cover a load.
        let waiting = if tiling.stages < 3 { 435.0 } else { 0.0 };
        if tiling.form.is_tall {
            return waiting + 150.0 + 4.6 * self.rows(tiling);
        }
        if self.math.size() == 1 {
            return waiting + 380.0 + 6.0 * self.rows(tiling);
        }
        if tiling.form.is_skinny() {
            let (reading, each_row) = match tiling.decoder {
                Decoder::Int4Sums(_) => (440.0, 11.0),
                Decoder::Widening(Codes::Int4) => (490.0, 45.0),
                Decoder::Widening(Codes::Int6) => (760.0, 28.0),
                Decoder::Widening(Codes::Int8 | Codes::Fp8) => (550.0, 19.0),
                Decoder::Widening(Codes::Table) => (800.0, 20.0),
                _ => (540.0, 14.0),
            };
            return waiting + reading + each_row * self.rows(tiling);
        }
        let reading: f64 = match tiling.decoder {
            Decoder::Strided(_) | Decoder::Packed(_) => 500.0,
            Decoder::Int4Sums(_) | Decoder::Mxfp4 => 675.0,
            Decoder::Int4(_, 1) => 960.0,
            Decoder::Int4(..) => 1160.0,
            Decoder::Widening(_) => 1330.0,
        };
        waiting + reading.hypot(3.75 * f64::from(self.decoder.steps()) * self.rows(tiling))
    }

    /// The rows that a tile multiplies, on average.
    fn rows(&self, tiling: &Tiling) -> f64 {
        let share = self.m.div_ceil(tiling.tiles[0] as usize).min(tiling.width as usize) as u32;
        let rows = if self.groups > 0 { share } else { tiling.width };
        if tiling.form.is_tall {
            // A tile of two strips has a shallower pipeline, even where it uses one.
            return f64::from(rows.max(tiling.width * 3 / 4).max(128));
        }
        let mut widths = tiling.form.instruction_widths(self.math);
        let chunk = widths.clone().last().unwrap_or(tiling.width);
        // Where the groups nearly fill a chunk on average, many of them need a second.
        let rows = if self.groups > 0 && chunk < tiling.width { rows * 5 / 4 } else { rows };
        f64::from(widths.find(|&width| width >= rows).unwrap_or(rows.next_multiple_of(chunk)))
    }

    /// The cycles to add up a tile that stream-K has cut into `parts`.
    pub(super) fn fix_up(&self, width: u32, parts: f64) -> f64 {
        let (width, of_scales) = (f64::from(width), if self.math.size() == 1 { 26.0 } else { 0.0 });
        3740.0 + of_scales * width + parts * (340.0 + 8.0 * width)
    }

    pub(super) fn seconds(&self, chip: &Chip, tiling: &Tiling) -> f64 {
        let Tiling { cluster, clusters, shared_tiles, k_tiles_each, tiles, .. } = *tiling;
        let (rows, k_tiles) = (self.rows(tiling), f64::from(self.k_tiles));
        let busy_clusters = if shared_tiles > 0 { clusters } else { clusters.min(tiles[2]) };
        let blocks = tiling.cluster_blocks();
        let is_paired = busy_clusters * cluster > chip.clusters[blocks as usize - 1] * blocks;
        // Clusters that start while the kernel before still runs are often placed two on an SM.
        let is_crowded = tiling.form.blocks > 1 && 2 * busy_clusters > chip.sms;
        let crowding = if is_crowded { 0.09 * f64::from(tiling.cluster_splits - 1) } else { 0.0 };
        // Two blocks on an SM fill each other's gaps. A long decoder leaves fewer, and a table's shuffles none.
        let pairing = match tiling.form.is_skinny() {
            true if self.k_tile(tiling) < 700.0 => 1.55,
            true if tiling.decoder == Decoder::Widening(Codes::Table) => 1.95,
            true => 1.64,
            false => 1.74,
        };
        let k_tile = self.k_tile(tiling) * if is_paired { pairing } else { 1.0 + crowding };
        let store = rows * if self.is_staged(tiling) { 10.0 } else { 44.0 };
        let waves = f64::from((tiles[2] - shared_tiles).div_ceil(clusters));
        let mut busy = waves * (k_tiles * k_tile + store);
        let mut ends =
            100.0 + 200.0 * f64::from(cluster - 1) + if is_paired { 1220.0 } else { 0.0 };
        if shared_tiles > 0 {
            busy += f64::from(k_tiles_each) * k_tile + store;
        }
        // Whether a share of stream-K straddles two tiles. It then has two fix-ups.
        let is_straddled = tiling.cluster_splits == 1 && !self.k_tiles.is_multiple_of(k_tiles_each);
        if tiling.cluster_splits > 1 {
            ends += 2130.0 + 6.0 * rows * f64::from(tiling.cluster_splits);
        } else if shared_tiles > 0 {
            ends += self.fix_up(tiling.width, f64::from(self.k_tiles.div_ceil(k_tiles_each)));
            if is_straddled {
                ends += self.fix_up(tiling.width, 1.0);
            }
        }
        let matrix_bytes = 2.0 * self.across as f64 * k_tiles * f64::from(self.tile_bytes);
        // Tiles whose shares start at different k no longer find each other's weights in L2.
        let rereads = match is_straddled && self.groups == 0 {
            true => f64::from((tiles[0].min(4) - 1) * shared_tiles) / f64::from(tiles[2]),
            false => 0.0,
        };
        let memory = (1.24 + rereads) * self.likely_groups() * matrix_bytes / chip.bandwidth;
        // At the power limit the clock falls, and less so if blocks share their loads.
        let steps = f64::from(tiles[2] * cluster) * k_tiles * f64::from(self.decoder.steps());
        let each_row =
            if tiling.form.is_tall { 4.6 } else { 5.1 } * if cluster > 1 { 1.0 } else { 1.025 };
        let power = steps * rows / f64::from(chip.sms) * each_row;
        ends / chip.hertz + limited_by([busy / chip.hertz, power / chip.hertz, memory])
    }
}
