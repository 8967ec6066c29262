//! The macro-kernel: a block of B in panels, and the ways to sweep rows of A over it.

use std::ops::Range;
use std::ptr::null_mut;

use super::prefetch::PrefetchQueue;
use super::{Task, pieces, symmetric};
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
    columns: usize,
    last_lanes: usize,
}

/// A block of B: its whole panels, then perhaps a narrower one.
pub struct Block<'a> {
    set: &'a KernelSet,
    runs: [Panels<'a>; 2],
    /// Rows of the tallest tile that both have.
    pub mr: usize,
    /// In a symmetric job, by how much the next row to sweep exceeds the block's first column.
    pub below_diagonal: Option<isize>,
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
            columns: vectors * set.lanes,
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
        Self {
            set,
            runs: [whole, narrow],
            mr: set.mr[vectors - 1],
            below_diagonal: None,
            unpacked: None,
        }
    }

    /// The task's columns as they are packed in its scratch memory, for the tiles of `set`.
    #[inline(always)]
    pub fn packed(task: &Task, set: &'a KernelSet, vectors: usize) -> Self {
        let words = Strided::rows(task.memory, vectors * set.vector_bytes(), set.acc_size);
        Self::of_words(set, vectors, task.columns.len(), words, task.layout.b_panel, true)
    }

    pub fn panels(&self) -> usize {
        self.runs[0].count + self.runs[1].count
    }

    /// The columns that lie left of the triangle, so many rows down.
    #[inline(always)]
    fn outside(&self, down: usize) -> usize {
        let Some(first) = self.below_diagonal else { return 0 };
        let (left, step) = ((first + down as isize).max(0) as usize, symmetric::STEP);
        // Unless panels start on the triangle's steps, a row's step may start before the block's do.
        match self.runs[0].columns.is_multiple_of(step) {
            true => left / step * step,
            false => left.saturating_sub(step),
        }
    }

    /// Computes what a strip of `height` rows, so many rows down, has of the panel that the diagonal
    /// cuts. Returns the whole panels that the strip has then no more need of.
    #[inline(always)]
    unsafe fn sweep_diagonal(&self, tile: &Tile, down: usize, height: usize) -> usize {
        let (outside, whole, set) = (self.outside(down), self.runs[0], self.set);
        if outside == 0 {
            return 0;
        }
        let (panel, unwanted) = (outside / whole.columns, outside % whole.columns / set.lanes);
        if panel >= whole.count || unwanted == 0 || set.widens() {
            return panel.min(whole.count);
        }
        let (vectors, bytes) =
            (whole.columns / set.lanes - unwanted, unwanted * set.vector_bytes());
        let (b, c) = (
            whole.first.wrapping_add(panel * whole.step + bytes),
            tile.c.wrapping_add(panel * whole.c_step + bytes),
        );
        let mut part =
            Tile { b, b_row: whole.row, c, last_lanes: set.lanes, ahead: null_mut(), ..*tile };
        // SAFETY: as for `sweep`. Narrower tiles are no shorter, and the panel holds words.
        unsafe { set.tiles[vectors - 1].of(height)(&mut part) };
        panel + 1
    }

    /// Its narrower panel alone.
    #[inline(always)]
    fn narrow(&self) -> Self {
        let [whole, narrow] = self.runs;
        Self { runs: [Panels { count: 0, ..whole }, narrow], below_diagonal: None, ..*self }
    }

    /// Multiplies a strip of the tallest tiles that packs the panels, unless they are packed
    /// already. It leaves `tile` on the next strip, and returns the rows that it took.
    #[inline(always)]
    pub unsafe fn pack_with_strip(&mut self, tile: &mut Tile) -> usize {
        let Some(Unpacked { kernel, first, step, stream }) = self.unpacked.take() else { return 0 };
        let (whole, c) = (self.runs[0], tile.c);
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
            self.narrow().sweep(tile, self.mr, None);
        }
        self.below_diagonal = self.below_diagonal.map(|first| first + self.mr as isize);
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

    /// As `sweep_by_panels`. Each strip's first tile interleaves its A in `copy`, for the others.
    pub unsafe fn sweep_interleaving(
        &self,
        copy: *mut u8,
        tile: &mut Tile,
        rows: usize,
        fetch: &mut PrefetchQueue,
    ) {
        let [interleaving, interleaved] = self.set.interleaving.expect("the plan has asked");
        let (whole, mr, first) = (self.runs[0], self.mr, Tile { ..*tile });
        let (tall, word) = (rows / mr * mr, whole.c_step / whole.columns);
        let c_at = |row: usize, panel: usize| {
            first.c.wrapping_offset(row as isize * first.c_row).wrapping_add(panel * whole.c_step)
        };
        tile.b_row = whole.row;
        // SAFETY: as for `sweep`; `copy` has room for the rows' words.
        unsafe {
            for panel in 0..whole.count {
                tile.b = whole.first.add(panel * whole.step);
                for top in (0..tall).step_by(mr) {
                    let strip = copy.add(top * first.depth * word);
                    (tile.c, tile.ahead) = (c_at(top, panel), fetch.current());
                    if panel == 0 {
                        (tile.a, tile.copy) = (first.a.offset(top as isize * first.a_row), strip);
                        interleaving(tile);
                    } else {
                        tile.a = strip;
                        interleaved(tile);
                    }
                }
            }
            (tile.a, tile.c) = (first.a, c_at(0, whole.count));
            self.narrow().sweep(tile, tall, Some(fetch));
            tile.c = c_at(tall, 0);
            self.sweep(tile, rows - tall, Some(fetch));
        }
    }

    /// Multiplies `rows` rows of A by the block. `tile` holds what all the tiles share.
    #[inline(always)]
    pub unsafe fn sweep(
        &self,
        tile: &mut Tile,
        rows: usize,
        mut fetch: Option<&mut PrefetchQueue>,
    ) {
        let shallow = tile.depth <= 32 && tile.stream == 0 && fetch.is_none();
        let mut top = 0;
        while top < rows {
            let (height, c) = (height(rows - top, self.mr), tile.c);
            // SAFETY: the module's contract; the strip lies within the caller's rows.
            let skipped = unsafe { self.sweep_diagonal(tile, top, height) };
            for (panels, skipped) in self.runs.iter().zip([skipped, 0]) {
                let count = panels.count - skipped;
                tile.c = tile.c.wrapping_add(skipped * panels.c_step);
                if count == 0 {
                    continue;
                }
                let kernel = panels.kernels.of(height);
                tile.b = panels.first.wrapping_add(skipped * panels.step);
                (tile.b_row, tile.last_lanes) = (panels.row, panels.last_lanes);
                let repeats = shallow && height == self.mr && count > 1;
                if let Some(kernel) = panels.kernels.repeated.filter(|_| repeats) {
                    tile.repeat = (count, panels.step);
                    // SAFETY: as below.
                    unsafe { kernel(tile) };
                    tile.c = tile.c.wrapping_add(count * panels.c_step);
                    continue;
                }
                for _ in 0..count {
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
            top += height;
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
            (panels.starting_at(set.packed_rows(k_block.start), 0), step)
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
        Block { unpacked, ..Block::packed(task, set, vectors) }
    } else if pack_b {
        if job.b_panel.is_some() {
            for (index, lines) in pieces(&(0..columns), panel).enumerate() {
                pack(index, lines.len(), index);
            }
        } else {
            pack(0, columns, 0);
        }
        Block::packed(task, set, vectors)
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
