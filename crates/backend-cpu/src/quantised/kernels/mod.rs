//! The inner loops on one block of a panel, and their table for each instruction set.
//!
//! They have the safety contract of [`crate::kernels`].

// Arrays of vectors live in registers only if they are indexed by unrolled counters.
#![allow(clippy::needless_range_loop)]

pub mod exact;
pub mod int8;
pub mod scales;

use super::layout::{BLOCK, INT6, Kind, LINE_BYTES, Layout, PANEL, UNIT, lines};
use crate::simd::{Codes, prefetch, prefetch_l2};

/// Bytes between the rows of accumulators, which have room for a gate's panel and two of up.
pub const ACC_ROW: usize = 3 * LINE_BYTES;

/// A block's scales and shifts in f32, for each group and column.
#[repr(C, align(64))]
pub struct Factors {
    pub scales: [[f32; PANEL]; BLOCK / UNIT],
    pub shifts: [[f32; PANEL]; BLOCK / UNIT],
}

impl Factors {
    pub const ZEROS: Self =
        Self { scales: [[0.0; PANEL]; BLOCK / UNIT], shifts: [[0.0; PANEL]; BLOCK / UNIT] };
}

/// One block of a panel, and what it is multiplied by.
pub struct Panel<'a> {
    pub layout: &'a Layout,
    pub block: *const u8,
    /// Its codes along k.
    pub depth: usize,
    pub factors: *mut Factors,
    /// Whether the factors are for the int8 kernels.
    pub is_int8: bool,
    /// The block's activations of the first row, in the form that the kernel takes.
    pub a: *const u8,
    /// The accumulators that are added to, or the place of the decoded block.
    pub acc: *mut u8,
}

impl<'a> Panel<'a> {
    pub fn new(layout: &'a Layout, block: *const u8, depth: usize, factors: *mut Factors) -> Self {
        let (a, acc) = (std::ptr::null(), std::ptr::null_mut());
        Self { layout, block, depth, factors, is_int8: false, a, acc }
    }
}

pub type PanelFn = unsafe fn(&Panel);

/// Kernels for 1, 2, 4 and 8 rows, or the first of those.
pub type ByRows = &'static [PanelFn];

pub struct Kernels {
    pub scales: PanelFn,
    pub exact: Option<Exact>,
    pub int8: Option<Int8>,
}

/// By [`Kind`].
pub struct Exact {
    pub multiply: [ByRows; 7],
    /// Into panels of `nr` columns, for the dense tile kernels.
    pub decode: [PanelFn; 7],
    pub nr: usize,
}

pub struct Int8 {
    /// For 4, 6 and 8 bits and for tables.
    pub multiply: [ByRows; 4],
    pub quantise: unsafe fn(&Layout, &[f32], &mut int8::Activations),
}

/// The codes of a quad of the unit at `unit`, a byte each.
#[inline(always)]
unsafe fn quad<W: Codes, const KIND: Kind>(unit: *const u8, quad: usize) -> W {
    // SAFETY: the caller's unit has its lines.
    unsafe {
        if lines(KIND) == 4 {
            return W::load(unit.add(quad * LINE_BYTES));
        }
        let word = W::load(unit.add(quad / 2 * LINE_BYTES));
        let low = word.shift_right(quad as u32 % 2 * 4).and(W::splat(0x0f0f_0f0f));
        if KIND != INT6 {
            return low;
        }
        let tops = W::load(unit.add(2 * LINE_BYTES));
        let tops =
            if quad < 3 { tops.shift_left(4 - 2 * quad as u32) } else { tops.shift_right(2) };
        low.or(tops.and(W::splat(0x3030_3030)))
    }
}

/// Prefetches the line that a kernel will read some time after `line`.
#[inline(always)]
fn prefetch_ahead<W: Codes>(line: *const u8, is_int8: bool) {
    match (size_of::<W>(), is_int8) {
        // These cores read a fifth faster if the lines come all the way to L1.
        (64, _) => prefetch(line.wrapping_add(W::IN_FLIGHT)),
        // A single pass over a block waits for memory, and a longer lead slows it by a quarter.
        (_, true) => prefetch_l2(line.wrapping_add(W::IN_FLIGHT)),
        // About a block, so that memory stays busy while further columns and rows are multiplied.
        (_, false) => prefetch_l2(line.wrapping_add(16 << 10)),
    }
}

/// The same for the part of the unit at `unit` that `VECTORS` vectors read.
#[inline(always)]
fn prefetch_unit<W: Codes, const KIND: Kind, const VECTORS: usize>(unit: *const u8, is_int8: bool) {
    for line in 0..lines(KIND) {
        for part in 0..(VECTORS * size_of::<W>()).div_ceil(64) {
            prefetch_ahead::<W>(unit.wrapping_add(line * LINE_BYTES + 64 * part), is_int8);
        }
    }
}

/// The [`Kernels`] on the vectors `$words`, compiled with the attribute `$enable`. Tiles are given as
/// rows × vectors.
macro_rules! kernels {
    (#[$enable:meta] $words:ty $(; exact: nr = $nr:literal, tiles = $tiles:tt)? $(; int8: $dot:ty, tiles = $int8_tiles:tt)?) => {{
        #[allow(unused_imports)]
        use $crate::quantised::{kernels::*, layout::*};
        #[$enable]
        unsafe fn load_scales(panel: &Panel) {
            // SAFETY: the kernel's contract is the caller's.
            unsafe { scales::load::<$words>(panel) }
        }
        Kernels {
            scales: load_scales,
            exact: kernels!(@option $({
                #[$enable]
                unsafe fn multiply<const KIND: Kind, const R: usize, const V: usize>(panel: &Panel) {
                    // SAFETY: as above.
                    unsafe { exact::multiply::<$words, KIND, R, V>(panel) }
                }
                #[$enable]
                unsafe fn decode<const KIND: Kind>(panel: &Panel) {
                    // SAFETY: as above.
                    unsafe { exact::decode::<$words, KIND, $nr>(panel) }
                }
                Exact {
                    multiply: kernels!(@kinds multiply [0 1 2 3 4 5 6] $tiles),
                    decode: [decode::<0>, decode::<1>, decode::<2>, decode::<3>, decode::<4>, decode::<5>, decode::<6>],
                    nr: $nr,
                }
            })?),
            int8: kernels!(@option $({
                #[$enable]
                unsafe fn multiply<const KIND: Kind, const R: usize, const V: usize>(panel: &Panel) {
                    // SAFETY: as above.
                    unsafe { int8::multiply::<$dot, KIND, R, V>(panel) }
                }
                #[$enable]
                unsafe fn quantise(layout: &Layout, values: &[f32], to: &mut int8::Activations) {
                    int8::quantise::<$dot>(layout, values, to)
                }
                Int8 { multiply: kernels!(@kinds multiply [0 1 2 3] $int8_tiles), quantise }
            })?),
        }
    }};
    (@option) => { None };
    (@option $some:expr) => { Some($some) };
    (@kinds $kernel:ident [$($kind:literal)+] $tiles:tt) => { [$(kernels!(@tiles $kernel $kind $tiles)),+] };
    (@tiles $kernel:ident $kind:literal [$($rows:literal x $vectors:literal),+]) => {
        &[$($kernel::<$kind, $rows, $vectors>),+]
    };
}
pub(crate) use kernels;
