//! Multiplying one panel.

use bytemuck::{cast_slice, cast_slice_mut};
use crossgemm_api::activate;
use crossgemm_api::backend::{Memory, Operand, Spec};
use crossgemm_api::strided::{self, Strides};
use crossgemm_api::{
    Activation, DType, Error, ErrorKind, Layout, MatMut, MatRef, Product, Report, Result, c128,
};
use crossgemm_tensor_files::{Buffer, round_into};

use super::blocks::Addend;
use super::scales::Part;
use super::types::USE_FLOATS;
use super::{Block, Elements, Job, Panel};

impl Job<'_> {
    /// Computes the `panel` of the output from its `inputs`, and puts it `to` in `target`. If k is
    /// split, the sums so far wait there. `execute` runs a product on a device.
    pub fn multiply(
        &self,
        panel: &Panel,
        [a, b]: [MatRef; 2],
        (target, to): (&mut [u8], Layout),
        execute: &mut dyn FnMut(Product) -> Result<Report>,
    ) -> Result<Report> {
        if let Some(integers) = &self.integers {
            return self.multiply_integers(integers, panel, [a, b], (target, to), execute);
        }
        let [a_scale, b_scale] = self.read_scales(panel)?;
        let mut execute = |product: Product| {
            // Rebinding shortens the product's lifetime to that of the scales.
            let mut product: Product = product;
            if let Some(part) = &a_scale {
                product = product.a_scale(part.view()?);
            }
            if let Some(part) = &b_scale {
                product = product.b_scale(part.view()?.t());
            }
            let product =
                product.complex_alpha(self.formula.alpha).precision(self.method.precision);
            let product = product.conj_a(self.formula.conj_a).conj_b(self.formula.conj_b);
            let product = product.batch_invariant(self.method.batch_invariant);
            let outcome = execute(product.threads(self.method.threads).kernel(self.kernel));
            outcome.map_err(|error| match (error.kind(), self.out_dtype) {
                (ErrorKind::InvalidInput, DType::I32) => {
                    Error::invalid(format!("{error}; {USE_FLOATS}"))
                }
                _ => error,
            })
        };
        let wide = self.out_dtype.accumulator();
        if self.has_host_epilogue {
            let both = panel.c.with_up(self.matmul.layouts()[2].cols());
            let block = if self.formula.gated { both } else { panel.c };
            let mut products = Buffer::zeroed(block.count() * wide.size())?;
            let c = MatMut::from_bytes(&mut products, wide, 0, block.dense())?;
            let report = execute(Product::new(a, b, c))?;
            return self.host_epilogue(panel, &products, target, to).map(|()| report);
        }
        if let Some(c) = self.c.as_ref().filter(|_| panel.starts_sum) {
            c.read(panel.c, self.out_dtype, target, to)?;
        }
        let bias = if panel.ends_sum { self.read_bias(panel, wide)? } else { None };
        let residual = self.residual.as_ref().zip(self.residual_dtype()).filter(|_| panel.ends_sum);
        let residual = residual
            .map(|(it, dtype)| it.dense(panel.c, dtype).map(|it| (it, dtype)))
            .transpose()?;
        let mut product = Product::new(a, b, MatMut::from_bytes(target, self.out_dtype, 0, to)?)
            .complex_beta(if panel.starts_sum { self.beta } else { c128::ONE })
            .activation(if panel.ends_sum { self.formula.activation } else { Activation::None });
        if let Some((bias, row)) = &bias {
            product = product.bias(MatRef::from_bytes(bias, wide, 0, *row)?);
        }
        if let Some((residual, dtype)) = &residual {
            product = product.residual(MatRef::from_bytes(residual, *dtype, 0, panel.c.dense())?);
        }
        execute(if self.formula.gated { product.gated() } else { product })
    }

    /// What [`Job::multiply`] asks of a device, as estimates need it: without the elements.
    pub fn spec<'a>(&'a self, [a, b, c]: [Layout; 3]) -> Result<Spec<'a>> {
        // `cols` replaces the layout's columns, which may or may not count a gated B's second half.
        let host = |dtype, layout, cols| {
            let ([outer, batch, rows, _], strides) = strided::axes(layout);
            let layout = strided::layout([outer, batch, rows, cols], strides);
            Operand::new(dtype, layout).at(std::ptr::null_mut(), Memory::Host)
        };
        let (wide, a) = (self.out_dtype.accumulator(), host(self.dtype, a, a.cols()));
        let (out, n, beta) = match self.has_host_epilogue {
            true => (wide, c.cols() * self.widening(), c128::ZERO),
            false => (self.out_dtype, c.cols(), self.beta),
        };
        let b = host(self.b_dtype, b, n);
        let spec = Spec::from_operands(a, b, host(out, c, n))?
            .with_threads(self.method.threads)
            .with_kernel(self.kernel);
        if self.integers.is_some() {
            return Ok(spec);
        }
        // Of a complex scalar, an estimate needs only to know that it is not 0.
        let real = |it: c128| if it.im == 0.0 { it.re } else { it.l1_norm() };
        let mut spec = spec
            .with_scalars(real(self.formula.alpha), real(beta))
            .with_precision(self.method.precision)
            .with_batch_invariant(self.method.batch_invariant);
        let quantised = |spec: Spec<'a>| match self.b.quantised() {
            Some(weight) => spec.with_b_scheme(&weight.scheme),
            None => Ok(spec),
        };
        if self.has_host_epilogue {
            return quantised(spec);
        }
        let bias = self.bias.as_ref().map(|_| host(wide, Layout::row_major(1, n), n));
        if let Some(bias) = bias {
            spec = spec.with_bias(bias)?;
        }
        if let Some(dtype) = self.residual_dtype() {
            spec = spec.with_residual(host(dtype, c, n))?;
        }
        let spec = spec.with_activation(self.formula.activation);
        quantised(if self.formula.gated { spec.with_up(b, bias)? } else { spec })
    }

    fn read_scales(&self, panel: &Panel) -> Result<[Option<Part>; 2]> {
        let first_row = panel.c.offset / self.matmul.layouts()[2].cols().max(1);
        let ([of_a, of_b], rows, b) = (&self.scales, panel.c.layout.rows(), panel.b);
        Ok([
            of_a.as_ref().map(|it| it.part(first_row, rows, 0)).transpose()?,
            of_b.as_ref().map(|it| it.part(panel.first_col, b.layout.cols(), b.gap)).transpose()?,
        ])
    }

    pub(super) fn read_bias(
        &self,
        panel: &Panel,
        dtype: DType,
    ) -> Result<Option<(Elements, Layout)>> {
        let layout = Layout::row_major(1, panel.b.layout.cols());
        let row = Block { offset: panel.first_col, layout, gap: panel.b.gap };
        self.bias.as_ref().map(|bias| row.read(bias, dtype)).transpose()
    }

    /// From a panel's dense alpha·A·B to its elements, in f64 and with one rounding.
    fn host_epilogue(
        &self,
        panel: &Panel,
        products: &[u8],
        target: &mut [u8],
        to: Layout,
    ) -> Result<()> {
        let (dense, n) = (panel.c.dense(), panel.c.layout.cols());
        let read = |addend: &Option<Addend>| {
            addend.as_ref().map(|it| it.dense(panel.c, DType::F64)).transpose()
        };
        let zeros = || Buffer::zeroed(panel.c.count() * size_of::<f64>());
        let (mut sums, residual) = (read(&self.c)?.map_or_else(zeros, Ok)?, read(&self.residual)?);
        let bias = self.read_bias(panel, DType::F64)?;
        let (bias, residual) = (bias.as_ref().map(|it| &**it.0), residual.as_deref());
        let at = |values: Option<&[u8]>, at: usize| {
            values.map_or(0.0, |it| cast_slice::<_, f64>(it)[at])
        };
        // Every value fits f64, so a product that comes here was summed in f32.
        let (products, sums): (&[f32], &mut [f64]) =
            (cast_slice(products), cast_slice_mut(&mut sums));
        for (index, sum) in sums.iter_mut().enumerate() {
            let row = &products[index / n * n * self.widening()..];
            let biased = |col: usize| f64::from(row[col]) + at(bias, col);
            let (gate, up) = (biased(index % n), self.formula.gated.then(|| biased(index % n + n)));
            *sum = activate(self.formula.activation, gate + self.beta.re * *sum, up)
                + at(residual, index);
        }
        let strides = Strides::between(dense, to);
        strides.runs(strides.all()).try_for_each(|(from, to, len)| {
            let target = &mut target[to as usize * self.out_dtype.size()..];
            round_into(&sums[from as usize..][..len], target, self.out_dtype)
        })
    }
}
