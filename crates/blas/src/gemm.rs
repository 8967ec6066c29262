//! GEMM: C = alpha·op(A)·op(B) + beta·C, alone and in batches.

use crossgemm::{Layout, c128};

use crate::arguments::{Argument, Op, Position, Storage, size};
use crate::call::{Call, Raw};
use crate::failure::Fault;
use crate::number::Number;

/// The arguments besides the matrices, unchecked.
pub(crate) struct Gemm {
    storage: Storage,
    ops: [Option<Op>; 2],
    /// m, n and k.
    sizes: [isize; 3],
    /// The leading dimensions of A, B and C.
    pitches: [isize; 3],
    /// Alpha and beta.
    scalars: [c128; 2],
}

/// The positions of the leading dimensions, unless strides come between them.
const PITCHES: [Position; 3] = [9, 11, 14];

impl Gemm {
    /// # Safety
    ///
    /// As for [`Argument::value`].
    #[inline]
    pub unsafe fn new<I: Argument<isize>>(
        storage: Storage,
        ops: [impl Argument<Option<Op>>; 2],
        sizes: [I; 3],
        pitches: [I; 3],
        scalars: [impl Argument<c128>; 2],
    ) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            Self {
                storage,
                ops: ops.map(|it| it.value()),
                sizes: sizes.map(|it| it.value()),
                pitches: pitches.map(|it| it.value()),
                scalars: scalars.map(|it| it.value()),
            }
        }
    }

    /// The call for A, B and C at these addresses, or the first argument that is wrong.
    #[inline(always)]
    fn call<T>(&self, firsts: [*const T; 3], pitches: [Position; 3]) -> Result<Call<T>, Position> {
        self.storage.order.ok_or(1)?;
        let (op_a, op_b) = (self.ops[0].ok_or(2)?, self.ops[1].ok_or(3)?);
        let ([m, n, k], [alpha, beta]) = (self.sizes, self.scalars);
        let (m, n, k) = (size(m, 4)?, size(n, 5)?, size(k, 6)?);
        let operand = |index: usize, sides, transposed| {
            let layout = self.storage.layout(sides, transposed, self.pitches[index]);
            layout.map(|layout| Raw { first: firsts[index], layout }).ok_or(pitches[index])
        };
        Ok(Call {
            a: operand(0, [m, k], op_a.transposes)?,
            b: operand(1, [k, n], op_b.transposes)?,
            c: operand(2, [m, n], false)?,
            conjugated: [op_a.conjugates, op_b.conjugates],
            alpha,
            beta,
        })
    }

    /// # Safety
    ///
    /// A, B and C are valid as BLAS requires.
    #[inline(never)]
    pub unsafe fn run<T: Number>(&self, firsts: [*const T; 3]) -> Result<(), Fault> {
        // SAFETY: the caller's promise.
        Ok(unsafe { self.call(firsts, PITCHES)?.run() }?)
    }

    /// # Safety
    ///
    /// So are `count` of each, `strides` elements apart.
    #[inline(never)]
    pub unsafe fn run_strided<T: Number>(
        &self,
        firsts: [*const T; 3],
        [a, b, c]: [isize; 3],
        count: isize,
    ) -> Result<(), Fault> {
        let call = self.call(firsts, [9, 12, 16])?;
        let strides = [size(a, 10)?, size(b, 13)?, size(c, 17)?].map(|it| it as isize);
        // SAFETY: the caller's promise.
        unsafe { run_batch(call, size(count, 18)?, strides) }
    }
}

/// Runs `count` of `call`, whose matrices are valid at each multiple of `strides`.
#[inline(never)]
unsafe fn run_batch<T: Number>(
    mut call: Call<T>,
    count: usize,
    strides: [isize; 3],
) -> Result<(), Fault> {
    for (operand, stride) in [&mut call.a, &mut call.b, &mut call.c].into_iter().zip(strides) {
        operand.layout = Layout::batched(operand.layout, count, stride);
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { call.run() }?)
}

/// The fewest products that are joined into a batch. Any two are evenly spaced, however far apart.
const LEAST_BATCH: usize = 3;

/// Runs groups of products. `group` gives the arguments of one and the number of its products, and
/// `arrays` have the addresses of each product's A, B and C, group after group.
///
/// # Safety
///
/// The arrays are that long, and the matrices are valid as BLAS requires.
#[inline(never)]
pub(crate) unsafe fn run_groups<T: Number>(
    groups: isize,
    group: &dyn Fn(usize) -> (Gemm, isize),
    arrays: [*const *const T; 3],
) -> Result<(), Fault> {
    let groups = (0..size(groups, 15)?).map(group);
    // A bad argument leaves every C alone.
    for (gemm, count) in groups.clone() {
        gemm.call([std::ptr::null::<T>(); 3], PITCHES)?;
        size(count, 16)?;
    }
    // SAFETY: the caller's promise.
    let firsts = |item: usize| arrays.map(|array| unsafe { array.add(item).read_unaligned() });
    // The bytes from one product's matrices to the next one's.
    let steps = |item: usize| -> [isize; 3] {
        let (own, next) = (firsts(item), firsts(item + 1));
        std::array::from_fn(|at| next[at].addr().wrapping_sub(own[at].addr()) as isize)
    };
    let (mut item, element) = (0, size_of::<T>() as isize);
    for (gemm, count) in groups {
        let end = item + count as usize;
        while item < end {
            // Evenly spaced matrices make one batch, which the threads or a device take at once.
            let step = if item + 1 < end { steps(item) } else { [0; 3] };
            let is_even =
                |at: &usize| steps(*at) == step && step.iter().all(|it| it % element == 0);
            let len = 1 + (item..end - 1).take_while(is_even).count();
            let len = if len < LEAST_BATCH { 1 } else { len };
            let strides = step.map(|it| if len == 1 { 0 } else { it / element });
            // SAFETY: the caller's promise, and the strides lead to just those matrices.
            unsafe { run_batch(gemm.call(firsts(item), PITCHES)?, len, strides) }?;
            item += len;
        }
    }
    Ok(())
}
