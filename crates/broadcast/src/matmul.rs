//! One `numpy.matmul` as a product with two batch axes, or a series of them.

use crossgemm_api::{Error, ErrorKind, Layout, Result};
use smallvec::SmallVec;

use crate::{Shape, Strided, Tuple};

/// The shape of `numpy.matmul` of arrays with these shapes.
///
/// A vector counts as one row on the left and as one column on the right, and that axis is left
/// out of the result. The axes before the last two broadcast.
#[inline]
pub fn output_shape(a: &[usize], b: &[usize]) -> Result<Shape> {
    let refuse = |why: String| {
        Err(Error::invalid(format!("cannot multiply {} by {}: {why}", Tuple(a), Tuple(b))))
    };
    let (a_batch, m, k) = match a {
        [] => return refuse("A is a scalar".into()),
        [k] => (&[][..], None, *k),
        [batch @ .., m, k] => (batch, Some(*m), *k),
    };
    let (b_batch, other_k, n) = match b {
        [] => return refuse("B is a scalar".into()),
        [k] => (&[][..], *k, None),
        [batch @ .., k, n] => (batch, *k, Some(*n)),
    };
    if k != other_k {
        let columns = if m.is_some() { "columns" } else { "elements" };
        let rows = if n.is_some() { "rows" } else { "elements" };
        return refuse(format!("A has {k} {columns} but B has {other_k} {rows}"));
    }
    let mut shape = Shape::new();
    for later in (0..a_batch.len().max(b_batch.len())).rev() {
        let len = |batch: &[usize]| batch.iter().rev().nth(later).copied().unwrap_or(1);
        shape.push(match (len(a_batch), len(b_batch)) {
            (1, len) | (len, 1) => len,
            (x, y) if x == y => x,
            (x, y) => return refuse(format!("batches of {x} and {y} do not broadcast")),
        });
    }
    shape.extend(m.into_iter().chain(n));
    Ok(shape)
}

/// A batch axis, with its stride in each operand.
#[derive(Clone, Copy, Debug)]
struct Axis<const N: usize> {
    len: usize,
    strides: [isize; N],
}

/// The batched products that together make one `numpy.matmul`.
///
/// They all have the same [`layouts`](Self::layouts), and differ in their
/// [`offsets`](Self::offsets). Neighbouring batch axes that are evenly spaced count as one, and a
/// product takes two, so a second call is rare. Folding a batch into m or n is the front end's job.
///
/// Its `N` operands are A, B, C, and any more that have C's shape.
#[derive(Clone, Debug)]
pub struct Matmul<const N: usize = 3> {
    layouts: [Layout; N],
    outer: SmallVec<[Axis<N>; 2]>,
}

impl Matmul {
    /// C = A·B, if `c` has the [`output_shape`] of `a` and `b`.
    #[inline]
    pub fn new(a: &Strided, b: &Strided, c: &Strided) -> Result<Self> {
        Self::of([a, b, c])
    }
}

impl Matmul<4> {
    /// C = A·B + `addend`, which is broadcast to C's shape.
    pub fn with_addend(a: &Strided, b: &Strided, c: &Strided, addend: &Strided) -> Result<Self> {
        Self::of([a, b, c, &addend.broadcast_to(c.shape())?])
    }
}

impl Matmul<6> {
    /// The same with scales for A and B, which have at least two axes. Their batch axes are broadcast.
    pub fn with_scales(
        [a, b, c]: [&Strided; 3],
        addend: &Strided,
        scales: [&Strided; 2],
    ) -> Result<Self> {
        let matrix_axes = usize::from(a.shape().len() > 1) + usize::from(b.shape().len() > 1);
        let like_c = |scale: &Strided| {
            let batch = scale.axes().take(scale.shape().len().saturating_sub(2));
            Strided::new(batch.chain(std::iter::repeat_n((1, 0), matrix_axes)))
                .broadcast_to(c.shape())
        };
        let [of_a, of_b] = [like_c(scales[0])?, like_c(scales[1])?];
        let mut matmul = Self::of([a, b, c, &addend.broadcast_to(c.shape())?, &of_a, &of_b])?;
        for (layout, scale) in matmul.layouts[4..].iter_mut().zip(scales) {
            let [(cols, across), (rows, down)] =
                [0, 1].map(|later| scale.axes().rev().nth(later).unwrap_or((1, 0)));
            *layout = Layout::strided(rows, cols, down, across)
                .batched(layout.batch(), layout.batch_stride())
                .outer_batched(layout.outer_batch(), layout.outer_stride());
        }
        Ok(matmul)
    }
}

impl<const N: usize> Matmul<N> {
    #[inline(always)]
    fn of(arrays: [&Strided; N]) -> Result<Self> {
        let (a, b, c) = (arrays[0], arrays[1], arrays[2]);
        let shape = output_shape(a.shape(), b.shape())?;
        if *shape != *c.shape() {
            let (given, shape) = (Tuple(c.shape()), Tuple(&shape));
            return Err(Error::invalid(format!("the output is {given}, not {shape}")));
        }
        if c.count().is_none() || arrays.iter().any(|array| array.span().is_none()) {
            let (a, b) = (Tuple(a.shape()), Tuple(b.shape()));
            let message = format!("the product of {a} and {b} is too large for any memory");
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }

        // A vector has no axis for its one row or column, and the output lacks it too.
        let (has_m, has_n) = (usize::from(a.shape().len() > 1), usize::from(b.shape().len() > 1));
        let axis = |array: &Strided, later: usize, present: usize| {
            array.axes().rev().nth(later).filter(|_| present == 1).unwrap_or((1, 0))
        };
        let matrix = |operand: usize| match operand {
            0 => (axis(a, 1, has_m), axis(a, 0, 1)),
            1 => (axis(b, has_n, 1), axis(b, 0, has_n)),
            _ => (axis(arrays[operand], has_n, has_m), axis(arrays[operand], 0, has_n)),
        };

        let mut own = SmallVec::<[Axis<N>; 2]>::new();
        let batch = &shape[..shape.len() - has_m - has_n];
        if shape.contains(&0) {
            own.push(Axis { len: 0, strides: [0; N] });
        } else {
            for (later, &len) in (0..batch.len()).rev().zip(batch).filter(|(_, len)| **len > 1) {
                let strides: [isize; N] = std::array::from_fn(|operand| {
                    let inner = if operand < 2 { 2 } else { has_m + has_n };
                    arrays[operand].stride_from_end(inner + later)
                });
                let whole = strides.map(|stride| stride.checked_mul(len as isize));
                match own.last_mut() {
                    Some(last) if last.strides.map(Some) == whole => {
                        *last = Axis { len: last.len * len, strides }
                    }
                    _ => own.push(Axis { len, strides }),
                }
            }
        }
        // The product takes the two longest axes, in their order.
        let mut outer = SmallVec::new();
        while own.len() > 2 {
            let shortest = (0..own.len()).min_by_key(|&index| own[index].len);
            outer.extend(shortest.map(|index| own.remove(index)));
        }
        let none = Axis { len: 1, strides: [0; N] };
        let (batch, batches) = (own.pop().unwrap_or(none), own.pop().unwrap_or(none));
        let mut layouts = [Layout::row_major(0, 0); N];
        for (operand, layout) in layouts.iter_mut().enumerate() {
            let ((rows, row_stride), (cols, col_stride)) = matrix(operand);
            *layout = Layout::strided(rows, cols, row_stride, col_stride)
                .batched(batch.len, batch.strides[operand])
                .outer_batched(batches.len, batches.strides[operand]);
        }
        Ok(Self { layouts, outer })
    }

    /// The layouts of the operands in every call. All have the same batches; an operand that is
    /// broadcast has a batch stride of 0. An empty output is one call with a batch of 0.
    #[inline]
    pub fn layouts(&self) -> [Layout; N] {
        self.layouts
    }

    /// For each call, how many elements its operands lie from the first of their arrays.
    #[inline]
    pub fn offsets(&self) -> impl ExactSizeIterator<Item = [isize; N]> + Clone {
        let calls: usize = self.outer.iter().map(|axis| axis.len).product();
        (0..calls).map(|mut call| {
            let mut offsets = [0isize; N];
            for axis in self.outer.iter().rev() {
                for (offset, stride) in offsets.iter_mut().zip(axis.strides) {
                    // Only an array without elements can overflow, and nothing is read from it.
                    *offset = offset.wrapping_add(stride.wrapping_mul((call % axis.len) as isize));
                }
                call /= axis.len;
            }
            offsets
        })
    }
}
