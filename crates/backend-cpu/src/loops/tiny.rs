//! Products so small that planning would show in their time. Each is one block.

use crossgemm_api::backend::{Memory, Operand, Problem};
use crossgemm_api::{Activation, Result, float_mode};

use super::parallel_for;
use crate::caches::Caches;
use crate::job::{Job, locate};
use crate::kernel_set::KernelSet;
use crate::kernels::dot::Dots;
use crate::kernels::epilogue::{EpilogueBlock, copy_strided};
use crate::kernels::pack::Pack;
use crate::kernels::tile::Tile;
use crate::plan::gemv::{gemv_kernel, is_long_dot, is_small_gemv, is_too_small};
use crate::plan::tiny::{
    is_narrow, is_tiny, needs_no_plan, pays_to_copy_b, pays_to_transpose_b, shallow_rows,
    stragglers, threads_in_place,
};
use crate::scratch::ON_STACK;
use crate::strided::Strided;
use crate::{plan, scratch};

/// Computes the problem if it is one tiny product whose A and C the tile kernels can use in place,
/// and tells whether it was.
#[inline(always)]
pub unsafe fn try_in_place(set: &KernelSet, problem: &Problem) -> bool {
    let plain = problem.batch() == 1
        && problem.outer_batch() == 1
        && !problem.batch_invariant()
        && problem.operand_count() == 3
        && problem.activation() == Activation::None;
    if !plain {
        return false;
    }
    let (a, b, c) = (problem.a(), problem.b(), problem.c());
    let (m, n, k) = (problem.m(), problem.n(), problem.k());
    let on_host = |operand: Operand| operand.memory() == Memory::Host;
    let dense = |operand: Operand| operand.layout().col_stride() == 1 && on_host(operand);
    let is_planless = needs_no_plan(set, m, n, k, dense(b));
    if !((is_planless || is_small_gemv(set, m, n, k))
        && set.direct
        && dense(a)
        && on_host(b)
        && dense(c)
        && c.dtype() == a.dtype())
    {
        return false;
    }
    let (dense_b, size) = (dense(b), set.b_size as isize);
    let matrix = |operand| locate(operand, set.b_size).0;
    let (a, b, c) = (matrix(a), matrix(b), matrix(c));
    if m.min(n) == 1 && !is_too_small(set, m.max(n), k) {
        let row = if n > 1 { [a, b, c] } else { [b, a, c].map(Strided::transposed) };
        // SAFETY: the module's contract.
        if unsafe { try_gemv(set, row, m.max(n), problem) } {
            return true;
        }
    }
    if !is_planless || shallow_rows(set, [m, n, k], a, c).is_some() {
        return false;
    }
    let mut tile = Tile::new(a, c, k, problem.alpha(), problem.beta());
    (tile.b, tile.b_row) = (b.origin, b.row);
    // SAFETY: the module's contract.
    unsafe {
        if n == 1 && k >= 8 && b.row == size && (m == 1 || c.row == size) {
            // A matrix times a vector is one row of dot products, transposed.
            let mut transposed = Tile::new(b.transposed(), c, k, problem.alpha(), problem.beta());
            (transposed.b, transposed.b_row) = (a.origin, size);
            return try_dots(set, &transposed, a.row, 1, m);
        } else if !dense_b && (is_narrow(m, n, k) || !pays_to_copy_b(set, m, n, k)) {
            return try_dots(set, &tile, b.column, m, n);
        } else if dense_b
            && pays_to_transpose_b(m, n, k)
            && try_dots_with_copy_of_b(set, &tile, size, m, n)
        {
            return true;
        } else if is_narrow(m, n, k) {
            return false;
        } else if m * n * k > 1 << 14 {
            return try_with_stragglers(set, &mut tile, b.column, m, n);
        } else if !dense_b {
            return try_with_copy_of_b(set, &mut tile, b.column, m, n);
        }
        cover(set, &mut tile, m, n);
    }
    true
}

/// Computes one row of `columns` elements in one call of a kernel, if it has one.
#[inline(always)]
unsafe fn try_gemv(
    set: &KernelSet,
    [a, b, c]: [Strided; 3],
    columns: usize,
    problem: &Problem,
) -> bool {
    let (size, depth) = (set.b_size as isize, problem.k());
    let Some((kernel, b_line)) = gemv_kernel(set, columns, depth, b) else { return false };
    let mut tile = Tile::new(a, c, depth, problem.alpha(), problem.beta());
    (tile.b, tile.b_row) = (b.origin, size);
    let able = can_take_dots(&tile) && a.column == size && (c.column == size || columns == 1);
    if able {
        // SAFETY: the module's contract; A, C and the lines of B have consecutive elements.
        unsafe { kernel(&dots_of(&tile, b_line, 1, columns)) };
    }
    able
}

/// Computes a plain job of a few hundred on a side in the same way, with a strip of rows for each thread.
#[inline]
pub unsafe fn try_in_strips(
    set: &KernelSet,
    caches: Caches,
    job: &Job,
    thread_limit: &dyn Fn() -> usize,
) -> Option<Result<()>> {
    let size = set.b_size as isize;
    let is_plain = set.direct
        && job.batch == 1
        && job.b_panel.is_none()
        && (job.a.column, job.b.column) == (size, size)
        && job.can_accumulate_in_c(set)
        && !job.epilogue.is_fused();
    let threads = is_plain.then(|| threads_in_place(set, caches, job, thread_limit))??;
    Some(parallel_for(threads, threads, 0, &|_, strips| {
        let [top, end] = [strips.start, strips.end].map(|strip| strip * job.m / threads);
        let (a, c) = (job.a.starting_at(top, 0), job.c.starting_at(top, 0));
        let mut tile = Tile::new(a, c, job.k, job.epilogue.alpha, job.epilogue.beta);
        (tile.b, tile.b_row) = (job.b.origin, job.b.row);
        // SAFETY: the module's contract, and strips share no row. It takes any B that is dense.
        unsafe { try_with_stragglers(set, &mut tile, size, end - top, job.n) };
    }))
}

/// Tiles for most columns, and dot products for any [`stragglers`]. Such a product also has time for a
/// look at the floating-point mode.
#[inline(never)]
unsafe fn try_with_stragglers(
    set: &KernelSet,
    tile: &mut Tile,
    b_column: isize,
    m: usize,
    n: usize,
) -> bool {
    let left = if can_take_dots(tile) { stragglers(set, m, n, tile.depth) } else { 0 };
    let (b, c) = (
        tile.b.wrapping_offset((n - left) as isize * b_column),
        tile.c.wrapping_add((n - left) * set.acc_size),
    );
    let last = Tile { b, c, ..*tile };
    // SAFETY: the module's contract; the two parts share no column.
    float_mode::with_default(|| unsafe {
        if b_column == set.b_size as isize {
            cover_many(set, tile, m, n - left);
        } else if !try_with_copy_of_b(set, tile, b_column, m, n - left) {
            return false;
        }
        let is_done = left == 0 || try_dots_with_copy_of_b(set, &last, b_column, m, left);
        assert!(is_done, "the copy of stragglers fits the stack");
        true
    })
}

/// The dot kernels write C themselves, but scale nothing.
#[inline(always)]
fn can_take_dots(tile: &Tile) -> bool {
    tile.alpha == 1.0 && (tile.beta == 0.0 || tile.beta == 1.0) && tile.c_row >= 0
}

/// The work of a tile that [`can_take_dots`], as a dot kernel takes it.
#[inline(always)]
fn dots_of(tile: &Tile, b_line: isize, rows: usize, columns: usize) -> Dots {
    let Tile { a, a_row, b, b_row: b_step, c: acc, depth, compensation, .. } = *tile;
    let (acc_row, accumulate, in_dram) = (tile.c_row as usize, tile.beta == 1.0, false);
    Dots {
        a,
        a_row,
        b,
        b_line,
        b_step,
        acc,
        acc_row,
        rows,
        columns,
        depth,
        accumulate,
        compensation,
        in_dram,
    }
}

#[inline(never)]
unsafe fn try_with_copy_of_b(
    set: &KernelSet,
    tile: &mut Tile,
    b_column: isize,
    m: usize,
    n: usize,
) -> bool {
    let (depth, to_row) = (tile.depth, set.vectors_for(n) * set.vector_bytes());
    let able = depth * to_row <= ON_STACK;
    if able {
        let mut memory = scratch::Aligned::<ON_STACK>::UNINIT;
        let from = Strided { origin: tile.b.cast_mut(), row: b_column, column: tile.b_row };
        let to = memory.start();
        (tile.b, tile.b_row) = (to, to_row as isize);
        // SAFETY: the module's contract, and the copy fits its memory.
        unsafe {
            (set.pack_b)(&Pack::panel(from, n, depth, to, to_row));
            cover(set, tile, m, n);
        }
    }
    able
}

#[inline(never)]
pub unsafe fn try_dots_with_copy_of_b(
    set: &KernelSet,
    tile: &Tile,
    b_column: isize,
    m: usize,
    n: usize,
) -> bool {
    let line = (tile.depth * set.b_size).next_multiple_of(64);
    if n * line > ON_STACK {
        return false;
    }
    let mut memory = scratch::Aligned::<ON_STACK>::UNINIT;
    let (to, size) = (memory.start(), set.b_size as isize);
    let copy = if set.b_size == 4 { copy_strided::<u32> } else { copy_strided::<u64> };
    // SAFETY: the module's contract; direct elements have 4 or 8 bytes, and the copy fits.
    unsafe {
        for column in 0..n {
            copy(
                tile.b.offset(column as isize * b_column),
                tile.b_row,
                to.add(column * line),
                size,
                tile.depth,
            );
        }
        try_dots(set, &Tile { b: to, b_row: size, ..*tile }, line as isize, m, n)
    }
}

#[inline(never)]
unsafe fn try_dots(
    set: &KernelSet,
    tile: &Tile,
    b_line: isize,
    rows: usize,
    columns: usize,
) -> bool {
    let Some(kernels) = &set.in_place else { return false };
    let able = can_take_dots(tile) && tile.b_row == set.b_size as isize;
    if able {
        let mut dots = dots_of(tile, b_line, rows, columns);
        let whole = match (rows, columns) {
            (1, _) if is_long_dot(set, tile.depth) => Some(kernels.aligned_dots),
            (4.., 1..=4) => Some(kernels.few_columns[columns - 1]),
            _ => None,
        };
        if let Some(kernel) = whole {
            // SAFETY: as below.
            unsafe { kernel(&dots) };
            return true;
        }
        let kernels = kernels.few_rows;
        for left in (1..=rows).rev().step_by(kernels.len()) {
            dots.rows = left.min(kernels.len());
            // SAFETY: the module's contract; A and B are consecutive along k, and C along its rows.
            unsafe { kernels[dots.rows - 1](&dots) };
            (dots.a, dots.acc) = (
                dots.a.wrapping_offset(dots.a_row.wrapping_mul(dots.rows as isize)),
                dots.acc.wrapping_add(dots.acc_row.wrapping_mul(dots.rows)),
            );
        }
    }
    able
}

/// Covers `m` by `n` with tiles, from the first. Only a direct kernel set may have B unpadded.
#[inline(always)]
unsafe fn cover(set: &KernelSet, tile: &mut Tile, m: usize, n: usize) {
    let (kernels, mr, width) = set.tiles_for(n, &mut tile.last_lanes);
    // SAFETY: the module's contract; each tile lies within the caller's block.
    unsafe { if width == n && m <= mr { kernels.of(m)(tile) } else { cover_many(set, tile, m, n) } }
}

#[inline(never)]
unsafe fn cover_many(set: &KernelSet, tile: &mut Tile, m: usize, mut columns: usize) {
    let (a, compensation, mut c) = (tile.a, tile.compensation, tile.c);
    while columns > 0 {
        // A last panel of one or two vectors would be too narrow to keep both units busy.
        let is_split = set.nr_vectors == 4 && matches!(set.vectors_for(columns), 5 | 6 | 9);
        let (kernels, mr, width) =
            set.tiles_for(if is_split { 3 * set.lanes } else { columns }, &mut tile.last_lanes);
        (tile.a, tile.compensation, tile.c) = (a, compensation, c);
        // SAFETY: as for `cover`.
        unsafe { super::macro_kernel::down(kernels, mr, tile, m) };
        let bytes = width * set.acc_size;
        (tile.b, c, columns) = (tile.b.wrapping_add(bytes), c.wrapping_add(bytes), columns - width);
    }
}

/// Computes the job if its products are tiny, with copies of whatever is not in the form that the
/// kernels take.
#[inline]
pub unsafe fn try_staged(
    set: &KernelSet,
    job: &Job,
    thread_limit: &dyn Fn() -> usize,
) -> Option<Result<()>> {
    if !is_tiny(job.m, job.n, job.k)
        || is_narrow(job.m, job.n, job.k)
        || job.b_panel.is_some()
        || job.up.is_some()
        || set.scaled.is_some()
    {
        return None;
    }
    let transposed;
    let job = if job.c_is_column_major() && job.can_transpose() {
        transposed = job.transposed();
        &transposed
    } else {
        job
    };
    let in_place = |matrix: Strided| set.direct && matrix.column == set.b_size as isize;
    let (pack_a, pack_b) = (!in_place(job.a), !in_place(job.b));
    if job.b.column != set.b_size as isize
        && job.n * job.k > 2048
        && !pays_to_copy_b(set, job.m, job.n, job.k)
    {
        return None;
    }
    let buffered = !job.can_accumulate_in_c(set) || job.epilogue.is_fused();
    let (words, vectors) = (set.words(job.k), set.vectors_for(job.n));
    let (a_row, row) = (set.vectors_for(words) * set.vector_bytes(), vectors * set.vector_bytes());
    let b_start = if pack_a { job.m * a_row } else { 0 };
    let acc_start = b_start + if pack_b { words * row } else { 0 };
    let compensation_start = acc_start + if buffered { job.m * row } else { 0 };
    let bytes = compensation_start + job.m * set.acc_size;
    if bytes > scratch::SMALL {
        return None;
    }
    let one = |memory: *mut u8, item: usize| {
        let [to_b, acc, compensation] =
            [b_start, acc_start, compensation_start].map(|start| memory.wrapping_add(start));
        let ([mut a, mut b, c], depth) = (job.matrices(item), job.k);
        // SAFETY: the module's contract; the scratch memory has room for each copy.
        unsafe {
            if pack_a {
                (set.pack_a)(&Pack { compensation, ..Pack::panel(a, job.m, depth, memory, a_row) });
                a = Strided::rows(memory, a_row, set.acc_size);
            }
            if pack_b {
                (set.pack_b)(&Pack::panel(b.transposed(), job.n, depth, to_b, row));
                b = Strided::rows(to_b, row, set.acc_size);
            }
            let acc = Strided::rows(acc, row, set.acc_size);
            let mut tile = match buffered {
                true => Tile::new(a, acc, words, 1.0, 0.0),
                false => Tile::new(a, c, words, job.epilogue.alpha, job.epilogue.beta),
            };
            (tile.b, tile.b_row, tile.compensation) = (b.origin, b.row, compensation);
            cover(set, &mut tile, job.m, job.n);
            if buffered {
                let (rows, columns, epilogue) = (job.m, job.n, job.epilogue_of(item));
                (job.output.epilogue)(&EpilogueBlock { acc, c, rows, columns, epilogue });
            }
        }
    };
    if job.batch == 1 {
        return Some(scratch::with(&scratch::BLOCKS, bytes, |memory| one(memory, 0)));
    }
    let cycles = job.batch as f32 * (100 + job.m * vectors * (words / 2 + 2)) as f32;
    let threads = plan::threads_for(cycles, thread_limit).min(job.batch);
    Some(parallel_for(job.batch, threads, bytes, &|memory, items| {
        items.for_each(|item| one(memory, item))
    }))
}
