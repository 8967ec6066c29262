//! Queues a reproducible product: the stages of `crossgemm_reproducible`, as kernels.

use crossgemm_api::backend::{Memory, Spec};
use crossgemm_api::{Activation, ErrorKind, Facts, Result};
use crossgemm_reproducible::{Array, Lines, Partners, Plan, Slices, Stages, Sums};

use super::Launcher;
use crate::driver::Geometry;
use crate::kernel::Variant;
use crate::params::reproducible::{
    self as params, Combine, Dots, MOST_MODULI, Measure, Modulus, Residue, Slice,
};
use crate::params::{Epilogue, Matrix};

/// The most scratch memory of a call. With the int8 product's own, it is what the pool keeps.
const BUDGET: usize = 1920 << 20;
/// Below this, a lack of memory is not worth meeting with smaller panels.
const LEAST_BUDGET: usize = 1 << 20;
/// The elements that a thread of the measuring kernels loads at a time.
const EACH: usize = 16;

/// The plan of a call that gets all the memory that it asks for.
fn plan<'a>(spec: &Spec<'a>) -> Result<Plan<'a>> {
    Plan::new(spec, Memory::Device, BUDGET)
}

/// The facts of a call, from those of its largest int8 product.
pub(crate) fn describe(spec: &Spec, int8: impl FnOnce(&Spec) -> Result<Facts>) -> Result<Facts> {
    let plan = plan(spec)?;
    Ok(plan.describe(int8(&plan.int8_work()?.0)?))
}

/// The time of a call, from that of its largest int8 product. The other stages are bound by memory.
pub(crate) fn seconds(spec: &Spec, int8: impl FnOnce(&Spec) -> Result<f64>) -> Result<f64> {
    const BYTES_PER_SECOND: f64 = 2e12;
    const LAUNCHES_SECONDS: f64 = 15e-6;
    let plan = plan(spec)?;
    let ((product, count), [sliced, combined]) = (plan.int8_work()?, plan.other_work());
    if plan.is_thin() {
        return Ok(LAUNCHES_SECONDS + 0.6 * sliced / BYTES_PER_SECOND);
    }
    let bytes = 2.5 * sliced + 4.5 * combined;
    Ok(int8(&product)? * count + LAUNCHES_SECONDS + bytes / BYTES_PER_SECOND)
}

impl Launcher<'_> {
    /// # Safety
    ///
    /// As for [`Launcher::multiply`].
    pub(super) unsafe fn multiply_reproducibly(&self, spec: &Spec) -> Result<&'static str> {
        let mut plan = plan(spec)?;
        let scratch = loop {
            let bytes = plan.scratch_bytes();
            match self.scratch(bytes) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory && bytes > LEAST_BUDGET => {
                    plan = Plan::new(spec, Memory::Device, bytes / 2)?;
                }
                outcome => break outcome?,
            }
        };
        let mut stages = Kernels { launcher: self, plan: &plan, scratch: scratch.address };
        let first = std::ptr::without_provenance_mut(scratch.address);
        // SAFETY: the caller's promise, and scratch memory is freed in the stream's order.
        Ok(unsafe { plan.run(first, &mut stages)? }.unwrap_or("reproducible-combine"))
    }
}

struct Kernels<'a> {
    launcher: &'a Launcher<'a>,
    plan: &'a Plan<'a>,
    scratch: usize,
}

impl Kernels<'_> {
    /// The lines, from element `inner` of k on.
    fn lines(&self, lines: &Lines, inner: usize) -> params::Lines {
        let input = self.plan.input(lines.side);
        let [item_stride, line_stride, k_stride] = input.strides().map(|stride| stride as i64);
        params::Lines {
            data: input.at([lines.items.start, lines.lines.start, inner]).addr(),
            item_stride,
            line_stride,
            k_stride,
            shifts: self.scratch + lines.shifts,
            items: lines.items.len() as u32,
            lines: lines.lines.len() as u32,
        }
    }

    /// Whether a warp should read the input along k.
    fn reads_k_major(&self, lines: &Lines) -> bool {
        self.plan.input(lines.side).is_by_rows() || lines.lines.len() == 1
    }

    /// A launch of either form of the measuring kernel that covers the lines.
    fn measuring(&self, lines: &Lines) -> (Geometry, Measure) {
        let (k, k_major) = (self.plan.k(), self.reads_k_major(lines));
        // Across k, a warp wants 32 lines side by side.
        let beside = if k_major { 1 } else { lines.count().min(32).next_power_of_two() };
        let depth = k.div_ceil(EACH).min(1024 / beside).next_power_of_two();
        let threads = (beside * depth).max(256);
        let params = Measure {
            input: self.lines(lines, 0),
            k,
            lines_log2: (threads / depth).ilog2(),
            depth_log2: depth.ilog2(),
            k_major: k_major.into(),
            width: self.plan.scheme().width(),
            partners: params::Partners::default(),
            dots: Dots::default(),
        };
        (Geometry::plain(lines.count().div_ceil(threads / depth) as u32, threads as u32), params)
    }

    /// The lines and sums are those of a panel of the plan.
    unsafe fn run_combine(&self, lines: &[Lines; 2], sums: &Sums, reduces: bool) -> Result<()> {
        let (scheme, epilogue) = (self.plan.scheme(), self.plan.epilogue());
        let corner = [lines[0].items.start, lines[0].lines.start, lines[1].lines.start];
        let matrix = |array: Array| {
            let [item_stride, row_stride, col_stride] = array.strides().map(|stride| stride as i64);
            let (data, dtype) = (array.at(corner).addr(), array.dtype() as u32);
            Matrix { data, batch_strides: [0, item_stride], row_stride, col_stride, dtype }
        };
        let epilogue = Epilogue {
            c: matrix(epilogue.c),
            biases: [epilogue.bias.map(matrix).unwrap_or_default(), Matrix::default()],
            alpha: epilogue.alpha,
            beta: epilogue.beta,
            activation: if epilogue.relu { Activation::Relu } else { Activation::None } as u32,
            ..Epilogue::default()
        };
        let halves = |wide: u128| [wide as u64, (wide >> 64) as u64];
        let mut moduli = [Modulus::default(); MOST_MODULI];
        for (to, from) in moduli.iter_mut().zip(scheme.moduli()) {
            *to =
                Modulus { weight: halves(from.weight), fraction: from.fraction, value: from.value };
        }
        let params = Combine {
            inputs: lines.each_ref().map(|lines| self.lines(lines, 0)),
            epilogue,
            sums: self.scratch + sums.offset,
            k: self.plan.k(),
            range: halves(scheme.range()),
            plane: sums.plane as u32,
            groups: (sums.pitch / 4) as u32,
            input_type: self.plan.input(0).dtype() as u32,
            reduces: reduces.into(),
            moduli,
        };
        let size = Geometry::plain((sums.plane / 4).div_ceil(256) as u32, 256);
        // SAFETY: the caller's promise, and there is a thread for every four sums.
        unsafe {
            self.launcher.run(Variant::Combine { moduli: scheme.moduli().len() }, size, &params)
        }
    }
}

impl Stages for Kernels<'_> {
    unsafe fn measure(&mut self, lines: &Lines) -> Result<()> {
        let ((size, params), dtype) = (self.measuring(lines), self.plan.input(lines.side).dtype());
        // SAFETY: the caller's promise, and the blocks cover the lines.
        unsafe { self.launcher.run(Variant::Measure(dtype), size, &params) }
    }

    unsafe fn dots(&mut self, lines: &[Lines; 2], partners: Partners, sums: &Sums) -> Result<()> {
        let Partners { side, count, .. } = partners;
        let (few, many, dtype) = (&lines[side], &lines[1 - side], self.plan.input(0).dtype());
        let [(few_size, mut first), (size, mut second)] = [few, many].map(|x| self.measuring(x));
        let pitch = self.plan.k().next_multiple_of(EACH << second.depth_log2);
        let integers = self.launcher.scratch(4 * few.count() * pitch)?;
        first.partners = params::Partners {
            integers: integers.address,
            count: count as u32,
            item_stride: if few.items.len() == 1 { 0 } else { (count * pitch) as u32 },
            pitch: pitch as u32,
            depth_log2: second.depth_log2,
        };
        second.partners = first.partners;
        let [line, partner] = if side == 0 { [1, sums.pitch] } else { [sums.pitch, 1] };
        let moduli = self.plan.scheme().moduli();
        second.dots = Dots {
            sums: self.scratch + sums.offset,
            plane: sums.plane as u32,
            item_stride: (lines[0].lines.len() * sums.pitch) as u32,
            line_stride: line as u32,
            partner_stride: partner as u32,
            count: moduli.len() as u32,
            moduli: std::array::from_fn(|index| {
                moduli.get(index).map_or(0, |modulus| modulus.value)
            }),
        };
        // SAFETY: the caller's promise, the blocks cover the lines, and each line of integers is
        // padded to whole turns of the second kernel.
        unsafe {
            self.launcher.run(Variant::Measure(dtype), few_size, &first)?;
            self.launcher.run(Variant::Dots(dtype), size, &second)
        }
    }

    unsafe fn slice(&mut self, lines: &Lines, slices: &Slices) -> Result<()> {
        let (dtype, moduli) = (self.plan.input(lines.side).dtype(), self.plan.scheme().moduli());
        let mut residues = [Residue::default(); MOST_MODULI];
        for (residue, modulus) in residues.iter_mut().zip(moduli) {
            *residue = Residue::new(modulus.value, 8 * dtype.accumulator().size() as u32);
        }
        let tiles = [lines.lines.len().div_ceil(32), slices.depth.len().div_ceil(128)];
        let params = Slice {
            input: self.lines(lines, slices.depth.start),
            slices: self.scratch + slices.offset,
            plane: slices.strides[0] as u32,
            item_stride: slices.strides[1] as u32,
            pitch: slices.strides[2] as u32,
            depth: slices.depth.len() as u32,
            tiles_down: tiles[0] as u32,
            tiles_along: tiles[1] as u32,
            k_major: self.reads_k_major(lines).into(),
            count: moduli.len() as u32,
            residues,
        };
        let size = Geometry::plain((lines.items.len() * tiles[0] * tiles[1]) as u32, 256);
        // SAFETY: the caller's promise; a device's slices run along k, and the grid is the tiles'.
        unsafe { self.launcher.run(Variant::Slice(dtype), size, &params) }
    }

    unsafe fn multiply(&mut self, product: &Spec) -> Result<&'static str> {
        // SAFETY: the operands are separate parts of this GPU's scratch memory.
        unsafe { self.launcher.multiply(product) }
    }

    unsafe fn reduce(&mut self, lines: &[Lines; 2], sums: &Sums) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run_combine(lines, sums, true) }
    }

    unsafe fn combine(&mut self, lines: &[Lines; 2], sums: &Sums) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run_combine(lines, sums, false) }
    }
}
