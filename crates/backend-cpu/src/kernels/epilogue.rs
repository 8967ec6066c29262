//! The epilogue: scaling, bias, activation and the one rounding, on accumulators still in cache.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use crossgemm_api::{Activation, DType};

use super::activation::Activate;
use crate::simd::{Bf16, F16, MAX_LANES, Plain, Sink, Source, Vector};
use crate::strided::Strided;

/// `C = activation(alpha * acc + beta * C + bias)`.
pub struct EpilogueBlock {
    /// Lanes, consecutive along a row or along a column. They may be C itself.
    pub acc: Strided,
    pub c: Strided,
    pub rows: usize,
    pub columns: usize,
    pub epilogue: Epilogue,
}

/// What happens to the accumulators on their way to C.
#[derive(Clone, Copy)]
pub struct Epilogue {
    pub alpha: f64,
    /// At zero, C is not read.
    pub beta: f64,
    /// As large as C, with a zero stride along one axis.
    pub bias: Option<(DType, Strided)>,
    pub activation: Activation,
}

impl Epilogue {
    pub const COPY: Self = Self { alpha: 1.0, beta: 0.0, bias: None, activation: Activation::None };

    /// The epilogue of the block that starts at an element.
    #[inline]
    pub fn starting_at(self, row: usize, column: usize) -> Self {
        Self { bias: self.bias.map(|(dtype, bias)| (dtype, bias.starting_at(row, column))), ..self }
    }

    #[inline]
    pub fn transposed(self) -> Self {
        Self { bias: self.bias.map(|(dtype, bias)| (dtype, bias.transposed())), ..self }
    }

    /// Whether it does more than the tile kernel can do itself.
    #[inline]
    pub fn is_fused(&self) -> bool {
        self.bias.is_some() || self.activation != Activation::None
    }
}

/// Reads a bias whose type is known only at run time.
pub trait Bias<V> {
    unsafe fn load(dtype: DType, from: *const u8, stride: isize, count: usize) -> V;
}

/// The bias has the lanes' type.
pub struct SameType;
/// The bias is f16, bf16 or f32.
pub struct AnyWidth<V>(PhantomData<V>);

impl<V: Vector> Bias<V> for SameType {
    #[inline(always)]
    unsafe fn load(_: DType, from: *const u8, stride: isize, count: usize) -> V {
        // SAFETY: the caller's elements are readable.
        unsafe { load::<Plain<V>>(from, stride, count) }
    }
}

impl<V: Vector> Bias<V> for AnyWidth<V>
where
    F16<V>: Source<Vector = V>,
    Bf16<V>: Source<Vector = V>,
{
    #[inline(always)]
    unsafe fn load(dtype: DType, from: *const u8, stride: isize, count: usize) -> V {
        // SAFETY: the caller's elements are readable and of type `dtype`.
        unsafe {
            match dtype {
                DType::F16 => load::<F16<V>>(from, stride, count),
                DType::BF16 => load::<Bf16<V>>(from, stride, count),
                DType::F32 => load::<Plain<V>>(from, stride, count),
                _ => unreachable!("a job's terms have the types of its outputs"),
            }
        }
    }
}

/// Copies `count` elements. Strides are in bytes.
#[inline(never)]
pub unsafe fn copy_strided<T: Copy>(
    from: *const u8,
    from_stride: isize,
    to: *mut u8,
    to_stride: isize,
    count: usize,
) {
    for i in 0..count as isize {
        // SAFETY: the caller gives `count` elements on each side, and those at `to` are aligned.
        unsafe {
            *to.offset(i * to_stride).cast::<T>() =
                from.offset(i * from_stride).cast::<T>().read_unaligned();
        }
    }
}

#[inline(always)]
unsafe fn load<S: Source>(from: *const u8, stride: isize, count: usize) -> S::Vector {
    // SAFETY: only the caller's `count` elements are read, and they fit a vector.
    unsafe {
        if stride == 0 {
            let same = [from.cast::<S::Element>().read_unaligned(); MAX_LANES];
            S::load(same.as_ptr().cast())
        } else if stride != S::SIZE as isize {
            let mut raw = MaybeUninit::<S::Vector>::zeroed();
            copy_strided::<S::Element>(
                from,
                stride,
                raw.as_mut_ptr().cast(),
                S::SIZE as isize,
                count,
            );
            S::load(raw.as_ptr().cast())
        } else if count == S::Vector::LANES {
            S::load(from)
        } else {
            S::load_part(from, count)
        }
    }
}

#[inline(always)]
unsafe fn store<S: Sink>(vector: S::Vector, to: *mut u8, stride: isize, count: usize) {
    // SAFETY: only the caller's `count` elements are written, and `S::store` fits a vector.
    unsafe {
        if stride != S::SIZE as isize {
            let mut raw = MaybeUninit::<S::Vector>::uninit();
            S::store(vector, raw.as_mut_ptr().cast());
            copy_strided::<S::Element>(raw.as_ptr().cast(), S::SIZE as isize, to, stride, count);
        } else if count == S::Vector::LANES {
            S::store(vector, to);
        } else {
            S::store_part(vector, to, count);
        }
    }
}

/// Rows finished together. Over the edge, the last row is repeated and the result dropped.
const ROWS: usize = 4;

/// Writes C as `S`, a vector of columns at a time.
#[inline(always)]
pub unsafe fn epilogue<S: Sink, B: Bias<S::Vector>, A: Activate<S::Vector>>(f: &EpilogueBlock) {
    let (lanes, width) = (S::Vector::LANES, size_of::<S::Vector>());
    let lane = width / lanes;
    let EpilogueBlock { acc, c, rows, columns, epilogue } = *f;
    let transposed = acc.column != lane as isize;
    let step = if transposed { lanes } else { ROWS };
    // SAFETY: every row and column is clamped to those that `f` describes.
    unsafe {
        let (alpha, beta) =
            (S::Vector::constant(epilogue.alpha), S::Vector::constant(epilogue.beta));
        let mut buffer = MaybeUninit::<[S::Vector; MAX_LANES]>::uninit();
        for top in (0..rows).step_by(step) {
            let height = step.min(rows - top);
            for column in (0..columns).step_by(lanes) {
                let count = lanes.min(columns - column);
                let mut block = acc.starting_at(top, column);
                if transposed {
                    let mut square = [S::Vector::zero(); MAX_LANES];
                    for i in 0..lanes {
                        square[i] =
                            S::Vector::load_bytes(block.at(0, i.min(count - 1)), height * lane);
                    }
                    S::Vector::transpose(&mut square);
                    block = Strided::rows(buffer.as_mut_ptr().cast(), width, lane);
                    for i in 0..lanes {
                        square[i].store(block.at(i, 0));
                    }
                }
                for first in (0..height).step_by(ROWS) {
                    let last = ROWS.min(height - first) - 1;
                    let row = top + first;
                    let mut x = [S::Vector::zero(); ROWS];
                    for i in 0..ROWS {
                        x[i] = load::<Plain<S::Vector>>(
                            block.at(first + i.min(last), 0),
                            lane as isize,
                            count,
                        )
                        .mul(alpha);
                    }
                    if epilogue.beta != 0.0 {
                        for i in 0..ROWS {
                            x[i] = load::<S>(c.at(row + i.min(last), column), c.column, count)
                                .mul_add(beta, x[i]);
                        }
                    }
                    if let Some((dtype, bias)) = epilogue.bias {
                        let mut term = B::load(dtype, bias.at(row, column), bias.column, count);
                        for i in 0..ROWS {
                            if i > 0 && bias.row != 0 {
                                term = B::load(dtype, bias.at(row + i.min(last), 0), 0, count);
                            }
                            x[i] = x[i].add(term);
                        }
                    }
                    A::apply(epilogue.activation, &mut x);
                    for i in 0..ROWS {
                        if i <= last {
                            store::<S>(x[i], c.at(row + i, column), c.column, count);
                        }
                    }
                }
            }
        }
    }
}
