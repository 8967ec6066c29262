//! Exact products of integers of any width.
//!
//! A device multiplies them as i8 if they fit, or else as f64, in which whole numbers below 2⁵³ add
//! and multiply exactly. Where a sum could pass that, the operands are cut into digits of fewer
//! bits, and the host adds up the digits' products in 128 bits.

use bytemuck::cast_slice;
use crossgemm_api::strided::Strides;
use crossgemm_api::{
    Activation, DType, Error, Layout, MatMut, MatRef, Precision, Product, Report, Result,
};
use crossgemm_broadcast::Tuple;
use crossgemm_tensor_files::{Buffer, Stored, Tensor};

use super::blocks::Addend;
use super::{Job, Panel};

/// f64 holds every integer up to this.
const EXACT: i128 = 1 << f64::MANTISSA_DIGITS;

/// The most terms whose sum an i8 product keeps in i32.
pub(super) const MAX_I8_K: usize = (1 << 17) - 1;

pub(super) struct Integers {
    /// What the device multiplies.
    pub dtype: DType,
    /// The digits of A and of B, each with the place of its lowest bit; none if they stay whole.
    digits: [Vec<(u32, Tensor)>; 2],
}

impl Integers {
    /// Reads both operands, to find how large the sums of `k` terms may be.
    pub fn new([a, b]: [&Tensor; 2], k: usize) -> Result<Self> {
        let [left, right] = [greatest(a)?, greatest(b)?];
        let digits = [Vec::new(), Vec::new()];
        let is_i8 = |it: &Tensor, most| most <= i8::MAX.into() || it.stored() == DType::I8.into();
        if is_i8(a, left) && is_i8(b, right) && k <= MAX_I8_K {
            return Ok(Self { dtype: DType::I8, digits });
        }
        if left.saturating_mul(right).saturating_mul(k as i128) < EXACT {
            return Ok(Self { dtype: DType::F64, digits });
        }
        // The bits that a digit of A and one of B may have together. No file makes k so long that
        // fewer than two are left.
        let room = f64::MANTISSA_DIGITS.saturating_sub(k.next_power_of_two().ilog2()).max(2);
        let [left, right] = [left, right].map(|greatest| greatest.ilog2() + 1);
        let products = |width: &u32| left.div_ceil(*width) * right.div_ceil(room - width);
        let width = (1..room).min_by_key(products).unwrap_or(1);
        let cut = |tensor: &Tensor, bits: u32, width: u32| {
            let places = (0..bits).step_by(width as usize);
            places.map(|place| (place, tensor.bits(place..place + width))).collect()
        };
        Ok(Self { dtype: DType::F64, digits: [cut(a, left, width), cut(b, right, room - width)] })
    }

    pub fn is_split(&self) -> bool {
        !self.digits[0].is_empty()
    }

    /// The memory for each element of a panel: its sums in f64 and in i128, C and the residual.
    pub fn scratch_bytes(widening: usize) -> usize {
        widening * (size_of::<f64>() + size_of::<i128>()) + 2 * size_of::<f64>()
    }
}

/// The greatest magnitude in `tensor`, rounded to f64, which takes no bit off its length.
fn greatest(tensor: &Tensor) -> Result<i128> {
    const STEP: usize = 1 << 16;
    let greatest = (0..tensor.count()).step_by(STEP).try_fold(0f64, |greatest, first| {
        let part = Layout::row_major(1, STEP.min(tensor.count() - first));
        let (values, _) = tensor.read(first, part, DType::F64)?;
        Ok(cast_slice::<_, f64>(&values).iter().fold(greatest, |most, it| most.max(it.abs())))
    });
    greatest.map(|it| it as i128)
}

fn too_large(what: impl std::fmt::Display) -> Error {
    Error::invalid(format!("{what}; --dtype f64 computes in floating point instead, and rounds"))
}

fn beyond_128_bits() -> Error {
    too_large("the sums pass 128 bits, so they cannot be exact")
}

/// `value` as an integer, if reading it as f64 cannot have rounded it.
fn whole(value: f64, name: &str) -> Result<i128> {
    match value.abs() < EXACT as f64 {
        true => Ok((value as i64).into()),
        false => Err(too_large(format_args!("{name} has {value:e}, but is exact only below 2^53"))),
    }
}

impl Job<'_> {
    /// [`Job::multiply`] for integers.
    pub(super) fn multiply_integers(
        &self,
        integers: &Integers,
        panel: &Panel,
        inputs: [MatRef; 2],
        (target, to): (&mut [u8], Layout),
        execute: &mut dyn FnMut(Product) -> Result<Report>,
    ) -> Result<Report> {
        let both = panel.c.with_up(self.matmul.layouts()[2].cols());
        let block = if self.formula.gated { both } else { panel.c };
        let mut products = Buffer::zeroed(block.count() * self.out_dtype.size())?;
        let mut sums = vec![0i128; block.count()];
        let mut add = |[a, b]: [MatRef; 2], place: u32| {
            let c = MatMut::from_bytes(&mut products, self.out_dtype, 0, block.dense())?;
            let product = Product::new(a, b, c).precision(Precision::Native);
            let report = execute(product.threads(self.method.threads).kernel(self.kernel))?;
            for (at, sum) in sums.iter_mut().enumerate() {
                let term = i128::from(match self.out_dtype {
                    DType::I32 => cast_slice::<_, i32>(&products)[at].into(),
                    _ => cast_slice::<_, f64>(&products)[at] as i64,
                });
                let shifted = term.checked_shl(place).filter(|it| it >> place == term);
                let shifted = shifted.or((term == 0).then_some(0));
                *sum = shifted.and_then(|it| it.checked_add(*sum)).ok_or_else(beyond_128_bits)?;
            }
            Ok::<_, Error>(report)
        };
        let mut report = if integers.is_split() { None } else { Some(add(inputs, 0)?) };
        for (a_place, a) in &integers.digits[0] {
            let (a, layout) = panel.a.read(a, DType::F64)?;
            let a = MatRef::from_bytes(&a, DType::F64, 0, layout)?;
            for (b_place, b) in &integers.digits[1] {
                let (b, layout) = panel.b.read(b, DType::F64)?;
                let b = MatRef::from_bytes(&b, DType::F64, 0, layout)?;
                report = Some(add([a, b], a_place + b_place)?);
            }
        }
        self.integer_epilogue(panel, &sums, target, to)?;
        Ok(report.expect("there is at least one product"))
    }

    /// From a panel's dense A·B to its elements, each of which must fit the output's type.
    fn integer_epilogue(
        &self,
        panel: &Panel,
        sums: &[i128],
        target: &mut [u8],
        to: Layout,
    ) -> Result<()> {
        let read = |addend: &Option<Addend>| {
            addend.as_ref().map(|it| it.dense(panel.c, DType::F64)).transpose()
        };
        let (c, residual) = (read(&self.c)?, read(&self.residual)?);
        let bias = self.read_bias(panel, DType::F64)?;
        let at = |values: Option<&[u8]>, at: usize, name| {
            values.map_or(Ok(0), |it| whole(cast_slice::<_, f64>(it)[at], name))
        };
        let (alpha, beta) =
            (whole(self.formula.alpha.re, "--alpha")?, whole(self.beta.re, "--beta")?);
        let n = panel.c.layout.cols();
        let element = |index: usize| {
            let (row, col) = (index / n, index % n);
            let term = |col: usize, added: i128| {
                let added = added + at(bias.as_ref().map(|it| &**it.0), col, "--bias")?;
                let scaled = sums[row * n * self.widening() + col].checked_mul(alpha);
                scaled.and_then(|it| it.checked_add(added)).ok_or_else(beyond_128_bits)
            };
            let gate = term(col, beta * at(c.as_deref(), index, "--c")?)?;
            let gate = if self.formula.activation == Activation::Relu { gate.max(0) } else { gate };
            let up = if self.formula.gated { term(col + n, 0)? } else { 1 };
            let last = at(residual.as_deref(), index, "--residual")?;
            gate.checked_mul(up).and_then(|it| it.checked_add(last)).ok_or_else(beyond_128_bits)
        };
        let (range, size) = (self.result.range().unwrap_or(-EXACT..=EXACT), self.result.size());
        let (places, in_output) = (
            Strides::between(panel.c.dense(), to),
            Strides::between(panel.c.dense(), panel.c.layout),
        );
        for (from, to, len) in places.runs(places.all()) {
            let slots = target[to as usize * size..].chunks_exact_mut(size);
            for (index, slot) in (from as usize..).take(len).zip(slots) {
                match (element(index)?, self.result) {
                    (value, Stored::Bool) => slot[0] = (value != 0).into(),
                    (value, _) if !range.contains(&value) => {
                        let within = in_output.runs(index..index + 1).next().map_or(0, |it| it.1);
                        return Err(self.overflow(value, panel.c.offset + within as usize));
                    }
                    (value, Stored::Native(DType::F64)) => {
                        slot.copy_from_slice(&(value as f64).to_le_bytes());
                    }
                    (value, _) => slot.copy_from_slice(&value.to_le_bytes()[..size]),
                }
            }
        }
        Ok(())
    }

    /// The error for a `value` at `offset` in the output, whose type cannot hold it.
    fn overflow(&self, value: i128, offset: usize) -> Error {
        let index = |(len, stride): (usize, isize)| offset / stride as usize % len;
        let (place, result) = (Vec::from_iter(self.output.axes().map(index)), self.result);
        let fact =
            format!("the result at {} is {value}, which does not fit {result}", Tuple(&place));
        let holds = |it: &Stored| it.range().is_some_and(|it| it.contains(&value));
        match [Stored::Signed(8), Stored::Unsigned(8)].into_iter().find(holds) {
            Some(wide) => Error::invalid(format!("{fact}; pass --out-dtype {wide}")),
            None => too_large(fact),
        }
    }
}
