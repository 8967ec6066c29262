//! Every stage but the int8 product, on the CPU.

mod combine;
mod dots;
mod elements;
mod lines;

use std::sync::atomic::{AtomicUsize, Ordering};

use crossgemm_api::backend::{Problem, Spec};
use crossgemm_api::{Error, ErrorKind, Result, float_mode};
use dots::{Thin, Total};

use crate::{Lines, Partners, Plan, Slices, Stages, Sums};

/// The elements that are worked on at a time, as f64 on the stack.
const RUN: usize = 256;
/// The elements that make another thread worth waking.
const ELEMENTS_PER_THREAD: usize = 1 << 14;

/// What a back end lends to [`Plan::run_on_host`].
pub trait Host {
    /// Computes an int8 product of host operands, as `Engine::gemm` does.
    fn multiply(&self, problem: &Problem) -> Result<&'static str>;

    /// Runs `work` on this thread, and at the same time on up to `threads - 1` others, and returns
    /// when all are done.
    fn spread(&self, threads: usize, work: &(dyn Fn() + Sync));
}

impl Plan<'_> {
    /// Carries out the call, with `host` for its int8 products. It names their kernel, if k is
    /// not 0.
    ///
    /// # Safety
    ///
    /// All that a `Problem` proves holds for the plan's spec, with every operand on the host, and
    /// the plan is for `Memory::Host`. `scratch` is [`Plan::scratch_bytes`] long and aligned to 64.
    /// `host` writes every element of the output of each product for which it returns `Ok`.
    pub unsafe fn run_on_host(
        &self,
        scratch: *mut u8,
        host: &dyn Host,
    ) -> Result<Option<&'static str>> {
        let mut stages = OnHost { work: Work { plan: self, scratch }, host };
        // SAFETY: the caller's promise.
        float_mode::with_default(|| unsafe { self.run(scratch, &mut stages) })
    }

    /// About how long the host takes over every stage but the int8 products.
    pub fn host_seconds(&self, threads: usize) -> f64 {
        let [sliced, combined] = self.other_work();
        let sliced = if self.is_thin() { 0.5 * sliced } else { sliced };
        // They wait on memory, which a few threads fill.
        2e-6 + (0.25e-9 * sliced + 0.3e-9 * combined) / threads.clamp(1, 8) as f64
    }
}

/// What the threads of a call share.
#[derive(Clone, Copy)]
struct Work<'a> {
    plan: &'a Plan<'a>,
    scratch: *mut u8,
}

// SAFETY: the tasks of a stage write to separate parts of the scratch memory.
unsafe impl Sync for Work<'_> {}

impl Work<'_> {
    /// The shift of a line, which is counted from the panel's first item and line.
    #[inline(always)]
    fn shift(&self, lines: &Lines, item: usize, line: usize) -> *mut i32 {
        let first = self.scratch.wrapping_add(lines.shifts).cast::<i32>();
        first.wrapping_add(item * lines.lines.len() + line)
    }
}

struct OnHost<'a> {
    work: Work<'a>,
    host: &'a dyn Host,
}

impl OnHost<'_> {
    /// Runs `count` tasks that cover about `elements` elements in all.
    fn parallel_for(&self, count: usize, elements: usize, task: &(dyn Fn(usize) + Sync)) {
        let threads = (elements / ELEMENTS_PER_THREAD).min(count);
        if threads <= 1 {
            return (0..count).for_each(task);
        }
        let (next, step) = (AtomicUsize::new(0), count / threads);
        let work = || {
            while let start = next.fetch_add(step, Ordering::Relaxed)
                && start < count
            {
                (start..count.min(start + step)).for_each(task);
            }
        };
        self.host.spread(threads, &|| float_mode::with_default(work));
    }

    /// Measures the lines, one or one run at a time. `next` gets the item and first line of each,
    /// while they are still in a cache.
    unsafe fn measure_then(&self, lines: &Lines, next: &(dyn Fn(usize, usize) + Sync)) {
        let (work, along_k) = (&self.work, self.work.plan.is_along_k(lines.side));
        let width = if along_k { 1 } else { RUN };
        let groups = lines.lines.len().div_ceil(width);
        let elements = lines.count().saturating_mul(work.plan.k());
        self.parallel_for(lines.items.len() * groups, elements, &|task| {
            let (item, line) = (task / groups, task % groups * width);
            vectorised(
                #[inline(always)]
                // SAFETY: the caller's promise, and each task has its own lines.
                || unsafe {
                    match along_k {
                        true => work.measure_along(lines, item, line),
                        false => work.measure_across(lines, item, line),
                    }
                },
            );
            next(item, line);
        });
    }

    unsafe fn sum_thin<T: Total>(&self, mut thin: Thin) {
        let (few, many) = (&thin.lines[thin.partners.side], &thin.lines[1 - thin.partners.side]);
        let along_k = self.work.plan.is_along_k(many.side);
        // SAFETY: the caller's promise, and every line is measured before it is used.
        unsafe {
            self.measure_then(few, &|_, _| ());
            vectorised(
                #[inline(always)]
                || thin.round_partners::<T>(),
            );
            self.measure_then(many, &|item, line| {
                vectorised(
                    #[inline(always)]
                    || match along_k {
                        true => thin.sum_along::<T>(item, line),
                        false => thin.sum_across::<T>(item, line),
                    },
                );
            });
        }
    }
}

impl Stages for OnHost<'_> {
    unsafe fn measure(&mut self, lines: &Lines) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.measure_then(lines, &|_, _| ()) };
        Ok(())
    }

    unsafe fn slice(&mut self, lines: &Lines, slices: &Slices) -> Result<()> {
        let (work, along_k) = (&self.work, self.work.plan.is_along_k(lines.side));
        let rows = if along_k { lines.lines.len() } else { slices.depth.len() };
        self.parallel_for(lines.items.len() * rows, lines.count() * slices.depth.len(), &|task| {
            vectorised(
                #[inline(always)]
                // SAFETY: the caller's promise, and each task has its own row of slices.
                || unsafe { work.slice(lines, slices, along_k, task / rows, task % rows) },
            );
        });
        Ok(())
    }

    unsafe fn multiply(&mut self, product: &Spec) -> Result<&'static str> {
        // SAFETY: the operands are separate parts of the scratch memory, and the inputs are written.
        self.host.multiply(&unsafe { Problem::new(*product) })
    }

    unsafe fn reduce(&mut self, lines: &[Lines; 2], sums: &Sums) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.work.reduce(sums, lines[1].lines.len()) };
        Ok(())
    }

    unsafe fn dots(&mut self, lines: &[Lines; 2], partners: Partners, sums: &Sums) -> Result<()> {
        let (plan, mut integers) = (self.work.plan, Vec::new());
        let refused = |_| Error::new(ErrorKind::OutOfMemory, "cannot allocate host memory");
        integers.try_reserve_exact(lines[partners.side].count() * plan.k()).map_err(refused)?;
        let thin = Thin { work: &self.work, lines, partners, sums, integers };
        // SAFETY: the caller's promise.
        unsafe {
            match plan.scheme().width() {
                ..32 => self.sum_thin::<i64>(thin),
                _ => self.sum_thin::<i128>(thin),
            }
        }
        Ok(())
    }

    unsafe fn combine(&mut self, lines: &[Lines; 2], sums: &Sums) -> Result<()> {
        let (work, [rows, cols]) = (&self.work, lines.each_ref().map(|side| side.lines.len()));
        let [down, across] = [rows.div_ceil(combine::ROWS), cols.div_ceil(RUN)];
        self.parallel_for(lines[0].items.len() * down * across, lines[0].count() * cols, &|task| {
            let (tile_row, left) = (task / across, task % across * RUN);
            let corner = [tile_row / down, tile_row % down * combine::ROWS, left];
            vectorised(
                #[inline(always)]
                // SAFETY: the caller's promise, and each task has its own tile of C.
                || unsafe { work.combine(lines, sums, corner) },
            );
        });
        Ok(())
    }
}

/// Runs `body`, compiled for the widest vectors that this CPU has. Rust fuses and reorders no
/// floating-point operation, so every form gives the same bits.
#[inline(always)]
fn vectorised(body: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::is_x86_feature_detected as has;
        #[target_feature(enable = "avx512bw,avx512dq,avx512vl")]
        fn avx512(body: impl FnOnce()) {
            body();
        }
        #[target_feature(enable = "avx2")]
        fn avx2(body: impl FnOnce()) {
            body();
        }
        if has!("avx512bw") && has!("avx512dq") && has!("avx512vl") {
            // SAFETY: the CPU has the features.
            return unsafe { avx512(body) };
        } else if has!("avx2") {
            // SAFETY: as above.
            return unsafe { avx2(body) };
        }
    }
    // Inlined, its arrays would take up the stack under the other forms too.
    #[inline(never)]
    fn baseline(body: impl FnOnce()) {
        body();
    }
    baseline(body);
}

/// Adding this to a number below 2⁵¹ rounds it to an integer, which the low bits then hold.
const ROUNDER: f64 = (3u64 << 51) as f64;

/// 2 to a power from -1022 to 1023.
#[inline(always)]
fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits((exponent.wrapping_add(1023) as u64) << 52)
}
