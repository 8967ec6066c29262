// Element types and the order of tiles, shared by every kernel. Nothing here needs a toolkit header.
#pragma once
#include "params.cuh"

#define DEVICE __device__ __forceinline__

struct f16 { u16 bits; };
struct bf16 { u16 bits; };
typedef signed char i8;
struct f8e4m3 { u8 bits; };
struct f8e5m2 { u8 bits; };

// The type that the kernel reads.
typedef ELEMENT T;

// The value of an element in its accumulator's type.
DEVICE float widen(f16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}
DEVICE float widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE float widen(f8e5m2 x) { return widen(f16{u16(x.bits << 8)}); }
// Its bits, moved to f16's sign and the end of its exponent, are 2^8 times too small.
DEVICE float widen(f8e4m3 x) { return 256 * widen(f16{u16((x.bits & 0x7f) == 0x7f ? 0x7fff : i8(x.bits) * 128 & 0xbf80)}); }
DEVICE float widen(float x) { return x; }
DEVICE double widen(double x) { return x; }
DEVICE int widen(i8 x) { return x; }
DEVICE int widen(int x) { return x; }

template <class T> using Accumulator = decltype(widen(T()));

template <class A, class B> constexpr bool IS_SAME = false;
template <class A> constexpr bool IS_SAME<A, A> = true;

// N elements that move in one access, or in as few as can be.
template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vector { T at[N]; };

// Calls `body` with `index`, which lies in [FIRST, END), as the compile-time constant `VALUE` of its
// argument's type. Registers cannot be indexed at run time, so code branches to a copy for each index.
template <int N> struct Constant { static constexpr int VALUE = N; };
template <int FIRST, int END, class Body> DEVICE void with_constant(int index, Body body) {
    if constexpr (END - FIRST == 1) body(Constant<FIRST>());
    else if (index < (FIRST + END) / 2) with_constant<FIRST, (FIRST + END) / 2>(index, body);
    else with_constant<(FIRST + END) / 2, END>(index, body);
}

DEVICE u32 quotient(u32 number, const Divisor& divisor) { return u32(u64(number) * divisor.factor >> divisor.shift); }

// One product of the batch.
struct Item {
    i64 outer, inner;
    DEVICE i64 offset(const i64 (&strides)[2]) const { return outer * strides[0] + inner * strides[1]; }
};

// The elements of k that share a scale.
constexpr int SCALE_BLOCK = 128;

// The scale of a row of A, or of a column of B or of up, for one block of k.
static __device__ const float NO_SCALE = 1;
DEVICE const float* scale_at(const Matrix& scales, Item item, i64 row, i64 col) {
    return scales.data ? static_cast<const float*>(scales.data) + item.offset(scales.batch_strides) + row * scales.row_stride + col * scales.col_stride : &NO_SCALE;
}
DEVICE const float* b_scale_at(const Scales& s, Item item, i64 block, i64 col, bool is_up) {
    return scale_at(s.b, item, block, (s.firsts[is_up] + col * s.step) >> s.block_log2);
}

// The group of a row, or their count if it is past the last. That is the first to end after the row.
DEVICE u32 group_of(const Groups& groups, i64 row) {
    u32 group = 0;
    while (group < groups.count && groups.ends[group * groups.stride] <= row) ++group;
    return group;
}

// One tile of C, for one split of k.
struct WorkTile {
    Item item;
    u32 split, tile_m, tile_n;
    i64 k_begin, depth;
};

// Tiles run down a group of tile rows, then across it, and back along the next group. Those in
// flight together then form a near-square patch, whose panels of A and B stay in L2.
DEVICE WorkTile locate(const Raster& raster, u32 index) {
    WorkTile work;
    u32 matrix = quotient(index, raster.tiles), item = quotient(matrix, raster.splits), outer = quotient(item, raster.inner_items);
    work.item = {outer, item - outer * raster.inner_items.value};
    work.split = matrix - item * raster.splits.value;
    work.k_begin = work.split * raster.split_depth;
    work.depth = min(raster.split_depth, raster.k - work.k_begin);
    u32 tile = index - matrix * raster.tiles.value, group = quotient(tile, raster.group_tiles);
    u32 rest = tile - group * raster.group_tiles.value;
    Divisor rows = group < raster.whole_groups ? raster.group_rows : raster.last_group_rows;
    u32 across = quotient(rest, rows);
    work.tile_m = group * raster.group_rows.value + rest - across * rows.value;
    work.tile_n = group & 1 ? raster.tiles_n - 1 - across : across;
    return work;
}

// A gated input has line `index` of the gate at `gate_line(index)`, and that of up GATE_LINES later.
constexpr int GATE_LINES = 8;
template <class I> DEVICE I gate_line(I index) { return index + (index & ~I(GATE_LINES - 1)); }
template <class I> DEVICE I gate_index(I line) { return (line >> 1 & ~I(GATE_LINES - 1)) + (line & (GATE_LINES - 1)); }
template <class I> DEVICE bool is_up(I line) { return line & GATE_LINES; }

// A value that the compiler must take as it comes. It would otherwise work it out again in each turn of a
// loop, or hold everything that follows from it.
template <class V> DEVICE V opaque(V value) {
    if constexpr (sizeof(V) == 8) asm volatile("" : "+l"(value));
    else asm volatile("" : "+r"(value));
    return value;
}

// An opaque copy. Otherwise the compiler would merge the branches of `with_constant`, and spill the
// accumulators to do so.
DEVICE void copy_register(float& to, float from) { asm volatile("mov.b32 %0, %1;" : "=f"(to) : "f"(from)); }
DEVICE void copy_register(int& to, int from) { asm volatile("mov.b32 %0, %1;" : "=r"(to) : "r"(from)); }

// `threadIdx.x`, read anew. Inside a loop, this keeps the compiler from working out beforehand all that
// follows from it, which would take registers from the accumulators.
DEVICE u32 thread_index() {
    u32 index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    return index;
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Programmatic dependent launch: from sm_90 a kernel may start while the one before it in the stream
// still runs, once that one allows it. It must not touch global memory before it has waited.
DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
DEVICE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
DEVICE void follow_earlier_kernels() { await_earlier_kernels(), allow_next_kernel(); }
