//! Queues a product of device operands: repack what the kernel cannot read, multiply, add splits.

mod live;
mod repack;
pub(crate) mod reproducible;
pub(crate) mod tensor_map;
mod tiled;
mod topology;
mod wgmma;

use crossgemm_api::backend::Spec;
use crossgemm_api::{ErrorKind, Result};
pub(crate) use live::{Live, Planner};
pub(crate) use repack::pitch_of;

use crate::call::Call;
use crate::driver::{Current, Geometry, Scratch};
use crate::kernel::Variant;
use crate::linear;
use crate::params::{DirectParams, Params, Raster};
use crate::plan::Plan;
use crate::shape::Shape;

/// A stream of a GPU whose context is current. The stream outlives it.
#[derive(Clone, Copy)]
pub(crate) struct Launcher<'a> {
    pub live: &'a Live,
    pub current: &'a Current,
    stream: usize,
    /// Whether to compile a kernel's siblings along with it; see [`Live::function`].
    pub compiles_ahead: bool,
}

impl<'a> Launcher<'a> {
    /// # Safety
    ///
    /// `stream` is 0, or a stream of this GPU that lives for `'a`.
    pub unsafe fn new(live: &'a Live, current: &'a Current, stream: usize) -> Self {
        Self { live, current, stream, compiles_ahead: false }
    }

    /// Uninitialised device memory for work on this stream, aligned to 256 bytes.
    pub fn scratch(&self, bytes: usize) -> Result<Scratch<'a>> {
        // SAFETY: the stream lives for 'a.
        unsafe { self.live.scratch.take(self.current, self.stream, bytes.max(1)) }
    }

    /// Waits for the stream's work.
    pub fn finish(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { self.current.finish(self.stream) }
    }

    pub fn is_capturing(&self) -> Result<bool> {
        // SAFETY: the stream is alive.
        unsafe { self.current.is_capturing(self.stream) }
    }

    /// Queues one kernel, after compiling and loading it if this is its first use.
    ///
    /// # Safety
    ///
    /// `params` and `size` are what the kernel expects, and its memory is valid until it ends.
    pub unsafe fn run<P>(&self, variant: Variant, size: Geometry, params: &P) -> Result<()> {
        let function = self.live.function(self.current, variant, self.compiles_ahead)?;
        // SAFETY: the caller's promise, and the stream is alive.
        unsafe { function.launch(self.current, self.stream, size, params) }
    }

    /// Queues the product and names its kernel.
    ///
    /// # Safety
    ///
    /// All that a `Problem` proves holds for `spec`, with every operand in this GPU's memory.
    pub unsafe fn multiply(&self, spec: &Spec) -> Result<&'static str> {
        if crossgemm_reproducible::applies(spec) {
            // SAFETY: the caller's promise.
            return unsafe { self.multiply_reproducibly(spec) };
        }
        if linear::applies(spec) {
            // SAFETY: the caller's promise.
            return unsafe { self.multiply_linear(spec) };
        }
        let call = Call::new(spec)?;
        let shape = call.shape();
        let mut allowed = shape;
        let planner = self.live.planner(self.current)?;
        let mut plan = planner.plan(&allowed, spec.kernel())?;
        // SAFETY: the caller's promise, and each plan is for this call's shape.
        while let Err(error) = unsafe { self.follow(call, &shape, &plan) } {
            // Only the last kernel of a plan touches C, so a humbler plan can start afresh.
            match (error.kind(), plan.tiling) {
                (ErrorKind::OutOfMemory, Some(tiling)) if tiling.needs_scratch() => {
                    allowed.scratch = false
                }
                (ErrorKind::Device, Some(tiling)) if tiling.cluster_size() > 1 => {
                    allowed.clusters = false
                }
                _ => return Err(error),
            }
            plan = planner.plan(&allowed, spec.kernel()).map_err(|_| error)?;
        }
        Ok(plan.name)
    }

    /// The call's memory is valid, and the plan is for its shape.
    unsafe fn follow(&self, call: Call, shape: &Shape, plan: &Plan) -> Result<()> {
        // SAFETY: the caller's promise; a swap leaves the same elements.
        unsafe {
            match &plan.tiling {
                None => self.direct(&call),
                Some(tiling) if tiling.swapped => {
                    self.tiled(call.swapped(), &shape.swapped(), tiling)
                }
                Some(tiling) => self.tiled(call, shape, tiling),
            }
        }
    }

    /// # Safety
    ///
    /// The call's memory is valid.
    pub unsafe fn direct(&self, call: &Call) -> Result<()> {
        let Call { inputs, epilogue, k, scales, groups, math, scaled, .. } = *call;
        let batch = if groups.count > 0 { [1, 1] } else { call.batch };
        let product = Params { inputs, epilogue, raster: Raster { k, ..Raster::default() }, batch };
        let dtypes = [math, scaled.unwrap_or(math)].map(|math| math.dtype() as u32);
        let blocks =
            (call.items() * epilogue.sides[0] * epilogue.sides[1]).div_ceil(256).min(1 << 20);
        let size = Geometry::plain(blocks as u32, 256);
        let variant = scaled.map_or(Variant::Direct(math.dtype()), |_| Variant::DirectScaled);
        // SAFETY: the call's memory is valid, and the kernel loops over what the grid leaves.
        unsafe { self.run(variant, size, &DirectParams { product, scales, groups, dtypes }) }
    }
}
