// The parameters of the kernels for quantised weights; their twins are in `src/params/quantised.rs`.
#pragma once
#include "params.cuh"

// The kinds of code, and the codes of `ScaleType`.
enum : u32 { INT4, INT6, INT8, TABLE, FP8 };
enum : u32 { SCALE_F32, SCALE_F16, SCALE_BF16, SCALE_E8M0, SCALE_E4M3, SCALE_I8, SCALE_U8 };

// A kind of number. A k tile has an array of them at `start`, with 2^`each_log2` for one row after another.
struct Numbers { u32 start, kind, size, each_log2; };

// Quantised weights; see `quantised_layout.cuh`.
struct Weights {
    const u8* data;
    const u32* order;  // the column that each place of a row holds, unless they are in order
    u64 panel_bytes;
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
    void* to;  // rows of whole steps
    u32 first, rows;
};

// The raster has the tiles of whole clusters. The first ones are shared: see `Segment`.
struct QuantisedParams {
    TensorMap map;  // of A
    Input a;
    Weights weights;
    Epilogue epilogue;
    Raster raster;
    u64* counters;  // of the shared tiles
    void* partials;
    u64 token;  // marks a counter as this launch's; it is random, so that scratch memory needs no clearing
    Divisor k_tiles;
    Divisor quota;  // the k tiles of the shared tiles that each cluster takes
    u32 shared_tiles, clusters, cluster_log2;
    u32 width, width_index;  // the rows of A in a tile, and their place among the kernel's widths
    u32 share_lines;         // those of them that one block of a cluster loads
    u32 batch_masks[2];      // 0 for an axis that A is broadcast along
    u32 stages, step_bytes;  // the latter of A
    u32 is_usual;  // whether the epilogue suits `UsualStore`
    u32 weights_start, groups_start, barriers_start;  // in shared memory
    u32 group_bytes;  // a warp's shared memory for the groups of a k tile
    u32 read_once;    // whether the weights are
};
