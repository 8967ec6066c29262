//! A copy within one device's memory.

use std::marker::PhantomData;

use super::{Memory, Operand};
use crate::{DType, Error, Result, abi};

/// A copy between two operands of one type and shape, with one batch axis and at least one element.
///
/// Holding one proves that both are in the device's memory, that no element of the target shares an
/// address with another or with the source, and that the stream is alive and belongs to the device.
#[derive(Debug)]
pub struct Copying {
    operands: [Operand; 2],
    stream: usize,
    /// As a `Problem`, it is not `Sync`.
    alone: PhantomData<std::cell::Cell<()>>,
}

impl Copying {
    /// What is read. It may have any signed strides.
    pub fn source(&self) -> Operand {
        self.operands[0]
    }

    /// What is written. Its columns are the axis with the least stride.
    pub fn target(&self) -> Operand {
        self.operands[1]
    }

    /// The vendor's stream handle; 0 stands for the device's default stream.
    pub fn stream(&self) -> usize {
        self.stream
    }

    /// The C form of a copy between these operands.
    pub(crate) fn to_abi(operands: [Operand; 2], stream: usize) -> abi::Copying {
        let [_, batch, rows, cols] = operands[0].layout.shape.map(|len| len as u64);
        let [source, target] = operands.map(|operand| operand.to_abi().0);
        let (size, stream) = (size_of::<abi::Copying>() as u64, stream as u64);
        abi::Copying { size, batch, rows, cols, source, target, stream }
    }

    /// # Safety
    ///
    /// `raw` is as the header describes it.
    pub(super) unsafe fn from_abi(raw: &abi::Copying) -> Result<Self> {
        let operands = [raw.source, raw.target];
        if operands.iter().any(|it| !DType::is_in_abi(it.dtype) || it.memory != Memory::Device as _)
        {
            return Err(Error::unsupported("the copy is newer than this back end"));
        }
        let shape = [1, raw.batch, raw.rows, raw.cols].map(|len| len as usize);
        let operands = operands.map(|it| Operand::from_abi(&it, 0, shape));
        Ok(Self { operands, stream: raw.stream as usize, alone: PhantomData })
    }
}
