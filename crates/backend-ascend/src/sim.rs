//! Building, configuring and steering the simulator in `sim/`.

use std::ffi::{CString, c_char};
use std::path::Path;
use std::sync::{Arc, LazyLock};

use crossgemm_api::{Error, ErrorKind, Facts, Result};
use crossgemm_cache::Cache;

use crate::acl::Runtime;
use crate::cann::{VISIBLE_DEVICES, setting};
use crate::chip::Chip;
use crate::compile::{Compiler, File, Toolchain, Unit, cause};
use crate::engine::AscendEngine;
use crate::kernel::Kernel;
use crate::npu::Npu;

const CHIPS: &str = "CROSSGEMM_ASCEND_SIM_CHIPS";
const FAULT: &str = "CROSSGEMM_ASCEND_SIM_FAULT";

/// That of the smallest A2 card. The host provides it as it is touched.
pub const MEMORY_BYTES: usize = 32 << 30;

macro_rules! files {
    ($($path:literal),+) => {
        vec![$(($path, include_str!(concat!("../sim/", $path)).into())),+]
    };
}

/// Without fused multiply-adds, every host simulates the same bits.
pub const FLAGS: &[&str] = &["-fPIC", "-shared", "-std=c++17", "-O1", "-ffp-contract=off", "-s"];

/// What a kernel includes.
pub fn headers() -> Vec<File> {
    files!["pto/pto-inst.hpp", "instruction.hpp"]
}

pub static TOOLCHAIN: LazyLock<Arc<Toolchain>> = LazyLock::new(|| {
    Arc::new(Toolchain::new("ascend-sim", FLAGS, headers(), Cache::from_env(), host_compiler))
});

pub fn host_compiler() -> Result<Compiler> {
    // As for make, the setting may hold arguments too: `ccache g++`.
    let command = setting("CXX").unwrap_or_default().to_string_lossy().into_owned();
    let mut words = command.split_whitespace();
    let program = words.next().unwrap_or("c++");
    Compiler::new(program.into(), words.map(Into::into).collect(), "").map_err(|error| {
        let remedy = "install g++ or clang++, or name one in CXX";
        let message = format!("the C++ compiler `{program}` does not run ({error}); {remedy}");
        Error::new(ErrorKind::Unavailable, message)
    })
}

/// The library that stands in for `libascendcl`.
pub fn library() -> Unit {
    let files = files![
        "acl.cpp",
        "base.hpp",
        "core.hpp",
        "cube.hpp",
        "device.hpp",
        "memory.hpp",
        "order.hpp",
        "storage.hpp",
        "vector.hpp"
    ];
    let options = ["-O2", "-fvisibility=hidden", "-pthread"].map(String::from).into();
    Unit { name: "runtime".to_owned(), files, options }
}

/// A failure that the simulator can inject, numbered as in `sim/device.hpp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    OutOfMemory,
    Exception,
    Timeout,
    LaunchRefused,
    /// From then on, the ReLU in the cube's store turns NaN into 0.
    #[cfg(test)]
    ReluDropsNan,
    /// One TSTORE of the cube writes a wrong first element.
    #[cfg(test)]
    WrongSum,
    /// From then on, a NaN among the cube's inputs is a kernel fault.
    #[cfg(test)]
    NanFaults,
}

/// The loaded simulator.
pub struct Simulator {
    pub runtime: &'static Runtime,
    add_device: unsafe extern "C" fn(*const c_char, i64, i64, usize) -> u32,
    inject: unsafe extern "C" fn(u32, i32, i64),
    #[cfg(test)]
    pub counters: unsafe extern "C" fn(u32, *mut [u64; 9]),
    #[cfg(test)]
    pub graph: unsafe extern "C" fn(usize, crate::tests::Graph),
    #[cfg(test)]
    pub remove_line: unsafe extern "C" fn(u32, *const c_char, i32),
}

impl Simulator {
    pub fn get() -> Result<&'static Self> {
        static LOADED: LazyLock<Result<Simulator>> = LazyLock::new(|| {
            // SAFETY: the library is compiled from `sim/acl.cpp`.
            unsafe { Simulator::new(TOOLCHAIN.load(&library())?) }
        });
        LOADED.as_ref().map_err(Error::clone)
    }

    /// # Safety
    ///
    /// `library` is compiled from `sim/acl.cpp`.
    pub unsafe fn new(library: libloading::Library) -> Result<Self> {
        let missing = |error| Error::new(ErrorKind::Unavailable, cause(&error));
        // SAFETY: the types are those of `sim/acl.cpp`, and the runtime never unloads the library.
        unsafe {
            Ok(Self {
                add_device: *library.get(c"crossgemm_sim_add_device").map_err(missing)?,
                inject: *library.get(c"crossgemm_sim_inject").map_err(missing)?,
                #[cfg(test)]
                counters: *library.get(c"crossgemm_sim_counters").map_err(missing)?,
                #[cfg(test)]
                graph: *library.get(c"crossgemm_sim_graph").map_err(missing)?,
                #[cfg(test)]
                remove_line: *library.get(c"crossgemm_sim_remove_line").map_err(missing)?,
                runtime: Runtime::new(library)?,
            })
        }
    }

    /// Adds a device and returns its id.
    pub fn add_device(&self, chip: Chip, memory_bytes: usize) -> u32 {
        let name = CString::new(chip.name).unwrap_or_default();
        let (cores, l2_bytes) = (chip.cores as i64, chip.l2_bytes as i64);
        // SAFETY: the name is a C string, which the library copies.
        unsafe { (self.add_device)(name.as_ptr(), cores, l2_bytes, memory_bytes) }
    }

    /// Makes `fault` strike once, after it has let `successes` chances pass.
    pub fn inject(&self, id: u32, fault: Fault, successes: u32) {
        // SAFETY: the library checks both numbers.
        unsafe { (self.inject)(id, fault as i32, successes.into()) }
    }

    pub fn open(&self, id: u32) -> Result<Npu> {
        Npu::open(self.runtime, id, TOOLCHAIN.clone())
    }
}

pub fn device_count() -> Result<u32> {
    let count = chips()?.len() as u32;
    TOOLCHAIN.check(&library())?;
    Ok(count)
}

pub fn open(ordinal: u32) -> Result<AscendEngine> {
    let missing = || Error::new(ErrorKind::Unavailable, format!("there is no device {ordinal}"));
    let chip = *chips()?.get(ordinal as usize).ok_or_else(missing)?;
    let fault =
        text(FAULT).filter(|text| !text.is_empty()).as_deref().map(parse_fault).transpose()?;
    let facts = Facts::new()
        .with("model", format!("{} (simulated)", chip.name))
        .with("memory_bytes", MEMORY_BYTES)
        .with("compiler", TOOLCHAIN.version());
    Ok(AscendEngine::deferred(chip, facts, move || {
        let simulator = Simulator::get()?;
        let id = simulator.add_device(chip, MEMORY_BYTES);
        let npu = simulator.open(id)?;
        if let Some((fault, successes)) = fault {
            simulator.inject(id, fault, successes);
        }
        Ok(npu)
    }))
}

pub fn warm(out: Option<&Path>, progress: &mut dyn FnMut(&str)) -> Result<()> {
    TOOLCHAIN.warm(&[vec![library()], Kernel::units()].concat(), out, progress)
}

fn text(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().trim().to_owned())
}

fn chips() -> Result<Vec<Chip>> {
    visible_chips(text(CHIPS).as_deref(), text(VISIBLE_DEVICES).as_deref())
}

/// The chips in the list `names`, less those that the list of ids `visible` hides.
///
/// As in ACL, the ids must ascend, and the list ends before the first that names no device.
pub fn visible_chips(names: Option<&str>, visible: Option<&str>) -> Result<Vec<Chip>> {
    let names = names.filter(|names| !names.is_empty()).unwrap_or(Chip::REFERENCE.name);
    let chips = names.split(',').map(Chip::named).collect::<Result<Vec<_>>>();
    let chips = chips.map_err(|error| error.context(CHIPS))?;
    let Some(visible) = visible else { return Ok(chips) };
    let ids = visible.split(',').map(|id| id.parse().ok().filter(|&id| id < chips.len()));
    let ids: Vec<usize> = ids.map_while(|id| id).collect();
    if ids.is_empty() || !ids.is_sorted_by(|x, y| x < y) {
        let message = format!(
            "{VISIBLE_DEVICES} is {visible:?}, which leaves none of the devices in {CHIPS}; \
             unset it, or list ids below {} in ascending order",
            chips.len()
        );
        return Err(Error::new(ErrorKind::Unavailable, message));
    }
    Ok(ids.into_iter().map(|id| chips[id]).collect())
}

/// Reads `KIND` or `KIND:SUCCESSES`.
pub fn parse_fault(text: &str) -> Result<(Fault, u32)> {
    const KINDS: [(&str, Fault); 4] = [
        ("out-of-memory", Fault::OutOfMemory),
        ("kernel-fault", Fault::Exception),
        ("timeout", Fault::Timeout),
        ("launch", Fault::LaunchRefused),
    ];
    let (kind, successes) = text.split_once(':').unwrap_or((text, "0"));
    let fault = KINDS.into_iter().find(|(name, _)| *name == kind).map(|(_, fault)| fault);
    fault.zip(successes.parse().ok()).ok_or_else(|| {
        let kinds = KINDS.map(|(name, _)| name).join(", ");
        Error::invalid(format!("{FAULT} is {text:?}; write KIND or KIND:N with one of {kinds}"))
    })
}
