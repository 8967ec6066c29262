//! The cycles that each method takes on one product, for a core that does two vector
//! multiply-adds in each. Only the order of the results matters much.

use super::gemv::{is_long_dot, short_axpys, short_dots};
use super::{Method, b_exceeds, b_fits_l1, b_in_dram, dot_words, few_rows};
use crate::caches::Caches;
use crate::job::Job;
use crate::kernel_set::{DotKernel, KernelSet};
use crate::strided::Strided;

/// Cycles for a vector that is copied, and for one that is transposed on its way.
const COPY: f32 = 1.5;
const TRANSPOSE: f32 = 4.0;
/// Cycles for a vector that is gathered and multiplied.
const GATHER: f32 = 3.0;
/// Cycles to add up the lanes of a vector and store the sum.
const REDUCE: f32 = 5.0;

#[inline]
pub fn cheapest(set: &KernelSet, caches: Caches, job: &Job) -> (Method, f32) {
    let tiles = tiles(set, caches, job);
    // Tiles of every shape add along k in order. The other kernels add in orders of their own.
    if job.batch_invariant || set.dots.is_empty() {
        return tiles;
    }
    if let Some(short) = short_lines(set, job) {
        return short;
    }
    if suits_axpys(set, caches, job) {
        let kernel = match set.in_place {
            Some(it) if job.m == 1 && !b_in_dram(set, caches, job) => it.aligned_axpys,
            _ => set.axpys[job.m - 1],
        };
        return (Method::Axpys(kernel), tiles.1);
    }
    if let Some(stepped) = stepped(set, job).filter(|it| it.1 < tiles.1) {
        return stepped;
    }
    if job.b_panel.is_some() || job.b.row != set.b_size as isize {
        return tiles;
    }
    let dots = dots(set, caches, job);
    // With few rows and long columns memory sets the pace, and dot products read it in long runs.
    let few = match (set.direct, b_in_dram(set, caches, job)) {
        (true, true) => 8.max(set.lanes * 3 / 4),
        (true, false) => 4.max(set.lanes * 5 / 8),
        (false, true) => 16,
        (false, false) => 8,
    };
    if job.m <= few && job.k >= 512 && job.n >= 64 {
        return (dots.0, dots.1 / 2.0);
    }
    if dots.1 < tiles.1 { dots } else { tiles }
}

/// Whether a few rows meet a B with long rows. Tiles are faster while they have little to read
/// for each write of their accumulators, or can keep several rows busy from L2.
#[inline]
fn suits_axpys(set: &KernelSet, caches: Caches, job: &Job) -> bool {
    let (row_bytes, depth) = if job.m == 1 && set.direct { (512, 16) } else { (1024, 128) };
    let wide = job.b.column == set.b_size as isize && job.n >= row_bytes / set.b_size;
    let deep = job.k >= depth && (job.m <= 2 || b_exceeds(set, job, caches.l2));
    job.m <= set.axpys.len()
        && wide
        && job.b_panel.is_none()
        && (deep || (job.k >= 32 && b_in_dram(set, caches, job)))
}

/// The kernels for one row against many short lines of B.
#[inline]
fn short_lines(set: &KernelSet, job: &Job) -> Option<(Method, f32)> {
    let (size, Job { n, k, b, .. }) = (set.b_size as isize, *job);
    if job.m > 1 || job.b_panel.is_some() {
        return None;
    }
    let dots = short_dots(set, n, k).filter(|_| b.row == size);
    let method = match dots {
        Some(run) => Method::Dots(DotKernel { rows: 1, columns: set.lanes, run }),
        None => Method::Axpys(short_axpys(set, n, k).filter(|_| b.column == size)?),
    };
    let vectors = n as f32 * k as f32 / set.lanes as f32;
    Some((method, COPY * vectors + packing_a(set, job) + epilogue_cycles(set, job)))
}

/// The kernels that gather B, if it has no consecutive elements and meets only a few rows.
#[inline]
fn stepped(set: &KernelSet, job: &Job) -> Option<(Method, f32)> {
    let (size, [dots, axpys]) = (set.b_size as isize, set.stepped?);
    // The stride of an axis of one element means nothing.
    let step = |stride: isize, length: usize| if length > 1 { stride } else { isize::MAX };
    let (down, across) = (step(job.b.row, job.k), step(job.b.column, job.n));
    if job.m > 4 || job.b_panel.is_some() || down == size || across == size {
        return None;
    }
    let (method, lines, length) = match down.unsigned_abs() <= across.unsigned_abs() {
        true => (Method::Dots(DotKernel { rows: 1, columns: 4, run: dots }), job.n, job.k),
        false => (Method::Axpys(axpys), job.k, job.n),
    };
    let each = GATHER * set.vectors_for(length) as f32 + 4.0 * REDUCE;
    let cycles = each * job.m as f32 * lines as f32;
    Some((method, cycles + packing_a(set, job) + epilogue_cycles(set, job)))
}

/// Moving `lines` lines of `vectors` vectors between registers and the rows of `matrix`.
#[inline]
fn moving(set: &KernelSet, matrix: Strided, size: usize, lines: usize, vectors: usize) -> f32 {
    let per_column = if matrix.column == size as isize {
        COPY * lines as f32
    } else if matrix.row == size as isize {
        TRANSPOSE * (set.vectors_for(lines) * set.lanes) as f32
    } else {
        (2 * set.lanes * set.k_group) as f32 * lines as f32
    };
    per_column * vectors as f32
}

#[inline]
fn epilogue_cycles(set: &KernelSet, job: &Job) -> f32 {
    2.0 * moving(set, job.c, job.output.size, job.m, set.vectors_for(job.n))
}

#[inline]
fn packing_a(set: &KernelSet, job: &Job) -> f32 {
    if set.direct && job.a.column == set.a_size as isize {
        return 0.0;
    }
    moving(set, job.a, set.a_size, job.m, set.vectors_for(set.words(job.k)))
}

#[inline]
fn tile_method(set: &KernelSet, caches: Caches, job: &Job) -> Method {
    let pack_b = if job.b_panel.is_some() {
        set.flushing.is_some() || (set.widens() && job.m > few_rows(set))
    } else {
        let readable = set.reads_in_place() && job.b.column == set.b_size as isize;
        let small = set.direct && b_fits_l1(set, caches, job) && job.m <= 256;
        // Rows that lie a multiple of 2 KiB apart share too few sets of a cache to be read again.
        let few = match (job.b.row % 2048 == 0, b_in_dram(set, caches, job)) {
            (true, false) => 8,
            (true, true) => few_rows(set).min(32),
            (false, _) => few_rows(set),
        };
        !(readable && (job.m <= few || small))
    };
    let vectors = match set.vectors_for(job.n) {
        _ if job.b_panel.is_some() || (set.widens() && !pack_b) => set.nr_vectors,
        all if all <= set.nr_vectors => all,
        // One strip of narrower, taller tiles reads B only once.
        _ if !pack_b
            && job.m > set.mr[set.nr_vectors - 1]
            && job.m <= set.mr[set.nr_vectors - 2]
            && set.nr_vectors > 2 =>
        {
            set.nr_vectors - 1
        }
        // These widths would leave a last panel too narrow to keep both units busy.
        5 | 6 | 9 => set.nr_vectors.min(3),
        _ => set.nr_vectors,
    };
    Method::Tiles { vectors, pack_b }
}

#[inline]
fn tiles(set: &KernelSet, caches: Caches, job: &Job) -> (Method, f32) {
    let method = tile_method(set, caches, job);
    let (vectors, words) = (set.vectors_for(job.n), set.words(job.k));
    // With fewer than eight accumulators in flight, the latency of the multiply-add sets the pace.
    let per_word =
        (0.5 * job.m as f32 * vectors as f32).max(4.0) * if vectors == 1 { 1.25 } else { 1.0 };
    let share = if job.symmetric { 0.5 + set.nr() as f32 / job.n as f32 / 1.5 } else { 1.0 };
    let mut cycles =
        share * per_word * words as f32 + packing_a(set, job) * (1.0 + vectors as f32 / 16.0);
    if let Method::Tiles { pack_b: true, .. } = method {
        cycles += moving(set, job.b, set.b_size, words, vectors);
    }
    if !job.can_accumulate_in_c(set) {
        cycles += epilogue_cycles(set, job);
    }
    (method, cycles)
}

/// Whether dot products of `k` terms gain more from aligned loads than their partial vectors cost. A
/// planned B is seldom in L1, so that starts earlier than in a tiny product.
#[inline]
fn pays_to_align(set: &KernelSet, k: usize) -> bool {
    k > 256 / set.b_size
}

#[inline]
fn dots(set: &KernelSet, caches: Caches, job: &Job) -> (Method, f32) {
    let (is_long, in_dram) = (is_long_dot(set, job.k), b_in_dram(set, caches, job));
    let kernel = match set.in_place {
        // Several columns at a time would read a single one again.
        Some(it) if job.m == 1 && pays_to_align(set, job.k) && (job.n == 1 || !in_dram) => {
            DotKernel { rows: 1, columns: job.n.min(4), run: it.aligned_dots }
        }
        _ if job.m == 1 && is_long => set.long_dots,
        Some(it) if job.m == 1 && !pays_to_align(set, job.k) => {
            DotKernel { rows: 1, columns: 4, run: it.few_rows[0] }
        }
        Some(it) if job.m <= it.few_rows.len() && (job.m > 2 || !is_long) && !in_dram => {
            DotKernel { rows: job.m, columns: 4, run: it.few_rows[job.m - 1] }
        }
        _ => set.dot_kernel(job.m),
    };
    let words = set.words(job.k);
    let rows = job.m.next_multiple_of(kernel.rows) as f32;
    let columns = job.n.next_multiple_of(kernel.columns) as f32;
    let k_blocks = (words as f32 / dot_words(set, caches, job) as f32).max(1.0);
    let per_vector = if set.direct { 0.9 } else { 0.7 + 0.5 / kernel.rows as f32 };
    // Fitted to a single row of f32 or f64, whose short dot products beat tiles of a transposed B.
    let reduce = if set.direct && job.m == 1 { REDUCE / 4.0 } else { REDUCE };
    let each = per_vector * set.vectors_for(words) as f32 + reduce * k_blocks;
    let packing = packing_a(set, job) * (1.0 + columns / 256.0);
    (Method::Dots(kernel), rows * columns * each + packing + epilogue_cycles(set, job))
}
