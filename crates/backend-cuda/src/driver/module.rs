//! Loading and launching a kernel.

use std::ffi::{CString, c_void};

use crossgemm_api::Result;

use super::sys::{self, CUlaunchAttributeID as AttributeId};
use super::{Current, check};
use crate::chip::{Arch, Chip};

/// The first driver that can capture an early launch in a graph.
const EARLY_LAUNCH_DRIVER: u32 = 12_030;

/// A loaded kernel. It stays loaded for the life of the process, as captured graphs need.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Function {
    raw: usize,
    /// Whether it may start before the kernel ahead of it ends; see `common.cuh`.
    early: bool,
}

/// The size of a launch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Geometry {
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    /// Blocks per cluster.
    pub cluster: u32,
}

impl Geometry {
    /// A launch without clusters or dynamic shared memory.
    pub fn plain(blocks: u32, threads: u32) -> Self {
        Self { blocks, threads, shared_bytes: 0, cluster: 1 }
    }

    #[inline]
    fn with_config<T>(
        self,
        stream: usize,
        early: bool,
        call: impl FnOnce(&sys::CUlaunchConfig) -> T,
    ) -> T {
        // SAFETY: zero is a valid attribute, which the driver ignores.
        let mut attributes: [sys::CUlaunchAttribute; 2] = unsafe { std::mem::zeroed() };
        let mut count = 0;
        if early {
            attributes[0].id = AttributeId::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            attributes[0].value.programmaticStreamSerializationAllowed = 1;
            count += 1;
        }
        if self.cluster > 1 {
            let attribute = &mut attributes[count];
            attribute.id = AttributeId::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
            attribute.value.clusterDim.x = self.cluster;
            attribute.value.clusterDim.y = 1;
            attribute.value.clusterDim.z = 1;
            count += 1;
        }
        call(&sys::CUlaunchConfig {
            gridDimX: self.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
            hStream: stream as _,
            attrs: attributes.as_mut_ptr(),
            numAttrs: count as u32,
        })
    }
}

impl Function {
    /// A kernel that `overlaps` others on an SM splits its L1 as they do, which that requires.
    ///
    /// # Safety
    ///
    /// `code` is a whole image from the compiler.
    pub unsafe fn load(
        current: &Current,
        chip: &Chip,
        code: &[u8],
        entry: &str,
        overlaps: bool,
    ) -> Result<Self> {
        use sys::CUfunction_attribute::*;
        let (mut module, mut raw, mut fixed) = (std::ptr::null_mut(), std::ptr::null_mut(), 0);
        let entry = CString::new(entry).unwrap_or_default();
        // SAFETY: the context is current, and the caller vouches for the image.
        unsafe {
            let doing = "load a kernel";
            check(sys::cuModuleLoadData(&mut module, code.as_ptr().cast()), doing)?;
            check(sys::cuModuleGetFunction(&mut raw, module, entry.as_ptr()), doing)?;
            check(
                sys::cuFuncGetAttribute(&mut fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, raw),
                doing,
            )?;
            if overlaps {
                let carveout = CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
                check(sys::cuFuncSetAttribute(raw, carveout, 100), doing)?;
            }
            let most = chip.shared_bytes as i32 - fixed;
            check(
                sys::cuFuncSetAttribute(raw, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most),
                doing,
            )?;
        }
        let driver = current.context.device.driver_version;
        Ok(Self {
            raw: raw as usize,
            early: chip.arch >= Arch::HOPPER && driver >= EARLY_LAUNCH_DRIVER,
        })
    }

    /// Queues the kernel with its one parameter.
    ///
    /// # Safety
    ///
    /// `P` mirrors the kernel's parameter, the geometry is one that it is written for, the memory
    /// that it will touch stays valid until it ends, and `stream` is alive.
    pub unsafe fn launch<P>(
        self,
        _: &Current,
        stream: usize,
        size: Geometry,
        params: &P,
    ) -> Result<()> {
        let mut list = [std::ptr::from_ref(params).cast_mut().cast::<c_void>()];
        // SAFETY: the caller's promise.
        let status = size.with_config(stream, self.early, |config| unsafe {
            sys::cuLaunchKernelEx(config, self.raw as _, list.as_mut_ptr(), std::ptr::null_mut())
        });
        check(status, "launch a kernel")
    }

    /// How many clusters of a launch of this size, with `cluster` above 1, run at once on the SMs
    /// that `stream` has. They are fewer than the chip's in a green context or under MPS.
    ///
    /// # Safety
    ///
    /// `stream` is alive.
    pub unsafe fn max_active_clusters(
        self,
        _: &Current,
        stream: usize,
        size: Geometry,
    ) -> Result<u32> {
        let mut count = 0;
        // SAFETY: the function stays loaded, and the stream is alive.
        let status = size.with_config(stream, false, |config| unsafe {
            sys::cuOccupancyMaxActiveClusters(&mut count, self.raw as _, config)
        });
        check(status, "count the clusters that fit").map(|()| count as u32)
    }
}
