// The parameters of the kernels of a reproducible product. A test holds each structure to its twin
// in `src/params/reproducible.rs`.
#pragma once
#include "params.cuh"

constexpr int MOST_MODULI = 16;

// Rows of A or columns of B, in each of some items of the batch.
struct Lines {
    const void* data;
    i64 item_stride, line_stride, k_stride;
    int* shifts;
    u32 items, lines;
};

// The integers of the few lines, in the order that gives each thread of the DOTS form vector loads.
struct Partners {
    int* integers;
    u32 count, item_stride, pitch;
    u32 depth_log2;  // of the DOTS form
};

// Where the DOTS form leaves the residues of its sums.
struct Dots {
    int* sums;
    u32 plane, item_stride, line_stride, partner_stride;
    u32 count, moduli[8];
};

struct Measure {
    Lines input;
    i64 k;
    u32 lines_log2;  // the lines of a block
    u32 depth_log2;  // the threads of a line
    u32 k_major;     // whether neighbouring threads take neighbours in k, or neighbouring lines
    int width;
    Partners partners;
    Dots dots;
};

// An integer's residue comes from a dot product of its bytes with the residues of their places.
struct Residue {
    u32 places[2];   // a byte for each
    u32 offset;      // makes up for the flipped sign bit, and adds 128
    u32 modulus;
    u32 reciprocal;  // 2^32 over the modulus, rounded up
};

struct Slice {
    Lines input;
    u8* slices;
    u32 plane, item_stride, pitch;  // of the slices
    u32 depth, tiles_down, tiles_along;
    u32 k_major;  // whether the input is read along k, or across it
    u32 count;
    Residue residues[MOST_MODULI];
};

struct Modulus {
    u64 weight[2];
    double fraction;
    int value;
};

struct Combine {
    Lines inputs[2];
    Epilogue epilogue;
    int* sums;
    i64 k;
    u64 range[2];
    u32 plane, groups;  // of the sums: the elements of a modulus, and the fours of a row
    u32 input_type;
    u32 reduces;  // whether only to make the sums small, so that more can be added to them
    Modulus moduli[MOST_MODULI];
};
