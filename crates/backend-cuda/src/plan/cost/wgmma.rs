//! The time of the `wgmma` kernel: the busiest SM's, or the chip's if L2, memory or power is the limit.

use super::{Model, flag, limited_by};
use crate::chip::Chip;
use crate::kernel::{StorePath, Wgmma};
use crate::plan::Tiling;
use crate::shape::Shape;

const LINE: f64 = Wgmma::LINE as f64;

/// One k tile of one block.
struct KTile {
    /// The cycles of the Tensor Cores alone.
    tensor: f64,
    /// The cycles of the SM, and those that a second block would overlap.
    cycles: f64,
    latency: f64,
    /// What it asks of L2.
    l2_bytes: f64,
}

/// The share of lines that straddle two of the cache's, if they start on multiples of `bytes`.
fn straddled(bytes: u32) -> f64 {
    1.0 - f64::from(1 << (bytes | Wgmma::LINE).trailing_zeros()) / LINE
}

fn straddled_loads(shape: &Shape, tiling: &Tiling, index: usize) -> f64 {
    let lines = if tiling.repacked[index] { 0 } else { shape.inputs[index].alignment.into() };
    // The boxes of a side-major input start where its tiles do.
    straddled(lines | if tiling.k_major[index] { 0 } else { 2 * tiling.sides[index] })
}

impl Model {
    fn k_tile(&self, shape: &Shape, tiling: &Tiling) -> KTile {
        let (mut arrivals, mut straddling, mut l2_lines) = (0.0, 0.0, 0.0);
        for index in 0..2 {
            let (side, k_major) = (tiling.sides[index], tiling.k_major[index]);
            let width = if k_major { 1 } else { Wgmma::BOX_WIDTH };
            let loaded = f64::from(side.min(shape.sides[index] as u32).next_multiple_of(width));
            let straddled = straddled_loads(shape, tiling, index);
            let own = loaded / f64::from(tiling.cluster[1 - index]);
            arrivals += loaded;
            straddling += own * straddled;
            l2_lines += own * (1.0 + self.straddled_l2 * straddled);
        }
        // A narrow instruction waits for its operands from shared memory.
        let width = tiling.sides[1].next_multiple_of(tiling.instruction_step(shape));
        let [m, n] = [tiling.sides[0], width].map(f64::from);
        let tensor = m / 16.0 * (n / 2.0).max(16.0 + n / 4.0);
        let arrival =
            arrivals * self.arrival + self.multicast * f64::from(tiling.sharers().ilog2()).sqrt();
        KTile {
            tensor,
            cycles: limited_by([
                tensor * self.tensor,
                arrival,
                straddling * self.straddled_request,
            ]),
            latency: limited_by([self.round_trip / f64::from(tiling.stages), self.least_k_tile]),
            l2_bytes: l2_lines * LINE,
        }
    }

    /// The bytes that a block stores of one tile, and the cycles that this takes.
    fn tile_store(&self, shape: &Shape, tiling: &Tiling, form: &Wgmma) -> (f64, f64) {
        let side = |i: usize| f64::from(tiling.sides[i]).min(shape.sides[i] as f64);
        let (elements, store) =
            (side(0) * side(1) / f64::from(tiling.cluster[2]), tiling.store(shape));
        let each = if tiling.splits > 1 { 4.0 } else { shape.output_bytes_each() };
        let lines =
            straddled((f64::from(tiling.sides[usize::from(!store.transposed)]) * each) as u32);
        let bytes =
            elements * each * (1.0 + flag(store.addend)) * (1.0 + self.straddled_memory * lines);
        let accumulators = f64::from(form.strips * tiling.sides[1] / 2 / tiling.cluster[2]);
        let arithmetic = match store.path {
            StorePath::Plain => accumulators * self.rolled * 1.5 * flag(store.word_bytes < 16),
            StorePath::Linear => accumulators * self.unrolled,
            StorePath::Activated => accumulators * self.unrolled * 2.0,
            StorePath::Fused => accumulators * self.rolled * (1.0 + flag(store.word_bytes < 16)),
            StorePath::General => {
                (elements + 128.0 * accumulators) * self.general_store * (1.0 + flag(store.addend))
            }
        };
        let rounds = flag(store.addend)
            * f64::from(tiling.fillings(shape, form).div_ceil(tiling.buffers) - 1);
        (bytes, self.store + bytes * self.store_byte + arithmetic + 2.0 * rounds * self.own_trip)
    }

    /// The cycles to add up partial sums, which are many if the helpers of stream-K cannot keep up.
    fn fix_up(&self, tiling: &Tiling, form: &Wgmma, k_tile: &KTile) -> f64 {
        let passing = f64::from(tiling.sides[0] * tiling.sides[1] * 4) * self.partial_byte;
        let Some([shared, helpers]) = tiling.stream_k() else {
            let others = 1.0 - 1.0 / f64::from(tiling.cluster[2]);
            return flag(others > 0.0) * self.cluster_split * f64::from(tiling.cluster[2]).sqrt()
                + others * passing;
        };
        let head = f64::from(tiling.head) * k_tile.cycles;
        let each = if form.ping_pong { limited_by([head, 2.0 * passing]) } else { head + passing };
        let lag = f64::from(shared.div_ceil(helpers)) * each
            - (tiling.k_tiles as f64 * k_tile.cycles - head);
        let is_hidden = form.ping_pong && tiling.work_tiles > tiling.slots;
        let trips = form.strips * tiling.sides[1].div_ceil(form.fix_up_columns());
        self.stream_k
            + lag.max(0.0)
            + (passing + f64::from(trips) * self.own_trip) * flag(!is_hidden)
    }

    pub(super) fn wgmma(&self, chip: &Chip, shape: &Shape, tiling: &Tiling, form: &Wgmma) -> f64 {
        let (k_tile, (tile_bytes, store)) =
            (self.k_tile(shape, tiling), self.tile_store(shape, tiling, form));
        let (size, k_tiles) = (tiling.cluster_size(), tiling.k_tiles as f64);
        let blocks = f64::from(tiling.work_tiles) * f64::from(size);
        let clusters = chip.clusters[size as usize - 1];
        let (paired, average) = (tiling.blocks > 1, blocks / f64::from(chip.sms));
        // The tiles of the busiest block and of the busiest SM, and what stream-K takes off them.
        let waves = f64::from(tiling.work_tiles.div_ceil(tiling.slots));
        let per_sm = f64::from(tiling.work_tiles.div_ceil(clusters));
        let saved = f64::from(tiling.head) / k_tiles * (1.0 + flag(paired && per_sm > waves));

        let share = per_sm - saved + self.crowding * average * flag(paired && per_sm == 1.0);
        let multiplying = k_tiles * (share * k_tile.cycles).max((waves - saved) * k_tile.latency);
        // Another consumer or block may multiply while one stores.
        let (hidden, stops) = match form.ping_pong || per_sm > waves {
            true => ((per_sm - 1.0) * store, 0.0),
            // A store is prepared during the main loop, and its end drains while the next tile starts.
            false => (0.0, (waves - 1.0) * store * 0.6),
        };
        let cycles = (multiplying * multiplying + hidden * hidden).sqrt() + stops;

        let l2_bytes = blocks * k_tiles * k_tile.l2_bytes;
        let inputs = [0, 1].map(|index| shape.input_bytes(index));
        let shared = inputs[0] * flag(tiling.tiles[1] > 1) + inputs[1] * flag(tiling.tiles[0] > 1);
        let link = shared * self.link_byte * flag(!tiling.affinity);

        let filled = match waves > 1.0 {
            true => f64::from(tiling.work_tiles) / f64::from(tiling.slots) / (waves - saved),
            false => average / (per_sm - saved),
        };
        let thin =
            (1.0 - filled).max(0.0) * if waves > 1.0 { self.thin_waves } else { self.thin_wave };
        let wave_bytes = blocks * tile_bytes / waves;
        let starved = 1.0 - k_tile.tensor * self.tensor / k_tile.cycles;
        let readers =
            |i: usize| f64::from(tiling.tiles[1 - i].min(4) - 1) * flag(tiling.splits == 1);
        let waste = |i: usize| {
            self.straddled_memory * straddled_loads(shape, tiling, i)
                + self.drift * starved * readers(i)
        };
        let ahead = |i: usize| {
            flag(tiling.read_once[i]) * f64::from(tiling.prefetched[i]).min(k_tiles)
                / k_tiles
                / waves
        };
        let read = (0..2)
            .map(|i| {
                inputs[i] * (self.memory + thin + waste(i) - self.prefetch.min(1.0) * ahead(i))
            })
            .sum::<f64>();
        let memory = (read + wave_bytes * (waves - 0.5)) / chip.bandwidth;

        // Each strip of A is read anew, which costs narrow tiles some power.
        let effort = k_tiles * (k_tile.tensor + f64::from(tiling.sides[0]) / 12.0);
        let powered =
            effort * ((per_sm - saved) * self.power_busiest + average * self.power_average);
        let power = (powered + stops * self.tensor) / chip.hertz + l2_bytes * self.power_byte;
        let fed = limited_by([cycles / chip.hertz, l2_bytes * self.l2_byte, memory]) + link;

        // The kernel that adds splits hides what affinity costs.
        self.late_start * flag(!paired) * (1.5 * average).min(1.0)
            + self.affinity_start * flag(tiling.affinity && tiling.splits == 1)
            + limited_by([fed.powi(4), power.powi(4)]).sqrt().sqrt()
            + (self.last_store * store + self.fix_up(tiling, form, &k_tile)) / chip.hertz
    }
}
