//! A mixture of experts whose result is known exactly.

use crossgemm_api::backend::{Memory, Operand, Role, Spec};
use crossgemm_api::{DType, Error, ErrorKind, Layout, Result};

use super::store::{Store, positions};
use crate::launch::{Entries, Launcher};
use crate::plan::Target;

const TOKENS: usize = 7;
const TOP_K: usize = 3;
const EXPERTS: usize = 5;
/// The widths of a token, of its hidden values, and of its output, which takes two tiles.
const WIDTHS: [usize; 3] = [3, 2, 4101];

/// Some pairs name -1 or 5, which do not exist, and none names expert 2.
fn expert([_, token, choice]: [usize; 3]) -> f64 {
    [0.0, 4.0, -1.0, 3.0, 1.0, 5.0, 4.0, 0.0][(token * TOP_K + choice) % 8]
}

fn weight([_, token, choice]: [usize; 3]) -> f64 {
    [0.5, -1.0, 2.0, 0.25][(token + choice) % 4]
}

/// The elements of the tokens (0), the gate (1), up (2) and down (3): from -2 to 2.
fn element(operand: usize, [item, row, col]: [usize; 3]) -> f64 {
    ((operand + 2 * item + row * (operand + 2) + col * (row + 1) + col / 11) % 5) as f64 - 2.0
}

fn expected([_, token, col]: [usize; 3]) -> f64 {
    let pairs = (0..TOP_K).map(|choice| [0, token, choice]);
    let pairs = pairs.filter(|&pair| (0.0..EXPERTS as f64).contains(&expert(pair)));
    let term = |pair, unit| {
        let expert = expert(pair) as usize;
        let times = |operand, p| element(0, [0, token, p]) * element(operand, [expert, p, unit]);
        let [gate, up] = [1, 2].map(|it| (0..WIDTHS[0]).map(|p| times(it, p)).sum::<f64>());
        weight(pair) * gate * up * element(3, [expert, unit, col])
    };
    pairs.flat_map(|pair| (0..WIDTHS[1]).map(move |unit| term(pair, unit))).sum()
}

/// Runs the layer. The outer error is the device's, and the inner one names a wrong element.
pub fn run(launcher: &Launcher, target: Target, entries: Entries) -> Result<Result<()>> {
    let [k, hidden, n] = WIDTHS;
    let rows = |width| Layout::row_major(TOKENS, width).batched(EXPERTS, 0);
    let stack = |k, n| Layout::col_major(k, n).stacked(EXPERTS);
    let mut stores = [
        Store::new(DType::F16, rows(k), &|at| element(0, at)),
        Store::new(DType::F16, stack(k, hidden), &|at| element(1, at)),
        Store::new(DType::F16, stack(k, hidden), &|at| element(2, at)),
        Store::new(DType::F16, stack(hidden, n), &|at| element(3, at)),
        Store::new(DType::I32, Layout::col_major(TOKENS, TOP_K), &expert),
        Store::new(DType::F32, Layout::row_major(TOKENS, TOP_K), &weight),
        Store::new(DType::F32, rows(n), &|_| f64::NAN),
    ];
    let [x, gate, up, down, experts, weights, y] =
        stores.each_mut().map(|store| store.operand(launcher, Memory::Device));
    let between = Operand::new(DType::F16, rows(hidden));
    let ends = Operand::new(DType::I32, Layout::row_major(1, EXPERTS));
    let products = [
        Spec::from_operands(x?, gate?, between)?.with_up(up?, None)?,
        Spec::from_operands(between, down?, y?)?,
    ];
    let products = products.map(|spec| spec.with_operand(Role::GroupEnds, ends).into());
    // SAFETY: each operand lies within a store of its own, which outlives the call.
    unsafe { launcher.mix(&products, [experts?, weights?], target, entries) }?;
    launcher.context.synchronize()?;

    let [.., y] = &mut stores;
    y.download()?;
    let wrong = positions(rows(n)).map(|at| (at, y.take(at))).find(|&(at, it)| it != expected(at));
    let outcome = match wrong {
        Some((at, found)) => Err(format!("C{at:?} is {found}, not {}", expected(at))),
        None => y.check_filler(),
    };
    Ok(outcome.map_err(|message| Error::new(ErrorKind::Device, message)))
}
