//! The driver's functions, with cudarc's types. cudarc's own functions would open `libcuda.so` first,
//! which may be the toolkit's stub. That takes the driver's name, and so hides it from the process.
#![allow(non_snake_case, clippy::too_many_arguments)]

use std::ffi::{c_char, c_void};
use std::sync::OnceLock;

pub(crate) use cudarc::driver::sys::*;
use libloading::Library;

const NAMES: &[&str] =
    if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so.1", "libcuda.so"] };

/// A `CUresult`. It is no enum, since a newer driver has codes that are unknown here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub(crate) struct Status(pub u32);

impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const INVALID_VALUE: Self = Self(1);
    pub const OUT_OF_MEMORY: Self = Self(2);
    pub const STUB_LIBRARY: Self = Self(34);
    pub const NOT_FOUND: Self = Self(500);
    pub const STREAM_CAPTURE_IMPLICIT: Self = Self(906);
}

static FUNCTIONS: OnceLock<Functions> = OnceLock::new();

/// Loads the driver for good, and says whether there is one.
pub(super) fn load() -> bool {
    // SAFETY: the names are those of NVIDIA's driver.
    let found = NAMES.iter().find_map(|name| unsafe { Library::new(*name) }.ok());
    found.map(|library| FUNCTIONS.get_or_init(|| Functions::of(library))).is_some()
}

/// Defines each function, which gives [`Status::NOT_FOUND`] if the driver lacks it.
macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)+) => {
        struct Functions {
            $($name: Option<unsafe extern "C" fn($($type),*) -> Status>,)+
        }

        impl Functions {
            fn of(driver: Library) -> Self {
                let driver = std::mem::ManuallyDrop::new(driver);
                // SAFETY: the types are those of `cuda.h`.
                unsafe { Self { $($name: driver.get(stringify!($name)).ok().map(|found| *found),)+ } }
            }
        }

        $(
            #[inline]
            pub(crate) unsafe fn $name($($argument: $type),*) -> Status {
                let function = FUNCTIONS.get().and_then(|functions| functions.$name);
                // SAFETY: the caller keeps the function's contract.
                function.map_or(Status::NOT_FOUND, |function| unsafe { function($($argument),*) })
            }
        )+
    };
}

functions! {
    cuCtxGetCurrent(context: *mut CUcontext);
    cuCtxPopCurrent_v2(context: *mut CUcontext);
    cuCtxPushCurrent_v2(context: CUcontext);
    cuCtxSynchronize();
    cuDeviceGet(device: *mut CUdevice, ordinal: i32);
    cuDeviceGetAttribute(value: *mut i32, attribute: CUdevice_attribute, device: CUdevice);
    cuDeviceGetCount(count: *mut i32);
    cuDeviceGetName(name: *mut c_char, length: i32, device: CUdevice);
    cuDevicePrimaryCtxGetState(device: CUdevice, flags: *mut u32, active: *mut i32);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);
    cuDriverGetVersion(version: *mut i32);
    cuEventCreate(event: *mut CUevent, flags: u32);
    cuEventDestroy_v2(event: CUevent);
    cuEventQuery(event: CUevent);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventSynchronize(event: CUevent);
    cuFuncGetAttribute(value: *mut i32, attribute: CUfunction_attribute, function: CUfunction);
    cuFuncSetAttribute(function: CUfunction, attribute: CUfunction_attribute, value: i32);
    cuGetErrorString(status: Status, text: *mut *const c_char);
    cuGraphRetainUserObject(graph: CUgraph, object: CUuserObject, count: u32, flags: u32);
    cuInit(flags: u32);
    cuLaunchKernelEx(config: *const CUlaunchConfig, function: CUfunction, params: *mut *mut c_void,
        extra: *mut *mut c_void);
    cuMemAlloc_v2(address: *mut u64, bytes: usize);
    cuMemAllocFromPoolAsync(address: *mut u64, bytes: usize, pool: CUmemoryPool, stream: CUstream);
    cuMemFree_v2(address: u64);
    cuMemFreeAsync(address: u64, stream: CUstream);
    cuMemFreeHost(address: *mut c_void);
    cuMemHostAlloc(address: *mut *mut c_void, bytes: usize, flags: u32);
    cuMemPoolCreate(pool: *mut CUmemoryPool, properties: *const CUmemPoolProps);
    cuMemPoolSetAttribute(pool: CUmemoryPool, attribute: CUmemPool_attribute, value: *mut c_void);
    cuMemPoolTrimTo(pool: CUmemoryPool, kept_bytes: usize);
    cuMemcpy2DAsync_v2(copy: *const CUDA_MEMCPY2D, stream: CUstream);
    cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: CUstream);
    cuMemcpyDtoHAsync_v2(to: *mut c_void, from: u64, bytes: usize, stream: CUstream);
    cuMemcpyHtoDAsync_v2(to: u64, from: *const c_void, bytes: usize, stream: CUstream);
    cuMemsetD8Async(address: u64, value: u8, bytes: usize, stream: CUstream);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    cuOccupancyMaxActiveClusters(count: *mut i32, function: CUfunction,
        config: *const CUlaunchConfig);
    cuPointerGetAttribute(value: *mut c_void, attribute: CUpointer_attribute, address: u64);
    cuStreamCreate(stream: *mut CUstream, flags: u32);
    cuStreamDestroy_v2(stream: CUstream);
    cuStreamGetCaptureInfo_v2(stream: CUstream, status: *mut u32, id: *mut u64, graph: *mut CUgraph,
        dependencies: *mut *const CUgraphNode, count: *mut usize);
    cuStreamSynchronize(stream: CUstream);
    cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: u32);
    cuTensorMapEncodeTiled(map: *mut CUtensorMap, dtype: CUtensorMapDataType, rank: u32,
        address: *mut c_void, dimensions: *const u64, strides: *const u64, box_sides: *const u32,
        steps: *const u32, interleave: CUtensorMapInterleave, swizzle: CUtensorMapSwizzle,
        promotion: CUtensorMapL2promotion, fill: CUtensorMapFloatOOBfill);
    cuThreadExchangeStreamCaptureMode(mode: *mut CUstreamCaptureMode);
    cuUserObjectCreate(object: *mut CUuserObject, token: *mut c_void, destroy: CUhostFn, count: u32,
        flags: u32);
}
