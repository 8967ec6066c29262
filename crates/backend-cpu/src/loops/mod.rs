//! The loops around the kernels.
//!
//! Every function here has one safety contract: the CPU runs the set's instructions, the job was
//! made for the set and the plan for the job, and the job's memory is valid as a `Problem` proves
//! it.

mod blocked;
mod flushing;
mod gemv;
mod macro_kernel;
mod prefetch;
mod shallow;
mod symmetric;
pub mod tiny;

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crossgemm_api::Result;
use crossgemm_api::backend::Spec;
pub use macro_kernel::down;

use crate::caches::Caches;
use crate::job::Job;
use crate::kernel_set::KernelSet;
use crate::kernels::epilogue::{Epilogue, EpilogueBlock, copy_strided};
use crate::kernels::pack::Pack;
use crate::kernels::scaled::{LineScales, Rescale};
use crate::plan::{Method, Plan, Scratch};
use crate::strided::Strided;
use crate::{pool, scales, scratch};

/// Plans and computes the job of `spec`.
#[inline]
pub unsafe fn multiply(
    set: &KernelSet,
    caches: Caches,
    spec: &Spec,
    job: &mut Job,
    thread_limit: &dyn Fn() -> usize,
) -> Result<()> {
    // SAFETY: the module's contract.
    unsafe {
        if job.k == 0 {
            scale(set, job);
        } else if let Some(outcome) = shallow::try_run(set, job, thread_limit) {
            return outcome;
        } else if let Some(outcome) = tiny::try_staged(set, job, thread_limit) {
            return outcome;
        } else if let Some(outcome) = tiny::try_in_strips(set, caches, job, thread_limit) {
            return outcome;
        } else {
            job.symmetric = job.is_symmetric(set);
            let plan = Plan::new(set, caches, job, thread_limit);
            run(set, spec, job, &plan)?;
            if job.symmetric {
                return symmetric::mirror(set, job, plan.threads);
            }
        }
    }
    Ok(())
}

unsafe fn run(set: &KernelSet, spec: &Spec, job: &Job, plan: &Plan) -> Result<()> {
    let [_, _, k_splits] = plan.counts(job);
    if k_splits == 1 {
        // SAFETY: the module's contract.
        return unsafe { run_tasks(set, spec, job, plan, 0) };
    }
    // Split-K: each range of k writes a product of its own, and they are added in order.
    let row = (job.n * set.acc_size).next_multiple_of(64);
    let (item_bytes, split_bytes) = (job.m * row, job.batch * job.m * row);
    let mut outcome = Ok(());
    scratch::off_stack(&scratch::PARTIALS, k_splits * split_bytes, &mut |memory| {
        let (c, output) = (Strided::rows(memory, row, set.acc_size), &set.outputs[0]);
        let c_steps = [job.inner_batch, 1].map(|items| (items * item_bytes) as isize);
        let steps = [job.steps[0], job.steps[1], c_steps];
        let partial = Job { c, steps, output, epilogue: Epilogue::COPY, ..*job };
        // SAFETY: the module's contract, with the scratch memory holding every split's output.
        unsafe {
            outcome = run_tasks(set, spec, &partial, plan, split_bytes);
            for item in (0..job.batch).take_while(|_| outcome.is_ok()) {
                let adding = Epilogue { beta: 1.0, ..Epilogue::COPY };
                let total = Job { epilogue: adding, ..partial.item(item) };
                for split in 1..k_splits {
                    let acc = total.c.shifted((split * split_bytes) as isize);
                    symmetric::apply_epilogue(&total, acc, 0..job.m, 0..job.n);
                }
                symmetric::apply_epilogue(&job.item(item), total.c, 0..job.m, 0..job.n);
            }
        }
    })?;
    outcome
}

/// One block of C, over one range of k, with the memory to compute it in.
struct Task<'a> {
    set: &'a KernelSet,
    job: &'a Job,
    /// Those of A and of B, if the set has kernels for them.
    scales: Option<&'a [LineScales; 2]>,
    plan: &'a Plan,
    rows: Range<usize>,
    columns: Range<usize>,
    k_range: Range<usize>,
    layout: &'a Scratch,
    memory: *mut u8,
}

/// Runs every task. The output of each split of k is `split_bytes` after that of the one before.
unsafe fn run_tasks(
    set: &KernelSet,
    spec: &Spec,
    job: &Job,
    plan: &Plan,
    split_bytes: usize,
) -> Result<()> {
    let [down, across, k_splits] = plan.counts(job);
    let (per_item, layout) = (down * across * k_splits, plan.scratch(set));
    let count = job.batch * per_item;
    let halves = job.halves();
    // A gated task takes two steps, one after the other on one thread.
    let place = |step: usize, memory: *mut u8| {
        let index = if halves == 1 { step } else { step / 2 };
        let (item, [i, j, split]) = match per_item {
            1 => (index, [0; 3]),
            _ => (
                index / per_item,
                [index / across % down, index % across, index / (across * down) % k_splits],
            ),
        };
        let piece = |index: usize, size: usize, length: usize| {
            index * size..length.min(index * size + size)
        };
        // In a triangle the last columns are the most work, so they go first.
        let j = if job.symmetric { across - 1 - j } else { j };
        let (mut rows, mut columns) = (piece(i, plan.task_m, job.m), piece(j, plan.nc, job.n));
        if job.symmetric {
            rows.end = columns.end.next_multiple_of(symmetric::STEP).clamp(rows.start, rows.end);
        }
        let mut one = job.item(item);
        if halves == 2 {
            let up = Strided::rows(memory.wrapping_add(layout.up), layout.acc_row, set.acc_size);
            let (second, its_columns, acc) = up_half(set, job, item, up, rows.start, &columns);
            match step % 2 {
                0 => (one, columns) = (second, its_columns),
                _ => one.epilogue.up = Some(acc),
            }
        }
        one.c = one.c.shifted((split * split_bytes) as isize);
        (one, item, [rows, columns, piece(split, plan.task_k, job.k)])
    };
    let run_some = |memory: *mut u8, indices: Range<usize>| {
        let end = indices.end * halves;
        for step in indices.start * halves..end {
            let here = place(step, memory);
            let has_next = plan.prefetch && !plan.alternates && step + 1 < end;
            let next = has_next.then(|| place(step + 1, memory));
            let is_up = halves == 2 && step % 2 == 0;
            let scales = set.scaled.is_some().then(|| scales::of(spec, job, here.1, is_up));
            let [task, following] = [Some(&here), next.as_ref()].map(|place| {
                let ((job, _, ranges), scales) = (place?, scales.as_ref());
                let [rows, columns, k_range] = ranges.clone();
                Some(Task {
                    set,
                    job,
                    scales,
                    plan,
                    rows,
                    columns,
                    k_range,
                    layout: &layout,
                    memory,
                })
            });
            let Some(task) = task.filter(|task| !task.rows.is_empty()) else { continue };
            // SAFETY: the module's contract. Tasks write disjoint blocks, and each runs once.
            unsafe {
                match plan.method {
                    _ if plan.alternates && step % 2 == 1 => task.finish_alternating(),
                    Method::Tiles { vectors, pack_b } => {
                        blocked::run(&task, following.as_ref(), vectors, pack_b)
                    }
                    Method::Dots(kernel) => gemv::run(&task, kernel.run, job.b.transposed()),
                    Method::Axpys(kernel) => gemv::run(&task, kernel, job.b),
                }
            }
        }
    };
    parallel_for(count, plan.threads, layout.bytes, &run_some)
}

/// The second half of a gated task that starts at row `top`, as a plain job that writes `buffer`.
/// Returns that job, its columns, and its output addressed as the gated job's C is. If the halves
/// alternate, the job computes both.
fn up_half(
    set: &KernelSet,
    job: &Job,
    item: usize,
    buffer: Strided,
    top: usize,
    columns: &Range<usize>,
) -> (Job, Range<usize>, Strided) {
    let [a, b] = job.up.expect("the job is gated");
    // Packed weights hold it among or after the first half's columns, and are read in whole panels.
    let (skip, step, unit) = match job.b_panel {
        Some(_) if job.alternates => (1, 2, set.nr()),
        Some(_) => (job.n, 1, set.nr()),
        None => (0, 1, 1),
    };
    let (left, right) =
        ((skip + columns.start * step) / unit * unit, skip + (columns.end - 1) * step);
    let (a, b) = (Strided { origin: a, ..job.a }, Strided { origin: b, ..job.b });
    let c = buffer.starting_at(top.wrapping_neg(), left.wrapping_neg());
    let half = Job { a, b, output: &set.outputs[0], epilogue: Epilogue::COPY, ..*job };
    let up = Strided { column: c.column * step as isize, ..c.starting_at(0, skip) };
    (Job { c, ..half.item(item) }, left..right + 1, up)
}

/// Calls `run_some` on ranges that together cover `0..count`, each with `bytes` of scratch memory.
pub fn parallel_for(
    count: usize,
    threads: usize,
    bytes: usize,
    run_some: &(dyn Fn(*mut u8, Range<usize>) + Sync),
) -> Result<()> {
    if threads == 1 {
        return scratch::with(&scratch::BLOCKS, bytes, |memory| run_some(memory, 0..count));
    }
    let (next, refusal) = (AtomicUsize::new(0), OnceLock::new());
    // Threads take long runs of tasks at first, and single ones at the end.
    let share = |taken: usize| ((count - taken) / (2 * threads)).max(1);
    pool::run(threads, &|| {
        let outcome = scratch::with(&scratch::BLOCKS, bytes, |memory| {
            while let Ok(first) =
                next.fetch_update(Relaxed, Relaxed, |n| (n < count).then(|| n + share(n)))
            {
                run_some(memory, first..first + share(first));
            }
        });
        if let Err(error) = outcome {
            refusal.get_or_init(|| error);
        }
    });
    // A thread without memory takes no task, which matters only if no other did.
    refusal.into_inner().filter(|_| next.into_inner() < count).map_or(Ok(()), Err)
}

impl Task<'_> {
    /// Rows of A as words, packed if the plan says so.
    #[inline]
    unsafe fn words_of_a(&self, rows: Range<usize>, k_block: &Range<usize>) -> Strided {
        let from = self.job.a.starting_at(rows.start, k_block.start);
        if !self.plan.pack_a {
            return from;
        }
        let (to, to_row) = (self.memory.wrapping_add(self.layout.a), self.layout.a_row);
        let (lines, depth, compensation) = (rows.len(), k_block.len(), self.compensation());
        // SAFETY: the module's contract; the scratch memory has room for mc × kc.
        unsafe {
            (self.set.pack_a)(&Pack { from, lines, depth, to, to_row, to_panel: 0, compensation })
        };
        Strided::rows(to, to_row, self.set.acc_size)
    }

    #[inline]
    fn compensation(&self) -> *mut u8 {
        self.memory.wrapping_add(self.layout.compensation)
    }

    #[inline]
    fn acc(&self) -> Strided {
        self.buffer(self.layout.acc)
    }

    /// The rows of accumulators at `offset` in the scratch memory.
    #[inline]
    fn buffer(&self, offset: usize) -> Strided {
        Strided::rows(self.memory.wrapping_add(offset), self.layout.acc_row, self.set.acc_size)
    }

    /// The scales of its columns, and of the rows from `top` on, from element `k` on.
    #[inline]
    fn scales_from(&self, top: usize, k: usize) -> Option<[LineScales; 2]> {
        self.scales.map(|[a, b]| [a.starting_at(top, k), b.starting_at(self.columns.start, k)])
    }

    /// If the job has scales, applies those at element `k` to the `sums` of these rows, and writes or
    /// adds the results to `acc`.
    #[inline]
    unsafe fn rescale(&self, [sums, acc]: [Strided; 2], rows: &Range<usize>, k: usize, add: bool) {
        if let (Some(scales), Some(kernels)) = (self.scales_from(rows.start, k), &self.set.scaled) {
            let (rows, columns) = (rows.len(), self.columns.len());
            // SAFETY: the module's contract, and the caller's buffers cover the block.
            unsafe {
                (kernels.rescale)(&Rescale { sums, acc, rows, columns, accumulate: add, scales })
            };
        }
    }

    /// The second step of a task whose first has computed both of its halves, which alternate.
    unsafe fn finish_alternating(&self) {
        for rows in pieces(&self.rows, self.plan.mc) {
            // SAFETY: the module's contract; the scratch memory has room for mc rows.
            unsafe { apply_alternating(self.job, self.acc(), rows, self.columns.clone()) };
        }
    }
}

/// [`apply_epilogue`] where each accumulator of the gate lies just before that of the epilogue's up.
/// They are first gathered in `acc`.
pub unsafe fn apply_alternating(
    job: &Job,
    acc: Strided,
    rows: Range<usize>,
    columns: Range<usize>,
) {
    let up = job.epilogue.up.expect("the job is gated").starting_at(rows.start, columns.start);
    let (gate, size) = (up.shifted(-acc.column), acc.column);
    let copy = if size == 4 { copy_strided::<u32> } else { copy_strided::<u64> };
    // SAFETY: the module's contract, and the caller's accumulators cover the block.
    unsafe {
        for row in 0..rows.len() {
            copy(gate.at(row, 0), gate.column, acc.at(row, 0), size, columns.len());
        }
        apply_epilogue(job, acc, rows, columns);
    }
}

/// `range` in pieces of `size`.
#[inline]
pub fn pieces(range: &Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + use<> {
    let Range { mut start, end } = *range;
    std::iter::from_fn(move || {
        let piece = start..end.min(start + size);
        start = piece.end;
        (!piece.is_empty()).then_some(piece)
    })
}

/// Takes accumulators through the job's epilogue to C, along whichever axis of C is dense.
#[inline]
pub unsafe fn apply_epilogue(job: &Job, acc: Strided, rows: Range<usize>, columns: Range<usize>) {
    let c = job.c.starting_at(rows.start, columns.start);
    let epilogue = job.epilogue.starting_at(rows.start, columns.start);
    let (rows, columns) = (rows.len(), columns.len());
    let block = if job.c_is_column_major() {
        let (acc, c, epilogue) = (acc.transposed(), c.transposed(), epilogue.transposed());
        EpilogueBlock { acc, c, rows: columns, columns: rows, epilogue }
    } else {
        EpilogueBlock { acc, c, rows, columns, epilogue }
    };
    // SAFETY: the module's contract, and the caller's accumulators cover the block.
    let write = |block: &EpilogueBlock| unsafe { (job.output.epilogue)(block) };
    let lane = job.output.size.max(size_of::<f32>());
    if block.rows == 1 && block.columns >= 128 && block.acc.column == lane as isize {
        block.cut_into_rows().iter().for_each(write);
    } else {
        write(&block);
    }
}

/// A job with k = 0: the epilogue alone.
pub unsafe fn scale(set: &KernelSet, job: &Job) {
    static ZEROS: [u64; 512] = [0; 512];
    let mut job = if job.c_is_column_major() { job.transposed() } else { *job };
    let zeros = Strided::rows(ZEROS.as_ptr().cast_mut().cast(), 0, set.acc_size);
    job.epilogue.up = job.up.map(|_| Strided { column: 0, ..zeros });
    for item in 0..job.batch {
        for columns in pieces(&(0..job.n), ZEROS.len()) {
            // SAFETY: the module's contract. Every row of the product is the zeros, only read.
            unsafe { apply_epilogue(&job.item(item), zeros, 0..job.m, columns) };
        }
    }
}
