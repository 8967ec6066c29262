//! The scales of 8-bit inputs.

use super::{Operand, Role, Spec};
use crate::{DType, Error, Result};

impl Spec<'_> {
    /// The elements of k that may share a scale, and likewise the columns of B.
    pub const SCALE_BLOCK: usize = 128;

    /// Whether A and B are 8-bit codes whose sums are scaled to floating point.
    #[inline]
    pub fn is_scaled(&self) -> bool {
        self.a().dtype.size() == 1 && self.c().dtype != DType::I32
    }

    /// The f32 factor of each block of k in each row of A; 1 without it. A scale that is the same
    /// along an axis has a stride of 0 there.
    pub fn a_scale(&self) -> Option<Operand> {
        self.operand(Role::AScale)
    }

    /// The same for B and up: a row for each block of k, and the columns of [`Spec::b_scale_columns`].
    pub fn b_scale(&self) -> Option<Operand> {
        self.operand(Role::BScale)
    }

    /// `[first, step, block]`: column j of B, or of up, has its scales in column
    /// (first + j·step) / block. The block is a power of two.
    pub fn b_scale_columns(&self, of_up: bool) -> [usize; 3] {
        let first = if of_up { self.0.up_column } else { self.0.b_column };
        [first as usize, 1 + usize::from(self.is_interleaved()), self.0.b_scale_block as usize]
    }

    /// Adds the scale of A or B, whose shape tells its granularity: each side is 1, or the matrix's
    /// own, or that in blocks of 128; but k never has its own, nor m blocks. Make the call gated first.
    #[doc(hidden)]
    pub fn with_scale(mut self, role: Role, mut scale: Operand) -> Result<Self> {
        let (name, layout, c) = (role.row().name, scale.layout, self.c().layout);
        if !self.is_scaled() {
            let [a, c] = [self.a().dtype, self.c().dtype];
            return Err(Error::invalid(format!(
                "scales are for i8 or FP8 inputs and a floating-point output, not {a} and {c}"
            )));
        }
        if scale.dtype != DType::F32 || scale.memory == super::Memory::Packed {
            return Err(Error::invalid(format!("{name} must hold f32, not {}", scale.dtype)));
        }
        let blocks = |len: usize| len.div_ceil(Self::SCALE_BLOCK);
        let width = self.n() * (1 + usize::from(self.has(Role::Up)));
        let (k_axis, sides) = match role {
            Role::AScale => (3, vec![1, self.m()]),
            Role::BScale => (2, vec![1, width, blocks(width)]),
            _ => return Err(Error::invalid(format!("{name} is no scale"))),
        };
        let (along_k, along_side) = (layout.shape[k_axis], layout.shape[5 - k_axis]);
        // An alpha of 0 has made k 0.
        let fits_k = [1, blocks(self.k())].contains(&along_k) || self.k() == 0;
        let fits_batch = crate::validate::broadcasts(&layout, &c) || c.batch() == 0;
        if !(fits_k && fits_batch && sides.contains(&along_side)) {
            let mut sides = Vec::from_iter(sides.iter().map(usize::to_string));
            sides.dedup();
            let mut axes = [sides.join(" or "), format!("1 or {}", blocks(self.k()))];
            axes.rotate_left(3 - k_axis);
            let [rows, cols] = axes;
            return Err(Error::invalid(format!(
                "{name} is {layout}, but beside an output of {c} and k = {} it must have {rows} rows \
                 and {cols} columns",
                self.k()
            )));
        }
        if role == Role::BScale {
            let block = if along_side == blocks(width) { Self::SCALE_BLOCK } else { 1 };
            let up_column = if self.is_interleaved() { 1 } else { self.n() };
            // One scale for all stands for one in each block.
            let block = if along_side == 1 { Self::SCALE_BLOCK } else { block };
            (self.0.b_scale_block, self.0.b_scale_cols) = (block as _, width.div_ceil(block) as _);
            self.0.up_column = up_column as u64;
        }
        for axis in (0..4).filter(|&axis| layout.shape[axis] == 1) {
            scale.layout.strides[axis] = 0;
        }
        scale.layout.shape = self.shape(role);
        Ok(self.with_operand(role, scale))
    }
}
