//! Which kernels each set has. These functions run at compile time, and only the kernels left in a
//! finished table are compiled.

use crossgemm_api::DType;

use super::{DotFn, DotKernel, Entry, KernelSet, Output, TileFn, TileKernels};
use crate::kernels::activation::{Activate, Floats, Integers};
use crate::kernels::epilogue::{AnyWidth, LoadTerm, SameType};
use crate::kernels::tile::{FULL, MASKED, PACKING, REPEATED};
use crate::simd::{Bf16, F16, Float, Multiply, Plain, Sink, Source, Vector};

type Outputs = &'static [Output];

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
/// accumulators in flight, and each further one shares a load among more arithmetic. So a tile has
/// as many as fit beside a row of B and a word of A: 24 of 32 registers, as 6 × 4 or 8 × 3 vectors,
/// or 12 of 16, as 6 × 2. Eight rows is the most because each takes an address register.
const fn rows<E: Entry, M: Multiply>() -> [usize; 4] {
    match (E::REGISTERS == 32, cfg!(target_arch = "aarch64")) {
        (true, false) => [8, 8, 8, 6],
        // NEON multiplies by a lane of a register, and the compiler loads one for every row at
        // once.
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

/// The kernels that every set has, for an A read as `A` and a B read as `S`.
const fn kernel_set<
    E: Entry,
    M: Multiply,
    A: Source<Vector = M::Vector>,
    S: Source<Vector = M::Vector>,
>(
    inputs: [DType; 2],
    outputs: Outputs,
) -> KernelSet {
    assert!(inputs[0].size() == A::SIZE && inputs[1].size() == S::SIZE && A::K_GROUP == S::K_GROUP);
    KernelSet {
        inputs,
        a_size: A::SIZE,
        b_size: S::SIZE,
        acc_size: size_of::<<M::Vector as Vector>::Lane>(),
        lanes: M::Vector::LANES,
        k_group: S::K_GROUP,
        offset_b: M::OFFSET_B,
        direct: false,
        nr_vectors: if E::REGISTERS == 32 { 4 } else { 2 },
        mr: rows::<E, M>(),
        tiles: widths::<E, M, FULL>(),
        masked: [TileKernels::NONE; 4],
        half_vector: [TileKernels::NONE; 2],
        widening: TileKernels::NONE,
        packing: [None; 4],
        dots: dots::<E, M, S>(),
        long_dots: DotKernel { rows: 1, columns: 2, run: E::long_dots::<M, S> },
        cached_dots: &[],
        axpys: &[],
        pack_a: E::pack_a::<M, A>,
        pack_b: E::pack_b::<M, S>,
        outputs,
    }
}

const fn dots<E: Entry, M: Multiply, S: Source<Vector = M::Vector>>() -> &'static [DotKernel] {
    if E::REGISTERS == 32 {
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
    }
}

const fn float<E: Entry, V: Vector, S: Source<Vector = V>>(
    input: DType,
    outputs: Outputs,
) -> KernelSet {
    let mut set = kernel_set::<E, Plain<V>, S, S>([input; 2], outputs);
    let [.., w2, w3, w4] = &mut set.tiles;
    [_, w2.repeated, w3.repeated, w4.repeated] = tallest::<E, V, Plain<V>, REPEATED>();
    KernelSet { packing: tallest::<E, V, S, PACKING>(), axpys: axpys::<E, S>(), ..set }
}

const fn direct<E: Entry, V: Vector>(outputs: Outputs) -> KernelSet {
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
        ..float::<E, V, Plain<V>>(outputs[0].dtype, outputs)
    }
}

const fn widening<E: Entry, V: Vector, S: Source<Vector = V>>(
    input: DType,
    outputs: Outputs,
) -> KernelSet {
    let widening = if E::REGISTERS == 32 {
        tile_kernels::<E, Plain<V>, S, 4, FULL>(rows::<E, Plain<V>>()[3])
    } else {
        tile_kernels::<E, Plain<V>, S, 2, FULL>(rows::<E, Plain<V>>()[1])
    };
    KernelSet { widening, ..float::<E, V, S>(input, outputs) }
}

/// Adds tiles on vectors `V` of f32 and `D` of f64 that are half as wide to the sets of [`floats`].
#[cfg(target_arch = "x86_64")]
pub const fn with_half_vectors<E: Entry, V: Vector, D: Vector>(
    mut sets: [KernelSet; 4],
) -> [KernelSet; 4] {
    const fn tiles<E: Entry, V: Vector>() -> [TileKernels; 2] {
        use crate::kernels::tile::EXACT;
        [
            tile_kernels::<E, Plain<V>, Plain<V>, 1, EXACT>(8),
            tile_kernels::<E, Plain<V>, Plain<V>, 1, MASKED>(8),
        ]
    }
    (sets[0].half_vector, sets[1].half_vector) = (tiles::<E, V>(), tiles::<E, D>());
    sets
}

const fn output<E: Entry, S: Sink, B: LoadTerm<S::Vector>, A: Activate<S::Vector>>(
    dtype: DType,
) -> Output {
    assert!(dtype.size() == S::SIZE);
    Output { dtype, size: S::SIZE, epilogue: E::epilogue::<S, B, A> }
}

/// The sets for f32, f64, f16 and bf16, on vectors `V` of f32 and `D` of f64.
pub const fn floats<E: Entry, V: Float, D: Float>() -> [KernelSet; 4]
where
    F16<V>: Sink<Vector = V>,
    Bf16<V>: Sink<Vector = V>,
{
    let singles = const {
        &[
            output::<E, Plain<V>, AnyWidth<V>, Floats>(DType::F32),
            output::<E, F16<V>, AnyWidth<V>, Floats>(DType::F16),
            output::<E, Bf16<V>, AnyWidth<V>, Floats>(DType::BF16),
        ]
    };
    [
        direct::<E, V>(singles),
        direct::<E, D>(const { &[output::<E, Plain<D>, SameType, Floats>(DType::F64)] }),
        widening::<E, V, F16<V>>(DType::F16, singles),
        widening::<E, V, Bf16<V>>(DType::BF16, singles),
    ]
}

/// The i8 set that reads words as `S` and multiplies them by `M`.
pub const fn integers<E: Entry, M: Multiply, S: Source<Vector = M::Vector>>() -> KernelSet {
    let outputs = const { &[output::<E, Plain<M::Vector>, SameType, Integers>(DType::I32)] };
    kernel_set::<E, M, S, S>([DType::I8; 2], outputs)
}
