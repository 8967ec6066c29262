// Violations and element types.
#pragma once

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "instruction.hpp"

namespace sim {

// A broken rule. The text starts with the rule's name.
struct Violation {
    char text[400];
};

[[noreturn]] __attribute__((format(printf, 1, 2), cold, noinline)) inline void violate(const char* format, ...)
{
    Violation violation;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(violation.text, sizeof violation.text, format, arguments);
    va_end(arguments);
    throw violation;
}

inline void check_range(const char* what, long value, long least, long most)
{
    if (value < least || value > most) {
        violate("field limit: %s is %ld, outside %ld..%ld", what, value, least, most);
    }
}

inline void check_multiple(const char* what, long value, long unit)
{
    if (value % unit != 0) {
        violate("alignment: %s is %ld, not a multiple of %ld", what, value, unit);
    }
}

inline int64_t round_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }
inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t size_of(Type type)
{
    return type == Type::I8 || type == Type::U8 ? 1 : type == Type::F16 || type == Type::Bf16 ? 2 : 4;
}

template <typename T>
T read_as(const void* from)
{
    T value;
    memcpy(&value, from, sizeof value);
    return value;
}

template <typename T>
void write_as(void* to, T value) { memcpy(to, &value, sizeof value); }

inline float widen(Type type, const uint8_t* from)
{
    if (type == Type::F32) {
        return read_as<float>(from);
    }
    if (type == Type::I32 || type == Type::U8) {
        return type == Type::U8 ? float(*from) : float(read_as<int32_t>(from));
    }
    const uint32_t bits = read_as<uint16_t>(from);
    uint32_t wide = bits << 16;
    if (type == Type::Bf16) {
        return read_as<float>(&wide);
    }
    const uint32_t magnitude = bits & 0x7fff;
    if (magnitude < 0x400) {
        return (bits >> 15 ? -0x1p-24f : 0x1p-24f) * float(magnitude);
    }
    wide = (wide & 0x80000000) | ((magnitude << 13) + ((magnitude >= 0x7c00 ? 224 : 112) << 23));
    return read_as<float>(&wide);
}

// Rounds to nearest, ties to even.
inline void narrow(Type type, float value, uint8_t* to)
{
    if (type == Type::F32) {
        return write_as(to, value);
    }
    if (type == Type::I32) {
        return write_as(to, int32_t(lrintf(value)));
    }
    const uint32_t bits = read_as<uint32_t>(&value);
    const uint32_t magnitude = bits & 0x7fffffff;
    uint32_t result;
    if (type == Type::Bf16) {
        result = isnan(value) ? 0x7fc0 : (magnitude + 0x7fff + (magnitude >> 16 & 1)) >> 16;
    } else if (isnan(value)) {
        result = 0x7e00;
    } else if (fabsf(value) >= 65520.0f) {
        result = 0x7c00;
    } else if (fabsf(value) < 0x1p-14f) {
        result = uint32_t(lrintf(fabsf(value) * 0x1p24f));
    } else {
        result = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    }
    write_as(to, uint16_t(result | (bits >> 16 & 0x8000)));
}

} // namespace sim
