//! A product of a matrix and its own transpose: the upper triangle of C, and its mirror image.
//!
//! Tiles add the same terms in the same order for both triangles, so mirroring changes no bit.

use std::ops::Range;

use crossgemm_api::Result;

use super::parallel_for;
use crate::job::Job;
use crate::kernel_set::KernelSet;
use crate::kernels::epilogue::copy_strided;
use crate::kernels::pack::Pack;
use crate::plan::threads_for;
use crate::strided::Strided;

/// The triangle is a staircase with steps of this many rows. Each row is computed from the column of
/// its step's first row on.
pub const STEP: usize = 8;

/// [`super::apply_epilogue`], on as much of the block as the job computes.
#[inline]
pub unsafe fn apply_epilogue(job: &Job, acc: Strided, rows: Range<usize>, columns: Range<usize>) {
    let mut top = rows.start;
    while top < rows.end {
        let step = top / STEP * STEP;
        let (bottom, left) = match job.symmetric && rows.end > columns.start {
            true => (rows.end.min(step + STEP), columns.start.max(step)),
            false => (rows.end, columns.start),
        };
        let acc = acc.starting_at(top - rows.start, left - columns.start);
        // SAFETY: the module's contract, and the caller's accumulators cover the block.
        unsafe { super::apply_epilogue(job, acc, top..bottom, left..columns.end) };
        top = bottom;
    }
}

/// Copies the upper triangle of each C to the lower, on up to `threads` threads.
pub unsafe fn mirror(set: &KernelSet, job: &Job, threads: usize) -> Result<()> {
    /// Rows that are written together, so that whole cache lines are read. It is whole vectors.
    const BAND: usize = 16;
    let (size, bands) = (job.output.size, job.m.div_ceil(BAND));
    let copy = match size {
        2 => copy_strided::<u16>,
        4 => copy_strided::<u32>,
        _ => copy_strided::<u64>,
    };
    let in_vectors =
        set.direct && size == set.a_size && job.c.column == size as isize && job.c.row > 0;
    let cycles = job.batch as f32 * job.m as f32 * job.m as f32 / 4.0;
    parallel_for(job.batch * bands, threads_for(cycles, &|| threads), 0, &|_, indices| {
        for index in indices {
            let ([_, _, c], top) = (job.matrices(index / bands), index % bands * BAND);
            let (rows, done) = (top..job.m.min(top + BAND), if in_vectors { top } else { 0 });
            // SAFETY: the module's contract. Only elements above the diagonal are read, and each
            // one below it is written once.
            unsafe {
                if in_vectors {
                    let (from, to) = (c.transposed().starting_at(top, 0), c.at(top, 0));
                    (set.pack_a)(&Pack::panel(from, rows.len(), done, to, c.row as usize));
                }
                for row in rows {
                    copy(c.at(done, row), c.row, c.at(row, done), c.column, row - done);
                }
            }
        }
    })
}
