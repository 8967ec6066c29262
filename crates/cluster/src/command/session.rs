//! One rank's part in a job of the command.

use crossgemm::{Error, Registry};
use crossgemm_command::output;
use crossgemm_tensor_files::remove_partial;
use mpi::traits::Communicator;

use super::watchdog::Watchdog;
use crate::group::Group;
use crate::placement::{DeviceRequest, Place};

pub struct Session<'a> {
    pub group: Group,
    pub registry: &'static Registry,
    pub watchdog: &'a Watchdog,
    /// The name of each rank's device, once they have been taken.
    pub devices: Vec<Option<String>>,
}

impl<'a> Session<'a> {
    pub fn new(group: Group, registry: &'static Registry, watchdog: &'a Watchdog) -> Self {
        watchdog.expect("the other ranks");
        Self { devices: vec![None; group.size()], group, registry, watchdog }
    }

    /// Whether this rank is the one that prints and hands out work.
    pub fn leads(&self) -> bool {
        self.group.rank == 0
    }

    /// Takes this rank's device. Every rank must call this.
    pub fn place(&mut self, backends: &str) -> Place {
        let (registry, local_rank) = (self.registry, self.group.location().local_rank);
        let request = self.watch(|| DeviceRequest::new(registry, backends, local_rank));
        let place = Place::settle(&self.group, request);
        self.devices = self.group.exchange(&place.device.as_ref().ok().map(ToString::to_string));
        place
    }

    /// Does `step` on every rank. If it fails on any, all get the same error.
    pub fn step<T: Send>(
        &self,
        step: impl FnOnce() -> anyhow::Result<T> + Send,
    ) -> anyhow::Result<T> {
        let outcome = self.watch(step).map_err(|error| Error::invalid(format!("{error:#}")));
        Ok(self.group.agree(outcome)?)
    }

    /// Prints one warning for the ranks that have one. Every rank must call this.
    pub fn warn(&self, warning: Option<String>) {
        let all = self.group.exchange(&warning);
        if self.leads() && all.iter().any(Option::is_some) {
            output::note(format_args!("warning: {}", self.group.blame(&all)));
        }
    }

    /// Ends the whole job, where `rank` can no longer agree to.
    pub fn abort(&self, rank: usize, why: &str) -> ! {
        remove_partial();
        let device = self.devices[rank].as_ref().map_or(String::new(), |it| format!(" ({it})"));
        output::note(format_args!("error: {}{device} {why}", self.group.label(rank)));
        self.group.world.abort(1)
    }
}
