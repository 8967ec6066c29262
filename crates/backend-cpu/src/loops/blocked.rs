//! A task in register tiles: for each kc, one block of B, and mc rows of A at a time against it.

use std::ops::Range;

use super::flushing::Watch;
use super::macro_kernel::{Block, block_of_b};
use super::prefetch::{PrefetchQueue, Runs};
use super::symmetric::apply_epilogue;
use super::tiny::try_dots_with_copy_of_b;
use super::{Task, pieces};
use crate::job::Job;
use crate::kernels::epilogue::Epilogue;
use crate::kernels::tile::Tile;
use crate::plan::tiny::stragglers;

/// What a k block reads of B, and of the first mc rows of A.
#[inline]
fn inputs(task: &Task, k_block: Range<usize>) -> (Runs, Runs) {
    let Task { set, job, plan, rows, columns, .. } = task;
    let b = match job.b_panel {
        None => Runs::of(
            job.b.starting_at(k_block.start, columns.start),
            set.b_size,
            k_block.len(),
            columns.len(),
        ),
        Some(step) => {
            let first = job
                .b
                .at(set.packed_rows(k_block.start), 0)
                .wrapping_add(columns.start / set.nr() * step);
            let bytes = set.packed_rows(k_block.len()) * job.b.row as usize;
            Runs::new(first, step as isize, bytes, columns.len().div_ceil(set.nr()))
        }
    };
    let a = job.a.starting_at(rows.start, k_block.start);
    (b, Runs::of(a, set.a_size, plan.mc.min(rows.len()), k_block.len()))
}

/// What to prefetch during `m_block`. `next` is what the next k block reads and has yet to fetch.
#[inline]
fn prefetch_for(
    task: &Task,
    block: &Block,
    k_block: &Range<usize>,
    m_block: &Range<usize>,
    next: &mut (Runs, Runs),
) -> PrefetchQueue {
    let Task { set, job, plan, rows, columns, k_range, .. } = task;
    let (next_b, next_a) = next;
    let left = (rows.end - m_block.end).min(plan.mc);
    let a = match left {
        0 => *next_a,
        _ => {
            Runs::of(job.a.starting_at(m_block.end, k_block.start), set.a_size, left, k_block.len())
        }
    };
    let of_c = |top, rows| {
        Runs::of(job.c.starting_at(top, columns.start), job.output.size, rows, columns.len())
    };
    let c = match plan.buffered {
        true if k_block.end == k_range.end => of_c(m_block.start, m_block.len()),
        true => Runs::NONE,
        false => of_c(m_block.end, left),
    };
    let residual = job
        .epilogue
        .residual
        .filter(|(_, it)| k_block.end == k_range.end && it.origin != job.c.origin);
    let residual = residual.map_or(Runs::NONE, |(dtype, it)| {
        Runs::of(
            it.starting_at(m_block.start, columns.start),
            dtype.size(),
            m_block.len(),
            columns.len(),
        )
    });
    let depth = set.words(k_block.len());
    let words = block.panels() * m_block.len().div_ceil(block.mr) * depth;
    // B is left as late as it can be, so that it is still in L2 when it is read.
    let m_blocks = (rows.end - m_block.start).div_ceil(plan.mc);
    let due = next_b.total_lines() * 8 >= words.saturating_mul(m_blocks - 1);
    let b = if due { next_b.take(m_blocks) } else { Runs::NONE };
    PrefetchQueue::new(
        [a, c, residual, b],
        words,
        m_block.len() * set.vectors_for(columns.len()) * depth / 2,
    )
}

/// Takes the task's [`stragglers`] as dot products if it can, and returns how many they were.
#[inline]
unsafe fn try_stragglers(task: &Task) -> usize {
    let Task { set, job, plan, rows, columns, k_range, .. } = task;
    let left = stragglers(set, rows.len(), columns.len(), k_range.len());
    let is_plain = !(plan.pack_a || plan.buffered || job.epilogue.is_fused() || job.symmetric);
    // The dots read A once more, so it had better be near.
    if left == 0 || !is_plain || job.b_panel.is_some() || plan.prefetch {
        return 0;
    }
    let (a, c) = (
        job.a.starting_at(rows.start, k_range.start),
        job.c.starting_at(rows.start, columns.end - left),
    );
    let mut tile = Tile::new(a, c, k_range.len(), job.epilogue.alpha, job.epilogue.beta);
    (tile.b, tile.b_row) = (job.b.at(k_range.start, columns.end - left), job.b.row);
    // SAFETY: the module's contract. A is read in place, so the set is a direct one.
    if unsafe { try_dots_with_copy_of_b(set, &tile, job.b.column, rows.len(), left) } {
        left
    } else {
        0
    }
}

/// `following` is the task that this thread runs next, if that is known.
pub unsafe fn run(task: &Task, following: Option<&Task>, vectors: usize, pack_b: bool) {
    // SAFETY: the module's contract.
    let columns = task.columns.start..task.columns.end - unsafe { try_stragglers(task) };
    let task = &Task { columns, rows: task.rows.clone(), k_range: task.k_range.clone(), ..*task };
    let Task { set, job, plan, rows, columns, k_range, .. } = task;
    let (alpha, beta) =
        if plan.buffered { (1.0, 0.0) } else { (job.epilogue.alpha, job.epilogue.beta) };
    for k_block in pieces(k_range, plan.kc) {
        let (first, last) = (k_block.start == k_range.start, k_block.end == k_range.end);
        let next = if last {
            following.map(|next| (next, next.k_range.start))
        } else {
            Some((task, k_block.end))
        };
        let mut next = match next.filter(|_| plan.prefetch) {
            Some((task, start)) => inputs(task, start..task.k_range.end.min(start + plan.kc)),
            None => (Runs::NONE, Runs::NONE),
        };
        // SAFETY: the module's contract. The scratch memory holds the accumulators of every row
        // of the task, or of mc rows if there is one k block.
        unsafe {
            let mut block = block_of_b(task, &k_block, vectors, pack_b);
            let watch = Watch::new(task, vectors, set.words(k_block.len()));
            for m_block in pieces(rows, plan.mc) {
                let a = task.words_of_a(m_block.clone(), &k_block);
                let mut careful = watch.as_ref().and_then(|it| it.careful_block(a, m_block.len()));
                let block = careful.as_mut().unwrap_or(&mut block);
                let acc = match plan.buffered {
                    true if first && last => task.acc(),
                    true => task.acc().starting_at(m_block.start - rows.start, 0),
                    false => job.c.starting_at(m_block.start, columns.start),
                };
                let by_block = plan.scales_by_block;
                let sums = if by_block { task.buffer(task.layout.sums) } else { acc };
                let beta = if first || by_block { beta } else { 1.0 };
                let mut tile = Tile::new(a, sums, set.words(k_block.len()), alpha, beta);
                (tile.compensation, tile.stream) = (task.compensation(), plan.stream as isize);
                let below = m_block.start as isize - columns.start as isize;
                block.below_diagonal = job.symmetric.then_some(below);
                let left = m_block.len() - block.pack_with_strip(&mut tile);
                if plan.interleaves {
                    let mut fetch = match plan.prefetch {
                        true => prefetch_for(task, block, &k_block, &m_block, &mut next),
                        false => PrefetchQueue::new([Runs::NONE; 4], 1, 0),
                    };
                    let copy = task.memory.add(task.layout.interleaved);
                    block.sweep_interleaving(copy, &mut tile, left, &mut fetch);
                } else if plan.prefetch {
                    let mut fetch = prefetch_for(task, block, &k_block, &m_block, &mut next);
                    block.sweep(&mut tile, left, Some(&mut fetch));
                } else if block.panels() == 1 || (!pack_b && tile.depth >= 16 && !job.symmetric) {
                    block.sweep_by_panels(&mut tile, left);
                } else {
                    block.sweep(&mut tile, left, None);
                }
                if last || by_block {
                    task.rescale([sums, acc], &m_block, k_block.start, by_block && !first);
                }
                if last && plan.buffered {
                    apply_epilogue(job, acc, m_block, columns.clone());
                } else if last && job.epilogue.is_fused() {
                    let epilogue = Epilogue { alpha: 1.0, beta: 0.0, ..job.epilogue };
                    apply_epilogue(&Job { epilogue, ..**job }, acc, m_block, columns.clone());
                }
            }
        }
    }
}
