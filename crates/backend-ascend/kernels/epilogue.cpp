// What the cube's store cannot do, on the vector cores:
//
//   out = activation(gate + beta * old) * up + residual,  where gate and up are each
//   alpha * row scale * column scale * (the sum of the splits of k, in order) + bias.
//
// A null pointer leaves its term out. Floats are combined in f32 and rounded once; integers only add,
// and wrap. Every matrix is row-major, and any input may be `out` itself.
#include "tiles.hpp"

namespace crossgemm {

// The gate, or up.
struct FactorLayout {
    MatrixLayout sums, bias;
    ScaleLayout scale;
};

struct EpilogueArgs {
    int64_t batch, m, n;
    Groups groups;
    FactorLayout gate, up;
    int64_t splits, splitBytes;
    ScaleLayout rowScale;
    MatrixLayout old, residual, out;
    int64_t activation, isGated;
    int64_t blocks;
    float alpha, beta;
};

#if defined(__DAV_VEC__)
namespace {

static_assert(kActivations == 6, "handle the new activation in Activate");

constexpr uint32_t kGate = kWork;
constexpr uint32_t kUp = kWork + kTileBytes;
constexpr uint32_t kTemp = kWork + 2 * kTileBytes; // three tiles

struct Factor {
    __gm__ uint8_t* sums;
    __gm__ uint8_t* bias;
    __gm__ uint8_t* scale;
};

struct Memory {
    Factor gate, up;
    __gm__ uint8_t* rowScale;
    __gm__ uint8_t* old;
    __gm__ uint8_t* residual;
    __gm__ uint8_t* out;
};

// q = (q + coefficient) t.
AICORE inline void Horner(Block<float>& q, Block<float>& t, float coefficient)
{
    IN_ORDER(TADDS(q, q, coefficient));
    IN_ORDER(TMUL(q, q, t));
}

// GELU(x) = max(x, 0) - a Q(a), where a = |x| and Q is the normal distribution's upper tail. This form
// needs no select and does not cancel. Q(a) = t P(t) exp(-a^2 / 2) with t = 4 / (4 + a); P is a
// least-squares fit on 0 <= a <= 16 with a relative error of 1.1e-7, and beyond that Q underflows.
AICORE inline void Gelu(Block<float>& x, Block<float>& a, Block<float>& t, Block<float>& q)
{
    IN_ORDER(TABS(a, x));
    IN_ORDER(TMINS(a, a, 16.0f));
    IN_ORDER(TADDS(t, a, 4.0f));
    IN_ORDER(TEXPANDS(q, 4.0f));
    IN_ORDER(TDIV(t, q, t));
    IN_ORDER(TMULS(q, t, 0.0240856875f));
    Horner(q, t, -0.144685164f);
    Horner(q, t, 0.278970867f);
    Horner(q, t, -0.185706347f);
    Horner(q, t, 0.187541738f);
    Horner(q, t, 0.0391473062f);
    Horner(q, t, 0.102109171f);
    Horner(q, t, 0.0987535715f);
    Horner(q, t, 0.0997831151f);
    IN_ORDER(TMUL(q, q, a));
    IN_ORDER(TMUL(t, a, a));
    IN_ORDER(TMULS(t, t, -0.5f));
    IN_ORDER(TEXP(t, t));
    IN_ORDER(TMUL(q, q, t));
    IN_ORDER(TMAXS(x, x, 0.0f));
    IN_ORDER(TSUB(x, x, q));
}

// x / (1 + exp(-x (linear + cubic x^2))), which is SiLU, the tanh form of GELU and gpt-oss's gate. The
// clamp keeps minus infinity from dividing infinity by itself.
AICORE inline void TimesLogistic(Block<float>& x, Block<float>& t, float linear, float cubic = 0.0f)
{
    IN_ORDER(TMAXS(x, x, -128.0f));
    if (cubic == 0.0f) {
        IN_ORDER(TMULS(t, x, -linear));
    } else {
        IN_ORDER(TMUL(t, x, x));
        IN_ORDER(TMULS(t, t, -cubic));
        Horner(t, x, -linear);
    }
    IN_ORDER(TEXP(t, t));
    IN_ORDER(TADDS(t, t, 1.0f));
    IN_ORDER(TDIV(x, x, t));
}

AICORE inline void Activate(Block<float>& x, int64_t activation, const TileCoord& p)
{
    Block<float> a = At<float>(kTemp, p.rows, p.cols);
    Block<float> b = At<float>(kTemp + kTileBytes, p.rows, p.cols);
    Block<float> c = At<float>(kTemp + 2 * kTileBytes, p.rows, p.cols);
    if (activation == kRelu) {
        IN_ORDER(TMAXS(x, x, 0.0f));
    } else if (activation == kGelu) {
        Gelu(x, a, b, c);
    } else if (activation == kSilu) {
        TimesLogistic(x, a, 1.0f);
    } else if (activation == kGeluTanh) {
        // 2 sqrt(2 / pi), and 0.044715 of that.
        TimesLogistic(x, a, 1.59576912f, 0.0713548163f);
    } else if (activation == kSwigluOai) {
        IN_ORDER(TMINS(x, x, 7.0f));
        TimesLogistic(x, a, 1.702f);
    }
}

// Computes the gate, with `old`, or up, at `address`.
template <typename Acc>
AICORE inline Block<Acc> Sum(Transfers& io, uint32_t address, const Factor& factor, const FactorLayout& layout,
                             __gm__ uint8_t* rowScale, __gm__ uint8_t* old, const EpilogueArgs& e, const TileCoord& p)
{
    constexpr bool kIsFloat = std::is_same_v<Acc, float>;
    Block<Acc> x = At<Acc>(address, p.rows, p.cols);
    Block<Acc> term = At<Acc>(kTemp, p.rows, p.cols);
    if (factor.sums != nullptr) {
        io.Fetch<Acc, kRows>(x, factor.sums, layout.sums, p);
        for (int64_t split = 1; split < e.splits; ++split) {
            io.Fetch<Acc, kRows>(term, factor.sums + split * e.splitBytes, layout.sums, p);
            IN_ORDER(TADD(x, x, term));
        }
        if constexpr (kIsFloat) {
            if (rowScale != nullptr) {
                ScaleRows(address, ScalesOf(rowScale, e.rowScale, p.item, 0), e.rowScale, p);
            }
            if (factor.scale != nullptr) {
                Row scales = ColumnScales(io, kTemp, ScalesOf(factor.scale, layout.scale, p.item, 0), layout.scale, p);
                IN_ORDER(TCOLEXPANDMUL(x, x, scales));
            }
            IN_ORDER(TMULS(x, x, e.alpha));
        }
    } else {
        // Adding to minus zero changes nothing, not even the sign of a zero.
        IN_ORDER(TEXPANDS(x, old != nullptr ? Acc(-0.0f) : Acc(0)));
    }
    if (old != nullptr) {
        io.Fetch<Acc, kRows>(term, old, e.old, p);
        if constexpr (kIsFloat) {
            IN_ORDER(TMULS(term, term, e.beta));
        }
        IN_ORDER(TADD(x, x, term));
    }
    if constexpr (kIsFloat) {
        if (factor.bias != nullptr) {
            Row bias = At<float, 1>(kTemp, 1, p.cols);
            io.Fetch<float, 1>(bias, factor.bias, layout.bias, TileCoord{p.item, 0, p.col, 1, p.cols});
            IN_ORDER(TCOLEXPANDADD(x, x, bias));
        }
    }
    return x;
}

template <typename Acc>
AICORE inline void Apply(Transfers& io, const Memory& m, const EpilogueArgs& e, const TileCoord& p)
{
    Block<Acc> x = Sum<Acc>(io, kGate, m.gate, e.gate, m.rowScale, m.old, e, p);
    if constexpr (std::is_same_v<Acc, float>) {
        Activate(x, e.activation, p);
        if (e.isGated) {
            Block<float> up = Sum<float>(io, kUp, m.up, e.up, m.rowScale, nullptr, e, p);
            if (e.activation == kSwigluOai) {
                IN_ORDER(TMINS(up, up, 7.0f));
                IN_ORDER(TMAXS(up, up, -7.0f));
                IN_ORDER(TADDS(up, up, 1.0f));
            }
            IN_ORDER(TMUL(x, x, up));
        }
        if (m.residual != nullptr) {
            Block<float> residual = At<float>(kTemp, p.rows, p.cols);
            io.Fetch<float, kRows>(residual, m.residual, e.residual, p);
            IN_ORDER(TADD(x, x, residual));
        }
    }
    io.Put<Acc>(m.out, e.out, p, x);
}

} // namespace
#endif

} // namespace crossgemm

__global__ AICORE void CrossgemmEpilogue(__gm__ uint8_t* gate, __gm__ uint8_t* gateBias, __gm__ uint8_t* gateScale,
                                         __gm__ uint8_t* up, __gm__ uint8_t* upBias, __gm__ uint8_t* upScale,
                                         __gm__ uint8_t* rowScale, __gm__ uint8_t* old, __gm__ uint8_t* residual,
                                         __gm__ uint8_t* ends, __gm__ uint8_t* out, crossgemm::EpilogueArgs e)
{
#if defined(__DAV_VEC__)
    using namespace crossgemm;
    const Memory memory = {{gate, gateBias, gateScale}, {up, upBias, upScale}, rowScale, old, residual, out};
    Transfers io;
    io.Begin();
    Tiles tiles(ends, e.groups, e.batch, e.m, e.n, kRows, kCols);
    TileCoord p;
    for (int64_t index = Worker(e.blocks); tiles.Find(index, p); index += Workers(e.blocks)) {
        if (e.out.dtype == kI32) {
            Apply<int32_t>(io, memory, e, p);
        } else {
            Apply<float>(io, memory, e, p);
        }
    }
    io.End();
#endif
}

extern "C" void crossgemm_launch(uint32_t blocks, void* stream, uint8_t* const* m, const crossgemm::EpilogueArgs* e)
{
    CROSSGEMM_ON(blocks, stream, CrossgemmEpilogue)
    (m[0], m[1], m[2], m[3], m[4], m[5], m[6], m[7], m[8], m[9], m[10], *e);
}
