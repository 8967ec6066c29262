//! A back end as the front end holds it.

use std::fmt;
use std::path::{Path, PathBuf};

use once_cell::race::OnceBox;

use super::call::{call, call_for_facts, call_with_sink};
use super::once::InitOnce;
use super::{Device, gate, loader};
use crate::abi::{self, Str, Table};
use crate::backend::{Backend, Features, Spec};
use crate::{Error, ErrorKind, Facts, Result};

/// More devices than any node has; a larger count is a plugin's mistake.
const MAX_DEVICES: u32 = 1024;

/// A loaded back end, linked in or from a plugin. It lasts as long as the process.
#[derive(Clone, Copy)]
pub struct Library(&'static Loaded);

struct Loaded {
    source: Source,
    table: Table,
    path: Option<PathBuf>,
    devices: InitOnce<Vec<InitOnce<Device>>>,
    next: OnceBox<Loaded>,
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    BuiltIn(std::any::TypeId),
    Table(usize),
}

/// Every library so far, so that loading one again does not open its devices again. The list
/// has no lock, which the child of a fork could find taken for ever.
static LOADED: OnceBox<Loaded> = OnceBox::new();

impl Library {
    /// The back end `B`, linked into this program.
    pub fn built_in<B: Backend>() -> Result<Self> {
        let source = Source::BuiltIn(std::any::TypeId::of::<B>());
        // SAFETY: the table is this crate's own, over a safe trait.
        unsafe { Self::adopt(source, crate::backend::table::<B>(), None) }
    }

    /// Loads the plugin at `path`. It is never unloaded.
    ///
    /// # Safety
    ///
    /// Loading runs the file's code, which must keep to `crossgemm_backend.h`.
    pub unsafe fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let load = || {
            // A bare file name would send the dynamic linker searching.
            let path = std::path::absolute(path)
                .map_err(|error| Error::new(ErrorKind::Plugin, error.to_string()))?;
            // SAFETY: the caller trusts the file, and it is never unloaded.
            unsafe {
                let table = loader::open(&path)?;
                Self::adopt(Source::Table(table.addr()), table, Some(path))
            }
        };
        load().map_err(|error| Error::new(error.kind(), format!("{} {error}", path.display())))
    }

    /// # Safety
    ///
    /// `table` keeps to the header for the life of the process.
    unsafe fn adopt(source: Source, table: *const Table, path: Option<PathBuf>) -> Result<Self> {
        // SAFETY: the caller's promise.
        let table = unsafe { loader::read_table(table) }?;
        let mut link = &LOADED;
        loop {
            let loaded = link.get_or_init(|| {
                let (path, devices, next) = (path.clone(), InitOnce::new(), OnceBox::new());
                Box::new(Loaded { source, table, path, devices, next })
            });
            if loaded.source == source {
                return Ok(Self(loaded));
            }
            link = &loaded.next;
        }
    }

    #[inline]
    pub(super) fn table(self) -> &'static Table {
        &self.0.table
    }

    /// The name that selects it, such as `cuda`.
    pub fn name(self) -> &'static str {
        // SAFETY: a table's texts are static.
        unsafe { self.0.table.name.get() }
    }

    /// The back end's own version.
    pub fn version(self) -> &'static str {
        // SAFETY: a table's texts are static.
        unsafe { self.0.table.version.get() }
    }

    /// The plugin's file, or `None` if it is linked in.
    pub fn path(self) -> Option<&'static Path> {
        self.0.path.as_deref()
    }

    /// What it declares that it implements.
    #[inline]
    pub fn features(self) -> Features {
        Features::from_bits_truncate(self.0.table.features)
    }

    /// Whether it runs only when asked for by name, as a simulator does.
    pub fn is_explicit_only(self) -> bool {
        self.0.table.flags & abi::FLAG_EXPLICIT_ONLY != 0
    }

    /// About how long finding its devices will take; `None` once that is done.
    #[doc(hidden)]
    pub fn probe_seconds(self) -> Option<f64> {
        self.0.devices.get().is_none().then_some(self.0.table.probe_seconds)
    }

    /// Whether its devices have been looked for and found.
    #[doc(hidden)]
    pub fn has_devices(self) -> bool {
        self.0.devices.get().is_some_and(Result::is_ok)
    }

    fn slots(self) -> Result<&'static [InitOnce<Device>]> {
        let probe = || {
            let mut count = 0;
            if let Some(device_count) = self.0.table.device_count {
                // SAFETY: the arguments are as the header asks.
                call(self.name(), |message| unsafe { device_count(&mut count, message) })?;
            }
            if !(1..=MAX_DEVICES).contains(&count) {
                let message = format!("{}: reports {count} devices", self.name());
                return Err(Error::new(ErrorKind::Unavailable, message));
            }
            Ok((0..count).map(|_| InitOnce::new()).collect())
        };
        self.0.devices.get_or_init(self.name(), probe).map(Vec::as_slice)
    }

    /// The number of devices, at least 1, or the reason that there is none.
    pub fn device_count(self) -> Result<usize> {
        self.slots().map(<[_]>::len)
    }

    /// The device with this ordinal, or the reason that it was rejected.
    pub fn device(self, ordinal: usize) -> Result<Device> {
        let slots = self.slots()?;
        let slot = slots.get(ordinal).ok_or_else(|| {
            let (name, last) = (self.name(), slots.len() - 1);
            let message = format!("there is no {name}:{ordinal}; the last device is {name}:{last}");
            Error::new(ErrorKind::Unavailable, message)
        })?;
        slot.get_or_init(self.name(), || Device::open(self, ordinal)).copied()
    }

    /// How `spec` would run on the architecture `arch`, or on a typical one. Needs no hardware.
    pub fn plan(self, arch: Option<&str>, spec: &Spec) -> Result<Facts> {
        let missing = || Error::unsupported(format!("{}: has no planner", self.name()));
        let plan = self.0.table.plan.ok_or_else(missing)?;
        if spec.is_empty() {
            return Ok(Facts::new().with("kernel", "none"));
        }
        let arch = Str::new(arch.unwrap_or(""));
        gate::folded_first(spec, |spec| {
            let gate::StandIn { spec, calls, composing } = self.stand_in(spec)?;
            // SAFETY: the arguments outlive the call, and a planner reads no operand.
            let plan = |sink, message| unsafe { plan(arch, &spec.0, sink, message) };
            let facts = call_for_facts(self.name(), plan)?;
            let facts = if composing.is_some() { facts.with("composed", true) } else { facts };
            Ok(if calls > 1 { facts.with("calls", calls) } else { facts })
        })
    }

    /// Compiles every kernel for `arch` into the folder `out`, or into the cache, and names each to
    /// `progress`. Needs no hardware.
    pub fn warm(
        self,
        arch: Option<&str>,
        out: Option<&Path>,
        progress: &mut dyn FnMut(&str),
    ) -> Result<()> {
        let Some(warm) = self.0.table.warm else { return Ok(()) };
        let out = out.map_or(Some(""), Path::to_str);
        let out = out.ok_or_else(|| Error::invalid("the output folder's name is not UTF-8"))?;
        let (arch, out) = (Str::new(arch.unwrap_or("")), Str::new(out));
        let mut receive = |_: &str, name: crate::Value| progress(&name.to_string());
        // SAFETY: the arguments outlive the call.
        let run = |sink, message| unsafe { warm(arch, out, sink, message) };
        call_with_sink(self.name(), &mut receive, run)
    }
}

impl fmt::Debug for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Library").field("name", &self.name()).field("path", &self.path()).finish()
    }
}
