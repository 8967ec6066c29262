// How `src/linear/weights.rs` lays out quantised weights, and how their values follow, in f32.
//
// The n x k weight is cut into panels of 64 rows, and a panel into k tiles of 128 columns, which follow
// each other in memory. A k tile has the numbers of its groups, then the codes of two steps of 64
// columns; the last one may lack its second step. A step has four runs of 16 columns, each within one
// group. Codes lie as the matrix instructions want them in registers: of each run of a row, lane t of
// four has columns 2t, 2t + 8, 2t + 1 and 2t + 9, which make a quad. A lane's quads of a step are together,
// except with FP8 codes. Those lie run by run, in lines with the 64-byte swizzle, where `wgmma` can read them too.
// Configuration: CODES, the kind of code.
#pragma once
#include "epilogue.cuh"
#include "linear_params.cuh"

constexpr int K_TILE = 128, STEP = 64, RUN = 16;
// The words of a lane's four quads. With 6 bits, the third words of a step come after the others.
constexpr int WORDS = CODES == INT4 || CODES == TABLE ? 2 : CODES == INT6 ? 3 : 4, FIRST_WORDS = WORDS / 2 * 2;
constexpr int STEP_BYTES = PANEL * 4 * WORDS * 4;

// Where a word of lane `t`'s codes of a row lies among those of a step. Some rows change places with their
// neighbours, so that neither consecutive nor alternate rows have bank conflicts.
DEVICE u32 code_offset(u32 row, u32 t, u32 word) {
    u32 line = row ^ (CODES == FP8 ? row >> 3 : row >> 1 ^ row >> 2) & 1, slot = 4 * line + t % 4;
    if (CODES == FP8) return STEP * line + RUN * (word ^ line / 2 % 4) + t % 4 * 4;
    return 4 * (word < FIRST_WORDS ? slot * FIRST_WORDS + word : PANEL * 4 * FIRST_WORDS + slot);
}

DEVICE void load_matrices(u32* four, u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3]) : "r"(address) : "memory");
}

// A value that stays in its register. ptxas would otherwise work it out again for every k tile.
DEVICE u32 pinned(u32 value) { return __shfl_xor_sync(~0u, value, 0); }
DEVICE const float* pinned(const float* at) { return reinterpret_cast<const float*>(__shfl_xor_sync(~0u, u64(at), 0)); }

// The two rows of the weights that a lane has, among those of a tile's two panels.
struct Lines {
    u32 at[2];

    DEVICE Lines(const LinearParams& p, u32 warp) {
        u32 line = 8 * warp + threadIdx.x % 32 / 4;
        at[0] = p.has_halves ? line : 2 * line, at[1] = p.has_halves ? PANEL + line : 2 * line + 1;
    }
};

// Where a lane finds the codes of one of those, from the start of a stage's weights.
struct OwnCodes {
    u32 first_words, third_word;

    DEVICE OwnCodes(const Weights& w, u32 line) {
        // Each lane tells `ldmatrix` where one run of one of the warp's eight rows is.
        u32 lane = threadIdx.x % 32, own = CODES == FP8 ? __shfl_sync(~0u, line, lane % 8 * 4) : line, start = own / PANEL * w.tile_bytes + w.codes;
        first_words = pinned(start + (CODES == FP8 ? code_offset(own % PANEL, 0, lane / 8) : code_offset(own % PANEL, lane, 0)));
        third_word = WORDS == 3 ? pinned(start + code_offset(own % PANEL, lane, 2)) : 0;
    }

    DEVICE void load(const u8* tile, int step, u32 (&words)[WORDS]) const {
        if (CODES == FP8) return load_matrices(words, shared_address(tile) + first_words + step * STEP_BYTES);
        auto first = *reinterpret_cast<const Vector<u32, FIRST_WORDS>*>(tile + first_words + step * STEP_BYTES);
#pragma unroll
        for (int i = 0; i < WORDS; ++i) words[i] = i < FIRST_WORDS ? first.at[i] : *reinterpret_cast<const u32*>(tile + third_word + step * STEP_BYTES);
    }
};

// Two 16-bit values in a word, and x y + z on such pairs, with one rounding.
DEVICE u32 both_halves(u32 bits, int half) {
    u16 own = bits >> 16 * half;
    asm("mov.b32 %0, {%1, %1};" : "=r"(bits) : "h"(own));
    return bits;
}
template <class E> DEVICE u32 multiply_add_pair(u32 x, u32 y, u32 z = 0x80008000) {
    if constexpr (IS_SAME<E, f16>) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
    else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
    return x;
}

// Bytes `pair` and `pair` + 2 of a quad, each widened to 16 bits.
template <bool IS_SIGNED> DEVICE u32 widen_pair(u32 quad, int pair) {
    asm("prmt.b32 %0, %0, 0, %1;" : "+r"(quad) : "r"(IS_SIGNED ? 0xa280 + 0x1111 * pair : 0x4240 + 0x0101 * pair));
    return quad;
}

// Two finite FP8 numbers as f16. Those of E4M3 come out 2^8 times too small.
DEVICE u32 fp8_pair(u32 quad, int pair, u32 is_e4m3) { return widen_pair<true>(quad, pair) * (256 >> is_e4m3) & (is_e4m3 ? 0xbf80bf80 : 0xff00ff00); }

// The types of scales, which are finite.
struct E8M0 { u8 bits; };
struct E4M3 { u8 bits; };
DEVICE float widen(E4M3 x) { return 256 * widen(f16{u16(fp8_pair(x.bits, 0, true))}); }
DEVICE float widen(E8M0 x) { return __uint_as_float(max(u32(x.bits) << 23, 1u << 22)); }
DEVICE int widen(u8 x) { return x; }

enum { SCALES, SUPER_SCALES, ZERO_POINTS };

// Where in a k tile the numbers of one run of a row are.
struct Places {
    u32 at[3];

    static DEVICE u32 of(const Numbers& numbers, u32 row, u32 run) { return numbers.start + ((row * 2 * RUNS + run) << numbers.each_log2 >> 3) * numbers.size; }

    // For a line of both panels, from the start of a stage's weights. No decoder takes both super-scales and zero
    // points, so those share a register.
    static DEVICE Places pinned_in_stage(const Weights& w, u32 line, u32 run) {
        auto place = [&](int index) { return line / PANEL * w.tile_bytes + of(w.numbers[index], line % PANEL, run); };
        u32 second = pinned(w.has_zero_points ? place(ZERO_POINTS) : place(SUPER_SCALES));
        return {pinned(place(SCALES)), second, second};
    }

    template <class E> DEVICE E read(const u8* tile, int index, u32 bytes_on = 0) const { return *reinterpret_cast<const E*>(tile + bytes_on + at[index]); }
};

constexpr bool IS_INTEGER = CODES != TABLE && CODES != FP8;

// What turns the codes of a group of one row into values.
struct Group {
    float scale, offset;

    // With scales of the type S. It has no branch: without offsets, it reads the scales again and drops them.
    template <class S> static DEVICE Group of(const Weights& w, const u8* tile, const Places& places, u32 later) {
        return {float(widen(places.read<S>(tile, SCALES, later * sizeof(S)))),
                times(w.has_offsets, float(widen(places.read<S>(tile, SCALES, later * sizeof(S) + w.offsets[0]))))};
    }

    template <class S> DEVICE void apply_super_group(const Weights& w, const u8* tile, const Places& places, bool divides) {
        float factor = widen(places.read<S>(tile, SUPER_SCALES));
        scale = divides ? __fdiv_rn(scale, factor) : times(scale, factor);
        offset = times(offset, float(widen(places.read<S>(tile, SUPER_SCALES, w.offsets[1]))));
    }
};

// The integer codes of columns 2t + 8 `pair` and the next, in 16 bits each; `word(i)` gives the lane's words. Those
// of 4 bits are 16 times too great in an odd run.
template <class Word> DEVICE u32 integer_pair(Word word, int run, int pair) {
    u32 own = word(WORDS == 4 ? run : run / 2), low = run % 2 * 4;
    if constexpr (CODES == INT6) {
        u32 tops = run < 3 ? word(2) << (4 - 2 * run) : word(2) >> 2, bits;
        asm("lop3.b32 %0, %1, 0x0f0f0f0f, %2, 0xe2;" : "=r"(bits) : "r"(own >> low), "r"(tops));
        return bits >> 8 * pair & 0x003f003f;
    } else {
        return CODES == INT8 ? widen_pair<false>(own, pair) : own >> 8 * pair & 0x000f000f << low;
    }
}

// What a lane's codes stand for, before any zero point. Those of integers and FP8 come through f16 without
// arithmetic, as subnormal numbers if need be, and so are smaller by the `factor` of their run.
struct Codebook {
    float entry;  // of the table: number `lane % 16`

    static DEVICE float factor(const Weights& w, int run) {
        return CODES == TABLE ? 1 : CODES == FP8 ? (w.is_e4m3 ? 256 : 1) : CODES == INT4 && run % 2 ? 1 << 20 : 1 << 24;
    }

    // As `integer_pair`. All lanes must call this.
    template <class Word> DEVICE float2 pair(const Weights& w, Word word, int run, int pair) const {
        u32 own = word(WORDS == 4 ? run : run / 2), low = run % 2 * 4;
        if constexpr (CODES == TABLE) return {__shfl_sync(~0u, entry, own >> (low + 8 * pair)), __shfl_sync(~0u, entry, own >> (low + 8 * pair + 16))};
        u32 bits = CODES == FP8 ? fp8_pair(own, pair, w.is_e4m3) : integer_pair(word, run, pair);
        return {widen(f16{u16(bits)}), widen(f16{u16(bits >> 16)})};
    }
};
