// Copies a strided array on the vector cores, for layouts that the cube cannot read or write.
//
// The array is extent[0] x extent[1] x extent[2] runs of `width` adjacent bytes. Pitches are signed
// and count bytes.
#include "common.hpp"

namespace crossgemm {

struct RepackArgs {
    int64_t extent[3];
    int64_t sourcePitch[3];
    int64_t targetPitch[3];
    int64_t width;
    // Whether one transfer may step along the last axis: its gaps are unsigned 32-bit fields.
    int64_t burst;
    int64_t blocks;
};

#if defined(__DAV_VEC__)
namespace {

using namespace pto;

constexpr int kSlotBytes = 64 * 1024;

// Each run takes one row of `kWidth` bytes in the unified buffer.
template <int kWidth>
AICORE inline void Copy(__gm__ uint8_t* source, __gm__ uint8_t* target, const RepackArgs& r)
{
    constexpr int kRuns = kSlotBytes / kWidth;
    const int64_t runsAtOnce = r.burst ? kRuns : 1;
    const int64_t across = Blocks(r.width, kWidth);
    const int64_t down = Blocks(r.extent[2], runsAtOnce);
    const int64_t pieces = r.extent[0] * r.extent[1] * down * across;

    for (uint32_t slot = 0; slot < 2; ++slot) {
        set_flag(PIPE_MTE3, PIPE_MTE2, Flag(slot));
    }
    uint32_t next = 0;
    for (int64_t piece = Worker(r.blocks); piece < pieces; piece += Workers(r.blocks), next ^= 1) {
        const int64_t byte = piece % across * kWidth;
        const int64_t k = piece / across % down * runsAtOnce;
        const int64_t j = piece / across / down % r.extent[1];
        const int64_t i = piece / across / down / r.extent[1];
        const uint32_t runs = Min(runsAtOnce, r.extent[2] - k);
        const uint32_t bytes = Min(kWidth, r.width - byte);
        RowMajor<uint8_t> from(source + i * r.sourcePitch[0] + j * r.sourcePitch[1] + k * r.sourcePitch[2] + byte,
                               Extent(runs, bytes), RowPitch(r.burst ? r.sourcePitch[2] : bytes));
        RowMajor<uint8_t> to(target + i * r.targetPitch[0] + j * r.targetPitch[1] + k * r.targetPitch[2] + byte,
                             Extent(runs, bytes), RowPitch(r.burst ? r.targetPitch[2] : bytes));
        Tile<TileType::Vec, uint8_t, kRuns, kWidth, BLayout::RowMajor, DYNAMIC, DYNAMIC> tile(runs, bytes);
        TASSIGN(tile, next * kSlotBytes);

        wait_flag(PIPE_MTE3, PIPE_MTE2, Flag(next));
        TLOAD(tile, from);
        set_flag(PIPE_MTE2, PIPE_MTE3, Flag(next));

        wait_flag(PIPE_MTE2, PIPE_MTE3, Flag(next));
        TSTORE(to, tile);
        set_flag(PIPE_MTE3, PIPE_MTE2, Flag(next));
    }
    for (uint32_t slot = 0; slot < 2; ++slot) {
        wait_flag(PIPE_MTE3, PIPE_MTE2, Flag(slot));
    }
}

} // namespace
#endif

} // namespace crossgemm

__global__ AICORE void CrossgemmRepack(__gm__ uint8_t* source, __gm__ uint8_t* target, crossgemm::RepackArgs r)
{
#if defined(__DAV_VEC__)
    crossgemm::ResetModes();
    if (r.width <= 32) {
        crossgemm::Copy<32>(source, target, r);
    } else {
        crossgemm::Copy<2048>(source, target, r);
    }
#endif
}

extern "C" void crossgemm_launch(uint32_t blocks, void* stream, uint8_t* const* memory,
                                 const crossgemm::RepackArgs* r)
{
    CROSSGEMM_ON(blocks, stream, CrossgemmRepack)(memory[0], memory[1], *r);
}
