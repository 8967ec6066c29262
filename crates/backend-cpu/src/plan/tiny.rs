//! Which products are too small for a plan to pay, and the few choices that they get instead.

use crate::kernel_set::KernelSet;

/// Whether one product runs without a plan. `dense_b` says that B has consecutive columns.
#[inline(always)]
pub fn needs_no_plan(set: &KernelSet, m: usize, n: usize, k: usize, dense_b: bool) -> bool {
    is_tiny(m, n, k)
        || is_thin(m, n, k)
        || if dense_b { is_small(set, m, n, k) } else { is_long(set, m, n, k) }
}

/// Whether a product is no more work than a cube of 64, whose matrices of f32 fit the first-level
/// cache. Tiles do the work of at least 16 rows and columns, in time or in cache lines.
#[inline(always)]
pub fn is_tiny(m: usize, n: usize, k: usize) -> bool {
    let sides = m.wrapping_sub(1) | n.wrapping_sub(1) | k.wrapping_sub(1);
    sides < 16 || (sides < 4096 && k <= 256 && m.max(16) * n.max(16) * k.max(8) <= 1 << 18)
}

/// Whether a product of a few rows or columns is little work, however long they are.
#[inline(always)]
fn is_thin(m: usize, n: usize, k: usize) -> bool {
    let work = m.saturating_mul(n).saturating_mul(k);
    m.min(n) <= 4 && (1..=1 << 15).contains(&work)
}

/// Whether a larger product is still too little for a second thread, and near enough to a cube
/// that a plan would do no better than tiles in place.
#[inline(always)]
fn is_small(set: &KernelSet, m: usize, n: usize, k: usize) -> bool {
    [m, n, k].iter().all(|side| (32..=128).contains(side)) && m * set.vectors_for(n) * k < 60_000
}

/// Whether so many lanes of a tile would be idle that a plan finds something faster.
#[inline(always)]
pub fn is_narrow(m: usize, n: usize, k: usize) -> bool {
    n < 6 && 4 * n < k && m > 16 && m * k > 512
}

/// Whether a B with consecutive columns has so few that dot products pay for a copy.
#[inline(always)]
pub fn pays_to_transpose_b(m: usize, n: usize, k: usize) -> bool {
    n < 6 && k >= 24 && m.max(8) * k >= 512
}

/// Whether copying a B without consecutive columns costs less than dot products would.
#[inline(always)]
pub fn pays_to_copy_b(set: &KernelSet, m: usize, n: usize, k: usize) -> bool {
    if m <= 4 {
        return k < 4 * m.max(2) || (m > 2 && n * k <= 256);
    }
    // In sixteenths of a cycle. A dot product ends by adding up its lanes; a tile has idle ones.
    let (vectors, padded) = (set.vectors_for(k), set.vectors_for(n) * set.lanes);
    vectors * padded * (8 * m + 112) <= m * n.next_multiple_of(4) * (9 * vectors + 32)
}

/// Whether a product of long rows and columns is no more work than a cube of 64, and best done in
/// dot products.
#[inline(always)]
fn is_long(set: &KernelSet, m: usize, n: usize, k: usize) -> bool {
    let work = m.max(4).saturating_mul(n.max(4)).saturating_mul(k);
    k > 256 && m > 1 && n > 1 && work <= 1 << 18 && !pays_to_copy_b(set, m, n, k)
}
