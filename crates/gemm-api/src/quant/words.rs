//! Codes in the 32-bit words that the built-in kernels take apart.
//!
//! A *quad* is four consecutive codes, one in each byte of a word, and four quads take these words:
//!
//! | Bits | Words |
//! |---|---|
//! | 4 | quads 0 and 1 in the low and high nibbles; quads 2 and 3 likewise |
//! | 6 | those, then the top two bits of quads 0 to 3, from the lowest bits up |
//! | 8 | one for each quad |

/// The 2, 3 or 4 words of each 16 codes, the last of which are padded with zeros.
#[inline(always)]
pub fn words<const WORDS: usize>(codes: &[u8]) -> impl Iterator<Item = [u32; WORDS]> {
    let (whole, rest) = codes.as_chunks::<16>();
    // As one number, the codes are not moved a byte at a time.
    let last =
        (!rest.is_empty()).then(|| rest.iter().rfold(0, |all, &code| all << 8 | u128::from(code)));
    whole.iter().map(|codes| u128::from_le_bytes(*codes)).chain(last).map(|codes| {
        let quads: [u32; 4] = std::array::from_fn(|quad| (codes >> (32 * quad)) as u32);
        let low = |quad: usize| quads[quad] & 0x0f0f_0f0f;
        std::array::from_fn(|index| match (WORDS, index) {
            (4, _) => quads[index],
            (_, 2) => {
                (0..4).fold(0, |word, quad| word | (quads[quad] >> 4 & 0x0303_0303) << (2 * quad))
            }
            _ => low(2 * index) | low(2 * index + 1) << 4,
        })
    })
}
