// The part of the PTO instruction set that the kernels use, for the host's C++ compiler.
//
// Names and signatures are PTO's. What the A2/A3 implementation rejects at compile time is
// rejected at compile time here; everything else is checked when the instruction runs.
#pragma once

#include <type_traits>

#include "../instruction.hpp"

#define __DAV_CUBE__
#define __DAV_VEC__
#define __global__
#define __gm__
#define AICORE
#define CROSSGEMM_ON(blocks, stream, ...) sim::on(blocks, stream, &__VA_ARGS__)
#define CROSSGEMM_REACH(pointer, writes) sim::reach(pointer, writes)

struct half { uint16_t bits; };
struct bfloat16_t { uint16_t bits; };
enum event_t : int { EVENT_ID0 };

namespace sim {

static thread_local Port* port;

template <typename T>
void note_pointer(const T& argument, const void** pointers, size_t& count)
{
    if constexpr (std::is_pointer_v<T>) {
        pointers[count++] = argument;
    }
}

template <typename... Args>
auto on(uint32_t blocks, void* stream, void (*kernel)(Args...))
{
    return [=](Args... args) {
        const auto call = [=] { kernel(args...); };
        using Call = decltype(call);
        const void* pointers[sizeof...(Args)];
        size_t count = 0;
        (note_pointer(args, pointers, count), ...);
        const auto run = [](Port* core, const void* closure) {
            port = core;
            (*static_cast<Call*>(closure))();
        };
        const Launch launch = {blocks, run, &call, sizeof call, pointers, count};
        static_cast<StreamPort*>(stream)->launch(static_cast<StreamPort*>(stream), &launch);
    };
}

template <typename T>
constexpr Type type_of()
{
    if constexpr (std::is_same_v<T, half>) {
        return Type::F16;
    } else if constexpr (std::is_same_v<T, bfloat16_t>) {
        return Type::Bf16;
    } else if constexpr (std::is_same_v<T, float>) {
        return Type::F32;
    } else if constexpr (std::is_same_v<T, int32_t>) {
        return Type::I32;
    } else {
        static_assert(std::is_same_v<T, int8_t> || std::is_same_v<T, uint8_t>, "unknown element type");
        return std::is_same_v<T, int8_t> ? Type::I8 : Type::U8;
    }
}

template <typename T>
T* reach(T* pointer, bool writes)
{
    static_assert(sizeof(T) == 4, "only scalars of four bytes are simulated");
    return static_cast<T*>(port->reach(port, uintptr_t(pointer), writes));
}

static inline void issue(const Instruction& instruction) { port->issue(port, &instruction); }

static inline void synchronise(Op op, pipe_t source, pipe_t target, int id, Site site)
{
    Instruction instruction{op, site};
    instruction.source = source;
    instruction.target = target;
    instruction.id = id;
    issue(instruction);
}

} // namespace sim

static inline void set_flag(pipe_t source, pipe_t target, event_t id, sim::Site site = {})
{
    sim::synchronise(sim::Op::Set, source, target, id, site);
}
static inline void wait_flag(pipe_t source, pipe_t target, event_t id, sim::Site site = {})
{
    sim::synchronise(sim::Op::Wait, source, target, id, site);
}
static inline void pipe_barrier(pipe_t pipe, sim::Site site = {})
{
    sim::synchronise(sim::Op::Barrier, pipe, pipe, 0, site);
}

enum class cache_line_t { ENTIRE_DATA_CACHE };
enum mem_dsb_t { DSB_DDR };
static inline void dcci(void*, cache_line_t, sim::Site site = {}) { sim::issue({sim::Op::WriteBack, site}); }
static inline void dsb(mem_dsb_t) {}

static inline int64_t get_block_idx() { return sim::port->block; }
static inline int64_t get_subblockid()
{
    sim::port->isVector = true;
    return sim::port->subblock;
}
static inline int64_t get_subblockdim() { return 2; }
static inline uint64_t get_ctrl() { return sim::port->control; }
static inline void set_ctrl(uint64_t value) { sim::port->control = value; }
static inline uint64_t sbitset1(uint64_t value, int bit) { return value | uint64_t(1) << bit; }
static inline uint64_t sbitset0(uint64_t value, int bit) { return value & ~(uint64_t(1) << bit); }

// These restore defaults, which no simulated instruction changes.
static inline void set_atomic_none() {}
static inline void set_mask_norm() {}
static inline void set_vector_mask(uint64_t, uint64_t) {}
static inline void set_l1_3d_size(uint64_t) {}
static inline void set_padding(uint64_t) {}

namespace pto {

constexpr int DYNAMIC = -1;

enum class TileType { Mat, Left, Right, Acc, Bias, Vec }; // in the order of sim::Buffer
enum class BLayout { RowMajor, ColMajor };
enum class SLayout { NoneBox, RowMajor, ColMajor };
enum class Layout { ND, DN, NZ };
enum class AtomicType { AtomicNone };
enum class ReluPreMode { NoRelu, NormalRelu };
enum class RoundMode { CAST_NONE, CAST_RINT };

template <int64_t... kExtents>
struct Shape;
template <>
struct Shape<1, 1, 1, DYNAMIC, DYNAMIC> {
    int64_t rows, cols;
    Shape(int64_t rows, int64_t cols) : rows(rows), cols(cols) {}
};

template <>
struct Shape<1, DYNAMIC, DYNAMIC, 16, 16> {
    int64_t rows, cols;
    Shape(int64_t across, int64_t down) : rows(down * 16), cols(across * 16) {}
};

template <int64_t, int64_t, int64_t, int64_t kRow, int64_t kCol>
struct Stride {
    static constexpr bool kByColumns = kRow == 1;
    static_assert(kRow * kCol == DYNAMIC, "one stride must be 1 and the other dynamic");
    int64_t pitch;
    Stride(int64_t pitch) : pitch(pitch) {}
};
template <>
struct Stride<DYNAMIC, DYNAMIC, 256, 16, 1> {
    static constexpr bool kByColumns = false;
    int64_t pitch;
    Stride(int64_t, int64_t strip) : pitch(strip) {}
};

template <typename T, typename ShapeT, typename StrideT, Layout kLayout = Layout::ND>
struct GlobalTensor {
    using DType = T;
    static constexpr bool kByColumns = kLayout == Layout::DN;
    static_assert(kByColumns == StrideT::kByColumns, "the strides contradict the layout");
    static_assert(kLayout != Layout::NZ || sizeof(T) == 2, "NZ is simulated for 16-bit types");
    sim::GlobalInfo info;
    GlobalTensor(T* data, const ShapeT& shape, const StrideT& stride)
        : info{uintptr_t(data), sim::type_of<T>(), shape.rows, shape.cols, stride.pitch, kLayout == Layout::NZ} {}
};

template <TileType kLoc, typename T, int kRows, int kCols, BLayout kOuter = BLayout::RowMajor,
          int kValidRows = kRows, int kValidCols = kCols, SLayout kInner = SLayout::NoneBox, bool kCompact = false>
struct Tile {
    using DType = T;
    static constexpr TileType Loc = kLoc;
    static constexpr bool kFractal = kInner != SLayout::NoneBox;
    static constexpr bool kByColumns = kInner == SLayout::ColMajor;
    static_assert(kFractal || (kOuter == BLayout::RowMajor && kCols * sizeof(T) % 32 == 0),
                  "a plain tile is row-major, in whole 32-byte blocks");
    static_assert(kLoc != TileType::Mat || !kFractal || kByColumns == (kOuter == BLayout::RowMajor),
                  "a fractal tile in L1 is NZ or ZN");

    sim::TileInfo info{sim::Buffer(kLoc), sim::type_of<T>(), -1, kRows, kCols, kValidRows, kValidCols,
                       kFractal, kByColumns, kCompact, false};

    Tile() {}
    Tile(unsigned rows, unsigned cols)
    {
        static_assert(kValidRows == DYNAMIC && kValidCols == DYNAMIC, "the valid size is static");
        info.validRows = rows;
        info.validCols = cols;
    }
    unsigned GetValidRow() const { return info.validRows; }
    unsigned GetValidCol() const { return info.validCols; }
    void SetKAligned(bool aligned) { info.kAligned = aligned; }
};

#define SIM_TILE(Name, Loc, Outer, Inner)                                                          \
    template <typename T, int R, int C, int VR = R, int VC = C>                                    \
    using Name = Tile<TileType::Loc, T, R, C, BLayout::Outer, VR, VC, SLayout::Inner, false>;      \
    template <typename T, int R, int C, int VR = R, int VC = C>                                    \
    using Name##Compact = Tile<TileType::Loc, T, R, C, BLayout::Outer, VR, VC, SLayout::Inner, true>;
SIM_TILE(TileLeft, Left, RowMajor, RowMajor)
SIM_TILE(TileRight, Right, RowMajor, ColMajor)
SIM_TILE(TileAcc, Acc, ColMajor, RowMajor)
#undef SIM_TILE

template <typename A, typename B>
constexpr bool kSameType = std::is_same_v<typename A::DType, typename B::DType>;

template <typename T>
void TASSIGN(T& tile, int64_t address) { tile.info.address = address; }

template <typename T, typename G>
void TLOAD(T& to, G& from, sim::Site site = {})
{
    static_assert(T::Loc == TileType::Mat || (T::Loc == TileType::Vec && !T::kFractal), "TLOAD fills L1 or UB");
    static_assert(T::kByColumns == G::kByColumns, "TLOAD converts only ND to NZ and DN to ZN");
    static_assert(kSameType<T, G>, "TLOAD does not convert types");
    sim::Instruction instruction{sim::Op::Load, site, to.info};
    instruction.global = from.info;
    sim::issue(instruction);
}

template <typename T, typename G, AtomicType = AtomicType::AtomicNone, ReluPreMode kRelu = ReluPreMode::NoRelu>
void TSTORE(G& to, T& from, sim::Site site = {})
{
    static_assert(!G::kByColumns, "TSTORE has no column-major output");
    static_assert(T::Loc == TileType::Acc || (T::Loc == TileType::Vec && kRelu == ReluPreMode::NoRelu),
                  "TSTORE empties L0C or UB, and only L0C with ReLU");
    static_assert(kSameType<T, G> || (T::Loc == TileType::Acc && std::is_same_v<typename T::DType, float> &&
                                      sizeof(typename G::DType) == 2),
                  "TSTORE narrows only an f32 accumulator");
    sim::Instruction instruction{sim::Op::Store, site, {}, from.info};
    instruction.global = to.info;
    instruction.relu = kRelu == ReluPreMode::NormalRelu;
    sim::issue(instruction);
}

template <typename T, typename F>
void TEXTRACT(T& to, F& from, int64_t row, int64_t col, sim::Site site = {})
{
    static_assert(F::Loc == TileType::Mat && F::kFractal && kSameType<T, F>, "TEXTRACT reads fractals in L1");
    static_assert(T::Loc == TileType::Left || T::Loc == TileType::Right, "TEXTRACT fills L0A or L0B");
    sim::Instruction instruction{sim::Op::Extract, site, to.info, from.info};
    instruction.row = row;
    instruction.col = col;
    sim::issue(instruction);
}

template <typename T, typename F>
void TMOV(T& to, F& from, sim::Site site = {})
{
    static_assert(T::Loc == TileType::Bias && F::Loc == TileType::Mat && !F::kFractal && kSameType<T, F>,
                  "TMOV fills the bias table from a row in L1");
    sim::issue({sim::Op::Move, site, to.info, from.info});
}

template <typename C, typename A, typename B>
void multiply(sim::Op op, C& c, A& a, B& b, const sim::TileInfo& start, sim::Site site)
{
    static_assert(C::Loc == TileType::Acc && A::Loc == TileType::Left && B::Loc == TileType::Right,
                  "TMATMUL multiplies L0A by L0B into L0C");
    using Acc = std::conditional_t<std::is_same_v<typename A::DType, int8_t>, int32_t, float>;
    static_assert(kSameType<A, B> && std::is_same_v<typename C::DType, Acc>, "the cube lacks these types");
    sim::issue({op, site, c.info, a.info, b.info, start});
}
template <typename C, typename A, typename B>
void TMATMUL(C& c, A& a, B& b, sim::Site site = {}) { multiply(sim::Op::Matmul, c, a, b, {}, site); }
template <typename C, typename A, typename B>
void TMATMUL_ACC(C& c, C& start, A& a, B& b, sim::Site site = {})
{
    multiply(sim::Op::MatmulAcc, c, a, b, start.info, site);
}
template <typename C, typename A, typename B, typename D>
void TMATMUL_BIAS(C& c, A& a, B& b, D& bias, sim::Site site = {})
{
    static_assert(D::Loc == TileType::Bias && kSameType<C, D>, "the bias has the accumulator's type");
    multiply(sim::Op::MatmulBias, c, a, b, bias.info, site);
}

template <typename T>
void compute(sim::Op op, T& to, const sim::TileInfo& a, const sim::TileInfo& b, double scalar, sim::Site site)
{
    static_assert(T::Loc == TileType::Vec, "vector instructions work in UB");
    sim::Instruction instruction{op, site, to.info, a, b};
    instruction.scalar = scalar;
    sim::issue(instruction);
}

template <typename T, typename F>
void TCVT(T& to, F& from, RoundMode, sim::Site site = {})
{
    constexpr sim::Type kTo = sim::type_of<typename T::DType>(), kFrom = sim::type_of<typename F::DType>();
    static_assert(kFrom == sim::Type::U8    ? kTo == sim::Type::F16
                  : kFrom == sim::Type::F16 ? kTo == sim::Type::F32 || kTo == sim::Type::I32
                  : kFrom == sim::Type::F32 ? sizeof(typename T::DType) == 2
                                            : kFrom != sim::Type::I8 && kTo == sim::Type::F32,
                  "this conversion is not simulated");
    compute(sim::Op::Convert, to, from.info, {}, 0, site);
}
template <typename T, typename F, typename I>
void TGATHER(T& to, F& from, I& indices, I&, sim::Site site = {})
{
    static_assert(kSameType<T, F> && sizeof(typename T::DType) == 4 && std::is_same_v<typename I::DType, int32_t>,
                  "TGATHER is simulated for values of four bytes and i32 indices");
    compute(sim::Op::Gather, to, from.info, indices.info, 0, site);
}
template <typename T>
void TEXPANDS(T& to, typename T::DType value, sim::Site site = {}) { compute(sim::Op::Fill, to, {}, {}, value, site); }

#define SIM_UNARY(NAME, OP) \
    template <typename T>   \
    void NAME(T& to, T& a, sim::Site site = {}) { compute(sim::Op::OP, to, a.info, {}, 0, site); }
#define SIM_BINARY(NAME, OP) \
    template <typename T>    \
    void NAME(T& to, T& a, T& b, sim::Site site = {}) { compute(sim::Op::OP, to, a.info, b.info, 0, site); }
#define SIM_BY_ROW(NAME, OP)          \
    template <typename T, typename R> \
    void NAME(T& to, T& a, R& row, sim::Site site = {}) { compute(sim::Op::OP, to, a.info, row.info, 0, site); }
#define SIM_SCALAR(NAME, OP) \
    template <typename T>    \
    void NAME(T& to, T& a, typename T::DType b, sim::Site site = {}) { compute(sim::Op::OP, to, a.info, {}, b, site); }
SIM_UNARY(TABS, Abs)
SIM_UNARY(TEXP, Exp)
SIM_BINARY(TADD, Add)
SIM_BINARY(TSUB, Sub)
SIM_BINARY(TMUL, Mul)
SIM_BINARY(TDIV, Div)
SIM_BY_ROW(TCOLEXPANDADD, AddRow)
SIM_BY_ROW(TCOLEXPANDMUL, MulRow)
SIM_SCALAR(TADDS, AddScalar)
SIM_SCALAR(TMULS, MulScalar)
SIM_SCALAR(TMINS, MinScalar)
SIM_SCALAR(TMAXS, MaxScalar)
#undef SIM_UNARY
#undef SIM_BINARY
#undef SIM_BY_ROW
#undef SIM_SCALAR

} // namespace pto
