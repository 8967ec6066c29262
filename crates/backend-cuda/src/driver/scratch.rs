//! Device memory that a call borrows in the order of its stream.
//!
//! Ordinary calls draw on a memory pool of the driver, which reuses a block as soon as that is safe
//! and so neither allocates nor waits once it is warm. A call that is being captured gets blocks
//! that its graph owns, since a graph can be replayed at any time and on any stream.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use crossgemm_accelerator::lock;
use crossgemm_api::Result;

use super::recycler::{Block, Recycler};
use super::{Current, Memory, check, sys};

/// The idle memory that the pool keeps when a stream is synchronised, at most and as a share.
const KEPT_BYTES: usize = 2 << 30;
const KEPT_SHARE: usize = 16;

#[derive(Debug)]
pub(crate) struct ScratchPool {
    /// The driver's pool; 0 on a device that has none, where the recycler stands in.
    pool: usize,
    recycler: Recycler,
    graph_blocks: Mutex<Vec<GraphBlock>>,
}

#[derive(Debug)]
struct GraphBlock {
    memory: Arc<Memory>,
    /// The capture and stream that it was last given to.
    user: (u64, usize),
    /// The graph of that capture holds a clone, until it and its instances are destroyed.
    graph: Arc<()>,
}

/// A borrowed block. Work that was queued on its stream before it is dropped may use it.
#[derive(Debug)]
pub(crate) struct Scratch<'a> {
    pub address: usize,
    stream: usize,
    lender: Lender<'a>,
    current: &'a Current,
}

#[derive(Debug)]
enum Lender<'a> {
    Pool,
    Recycler(&'a Recycler, Block),
    Graph { _in_use: Arc<Memory> },
}

impl ScratchPool {
    pub fn new(current: &Current) -> Result<Self> {
        let (device, mut pool) = (current.context.device, null_mut());
        let kept = KEPT_BYTES.min(device.memory_bytes()? / KEPT_SHARE);
        if device.has_memory_pools() {
            // SAFETY: zero is the default of every property, and a location is its type and then
            // the device's number in each version of the header.
            unsafe {
                let mut properties: sys::CUmemPoolProps = std::mem::zeroed();
                properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
                let location =
                    [sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, device.raw];
                (&raw mut properties.location).cast::<[i32; 2]>().write(location);
                check(sys::cuMemPoolCreate(&mut pool, &properties), "create a memory pool")?;
                let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
                let mut kept = kept as u64;
                let status = sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut kept).cast());
                check(status, "create a memory pool")?;
            }
        }
        let (recycler, graph_blocks) = (Recycler::new(kept), Mutex::default());
        Ok(Self { pool: pool as usize, recycler, graph_blocks })
    }

    /// # Safety
    ///
    /// `stream` is a stream of the context that outlives the result.
    pub unsafe fn take<'a>(
        &'a self,
        current: &'a Current,
        stream: usize,
        bytes: usize,
    ) -> Result<Scratch<'a>> {
        // SAFETY: the caller's promise, and the pool is never destroyed.
        let (address, lender) = unsafe {
            if let Some((id, graph)) = capture_of(stream)? {
                let memory = self.take_for_graph(current, graph, (id, stream), bytes)?;
                (memory.address, Lender::Graph { _in_use: memory })
            } else if self.pool == 0 {
                let block = self.recycler.take(current, stream, bytes)?;
                (block.memory.address, Lender::Recycler(&self.recycler, block))
            } else {
                let mut address = 0;
                let status =
                    sys::cuMemAllocFromPoolAsync(&mut address, bytes, self.pool as _, stream as _);
                check(status, "allocate device memory")
                    .map_err(|error| error.context(format!("{bytes} bytes of scratch")))?;
                (address as usize, Lender::Pool)
            }
        };
        Ok(Scratch { address, stream, lender, current })
    }

    fn take_for_graph(
        &self,
        current: &Current,
        graph: sys::CUgraph,
        user: (u64, usize),
        bytes: usize,
    ) -> Result<Arc<Memory>> {
        unsafe extern "C" fn release(token: *mut c_void) {
            // SAFETY: the token is the one leaked below, and the driver calls this once.
            drop(unsafe { Arc::from_raw(token.cast::<()>()) });
        }

        let mut blocks = lock(&self.graph_blocks);
        let usable = blocks.iter().enumerate().filter(|(_, block)| {
            let idle = Arc::strong_count(&block.memory) == 1 && block.memory.bytes >= bytes;
            idle && (block.user == user || Arc::strong_count(&block.graph) == 1)
        });
        let index = match usable.min_by_key(|(_, block)| block.memory.bytes) {
            Some((index, _)) => index,
            None => {
                let memory = Arc::new(Memory::new(current, bytes)?);
                blocks.push(GraphBlock { memory, user, graph: Arc::new(()) });
                blocks.len() - 1
            }
        };
        let block = &mut blocks[index];
        if Arc::strong_count(&block.graph) == 1 {
            block.user = user;
            let token = Arc::into_raw(block.graph.clone()).cast_mut().cast();
            let mut object = null_mut();
            let no_wait = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
            let moved = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
            // SAFETY: the graph is being captured, so it is alive; it takes over the token.
            unsafe {
                let doing = "tie scratch memory to a graph";
                check(
                    sys::cuUserObjectCreate(&mut object, token, Some(release), 1, no_wait),
                    doing,
                )?;
                check(sys::cuGraphRetainUserObject(graph, object, 1, moved), doing)?;
            }
        }
        Ok(block.memory.clone())
    }

    /// Gives idle memory back to the driver.
    pub fn trim(&self) {
        let in_use = |block: &GraphBlock| {
            Arc::strong_count(&block.graph) > 1 || Arc::strong_count(&block.memory) > 1
        };
        lock(&self.graph_blocks).retain(in_use);
        self.recycler.trim(0);
        if self.pool != 0 {
            // SAFETY: the pool is never destroyed.
            let _ = unsafe { sys::cuMemPoolTrimTo(self.pool as _, 0) };
        }
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        // SAFETY: the block goes back to its lender, its context is current and its stream is alive.
        unsafe {
            match std::mem::replace(&mut self.lender, Lender::Pool) {
                Lender::Pool => _ = sys::cuMemFreeAsync(self.address as u64, self.stream as _),
                Lender::Recycler(recycler, block) => recycler.give_back(self.current, block),
                Lender::Graph { .. } => {}
            }
        }
    }
}

impl Current {
    /// Whether work on `stream` is being captured into a graph.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of this context, or 0.
    pub unsafe fn is_capturing(&self, stream: usize) -> Result<bool> {
        // SAFETY: the caller's promise.
        Ok(unsafe { capture_of(stream)? }.is_some())
    }

    /// Whether a blocking stream is being captured, which any use of stream 0 would end.
    pub fn is_default_stream_barred(&self) -> bool {
        // SAFETY: stream 0 always exists.
        unsafe { query_capture(0) }.0 == sys::Status::STREAM_CAPTURE_IMPLICIT
    }
}

/// The number and graph of the capture that the live stream `stream` is in.
unsafe fn capture_of(stream: usize) -> Result<Option<(u64, sys::CUgraph)>> {
    // SAFETY: the caller's promise.
    let (status, capture) = unsafe { query_capture(stream) };
    check(status, "query the stream").map(|()| capture)
}

unsafe fn query_capture(stream: usize) -> (sys::Status, Option<(u64, sys::CUgraph)>) {
    let (mut state, mut id, mut graph) = (0, 0, null_mut());
    // SAFETY: the stream is alive, and the last two outputs are optional.
    let status = unsafe {
        sys::cuStreamGetCaptureInfo_v2(
            stream as _,
            &mut state,
            &mut id,
            &mut graph,
            null_mut(),
            null_mut(),
        )
    };
    let active = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE as u32;
    (status, (state == active).then_some((id, graph)))
}
