//! Decoding to f32: in registers for a few rows of A, or into panels for the dense tile kernels.
//!
//! Either way each sum takes a block's terms in order, from zero, so the two give the same bits.

use crossgemm_api::quant::Codebook;

use super::scales::fp8;
use super::{ACC_ROW, Panel, prefetch_unit, quad};
use crate::quantised::layout::*;
use crate::simd::{Codes, Float, Vector};

/// A block's activations of one row.
pub type Activations = [f32; BLOCK];

/// Runs `$body` with `$index` as each place in a unit. The compiler would not unroll so long a loop.
macro_rules! each_place {
    ($index:ident, $body:block) => {
        each_place!($index, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    ($index:ident, $body:block, $($place:literal)+) => {
        $({ let $index: usize = $place; $body })+
    };
}

/// What decodes a vector of columns over one unit.
#[derive(Clone, Copy)]
struct Decoder<W: Codes> {
    unit: *const u8,
    scale: W::Floats,
    shift: W::Floats,
}

impl<W: Codes> Decoder<W> {
    #[inline(always)]
    unsafe fn new<const KIND: Kind>(panel: &Panel, unit: usize, column: usize) -> Self {
        let (group, layout) = ((unit * UNIT) >> panel.layout.group.trailing_zeros(), panel.layout);
        // SAFETY: the module's contract; the block has this unit, and the factors its group.
        unsafe {
            let at = |array: *const [f32; PANEL]| array.add(group).cast::<f32>().add(column).cast();
            let factors = panel.factors;
            Self {
                unit: panel.block.add(layout.codes + unit * lines(KIND) * LINE_BYTES + 4 * column),
                scale: W::Floats::load(at((&raw const (*factors).scales).cast())),
                shift: if matches!(KIND, TABLE | FP8) {
                    W::Floats::zero()
                } else {
                    W::Floats::load(at((&raw const (*factors).shifts).cast()))
                },
            }
        }
    }

    /// The weights at `place` of the unit.
    #[inline(always)]
    unsafe fn value<const KIND: Kind>(
        &self,
        table: &[f32; 16],
        exponent_bits: u32,
        place: usize,
    ) -> W::Floats {
        let (own, byte) = (place / 4, place as u32 % 4);
        // SAFETY: the module's contract.
        unsafe {
            let nibble = || {
                W::load(self.unit.add(own / 2 * LINE_BYTES))
                    .shift_right(8 * byte + own as u32 % 2 * 4)
            };
            let number = match KIND {
                TABLE => nibble().look_up_floats(table),
                INT4 | ZERO_POINT4 if W::LOOKS_UP_FAST => nibble().look_up_floats(&COUNTING),
                FP8 => {
                    fp8(quad::<W, KIND>(self.unit, own).shift_left(24 - 8 * byte), exponent_bits)
                }
                _ => quad::<W, KIND>(self.unit, own).byte(byte).to_floats(),
            };
            match KIND {
                TABLE | FP8 => number.mul(self.scale),
                ZERO_POINT4 | ZERO_POINT8 => number.sub(self.shift).mul(self.scale),
                _ => number.mul_add(self.scale, self.shift),
            }
        }
    }
}

const COUNTING: [f32; 16] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];

fn exponent_bits(layout: &Layout) -> u32 {
    if matches!(layout.scheme.codebook, Codebook::E5M2) { 5 } else { 4 }
}

/// Adds the block's product with `ROWS` rows to the accumulators, `VECTORS` vectors at a time.
#[inline(always)]
pub unsafe fn multiply<W: Codes, const KIND: Kind, const ROWS: usize, const VECTORS: usize>(
    panel: &Panel,
) {
    let (table, exponent_bits) = (panel.layout.table, exponent_bits(panel.layout));
    // SAFETY: the module's contract; there are `ROWS` rows of activations and of accumulators.
    unsafe {
        for left in (0..PANEL).step_by(VECTORS * W::LANES) {
            let mut acc = [[W::Floats::zero(); VECTORS]; ROWS];
            for unit in 0..panel.depth / UNIT {
                let mut decoders = [Decoder::<W>::new::<KIND>(panel, unit, left); VECTORS];
                for v in 1..VECTORS {
                    decoders[v] = Decoder::new::<KIND>(panel, unit, left + v * W::LANES);
                }
                prefetch_unit::<W, KIND, VECTORS>(decoders[0].unit, false);
                let a = panel.a.cast::<f32>().add(unit * UNIT);
                each_place!(place, {
                    for v in 0..VECTORS {
                        let weights = decoders[v].value::<KIND>(&table, exponent_bits, place);
                        for r in 0..ROWS {
                            acc[r][v] = W::Floats::splat(*a.add(r * BLOCK + place))
                                .mul_add(weights, acc[r][v]);
                        }
                    }
                });
            }
            for r in 0..ROWS {
                for v in 0..VECTORS {
                    let place = panel.acc.add(r * ACC_ROW + 4 * (left + v * W::LANES));
                    W::Floats::load(place).add(acc[r][v]).store(place);
                }
            }
        }
    }
}

/// Writes the block's values as panels of `NR` columns, each with room for a whole block.
#[inline(always)]
pub unsafe fn decode<W: Codes, const KIND: Kind, const NR: usize>(panel: &Panel) {
    let (table, exponent_bits) = (panel.layout.table, exponent_bits(panel.layout));
    // SAFETY: the module's contract; there is room for a block of f32.
    unsafe {
        for unit in 0..panel.depth / UNIT {
            for column in (0..PANEL).step_by(W::LANES) {
                let decoder = Decoder::<W>::new::<KIND>(panel, unit, column);
                prefetch_unit::<W, KIND, 1>(decoder.unit, false);
                let to = panel
                    .acc
                    .cast::<f32>()
                    .add((column / NR * BLOCK + unit * UNIT) * NR + column % NR);
                each_place!(place, {
                    decoder
                        .value::<KIND>(&table, exponent_bits, place)
                        .store(to.add(place * NR).cast());
                });
            }
        }
    }
}
