// The epilogues of the `wgmma` kernel that loop over blocks: slower than those in `wgmma_epilogue.cuh`,
// but short enough to have every option.
#pragma once
#include "wgmma_epilogue.cuh"

// Calls `stage(values)` and then `finish(block)` for each of the blocks `own`, in a rolled loop. Block 0
// is staged before the loop, which can then use its registers.
template <class Stage, class Finish> DEVICE void each_block(Accumulators& acc, u32 own, Stage stage, Finish finish) {
    auto stage_known = [&](auto known) {
        Block values;
#pragma unroll
        for (int i = 0; i < 16; ++i) copy_register(values[i], accumulator(acc, known.VALUE, i));
        stage(values);
    };
    stage_known(Constant<0>());
#pragma unroll 1
    for (u32 block = 0;;) {
        if (own >> block & 1) finish(block);
        u32 later = own >> block >> 1;
        if (!later) break;
        block += __ffs(later);
        with_constant<1, BLOCKS>(block, stage_known);
    }
}

// A staged store with the whole epilogue, but at most one addend. Its lines may be off 16-byte
// boundaries if there is none.
struct Fused : Staged {
    static constexpr bool HAS_ADDEND = true;

    Fused() = default;
    DEVICE Fused(const WgmmaParams& p, u32 warp, u8* shared, const WorkTile& work, const TileOrigin& origin) : Staged(p, form_of(p), warp, shared, work, origin) {
        stage_bias(p, origin);
    }

    // Leaves activation(gate) up in the first 8 values. Up is 8 columns to the right, or 8 rows below.
    DEVICE void gate(u32 activation, Block& values) const {
        Acc gates[8], ups[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            int beside = i / 4 * 8 + i % 4, above = i / 2 * 4 + i % 2;
            gates[i] = stager.form.transposed ? values[above] : values[beside];
            ups[i] = stager.form.transposed ? values[above + 2] : values[beside + 4];
        }
        activate<8>(activation, gates);
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = times(gates[i], ups[i]);
    }

    DEVICE void store(const WgmmaParams& p, Accumulators& acc, u32 own, AddendBarriers& arrivals) {
        const Epilogue& e = p.epilogue;
        Form form = stager.form;
        bool has_addend = p.store.has_addend, has_beta = p.store.has_beta;
        u32 ahead = not_fetched(p, own), current = 0;
        Block values;
        auto hold = [&](const Block& next) {
#pragma unroll
            for (int i = 0; i < 16; ++i) values[i] = next[i];
        };
        each_block(acc, own, hold, [&](u32 block) {
            u32 half = form.narrow ? block % 2 : 0;
            if (SPARE_REGISTERS <= 64) stager.lane = thread_index() % 32;
            if (p.store.is_scaled) scale_and_add_bias(Acc(e.alpha), p.store.swapped, block, [&](int i) -> Acc& { return values[i]; });
            if (half == 0) has_addend ? arrivals.wait(current) : stager.sync();
            if (has_beta) stager.add(values, Acc(e.beta), buffer(current), half);
            if (form.gated) gate(e.activation, values);
            else activate<16>(e.activation, values);
            if (has_addend && !has_beta) stager.add(values, 1, buffer(current), half);
            stager.put(values, buffer(current), half);
            if (form.narrow && half == 0 && (own >> block & 2)) return;
            stager.sync();
            if (p.store.word_bytes == 16) lines.store_vectors(p, stager, block, buffer(current));
            else if (!CAN_NARROW || p.store.word_bytes == 4) lines.store_words<u32>(p, stager, block, buffer(0));
            else lines.store_words<u16>(p, stager, block, buffer(0));
            if (!has_addend) return;
            addend.fetch(p, stager, ahead, buffer(current), arrivals.at(current));
            if (++current == p.store.buffers) current = 0;
        });
    }
};

// Any types and strides, through `finish_block`.
struct General {
    static constexpr bool HAS_ADDEND = false;
    Stager stager;
    u8* buffer;
    WorkTile work;
    TileOrigin origin;

    DEVICE void prefetch(const WgmmaParams&, u32, const AddendBarriers&) const {}
    General() = default;
    DEVICE General(const WgmmaParams& p, u32 warp, u8* shared, const WorkTile& work, const TileOrigin& origin)
        : stager({}, warp), buffer(shared + BIAS_BYTES), work(work), origin(origin) {}

    DEVICE void store(const WgmmaParams& p, Accumulators& acc, u32 own, AddendBarriers&) const {
        each_block(acc, own, [&](const Block& values) { Stager({}, 4 * stager.consumer + stager.warp).put_wide(values, buffer); }, [&](int block) {
            int left = block % STRIP_BLOCKS * BLOCK_COLS, line = BLOCK_ROWS * stager.warp;
            int row = origin.row + block / STRIP_BLOCKS * STRIP_ROWS + line, col = origin.col + left;
            auto at = [&](int r, int j) { return reinterpret_cast<const Acc*>(buffer + staged_offset(line + r, 4 * j)); };
            int2 begin = {origin.own_row - row, origin.own_col - col}, end = {BLOCK_ROWS, min(int(p.width) - left, BLOCK_COLS)};
            finish_block<Acc, 4>(p.epilogue, work, row, col, begin, end, at);
        });
    }
};
