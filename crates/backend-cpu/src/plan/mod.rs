//! Chooses the method, the blocks and the share of each thread. It reads no operand and no
//! address, so the same call always gets the same plan, and with it the same bits.

mod cost;
mod split;
pub mod tiny;

use crossgemm_api::Facts;

pub use split::threads_for;

use crate::caches::Caches;
use crate::job::Job;
use crate::kit::{DotKernel, Kit};
use crate::scratch::SMALL;

/// The innermost loop.
#[derive(Clone, Copy)]
pub enum Method {
    /// Register tiles over panels of B that are this many vectors wide.
    Tiles { vectors: usize, pack_b: bool },
    /// Dot products along k, with B read in place.
    Dots(DotKernel),
    /// Multiples of the rows of B, read in place, added to a few rows of sums.
    Axpys,
}

/// How a job runs. A task is one block of C, and one part of k if that is split.
#[derive(Clone, Copy)]
pub struct Plan {
    pub method: Method,
    pub transposed: bool,
    pub pack_a: bool,
    /// Sums are kept in scratch memory instead of C.
    pub buffered: bool,
    /// The operands are too large to be in L2, so the kernels fetch them ahead.
    pub prefetch: bool,
    /// Or B streams past a single strip of tiles, which prefetch it this many bytes ahead.
    pub stream: usize,
    /// B alone is beyond the caches.
    pub far_b: bool,
    /// The size of a task.
    pub rows: usize,
    pub columns: usize,
    pub span: usize,
    /// Elements of k in one pass over the task's block.
    pub depth: usize,
    /// Rows that are packed, multiplied and finished together.
    pub band: usize,
    pub threads: usize,
    pub seconds: f64,
}

/// Where the parts of a thread's scratch memory lie, in bytes. The block of B comes first.
#[derive(Clone, Copy)]
pub struct Scratch {
    pub b_panel: usize,
    pub a: usize,
    pub a_row: usize,
    pub seeds: usize,
    pub sums: usize,
    pub sums_row: usize,
    pub bytes: usize,
}

/// The most bytes of sums that a task keeps between passes over k.
const MOST_SUMS: usize = 1 << 20;

/// Up to this many rows, copying a B that has consecutive columns costs more than it saves.
#[inline]
fn few_rows(kit: &Kit) -> usize {
    if kit.native { 48 } else { 24 }
}

#[inline]
fn b_fits_l1(kit: &Kit, caches: Caches, job: &Job) -> bool {
    !b_exceeds(kit, job, caches.l1)
}

#[inline]
fn b_exceeds(kit: &Kit, job: &Job, bytes: usize) -> bool {
    job.k.saturating_mul(job.n) > bytes >> kit.size.trailing_zeros()
}

/// Whether the batch's matrices B are too large to expect in a cache. From any cache, the
/// hardware's own prefetching is faster than ours.
#[inline]
fn b_is_far(kit: &Kit, caches: Caches, job: &Job) -> bool {
    let items = if job.steps[1] == 0 { 1 } else { job.batch };
    let bytes = [job.k, job.n, kit.size].into_iter().fold(items, usize::saturating_mul);
    bytes > 8 * caches.l2
}

impl Plan {
    /// Plans a job with no empty side, and transposes it if that is faster.
    pub fn new(kit: &Kit, caches: Caches, job: &mut Job, thread_limit: &dyn Fn() -> usize) -> Self {
        let (mut method, mut cycles) = cost::cheapest(kit, caches, job);
        let mut transposed = false;
        if job.b_panel.is_none() {
            let other = job.transposed();
            let (other_method, other_cycles) = cost::cheapest(kit, caches, &other);
            if other_cycles < cycles {
                (*job, method, cycles, transposed) = (other, other_method, other_cycles, true);
            }
        }
        let mut plan = Self::blocked(kit, caches, job, method);
        plan.transposed = transposed;
        plan.split(kit, job, cycles, thread_limit);
        plan
    }

    /// One thread's plan, with the largest tasks that suit the caches.
    fn blocked(kit: &Kit, caches: Caches, job: &Job, method: Method) -> Self {
        let mut plan = Self {
            method,
            transposed: false,
            pack_a: !kit.native || job.a.column != kit.size as isize,
            buffered: !job.can_sum_in_c(kit.lane),
            prefetch: false,
            far_b: b_is_far(kit, caches, job),
            stream: 0,
            rows: job.m,
            columns: job.n,
            span: job.k,
            depth: job.k,
            band: job.m,
            threads: 1,
            seconds: 0.0,
        };
        match method {
            Method::Dots(kernel) => plan.block_dots(kit, caches, job, kernel),
            Method::Axpys => plan.block_axpys(kit, caches, job),
            Method::Tiles { vectors, pack_b } => {
                plan.block_tiles(kit, caches, job, vectors, pack_b)
            }
        }
        plan.band = plan.band.min(plan.rows);
        plan
    }

    fn block_dots(&mut self, kit: &Kit, caches: Caches, job: &Job, kernel: DotKernel) {
        self.rows = even(job.m, 48, kernel.rows);
        self.depth = even(job.k, dot_words(kit, caches, job) * kit.group, kit.lanes * kit.group);
        self.columns = even(job.n, caches.l1 / 8 / (kit.lane * self.rows.min(8)), kernel.columns);
        // A copy is aligned, and its rows do not share the sets of L1.
        self.pack_a |= job.n >= 64;
        self.buffered = true;
    }

    /// The sums stay in L1, and with A they need only small scratch memory.
    fn block_axpys(&mut self, kit: &Kit, caches: Caches, job: &Job) {
        let lanes = |bytes: usize| bytes / (kit.lane * job.m);
        self.columns = even(job.n, lanes((caches.l1 / 2).min(SMALL / 2)), 64);
        self.depth = even(job.k, lanes(SMALL * 3 / 8), 48);
        self.buffered = true;
    }

    fn block_tiles(&mut self, kit: &Kit, caches: Caches, job: &Job, vectors: usize, pack_b: bool) {
        let panel = vectors * kit.lanes;
        let streams = !pack_b && !b_fits_l1(kit, caches, job) && job.m <= few_rows(kit);
        if streams && job.b_panel.is_none() {
            // B goes by once; from afar, in long runs of a few of its rows at a time.
            // Its scratch memory is kept small.
            let sums = if self.buffered { SMALL * 5 / 8 } else { 4 * caches.l1 };
            self.columns = even(job.n, sums / (kit.lane * job.m), panel);
            let (least, most) = (if job.m > 2 { 32 } else { 8 }, if kit.native { 512 } else { 64 });
            let rows = if self.far_b { caches.l1 / (kit.size * self.columns) } else { most };
            self.depth = even(job.k, rows.clamp(least, most), 8);
        } else {
            // A block of B fills half of L2, and every row of A passes over it.
            let lanes = caches.l2 / 2 / kit.lane;
            // A is gathered again for each block, so if that is slow the blocks are wider.
            let scattered = ![job.a.row, job.a.column].contains(&(kit.size as isize));
            let width = kit.vectors_for(job.n).min(if scattered { 64 } else { 16 }) * kit.lanes;
            let words = (lanes / width).min(1024);
            self.depth = even(job.k, words * kit.group, kit.lanes * kit.group);
            self.columns = even(job.n, lanes / kit.words(self.depth).max(128), panel);
        }
        if self.far_b && streams && vectors > 1 {
            // Memory needs some 8 KiB of requests in flight, over all the runs that are being read.
            let one_run = job.b_panel.is_some() || job.n <= 512 / kit.size;
            self.stream = if one_run {
                8 << 10
            } else if job.m > 2 {
                512
            } else {
                1024
            };
        }
        // What is only a few times L2 is near enough. Short tiles have little time to spare, so
        // they prefetch only what is beyond any cache.
        let times_l2 = job.bytes(kit.size) / caches.l2 as f32;
        let pays = (job.k >= 64 && times_l2 > 4.0) || (job.k >= 24 && times_l2 > 16.0);
        self.prefetch = pays && self.stream == 0;

        // Transposing A or the sums works in squares of whole vectors. Bands of narrow or shallow
        // products are taller, to outweigh their overhead, and more so if they are not copied.
        let row_work = kit.vectors_for(self.columns) * (kit.words(self.depth) + 8);
        self.band = 48
            * match if self.pack_a || self.buffered { row_work } else { row_work / 4 } {
                ..128 => 4,
                128..256 => 2,
                _ => 1,
            };
        if self.buffered && self.depth < job.k {
            self.rows = even(job.m, MOST_SUMS / kit.lane / self.columns, self.band);
        }
    }

    #[inline]
    pub fn scratch(&self, kit: &Kit) -> Scratch {
        let words = kit.words(self.depth);
        // An odd number of cache lines between rows spreads them over the sets of L1.
        let pitch = |lanes: usize| ((lanes * kit.lane).div_ceil(64) | 1) * 64;
        let (b_panel, b_bytes) = match self.method {
            Method::Dots(_) | Method::Axpys => (0, 0),
            Method::Tiles { vectors, pack_b } => {
                let panel = words * vectors * kit.width();
                // A 16-bit B that is read in place still has its last, partial panel copied.
                let panels = if pack_b {
                    self.columns.div_ceil(vectors * kit.lanes)
                } else {
                    kit.widens().into()
                };
                (panel, panel * panels)
            }
        };
        let (a, a_row, sums_row) =
            (b_bytes.next_multiple_of(64), pitch(words), pitch(self.columns));
        let seeds = a + if self.pack_a { self.band * a_row } else { 0 };
        let sums = seeds + (self.band * kit.lane).next_multiple_of(64);
        let sums_rows = if self.depth < self.span { self.rows } else { self.band };
        let bytes = sums + if self.buffered { sums_rows * sums_row } else { 0 };
        Scratch { b_panel, a, a_row, seeds, sums, sums_row, bytes }
    }

    pub fn describe(&self, kit: &Kit, facts: Facts) -> Facts {
        let (method, tile, pack_b) = match self.method {
            Method::Dots(kernel) => ("dots", (kernel.rows, kernel.columns), false),
            Method::Axpys => ("axpys", (self.rows, kit.lanes), false),
            Method::Tiles { vectors, pack_b } => {
                ("tiles", (kit.rows[vectors - 1], vectors * kit.lanes), pack_b)
            }
        };
        facts
            .with("method", method)
            .with("transposed", self.transposed)
            .with("tile_m", tile.0)
            .with("tile_n", tile.1)
            .with("block_m", self.rows)
            .with("block_n", self.columns)
            .with("block_k", self.depth)
            .with("task_k", self.span)
            .with("pack_a", self.pack_a)
            .with("pack_b", pack_b)
            .with("threads", self.threads)
            .with("scratch_per_thread_bytes", self.scratch(kit).bytes)
            .with("estimated_seconds", self.seconds)
    }
}

/// Words along k in one pass of the dot kernels.
#[inline]
fn dot_words(kit: &Kit, caches: Caches, job: &Job) -> usize {
    // A stays in L1 while B goes by, unless it has one row or B too few columns for that to
    // matter.
    let bytes = match (job.m, job.n) {
        (1, 64..) => SMALL / 2,
        (1, _) | (_, ..=12) if kit.native => 2 * caches.l1,
        _ => (caches.l1 / 2).min(SMALL / 2),
    };
    bytes / (kit.lane * job.m.min(8))
}

/// The size of the fewest equal blocks of about `most` or less that cover `length`: a multiple
/// of `unit`, unless one block covers it all.
#[inline]
fn even(length: usize, most: usize, unit: usize) -> usize {
    if length <= most.max(unit) {
        return length;
    }
    let most = most.max(unit) / unit * unit;
    length.div_ceil(length.div_ceil(most)).next_multiple_of(unit)
}
