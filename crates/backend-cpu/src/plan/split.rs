//! Cutting a job into tasks for several threads: over the batch, n, m or k.

use super::{Method, Plan};
use crate::job::Job;
use crate::kernel_set::KernelSet;

/// The least work, in cycles, that pays for one more thread.
const CYCLES_PER_THREAD: f32 = 16_000.0;
/// A core's clock, and the bytes that it reads from memory in a cycle.
const HERTZ: f64 = 3e9;
const BYTES_PER_CYCLE: f32 = 8.0;
const CACHED_BYTES_PER_CYCLE: f32 = 3.0 * BYTES_PER_CYCLE;
/// Past this many threads, memory gets no faster.
const THREADS_TO_FILL_MEMORY: usize = 8;
/// The most bytes of partial accumulators, for each thread, when k is split.
const MAX_PARTIAL_BYTES: usize = 256 << 10;

/// A thread's share of more cycles than this is cut into several tasks, where that is cheap.
const LONG_SHARE: f32 = 300_000.0;

/// The threads that work of so many cycles is worth.
#[inline]
pub fn threads_for(cycles: f32, thread_limit: &dyn Fn() -> usize) -> usize {
    let worthwhile = (cycles / CYCLES_PER_THREAD) as usize;
    if worthwhile > 1 { worthwhile.min(thread_limit()) } else { 1 }
}

/// The threads that reading so many bytes from a cache is worth.
#[inline]
pub fn threads_for_cached(bytes: f32, thread_limit: &dyn Fn() -> usize) -> usize {
    threads_for(bytes / CACHED_BYTES_PER_CYCLE, thread_limit)
}

/// The time of work that takes one thread so many cycles, and reads so many bytes.
#[inline]
pub fn seconds_for(cycles: f32, bytes: f32, threads: usize) -> f64 {
    let reading = bytes / BYTES_PER_CYCLE / threads.min(THREADS_TO_FILL_MEMORY) as f32;
    f64::from((cycles / threads as f32).max(reading) + 200.0) / HERTZ
}

impl Plan {
    /// Sets the threads and the estimate, and shrinks the tasks to share them evenly. One product
    /// of the batch takes `cycles`.
    #[inline]
    pub fn split(
        &mut self,
        set: &KernelSet,
        job: &Job,
        cycles: f32,
        thread_limit: &dyn Fn() -> usize,
    ) {
        let (computing, bytes) = (job.batch as f32 * cycles, job.bytes(set));
        // What is read by a product small enough for this to matter is likely in a cache.
        self.threads = threads_for(computing.max(bytes / CACHED_BYTES_PER_CYCLE), thread_limit);
        if self.threads > 1 {
            self.share(set, job);
            if computing > LONG_SHARE * self.threads as f32 {
                self.refine(set, job);
            }
        }
        self.seconds = seconds_for(computing, bytes, self.threads);
    }

    fn share(&mut self, set: &KernelSet, job: &Job) {
        // Each task reads its own part of B, which costs as much as some more rows would, and
        // likewise for A.
        let (row_unit, column_unit, extra_rows) = match self.method {
            Method::Tiles { vectors, pack_b } => {
                (4, vectors * set.lanes, if pack_b { 12.0 } else { 4.0 })
            }
            Method::Dots(kernel) => (kernel.rows, kernel.columns, 4.0),
            Method::Axpys(_) => (job.m, 64, 4.0),
        };
        let extra_columns = match self.method {
            // Memory is slow to start each run.
            Method::Axpys(_) => 128.0,
            _ if self.pack_a => 12.0,
            _ => 6.0,
        };
        let threads = self.threads;
        let time = |rows: usize, columns: usize, k_splits: usize| {
            let (down, across) = (job.m.div_ceil(rows), job.n.div_ceil(columns));
            let tasks = [down, across, k_splits].into_iter().fold(job.batch, usize::saturating_mul);
            let area = |rows: f32, columns: f32| (rows + extra_rows) * (columns + extra_columns);
            let largest = area(rows as f32, columns as f32);
            let mean = area(job.m as f32 / down as f32, job.n as f32 / across as f32);
            // Over several rounds, the smaller blocks on the edges even out the larger.
            let area = match tasks.div_ceil(threads) {
                1 => largest,
                rounds => (rounds as f32 - 0.5) * mean + 0.5 * largest,
            };
            // Adding up partial accumulators is left to one thread.
            let adding = if k_splits > 1 { 16 * k_splits * job.batch * job.m * job.n } else { 0 };
            area * job.k.div_ceil(k_splits) as f32 + adding as f32
        };
        let cut = |length: usize, k_splits: usize, unit: usize| {
            length.div_ceil(k_splits).next_multiple_of(unit)
        };

        let (least_down, least_across) = (job.m.div_ceil(self.task_m), job.n.div_ceil(self.nc));
        let mut best = (time(self.task_m, self.nc, 1), self.task_m, self.nc);
        for down in least_down..least_down + threads.min(job.m) {
            let rows = cut(job.m, down, row_unit).min(self.task_m);
            // The fewest blocks across that fill the last round of tasks.
            let stacked = down.saturating_mul(job.batch);
            let rounds = stacked.saturating_mul(least_across).div_ceil(threads);
            let across = (rounds.saturating_mul(threads) / stacked).max(least_across);
            let columns = cut(job.n, across, column_unit).min(self.nc);
            let time = time(rows, columns, 1);
            if time < best.0 {
                best = (time, rows, columns);
            }
        }

        let partials =
            [job.m, job.n, set.acc_size].into_iter().fold(job.batch, usize::saturating_mul);
        let k_splits = (threads
            / least_down.saturating_mul(least_across).saturating_mul(job.batch))
        .min(job.k / 256);
        if k_splits > 1
            && job.up.is_none()
            && !job.batch_invariant
            && partials <= MAX_PARTIAL_BYTES
            && time(self.task_m, self.nc, k_splits) < best.0 * if job.symmetric { 1.2 } else { 1.0 }
        {
            self.task_k = cut(job.k, k_splits, job.k_unit(set));
            self.kc = super::block_size(self.task_k, self.kc, job.k_unit(set));
        } else if job.symmetric {
            // Twice as many blocks of a triangle as threads can be paired, long with short.
            let blocks = (2 * threads).div_ceil(job.batch);
            self.nc = cut(job.n, blocks, column_unit).max(2 * column_unit).min(self.nc);
            let down = blocks.div_ceil(job.n.div_ceil(self.nc));
            self.task_m = cut(job.m, down, self.mc).min(self.task_m);
        } else {
            (_, self.task_m, self.nc) = best;
            self.mc = self.mc.min(self.task_m);
        }
        self.threads = threads.min(self.tasks(job));
    }

    /// Halves large tasks until each thread has a few. Cores seldom run equally fast, and the
    /// faster ones then take more.
    fn refine(&mut self, set: &KernelSet, job: &Job) {
        let Method::Tiles { vectors, pack_b: true } = self.method else { return };
        let panel = vectors * set.lanes;
        // An interleaved copy of A must serve many columns, and its wide block of B many rows.
        let (columns, rows) = if self.interleaves { (256, 768) } else { (3 * panel, 8 * self.mc) };
        while self.tasks(job) < 4 * self.threads {
            if !self.pack_a && self.nc > columns {
                self.nc = self.nc.div_ceil(2).next_multiple_of(panel);
            } else if self.task_m >= rows {
                self.task_m = self.task_m.div_ceil(2).next_multiple_of(set.mr[vectors - 1]);
            } else {
                break;
            }
        }
    }

    fn tasks(&self, job: &Job) -> usize {
        self.counts(job).into_iter().fold(job.batch, usize::saturating_mul)
    }

    /// How many tasks there are along m, n and k.
    #[inline]
    pub fn counts(&self, job: &Job) -> [usize; 3] {
        let count =
            |length: usize, size: usize| if size >= length { 1 } else { length.div_ceil(size) };
        [count(job.m, self.task_m), count(job.n, self.nc), count(job.k, self.task_k)]
    }
}
