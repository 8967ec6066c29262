//! The size of the panels that fit a rank's memory. k is never cut.

use anyhow::{Result, ensure};
use crossgemm::Layout;
use crossgemm_broadcast::Matmul;
use crossgemm_command::run::Panels;
use crossgemm_tensor_files::Bytes;

/// Beside a B that stays in memory, larger panels of A and C would gain nothing.
const ENOUGH: usize = 256 << 20;

/// The panels whose A, B and C fit in `budget` bytes, and whether B fits twice, as it must for a
/// moment to be packed. An element of an input takes `input` bytes, and one of C `element`. If B
/// is quantised it cannot be cut, and takes `packed` bytes.
pub fn fit(
    matmul: &Matmul,
    gated: bool,
    [input, element]: [usize; 2],
    packed: Option<usize>,
    budget: usize,
) -> Result<(Panels<'_>, bool)> {
    let mut panels = Panels::whole(matmul, gated);
    let ([.., m, n, k], [a, b, _]) = (panels.whole, matmul.layouts());
    let (m, n) = (m.max(1), n.max(1));
    // The bytes of a row of A, and of what B has for one column of C.
    let line = k.saturating_mul(input);
    let column = line.saturating_mul(1 + usize::from(gated));
    let row = |cols: usize| line.saturating_add(cols.saturating_mul(element));
    let whole = packed.unwrap_or(column.saturating_mul(n));
    if whole <= budget / 4 * 3 && row(n) <= budget - whole {
        let room = (budget - whole).min(ENOUGH);
        let height = (room / row(n)).clamp(1, m);
        // An input that all items share is held once.
        let is_shared = |input: Layout| input.batch_stride() == 0 && input.outer_stride() == 0;
        let shared = if is_shared(a) { m.saturating_mul(line) } else { 0 };
        let item = (m.saturating_mul(row(n)) - shared).saturating_add(if is_shared(b) {
            0
        } else {
            whole
        });
        let rows =
            if height < m { height } else { m * (room.saturating_sub(shared) / item).max(1) };
        panels.fit(2, rows * n);
        return Ok((panels, whole <= budget / 2));
    }
    ensure!(
        packed.is_none(),
        "the quantised B takes {}, and is never cut, but the memory budget is {}; raise --memory",
        Bytes(whole as u64),
        Bytes(budget as u64)
    );
    // All of B is read again for each strip of A, so they get half each.
    let least = column.saturating_add(element);
    ensure!(
        least <= budget / 2,
        "a row of A and a column of B need {}, but the memory budget is {}, and k is never split; \
         raise --memory",
        Bytes((least as u64).saturating_mul(2)),
        Bytes(budget as u64)
    );
    let cols = n.min(budget / 2 / least);
    panels.size = [1, 1, (budget - cols * column) / row(cols), cols, k];
    Ok((panels, false))
}

#[cfg(test)]
mod tests {
    use crossgemm_broadcast::{Strided, output_shape};

    use super::*;

    #[test]
    fn panels_keep_to_the_budget() {
        let shapes: [[&[usize]; 2]; 7] = [
            [&[37, 5], &[5, 23]],
            [&[9, 4, 5], &[9, 5, 6]],
            [&[9, 4, 5], &[5, 6]],
            [&[3, 1, 4, 5], &[7, 5, 2]],
            [&[5], &[6, 5, 40]],
            [&[20, 5], &[60, 5, 1]],
            [&[11, 1], &[1, 300]],
        ];
        for [a, b] in shapes {
            let c = Strided::row_major(&output_shape(a, b).unwrap());
            let matmul = Matmul::new(&Strided::row_major(a), &Strided::col_major(b), &c).unwrap();
            for (budget, gated) in [48, 100, 333, 700, 1500, 1 << 20]
                .into_iter()
                .flat_map(|it| [(it, false), (2 * it, true)])
            {
                let (panels, _) = fit(&matmul, gated, [4, 4], None, budget).unwrap();
                for panel in panels.all() {
                    let held = panel.a.count() + panel.b.count() + panel.c.count();
                    assert!(4 * held <= budget, "{a:?}: {:?} in {budget}", panels.size);
                }
            }
        }
    }
}
