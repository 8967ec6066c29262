//! The kernels' parameters. Each structure is the twin of the one of its name in
//! `kernels/params.cuh`, which says what the fields mean.

pub(crate) mod linear;
pub(crate) mod reproducible;
#[cfg(test)]
mod tests;

/// Declares structures with C's layout, and lists their fields for the test that holds them to their
/// twins.
macro_rules! twins {
    ($($(#[$attribute:meta])* struct $name:ident { $($field:ident: $type:ty),+ $(,)? })+) => {
        $(
            #[derive(Clone, Copy, Debug)]
            #[repr(C)]
            $(#[$attribute])*
            pub(crate) struct $name { $(pub $field: $type),+ }
        )+

        #[cfg(test)]
        pub(super) const TWINS: &[$crate::params::tests::Twin] = &[$($crate::params::tests::Twin {
            name: stringify!($name),
            size: size_of::<$name>(),
            fields: &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())),+],
        }),+];
    };
}
use twins;

/// The most clusters that an affinity lists.
pub(crate) const MOST_CLUSTERS: usize = 144;
/// The lines of the gate, and then of up, that alternate in a gated input.
pub(crate) const GATE_LINES: usize = 8;

twins! {
    struct Input {
        data: usize,
        batch_strides: [i64; 2],
        side_stride: i64,
        k_stride: i64,
        stride_8: i64,
        stride_16: i64,
        vectors: u32,
    }

    #[derive(Default)]
    struct Matrix { data: usize, batch_strides: [i64; 2], row_stride: i64, col_stride: i64, dtype: u32 }

    #[derive(Default)]
    struct Epilogue {
        c: Matrix,
        residual: Matrix,
        biases: [Matrix; 2],
        sides: [usize; 2],
        split_stride: i64,
        alpha: f64,
        beta: f64,
        activation: u32,
        gated: u32,
        vectors: u32,
        is_plain: u32,
    }

    #[derive(Default)]
    struct Divisor { value: u32, factor: u32, shift: u32 }

    #[derive(Default)]
    struct Raster {
        sides: [usize; 2],
        k: usize,
        split_depth: usize,
        work_tiles: u32,
        tiles_n: u32,
        whole_groups: u32,
        inner_items: Divisor,
        splits: Divisor,
        tiles: Divisor,
        group_tiles: Divisor,
        group_rows: Divisor,
        last_group_rows: Divisor,
    }

    struct Params { inputs: [Input; 2], epilogue: Epilogue, raster: Raster, batch: [usize; 2] }

    #[derive(Default)]
    struct Scales { a: Matrix, b: Matrix, firsts: [usize; 2], step: u32, block_log2: u32 }

    #[derive(Default)]
    struct Groups { ends: usize, stride: i64, count: u32 }

    struct DirectParams { product: Params, scales: Scales, groups: Groups, dtypes: [u32; 2] }

    struct Repack {
        from: usize,
        to: usize,
        batch_strides: [i64; 2],
        line_stride: i64,
        step: i64,
        lines: usize,
        length: usize,
        item_stride: usize,
        pitch: usize,
        inner_items: u32,
        tiles_down: u32,
        tiles_along: u32,
        gated: u32,
    }

    #[derive(Default)]
    struct Sighting { sm: u32, cycles: u32 }

    struct Survey { sightings: usize, line: usize }

    #[derive(Default)]
    #[repr(align(64))]
    struct TensorMap { opaque: [u64; 16] }

    struct TmaLoad {
        offset: u32,
        share_lines: u32,
        boxes: u32,
        bytes: u32,
        last: u32,
        multicast: u32,
        batch_masks: [u32; 2],
        gated: u32,
        read_once: u32,
        prefetched: u32,
    }

    struct StreamK { partials: usize, token: u64, tiles: u32, head: u32 }

    struct Store {
        pitch: i64,
        transposed: u32,
        swapped: u32,
        is_scaled: u32,
        has_addend: u32,
        has_beta: u32,
        addend_masks: [u32; 2],
        word_bytes: u32,
        buffers: u32,
        evict_first: u32,
    }

    struct WgmmaParams {
        maps: [TensorMap; 3],
        epilogue: Epilogue,
        raster: Raster,
        loads: [TmaLoad; 2],
        stream_k: StreamK,
        store: Store,
        stages: Divisor,
        stage_bytes: u32,
        width: u32,
        width_index: u32,
        cluster_log2: [u32; 2],
        cluster_splits: u32,
        block_depth: u32,
        allows_next: u32,
        has_affinity: u32,
        affinity: [u8; MOST_CLUSTERS],
    }
}

impl Divisor {
    /// The factor is 2^shift / `value`, rounded up: close enough for every number under 2³¹.
    pub fn new(value: u32) -> Self {
        let shift = 31 + value.next_power_of_two().ilog2();
        Self { value, factor: (1u64 << shift).div_ceil(value.into()) as u32, shift }
    }
}
