//! A product in the kernels' terms, and the part of it that the planner sees.

use crossgemm_api::backend::{Operand, Spec};
use crossgemm_api::{Activation, DType, Error, Precision, Result};

use crate::kernel::Math;
use crate::launch::params::{Input, Output};

/// Addresses, strides and options. A and B are both seen as side × k, so they can change places.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Call {
    pub math: Math,
    pub batch: usize,
    /// m and n.
    pub sides: [usize; 2],
    pub k: usize,
    pub inputs: [Input; 2],
    pub output: Output,
    output_size: usize,
}

/// All that a plan depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    pub math: Math,
    pub batch: usize,
    pub sides: [usize; 2],
    pub k: usize,
    pub inputs: [Access; 2],
    pub output_size: usize,
    /// How C is stored as the call stands, and with A and B swapped.
    pub stores: [Store; 2],
    /// Whether the activation is GELU or SiLU.
    pub slow_activation: bool,
    /// Whether the plan may use scratch memory.
    pub scratch: bool,
}

/// How an input can be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Access {
    /// Whether k is its faster axis.
    pub along_k: bool,
    /// Whether TMA and 16-byte loads can address it.
    pub vectors: bool,
    /// The power of two, up to 128, that the address of each line is a multiple of.
    pub alignment: u8,
    /// Whether one matrix serves the whole batch.
    pub shared: bool,
}

/// How rows of C can be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Store {
    Vectors,
    /// Contiguous, but off 16-byte boundaries.
    Unaligned,
    /// Strided, or with the old C or a bias per row to add.
    General,
}

impl Call {
    pub fn new(spec: &Spec) -> Result<Self> {
        let (a, b, c) = (spec.a(), spec.b(), spec.c());
        let math = match (a.dtype(), spec.precision()) {
            (DType::I8, _) => Math::I8,
            (DType::F32, Precision::Tf32) => Math::Tf32,
            (dtype, Precision::Native | Precision::Tf32) => Math::of(dtype)?,
            (_, other) => return Err(Error::unsupported(format!("no {other} precision"))),
        };
        let activation = spec.activation();
        if activation as u32 > Activation::Silu as u32 {
            return Err(Error::unsupported(format!("no {activation} activation")));
        }
        let (mut batch, mut m, k) = (spec.batch(), spec.m(), spec.k());
        let [mut a_strides, b_strides, mut c_strides] = [a.layout(), b.layout().t(), c.layout()]
            .map(|l| [l.batch_stride(), l.row_stride(), l.col_stride()].map(|s| s as i64));
        // A batch of A against one B is one tall product, if its rows are evenly spaced.
        let even = |s: [i64; 3]| m == 1 || s[1].checked_mul(m as i64) == Some(s[0]);
        if batch > 1 && b_strides[0] == 0 && even(a_strides) && even(c_strides) {
            for strides in [&mut a_strides, &mut c_strides] {
                *strides = [0, strides[usize::from(m != 1)], strides[2]];
            }
            (batch, m) = (1, batch.saturating_mul(m));
        }
        let output = Output {
            data: c.ptr().addr(),
            batch_stride: c_strides[0],
            row_stride: c_strides[1],
            col_stride: c_strides[2],
            bias: spec.bias().map_or(0, |bias| bias.ptr().addr()),
            bias_row_stride: 0,
            bias_col_stride: spec.bias().map_or(0, |bias| bias.layout().col_stride() as i64),
            alpha: spec.alpha(),
            beta: spec.beta(),
            dtype: c.dtype() as u32,
            bias_dtype: spec.bias().map_or(0, |bias| bias.dtype() as u32),
            activation: activation as u32,
        };
        let inputs = [input(&a, a_strides, m, k), input(&b, b_strides, spec.n(), k)];
        let output_size = c.dtype().size();
        Ok(Self { math, batch, sides: [m, spec.n()], k, inputs, output, output_size })
    }

    /// The same product as Cᵀ = Bᵀ·Aᵀ.
    pub fn swapped(mut self) -> Self {
        self.sides.reverse();
        self.inputs.reverse();
        let c = &mut self.output;
        std::mem::swap(&mut c.row_stride, &mut c.col_stride);
        std::mem::swap(&mut c.bias_row_stride, &mut c.bias_col_stride);
        self
    }

    pub fn shape(&self) -> Shape {
        let access = |input: Input| Access {
            along_k: input.is_along_k(),
            vectors: input.vectors != 0,
            alignment: input.alignment(self.math.size()),
            shared: input.batch_stride == 0,
        };
        Shape {
            math: self.math,
            batch: self.batch,
            sides: self.sides,
            k: self.k,
            inputs: self.inputs.map(access),
            output_size: self.output_size,
            stores: [self.store(), self.swapped().store()],
            slow_activation: self.output.activation > Activation::Relu as u32,
            scratch: true,
        }
    }

    fn store(&self) -> Store {
        let (c, size) = (&self.output, self.output_size);
        let strides = (c.batch_stride | c.row_stride) as usize;
        if c.col_stride != 1 || c.beta != 0.0 || c.bias_row_stride != 0 {
            Store::General
        } else if (c.data | strides.wrapping_mul(size)).is_multiple_of(16) {
            Store::Vectors
        } else {
            Store::Unaligned
        }
    }
}

impl Shape {
    pub fn swapped(mut self) -> Self {
        self.sides.reverse();
        self.inputs.reverse();
        self.stores.reverse();
        self
    }

    /// The elements of C.
    pub fn elements(&self) -> f64 {
        self.batch as f64 * self.sides[0] as f64 * self.sides[1] as f64
    }

    /// The matrices that input `index` holds.
    pub fn items(&self, index: usize) -> usize {
        if self.inputs[index].shared { 1 } else { self.batch }
    }
}

/// Describes an operand. The stride of a length-1 axis is free, and is set to suit vector loads.
fn input(operand: &Operand, strides: [i64; 3], side: usize, k: usize) -> Input {
    let ([batch_stride, side_stride, k_stride], data) = (strides, operand.ptr().addr());
    let vector = (16 / operand.dtype().size()) as i64;
    // TMA takes strides below 2⁴⁰ bytes.
    let fits = |stride: i64| (1..vector << 36).contains(&stride) && stride % vector == 0;
    let pitch = |(lines, pitch): (usize, i64), (length, step): (usize, i64)| {
        let dense = (length as i64 / 128 + 1).saturating_mul(128);
        let pitch = if lines == 1 { dense } else { pitch };
        ((length == 1 || step == 1) && fits(pitch)).then_some(pitch)
    };
    let plain = Input { data, batch_stride, side_stride, k_stride, vectors: 0 };
    if !data.is_multiple_of(16) || (batch_stride != 0 && !fits(batch_stride)) {
        plain
    } else if let Some(pitch) = pitch((side, side_stride), (k, k_stride)) {
        Input { side_stride: pitch, k_stride: 1, vectors: 1, ..plain }
    } else if let Some(pitch) = pitch((k, k_stride), (side, side_stride)) {
        Input { side_stride: 1, k_stride: pitch, vectors: 1, ..plain }
    } else {
        plain
    }
}

#[cfg(test)]
mod tests {
    use crossgemm_api::Layout;
    use crossgemm_api::backend::Memory;

    use super::*;

    fn call(a: Layout, b: Layout, address: usize) -> Call {
        let at = |layout| {
            Operand::new(DType::F16, layout)
                .at(std::ptr::without_provenance_mut(address), Memory::Device)
        };
        Call::new(&Spec::from_operands(at(a), at(b), at(a.product(b).unwrap())).unwrap()).unwrap()
    }

    #[test]
    fn vectors_need_an_aligned_address_and_pitch() {
        let vectors = |k, address| {
            let shape = call(Layout::row_major(4, k), Layout::row_major(k, 8), address).shape();
            shape.inputs.map(|access| access.vectors)
        };
        assert_eq!(vectors(128, 256), [true, true]);
        assert_eq!(vectors(126, 256), [false, true]);
        assert_eq!(vectors(128, 258), [false, false]);
    }

    #[test]
    fn the_pitch_of_a_single_row_does_not_matter() {
        let shape = call(Layout::row_major(1, 77), Layout::row_major(77, 1), 0).shape();
        assert!(shape.inputs.iter().all(|access| access.vectors && access.along_k));
    }

    #[test]
    fn a_batch_against_one_matrix_is_one_product_only_if_its_rows_are_even() {
        let b = Layout::row_major(8, 8);
        let folded = call(Layout::row_major(3, 8).stacked(5), b, 0);
        assert_eq!((folded.batch, folded.sides), (1, [15, 8]));
        let rows = call(Layout::row_major(1, 8).batched(5, 24), b, 0);
        assert_eq!((rows.batch, rows.sides, rows.inputs[0].side_stride), (1, [5, 8], 24));
        assert_eq!(call(Layout::row_major(3, 8).batched(5, 32), b, 0).batch, 5);
    }
}
