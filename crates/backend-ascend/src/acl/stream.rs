//! Streams, events and launches.

use std::ffi::c_void;
use std::ptr::{null_mut, with_exposed_provenance_mut};

use crossgemm_api::Result;
use crossgemm_api::backend::Queue;

use super::{Context, acl, sys};

/// `crossgemm_launch` of a kernel's library: blocks, stream, addresses, argument struct.
pub type Entry = unsafe extern "C" fn(u32, *mut c_void, *const usize, *const c_void);

/// A stream of this back end's own. Dropping it waits for its work.
pub struct Stream {
    context: Context,
    handle: usize,
}

/// A stream that is alive, whoever owns it.
#[derive(Clone, Copy)]
pub struct StreamRef<'a> {
    context: &'a Context,
    handle: sys::aclrtStream,
}

/// A point in a stream that other streams can wait for. It may be recorded again and again.
pub struct Event {
    context: Context,
    handle: usize,
}

impl Context {
    pub fn stream(&self) -> Result<Stream> {
        let (_current, mut handle) = (self.bind()?, null_mut());
        // SAFETY: the pointer is to a local.
        unsafe { acl!(self.runtime(), aclrtCreateStream(&mut handle)) }?;
        Ok(Stream { context: self.clone(), handle: handle.expose_provenance() })
    }

    pub fn event(&self) -> Result<Event> {
        let (_current, mut handle) = (self.bind()?, null_mut());
        // SAFETY: the pointer is to a local.
        unsafe {
            acl!(self.runtime(), aclrtCreateEventExWithFlag(&mut handle, sys::ACL_EVENT_SYNC))
        }?;
        Ok(Event { context: self.clone(), handle: handle.expose_provenance() })
    }

    /// # Safety
    ///
    /// `handle` is a stream of this context, and stays alive while the result does.
    pub unsafe fn borrow_stream(&self, handle: usize) -> StreamRef<'_> {
        StreamRef { context: self, handle: with_exposed_provenance_mut(handle) }
    }
}

impl Stream {
    pub fn borrow(&self) -> StreamRef<'_> {
        // SAFETY: the result borrows the stream's owner.
        unsafe { self.context.borrow_stream(self.handle) }
    }
}

impl Queue for Stream {
    fn raw(&self) -> usize {
        self.handle
    }

    fn synchronize(&self) -> Result<()> {
        self.borrow().synchronize()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // The context keeps a failure for the next caller.
        let _ = self.synchronize();
        let Ok(_current) = self.context.bind() else { return };
        // SAFETY: the stream is idle, and this is its last use.
        let _ = unsafe { acl!(self.context.runtime(), aclrtDestroyStream(self.borrow().handle)) };
    }
}

impl StreamRef<'_> {
    /// Waits for the work queued so far.
    pub fn synchronize(self) -> Result<()> {
        let runtime = self.context.runtime();
        // SAFETY: the stream is alive.
        self.context.wait(|| unsafe { acl!(runtime, aclrtSynchronizeStream(self.handle)) })
    }

    /// The graph and this stream as numbers, if the stream's work is being captured into one.
    pub fn capture(self) -> Result<Option<[usize; 2]>> {
        let (_current, runtime) = (self.context.bind()?, self.context.runtime());
        let (mut status, mut graph) = (sys::ACL_MODEL_RI_CAPTURE_STATUS_NONE, null_mut());
        // A runtime or a driver without graphs fails the call.
        // SAFETY: the stream is alive, and the pointers are to locals.
        let _ =
            unsafe { acl!(runtime, aclmdlRICaptureGetInfo(self.handle, &mut status, &mut graph)) };
        let is_captured = status != sys::ACL_MODEL_RI_CAPTURE_STATUS_NONE;
        Ok(is_captured.then(|| [graph.addr(), self.handle.addr()]))
    }

    /// Moves `event` to the end of the work queued so far.
    pub fn record(self, event: &Event) -> Result<()> {
        let _current = self.context.bind()?;
        // SAFETY: both handles are alive.
        unsafe { acl!(self.context.runtime(), aclrtRecordEvent(event.raw(), self.handle)) }
    }

    /// Holds later work back until the point where `event` was last recorded.
    pub fn wait_for(self, event: &Event) -> Result<()> {
        let _current = self.context.bind()?;
        // SAFETY: both handles are alive.
        unsafe { acl!(self.context.runtime(), aclrtStreamWaitEvent(self.handle, event.raw())) }
    }

    /// Queues a kernel.
    ///
    /// # Safety
    ///
    /// `arguments` is the kernel's own struct, and `addresses` has each of its pointers. They describe
    /// device memory that stays allocated, and otherwise unused where the kernel writes,
    /// until the kernel ends.
    pub unsafe fn launch(
        self,
        entry: Entry,
        (blocks, arguments): (u32, *const c_void),
        addresses: &[usize],
    ) -> Result<()> {
        let (_current, runtime) = (self.context.bind()?, self.context.runtime());
        // A launch returns nothing. Its status is the thread's last error, each reading of which
        // writes a line to the run log, so that is read only if the thread has no new task.
        // SAFETY: the level is a valid one.
        let take_status = || unsafe { acl!(runtime, aclrtGetLastError(sys::ACL_RT_THREAD_LEVEL)) };
        let last_task = || {
            let mut id = 0;
            // SAFETY: the pointer is to a local.
            unsafe { acl!(runtime, aclrtGetThreadLastTaskId(&mut id)) }.ok().map(|()| id)
        };
        let before = last_task();
        if before.is_none() {
            let _ = take_status();
        }
        // SAFETY: the caller vouches for the kernel's arguments.
        unsafe { entry(blocks, self.handle, addresses.as_ptr(), arguments) };
        if last_task() != before {
            return Ok(());
        }
        take_status().map_err(|error| error.context("a kernel was not launched"))
    }
}

impl Event {
    fn raw(&self) -> sys::aclrtEvent {
        with_exposed_provenance_mut(self.handle)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let Ok(_current) = self.context.bind() else { return };
        // SAFETY: this is its last use, and ACL keeps it until the queued work is done with it.
        let _ = unsafe { acl!(self.context.runtime(), aclrtDestroyEvent(self.raw())) };
    }
}
