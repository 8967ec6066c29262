// What the vector kernels share: tiles of TILE_ROWS x TILE_COLS elements in the unified buffer, and
// their way in and out of it.
//
//   global --TLOAD--> two input slots --widen--> work --round--> one output slot --TSTORE--> global
//           (MTE2)                      (V)             (V)                       (MTE3)
#pragma once

#include "common.hpp"

namespace crossgemm {

// Line j (a row of A or a column of B) has its scale at (first + j * step) / block, times `pitch`.
// Where a kernel applies a block of 1 to a tile's columns, the host has made step and pitch 1.
struct ScaleLayout {
    int64_t batchPitch, kPitch, pitch;
    int64_t first, step, block;
};

#if defined(__DAV_VEC__)
namespace {

using namespace pto;

static_assert(kTypes == 5, "handle the new type in Fetch and Put");

constexpr int kRows = TILE_ROWS;
constexpr int kCols = TILE_COLS;
constexpr uint32_t kRowBytes = kCols * 4;
constexpr uint32_t kTileBytes = kRows * kRowBytes;

// The unified buffer starts with the two input slots. A kernel's own tiles follow the output slot.
constexpr uint32_t kOutput = 2 * kTileBytes;
constexpr uint32_t kWork = 3 * kTileBytes;

template <typename T, int kHeight = kRows>
using Block = Tile<TileType::Vec, T, kHeight, kCols, BLayout::RowMajor, DYNAMIC, DYNAMIC>;
using Row = Block<float, 1>;

// Vector instructions overlap unless a barrier parts them, and here nearly each needs the one before.
AICORE inline void Drain() { pipe_barrier(PIPE_V); }
#define IN_ORDER(...) (__VA_ARGS__, Drain())

template <typename T, int kHeight = kRows>
AICORE inline Block<T, kHeight> At(uint32_t address, uint32_t rows, uint32_t cols)
{
    Block<T, kHeight> block(rows, cols);
    TASSIGN(block, address);
    return block;
}

template <typename T>
AICORE inline RowMajor<T> Window(__gm__ uint8_t* matrix, const MatrixLayout& layout, const TileCoord& p)
{
    return RowMajor<T>((__gm__ T*)matrix + p.item * layout.batchPitch + p.row * layout.rowPitch + p.col,
                       Extent(p.rows, p.cols), RowPitch(layout.rowPitch));
}

template <typename Acc, typename T, int kHeight>
AICORE inline void Convert(Block<Acc, kHeight>& to, Block<T, kHeight>& from)
{
    if constexpr (std::is_same_v<Acc, T> && std::is_same_v<T, float>) {
        IN_ORDER(TMULS(to, from, 1.0f));
    } else if constexpr (std::is_same_v<Acc, T>) {
        IN_ORDER(TADDS(to, from, 0));
    } else {
        const bool isExact = sizeof(Acc) > sizeof(T) && !std::is_same_v<Acc, int32_t>;
        IN_ORDER(TCVT(to, from, isExact ? RoundMode::CAST_NONE : RoundMode::CAST_RINT));
    }
}

// The transfers of one core, between Begin and End.
class Transfers {
public:
    AICORE void Begin()
    {
        ResetModes();
        set_vector_mask(-1, -1);
        for (uint32_t slot = 0; slot < 2; ++slot) {
            set_flag(PIPE_V, PIPE_MTE2, Flag(slot));
        }
        set_flag(PIPE_MTE3, PIPE_V, Flag(0));
    }

    AICORE void End()
    {
        for (uint32_t slot = 0; slot < 2; ++slot) {
            wait_flag(PIPE_V, PIPE_MTE2, Flag(slot));
        }
        wait_flag(PIPE_MTE3, PIPE_V, Flag(0));
    }

    // Fills `to` from a matrix of T.
    template <typename T, typename Acc, int kHeight>
    AICORE void FetchAs(Block<Acc, kHeight>& to, __gm__ uint8_t* matrix, const MatrixLayout& layout, const TileCoord& p)
    {
        Block<T, kHeight> stored = At<T, kHeight>(next * kTileBytes, p.rows, p.cols);
        RowMajor<T> window = Window<T>(matrix, layout, p);
        wait_flag(PIPE_V, PIPE_MTE2, Flag(next));
        TLOAD(stored, window);
        set_flag(PIPE_MTE2, PIPE_V, Flag(next));

        wait_flag(PIPE_MTE2, PIPE_V, Flag(next));
        Convert<Acc, T, kHeight>(to, stored);
        set_flag(PIPE_V, PIPE_MTE2, Flag(next));
        next ^= 1;
    }

    // The same for the type that the layout names. Only i32 goes into an integer tile.
    template <typename Acc, int kHeight>
    AICORE void Fetch(Block<Acc, kHeight>& to, __gm__ uint8_t* matrix, const MatrixLayout& layout, const TileCoord& p)
    {
        if constexpr (std::is_same_v<Acc, float>) {
            if (layout.dtype == kF16) {
                return FetchAs<half, Acc, kHeight>(to, matrix, layout, p);
            } else if (layout.dtype == kBf16) {
                return FetchAs<bfloat16_t, Acc, kHeight>(to, matrix, layout, p);
            } else if (layout.dtype == kF32) {
                return FetchAs<float, Acc, kHeight>(to, matrix, layout, p);
            }
        }
        FetchAs<int32_t, Acc, kHeight>(to, matrix, layout, p);
    }

    // Fills `to` from adjacent f32 values.
    AICORE void FetchRow(Row& to, __gm__ float* first)
    {
        const TileCoord all = {0, 0, 0, 1, uint32_t(to.GetValidCol())};
        FetchAs<float, float, 1>(to, (__gm__ uint8_t*)first, MatrixLayout{kF32, kCols, 0}, all);
    }

    // Rounds `from` into a matrix.
    template <typename Acc>
    AICORE void Put(__gm__ uint8_t* matrix, const MatrixLayout& layout, const TileCoord& p, Block<Acc>& from)
    {
        if constexpr (std::is_same_v<Acc, float>) {
            if (layout.dtype == kF16) {
                return PutAs<half, Acc>(matrix, layout, p, from);
            } else if (layout.dtype == kBf16) {
                return PutAs<bfloat16_t, Acc>(matrix, layout, p, from);
            }
        }
        PutAs<Acc, Acc>(matrix, layout, p, from);
    }

private:
    uint32_t next = 0;

    template <typename T, typename Acc>
    AICORE void PutAs(__gm__ uint8_t* matrix, const MatrixLayout& layout, const TileCoord& p, Block<Acc>& from)
    {
        Block<T> stored = At<T>(kOutput, p.rows, p.cols);
        RowMajor<T> window = Window<T>(matrix, layout, p);
        wait_flag(PIPE_MTE3, PIPE_V, Flag(0));
        Convert<T, Acc, kRows>(stored, from);
        set_flag(PIPE_V, PIPE_MTE3, Flag(0));

        wait_flag(PIPE_V, PIPE_MTE3, Flag(0));
        TSTORE(window, stored);
        set_flag(PIPE_MTE3, PIPE_V, Flag(0));
    }
};

// The scales of one item and one block of k.
AICORE inline __gm__ float* ScalesOf(__gm__ uint8_t* scales, const ScaleLayout& s, int64_t item, int64_t kBlock)
{
    return (__gm__ float*)scales + item * s.batchPitch + kBlock * s.kPitch;
}

// Multiplies each row of the tile at `address` by its scale.
AICORE inline void ScaleRows(uint32_t address, __gm__ float* scales, const ScaleLayout& s, const TileCoord& p)
{
    for (uint32_t i = 0; i < p.rows; ++i) {
        Row row = At<float, 1>(address + i * kRowBytes, 1, p.cols);
        const float scale = Read(scales + (s.first + (p.row + i) * s.step) / s.block * s.pitch);
        TMULS(row, row, scale);
    }
    Drain();
}

// The scales of a tile's columns, as a row at `address`.
AICORE inline Row ColumnScales(Transfers& io, uint32_t address, __gm__ float* scales, const ScaleLayout& s,
                               const TileCoord& p)
{
    Row row = At<float, 1>(address, 1, p.cols);
    if (s.block == 1) {
        io.FetchRow(row, scales + s.first + p.col);
        return row;
    }
    // An instruction starts on a 32-byte boundary, so each block is filled from the row's start,
    // the last one first.
    for (int64_t end = p.cols; end > 0;) {
        const int64_t block = (s.first + (p.col + end - 1) * s.step) / s.block;
        Row front = At<float, 1>(address, 1, end);
        IN_ORDER(TEXPANDS(front, Read(scales + block * s.pitch)));
        end = Blocks(Max(block * s.block - s.first, 0), s.step) - p.col;
    }
    return row;
}

} // namespace
#endif

} // namespace crossgemm
