//! Devices and their memory.

use std::ffi::{CString, c_char, c_void};

use crossgemm::{Device, DeviceMatrix, Registry, Result, Value};
use crossgemm_api::abi::Status;
use once_cell::race::OnceBox;

use crate::abi::{DeviceInfo, Tensor};
use crate::arguments::{characters, destroy, slot, writer};
use crate::failure::guard;
use crate::operands::{Home, named_device};

/// The device that the caller names, or else the fastest.
pub unsafe fn chosen(name: *const c_char) -> Result<Device> {
    // SAFETY: the caller's promise.
    Home(unsafe { named_device(name) }?).gemm().device()
}

#[unsafe(no_mangle)]
extern "C" fn crossgemm_device_name(index: usize) -> *const c_char {
    static NAMES: OnceBox<Vec<CString>> = OnceBox::new();
    let list = || {
        let devices = Registry::global().devices().into_iter();
        Box::new(devices.filter_map(|device| CString::new(device.name()).ok()).collect())
    };
    let mut found = None;
    guard(|| {
        found = NAMES.get_or_init(list).get(index);
        Ok(())
    });
    found.map_or(std::ptr::null(), |name| name.as_ptr())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn crossgemm_device_describe(
    device: *const c_char,
    info: *mut DeviceInfo,
) -> Status {
    guard(|| {
        // SAFETY: the caller's promise.
        let (write, device) = unsafe { (writer(info, "info")?, chosen(device)?) };
        let facts = device.describe()?;
        let fact = |key| facts.get(key).map(Value::to_string).unwrap_or_default();
        write(DeviceInfo {
            size: 0,
            name: characters(device.name()),
            model: characters(&fact("model")),
            arch: characters(&fact("arch")),
            memory_bytes: fact("memory_bytes").parse().unwrap_or(0),
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn crossgemm_warm(device: *const c_char) -> Status {
    // SAFETY: the caller's promise.
    guard(|| Home(unsafe { named_device(device) }?).gemm().warm())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn crossgemm_synchronize(device: *const c_char) -> Status {
    // SAFETY: the caller's promise.
    guard(|| unsafe { chosen(device) }?.synchronize())
}

/// A `crossgemm_buffer`.
type Buffer = DeviceMatrix<i8>;

#[unsafe(no_mangle)]
unsafe extern "C" fn crossgemm_buffer_create(
    device: *const c_char,
    bytes: usize,
    buffer: *mut *mut Buffer,
    address: *mut *mut c_void,
) -> Status {
    guard(|| {
        // SAFETY: the caller's promise.
        let (buffer, address, device) =
            unsafe { (slot(buffer, "buffer")?, slot(address, "address")?, chosen(device)?) };
        let memory = device.zeros(1, bytes)?;
        (*address, *buffer) = (memory.as_ptr(), Box::into_raw(Box::new(memory)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn crossgemm_buffer_destroy(buffer: *mut Buffer) {
    // SAFETY: it is null or from `crossgemm_buffer_create`, and this is its last use.
    unsafe { destroy(buffer) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn crossgemm_copy(
    device: *const c_char,
    source: *const Tensor,
    target: *const Tensor,
    stream: *mut c_void,
) -> Status {
    // SAFETY: the caller's promise.
    guard(|| unsafe {
        let home = Home(named_device(device)?);
        let (source, target) = (home.input(source, "source")?, home.output(target, "target")?);
        match home.stream(stream)? {
            Some(stream) => stream.copy(source, target),
            None => home.gemm().device()?.copy(source, target),
        }
    })
}
