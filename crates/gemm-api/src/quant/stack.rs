//! Reading rows back from weights that a back end has packed matrix by matrix.

use crate::{Error, Result};

/// Cuts `values`, which are to hold whole rows from row `first` of a stack of `matrices` n×k weights on,
/// where one matrix ends and the next starts. `read` gets each matrix, its first row and its values.
pub fn each_matrix(
    [matrices, n, k]: [usize; 3],
    mut first: usize,
    mut values: &mut [f32],
    mut read: impl FnMut(usize, usize, &mut [f32]) -> Result<()>,
) -> Result<()> {
    let (all, end) = (matrices * n, first.saturating_add(values.len() / k));
    if end > all {
        return Err(Error::invalid(format!("the weights have {all} columns, not {first}..{end}")));
    }
    while first < end {
        let (count, own) = ((n - first % n).min(end - first), first % n);
        let (part, rest) = values.split_at_mut(count * k);
        read(first / n, own, part)?;
        (first, values) = (first + count, rest);
    }
    Ok(())
}
