// What the kernels share. Device code is C++17 and sees only the PTO instruction set.
#pragma once

#include <stdint.h>

#include <type_traits>

#include <pto/pto-inst.hpp>

// Only bisheng parses the launch syntax, and only a device reaches its memory through a plain pointer.
// The simulator's header brings its own definitions.
#ifndef CROSSGEMM_ON
#define CROSSGEMM_ON(blocks, stream, ...) __VA_ARGS__<<<blocks, nullptr, stream>>>
#define CROSSGEMM_REACH(pointer, writes) (pointer)
#endif

namespace crossgemm {

// Numbered as `TYPES` and `ACTIVATIONS` in src/kernel.rs, and followed by their count. Code that tells
// them apart asserts the count, so that a new one is not taken for an old one.
enum : int { kF16, kBf16, kF32, kI8, kI32, kTypes };
enum : int { kNone, kRelu, kGelu, kSilu, kGeluTanh, kSwigluOai, kActivations };

// A batch of row-major matrices. Pitches count elements.
struct MatrixLayout {
    int64_t dtype, rowPitch, batchPitch;
};

// If a kernel is given the groups' ends, each item of its batch has only its group's rows. The groups
// that have rows take slots 0, 1, 2 and so on, and a launch covers some of those slots.
struct Groups {
    int64_t endsPitch;
    int64_t firstSlot, slots;
};

// bisheng compiles a source once for the host and once for each kind of core.
#if defined(__DAV_CUBE__) || defined(__DAV_VEC__)

using Extent = pto::Shape<1, 1, 1, pto::DYNAMIC, pto::DYNAMIC>;
using RowPitch = pto::Stride<1, 1, 1, pto::DYNAMIC, 1>;
using ColumnPitch = pto::Stride<1, 1, 1, 1, pto::DYNAMIC>;

template <typename T>
using RowMajor = pto::GlobalTensor<T, Extent, RowPitch, pto::Layout::ND>;
template <typename T>
using ColumnMajor = pto::GlobalTensor<T, Extent, ColumnPitch, pto::Layout::DN>;

AICORE inline int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }
AICORE inline int64_t Max(int64_t a, int64_t b) { return a > b ? a : b; }
AICORE inline int64_t Blocks(int64_t length, int64_t block) { return (length + block - 1) / block; }
AICORE inline event_t Flag(uint32_t id) { return static_cast<event_t>(id); }

// The scalar unit's access to global memory.
template <typename T>
AICORE inline T Read(__gm__ T* from) { return *CROSSGEMM_REACH(from, false); }
template <typename T>
AICORE inline void Write(__gm__ T* to, T value) { *CROSSGEMM_REACH(to, true) = value; }

// One tile of a batch of matrices.
struct TileCoord {
    int64_t item, row, col;
    uint32_t rows, cols;
};

// Numbers the tiles of a batch of m x n matrices, item by item and down the columns. With `ends`,
// the items are groups of the rows of one matrix.
class Tiles {
public:
    AICORE Tiles(__gm__ uint8_t* ends, const Groups& groups, int64_t batch, int64_t m, int64_t n, int64_t tileRows,
                 int64_t tileCols)
        : ends((__gm__ int32_t*)ends), groups(groups), batch(batch), m(m), n(n), tileRows(tileRows), tileCols(tileCols)
    {
    }

    // Returns false past the last tile. `index` must not fall from one call to the next.
    AICORE bool Find(int64_t index, TileCoord& tile)
    {
        const int64_t across = Blocks(n, tileCols);
        if (ends == nullptr) {
            end = m;
            down = Blocks(m, tileRows);
            item = slot = index / (down * across);
            firstTile = item * down * across;
        }
        while (index >= firstTile + down * across && ++item < batch) {
            firstTile += down * across;
            begin = end;
            // The ends are the caller's, and nothing has checked them.
            end = Min(Max(Read(ends + item * groups.endsPitch), begin), m);
            slot += end > begin;
            down = Slot() >= 0 && Slot() < groups.slots ? Blocks(end - begin, tileRows) : 0;
        }
        if (item >= batch) {
            return false;
        }
        tile.item = item;
        tile.row = begin + (index - firstTile) % down * tileRows;
        tile.col = (index - firstTile) / down * tileCols;
        tile.rows = Min(tileRows, end - tile.row);
        tile.cols = Min(tileCols, n - tile.col);
        return true;
    }

    // The last tile's slot among those of this launch; without groups, its item.
    AICORE int64_t Slot() const { return slot - groups.firstSlot; }

private:
    __gm__ int32_t* ends;
    Groups groups;
    int64_t batch, m, n, tileRows, tileCols;
    int64_t item = -1, slot = -1, begin = 0, end = 0, down = 0, firstTile = 0;
};

// A core keeps the modes that the previous kernel left in it.
AICORE inline void ResetModes()
{
    constexpr int kHf32 = 46;             // 1 cuts the cube's f32 inputs to 11 bits
    constexpr int kKeepInfAndNan = 48;    // 0 saturates infinity and turns NaN into 0
    constexpr int kSaturateIntegers = 53; // 0 wraps
    set_ctrl(sbitset0(sbitset0(sbitset1(get_ctrl(), kKeepInfAndNan), kHf32), kSaturateIntegers));
    set_atomic_none();
    set_mask_norm();
}

#endif

#if defined(__DAV_VEC__)

// A block is one vector core or two, depending on how the compiler classed the kernel.
AICORE inline int64_t Worker(int64_t blocks) { return get_subblockid() * blocks + get_block_idx(); }
AICORE inline int64_t Workers(int64_t blocks) { return blocks * get_subblockdim(); }

#endif

} // namespace crossgemm
