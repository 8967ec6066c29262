//! The back ends of this process, and the settings that restrict the choice among them.

use std::path::{Path, PathBuf};

// A thread that finds one of these empty fills it itself, where with a `OnceLock` the child of a
// fork would wait for a thread that it does not have.
use once_cell::race::OnceBox;

use crate::backend::Spec;
use crate::choice::{Chooser, open_devices};
use crate::discovery::{self, Found};
use crate::{Device, Error, ErrorKind, Library, Mixture, Product, Report, Result, Verdict};

/// The back ends that were found, and the plugins that were not accepted.
///
/// Plugins come from an explicit path, `CROSSGEMM_PLUGIN_PATH`, then `<exe>/../lib/crossgemm/`.
/// A plugin replaces the built-in back end of its name.
#[derive(Debug)]
pub struct Registry {
    found: Found,
    /// The value of `CROSSGEMM_BACKEND`, and its device once a call has needed it.
    pin: Option<(String, OnceBox<Result<Device>>)>,
    chooser: Chooser,
    /// The first device to be offered a tiny product.
    #[cfg_attr(not(feature = "cpu"), expect(dead_code))]
    tiny: OnceBox<Option<Device>>,
}

/// A plugin, or a place on the search path, that was not used.
#[derive(Clone, Debug)]
pub struct Rejection {
    path: PathBuf,
    error: Error,
}

impl Rejection {
    pub(crate) fn new(path: &Path, error: Error) -> Self {
        Self { path: path.to_owned(), error }
    }

    /// The file or folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The reason, which names the path and the remedy.
    pub fn error(&self) -> &Error {
        &self.error
    }
}

impl Registry {
    /// The registry of [`Gemm::auto`](crate::Gemm::auto) and [`Gemm::on`](crate::Gemm::on). The
    /// environment is read once, on first use.
    #[inline]
    pub fn global() -> &'static Self {
        static GLOBAL: OnceBox<Registry> = OnceBox::new();
        // SAFETY: whoever starts the process chooses these plugins, as they do its other libraries.
        GLOBAL.get_or_init(|| Box::new(unsafe { Self::new(&[]) }))
    }

    /// A registry that searches `paths`, each a plugin or a folder of them, before the usual places.
    /// It lasts as long as the process.
    ///
    /// # Safety
    ///
    /// The shared libraries there are run, and must keep to `crossgemm_backend.h`.
    pub unsafe fn with_plugins(
        paths: impl IntoIterator<Item = impl Into<PathBuf>>,
    ) -> &'static Self {
        let paths: Vec<PathBuf> = paths.into_iter().map(Into::into).collect();
        // SAFETY: the caller's promise.
        Box::leak(Box::new(unsafe { Self::new(&paths) }))
    }

    unsafe fn new(paths: &[PathBuf]) -> Self {
        // SAFETY: the caller's promise.
        let found = unsafe { discovery::search(paths) };
        let pin = setting("CROSSGEMM_BACKEND").filter(|name| name != "auto");
        let forbid_cpu = setting("CROSSGEMM_REQUIRE_ACCELERATOR")
            .is_some_and(|value| !["0", "false", "no", "off"].contains(&value.as_str()));
        let chooser = Chooser::new(&found, forbid_cpu);
        Self { found, pin: pin.map(|name| (name, OnceBox::new())), chooser, tiny: OnceBox::new() }
    }

    /// The back ends, whether or not they have a device here.
    pub fn libraries(&self) -> &[Library] {
        &self.found.libraries
    }

    /// The plugins that were not accepted.
    pub fn rejections(&self) -> &[Rejection] {
        &self.found.rejections
    }

    /// The back end called `name`.
    pub fn library(&self, name: &str) -> Result<Library> {
        self.found.named(name.trim()).ok_or_else(|| {
            let names: Vec<_> = self.libraries().iter().map(|library| library.name()).collect();
            let names = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
            let mut message = format!("there is no back end `{name}`; those present: {names}");
            self.rejections().iter().for_each(|r| message += &format!("\n  {}", r.error));
            Error::new(ErrorKind::Unavailable, message)
        })
    }

    /// The device called `name`: `cuda:1`, or `cuda` for `cuda:0`.
    pub fn device(&self, name: &str) -> Result<Device> {
        let (backend, ordinal) = name.split_once(':').unwrap_or((name, "0"));
        let ordinal = ordinal.trim().parse().map_err(|_| {
            Error::invalid(format!(
                "`{name}` is not a device; write it as {backend} or {backend}:0"
            ))
        })?;
        self.library(backend)?.device(ordinal)
    }

    /// Every device that opens, those of simulators included. [`Library::device_count`] and
    /// [`Library::device`] tell why any other does not.
    pub fn devices(&self) -> Vec<Device> {
        self.libraries().iter().copied().flat_map(open_devices).collect()
    }

    #[inline]
    fn pinned(&self) -> Result<Option<Device>> {
        let Some((name, device)) = &self.pin else { return Ok(None) };
        let open = || self.device(name).map_err(|e| e.context(format!("CROSSGEMM_BACKEND={name}")));
        device.get_or_init(|| Box::new(open())).clone().map(Some)
    }

    /// The device that a call has to run on: that of its `resident` parts, or else the pinned one.
    fn required(&self, resident: Option<Device>) -> Result<Option<Device>> {
        if resident.is_some() { Ok(resident) } else { self.pinned() }
    }

    #[cfg(feature = "cpu")]
    #[inline]
    pub(crate) fn device_for_tiny(&self) -> Option<Device> {
        let find = || self.pinned().ok()?.or_else(|| self.chooser.host());
        *self.tiny.get_or_init(|| Box::new(find()))
    }

    /// # Safety
    ///
    /// As for [`Device::launch`].
    #[inline]
    pub(crate) unsafe fn launch(&self, product: &Product, spec: &Spec) -> Result<Report> {
        let required = self.required(product.device())?;
        // SAFETY: the caller's promise.
        let launch = |device: Device| unsafe { device.launch(product, spec) };
        match required {
            Some(device) => launch(device),
            None => self.chooser.run(spec, launch),
        }
    }

    pub(crate) fn mix(&self, mixture: &mut Mixture) -> Result<Report> {
        match self.required(mixture.device())? {
            Some(device) => device.launch_mixture(mixture),
            None => self.chooser.mix(mixture),
        }
    }

    pub(crate) fn explain(&self, resident: Option<Device>, spec: &Spec) -> Result<Vec<Verdict>> {
        Ok(match self.required(resident)? {
            Some(device) => vec![Verdict::required(device, spec)],
            None => self.chooser.explain(spec),
        })
    }

    /// Every device that a call with host operands could go to.
    pub(crate) fn candidates(&self) -> Result<Vec<Device>> {
        Ok(self.pinned()?.map_or_else(|| self.chooser.candidates(), |device| vec![device]))
    }

    pub(crate) fn fastest(&self) -> Result<Device> {
        self.pinned()?.map_or_else(|| self.chooser.fastest(), Ok)
    }
}

fn setting(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_ascii_lowercase();
    (!value.is_empty()).then_some(value)
}
