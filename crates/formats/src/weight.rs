//! One weight, on its way from a checkpoint to a device.

use std::sync::Arc;

use crossgemm_api::quant::{Reader, ScaleType, Source};
use crossgemm_api::{
    DType, Device, Element, Error, Layout, MatRef, Matrix, Result, Weights, float_mode,
};
use crossgemm_broadcast::Tuple;

use crate::quantise::Quantiser;
use crate::stack::{Expert, Pieces, Reordered, Stack};

/// An n×k weight as `nn.Linear` has it, or a stack of them. It borrows its tensors.
#[derive(Clone)]
pub struct Weight<'a> {
    format: String,
    shape: Vec<usize>,
    pub(crate) bytes: usize,
    form: Form<'a>,
}

#[derive(Clone)]
enum Form<'a> {
    /// Its rows, in one piece or in several of whole rows.
    Dense(Vec<Floats<'a>>),
    /// The matrices of a stack are its rows, one after another.
    Quantised(Arc<dyn Source + 'a>),
}

/// Floating-point numbers at any address.
#[derive(Clone, Copy)]
pub(crate) struct Floats<'a>(pub DType, pub &'a [u8]);

impl Floats<'_> {
    /// Fills `values` from element `first` on.
    pub fn read(self, first: usize, values: &mut [f32]) {
        let bytes = &self.1[first * self.0.size()..];
        match narrow_type(self.0) {
            Some(kind) => kind.read(bytes, values),
            None => {
                let wide = bytes.as_chunks().0.iter().map(|it| f64::from_le_bytes(*it));
                values.iter_mut().zip(wide).for_each(|(value, wide)| *value = wide as f32);
            }
        }
    }
}

fn narrow_type(dtype: DType) -> Option<ScaleType> {
    dtype.name().parse().ok().filter(|_| dtype.is_float())
}

impl std::fmt::Debug for Weight<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.format, Tuple(&self.shape))
    }
}

impl<'a> Weight<'a> {
    /// A dense weight of floating-point numbers, by rows.
    pub fn dense<T: Element>(values: &'a [T], shape: &[usize]) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice(values), T::DTYPE, shape)
    }

    /// [`Weight::dense`], from the elements' bytes, which need no alignment.
    pub fn from_bytes(bytes: &'a [u8], dtype: DType, shape: &[usize]) -> Result<Self> {
        if !dtype.is_float() {
            return Err(Error::invalid(format!(
                "a weight holds f16, bf16, f32 or f64, not {dtype}"
            )));
        }
        if shape.iter().try_fold(dtype.size(), |all, &len| all.checked_mul(len))
            != Some(bytes.len())
        {
            let (count, shape) = (bytes.len() / dtype.size(), Tuple(shape));
            return Err(Error::invalid(format!("{count} elements do not have the shape {shape}")));
        }
        Self::new(dtype.name(), shape, bytes.len(), Form::Dense(vec![Floats(dtype, bytes)]))
    }

    pub(crate) fn quantised(
        format: &str,
        shape: &[usize],
        source: impl Source + 'a,
    ) -> Result<Self> {
        let matrices = if let &[experts, _, _] = shape { experts } else { 1 };
        let source = Stack::new(vec![Arc::new(source)], matrices)?;
        Self::new(format, shape, 0, Form::Quantised(Arc::new(source)))
    }

    /// Puts weights of one format and k one after another: for each expert in turn, its `parts`, such
    /// as the gate and then up. The result is experts×n×k.
    pub fn stack(experts: &[Vec<Self>]) -> Result<Self> {
        let all = || experts.iter().flatten();
        let first = all().next().ok_or_else(|| Error::invalid("there is no weight to stack"))?;
        let rows = |parts: &Vec<Self>| parts.iter().map(|part| part.sides()[0]).sum::<usize>();
        let shape = [experts.len(), rows(&experts[0]), first.sides()[1]];
        let differs = |it: &&Self| it.format != first.format || it.shape[1..] != shape[2..];
        if let Some(other) = all().find(differs) {
            return Err(Error::invalid(format!(
                "cannot stack a weight of {first:?} with one of {other:?}"
            )));
        }
        if experts.iter().any(|parts| rows(parts) != shape[1]) {
            return Err(Error::invalid("cannot stack experts with different numbers of rows"));
        }
        let (mut pieces, mut sources) = (Vec::new(), Vec::new());
        all().for_each(|weight| match &weight.form {
            Form::Dense(own) => pieces.extend(own),
            Form::Quantised(source) => sources.push(source.clone()),
        });
        let form = match sources.is_empty() {
            true => Form::Dense(pieces),
            false => Form::Quantised(Arc::new(Stack::new(sources, shape[0])?)),
        };
        Self::new(&first.format, &shape, all().map(|weight| weight.bytes).sum(), form)
    }

    fn new(format: &str, shape: &[usize], bytes: usize, form: Form<'a>) -> Result<Self> {
        if !(2..=3).contains(&shape.len()) || shape.contains(&0) {
            let message =
                format!("a weight is n×k or experts×n×k, and not empty; {} is not", Tuple(shape));
            return Err(Error::invalid(message));
        }
        Ok(Self { format: format.to_owned(), shape: shape.to_vec(), bytes, form })
    }

    /// Rounds a dense weight to the nearest values of `format`. Codes are worked out as it is packed.
    ///
    /// | Format | Codes | Scales |
    /// |---|---|---|
    /// | `int4` | 4 bits | one, and a zero point, for every 128 along k |
    /// | `int8`, `fp8` | int8 or E4M3 | one for each row |
    /// | `fp8-block` | E4M3 | one for each block of 128×128 |
    /// | `mxfp4` | FP4 | a power of two for every 32 along k |
    pub fn quantise(&self, format: &str) -> Result<Self> {
        let Form::Dense(pieces) = &self.form else {
            return Err(Error::invalid(format!(
                "the weight is quantised already, as {}",
                self.format
            )));
        };
        let (format, n) = (format.trim().to_lowercase(), self.shape[self.shape.len() - 2]);
        let quantiser = float_mode::with_default(|| {
            Quantiser::new(Pieces::new(pieces), self.sides(), n, &format)
        })?;
        let bytes = quantiser.bytes();
        Ok(Self { bytes, ..Self::quantised(&format, &self.shape, quantiser)? })
    }

    /// One matrix of a stack.
    pub fn expert(&self, index: usize) -> Result<Self> {
        let (experts, n, k) = match self.shape[..] {
            [experts, n, k] if index < experts => (experts, n, k),
            _ => return Err(Error::invalid(format!("a weight of {self:?} has no expert {index}"))),
        };
        let bytes = self.bytes / experts;
        let form = match &self.form {
            Form::Dense(pieces) => {
                Form::Dense(Pieces::new(pieces).part(index * n * k, n * k).collect())
            }
            Form::Quantised(stack) => {
                Form::Quantised(Arc::new(Expert { stack: stack.clone(), index, n }))
            }
        };
        Self::new(&self.format, &[n, k], bytes, form)
    }

    /// The matrix whose row i is this one's row `order[i]`. llama.cpp, for one, stores the rows of
    /// queries and keys in another order than Transformers.
    pub fn rows(&self, order: &[usize]) -> Result<Self> {
        let (n, k) = match self.shape[..] {
            [n, k] if order.iter().all(|&row| row < n) => (n, k),
            _ => return Err(Error::invalid(format!("a weight of {self:?} lacks those rows"))),
        };
        let form = match &self.form {
            Form::Dense(pieces) => {
                let all = Pieces::new(pieces);
                Form::Dense(order.iter().flat_map(|row| all.part(row * k, k)).collect())
            }
            Form::Quantised(matrix) => {
                Form::Quantised(Arc::new(Reordered { matrix: matrix.clone(), order: order.into() }))
            }
        };
        Self::new(&self.format, &[order.len(), k], self.bytes / n * order.len(), form)
    }

    /// n×k, or experts×n×k.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The rows of all its matrices, and k.
    fn sides(&self) -> [usize; 2] {
        let (rows, k) = self.shape.split_at(self.shape.len() - 1);
        [rows.iter().product(), k[0]]
    }

    /// The name of its format or type, such as `Q4_K`, `gptq-int4` or `bf16`.
    pub fn format(&self) -> &str {
        &self.format
    }

    /// Its bytes as stored, with its scales.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The type of a dense weight.
    pub fn dtype(&self) -> Option<DType> {
        if let Form::Dense(pieces) = &self.form { Some(pieces[0].0) } else { None }
    }

    /// The codes and scales of a quantised one.
    pub fn source(&self) -> Option<&(dyn Source + 'a)> {
        if let Form::Quantised(source) = &self.form { Some(&**source) } else { None }
    }

    /// Its values. The matrices of a stack follow one another.
    pub fn decode(&self) -> Result<Matrix<f32>> {
        let [rows, k] = self.sides();
        let mut values = Matrix::zeros(rows, k)?;
        float_mode::with_default(|| match &self.form {
            Form::Quantised(source) => Reader::new(&**source)?.decode(0, values.as_mut_slice()),
            Form::Dense(pieces) => {
                Pieces::new(pieces).read(0, values.as_mut_slice());
                Ok(())
            }
        })?;
        Ok(values)
    }

    /// Copies it to `device` as the k×n B of products with an A of `T`. A quantised weight stays so, and
    /// a dense one is rounded to `T`. A stack becomes a batch, for `Product::groups`.
    pub fn pack<T: Element>(&self, device: Device) -> Result<Weights<T>> {
        self.pack_with(device, T::DTYPE, |dense| device.pack(dense.typed()?))
    }

    /// [`Weight::pack`], for a type that is known at run time.
    pub fn pack_as(&self, device: Device, dtype: DType) -> Result<Weights> {
        self.pack_with(device, dtype, |dense| device.pack(dense))
    }

    fn pack_with<T>(
        &self,
        device: Device,
        dtype: DType,
        pack: impl FnOnce(MatRef) -> Result<Weights<T>>,
    ) -> Result<Weights<T>> {
        let [n, k] = self.sides();
        let (mut converted, joined): (Matrix<i8>, Vec<u8>);
        let bytes = match (&self.form, narrow_type(dtype)) {
            (Form::Dense(pieces), _) if pieces[0].0 == dtype => match &pieces[..] {
                [whole] => whole.1,
                _ => {
                    joined = Vec::from_iter(pieces.iter().map(|piece| piece.1)).concat();
                    &joined
                }
            },
            (_, None) => {
                let format = &self.format;
                return Err(Error::invalid(format!(
                    "{format} weights multiply f16, bf16 or f32, not {dtype}"
                )));
            }
            (Form::Quantised(source), _) => return device.pack_quantised(&**source),
            (Form::Dense(pieces), Some(kind)) => {
                let floats = Pieces::new(pieces);
                converted = Matrix::zeros(n, k * dtype.size())?;
                let (bytes, mut row) =
                    (bytemuck::cast_slice_mut(converted.as_mut_slice()), vec![0.0; k]);
                for (index, bytes) in bytes.chunks_mut(k * dtype.size()).enumerate() {
                    floats.read(index * k, &mut row);
                    kind.write(&row, bytes);
                }
                bytes
            }
        };
        let rows = self.shape[self.shape.len() - 2];
        let layout = Layout::col_major(k, rows).stacked(n / rows);
        // SAFETY: the bytes are n×k elements, and are borrowed until they are packed.
        pack(unsafe { MatRef::from_raw_unaligned(bytes.as_ptr().cast(), dtype, layout) }?)
    }
}
