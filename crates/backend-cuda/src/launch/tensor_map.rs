//! Describing a matrix to TMA.

use std::mem::MaybeUninit;

use crossgemm_api::Result;

use crate::call::Call;
use crate::driver::{check, sys};
use crate::kernel::{Math, Wgmma};
use crate::params::TensorMap;

/// The length, stride and box of an axis of a tensor map.
pub(crate) type Axis = (u64, i64, u32);

#[derive(Clone, Copy, Default)]
pub(crate) struct Options {
    /// Whether the copy rounds to TF32, where the Tensor Core would truncate.
    pub to_tf32: bool,
    /// Whether L2 fetches pieces of 256 bytes.
    pub promotes: bool,
    /// Whether a box and its swizzle are 64 bytes wide, and not 128.
    pub is_narrow: bool,
}

/// A broadcast axis has one item, and any stride that TMA takes.
pub(crate) fn batch_axis(items: usize, stride: i64, pitch: i64) -> Axis {
    if stride == 0 { (1, pitch, 1) } else { (items as u64, stride, 1) }
}

/// What makes an index 0 along a broadcast axis.
pub(crate) fn batch_masks(strides: [i64; 2]) -> [u32; 2] {
    strides.map(|stride| if stride == 0 { 0 } else { u32::MAX })
}

/// The map of input `index`, which is contiguous along k and not gated, in boxes of so many `lines`.
pub(crate) fn k_major(call: &Call, index: usize, lines: u32, promotes: bool) -> Result<TensorMap> {
    let (input, side) = (&call.inputs[index], call.sides()[index] as u64);
    let [outer, inner] = [0, 1]
        .map(|axis| batch_axis(call.batch[axis], input.batch_strides[axis], input.side_stride));
    let (axes, to_tf32) =
        ([(side, input.side_stride, lines), inner, outer], call.math == Math::Tf32);
    let options = Options { to_tf32, promotes, is_narrow: false };
    encode(call.math.size(), options, input.data, call.k as u64, axes)
}

/// A map of lines of `length` elements of `size` bytes at `address`, along three further axes.
pub(crate) fn encode(
    size: usize,
    options: Options,
    address: usize,
    length: u64,
    axes: [Axis; 3],
) -> Result<TensorMap> {
    let Options { to_tf32, promotes, is_narrow } = options;
    use sys::CUtensorMapDataType::*;
    use sys::CUtensorMapL2promotion::*;
    use sys::CUtensorMapSwizzle::*;
    let dtype = match size {
        _ if to_tf32 => CU_TENSOR_MAP_DATA_TYPE_TFLOAT32,
        1 => CU_TENSOR_MAP_DATA_TYPE_UINT8,
        2 => CU_TENSOR_MAP_DATA_TYPE_UINT16,
        4 => CU_TENSOR_MAP_DATA_TYPE_UINT32,
        _ => CU_TENSOR_MAP_DATA_TYPE_UINT64,
    };
    let lengths = [length, axes[0].0, axes[1].0, axes[2].0];
    let strides = axes.map(|axis| axis.1 as u64 * size as u64);
    let sides =
        [(Wgmma::LINE >> u8::from(is_narrow)) / size as u32, axes[0].2, axes[1].2, axes[2].2];
    // Memory is faster in pieces of 256 bytes, unless lines straddle them.
    let promotion = match promotes && strides[0].is_multiple_of(128) {
        true => CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        false => CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
    };
    let mut map = MaybeUninit::<sys::CUtensorMap>::zeroed();
    // SAFETY: the arrays have the rank's lengths, and the call only fills in the map, which is
    // 16 plain words.
    unsafe {
        let status = sys::cuTensorMapEncodeTiled(
            map.as_mut_ptr(),
            dtype,
            4,
            address as _,
            lengths.as_ptr(),
            strides.as_ptr(),
            sides.as_ptr(),
            [1; 4].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            if is_narrow { CU_TENSOR_MAP_SWIZZLE_64B } else { CU_TENSOR_MAP_SWIZZLE_128B },
            promotion,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        );
        check(status, "describe an input to the copy engine")?;
        Ok(TensorMap { opaque: map.assume_init().opaque })
    }
}
