//! A tensor's bytes, and the checks that adapters make of it.

use crossgemm_api::quant::ScaleType;
use crossgemm_api::{Error, Result};
use crossgemm_broadcast::Tuple;
use crossgemm_tensor_files::stored_bytes;

/// A named tensor in memory, as a checkpoint stores it: dense, row-major and little-endian.
#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    pub(crate) name: &'a str,
    pub(crate) dtype: &'a str,
    pub(crate) shape: &'a [usize],
    pub(crate) bytes: &'a [u8],
}

impl std::fmt::Debug for Tensor<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "`{}` is {} {}", self.name, self.dtype, Tuple(self.shape))
    }
}

impl<'a> Tensor<'a> {
    /// `dtype` is the name of a type in safetensors or GGUF, such as `I32`, `F8_E4M3` or `Q4_K`. The
    /// shape counts elements, with the fastest axis last. The bytes need no alignment.
    pub fn new(name: &'a str, dtype: &'a str, shape: &'a [usize], bytes: &'a [u8]) -> Result<Self> {
        let tensor = Self { name, dtype, shape, bytes };
        match stored_bytes(dtype, shape).map_err(|error| error.context(format!("`{name}`")))? {
            wanted if wanted == bytes.len() => Ok(tensor),
            wanted => Err(tensor.unfit(format_args!("have {wanted} bytes, not {}", bytes.len()))),
        }
    }

    /// The error for a tensor that is not as it `must` be.
    pub(crate) fn unfit(&self, must: impl std::fmt::Display) -> Error {
        Error::invalid(format!("{self:?}, but must {must}"))
    }

    pub(crate) fn of_type(self, dtypes: &[&str]) -> Result<Self> {
        match dtypes.contains(&self.dtype) {
            true => Ok(self),
            false => Err(self.unfit(format_args!("hold {}", dtypes.join(" or ")))),
        }
    }

    /// Axes of length 1 may be added or left out.
    pub(crate) fn of_shape(self, shape: &[usize]) -> Result<Self> {
        match self.has_shape(shape) {
            true => Ok(self),
            false => Err(self.unfit(format_args!("have the shape {}", Tuple(shape)))),
        }
    }

    pub(crate) fn has_shape(&self, shape: &[usize]) -> bool {
        self.shape.iter().filter(|&&len| len != 1).eq(shape.iter().filter(|&&len| len != 1))
    }

    /// The sides of a matrix that is not empty.
    pub(crate) fn matrix(&self) -> Result<[usize; 2]> {
        let sides = <[usize; 2]>::try_from(self.shape).ok().filter(|sides| !sides.contains(&0));
        sides.ok_or_else(|| self.unfit("be a matrix with elements"))
    }

    /// The type of a tensor of floating-point scales.
    pub(crate) fn scale_type(&self) -> Result<ScaleType> {
        Ok(match self.dtype {
            "F32" => ScaleType::F32,
            "F16" => ScaleType::F16,
            "BF16" => ScaleType::BF16,
            "F8_E4M3" => ScaleType::E4M3,
            "F8_E8M0" => ScaleType::E8M0,
            _ => return Err(self.unfit("hold floating-point scales")),
        })
    }

    /// Its elements, which are `COUNT` floating-point numbers.
    pub(crate) fn floats<const COUNT: usize>(self) -> Result<[f32; COUNT]> {
        let mut values = [0.0; COUNT];
        self.of_shape(&[COUNT])?.scale_type()?.read(self.bytes, &mut values);
        Ok(values)
    }

    /// Its elements, which are `count` integers.
    pub(crate) fn integers(self, count: usize) -> Result<Vec<i64>> {
        Ok(match self.of_type(&["I32", "I64"])?.of_shape(&[count])?.dtype {
            "I32" => {
                self.bytes.as_chunks().0.iter().map(|it| i32::from_le_bytes(*it).into()).collect()
            }
            _ => self.bytes.as_chunks().0.iter().map(|it| i64::from_le_bytes(*it)).collect(),
        })
    }

    /// Element `index` of a tensor of 32-bit words.
    #[inline]
    pub(crate) fn word(&self, index: usize) -> u32 {
        u32::from_le_bytes(self.bytes.as_chunks().0[index])
    }
}
