//! The time of the `wgmma` kernel: the busiest SM's, or the chip's if L2, memory or power is the limit.

use super::{input_bytes, limited_by};
use crate::call::{Shape, Store};
use crate::chip::Chip;
use crate::kernel::Hopper;
use crate::plan::Tiling;

// Seconds at the start: for clusters, for blocks that must wait for the last kernel's to leave, and
// for a seating, which gives up the early start.
const CLUSTER: f64 = 4.54e-8;
const LATE_START: f64 = 5.91e-7;
const SEATING: f64 = 1.33e-6;

// Cycles of a k tile: per cycle of the Tensor Cores, per byte that arrives, per line that this SM
// asks for, for multicast at all and of both inputs, at the least, and for a round trip to memory,
// which the stages share.
const TENSOR: f64 = 1.3;
const ARRIVAL: f64 = 0.014;
const REQUEST: f64 = 0.418;
const MULTICAST: f64 = 130.0;
const DOUBLE_MULTICAST: f64 = 35.0;
const LEAST_TURN: f64 = 164.0;
const ROUND_TRIP: f64 = 1440.0;

// What a line that straddles two of the cache's adds to arrivals, requests and L2's work.
const STRADDLED_ARRIVAL: f64 = 0.0382;
const STRADDLED_REQUEST: f64 = 6.65;
const STRADDLED_L2: f64 = 1.76;
// For an input that is contiguous along its side: a factor on those, and the requests for each box.
const STRADDLED_ACROSS: f64 = 1.2;
const BOX: f64 = 12.0;
// What 64-byte boxes add to requests, and in cycles to the least turn.
const NARROW_REQUEST: f64 = 13.0;
const NARROW_TURN: f64 = 83.4;
// What an SM's share grows by if it may get two blocks while another gets none.
const CROWDING: f64 = 0.279;

// Cycles to store a tile, at all, per byte and per sum in a thread: if all consumers stop for it, if
// another consumer or block goes on, and if it is the last.
const TILE: f64 = 597.0;
const STORE: f64 = 0.0287;
const HIDDEN_TILE: f64 = 581.0;
const HIDDEN_STORE: f64 = 0.0284;
const HIDDEN_SUM: f64 = 12.1;
const LAST_STORE: f64 = 0.01;
const LAST_SUM: f64 = 1.23;
// Cycles per sum for unaligned rows, and per sum and per element for the general way.
const UNALIGNED_SUM: f64 = 56.7;
const GENERAL_SUM: f64 = 58.6;
const GENERAL_STORE: f64 = 1.07;
// Cycles per sum for GELU or SiLU, in unrolled and in rolled code; from `gpu-ratios epilogue`.
const ACTIVATION: f64 = 22.0;
const ROLLED_ACTIVATION: f64 = 50.0;
// Cycles for a relay, at all and per byte that one helper passes on.
const RELAY: f64 = 3820.0;
const PASS: f64 = 0.0883;

// Seconds per byte from L2, and the share of that for B, which neighbouring blocks ask for together.
const L2_BYTE: f64 = 6.28e-14;
const MERGED: f64 = 0.928;
// Seconds per byte across the link between L2's halves, which a seating avoids.
const LINK_BYTE: f64 = 6.17e-14;
// The time of a byte over that at memory's peak rate: read, and written by the last wave.
const READ: f64 = 1.08;
const LAST_WRITE: f64 = 0.691;
// What reads lose to the vacant share of several waves and of one, and to taking only 128 bytes of
// each row of an input that is contiguous along its side.
const THIN_WAVES: f64 = 0.458;
const THIN_WAVE: f64 = 0.0868;
const SHORT_READ: f64 = 0.0369;
// At the power limit the clock falls, so that loads keep up. Cycles then, per cycle of the Tensor
// Cores of the busiest SM and of the average one, and per cycle of a stop; seconds per byte of A.
const POWER_BUSIEST: f64 = 1.33;
const POWER_AVERAGE: f64 = 0.136;
const POWER_STOP: f64 = 1.42;
const POWER_A_BYTE: f64 = 9e-15;
// Over many waves blocks drift apart, until L2 no longer holds what they share. Seconds per byte
// that they ask of it then, and the waves by which half of that shows.
const DRIFT_BYTE: f64 = 8e-15;
const DRIFT_WAVES: f64 = 64.0;

const LINE: f64 = Hopper::LINE as f64;

fn flag(yes: bool) -> f64 {
    f64::from(u8::from(yes))
}

/// One k tile of one block.
struct Turn {
    /// The cycles of the Tensor Cores alone.
    tensor: f64,
    /// The cycles of the SM, and those that a second block would overlap.
    cycles: f64,
    latency: f64,
    /// What it asks of L2, for A and for B.
    l2_bytes: [f64; 2],
}

impl Turn {
    fn new(shape: &Shape, tiling: &Tiling) -> Self {
        // Lines of 128 bytes, weighted for each of their three uses.
        let (mut arrivals, mut requests, mut narrow) = (0.0, 0.0, 0.0);
        let l2_bytes = [0, 1].map(|index| {
            let (side, along_k) = (tiling.tile.sides[index], tiling.along_k[index]);
            let width = if along_k { 1 } else { Hopper::box_width(side) };
            let loaded = f64::from(side.min(shape.sides[index] as u32).next_multiple_of(width));
            let alignment = f64::from(shape.inputs[index].alignment);
            let (weight, boxes) =
                if along_k { (1.0, 0.0) } else { (STRADDLED_ACROSS, loaded / f64::from(width)) };
            let straddled = weight * flag(!tiling.repacked[index]) * (1.0 - alignment / LINE);
            let (own, is_narrow) =
                (loaded / f64::from(tiling.cluster[1 - index]), flag(width == 32));
            arrivals += loaded * (1.0 + STRADDLED_ARRIVAL * straddled);
            requests += own * (1.0 + STRADDLED_REQUEST * straddled + NARROW_REQUEST * is_narrow);
            requests += boxes * BOX;
            narrow += is_narrow;
            own * LINE * (1.0 + STRADDLED_L2 * straddled)
        });
        let ([m, n], size) = (tiling.tile.sides.map(f64::from), tiling.cluster_size());
        // A narrow instruction waits for its operands from shared memory.
        let tensor = m / 16.0 * (n / 2.0).max(16.0 + n / 4.0);
        let arrival = arrivals * LINE * ARRIVAL + MULTICAST * flag(size > 1);
        let busy = limited_by([tensor * TENSOR, arrival, requests * REQUEST]);
        let trip = ROUND_TRIP / f64::from(tiling.stages);
        Self {
            tensor,
            cycles: busy + DOUBLE_MULTICAST * flag(!tiling.cluster.contains(&1)),
            latency: limited_by([trip, LEAST_TURN + NARROW_TURN * narrow]),
            l2_bytes,
        }
    }
}

/// The storing of one tile.
struct Output {
    bytes: f64,
    /// Its cycles if all consumers stop for it, if others go on, and if it is the last.
    stop: f64,
    hidden: f64,
    last: f64,
}

impl Output {
    fn new(shape: &Shape, tiling: &Tiling, form: &Hopper) -> Self {
        let side = |i: usize| f64::from(tiling.tile.sides[i]).min(shape.sides[i] as f64);
        let (elements, sums, split) = (side(0) * side(1), f64::from(form.sums), tiling.splits > 1);
        let bytes = elements * if split { 4.0 } else { shape.output_size as f64 };
        let store = if split { Store::Vectors } else { shape.stores[0] };
        let unrolled = store == Store::Vectors
            && shape.output_size == shape.math.size()
            && tiling.is_activated(shape);
        let activation = if unrolled { ACTIVATION } else { ROLLED_ACTIVATION };
        let cycles = |per_byte: f64| {
            flag(shape.slow_activation && !split) * sums * activation
                + match store {
                    Store::Vectors => bytes * per_byte,
                    Store::Unaligned => sums * UNALIGNED_SUM,
                    Store::General => sums * GENERAL_SUM + elements * GENERAL_STORE,
                }
        };
        Self {
            bytes,
            stop: TILE + cycles(STORE),
            hidden: HIDDEN_TILE + HIDDEN_SUM * sums + cycles(HIDDEN_STORE),
            last: LAST_SUM * sums + cycles(LAST_STORE),
        }
    }
}

/// The cycles that a relay adds, which are many if its helpers cannot keep up.
fn relay_cycles(tiling: &Tiling, form: &Hopper, turn: &Turn) -> f64 {
    let Some([units, helpers]) = tiling.relay() else { return 0.0 };
    let head = f64::from(tiling.head) * turn.cycles;
    let each = limited_by([head, form.baton_bytes() as f64 * PASS]);
    let tail = tiling.turns as f64 * turn.cycles - head;
    RELAY + (f64::from(units.div_ceil(helpers)) * each - tail).max(0.0)
}

pub(super) fn seconds(chip: &Chip, shape: &Shape, tiling: &Tiling, form: &Hopper) -> f64 {
    let (turn, output) = (Turn::new(shape, tiling), Output::new(shape, tiling, form));
    let (size, turns) = (tiling.cluster_size(), tiling.turns as f64);
    let (blocks, sms) = (f64::from(tiling.units) * f64::from(size), f64::from(chip.sms));
    let (paired, average) = (tiling.slots * size > chip.sms, blocks / sms);
    // The tiles of the busiest block and of the busiest SM, and what a relay takes off them.
    let waves = f64::from(tiling.units.div_ceil(tiling.slots));
    let per_sm = average.ceil().max(waves * flag(size > 2));
    let saved = f64::from(tiling.head) / turns;

    let share = per_sm - saved + CROWDING * average * flag(paired && per_sm == 1.0);
    let multiplying = turns * (share * turn.cycles).max((waves - saved) * turn.latency);
    let (hidden, stops) = match form.ping_pong || per_sm > waves {
        true => ((per_sm - 1.0) * output.hidden, 0.0),
        false => (0.0, (waves - 1.0) * output.stop),
    };
    let cycles = (multiplying * multiplying + hidden * hidden).sqrt() + stops;

    let [a_bytes, b_bytes] = turn.l2_bytes.map(|bytes| blocks * turns * bytes);
    let inputs = [0, 1].map(|index| input_bytes(shape, index));
    let shared = inputs[0] * flag(tiling.tiles[1] > 1) + inputs[1] * flag(tiling.tiles[0] > 1);
    let link = shared * LINK_BYTE * flag(!tiling.seated);
    let drifted = flag(shared > chip.l2_bytes as f64) / (1.0 + (DRIFT_WAVES / waves).powi(2));

    let short = |i: usize| flag(!tiling.along_k[i]) * 64.0 / f64::from(tiling.tile.sides[i]);
    let read: f64 = (0..2).map(|i| inputs[i] * (1.0 + SHORT_READ * short(i))).sum();
    let filled = match waves > 1.0 {
        true => f64::from(tiling.units) / f64::from(tiling.slots) / (waves - saved),
        false => average / per_sm,
    };
    let thin = (1.0 - filled).max(0.0) * if per_sm > 1.0 { THIN_WAVES } else { THIN_WAVE };
    let wave_bytes = blocks * output.bytes / waves;
    let memory = (read * (READ + thin) + wave_bytes * (waves - 1.0)) / chip.bandwidth;

    // Each strip of A is read anew, which costs narrow tiles some power.
    let effort = turns * (turn.tensor + f64::from(tiling.tile.sides[0]) / 32.0);
    let powered = effort * ((per_sm - saved) * POWER_BUSIEST + average * POWER_AVERAGE);
    let power = (powered + stops * POWER_STOP) / chip.hertz + a_bytes * POWER_A_BYTE;
    let fed = limited_by([cycles / chip.hertz, (a_bytes + MERGED * b_bytes) * L2_BYTE, memory]);

    // Another kernel of the call hides what a seating costs.
    let alone = tiling.splits == 1 && !tiling.repacked.contains(&true);
    CLUSTER * flag(size > 1)
        + LATE_START * flag(!paired && average > 0.5)
        + SEATING * flag(tiling.seated && alone)
        + larger_of(fed + link, power)
        + DRIFT_BYTE * drifted * (a_bytes + b_bytes)
        + LAST_WRITE * wave_bytes / chip.bandwidth
        + (output.last + relay_cycles(tiling, form, &turn)) / chip.hertz
}

/// Like `limited_by`, for two limits that hardly affect each other.
fn larger_of(x: f64, y: f64) -> f64 {
    limited_by([x.powi(4), y.powi(4)]).sqrt().sqrt()
}
