// From a warp's accumulators in the linear kernels to C.
//
// The weights are the instruction's rows, and A's rows its columns, in tiles of 8 (n8). Accumulators 4j to 4j + 3
// of a lane are rows 8j + 2 (lane % 4) and the next of A, for its first row of the weights and then for its
// second. Those two are neighbours in C, or the gate and up of one column.
// Configuration: STAGES_STORES, whether there is a `store_staged`, and the BOXES of BOX_ROWS that it fills;
// and STORES_ANY, whether there is more than `PairStore` beside that.
#pragma once
#include "linear_fixup.cuh"

// The n8 tiles that a lane stores at a time, and their elements. The general way needs more registers for each.
constexpr int N8_TILES = MAX_WIDTH > 64 ? 4 : 2, PATCH = 4 * N8_TILES;
constexpr int GENERAL_N8_TILES = IS_SCALED ? 2 : N8_TILES, GENERAL_PATCH = 4 * GENERAL_N8_TILES;

// Those elements, row by row. Up to `rows` from the first, they have `cols` columns.
struct Patch {
    Item item;
    i64 row, col;
    int rows, cols;

    // Calls `body(at, index)` for the wanted elements, with a pointer to a vector of both columns or of one.
    template <class E, class Body> DEVICE void each(const Matrix& matrix, Body body) const {
        E* first = Run{item, row, col}.first<E>(matrix);
        auto each_row = [&](auto* type, int column) {
            E* at = first + column * matrix.col_stride;
#pragma unroll
            for (int i = 0; i < 2 * GENERAL_N8_TILES; at += (i++ % 2 ? 7 : 1) * matrix.row_stride)
                if (i / 2 * 8 + i % 2 < rows) body(reinterpret_cast<decltype(type)>(at), 2 * i + column);
        };
        if (cols == 2 && matrix.col_stride == 1 && (u64(first) | matrix.row_stride * sizeof(E)) % (2 * sizeof(E)) == 0) {
            each_row(static_cast<Vector<E, 2>*>(nullptr), 0);
        } else {
            each_row(static_cast<Vector<E, 1>*>(nullptr), 0);
            if (cols == 2) each_row(static_cast<Vector<E, 1>*>(nullptr), 1);
        }
    }
};

DEVICE void gather(float (&values)[GENERAL_PATCH], const Matrix& matrix, const Patch& patch) {
    with_type(float(), matrix.dtype, [&](auto zero) {
        decltype(zero) stored[GENERAL_PATCH] = {};
        patch.each<decltype(zero)>(matrix, [&](auto* at, int index) {
            auto own = *at;
#pragma unroll
            for (int i = 0; i < sizeof(own) / sizeof(zero); ++i) stored[index + i] = own.at[i];
        });
#pragma unroll
        for (int i = 0; i < GENERAL_PATCH; ++i) values[i] = widen(stored[i]);
    });
}

template <class E> DEVICE void scatter(const Vector<E, GENERAL_PATCH>& stored, const Matrix& matrix, const Patch& patch, i64) {
    patch.each<E>(matrix, [&](auto* at, int index) {
        if constexpr (sizeof(*at) == sizeof(E)) *at = {stored.at[index]};
        else *at = {stored.at[index], stored.at[index + 1]};
    });
}

// The 16-bit type of C, which is A's unless that has 8 bits.
DEVICE bool is_f16(const Epilogue& e) { return IS_SCALED ? e.c.dtype == F16 : IS_SAME<T, f16>; }
DEVICE float widen_half(const Epilogue& e, u16 bits) { return is_f16(e) ? widen(f16{bits}) : widen(bf16{bits}); }
DEVICE u32 round_halves(const Epilogue& e, float low, float high) { return is_f16(e) ? round_pair<f16>(low, high) : round_pair<bf16>(low, high); }

// The layers of models have C and a residual in that type, in aligned pairs. Their way through
// the steps of `finish` makes each choice once for a tile.
struct PairStore {
    u8 *to, *residual;
    float biases[2] = {-0.0f, -0.0f};

    DEVICE PairStore(const Epilogue& e, const Patch& first) {
        Run run = {first.item, first.row, first.col};
        to = reinterpret_cast<u8*>(run.first<u16>(e.c)), residual = reinterpret_cast<u8*>(run.first<u16>(e.residual));
#pragma unroll
        for (int second = 0; second < 2; ++second) {
            const Matrix& bias = e.biases[second && e.gated];
            if (bias.data && first.cols > 0) with_type(float(), bias.dtype, [&](auto type) { biases[second] = widen(run.first<decltype(type)>(bias)[second && !e.gated ? bias.col_stride : 0]); });
        }
    }

    // Calls `body(at, i)` for each of the `rows` that a patch has from `first` on, with a pointer to a `Word`.
    template <class Word, class Body> static DEVICE void each_row(u8*& first, const Matrix& matrix, int rows, Body body) {
        // Left to itself, the compiler reads this again for each row, behind a branch.
        int pitch = opaque(u32(matrix.row_stride) * u32(sizeof(u16)));
#pragma unroll
        for (int i = 0; i < 2 * N8_TILES; ++i)
            if (i / 2 * 8 + i % 2 < rows) body(static_cast<Word*>(__cvta_global_to_generic(u64(first) + i64(pitch) * (i / 2 * 8 + i % 2))), i);
        first += i64(pitch) * 8 * N8_TILES;
    }

    // The next patch, from alpha acc + bias: the first column's rows, then the second's.
    template <bool GATED> DEVICE void store(const Epilogue& e, float (&values)[PATCH], int rows) {
        typedef Vector<u16, 2 - GATED> Word;
        constexpr int SECOND = 2 * N8_TILES;
        clamp_for<PATCH / (1 + GATED)>(e.activation, values, values + SECOND, GATED);
        activate<PATCH / (1 + GATED)>(e.activation, values);
#pragma unroll
        for (int i = 0; GATED && i < SECOND; ++i) values[i] = times(values[i], values[SECOND + i]);
        if (e.residual.data) {
            Word terms[SECOND] = {};
            each_row<Word>(residual, e.residual, rows, [&](Word* at, int i) { terms[i] = *at; });
#pragma unroll
            for (int i = 0; i < PATCH / (1 + GATED); ++i) values[i] = plus(values[i], widen_half(e, terms[i % SECOND].at[i / SECOND]));
        }
        each_row<Word>(to, e.c, rows, [&](Word* at, int i) {
            if constexpr (GATED) at->at[0] = round_halves(e, values[i], 0);
            else *reinterpret_cast<u32*>(at) = round_halves(e, values[i], values[SECOND + i]);
        });
    }
};

// alpha sum + bias. As `copy_register` does, this keeps the branches of a store apart.
DEVICE float scale_sum(float sum, float alpha, float bias) {
    float value;
    asm volatile("fma.rn.f32 %0, %1, %2, %3;" : "=f"(value) : "f"(sum), "f"(alpha), "f"(bias));
    return value;
}

// Stores the whole patches of so many `rows`, and tells how many rows those have. A warpgroup rounds each into
// the next of its three buffers, which TMA then copies. It has alpha and a bias, and if GATED a sigmoid unit.
template <bool GATED> DEVICE int store_staged(const LinearParams& p, const TileCoord& coord, u32 warp, Accumulators& acc, const float (&biases)[2]) {
    constexpr int BUFFERS = BOXES / 2, ROWS = 8 * N8_TILES, BYTES = LINE >> GATED;
    const Epilogue& e = p.epilogue;
    u32 lane = thread_index() % 32, group = warp / 4, buffers = shared_address(shared_memory) + p.staging_start + group * BUFFERS * ROWS * LINE;
    // Pieces of 16 bytes are swizzled by their row, or with short rows by their pair of rows.
    auto place = [&](u32 row) { return buffers + row * BYTES + ((warp % 4 * 8 + lane / 4) * 4 >> GATED ^ (row >> GATED) * 16); };
    u32 places[2] = {place(lane % 4 * 2), place(lane % 4 * 2 + 1)};
    bool leads = thread_index() % 128 == 0, clamps = e.activation == SWIGLU_OAI;
    SigmoidUnit<float> unit(e.activation);
    int rows = warp_uniform(coord.rows) / ROWS * ROWS;
    float alpha = e.alpha;
    if (leads) await_box_stores<0>();
    sync_threads(1 + group, 128);
#pragma unroll
    for (int top = 0; top < MAX_WIDTH && top < rows; top += ROWS) {
        u32 buffer = top / ROWS % BUFFERS * ROWS * LINE;
#pragma unroll
        for (int i = 0; i < 2 * N8_TILES; ++i) {
            const float* own = acc + top / 2 + i / 2 * 4 + i % 2;
            float first = scale_sum(own[0], alpha, biases[0]), second = scale_sum(own[2], alpha, biases[1]);
            u8* to = in_shared(places[i % 2] + buffer + i / 2 * 8 * BYTES);
            if (GATED && clamps) first = clamp_gate(first), second = clamp_up(second);
            if (GATED) *reinterpret_cast<u16*>(to) = round_halves(e, times(unit(first), second), 0);
            else *reinterpret_cast<u32*>(to) = round_halves(e, first, second);
        }
        fence_for_boxes();
        if (leads) await_box_stores<BUFFERS - 2>();
        sync_threads(1 + group, 128);
        if (leads) store_box(p.maps[3], coord.box(p, 2, (2 * coord.across + group) * PANEL >> GATED, coord.row + top), buffers + buffer);
    }
    return rows;
}

// The patch of a tile's first rows.
DEVICE Patch first_patch(const LinearParams& p, const TileCoord& coord, u32 warp) {
    const Epilogue& e = p.epilogue;
    int lane = thread_index() % 32, col = (coord.across * PANEL + 8 * warp + lane / 4) << !e.gated, cols = min(int(e.sides[1]) - col, 2 - int(e.gated));
    return {coord.item(), coord.row + lane % 4 * 2, col, cols > 0 ? int(coord.rows) - lane % 4 * 2 : 0, cols};
}

// A warp's way to C. It is made before the main loop, to do there what needs no accumulators.
struct Output {
    int rows, own_rows;  // of the tile, and from this lane's first on
    PairStore pairs;

    DEVICE Output(const LinearParams& p, const TileCoord& coord, u32 warp)
        : rows(warp_uniform(coord.rows)), own_rows(first_patch(p, coord, warp).rows), pairs(p.epilogue, first_patch(p, coord, warp)) {}

    DEVICE void store(const LinearParams& p, const Segment& segment, u32 warp, Accumulators& acc) {
        const Epilogue& e = p.epilogue;
        if (segment.is_partial(p) && !fix_up(p, segment.tile, warp, acc, rows)) return;
        int done = 0;
        if (STAGES_STORES && p.is_staged && !segment.is_partial(p)) {
            TileCoord coord(p, opaque(segment.tile));
            done = e.gated ? store_staged<true>(p, coord, warp, acc, pairs.biases) : store_staged<false>(p, coord, warp, acc, pairs.biases);
            pairs.to += done * e.c.row_stride * sizeof(u16);
        }
        // Calls `body(values, top)` for each patch of so many n8 `tiles`, after `take(value, sum, second)` for its accumulators.
        auto each_patch = [&](auto tiles, auto take, auto body) {
            constexpr int TILES = decltype(tiles)::VALUE;
#pragma unroll 1
            for (int top = done; top < rows; top += 8 * TILES) {
                float values[4 * TILES];
                with_constant<0, MAX_WIDTH / 8 / TILES>(top / (8 * TILES), [&](auto known) {
#pragma unroll
                    for (int i = 0; i < 4 * TILES; ++i) take(values[i / 2 % 2 * 2 * TILES + i / 4 * 2 + i % 2], acc[known.VALUE * 4 * TILES + i], i / 2 % 2);
                });
                body(values, top);
            }
        };
        if (!STORES_ANY || p.stores_pairs) {
            float alpha = e.alpha;
            fence_register(alpha);
            auto scale = [&](float& value, float sum, int second) { value = scale_sum(sum, alpha, pairs.biases[second]); };
            return each_patch(Constant<N8_TILES>(), scale, [&](float (&values)[PATCH], int top) { e.gated ? pairs.store<true>(e, values, own_rows - top) : pairs.store<false>(e, values, own_rows - top); });
        }
        if constexpr (STORES_ANY) each_patch(Constant<GENERAL_N8_TILES>(), [](float& value, float sum, int) { copy_register(value, sum); }, [&](float (&sums)[GENERAL_PATCH], int top) {
            Patch patch = first_patch(p, TileCoord(p, opaque(segment.tile)), warp);
            patch.row += top, patch.rows -= top;
            finish<float, GENERAL_PATCH>(e, patch, 0, [&](float (&values)[GENERAL_PATCH], int is_up) {
#pragma unroll
                for (int i = 0; i < GENERAL_PATCH; ++i) values[i] = is_up || i % 2 ? sums[2 * GENERAL_N8_TILES + i / 2] : sums[i / 2];
            });
        });
    }
};
