//! Where the codes and scales of packed weights lie. It is the same for every instruction set.
//!
//! A *panel* is 64 columns of B over the whole of k, and is read in address order. It is made of
//! *blocks* of 256 along k, each with its scales and then its codes; the last may have fewer codes.
//! Codes come in *units* of 16 along k. A unit is two to four *lines*, each with one of its
//! [words](crossgemm_api::quant::words) for every column, so a vector has one column in each lane.

use crossgemm_api::quant::{Codebook, ScaleType, Scheme, Shift};
use crossgemm_api::{Error, Result};

pub const PANEL: usize = 64;
pub const BLOCK: usize = 256;
pub const UNIT: usize = 16;
pub const LINE_BYTES: usize = 4 * PANEL;
/// Activations that share a scale in int8. k is padded to a multiple of it.
pub const INT8_GROUP: usize = 32;

/// The widths of codes, and what they stand for. There are kernels for each.
pub type Kind = usize;
pub const INT4: Kind = 0;
pub const INT6: Kind = 1;
pub const INT8: Kind = 2;
pub const TABLE: Kind = 3;
pub const FP8: Kind = 4;
/// Integers whose zero point is subtracted, since its product with the scale need not be exact.
pub const ZERO_POINT4: Kind = 5;
pub const ZERO_POINT8: Kind = 6;

/// The lines in a unit.
pub const fn lines(kind: Kind) -> usize {
    match kind {
        INT4 | TABLE | ZERO_POINT4 => 2,
        INT6 => 3,
        _ => 4,
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub scheme: Scheme,
    pub kind: Kind,
    pub k: usize,
    /// Codes along k that share a scale: a power of two from a unit to a block. The scale of a longer
    /// group is repeated.
    pub group: usize,
    /// Where in a block its scales, shifts, super-scales and super-offsets start, their type, and how
    /// many each column has. Each is an array of 64 for one group after another.
    pub numbers: [(usize, ScaleType, usize); 4],
    /// Where its codes start.
    pub codes: usize,
    pub block_bytes: usize,
    pub panel_bytes: usize,
    /// The values of the first 16 codes.
    pub table: [f32; 16],
    /// How codes become bytes for the int8 kernels, if they stand for integers.
    pub integers: Option<Integers>,
}

/// A code's value is `(byte − zero) / divisor`.
#[derive(Clone, Copy, Debug)]
pub struct Integers {
    /// The byte of each code of a table. Any other code is its own byte.
    pub bytes: [u8; 16],
    pub zero: i32,
    pub divisor: f32,
}

impl Layout {
    pub fn new(scheme: Scheme, k: usize) -> Result<Self> {
        let run = |length: usize| {
            if length >= k { BLOCK } else { 1 << (length | BLOCK).trailing_zeros() }
        };
        let (group, zero) = (run(scheme.group), -scheme.value(0) as i32);
        if group < UNIT || scheme.super_groups.is_some_and(|it| run(it.length) < BLOCK) {
            return Err(Error::unsupported(format!(
                "the kernels need groups in multiples of {UNIT}, and super-groups in multiples of {BLOCK}"
            )));
        }
        let table = std::array::from_fn(|code| scheme.value(code as u8));
        let plain = Some(Integers { bytes: [0; 16], zero, divisor: 1.0 });
        let (kind, integers) = match (scheme.codebook, scheme.shift, scheme.bits) {
            (Codebook::Table(table), ..) => (TABLE, as_integers(table)),
            (Codebook::E4M3 | Codebook::E5M2, ..) => (FP8, None),
            (Codebook::Unsigned, Shift::ZeroPoint, bits) => {
                (if bits <= 4 { ZERO_POINT4 } else { ZERO_POINT8 }, plain)
            }
            (Codebook::Unsigned | Codebook::Signed, Shift::None | Shift::Offset, bits) => (
                if bits <= 4 {
                    INT4
                } else if bits <= 6 {
                    INT6
                } else {
                    INT8
                },
                plain,
            ),
            _ => return Err(Error::unsupported("no kernel decodes these weights")),
        };

        let (mut end, mut counts) = (0, [BLOCK / group, BLOCK / group, 1, 1].into_iter());
        let numbers = scheme.numbers(1).map(|(kind, has)| {
            let (start, count) = (end, has * counts.next().unwrap_or(0));
            end += count * PANEL * kind.size();
            (start, kind, count)
        });
        let bytes = |depth: usize| {
            end + depth.next_multiple_of(INT8_GROUP) / UNIT * lines(kind) * LINE_BYTES
        };
        let whole = k.saturating_sub(1) / BLOCK;
        let panel_bytes =
            whole.saturating_mul(bytes(BLOCK)).saturating_add(bytes(k - whole * BLOCK));
        Ok(Self {
            scheme,
            kind,
            k,
            group,
            numbers,
            codes: end,
            block_bytes: bytes(BLOCK),
            panel_bytes,
            table,
            integers,
        })
    }

    pub fn blocks(&self) -> usize {
        self.k.div_ceil(BLOCK)
    }

    /// The codes that a block has along k, with the padding.
    pub fn depth(&self, block: usize) -> usize {
        (self.k - block * BLOCK).min(BLOCK).next_multiple_of(INT8_GROUP)
    }
}

/// The tables of IQ4 and FP4 are small integers, or halves of them.
fn as_integers(table: [f32; 16]) -> Option<Integers> {
    let fits =
        |divisor: &f32| table.iter().all(|it| f32::from((it * divisor) as i8) == it * divisor);
    let divisor = [1.0, 2.0].into_iter().find(fits)?;
    Some(Integers { bytes: table.map(|it| (it * divisor + 128.0) as u8), zero: 128, divisor })
}
