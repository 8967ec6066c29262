//! A device, and the context that every thread must bind before it uses the device.

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, OnceLock};

use crossgemm_accelerator::{Inside, lock, with_large_stack};
use crossgemm_api::{Error, ErrorKind, Result};

use super::{Runtime, acl, enter, sys, text};

/// One counted reference to a device.
pub struct Device {
    runtime: &'static Runtime,
    id: u32,
    /// The default context, which other users of ACL in the process share.
    context: usize,
}

impl Runtime {
    /// Opens the device with this id among those that are visible.
    pub fn device(&'static self, id: u32) -> Result<Device> {
        self.start()?;
        let _restore = Current::save(self)?;
        // SAFETY: ACL checks the id.
        unsafe { acl!(self, aclrtSetDevice(id as i32)) }?;
        let mut device = Device { runtime: self, id, context: 0 };
        let mut context = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { acl!(self, aclrtGetCurrentContext(&mut context)) }?;
        device.context = context.expose_provenance();
        Ok(device)
    }
}

impl Device {
    /// The context in which the device's streams, events and buffers are made.
    pub fn context(self) -> Result<Context> {
        let (waiting, failure, unfreed) = Default::default();
        let shared = Shared { device: self, waiting, failure, unfreed };
        let context = Context(Arc::new(shared));
        context.bind()?;
        Ok(context)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        let Ok(_inside) = enter() else { return };
        // SAFETY: this pairs with `aclrtSetDevice`, and everything made in the context is gone.
        let _ = unsafe { acl!(self.runtime, aclrtResetDevice(self.id as i32)) };
    }
}

/// A shared handle to a device's context.
#[derive(Clone)]
pub struct Context(Arc<Shared>);

struct Shared {
    device: Device,
    waiting: Mutex<()>,
    failure: OnceLock<Error>,
    /// Allocations that were dropped while ACL refused to wait for their work.
    unfreed: Mutex<Vec<usize>>,
}

/// Gives the calling thread its earlier context back when dropped.
pub struct Current {
    runtime: &'static Runtime,
    earlier: sys::aclrtContext,
    thread: PhantomData<*const ()>,
    _inside: Inside<'static>,
}

impl Current {
    fn save(runtime: &'static Runtime) -> Result<Self> {
        let (_inside, mut earlier) = (enter()?, null_mut());
        // SAFETY: the pointer is to a local. The call fails on a thread that has no context.
        if unsafe { acl!(runtime, aclrtGetCurrentContext(&mut earlier)) }.is_err() {
            // SAFETY: the level is a valid one. Reading the code keeps a launch from being blamed.
            let _ = unsafe { acl!(runtime, aclrtGetLastError(sys::ACL_RT_THREAD_LEVEL)) };
        }
        Ok(Self { runtime, earlier, thread: PhantomData, _inside })
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        if !self.earlier.is_null() {
            // SAFETY: it was this thread's context a moment ago.
            let _ = unsafe { acl!(self.runtime, aclrtSetCurrentContext(self.earlier)) };
        }
    }
}

impl Context {
    pub fn runtime(&self) -> &'static Runtime {
        self.0.device.runtime
    }

    /// Makes this the calling thread's context until the result is dropped.
    pub(super) fn bind(&self) -> Result<Current> {
        let mut current = Current::save(self.runtime())?;
        let ours: sys::aclrtContext = std::ptr::with_exposed_provenance_mut(self.0.device.context);
        if current.earlier == ours {
            current.earlier = null_mut();
        } else {
            // SAFETY: the context lives as long as the device reference that this value holds.
            unsafe { acl!(self.runtime(), aclrtSetCurrentContext(ours)) }?;
        }
        Ok(current)
    }

    /// Fails once queued work has failed.
    ///
    /// ACL reports such a failure once, to whichever thread or destructor waits first. That need
    /// not be the one whose result is now garbage, so the failure is kept for all.
    pub fn check_health(&self) -> Result<()> {
        match self.0.failure.get() {
            None => Ok(()),
            Some(error) => Err(Error::new(
                error.kind(),
                format!("the device has failed: {error}; restart the process"),
            )),
        }
    }

    /// Runs a call that waits for queued work, and keeps the failure that it reports. A refusal to
    /// wait, as during a capture, is no failure of the device.
    pub(super) fn wait(&self, call: impl FnOnce() -> Result<()>) -> Result<()> {
        let _current = self.bind()?;
        // Without the lock, a second waiter could succeed before the first has kept its failure.
        let _waiting = lock(&self.0.waiting);
        match with_large_stack(call) {
            Err(error)
                if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::InvalidInput) =>
            {
                return Err(error);
            }
            Err(error) => _ = self.0.failure.get_or_init(|| error),
            Ok(()) => {}
        }
        self.check_health()
    }

    /// Waits for every stream of the device.
    pub fn synchronize(&self) -> Result<()> {
        let unfreed = std::mem::take(&mut *lock(&self.0.unfreed));
        // SAFETY: the call takes no arguments.
        let waited = self.wait(|| unsafe { acl!(self.runtime(), aclrtSynchronizeDevice()) });
        if waited.is_err() && self.check_health().is_ok() {
            lock(&self.0.unfreed).extend(unfreed);
        } else {
            // SAFETY: their owners are gone, and the work queued before that has ended or failed.
            unfreed.into_iter().for_each(|address| unsafe { self.free(address) });
        }
        waited
    }

    /// Frees an allocation after the work that is queued: now, or at the first wait that ACL allows.
    ///
    /// # Safety
    ///
    /// No more work is queued on it.
    pub(super) unsafe fn free_when_idle(&self, address: usize) {
        // The child of a fork may find the list locked for ever.
        let Ok(_inside) = enter() else { return };
        lock(&self.0.unfreed).push(address);
        // A failure is kept for the next caller.
        let _ = self.synchronize();
    }

    /// # Safety
    ///
    /// No queued work uses the allocation, and this is its last use.
    pub(super) unsafe fn free(&self, address: usize) {
        let Ok(_current) = self.bind() else { return };
        // SAFETY: the caller's promise.
        let _ =
            unsafe { acl!(self.runtime(), aclrtFree(std::ptr::without_provenance_mut(address))) };
    }

    /// The chip's name, as `Ascend910B1`.
    pub fn soc_name(&self) -> Result<String> {
        let _current = self.bind()?;
        let name = self.runtime().acl.aclrtGetSocName.as_ref().ok();
        // SAFETY: the text is null or static.
        Ok(name.and_then(|name| unsafe { text(name()) }).unwrap_or_default())
    }

    /// The cube cores, which on a virtual NPU are fewer than its chip has.
    pub fn cube_cores(&self) -> Option<usize> {
        self.attribute(sys::ACL_DEV_ATTR_CUBE_CORE_NUM, sys::ACL_DEVICE_INFO_AI_CORE_NUM)
    }

    pub fn l2_bytes(&self) -> Option<usize> {
        self.attribute(sys::ACL_DEV_ATTR_L2_CACHE_SIZE, sys::ACL_DEVICE_INFO_L2_SIZE)
    }

    /// Asks by either of two functions, since releases differ in which they have.
    fn attribute(&self, newer: sys::aclrtDevAttr, older: sys::aclDeviceInfo) -> Option<usize> {
        let _current = self.bind().ok()?;
        let (runtime, id, mut value) = (self.runtime(), self.0.device.id, 0);
        // SAFETY: the pointer is to a local.
        let found = unsafe {
            acl!(runtime, aclrtGetDeviceInfo(id, newer, &mut value))
                .or_else(|_| acl!(runtime, aclGetDeviceCapability(id, older, &mut value)))
        };
        found.ok().and(usize::try_from(value).ok()).filter(|&value| value > 0)
    }

    /// The free and the total bytes of device memory.
    pub fn memory(&self) -> Result<(usize, usize)> {
        let _current = self.bind()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { acl!(self.runtime(), aclrtGetMemInfo(sys::ACL_HBM_MEM, &mut free, &mut total)) }?;
        Ok((free, total))
    }
}
