//! Golden bits in larger products. A reproducible element depends only on its row of A and its
//! column of B, and not on the order of their terms or on zeros among them. So the rows and columns
//! of a golden case can be repeated, and its terms spread out, to any shape.

use std::sync::Arc;

use crossgemm_api::Precision;

use super::{TRANSPOSES, golden};
use crate::case::{Case, Data, Expected, Values};
use crate::placement::{Route, Spacing};

struct Enlarged {
    golden: Arc<dyn Values>,
    /// m, n and k of the golden case.
    shape: [usize; 3],
    /// Whether A and B change from item to item.
    batched: [bool; 2],
    k: usize,
}

impl Enlarged {
    /// The golden row (side 0) or column (1) that stands at `index` of an item.
    fn line(&self, side: usize, item: usize, index: usize) -> usize {
        let item = if self.batched[side] { item } else { 0 };
        (index + index / 37 + 5 * item) % self.shape[side]
    }

    /// The golden term at `inner`, if any. They lie evenly apart, from the last place backwards.
    fn term(&self, inner: usize) -> Option<usize> {
        let (back, gap) = (self.k - 1 - inner, self.k / self.shape[2]);
        (back % gap == 0 && back / gap < self.shape[2]).then_some(back / gap)
    }
}

impl Values for Enlarged {
    fn a(&self, item: usize, row: usize, inner: usize) -> f64 {
        self.term(inner).map_or(0.0, |inner| self.golden.a(0, self.line(0, item, row), inner))
    }

    fn b(&self, item: usize, inner: usize, col: usize) -> f64 {
        self.term(inner).map_or(0.0, |inner| self.golden.b(0, inner, self.line(1, item, col)))
    }

    fn c(&self, item: usize, row: usize, col: usize) -> f64 {
        self.golden.c(0, self.line(0, item, row), self.line(1, item, col))
    }

    /// Only cases with one B have a bias.
    fn bias(&self, col: usize) -> f64 {
        self.golden.bias(self.line(1, 0, col))
    }

    fn expected(&self, item: usize, row: usize, col: usize) -> Expected {
        self.golden.expected(0, self.line(0, item, row), self.line(1, item, col))
    }
}

fn enlarged(golden: &Case, [m, n, k]: [usize; 3], batches: [usize; 2]) -> Case {
    let values = Enlarged {
        golden: golden.values(),
        shape: [golden.m, golden.n, golden.k],
        batched: batches.map(|batch| batch > 1),
        k,
    };
    Case { m, n, k, batches, data: Data::Given(Arc::new(values)), ..golden.clone() }
}

pub(super) fn add(cases: &mut Vec<Case>) {
    let alike = |case: &Case| case.types.input == case.types.output;
    let bits = |case: &Case| case.types.precision == Precision::Reproducible;
    for golden in golden::stored().filter(|case| bits(case) && alike(case)) {
        let case = |shape| enlarged(&golden, shape, [1, 1]);
        match golden.label.trim_start_matches("reproducible/") {
            "normal" => {
                for (order, turned) in TRANSPOSES.into_iter().zip([b"ntt", b"nnt", b"ttt", b"tnt"])
                {
                    let shapes = [[131, 300, 150], [1, 520, 1100], [7, 67, 4500], [270, 2, 520]];
                    cases.extend(shapes.map(|shape| case(shape).order(order)));
                    for batches in [[3, 3], [3, 1], [1, 3]] {
                        let batch = enlarged(&golden, [33, 21, 140], batches);
                        cases.push(batch.order(if batches[0] == 1 { turned } else { order }));
                    }
                }
                let two_axes = enlarged(&golden, [33, 21, 140], [3, 3]).outer_batches([2, 2]);
                cases.extend([Route::Resident, Route::Host].map(|at| two_axes.clone().route(at)));
                // A back end may treat a few rows or columns apart.
                for batches in [[3, 3], [3, 1], [1, 3]] {
                    for (shape, order) in [([2, 45, 300], b"nnn"), ([50, 5, 600], b"ntn")] {
                        cases.push(enlarged(&golden, shape, batches).order(order));
                    }
                }
                // Past what one int8 product may sum.
                cases.extend(
                    [[2, 3, 300_000], [9, 9, 140_000]].map(|shape| case(shape).order(b"ntn")),
                );
                cases.push(case([1100, 2100, 400]));
            }
            "epilogue" => {
                for spacing in [Spacing::Shifted, Spacing::Spread, Spacing::Reversed] {
                    let case = case([35, 67, 130]).bias(golden.types.input, spacing);
                    cases.extend([b"nnn", b"ttt"].map(|to| case.clone().spaced(spacing).order(to)));
                }
                let batch = enlarged(&golden, [5, 150, 40], [2, 1]);
                cases.extend(Route::ALL.map(|route| batch.clone().route(route)));
            }
            "signed-zero" => {
                cases.extend(TRANSPOSES.map(|order| case([40, 270, 300]).order(order)));
                cases.push(enlarged(&golden, [20, 19, 30], [3, 3]));
            }
            _ => {}
        }
    }
}
