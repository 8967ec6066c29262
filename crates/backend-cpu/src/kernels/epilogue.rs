//! The epilogue: from accumulators still in cache to C, with one rounding.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use crossgemm_api::{Activation, DType};

use super::activation::Activate;
use crate::simd::{Bf16, F16, MAX_LANES, Plain, Sink, Source, Vector};
use crate::strided::Strided;

/// `C = activation(alpha * acc + beta * C + bias) * (alpha * up + up_bias) + residual`.
pub struct EpilogueBlock {
    /// Lanes, consecutive along a row or along a column. They may be C itself.
    pub acc: Strided,
    pub c: Strided,
    pub rows: usize,
    pub columns: usize,
    pub epilogue: Epilogue,
}

impl EpilogueBlock {
    /// A single row as `ROWS` rows of whole vectors, and what is left of it. The kernel would
    /// otherwise do the work of that many rows for the one. The accumulators must be consecutive.
    #[inline]
    pub fn cut_into_rows(self) -> [Self; 2] {
        let Self { acc, c, columns, epilogue, .. } = self;
        let each = columns / (ROWS * MAX_LANES) * MAX_LANES;
        let stack = |it: Strided| Strided { row: it.column.wrapping_mul(each as isize), ..it };
        let skip = |it: Strided| it.starting_at(0, ROWS * each);
        let part = |change: &dyn Fn(Strided) -> Strided, rows, columns| Self {
            acc: change(acc),
            c: change(c),
            rows,
            columns,
            epilogue: epilogue.map(change),
        };
        [part(&stack, ROWS, each), part(&skip, 1, columns - ROWS * each)]
    }
}

/// What happens to the accumulators on their way to C.
#[derive(Clone, Copy)]
pub struct Epilogue {
    pub alpha: f64,
    /// At zero, C is not read.
    pub beta: f64,
    pub activation: Activation,
    pub bias: Option<Term>,
    /// The accumulators of a gated product's second half, once they are computed.
    pub up: Option<Strided>,
    pub up_bias: Option<Term>,
    /// It may be C itself.
    pub residual: Option<Term>,
}

/// Something that is added, addressed as C is. A bias has a zero stride along one axis.
pub type Term = (DType, Strided);

impl Epilogue {
    pub const COPY: Self = Self {
        alpha: 1.0,
        beta: 0.0,
        bias: None,
        up: None,
        up_bias: None,
        residual: None,
        activation: Activation::None,
    };

    /// The epilogue of the block that starts at an element.
    #[inline]
    pub fn starting_at(self, row: usize, column: usize) -> Self {
        self.map(|matrix| matrix.starting_at(row, column))
    }

    #[inline]
    pub fn transposed(self) -> Self {
        self.map(Strided::transposed)
    }

    #[inline(always)]
    fn map(self, change: impl Fn(Strided) -> Strided) -> Self {
        let Self { alpha, beta, activation, bias, up, up_bias, residual } = self;
        let term = |term: Option<Term>| term.map(|(dtype, matrix)| (dtype, change(matrix)));
        let (bias, up_bias, residual) = (term(bias), term(up_bias), term(residual));
        Self { alpha, beta, activation, bias, up: up.map(change), up_bias, residual }
    }

    /// Whether it does more than the tile kernel can do itself.
    #[inline]
    pub fn is_fused(&self) -> bool {
        self.bias.is_some() || self.activation != Activation::None
    }
}

/// Reads a term whose type is known only at run time.
pub trait LoadTerm<V> {
    unsafe fn load(dtype: DType, from: *const u8, stride: isize, count: usize) -> V;
}

/// The term has the lanes' type.
pub struct SameType;
/// The term is f16, bf16 or f32.
pub struct AnyWidth<V>(PhantomData<V>);

impl<V: Vector> LoadTerm<V> for SameType {
    #[inline(always)]
    unsafe fn load(_: DType, from: *const u8, stride: isize, count: usize) -> V {
        // SAFETY: the caller's elements are readable.
        unsafe { load::<Plain<V>>(from, stride, count) }
    }
}

impl<V: Vector> LoadTerm<V> for AnyWidth<V>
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

/// Adds `count` columns of a term from `column` on, in the rows from `row` to `row + last`.
#[inline(always)]
unsafe fn add<V: Vector, B: LoadTerm<V>>(
    x: &mut [V; ROWS],
    term: &Option<Term>,
    [row, last, column, count]: [usize; 4],
) {
    let Some((dtype, term)) = *term else { return };
    // SAFETY: the caller's elements are readable.
    unsafe {
        let mut value = B::load(dtype, term.at(row, column), term.column, count);
        for i in 0..ROWS {
            if i > 0 && term.row != 0 {
                value = B::load(dtype, term.at(row + i.min(last), column), term.column, count);
            }
            x[i] = x[i].add(value);
        }
    }
}

/// Writes C as `S`, a vector of columns at a time.
#[inline(always)]
pub unsafe fn epilogue<S: Sink, B: LoadTerm<S::Vector>, A: Activate<S::Vector>>(f: &EpilogueBlock) {
    // SAFETY: the caller's promise.
    unsafe {
        // The usual loop is a tenth faster if it need not keep track of these two.
        match f.epilogue.up.is_some() || f.epilogue.residual.is_some() {
            true => write::<S, B, A, true>(f),
            false => write::<S, B, A, false>(f),
        }
    }
}

#[inline(always)]
unsafe fn write<
    S: Sink,
    B: LoadTerm<S::Vector>,
    A: Activate<S::Vector>,
    const UP_OR_RESIDUAL: bool,
>(
    f: &EpilogueBlock,
) {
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
                    let place = [row, last, column, count];
                    add::<_, B>(&mut x, &epilogue.bias, place);
                    A::apply(epilogue.activation, &mut x);
                    if UP_OR_RESIDUAL && let Some(up) = epilogue.up {
                        let mut y = [S::Vector::zero(); ROWS];
                        for i in 0..ROWS {
                            let from = up.at(row + i.min(last), column);
                            y[i] = load::<Plain<S::Vector>>(from, up.column, count).mul(alpha);
                        }
                        add::<_, B>(&mut y, &epilogue.up_bias, place);
                        A::apply_to_up(epilogue.activation, &mut y);
                        for i in 0..ROWS {
                            x[i] = x[i].mul(y[i]);
                        }
                    }
                    if UP_OR_RESIDUAL {
                        add::<_, B>(&mut x, &epilogue.residual, place);
                    }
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
