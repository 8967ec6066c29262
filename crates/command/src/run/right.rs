//! The right operand: an array, or a model's quantised weight.

use std::fmt;
use std::path::{Path, PathBuf};

use crossgemm_api::{Result, abi};
use crossgemm_broadcast::Strided;
use crossgemm_formats::{Checkpoint, Weight};
use crossgemm_tensor_files::Tensor;

pub enum Right {
    Array(Tensor),
    Quantised(Box<Quantised>),
}

/// It is packed whole, so no panel may cut it.
pub struct Quantised {
    operand: PathBuf,
    checkpoint: Checkpoint<'static>,
    name: String,
    axes: Strided,
    pub(super) scheme: abi::Scheme,
}

impl Right {
    pub fn open(operand: &Path) -> Result<Self> {
        let not_an_array = match Tensor::open(operand) {
            Ok(tensor) => return Ok(Self::Array(tensor)),
            Err(error) => error,
        };
        let (path, Some(name)) = Tensor::split(operand) else { return Err(not_an_array) };
        // SAFETY: nobody may write an input while the command runs, as the manual says.
        let Ok(checkpoint) = (unsafe { Checkpoint::open(path) }) else { return Err(not_an_array) };
        let weight = checkpoint.quantised(name)?;
        let form =
            |it: Weight| Some((Strided::row_major(it.shape()), it.source()?.scheme().into()));
        let (axes, scheme) = weight.and_then(form).ok_or(not_an_array)?;
        let (operand, name) = (operand.to_owned(), name.to_owned());
        Ok(Self::Quantised(Box::new(Quantised { operand, checkpoint, name, axes, scheme })))
    }

    pub fn array(&self) -> Option<&Tensor> {
        if let Self::Array(tensor) = self { Some(tensor) } else { None }
    }

    pub fn quantised(&self) -> Option<&Quantised> {
        if let Self::Quantised(weight) = self { Some(weight) } else { None }
    }

    pub fn axes(&self) -> &Strided {
        match self {
            Self::Array(tensor) => tensor.axes(),
            Self::Quantised(weight) => &weight.axes,
        }
    }
}

impl Quantised {
    pub fn weight(&self) -> Result<Weight<'_>> {
        self.checkpoint.weight(&self.name)
    }
}

impl fmt::Display for Right {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Array(tensor) => tensor.fmt(f),
            Self::Quantised(weight) => weight.operand.display().fmt(f),
        }
    }
}
