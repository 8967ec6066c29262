//! The loops around the kernels. A is converted once, some rows at a time, into the form that they
//! take. A task is then one panel of B against up to [`TASK_ROWS`] of those rows, over all of k.
//!
//! They have the safety contract of [`crate::loops`].

use std::ops::Range;

use crossgemm_api::Result;

use super::kernels::{ACC_ROW, ByRows, Factors, Panel, exact, int8};
use super::layout::{BLOCK, LINE_BYTES, PANEL};
use super::{Method, Plan, Weights};
use crate::job::Job;
use crate::kernels::pack::Pack;
use crate::kernels::tile::Tile;
use crate::loops::{apply_alternating, apply_epilogue, down, parallel_for, pieces};
use crate::plan::threads_for;
use crate::scratch;
use crate::strided::Strided;

/// Enough to outweigh decoding a block, and few enough for their activations to stay in L2.
pub const TASK_ROWS: usize = 144;
/// The most bytes of converted activations, unless the rows of one task take more.
const ACTIVATION_BYTES: usize = 16 << 20;

/// Converted rows of A: for one block after another, each row's part of it.
#[derive(Clone, Copy)]
struct Activations {
    start: *mut u8,
    rows: usize,
    row_bytes: usize,
}

// SAFETY: it holds an address as a number; using that takes an `unsafe` block.
unsafe impl Sync for Activations {}

impl Activations {
    fn at(&self, block: usize, row: usize) -> *mut u8 {
        self.start.wrapping_add((block * self.rows + row) * self.row_bytes)
    }
}

pub unsafe fn multiply(plan: &Plan, job: &Job, weights: &Weights) -> Result<()> {
    let row_bytes = match plan.method {
        Method::Exact(_) => size_of::<exact::Activations>(),
        Method::Int8(_) => size_of::<int8::Activations>(),
    };
    let bytes = row_bytes * weights.layout.blocks();
    let most = job.m.min((ACTIVATION_BYTES / bytes / TASK_ROWS).max(1) * TASK_ROWS);
    let mut outcome = Ok(());
    scratch::off_stack(&scratch::ACTIVATIONS, most * bytes, &mut |start| {
        outcome = (0..job.batch).try_for_each(|item| {
            pieces(&(0..job.m), most).try_for_each(|rows| {
                let (job, a) = (job.item(item), Activations { start, rows: rows.len(), row_bytes });
                // SAFETY: the module's contract, and the scratch memory has room for these rows.
                unsafe {
                    convert(plan, &job, weights, rows.start, a)?;
                    run_tasks(plan, &job, weights, rows.start, a)
                }
            })
        });
    })?;
    outcome
}

/// Fills `a` from row `top` of the job's A on.
unsafe fn convert(
    plan: &Plan,
    job: &Job,
    weights: &Weights,
    top: usize,
    a: Activations,
) -> Result<()> {
    let (layout, k) = (&weights.layout, job.k);
    let padded = layout.blocks() * BLOCK;
    let threads = threads_for((a.rows * k) as f32 / 2.0, &|| plan.threads).min(a.rows);
    parallel_for(a.rows, threads, 2 * size_of::<f32>() * padded, &|memory, rows| {
        // SAFETY: the module's contract. The memory has room for two padded rows, and is zeroed
        // before it is borrowed. Each row's activations are written by one thread.
        unsafe {
            memory.cast::<f32>().write_bytes(0, 2 * padded);
            for row in rows {
                (plan.set.pack_a)(&Pack::panel(
                    job.a.starting_at(top + row, 0),
                    1,
                    k,
                    memory,
                    4 * padded,
                ));
                let (mut values, gathered) =
                    std::slice::from_raw_parts_mut(memory.cast::<f32>(), 2 * padded)
                        .split_at_mut(padded);
                if let Some(order) = &weights.column_order {
                    gathered
                        .iter_mut()
                        .zip(order)
                        .for_each(|(it, &column)| *it = values[column as usize]);
                    values = gathered;
                }
                for (block, values) in values.as_chunks::<BLOCK>().0.iter().enumerate() {
                    let to = a.at(block, row);
                    match plan.method {
                        Method::Exact(_) => to.cast::<exact::Activations>().write(*values),
                        Method::Int8(kernels) => {
                            to.write_bytes(0, a.row_bytes);
                            (kernels.quantise)(layout, values, &mut *to.cast());
                        }
                    }
                }
            }
        }
    })
}

/// Computes the rows of C from `top` on that `a` has.
unsafe fn run_tasks(
    plan: &Plan,
    job: &Job,
    weights: &Weights,
    top: usize,
    a: Activations,
) -> Result<()> {
    let (across, down) = (job.n.div_ceil(PANEL), a.rows.div_ceil(TASK_ROWS));
    // Narrow weights are shared out by rows too.
    let height = a.rows.div_ceil(down.max(plan.threads / across)).next_multiple_of(8);
    let (count, acc_bytes) = (across * a.rows.div_ceil(height), height * ACC_ROW);
    let bytes = size_of::<Factors>()
        + acc_bytes
        + if plan.decodes(a.rows) { BLOCK * LINE_BYTES } else { 0 };
    parallel_for(count, plan.threads.min(count), bytes, &|memory, tasks| {
        let acc = memory.wrapping_add(size_of::<Factors>());
        for task in tasks {
            let (first, left) = (task / across * height, task % across * PANEL);
            let (rows, columns) =
                (first..a.rows.min(first + height), left..job.n.min(left + PANEL));
            let task = Task {
                plan,
                weights,
                a,
                rows: rows.clone(),
                factors: memory.cast(),
                decoded: acc.wrapping_add(acc_bytes),
            };
            let (mut job, acc) = (*job, Strided::rows(acc, ACC_ROW, size_of::<f32>()));
            // SAFETY: the module's contract. Tasks write disjoint blocks of C, and each runs once.
            unsafe {
                let rows = top + rows.start..top + rows.end;
                if job.alternates {
                    let both = acc.starting_at(0, PANEL);
                    for index in 0..(2 * columns.len()).div_ceil(PANEL) {
                        task.multiply(2 * left / PANEL + index, both.at(0, index * PANEL));
                    }
                    let up = Strided { column: 2 * both.column, ..both.starting_at(0, 1) };
                    job.epilogue.up =
                        Some(up.starting_at(rows.start.wrapping_neg(), left.wrapping_neg()));
                    apply_alternating(&job, acc, rows, columns);
                    continue;
                }
                task.multiply(left / PANEL, acc.origin);
                if job.up.is_some() {
                    // The second half follows the first's n columns, so it may straddle two panels.
                    let (start, up) = (job.n + left, acc.starting_at(0, PANEL));
                    for (index, panel) in
                        (start / PANEL..(job.n + columns.end).div_ceil(PANEL)).enumerate()
                    {
                        task.multiply(panel, up.at(0, index * PANEL));
                    }
                    let origin = [rows.start.wrapping_neg(), (start % PANEL).wrapping_sub(left)];
                    job.epilogue.up = Some(up.starting_at(origin[0], origin[1]));
                }
                apply_epilogue(&job, acc, rows, columns);
            }
        }
    })
}

struct Task<'a> {
    plan: &'a Plan,
    weights: &'a Weights,
    a: Activations,
    rows: Range<usize>,
    factors: *mut Factors,
    decoded: *mut u8,
}

impl Task<'_> {
    /// Writes the product of its rows with one panel to `acc`.
    unsafe fn multiply(&self, panel: usize, acc: *mut u8) {
        let (Self { plan, weights, .. }, rows) = (self, self.rows.len());
        let layout = &weights.layout;
        // SAFETY: the module's contract; the scratch memory has room for what each kernel writes.
        unsafe {
            (0..rows).for_each(|row| acc.add(row * ACC_ROW).write_bytes(0, LINE_BYTES));
            for block in 0..layout.blocks() {
                let mut work = Panel::new(
                    layout,
                    weights.block(panel, block),
                    layout.depth(block),
                    self.factors,
                );
                (work.a, work.acc) = (self.a.at(block, self.rows.start), acc);
                work.is_int8 = matches!(plan.method, Method::Int8(_));
                (plan.scales)(&work);
                match plan.method {
                    Method::Int8(kernels) => {
                        self.sweep(kernels.multiply[int8::kind(layout)], &mut work)
                    }
                    Method::Exact(kernels) if plan.decodes(rows) => {
                        work.acc = self.decoded;
                        kernels.decode[layout.kind](&work);
                        self.sweep_decoded(&work, acc);
                    }
                    Method::Exact(kernels) => self.sweep(kernels.multiply[layout.kind], &mut work),
                }
            }
        }
    }

    /// Covers the rows with the tallest kernels that fit.
    unsafe fn sweep(&self, kernels: ByRows, work: &mut Panel) {
        let mut left = self.rows.len();
        while left > 0 {
            let tallest = (left.ilog2() as usize).min(kernels.len() - 1);
            // SAFETY: the module's contract, and so many rows are left.
            unsafe { kernels[tallest](work) };
            (work.a, work.acc) = (
                work.a.wrapping_add(self.a.row_bytes << tallest),
                work.acc.wrapping_add(ACC_ROW << tallest),
            );
            left -= 1 << tallest;
        }
    }

    unsafe fn sweep_decoded(&self, work: &Panel, acc: *mut u8) {
        let (set, size) = (self.plan.set, size_of::<f32>());
        let (a, widest) =
            (Strided::rows(work.a.cast_mut(), self.a.row_bytes, size), set.nr_vectors - 1);
        for left in (0..PANEL).step_by(set.nr()) {
            let mut tile = Tile::new(
                a,
                Strided::rows(acc.wrapping_add(left * size), ACC_ROW, size),
                work.depth,
                1.0,
                1.0,
            );
            tile.b = self.decoded.wrapping_add(left * BLOCK * size);
            (tile.b_row, tile.last_lanes) = ((set.nr() * size) as isize, set.lanes);
            // SAFETY: the module's contract; the block was decoded into panels of the set's width.
            unsafe { down(&set.tiles[widest], set.mr[widest], &mut tile, self.rows.len()) };
        }
    }
}
