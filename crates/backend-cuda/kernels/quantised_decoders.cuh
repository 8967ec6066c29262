// From a k tile in shared memory to the register operand of the matrix instructions. DECODER names one of
// these decoders. They give a weight's value rounded once to the kernel's type; or with SCALES_SUMS they give its
// code, and leave its `scale` for the sums. Decoding is what limits a few rows of A, so every instruction counts.
//
// A lane has two `lines` among the rows of both panels. `begin` starts a k tile, `select` a run of it, and
// `pair` gives columns 2t + 8 `pair` and the next, from the lane's words of that step.
#pragma once
#include "linear_pipeline.cuh"

// What a decoder's branches depend on; its twin is in `src/kernel/decoder.rs`. They fold away where it is a constant.
enum Shift { SHIFT_NONE, SHIFT_ZEROPOINT, SHIFT_OFFSET };
struct Grouping {
    u32 scales;  // their kind
    int runs;    // that take the same scale
    Shift shift;
    bool is_fp4;
};

struct Decoder {
    static constexpr bool SCALES_SUMS = false;
    Grouping grouping;
    Places places[2];  // of the numbers of a `run`

    DEVICE Decoder(const Weights& w, const u32 (&lines)[2], u32 run)
        : grouping{w.numbers[SCALES].kind, w.numbers[SCALES].each_log2 == 3 ? 1 : 2, SHIFT_ZEROPOINT},
          places{Places::pinned_in_stage(w, lines[0], run), Places::pinned_in_stage(w, lines[1], run)} {}

    DEVICE void begin(const Weights&, const u8*) {}
    DEVICE void select(const Weights&, const u8*, int) {}
    DEVICE float scale(int) const { return 1; }
};

// A byte in either 16-bit type is its integer times the least subnormal number. UNITS, the greatest power of two,
// makes normal numbers of a pair of those, which are too small by SHORTFALL.
constexpr u32 UNITS = IS_SAME<T, f16> ? 0x78007800 : 0x7f007f00, ONES = IS_SAME<T, f16> ? 0x3c003c00 : 0x3f803f80, SIGNS = 0x80008000;
constexpr float SHORTFALL = IS_SAME<T, f16> ? 512 : 64;

// A pair of powers of two, times 2^`exponent`.
DEVICE constexpr u32 shifted(u32 pair, int exponent) { return pair + exponent * (IS_SAME<T, f16> ? 0x04000400 : 0x00800080); }

// A pair of FP4 codes as bf16. Their bits, moved to the sign and to the boundary of exponent and fraction, are their
// values times 2^-126.
DEVICE u32 fp4_pair(const u32 (&words)[WORDS], int run, int pair) { return (words[run / 2] >> pair * 8 & 0x000f000f << run % 2 * 4) * (0x1040 >> run % 2 * 4) & 0x81c081c0; }

// For the usual schemes. Lane t of a row works out the group of run 2t, and that of the next run if it is another.
// They exchange those through the warp's own `memory`, in the entries that `Self::entry` makes for both rows.
template <class Self> struct Exchanging : Decoder {
    // The bytes from one group's entries to the next. With this padding, the lanes write to different banks.
    static constexpr u32 PITCH = IS_INTEGER ? 160 : 96;
    u32 entries, own_entry;
    float4 groups;  // the scales of both rows, then what shifts their codes

    DEVICE Exchanging(const Weights& w, const u32 (&lines)[2], u32 memory)
        : Decoder(w, lines, threadIdx.x % 4 * 2), entries(pinned(memory + threadIdx.x % 32 / 4 * (IS_INTEGER ? 16 : 8))), own_entry(pinned(entries + threadIdx.x % 4 * PITCH)) {}

    DEVICE bool has_shifts() const { return IS_INTEGER && grouping.shift == SHIFT_ZEROPOINT; }

    // With scales and super-scales of these types.
    template <class S, class Super = void> DEVICE void exchange(const Weights& w, const u8* tile) {
        auto write = [&](u32 later) {
            float2 own[2];
#pragma unroll
            for (int row = 0; row < 2; ++row) {
                Group group = Group::of<S>(w, tile, places[row], later);
                if constexpr (!IS_SAME<Super, void>) group.apply_super_group<Super>(w, tile, places[row], IS_SAME<Super, float> && w.divides);
                own[row] = static_cast<Self*>(this)->entry(w, group, sizeof(S) == 2 ? places[row].read<u8>(tile, ZERO_POINTS, later) : 0, row, later);
            }
            u8* to = in_shared(own_entry + 4 * later * PITCH);
            if (has_shifts()) *reinterpret_cast<float4*>(to) = {own[0].x, own[1].x, own[0].y, own[1].y};
            else *reinterpret_cast<float2*>(to) = {own[0].x, own[1].x};
        };
        write(0);
        if (grouping.runs == 1) write(1);
    }

    DEVICE void begin(const Weights& w, const u8* tile) {
        __syncwarp();
        u32 kind = grouping.scales;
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

    DEVICE void select(const Weights&, const u8*, int run) {
        if (run % 2 && grouping.runs != 1) return;
        const u8* from = in_shared(entries + (run / 2 + run % 2 * 4) * PITCH);
        if (has_shifts()) groups = *reinterpret_cast<const float4*>(from);
        else groups.x = reinterpret_cast<const float2*>(from)->x, groups.y = reinterpret_cast<const float2*>(from)->y;
    }

    DEVICE float scale(int row) const { return row ? groups.y : groups.x; }
    DEVICE float shift(int row) const { return row ? groups.w : groups.z; }
};

// Through f32. The code that stands for 0 becomes an offset, which is exact: it is a power of two, or a zero point
// beside a 16-bit scale.
struct Widening : Exchanging<Widening> {
    Codebook codebook;

    DEVICE Widening(const Weights& w, const u32 (&lines)[2], u32 memory) : Exchanging(w, lines, memory), codebook{w.table[threadIdx.x % 16]} {}

    DEVICE float2 entry(const Weights& w, const Group& group, u32 zero_point, int, u32) const {
        return {group.scale * Codebook::factor(w, 0), multiply_add(group.scale, -(w.has_zero_points * zero_point + w.zero), group.offset)};
    }

    DEVICE u32 pair(const Weights& w, const u32 (&words)[WORDS], int row, int run, int pair) const {
        float2 codes = codebook.pair(w, [&](int index) { return words[index]; }, run, pair);
        float factor = CODES == INT4 && run % 2 ? scale(row) * (Codebook::factor(w, 1) / Codebook::factor(w, 0)) : scale(row), offset = IS_INTEGER ? shift(row) : -0.0f;
        return round_pair(multiply_add(codes.x, factor, offset), multiply_add(codes.y, factor, offset));
    }
};

// Exact codes less their zero point, or the entries of a table rounded to the kernel's type. Only
// `quantised_skinny.cu` can scale the sums of such short groups, and add their offsets.
struct Summing : Exchanging<Summing> {
    static constexpr bool SCALES_SUMS = true;
    u32 table;            // entry `lane % 16`
    float offsets[2][2];  // of each row, for the lane's own two runs

    DEVICE Summing(const Weights& w, const u32 (&lines)[2], u32 memory) : Exchanging(w, lines, memory), table(round_pair(w.table[threadIdx.x % 16], 0)) {}

    static DEVICE u32 minus(u32 zero) { return multiply_add_pair<T>(zero * 0x10001 + SIGNS, UNITS); }

    DEVICE float2 entry(const Weights& w, const Group& group, u32 zero_point, int row, u32 later) {
        offsets[row][later] = group.offset;
        float factor = IS_INTEGER ? SHORTFALL : CODES == FP8 && IS_SAME<T, f16> && w.is_e4m3 ? 256 : 1;
        return {group.scale * factor, __uint_as_float(minus(w.has_zero_points ? zero_point : u32(w.zero)))};
    }

    DEVICE u32 pair(const Weights& w, const u32 (&words)[WORDS], int row, int run, int pair) const {
        if constexpr (IS_INTEGER) {
            u32 codes = integer_pair([&](int index) { return words[index]; }, run, pair);
            return multiply_add_pair<T>(codes, shifted(UNITS, CODES == INT4 ? run % 2 * -4 : 0), has_shifts() ? __float_as_uint(shift(row)) : minus(w.zero));
        } else if constexpr (CODES == TABLE) {
            if (IS_SAME<T, bf16> && grouping.is_fp4) return multiply_add_pair<bf16>(fp4_pair(words, run, pair), shifted(UNITS, -1));
            u32 codes = words[run / 2] >> (run % 2 * 4 + 8 * pair);
            return __shfl_sync(~0u, table, codes >> 16) * 0x10000 + __shfl_sync(~0u, table, codes);
        } else if constexpr (IS_SAME<T, f16>) {
            return fp8_pair(words[run], pair, w.is_e4m3);
        } else {
            // As in `fp4_pair`, which makes them 2^120 or 2^112 times too small.
            u32 bits = widen_pair<true>(words[run], pair) * (32 >> w.is_e4m3) & (w.is_e4m3 ? 0x87f087f0 : 0x8fe08fe0);
            return multiply_add_pair<bf16>(bits, shifted(UNITS, w.is_e4m3 ? -7 : -15));
        }
    }
};

// Integers of 4 bits less their zero point, too small by FACTOR. In f16 that could overflow a scale, so there
// they are put into the last bits of BASE, which is 1024.
struct Nibbles : Decoder {
    static constexpr bool HAS_BASE = IS_SAME<T, f16>;
    static constexpr u32 BASE = HAS_BASE ? shifted(ONES, 10) : 0, UNIT = HAS_BASE ? ONES : UNITS;
    static constexpr float FACTOR = HAS_BASE ? 1 : SHORTFALL;
    u32 zero_point_unit, minus_zero, minus_zeros[2][2];  // for each row, those of the low nibbles and of the high ones

    DEVICE Nibbles(const Weights& w, const u32 (&lines)[2], u32)
        : Decoder(w, lines, 0), zero_point_unit(w.has_zero_points ? 0x10001 : 0), minus_zero(u32(w.zero) * 0x10001 + (BASE | SIGNS)) {}

    DEVICE void read_zero(const u8* tile, int row, u32 group) {
        u32 own = (grouping.shift ? places[row].read<u8>(tile, ZERO_POINTS, group) * zero_point_unit : 0) + minus_zero;
        // A high nibble keeps a sixteenth of BASE, so 960 less comes off.
        minus_zeros[row][1] = multiply_add_pair<T>(own, UNIT, HAS_BASE ? 0x63806380 : 0);
        minus_zeros[row][0] = HAS_BASE ? own : minus_zeros[row][1];
    }

    DEVICE u32 pair(const Weights&, const u32 (&words)[WORDS], int row, int run, int pair) const {
        u32 bits = words[run / 2] >> pair * 8;
        // (bits & mask) | BASE, which the compiler would make two instructions.
        asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(0x000f000f << run % 2 * 4), "n"(BASE));
        return multiply_add_pair<T>(bits, shifted(UNIT, run % 2 * -4), minus_zeros[row][run % 2]);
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
    DEVICE float scale(int row) const { return FACTOR * widen(own[row]); }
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
            float wide = FACTOR * widen(scale);
            highs[row] = HAS_BASE ? scale.bits : __float_as_uint(wide), lows[row] = __float_as_uint(wide - __uint_as_float(highs[row] & 0xffff0000));
        }
    }

    DEVICE u32 pair(const Weights& w, const u32 (&words)[WORDS], int row, int run, int pair) const {
        u32 codes = Nibbles::pair(w, words, row, run, pair);
        if (IS_SAME<S, T>) return multiply_add_pair<T>(codes, both_halves(highs[row], !HAS_BASE));
        return multiply_add_pair<T>(codes, both_halves(highs[row], 1), multiply_add_pair<T>(codes, both_halves(lows[row], 1)));
    }
};

// FP4 with a power of two for every 32, as bf16. The scale makes up for `fp4_pair`, but for 2^`boost`, which the host
// puts into alpha where scales would overflow.
struct Mxfp4 : Decoder {
    u32 bias, scales[2][2];  // for each row, those of the even groups and of the odd ones
    int step;

    DEVICE Mxfp4(const Weights& w, const u32 (&lines)[2], u32) : Decoder(w, lines, 0), bias(pinned((126 - w.boost) * 0x00800080)) {}

    DEVICE void begin(const Weights&, const u8* tile) {
#pragma unroll
        for (int i = 0; i < 4; ++i) scales[i / 2][i % 2] = widen_pair<false>(places[i / 2].read<u32>(tile, SCALES), i % 2) * 0x80 + bias;
    }
    DEVICE void select(const Weights&, const u8*, int run) { step = run / RUNS; }

    DEVICE u32 pair(const Weights&, const u32 (&words)[WORDS], int row, int run, int pair) const {
        return multiply_add_pair<bf16>(fp4_pair(words, run, pair), both_halves(scales[row][run / 2], step));
    }
};
