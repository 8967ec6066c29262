//! Running on the threads of a host program's OpenMP runtime, in place of the pool's own.
//!
//! Between two parallel regions those threads spin for milliseconds. In a program that alternates
//! such regions with products, as a PyTorch model does, they would take the cores from our workers.

use std::ffi::{c_int, c_uint, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

use crossgemm_api::float_mode;

/// The entry points of a runtime. GCC's, LLVM's and Intel's all have them.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct OpenMp {
    /// `GOMP_parallel`: a body, its argument, a number of threads or 0 for the usual team, and flags.
    pub parallel:
        unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint),
    /// `omp_get_max_threads`, the size of that team.
    pub max_threads: unsafe extern "C" fn() -> c_int,
}

static SHARED: AtomicPtr<OpenMp> = AtomicPtr::new(ptr::null_mut());

struct Region<'a> {
    work: &'a (dyn Fn() + Sync),
    threads: usize,
    arrived: AtomicUsize,
    panicked: AtomicBool,
}

impl OpenMp {
    /// Makes the CPU's products use this runtime from now on, except in a forked child.
    ///
    /// # Safety
    ///
    /// The functions are those that the fields name, and stay loaded.
    pub unsafe fn share(&'static self) {
        // That installs the handler which calls `forget`.
        crate::pool::available_cpus();
        SHARED.store(ptr::from_ref(self).cast_mut(), Release);
    }
}

/// GCC's runtime hangs in a forked child.
#[cfg(unix)]
pub(crate) fn forget() {
    SHARED.store(ptr::null_mut(), Relaxed);
}

/// As `pool::run`, and tells whether all went well. `None` unless a shared team has so many threads.
pub(crate) fn run(threads: usize, work: &(dyn Fn() + Sync)) -> Option<bool> {
    unsafe extern "C" fn take_part(region: *mut c_void) {
        // SAFETY: this is the region below, which outlives the team's call.
        let region = unsafe { &*region.cast::<Region>() };
        let work = AssertUnwindSafe(|| float_mode::with_default(region.work));
        if region.arrived.fetch_add(1, Relaxed) < region.threads && catch_unwind(work).is_err() {
            region.panicked.store(true, Relaxed);
        }
    }
    // SAFETY: only `share` sets the pointer, from a static reference.
    let runtime = unsafe { SHARED.load(Acquire).as_ref() }?;
    // SAFETY: the promise of `share`.
    if threads < 2 || threads > unsafe { (runtime.max_threads)() } as usize {
        return None;
    }
    let region = Region { work, threads, arrived: 0.into(), panicked: false.into() };
    // The whole team is called, since GCC's runtime ends the threads that a smaller one leaves out.
    // SAFETY: the promise of `share`, and the call returns when every thread has left the body.
    unsafe { (runtime.parallel)(take_part, ptr::from_ref(&region).cast_mut().cast(), 0, 0) };
    Some(!region.panicked.into_inner())
}
