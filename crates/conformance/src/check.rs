//! Judging an output, element by element.

use crossgemm_api::{Activation, DType, Precision};

use crate::buffer::{Buffer, decode, guard, round, share, visit, visit_part};
use crate::case::{Case, Expected, Values};
use crate::threads::side_by_side;

/// The c of the bound c·(|alpha|·Σ|a||b| + |beta·c| + |bias|) on the error before the rounding.
pub(crate) fn bound_factor(case: &Case) -> f64 {
    // A whole unit in the last place per term, because matrix units truncate their sums.
    let epsilon = match case.types.input {
        DType::F64 => f64::EPSILON,
        _ => f32::EPSILON.into(),
    };
    let mut factor = (case.k + 8) as f64 * epsilon;
    if case.types.precision == Precision::Tf32 && case.types.input == DType::F32 {
        factor += 1.0 / 512.0;
    }
    if case.weights.is_some() {
        // A quantised weight may be rounded to A's type.
        factor += match case.types.input {
            DType::F16 => 1.0 / 2048.0,
            DType::BF16 => 1.0 / 256.0,
            _ => 0.0,
        };
    }
    match case.activation {
        Activation::None | Activation::Relu => factor,
        // None of the others is steeper than 1.13.
        _ => 1.13 * factor + 16.0 * epsilon,
    }
}

/// The least and greatest output that is right. Both are NaN where only NaN is.
fn interval(expected: Expected, dtype: DType, factor: f64) -> [f64; 2] {
    match expected {
        Expected::Near { value, magnitude } if value.is_finite() && magnitude.is_finite() => {
            [value - factor * magnitude, value + factor * magnitude].map(|end| round(dtype, end))
        }
        Expected::Exact(value) | Expected::Near { value, .. } => [round(dtype, value); 2],
        Expected::Bits(bits) => [decode(dtype, bits); 2],
    }
}

fn is_right(bits: u64, expected: Expected, dtype: DType, factor: f64) -> bool {
    if let Expected::Bits(wanted) = expected {
        return bits == wanted;
    }
    let (got, [low, high]) = (decode(dtype, bits), interval(expected, dtype, factor));
    // A guard is NaN too, but shows that the element was never written.
    if low.is_nan() { got.is_nan() && bits != guard(dtype) } else { low <= got && got <= high }
}

fn element(case: &Case, [item, row, col]: [usize; 3]) -> String {
    match case.items() {
        1 => format!("C[{row}, {col}]"),
        _ => format!("C[{item}, {row}, {col}]"),
    }
}

/// The elements that one thread is worth starting for.
const SHARE: usize = 1 << 24;

/// What a look at part of an output found.
struct Findings {
    wrong: usize,
    first: Option<([usize; 3], u64, Expected)>,
    /// The corners of the box around the wrong elements.
    least: [usize; 3],
    most: [usize; 3],
    /// The changed places less the changed elements: over all the parts, the changed guards.
    strays: isize,
}

impl Findings {
    const NONE: Self =
        Self { wrong: 0, first: None, least: [usize::MAX; 3], most: [0; 3], strays: 0 };

    fn add(&mut self, other: Self) {
        self.wrong += other.wrong;
        self.first = self.first.or(other.first);
        self.least = std::array::from_fn(|axis| self.least[axis].min(other.least[axis]));
        self.most = std::array::from_fn(|axis| self.most[axis].max(other.most[axis]));
        self.strays += other.strays;
    }
}

/// Checks `after`, the output of `case`, which held `before` when the call began.
pub(crate) fn output(
    case: &Case,
    values: &dyn Values,
    before: &Buffer,
    after: &Buffer,
) -> Result<(), String> {
    let (dtype, factor) = (after.dtype, bound_factor(case));
    let parts = (after.len / SHARE).clamp(1, 32);
    let look = |part: usize| {
        let places = share(after.len, part, parts);
        let changed = places.filter(|&index| after.get(index) != before.get(index)).count();
        let mut found = Findings { strays: changed as isize, ..Findings::NONE };
        visit_part(after.layout, after.offset, [part, parts], |position, index| {
            let (bits, [item, row, col]) = (after.get(index), position);
            found.strays -= isize::from(bits != before.get(index));
            let expected = values.expected(item, row, col);
            if !is_right(bits, expected, dtype, factor) {
                let first = Some((position, bits, expected));
                found.add(Findings { wrong: 1, first, least: position, most: position, strays: 0 });
            }
        });
        found
    };
    let mut found = Findings::NONE;
    match parts {
        1 => found = look(0),
        _ => side_by_side((0..parts).map(|part| move || look(part)))
            .into_iter()
            .for_each(|part| found.add(part)),
    }
    let Findings { wrong, first, least, most, strays } = found;

    let mut faults = Vec::new();
    if let Some((position, bits, expected)) = first {
        let got = match decode(dtype, bits) {
            _ if bits == guard(dtype) => "unwritten".to_owned(),
            got => format!("{got:?}"),
        };
        let wanted = match (expected, interval(expected, dtype, factor)) {
            (Expected::Bits(wanted), [value, _]) => {
                format!("{value:?} (bits {wanted:#x}, not {bits:#x})")
            }
            (_, [low, high]) if low < high => format!("{low:?} to {high:?}"),
            (_, [value, _]) => format!("{value:?}"),
        };
        faults.push(format!(
            "{} is {got}, expected {wanted}; {wrong} of {} elements are wrong, within {} to {}",
            element(case, position),
            case.items() * case.m * case.n,
            element(case, least),
            element(case, most),
        ));
    }
    if strays != 0 {
        faults.push(stray_writes(case, before, after));
    }
    if faults.is_empty() { Ok(()) } else { Err(faults.join("; ")) }
}

/// Describes the changed guards, the first by the element that lies before it.
fn stray_writes(case: &Case, before: &Buffer, after: &Buffer) -> String {
    let mut is_element = vec![false; after.len];
    visit(after.layout, after.offset, |_, index| is_element[index] = true);
    let mut strays = (0..after.len).filter(|&i| !is_element[i] && after.get(i) != before.get(i));
    let stray = strays.next().unwrap_or_default();
    let mut nearest = None;
    visit(after.layout, after.offset, |position, index| {
        let candidate = (index > stray, index.abs_diff(stray), position);
        nearest = Some(nearest.map_or(candidate, |nearest| candidate.min(nearest)));
    });
    let place = nearest.map_or(String::new(), |(is_before, distance, position)| {
        let side = if is_before { "before" } else { "past" };
        format!(" {distance} {side} {}", element(case, position))
    });
    let (value, count) = (decode(after.dtype, after.get(stray)), strays.count() + 1);
    format!("wrote {value:?} outside the output, to the guard{place}; guards changed: {count}")
}

/// Checks that a second run of the same call gave the same bits.
pub(crate) fn repeated(case: &Case, first: &Buffer, second: &Buffer) -> Result<(), String> {
    if first.bytes() == second.bytes() {
        return Ok(());
    }
    let mut place = "a guard".to_owned();
    let mut found = false;
    visit(first.layout, first.offset, |position, index| {
        if !found && first.get(index) != second.get(index) {
            let [x, y] = [first, second].map(|run| decode(run.dtype, run.get(index)));
            (found, place) = (true, format!("{} ({x:?}, then {y:?})", element(case, position)));
        }
    });
    Err(format!("the same call gave different bits in {place}"))
}
