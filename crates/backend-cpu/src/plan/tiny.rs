//! Which products are too small for a plan to pay, and the few choices that they get instead.

use crossgemm_api::Precision;
use crossgemm_api::backend::Spec;

use super::{seconds_for, threads_for};
use crate::caches::Caches;
use crate::job::Job;
use crate::kernel_set::KernelSet;
use crate::kernels::shallow::MAX_DEPTH;
use crate::scratch::ON_STACK;
use crate::strided::Strided;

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
    // Beyond 128, B must still fit L1.
    [m, n, k].iter().all(|side| (32..=256).contains(side))
        && m * set.vectors_for(n) * k < 60_000
        && (n.max(k) <= 128 || n * k * set.b_size <= 40 << 10)
}

/// The threads among which to share the rows of a product that is too large for [`is_small`], if
/// tiles in place still do better than a plan.
#[inline]
pub fn threads_in_place(
    set: &KernelSet,
    caches: Caches,
    job: &Job,
    thread_limit: &dyn Fn() -> usize,
) -> Option<usize> {
    let Job { m, n, k, b, .. } = *job;
    // Rows that lie a multiple of 512 bytes apart share too few sets of L1.
    let suits = [m, n, k].iter().all(|side| (32..=256).contains(side))
        && b.row % 512 != 0
        && b.row.unsigned_abs().saturating_mul(k) <= caches.l2 / 2;
    let threads = || threads_for((m * set.vectors_for(n) * k / 2) as f32, thread_limit);
    suits.then(threads).filter(|threads| 32 * threads <= m)
}

/// The time of a small product, which a plan made only for an estimate would add much to.
#[inline]
pub fn small_seconds(set: &KernelSet, spec: &Spec) -> Option<f64> {
    let [outer, batch, m, n] = spec.extent();
    let is_plain = set.direct
        && outer == 1
        && batch == 1
        && spec.operand_count() == 3
        && spec.precision() == Precision::Native;
    (is_plain && is_small(set, m, n, spec.k()))
        .then(|| seconds_for((m * set.vectors_for(n) * spec.k() / 2) as f32, 0.0, 1))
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

/// The last columns of a product that are better taken as dot products than in a nearly empty vector.
#[inline(always)]
pub fn stragglers(set: &KernelSet, m: usize, n: usize, k: usize) -> usize {
    // In half cycles. A dot product ends by adding up its lanes, and its column may need a copy.
    let left = n & (set.lanes - 1);
    let dots = left * (m * (set.vectors_for(k) + 6) + 2 * k) + 200;
    if left <= 4 && n > left && k * set.b_size <= ON_STACK / 4 && dots < m * k { left } else { 0 }
}

/// The rows of C in a product of few terms, which has a kernel for each kind.
#[derive(Clone, Copy, PartialEq)]
pub enum Rows {
    Short,
    Long,
}

/// Which shallow kernel is faster than tiles, if either is.
#[inline(always)]
pub fn shallow_rows(
    set: &KernelSet,
    [m, n, k]: [usize; 3],
    a: Strided,
    c: Strided,
) -> Option<Rows> {
    if k > MAX_DEPTH || m < 16 {
        return None;
    }
    let size = set.acc_size as isize;
    let has_no_gaps = |it: Strided, columns: usize| {
        it.row == size * columns as isize && (it.column == size || columns == 1)
    };
    if k == 1 && n >= 16 * set.lanes {
        return Some(Rows::Long);
    }
    let fits = 2 * n.max(k) <= set.lanes && set.in_place.as_ref()?.short_rows.is_some();
    (fits && m >= 256 && has_no_gaps(a, k) && has_no_gaps(c, n)).then_some(Rows::Short)
}
