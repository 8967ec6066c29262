//! Which kernels each set has. These functions run at compile time, and only the kernels left in a
//! finished table are compiled.

use crossgemm_api::DType;

use super::{
    DotFn, DotKernel, Entry, InPlace, KernelSet, Output, ScaledKernels, TileFn, TileKernels,
};
use crate::kernels::activation::{Activate, Floats, Integers};
use crate::kernels::epilogue::{AnyWidth, LoadTerm, SameType};
use crate::kernels::scaled::{ScaledDots, ToFloats};
use crate::kernels::tile::{FULL, INTERLEAVED, INTERLEAVING, MASKED, PACKING, REPEATED};
use crate::simd::{
    Bf16, Codes, E4M3, E5M2, F16, Float, Multiply, Plain, Sink, Source, Times, Vector,
};

type Outputs = &'static [Output];
type FloatsOf<M> = <<M as Multiply>::Vector as Codes>::Floats;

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

/// The widest and tallest tile, as it interleaves A and as it reads that copy.
const fn interleaving<E: Entry, M: Multiply>() -> [TileFn; 2] {
    const fn widest<E: Entry, M: Multiply, const FORM: u8>() -> TileFn {
        let vectors = if E::REGISTERS == 32 { 4 } else { 2 };
        widths::<E, M, FORM>()[vectors - 1].by_rows[rows::<E, M>()[vectors - 1] - 1].unwrap()
    }
    [widest::<E, M, INTERLEAVING>(), widest::<E, M, INTERLEAVED>()]
}

/// The factors of all the rows and streams stay in registers.
const fn axpys<E: Entry, S: Source>() -> &'static [DotFn] {
    if E::REGISTERS == 32 {
        const { &[E::axpys::<S, 1, 4>, E::axpys::<S, 2, 4>, E::axpys::<S, 3, 6>, E::axpys::<S, 4, 6>] }
    } else {
        const { &[E::axpys::<S, 1, 6>, E::axpys::<S, 2, 4>, E::axpys::<S, 3, 4>] }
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
        interleaving: None,
        dots: dots::<E, M, S>(),
        long_dots: match size_of::<M::Vector>() {
            64 => DotKernel { rows: 1, columns: 2, run: E::long_dots::<M, S, 2, 4> },
            _ => DotKernel { rows: 1, columns: 4, run: E::long_dots::<M, S, 4, 2> },
        },
        in_place: None,
        axpys: &[],
        stepped: None,
        pack_a: E::pack_a::<M, A>,
        pack_b: E::pack_b::<M, S>,
        scaled: None,
        flushing: None,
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
    set.interleaving = Some(interleaving::<E, Plain<V>>());
    set.stepped = Some([E::stepped::<S, true>, E::stepped::<S, false>]);
    KernelSet { packing: tallest::<E, V, S, PACKING>(), axpys: axpys::<E, S>(), ..set }
}

const fn direct<E: Entry, V: Vector>(outputs: Outputs) -> KernelSet {
    KernelSet {
        direct: true,
        in_place: Some(InPlace {
            few_rows: if E::REGISTERS == 32 {
                const {
                    &[
                        E::few_rows::<V, 1>,
                        E::few_rows::<V, 2>,
                        E::few_rows::<V, 3>,
                        E::few_rows::<V, 4>,
                    ]
                }
            } else {
                const { &[E::few_rows::<V, 1>, E::few_rows::<V, 2>] }
            },
            few_columns: [
                E::few_columns::<V, 4, 1>,
                E::few_columns::<V, 4, 2>,
                E::few_columns::<V, 4, 3>,
                if E::REGISTERS == 32 {
                    E::few_columns::<V, 4, 4>
                } else {
                    E::few_columns::<V, 2, 4>
                },
            ],
            aligned_dots: E::aligned_dots::<V>,
            aligned_axpys: E::aligned_axpys::<V>,
            short_dots: if V::SHUFFLES { Some(E::short_dots::<V>) } else { None },
            short_axpys: if V::SHUFFLES { Some(E::short_axpys::<V>) } else { None },
            outer: E::outer::<V>,
            short_rows: if V::SHUFFLES { Some(E::short_rows::<V>) } else { None },
        }),
        masked: widths::<E, Plain<V>, MASKED>(),
        ..float::<E, V, Plain<V>>(outputs[0].dtype, outputs)
    }
}

const fn widening_tiles<E: Entry, V: Vector, S: Source<Vector = V>>() -> TileKernels {
    if E::REGISTERS == 32 {
        tile_kernels::<E, Plain<V>, S, 4, FULL>(rows::<E, Plain<V>>()[3])
    } else {
        tile_kernels::<E, Plain<V>, S, 2, FULL>(rows::<E, Plain<V>>()[1])
    }
}

const fn widening<E: Entry, V: Vector, S: Source<Vector = V>>(
    input: DType,
    outputs: Outputs,
) -> KernelSet {
    KernelSet { widening: widening_tiles::<E, V, S>(), ..float::<E, V, S>(input, outputs) }
}

/// Widening FP8 takes several instructions and registers. With only 16 of those, its blocks are narrow
/// and tall, so that each vector of B serves many rows.
const fn fp8_dots<E: Entry, V: Vector, S: Source<Vector = V>>() -> &'static [DotKernel] {
    if E::REGISTERS == 32 {
        return dots::<E, Plain<V>, S>();
    }
    const {
        &[
            dot::<E, Plain<V>, S, 1, 4>(),
            dot::<E, Plain<V>, S, 2, 4>(),
            dot::<E, Plain<V>, S, 4, 2>(),
            dot::<E, Plain<V>, S, 8, 1>(),
        ]
    }
}

/// The blocks of the dot kernels are chosen likewise.
const fn scaled<E: Entry, M: Multiply, S: Source<Vector = M::Vector>, T: ToFloats<M::Vector>>(
    is_fp8: bool,
) -> Option<ScaledKernels> {
    let [four, eight] = match (is_fp8, E::REGISTERS) {
        (true, 32) => [E::scaled_dots::<M, S, T, 4, 3>, E::scaled_dots::<M, S, T, 8, 2>],
        (true, _) => [E::scaled_dots::<M, S, T, 4, 2>, E::scaled_dots::<M, S, T, 8, 1>],
        (false, _) => [E::scaled_dots::<M, S, T, 4, 3> as unsafe fn(&ScaledDots); 2],
    };
    let dots = [E::scaled_dots::<M, S, T, 1, 4>, E::scaled_dots::<M, S, T, 2, 4>, four, eight];
    Some(ScaledKernels { rescale: E::rescale::<M::Vector, T>, dots })
}

/// Adds tiles on vectors `V` of f32 and `D` of f64 that are half as wide to the sets of [`floats`].
#[cfg(target_arch = "x86_64")]
pub const fn with_half_vectors<E: Entry, V: Vector, D: Vector>(
    mut sets: [KernelSet; 4],
) -> [KernelSet; 4] {
    const fn tiles<E: Entry, V: Vector>() -> [TileKernels; 2] {
        use crate::kernels::tile::{EXACT, HALF};
        [
            tile_kernels::<E, Plain<V>, Plain<V>, 1, EXACT>(8),
            tile_kernels::<E, Plain<V>, Plain<V>, 1, HALF>(8),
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

/// The outputs of accumulators in vectors `V` of f32.
const fn singles<E: Entry, V: Float>() -> Outputs
where
    F16<V>: Sink<Vector = V>,
    Bf16<V>: Sink<Vector = V>,
{
    const {
        &[
            output::<E, Plain<V>, AnyWidth<V>, Floats>(DType::F32),
            output::<E, F16<V>, AnyWidth<V>, Floats>(DType::F16),
            output::<E, Bf16<V>, AnyWidth<V>, Floats>(DType::BF16),
        ]
    }
}

/// The sets for f32, f64, f16 and bf16, on vectors `V` of f32 and `D` of f64.
pub const fn floats<E: Entry, V: Float, D: Float>() -> [KernelSet; 4]
where
    F16<V>: Sink<Vector = V>,
    Bf16<V>: Sink<Vector = V>,
{
    let singles = singles::<E, V>();
    [
        direct::<E, V>(singles),
        direct::<E, D>(const { &[output::<E, Plain<D>, SameType, Floats>(DType::F64)] }),
        widening::<E, V, F16<V>>(DType::F16, singles),
        widening::<E, V, Bf16<V>>(DType::BF16, singles),
    ]
}

/// A set of tiles that multiply pairs of bf16 by `M`, with the epilogues of `Base`, which `E` extends.
#[cfg(any(target_arch = "x86_64", all(target_arch = "aarch64", target_endian = "little")))]
pub const fn bf16_pairs<E: Entry, Base: Entry, V, M: Multiply<Vector = V>>(
    flushing: Option<super::Flushing>,
) -> KernelSet
where
    V: Float + crate::simd::bf16_pairs::PairDot,
    F16<V>: Sink<Vector = V>,
    Bf16<V>: Sink<Vector = V>,
{
    use crate::simd::bf16_pairs::Bf16Pairs;
    KernelSet {
        k_group: 2,
        tiles: widths::<E, M, FULL>(),
        interleaving: Some(interleaving::<E, M>()),
        dots: &[],
        pack_a: Base::pack_a::<Plain<V>, Bf16Pairs<V>>,
        pack_b: Base::pack_b::<Plain<V>, Bf16Pairs<V>>,
        flushing,
        ..kernel_set::<Base, Plain<V>, Bf16<V>, Bf16<V>>([DType::BF16; 2], singles::<Base, V>())
    }
}

/// The sets for each pair of FP8 types, which are widened to vectors `V` of f32.
pub const fn fp8<E: Entry, V: Float<Lane = f32>>() -> [KernelSet; 4]
where
    F16<V>: Sink<Vector = V>,
    Bf16<V>: Sink<Vector = V>,
    E4M3<V>: Source<Vector = V>,
    E5M2<V>: Source<Vector = V>,
{
    macro_rules! set {
        ($a:ident, $b:ident, $factor:literal, $inputs:expr) => {
            KernelSet {
                widening: widening_tiles::<E, V, $b<V>>(),
                scaled: scaled::<E, Plain<V>, $b<V>, Floats>(true),
                dots: fp8_dots::<E, V, $b<V>>(),
                ..kernel_set::<E, Plain<V>, Times<$a<V>, $factor>, $b<V>>(
                    $inputs,
                    singles::<E, V>(),
                )
            }
        };
    }
    // A, which is read far less often, makes up for the 256 that each E4M3 lacks.
    [
        set!(E4M3, E4M3, 65536, [DType::F8E4M3, DType::F8E4M3]),
        set!(E4M3, E5M2, 256, [DType::F8E4M3, DType::F8E5M2]),
        set!(E5M2, E4M3, 256, [DType::F8E5M2, DType::F8E4M3]),
        set!(E5M2, E5M2, 1, [DType::F8E5M2, DType::F8E5M2]),
    ]
}

/// The i8 sets that read words as `S` and multiply them by `M`: into i32, and with scales. The second
/// has the epilogues of `Base`, which is `E` or the instruction set that `E` extends.
pub const fn integers<E: Entry, Base: Entry, M, S>() -> [KernelSet; 2]
where
    M: Multiply<Vector: Codes>,
    S: Source<Vector = M::Vector>,
    F16<FloatsOf<M>>: Sink<Vector = FloatsOf<M>>,
    Bf16<FloatsOf<M>>: Sink<Vector = FloatsOf<M>>,
{
    let exact = const { &[output::<E, Plain<M::Vector>, SameType, Integers>(DType::I32)] };
    [
        kernel_set::<E, M, S, S>([DType::I8; 2], exact),
        KernelSet {
            scaled: scaled::<E, M, S, Integers>(false),
            ..kernel_set::<E, M, S, S>([DType::I8; 2], singles::<Base, FloatsOf<M>>())
        },
    ]
}
