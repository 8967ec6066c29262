//! The functions that the kernels are compiled into, once for each instruction set.

use crate::kernels::activation::Activate;
use crate::kernels::dot::Dots;
use crate::kernels::epilogue::{EpilogueBlock, LoadTerm};
use crate::kernels::pack::Pack;
use crate::kernels::tile::Tile;
use crate::simd::{Multiply, Sink, Source, Vector};

/// Entry points that enable an instruction set for the kernels inlined into them.
pub trait Entry {
    /// Its vector registers: 16 or 32.
    const REGISTERS: usize;
    unsafe fn tile<
        M: Multiply,
        S: Source<Vector = M::Vector>,
        const R: usize,
        const V: usize,
        const FORM: u8,
    >(
        t: &mut Tile,
    );
    unsafe fn dots<M: Multiply, S: Source<Vector = M::Vector>, const R: usize, const C: usize>(
        d: &Dots,
    );
    unsafe fn cached_dots<V: Vector, const R: usize>(d: &Dots);
    unsafe fn long_dots<M: Multiply, S: Source<Vector = M::Vector>>(d: &Dots);
    unsafe fn axpys<S: Source, const R: usize, const STREAMS: usize>(d: &Dots);
    unsafe fn pack_a<M: Multiply, S: Source<Vector = M::Vector>>(p: &Pack);
    unsafe fn pack_b<M: Multiply, S: Source<Vector = M::Vector>>(p: &Pack);
    unsafe fn epilogue<S: Sink, B: LoadTerm<S::Vector>, A: Activate<S::Vector>>(f: &EpilogueBlock);
}

/// Defines an [`Entry`] whose functions carry the given attribute.
macro_rules! entry {
    ($name:ident, registers: $registers:literal, #[$enable:meta]) => {
        struct $name;
        const _: () = {
            use $crate::kernels::{activation::Activate, axpy, dot, epilogue, pack, tile};
            use $crate::simd::{Multiply, Sink, Source, Vector};
            impl $crate::kernel_set::Entry for $name {
                const REGISTERS: usize = $registers;
                #[$enable]
                unsafe fn tile<
                    M: Multiply,
                    S: Source<Vector = M::Vector>,
                    const R: usize,
                    const V: usize,
                    const FORM: u8,
                >(
                    t: &mut tile::Tile,
                ) {
                    // SAFETY: the kernel's contract is the caller's.
                    unsafe { tile::tile::<M, S, R, V, FORM>(t) }
                }
                #[$enable]
                unsafe fn dots<
                    M: Multiply,
                    S: Source<Vector = M::Vector>,
                    const R: usize,
                    const C: usize,
                >(
                    d: &dot::Dots,
                ) {
                    // SAFETY: the kernel's contract is the caller's.
                    unsafe { dot::dots::<M, S, R, C>(d) }
                }
                #[$enable]
                unsafe fn cached_dots<V: Vector, const R: usize>(d: &dot::Dots) {
                    // SAFETY: the kernel's contract is the caller's.
                    unsafe { dot::cached_dots::<V, R>(d) }
                }
                #[$enable]
                unsafe fn long_dots<M: Multiply, S: Source<Vector = M::Vector>>(d: &dot::Dots) {
                    // SAFETY: the kernel's contract is the caller's.
                    unsafe { dot::long_dots::<M, S>(d) }
                }
                #[$enable]
                unsafe fn axpys<S: Source, const R: usize, const STREAMS: usize>(d: &dot::Dots) {
                    // SAFETY: the kernel's contract is the caller's.
                    unsafe { axpy::axpys::<S, R, STREAMS>(d) }
                }
                #[$enable]
                unsafe fn pack_a<M: Multiply, S: Source<Vector = M::Vector>>(p: &pack::Pack) {
                    // SAFETY: the kernel's contract is the caller's.
                    unsafe { pack::pack_a::<M, S>(p) }
                }
                #[$enable]
                unsafe fn pack_b<M: Multiply, S: Source<Vector = M::Vector>>(p: &pack::Pack) {
                    // SAFETY: the kernel's contract is the caller's.
                    unsafe { pack::pack_b::<M, S>(p) }
                }
                #[$enable]
                unsafe fn epilogue<
                    S: Sink,
                    B: epilogue::LoadTerm<S::Vector>,
                    A: Activate<S::Vector>,
                >(
                    f: &epilogue::EpilogueBlock,
                ) {
                    // SAFETY: the kernel's contract is the caller's.
                    unsafe { epilogue::epilogue::<S, B, A>(f) }
                }
            }
        };
    };
}
pub(crate) use entry;
