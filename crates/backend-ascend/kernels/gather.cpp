// Weighted sums of chosen rows, on the vector cores. A mixture sorts its tokens with it, and later
// adds up their experts' results:
//
//   out[i] = the sum over j, in order and in f32, of weights[i][j] * source[indices[i][j]]
//
// `indices` is dense i32, and a negative one adds nothing. `weights` is dense f32, or null for ones.
#include "tiles.hpp"

namespace crossgemm {

struct GatherArgs {
    int64_t m, n, terms;
    MatrixLayout source, out;
    int64_t blocks;
};

} // namespace crossgemm

__global__ AICORE void CrossgemmGather(__gm__ uint8_t* source, __gm__ uint8_t* indices, __gm__ uint8_t* weights,
                                       __gm__ uint8_t* out, crossgemm::GatherArgs g)
{
#if defined(__DAV_VEC__)
    using namespace crossgemm;
    static_assert(kRows == 1, "each row has its own sources");
    Transfers io;
    io.Begin();
    Tiles tiles(nullptr, Groups{}, 1, g.m, g.n, 1, kCols);
    TileCoord p;
    for (int64_t index = Worker(g.blocks); tiles.Find(index, p); index += Workers(g.blocks)) {
        Row sum = At<float>(kWork, 1, p.cols);
        Row term = At<float>(kWork + kTileBytes, 1, p.cols);
        IN_ORDER(TEXPANDS(sum, 0.0f));
        for (int64_t at = p.row * g.terms; at < (p.row + 1) * g.terms; ++at) {
            const int64_t row = Read((__gm__ int32_t*)indices + at);
            if (row < 0) {
                continue;
            }
            io.Fetch<float, 1>(term, source, g.source, TileCoord{0, row, p.col, 1, p.cols});
            if (weights != nullptr) {
                IN_ORDER(TMULS(term, term, Read((__gm__ float*)weights + at)));
            }
            IN_ORDER(TADD(sum, sum, term));
        }
        io.Put<float>(out, g.out, p, sum);
    }
    io.End();
#endif
}

extern "C" void crossgemm_launch(uint32_t blocks, void* stream, uint8_t* const* m, const crossgemm::GatherArgs* g)
{
    CROSSGEMM_ON(blocks, stream, CrossgemmGather)(m[0], m[1], m[2], m[3], *g);
}
