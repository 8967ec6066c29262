// The parameters of the kernels for quantised, scaled and grouped products; their twins are in `src/params/linear.rs`.
#pragma once
#include "params.cuh"

// The kinds of code, and the codes of `ScaleType`.
enum : u32 { INT4, INT6, INT8, TABLE, FP8 };
enum : u32 { SCALE_F32, SCALE_F16, SCALE_BF16, SCALE_E8M0, SCALE_E4M3, SCALE_I8, SCALE_U8 };

// The rows of the weights in a panel, and the matrix instructions along a line of 128 bytes.
constexpr int PANEL = 64, RUNS = 4;

// A kind of number. A k tile has an array of them at `start`, with 2^`each_log2` for one row after another.
struct Numbers { u32 start, kind, size, each_log2; };

// Quantised weights; see `quantised_layout.cuh`.
struct Weights {
    const u8* data;
    const u32* order;  // the column that each place of a row holds, unless they are in order
    u64 panel_bytes;
    u64 matrix_bytes;  // from one group's weights to the next; 0 unless the rows are grouped
    u32 k, panels;
    u32 tile_bytes, codes;  // of a k tile, and where its codes start
    Numbers numbers[3];     // scales, super-scales and zero points; those that the weights lack have no size
    u32 offsets[2];         // from the scales to the offsets, and from the super-scales; 0 without offsets
    u32 divides;            // whether the super-scales do
    float has_offsets, has_zero_points;  // 1 or 0
    float zero;   // the integer code that stands for 0, if there are no zero points
    u32 is_e4m3;  // whether FP8 codes are, or else E5M2
    u32 boost;    // see `Mxfp4`
    float table[16];
};

struct DecodeParams {
    Weights weights;
    void* to;  // rows of whole steps, for one matrix after another
    u32 first, step, rows, matrices;
};

// Which tiles there are. The first ones are shared: see `Segment`.
struct Schedule {
    u32 work_tiles, shared_tiles;
    Divisor k_tiles_each;  // the k tiles of the shared tiles that each cluster takes
};

// Tiles are those of whole clusters.
struct LinearParams {
    TensorMap maps[4];  // of A, of both panels unless they are packed, and of C if its store is staged
    Input a, panels[2];
    Weights weights;  // of unpacked ones only k, and the bytes of a panel's k tile
    Scales scales;
    Groups groups;
    Epilogue epilogue;
    Raster raster;      // unless the rows are grouped
    Schedule schedule;  // likewise
    u64* counters;      // of the shared tiles
    void* partials;
    u64 token;  // marks a counter as this launch's; it is random, so that scratch memory needs no clearing
    u32 k_tiles;
    Divisor k_span;          // those rounded up to what a tile takes of the row of shared tiles
    Divisor cluster_splits;  // the blocks of a cluster that splits k. Each then counts as a cluster by itself
    Divisor tiles_n;
    u32 least_saving;  // the k tiles that a cut of k must take off a grouped product's last wave
    u32 clusters, cluster_log2;
    u32 width;           // the most rows of A in a tile
    u32 box_lines;       // those of them in one copy
    u32 panel_lines[2];  // the rows of the weights that the first and the second panels have, unless packed
    u32 batch_masks[3][2];   // of A, B and C: 0 for an axis that it is broadcast along
    u32 stages, step_bytes, panels_bytes;  // a step of A, and a stage of the weights
    u32 has_halves;  // whether a tile's panels come from the two halves of packed weights
    u32 stores_pairs;    // whether the epilogue suits `PairStore`
    u32 is_staged;   // and `store_staged`
    u32 shares_scales;  // whether the lines of a panel have the same scale
    u32 b_scales_vary;  // whether that changes along k
    u32 grouping;  // the weights' number among those of `quantised_skinny.cu`
    u32 weights_start, staging_start, scales_start, barriers_start, schedule_start;  // in shared memory
    u32 scale_bytes;  // there: a stage's scales, or a warp's for the groups of a quantised k tile
    u32 read_once;    // whether the weights are
};

// For `rows.cu`. With `slots`, a row has `top_k` of them, and is copied to each that is not negative.
struct RowsParams {
    Input from;
    Groups groups;
    void* to;
    float* scales;
    const u32* order;  // the column that each place of a row gets, for each group; null if they are in order
    const int* slots;
    u64 pitch;
    u32 k, rows, inner_items, top_k;
};

// For `moe_sort.cu` and `moe_sum.cu`. A pair is one of a token's experts, and its slot is its row among
// those of all pairs, sorted by expert.
struct MixtureParams {
    Matrix experts, weights, results, output;
    int *ends, *slots;
    Divisor top_k;
    u32 tokens, count, columns;
};
