// From a warp's accumulators in the linear kernels to C.
//
// The weights are the instruction's rows, and A's rows its columns, in eights. Accumulators 4j to 4j + 3
// of a lane are rows 8j + 2 (lane % 4) and the next of A, for its first row of the weights and then for its
// second. Those two are neighbours in C, or the gate and up of one column.
#pragma once
#include "linear_pipeline.cuh"

typedef float Accumulators[MAX_WIDTH / 2];
typedef Vector<float, 4> Four;

// A lane's elements of EIGHTS eights, row by row. Up to `rows` from its first, they have `cols` columns.
constexpr int EIGHTS = MAX_WIDTH > 64 ? 4 : 2, PATCH = 4 * EIGHTS;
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
            for (int i = 0; i < 2 * EIGHTS; at += (i++ % 2 ? 7 : 1) * matrix.row_stride)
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

DEVICE void gather(float (&values)[PATCH], const Matrix& matrix, const Patch& patch) {
    with_type(float(), matrix.dtype, [&](auto zero) {
        decltype(zero) stored[PATCH] = {};
        patch.each<decltype(zero)>(matrix, [&](auto* at, int index) {
            auto own = *at;
#pragma unroll
            for (int i = 0; i < sizeof(own) / sizeof(zero); ++i) stored[index + i] = own.at[i];
        });
#pragma unroll
        for (int i = 0; i < PATCH; ++i) values[i] = widen(stored[i]);
    });
}

template <class E> DEVICE void scatter(const Vector<E, PATCH>& stored, const Matrix& matrix, const Patch& patch, i64) {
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
struct UsualStore {
    u8 *to, *residual;
    float biases[2] = {-0.0f, -0.0f};

    DEVICE UsualStore(const Epilogue& e, const Patch& first) {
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
        int pitch = int(matrix.row_stride) * sizeof(u16);
#pragma unroll
        for (int i = 0; i < 2 * EIGHTS; ++i)
            if (i / 2 * 8 + i % 2 < rows) body(static_cast<Word*>(__cvta_global_to_generic(u64(first) + i64(pitch) * (i / 2 * 8 + i % 2))), i);
        first += i64(pitch) * 8 * EIGHTS;
    }

    // The next patch, from alpha acc + bias: the first column's rows, then the second's.
    template <bool GATED> DEVICE void store(const Epilogue& e, float (&values)[PATCH], int rows) {
        typedef Vector<u16, 2 - GATED> Word;
        constexpr int SECOND = 2 * EIGHTS;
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

// Wide tiles of weights that need no decoding are done so soon that the store matters.
constexpr bool STAGES_STORES = TMA && STEPS == 1 && MAX_WIDTH > 64;

// Stores the whole patches of so many `rows`, and tells how many rows those have. A warpgroup rounds each into
// the next of its three buffers, which TMA then copies. It has alpha and a bias, and if GATED a sigmoid unit.
template <bool GATED> DEVICE int store_staged(const LinearParams& p, const Corner& corner, u32 warp, Accumulators& acc, const float (&biases)[2]) {
    constexpr int BUFFERS = 3, ROWS = 8 * EIGHTS, BYTES = LINE >> GATED;
    const Epilogue& e = p.epilogue;
    u32 lane = thread_index() % 32, group = warp / 4, buffers = shared_address(shared_memory) + p.staging_start + group * BUFFERS * ROWS * LINE;
    // Pieces of 16 bytes are swizzled by their row, or with short rows by their pair of rows.
    auto place = [&](u32 row) { return buffers + row * BYTES + ((warp % 4 * 8 + lane / 4) * 4 >> GATED ^ (row >> GATED) * 16); };
    u32 places[2] = {place(lane % 4 * 2), place(lane % 4 * 2 + 1)};
    bool leads = thread_index() % 128 == 0, clamps = e.activation == SWIGLU_OAI;
    SigmoidUnit<float> unit(e.activation);
    int rows = warp_uniform(corner.rows) / ROWS * ROWS;
    float alpha = e.alpha;
    if (leads) await_box_stores<0>();
    sync_threads(1 + group, 128);
#pragma unroll
    for (int top = 0; top < MAX_WIDTH && top < rows; top += ROWS) {
        u32 buffer = top / ROWS % BUFFERS * ROWS * LINE;
#pragma unroll
        for (int i = 0; i < 2 * EIGHTS; ++i) {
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
        if (leads) store_box(p.maps[3], corner.box(p, 2, (2 * corner.across + group) * PANEL >> GATED, corner.row + top), buffers + buffer);
    }
    return rows;
}

// A warp's part of a tile whose k was cut. Each cluster that has a segment of it leaves its sums in scratch
// memory, and the last one to come adds them, in the order of k. Nobody waits, so blocks may run in any order.
struct Fixup {
    // The low bits of a counter count, and the others are the launch's token.
    static constexpr u64 COUNT = 1023;
    u32 before, others;  // the clusters that have earlier segments, and all but this one
    u64* counter;
    Four* own;  // this lane's first four in its cluster's slot; those of the next eight are 32 later

    static DEVICE int slot_fours(const LinearParams& p) { return (CONSUMER_WARPS * 4 << p.cluster_log2) * p.width; }

    DEVICE Fixup(const LinearParams& p, u32 tile, u32 warp) {
        Divisor quota = schedule(p).quota;
        u32 first = quotient(tile * p.k_tiles.value, quota), in_cluster = cluster_rank(p) * CONSUMER_WARPS + warp;
        before = cluster_index(p) - first, others = quotient((tile + 1) * p.k_tiles.value - 1, quota) - first;
        counter = p.counters + (tile * CONSUMER_WARPS << p.cluster_log2) + in_cluster;
        own = static_cast<Four*>(p.partials) + ((cluster_index(p) + tile) * slot_fours(p) + in_cluster * 4 * p.width + thread_index() % 32);
    }

    // Leaves the sums for `rows` rows of A, and tells whether all the others have left theirs.
    DEVICE bool is_last(const LinearParams& p, const Accumulators& acc, u32 rows) const {
        u64 token = p.token & ~COUNT, seen;
        asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(counter) : "memory");
#pragma unroll
        for (int j = 0; j < MAX_WIDTH / 8; ++j)
            if (8 * j < rows) own[32 * j] = {acc[4 * j], acc[4 * j + 1], acc[4 * j + 2], acc[4 * j + 3]};
        asm volatile("fence.acq_rel.gpu;" ::: "memory");
        __syncwarp();
        if (threadIdx.x % 32 == 0) {
            // Only the first to come can succeed in this.
            if ((seen & ~COUNT) != token) atomicCAS(counter, seen, token);
            asm volatile("atom.acquire.gpu.global.add.u64 %0, [%1], 1;" : "=l"(seen) : "l"(counter) : "memory");
            // The replays of a graph all use the same token.
            if ((seen & COUNT) == others) asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" :: "l"(counter), "l"(~token) : "memory");
        }
        __syncwarp();
        return warp_uniform(u32(seen & COUNT)) == others;
    }

    // Turns this cluster's sums into the whole ones. The first two terms may change places, and so one of
    // them can stay in the accumulators. As many loads are in flight as the other registers can take.
    DEVICE void complete(const LinearParams& p, Accumulators& acc, u32 rows) const {
        constexpr int ALL = MAX_WIDTH / 8, DOWN = ALL < 8 ? ALL : 8, ABREAST = ALL == 4 ? 3 : 1;
        u32 kept = before < 2 ? before : ~0u;
        if (before >= 2)
            for (float& sum : acc) sum = 0;
#pragma unroll 1
        for (u32 first = 0; first < others + (before >= 2); first += ABREAST)
#pragma unroll
            for (int top = 0; top < ALL && 8 * top < rows; top += DOWN) {
                Four parts[ABREAST * DOWN];
#pragma unroll
                for (int i = 0; i < ABREAST * DOWN; ++i) {
                    u32 part = first + i / DOWN + (first + i / DOWN >= kept);
                    const Four* from = own + int(part - before) * slot_fours(p);
                    parts[i] = part <= others && 8 * (top + i % DOWN) < rows ? from[32 * (top + i % DOWN)] : Four{};
                }
#pragma unroll
                for (int i = 0; i < 4 * ABREAST * DOWN; ++i) acc[4 * top + i % (4 * DOWN)] += parts[i / 4].at[i % 4];
            }
    }
};

// The patch of a tile's first rows.
DEVICE Patch first_patch(const LinearParams& p, const Corner& corner, u32 warp) {
    const Epilogue& e = p.epilogue;
    int lane = thread_index() % 32, col = (corner.across * PANEL + 8 * warp + lane / 4) << !e.gated, cols = min(int(e.sides[1]) - col, 2 - int(e.gated));
    return {corner.item(), corner.row + lane % 4 * 2, col, cols > 0 ? int(corner.rows) - lane % 4 * 2 : 0, cols};
}

// A warp's way to C. It is made before the main loop, to do there what needs no accumulators.
struct Output {
    int rows, own_rows;  // of the tile, and from this lane's first on
    UsualStore usual;

    DEVICE Output(const LinearParams& p, const Corner& corner, u32 warp)
        : rows(warp_uniform(corner.rows)), own_rows(first_patch(p, corner, warp).rows), usual(p.epilogue, first_patch(p, corner, warp)) {}

    DEVICE void store(const LinearParams& p, const Segment& segment, u32 warp, Accumulators& acc) {
        const Epilogue& e = p.epilogue;
        if (segment.is_partial(p)) {
            Fixup fixup(p, segment.tile, warp);
            if (!fixup.is_last(p, acc, rows)) return;
            fixup.complete(p, acc, rows);
        }
        int done = 0;
        if (STAGES_STORES && p.is_staged && !segment.is_partial(p)) {
            Corner corner(p, opaque(segment.tile));
            done = e.gated ? store_staged<true>(p, corner, warp, acc, usual.biases) : store_staged<false>(p, corner, warp, acc, usual.biases);
            usual.to += done * e.c.row_stride * sizeof(u16);
        }
        // Calls `body(values, top)` for each patch, after `take(value, sum, second)` for its accumulators.
        auto each_patch = [&](auto take, auto body) {
#pragma unroll 1
            for (int top = done; top < rows; top += 8 * EIGHTS) {
                float values[PATCH];
                with_constant<0, MAX_WIDTH / 8 / EIGHTS>(top / (8 * EIGHTS), [&](auto known) {
#pragma unroll
                    for (int i = 0; i < PATCH; ++i) take(values[i / 2 % 2 * 2 * EIGHTS + i / 4 * 2 + i % 2], acc[known.VALUE * PATCH + i], i / 2 % 2);
                });
                body(values, top);
            }
        };
        if (p.is_usual) {
            float alpha = e.alpha;
            auto scale = [&](float& value, float sum, int second) { value = scale_sum(sum, alpha, usual.biases[second]); };
            return each_patch(scale, [&](float (&values)[PATCH], int top) { e.gated ? usual.store<true>(e, values, own_rows - top) : usual.store<false>(e, values, own_rows - top); });
        }
        each_patch([](float& value, float sum, int) { copy_register(value, sum); }, [&](float (&sums)[PATCH], int top) {
            Patch patch = first_patch(p, Corner(p, opaque(segment.tile)), warp);
            patch.row += top, patch.rows -= top;
            finish<float, PATCH>(e, patch, 0, [&](float (&values)[PATCH], int is_up) {
#pragma unroll
                for (int i = 0; i < PATCH; ++i) values[i] = is_up || i % 2 ? sums[2 * EIGHTS + i / 2] : sums[i / 2];
            });
        });
    }
};
