//! Queues a product of device operands: repack what the kernel cannot read, multiply, add splits.

mod hopper;
mod live;
pub(crate) mod params;
mod repack;
pub(crate) mod reproducible;
mod topology;

use crossgemm_api::backend::Spec;
use crossgemm_api::{Error, ErrorKind, Result};
pub(crate) use live::{Live, Planner};
use params::{Grid, Input, Output, Params};
pub(crate) use repack::pitch_of;
pub(crate) use topology::Topology;

use crate::call::{Call, Shape};
use crate::driver::{Current, Geometry, Scratch};
use crate::kernel::{Family, Variant};
use crate::plan::{Plan, Tiling};

/// A stream of a GPU whose context is current. The stream outlives it.
#[derive(Clone, Copy)]
pub(crate) struct Launcher<'a> {
    pub live: &'a Live,
    pub current: &'a Current,
    stream: usize,
}

impl<'a> Launcher<'a> {
    /// # Safety
    ///
    /// `stream` is 0, or a stream of this GPU that lives for `'a`.
    pub unsafe fn new(live: &'a Live, current: &'a Current, stream: usize) -> Self {
        Self { live, current, stream }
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
        let function = self.live.function(self.current, variant)?;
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
        let call = Call::new(spec)?;
        let shape = call.shape();
        let plan = self.live.plan(&shape, spec.kernel())?;
        // SAFETY: the caller's promise, and each plan is for this call's shape.
        unsafe {
            match self.follow(call, &shape, &plan) {
                // Scratch memory is taken before C is touched, and slower kernels need none.
                Err(error)
                    if error.kind() == ErrorKind::OutOfMemory
                        && plan.tiling.is_some_and(|tiling| tiling.needs_scratch()) =>
                {
                    let frugal = Shape { scratch: false, ..shape };
                    let plan = self.live.plan(&frugal, spec.kernel()).map_err(|_| error)?;
                    self.follow(call, &shape, &plan).map(|()| plan.name)
                }
                outcome => outcome.map(|()| plan.name),
            }
        }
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

    unsafe fn direct(&self, call: &Call) -> Result<()> {
        let grid = Grid { sides: call.sides, k: call.k, ..Grid::default() };
        let params = Params { inputs: call.inputs, output: call.output, grid, batch: call.batch };
        let blocks = (call.batch * call.sides[0] * call.sides[1]).div_ceil(256).min(1 << 20);
        // SAFETY: the call's memory is valid, and the kernel loops over what the grid leaves.
        unsafe {
            self.run(
                Variant::Direct(call.math.dtype()),
                Geometry::plain(blocks as u32, 256),
                &params,
            )
        }
    }

    unsafe fn tiled(&self, mut call: Call, shape: &Shape, tiling: &Tiling) -> Result<()> {
        let Tiling { tile, along_k, units, splits, .. } = *tiling;
        let mut copies = [None, None];
        for index in (0..2).filter(|&index| tiling.repacked[index]) {
            // SAFETY: the call's memory is valid.
            copies[index] = Some(unsafe { self.repack(&mut call, index, along_k[index])? });
        }
        let grid = Grid::new(&call, tiling);
        let mut params =
            Params { inputs: call.inputs, output: call.output, grid, batch: call.batch };

        let (sum, pitch) = (call.math.dtype().accumulator(), call.sides[1].next_multiple_of(4));
        let partial = (splits > 1).then(|| self.scratch(tiling.split_bytes(shape))).transpose()?;
        if let Some(partial) = &partial {
            params.output = Output {
                data: partial.address,
                batch_stride: (call.sides[0] * pitch) as i64,
                row_stride: pitch as i64,
                col_stride: 1,
                alpha: 1.0,
                dtype: sum as u32,
                ..Output::default()
            };
        }
        let variant = tiling.variant(shape);
        // SAFETY: the call's memory is valid, scratch memory is freed in the stream's order, and the
        // planner has kept the sizes within the kernels' limits.
        unsafe {
            match tile.family {
                Family::Hopper(form) => {
                    let (size, params, _batons) =
                        hopper::prepare(self, &params, call.math, tiling, &form)?;
                    self.run(variant, size, &params)?;
                }
                Family::Staged(form) => {
                    let shared_bytes = tile.staged_bytes(&form, call.math);
                    let size = Geometry { shared_bytes, ..Geometry::plain(units, form.threads()) };
                    self.run(variant, size, &params)?;
                }
            }
            let Some(partial) = &partial else { return Ok(()) };
            params.inputs[0] = Input { data: partial.address, ..params.inputs[0] };
            params.output = call.output;
            let blocks = (call.batch * call.sides[0] * pitch / 4).div_ceil(128) as u32;
            self.run(Variant::Reduce(sum), Geometry::plain(blocks, 128), &params)
        }
    }
}

fn too_large(what: &str) -> Error {
    Error::new(ErrorKind::OutOfMemory, format!("{what} would not fit in device memory"))
}
