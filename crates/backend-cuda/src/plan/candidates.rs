//! The tilings that are worth modelling.

use super::{LIMIT, Request, Tiling};
use crate::call::Shape;
use crate::chip::Chip;
use crate::kernel::{Family, Hopper, Tile, Unit};

/// The most scratch memory for the splits of k.
const SPLIT_BYTES: usize = 256 << 20;

/// The ways to run one tile on one orientation of a shape.
pub(super) struct Candidates<'a> {
    pub chip: &'a Chip,
    pub shape: &'a Shape,
    pub tile: &'static Tile,
    pub swapped: bool,
    pub request: &'a Request<'a>,
}

impl Candidates<'_> {
    pub fn each(&self, offer: &mut dyn FnMut(Tiling)) {
        let Self { shape, tile, request, .. } = *self;
        if request.swap.is_some_and(|swap| swap != self.swapped) {
            return;
        }
        let hopper = matches!(tile.family, Family::Hopper(_));
        // `simt.cu` turns an input that lies along k as it loads it, which a repack can spare it.
        let turns = matches!(tile.family, Family::Staged(form) if form.unit == Unit::Simt);
        let clusters: &[[u32; 2]] = match &request.cluster {
            Some(cluster) if hopper => std::slice::from_ref(cluster),
            _ if hopper => &[[1, 1], [2, 1], [1, 2], [2, 2], [4, 1], [1, 4]],
            _ => &[[1, 1]],
        };
        for repacked in [[false, false], [true, false], [false, true], [true, true]] {
            let along_k = [0, 1].map(|i| match turns && repacked[i] {
                true => false,
                false => shape.inputs[i].along_k || !tile.reads_across_k(shape.math, i),
            });
            let sensible = |i: usize| {
                let access = shape.inputs[i];
                let differs = along_k[i] != access.along_k;
                match repacked[i] {
                    true => shape.scratch && (differs || !access.vectors),
                    false => !differs && (access.vectors || !hopper),
                }
            };
            if !(sensible(0) && sensible(1)) || (hopper && shape.k >= LIMIT) {
                continue;
            }
            for &cluster in clusters {
                let Some(whole) = self.unsplit(repacked, along_k, cluster) else { continue };
                // Splitting pays when it fills one wave, or evens out the first few. On Hopper a relay
                // does that better from the third on.
                let deep = u32::from(whole.turns >= 4);
                let fill = deep * (whole.slots / whole.units);
                let few = deep * u32::from(whole.units < if hopper { 2 } else { 6 } * whole.slots);
                let automatic = [1, fill, fill / 2, fill * 3 / 4, 2 * few, 3 * few, 4 * few];
                let splits = request.split.as_ref().map_or(&automatic[..], std::slice::from_ref);
                for (index, &count) in splits.iter().enumerate() {
                    if count > 0 && !splits[..index].contains(&count) {
                        let tilings = self.split(whole, count).into_iter();
                        let tilings = tilings.flat_map(|tiling| self.relays(tiling));
                        tilings.for_each(|tiling| self.seat(tiling, offer));
                    }
                }
            }
        }
    }

    fn unsplit(
        &self,
        repacked: [bool; 2],
        along_k: [bool; 2],
        cluster: [u32; 2],
    ) -> Option<Tiling> {
        let Self { chip, shape, tile, swapped, .. } = *self;
        let tiles = [0, 1].map(|i| (shape.sides[i] as u32).div_ceil(tile.sides[i] * cluster[i]));
        let units = (tiles[0] as usize * tiles[1] as usize).checked_mul(shape.batch)?;
        let units = u32::try_from(units).ok().filter(|&units| (units as usize) < LIMIT)?;
        let (mut staged, turns) = (tile.sides, shape.k.div_ceil(tile.depth(shape.math) as usize));
        let (slots, stages) = match tile.family {
            Family::Staged(form) => {
                let fit =
                    (chip.shared_bytes + 1024) / (tile.staged_bytes(&form, shape.math) + 1024);
                (chip.sms * form.blocks.min(fit), form.stages)
            }
            Family::Hopper(form) => {
                // Each block of a cluster loads whole groups of 8 lines.
                let group = [8 * cluster[1], 8 * cluster[0]];
                if along_k[0] && staged[0] == 64 {
                    staged[0] = (shape.sides[0] as u32).next_multiple_of(group[0]).min(64);
                }
                if (0..2).any(|i| along_k[i] && !staged[i].is_multiple_of(group[i])) {
                    return None;
                }
                let size = cluster[0] * cluster[1];
                let rows = staged[0] + staged[1];
                let stages_for = |blocks| {
                    let room = chip.shared_bytes_each(blocks) - form.shared_bytes(0, rows);
                    (room / (rows * Hopper::LINE + 16)).min(32)
                };
                // Two blocks on an SM hide each other's ends. Where half the memory is ring enough,
                // it also leaves room for the next kernel to start.
                let laps = if units > chip.sms / size / 2 { 2 } else { 1 };
                let ample = rows <= 80 || turns <= laps * stages_for(2) as usize;
                let blocks = if units > chip.sms / size || ample { form.blocks() } else { 1 };
                // Not every group of SMs holds a whole number of large clusters.
                let usable = if size > 2 { chip.sms * 10 / 11 } else { chip.sms };
                (usable / size * blocks, stages_for(blocks))
            }
        };
        // The band that makes the patch of C in flight square.
        let aspect = f64::from(tile.sides[1] * cluster[1]) / f64::from(tile.sides[0] * cluster[0]);
        let ideal = (f64::from(slots) * aspect).sqrt();
        let bands = (f64::from(tiles[0]) / ideal).round().max(1.0) as u32;
        let band = tiles[0].div_ceil(bands);
        let read_once =
            [0, 1].map(|i| tiles[1 - i] == 1 && tiles[i] > 1 && shape.items(i) == shape.batch);
        Some(Tiling {
            tile,
            swapped,
            repacked,
            along_k,
            cluster,
            tiles,
            splits: 1,
            turns,
            units,
            slots: slots.max(1),
            head: 0,
            band,
            staged,
            stages,
            read_once,
            streams_output: shape.elements() * shape.output_size as f64 > chip.l2_bytes as f64,
            seated: false,
        })
    }

    fn is_ping_pong(&self) -> bool {
        matches!(self.tile.family, Family::Hopper(form) if form.ping_pong)
    }

    /// The tiling as it is, and with a relay if its last wave leaves clusters idle.
    fn relays(&self, tiling: Tiling) -> impl Iterator<Item = Tiling> {
        let last = tiling.units % tiling.slots;
        let possible =
            self.is_ping_pong() && self.shape.scratch && tiling.units > tiling.slots && last > 0;
        // A helper's heads together take no longer than the rest of one unit.
        let heads = last.div_ceil(tiling.slots - last);
        let head = if possible { tiling.turns as u32 / (heads + 1) } else { 0 };
        let wanted = if head > 0 { self.request.relayed } else { Some(false) };
        allowed(wanted).map(move |relayed| Tiling { head: head * u32::from(relayed), ..tiling })
    }

    /// Offers the tiling as it is, and seated if it has one block on every SM.
    fn seat(&self, tiling: Tiling, offer: &mut dyn FnMut(Tiling)) {
        let size = tiling.cluster_size();
        let persistent = matches!(self.tile.family, Family::Hopper(_));
        // The blocks of one split would crowd one group of SMs, unless they share their loads.
        let roomy = size == 2 || (size == 1 && tiling.splits == 1);
        let possible = persistent && roomy && tiling.slots == self.chip.sms / size;
        let wanted = if possible { self.request.seated } else { Some(false) };
        allowed(wanted).for_each(|seated| offer(Tiling { seated, ..tiling }));
    }

    /// `whole` with k cut into at most `count` parts, none of them empty.
    fn split(&self, whole: Tiling, count: u32) -> Option<Tiling> {
        let turns = whole.turns.div_ceil(count as usize);
        let splits = whole.turns.div_ceil(turns) as u32;
        let units = whole.units.checked_mul(splits).filter(|&units| (units as usize) < LIMIT)?;
        let streams_output = whole.streams_output && splits == 1;
        let tiling = Tiling { splits, turns, units, streams_output, ..whole };
        let fits = self.shape.scratch && tiling.split_bytes(self.shape) <= SPLIT_BYTES;
        (splits == 1 || (fits && !self.is_ping_pong())).then_some(tiling)
    }
}

/// Both answers, or the one that is wanted.
fn allowed(wanted: Option<bool>) -> impl Iterator<Item = bool> {
    [false, true].into_iter().filter(move |&answer| wanted.is_none_or(|wanted| wanted == answer))
}
