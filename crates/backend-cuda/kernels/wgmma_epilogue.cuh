// The epilogues of the `wgmma` kernel, of which EPILOGUE names one. Each is made early in a tile's main
// loop, to do there what needs no accumulators. It may `prefetch` for the blocks `own` once it is sure
// to `store` them. Those for the usual layers are unrolled, and the others are in `wgmma_rolled.cuh`.
#pragma once
#include "wgmma_store.cuh"

// A consumer's shared memory has the tile's bias, then its buffers.
constexpr int BIAS_BYTES = 256 * sizeof(Acc);

// What the epilogues with a staged store share.
struct Staged {
    Stager stager;
    Lines lines;
    Addend addend;
    u8* shared;

    DEVICE u8* buffer(u32 index) const { return shared + BIAS_BYTES + index * BUFFER; }

    Staged() = default;
    DEVICE Staged(const WgmmaParams& p, Form form, u32 warp, u8* shared, const WorkTile& work, const TileOrigin& origin)
        : stager(form, warp), lines(p, stager, work, origin), addend(p, stager, work, origin), shared(shared) {}

    // Without a bias it stages -0, which changes nothing.
    DEVICE void stage_bias(const WgmmaParams& p, const TileOrigin& origin) const {
        if (!p.store.is_scaled) return;
        int first = p.store.swapped ? origin.row : origin.col;
        Acc values[2][1] = {{-Acc(0)}, {-Acc(0)}};
        int own = 32 * stager.warp + stager.lane;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            int line = first + own + 128 * i, index = stager.form.gated ? gate_index(line) : line;
            const Matrix& bias = p.epilogue.biases[stager.form.gated && is_up(line)];
            // One of its two strides is 0.
            if (own + 128 * i < (p.store.swapped ? CONSUMER_ROWS : p.width) && bias.data && index < p.epilogue.sides[!p.store.swapped]) gather(values[i], bias, {{}, index, index, false, 0, 1});
        }
        sync_consumer(stager.consumer);
#pragma unroll
        for (int i = 0; i < 2; ++i) reinterpret_cast<Acc*>(shared)[own + 128 * i] = values[i][0];
        sync_consumer(stager.consumer);
    }

    // The addend's first fillings go to the buffers, and the rest to L2.
    DEVICE void prefetch(const WgmmaParams& p, u32 own, const AddendBarriers& arrivals) const {
        if (!p.store.has_addend) return;
        u32 ahead = stager.form.fillings(own);
#pragma unroll 1
        for (u32 i = 0; i < p.store.buffers; ++i) addend.fetch(p, stager, ahead, buffer(i), arrivals.at(i));
#pragma unroll 1
        for (; ahead; ahead &= ahead - 1)
            if (elect_one()) prefetch_box(p.maps[2], addend.box(stager.form, __ffs(ahead) - 1));
    }

    // The fillings of `own` that `prefetch` has left for later.
    DEVICE u32 not_fetched(const WgmmaParams& p, u32 own) const {
        u32 ahead = stager.form.fillings(own);
#pragma unroll 1
        for (u32 i = 0; i < p.store.buffers; ++i) ahead &= ahead - 1;
        return ahead;
    }

    // `value(i)` is accumulator `i` of the block.
    template <class Value> DEVICE void scale_and_add_bias(Acc alpha, bool by_row, u32 block, Value value) const {
        const Acc* bias = reinterpret_cast<const Acc*>(shared);
        if (by_row) {
            bias += block / STRIP_BLOCKS * STRIP_ROWS + BLOCK_ROWS * stager.warp + stager.lane / 4;
#pragma unroll
            for (int i = 0; i < 16; ++i) value(i) = multiply_add(value(i), alpha, bias[i / 2 % 2 * 8]);
        } else {
            auto* pairs = reinterpret_cast<const Vector<Acc, 2>*>(bias + block % STRIP_BLOCKS * BLOCK_COLS) + stager.lane % 4;
#pragma unroll
            for (int i = 0; i < 16; ++i) value(i) = multiply_add(value(i), alpha, pairs[i / 4 * 4].at[i % 2]);
        }
    }
};

// Works on the accumulators where they are, and stores whole vectors. A consumer has one warp on each
// scheduler, so nothing hides the time of a branch; nor does anything hide a block's last tile.
// With ADDS it has alpha, a bias, ReLU and an addend after that. With ACTIVATES it has alpha, a bias,
// the other activations and gating. Both store the inputs' own type.
template <bool ADDS, bool ACTIVATES> struct Unrolled : Staged {
    static constexpr bool HAS_ADDEND = ADDS;

    Unrolled() = default;
    DEVICE Unrolled(const WgmmaParams& p, u32 warp, u8* shared, const WorkTile& work, const TileOrigin& origin)
        : Staged(p, {form_of(p).narrow, form_of(p).transposed, ACTIVATES && form_of(p).gated}, warp, shared, work, origin) {
        if (ADDS || ACTIVATES) stage_bias(p, origin);
    }

    // Applies `function` to the upper or the lower of a lane's two rows.
    template <class Function> static DEVICE void apply(Accumulators& acc, u32 own, int lower, Function function) {
        unrolled_blocks(own, [&](int block) {
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                int place = i / 2 * 4 + 2 * lower + i % 2;
                accumulator(acc, block, place) = function(accumulator(acc, block, place), accumulator(acc, block, place ^ 2));
            }
        });
    }

    // Gating leaves its results in the upper rows. In a transposed tile those are the gate's; in the
    // other, where up is 8 columns to the right, the values first change places.
    DEVICE void activate_and_gate(const Epilogue& e, Accumulators& acc, u32 own) const {
        if (stager.form.gated && !stager.form.transposed)
            unrolled_blocks(own, [&](int block) {
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    Acc &lower = accumulator(acc, block, i / 2 * 8 + 2 + i % 2), &right = accumulator(acc, block, i / 2 * 8 + 4 + i % 2), held = lower;
                    lower = right, right = held;
                }
            });
        auto activate_with = [&](auto function) {
            apply(acc, own, 0, [&](Acc x, Acc) { return function(x); });
            if (!stager.form.gated) apply(acc, own, 1, [&](Acc x, Acc) { return function(x); });
        };
        if (e.activation == GELU) activate_with([](Acc x) { return gelu(x); });
        else activate_with(SigmoidUnit<Acc>(e.activation));
        if (stager.form.gated) apply(acc, own, 0, [](Acc gate, Acc up) { return times(gate, up); });
    }

    template <bool NARROW, bool TRANSPOSED, bool GATED>
    DEVICE void store_as(const WgmmaParams& p, Accumulators& acc, u32 own, AddendBarriers& arrivals) const {
        Stager known = stager;
        known.form = {NARROW, TRANSPOSED, GATED};
        bool adds = ADDS && p.store.has_addend;
        Acc factor = p.store.has_beta ? Acc(p.epilogue.beta) : 1;
        u32 ahead = adds ? not_fetched(p, own) : 0, current = 0;
        unrolled_blocks<1 + NARROW>(own, [&](int block) {
            adds ? arrivals.wait(current) : known.sync();
#pragma unroll
            for (int half = 0; half <= NARROW && (block % STRIP_BLOCKS + half) * BLOCK_COLS < MAX_WIDTH; ++half) {
                Block values;
#pragma unroll
                for (int i = 0; i < 16; ++i) values[i] = accumulator(acc, block + half, GATED ? i % 8 / 2 * 4 + i % 2 : i);
                if (adds) known.add(values, factor, buffer(current), half);
                known.put(values, buffer(current), half);
            }
            known.sync();
            lines.store_vectors(p, known, block, buffer(current));
            if (adds && ahead) addend.fetch(p, known, ahead, buffer(current), arrivals.at(current));
            if (ADDS && ++current == p.store.buffers) current = 0;
        });
    }

    // Rows of 16-bit values that start or end off 16-byte boundaries, as with an odd n.
    DEVICE void store_ragged(const WgmmaParams& p, Accumulators& acc, u32 own) const {
        Stager known = stager;
        known.form = {true, false, false};
#pragma unroll 1
        for (u32 left = known.form.fillings(own); left; left &= left - 1) {
            int block = __ffs(left) - 1;
            known.sync();
            with_constant<0, BLOCKS / 2>(block / 2, [&](auto chunk) {
#pragma unroll
                for (int half = 0; half < 2 && (2 * chunk.VALUE % STRIP_BLOCKS + half) * BLOCK_COLS < MAX_WIDTH; ++half) {
                    Block values;
#pragma unroll
                    for (int i = 0; i < 16; ++i) copy_register(values[i], accumulator(acc, 2 * chunk.VALUE + half, i));
                    known.put(values, buffer(0), half);
                }
            });
            known.sync();
            p.store.word_bytes == 4 ? lines.store_words<u32>(p, known, block, buffer(0)) : lines.store_words<u16>(p, known, block, buffer(0));
        }
    }

    DEVICE void store(const WgmmaParams& p, Accumulators& acc, u32 own, AddendBarriers& arrivals) const {
        Form form = stager.form;
        if (!ADDS && !ACTIVATES && CAN_NARROW && __builtin_expect(p.store.word_bytes < 16, 0)) return store_ragged(p, acc, own);
        if ((ADDS || ACTIVATES) && p.store.is_scaled) {
            Acc alpha = Acc(p.epilogue.alpha);
            auto scale = [&](bool by_row) {
                unrolled_blocks(own, [&](int block) { scale_and_add_bias(alpha, by_row, block, [&](int i) -> Acc& { return accumulator(acc, block, i); }); });
            };
            p.store.swapped ? scale(true) : scale(false);
        }
        auto rectify = [](Acc x, Acc) { return relu(x); };
        if (ADDS && p.epilogue.activation == RELU) apply(acc, own, 0, rectify), apply(acc, own, 1, rectify);
        if constexpr (ACTIVATES) activate_and_gate(p.epilogue, acc, own);

        if (form.gated) form.transposed ? store_as<true, true, true>(p, acc, own, arrivals) : store_as<true, false, true>(p, acc, own, arrivals);
        else if (form.transposed) store_as<true, true, false>(p, acc, own, arrivals);
        else if (((ADDS || ACTIVATES) && CAN_NARROW) || form.narrow) store_as<true, false, false>(p, acc, own, arrivals);
        else store_as<false, false, false>(p, acc, own, arrivals);
    }
};

typedef Unrolled<false, false> Plain;
typedef Unrolled<true, false> Linear;
typedef Unrolled<false, true> Activated;
