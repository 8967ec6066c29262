//! The back end `ascend` on a stand-in for CANN: the simulator as `libascendcl.so`, and a script as
//! `bisheng`. Also the simulator's own settings.
#![cfg(unix)]

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use crossgemm_api::backend::Engine;
use crossgemm_api::{DType, ErrorKind};
use crossgemm_cache::Cache;

use super::{assert_says, run};
use crate::AscendEngine;
use crate::cann::{Cann, Places};
use crate::chip::Chip;
use crate::compile::open_library;
use crate::probe::Probe;
use crate::selftest::FIRST;
use crate::sim::{self, Fault, Simulator, parse_fault, visible_chips};

const BISHENG: &str = r#"#!/bin/sh
case "$*" in *--version) echo "stand-in 1.0"; exit;; esac
echo "$*" >> "$(dirname "$0")/../log"
for argument; do
    shift
    case $argument in -xcce|--npu-arch=*|-O2) ;; *) set -- "$@" "$argument";; esac
done
exec ${CXX:-c++} "$@"
"#;

struct Home {
    folder: tempfile::TempDir,
    simulator: Simulator,
}

impl Home {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, bytes: &[u8]| {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, bytes).unwrap();
            path
        };
        for (name, text) in sim::headers() {
            write(&format!("include/{name}"), text.as_bytes());
        }
        write("include/pto/common/pto_tile.hpp", b"TileAccCompact");
        write("include/pto/common/pto_instr.hpp", b"TCOLEXPANDADD");
        // A file that this process has had open for writing may be busy in a child being forked.
        let script = write("bin/script", BISHENG.as_bytes());
        let bisheng = script.with_file_name("bisheng");
        assert!(
            std::process::Command::new("cp").args([&script, &bisheng]).status().unwrap().success()
        );
        fs::set_permissions(bisheng, fs::Permissions::from_mode(0o755)).unwrap();
        let library = write("lib64/libascendcl.so", &sim::TOOLCHAIN.code(&sim::library()).unwrap());
        // SAFETY: the file is the simulator.
        let simulator = unsafe { Simulator::new(open_library(&library, false).unwrap()) }.unwrap();
        Self { folder, simulator }
    }

    fn at(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn cann(&self, cache: &str) -> Cann {
        Cann::new(
            Places { homes: vec![self.at("")], ..Places::default() },
            Cache::at(self.at(cache)),
        )
    }

    fn compilations(&self) -> Vec<String> {
        fs::read_to_string(self.at("log")).unwrap().lines().map(Into::into).collect()
    }
}

#[test]
fn an_npu_is_found_compiled_for_tested_and_described() {
    let home = Home::new();
    assert_says(home.cann("cache").device_count(), "ACL finds no NPU");
    // A virtual NPU has part of its chip's cores.
    home.simulator
        .add_device(Chip { cores: 10, ..Chip::named("Ascend910B4").unwrap() }, sim::MEMORY_BYTES);
    assert_eq!(home.cann("cache").device_count().unwrap(), 1);

    let npu = home.cann("cache").open(0).unwrap();
    run(&npu, &Probe::new(DType::F16, [5, 6, 7])).unwrap();
    let facts = AscendEngine::started(npu).describe();
    let found = ["arch", "cube_cores", "compiler", "memory_bytes"]
        .map(|key| facts.get(key).unwrap().to_string());
    assert_eq!(found, ["Ascend910B4", "10", "stand-in 1.0", "34359738368"]);
    let options = "-fPIC -shared -xcce -O2 -std=c++17 --npu-arch=dav-2201 -DMEMORY_BASE -DINPUT=0";
    assert!(home.compilations()[0].contains(options), "{:?}", home.compilations());

    home.cann("cache").open(0).unwrap();
    assert_eq!(home.compilations().len(), 1, "the kernel is cached");
    fs::write(home.at("include/pto/common/pto_tile.hpp"), "TileAccCompact, changed").unwrap();
    home.cann("cache").open(0).unwrap();
    assert_eq!(home.compilations().len(), 2, "other headers give another kernel");
}

#[test]
fn a_node_without_the_compiler_runs_kernels_compiled_ahead() {
    let home = Home::new();
    home.simulator.add_device(Chip::REFERENCE, sim::MEMORY_BYTES);
    let (cann, out, mut names) = (home.cann("cache"), home.at("ahead"), Vec::new());
    cann.toolchain()
        .warm(&[FIRST.unit()], Some(&out), &mut |name| names.push(name.to_owned()))
        .unwrap();
    assert_eq!(names, ["gemm-128x256-f16"]);

    fs::remove_file(home.at("bin/bisheng")).unwrap();
    home.cann("ahead").open(0).unwrap();
    let error = assert_says(home.cann("empty").open(0), "`bisheng` is missing; install CANN");
    assert_eq!(error.kind(), ErrorKind::Unavailable);
}

#[test]
fn counting_devices_leaves_the_first_acl_init_to_others() {
    let home = Home::new();
    home.simulator.add_device(Chip::REFERENCE, sim::MEMORY_BYTES);
    assert_eq!(home.cann("cache").device_count().unwrap(), 1);
    // SAFETY: the path is a C string.
    assert_eq!(unsafe { home.simulator.runtime.acl.aclInit(c"theirs.json".as_ptr()) }, 0);
    home.cann("cache").open(0).unwrap();
}

#[test]
fn a_kernel_built_for_a_newer_runtime_is_compiled_again() {
    let home = Home::new();
    home.simulator.add_device(Chip::REFERENCE, sim::MEMORY_BYTES);
    let header = home.at("include/pto/pto-inst.hpp");
    let ours = fs::read_to_string(&header).unwrap();
    let import = "extern \"C\" int rtNewer(); static int registered = rtNewer();\n";
    fs::write(&header, ours.clone() + import).unwrap();
    home.cann("cache").toolchain().warm(&[FIRST.unit()], None, &mut |_| {}).unwrap();
    assert_says(home.cann("cache").open(0), "rtNewer");
    fs::write(&header, ours).unwrap();
    home.cann("cache").open(0).unwrap();
}

#[test]
fn each_rejection_has_its_remedy() {
    let home = Home::new();
    home.simulator.add_device(Chip { name: "Ascend910B", ..Chip::REFERENCE }, sim::MEMORY_BYTES);
    home.simulator.add_device(Chip::REFERENCE, sim::MEMORY_BYTES);
    let open = |ordinal| home.cann("cache").open(ordinal);
    assert_eq!(assert_says(open(0), "not an Ascend A2 or A3 chip").kind(), ErrorKind::Unavailable);

    fs::write(home.at("include/pto/pto-inst.hpp"), "#error no such intrinsic\n#include <stop>")
        .unwrap();
    assert_says(open(1), "no such intrinsic");
    for header in ["pto_instr.hpp", "pto_tile.hpp"] {
        let path = home.at("include/pto/common").join(header);
        let text = fs::read(&path).unwrap();
        fs::write(&path, "").unwrap();
        assert_says(open(1), "are too old; set CROSSGEMM_PTO_PATH");
        fs::write(&path, text).unwrap();
    }
    fs::remove_dir_all(home.at("include")).unwrap();
    assert_says(open(1), "the PTO headers are missing");

    fs::create_dir_all(home.at("broken/lib64")).unwrap();
    fs::write(home.at("broken/lib64/libascendcl.so"), "not a library").unwrap();
    let broken = Places { homes: vec![home.at("broken")], ..Places::default() };
    let error =
        assert_says(Cann::new(broken, Cache::at(home.at("cache"))).device_count(), "set_env.sh");
    assert!(error.to_string().contains("broken/lib64/libascendcl.so"), "{error}");
}

#[test]
fn visible_devices_are_chosen_as_acl_chooses_them() {
    let names = |visible| {
        let chips = visible_chips(Some("910B1, 910B3,910B4"), visible)?;
        Ok(chips.iter().map(|chip| &chip.name[9..]).collect::<Vec<_>>().join(" "))
    };
    assert_eq!(names(None).unwrap(), "B1 B3 B4");
    assert_eq!(names(Some("1,2")).unwrap(), "B3 B4");
    assert_eq!(names(Some("0,8,2")).unwrap(), "B1");
    assert_eq!(names(Some("1, 2")).unwrap(), "B3");
    for none in ["", "-1", "3", "2,1", "1,1"] {
        assert_says(names(Some(none)), "ASCEND_RT_VISIBLE_DEVICES is");
    }
    assert_says(visible_chips(Some("H100"), None), "CROSSGEMM_ASCEND_SIM_CHIPS: `H100`");
}

#[test]
fn a_fault_setting_is_read_or_refused() {
    assert_eq!(parse_fault("timeout").unwrap(), (Fault::Timeout, 0));
    assert_eq!(parse_fault("out-of-memory:12").unwrap(), (Fault::OutOfMemory, 12));
    assert_says(parse_fault("timeout:soon"), "write KIND or KIND:N");
    assert_says(parse_fault("fire"), "kernel-fault");
}
