//! The functions that the kernels are compiled into, once for each instruction set.

use crate::kernels::{activation::Activate, dot, epilogue, pack, scaled, shallow, tile};
use crate::simd::{Multiply, Sink, Source, Vector};

/// Declares each kernel's entry point, or defines it with the attribute `$enable`.
macro_rules! entry_points {
    (@one [] $module:ident::$name:ident [$($bounds:tt)*] [$($generics:tt)*] $argument:ty) => {
        unsafe fn $name<$($bounds)*>(argument: $argument);
    };
    (@one [$enable:meta] $module:ident::$name:ident [$($bounds:tt)*] [$($generics:tt)*] $argument:ty) => {
        #[$enable]
        unsafe fn $name<$($bounds)*>(argument: $argument) {
            // SAFETY: the kernel's contract is the caller's.
            unsafe { $module::$name::<$($generics)*>(argument) }
        }
    };
    (@each $enable:tt $($module:ident::$name:ident $bounds:tt $generics:tt ($argument:ty);)*) => {
        $(entry_points!(@one $enable $module::$name $bounds $generics $argument);)*
    };
    ($($enable:meta)?) => {
        entry_points!(@each [$($enable)?]
            tile::tile[M: Multiply, S: Source<Vector = M::Vector>, const R: usize, const V: usize, const FORM: u8][M, S, R, V, FORM](&mut tile::Tile);
            dot::dots[M: Multiply, S: Source<Vector = M::Vector>, const R: usize, const C: usize][M, S, R, C](&dot::Dots);
            cached::few_rows[V: Vector, const R: usize][V, R](&dot::Dots);
            cached::few_columns[V: Vector, const R: usize, const C: usize][V, R, C](&dot::Dots);
            aligned::aligned_dots[V: Vector][V](&dot::Dots);
            aligned::aligned_axpys[V: Vector][V](&dot::Dots);
            short::short_dots[V: Vector][V](&dot::Dots);
            short::short_axpys[V: Vector][V](&dot::Dots);
            shallow::outer[V: Vector][V](&shallow::Shallow);
            shallow::short_rows[V: Vector][V](&shallow::Shallow);
            dot::long_dots[M: Multiply, S: Source<Vector = M::Vector>, const C: usize, const W: usize][M, S, C, W](&dot::Dots);
            axpy::axpys[S: Source, const R: usize, const STREAMS: usize][S, R, STREAMS](&dot::Dots);
            stepped::stepped[S: Source, const ALONG_K: bool][S, ALONG_K](&dot::Dots);
            scaled::scaled_dots[M: Multiply, S: Source<Vector = M::Vector>, T: scaled::ToFloats<M::Vector>, const R: usize, const C: usize][M, S, T, R, C](&scaled::ScaledDots);
            scaled::rescale[V: Vector, T: scaled::ToFloats<V>][V, T](&scaled::Rescale);
            pack::pack_a[M: Multiply, S: Source<Vector = M::Vector>][M, S](&pack::Pack);
            pack::pack_b[M: Multiply, S: Source<Vector = M::Vector>][M, S](&pack::Pack);
            epilogue::epilogue[S: Sink, B: epilogue::LoadTerm<S::Vector>, A: Activate<S::Vector>][S, B, A](&epilogue::EpilogueBlock);
        );
    };
}
pub(crate) use entry_points;

/// Entry points that enable an instruction set for the kernels inlined into them.
pub trait Entry {
    /// Its vector registers: 16 or 32.
    const REGISTERS: usize;
    entry_points!();
}

/// Defines an [`Entry`] whose functions carry the given attribute.
macro_rules! entry {
    ($name:ident, registers: $registers:literal, #[$enable:meta]) => {
        struct $name;
        const _: () = {
            use $crate::kernel_set::{Entry, entry_points};
            use $crate::kernels::{
                activation::Activate, aligned, axpy, cached, dot, epilogue, pack, scaled, shallow,
                short, stepped, tile,
            };
            use $crate::simd::{Multiply, Sink, Source, Vector};
            impl Entry for $name {
                const REGISTERS: usize = $registers;
                entry_points!($enable);
            }
        };
    };
}
pub(crate) use entry;
