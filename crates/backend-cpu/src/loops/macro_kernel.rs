//! The macro-kernel: a block of B in panels, and the ways to sweep rows of A over it.

use std::ops::Range;
use std::ptr::null_mut;

use super::prefetch::PrefetchQueue;
use super::{Task, pieces};
use crate::kernel_set::{KernelSet, TileFn, TileKernels};
use crate::kernels::pack::Pack;
use crate::kernels::tile::Tile;
use crate::strided::Strided;

/// Panels of B side by side, all of one width, and the kernels that read them.
#[derive(Clone, Copy)]
struct Panels<'a> {
    kernels: &'a TileKernels,
    count: usize,
    first: *const u8,
    /// Bytes between the rows of a panel, between panels, and between their tiles of C.
    row: isize,
    step: usize,
    c_step: usize,
    last_lanes: usize,
}

/// A block of B: its whole panels, then perhaps a narrower one.
pub struct Block<'a> {
    runs: [Panels<'a>; 2],
    /// Rows of the tallest tile that both have.
    pub mr: usize,
    /// Set until the whole panels are packed.
    unpacked: Option<Unpacked>,
}

/// Whole panels that the first strip of tiles is to pack: its kernel, and where they lie.
#[derive(Clone, Copy)]
struct Unpacked {
    kernel: TileFn,
    first: Strided,
    step: usize,
    /// As in [`Tile`].
    stream: isize,
}

impl<'a> Block<'a> {
    /// Words in panels of `vectors` vectors. Unless `padded`, nothing past `columns` is readable.
    #[inline(always)]
    fn of_words(
        set: &'a KernelSet,
        vectors: usize,
        columns: usize,
        b: Strided,
        step: usize,
        padded: bool,
    ) -> Self {
        let (count, left) = (columns / (vectors * set.lanes), columns % (vectors * set.lanes));
        let (kernels, c_step) = (&set.tiles[vectors - 1], vectors * set.vector_bytes());
        let whole = Panels {
            kernels,
            count,
            first: b.origin,
            row: b.row,
            step,
            c_step,
            last_lanes: set.lanes,
        };
        let mut narrow =
            Panels { count: left.min(1), first: whole.first.wrapping_add(count * step), ..whole };
        if left > 0 {
            let (exact, ..) = set.tiles_for(left, &mut narrow.last_lanes);
            narrow.kernels = if padded && 2 * left > set.lanes {
                &set.tiles[set.vectors_for(left) - 1]
            } else {
                exact
            };
        }
        Self { runs: [whole, narrow], mr: set.mr[vectors - 1], unpacked: None }
    }

    pub fn panels(&self) -> usize {
        self.runs[0].count + self.runs[1].count
    }

    /// Multiplies a strip of the tallest tiles that packs the panels, unless they are packed
    /// already. It leaves `tile` on the next strip, and returns the rows that it took.
    #[inline(always)]
    pub unsafe fn pack_with_strip(&mut self, tile: &mut Tile) -> usize {
        let Some(Unpacked { kernel, first, step, stream }) = self.unpacked.take() else { return 0 };
        let ([whole, narrow], c) = (self.runs, tile.c);
        (tile.b_row, tile.stream) = (first.row, stream);
        // SAFETY: as for `sweep`; the panels are scratch memory, and the task has a whole strip.
        unsafe {
            for index in 0..whole.count {
                tile.b = first.origin.wrapping_add(index * step);
                tile.copy = whole.first.add(index * whole.step).cast_mut();
                kernel(tile);
                tile.c = tile.c.wrapping_add(whole.c_step);
            }
            tile.stream = 0;
            let rest = Self { runs: [Panels { count: 0, ..whole }, narrow], ..*self };
            rest.sweep(tile, self.mr, None);
        }
        tile.c = c.wrapping_offset(tile.c_row.wrapping_mul(self.mr as isize));
        self.mr
    }

    /// As `sweep`, a panel at a time, so that each stays in L1 for all the rows.
    #[inline(always)]
    pub unsafe fn sweep_by_panels(&self, tile: &mut Tile, rows: usize) {
        let (a, compensation, mut c) = (tile.a, tile.compensation, tile.c);
        for panels in &self.runs {
            (tile.b, tile.b_row, tile.last_lanes) = (panels.first, panels.row, panels.last_lanes);
            for _ in 0..panels.count {
                (tile.a, tile.compensation, tile.c) = (a, compensation, c);
                // SAFETY: as for `sweep`.
                unsafe { down(panels.kernels, self.mr, tile, rows) };
                (tile.b, c) = (tile.b.wrapping_add(panels.step), c.wrapping_add(panels.c_step));
            }
        }
    }

    /// Multiplies `rows` rows of A by the block. `tile` holds what all the tiles share.
    #[inline(always)]
    pub unsafe fn sweep(
        &self,
        tile: &mut Tile,
        mut rows: usize,
        mut fetch: Option<&mut PrefetchQueue>,
    ) {
        let shallow = tile.depth <= 32 && tile.stream == 0 && fetch.is_none();
        while rows > 0 {
            let (height, c) = (height(rows, self.mr), tile.c);
            for panels in self.runs.iter().filter(|panels| panels.count > 0) {
                let kernel = panels.kernels.of(height);
                (tile.b, tile.b_row, tile.last_lanes) =
                    (panels.first, panels.row, panels.last_lanes);
                let repeats = shallow && height == self.mr && panels.count > 1;
                if let Some(kernel) = panels.kernels.repeated.filter(|_| repeats) {
                    tile.repeat = (panels.count, panels.step);
                    // SAFETY: as below.
                    unsafe { kernel(tile) };
                    tile.c = tile.c.wrapping_add(panels.count * panels.c_step);
                    continue;
                }
                for _ in 0..panels.count {
                    tile.ahead = fetch.as_mut().map_or(null_mut(), |fetch| fetch.current());
                    // SAFETY: the module's contract; the tile lies within the caller's rows and
                    // the block's columns.
                    unsafe { kernel(tile) };
                    (tile.b, tile.c) =
                        (tile.b.wrapping_add(panels.step), tile.c.wrapping_add(panels.c_step));
                }
            }
            tile.c = c;
            tile.descend(height);
            rows -= height;
        }
    }
}

/// Runs the tiles of one panel, from `tile` down over `rows` rows.
#[inline(always)]
pub unsafe fn down(kernels: &TileKernels, mr: usize, tile: &mut Tile, mut rows: usize) {
    while rows > 0 {
        let height = height(rows, mr);
        // SAFETY: the module's contract; the tile lies within the caller's rows and columns.
        unsafe { kernels.of(height)(tile) };
        tile.descend(height);
        rows -= height;
    }
}

/// The rows of the next tile, with `left` rows to go.
#[inline(always)]
fn height(left: usize, mr: usize) -> usize {
    if left <= mr {
        left
    } else if left < 2 * mr {
        // A last tile of few rows would have too few accumulators to keep the units busy.
        left.div_ceil(2)
    } else {
        mr
    }
}

/// The task's columns of B over one k block, packed if they need to be.
#[inline]
pub unsafe fn block_of_b<'a>(
    task: &Task<'a>,
    k_block: &Range<usize>,
    vectors: usize,
    pack_b: bool,
) -> Block<'a> {
    let Task { set, job, layout, memory, .. } = *task;
    let (columns, panel) = (task.columns.len(), vectors * set.lanes);
    let (source, step) = match job.b_panel {
        Some(step) => {
            let panels = job.b.shifted((task.columns.start / panel * step) as isize);
            (panels.starting_at(set.words(k_block.start), 0), step)
        }
        None => (job.b.starting_at(k_block.start, task.columns.start), panel * set.b_size),
    };
    let (to_row, to_panel) = (vectors * set.vector_bytes(), layout.b_panel);
    // From one panel of B on, into one panel of the scratch memory on.
    let pack = |from: usize, lines: usize, to: usize| {
        let from = source.shifted((from * step) as isize).transposed();
        let (to, depth, compensation) =
            (memory.wrapping_add(to * to_panel), k_block.len(), null_mut());
        // SAFETY: the module's contract; the scratch memory has room for the panels.
        unsafe { (set.pack_b)(&Pack { from, lines, depth, to, to_row, to_panel, compensation }) }
    };
    let packed = Strided::rows(memory, to_row, set.acc_size);
    let strip = task.plan.mc.min(task.rows.len()) >= set.mr[vectors - 1];
    let packing =
        set.packing[vectors - 1].filter(|_| strip && source.column == set.b_size as isize);
    if let (true, Some(kernel)) = (pack_b, packing) {
        let (count, left) = (columns / panel, columns % panel);
        if left > 0 {
            pack(count, left, count);
        }
        // From afar, each tile fetches the next one's panel.
        let stream = if task.plan.b_in_dram { step.max(256) as isize } else { 0 };
        let unpacked = Some(Unpacked { kernel, first: source, step, stream });
        Block { unpacked, ..Block::of_words(set, vectors, columns, packed, to_panel, true) }
    } else if pack_b {
        if job.b_panel.is_some() {
            for (index, lines) in pieces(&(0..columns), panel).enumerate() {
                pack(index, lines.len(), index);
            }
        } else {
            pack(0, columns, 0);
        }
        Block::of_words(set, vectors, columns, packed, to_panel, true)
    } else if set.widens() {
        let (count, left) = (columns / panel, columns % panel);
        if left > 0 {
            pack(count, left, 0);
        }
        let mut block = Block::of_words(set, vectors, left, packed, to_panel, true);
        block.runs[0] = Panels {
            kernels: &set.widening,
            count,
            first: source.origin,
            row: source.row,
            step,
            ..block.runs[0]
        };
        block
    } else {
        Block::of_words(set, vectors, columns, source, step, job.b_panel.is_some())
    }
}
