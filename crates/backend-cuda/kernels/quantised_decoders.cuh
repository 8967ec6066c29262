// From a k tile in shared memory to the register operand of the matrix instructions. DECODER names one of
// these decoders. They give a weight's value rounded once to the kernel's type, unless they leave its scale
// for the sums. Decoding is what limits a few rows of A, so every instruction counts.
//
// A lane has two `lines` among the rows of both panels. `begin` starts a k tile, `select` a run of it, and
// `pair` gives columns 2t + 8 `pair` and the next, from the lane's words of that step.
#pragma once
#include "linear_pipeline.cuh"

// The places of the first KINDS kinds of numbers of a `run`, and of the zero points.
template <int KINDS> struct Decoder {
    static constexpr bool SCALES_SUMS = false;
    Places places[2];

    DEVICE Decoder(const Weights& w, const u32 (&lines)[2], u32 run) {
#pragma unroll
        for (int i = 0; i < 6; ++i)
            if (i / 2 < KINDS || (IS_INTEGER && i / 2 == ZERO_POINTS))
                places[i % 2].at[i / 2] = pinned(lines[i % 2] / PANEL * w.tile_bytes + Places::of(w.numbers[i / 2], lines[i % 2] % PANEL, run));
    }
    DEVICE void begin(const Weights&, const u8*) {}
    DEVICE void select(const Weights&, const u8*, int) {}
    DEVICE void get_scales(float (&)[2]) const {}
};

// The usual schemes, through f32. Lane t of a row works out the group of run 2t, and that of the next run if
// it is another. They exchange those through the warp's own `memory`.
struct Widening : Decoder<2> {
    typedef Vector<float, 2 + 2 * IS_INTEGER> Entry;
    u32 entries, own_entry;
    Codebook codebook;
    Entry groups;

    DEVICE Widening(const Weights& w, const u32 (&lines)[2], u32 memory)
        : Decoder(w, lines, threadIdx.x % 4 * 2), entries(pinned(memory + threadIdx.x % 32 / 4 * sizeof(Entry))),
          own_entry(pinned(entries + threadIdx.x % 4 * 8 * sizeof(Entry))), codebook{w.table[threadIdx.x % 16]} {}

    static DEVICE Entry& at(u32 address, int index) { return reinterpret_cast<Entry*>(in_shared(address))[8 * index]; }

    // With scales and super-scales of these types. The code that stands for 0 becomes an offset, which is
    // exact: it is a power of two, or a zero point beside a 16-bit scale.
    template <class S, class Super = void> DEVICE void exchange(const Weights& w, const u8* tile) const {
        auto write = [&](u32 later) {
            Entry own;
#pragma unroll
            for (int row = 0; row < 2; ++row) {
                Group group = Group::of<S>(w, tile, places[row], later);
                if constexpr (!IS_SAME<Super, void>) group.apply_super_group<Super>(w, tile, places[row], IS_SAME<Super, float> && w.divides);
                float zero = IS_INTEGER && sizeof(S) == 2 ? w.has_zero_points * places[row].read<u8>(tile, ZERO_POINTS, later) + w.zero : w.zero;
                own.at[row] = group.scale * Codebook::factor(w, 0);
                if (IS_INTEGER) own.at[row + 2 * IS_INTEGER] = multiply_add(group.scale, -zero, group.offset);
            }
            at(own_entry, 4 * later) = own;
        };
        write(0);
        if (w.numbers[SCALES].each_log2 == 3) write(1);
    }

    DEVICE void begin(const Weights& w, const u8* tile) {
        __syncwarp();
        u32 kind = w.numbers[SCALES].kind;
        if (kind >= SCALE_E4M3) {
            if (IS_INTEGER && kind == SCALE_U8) exchange<u8, f16>(w, tile);
            else if (CODES == TABLE && kind == SCALE_E4M3) exchange<E4M3, float>(w, tile);
            else exchange<i8, f16>(w, tile);
        } else if (kind <= SCALE_F16) {
            kind == SCALE_F32 ? exchange<float>(w, tile) : exchange<f16>(w, tile);
        } else {
            !IS_INTEGER && kind == SCALE_E8M0 ? exchange<E8M0>(w, tile) : exchange<bf16>(w, tile);
        }
        __syncwarp();
    }

    DEVICE void select(const Weights& w, const u8*, int run) {
        if (run % 2 == 0 || w.numbers[SCALES].each_log2 == 3) groups = at(entries, run / 2 + run % 2 * 4);
    }

    DEVICE u32 pair(const Weights& w, const u32 (&words)[WORDS], int row, int run, int pair) const {
        float2 codes = codebook.pair(w, [&](int index) { return words[index]; }, run, pair);
        float scale = CODES == INT4 && run % 2 ? groups.at[row] * (Codebook::factor(w, 1) / Codebook::factor(w, 0)) : groups.at[row];
        float offset = IS_INTEGER ? groups.at[row + 2 * IS_INTEGER] : -0.0f;
        return round_pair(multiply_add(codes.x, scale, offset), multiply_add(codes.y, scale, offset));
    }
};

// Integers of 4 bits less their zero point, in pairs of the kernel's type.
struct Nibbles : Decoder<1> {
    // A nibble in the last bits of this number adds itself to it.
    static constexpr u32 BASE = IS_SAME<T, f16> ? 0x64006400 : 0x43004300, ONE = IS_SAME<T, f16> ? 0x3c003c00 : 0x3f803f80;
    u32 zero_point_unit, minus_zero, minus_zeros[2];

    DEVICE Nibbles(const Weights& w, const u32 (&lines)[2], u32)
        : Decoder(w, lines, 0), zero_point_unit(w.has_zero_points ? 0x10001 : 0), minus_zero(u32(w.zero) * 0x10001 + (BASE | 0x80008000)) {}

    DEVICE void read_zero(const u8* tile, int row, u32 group) { minus_zeros[row] = places[row].read<u8>(tile, ZERO_POINTS, group) * zero_point_unit + minus_zero; }

    DEVICE u32 pair(const Weights&, const u32 (&words)[WORDS], int row, int run, int pair) const {
        u32 bits = words[run / 2] >> (run % 2 * 4 + pair * 8);
        // (bits & mask) | BASE, which the compiler would make two instructions.
        asm("lop3.b32 %0, %0, 0x000f000f, %1, 0xea;" : "+r"(bits) : "n"(BASE));
        return multiply_add_pair<T>(bits, ONE, minus_zeros[row]);
    }
};

// Those with one scale of the type S for a k tile, which is applied to its sums.
template <class S> struct Int4Sums : Nibbles {
    static constexpr bool SCALES_SUMS = true;
    S own[2];

    using Nibbles::Nibbles;
    DEVICE void begin(const Weights&, const u8* tile) {
#pragma unroll
        for (int row = 0; row < 2; ++row) read_zero(tile, row, 0), own[row] = places[row].template read<S>(tile, SCALES);
    }
    DEVICE void get_scales(float (&scales)[2]) const { scales[0] = widen(own[0]), scales[1] = widen(own[1]); }
};

// Those with up to GROUPS. An f16 scale is the sum of two bf16 numbers, of which the lower has 3 bits; its
// product with a code is then exact.
template <class S, int GROUPS> struct Int4 : Nibbles {
    u32 highs[2], lows[2];

    using Nibbles::Nibbles;
    DEVICE void select(const Weights& w, const u8* tile, int run) {
        if (run % (2 * RUNS / GROUPS)) return;
        u32 group = run << w.numbers[SCALES].each_log2 >> 3;
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            read_zero(tile, row, group);
            S scale = places[row].template read<S>(tile, SCALES, group * sizeof(S));
            u32 wide = __float_as_uint(widen(scale));
            highs[row] = IS_SAME<S, T> ? scale.bits : wide, lows[row] = __float_as_uint(widen(scale) - __uint_as_float(wide & 0xffff0000));
        }
    }

    DEVICE u32 pair(const Weights& w, const u32 (&words)[WORDS], int row, int run, int pair) const {
        u32 codes = Nibbles::pair(w, words, row, run, pair);
        if (IS_SAME<S, T>) return multiply_add_pair<T>(codes, both_halves(highs[row], 0));
        return multiply_add_pair<T>(codes, both_halves(highs[row], 1), multiply_add_pair<T>(codes, both_halves(lows[row], 1)));
    }
};

// FP4 with a power of two for every 32, as bf16. A code's bits, moved to the sign and to the boundary of
// exponent and fraction, are its value times 2^-126. The scale makes up for that, but for 2^`boost`,
// which the host puts into alpha where scales would overflow.
struct Mxfp4 : Decoder<1> {
    u32 bias, scales[2][2];  // for each row, those of the even groups and of the odd ones
    int step;

    DEVICE Mxfp4(const Weights& w, const u32 (&lines)[2], u32) : Decoder(w, lines, 0), bias(pinned((126 - w.boost) * 0x00800080)) {}

    DEVICE void begin(const Weights&, const u8* tile) {
#pragma unroll
        for (int i = 0; i < 4; ++i) scales[i / 2][i % 2] = widen_pair<false>(places[i / 2].read<u32>(tile, SCALES), i % 2) * 0x80 + bias;
    }
    DEVICE void select(const Weights&, const u8*, int run) { step = run / RUNS; }

    DEVICE u32 pair(const Weights&, const u32 (&words)[WORDS], int row, int run, int pair) const {
        u32 twice = (words[run / 2] >> pair * 8 & 0x000f000f << run % 2 * 4) * (0x1040 >> run % 2 * 4);
        return multiply_add_pair<bf16>(twice & 0x81c081c0, both_halves(scales[row][run / 2], step));
    }
};
