//! Which kernel suits one row of f32 or f64 against a B that is read in place, n columns by k rows. A
//! matrix times a vector is the same, transposed.

use super::threads_for_cached;
use crate::kernel_set::{DotFn, KernelSet};
use crate::kernels::short::{AXPY_VECTORS, DOT_VECTORS};
use crate::strided::Strided;

/// Whether a product has a vector, and reads too little for a second thread.
#[inline(always)]
pub fn is_small_gemv(set: &KernelSet, m: usize, n: usize, k: usize) -> bool {
    let bytes = m.saturating_add(n).saturating_mul(k).saturating_mul(set.b_size);
    m.min(n) == 1 && k > 1 && threads_for_cached(bytes as f32, &|| 2) == 1
}

/// A quick test for sizes below every limit of [`gemv_kernel`]. Such products have no time for its own.
#[inline(always)]
pub fn is_too_small(set: &KernelSet, n: usize, k: usize) -> bool {
    n < set.lanes && k <= 64
}

/// The kernel for a B in a cache, and the bytes between the lines that it reads. With little of
/// either n or k, there is none: tiles or plain dot products start faster.
#[inline(always)]
pub fn gemv_kernel(set: &KernelSet, n: usize, k: usize, b: Strided) -> Option<(DotFn, isize)> {
    let (kernels, size) = (set.in_place.as_ref()?, set.b_size as isize);
    if b.row == size {
        let long = is_long_dot(set, k).then_some(kernels.aligned_dots);
        short_dots(set, n, k).or(long).zip(Some(b.column))
    } else if b.column == size {
        let is_wide = n >= 256 || (n * set.b_size >= 512 && k >= 64);
        short_axpys(set, n, k).or(is_wide.then_some(kernels.aligned_axpys)).zip(Some(b.row))
    } else {
        None
    }
}

/// Whether dot products of `k` terms are long enough for a kernel with several sums for each.
#[inline(always)]
pub fn is_long_dot(set: &KernelSet, k: usize) -> bool {
    k.saturating_mul(set.b_size) > 512
}

/// The kernel for columns of consecutive elements, if they are many and short.
#[inline(always)]
pub fn short_dots(set: &KernelSet, n: usize, k: usize) -> Option<DotFn> {
    let many = if k < 8 { set.lanes } else { 64 };
    let suits = n >= many && (2..=DOT_VECTORS * set.lanes).contains(&k);
    set.in_place.as_ref()?.short_dots.filter(|_| suits)
}

/// The kernel for rows of consecutive elements, if they are many and short.
#[inline(always)]
pub fn short_axpys(set: &KernelSet, n: usize, k: usize) -> Option<DotFn> {
    let suits = k >= 96 && (2..=AXPY_VECTORS * set.lanes).contains(&n);
    set.in_place.as_ref()?.short_axpys.filter(|_| suits)
}
