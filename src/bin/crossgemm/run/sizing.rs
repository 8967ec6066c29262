//! The size of the panels: small enough for the memory bound, and for progress to move.

use crossgemm::Layout;
use crossgemm_command::run::{Job, Panels, Sides};

/// A panel that is expected to take longer is cut.
const PANEL_SECONDS: f64 = 1.0;

/// The most by which cutting for progress may raise the expected time.
const MAX_SLOWDOWN: f64 = 1.03;

/// The most memory for what a panel needs beside A, B and the output.
const SCRATCH_BYTES: usize = 32 << 20;

/// Panels whose parts of A and B have at most `limits` elements. k is split only if one row or
/// column is beyond its limit.
pub fn fit_memory<'a>(job: &'a Job, [a, b]: [usize; 2]) -> Panels<'a> {
    let mut panels = job.panels();
    let most = if job.copies_inputs() { SCRATCH_BYTES / 2 / job.dtype.size() } else { usize::MAX };
    let [a, b] = [a.min(most), b.min(most)];
    let most_of_c = SCRATCH_BYTES.checked_div(job.scratch_bytes()).unwrap_or(usize::MAX);
    // A batch-invariant product is cut along n and k in the same way for any m.
    let is_free = !job.method.batch_invariant && job.b.array().is_some();
    let [.., m, n, k] = &mut panels.size;
    if is_free && job.may_split_k() && *k > a.min(b) {
        *k = (a.min(b) / 16).max(1);
    }
    if job.bias.is_some() {
        *n = (*n).min(SCRATCH_BYTES / size_of::<f64>() / job.widening());
    }
    // A square part of C needs the least of A and B.
    if is_free && !job.formula.gated {
        *n = (*n).min(most_of_c.isqrt().max(most_of_c / (*m).max(1)));
    }
    (0..3).zip([a, b, most_of_c]).for_each(|(operand, limit)| panels.fit(operand, limit));
    if job.b.quantised().is_some() {
        panels.size[3] = panels.whole[3];
    }
    // A part of a gated B is a copy, even where the whole is mapped.
    if panels.gated && panels.size[3] < panels.whole[3] && b == usize::MAX {
        panels.fit(1, SCRATCH_BYTES / job.dtype.size());
    }
    panels
}

/// Halves slow panels for as long as their estimates say that almost nothing is lost by it.
pub fn fit_time(
    panels: &mut Panels,
    may_cut_n: bool,
    estimate: &dyn Fn([Layout; 3]) -> Option<f64>,
) {
    let whole = *panels;
    let seconds = |size| estimate(whole.at([0; 3], [0; 5], size).layouts());
    let pace = |size: Sides| Some(seconds(size)? / size[..4].iter().product::<usize>() as f64);
    let Some(limit) = pace(panels.size).filter(|pace| pace.is_finite()) else { return };
    while seconds(panels.size).is_some_and(|seconds| seconds > PANEL_SECONDS) {
        let halved = |axis: usize| {
            let (mut half, grain) = (panels.size, if axis < 2 { 1 } else { Panels::GRAIN });
            half[axis] = half[axis].div_ceil(2).next_multiple_of(grain);
            (half[axis] < panels.size[axis]).then(|| Some((half, pace(half)?)))?
        };
        match (0..3 + usize::from(may_cut_n)).filter_map(halved).min_by(|x, y| x.1.total_cmp(&y.1))
        {
            Some((half, pace)) if pace <= limit * MAX_SLOWDOWN => panels.size = half,
            _ => break,
        }
    }
}

#[cfg(test)]
mod tests {
    use crossgemm_broadcast::{Matmul, Strided};

    use super::*;

    fn matmul(m: usize, n: usize, k: usize) -> Matmul {
        let [a, b, c] = [[m, k], [k, n], [m, n]].map(|shape| Strided::row_major(&shape));
        Matmul::new(&a, &b, &c).unwrap()
    }

    #[test]
    fn slow_work_is_cut_only_where_that_is_cheap() {
        let matmul = matmul(4096, 4096, 9);
        for (transfers, count) in [(0.0, 8), (2.0, 1), (f64::INFINITY, 1)] {
            let mut panels = Panels::whole(&matmul, false);
            fit_time(&mut panels, true, &|[.., c]| {
                Some(transfers + ((c.rows() * c.cols()) >> 21) as f64)
            });
            assert_eq!(panels.all().count(), count);
        }
    }
}
