//! A task of few rows, against a B that is read in place along its lines.

use super::{Task, apply_epilogue, pieces};
use crate::kernel_set::DotFn;
use crate::kernels::dot::Dots;
use crate::kernels::scaled::ScaledDots;
use crate::strided::Strided;

/// The lines of B, as the kernel reads them, are the rows of `lines`.
pub unsafe fn run(task: &Task, kernel: DotFn, lines: Strided) {
    let Task { set, job, plan, rows, columns, k_range, layout, .. } = task;
    // SAFETY: the module's contract. The task has no more than mc rows, and the scratch memory
    // holds their accumulators.
    unsafe {
        for k_block in pieces(k_range, plan.kc) {
            let a = task.words_of_a(rows.clone(), &k_block);
            let dots = Dots {
                a: a.origin,
                a_row: a.row,
                b: job.b.at(k_block.start, columns.start),
                b_line: lines.row,
                b_step: lines.column,
                acc: task.acc().origin,
                acc_row: layout.acc_row,
                rows: rows.len(),
                columns: columns.len(),
                depth: k_block.len(),
                accumulate: k_block.start > k_range.start,
                compensation: task.compensation(),
                in_dram: plan.b_in_dram,
            };
            match (task.scales_from(rows.start, k_block.start), &set.scaled) {
                (Some(scales), Some(kernels)) if plan.scales_by_block => {
                    let height = rows.len().next_power_of_two().ilog2().min(3);
                    kernels.dots[height as usize](&ScaledDots { dots, scales });
                }
                _ => kernel(&dots),
            }
        }
        if !plan.scales_by_block {
            task.rescale([task.acc(); 2], rows, 0, false);
        }
        apply_epilogue(job, task.acc(), rows.clone(), columns.clone());
    }
}
