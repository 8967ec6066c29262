// Turns codes of 8 or 4 bits into f16, bf16 or f32 for the cube, on the vector cores:
//
//   out = (codebook[code] + before) * scale + after,  rounded once from f32.
//
// The codes are a row-major matrix of bytes, in which k runs down or across; `out` lies the same way.
// With two codes to a byte, k runs down, and the two halves of a byte belong to successive rows.
// `codebooks` has 256 values for each code in a byte, indexed by the whole byte.
//
// A null `scales`, `before` or `after` is left out. The last two are laid out as the scales are, and
// need k to run down.
#include "tiles.hpp"

namespace crossgemm {

struct WidenArgs {
    int64_t batch, k, lines;
    // Of a stack, only the matrices that meet some of the m rows of A are widened, each into its slot.
    Groups groups;
    int64_t m;
    MatrixLayout codes, out;
    ScaleLayout scale;
    int64_t kRunsAcross, codesPerByte;
    int64_t scaleLength; // the elements along k that share a scale
    int64_t blocks;
};

#if defined(__DAV_VEC__)
namespace {

static_assert(kCols == 256, "a codebook is one row");

constexpr uint32_t kValues = kWork;
constexpr uint32_t kIndices = kWork + kTileBytes;
constexpr uint32_t kScales = kWork + 2 * kTileBytes;
constexpr uint32_t kShifts = kScales + kRowBytes;
constexpr uint32_t kCodebooks = kShifts + kRowBytes;

struct Memory {
    __gm__ uint8_t* codes;
    __gm__ uint8_t* scales;
    __gm__ uint8_t* before;
    __gm__ uint8_t* after;
    __gm__ uint8_t* out;
};

// Widens one tile of bytes, which lies within block `kBlock` of k, into matrix `slot` of the output.
AICORE inline void Widen(Transfers& io, const Memory& m, const WidenArgs& w, const TileCoord& p, int64_t kBlock,
                         int64_t slot)
{
    // No instruction turns a byte into an i32 in one step.
    Block<half> bytes = At<half>(kValues, p.rows, p.cols);
    Block<int32_t> allIndices = At<int32_t>(kIndices, p.rows, p.cols);
    io.FetchAs<uint8_t, half, kRows>(bytes, m.codes, w.codes, p);
    Convert<int32_t, half, kRows>(allIndices, bytes);

    Row scales = At<float, 1>(kScales, 1, p.cols);
    Row shifts = At<float, 1>(kShifts, 1, p.cols);
    if (m.scales != nullptr && !w.kRunsAcross) {
        ColumnScales(io, kScales, ScalesOf(m.scales, w.scale, p.item, kBlock), w.scale, p);
    }
    if (m.before != nullptr || m.after != nullptr) {
        __gm__ uint8_t* given = m.before != nullptr ? m.before : m.after;
        ColumnScales(io, kShifts, ScalesOf(given, w.scale, p.item, kBlock), w.scale, p);
    }

    for (int64_t part = 0; part < w.codesPerByte; ++part) {
        // The last byte of an odd k holds one code.
        const uint32_t rows = w.kRunsAcross ? p.rows : Min(p.rows, Blocks(w.k - part, w.codesPerByte) - p.row);
        if (rows == 0) {
            break;
        }
        Block<float> values = At<float>(kValues, rows, p.cols);
        Block<int32_t> indices = At<int32_t>(kIndices, rows, p.cols);
        Row codebook = At<float, 1>(kCodebooks + part * kRowBytes, 1, kCols);
        // The last tile is scratch space, which only 16-bit values use.
        IN_ORDER(TGATHER(values, codebook, indices, indices));
        if (m.before != nullptr) {
            IN_ORDER(TCOLEXPANDADD(values, values, shifts));
        }
        if (m.scales != nullptr && w.kRunsAcross) {
            ScaleRows(kValues, ScalesOf(m.scales, w.scale, p.item, kBlock), w.scale, p);
        } else if (m.scales != nullptr) {
            IN_ORDER(TCOLEXPANDMUL(values, values, scales));
        }
        if (m.after != nullptr) {
            IN_ORDER(TCOLEXPANDADD(values, values, shifts));
        }
        const MatrixLayout spaced = {w.out.dtype, w.out.rowPitch * w.codesPerByte, w.out.batchPitch};
        io.Put<float>(m.out, spaced, TileCoord{slot, p.row, p.col + part * w.out.rowPitch, rows, p.cols}, values);
    }
}

AICORE inline void WidenAll(Transfers& io, const Memory& memory, __gm__ uint8_t* ends, const WidenArgs& w)
{
    const int64_t tileDepth = w.kRunsAcross ? kCols : kRows;
    const int64_t tileLines = w.kRunsAcross ? kRows : kCols;
    // These count bytes along k. No tile crosses from one scale to the next.
    const int64_t depth = Blocks(w.k, w.codesPerByte);
    const int64_t blockDepth = Blocks(w.scaleLength, w.codesPerByte);
    const int64_t perBlock = Blocks(blockDepth, tileDepth);
    const int64_t strips = Blocks(w.lines, tileLines);

    // To `Tiles`, each matrix is one row of tiles that are all of its rows high and one column wide.
    Tiles tiles(ends, w.groups, w.batch, w.m, Blocks(depth, blockDepth) * perBlock * strips, w.m, 1);
    TileCoord found;
    for (int64_t index = Worker(w.blocks); tiles.Find(index, found); index += Workers(w.blocks)) {
        const int64_t line = found.col % strips * tileLines;
        const int64_t kBlock = found.col / strips / perBlock;
        const int64_t start = kBlock * blockDepth + found.col / strips % perBlock * tileDepth;
        const int64_t deep = Min(tileDepth, Min(depth, (kBlock + 1) * blockDepth) - start);
        const uint32_t wide = Min(tileLines, w.lines - line);
        if (deep > 0) {
            const TileCoord p = w.kRunsAcross ? TileCoord{found.item, line, start, wide, uint32_t(deep)}
                                              : TileCoord{found.item, start, line, uint32_t(deep), wide};
            Widen(io, memory, w, p, kBlock, tiles.Slot());
        }
    }
}

} // namespace
#endif

} // namespace crossgemm

__global__ AICORE void CrossgemmWiden(__gm__ uint8_t* codes, __gm__ uint8_t* codebooks, __gm__ uint8_t* scales,
                                      __gm__ uint8_t* before, __gm__ uint8_t* after, __gm__ uint8_t* ends,
                                      __gm__ uint8_t* out, crossgemm::WidenArgs w)
{
#if defined(__DAV_VEC__)
    using namespace crossgemm;
    Transfers io;
    io.Begin();
    for (int64_t part = 0; part < w.codesPerByte; ++part) {
        Row codebook = At<float, 1>(kCodebooks + part * kRowBytes, 1, kCols);
        io.FetchRow(codebook, (__gm__ float*)codebooks + part * kCols);
    }
    WidenAll(io, Memory{codes, scales, before, after, out}, ends, w);
    io.End();
#endif
}

extern "C" void crossgemm_launch(uint32_t blocks, void* stream, uint8_t* const* m, const crossgemm::WidenArgs* w)
{
    CROSSGEMM_ON(blocks, stream, CrossgemmWiden)(m[0], m[1], m[2], m[3], m[4], m[5], m[6], *w);
}
