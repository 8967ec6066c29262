//! One compound case set up on a device.

use crossgemm_api::backend::Features;
use crossgemm_api::{DType, Device, DeviceMatrix, Layout, MatMut, MatRef, Mixture, Product};
use crossgemm_api::{Error, ErrorKind, Result, Weights};

use super::reference::Near;
use super::{Compound, Gate, Side, Tensor};
use crate::buffer::{Buffer, decode, visit};
use crate::placement::Spacing;
use crate::trial::{Input, pack_golden};

/// One product's B, its scale and its bias.
struct Right {
    b: Input,
    packed: Option<Weights>,
    scale: Option<Input>,
    bias: Option<Input>,
}

impl Right {
    fn b(&self) -> Result<MatRef<'_>> {
        self.packed.as_ref().map_or_else(|| self.b.view(), |packed| Ok(packed.into()))
    }
}

pub(crate) struct Trial<'a> {
    case: &'a Compound,
    device: Device,
    a: Input,
    a_scale: Option<Input>,
    rights: Vec<Right>,
    ends: Input,
    routing: [Input; 2],
    residual: Input,
    initial: Buffer,
    resident_c: Option<DeviceMatrix>,
    expected: Vec<Option<Vec<Near>>>,
    /// Whether the front end found bad ends in host memory, where an error is the right answer.
    pub was_rightly_refused: bool,
}

/// `tensor` with guards. If it `is_turned`, the operand is its transpose.
fn buffer(tensor: &Tensor, dtype: DType, spacing: Spacing, is_turned: bool) -> Result<Buffer> {
    let [items, rows, cols] = tensor.shape;
    let layout = spacing.layout(dtype, [1, items, rows, cols]);
    let buffer = Buffer::guarded(dtype, if is_turned { layout.t() } else { layout }, spacing)?;
    Ok(buffer.filled(
        |item, row, col| {
            if is_turned { tensor.at(item, col, row) } else { tensor.at(item, row, col) }
        },
    ))
}

impl<'a> Trial<'a> {
    pub fn new(case: &'a Compound, device: Device) -> Result<Self> {
        let (numbers, spacing, route) = (case.numbers(), case.spacing, case.route);
        let input = |tensor: &Tensor, dtype, is_turned| {
            Input::new(buffer(tensor, dtype, spacing, is_turned)?, device, route.is_resident())
        };
        let right = |Side { b, scale, bias }: &Side| {
            let ([matrices, n, k], dtype) = (b.shape, case.inputs[1]);
            let mut stored = buffer(b, dtype, spacing, true)?;
            if case.is_b_by_rows {
                let by_rows =
                    Buffer::guarded(dtype, spacing.layout(dtype, [1, matrices, k, n]), spacing)?;
                stored = by_rows.filled(|item, inner, col| b.at(item, col, inner));
            }
            let packed = match case.weights {
                Some(golden) => Some(pack_golden(golden, [matrices, n], device)?),
                None => route.is_packed().then(|| device.pack(stored.view()?)).transpose()?,
            };
            let as_matrix = |it: &Tensor| {
                let by_rows = Tensor { shape: [1, it.shape[0], n], values: it.values.clone() };
                input(&by_rows, case.output, false)
            };
            Ok::<_, Error>(Right {
                b: Input::new(stored, device, route.has_resident_b())?,
                packed,
                scale: scale.as_ref().map(|it| input(it, DType::F32, true)).transpose()?,
                bias: bias.as_ref().map(as_matrix).transpose()?,
            })
        };
        let ends =
            Buffer::guarded(DType::I32, Layout::row_major(1, case.ends.len()), Spacing::Dense)?;
        let [experts, weights] = &numbers.routing;
        let mut initial = buffer(&numbers.addend, case.output, spacing, false)?;
        if case.beta == 0.0 {
            initial = Buffer::guarded(case.output, initial.layout, spacing)?;
        }
        Ok(Self {
            case,
            device,
            a: input(&numbers.a, case.inputs[0], false)?,
            a_scale: numbers.a_scale.as_ref().map(|it| input(it, DType::F32, false)).transpose()?,
            rights: numbers.sides.iter().map(right).collect::<Result<_>>()?,
            ends: Input::new(
                ends.filled(|_, _, group| case.ends[group].into()),
                device,
                route.is_resident(),
            )?,
            routing: [input(experts, DType::I32, false)?, input(weights, case.output, false)?],
            residual: input(&numbers.addend, case.output, false)?,
            resident_c: route.is_resident().then(|| device.upload(initial.whole()?)).transpose()?,
            initial,
            expected: case.expected(&numbers),
            was_rightly_refused: false,
        })
    }

    /// Makes the call from the old C, and gives the kernel's name and the new C.
    pub fn launch(&mut self, kernel: &str) -> Result<(&'static str, Buffer)> {
        match self.launch_rows(kernel, self.case.m) {
            Err(error) if self.case.has_bad_ends() && error.kind() == ErrorKind::InvalidInput => {
                let features = self.device.library().features();
                self.was_rightly_refused = !features.contains(Features::GROUPED);
                Err(Error::unsupported(error.to_string()))
            }
            outcome => outcome,
        }
    }

    /// The same for the first `rows`. Only a product without groups, or a mixture, may lose some.
    fn launch_rows(&mut self, kernel: &str, rows: usize) -> Result<(&'static str, Buffer)> {
        if self.case.top_k > 0 && !kernel.is_empty() {
            return Err(Error::unsupported("a mixture takes no forced kernel"));
        }
        let (mut c, mut resident) = (self.initial.try_clone()?, self.resident_c.take());
        let outcome = match &mut resident {
            Some(copy) => (copy.view_mut_as(c.offset, c.layout))
                .and_then(|view| self.call(kernel, view.slice_rows(0..rows)?))
                .and_then(|name| copy.copy_to(c.whole_mut()?).map(|()| name))
                .and_then(|name| copy.copy_from(self.initial.whole()?).map(|()| name)),
            None => c.view_mut().and_then(|view| self.call(kernel, view.slice_rows(0..rows)?)),
        };
        self.resident_c = resident;
        Ok((outcome?, c))
    }

    fn call(&self, kernel: &str, c: MatMut) -> Result<&'static str> {
        let (case, first, rows) = (self.case, &self.rights[0], 0..c.layout().rows());
        let a = self.a.view()?.slice_rows(rows.clone())?;
        if let Some(down) = self.rights.get(1) {
            let [experts, weights] =
                self.routing.each_ref().map(|it| it.view()?.slice_rows(rows.clone()));
            let mut layer = Mixture::new(a, first.b()?, down.b()?, experts?, weights?, c)
                .activation(case.activation)
                .precision(case.precision)
                .batch_invariant(case.batch_invariant);
            if let Some((gate_up, down)) = first.bias.as_ref().zip(down.bias.as_ref()) {
                layer = layer.gate_up_bias(gate_up.view()?).down_bias(down.view()?);
            }
            let layer = if case.gate == Gate::Interleaved { layer.interleaved() } else { layer };
            return Ok(self.device.mix(layer)?.kernel());
        }
        let mut product = Product::new(a, first.b()?, c)
            .beta(case.beta)
            .activation(case.activation)
            .precision(case.precision)
            .batch_invariant(case.batch_invariant)
            .kernel(kernel);
        product = match case.gate {
            Gate::None => product,
            Gate::Halves => product.gated(),
            Gate::Interleaved => product.gated_interleaved(),
        };
        if let Some(scale) = self.a_scale.as_ref().map(Input::view).transpose()? {
            product = product.a_scale(scale.slice_rows(0..rows.end.min(scale.layout().rows()))?);
        }
        if let Some(scale) = &first.scale {
            product = product.b_scale(scale.view()?);
        }
        if let Some(bias) = &first.bias {
            product = product.bias(bias.view()?);
        }
        if case.has_residual {
            product = product.residual(self.residual.view()?.slice_rows(rows)?);
        }
        if !case.ends.is_empty() {
            product = product.groups(self.ends.view()?);
        }
        Ok(self.device.execute(product)?.kernel())
    }

    /// Judges an output, and the guards around it.
    pub fn check(&self, c: &Buffer) -> Result<(), String> {
        let mut strays =
            (0..c.len).filter(|&index| c.get(index) != self.initial.get(index)).count();
        let (mut wrong, mut first) = (0, None);
        visit(c.layout, c.offset, |[item, row, col], index| {
            let Some(expected) = &self.expected[item * self.case.m + row] else { return };
            strays -= usize::from(c.get(index) != self.initial.get(index));
            let (got, Near { value, error }) = (decode(c.dtype, c.get(index)), expected[col]);
            let is_close = value.is_finite() && (got - value).abs() <= error;
            if !(is_close || got == value || (got.is_nan() && value.is_nan())) {
                wrong += 1;
                first.get_or_insert(format!(
                    "C[{item}, {row}, {col}] is {got:?}, expected {value:?} within {error:.1e}"
                ));
            }
        });
        match (first, strays) {
            (Some(first), _) => Err(format!("{first}; {wrong} elements are wrong")),
            (None, 0) => Ok(()),
            (None, _) => Err(format!("changed {strays} elements outside the output")),
        }
    }

    /// Compares `c` with a second run's, which has fewer rows if their bits are to be the same.
    pub fn is_repeated(&mut self, kernel: &str, c: &Buffer) -> Result<bool> {
        let may_cut = self.case.batch_invariant && self.case.group() != "grouped";
        let rows = if may_cut { self.case.m.div_ceil(9) } else { self.case.m };
        let (again, mut is_same) = (self.launch_rows(kernel, rows)?.1, true);
        visit(c.layout, c.offset, |[_, row, _], index| {
            is_same &= row >= rows || again.get(index) == c.get(index)
        });
        Ok(is_same)
    }
}
