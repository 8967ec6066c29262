//! Multiplying one panel.

use crossgemm_api::backend::{Memory, Operand, Spec};
use crossgemm_api::strided::Strides;
use crossgemm_api::{
    Activation, DType, Error, ErrorKind, Layout, MatMut, MatRef, Product, Report, Result,
};
use crossgemm_tensor_files::{Buffer, round_into};

use super::job::USE_FLOATS;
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
        let mut execute = |product: Product| {
            let product = product.alpha(self.formula.alpha).precision(self.method.precision);
            let outcome = execute(product.threads(self.method.threads).kernel(self.kernel));
            outcome.map_err(|error| match (error.kind(), self.dtype) {
                (ErrorKind::InvalidInput, DType::I8) => {
                    Error::invalid(format!("{error}; {USE_FLOATS}"))
                }
                _ => error,
            })
        };
        let wide = self.dtype.accumulator();
        if self.has_host_epilogue {
            let mut products = Buffer::zeroed(panel.c.count() * wide.size())?;
            let c = MatMut::from_bytes(&mut products, wide, 0, panel.c.dense())?;
            let report = execute(Product::new(a, b, c))?;
            return self.host_epilogue(panel, &products, target, to).map(|()| report);
        }
        if let Some(c) = self.c.as_ref().filter(|_| panel.starts_sum) {
            c.read(panel.c, self.out_dtype, target, to)?;
        }
        let bias = if panel.ends_sum { self.read_bias(panel, wide)? } else { None };
        let mut product = Product::new(a, b, MatMut::from_bytes(target, self.out_dtype, 0, to)?)
            .beta(if panel.starts_sum { self.beta } else { 1.0 })
            .activation(if panel.ends_sum { self.formula.activation } else { Activation::None });
        if let Some((bias, row)) = &bias {
            product = product.bias(MatRef::from_bytes(bias, wide, 0, *row)?);
        }
        execute(product)
    }

    /// What [`Job::multiply`] asks of a device, as estimates need it: without the elements.
    pub fn spec(&self, [a, b, c]: [Layout; 3]) -> Result<Spec<'_>> {
        let host =
            |dtype, layout| Operand::new(dtype, layout).at(std::ptr::null_mut(), Memory::Host);
        let wide = self.dtype.accumulator();
        let out = if self.has_host_epilogue { wide } else { self.out_dtype };
        let spec = Spec::from_operands(host(self.dtype, a), host(self.dtype, b), host(out, c))?
            .with_scalars(self.formula.alpha, if self.has_host_epilogue { 0.0 } else { self.beta })
            .with_precision(self.method.precision)
            .with_threads(self.method.threads)
            .with_kernel(self.kernel);
        if self.has_host_epilogue {
            return Ok(spec);
        }
        let spec = spec.with_activation(self.formula.activation);
        match self.bias {
            Some(_) => spec.with_bias(host(wide, Layout::row_major(1, c.cols()))),
            None => Ok(spec),
        }
    }

    fn read_bias(&self, panel: &Panel, dtype: DType) -> Result<Option<(Elements, Layout)>> {
        let row =
            Block { offset: panel.first_col, layout: Layout::row_major(1, panel.c.layout.cols()) };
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
        let activate: fn(f64) -> f64 = match self.formula.activation {
            Activation::None => |x| x,
            Activation::Relu => |x| if x < 0.0 { 0.0 } else { x },
            Activation::Gelu => |x| 0.5 * x * libm::erfc(-x * std::f64::consts::FRAC_1_SQRT_2),
            Activation::Silu => |x| x / (1.0 + (-x).exp()),
            other => return Err(Error::unsupported(format!("the host's epilogue lacks {other}"))),
        };
        // Every value fits f64, so a product that comes here was summed in f32.
        let (products, dense): (&[f32], _) = (bytemuck::cast_slice(products), panel.c.dense());
        let mut sums = Buffer::zeroed(products.len() * size_of::<f64>())?;
        if let Some(c) = &self.c {
            c.read(panel.c, DType::F64, &mut sums, dense)?;
        }
        let bias = self.read_bias(panel, DType::F64)?;
        let bias = bias.as_ref().map_or(&[0.0][..], |(bias, _)| bytemuck::cast_slice(bias));
        let sums: &mut [f64] = bytemuck::cast_slice_mut(&mut sums);
        for ((sum, &product), bias) in sums.iter_mut().zip(products).zip(bias.iter().cycle()) {
            *sum = activate(f64::from(product) + self.beta * *sum + bias);
        }
        let strides = Strides::between(dense, to);
        strides.runs(strides.all()).try_for_each(|(from, to, len)| {
            let target = &mut target[to as usize * self.out_dtype.size()..];
            round_into(&sums[from as usize..][..len], target, self.out_dtype)
        })
    }
}
