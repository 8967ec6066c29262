// C = relu?(A * B + bias?) on the cube cores.
//
//   global --TLOAD--> L1 --TEXTRACT--> L0A, L0B --TMATMUL--> L0C --TSTORE--> global
//           (MTE2)         (MTE1)                 (M)             (FIX)
//
// The four pipes run concurrently. Every buffer between two of them has a "full" flag going forward
// and a "free" flag going back, whose id is the buffer's slot.
//
// The input type (INPUT), the base block (BASE_M, BASE_N, BASE_K) and the number of base blocks that an
// L1 panel has room for (MAX_STEP_K) are fixed at compile time. Everything else is an argument.
#include "common.hpp"

namespace crossgemm {

// An input is a set of lines (rows or columns) of adjacent elements. TLOAD's pitch has 16 bits, so
// the host cuts longer lines into segments and stores each segment's lines together.
constexpr int64_t kSegment = 32768;

struct InputLayout {
    int64_t byColumns;
    int64_t isNz; // a 16-bit B in strips of 16 columns, each `linePitch` rows high and padded with zeros
    int64_t linePitch;
    int64_t segmentPitch; // kSegment when the lines are whole
    int64_t batchPitch;
};

struct GemmArgs {
    int64_t batch, m, n, k;
    InputLayout a, b;
    MatrixLayout c;
    int64_t hasBias, biasPitch, relu;
    Groups groups;
    int64_t bBySlot; // B has a matrix for each slot of the launch, rather than for each group
    // Each `splitDepth` of k is summed apart, into a C of its own that follows `splitPitch` elements on.
    int64_t splits, splitDepth, splitPitch;
    int64_t stepK;
    int64_t cores;
    // Groups of rows are dealt in turn. Otherwise, the raster: swizzled in groups of `groupM` tile rows, or if
    // that is 0 a grid of `gridM` core rows in which each core owns a rectangle of tiles.
    int64_t groupM;
    int64_t gridM, coreTilesM, coreTilesN;
};

#if defined(__DAV_CUBE__)
namespace {

using namespace pto;

static_assert(kTypes == 5 && INPUT >= kF16 && INPUT <= kI8, "handle the new type in In and Store");
using In = std::conditional_t<INPUT == kF16, half,
           std::conditional_t<INPUT == kBf16, bfloat16_t,
           std::conditional_t<INPUT == kF32, float, int8_t>>>;
using Acc = std::conditional_t<INPUT == kI8, int32_t, float>;

constexpr int kPanelK = BASE_K * MAX_STEP_K;
static_assert(kSegment % BASE_M == 0 && kSegment % BASE_N == 0, "no load may cross a segment");

constexpr uint32_t kPanelABytes = BASE_M * kPanelK * sizeof(In);
constexpr uint32_t kPanelBBytes = BASE_N * kPanelK * sizeof(In);
constexpr uint32_t kBiasBytes = BASE_N * sizeof(Acc);
constexpr uint32_t kL1SlotBytes = kPanelABytes + kPanelBBytes + 1024;
constexpr uint32_t kL0SlotBytes = 32 * 1024;
constexpr uint32_t kAccBytes = BASE_M * BASE_N * sizeof(Acc);
// With room for two accumulators, one tile's store overlaps the next tile's products.
constexpr uint32_t kAccSlots = 2 * kAccBytes <= 128 * 1024 ? 2 : 1;
static_assert(kBiasBytes <= 1024, "the bias table holds 1 KiB");

constexpr uint32_t kPanelBFull = 2;    // MTE2 -> MTE1, plus the slot; A's panels have ids 0 and 1
constexpr uint32_t kBiasTableFree = 2; // M -> MTE1; the L0 slots have ids 0 and 1

// TLOAD converts rows to NZ fractals and columns to ZN; TEXTRACT transposes whichever needs it.
template <bool kByColumns, int kRows, int kCols>
using Panel = Tile<TileType::Mat, In, kRows, kCols, kByColumns ? BLayout::RowMajor : BLayout::ColMajor,
                   DYNAMIC, DYNAMIC, kByColumns ? SLayout::ColMajor : SLayout::RowMajor>;
using BiasPanel = Tile<TileType::Mat, Acc, 1, BASE_N, BLayout::RowMajor, DYNAMIC, DYNAMIC>;
using BiasTable = Tile<TileType::Bias, Acc, 1, BASE_N, BLayout::RowMajor, DYNAMIC, DYNAMIC>;

// The cube derives the fractal pitch from the run-time sizes. Only compact tiles do the same.
using Left = TileLeftCompact<In, BASE_M, BASE_K, DYNAMIC, DYNAMIC>;
using Right = TileRightCompact<In, BASE_K, BASE_N, DYNAMIC, DYNAMIC>;
using Accumulator = TileAccCompact<Acc, BASE_M, BASE_N, DYNAMIC, DYNAMIC>;

// One tile of C, and the part of k and the matrix of B that go into it.
struct Work : TileCoord {
    int64_t split, itemOfB;
};

// The buffers to fill next. They keep alternating from one tile to the next.
struct Slots {
    uint32_t l1, l0, acc;
};

// Finds this core's `index`-th tile, or returns false when it has no more.
AICORE inline bool FindTile(const GemmArgs& g, int64_t index, Work& tile)
{
    const int64_t core = get_block_idx();
    const int64_t tilesM = Blocks(g.m, BASE_M);
    const int64_t tilesN = Blocks(g.n, BASE_N);
    int64_t i, j;
    if (g.groupM == 0) {
        const int64_t top = core % g.gridM * g.coreTilesM;
        const int64_t left = core / g.gridM * g.coreTilesN;
        const int64_t height = Min(g.coreTilesM, tilesM - top);
        const int64_t width = Min(g.coreTilesN, tilesN - left);
        if (height <= 0 || width <= 0) {
            return false;
        }
        tile.item = index / (height * width);
        i = top + index / width % height;
        j = left + index % width;
    } else {
        // Tiles are dealt down the columns of a group, so the cores share few panels at a time.
        // Odd groups run backwards, starting on the panels of B that L2 saw last.
        const int64_t dealt = index * g.cores + core;
        tile.item = dealt / (tilesM * tilesN);
        const int64_t group = dealt % (tilesM * tilesN) / (g.groupM * tilesN);
        const int64_t inGroup = dealt % (tilesM * tilesN) % (g.groupM * tilesN);
        const int64_t height = Min(g.groupM, tilesM - group * g.groupM);
        i = group * g.groupM + inGroup % height;
        j = group % 2 == 0 ? inGroup / height : tilesN - 1 - inGroup / height;
    }
    tile.row = i * BASE_M;
    tile.col = j * BASE_N;
    tile.rows = Min(BASE_M, g.m - tile.row);
    tile.cols = Min(BASE_N, g.n - tile.col);
    tile.split = tile.item % g.splits;
    tile.item = tile.itemOfB = tile.item / g.splits;
    return tile.item < g.batch;
}

AICORE inline bool FindGroupedTile(const GemmArgs& g, Tiles& tiles, int64_t index, Work& tile)
{
    if (!tiles.Find(index * g.cores + get_block_idx(), tile)) {
        return false;
    }
    tile.split = 0;
    tile.itemOfB = g.bBySlot ? tiles.Slot() : tile.item;
    return true;
}

// Loads the part of an input that starts at (row, col) and has the panel's valid size.
template <bool kByColumns, typename PanelTile>
AICORE inline void LoadPanel(PanelTile& panel, __gm__ In* input, const InputLayout& layout, int64_t item,
                             int64_t row, int64_t col)
{
    const int64_t line = kByColumns ? col : row;
    const int64_t along = kByColumns ? row : col;
    __gm__ In* first = input + item * layout.batchPitch + line * layout.linePitch +
                       along / kSegment * layout.segmentPitch + along % kSegment;
    const Extent extent(panel.GetValidRow(), panel.GetValidCol());
    if constexpr (kByColumns) {
        ColumnMajor<In> source(first, extent, ColumnPitch(layout.linePitch));
        TLOAD(panel, source);
    } else {
        RowMajor<In> source(first, extent, RowPitch(layout.linePitch));
        TLOAD(panel, source);
    }
}

// The same for a B in NZ, into L1 at `address`. That load moves only whole fractals.
AICORE inline void LoadNz(uint32_t address, __gm__ In* b, const InputLayout& layout, const Work& tile, int64_t row,
                          uint32_t depth)
{
#if INPUT < 2 // the 16-bit types
    using Fractals = Shape<1, DYNAMIC, DYNAMIC, 16, 16>;
    using Pitches = Stride<DYNAMIC, DYNAMIC, 256, 16, 1>;
    const int64_t down = Blocks(depth, 16), across = Blocks(tile.cols, 16), strip = layout.linePitch * 16;
    __gm__ In* first = b + tile.itemOfB * layout.batchPitch + tile.col / 16 * strip + row * 16;
    GlobalTensor<In, Fractals, Pitches, Layout::NZ> source(first, Fractals(across, down),
                                                           Pitches(across * strip, strip));
    Panel<false, kPanelK, BASE_N> panel(down * 16, across * 16);
    TASSIGN(panel, address);
    TLOAD(panel, source);
#endif
}

template <bool kAByColumns, bool kBByColumns>
AICORE inline void Accumulate(Accumulator& acc, __gm__ In* a, __gm__ In* b, __gm__ Acc* bias, const GemmArgs& g,
                              const Work& tile, Slots& slots)
{
    // The cube orders successive sums into one accumulator by itself only from ten fractals up.
    const bool small = (tile.rows / 16) * (tile.cols / 16) < 10;
    BiasTable biasTable(1, tile.cols);
    TASSIGN(biasTable, 0);

    const int64_t kBegin = tile.split * g.splitDepth;
    const int64_t kEnd = Min(g.k, kBegin + g.splitDepth);
    uint32_t depth;
    for (int64_t panelStart = kBegin; panelStart < kEnd; panelStart += depth) {
        depth = Min(Min(g.stepK * BASE_K, kEnd - panelStart), kSegment - panelStart % kSegment);
        Panel<kAByColumns, BASE_M, kPanelK> panelA(tile.rows, depth);
        Panel<kBByColumns, kPanelK, BASE_N> panelB(depth, tile.cols);
        BiasPanel biasPanel(1, tile.cols);
        TASSIGN(panelA, slots.l1 * kL1SlotBytes);
        TASSIGN(panelB, slots.l1 * kL1SlotBytes + kPanelABytes);
        TASSIGN(biasPanel, slots.l1 * kL1SlotBytes + kPanelABytes + kPanelBBytes);

        wait_flag(PIPE_MTE1, PIPE_MTE2, Flag(slots.l1));
        LoadPanel<kAByColumns>(panelA, a, g.a, tile.item, tile.row, panelStart);
        set_flag(PIPE_MTE2, PIPE_MTE1, Flag(slots.l1));
        if (g.b.isNz) {
            LoadNz(slots.l1 * kL1SlotBytes + kPanelABytes, b, g.b, tile, panelStart, depth);
        } else {
            LoadPanel<kBByColumns>(panelB, b, g.b, tile.itemOfB, panelStart, tile.col);
        }
        if (g.hasBias && panelStart == kBegin) {
            RowMajor<Acc> source(bias + tile.item * g.biasPitch + tile.col, Extent(1, tile.cols), RowPitch(BASE_N));
            TLOAD(biasPanel, source);
        }
        set_flag(PIPE_MTE2, PIPE_MTE1, Flag(kPanelBFull + slots.l1));

        for (uint32_t offset = 0; offset < depth; offset += BASE_K) {
            const bool first = panelStart == kBegin && offset == 0;
            // The cube ignores what lies past the exact k, so a tail needs no zeros.
            const uint32_t k = Min(BASE_K, depth - offset);
            Left left(tile.rows, k);
            Right right(k, tile.cols);
            TASSIGN(left, slots.l0 * kL0SlotBytes);
            TASSIGN(right, slots.l0 * kL0SlotBytes);
            // Transposing f32 writes k in steps of 16, where the cube would otherwise assume 8.
            left.SetKAligned(INPUT == kF32 && kAByColumns);

            wait_flag(PIPE_M, PIPE_MTE1, Flag(slots.l0));
            if (offset == 0) {
                wait_flag(PIPE_MTE2, PIPE_MTE1, Flag(slots.l1));
            }
            TEXTRACT(left, panelA, 0, offset);
            if (offset == 0) {
                wait_flag(PIPE_MTE2, PIPE_MTE1, Flag(kPanelBFull + slots.l1));
            }
            TEXTRACT(right, panelB, offset, 0);
            if (first && g.hasBias) {
                wait_flag(PIPE_M, PIPE_MTE1, Flag(kBiasTableFree));
                TMOV(biasTable, biasPanel);
            }
            set_flag(PIPE_MTE1, PIPE_M, Flag(slots.l0));

            wait_flag(PIPE_MTE1, PIPE_M, Flag(slots.l0));
            if (!first) {
                if (small) {
                    pipe_barrier(PIPE_M);
                }
                TMATMUL_ACC(acc, acc, left, right);
            } else if (g.hasBias) {
                TMATMUL_BIAS(acc, left, right, biasTable);
                set_flag(PIPE_M, PIPE_MTE1, Flag(kBiasTableFree));
            } else {
                TMATMUL(acc, left, right);
            }
            set_flag(PIPE_M, PIPE_MTE1, Flag(slots.l0));
            slots.l0 ^= 1;
        }
        set_flag(PIPE_MTE1, PIPE_MTE2, Flag(slots.l1));
        slots.l1 ^= 1;
    }
}

template <typename Out>
AICORE inline void StoreAs(Accumulator& acc, __gm__ uint8_t* c, const GemmArgs& g, const Work& tile)
{
    __gm__ Out* first = (__gm__ Out*)c + tile.split * g.splitPitch + tile.item * g.c.batchPitch +
                        tile.row * g.c.rowPitch + tile.col;
    RowMajor<Out> target(first, Extent(tile.rows, tile.cols), RowPitch(g.c.rowPitch));
    if (g.relu) {
        TSTORE<Accumulator, RowMajor<Out>, AtomicType::AtomicNone, ReluPreMode::NormalRelu>(target, acc);
    } else {
        TSTORE(target, acc);
    }
}

AICORE inline void Store(Accumulator& acc, __gm__ uint8_t* c, const GemmArgs& g, const Work& tile)
{
#if INPUT != 3 // an i32 sum does not narrow
    if (g.c.dtype == kF16) {
        return StoreAs<half>(acc, c, g, tile);
    }
    if (g.c.dtype == kBf16) {
        return StoreAs<bfloat16_t>(acc, c, g, tile);
    }
#endif
    StoreAs<Acc>(acc, c, g, tile);
}

template <bool kAByColumns, bool kBByColumns>
AICORE inline void Multiply(__gm__ uint8_t* a, __gm__ uint8_t* b, __gm__ uint8_t* bias, __gm__ uint8_t* ends,
                            __gm__ uint8_t* c, const GemmArgs& g)
{
    // Every buffer starts free.
    for (uint32_t slot = 0; slot < 2; ++slot) {
        set_flag(PIPE_MTE1, PIPE_MTE2, Flag(slot));
        set_flag(PIPE_M, PIPE_MTE1, Flag(slot));
        set_flag(PIPE_FIX, PIPE_M, Flag(slot));
    }
    set_flag(PIPE_M, PIPE_MTE1, Flag(kBiasTableFree));

    Slots slots = {0, 0, 0};
    Tiles tiles(ends, g.groups, g.batch, g.m, g.n, BASE_M, BASE_N);
    Work tile;
    for (int64_t index = 0; ends != nullptr ? FindGroupedTile(g, tiles, index, tile) : FindTile(g, index, tile);
         ++index) {
        Accumulator acc(tile.rows, tile.cols);
        TASSIGN(acc, slots.acc * kAccBytes);

        wait_flag(PIPE_FIX, PIPE_M, Flag(slots.acc));
        Accumulate<kAByColumns, kBByColumns>(acc, (__gm__ In*)a, (__gm__ In*)b, (__gm__ Acc*)bias, g, tile,
                                             slots);
        set_flag(PIPE_M, PIPE_FIX, Flag(slots.acc));

        wait_flag(PIPE_M, PIPE_FIX, Flag(slots.acc));
        Store(acc, c, g, tile);
        set_flag(PIPE_FIX, PIPE_M, Flag(slots.acc));
        slots.acc = (slots.acc + 1) % kAccSlots;
    }

    // A flag left set would corrupt the next kernel on this core, even if this one had no tile.
    for (uint32_t slot = 0; slot < 2; ++slot) {
        wait_flag(PIPE_MTE1, PIPE_MTE2, Flag(slot));
        wait_flag(PIPE_M, PIPE_MTE1, Flag(slot));
        wait_flag(PIPE_FIX, PIPE_M, Flag(slot));
    }
    wait_flag(PIPE_M, PIPE_MTE1, Flag(kBiasTableFree));
}

} // namespace
#endif

} // namespace crossgemm

// The template arguments give each compiled variant its own name in the runtime's kernel registry.
template <int kInput, int kBaseM, int kBaseN, int kBaseK>
__global__ AICORE void GEMMPerformance(__gm__ uint8_t* a, __gm__ uint8_t* b, __gm__ uint8_t* bias,
                                       __gm__ uint8_t* ends, __gm__ uint8_t* c, crossgemm::GemmArgs g)
{
#if defined(__DAV_CUBE__)
    using namespace crossgemm;
    ResetModes();
    // TEXTRACT is built on the image-to-column unit, which has modes of its own.
    set_l1_3d_size(uint64_t(0));
    set_padding(uint64_t(0));
    if (g.a.byColumns && g.b.byColumns) {
        Multiply<true, true>(a, b, bias, ends, c, g);
    } else if (g.a.byColumns) {
        Multiply<true, false>(a, b, bias, ends, c, g);
    } else if (g.b.byColumns) {
        Multiply<false, true>(a, b, bias, ends, c, g);
    } else {
        Multiply<false, false>(a, b, bias, ends, c, g);
    }
#endif
}

extern "C" void crossgemm_launch(uint32_t blocks, void* stream, uint8_t* const* memory,
                                 const crossgemm::GemmArgs* g)
{
    CROSSGEMM_ON(blocks, stream, GEMMPerformance<INPUT, BASE_M, BASE_N, BASE_K>)
    (memory[0], memory[1], memory[2], memory[3], memory[4], *g);
}
