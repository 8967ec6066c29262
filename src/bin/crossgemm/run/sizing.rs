//! The size of the panels: small enough for the memory bound, and for progress to move.

use crossgemm::Layout;
use crossgemm_command::run::{Panels, Sides};

/// A panel that is expected to take longer is cut.
const PANEL_SECONDS: f64 = 1.0;

/// The most by which cutting for progress may raise the expected time.
const MAX_SLOWDOWN: f64 = 1.03;

/// Shrinks the panels until their parts of A, B and C have at most `limits` elements. k is split
/// only if one row or column is beyond its limit.
pub fn fit_memory(panels: &mut Panels, limits @ [a, b, c]: [usize; 3], may_split_k: bool) {
    let [.., m, n, k] = &mut panels.size;
    if may_split_k && *k > a.min(b) {
        *k = (a.min(b) / 16).max(1);
    }
    // A square part of C needs the least of A and B.
    *n = (*n).min(c.isqrt().max(c / (*m).max(1)));
    (0..3).for_each(|operand| panels.fit(operand, limits[operand]));
}

/// Halves slow panels for as long as their estimates say that almost nothing is lost by it.
pub fn fit_time(panels: &mut Panels, estimate: &dyn Fn([Layout; 3]) -> Option<f64>) {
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
        match (0..4).filter_map(halved).min_by(|x, y| x.1.total_cmp(&y.1)) {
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
    fn k_is_split_only_where_it_may_be() {
        let matmul = matmul(100, 30, 100);
        for (may_split_k, size) in [(false, [1, 1, 100, 1, 100]), (true, [1, 1, 100, 15, 5])] {
            let mut panels = Panels::whole(&matmul);
            fit_memory(&mut panels, [usize::MAX, 80, usize::MAX], may_split_k);
            assert_eq!(panels.size, size);
        }
    }

    #[test]
    fn slow_work_is_cut_only_where_that_is_cheap() {
        let matmul = matmul(4096, 4096, 9);
        for (transfers, count) in [(0.0, 8), (2.0, 1), (f64::INFINITY, 1)] {
            let mut panels = Panels::whole(&matmul);
            fit_time(&mut panels, &|[.., c]| {
                Some(transfers + ((c.rows() * c.cols()) >> 21) as f64)
            });
            assert_eq!(panels.all().count(), count);
        }
    }
}
