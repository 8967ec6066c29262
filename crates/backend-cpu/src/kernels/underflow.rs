//! Whether blocks of bf16 could meet a subnormal number, which the dot-product instructions flush.

/// Packed rows of bf16. Their start, their length and the way between them are whole vectors.
pub struct Rows {
    pub first: *const u8,
    pub count: usize,
    pub bytes: usize,
    pub stride: usize,
}

/// A bound from below on the exponent fields of the elements that are not zero.
#[inline(always)]
pub unsafe fn least_exponent(rows: &Rows) -> u16 {
    let mut least = u16::MAX;
    for row in 0..rows.count {
        // SAFETY: the caller's rows have been written, and are aligned.
        let elements: &[u16] = unsafe {
            std::slice::from_raw_parts(rows.first.add(row * rows.stride).cast(), rows.bytes / 2)
        };
        // Without its sign and less one, a zero is the greatest of all. Without an early exit, this
        // loop is vectorised.
        for element in elements {
            least = least.min((element << 1).wrapping_sub(1));
        }
    }
    least >> 8
}

/// Whether no element, product or sum is subnormal, given the [`least_exponent`] of each operand.
///
/// An element with the field e is a multiple of 2^(e − 134). So every product, and every sum of
/// products however it is rounded, is a multiple of 2^(a + b − 268), and the least normal f32 is 2⁻¹²⁶.
pub fn stays_normal(a: u16, b: u16) -> bool {
    a > 0 && b > 0 && a + b >= 268 - 126
}
