// Puts the columns of A in the order of reordered weights (GPTQ's act-order), on the vector cores:
//
//   out[i][p] = table[picks[p]], plus the old out[i][p] if `adds`,
//
// where the table is kHead minus zeros and then the first `span` elements of source[i].
//
// TGATHER picks from the unified buffer, which has room for kSpan elements. A longer row takes a launch
// for each span. A place whose column is in another span picks minus zero, and adding that changes
// nothing, not even the sign of a zero. `picks` is i32, with a row of k for each item or group.
#include "tiles.hpp"

namespace crossgemm {

constexpr int kSpan = 32768;
constexpr int kHead = 8; // an instruction starts on a 32-byte boundary

struct ReorderArgs {
    int64_t batch, m, k, span;
    Groups groups;
    MatrixLayout source, picks, out;
    int64_t adds;
    int64_t blocks;
};

#if defined(__DAV_VEC__)
namespace {

static_assert(kRows == 1 && kSpan % kCols == 0, "the table is filled with whole tiles of one row");

constexpr uint32_t kValues = kWork;
constexpr uint32_t kPicks = kWork + kTileBytes;
constexpr uint32_t kTable = kWork + 2 * kTileBytes;

using Table = Tile<TileType::Vec, float, 1, kHead + kSpan, BLayout::RowMajor, DYNAMIC, DYNAMIC>;

AICORE inline void ReorderRow(Transfers& io, __gm__ uint8_t* source, __gm__ uint8_t* picks, __gm__ uint8_t* out,
                              const ReorderArgs& r, int64_t item, int64_t row)
{
    for (int64_t col = 0; col < r.span; col += kCols) {
        const TileCoord p = {item, row, col, 1, uint32_t(Min(kCols, r.span - col))};
        Row part = At<float>(kTable + (kHead + col) * sizeof(float), 1, p.cols);
        io.Fetch<float, 1>(part, source, r.source, p);
    }
    Table table(1, kHead + r.span);
    TASSIGN(table, kTable);

    for (int64_t col = 0; col < r.k; col += kCols) {
        const TileCoord p = {item, row, col, 1, uint32_t(Min(kCols, r.k - col))};
        Row values = At<float>(kValues, 1, p.cols);
        Block<int32_t> indices = At<int32_t>(kPicks, 1, p.cols);
        io.Fetch<int32_t, 1>(indices, picks, r.picks, TileCoord{item, 0, col, 1, p.cols});
        // The last tile is scratch space, which only 16-bit values use.
        IN_ORDER(TGATHER(values, table, indices, indices));
        if (r.adds) {
            Row old = At<float>(kPicks, 1, p.cols);
            io.Fetch<float, 1>(old, out, r.out, p);
            IN_ORDER(TADD(values, values, old));
        }
        io.Put<float>(out, r.out, p, values);
    }
}

} // namespace
#endif

} // namespace crossgemm

__global__ AICORE void CrossgemmReorder(__gm__ uint8_t* source, __gm__ uint8_t* picks, __gm__ uint8_t* ends,
                                        __gm__ uint8_t* out, crossgemm::ReorderArgs r)
{
#if defined(__DAV_VEC__)
    using namespace crossgemm;
    Transfers io;
    io.Begin();
    Row head = At<float>(kTable, 1, kHead);
    IN_ORDER(TEXPANDS(head, -0.0f));
    // To `Tiles`, each row is one tile.
    Tiles rows(ends, r.groups, r.batch, r.m, 1, 1, 1);
    TileCoord p;
    for (int64_t index = Worker(r.blocks); rows.Find(index, p); index += Workers(r.blocks)) {
        ReorderRow(io, source, picks, out, r, p.item, p.row);
    }
    io.End();
#endif
}

extern "C" void crossgemm_launch(uint32_t blocks, void* stream, uint8_t* const* m, const crossgemm::ReorderArgs* r)
{
    CROSSGEMM_ON(blocks, stream, CrossgemmReorder)(m[0], m[1], m[2], m[3], *r);
}
