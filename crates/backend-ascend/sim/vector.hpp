// The vector core's instructions, on row-major tiles in the unified buffer.
#pragma once

#include "storage.hpp"

namespace sim {

class Vector {
public:
    explicit Vector(Storage& storage) : storage(storage) {}

    // TLOAD and TSTORE.
    void transfer(const Instruction& in)
    {
        const bool load = in.op == Op::Load;
        const TileInfo& tile = load ? in.to : in.a;
        const int64_t size = size_of(tile.type), bytes = tile.validCols * size;
        check_range("the rows of a tile in UB", tile.rows, 1, 4095);
        check_range("the rows of a transfer", in.global.rows, tile.validRows, tile.validRows);
        check_range("the columns of a transfer", in.global.cols, tile.validCols, tile.validCols);
        check_range("the bytes between a transfer's rows", in.global.pitch * size, bytes, INT32_MAX);
        check_multiple("a transfer's address", in.global.address, size);
        const Region region = open(tile, load);
        for (int64_t row = 0; row < tile.validRows; ++row) {
            const uintptr_t address = in.global.address + row * in.global.pitch * size;
            const int64_t offset = row * tile.cols * size;
            if (load) {
                region.clear(offset, round_up(bytes, 32));
                memcpy(region.write(offset, bytes), storage.memory->read(address, bytes), bytes);
            } else {
                memcpy(storage.memory->write(address, bytes), region.read(offset, bytes), bytes);
            }
        }
    }

    void compute(const Instruction& in)
    {
        const bool hasA = in.op != Op::Fill, hasB = in.op >= Op::Add && in.op <= Op::MulRow;
        const bool isRow = in.op == Op::AddRow || in.op == Op::MulRow;
        const int64_t rows = in.to.validRows, cols = in.to.validCols, size = size_of(in.to.type);
        if (in.op != Op::Convert && size != 4) {
            violate("unsupported: vector arithmetic is simulated for f32 and i32");
        }
        const Region a = hasA ? source(in.a, rows, cols) : Region{};
        const Region b = hasB ? source(in.b, isRow ? 1 : rows, cols) : Region{};
        const Region to = open(in.to, true);
        const int64_t aSize = size_of(in.a.type);
        for (int64_t row = 0; row < rows; ++row) {
            const uint8_t* x = hasA ? a.read(row * in.a.cols * aSize, cols * aSize) : nullptr;
            const uint8_t* y = hasB ? b.read(isRow ? 0 : row * in.b.cols * 4, cols * 4) : nullptr;
            uint8_t* out = to.write(row * in.to.cols * size, cols * size);
            if (in.op == Op::Convert) {
                convert(in.to.type, out, in.a.type, x, cols);
            } else if (in.to.type == Type::I32) {
                if (in.op != Op::Fill && in.op != Op::Add && in.op != Op::AddScalar) {
                    violate("unsupported: the only simulated i32 arithmetic is addition");
                }
                each(out, x, y, uint32_t(int32_t(in.scalar)), cols, [](uint32_t x, uint32_t y) { return x + y; });
            } else {
                apply(in.op, out, x, y, float(in.scalar), cols);
            }
        }
    }

    // TGATHER: each element is the one of a single row that its index names.
    void gather(const Instruction& in)
    {
        const int64_t rows = in.to.validRows, cols = in.to.validCols;
        const Region table = source(in.a, 1, in.a.validCols), indices = source(in.b, rows, cols);
        const uint8_t* values = table.read(0, in.a.validCols * 4);
        const Region to = open(in.to, true);
        for (int64_t row = 0; row < rows; ++row) {
            const uint8_t* index = indices.read(row * in.b.cols * 4, cols * 4);
            uint8_t* out = to.write(row * in.to.cols * 4, cols * 4);
            for (int64_t col = 0; col < cols; ++col) {
                const int32_t at = read_as<int32_t>(index + col * 4);
                check_range("TGATHER's index", at, 0, in.a.validCols - 1);
                memcpy(out + col * 4, values + at * 4, 4);
            }
        }
    }

private:
    Storage& storage;

    Region open(const TileInfo& tile, bool write)
    {
        const int64_t elements = (tile.validRows - 1) * tile.cols + tile.validCols;
        return storage.open(tile, round_up(elements * size_of(tile.type), 32), write);
    }

    Region source(const TileInfo& tile, int64_t rows, int64_t cols)
    {
        check_range("a source's valid rows", tile.validRows, rows, rows);
        check_range("a source's valid columns", tile.validCols, cols, cols);
        return open(tile, false);
    }

    // A missing x is 0, and a missing y is the scalar.
    template <typename T, typename Function>
    static void each(uint8_t* out, const uint8_t* x, const uint8_t* y, T scalar, int64_t count, Function function)
    {
        for (int64_t at = 0; at < count * 4; at += 4) {
            write_as<T>(out + at, function(x ? read_as<T>(x + at) : T(0), y ? read_as<T>(y + at) : scalar));
        }
    }

    static void convert(Type type, uint8_t* out, Type fromType, const uint8_t* from, int64_t count)
    {
        const int64_t size = size_of(type), fromSize = size_of(fromType);
        for (int64_t i = 0; i < count; ++i) {
            narrow(type, widen(fromType, from + i * fromSize), out + i * size);
        }
    }

    static void apply(Op op, uint8_t* out, const uint8_t* a, const uint8_t* b, float scalar, int64_t count)
    {
        const auto with = [=](auto function) { each(out, a, b, scalar, count, function); };
        switch (op) {
        case Op::Abs: return with([](float x, float) { return fabsf(x); });
        case Op::Exp: return with([](float x, float) { return expf(x); });
        case Op::Add:
        case Op::AddRow:
        case Op::AddScalar: return with([](float x, float y) { return x + y; });
        case Op::Sub: return with([](float x, float y) { return x - y; });
        case Op::Mul:
        case Op::MulRow:
        case Op::MulScalar: return with([](float x, float y) { return x * y; });
        case Op::Div: return with([](float x, float y) { return x / y; });
        case Op::MinScalar: return with([](float x, float y) { return x > y ? y : x; });
        case Op::MaxScalar: return with([](float x, float y) { return x < y ? y : x; });
        default: return with([](float, float y) { return y; });
        }
    }
};

} // namespace sim
