//! Cutting a product into panels, which bound the memory for conversions and mark progress.

use std::array::from_fn;

use crossgemm::Layout;

/// Lengths or positions along the batch, m, n and k.
type Sides = [usize; 4];

/// The axes of A, B and C among the [`Sides`], after the batch.
const AXES: [[usize; 2]; 3] = [[1, 3], [3, 2], [1, 2]];

/// A panel that is expected to take longer is cut, so that progress moves.
const PANEL_SECONDS: f64 = 1.0;

/// The most by which cutting for progress may raise the expected time.
const MAX_SLOWDOWN: f64 = 1.03;

/// A batched product and the size of its panels. Most products stay one panel.
pub struct Grid {
    layouts: [Layout; 3],
    whole: Sides,
    panel: Sides,
}

/// A part of A, B and C.
pub struct Panel {
    pub offsets: [usize; 3],
    pub layouts: [Layout; 3],
    pub first_col: usize,
    /// Whether it has the first terms of its elements' sums.
    pub starts_sum: bool,
    /// Whether it has the last.
    pub ends_sum: bool,
}

impl Grid {
    pub fn new(layouts @ [a, _, c]: [Layout; 3]) -> Self {
        let whole = [c.batch(), c.rows(), c.cols(), a.cols()];
        Self { layouts, whole, panel: whole }
    }

    /// Shrinks the panels until their parts of A and B have at most `limits` elements. k is split
    /// only if one row or column is beyond its limit.
    pub fn fit_memory(&mut self, limits: [usize; 2], may_split_k: bool) {
        let (panel, least) = (&mut self.panel, limits[0].min(limits[1]));
        if may_split_k && panel[3] > least {
            panel[3] = evenly(panel[3], least / 16);
        }
        for (input, limit) in limits.into_iter().enumerate() {
            let (axis, lines) = (input + 1, limit / panel[3].max(1));
            panel[axis] = evenly(panel[axis], lines);
            if self.layouts[input].batch_stride() != 0 {
                panel[0] = evenly(panel[0], lines / panel[axis].max(1));
            }
        }
    }

    /// Shrinks the panels until their part of C has at most `limit` elements.
    pub fn fit_output(&mut self, limit: usize) {
        let [batch, m, n, _] = &mut self.panel;
        *n = evenly(*n, limit.isqrt().max(limit / (*m).max(1)));
        *m = evenly(*m, limit / (*n).max(1));
        *batch = evenly(*batch, limit / (*m * *n).max(1));
    }

    /// Halves slow panels for as long as their estimates say that almost nothing is lost by it.
    pub fn fit_time(&mut self, estimate: &dyn Fn([Layout; 3]) -> Option<f64>) {
        let layouts = self.layouts;
        let seconds = |sides| estimate(resized(layouts, sides));
        let pace = |sides: Sides| Some(seconds(sides)? / (sides[0] * sides[1] * sides[2]) as f64);
        let Some(limit) = pace(self.panel).filter(|pace| pace.is_finite()) else { return };
        while seconds(self.panel).is_some_and(|seconds| seconds > PANEL_SECONDS) {
            let halved = |axis: usize| {
                // Cuts at multiples of 256 keep the kernels' tiles whole.
                let (mut half, unit) = (self.panel, if axis == 0 { 1 } else { 256 });
                half[axis] = half[axis].div_ceil(2).next_multiple_of(unit);
                (half[axis] < self.panel[axis]).then(|| Some((half, pace(half)?)))?
            };
            match (0..3).filter_map(halved).min_by(|x, y| x.1.total_cmp(&y.1)) {
                Some((half, pace)) if pace <= limit * MAX_SLOWDOWN => self.panel = half,
                _ => break,
            }
        }
    }

    fn counts(&self) -> Sides {
        if self.layouts[2].is_empty() {
            return [1; 4];
        }
        from_fn(|axis| self.whole[axis].div_ceil(self.panel[axis].max(1)).max(1))
    }

    /// The number of panels; at least 1.
    pub fn count(&self) -> usize {
        self.counts().iter().product()
    }

    /// The panels of a product whose A, B and C start at `offsets`. No stride may be negative.
    pub fn panels(&self, offsets: [isize; 3]) -> impl Iterator<Item = Panel> {
        let counts = self.counts();
        (0..self.count()).map(move |index| {
            let faster = |axis: usize| counts[axis + 1..].iter().product::<usize>();
            let place: Sides = from_fn(|axis| index / faster(axis) % counts[axis]);
            let first: Sides = from_fn(|axis| place[axis] * self.panel[axis]);
            let sides = from_fn(|axis| self.panel[axis].min(self.whole[axis] - first[axis]));
            let offset = |operand: usize| {
                let (layout, [row, col]) = (self.layouts[operand], AXES[operand]);
                let within = first[0] as isize * layout.batch_stride()
                    + first[row] as isize * layout.row_stride()
                    + first[col] as isize * layout.col_stride();
                (offsets[operand] + within) as usize
            };
            Panel {
                offsets: from_fn(offset),
                layouts: resized(self.layouts, sides),
                first_col: first[2],
                starts_sum: place[3] == 0,
                ends_sum: place[3] + 1 == counts[3],
            }
        })
    }
}

fn resized(layouts: [Layout; 3], sides: Sides) -> [Layout; 3] {
    from_fn(|operand| {
        let (old, [rows, cols]) = (layouts[operand], AXES[operand].map(|axis| sides[axis]));
        Layout::strided(rows, cols, old.row_stride(), old.col_stride())
            .batched(sides[0], old.batch_stride())
    })
}

/// The length of the fewest equal parts of `len` that are at most `limit` long, or 1.
fn evenly(len: usize, limit: usize) -> usize {
    len.div_ceil(len.div_ceil(limit.max(1)).max(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A batch of A times one B.
    fn grid([batch, m, n, k]: Sides) -> Grid {
        let [a, b, c] = [(m, k), (k, n), (m, n)].map(|(rows, cols)| Layout::row_major(rows, cols));
        Grid::new([a.stacked(batch), b.batched(batch, 0), c.stacked(batch)])
    }

    #[test]
    fn converted_panels_keep_to_their_limits() {
        for (limits, may_split_k, panel) in [
            ([usize::MAX; 2], true, [8, 100, 30, 100]),
            ([35_000, usize::MAX], true, [3, 100, 30, 100]),
            ([9999, usize::MAX], true, [1, 50, 30, 100]),
            ([usize::MAX, 80], false, [8, 100, 1, 100]),
            ([usize::MAX, 80], true, [8, 100, 15, 5]),
        ] {
            let mut grid = grid([8, 100, 30, 100]);
            grid.fit_memory(limits, may_split_k);
            assert_eq!(grid.panel, panel);
        }
    }

    #[test]
    fn slow_work_is_cut_only_where_that_is_cheap() {
        for (transfers, panels) in [(0.0, 8), (2.0, 1), (f64::INFINITY, 1)] {
            let mut grid = grid([1, 4096, 4096, 9]);
            grid.fit_time(&|[.., c]| Some(transfers + ((c.rows() * c.cols()) >> 21) as f64));
            assert_eq!(grid.count(), panels);
        }
    }

    #[test]
    fn ragged_panels_make_every_term_once() {
        let whole = [3, 5, 4, 7];
        let terms = |panel: Sides| {
            let mut terms = Vec::new();
            for part in (Grid { panel, ..grid(whole) }).panels([0; 3]) {
                let [a, b, c] = part.layouts;
                let at = |operand: usize, item: usize, row: usize, col: usize| {
                    let layout = part.layouts[operand];
                    let within = row * layout.row_stride() as usize + col;
                    part.offsets[operand] + item * layout.batch_stride() as usize + within
                };
                for index in 0..c.batch() * a.rows() * b.cols() * a.cols() {
                    let (rest, p) = (index / a.cols(), index % a.cols());
                    let (rest, col) = (rest / b.cols(), rest % b.cols());
                    let (item, row) = (rest / a.rows(), rest % a.rows());
                    terms.push([at(0, item, row, p), at(1, item, p, col), at(2, item, row, col)]);
                }
            }
            terms.sort();
            terms
        };
        assert_eq!(terms(whole).len(), 3 * 5 * 4 * 7);
        assert_eq!(terms([2, 2, 3, 4]), terms(whole));
    }
}
