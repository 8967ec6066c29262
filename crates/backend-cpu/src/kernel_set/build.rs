//! Which kernels each set has. These functions run at compile time, and only the kernels left in a
//! finished table are compiled.

use super::{DotFn, DotKernel, Entry, EpilogueFn, KernelSet, TileFn, TileKernels};
use crate::kernels::activation::{Floats, Integers};
use crate::kernels::epilogue::{AnyWidth, SameType};
use crate::kernels::tile::{FULL, MASKED, PACKING, REPEATED};
use crate::simd::{Bf16, F16, Float, Multiply, Plain, Sink, Source, Vector};

const fn tile_kernels<
    E: Entry,
    M: Multiply,
    S: Source<Vector = M::Vector>,
    const V: usize,
    const FORM: u8,
>(
    mr: usize,
) -> TileKernels {
    macro_rules! up_to_mr {
        ($($rows:literal)*) => {
            [$(if $rows <= mr { Some(E::tile::<M, S, $rows, V, FORM> as TileFn) } else { None }),*]
        };
    }
    TileKernels { by_rows: up_to_mr!(1 2 3 4 5 6 7 8), repeated: None }
}

/// mr for tiles of one to four vectors. Two multiply-add units with a latency of four need eight
/// accumulators in flight, and each further one shares a load among more arithmetic. So a tile has as
/// many as fit beside a row of B and a word of A: 24 of 32 registers, as 6 × 4 or 8 × 3 vectors, or
/// 12 of 16, as 6 × 2. Eight rows is the most because each takes an address register.
const fn rows<E: Entry, M: Multiply>() -> [usize; 4] {
    match (E::REGISTERS == 32, cfg!(target_arch = "aarch64")) {
        (true, false) => [8, 8, 8, 6],
        // NEON multiplies by a lane of a register, and the compiler loads one for every row at once.
        (true, true) => [8, 8, 6, 5],
        (false, _) if M::UNROLLS => [8, 6, 0, 0],
        // A step of two instructions needs a register between them.
        (false, _) => [8, 5, 0, 0],
    }
}

const fn widths<E: Entry, M: Multiply, const FORM: u8>() -> [TileKernels; 4] {
    let rows = rows::<E, M>();
    [
        tile_kernels::<E, M, Plain<M::Vector>, 1, FORM>(rows[0]),
        tile_kernels::<E, M, Plain<M::Vector>, 2, FORM>(rows[1]),
        tile_kernels::<E, M, Plain<M::Vector>, 3, FORM>(rows[2]),
        tile_kernels::<E, M, Plain<M::Vector>, 4, FORM>(rows[3]),
    ]
}

/// The tallest kernel of each width but the narrowest, which is seldom used.
const fn tallest<E: Entry, V: Vector, S: Source<Vector = V>, const FORM: u8>() -> [Option<TileFn>; 4]
{
    let rows = rows::<E, Plain<V>>();
    macro_rules! tallest {
        ($vectors:literal) => {
            match rows[$vectors - 1] {
                0 => None,
                mr => tile_kernels::<E, Plain<V>, S, $vectors, FORM>(mr).by_rows[mr - 1],
            }
        };
    }
    [None, tallest!(2), tallest!(3), tallest!(4)]
}

/// The factors of all the rows and streams stay in registers.
const fn axpys<E: Entry, S: Source>() -> &'static [DotFn] {
    if E::REGISTERS == 32 {
        const { &[E::axpys::<S, 1, 4>, E::axpys::<S, 2, 4>, E::axpys::<S, 3, 6>, E::axpys::<S, 4, 6>] }
    } else {
        const { &[E::axpys::<S, 1, 4>, E::axpys::<S, 2, 4>, E::axpys::<S, 3, 4>] }
    }
}

/// `R` × `C` accumulators leave room for `C` vectors of B and one of A.
const fn dot<
    E: Entry,
    M: Multiply,
    S: Source<Vector = M::Vector>,
    const R: usize,
    const C: usize,
>() -> DotKernel {
    DotKernel { rows: R, columns: C, run: E::dots::<M, S, R, C> }
}

const fn kernel_set<E: Entry, M: Multiply, S: Source<Vector = M::Vector>>(
    epilogue: [EpilogueFn; 3],
) -> KernelSet {
    KernelSet {
        size: S::SIZE,
        acc_size: size_of::<<M::Vector as Vector>::Lane>(),
        lanes: M::Vector::LANES,
        k_group: S::K_GROUP,
        direct: false,
        nr_vectors: if E::REGISTERS == 32 { 4 } else { 2 },
        mr: rows::<E, M>(),
        tiles: widths::<E, M, FULL>(),
        masked: [TileKernels::NONE; 4],
        half_vector: [TileKernels::NONE; 2],
        widening: TileKernels::NONE,
        packing: [None; 4],
        dots: &[],
        long_dots: DotKernel { rows: 1, columns: 2, run: E::long_dots::<M, S> },
        cached_dots: &[],
        axpys: &[],
        pack_a: E::pack_a::<M, S>,
        pack_b: E::pack_b::<M, S>,
        epilogue,
    }
    .with_dots::<E, M, S>()
}

impl KernelSet {
    const fn with_dots<E: Entry, M: Multiply, S: Source<Vector = M::Vector>>(mut self) -> Self {
        self.dots = if E::REGISTERS == 32 {
            const {
                &[
                    dot::<E, M, S, 1, 4>(),
                    dot::<E, M, S, 2, 4>(),
                    dot::<E, M, S, 4, 6>(),
                    dot::<E, M, S, 6, 4>(),
                    dot::<E, M, S, 8, 3>(),
                ]
            }
        } else {
            const { &[dot::<E, M, S, 1, 4>(), dot::<E, M, S, 2, 4>(), dot::<E, M, S, 4, 3>()] }
        };
        self
    }
}

const fn float<E: Entry, V: Vector, S: Source<Vector = V>>(epilogue: [EpilogueFn; 3]) -> KernelSet {
    let mut set = kernel_set::<E, Plain<V>, S>(epilogue);
    let [.., w2, w3, w4] = &mut set.tiles;
    [_, w2.repeated, w3.repeated, w4.repeated] = tallest::<E, V, Plain<V>, REPEATED>();
    KernelSet { packing: tallest::<E, V, S, PACKING>(), axpys: axpys::<E, S>(), ..set }
}

const fn direct<E: Entry, V: Vector>(epilogue: [EpilogueFn; 3]) -> KernelSet {
    KernelSet {
        direct: true,
        cached_dots: if E::REGISTERS == 32 {
            const {
                &[
                    E::cached_dots::<V, 1>,
                    E::cached_dots::<V, 2>,
                    E::cached_dots::<V, 3>,
                    E::cached_dots::<V, 4>,
                ]
            }
        } else {
            const { &[E::cached_dots::<V, 1>, E::cached_dots::<V, 2>] }
        },
        masked: widths::<E, Plain<V>, MASKED>(),
        ..float::<E, V, Plain<V>>(epilogue)
    }
}

const fn widening<E: Entry, V: Vector, S: Source<Vector = V>>(
    epilogue: [EpilogueFn; 3],
) -> KernelSet {
    let widening = if E::REGISTERS == 32 {
        tile_kernels::<E, Plain<V>, S, 4, FULL>(rows::<E, Plain<V>>()[3])
    } else {
        tile_kernels::<E, Plain<V>, S, 2, FULL>(rows::<E, Plain<V>>()[1])
    };
    KernelSet { widening, ..float::<E, V, S>(epilogue) }
}

/// The kernel sets of the floating-point types.
pub struct FloatSets {
    pub f16: KernelSet,
    pub bf16: KernelSet,
    pub f32: KernelSet,
    pub f64: KernelSet,
}

impl FloatSets {
    /// Adds tiles on vectors `V` of f32 and `D` of f64 that are half as wide.
    #[cfg(target_arch = "x86_64")]
    pub const fn with_half_vectors<E: Entry, V: Vector, D: Vector>(mut self) -> Self {
        use crate::kernels::tile::EXACT;
        self.f32.half_vector = [
            tile_kernels::<E, Plain<V>, Plain<V>, 1, EXACT>(8),
            tile_kernels::<E, Plain<V>, Plain<V>, 1, MASKED>(8),
        ];
        self.f64.half_vector = [
            tile_kernels::<E, Plain<D>, Plain<D>, 1, EXACT>(8),
            tile_kernels::<E, Plain<D>, Plain<D>, 1, MASKED>(8),
        ];
        self
    }
}

/// The kernel sets on vectors `V` of f32 and `D` of f64.
pub const fn floats<E: Entry, V: Float, D: Float>() -> FloatSets
where
    F16<V>: Sink<Vector = V>,
    Bf16<V>: Sink<Vector = V>,
{
    let epilogue: [EpilogueFn; 3] = [
        E::epilogue::<F16<V>, AnyWidth<V>, Floats>,
        E::epilogue::<Bf16<V>, AnyWidth<V>, Floats>,
        E::epilogue::<Plain<V>, AnyWidth<V>, Floats>,
    ];
    FloatSets {
        f16: widening::<E, V, F16<V>>(epilogue),
        bf16: widening::<E, V, Bf16<V>>(epilogue),
        f32: direct::<E, V>(epilogue),
        f64: direct::<E, D>([E::epilogue::<Plain<D>, SameType, Floats>; 3]),
    }
}

/// The i8 kernel set that reads words as `S` and multiplies them by `M`.
pub const fn integers<E: Entry, M: Multiply, S: Source<Vector = M::Vector>>() -> KernelSet {
    kernel_set::<E, M, S>([E::epilogue::<Plain<M::Vector>, SameType, Integers>; 3])
}
