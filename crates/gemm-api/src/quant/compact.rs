//! A copy of a quantised matrix in host memory, for a back end that cannot pack it.

use super::source::resize;
use super::{Reader, Rows, Scheme, Source};
use crate::Result;

#[derive(Debug)]
pub(crate) struct Compact {
    shape: [usize; 2],
    matrices: usize,
    scheme: Scheme,
    column_order: Option<Vec<u32>>,
    /// Row after row. Codes of up to 4 bits share a byte, the first in its low half.
    codes: Vec<u8>,
    /// Those of [`Rows`], each in its own type.
    numbers: [Vec<u8>; 4],
}

impl Compact {
    pub fn new(mut reader: Reader) -> Result<Self> {
        let (shape @ [n, k], scheme) = (reader.shape(), reader.scheme());
        let (column_order, (codes, numbers)) =
            (reader.column_order().map(Vec::from), Default::default());
        let mut copy =
            Self { shape, matrices: reader.matrices(), scheme, column_order, codes, numbers };
        let (row_bytes, kinds) = (copy.row_bytes(), scheme.numbers(k));
        resize(&mut copy.codes, n * row_bytes)?;
        for (bytes, (kind, each)) in copy.numbers.iter_mut().zip(kinds) {
            resize(bytes, n * each * kind.size())?;
        }
        for first in (0..n).step_by(Reader::ROWS) {
            let rows = reader.read(first, Reader::ROWS.min(n - first))?;
            let places = copy.codes[first * row_bytes..].chunks_mut(row_bytes);
            for (codes, bytes) in rows.codes.chunks(k).zip(places) {
                if scheme.bits > 4 {
                    bytes.copy_from_slice(codes);
                } else {
                    let join = |pair: &[u8]| pair[0] | pair.get(1).map_or(0, |high| high << 4);
                    codes.chunks(2).zip(bytes).for_each(|(pair, byte)| *byte = join(pair));
                }
            }
            for ((values, bytes), (kind, each)) in
                rows.numbers.iter().zip(&mut copy.numbers).zip(kinds)
            {
                kind.write(values, &mut bytes[first * each * kind.size()..]);
            }
        }
        Ok(copy)
    }

    fn row_bytes(&self) -> usize {
        if self.scheme.bits > 4 { self.shape[1] } else { self.shape[1].div_ceil(2) }
    }

    pub fn bytes(&self) -> usize {
        self.numbers.iter().chain([&self.codes]).map(Vec::len).sum()
    }
}

impl Source for Compact {
    fn shape(&self) -> [usize; 2] {
        self.shape
    }

    fn matrices(&self) -> usize {
        self.matrices
    }

    fn scheme(&self) -> Scheme {
        self.scheme
    }

    fn column_order(&self) -> Option<&[u32]> {
        self.column_order.as_deref()
    }

    fn read(&self, first: usize, rows: Rows) -> Result<()> {
        let (k, row_bytes) = (self.shape[1], self.row_bytes());
        let stored = self.codes[first * row_bytes..].chunks(row_bytes);
        for (codes, bytes) in rows.codes.chunks_mut(k).zip(stored) {
            if self.scheme.bits > 4 {
                codes.copy_from_slice(bytes);
            } else {
                codes
                    .iter_mut()
                    .enumerate()
                    .for_each(|(i, it)| *it = bytes[i / 2] >> (i % 2 * 4) & 15);
            }
        }
        let stored = self.numbers.iter().zip(self.scheme.numbers(k));
        for (values, (bytes, (kind, each))) in rows.numbers.into_iter().zip(stored) {
            kind.read(&bytes[first * each * kind.size()..], values);
        }
        Ok(())
    }
}
