// The kernels' parameters. A test holds each structure to its twin in `src/params/mod.rs`.
// Strides count elements. Pairs are for A and B, for m and n, or for the outer and inner batch axis.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

// The codes of `DType` and `Activation`. `src/call.rs` declines any that is not here, since the
// kernels cannot check: ptxas spills or serialises `wgmma` around a `trap`.
enum : u32 { F16 = 1, BF16, F32, F64, I8, I32, F8E4M3, F8E5M2 };
enum : u32 { NONE, RELU, GELU, SILU, GELU_TANH, SWIGLU_OAI };

// A or B, seen as `side` x k, where the side is m for A and n for B.
//
// The weights of a gated product are seen as one input whose side alternates between 8 lines of the
// gate and the same 8 lines of "up". A thread of any matrix instruction then holds both factors.
struct Input {
    const void* data;
    i64 batch_strides[2], side_stride, k_stride;
    // From a line to the one 8 later and to the one 16 later, in a group of 16 lines and from its start.
    // If the input is gated, the first leads from the gate to up.
    i64 stride_8, stride_16;
    u32 vectors;  // whether lines are contiguous and start on 16 bytes
};

// C, or a term that is added to it. A term that is absent has no data.
struct Matrix {
    void* data;
    i64 batch_strides[2], row_stride, col_stride;
    u32 dtype;
};

// C = activation(alpha acc + biases[0] + beta C) + residual. If it is gated, the activation is
// multiplied by (alpha up + biases[1]) before the residual is added.
struct Epilogue {
    Matrix c, residual, biases[2];
    i64 sides[2];      // of C
    i64 split_stride;  // in a split-K product, C holds the partial sums of each split, this far apart
    double alpha, beta;
    u32 activation, gated;
    u32 vectors;   // whether C's rows are contiguous and start on 16 bytes
    u32 is_plain;  // whether it only rounds
};

// Divides numbers under 2^31 by a multiplication, since a division would delay the first load.
struct Divisor { u32 value, factor, shift; };

// How a batch of products is cut into work tiles, and their order; see `locate`.
struct Raster {
    i64 sides[2], k;
    i64 split_depth;  // the part of k in each split, a whole number of k tiles
    u32 work_tiles, tiles_n, whole_groups;
    Divisor inner_items, splits, tiles, group_tiles, group_rows, last_group_rows;
};

struct Params {
    Input inputs[2];
    Epilogue epilogue;
    Raster raster;
    i64 batch[2];
};

// The scales of 8-bit inputs: for A as m x blocks of k, and for B as blocks of k x its own columns. Column j
// of B, or of up, has column (first + j step) >> block_log2 of those. An absent matrix has no data.
struct Scales {
    Matrix a, b;
    u64 firsts[2];
    u32 step, block_log2;
};

// The rows at which the groups end, which are not checked. Each item of the inner batch is then a group.
struct Groups {
    const int* ends;
    i64 stride;
    u32 count;  // 0 if the rows are not grouped
};

struct DirectParams {
    Params product;
    Scales scales;
    Groups groups;
    u32 dtypes[2];
};

struct Repack {
    const void* from;
    void* to;
    i64 batch_strides[2], line_stride, step;  // of the source
    i64 lines, length;
    i64 item_stride, pitch;  // of the copy
    u32 inner_items, tiles_down, tiles_along;
    u32 gated;  // whether to leave 8 lines free after every 8
};

struct Sighting { u32 sm, cycles; };

struct Survey {
    Sighting* sightings;
    u32* line;  // zero, and left so
};

struct alignas(64) TensorMap { u64 opaque[16]; };

// How `wgmma.cu` loads one input. The blocks of a cluster that need the same tile each load a share
// of its lines, and multicast it to all of them.
//
// TMA is slow to fill lines outside the matrix. So a side shorter than the tile loads only what it
// has, and a tile that would overhang is moved back to start at `last`, overlapping its neighbour.
struct TmaLoad {
    u32 offset;        // the bytes before it in a stage
    u32 share_lines;   // the lines of one block's share
    u32 boxes, bytes;  // what arrives for each k tile
    int last;
    u32 multicast;       // the mask of the blocks that share with block 0, or none
    u32 batch_masks[2];  // 0 for an axis that it is broadcast along
    u32 gated, read_once;
    u32 prefetched;  // the k tiles that are asked of L2 while the kernel before still runs
};

// The work tiles that two clusters share, so that no cluster is idle; see `TileScheduler`.
struct StreamK {
    void* partials;
    u64 token;  // marks a partial sum as written; it is random, so that scratch memory needs no clearing
    u32 tiles;  // 0 without stream-K
    u32 head;   // the k tiles of each that a helper takes
};

// How `wgmma.cu` gets its accumulators to C; see `wgmma_store.cuh`.
struct Store {
    i64 pitch;        // the bytes between lines of C
    u32 transposed;   // whether C is contiguous down the tile's columns
    u32 swapped;      // whether the biases and the gate run down the tile's columns
    u32 is_scaled;    // whether there is a bias, or an alpha other than 1
    u32 has_addend;   // whether it adds the old C or the residual
    u32 has_beta;
    u32 addend_masks[2];  // 0 for a batch axis that the addend is broadcast along
    u32 word_bytes;   // 16, 4 or 2: what the start and the end of each line of C are multiples of
    u32 buffers;      // for each consumer: 1, or up to 4 to fetch an addend ahead
    u32 evict_first;  // whether L2 should drop C first
};

constexpr u32 MOST_CLUSTERS = 144;

// The raster counts the tiles of whole clusters.
struct WgmmaParams {
    TensorMap maps[3];  // of A, B and the addend
    Epilogue epilogue;
    Raster raster;
    TmaLoad loads[2];
    StreamK stream_k;
    Store store;
    Divisor stages;
    u32 stage_bytes;
    u32 width;            // of a tile
    u32 width_index;      // among the kernel's widths
    u32 cluster_log2[2];  // the blocks of a cluster along m and n
    u32 cluster_splits;   // and along k
    u32 block_depth;      // the part of k that each of those takes
    u32 allows_next;      // whether the next kernel may start early
    u32 has_affinity;
    u8 affinity[MOST_CLUSTERS];  // the place of each cluster in a wave; see `src/launch/topology.rs`
};
