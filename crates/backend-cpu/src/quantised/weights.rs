//! Quantised weights in the [`Layout`]: packing them, and reading them back.

use std::mem::MaybeUninit;
use std::sync::{Mutex, OnceLock, PoisonError};

use crossgemm_api::quant::{Reader, Rows, each_matrix, words};
use crossgemm_api::{Error, Result};

use super::kernels::{Factors, Kernels, Panel};
use super::layout::{BLOCK, LINE_BYTES, Layout, PANEL, lines};
use crate::pool;
use crate::scratch::Buffer;

/// The weights that are worth a thread of their own.
const WEIGHTS_PER_THREAD: usize = 1 << 20;

pub struct Weights {
    pub layout: Layout,
    pub n: usize,
    pub column_order: Option<Vec<u32>>,
    memory: Buffer,
}

/// What `pack_quantised` makes: at least one matrix, all of one shape.
pub type Stack = Vec<Weights>;

/// [`Weights::unpack`] through a stack, whose matrices follow each other. It has the same contract.
pub unsafe fn unpack(
    stack: &Stack,
    kernels: &Kernels,
    first: usize,
    values: &mut [f32],
) -> Result<()> {
    let shape = [stack.len(), stack[0].n, stack[0].layout.k];
    // SAFETY: the caller's promise.
    each_matrix(shape, first, values, |matrix, first, values| unsafe {
        stack[matrix].unpack(kernels, first, values)
    })
}

impl Weights {
    pub fn new(reader: Reader, threads: usize) -> Result<Self> {
        let [n, k] = reader.shape();
        let layout = Layout::new(reader.scheme(), k)?;
        let bytes = n.div_ceil(PANEL).saturating_mul(layout.panel_bytes);
        let memory = Buffer::new(bytes)?;
        // SAFETY: the buffer has these bytes, and nothing else uses it yet.
        let all = unsafe {
            std::slice::from_raw_parts_mut(memory.start().cast::<MaybeUninit<u8>>(), bytes)
        };
        let (panels, failure) =
            (Mutex::new(all.chunks_mut(layout.panel_bytes).enumerate()), OnceLock::new());
        let next = || panels.lock().unwrap_or_else(PoisonError::into_inner).next();
        pool::run(threads.min(n * k / WEIGHTS_PER_THREAD).max(1), &|| {
            let mut reader = reader.clone();
            while let (None, Some((index, panel))) = (failure.get(), next()) {
                panel.fill(MaybeUninit::new(0));
                // SAFETY: it has just been filled.
                let panel = unsafe { panel.assume_init_mut() };
                let rows = reader.read(index * PANEL, PANEL.min(n - index * PANEL));
                if let Err(error) = rows.and_then(|rows| pack_panel(&layout, &rows, panel)) {
                    failure.get_or_init(|| error);
                }
            }
        });
        let column_order = reader.column_order().map(Vec::from);
        failure.into_inner().map_or(Ok(Self { layout, n, column_order, memory }), Err)
    }

    pub fn bytes(&self) -> usize {
        self.n.div_ceil(PANEL) * self.layout.panel_bytes
            + self.column_order.as_deref().map_or(0, size_of_val)
    }

    /// The start of a block of a panel.
    pub fn block(&self, panel: usize, block: usize) -> *const u8 {
        self.memory
            .start()
            .wrapping_add(panel * self.layout.panel_bytes + block * self.layout.block_bytes)
    }

    /// Writes whole columns of B, from column `first` on.
    ///
    /// # Safety
    ///
    /// The CPU runs the `kernels`.
    unsafe fn unpack(&self, kernels: &Kernels, first: usize, values: &mut [f32]) -> Result<()> {
        let (layout, k) = (&self.layout, self.layout.k);
        let columns = first..first.saturating_add(values.len() / k);
        let (Some(exact), true) = (&kernels.exact, columns.end <= self.n) else {
            return Err(Error::invalid(format!("the weights have no columns {columns:?}")));
        };
        let (mut decoded, mut factors) = (vec![0f32; BLOCK * PANEL], Box::new(Factors::ZEROS));
        for panel in columns.start / PANEL..columns.end.div_ceil(PANEL) {
            for block in 0..layout.blocks() {
                let mut work = Panel::new(
                    layout,
                    self.block(panel, block),
                    layout.depth(block),
                    &raw mut *factors,
                );
                work.acc = decoded.as_mut_ptr().cast();
                // SAFETY: the caller's promise, and there is room for a decoded block.
                unsafe {
                    (kernels.scales)(&work);
                    exact.decode[layout.kind](&work);
                }
                for column in columns.start.max(panel * PANEL)..columns.end.min((panel + 1) * PANEL)
                {
                    let (row, own) = (&mut values[(column - first) * k..][..k], column % PANEL);
                    let strip = &decoded[own / exact.nr * BLOCK * exact.nr + own % exact.nr..];
                    for (place, &value) in (block * BLOCK..k.min((block + 1) * BLOCK))
                        .zip(strip.iter().step_by(exact.nr))
                    {
                        row[self
                            .column_order
                            .as_ref()
                            .map_or(place, |order| order[place] as usize)] = value;
                    }
                }
            }
        }
        Ok(())
    }
}

/// Fills a panel of zeros.
fn pack_panel(layout: &Layout, rows: &Rows, panel: &mut [u8]) -> Result<()> {
    let (k, scheme) = (layout.k, layout.scheme);
    rows.require_finite(scheme)?;
    let super_group = scheme.super_groups.map_or(k, |it| it.length);
    for (start, block) in (0..k).step_by(BLOCK).zip(panel.chunks_mut(layout.block_bytes)) {
        let lengths = [scheme.group, scheme.group, super_group, super_group];
        for ((numbers, length), (place, kind, count)) in
            rows.numbers.iter().zip(lengths).zip(layout.numbers)
        {
            let arrays = block[place..].chunks_mut(PANEL * kind.size()).take(count);
            for (array, first) in arrays.zip((start..k).step_by(layout.group)) {
                let (mut values, own) =
                    ([0.0; PANEL], numbers[first / length..].iter().step_by(k.div_ceil(length)));
                values.iter_mut().zip(own).for_each(|(value, own)| *value = *own);
                kind.write(&values[..rows.count], array);
            }
        }
        let (lines_of_block, _) = block[layout.codes..].as_chunks_mut();
        for (column, row) in rows.codes.chunks(k).enumerate() {
            let codes = &row[start..k.min(start + BLOCK)];
            match lines(layout.kind) {
                2 => pack_column::<2>(codes, lines_of_block, column),
                3 => pack_column::<3>(codes, lines_of_block, column),
                _ => pack_column::<4>(codes, lines_of_block, column),
            }
        }
    }
    Ok(())
}

/// Puts one column's codes of a block in its word of each line.
#[inline(always)]
fn pack_column<const LINES: usize>(codes: &[u8], lines: &mut [[u8; LINE_BYTES]], column: usize) {
    for (words, lines) in words::<LINES>(codes).zip(lines.as_chunks_mut::<LINES>().0) {
        for (word, line) in words.into_iter().zip(lines) {
            line.as_chunks_mut().0[column % PANEL] = word.to_le_bytes();
        }
    }
}
