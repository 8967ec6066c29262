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
    let last =
        (!rest.is_empty()).then(|| std::array::from_fn(|index| *rest.get(index).unwrap_or(&0)));
    whole.iter().copied().chain(last).map(|codes| {
        let quads: [u32; 4] =
            std::array::from_fn(|quad| u32::from_le_bytes(codes.as_chunks().0[quad]));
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
