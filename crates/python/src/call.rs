//! The part of a call that runs without the GIL.

use std::borrow::Cow;

use crossgemm::{Activation, Device, Error, ErrorKind, Gemm, MatMut, MatRef};
use crossgemm::{Precision, Product, Result, Stream, Weights, c128};
use crossgemm_broadcast::{Matmul, Strided};

use crate::array::Array;

/// The arguments that are not arrays.
pub(crate) struct Options<'a> {
    pub alpha: c128,
    pub beta: c128,
    pub activation: Activation,
    pub gated: bool,
    pub interleaved: bool,
    pub precision: Precision,
    pub batch_invariant: bool,
    pub threads: usize,
    pub backend: Option<&'a str>,
    pub kernel: &'a str,
}

/// All of a call but its output. The arrays are in one place.
pub(crate) struct Call<'a> {
    pub a: &'a Array,
    /// A matrix if it is packed or gated, and a stack if the rows are grouped. If it is packed, this has
    /// no elements.
    pub b: &'a Array,
    pub packed: Option<&'a Weights>,
    /// Whether a and b stand for the conjugates of their elements.
    pub conj: [bool; 2],
    /// A vector, or one for each group.
    pub bias: Option<&'a Array>,
    pub residual: Option<&'a Array>,
    /// Those of a and b, which have at least two axes, and the groups' ends. These may be on the host.
    pub scales: [Option<&'a Array>; 2],
    pub offsets: Option<&'a Array>,
    pub options: &'a Options<'a>,
}

impl Call<'_> {
    /// The axes of B that shape the output: those of one group's gate alone.
    #[inline]
    pub fn b_axes(&self) -> Cow<'_, Strided> {
        match (self.b.axes.shape(), self.b.axes.strides()) {
            (&[.., k, n], &[.., down, across]) if self.options.gated || self.offsets.is_some() => {
                Cow::Owned(Strided::new([(k, down), (n >> u8::from(self.options.gated), across)]))
            }
            _ => Cow::Borrowed(&self.b.axes),
        }
    }

    /// Computes into `c`. After an [`ErrorKind::Overlap`], it is untouched.
    ///
    /// # Safety
    ///
    /// The arrays are alive, `c` is writable and in the same place as the others, and on a device the
    /// stream is one of that device, on which the arrays may be used.
    pub unsafe fn run(&self, c: &Array, stream: usize) -> Result<()> {
        let (a, b) = (&self.a.axes, &*self.b_axes());
        // SAFETY: the caller's promise.
        unsafe {
            match self.residual {
                _ if self.scales.iter().any(Option::is_some) => {
                    // The scales of a stack are not broadcast.
                    let (none, own) = (
                        Strided::default(),
                        [self.scales[0], self.scales[1].filter(|_| self.offsets.is_none())],
                    );
                    let [addend, of_a, of_b] =
                        [self.residual, own[0], own[1]].map(|it| it.map_or(&none, |it| &it.axes));
                    self.execute(
                        &Matmul::with_scales([a, b, &c.axes], addend, [of_a, of_b])?,
                        c,
                        stream,
                    )
                }
                None => self.execute(&Matmul::new(a, b, &c.axes)?, c, stream),
                Some(residual) => {
                    self.execute(&Matmul::with_addend(a, b, &c.axes, &residual.axes)?, c, stream)
                }
            }
        }
    }

    /// As for [`Call::run`], and `matmul` has the axes of this call's arrays.
    unsafe fn execute<const N: usize>(
        &self,
        matmul: &Matmul<N>,
        c: &Array,
        stream: usize,
    ) -> Result<()> {
        let (options, calls, mut layouts) = (self.options, matmul.offsets(), matmul.layouts());
        // A product compares its own operands, but cannot see those of the others.
        let mut inputs = [self.a, self.b]
            .into_iter()
            .chain(self.bias)
            .chain(self.residual)
            .chain(self.scales.into_iter().flatten());
        if calls.len() > 1 && inputs.any(|input| input.is_near(c)) {
            return Err(Error::new(ErrorKind::Overlap, "the output may overlap an input"));
        }
        if self.offsets.is_some() {
            // An empty output comes as a batch of 0, but the groups are the batch.
            layouts = layouts.map(|layout| layout.batched(1, 0));
        }
        if options.gated || self.offsets.is_some() {
            layouts[1] = self.b.layout();
        }

        let device = c.place.device()?;
        let home = device.or_else(|| MatRef::from(self.packed?).device());
        let gemm =
            target(options.backend, home)?.precision(options.precision).threads(options.threads);
        // SAFETY: the caller's promise.
        let stream = device.map(|device| unsafe { Stream::from_raw(device, stream) });
        // SAFETY: the caller's promise; each layout and offset stays within its array's axes.
        let input = |array: &Array, offset, layout| unsafe { array.view(offset, layout, device) };
        for offsets in calls {
            let a = input(self.a, offsets[0], layouts[0])?;
            let b = match self.packed {
                Some(packed) => packed.into(),
                None => input(self.b, offsets[1], layouts[1])?,
            };
            // SAFETY: as for the inputs, and an overlap with them is refused.
            let c = unsafe { MatMut::from_raw(c.at(offsets[2]), c.dtype, layouts[2], device)? };
            let mut product = Product::new(a, b, c)
                .complex_alpha(options.alpha)
                .complex_beta(options.beta)
                .conj_a(self.conj[0])
                .conj_b(self.conj[1])
                .activation(options.activation)
                .batch_invariant(options.batch_invariant)
                .kernel(options.kernel);
            if options.gated {
                product =
                    if options.interleaved { product.gated_interleaved() } else { product.gated() };
            }
            if let Some(bias) = self.bias {
                product = product.bias(input(bias, 0, bias.layout())?);
            }
            if let (Some(scale), Some(&layout)) = (self.scales[0], layouts.get(4)) {
                product = product.a_scale(input(scale, offsets[4], layout)?);
            }
            if let (Some(scale), Some(&layout)) = (self.scales[1], layouts.get(5)) {
                let layout = if self.offsets.is_some() { scale.layout() } else { layout };
                product = product.b_scale(input(scale, offsets[5], layout)?);
            }
            if let Some(ends) = self.offsets {
                product = product.groups(input(ends, 0, ends.layout())?);
            }
            if let (Some(residual), Some(&layout)) = (self.residual, layouts.get(3)) {
                product = product.residual(input(residual, offsets[3], layout)?);
            }
            if let Some(stream) = &stream {
                product = product.stream(stream);
            }
            gemm.execute(product)?;
        }
        Ok(())
    }
}

/// What `backend` names. For operands on a device, the name of its back end alone means that device.
pub(crate) fn target(backend: Option<&str>, home: Option<Device>) -> Result<Gemm> {
    match (backend, home) {
        (None, _) => Ok(Gemm::auto()),
        (Some(name), Some(device)) if name == device.library().name() => Ok(device.into()),
        (Some(name), _) => Gemm::on(name),
    }
}
