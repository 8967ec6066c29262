//! Chooses the method, the blocks and the share of each thread. It reads no operand, and of their
//! addresses knows only whether B is A's, so the same call always gets the same plan and bits.

mod cost;
pub mod gemv;
mod split;
pub mod tiny;

use crossgemm_api::Facts;

pub use split::{seconds_for, threads_for, threads_for_cached};

use crate::caches::Caches;
use crate::job::Job;
use crate::kernel_set::{DotFn, DotKernel, KernelSet};
use crate::kernels::scaled::SCALE_BLOCK;
use crate::scratch::SMALL;

/// The innermost loop.
#[derive(Clone, Copy)]
pub enum Method {
    /// Register tiles over panels of B that are this many vectors wide.
    Tiles { vectors: usize, pack_b: bool },
    /// Dot products along k, with B read in place.
    Dots(DotKernel),
    /// Multiples of the rows of B, read in place, added to a few rows of accumulators.
    Axpys(DotFn),
}

/// How a job runs. A task is one block of C, and one range of k under split-K.
#[derive(Clone, Copy)]
pub struct Plan {
    pub method: Method,
    pub transposed: bool,
    pub pack_a: bool,
    /// Tiles go down a panel of B at a time, on an interleaved copy of A that stays in L2. The block of
    /// B can then be far wider, since it need only be in L3.
    pub interleaves: bool,
    /// Accumulators are kept in scratch memory instead of C.
    pub buffered: bool,
    /// And so are those of a gated job's second half, for the whole task.
    pub gated: bool,
    /// Its halves alternate in B, so a task computes both at once, in twice its columns.
    pub alternates: bool,
    /// Each k block's sums have a buffer of their own, and are scaled on their way to the accumulators.
    pub scales_by_block: bool,
    /// The operands are too large to be in L2, so the kernels fetch them ahead.
    pub prefetch: bool,
    /// Or B streams past a single strip of tiles, which prefetch it this many bytes ahead.
    pub stream: usize,
    /// B alone is beyond the caches.
    pub b_in_dram: bool,
    /// A task is `task_m` × `nc` × `task_k`, and is walked in steps of `mc` and `kc`.
    pub task_m: usize,
    pub task_k: usize,
    pub mc: usize,
    pub nc: usize,
    pub kc: usize,
    pub threads: usize,
    pub seconds: f64,
}

/// Where the parts of a thread's scratch memory lie, in bytes. The block of B comes first.
#[derive(Clone, Copy)]
pub struct Scratch {
    pub b_panel: usize,
    pub a: usize,
    pub a_row: usize,
    pub interleaved: usize,
    pub compensation: usize,
    pub acc: usize,
    pub acc_row: usize,
    pub up: usize,
    pub sums: usize,
    pub bytes: usize,
}

/// The most bytes of accumulators that a task keeps from one k block to the next.
const MAX_ACC_BYTES: usize = 1 << 20;

/// Each k block is summed from zero, so a batch-invariant job takes its kc from k alone. This is
/// what large jobs get anyway on most CPUs, and more than any job that goes without a plan has.
const INVARIANT_KC: usize = 512;

/// Up to this many rows, copying a B that has consecutive columns costs more than it saves.
#[inline]
fn few_rows(set: &KernelSet) -> usize {
    if set.direct { 48 } else { 24 }
}

/// Whether a job of bf16 has enough work for each element to pay for packing both operands in pairs.
/// Those add in an order of their own, so a batch-invariant job cannot have them for only some m.
#[inline]
pub fn suits_bf16_dots(job: &Job) -> bool {
    job.m.min(job.n).min(job.k) >= 64 && !tiny::is_tiny(job.m, job.n, job.k) && !job.batch_invariant
}

/// Whether A is so far beyond L2, and is read so often, that an interleaved copy of it pays.
#[inline]
fn is_large(set: &KernelSet, caches: Caches, job: &Job) -> bool {
    let bytes = [job.m, job.k].into_iter().fold(set.a_size, usize::saturating_mul);
    // Narrower tiles read it more often.
    bytes > set.nr_vectors * caches.l2
        && job.m.min(job.n).min(job.k.saturating_mul(2)) >= (caches.l2 / 2048).max(64)
        && !job.symmetric
}

#[inline]
fn b_fits_l1(set: &KernelSet, caches: Caches, job: &Job) -> bool {
    !b_exceeds(set, job, caches.l1)
}

#[inline]
fn b_exceeds(set: &KernelSet, job: &Job, bytes: usize) -> bool {
    job.k.saturating_mul(job.n) > bytes >> set.b_size.trailing_zeros()
}

/// Whether the batch's matrices B are too large to expect in a cache. From any cache, the
/// hardware's own prefetching is faster than ours.
#[inline]
fn b_in_dram(set: &KernelSet, caches: Caches, job: &Job) -> bool {
    let items = if job.steps[1] == [0; 2] { 1 } else { job.batch };
    // What lies between the elements is read with them.
    let step = match job.b_panel {
        Some(_) => set.b_size,
        None => job.b.row.unsigned_abs().min(job.b.column.unsigned_abs()).clamp(set.b_size, 64),
    };
    let bytes = [job.halves(), job.k, job.n, step].into_iter().fold(items, usize::saturating_mul);
    bytes > 8 * caches.l2
}

impl Plan {
    /// Plans a job with no empty side, and transposes it if that is faster.
    pub fn new(
        set: &KernelSet,
        caches: Caches,
        job: &mut Job,
        thread_limit: &dyn Fn() -> usize,
    ) -> Self {
        // Mirroring takes about a cycle for each element, and a small triangle is most of its square.
        job.symmetric &= job.n >= 4 * set.lanes.max(8) && job.k >= 4 * set.lanes * set.k_group;
        let (mut method, mut cycles) = cost::cheapest(set, caches, job);
        let mut transposed = false;
        if job.can_transpose() {
            let other = job.transposed();
            let (other_method, other_cycles) = cost::cheapest(set, caches, &other);
            if other_cycles < cycles {
                (*job, method, cycles, transposed) = (other, other_method, other_cycles, true);
            }
        }
        job.symmetric &= matches!(method, Method::Tiles { .. });
        let mut plan = Self::blocked(set, caches, job, method);
        plan.transposed = transposed;
        plan.split(set, job, cycles * job.halves() as f32, thread_limit);
        plan
    }

    /// One thread's plan, with the largest tasks that suit the caches.
    fn blocked(set: &KernelSet, caches: Caches, job: &Job, method: Method) -> Self {
        let mut plan = Self {
            method,
            transposed: false,
            pack_a: !set.direct || job.a.column != set.a_size as isize,
            interleaves: false,
            buffered: !job.can_accumulate_in_c(set),
            gated: job.up.is_some(),
            alternates: job.alternates,
            scales_by_block: job.scales_by_block(),
            prefetch: false,
            b_in_dram: b_in_dram(set, caches, job),
            stream: 0,
            task_m: job.m,
            nc: job.n,
            task_k: job.k,
            kc: job.k,
            mc: job.m,
            threads: 1,
            seconds: 0.0,
        };
        match method {
            Method::Dots(kernel) => plan.block_dots(set, caches, job, kernel),
            Method::Axpys(_) => plan.block_axpys(set, caches, job),
            Method::Tiles { vectors, pack_b } => {
                plan.block_tiles(set, caches, job, vectors, pack_b)
            }
        }
        plan.mc = plan.mc.min(plan.task_m);
        plan
    }

    fn block_dots(&mut self, set: &KernelSet, caches: Caches, job: &Job, kernel: DotKernel) {
        self.task_m = block_size(job.m, 48, kernel.rows);
        self.kc = block_size(job.k, dot_words(set, caches, job) * set.k_group, job.k_unit(set));
        self.nc =
            block_size(job.n, caches.l1 / 8 / (set.acc_size * self.task_m.min(8)), kernel.columns);
        // A copy is aligned, and its rows do not share the sets of L1.
        self.pack_a |= job.n >= 64;
        self.buffered = true;
    }

    /// The accumulators stay in L1, and with A they need only small scratch memory.
    fn block_axpys(&mut self, set: &KernelSet, caches: Caches, job: &Job) {
        let lanes = |bytes: usize| bytes / (set.acc_size * job.m);
        self.nc = block_size(job.n, lanes((caches.l1 / 2).min(SMALL / 2)), 64);
        // It takes many short rows to make a long run of memory.
        let is_short = job.m == 1 && !self.pack_a && gemv::short_axpys(set, job.n, job.k).is_some();
        self.kc = block_size(job.k, if is_short { 1 << 16 } else { lanes(SMALL * 3 / 8) }, 48);
        self.buffered = true;
    }

    fn block_tiles(
        &mut self,
        set: &KernelSet,
        caches: Caches,
        job: &Job,
        vectors: usize,
        pack_b: bool,
    ) {
        let panel = vectors * set.lanes;
        let fixed_kc = match self.scales_by_block {
            true => Some(SCALE_BLOCK),
            false => job.batch_invariant.then(|| block_size(job.k, INVARIANT_KC, 16)),
        };
        let streams = !pack_b && !b_fits_l1(set, caches, job) && job.m <= few_rows(set);
        if streams && job.b_panel.is_none() {
            // B goes by once; from afar, in long runs of a few of its rows at a time.
            // Its scratch memory is kept small.
            let acc = if self.buffered { SMALL * 5 / 8 } else { 4 * caches.l1 };
            self.nc = block_size(job.n, acc / (set.acc_size * job.m), panel);
            let (least, most) = (if job.m > 2 { 32 } else { 8 }, if set.direct { 512 } else { 64 });
            let rows = if self.b_in_dram { caches.l1 / (set.b_size * self.nc) } else { most };
            self.kc = fixed_kc.unwrap_or_else(|| block_size(job.k, rows.clamp(least, most), 8));
        } else if set.interleaving.is_some()
            && (pack_b || job.b_panel.is_some())
            && vectors == set.nr_vectors
            && is_large(set, caches, job)
        {
            self.interleaves = true;
            let words = (2048 / set.acc_size).min(caches.l1 / 64);
            self.kc =
                fixed_kc.unwrap_or_else(|| block_size(job.k, words * set.k_group, job.k_unit(set)));
            let bytes = caches.l3 / if self.buffered { 4 } else { 2 };
            let most = (bytes / set.acc_size / set.words(self.kc)).min(1024);
            self.nc = block_size(job.n, most >> u8::from(self.alternates), panel);
        } else {
            // A block of B fills half of L2, and every row of A passes over it.
            let lanes = caches.l2 / 2 / set.acc_size;
            // A is gathered again for each block, so if that is slow the blocks are wider. If it is
            // only transposed, that pays where one block then covers B, or where A is B.
            let scattered = ![job.a.row, job.a.column].contains(&(set.a_size as isize));
            let (all, is_transposed) =
                (set.vectors_for(job.n), job.a.column != set.a_size as isize);
            let is_wide = scattered || (is_transposed && (all <= 64 || job.symmetric));
            let width = all.min(if is_wide { 64 } else { 16 }) * set.lanes;
            let words = (lanes / width).min(1024);
            self.kc = fixed_kc
                .unwrap_or_else(|| block_size(job.k, words * set.k_group, set.lanes * set.k_group));
            // Sums that are scaled after each block are read back at once, so they are kept few.
            let most = if self.scales_by_block { 256 } else { lanes / set.words(self.kc).max(128) };
            self.nc = block_size(job.n, most >> u8::from(self.alternates), panel);
        }
        if self.b_in_dram && streams && vectors > 1 {
            // Memory needs some 8 KiB of requests in flight, over all the runs that are being read.
            let one_run = job.b_panel.is_some() || job.n <= 512 / set.b_size;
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
        let times_l2 = job.bytes(set) / caches.l2 as f32;
        let pays = (job.k >= 64 && times_l2 > 4.0) || (job.k >= 24 && times_l2 > 16.0);
        self.prefetch = pays && self.stream == 0;

        // 48 rows are whole tiles of 6 or 8, and whole squares for transposing. Narrow or shallow
        // products take more, to outweigh a block's overhead, and more still if nothing is copied.
        let row_work = set.vectors_for(self.nc) * (set.words(self.kc) + 8);
        self.mc = 48
            * match if self.pack_a || self.buffered { row_work } else { row_work / 4 } {
                ..128 => 4,
                128..256 => 2,
                _ => 1,
            };
        if self.buffered && (self.kc < job.k || self.gated) {
            let row = (self.widest(set) * set.acc_size).next_multiple_of(64);
            self.task_m = block_size(job.m, MAX_ACC_BYTES / row, self.mc);
        }
    }

    /// The most columns in a task. In packed weights, a gated job's second half may start inside a
    /// panel.
    #[inline]
    fn widest(&self, set: &KernelSet) -> usize {
        match self.alternates {
            true => 2 * self.nc,
            false => self.nc + if self.gated { set.nr() } else { 0 },
        }
    }

    #[inline]
    pub fn scratch(&self, set: &KernelSet) -> Scratch {
        let (words, nc) = (set.words(self.kc), self.widest(set));
        // An odd number of cache lines between rows spreads them over the sets of L1.
        let pitch = |lanes: usize| ((lanes * set.acc_size).div_ceil(64) | 1) * 64;
        let (b_panel, b_bytes) = match self.method {
            Method::Dots(_) | Method::Axpys(_) => (0, 0),
            Method::Tiles { vectors, pack_b } => {
                let panel = words * vectors * set.vector_bytes();
                // A B of narrower floats that is read in place still has its last, partial panel copied.
                let panels =
                    if pack_b { nc.div_ceil(vectors * set.lanes) } else { set.widens().into() };
                (panel, panel * panels)
            }
        };
        let (a, a_row, acc_row) = (b_bytes.next_multiple_of(64), pitch(words), pitch(nc));
        let interleaved = a + if self.pack_a { self.mc * a_row } else { 0 };
        let compensation = interleaved + if self.interleaves { self.mc * a_row } else { 0 };
        let acc = compensation + (self.mc * set.acc_size).next_multiple_of(64);
        let acc_rows = if self.kc < self.task_k { self.task_m } else { self.mc };
        let up = acc + if self.buffered { acc_rows * acc_row } else { 0 };
        let sums = up + if self.gated { self.task_m * acc_row } else { 0 };
        let bytes = sums + if self.scales_by_block { self.mc * acc_row } else { 0 };
        Scratch { b_panel, a, a_row, interleaved, compensation, acc, acc_row, up, sums, bytes }
    }

    pub fn describe(&self, set: &KernelSet, facts: Facts) -> Facts {
        let (method, tile, pack_b) = match self.method {
            Method::Dots(kernel) => ("dots", (kernel.rows, kernel.columns), false),
            Method::Axpys(_) => ("axpys", (self.task_m, set.lanes), false),
            Method::Tiles { vectors, pack_b } => {
                ("tiles", (set.mr[vectors - 1], vectors * set.lanes), pack_b)
            }
        };
        facts
            .with("method", if set.flushing.is_some() { "tiles of bf16 pairs" } else { method })
            .with("transposed", self.transposed)
            .with("tile_m", tile.0)
            .with("tile_n", tile.1)
            .with("block_m", self.task_m)
            .with("block_n", self.nc)
            .with("block_k", self.kc)
            .with("task_k", self.task_k)
            .with("pack_a", self.pack_a)
            .with("pack_b", pack_b)
            .with("threads", self.threads)
            .with("scratch_per_thread_bytes", self.scratch(set).bytes)
            .with("estimated_seconds", self.seconds)
    }
}

/// kc of the dot kernels, in words.
#[inline]
fn dot_words(set: &KernelSet, caches: Caches, job: &Job) -> usize {
    // A stays in L1 while B goes by, unless it has one row or B too few columns for that to
    // matter.
    let bytes = match (job.m, job.n) {
        (1, 64..) => SMALL / 2,
        (1, _) | (_, ..=12) if set.direct => 2 * caches.l1,
        _ => (caches.l1 / 2).min(SMALL / 2),
    };
    bytes / (set.acc_size * job.m.min(8))
}

/// The size of the fewest equal blocks of about `most` or less that cover `length`: a multiple
/// of `unit`, unless one block covers it all.
#[inline]
fn block_size(length: usize, most: usize, unit: usize) -> usize {
    if length <= most.max(unit) {
        return length;
    }
    let most = most.max(unit) / unit * unit;
    length.div_ceil(length.div_ceil(most)).next_multiple_of(unit)
}
