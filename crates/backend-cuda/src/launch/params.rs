//! The kernels' parameters. Each structure mirrors the one of its name in `kernels/`.

use super::topology::SEATS;
use crate::call::Call;
use crate::plan::Tiling;

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Input {
    pub data: usize,
    pub batch_stride: i64,
    pub side_stride: i64,
    pub k_stride: i64,
    pub vectors: u32,
}

impl Input {
    /// Whether k is the faster axis.
    pub fn is_along_k(&self) -> bool {
        let [side, k] = [self.side_stride, self.k_stride].map(i64::unsigned_abs);
        k <= side || side == 0
    }

    /// The power of two, up to 128, that divides the address of each line of `size`-byte elements.
    pub fn alignment(&self, size: usize) -> u8 {
        let pitch = if self.is_along_k() { self.side_stride } else { self.k_stride };
        1 << (self.data | (pitch as usize).wrapping_mul(size) | 128).trailing_zeros()
    }
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Output {
    pub data: usize,
    pub batch_stride: i64,
    pub row_stride: i64,
    pub col_stride: i64,
    pub bias: usize,
    pub bias_row_stride: i64,
    pub bias_col_stride: i64,
    pub alpha: f64,
    pub beta: f64,
    pub dtype: u32,
    pub bias_dtype: u32,
    pub activation: u32,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(super) struct Grid {
    pub sides: [usize; 2],
    pub k: usize,
    pub split_depth: usize,
    pub units: u32,
    pub tiles_n: u32,
    pub whole_bands: u32,
    pub splits: Divisor,
    pub tiles: Divisor,
    pub band_tiles: Divisor,
    pub band_rows: Divisor,
    pub last_band_rows: Divisor,
}

impl Grid {
    pub fn new(call: &Call, tiling: &Tiling) -> Self {
        let Tiling { tile, units, splits, tiles: [down, across], band, .. } = *tiling;
        Self {
            sides: call.sides,
            k: call.k,
            split_depth: tiling.turns * tile.depth(call.math) as usize,
            units,
            tiles_n: across,
            whole_bands: down / band,
            splits: Divisor::new(splits),
            tiles: Divisor::new(down * across),
            band_tiles: Divisor::new(band * across),
            band_rows: Divisor::new(band),
            last_band_rows: Divisor::new((down % band).max(1)),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(super) struct Divisor {
    value: u32,
    factor: u32,
    shift: u32,
}

impl Divisor {
    /// The factor is 2^shift / `value`, rounded up: close enough for every number under 2³¹.
    pub fn new(value: u32) -> Self {
        let shift = 31 + value.next_power_of_two().ilog2();
        Self { value, factor: (1u64 << shift).div_ceil(value.into()) as u32, shift }
    }
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(super) struct Params {
    pub inputs: [Input; 2],
    pub output: Output,
    pub grid: Grid,
    pub batch: usize,
}

#[repr(C, align(64))]
pub(super) struct TensorMap(pub [u64; 16]);

#[repr(C)]
pub(super) struct Feed {
    pub side: u32,
    pub share_lines: u32,
    pub boxes: u32,
    pub bytes: u32,
    pub last: u32,
    pub sharers: u32,
    pub batched: u32,
    pub read_once: u32,
}

#[repr(C)]
pub(super) struct Relay {
    pub batons: usize,
    pub token: u64,
    pub first: u32,
    pub due: u32,
    pub helpers: u32,
    pub head: u32,
}

#[repr(C)]
pub(super) struct HopperParams {
    pub maps: [TensorMap; 2],
    pub output: Output,
    pub grid: Grid,
    pub feeds: [Feed; 2],
    pub relay: Relay,
    pub stages: Divisor,
    pub cluster_log2: [u32; 2],
    pub seated: u32,
    pub hands_over_early: u32,
    pub streams_output: u32,
    pub seats: [u8; SEATS],
}

#[repr(C)]
pub(super) struct Repack {
    pub from: usize,
    pub to: usize,
    pub batch_stride: i64,
    pub line_stride: i64,
    pub step: i64,
    pub lines: usize,
    pub length: usize,
    pub pitch: usize,
    pub tiles_down: u32,
    pub tiles_along: u32,
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Divisor;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_divisor_is_exact_on_either_side_of_a_multiple(bits in 0..31u32, value: u32, number in 0..1u32 << 31) {
            let value = (value >> (31 - bits)).max(1);
            let Divisor { factor, shift, .. } = Divisor::new(value);
            let multiple = number - number % value;
            for number in [number, multiple, multiple.saturating_sub(1), (1 << 31) - 1] {
                prop_assert_eq!((u64::from(number) * u64::from(factor)) >> shift, u64::from(number / value));
            }
        }
    }
}
