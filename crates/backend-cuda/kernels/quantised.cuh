// Decoding quantised weights, which `src/quantised/weights.rs` lays out for the lanes of a warp.
//
// A strip is 16 rows of the n x k weight, and a step is 64 of its columns. In a step, lane `4 g + t` has
// columns 16 t to 16 t + 15 of rows g and g + 8, which lie in one group. Four of those make a quad.
// Configuration: CODES, the kind of code.
#pragma once
#include "epilogue.cuh"

constexpr int STRIP = 16, STEP = 64;
// A lane's codes of one row, and what a strip has of a step.
constexpr int WORDS = CODES == INT4 || CODES == TABLE ? 2 : CODES == INT6 ? 3 : 4, STEP_BYTES = WORDS * 32 * 8;

// A lane's words of a step, each for both of its rows.
struct Codes {
    Vector<u32, 2> words[WORDS];

    // They are read once, so they leave L1 to the activations.
    DEVICE void load(const u8* strip, u32 step, u32 lane) {
#pragma unroll
        for (int i = 0; i < WORDS; ++i)
            asm volatile("ld.global.nc.L1::no_allocate.v2.b32 {%0, %1}, [%2];"
                         : "=r"(words[i].at[0]), "=r"(words[i].at[1]) : "l"(strip + step * STEP_BYTES + (32 * i + lane) * 8));
    }

    // A byte for each code.
    DEVICE u32 quad(int row, int index) const {
        if constexpr (WORDS == 4) return words[index].at[row];
        u32 low = words[index / 2].at[row] >> index % 2 * 4 & 0x0f0f0f0f, tops = words[WORDS - 1].at[row];
        return WORDS == 2 ? low : low | ((index < 3 ? tops << (4 - 2 * index) : tops >> 2) & 0x30303030);
    }
};

// The value of FP8 in the top byte, with `gap` fewer bits of exponent than f32, unless it is special.
DEVICE float fp8(u32 top, u32 gap) {
    return __uint_as_float(int(top) >> gap & (0x80000000 | 0x7f000000 >> gap)) * __uint_as_float((255 - (128 >> gap)) << 23);
}

// One kind of number for both rows of a lane, in each of STRIPS strips.
template <int STRIPS> struct Stored {
    // The aligned 8 bytes that the two lie in, whatever their size, and where in those.
    u64 bits[STRIPS];
    u32 byte;

    DEVICE void load(const Numbers& numbers, const u8* const (&strips)[STRIPS], u32 group, u32 lane) {
        u32 offset = numbers.offset + (group * STRIP + lane / 4 * 2) * numbers.size;
        byte = offset % 8;
#pragma unroll
        for (int s = 0; s < STRIPS; ++s) bits[s] = __ldg(reinterpret_cast<const u64*>(strips[s] + (offset - byte)));
    }

    DEVICE void decode(u32 kind, float (&values)[STRIPS][2]) const {
        auto each = [&](auto value) {
#pragma unroll
            for (int i = 0; i < 2 * STRIPS; ++i) values[i / 2][i % 2] = value(bits[i / 2] >> 8 * byte, i % 2);
        };
        if (kind == SCALE_F16) each([](u64 own, int row) { return widen(f16{u16(u32(own) >> 16 * row)}); });
        else if (kind == SCALE_U8) each([](u64 own, int row) { return float(u8(u32(own) >> 8 * row)); });
        else if (kind == SCALE_BF16) each([](u64 own, int row) { return widen(bf16{u16(u32(own) >> 16 * row)}); });
        else if (kind == SCALE_F32) each([](u64 own, int row) { return __uint_as_float(u32(own >> 32 * row)); });
        else if (kind == SCALE_I8) each([](u64 own, int row) { return float(i8(u32(own) >> 8 * row)); });
        else if (kind == SCALE_E8M0) each([](u64 own, int row) { return __uint_as_float(max(u32(u8(u32(own) >> 8 * row)) << 23, 1u << 22)); });
        else each([](u64 own, int row) { return fp8(u32(own) << (24 - 8 * row), 4); });
    }
};

// A byte in the last bits of this number adds itself to it.
constexpr float BYTE_BASE = 1 << 23;

// What turns a lane's codes of one step into values.
template <int STRIPS> struct Decoder {
    Stored<STRIPS> stored[4];
    float zeros[STRIPS][2], scales[STRIPS][2], offsets[STRIPS][2];

    // Starts the loads that `prepare` waits for.
    DEVICE Decoder(const Weights& w, const u8* const (&strips)[STRIPS], u32 step, u32 lane) {
        u32 column = step * STEP + lane % 4 * 16, groups[2] = {quotient(column, w.groups[0]), quotient(column, w.groups[1])};
#pragma unroll
        for (int i = 0; i < 4; ++i)
            if (i == 0 || w.numbers[i].size) stored[i].load(w.numbers[i], strips, groups[i / 2], lane);
    }

    DEVICE void prepare(const Weights& w) {
        auto each = [](auto body) {
#pragma unroll
            for (int i = 0; i < 2 * STRIPS; ++i) body(i / 2, i % 2);
        };
        float outer[STRIPS][2];
        each([&](int s, int row) { zeros[s][row] = BYTE_BASE + w.zero, offsets[s][row] = -0.0f; });
        stored[0].decode(w.numbers[0].kind, scales);
        if (w.numbers[2].size) {
            stored[2].decode(w.numbers[2].kind, outer);
            if (w.divides) each([&](int s, int row) { scales[s][row] = __fdiv_rn(scales[s][row], outer[s][row]); });
            else each([&](int s, int row) { scales[s][row] = times(scales[s][row], outer[s][row]); });
        }
        if (CODES == TABLE || CODES == FP8 || !w.numbers[1].size) return;
        stored[1].decode(w.numbers[1].kind, offsets);
        if (w.has_zero_points) each([&](int s, int row) { zeros[s][row] += offsets[s][row], offsets[s][row] = -0.0f; });
        if (!w.numbers[3].size) return;
        stored[3].decode(w.numbers[3].kind, outer);
        each([&](int s, int row) { offsets[s][row] = times(offsets[s][row], outer[s][row]); });
    }

    // The values of a quad. Each lane has entry `lane % 16` of the table, and all must call this.
    DEVICE void quad(const Weights& w, float entry, const Codes& codes, int s, int row, int index, float (&values)[4]) const {
        u32 bytes = codes.quad(row, index);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            float number;
            if constexpr (CODES == TABLE) number = __shfl_sync(~0u, entry, codes.words[index / 2].at[row] >> (8 * i + index % 2 * 4));
            else if constexpr (CODES == FP8) number = fp8(bytes << (24 - 8 * i), w.exponent_gap);
            else number = plus(__uint_as_float(__byte_perm(bytes, __float_as_uint(BYTE_BASE), 0x7650 + i)), -zeros[s][row]);
            values[i] = multiply_add(number, scales[s][row], offsets[s][row]);
        }
    }
};
