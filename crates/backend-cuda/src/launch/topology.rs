//! Which blocks of a full grid are neighbours on the chip.
//!
//! Hopper's L2 has two halves, and its SMs form groups (GPCs) that merge their requests. The
//! hardware deals consecutive clusters out to different groups, so tiles that share an input would
//! each pull it across the slow link between the halves. On an idle chip the dealing repeats, so it
//! is surveyed once, and neighbouring tiles go to neighbouring SMs. Any order gives the same result;
//! a wrong one only costs time.

use std::collections::HashMap;

use crossgemm_api::Result;
use crossgemm_api::backend::Queue;

use super::Launcher;
use crate::chip::Chip;
use crate::driver::{Geometry, Stream, check, sys};
use crate::kernel::Variant;
use crate::params::{MOST_CLUSTERS, Sighting, Survey};

/// The place of a cluster with nothing to do.
const IDLE: u8 = u8::MAX;

/// For clusters of 1 and of 2 blocks: the clusters of a full grid, in the order of their SMs.
#[derive(Debug, Default)]
pub(crate) struct Topology([Vec<u8>; 2]);

impl Launcher<'_> {
    /// Surveyed on first use. If that fails, tiles are simply dealt out in order.
    pub(super) fn topology(&self) -> &Topology {
        self.live
            .topology
            .get_or_init(|| Topology::survey(self, self.live.chip()).unwrap_or_default())
    }
}

impl Topology {
    fn survey(launcher: &Launcher, chip: &Chip) -> Result<Self> {
        if chip.sms as usize > MOST_CLUSTERS {
            return Ok(Self::default());
        }
        let stream = Stream::new(launcher.current)?;
        // SAFETY: the stream outlives this launcher.
        let launcher = unsafe { Launcher::new(launcher.live, launcher.current, stream.raw()) };
        let watch = |cluster: u32, waves: u32| {
            watch(&launcher, chip, cluster, chip.sms / cluster * cluster * waves)
        };
        let grids = [watch(1, 1)?, watch(2, 1)?];
        // A cluster never spans two groups, so overlapping ones trace the groups out.
        let large = [3, 4, 7].into_iter().map(|size| Ok((size as usize, watch(size, 2)?)));
        Ok(Self::from_sightings(&grids, &large.collect::<Result<Vec<_>>>().unwrap_or_default()))
    }

    fn from_sightings(grids: &[Vec<Sighting>; 2], large: &[(usize, Vec<Sighting>)]) -> Self {
        let mut groups: HashMap<u32, u32> =
            grids.iter().flatten().map(|seen| (seen.sm, seen.sm)).collect();
        let clusters = large.iter().flat_map(|(size, sightings)| sightings.chunks(*size));
        for cluster in clusters.chain(grids[1].chunks(2)) {
            let joined: Vec<_> =
                cluster.iter().filter_map(|seen| groups.get(&seen.sm).copied()).collect();
            groups
                .values_mut()
                .filter(|group| joined.contains(group))
                .for_each(|group| *group = joined[0]);
        }
        // Sorting the groups by their distance from one line puts each half together.
        let mut distances = HashMap::<u32, (u64, u64)>::new();
        for seen in grids.iter().flatten() {
            let (cycles, count) = distances.entry(groups[&seen.sm]).or_default();
            (*cycles, *count) = (*cycles + u64::from(seen.cycles), *count + 1);
        }
        let place = |seen: &Sighting| {
            let (cycles, count) = distances[&groups[&seen.sm]];
            (cycles / count, groups[&seen.sm], seen.sm)
        };
        Self([1, 2].map(|size| {
            let grid = &grids[size - 1];
            let mut order: Vec<u8> = (0..grid.len() / size).map(|cluster| cluster as u8).collect();
            order.sort_by_key(|&cluster| place(&grid[usize::from(cluster) * size]));
            order
        }))
    }

    /// For a full grid of `slots` clusters of `size` blocks, the place of each in a wave. If fewer than
    /// that are `busy`, the idle ones are spread evenly.
    pub(super) fn affinity(&self, size: u32, slots: u32, busy: u32) -> Option<[u8; MOST_CLUSTERS]> {
        let order = self.0.get(size as usize - 1).filter(|order| order.len() == slots as usize)?;
        let mut places = [IDLE; MOST_CLUSTERS];
        for place in 0..busy as usize {
            places[usize::from(order[place * order.len() / busy as usize])] = place as u8;
        }
        Some(places)
    }
}

/// Runs `blocks` blocks that each fill an SM.
fn watch(launcher: &Launcher, chip: &Chip, cluster: u32, blocks: u32) -> Result<Vec<Sighting>> {
    let mut sightings = vec![Sighting::default(); blocks as usize];
    let (bytes, stream) = (size_of_val(&sightings[..]), launcher.stream as sys::CUstream);
    let memory = launcher.scratch(bytes + 4)?;
    let size = Geometry { blocks, threads: 32, shared_bytes: chip.shared_bytes, cluster };
    let (first, doing) = (memory.address as u64, "survey the chip");
    // SAFETY: the memory holds a sighting for each block and then the line, as the kernel's `Survey`
    // says, and the copy into the vector has ended when `finish` returns.
    unsafe {
        check(sys::cuMemsetD8Async(first, 0, bytes + 4, stream), doing)?;
        launcher.run(
            Variant::Survey,
            size,
            &Survey { sightings: memory.address, line: memory.address + bytes },
        )?;
        check(
            sys::cuMemcpyDtoHAsync_v2(sightings.as_mut_ptr().cast(), first, bytes, stream),
            doing,
        )?;
    }
    launcher.finish().map(|()| sightings)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Four groups of four SMs. Groups 0 and 3 are in the near half.
    fn chip() -> Topology {
        let seen = |sm: u32| Sighting { sm, cycles: [280, 500, 490, 290][sm as usize / 4] };
        let dealt = (0..16).map(|block| seen(block / 2 % 4 * 4 + block / 8 * 2 + block % 2));
        let in_order: Vec<_> = (0..16).map(seen).collect();
        Topology::from_sightings(&[in_order.clone(), dealt.collect()], &[(4, in_order)])
    }

    #[test]
    fn neighbouring_places_share_a_group_and_a_half() {
        assert_eq!(chip().affinity(2, 8, 8).unwrap()[..8], [0, 6, 4, 2, 1, 7, 5, 3]);
    }

    #[test]
    fn every_place_has_one_cluster_however_few_are_busy() {
        for busy in 1..=16 {
            let mut places = chip().affinity(1, 16, busy).unwrap().to_vec();
            places.retain(|&place| place != IDLE);
            places.sort();
            assert_eq!(places, (0..busy as u8).collect::<Vec<_>>());
        }
    }

    #[test]
    fn a_grid_that_was_not_surveyed_has_no_affinity() {
        assert!(chip().affinity(1, 32, 32).is_none() && chip().affinity(4, 4, 4).is_none());
        assert!(Topology::default().affinity(1, 16, 16).is_none());
    }
}
