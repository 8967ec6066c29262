//! One case set up on a device, ready to run with one kernel after another.

use std::ops::Range;
use std::sync::Arc;

use crossgemm_api::{
    Device, DeviceMatrix, Error, MatMut, MatRef, Product, Result, Stream, Weights,
};

use crate::buffer::Buffer;
use crate::case::{Case, Expected, Residual, Values};
use crate::check;
use crate::placement::Route;
use crate::quantised::{Golden, Repeated};

/// An input with its guards, and their copy on the device if it is resident.
pub(crate) struct Input(Buffer, Option<DeviceMatrix>);

impl Input {
    pub fn new(buffer: Buffer, device: Device, resident: bool) -> Result<Self> {
        let copy = resident.then(|| device.upload(buffer.whole()?)).transpose()?;
        Ok(Self(buffer, copy))
    }

    pub fn view(&self) -> Result<MatRef<'_>> {
        match self {
            Self(buffer, Some(copy)) => copy.view_as(buffer.offset, buffer.layout),
            Self(buffer, None) => buffer.view(),
        }
    }
}

/// Packs so many matrices and rows of a golden weight, which the device must read back as they are.
pub(crate) fn pack_golden(
    golden: &'static Golden,
    shape: [usize; 2],
    device: Device,
) -> Result<Weights> {
    let weights = device.pack_quantised(&Repeated::new(golden, shape))?;
    let (values, k) = (weights.decode()?, golden.k);
    let differs = |&row: &usize| {
        values.as_slice()[row * k..][..k] != golden.values[golden.row_at(row) * k..][..k]
    };
    match (0..shape[0] * shape[1]).find(differs) {
        Some(row) => {
            Err(Error::invalid(format!("row {row} of the weights is read back with other values")))
        }
        None => Ok(weights),
    }
}

pub(crate) struct Trial<'a> {
    case: &'a Case,
    device: Device,
    values: Arc<dyn Values>,
    a: Input,
    b: Input,
    bias: Option<Input>,
    residual: Option<Input>,
    packed: Option<Weights>,
    stream: Option<Stream>,
    /// C as every run finds it.
    initial: Buffer,
    c: Buffer,
    resident_c: Option<DeviceMatrix>,
    /// The last output that was right. Another with the same bytes needs no second look.
    accepted: Option<Buffer>,
}

impl<'a> Trial<'a> {
    pub fn new(case: &'a Case, device: Device) -> Result<Self> {
        let (values, [a, b, c], route) = (case.values(), case.layouts(), case.route);
        let mut a = Buffer::guarded(case.types.input, a, case.spacing[0])?;
        let mut b = Buffer::guarded(case.types.input, b, case.spacing[1])?;
        let mut initial = Buffer::guarded(case.types.output, c, case.spacing[2])?;
        // What may not be read stays NaN.
        if case.alpha != 0.0 {
            a = a.filled(|item, row, inner| values.a(item, row, inner));
            b = b.filled(|item, inner, col| values.b(item, inner, col));
        }
        if case.beta != 0.0 || case.residual == Some(Residual::InPlace) {
            initial = initial.filled(|item, row, col| values.c(item, row, col));
        }
        let bias = case.bias.zip(case.bias_layout()).map(|((dtype, spacing), layout)| {
            let bias = Buffer::guarded(dtype, layout, spacing)?;
            let resident = !matches!(route, Route::Host | Route::HostB | Route::PackedHost);
            Input::new(bias.filled(|_, _, col| values.bias(col)), device, resident)
        });
        let residual = case.residual_layout().map(|(dtype, layout, spacing)| {
            let residual = Buffer::guarded(dtype, layout, spacing)?;
            let residual = residual.filled(|item, row, col| values.residual(item, row, col));
            // On the mixed routes it is where C is not.
            let mixed = matches!(route, Route::HostB | Route::ResidentB);
            Input::new(residual, device, route.is_resident() != mixed)
        });
        Ok(Self {
            case,
            residual: residual.transpose()?,
            device,
            packed: match case.weights {
                Some(golden) => Some(pack_golden(golden, [1, case.width()], device)?),
                None => route.is_packed().then(|| device.pack(b.view()?)).transpose()?,
            },
            stream: (route == Route::Stream).then(|| device.stream()).transpose()?,
            a: Input::new(a, device, route.is_resident())?,
            b: Input::new(b, device, route.has_resident_b())?,
            bias: bias.transpose()?,
            resident_c: route.is_resident().then(|| device.upload(initial.whole()?)).transpose()?,
            c: initial.try_clone()?,
            initial,
            values,
            accepted: None,
        })
    }

    /// Makes the call and waits for it. An empty `kernel` leaves the choice to the back end.
    pub fn launch(&mut self, kernel: &str) -> Result<&'static str> {
        self.launch_rows(kernel, 0..self.case.m, self.case.threads)
    }

    /// Like [`Trial::launch`], for some rows of each matrix.
    pub fn launch_rows(
        &mut self,
        kernel: &str,
        rows: Range<usize>,
        threads: usize,
    ) -> Result<&'static str> {
        let case = self.case;
        let Buffer { dtype, layout, offset, .. } = self.c;
        let b = self.packed.as_ref().map_or_else(|| self.b.view(), |packed| Ok(packed.into()))?;
        let mut residual = self.residual.as_ref().map(Input::view).transpose()?;
        let c = match &mut self.resident_c {
            _ if case.residual == Some(Residual::InPlace) => {
                let (start, device) = match &self.resident_c {
                    Some(copy) => (copy.as_ptr(), Some(self.device)),
                    None => (self.c.bytes_mut().as_mut_ptr().cast(), None),
                };
                let first = start.wrapping_byte_add(offset * dtype.size());
                // SAFETY: both views are the output, which nothing else uses until the wait below.
                unsafe {
                    residual = Some(MatRef::from_raw(first, dtype, layout, device)?);
                    MatMut::from_raw(first, dtype, layout, device)?
                }
            }
            Some(copy) => copy.view_mut_as(offset, layout)?,
            None => self.c.view_mut()?,
        };
        let a = self.a.view()?.slice_rows(rows.clone())?;
        let mut product = Product::new(a, b, c.slice_rows(rows.clone())?)
            .alpha(case.alpha)
            .beta(case.beta)
            .activation(case.activation)
            .precision(case.types.precision)
            .batch_invariant(case.batch_invariant)
            .threads(threads)
            .kernel(kernel);
        if case.gated {
            product = product.gated();
        }
        if let Some(residual) = residual {
            product = product.residual(residual.slice_rows(rows)?);
        }
        if let Some(bias) = &self.bias {
            product = product.bias(bias.view()?);
        }
        if let Some(stream) = &self.stream {
            product = product.stream(stream);
        }
        let report = self.device.execute(product)?;
        match &self.stream {
            Some(stream) => stream.synchronize()?,
            // A host output must be there on return, so it gets no wait to hide behind.
            None if self.resident_c.is_some() => self.device.synchronize()?,
            None => {}
        }
        Ok(report.kernel())
    }

    /// Brings the output to the host.
    pub fn fetch(&mut self) -> Result<()> {
        self.resident_c.as_ref().map_or(Ok(()), |copy| copy.copy_to(self.c.whole_mut()?))
    }

    /// Puts the old C back.
    pub fn reset(&mut self) -> Result<()> {
        match &mut self.resident_c {
            Some(copy) => copy.copy_from(self.initial.whole()?)?,
            None => self.c.bytes_mut().copy_from_slice(self.initial.bytes()),
        }
        Ok(())
    }

    /// Whether the fetched output is still the old C.
    pub fn is_untouched(&self) -> bool {
        self.c.bytes() == self.initial.bytes()
    }

    /// Judges the fetched output.
    pub fn check(&mut self) -> Result<(), String> {
        if self.accepted.as_ref().is_none_or(|accepted| accepted.bytes() != self.c.bytes()) {
            check::output(self.case, &*self.values, &self.initial, &self.c)?;
            self.accepted = None;
            self.accepted = self.c.try_clone().ok();
        }
        Ok(())
    }

    /// Whether right outputs can differ, so that a second run says something.
    pub fn has_rounding(&self) -> bool {
        !self.c.layout.is_empty() && matches!(self.values.expected(0, 0, 0), Expected::Near { .. })
    }

    /// Whether the fetched output has the bits of the one that last passed [`Trial::check`].
    pub fn is_as_accepted(&self) -> bool {
        self.accepted.as_ref().is_some_and(|accepted| accepted.bytes() == self.c.bytes())
    }

    /// Compares the fetched output with the one that last passed [`Trial::check`].
    pub fn check_repeat(&self) -> Result<(), String> {
        self.accepted.as_ref().map_or(Ok(()), |first| check::repeated(self.case, first, &self.c))
    }
}
