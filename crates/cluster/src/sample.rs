//! Hashes of a few elements, which tell a stale copy on one node apart.

use crossgemm::Result;
use crossgemm::quant::{Reader, Source};

pub fn hash(bytes: &[u8]) -> String {
    let mix = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    format!("the sample hash {:016x}", bytes.iter().fold(1, mix))
}

/// Of the first and the last row of quantised weights.
pub fn hash_quantised(source: &dyn Source) -> Result<String> {
    let (mut reader, [n, k]) = (Reader::new(source)?, source.shape());
    let mut rows = vec![0.0; 2 * k];
    for (index, row) in [0, n.saturating_sub(1)].into_iter().zip(rows.chunks_mut(k.max(1))).take(n)
    {
        reader.decode(index, row)?;
    }
    Ok(hash(bytemuck::cast_slice(&rows)))
}
