//! The loops around the kernels.
//!
//! Every function here has one safety contract: the CPU runs the kit's instruction set, the kit is
//! for the job's input type, the job's memory is valid as a `Problem` proves it, and the plan was
//! made for the job.

mod block;
mod dots;
mod fetch;
mod tiles;
pub mod tiny;

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crossgemm_api::{DType, Result};

use crate::caches::Caches;
use crate::grid::Grid;
use crate::job::Job;
use crate::kernels::finish::{Epilogue, Finish};
use crate::kernels::pack::Pack;
use crate::kit::Kit;
use crate::plan::{Method, Plan, Scratch};
use crate::{pool, scratch};

/// Plans and computes a job.
#[inline]
pub unsafe fn multiply(
    kit: &Kit,
    caches: Caches,
    job: &mut Job,
    thread_limit: &dyn Fn() -> usize,
) -> Result<()> {
    // SAFETY: the module's contract.
    unsafe {
        if job.k == 0 {
            scale(kit, job);
        } else if let Some(outcome) = tiny::try_staged(kit, job, thread_limit) {
            return outcome;
        } else {
            let plan = Plan::new(kit, caches, job, thread_limit);
            return run(kit, job, &plan);
        }
    }
    Ok(())
}

pub unsafe fn run(kit: &Kit, job: &Job, plan: &Plan) -> Result<()> {
    let [_, _, parts] = plan.counts(job);
    if parts == 1 {
        // SAFETY: the module's contract.
        return unsafe { run_tasks(kit, job, plan, 0) };
    }
    // Each part of k writes a product of its own, and they are added in order.
    let row = (job.n * kit.lane).next_multiple_of(64);
    let (item_bytes, part_bytes) = (job.m * row, job.batch * job.m * row);
    let mut outcome = Ok(());
    scratch::off_stack(&scratch::PARTIALS, parts * part_bytes, &mut |memory| {
        let (c, output) = (Grid::rows(memory, row, kit.lane), job.output.accumulator());
        let steps = [job.steps[0], job.steps[1], item_bytes as isize];
        let partial = Job { c, steps, output, epilogue: Epilogue::COPY, ..*job };
        // SAFETY: the module's contract, with the scratch memory holding every part's output.
        unsafe {
            outcome = run_tasks(kit, &partial, plan, part_bytes);
            for item in (0..job.batch).take_while(|_| outcome.is_ok()) {
                let adding = Epilogue { beta: 1.0, ..Epilogue::COPY };
                let total = Job { epilogue: adding, ..partial.item(item) };
                for part in 1..parts {
                    finish(
                        kit,
                        &total,
                        total.c.shifted((part * part_bytes) as isize),
                        0..job.m,
                        0..job.n,
                    );
                }
                finish(kit, &job.item(item), total.c, 0..job.m, 0..job.n);
            }
        }
    })?;
    outcome
}

/// One block of C, over one part of k, with the memory to compute it in.
struct Task<'a> {
    kit: &'a Kit,
    job: &'a Job,
    plan: &'a Plan,
    rows: Range<usize>,
    columns: Range<usize>,
    span: Range<usize>,
    layout: &'a Scratch,
    memory: *mut u8,
}

/// Runs every task. The output of each part of k is `part_bytes` after that of the one before.
unsafe fn run_tasks(kit: &Kit, job: &Job, plan: &Plan, part_bytes: usize) -> Result<()> {
    let [down, across, parts] = plan.counts(job);
    let (per_item, layout) = (down * across * parts, plan.scratch(kit));
    let count = job.batch * per_item;
    let place = |index: usize| {
        let (item, [i, j, part]) = match per_item {
            1 => (index, [0; 3]),
            _ => (
                index / per_item,
                [index / across % down, index % across, index / (across * down) % parts],
            ),
        };
        let piece = |index: usize, size: usize, length: usize| {
            index * size..length.min(index * size + size)
        };
        let mut job = job.item(item);
        job.c = job.c.shifted((part * part_bytes) as isize);
        (
            job,
            [
                piece(i, plan.rows, job.m),
                piece(j, plan.columns, job.n),
                piece(part, plan.span, job.k),
            ],
        )
    };
    let run_some = |memory: *mut u8, indices: Range<usize>| {
        for index in indices.clone() {
            let (here, next) = (
                place(index),
                (plan.prefetch && index + 1 < indices.end).then(|| place(index + 1)),
            );
            let [task, following] = [Some(&here), next.as_ref()].map(|place| {
                let (job, ranges) = place?;
                let [rows, columns, span] = ranges.clone();
                Some(Task { kit, job, plan, rows, columns, span, layout: &layout, memory })
            });
            let Some(task) = task else { continue };
            // SAFETY: the module's contract. Tasks write disjoint blocks, and each runs once.
            unsafe {
                match plan.method {
                    Method::Tiles { vectors, pack_b } => {
                        tiles::run(&task, following.as_ref(), vectors, pack_b)
                    }
                    Method::Dots(kernel) => dots::run(&task, kernel.run, job.b.column),
                    Method::Axpys => dots::run(&task, kit.axpys[task.rows.len() - 1], job.b.row),
                }
            }
        }
    };
    share_out(count, plan.threads, layout.bytes, &run_some)
}

/// Calls `run_some` on ranges that together cover `0..count`, each with `bytes` of scratch memory.
fn share_out(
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
    unsafe fn words_of_a(&self, rows: Range<usize>, pass: &Range<usize>) -> Grid {
        let from = self.job.a.starting_at(rows.start, pass.start);
        if !self.plan.pack_a {
            return from;
        }
        let (to, to_row) = (self.memory.wrapping_add(self.layout.a), self.layout.a_row);
        let (lines, depth, seeds) = (rows.len(), pass.len(), self.seeds());
        // SAFETY: the module's contract; the scratch memory has room for a band of one pass.
        unsafe { (self.kit.pack_a)(&Pack { from, lines, depth, to, to_row, to_panel: 0, seeds }) };
        Grid::rows(to, to_row, self.kit.lane)
    }

    #[inline]
    fn seeds(&self) -> *mut u8 {
        self.memory.wrapping_add(self.layout.seeds)
    }

    #[inline]
    fn sums(&self) -> Grid {
        Grid::rows(self.memory.wrapping_add(self.layout.sums), self.layout.sums_row, self.kit.lane)
    }
}

/// `range` in pieces of `size`.
#[inline]
fn pieces(range: &Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + use<> {
    let Range { mut start, end } = *range;
    std::iter::from_fn(move || {
        let piece = start..end.min(start + size);
        start = piece.end;
        (!piece.is_empty()).then_some(piece)
    })
}

/// Takes a block of sums through the job's epilogue to C, along whichever axis of C is dense.
#[inline]
unsafe fn finish(kit: &Kit, job: &Job, sums: Grid, rows: Range<usize>, columns: Range<usize>) {
    let c = job.c.starting_at(rows.start, columns.start);
    let epilogue = job.epilogue.starting_at(rows.start, columns.start);
    let (rows, columns) = (rows.len(), columns.len());
    let block = if runs_down(c, job.output) {
        let (sums, c, epilogue) = (sums.transposed(), c.transposed(), epilogue.transposed());
        Finish { sums, c, rows: columns, columns: rows, epilogue }
    } else {
        Finish { sums, c, rows, columns, epilogue }
    };
    // SAFETY: the module's contract, and the caller's sums cover the block.
    unsafe { kit.finish(job.output)(&block) }
}

#[inline]
fn runs_down(c: Grid, dtype: DType) -> bool {
    c.column != dtype.size() as isize && c.row == dtype.size() as isize
}

/// A job with k = 0: the epilogue alone.
unsafe fn scale(kit: &Kit, job: &Job) {
    static ZEROS: [u64; 512] = [0; 512];
    let job = if runs_down(job.c, job.output) { job.transposed() } else { *job };
    let zeros = Grid::rows(ZEROS.as_ptr().cast_mut().cast(), 0, kit.lane);
    for item in 0..job.batch {
        for columns in pieces(&(0..job.n), ZEROS.len()) {
            // SAFETY: the module's contract. Every row of sums is the zeros, which are only read.
            unsafe { finish(kit, &job.item(item), zeros, 0..job.m, columns) };
        }
    }
}
