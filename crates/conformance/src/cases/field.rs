//! Kinds of fault that users of other matrix libraries have met, each with its known answer.

use std::sync::Arc;

use crossgemm_api::DType;

use super::{BF16, F16, F32, F64, I8, MAIN};
use crate::case::{Case, Data, Expected, Tier, Types, Values};
use crate::placement::{Route, Spacing};

/// A function of the item, row and column.
type Formula = Box<dyn Fn(usize, usize, usize) -> f64 + Send + Sync>;

struct Known {
    a: Formula,
    b: Formula,
    old: f64,
    answer: Formula,
}

impl Values for Known {
    fn a(&self, item: usize, row: usize, inner: usize) -> f64 {
        (self.a)(item, row, inner)
    }

    fn b(&self, item: usize, inner: usize, col: usize) -> f64 {
        (self.b)(item, inner, col)
    }

    fn c(&self, _: usize, _: usize, _: usize) -> f64 {
        self.old
    }

    fn bias(&self, _: usize) -> f64 {
        0.0
    }

    fn expected(&self, item: usize, row: usize, col: usize) -> Expected {
        Expected::Exact((self.answer)(item, row, col))
    }
}

fn all(value: f64) -> Formula {
    Box::new(move |_, _, _| value)
}

fn rows<const M: usize, const N: usize>(rows: [[i32; N]; M]) -> Formula {
    Box::new(move |_, row, col| rows[row][col].into())
}

/// The identity, twice it for the second item, and so on.
fn identities() -> Formula {
    Box::new(|item, row, col| if row == col { item as f64 + 1.0 } else { 0.0 })
}

fn known(a: Formula, b: Formula, answer: Formula) -> Data {
    Data::Given(Arc::new(Known { a, b, old: 0.0, answer }))
}

fn scaled(old: f64, answer: f64) -> Data {
    Data::Given(Arc::new(Known { a: all(f64::NAN), b: all(1.0), old, answer: all(answer) }))
}

fn ones(k: usize) -> Data {
    known(all(1.0), all(1.0), all(k as f64))
}

fn field(title: &str, types: Types, shape: [usize; 3]) -> Case {
    Case::new(&format!("field/{title}"), types, shape).spaced(Spacing::Dense)
}

pub(super) fn add(cases: &mut Vec<Case>) {
    let mut small = Vec::new();
    for types in MAIN {
        layouts(&mut small, types);
        limits(cases, types);
    }
    arithmetic(&mut small);
    for case in small {
        // The fastest kernels take aligned lines only.
        if case.spacing == [Spacing::Dense; 3] {
            cases.push(case.clone().spaced(Spacing::Aligned).order(b"ntn"));
        }
        cases.push(case.clone().route(Route::Host));
        cases.push(case.clone().quick_if(case.work() < 1 << 20));
    }
    let wide = field("over-2-31-elements", BF16, [46_341, 46_341, 1]).data(ones(1));
    cases.push(wide.tier(Tier::Huge));
    for shape in [[46_400, 46_400, 16], [46_400, 16, 46_400], [16, 46_400, 46_400]] {
        cases.push(field("over-2-31-elements", BF16, shape).order(b"ntn").tier(Tier::Huge));
    }
    let wide = field("over-2-31-elements", BF16, [2048, 2048, 16]).batches([513, 513]);
    cases.push(wide.tier(Tier::Huge));
}

fn layouts(cases: &mut Vec<Case>, types: Types) {
    use Spacing::{Dense, Flipped, Free, Shifted};
    let square = || rows([[1, 2], [3, 4]]);
    cases.push(field("beta-0-reads-c", types, [129, 131, 3]).data(ones(3)));
    if !types.is_integer() {
        let scaling = |title, shape| field(title, types, shape);
        cases.push(scaling("alpha-0-reads-a", [1, 1, 1]).scalars(0.0, 2.0).data(scaled(5.0, 10.0)));
        cases.push(scaling("k-0", [3, 3, 0]).scalars(1.0, 2.0).data(scaled(7.0, 14.0)));
    }
    let multiples = Box::new(|item, row, col| ((item + 1) * (2 * row + col + 1)) as f64);
    let broadcast = field("batch-stride-0", types, [2, 2, 2]).batches([1, 2]);
    cases.push(broadcast.data(known(square(), identities(), multiples)));

    let data = known(rows([[3, 4], [1, 2]]), rows([[5, 6], [7, 8]]), rows([[43, 50], [19, 22]]));
    cases.push(
        field("negative-stride", types, [2, 2, 2]).spacing([Flipped, Dense, Dense]).data(data),
    );

    for stride in [0, 1, -1] {
        let data = known(rows([[1, 2]]), rows([[1], [2]]), all(5.0));
        cases.push(field("length-1-axis", types, [1, 1, 2]).spaced(Free(stride)).data(data));
    }
    for spacing in [[Shifted, Dense, Dense], [Dense, Shifted, Dense], [Dense, Dense, Shifted]] {
        cases.push(field("under-aligned", types, [64, 64, 64]).spacing(spacing).data(ones(64)));
    }
}

fn arithmetic(cases: &mut Vec<Case>) {
    for (types, fine) in [(F32, 1.0 + 0.5f64.powi(15)), (F64, 1.0 + 0.5f64.powi(40))] {
        for side in [16, 256] {
            let data = known(all(fine), identities(), all(fine));
            cases.push(field("computed-in-less", types, [side; 3]).data(data));
        }
    }
    for side in [1, 16] {
        let shape = |k| [side, side, k];
        cases.push(field("16-bit-accumulator", BF16, shape(1024)).data(ones(1024)));
        cases.push(field("16-bit-accumulator", F16, shape(4096)).data(ones(4096)));
        let b = Box::new(|_, inner, _| [256.0, -255.0][inner]);
        cases.push(field("16-bit-accumulator", F16, shape(2)).data(known(
            all(256.0),
            b,
            all(256.0),
        )));
        for k in [2, 64, (1 << 17) - 1] {
            for b in [-128.0, 127.0] {
                let data = known(all(-128.0), all(b), all(-128.0 * b * k as f64));
                let title = if b < 0.0 { "int8-saturates" } else { "int8-saturates-below" };
                cases.push(field(title, I8, [side, side.min(3), k]).data(data));
            }
        }
    }
}

/// More blocks than one dimension of a launch grid holds.
fn limits(cases: &mut Vec<Case>, types: Types) {
    cases.push(field("grid-limit", types, [1, 1, 1]).batches([65_537; 2]));
    if types.input != DType::F64 {
        let aligned = field("grid-limit", types, [1, 1, 1]).spaced(Spacing::Aligned);
        cases.push(aligned.order(b"ntn").batches([65_537; 2]).tier(Tier::Huge));
    }
    let long = (1 << 24) + 1;
    for shape in [[long, 1, 1], [1, long, 1]] {
        cases.push(field("grid-limit", types, shape).tier(Tier::Huge));
    }
    if types == BF16 {
        for shape in [[long, 8, 8], [8, long + 7, 8]] {
            cases.push(field("grid-limit", types, shape).order(b"ntn").tier(Tier::Huge));
        }
    }
}
