//! A complex product of host operands, as one real product for each panel.

use std::ops::Neg;

use num_complex::Complex;
use num_traits::{AsPrimitive, Num};

use super::panels::{LEAST_ROWS, budget, cuts, fit};
use super::{COLS, Call, ROWS, Runner, Target};
use crate::backend::{Memory, Operand};
use crate::{Element, Error, ErrorKind, Layout, Result, c128};

/// `f32` or `f64`.
pub(super) trait Real: Element + Num + Neg<Output = Self> {
    fn round(value: f64) -> Self;
}

impl<T: Element + Num + Neg<Output = T>> Real for T
where
    f64: AsPrimitive<T>,
{
    fn round(value: f64) -> Self {
        value.as_()
    }
}

/// How the parts are arranged for the real product. Either way it has 4·m·n·k multiply-adds.
#[derive(Clone, Copy, PartialEq)]
enum Method {
    /// BLIS's "1m". A is m×2k and C is m×2n, with their parts alternating along the rows. Each element
    /// of B is expanded to the 2×2 matrix that multiplies by it.
    Expanded,
    /// A is 2m×k and B is k×2n. Their product has the four sums of each element, which are then
    /// combined. It suits a C that is small beside the inputs.
    Combined,
}

/// A method, and the operands that it cannot use where they are.
#[derive(Clone, Copy)]
struct Plan {
    method: Method,
    copies_a: bool,
    copies_b: bool,
    /// Whether the real product goes to scratch memory, and from there to C.
    stages_c: bool,
}

impl Plan {
    fn new(method: Method, Call { a, b, c, .. }: &Call) -> Self {
        let in_place = match method {
            Method::Expanded => [a.is_contiguous(COLS), false, c.is_contiguous(COLS)],
            Method::Combined => [a.is_contiguous(ROWS), b.is_contiguous(COLS), false],
        };
        Self { method, copies_a: !in_place[0], copies_b: !in_place[1], stages_c: !in_place[2] }
    }

    /// About how many elements it moves beside the real product, if A, B and C have so many.
    fn cost(&self, [a, b, c]: [usize; 3]) -> f32 {
        let weights = match self.method {
            Method::Expanded => [1.5, 2.0, 2.0],
            Method::Combined => [1.0, 1.0, 4.0],
        };
        let moved = [(self.copies_a, a), (self.copies_b, b), (self.stages_c, c)];
        moved
            .iter()
            .zip(weights)
            .filter(|(it, _)| it.0)
            .map(|(it, weight)| it.1 as f32 * weight)
            .sum()
    }

    /// The cheapest plan, and whether that is for the call's transpose.
    fn choose(call: &Call) -> (Self, bool) {
        let [a, b, c] = [&call.a, &call.b, &call.c].map(|it| {
            let stored = it.layout.shape.into_iter().zip(it.layout.strides);
            stored
                .filter(|&(_, stride)| stride != 0)
                .fold(1, |all, (len, _)| len.saturating_mul(all))
        });
        let plans = [
            (Self::new(Method::Expanded, call), false),
            (Self::new(Method::Expanded, &call.transposed()), true),
            (Self::new(Method::Combined, call), false),
        ];
        let costs = plans.map(|(plan, turns)| plan.cost(if turns { [b, a, c] } else { [a, b, c] }));
        // For a dot product, the last would use two lanes of each vector.
        let count = if call.sides()[..2] == [1, 1] { 2 } else { 3 };
        plans[(1..count).fold(0, |best, at| if costs[at] < costs[best] { at } else { best })]
    }

    /// A complex beta is applied on the way from scratch memory.
    fn stages(&self, call: &Call) -> bool {
        self.stages_c || call.beta.im != 0.0
    }
}

/// # Safety
///
/// All that a `Problem` proves holds for `call`, whose operands are on the host and have parts of `T`.
pub(super) unsafe fn multiply<T: Real>(runner: &Runner, call: &Call) -> Result<()> {
    let (plan, turns) = Plan::choose(call);
    let call = if turns { &call.transposed() } else { call };
    let ([m, n, k], budget) = (call.sides(), budget(runner.device));
    let [mut right, mut others @ ..] = [const { Buffer::<T>(Vec::new()) }; 3];
    // Cutting a small call into its one panel would take longer than its product.
    if call.c.layout.shape[..2] == [1, 1] && m.max(n).max(k) <= LEAST_ROWS {
        // SAFETY: the caller's promise.
        return unsafe {
            let b = right.b(plan, call).map_err(|error| runner.blame(error))?;
            multiply_panel(runner, plan, call, b, &mut others)
        };
    }
    // A real product cuts k itself, so doing that here is free unless each cut is staged.
    let aspect = if plan.stages_c { 1 } else { 4 };
    // What one row reads of an expanded B should still be in a cache.
    let room = if m == 1 && !runner.device.has_memory() { budget / 32 } else { budget };
    let [mut depth, mut cols] = if plan.copies_b { fit([k, n], aspect, room) } else { [k, n] };
    let longest = budget / m.min(LEAST_ROWS);
    depth = if plan.copies_a { depth.min(longest) } else { depth };
    cols = if plan.stages(call) { cols.min(longest) } else { cols };
    // The elements of scratch memory that a row needs.
    let row_len = |call: &Call| {
        (depth * usize::from(plan.copies_a)).max(cols * usize::from(plan.stages(call)))
    };
    let copies_each_b = plan.copies_b && call.b.layout.batch_stride() != 0;
    let item_len =
        row_len(call).saturating_mul(m).max(if copies_each_b { depth * cols } else { 1 });

    for batch in call.batches((budget / item_len).max(1)) {
        for strip in cuts(n, cols).map(|range| batch.slice(COLS, range)) {
            for block in cuts(k, depth).map(|range| strip.slice_k(range)) {
                // SAFETY: the caller's promise covers every part of the call.
                let b = unsafe { right.b(plan, &block) }.map_err(|error| runner.blame(error))?;
                let rows = budget.checked_div(row_len(&block)).unwrap_or(m);
                for panel in cuts(m, m.div_ceil(m.div_ceil(rows))).map(|it| block.slice(ROWS, it)) {
                    // SAFETY: as above, and `right` holds B until it is next used.
                    unsafe { multiply_panel(runner, plan, &panel, b, &mut others) }?;
                }
            }
        }
    }
    Ok(())
}

/// The promise of [`multiply`] holds for the `panel`, which has one batch axis and the real B `b`.
unsafe fn multiply_panel<T: Real>(
    runner: &Runner,
    plan: Plan,
    panel: &Call,
    b: Operand,
    [left, sums]: &mut [Buffer<T>; 2],
) -> Result<()> {
    let blame = |error| runner.blame(error);
    let alpha = if panel.alpha.im == 0.0 { panel.alpha.re } else { 1.0 };
    // SAFETY: the caller's promise, and the buffers hold their operands until they are next used.
    unsafe {
        let a = left.a(plan, panel).map_err(blame)?;
        if !plan.stages(panel) {
            let c = panel.c.interleaved(COLS);
            return runner.product([a, b, c], [alpha, panel.beta.re], Target::C);
        }
        let shape = [1, panel.c.layout.batch(), a.layout.rows(), b.layout.cols()];
        let c = sums.matrices(shape, false).map_err(blame)?;
        runner.product([a, b, c], [alpha, 0.0], Target::Scratch)?;
        finish::<T>(plan, panel, c);
    }
    runner.has_written.set(true);
    Ok(())
}

/// Scratch memory for one real operand. Only its capacity is used.
struct Buffer<T>(Vec<T>);

impl<T: Real> Buffer<T> {
    /// Dense matrices whose elements are yet to be written.
    fn matrices(
        &mut self,
        [outer, items, rows, cols]: [usize; 4],
        by_column: bool,
    ) -> Result<Operand> {
        const LINE_BYTES: usize = 64;
        let len = items * rows * cols + LINE_BYTES / size_of::<T>();
        self.0.try_reserve_exact(len).map_err(|_| {
            Error::new(ErrorKind::OutOfMemory, "no host memory for a complex product's scratch")
        })?;
        let layout = match by_column {
            true => Layout::dense([outer, items, cols, rows]).t(),
            false => Layout::dense([outer, items, rows, cols]),
        };
        let first = self.0.as_mut_ptr().cast::<u8>().map_addr(|at| at.next_multiple_of(LINE_BYTES));
        Ok(Operand::new(T::DTYPE, layout).at(first, Memory::Host))
    }

    /// The real A of a panel, whose own A can be read.
    unsafe fn a(&mut self, plan: Plan, Call { a, .. }: &Call) -> Result<Operand> {
        // SAFETY: the caller's promise.
        unsafe {
            match (plan.method, plan.copies_a) {
                (Method::Expanded, false) => Ok(a.interleaved(COLS)),
                (Method::Expanded, true) => self.fill(*a, |z| [[z.re, z.im]]),
                (Method::Combined, false) => Ok(a.interleaved(ROWS)),
                (Method::Combined, true) => self.fill(*a, |z| [[z.re], [z.im]]),
            }
        }
    }

    /// The real B of a panel, whose own B can be read. An expanded one takes in both conjugations,
    /// and alpha if that is complex.
    unsafe fn b(&mut self, plan: Plan, call: &Call) -> Result<Operand> {
        let ([sign_a, sign_b], alpha) = (call.signs().map(T::round), round::<T>(call.alpha));
        let conjugated = move |z: Complex<T>| Complex::new(z.re, z.im * sign_b);
        let expanded = move |z: Complex<T>| [[z.re, z.im], [-z.im * sign_a, z.re * sign_a]];
        // SAFETY: the caller's promise.
        unsafe {
            match plan.method {
                Method::Combined if plan.copies_b => self.fill(call.b, |z| [[z.re, z.im]]),
                Method::Combined => Ok(call.b.interleaved(COLS)),
                _ if call.alpha.im == 0.0 => self.fill(call.b, move |z| expanded(conjugated(z))),
                _ => self.fill(call.b, move |z| expanded(alpha * conjugated(z))),
            }
        }
    }

    /// The real matrices that have an R×C block for each element of `source`, which can be read.
    /// They lie in the order of `source`, so nothing is transposed.
    unsafe fn fill<const R: usize, const C: usize>(
        &mut self,
        source: Operand,
        block: impl Fn(Complex<T>) -> [[T; C]; R] + Copy,
    ) -> Result<Operand> {
        let source = source.distinct();
        let ([_, items, rows, cols], by_column) = (source.layout.shape, lies_by_column(source));
        let real = self.matrices([1, items, R * rows, C * cols], by_column)?;
        // SAFETY: the caller's promise, and `real` has room for the blocks.
        unsafe {
            if by_column {
                let turned = move |z| {
                    let block = block(z);
                    std::array::from_fn(|col| std::array::from_fn(|row| block[row][col]))
                };
                fill_rows::<T, C, R>(source.t(), real.first.cast(), turned);
            } else {
                fill_rows(source, real.first.cast(), block);
            }
        }
        Ok(real)
    }
}

/// Whether it is quicker to walk down the columns of `operand`.
fn lies_by_column(operand: Operand) -> bool {
    let Layout { shape: [.., rows, cols], strides: [.., down, along] } = operand.layout;
    rows > 1 && (cols == 1 || down.unsigned_abs() < along.unsigned_abs())
}

/// The start of each row of `operand`, which has one batch axis.
fn rows_of<T>(operand: Operand) -> impl Iterator<Item = *mut T> {
    let Layout { shape: [_, items, rows, _], strides: [_, next, down, _] } = operand.layout;
    let start =
        move |item, row| operand.first.cast::<T>().wrapping_offset(item * next + row * down);
    (0..items as isize).flat_map(move |item| (0..rows as isize).map(move |row| start(item, row)))
}

/// Writes the blocks of `source`, which need not be aligned, as dense rows from `to` on.
unsafe fn fill_rows<T: Real, const R: usize, const C: usize>(
    source: Operand,
    mut to: *mut [T; C],
    block: impl Fn(Complex<T>) -> [[T; C]; R] + Copy,
) {
    let (len, step) = (source.layout.cols(), source.layout.col_stride());
    for from in rows_of::<Complex<T>>(source) {
        // SAFETY: the caller vouches for the source, and for R rows of blocks at `to`.
        unsafe { fill_row(from, step, len, to, block) };
        to = to.wrapping_add(R * len);
    }
}

/// One row of [`fill_rows`]. It takes everything by value, so that its loop is vectorised.
#[inline(never)]
unsafe fn fill_row<T: Real, const R: usize, const C: usize>(
    from: *const Complex<T>,
    step: isize,
    len: usize,
    to: *mut [T; C],
    block: impl Fn(Complex<T>) -> [[T; C]; R],
) {
    // SAFETY: the caller's promise.
    let write = |col: usize, step: isize| unsafe {
        let block = block(from.offset(col as isize * step).read_unaligned());
        (0..R).for_each(|row| to.add(row * len + col).write(block[row]));
    };
    match step {
        1 => (0..len).for_each(|col| write(col, 1)),
        _ => (0..len).for_each(|col| write(col, step)),
    }
}

/// Adds beta·C to the real product `sums`, which is dense, and stores that in C.
unsafe fn finish<T: Real>(plan: Plan, call: &Call, sums: Operand) {
    let ([sign_a, sign_b], n) = (call.signs().map(T::round), call.c.layout.cols());
    let (alpha, beta) = (round::<T>(call.alpha), round::<T>(call.beta));
    let (step, mut from) = (call.c.layout.col_stride(), sums.first.cast::<Complex<T>>());
    for row in rows_of::<Complex<T>>(call.c) {
        for col in 0..n {
            // SAFETY: C can be read and written, and the real product has written all of `sums`.
            unsafe {
                let mut sum = from.add(col).read();
                if plan.method == Method::Combined {
                    let below = from.add(n + col).read();
                    sum.re = sum.re - below.im * (sign_a * sign_b);
                    sum.im = sum.im * sign_b + below.re * sign_a;
                    sum = if call.alpha.im == 0.0 { sum } else { alpha * sum };
                }
                let place = row.offset(col as isize * step);
                // A real scalar multiplies each part by itself, lest 0·∞ make a NaN.
                place.write(match call.beta {
                    c128::ZERO => sum,
                    c128 { im: 0.0, .. } => sum + place.read() * beta.re,
                    _ => sum + place.read() * beta,
                });
            }
        }
        from = from.wrapping_add(if plan.method == Method::Combined { 2 * n } else { n });
    }
}

fn round<T: Real>(scalar: c128) -> Complex<T> {
    Complex::new(T::round(scalar.re), T::round(scalar.im))
}
