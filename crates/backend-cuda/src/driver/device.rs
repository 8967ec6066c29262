//! What can be asked of a GPU without the cost of a context.

use std::ffi::CStr;

use crossgemm_api::{Error, ErrorKind, Result};

use super::check;
use super::sys::{self, CUdevice_attribute as Attribute};
use crate::chip::{Arch, Chip};

/// A GPU. Holding one proves that the driver is started.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Device {
    pub(super) raw: sys::CUdevice,
    pub driver_version: u32,
}

impl Device {
    pub fn open(ordinal: u32) -> Result<Self> {
        let mut device = Self { raw: 0, driver_version: super::version()? };
        // SAFETY: the driver is started.
        check(unsafe { sys::cuDeviceGet(&mut device.raw, ordinal as i32) }, "open the GPU")?;
        Ok(device)
    }

    fn attribute(self, attribute: Attribute) -> Result<u32> {
        let mut value = 0;
        // SAFETY: the device is valid.
        let status = unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, self.raw) };
        check(status, "query the GPU")?;
        Ok(value as u32)
    }

    pub fn model(self) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: the buffer is longer than the length given.
        let status = unsafe { sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.raw) };
        check(status, "query the GPU")?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    pub fn memory_bytes(self) -> Result<usize> {
        let mut bytes = 0;
        // SAFETY: the device is valid.
        check(unsafe { sys::cuDeviceTotalMem_v2(&mut bytes, self.raw) }, "query the GPU")?;
        Ok(bytes)
    }

    pub(super) fn has_memory_pools(self) -> bool {
        self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)
            .is_ok_and(|yes| yes != 0)
    }

    /// Whether some part of this process has already paid for its context.
    pub fn has_context(self) -> bool {
        let (mut flags, mut active) = (0, 0);
        // SAFETY: the device is valid.
        let _ = unsafe { sys::cuDevicePrimaryCtxGetState(self.raw, &mut flags, &mut active) };
        active != 0
    }

    pub fn chip(self) -> Result<Chip> {
        use Attribute::*;
        let major = self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let arch = Arch(10 * major + self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?);
        if arch < Arch::OLDEST {
            let (model, oldest) = (self.model()?, Arch::OLDEST);
            let message = format!("the {model} is {arch}, and the kernels need {oldest} or later");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        // Chips that share the host's memory may report no clock for it.
        let hertz = |clock| 1e3 * f64::from(self.attribute(clock).unwrap_or(0).max(500_000));
        let bus_bits = self.attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?.max(64);
        let sms = self.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        // The H20 and H800 are Hoppers with almost no f64, whatever ratio they report.
        let model = self.model()?;
        let is_cut_down = model.split([' ', '-']).any(|word| matches!(word, "H20" | "H800"));
        let f64_ratio =
            self.attribute(CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO)?;
        Ok(Chip {
            arch,
            sms,
            has_fast_f64: f64_ratio <= 2 && !is_cut_down,
            clusters: Chip::likely_clusters(sms),
            shared_bytes: self.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            l2_bytes: self.attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?.into(),
            hertz: hertz(CU_DEVICE_ATTRIBUTE_CLOCK_RATE),
            bandwidth: 2.0 * hertz(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) * f64::from(bus_bits / 8),
        })
    }
}
