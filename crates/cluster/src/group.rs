//! The ranks of one job: where they are, and how they agree. Every rank must make the calls that
//! communicate, in the same order.

use std::fmt::Display;

use crossgemm::{Error, ErrorKind, Result};
use mpi::collective::SystemOperation;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::transfer;

/// The first thing that ranks exchange. How it is sent must never change; all else may.
const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (protocol 3)");

/// The kinds of error, by their number in a message.
const KINDS: [ErrorKind; 7] = [
    ErrorKind::Device,
    ErrorKind::Unsupported,
    ErrorKind::InvalidInput,
    ErrorKind::OutOfMemory,
    ErrorKind::Unavailable,
    ErrorKind::Plugin,
    ErrorKind::Overlap,
];

/// Where a rank runs.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Location {
    pub host: String,
    /// The lowest rank that shares its memory. Containers may give two nodes one name.
    pub node: usize,
    pub local_rank: usize,
}

pub struct Group {
    pub world: SimpleCommunicator,
    pub rank: usize,
    pub locations: Vec<Location>,
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("messages are plain data")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> T {
    serde_json::from_slice(bytes).expect("ranks of one version that make the same calls")
}

impl Group {
    pub fn join(communicator: &impl Communicator) -> Result<Self> {
        let world = communicator.duplicate();
        let rank = world.rank() as usize;
        let versions = transfer::all_gather(&world, VERSION.as_bytes());
        if let Some(other) = versions.iter().position(|version| *version != versions[0]) {
            let [first, second] = [0, other].map(|rank| String::from_utf8_lossy(&versions[rank]));
            return Err(Error::invalid(format!(
                "rank 0 runs crossgemm-cluster {first}, but rank {other} runs {second}; install \
                 one version on every node"
            )));
        }

        let local = world.split_shared(world.rank());
        let mut node = rank as u64;
        local.process_at_rank(0).broadcast_into(&mut node);
        let host = mpi::environment::processor_name().unwrap_or_else(|_| format!("node {node}"));
        let location = Location { host, node: node as usize, local_rank: local.rank() as usize };
        let mut group = Self { world, rank, locations: Vec::new() };
        group.locations = group.exchange(&location);
        Ok(group)
    }

    pub fn size(&self) -> usize {
        self.world.size() as usize
    }

    pub fn location(&self) -> &Location {
        &self.locations[self.rank]
    }

    /// The ranks of this node, this one included.
    pub fn neighbours(&self) -> impl Iterator<Item = usize> {
        (0..self.size()).filter(|&rank| self.locations[rank].node == self.location().node)
    }

    pub fn label(&self, rank: usize) -> String {
        format!("rank {rank} on {}", self.locations[rank].host)
    }

    /// Every rank's `value`, in the order of the ranks.
    pub fn exchange<T: Serialize + DeserializeOwned>(&self, value: &T) -> Vec<T> {
        let all = transfer::all_gather(&self.world, &encode(value));
        all.iter().map(|bytes| decode(bytes)).collect()
    }

    /// This rank's value if all ranks succeeded, and otherwise the same error on all of them.
    pub fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        let mut failures = 0i32;
        let failed = i32::from(outcome.is_err());
        self.world.all_reduce_into(&failed, &mut failures, SystemOperation::sum());
        if failures == 0 {
            return outcome;
        }
        let own = outcome.as_ref().err().map(|error| {
            (KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0), error.to_string())
        });
        let (kinds, messages): (Vec<_>, Vec<_>) =
            self.exchange(&own).into_iter().map(Option::unzip).unzip();
        let kind = kinds.into_iter().flatten().next().unwrap_or(0);
        Err(Error::new(KINDS[kind], self.blame(&messages)))
    }

    /// One message for the ranks' failures. It names the first, unless all failed alike.
    pub fn blame(&self, failures: &[Option<String>]) -> String {
        let mut failed = failures.iter().enumerate().filter_map(|(i, it)| Some((i, it.as_ref()?)));
        let Some((rank, message)) = failed.next() else { return String::new() };
        let label = self.label(rank);
        match failed.count() {
            _ if failures.iter().all(|other| *other == failures[0]) => message.clone(),
            0 => format!("{label}: {message}"),
            1 => format!("{label} (and 1 more rank): {message}"),
            more => format!("{label} (and {more} more ranks): {message}"),
        }
    }

    /// Fails on every rank unless all give the same values for these named terms.
    pub fn require_same(&self, terms: &[(&str, &dyn Display)]) -> Result<()> {
        let values: Vec<_> = terms.iter().map(|(_, value)| value.to_string()).collect();
        let all = self.exchange(&values);
        for (index, (name, _)) in terms.iter().enumerate() {
            if let Some(rank) = all.iter().position(|other| other[index] != all[0][index]) {
                let [first, other] =
                    [0, rank].map(|rank| format!("{} has {}", self.label(rank), all[rank][index]));
                return Err(Error::invalid(format!(
                    "the ranks disagree on {name}: {first}, but {other}"
                )));
            }
        }
        Ok(())
    }
}
