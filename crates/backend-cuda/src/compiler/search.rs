//! Finding NVRTC: by a setting, on the loader's path, in a toolkit, or in a conda or pip install.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crossgemm_accelerator::lock;
use crossgemm_api::{Error, ErrorKind, Result};
use crossgemm_cache::is_world_writable;

use super::nvrtc::{self, Nvrtc};
use crate::chip::Arch;

const SETTING: &str = "CROSSGEMM_NVRTC";
const NAMES: [&str; 2] = ["libnvrtc.so.13", "libnvrtc.so.12"];

/// The first NVRTC that compiles for `arch`, and for a driver of the version `driver`.
pub(super) fn find(arch: Arch, driver: Option<u32>) -> Result<&'static Nvrtc> {
    type Found = BTreeMap<(Arch, Option<u32>), Result<&'static Nvrtc>>;
    static FOUND: Mutex<Found> = Mutex::new(Found::new());
    let _inside = nvrtc::enter()?;
    lock(&FOUND).entry((arch, driver)).or_insert_with(|| search(arch, driver)).clone()
}

fn search(arch: Arch, driver: Option<u32>) -> Result<&'static Nvrtc> {
    let setting = env::var_os(SETTING).filter(|value| !value.is_empty());
    let setting = setting.map(|value| std::path::absolute(&value).unwrap_or_else(|_| value.into()));
    let files = match &setting {
        Some(file) if file.is_file() || !file.exists() => vec![file.clone()],
        Some(folder) => files_in([folder.clone(), folder.join("lib"), folder.join("lib64")]),
        None => NAMES.iter().map(PathBuf::from).chain(files_in(usual_folders())).collect(),
    };
    let mut reasons = Vec::new();
    for file in files {
        match Nvrtc::load(&file) {
            Ok(nvrtc) => match nvrtc.check(arch, driver) {
                Ok(()) => return Ok(Box::leak(Box::new(nvrtc))),
                Err(reason) => reasons.push(reason),
            },
            Err(reason) if file.is_absolute() => reasons.push(reason),
            Err(_) => {}
        }
    }
    let place = setting.map(|place| format!(" at {SETTING}={}", place.display()));
    let for_12 = driver.is_some_and(|driver| driver / 1000 == 12);
    let package = if for_12 { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" };
    reasons.dedup();
    let reasons: String = reasons.iter().map(|reason| format!(" ({reason})")).collect();
    let message = format!(
        "found no usable NVRTC{}{reasons}; `pip install {package}`, set {SETTING} to its library, \
         or put kernels from `crossgemm warm` on CROSSGEMM_KERNEL_PATH",
        place.unwrap_or_default()
    );
    Err(Error::new(ErrorKind::Unavailable, message))
}

fn files_in(folders: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
    let trusted = folders.into_iter().filter(|f| f.is_absolute() && !is_world_writable(f));
    trusted.flat_map(|f| NAMES.map(|name| f.join(name))).filter(|file| file.is_file()).collect()
}

fn usual_folders() -> Vec<PathBuf> {
    let setting = |name| env::var_os(name).map(PathBuf::from);
    let home = |folder| Some(setting("HOME")?.join(folder));
    let above = |bin: &Path| bin.parent().map(Path::to_owned);
    let mut prefixes: Vec<_> = ["VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"]
        .into_iter()
        .filter_map(setting)
        .chain(env::current_exe().ok().and_then(|exe| above(exe.parent()?)))
        .chain(home(".local"))
        .chain(env::split_paths(&env::var_os("PATH").unwrap_or_default()).filter_map(|b| above(&b)))
        .chain(["/usr/local/cuda", "/opt/cuda", "/usr/local"].map(PathBuf::from))
        .collect();
    prefixes.extend(home(".pyenv/versions").iter().flat_map(|versions| children(versions)));
    // A Python extension lies in the same `site-packages` as pip's `nvidia` packages.
    let own = crossgemm_cache::own_file().unwrap_or_default();
    let mut folders: Vec<_> = own.ancestors().skip(1).take(2).flat_map(in_site_packages).collect();
    folders.extend(prefixes.iter().flat_map(|prefix| in_prefix(prefix)));
    folders
}

fn children(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        folder.read_dir().into_iter().flatten().flatten().map(|e| e.path()).collect();
    paths.sort();
    paths
}

fn in_prefix(prefix: &Path) -> Vec<PathBuf> {
    let mut folders = vec![prefix.join("lib64"), prefix.join("lib")];
    for python in children(&prefix.join("lib")) {
        if python.file_name().is_some_and(|name| name.to_string_lossy().starts_with("python3")) {
            let sites = ["site-packages", "dist-packages"].map(|site| python.join(site));
            folders.extend(sites.iter().flat_map(|site| in_site_packages(site)));
        }
    }
    folders
}

fn in_site_packages(site: &Path) -> [PathBuf; 2] {
    ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"].map(|folder| site.join(folder))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn toolkit_and_pip_layouts_are_searched() {
        let prefix = tempfile::tempdir().unwrap();
        let files = [
            "lib64/libnvrtc.so.12",
            "lib/python3.11/site-packages/nvidia/cu13/lib/libnvrtc.so.13",
            "lib/python3.12/dist-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
        ]
        .map(|file| prefix.path().join(file));
        for file in &files {
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, "").unwrap();
        }
        assert_eq!(files_in(in_prefix(prefix.path())), files);
    }

    #[test]
    fn a_file_that_is_no_library_is_named() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let reason = Nvrtc::load(file.path()).err().unwrap();
        assert!(reason.contains(file.path().to_str().unwrap()), "{reason}");
    }
}
