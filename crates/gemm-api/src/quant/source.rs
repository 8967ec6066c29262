//! Reading a quantised matrix, and the definition of its values.

use std::mem::take;

use super::{Codebook, Scheme, Shift};
use crate::{Error, ErrorKind, Result};

/// A quantised matrix, wherever and however it is stored.
pub trait Source: Send + Sync {
    /// n and k.
    fn shape(&self) -> [usize; 2];

    /// How many matrices it stacks, such as the experts of a layer. Each has an equal share of the rows.
    fn matrices(&self) -> usize {
        1
    }

    /// Its encoding.
    fn scheme(&self) -> Scheme;

    /// The column of the matrix that each place of a row holds, where groups are not runs of
    /// columns. Activations are gathered in the same order. A stack has k entries for each matrix.
    fn column_order(&self) -> Option<&[u32]> {
        None
    }

    /// Fills `rows` from row `first` on. They are within the matrix.
    fn read(&self, first: usize, rows: Rows) -> Result<()>;
}

/// Consecutive rows of a [`Source`]. Each array is in row-major order.
#[derive(Debug)]
#[non_exhaustive]
pub struct Rows<'a> {
    /// How many.
    pub count: usize,
    /// One for each weight.
    pub codes: &'a mut [u8],
    /// The scales, shifts, super-scales and super-offsets, as [`Scheme::numbers`] counts them.
    pub numbers: [&'a mut [f32]; 4],
}

impl<'a> Rows<'a> {
    /// Takes off its first `count` rows, or all that it has.
    #[doc(hidden)]
    pub fn split_off(&mut self, count: usize) -> Self {
        fn front<'a, T>(all: &mut &'a mut [T], count: usize, of: usize) -> &'a mut [T] {
            let length = all.len() / of.max(1) * count;
            all.split_off_mut(..length).unwrap_or_default()
        }
        let (count, of) = (count.min(self.count), self.count);
        self.count -= count;
        let numbers = self.numbers.each_mut().map(|numbers| front(numbers, count, of));
        Self { count, codes: front(&mut self.codes, count, of), numbers }
    }

    /// Declines FP8 codes that stand for an infinity or a NaN, for kernels that would misread them.
    #[doc(hidden)]
    pub fn require_finite(&self, scheme: Scheme) -> Result<()> {
        let is_fp8 = matches!(scheme.codebook, Codebook::E4M3 | Codebook::E5M2);
        if is_fp8
            && !scheme
                .value(self.codes.iter().fold(0, |most, code| most.max(code & 0x7f)))
                .is_finite()
        {
            return Err(Error::unsupported("no kernel decodes an FP8 infinity or NaN"));
        }
        Ok(())
    }
}

/// Reads a [`Source`] and checks what it gives. A clone serves another thread.
#[derive(Clone)]
pub struct Reader<'a> {
    source: &'a dyn Source,
    /// The source's row that is its first.
    top: usize,
    shape: [usize; 2],
    matrices: usize,
    scheme: Scheme,
    column_order: Option<&'a [u32]>,
    codes: Vec<u8>,
    numbers: [Vec<f32>; 4],
}

impl std::fmt::Debug for Reader<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("Reader");
        fields.field("shape", &self.shape).field("scheme", &self.scheme).finish_non_exhaustive()
    }
}

impl<'a> Reader<'a> {
    /// Rows that are worth reading at a time.
    #[doc(hidden)]
    pub const ROWS: usize = 64;

    /// Checks the shape, the scheme and the order of the columns, which then stay as they are.
    pub fn new(source: &'a dyn Source) -> Result<Self> {
        let (shape @ [n, k], scheme) = (source.shape(), source.scheme());
        // Padded and in f32, the matrix can still be counted in bytes.
        if n == 0
            || k == 0
            || n.checked_mul(k).is_none_or(|count| count > isize::MAX as usize >> 16)
        {
            return Err(Error::invalid(format!("a quantised matrix cannot be {n}×{k}")));
        }
        scheme.check(k)?;
        let (matrices, column_order) = (source.matrices(), source.column_order());
        if matrices == 0 || !n.is_multiple_of(matrices) {
            return Err(Error::invalid(format!("{n} rows do not make {matrices} matrices")));
        }
        let is_permutation = |order: &[u32]| {
            let mut sorted = order.to_vec();
            sorted.sort_unstable();
            sorted.into_iter().map(|column| column as usize).eq(0..k)
        };
        if column_order
            .is_some_and(|it| it.len() != matrices * k || !it.chunks(k).all(is_permutation))
        {
            return Err(Error::invalid("the order of the columns does not have each one once"));
        }
        let (codes, numbers) = Default::default();
        Ok(Self { source, top: 0, shape, matrices, scheme, column_order, codes, numbers })
    }

    /// As [`Source::matrices`].
    pub fn matrices(&self) -> usize {
        self.matrices
    }

    /// A reader for each matrix of the stack.
    #[doc(hidden)]
    pub fn split(&self) -> impl Iterator<Item = Self> {
        let shape @ [n, k] = [self.shape[0] / self.matrices, self.shape[1]];
        (0..self.matrices).map(move |index| Self {
            top: self.top + index * n,
            shape,
            matrices: 1,
            column_order: self.column_order.map(|order| &order[index * k..][..k]),
            ..self.clone()
        })
    }

    /// n and k, neither of which is 0.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// The encoding.
    pub fn scheme(&self) -> Scheme {
        self.scheme
    }

    /// As [`Source::column_order`]; a permutation of 0..k for each matrix.
    pub fn column_order(&self) -> Option<&'a [u32]> {
        self.column_order
    }

    /// `count` rows from row `first` on. Codes and zero points have no more than the scheme's bits,
    /// and the other numbers are finite.
    pub fn read(&mut self, first: usize, count: usize) -> Result<Rows<'_>> {
        let ([n, k], mut codes, mut numbers) =
            (self.shape, take(&mut self.codes), take(&mut self.numbers));
        resize(&mut codes, count.min(n) * k)?;
        for (numbers, (_, each)) in numbers.iter_mut().zip(self.scheme.numbers(k)) {
            resize(numbers, count.min(n) * each)?;
        }
        self.read_into(first, &mut rows(count, &mut codes, &mut numbers))?;
        (self.codes, self.numbers) = (codes, numbers);
        Ok(rows(count, &mut self.codes, &mut self.numbers))
    }

    /// [`Reader::read`], into the caller's memory.
    pub(super) fn read_into(&self, first: usize, rows: &mut Rows) -> Result<()> {
        let ([n, _], scheme, count) = (self.shape, self.scheme, rows.count);
        if first > n || count > n - first {
            return Err(Error::invalid(format!(
                "{n} rows do not have {count} from row {first} on"
            )));
        }
        let numbers = rows.numbers.each_mut().map(|numbers| &mut **numbers);
        self.source.read(self.top + first, Rows { count, codes: rows.codes, numbers })?;

        // Without an early exit, these loops are vectorised.
        let all = |numbers: &[f32], holds: fn(f32, f32) -> bool, limit| {
            numbers.iter().fold(true, |all, &number| all & holds(number, limit))
        };
        let (codes, [_, shifts, super_scales, _]) = (1u32 << scheme.bits, &rows.numbers);
        let fault = if u32::from(rows.codes.iter().fold(0, |bits, code| bits | code)) >= codes {
            "a code with too many bits"
        } else if !rows.numbers.iter().all(|it| all(it, |x, most| x.abs() <= most, f32::MAX)) {
            "a scale or an offset that is infinite or NaN"
        } else if scheme.shift == Shift::ZeroPoint
            && !all(shifts, |x, end| x < end && f32::from(x as u8) == x, codes as f32)
        {
            "a zero point that is not a code"
        } else if scheme.super_groups.is_some_and(|it| it.divides) && super_scales.contains(&0.0) {
            "a scale that divides by 0"
        } else {
            return Ok(());
        };
        Err(Error::invalid(format!("rows {first} to {} have {fault}", first + count - 1)))
    }

    /// Writes the values of whole rows from row `first` on, with the columns in the matrix's own
    /// order. This is the definition that back ends are held to.
    pub fn decode(&mut self, first: usize, values: &mut [f32]) -> Result<()> {
        let ([n, k], scheme, orders) = (self.shape, self.scheme, self.column_order);
        let each = n / self.matrices;
        let [(_, groups), _, (_, super_groups), _] = scheme.numbers(k);
        let codebook: [f32; 256] = std::array::from_fn(|code| scheme.value(code as u8));
        for (index, values) in values.chunks_mut(Self::ROWS * k).enumerate() {
            let Rows { codes, numbers: [scales, shifts, super_scales, super_offsets], .. } =
                self.read(first + index * Self::ROWS, values.len() / k)?;
            for (row, (codes, values)) in codes.chunks(k).zip(values.chunks_mut(k)).enumerate() {
                let order = orders.map(|it| &it[(first + index * Self::ROWS + row) / each * k..]);
                for (group, codes) in codes.chunks(scheme.group).enumerate() {
                    let (own, start) = (row * groups + group, group * scheme.group);
                    let (mut scale, mut shift) = (scales[own], *shifts.get(own).unwrap_or(&0.0));
                    if let Some(level) = scheme.super_groups {
                        let own = row * super_groups + start / level.length;
                        let factor = super_scales[own];
                        scale = if level.divides { scale / factor } else { scale * factor };
                        shift *= super_offsets.get(own).unwrap_or(&1.0);
                    }
                    for (place, &code) in (start..).zip(codes) {
                        let number = codebook[usize::from(code)];
                        values[order.map_or(place, |it| it[place] as usize)] = match scheme.shift {
                            Shift::None => number * scale,
                            Shift::ZeroPoint => (number - shift) * scale,
                            Shift::Offset => number.mul_add(scale, shift),
                        };
                    }
                }
            }
        }
        Ok(())
    }
}

fn rows<'a>(count: usize, codes: &'a mut [u8], numbers: &'a mut [Vec<f32>; 4]) -> Rows<'a> {
    Rows { count, codes, numbers: numbers.each_mut().map(Vec::as_mut_slice) }
}

pub(super) fn resize<T: Copy + Default>(vector: &mut Vec<T>, len: usize) -> Result<()> {
    vector.try_reserve_exact(len.saturating_sub(vector.len())).map_err(|_| {
        Error::new(ErrorKind::OutOfMemory, "there is no host memory for the quantised weights")
    })?;
    vector.resize(len, T::default());
    Ok(())
}
