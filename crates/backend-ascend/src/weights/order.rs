//! The column order of one matrix of reordered weights, as the picks that `reorder.cpp` reads.
//!
//! Each span of A's columns has a row of k picks. The pick of a place names its column within that
//! span, counted from [`REORDER_HEAD`], or is 0 if the column lies in another.

use crossgemm_api::{Error, Result};

use crate::kernel::{REORDER_HEAD, REORDER_SPAN};

/// The picks, and the work of following them, grow with the square of k.
const MAX_K: usize = 8 * REORDER_SPAN;

pub fn check(k: usize) -> Result<()> {
    match k <= MAX_K {
        true => Ok(()),
        false => Err(Error::unsupported(format!("no kernel reorders more than {MAX_K} columns"))),
    }
}

pub fn bytes(k: usize) -> usize {
    k.div_ceil(REORDER_SPAN) * k * 4
}

/// Writes `order`, the column of each place, into `picks` that are all 0.
pub fn fill(picks: &mut [u8], order: &[u32]) {
    for (place, &column) in order.iter().enumerate() {
        let (span, within) = (column as usize / REORDER_SPAN, column as usize % REORDER_SPAN);
        let pick = (REORDER_HEAD + within) as u32;
        picks[(span * order.len() + place) * 4..][..4].copy_from_slice(&pick.to_ne_bytes());
    }
}

/// The column that a place holds.
pub fn column(picks: &[u8], k: usize, place: usize) -> usize {
    let in_span = |span: usize| {
        let pick = u32::from_ne_bytes(std::array::from_fn(|it| picks[(span * k + place) * 4 + it]));
        Some(span * REORDER_SPAN + (pick as usize).checked_sub(REORDER_HEAD)?)
    };
    (0..k.div_ceil(REORDER_SPAN)).find_map(in_span).expect("each place has a pick in one span")
}
