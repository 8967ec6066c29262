//! A product in the kernels' terms.

use crossgemm_api::backend::{Operand, Spec};
use crossgemm_api::{Activation, DType, Error, Precision, Result};

use crate::kernel::{Math, StorePath};
use crate::params::{Epilogue, GATE_LINES, Groups, Input, Matrix, Scales};
use crate::shape::{Access, Loads, Shape, Store};

/// Addresses, strides and options. A and B are both seen as side × k, so they can change places.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Call {
    pub math: Math,
    /// The outer and the inner axis.
    pub batch: [usize; 2],
    pub k: usize,
    pub inputs: [Input; 2],
    /// Which input has lines of the gate and of up in two places.
    pub gated: [bool; 2],
    pub epilogue: Epilogue,
    /// The type of B, if the inputs are scaled bytes, and their scales.
    pub scaled: Option<Math>,
    pub scales: Scales,
    pub groups: Groups,
    /// Whether it stands as Cᵀ = Bᵀ·Aᵀ.
    pub swapped: bool,
    output: DType,
    batch_invariant: bool,
}

impl Call {
    pub fn new(spec: &Spec) -> Result<Self> {
        let math = match (spec.a().dtype(), spec.precision()) {
            (DType::I8, _) => Math::I8,
            (DType::F32, Precision::Tf32) => Math::Tf32,
            (dtype, Precision::Native | Precision::Tf32 | Precision::Int8 | Precision::Fp8) => {
                Math::of(dtype)?
            }
            (_, other) => return Err(Error::unsupported(format!("no {other} precision"))),
        };
        let activation = match spec.activation() {
            known @ (Activation::None
            | Activation::Relu
            | Activation::Gelu
            | Activation::Silu
            | Activation::GeluTanh
            | Activation::SwigluOai) => known,
            other => return Err(Error::unsupported(format!("no {other} activation"))),
        };
        let ([outer, inner, m, n], k) = (spec.extent(), spec.k());
        let bias = |bias| Ok(Matrix { row_stride: 0, ..matrix(bias)? });
        let epilogue = Epilogue {
            c: matrix(Some(spec.c()))?,
            residual: matrix(spec.residual())?,
            biases: [bias(spec.bias())?, bias(spec.up_bias())?],
            sides: [m, n],
            alpha: spec.alpha(),
            beta: spec.beta(),
            activation: activation as u32,
            gated: spec.up().is_some().into(),
            ..Epilogue::default()
        };
        let b = Matrix { dtype: 0, ..strided(&spec.b()) }.transposed();
        let up_bytes = spec.up().map(|up| up.ptr().addr().wrapping_sub(b.data) as i64);
        let size = math.size();
        let inputs =
            [input(strided(&spec.a()), [m, k], size, None), input(b, [n, k], size, up_bytes)];
        let [[first, step, block], [up_first, ..]] =
            [false, true].map(|up| spec.b_scale_columns(up));
        let scales = Scales {
            a: matrix(spec.a_scale())?,
            b: matrix(spec.b_scale())?,
            firsts: [first, up_first],
            step: step as u32,
            block_log2: block.max(1).ilog2(),
        };
        let groups = spec.group_ends().map(|ends| {
            let count = u32::try_from(inner).map_err(|_| Error::unsupported("too many groups"))?;
            Ok(Groups { ends: ends.ptr().addr(), stride: ends.layout().col_stride() as i64, count })
        });
        Ok(Self {
            math,
            scaled: spec.is_scaled().then(|| Math::of(spec.b().dtype())).transpose()?,
            scales,
            groups: groups.unwrap_or(Ok(Groups::default()))?,
            batch: [outer, inner],
            k,
            inputs,
            gated: [false, up_bytes.is_some()],
            epilogue: epilogue.with_shortcuts(spec.c().dtype().size()),
            swapped: false,
            output: spec.c().dtype(),
            batch_invariant: spec.batch_invariant(),
        })
    }

    /// The same product as Cᵀ = Bᵀ·Aᵀ.
    pub fn swapped(mut self) -> Self {
        self.inputs.reverse();
        self.gated.reverse();
        self.swapped ^= true;
        let e = self.epilogue;
        self.epilogue = Epilogue {
            c: e.c.transposed(),
            residual: e.residual.transposed(),
            biases: e.biases.map(Matrix::transposed),
            sides: [e.sides[1], e.sides[0]],
            ..e
        }
        .with_shortcuts(self.output.size());
        self
    }

    /// The lines of each input as the kernels see it.
    pub fn sides(&self) -> [usize; 2] {
        let mut sides = self.epilogue.sides;
        if self.epilogue.gated != 0 {
            let side = &mut sides[usize::from(!self.swapped)];
            *side = side.div_ceil(GATE_LINES).saturating_mul(2 * GATE_LINES);
        }
        sides
    }

    /// The matrices of C.
    pub fn items(&self) -> usize {
        if self.groups.count > 0 { 1 } else { self.batch[0].saturating_mul(self.batch[1]) }
    }

    /// The lengths of the batch axes of input `index`: 1 where it is broadcast.
    pub fn batch_of(&self, index: usize) -> [usize; 2] {
        [0, 1].map(
            |axis| if self.inputs[index].batch_strides[axis] == 0 { 1 } else { self.batch[axis] },
        )
    }

    pub fn shape(&self) -> Shape {
        Shape {
            math: self.math,
            batch: self.items(),
            sides: self.sides(),
            k: self.k,
            inputs: [0, 1].map(|index| self.access(index)),
            output_size: self.output.size(),
            stores: [self.store(), self.swapped().store()],
            batch_invariant: self.batch_invariant,
            scratch: true,
            clusters: true,
        }
    }

    fn access(&self, index: usize) -> Access {
        let (input, gated, size) = (self.inputs[index], self.gated[index], self.math.size());
        let (k_major, [outer, inner]) = (input.is_k_major(), self.batch_of(index));
        // A tensor map has no axes left for a gated input's batch.
        let maps_gate = k_major && suits_tma(input.stride_8, size) && outer * inner == 1;
        let loads = match (gated, input.vectors != 0) {
            (true, _) if !self.epilogue.sides[index].is_multiple_of(GATE_LINES) => Loads::Direct,
            (_, false) => Loads::Elements,
            (true, true) if !maps_gate => Loads::Vectors,
            (_, true) => Loads::Tma,
        };
        let pitch = if k_major { input.side_stride } else { input.k_stride };
        let alignment =
            1 << (input.data | (pitch as usize).wrapping_mul(size) | 128).trailing_zeros();
        Access { k_major, loads, alignment, items: outer.saturating_mul(inner), gated }
    }

    /// The old C or else the residual, if either is added.
    pub fn addend(&self) -> Option<Matrix> {
        let e = &self.epilogue;
        (e.beta != 0.0).then_some(e.c).or((e.residual.dtype != 0).then_some(e.residual))
    }

    fn store(&self) -> Store {
        let (e, size) = (&self.epilogue, self.output.size());
        let transposed = e.c.col_stride != 1 && e.c.row_stride == 1;
        // The low bits of the address of every line's start and end, or none if lines are strided.
        let low_bits = |matrix: Matrix| {
            let lines = if transposed { matrix.transposed() } else { matrix };
            let length = e.sides[usize::from(!transposed)].wrapping_mul(size);
            (lines.col_stride == 1).then(|| lines.address_bits(size) | length)
        };
        let has_vectors = |matrix| low_bits(matrix).is_some_and(|bits| bits.is_multiple_of(16));
        let is_mapped = |matrix: Matrix| {
            let pitch = if transposed { matrix.col_stride } else { matrix.row_stride };
            let suits_batch = |&stride: &i64| stride == 0 || suits_tma(stride, size);
            has_vectors(matrix)
                && suits_tma(pitch, size)
                && matrix.batch_strides.iter().all(suits_batch)
        };
        let bits = low_bits(e.c);
        let word_bytes = [16, 4].into_iter().find(|&word| bits.unwrap_or(1).is_multiple_of(word));

        let narrow = self.output == self.math.dtype() && size == 2;
        let wide = self.output == self.math.dtype().accumulator();
        let one_addend = e.beta == 0.0 || e.residual.dtype == 0;
        let is_staged = bits.is_some()
            && e.activation != Activation::SwigluOai as u32
            && (narrow || (wide && !transposed))
            && (e.gated == 0 || (narrow && transposed == self.swapped))
            && self.addend().is_none_or(|addend| {
                one_addend && addend.dtype == e.c.dtype && is_mapped(addend) && has_vectors(e.c)
            });
        let slow_activation = e.activation > Activation::Relu as u32;
        Store {
            path: match is_staged {
                false => StorePath::General,
                true if e.is_plain != 0 && (has_vectors(e.c) || (narrow && !transposed)) => {
                    StorePath::Plain
                }
                true if !has_vectors(e.c) => StorePath::Fused,
                true if self.output != self.math.dtype() => StorePath::Fused,
                true if e.gated == 0
                    && !slow_activation
                    && (e.beta == 0.0 || e.activation == 0) =>
                {
                    StorePath::Linear
                }
                true if slow_activation && self.addend().is_none() => StorePath::Activated,
                true => StorePath::Fused,
            },
            transposed,
            word_bytes: word_bytes.unwrap_or(2) as u8,
            addend: self.addend().is_some(),
        }
    }
}

impl Epilogue {
    /// With the flags that let the kernels skip tests, for elements of `size` bytes.
    pub fn with_shortcuts(self, size: usize) -> Self {
        let vectors = self.c.col_stride == 1 && self.c.address_bits(size).is_multiple_of(16);
        let is_plain = !self.is_scaled()
            && self.beta == 0.0
            && (self.activation, self.gated, self.residual.dtype) == (0, 0, 0);
        Self { vectors: vectors.into(), is_plain: is_plain.into(), ..self }
    }

    /// Whether there is a bias, or an alpha other than 1.
    pub fn is_scaled(&self) -> bool {
        self.alpha != 1.0 || self.biases.iter().any(|bias| bias.dtype != 0)
    }
}

impl Matrix {
    pub fn transposed(self) -> Self {
        Self { row_stride: self.col_stride, col_stride: self.row_stride, ..self }
    }

    /// The bits that may be set in the address of a row.
    pub fn address_bits(&self, size: usize) -> usize {
        let strides = self.batch_strides[0] | self.batch_strides[1] | self.row_stride;
        self.data | (strides as usize).wrapping_mul(size)
    }
}

impl Input {
    /// A dense or strided input, in which line follows line.
    pub fn new(data: usize, batch_strides: [i64; 2], [side_stride, k_stride]: [i64; 2]) -> Self {
        let [stride_8, stride_16] = [8, 16].map(|lines| side_stride.wrapping_mul(lines));
        Self { data, batch_strides, side_stride, k_stride, stride_8, stride_16, vectors: 0 }
    }

    /// Whether k is the faster axis.
    pub fn is_k_major(&self) -> bool {
        let [side, k] = [self.side_stride, self.k_stride].map(i64::unsigned_abs);
        k <= side || side == 0
    }
}

pub(crate) fn strided(operand: &Operand) -> Matrix {
    let layout = operand.layout();
    Matrix {
        data: operand.ptr().addr(),
        batch_strides: [layout.outer_stride() as i64, layout.batch_stride() as i64],
        row_stride: layout.row_stride() as i64,
        col_stride: layout.col_stride() as i64,
        dtype: operand.dtype() as u32,
    }
}

/// C or a term of the epilogue, if it is of a type that `with_type` in `epilogue.cuh` knows.
fn matrix(operand: Option<Operand>) -> Result<Matrix> {
    use DType::{BF16, F16, F32, F64, I32};
    match operand {
        None => Ok(Matrix::default()),
        Some(known) if matches!(known.dtype(), F16 | BF16 | F32 | F64 | I32) => Ok(strided(&known)),
        Some(other) => Err(Error::unsupported(format!("no kernel stores {}", other.dtype()))),
    }
}

/// Whether TMA takes a stride: a multiple of 16 bytes, below 2⁴⁰ bytes.
pub(crate) fn suits_tma(stride: i64, size: usize) -> bool {
    let vector = (16 / size) as i64;
    (1..vector << 36).contains(&stride) && stride % vector == 0
}

/// Describes a side × k input, with up `up_bytes` after it if it is gated. The stride of a length-1
/// axis is free, and is set to suit vector loads.
fn input(lines: Matrix, [side, k]: [usize; 2], size: usize, up_bytes: Option<i64>) -> Input {
    let Matrix { data, batch_strides, row_stride, col_stride, .. } = lines;
    let pitch = |(lines, pitch): (usize, i64), (length, step): (usize, i64)| {
        let dense = (length as i64 / 128 + 1).saturating_mul(128);
        let pitch = if lines == 1 { dense } else { pitch };
        ((length == 1 || step == 1) && suits_tma(pitch, size)).then_some(pitch)
    };
    let is_aligned = (data | up_bytes.unwrap_or(0) as usize).is_multiple_of(16)
        && batch_strides.iter().all(|&stride| stride == 0 || suits_tma(stride, size));
    let k_major = pitch((side, row_stride), (k, col_stride)).map(|pitch| [pitch, 1]);
    let side_major = || pitch((k, col_stride), (side, row_stride)).map(|pitch| [1, pitch]);
    let vectors = k_major.or_else(side_major).filter(|_| is_aligned);
    let plain = Input::new(data, batch_strides, vectors.unwrap_or([row_stride, col_stride]));
    let input = Input { vectors: vectors.is_some().into(), ..plain };
    up_bytes.map_or(input, |bytes| Input {
        stride_8: bytes / size as i64,
        stride_16: input.stride_8,
        ..input
    })
}

#[cfg(test)]
mod tests {
    use crossgemm_api::Layout;
    use crossgemm_api::backend::Memory;

    use super::*;

    fn at(layout: Layout, address: usize) -> Operand {
        Operand::new(DType::F16, layout)
            .at(std::ptr::without_provenance_mut(address), Memory::Device)
    }

    fn spec(a: Layout, b: Layout, address: usize) -> Spec<'static> {
        let c = at(a.product(b).unwrap(), address);
        Spec::from_operands(at(a, address), at(b, address), c).unwrap()
    }

    fn shape(spec: &Spec) -> Shape {
        Call::new(spec).unwrap().shape()
    }

    #[test]
    fn vectors_need_an_aligned_address_and_pitch() {
        let loads = |k, address| {
            let spec = spec(Layout::row_major(4, k), Layout::row_major(k, 8), address);
            shape(&spec).inputs.map(|access| access.loads)
        };
        assert_eq!(loads(128, 256), [Loads::Tma; 2]);
        assert_eq!(loads(126, 256), [Loads::Elements, Loads::Tma]);
        assert_eq!(loads(128, 258), [Loads::Elements; 2]);
    }

    #[test]
    fn the_pitch_of_a_single_row_does_not_matter() {
        let shape = shape(&spec(Layout::row_major(1, 77), Layout::row_major(77, 1), 0));
        assert!(shape.inputs.iter().all(|access| access.loads == Loads::Tma && access.k_major));
    }

    #[test]
    fn one_aligned_addend_keeps_the_staged_store_either_way_round() {
        let plain = spec(Layout::row_major(40, 64), Layout::col_major(64, 48), 256);
        let paths = |spec: Spec| shape(&spec).stores.map(|store| store.path);
        let residual =
            |address| plain.with_residual(at(Layout::row_major(40, 48), address)).unwrap();
        assert_eq!(paths(plain), [StorePath::Plain; 2]);
        assert_eq!(paths(plain.with_scalars(1.0, 1.0)), [StorePath::Linear; 2]);
        assert_eq!(paths(residual(1 << 20)), [StorePath::Linear; 2]);
        assert_eq!(paths(plain.with_activation(Activation::Gelu)), [StorePath::Activated; 2]);
        assert_eq!(
            paths(residual(1 << 20).with_activation(Activation::Gelu)),
            [StorePath::Fused; 2]
        );
        assert_eq!(paths(residual((1 << 20) + 2)), [StorePath::General; 2]);
        assert_eq!(paths(residual(1 << 20).with_scalars(1.0, 1.0)), [StorePath::General; 2]);
    }

    #[test]
    fn gated_weights_are_read_in_place_if_their_halves_are_whole_groups() {
        let gated = |n: usize, up_address| {
            let weights = Layout::col_major(64, n);
            let spec = spec(Layout::row_major(4, 64), weights, 1 << 20);
            let shape = shape(&spec.with_up(at(weights, up_address), None).unwrap());
            (shape.sides[1], shape.inputs[1].loads)
        };
        assert_eq!(gated(24, 1 << 21), (48, Loads::Tma));
        assert_eq!(gated(24, 1 << 19), (48, Loads::Vectors));
        assert_eq!(gated(25, 1 << 21), (64, Loads::Direct));
    }
}
