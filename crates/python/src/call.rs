//! The part of a call that runs without the GIL.

use crossgemm::{Activation, Device, Error, ErrorKind, Gemm, Layout, MatMut, MatRef};
use crossgemm::{Precision, Product, Registry, Result, Stream};
use crossgemm_broadcast::Matmul;

use crate::array::{Array, Place};

/// All of a call but its output. The arrays are in one place.
pub(crate) struct Call<'a> {
    pub a: &'a Array,
    pub b: &'a Array,
    /// A vector.
    pub bias: Option<&'a Array>,
    pub alpha: f64,
    pub beta: f64,
    pub activation: Activation,
    pub precision: Precision,
    pub threads: usize,
    pub backend: Option<&'a str>,
    pub kernel: &'a str,
    /// The caller's current stream, for arrays on a GPU.
    pub stream: usize,
}

impl Call<'_> {
    /// Computes into `c`. After an [`ErrorKind::Overlap`], it is untouched.
    ///
    /// # Safety
    ///
    /// The arrays are alive, `c` is writable and in the same place as the others, and on a GPU the
    /// stream is one of that GPU, on which the arrays may be used.
    pub unsafe fn run(&self, c: &Array) -> Result<()> {
        let matmul = Matmul::new(&self.a.axes, &self.b.axes, &c.axes)?;
        let offsets = matmul.offsets();
        // A product compares its own operands, but cannot see those of the others.
        let mut inputs = [self.a, self.b].into_iter().chain(self.bias);
        if offsets.len() > 1 && inputs.any(|input| input.is_near(c)) {
            return Err(Error::new(ErrorKind::Overlap, "the output may overlap an input"));
        }

        let device = match c.place {
            Place::Host => None,
            Place::Cuda(ordinal) => Some(Registry::global().library("cuda")?.device(ordinal)?),
        };
        let gemm = self.target(device)?.precision(self.precision).threads(self.threads);
        // SAFETY: the caller's promise.
        let stream = device.map(|device| unsafe { Stream::from_raw(device, self.stream) });
        // SAFETY: the caller's promise; each layout and offset stays within its array's axes.
        let input = |array: &Array, offset, layout| unsafe {
            match device {
                None => MatRef::from_raw_unaligned(array.at(offset), array.dtype, layout),
                Some(_) => MatRef::from_raw(array.at(offset), array.dtype, layout, device),
            }
        };
        let [a_layout, b_layout, c_layout] = matmul.layouts();
        for [a_offset, b_offset, c_offset] in offsets {
            let (a, b) = (input(self.a, a_offset, a_layout)?, input(self.b, b_offset, b_layout)?);
            // SAFETY: as for the inputs, and an overlap with them is refused.
            let c = unsafe { MatMut::from_raw(c.at(c_offset), c.dtype, c_layout, device)? };
            let mut product = Product::new(a, b, c)
                .alpha(self.alpha)
                .beta(self.beta)
                .activation(self.activation)
                .kernel(self.kernel);
            if let Some(bias) = self.bias {
                let layout = Layout::strided(1, bias.axes.shape()[0], 0, bias.axes.strides()[0]);
                product = product.bias(input(bias, 0, layout)?);
            }
            if let Some(stream) = &stream {
                product = product.stream(stream);
            }
            gemm.execute(product)?;
        }
        Ok(())
    }

    /// For arrays on `device`, the name of its back end alone means that device.
    fn target(&self, device: Option<Device>) -> Result<Gemm> {
        match (self.backend, device) {
            (None, _) => Ok(Gemm::auto()),
            (Some(name), Some(device)) if name == device.library().name() => Ok(device.into()),
            (Some(name), _) => Gemm::on(name),
        }
    }
}
