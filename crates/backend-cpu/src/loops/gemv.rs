//! A task of few rows, against a B that is read in place along its lines.

use super::{Task, apply_epilogue, pieces};
use crate::kernel_set::DotFn;
use crate::kernels::dot::Dots;

/// The lines of B, as the kernel reads them, are `b_line` bytes apart.
pub unsafe fn run(task: &Task, kernel: DotFn, b_line: isize) {
    let Task { job, plan, rows, columns, k_range, layout, .. } = task;
    // SAFETY: the module's contract. The task has no more than mc rows, and the scratch memory
    // holds their accumulators.
    unsafe {
        for k_block in pieces(k_range, plan.kc) {
            let a = task.words_of_a(rows.clone(), &k_block);
            kernel(&Dots {
                a: a.origin,
                a_row: a.row,
                b: job.b.at(k_block.start, columns.start),
                b_line,
                acc: task.acc().origin,
                acc_row: layout.acc_row,
                rows: rows.len(),
                columns: columns.len(),
                depth: k_block.len(),
                accumulate: k_block.start > k_range.start,
                compensation: task.compensation(),
                in_dram: plan.b_in_dram,
            });
        }
        apply_epilogue(job, task.acc(), rows.clone(), columns.clone());
    }
}
