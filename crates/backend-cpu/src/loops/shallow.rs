//! Products with so few terms that they need no plan: threads take runs of the rows of C.

use crossgemm_api::Result;

use super::{parallel_for, pieces};
use crate::job::Job;
use crate::kernel_set::KernelSet;
use crate::kernels::pack::Pack;
use crate::kernels::shallow::Shallow;
use crate::plan::threads_for_cached;
use crate::plan::tiny::{Rows, shallow_rows};
use crate::scratch::ON_STACK;
use crate::strided::Strided;

/// Computes the job if a shallow kernel suits it.
#[inline]
pub unsafe fn try_run(
    set: &KernelSet,
    job: &Job,
    thread_limit: &dyn Fn() -> usize,
) -> Option<Result<()>> {
    let kernels =
        set.in_place.as_ref().filter(|_| job.b_panel.is_none() && !job.epilogue.is_fused())?;
    let transposed;
    let job = if job.c_is_column_major() {
        transposed = job.transposed();
        &transposed
    } else {
        job
    };
    let form = shallow_rows(set, [job.m, job.n, job.k], job.a, job.c)
        .filter(|_| job.can_accumulate_in_c(set))?;
    let threads = threads_for_cached(job.bytes(set), thread_limit);
    let height = job.m.div_ceil(threads.div_ceil(job.batch));
    let down = job.m.div_ceil(height);
    let (scratch, (alpha, beta)) =
        (if form == Rows::Long { ON_STACK } else { 0 }, (job.epilogue.alpha, job.epilogue.beta));
    Some(parallel_for(job.batch * down, threads, scratch, &|memory, tasks| {
        for task in tasks {
            let ([a, b, c], top) = (job.matrices(task / down), task % down * height);
            let (a, c, rows) =
                (a.starting_at(top, 0), c.starting_at(top, 0), height.min(job.m - top));
            let all = Shallow { a, b, c, rows, columns: job.n, depth: job.k, alpha, beta };
            // SAFETY: the module's contract. Tasks write disjoint rows, and the copy fits its memory.
            unsafe {
                if let (Rows::Short, Some(kernel)) = (form, kernels.short_rows) {
                    kernel(&all);
                    continue;
                }
                // Memory takes whole rows of C faster, which pays for reading B from L2.
                if all.is_in_dram(set.acc_size) && b.column == set.b_size as isize {
                    (kernels.outer)(&all);
                    continue;
                }
                // Any other B goes through L1 in blocks.
                for columns in pieces(&(0..job.n), scratch / set.acc_size) {
                    let from = b.starting_at(0, columns.start).transposed();
                    (set.pack_b)(&Pack::panel(from, columns.len(), 1, memory, scratch));
                    let (b, c) =
                        (Strided::rows(memory, 0, set.acc_size), c.starting_at(0, columns.start));
                    (kernels.outer)(&Shallow { b, c, columns: columns.len(), ..all });
                }
            }
        }
    }))
}
