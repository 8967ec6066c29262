//! From a caller's tensors, device and stream to views.

use std::ffi::{c_char, c_void};

use crossgemm::backend::Memory;
use crossgemm::{DType, Device, Error, Gemm, Layout, MatMut, MatRef, Result, Stream};
use crossgemm_api::strided;

use crate::abi::Tensor;
use crate::arguments::{self, read, unknown};

/// The device that the caller names, if any.
pub unsafe fn named_device(name: *const c_char) -> Result<Option<Device>> {
    // SAFETY: the caller's promise.
    let name = unsafe { arguments::text(name, "device") }?;
    let name = name.filter(|name| !name.trim().eq_ignore_ascii_case("auto"));
    name.map(|name| Gemm::on(name)?.device()).transpose()
}

/// What a `crossgemm_tensor` stands for.
enum Operand<'a> {
    Weights(MatRef<'a>),
    Memory { first: *mut c_void, dtype: DType, layout: Layout, is_on_device: bool },
}

impl Operand<'_> {
    unsafe fn new(tensor: *const Tensor, name: &str) -> Result<Self> {
        // SAFETY: the caller's promise.
        let tensor = unsafe { read(tensor, name) }?;
        let Tensor { data: first, rank, shape, strides, .. } = tensor;
        let fault = |fault: &str| Err(Error::invalid(format!("`{name}` has {fault}")));
        // SAFETY: weights that are not null are live ones of this library.
        if let Some(weights) = unsafe { tensor.weights.as_ref() } {
            let is_bare = first.is_null()
                && (tensor.dtype, tensor.memory, rank, shape, strides) == (0, 0, 0, [0; 4], [0; 4]);
            return match is_bare {
                true => Ok(Self::Weights(weights.view())),
                false => fault("weights, so its other fields must be 0"),
            };
        }
        if rank > 4 {
            return fault(&format!("a rank of {rank}, and the most is 4"));
        }
        // Otherwise a rank that was forgotten would multiply one element and succeed.
        if shape[rank..].iter().any(|&len| len != 0) {
            return fault(&format!("a rank of {rank}, but a shape of {shape:?}"));
        }
        let (mut all_shape, mut all_strides) = ([1; 4], [0; 4]);
        all_shape[4 - rank..].copy_from_slice(&shape[..rank]);
        all_strides[4 - rank..].copy_from_slice(&strides[..rank]);
        let is_on_device = match tensor.memory {
            code if code == Memory::Host as u32 => false,
            code if code == Memory::Device as u32 => true,
            code => return Err(about(name, unknown("memory for a tensor", code))),
        };
        let dtype = arguments::dtype(tensor.dtype).map_err(|error| about(name, error))?;
        let layout = strided::layout(all_shape, all_strides);
        Ok(Self::Memory { first, dtype, layout, is_on_device })
    }
}

fn about(name: &str, error: Error) -> Error {
    error.context(format_args!("`{name}`"))
}

/// The device that a call's device pointers and stream belong to, if that is known.
#[derive(Clone, Copy)]
pub struct Home(pub Option<Device>);

impl Home {
    /// The device that is named, or else that of the first weights among the `right` operands.
    pub unsafe fn new(device: *const c_char, right: &[(*const Tensor, &str)]) -> Result<Self> {
        // SAFETY: the caller's promise.
        let mut home = unsafe { named_device(device) }?;
        for &(tensor, name) in right {
            // SAFETY: the caller's promise.
            if let Operand::Weights(weights) = unsafe { Operand::new(tensor, name) }? {
                home = home.or(weights.device());
            }
        }
        Ok(Self(home))
    }

    pub fn gemm(self) -> Gemm {
        self.0.map_or_else(Gemm::auto, Gemm::from)
    }

    /// The device that `name` is on. A guess could give one device the addresses of another.
    fn owner_of(self, name: &str) -> Result<Device> {
        self.0.ok_or_else(|| {
            Error::invalid(format!("`{name}` belongs to a device, so the call must name `device`"))
        })
    }

    pub unsafe fn stream(self, stream: *mut c_void) -> Result<Option<Stream>> {
        if stream.is_null() {
            return Ok(None);
        }
        // SAFETY: the stream is this device's, and the caller orders the work on it.
        Ok(Some(unsafe { Stream::from_raw(self.owner_of("stream")?, stream.expose_provenance()) }))
    }

    pub unsafe fn input<'a>(self, tensor: *const Tensor, name: &str) -> Result<MatRef<'a>> {
        // SAFETY: the tensor describes readable memory, on the host or on this device.
        let view = unsafe {
            match Operand::new(tensor, name)? {
                Operand::Weights(weights) => Ok(weights),
                Operand::Memory { first, dtype, layout, is_on_device: true } => {
                    MatRef::from_raw(first, dtype, layout, Some(self.owner_of(name)?))
                }
                Operand::Memory { first, dtype, layout, is_on_device: false } => {
                    MatRef::from_raw_unaligned(first, dtype, layout)
                }
            }
        };
        view.map_err(|error| about(name, error))
    }

    pub unsafe fn optional<'a>(
        self,
        tensor: *const Tensor,
        name: &str,
    ) -> Result<Option<MatRef<'a>>> {
        // SAFETY: the caller's promise.
        (!tensor.is_null()).then(|| unsafe { self.input(tensor, name) }).transpose()
    }

    pub unsafe fn output<'a>(self, tensor: *const Tensor, name: &str) -> Result<MatMut<'a>> {
        // SAFETY: the caller's promise.
        let operand = unsafe { Operand::new(tensor, name) }?;
        let Operand::Memory { first, dtype, layout, is_on_device } = operand else {
            return Err(Error::invalid(format!("`{name}` is written, so it cannot be weights")));
        };
        let device = is_on_device.then(|| self.owner_of(name)).transpose()?;
        // SAFETY: the tensor describes writable memory there. A call checks its raw views for overlap.
        unsafe { MatMut::from_raw(first, dtype, layout, device) }.map_err(|it| about(name, it))
    }
}
