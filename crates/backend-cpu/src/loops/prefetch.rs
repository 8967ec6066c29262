//! What the tile kernels prefetch while they multiply: the next mc rows of A and C, and late in
//! a k block the next block of B. That hides memory, and the page walks of wide matrices, behind
//! arithmetic.

use crate::kernels::tile::Prefetch;
use crate::strided::Strided;

/// Words of k between bursts of prefetches.
const PAUSE: usize = 16;
/// At a quicker pace, prefetching costs more than it hides.
const LEAST_CYCLES_PER_LINE: usize = 16;

/// Runs of consecutive bytes that cover a block.
#[derive(Clone, Copy)]
pub struct Runs {
    first: *const u8,
    stride: isize,
    /// Cache lines in each.
    lines: usize,
    count: usize,
}

impl Runs {
    pub const NONE: Self = Self { first: std::ptr::null(), stride: 0, lines: 0, count: 0 };

    /// `count` runs of `bytes` bytes.
    #[inline]
    pub fn new(first: *const u8, stride: isize, bytes: usize, count: usize) -> Self {
        let joined = (0..=bytes as isize).contains(&stride) && count > 0;
        let (bytes, count) =
            if joined { (bytes + (count - 1) * stride as usize, 1) } else { (bytes, count) };
        let skew = if stride % 64 == 0 { first.addr() % 64 } else { 63 };
        Self { first, stride, lines: (skew + bytes).div_ceil(64), count }
    }

    /// The first `rows` by `columns` elements of a matrix, along its denser axis.
    #[inline]
    pub fn of(matrix: Strided, size: usize, rows: usize, columns: usize) -> Self {
        let along_rows = matrix.column.unsigned_abs() <= matrix.row.unsigned_abs();
        let (matrix, rows, columns) =
            if along_rows { (matrix, rows, columns) } else { (matrix.transposed(), columns, rows) };
        if !(size as isize..=32).contains(&matrix.column) {
            return Self::NONE;
        }
        Self::new(matrix.origin, matrix.row, columns * matrix.column as usize, rows)
    }

    #[inline]
    pub fn total_lines(&self) -> usize {
        self.lines * self.count
    }

    /// Splits off one of `parts` equal parts.
    #[inline]
    pub fn take(&mut self, parts: usize) -> Self {
        let mut taken = *self;
        if self.count == 1 {
            taken.lines = self.lines.div_ceil(parts);
            (self.first, self.lines) =
                (self.first.wrapping_add(64 * taken.lines), self.lines - taken.lines);
        } else {
            taken.count = self.count.div_ceil(parts);
            self.first = self.first.wrapping_offset(self.stride.wrapping_mul(taken.count as isize));
            self.count -= taken.count;
        }
        taken
    }
}

/// Several blocks, prefetched one after the other at an even pace.
pub struct PrefetchQueue {
    ahead: Prefetch,
    queue: [Runs; 4],
    next: usize,
}

impl PrefetchQueue {
    /// Spreads the blocks over a little less than `words` words of multiplying, which take
    /// `cycles`. A block that would need too quick a pace is left to the hardware.
    #[inline]
    pub fn new(mut queue: [Runs; 4], words: usize, cycles: usize) -> Self {
        let mut lines = 0;
        for runs in &mut queue {
            // Rows of a page or more are what the hardware does best on.
            let least =
                LEAST_CYCLES_PER_LINE * if runs.count > 1 && runs.lines >= 64 { 2 } else { 1 };
            if (lines + runs.total_lines()) * least > cycles {
                *runs = Runs::NONE;
            }
            lines += runs.total_lines();
        }
        let burst = (lines * (PAUSE + PAUSE / 8)).div_ceil(words);
        Self { ahead: Prefetch { burst, pause: PAUSE, ..Prefetch::NOTHING }, queue, next: 0 }
    }

    /// What the next tile is to prefetch.
    #[inline(always)]
    pub fn current(&mut self) -> *mut Prefetch {
        while self.ahead.runs == 0 && self.next < self.queue.len() {
            let Runs { first, stride, lines, count } = self.queue[self.next];
            let (gap, runs) =
                (stride.wrapping_sub(64 * lines as isize), if lines > 0 { count } else { 0 });
            self.ahead = Prefetch { line: first, left: lines, run: lines, gap, runs, ..self.ahead };
            self.next += 1;
        }
        &raw mut self.ahead
    }
}
