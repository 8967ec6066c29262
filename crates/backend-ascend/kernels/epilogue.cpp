// out = activation(alpha * product + beta * old + bias) on the vector cores, for what the cube's
// store cannot do. Floats are combined in f32 and rounded once; integers only add, and wrap.
//
// All three matrices are row-major. `product` or `old` may be `out` itself.
#include "common.hpp"

namespace crossgemm {

struct EpilogueArgs {
    int64_t batch, m, n;
    MatrixLayout product, old, out;
    int64_t hasProduct, hasOld, hasBias;
    int64_t activation;
    int64_t blocks;
    float alpha, beta;
};

#if defined(__DAV_VEC__)
namespace {

using namespace pto;

static_assert(kTypes == 5, "handle the new type in Combine, Finish and Apply");
static_assert(kActivations == 4, "handle the new activation in Finish");

constexpr int kRows = 16;
constexpr int kCols = 256;

template <typename T>
using Block = Tile<TileType::Vec, T, kRows, kCols, BLayout::RowMajor, DYNAMIC, DYNAMIC>;

// Places in the unified buffer. Inputs, work and output are apart so that the three pipes overlap.
enum Region { kProduct, kOld, kBias, kValue, kTempA, kTempB, kTempC, kOut };

struct TileCoord {
    int64_t item, row, col;
    uint32_t rows, cols;
};

template <typename T>
AICORE inline Block<T> At(Region region, uint32_t rows, uint32_t cols)
{
    Block<T> block(rows, cols);
    TASSIGN(block, uint32_t(region) * kRows * kCols * 4);
    return block;
}

template <typename T>
AICORE inline RowMajor<T> Window(__gm__ uint8_t* matrix, const MatrixLayout& layout, const TileCoord& p)
{
    return RowMajor<T>((__gm__ T*)matrix + p.item * layout.batchPitch + p.row * layout.rowPitch + p.col,
                       Extent(p.rows, p.cols), RowPitch(layout.rowPitch));
}

template <typename T>
AICORE inline void Load(Region region, __gm__ uint8_t* matrix, const MatrixLayout& layout, const TileCoord& p)
{
    Block<T> block = At<T>(region, p.rows, p.cols);
    RowMajor<T> window = Window<T>(matrix, layout, p);
    TLOAD(block, window);
}

template <typename T>
AICORE inline void Store(__gm__ uint8_t* matrix, const MatrixLayout& layout, const TileCoord& p)
{
    Block<T> block = At<T>(kOut, p.rows, p.cols);
    RowMajor<T> window = Window<T>(matrix, layout, p);
    TSTORE(window, block);
}

// q = (q + coefficient) t.
AICORE inline void Horner(Block<float>& q, Block<float>& t, float coefficient)
{
    pipe_barrier(PIPE_V);
    TADDS(q, q, coefficient);
    pipe_barrier(PIPE_V);
    TMUL(q, q, t);
}

// GELU(x) = max(x, 0) - a Q(a), where a = |x| and Q is the normal distribution's upper tail. This form
// needs no select and does not cancel. Q(a) = t P(t) exp(-a^2 / 2) with t = 4 / (4 + a); P is a
// least-squares fit on 0 <= a <= 16 with a relative error of 1.1e-7, and beyond that Q underflows.
AICORE inline void Gelu(Block<float>& x, Block<float>& a, Block<float>& t, Block<float>& q)
{
    TABS(a, x);
    pipe_barrier(PIPE_V);
    TMINS(a, a, 16.0f);
    pipe_barrier(PIPE_V);
    TADDS(t, a, 4.0f);
    TEXPANDS(q, 4.0f);
    pipe_barrier(PIPE_V);
    TDIV(t, q, t);
    pipe_barrier(PIPE_V);
    TMULS(q, t, 0.0240856875f);
    Horner(q, t, -0.144685164f);
    Horner(q, t, 0.278970867f);
    Horner(q, t, -0.185706347f);
    Horner(q, t, 0.187541738f);
    Horner(q, t, 0.0391473062f);
    Horner(q, t, 0.102109171f);
    Horner(q, t, 0.0987535715f);
    Horner(q, t, 0.0997831151f);
    pipe_barrier(PIPE_V);
    TMUL(q, q, a);
    TMUL(t, a, a);
    pipe_barrier(PIPE_V);
    TMULS(t, t, -0.5f);
    pipe_barrier(PIPE_V);
    TEXP(t, t);
    pipe_barrier(PIPE_V);
    TMUL(q, q, t);
    TMAXS(x, x, 0.0f);
    pipe_barrier(PIPE_V);
    TSUB(x, x, q);
}

// SiLU(x) = x / (1 + exp(-x)). The clamp keeps minus infinity from dividing infinity by itself.
AICORE inline void Silu(Block<float>& x, Block<float>& t)
{
    TMAXS(x, x, -128.0f);
    pipe_barrier(PIPE_V);
    TMULS(t, x, -1.0f);
    pipe_barrier(PIPE_V);
    TEXP(t, t);
    pipe_barrier(PIPE_V);
    TADDS(t, t, 1.0f);
    pipe_barrier(PIPE_V);
    TDIV(x, x, t);
}

AICORE inline void Scale(Block<float>& to, Block<float>& from, float factor) { TMULS(to, from, factor); }
AICORE inline void Scale(Block<int32_t>& to, Block<int32_t>& from, float) { TADDS(to, from, 0); }

// Sums the loaded terms into `x`.
template <typename Acc>
AICORE inline void Combine(Block<Acc>& x, const EpilogueArgs& e, const TileCoord& p)
{
    if (e.hasProduct) {
        Block<Acc> product = At<Acc>(kProduct, p.rows, p.cols);
        Scale(x, product, e.alpha);
    } else {
        // Adding to minus zero changes nothing, not even the sign of a zero.
        TEXPANDS(x, e.hasOld ? Acc(-0.0f) : Acc(0));
    }
    if (e.hasOld) {
        const bool narrow = e.old.dtype == kF16 || e.old.dtype == kBf16;
        Block<Acc> old = At<Acc>(narrow ? kTempA : kOld, p.rows, p.cols);
        Block<Acc> scaled = At<Acc>(kTempA, p.rows, p.cols);
        if constexpr (std::is_same_v<Acc, float>) {
            if (e.old.dtype == kF16) {
                Block<half> stored = At<half>(kOld, p.rows, p.cols);
                TCVT(old, stored, RoundMode::CAST_NONE);
                pipe_barrier(PIPE_V);
            } else if (e.old.dtype == kBf16) {
                Block<bfloat16_t> stored = At<bfloat16_t>(kOld, p.rows, p.cols);
                TCVT(old, stored, RoundMode::CAST_NONE);
                pipe_barrier(PIPE_V);
            }
        }
        Scale(scaled, old, e.beta);
        pipe_barrier(PIPE_V);
        TADD(x, x, scaled);
    }
    if (e.hasBias) {
        Block<Acc> bias = At<Acc>(kBias, 1, p.cols);
        pipe_barrier(PIPE_V);
        TCOLEXPANDADD(x, x, bias);
    }
}

AICORE inline void Finish(Block<int32_t>& x, const EpilogueArgs&, const TileCoord& p)
{
    Block<int32_t> out = At<int32_t>(kOut, p.rows, p.cols);
    Scale(out, x, 1.0f);
}

// Activates `x` and rounds it into the output region.
AICORE inline void Finish(Block<float>& x, const EpilogueArgs& e, const TileCoord& p)
{
    if (e.activation != kNone) {
        Block<float> a = At<float>(kTempA, p.rows, p.cols);
        Block<float> b = At<float>(kTempB, p.rows, p.cols);
        Block<float> c = At<float>(kTempC, p.rows, p.cols);
        if (e.activation == kRelu) {
            TMAXS(x, x, 0.0f);
        } else if (e.activation == kGelu) {
            Gelu(x, a, b, c);
        } else {
            Silu(x, a);
        }
        pipe_barrier(PIPE_V);
    }
    if (e.out.dtype == kF16) {
        Block<half> out = At<half>(kOut, p.rows, p.cols);
        TCVT(out, x, RoundMode::CAST_RINT);
    } else if (e.out.dtype == kBf16) {
        Block<bfloat16_t> out = At<bfloat16_t>(kOut, p.rows, p.cols);
        TCVT(out, x, RoundMode::CAST_RINT);
    } else {
        Block<float> out = At<float>(kOut, p.rows, p.cols);
        Scale(out, x, 1.0f);
    }
}

template <typename Acc>
AICORE inline void Apply(__gm__ uint8_t* product, __gm__ uint8_t* old, __gm__ uint8_t* bias, __gm__ uint8_t* out,
                         const EpilogueArgs& e)
{
    const int64_t down = Blocks(e.m, kRows);
    const int64_t across = Blocks(e.n, kCols);
    set_flag(PIPE_V, PIPE_MTE2, Flag(0));
    set_flag(PIPE_MTE3, PIPE_V, Flag(0));
    for (int64_t piece = Worker(); piece < e.batch * down * across; piece += Workers(e.blocks)) {
        TileCoord p;
        p.item = piece / across / down;
        p.row = piece / across % down * kRows;
        p.col = piece % across * kCols;
        p.rows = Min(kRows, e.m - p.row);
        p.cols = Min(kCols, e.n - p.col);

        // Transfers only move bits, so `half` stands for both 16-bit types.
        wait_flag(PIPE_V, PIPE_MTE2, Flag(0));
        if (e.hasProduct) {
            Load<Acc>(kProduct, product, e.product, p);
        }
        if (e.hasOld && (e.old.dtype == kF16 || e.old.dtype == kBf16)) {
            Load<half>(kOld, old, e.old, p);
        } else if (e.hasOld) {
            Load<Acc>(kOld, old, e.old, p);
        }
        if (e.hasBias) {
            const MatrixLayout oneRow = {0, kCols, 0};
            const TileCoord columns = {0, 0, p.col, 1, p.cols};
            Load<Acc>(kBias, bias, oneRow, columns);
        }
        set_flag(PIPE_MTE2, PIPE_V, Flag(0));

        Block<Acc> x = At<Acc>(kValue, p.rows, p.cols);
        wait_flag(PIPE_MTE2, PIPE_V, Flag(0));
        Combine<Acc>(x, e, p);
        set_flag(PIPE_V, PIPE_MTE2, Flag(0));
        pipe_barrier(PIPE_V);
        wait_flag(PIPE_MTE3, PIPE_V, Flag(0));
        Finish(x, e, p);
        set_flag(PIPE_V, PIPE_MTE3, Flag(0));
        pipe_barrier(PIPE_V);

        wait_flag(PIPE_V, PIPE_MTE3, Flag(0));
        if (e.out.dtype == kF16 || e.out.dtype == kBf16) {
            Store<half>(out, e.out, p);
        } else {
            Store<Acc>(out, e.out, p);
        }
        set_flag(PIPE_MTE3, PIPE_V, Flag(0));
    }
    wait_flag(PIPE_V, PIPE_MTE2, Flag(0));
    wait_flag(PIPE_MTE3, PIPE_V, Flag(0));
}

} // namespace
#endif

} // namespace crossgemm

__global__ AICORE void CrossgemmEpilogue(__gm__ uint8_t* product, __gm__ uint8_t* old, __gm__ uint8_t* bias,
                                         __gm__ uint8_t* out, crossgemm::EpilogueArgs e)
{
#if defined(__DAV_VEC__)
    using namespace crossgemm;
    ResetModes();
    set_vector_mask(-1, -1);
    if (e.out.dtype == kI32) {
        Apply<int32_t>(product, old, bias, out, e);
    } else {
        Apply<float>(product, old, bias, out, e);
    }
#endif
}

extern "C" void crossgemm_launch(uint32_t blocks, void* stream, uint8_t* const* memory,
                                 const crossgemm::EpilogueArgs* e)
{
    CROSSGEMM_ON(blocks, stream, CrossgemmEpilogue)(memory[0], memory[1], memory[2], memory[3], *e);
}
