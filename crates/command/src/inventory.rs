//! What a node has, and what it had to reject.

use std::path::Path;

use crossgemm_tensor_files::available_memory;
use serde_json::json;

use crate::output;
use crossgemm_api::{Device, Error, Facts, Library};

pub struct Found {
    pub device: Device,
    pub facts: Facts,
    pub kernels: Vec<String>,
}

/// A plugin, back end or device that cannot be used.
pub struct Rejected {
    pub kind: &'static str,
    pub name: String,
    pub error: Error,
}

impl Rejected {
    /// Errors are worded "cause; remedy". A third party's may stop at the cause.
    fn remedy(&self) -> String {
        match (self.error.to_string().rsplit_once("; "), self.kind) {
            (Some((_, remedy)), _) => remedy.into(),
            (None, "plugin") => "replace it, or take it off the plugin path".into(),
            (None, _) => "if this node should have it, check its driver and permissions".into(),
        }
    }
}

pub struct Inventory<'a> {
    libraries: &'a [Library],
    pub found: Vec<Found>,
    pub rejected: Vec<Rejected>,
}

impl Inventory<'_> {
    /// The document of `crossgemm devices --json`.
    pub fn document(&self, preferred: Option<Device>) -> serde_json::Value {
        json!({
            "format": output::JSON_FORMAT,
            "version": env!("CARGO_PKG_VERSION"),
            "host": {
                "os": std::env::consts::OS,
                "arch": std::env::consts::ARCH,
                "available_memory_bytes": available_memory(),
            },
            "settings": settings().collect::<serde_json::Value>(),
            "preferred": preferred.map(|device| device.name()),
            "backends": self.libraries.iter().map(backend_json).collect::<Vec<_>>(),
            "devices": self.found.iter().map(device_json).collect::<Vec<_>>(),
            "rejections": self.rejected.iter().map(rejection_json).collect::<Vec<_>>(),
        })
    }
}

/// Opens every device of a registry that has these libraries, and had to reject these plugins.
pub fn survey<'a>(
    libraries: &'a [Library],
    plugins: impl Iterator<Item = (&'a Path, &'a Error)>,
) -> Inventory<'a> {
    let (mut found, mut rejected) = (Vec::new(), Vec::new());
    for library in libraries {
        let count = library.device_count().unwrap_or_else(|error| {
            rejected.push(Rejected { kind: "backend", name: library.name().into(), error });
            0
        });
        for ordinal in 0..count {
            let inspect = |device: Device| {
                Ok(Found { device, facts: device.describe()?, kernels: device.kernels()? })
            };
            match library.device(ordinal).and_then(inspect) {
                Ok(device) => found.push(device),
                Err(error) => {
                    let name = format!("{}:{ordinal}", library.name());
                    rejected.push(Rejected { kind: "device", name, error });
                }
            }
        }
    }
    rejected.extend(plugins.map(|(path, error)| Rejected {
        kind: "plugin",
        name: path.display().to_string(),
        error: error.clone(),
    }));
    Inventory { libraries, found, rejected }
}

/// The environment variables that bear on what is found and chosen.
pub fn settings() -> impl Iterator<Item = (String, String)> {
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    let mut all: Vec<_> = std::env::vars_os().map(|(k, v)| (text(k), text(v))).collect();
    all.sort();
    let vendors = ["CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"];
    all.into_iter().filter(move |(k, _)| k.starts_with("CROSSGEMM_") || vendors.contains(&&**k))
}

fn origin(library: Library) -> &'static str {
    if library.path().is_some() { "plugin" } else { "built-in" }
}

fn backend_json(&library: &Library) -> serde_json::Value {
    json!({
        "name": library.name(),
        "version": library.version(),
        "origin": origin(library),
        "path": library.path().map(Path::to_string_lossy),
        "explicit_only": library.is_explicit_only(),
    })
}

fn device_json(Found { device, facts, kernels }: &Found) -> serde_json::Value {
    json!({
        "name": device.name(),
        "backend": device.library().name(),
        "origin": origin(device.library()),
        "facts": output::facts_json(facts),
        "kernels": kernels,
    })
}

fn rejection_json(rejected: &Rejected) -> serde_json::Value {
    json!({
        "kind": rejected.kind,
        "name": rejected.name,
        "reason": rejected.error.to_string(),
        "remedy": rejected.remedy(),
    })
}
