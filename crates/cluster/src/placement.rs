//! Which device and how many threads each rank of a node takes.

use crossgemm::{Device, Error, Gemm, Library, Registry, Result};

use crate::group::Group;

/// The back end that a rank wants, before it knows what its neighbours do.
#[derive(Clone, Copy, Debug)]
pub struct DeviceRequest {
    library: Library,
    /// How many devices the back end has here.
    count: usize,
    ordinal: Option<usize>,
}

impl DeviceRequest {
    /// `backends` is `auto`, `NAME` or `NAME:N`, or a list of them that repeats over a node's ranks.
    pub fn new(registry: &'static Registry, backends: &str, local_rank: usize) -> Result<Self> {
        let names: Vec<_> = backends.split(',').map(str::trim).collect();
        let is_auto = |name: &str| name.eq_ignore_ascii_case("auto");
        let pinned = std::env::var("CROSSGEMM_BACKEND").unwrap_or_default();
        let name = match names[local_rank % names.len()] {
            "" => return Err(Error::invalid(format!("`{backends}` lacks a back end's name"))),
            name if is_auto(name) && !pinned.trim().is_empty() => pinned.trim(),
            name => name,
        };
        let (library, ordinal) = if is_auto(name) {
            (Gemm::auto_in(registry).device()?.library(), None)
        } else if name.contains(':') {
            registry.device(name).map(|device| (device.library(), Some(device.ordinal())))?
        } else {
            (registry.library(name)?, None)
        };
        Ok(Self { library, count: library.device_count()?, ordinal })
    }
}

/// What a rank computes with.
#[derive(Clone, Debug)]
pub struct Place {
    pub device: Result<Device>,
    /// Its part of the cores that it may run on, or 0 to leave that to the back end.
    pub threads: usize,
}

impl Place {
    /// Every rank must call this. The ranks of a node that want the same back end take its devices
    /// in turn, and those that may run on the same cores divide them.
    pub fn settle(group: &Group, request: Result<DeviceRequest>) -> Self {
        let open_choice = request.as_ref().ok().filter(|request| request.ordinal.is_none());
        let own = (open_choice.map(|request| request.library.name().to_owned()), allowed_cores());
        let all = group.exchange(&own);
        let earlier = group.neighbours().filter(|&rank| rank < group.rank && all[rank].0 == own.0);
        let turn = earlier.count();
        let device = request.and_then(|DeviceRequest { library, count, ordinal }| {
            library.device(ordinal.unwrap_or(turn % count.max(1)))
        });

        let sharers = group.neighbours().filter(|&rank| all[rank].1 == own.1).count();
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let is_set = std::env::var("CROSSGEMM_THREADS").is_ok_and(|it| !it.trim().is_empty());
        Self { device, threads: if is_set { 0 } else { (cores / sharers).max(1) } }
    }
}

fn allowed_cores() -> String {
    own_status("Cpus_allowed_list").unwrap_or_default()
}

/// A field of Linux's account of this process.
pub fn own_status(field: &str) -> Option<String> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    Some(value.trim().to_owned())
}
