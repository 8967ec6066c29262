//! A process whose NVIDIA driver and NVRTC are the imitations in this folder.

use std::ffi::{CString, c_char, c_long};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// Set for the process that runs a test's body, to its own folder.
const FOLDER: &str = "FAKE_DRIVER_FOLDER";

pub struct Node {
    pub folder: PathBuf,
}

/// Runs the calling test again in a process of its own, and `body` there. The node starts with the
/// driver and NVRTC 13.0.
pub fn on_node(body: impl FnOnce(&Node)) {
    if let Some(folder) = env::var_os(FOLDER) {
        let node = Node { folder: folder.into() };
        node.install_driver("libcuda.so.1", &[]);
        node.install_nvrtc("nvrtc", 130);
        return body(&node);
    }
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(env::current_exe().unwrap());
    for (name, _) in
        env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("CROSSGEMM"))
    {
        command.env_remove(name);
    }
    let output = command
        .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
        .envs([(FOLDER, folder.path()), ("LD_LIBRARY_PATH", folder.path())])
        .env("CROSSGEMM_NVRTC", folder.path().join("nvrtc"))
        .env("CROSSGEMM_CACHE_DIR", folder.path().join("cache"))
        .env("CROSSGEMM_KERNEL_PATH", folder.path().join("bundle"))
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains("1 passed"), "{}:\n{text}", output.status);
}

impl Node {
    fn compile(&self, source: &str, library: &Path, options: &[&str]) {
        let (file, library) = (self.folder.join("source.c"), self.folder.join(library));
        fs::create_dir_all(library.parent().unwrap()).unwrap();
        fs::write(&file, source).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-pthread"]).args(options).arg(file).arg("-o").arg(library);
        assert!(cc.status().unwrap().success());
    }

    pub fn install_driver(&self, name: &str, options: &[&str]) {
        let options = [options, &["-Wl,-soname,libcuda.so.1"]].concat();
        self.compile(include_str!("cuda.c"), Path::new(name), &options);
    }

    /// Puts the NVRTC of `release`, as 128 for 12.8, into a folder of the node.
    pub fn install_nvrtc(&self, folder: &str, release: u32) {
        let library = Path::new(folder).join(format!("libnvrtc.so.{}", release / 10));
        self.compile(include_str!("nvrtc.c"), &library, &[&format!("-DRELEASE={release}")]);
    }

    fn add(&self, name: &str, amount: i64) -> i64 {
        // SAFETY: the library is `cuda.c`, whose function has this type, and it stays loaded.
        unsafe {
            let driver = libloading::Library::new(self.folder.join("libcuda.so.1")).unwrap();
            let add: unsafe extern "C" fn(*const c_char, c_long) -> c_long =
                *driver.get("fake_add").unwrap();
            std::mem::forget(driver);
            add(CString::new(name).unwrap().as_ptr(), amount)
        }
    }

    /// One of the numbers that `cuda.c` lists.
    pub fn get(&self, name: &str) -> i64 {
        self.add(name, 0)
    }

    pub fn set(&self, name: &str, value: i64) {
        self.add(name, value - self.get(name));
    }

    /// Makes `function` return `status` after `allowed` more calls. A status of 0 ends that.
    pub fn refuse(&self, function: &str, status: i64, allowed: i64) {
        self.set(&format!("allow {function}"), allowed);
        self.set(&format!("refuse {function}"), status);
    }
}
