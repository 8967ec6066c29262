//! Rows in groups, each with its own weights, and the mixture of experts that is made of those.

use std::marker::PhantomData;
use std::ops::Range;

use super::{Operand, Role, Spec};
use crate::{Result, abi};

impl Spec<'_> {
    /// The i32 row at which each group ends, if the rows are grouped. Each item of the batch is then a
    /// group: A and C are the same for all, and an item computes only its own rows of them.
    ///
    /// The ends are not checked. Each counts as no less than the one before, or 0, and no more than m.
    pub fn group_ends(&self) -> Option<Operand> {
        self.operand(Role::GroupEnds)
    }

    /// The matrix of a packed B that the first item meets.
    pub fn b_item(&self) -> usize {
        self.0.b_item as usize
    }

    /// Whether the columns of the gate and of up alternate in the weights. The strides of a B that is
    /// not packed already say so.
    #[inline]
    pub fn is_interleaved(&self) -> bool {
        self.0.interleaved != 0
    }

    /// The plain call for some `rows` with the weights of `group`.
    pub(crate) fn group(&self, group: usize, rows: Range<usize>) -> Self {
        let mut own = self.part([0..1, group..group + 1, rows, 0..self.n()]);
        own.remove(Role::GroupEnds);
        own
    }

    /// The call with other rows in A and C. It has no further operand with m rows.
    #[doc(hidden)]
    #[must_use]
    pub fn with_rows(mut self, a: Operand, c: Operand) -> Self {
        self.0.m = a.layout.rows() as u64;
        self.with_operand(Role::A, a).with_operand(Role::C, c)
    }
}

/// A mixture-of-experts layer whose memory is real and on the device.
///
/// Each token is a row of A in [`Mixing::gate_up`] and of C in [`Mixing::down`]. It has `top_k` pairs of
/// an expert and a weight. Its output is the sum, in f32 and in the pairs' order, of each weight times
/// that expert's two products, whose results are rounded to A's type.
#[derive(Debug)]
pub struct Mixing<'a> {
    pub(crate) products: [Spec<'a>; 2],
    pub(crate) routing: [Operand; 2],
    /// As a `Problem`, it is not `Sync`.
    pub(crate) alone: PhantomData<std::cell::Cell<()>>,
}

impl<'a> Mixing<'a> {
    /// The gated product, with an item for each expert. Its C and its groups' ends have no memory.
    pub fn gate_up(&self) -> Spec<'a> {
        self.products[0]
    }

    /// The second product, whose A and groups' ends have no memory.
    pub fn down(&self) -> Spec<'a> {
        self.products[1]
    }

    /// The i32 experts, tokens × top_k. They are not checked: a pair without a valid one adds nothing.
    pub fn experts(&self) -> Operand {
        self.routing[0]
    }

    /// The weights of those pairs, in f16, bf16 or f32.
    pub fn weights(&self) -> Operand {
        self.routing[1]
    }

    /// The C form, which borrows the products.
    pub(crate) fn to_abi(&self) -> abi::Mixture {
        let [experts, weights] = self.routing.map(|operand| operand.to_abi().0);
        let [gate_up, down] = self.products.each_ref().map(|spec| &raw const spec.0);
        let (size, top_k) = (size_of::<abi::Mixture>() as u64, self.experts().layout.cols() as u64);
        abi::Mixture { size, gate_up, down, top_k, experts, weights }
    }

    /// # Safety
    ///
    /// `raw` is as the header describes it, and `read` gives the spec of each of its problems.
    pub(super) unsafe fn from_abi(
        raw: &abi::Mixture,
        read: impl Fn(*const abi::Problem) -> Result<Spec<'a>>,
    ) -> Result<Self> {
        let products = [read(raw.gate_up)?, read(raw.down)?];
        let shape = [1, 1, products[0].m(), raw.top_k as usize];
        let routing = [raw.experts, raw.weights].map(|it| Operand::from_abi(&it, 0, shape));
        Ok(Self { products, routing, alone: PhantomData })
    }
}
