// What the kernels share. Device code is C++17 and sees only the PTO instruction set.
#pragma once

#include <stdint.h>

#include <type_traits>

#include <pto/pto-inst.hpp>

// Only bisheng parses the launch syntax; the simulator's header brings its own definition.
#ifndef CROSSGEMM_ON
#define CROSSGEMM_ON(blocks, stream, ...) __VA_ARGS__<<<blocks, nullptr, stream>>>
#endif

namespace crossgemm {

// Numbered as `TYPES` and `ACTIVATIONS` in src/kernel.rs, and followed by their count. Code that tells
// them apart asserts the count, so that a new one is not taken for an old one.
enum : int { kF16, kBf16, kF32, kI8, kI32, kTypes };
enum : int { kNone, kRelu, kGelu, kSilu, kActivations };

// A batch of row-major matrices. Pitches count elements.
struct MatrixLayout {
    int64_t dtype, rowPitch, batchPitch;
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
AICORE inline int64_t Blocks(int64_t length, int64_t block) { return (length + block - 1) / block; }
AICORE inline event_t Flag(uint32_t id) { return static_cast<event_t>(id); }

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
AICORE inline int64_t Worker() { return int64_t(get_block_idx()) * get_subblockdim() + get_subblockid(); }
AICORE inline int64_t Workers(int64_t blocks) { return blocks * get_subblockdim(); }

#endif

} // namespace crossgemm
