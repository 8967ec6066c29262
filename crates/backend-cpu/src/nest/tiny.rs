//! Products so small that planning would show in their time. Each is one block.

use std::ptr::null_mut;

use crossgemm_api::backend::{Memory, Operand, Problem};
use crossgemm_api::{Activation, Result};

use super::{finish, runs_down, share_out};
use crate::grid::Grid;
use crate::job::{Job, locate};
use crate::kernels::dot::Dots;
use crate::kernels::finish::copy_strided;
use crate::kernels::pack::Pack;
use crate::kernels::tile::Tile;
use crate::kit::Kit;
use crate::plan::tiny::{is_narrow, is_tiny, needs_no_plan, pays_to_copy_b, pays_to_turn_b};
use crate::scratch::ON_STACK;
use crate::{plan, scratch};

/// Computes the problem if it is one tiny product whose A and C the tile kernels can use in place,
/// and tells whether it was.
#[inline(always)]
pub unsafe fn try_in_place(kit: &Kit, problem: &Problem) -> bool {
    let (a, b, c) = (problem.a(), problem.b(), problem.c());
    let (m, n, k) = (problem.m(), problem.n(), problem.k());
    let on_host = |operand: Operand| operand.memory() == Memory::Host;
    let dense = |operand: Operand| operand.layout().col_stride() == 1 && on_host(operand);
    let plain = problem.batch() == 1
        && problem.bias().is_none()
        && problem.activation() == Activation::None;
    if !(needs_no_plan(kit, m, n, k, dense(b))
        && kit.native
        && plain
        && dense(a)
        && on_host(b)
        && dense(c)
        && c.dtype() == a.dtype())
    {
        return false;
    }
    let grid = |operand| locate(operand, kit.size).0;
    let mut tile = Tile::new(grid(a), grid(c), k, problem.alpha(), problem.beta());
    (tile.b, tile.b_row) = (b.ptr(), grid(b).row);
    // SAFETY: the module's contract.
    unsafe {
        if n == 1 && k >= 8 && grid(b).row == kit.size as isize && grid(c).row == kit.size as isize
        {
            // A matrix times a vector is one row of dot products, transposed.
            let mut turned =
                Tile::new(grid(b).transposed(), grid(c), k, problem.alpha(), problem.beta());
            (turned.b, turned.b_row) = (a.ptr(), kit.size as isize);
            return try_dots(kit, &turned, grid(a).row, 1, m);
        } else if !dense(b) && (is_narrow(m, n, k) || !pays_to_copy_b(kit, m, n, k)) {
            return try_dots(kit, &tile, grid(b).column, m, n);
        } else if dense(b) && pays_to_turn_b(m, n, k) && try_dots_with_copy_of_b(kit, &tile, m, n) {
            return true;
        } else if is_narrow(m, n, k) {
            return false;
        } else if !dense(b) {
            return try_with_copy_of_b(kit, &mut tile, grid(b).column, m, n);
        }
        cover(kit, &mut tile, m, n);
    }
    true
}

#[inline(never)]
unsafe fn try_with_copy_of_b(
    kit: &Kit,
    tile: &mut Tile,
    b_column: isize,
    m: usize,
    n: usize,
) -> bool {
    let (depth, to_row) = (tile.depth, kit.vectors_for(n) * kit.width());
    let able = depth * to_row <= ON_STACK;
    if able {
        let mut memory = scratch::Aligned::<ON_STACK>::UNINIT;
        let from = Grid { origin: tile.b.cast_mut(), row: b_column, column: tile.b_row };
        let to = memory.start();
        (tile.b, tile.b_row) = (to, to_row as isize);
        // SAFETY: the module's contract, and the copy fits its memory.
        unsafe {
            (kit.pack_b)(&Pack {
                from,
                lines: n,
                depth,
                to,
                to_row,
                to_panel: 0,
                seeds: null_mut(),
            });
            cover(kit, tile, m, n);
        }
    }
    able
}

#[inline(never)]
unsafe fn try_dots_with_copy_of_b(kit: &Kit, tile: &Tile, m: usize, n: usize) -> bool {
    let line = (tile.depth * kit.size).next_multiple_of(64);
    if n * line > ON_STACK {
        return false;
    }
    let mut memory = scratch::Aligned::<ON_STACK>::UNINIT;
    let (to, size) = (memory.start(), kit.size as isize);
    let copy = if kit.size == 4 { copy_strided::<u32> } else { copy_strided::<u64> };
    // SAFETY: the module's contract; a native kit's elements have 4 or 8 bytes, and the copy fits.
    unsafe {
        for column in 0..n {
            copy(
                tile.b.add(column * kit.size),
                tile.b_row,
                to.add(column * line),
                size,
                tile.depth,
            );
        }
        try_dots(kit, &Tile { b: to, b_row: size, ..*tile }, line as isize, m, n)
    }
}

/// The dot kernels write C themselves if nothing is scaled.
#[inline(never)]
unsafe fn try_dots(kit: &Kit, tile: &Tile, b_line: isize, rows: usize, columns: usize) -> bool {
    let Tile { a, a_row, b, c: sums, depth, seeds, .. } = *tile;
    let unscaled = tile.alpha == 1.0 && (tile.beta == 0.0 || tile.beta == 1.0);
    let (kernels, Ok(sums_row)) = (kit.near_dots, tile.c_row.try_into()) else { return false };
    let able = unscaled && tile.b_row == kit.size as isize;
    if able {
        let accumulate = tile.beta == 1.0;
        let mut dots = Dots {
            a,
            a_row,
            b,
            b_line,
            sums,
            sums_row,
            rows,
            columns,
            depth,
            accumulate,
            seeds,
            far: false,
        };
        for left in (1..=rows).rev().step_by(kernels.len()) {
            dots.rows = left.min(kernels.len());
            // SAFETY: the module's contract; A and B are consecutive along k, and C along its rows.
            unsafe { kernels[dots.rows - 1](&dots) };
            (dots.a, dots.sums) = (
                dots.a.wrapping_offset(a_row.wrapping_mul(dots.rows as isize)),
                dots.sums.wrapping_add(sums_row.wrapping_mul(dots.rows)),
            );
        }
    }
    able
}

/// Covers `m` by `n` with tiles, from the first. Only a native kit may have B unpadded.
#[inline(always)]
unsafe fn cover(kit: &Kit, tile: &mut Tile, m: usize, n: usize) {
    let (kernels, tallest, width) = kit.tiles_for(n, &mut tile.last_lanes);
    // SAFETY: the module's contract; each tile lies within the caller's block.
    unsafe {
        if width == n && m <= tallest { kernels.of(m)(tile) } else { cover_many(kit, tile, m, n) }
    }
}

#[inline(never)]
unsafe fn cover_many(kit: &Kit, tile: &mut Tile, m: usize, mut columns: usize) {
    let (a, seeds, mut c) = (tile.a, tile.seeds, tile.c);
    while columns > 0 {
        let (kernels, tallest, width) = kit.tiles_for(columns, &mut tile.last_lanes);
        (tile.a, tile.seeds, tile.c) = (a, seeds, c);
        // SAFETY: as for `cover`.
        unsafe { super::block::down(kernels, tallest, tile, m) };
        let bytes = width * kit.lane;
        (tile.b, c, columns) = (tile.b.wrapping_add(bytes), c.wrapping_add(bytes), columns - width);
    }
}

/// Computes the job if its products are tiny, with copies of whatever is not in the form that the
/// kernels take.
#[inline]
pub unsafe fn try_staged(
    kit: &Kit,
    job: &Job,
    thread_limit: &dyn Fn() -> usize,
) -> Option<Result<()>> {
    if !is_tiny(job.m, job.n, job.k) || is_narrow(job.m, job.n, job.k) || job.b_panel.is_some() {
        return None;
    }
    let transposed;
    let job = if runs_down(job.c, job.output) {
        transposed = job.transposed();
        &transposed
    } else {
        job
    };
    let in_place = |grid: Grid| kit.native && grid.column == kit.size as isize;
    let (pack_a, pack_b) = (!in_place(job.a), !in_place(job.b));
    if job.b.column != kit.size as isize
        && job.n * job.k > 2048
        && !pays_to_copy_b(kit, job.m, job.n, job.k)
    {
        return None;
    }
    let buffered = !job.can_sum_in_c(kit.lane) || job.epilogue.is_fused();
    let (words, vectors) = (kit.words(job.k), kit.vectors_for(job.n));
    let (a_row, row) = (kit.vectors_for(words) * kit.width(), vectors * kit.width());
    let b_start = if pack_a { job.m * a_row } else { 0 };
    let sums_start = b_start + if pack_b { words * row } else { 0 };
    let seeds_start = sums_start + if buffered { job.m * row } else { 0 };
    let bytes = seeds_start + job.m * kit.lane;
    if bytes > scratch::SMALL {
        return None;
    }
    let one = |memory: *mut u8, job: &Job| {
        let [to_b, sums, seeds] =
            [b_start, sums_start, seeds_start].map(|start| memory.wrapping_add(start));
        let (mut a, mut b, depth) = (job.a, job.b, job.k);
        // SAFETY: the module's contract; the scratch memory has room for each copy.
        unsafe {
            if pack_a {
                (kit.pack_a)(&Pack {
                    from: a,
                    lines: job.m,
                    depth,
                    to: memory,
                    to_row: a_row,
                    to_panel: 0,
                    seeds,
                });
                a = Grid::rows(memory, a_row, kit.lane);
            }
            if pack_b {
                let (from, seeds) = (b.transposed(), null_mut());
                (kit.pack_b)(&Pack {
                    from,
                    lines: job.n,
                    depth,
                    to: to_b,
                    to_row: row,
                    to_panel: 0,
                    seeds,
                });
                b = Grid::rows(to_b, row, kit.lane);
            }
            let sums = Grid::rows(sums, row, kit.lane);
            let mut tile = match buffered {
                true => Tile::new(a, sums, words, 1.0, 0.0),
                false => Tile::new(a, job.c, words, job.epilogue.alpha, job.epilogue.beta),
            };
            (tile.b, tile.b_row, tile.seeds) = (b.origin, b.row, seeds);
            cover(kit, &mut tile, job.m, job.n);
            if buffered {
                finish(kit, job, sums, 0..job.m, 0..job.n);
            }
        }
    };
    if job.batch == 1 {
        return Some(scratch::with(&scratch::BLOCKS, bytes, |memory| one(memory, job)));
    }
    let cycles = job.batch as f32 * (100 + job.m * vectors * (words / 2 + 2)) as f32;
    let threads = plan::threads_for(cycles, thread_limit).min(job.batch);
    Some(share_out(job.batch, threads, bytes, &|memory, items| {
        items.for_each(|item| one(memory, &job.item(item)))
    }))
}
