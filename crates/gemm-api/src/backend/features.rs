//! What a back end declares, and what a call needs.

use super::{Memory, Role, Spec};
use crate::dtype::Signature;
use crate::{Activation, Precision};

bitflags::bitflags! {
    /// What a back end implements. Conformance fails one that declines what it declares.
    ///
    /// Those up to `REPRODUCIBLE` are as old as the ABI, so a back end gets such calls whether it
    /// declares them or not, and may decline. It gets a later one only if it declares it.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Features: u64 {
        /// A and B of f16, into f16, bf16 or f32.
        const F16 = 1;
        /// A and B of bf16, into f16, bf16 or f32.
        const BF16 = 1 << 1;
        /// A and B of f32, into f16, bf16 or f32.
        const F32 = 1 << 2;
        /// A, B and C of f64.
        const F64 = 1 << 3;
        /// A and B of i8, into i32.
        const I8 = 1 << 4;
        /// A bias, ReLU, GELU and SiLU.
        const EPILOGUE = 1 << 5;
        /// [`Precision::Reproducible`].
        const REPRODUCIBLE = 1 << 6;
        /// Inputs in host memory at any address. Other back ends are given aligned copies.
        const UNALIGNED = 1 << 7;
        /// A [`Spec::outer_batch`] above 1. Other back ends are called in a loop.
        const OUTER_BATCH = 1 << 8;
        /// [`Spec::residual`]. For other back ends the front end finishes a plain product.
        const RESIDUAL = 1 << 9;
        /// [`Spec::up`], likewise.
        const GATED = 1 << 10;
        /// [`Activation::GeluTanh`], likewise.
        const GELU_TANH = 1 << 11;
        /// [`Spec::batch_invariant`]. On other back ends the call is unsupported.
        const BATCH_INVARIANT = 1 << 12;
        /// [`Engine::pack_quantised`](super::Engine::pack_quantised), [`Spec::b_scheme`] and
        /// the precisions `Int8` and `Fp8`. Other back ends are given the weights decoded, a panel at
        /// a time.
        const QUANTISED = 1 << 13;
        /// A and B of i8 or FP8 with their [scales](Spec::a_scale), into f16, bf16 or f32. Other back
        /// ends are given the scaled values in f32, a panel at a time.
        const SCALED = 1 << 14;
        /// [`Spec::group_ends`], with every operand on the device. Otherwise the front end loops over
        /// the groups.
        const GROUPED = 1 << 15;
        /// Quantised weights of [several matrices](crate::quant::Source::matrices), and
        /// [`Spec::b_item`].
        const STACKED = 1 << 16;
        /// [`Spec::is_interleaved`] with a packed B. Otherwise the front end finishes a plain product.
        const INTERLEAVED = 1 << 17;
        /// [`Activation::SwigluOai`], likewise.
        const SWIGLU_OAI = 1 << 18;
    }
}

impl Features {
    /// Those that a back end is offered without declaring them.
    pub(crate) const ALWAYS_OFFERED: Self = Self::from_bits_retain(Self::UNALIGNED.bits() - 1);

    /// The names, for a message.
    pub(crate) fn names(self) -> String {
        let names = self.iter_names().map(|(name, _)| format!("`{}`", name.to_lowercase()));
        names.collect::<Vec<_>>().join(", ")
    }
}

impl Spec<'_> {
    /// The features that this call needs.
    #[inline(always)]
    pub fn features(&self) -> Features {
        let signature = Signature::find(self.a().dtype(), self.b().dtype(), self.c().dtype());
        let mut needs = signature.map_or(Features::empty(), |signature| signature.feature);
        needs |= match self.activation() {
            Activation::None => Features::empty(),
            Activation::Relu | Activation::Gelu | Activation::Silu => Features::EPILOGUE,
            Activation::GeluTanh => Features::GELU_TANH,
            Activation::SwigluOai => Features::SWIGLU_OAI,
        };
        needs |= match self.precision() {
            Precision::Native | Precision::Tf32 => Features::empty(),
            Precision::Reproducible => Features::REPRODUCIBLE,
            Precision::Int8 | Precision::Fp8 => Features::QUANTISED,
        };
        if !self.0.b_scheme.is_null() {
            needs |= Features::QUANTISED;
        }
        needs.set(Features::STACKED, self.b_item() > 0);
        needs
            .set(Features::INTERLEAVED, self.is_interleaved() && self.b().memory == Memory::Packed);
        needs.set(Features::OUTER_BATCH, self.outer_batch() > 1);
        needs.set(Features::BATCH_INVARIANT, self.batch_invariant());
        needs.set(Features::UNALIGNED, self.has_misaligned());
        // Only a loop this short is unrolled.
        for &role in Role::ALL {
            if self.has(role) {
                needs |= role.row().feature;
            }
        }
        needs
    }
}
