//! Taking codes out of bytes and words, and putting them in the order of their groups.

use crossgemm_api::Result;

use crate::Tensor;

/// The values of FP4's codes.
pub const E2M1: [f32; 16] =
    [0., 0.5, 1., 1.5, 2., 3., 4., 6., -0., -0.5, -1., -1.5, -2., -3., -4., -6.];

/// The eight nibbles of a word, from the lowest up, each in a byte of its own.
#[inline(always)]
pub fn spread_nibbles(word: u32) -> u64 {
    let halves = (u64::from(word) | u64::from(word) << 16) & 0x0000_ffff_0000_ffff;
    let bytes = (halves | halves << 8) & 0x00ff_00ff_00ff_00ff;
    (bytes | bytes << 4) & 0x0f0f_0f0f_0f0f_0f0f
}

/// Fills `codes` from `bytes`, in which they lie from the lowest bits up. `bits` is 2, 4 or 8.
#[inline(always)]
pub fn unpack(bits: u32, bytes: &[u8], codes: &mut [u8]) {
    let done = match bits {
        8 => return codes.copy_from_slice(&bytes[..codes.len()]),
        4 => {
            for (pair, byte) in codes.as_chunks_mut().0.iter_mut().zip(bytes) {
                *pair = [byte & 15, byte >> 4];
            }
            codes.len() / 2 * 2
        }
        _ => {
            for (four, &byte) in codes.as_chunks_mut().0.iter_mut().zip(bytes) {
                let halves = u32::from(byte) | u32::from(byte) << 12;
                *four = ((halves | halves << 6) & 0x0303_0303).to_le_bytes();
            }
            codes.len() / 4 * 4
        }
    };
    for (index, code) in codes.iter_mut().enumerate().skip(done) {
        let bit = index * bits as usize;
        *code = bytes[bit / 8] >> (bit % 8) & ((1 << bits) - 1);
    }
}

/// The columns sorted by the group that `g_idx` gives each, unless they are in that order already.
pub fn column_order(g_idx: Tensor, k: usize, group: usize) -> Result<Option<Vec<u32>>> {
    let groups = g_idx.integers(k)?;
    let mut order = Vec::from_iter(0..u32::try_from(k).map_err(|_| g_idx.unfit("be shorter"))?);
    order.sort_by_key(|&column| groups[column as usize]);
    if order.iter().enumerate().any(|(place, &it)| groups[it as usize] != (place / group) as i64) {
        return Err(g_idx.unfit(format_args!("give {group} columns to each group from 0 on")));
    }
    Ok((!order.is_sorted()).then_some(order))
}

/// Puts each row of `codes` in the `order`, if there is one.
pub fn reorder(order: Option<&[u32]>, codes: &mut [u8]) {
    let Some(order) = order else { return };
    let mut stored = vec![0; order.len()];
    for row in codes.chunks_mut(order.len()) {
        stored.copy_from_slice(row);
        row.iter_mut().zip(order).for_each(|(code, &column)| *code = stored[column as usize]);
    }
}
