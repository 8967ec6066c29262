// The cube core's instructions, on the hardware's fractal layouts.
//
// A fractal is 16 lines of 32 bytes. L1 keeps all lines' first 32 bytes together, then their second,
// and so on. L0A keeps a row of fractals along k together, L0B a row along n, and L0C a column of
// 16 x 16 sums.
#pragma once

#include "storage.hpp"

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define SIM_HOT __attribute__((target_clones("avx2", "default"), optimize("O3")))
#else
#define SIM_HOT
#endif

namespace sim {

// sums (m x n) += a (m x k) * b (k x n), in the order of k and without fused multiply-adds, so that
// every host gives the same bits.
SIM_HOT static void add_product(float* __restrict sums, const float* a, const float* __restrict b, int m, int n, int k)
{
    for (int i = 0; i < m; ++i, sums += n) {
        for (int p = 0; p < k; ++p) {
            const float factor = a[i * k + p];
            for (int j = 0; j < n; ++j) {
                sums[j] += factor * b[p * n + j];
            }
        }
    }
}

SIM_HOT static void add_integer_product(uint32_t* __restrict sums, const int16_t* a, const int16_t* __restrict b,
                                        int m, int n, int k)
{
    for (int i = 0; i < m; ++i, sums += n) {
        for (int p = 0; p < k; ++p) {
            const int16_t factor = a[i * k + p];
            for (int j = 0; j < n; ++j) {
                sums[j] += int16_t(factor * b[p * n + j]);
            }
        }
    }
}

class Cube {
public:
    // Injected faults.
    bool reluDropsNan = false;
    bool wrongSum = false;
    bool nanFaults = false;

    explicit Cube(Storage& storage) : storage(storage) {}

    void load(const Instruction& in)
    {
        if (in.global.nz) {
            return load_nz(in);
        }
        const TileInfo& tile = in.to;
        const int64_t size = size_of(tile.type);
        // The size comes from the global tensor, not from the tile's valid size.
        const int64_t lines = tile.byColumns ? in.global.cols : in.global.rows;
        const int64_t length = tile.byColumns ? in.global.rows : in.global.cols;
        const int64_t capacity = tile.byColumns ? tile.cols : tile.rows;
        check_range("TLOAD's line count", lines, 1, least(capacity, 16384));
        check_range("TLOAD's line length", length, 1, least(tile.byColumns ? tile.rows : tile.cols, 65535));
        check_range("TLOAD's pitch", in.global.pitch, 1, 65535);
        check_range("the rows of a plain tile in L1", tile.fractal ? 1 : tile.rows, 1, 1);
        check_multiple("TLOAD's address", in.global.address, size);

        const int64_t bytes = length * size;
        const Region to = storage.open(tile, round_up(bytes, 32) * capacity, true);
        for (int64_t line = 0; line < lines; ++line) {
            const uint8_t* from = storage.memory->read(in.global.address + line * in.global.pitch * size, bytes);
            for (int64_t byte = 0; byte < bytes; byte += 32) {
                const int64_t offset = byte * capacity + line * 32;
                const int64_t count = least(32, bytes - byte);
                memcpy(to.write(offset, count), from + byte, count);
                to.clear(offset + count, 32 - count);
            }
        }
    }

    void extract(const Instruction& in)
    {
        // L0A's lines are rows and L0B's are columns; both run along k.
        const TileInfo &tile = in.to, &panel = in.a;
        const bool left = tile.buffer == Buffer::L0A;
        const bool transpose = panel.byColumns == left;
        const int64_t size = size_of(tile.type), c0 = 32 / size;
        const int64_t square = size == 1 ? 32 : 16;
        const int64_t lineUnit = transpose ? square : 16, kUnit = transpose ? square : c0;
        const int64_t firstLine = left ? in.row : in.col, firstK = left ? in.col : in.row;
        check_multiple("TEXTRACT's offset along m or n", firstLine, lineUnit);
        check_multiple("TEXTRACT's offset along k", firstK, kUnit);
        for (const TileInfo* t : {&tile, &panel}) {
            check_multiple("a tile's size along m or n", left ? t->rows : t->cols, lineUnit);
            check_multiple("a tile's size along k", left ? t->cols : t->rows, kUnit);
        }
        check_range("TEXTRACT's row offset", in.row, 0, panel.rows - tile.rows);
        check_range("TEXTRACT's column offset", in.col, 0, panel.cols - tile.cols);

        const int64_t rows = tile.compact ? tile.validRows : tile.rows;
        const int64_t cols = tile.compact ? tile.validCols : tile.cols;
        const int64_t lines = round_up(left ? rows : cols, 16);
        const int64_t depth = round_up(left ? cols : rows, tile.kAligned && size == 4 ? 16 : kUnit);
        const int64_t pitch = left ? depth / c0 : lines / 16;
        const int64_t capacity = panel.byColumns ? panel.cols : panel.rows;
        const int64_t reach = transpose ? firstLine + round_up(lines, lineUnit) : firstK + depth;

        const Region from = storage.open(panel, reach * size * capacity, false);
        const Region to = storage.open(tile, round_up(lines, lineUnit) * depth * size, true);
        storage.pitch(tile) = pitch;
        for (int64_t line = 0; line < lines; ++line) {
            for (int64_t block = 0; block < depth / c0; ++block) {
                const int64_t offset = l0_offset(left, pitch, line, block);
                const int64_t k = firstK + block * c0;
                if (!transpose) {
                    to.copy(offset, from, k * size * capacity + (firstLine + line) * 32, 32);
                    continue;
                }
                const int64_t byte = (firstLine + line) * size;
                const int64_t source = byte / 32 * 32 * capacity + k * 32 + byte % 32;
                if (size == 1) {
                    gather<1>(to, offset, from, source);
                } else if (size == 2) {
                    gather<2>(to, offset, from, source);
                } else {
                    gather<4>(to, offset, from, source);
                }
            }
        }
    }

    void move_bias(const Instruction& in)
    {
        const int64_t bytes = in.a.cols * size_of(in.a.type);
        check_multiple("the bytes that TMOV moves", bytes, 64);
        const Region from = storage.open(in.a, bytes, false);
        storage.open(in.to, bytes, true).copy(0, from, 0, bytes);
    }

    void multiply(const Instruction& in)
    {
        const int64_t m = in.a.validRows, k = in.a.validCols, n = in.b.validCols;
        check_range("TMATMUL's m", m, 1, 4095);
        check_range("TMATMUL's k", k, 1, 4095);
        check_range("TMATMUL's n", n, 1, 4095);
        const int64_t size = size_of(in.a.type), c0 = 32 / size;
        const int64_t height = round_up(m, 16), width = round_up(n, 16);
        const int64_t depth = round_up(k, size == 4 && (in.a.kAligned || in.b.kAligned) ? 16 : c0);
        const bool accumulate = in.op == Op::MatmulAcc;

        const Region a = storage.open(in.a, height * depth * size, false);
        const Region b = storage.open(in.b, width * round_up(k, c0) * size, false);
        const Region c = storage.open(in.to, height * width * 4, true, accumulate && (m / 16) * (n / 16) >= 10);
        check_pitch(in.a, depth / c0);
        check_pitch(in.b, width / 16);

        sums.resize(m * n * 4);
        if (accumulate) {
            check_range("TMATMUL_ACC's input address", in.c.address, in.to.address, in.to.address);
            check_pitch(in.to, height);
            for_sums(m, n, height, [&](int64_t flat, int64_t offset, int64_t bytes) {
                memcpy(&sums[flat], c.read(offset, bytes), bytes);
            });
        } else if (in.op == Op::MatmulBias) {
            const uint8_t* bias = storage.open(in.c, width * 4, false).read(0, n * 4);
            for (int64_t row = 0; row < m; ++row) {
                memcpy(&sums[row * n * 4], bias, n * 4);
            }
        } else {
            memset(sums.data(), 0, sums.size());
        }

        const Type type = in.a.type;
        if (type == Type::I8) {
            const auto decode = [](const uint8_t* from) { return int16_t(int8_t(*from)); };
            add_integer_product(reinterpret_cast<uint32_t*>(sums.data()),
                                unpack<int16_t>(lefts, a, true, depth / c0, m, k, 1, decode),
                                unpack<int16_t>(rights, b, false, width / 16, n, k, 1, decode), m, n, k);
        } else {
            const auto decode = [type, faults = nanFaults](const uint8_t* from) {
                const float value = widen(type, from);
                if (faults && isnan(value)) {
                    violate("injected fault: an input of the cube is NaN");
                }
                return value;
            };
            add_product(reinterpret_cast<float*>(sums.data()),
                        unpack<float>(lefts, a, true, depth / c0, m, k, size, decode),
                        unpack<float>(rights, b, false, width / 16, n, k, size, decode), m, n, k);
        }

        c.clear(0, height * width * 4);
        storage.pitch(in.to) = height;
        for_sums(m, n, height, [&](int64_t flat, int64_t offset, int64_t bytes) {
            memcpy(c.write(offset, bytes), &sums[flat], bytes);
        });
    }

    void store(const Instruction& in)
    {
        const TileInfo& tile = in.a;
        const int64_t m = tile.validRows, n = tile.validCols, size = size_of(in.global.type);
        check_range("TSTORE's rows", m, 1, 8192);
        check_range("TSTORE's columns", n, 1, 4095);
        check_range("the rows of TSTORE's target", in.global.rows, m, m);
        check_range("the columns of TSTORE's target", in.global.cols, n, n);
        check_range("TSTORE's pitch", in.global.pitch, n, INT32_MAX);
        check_multiple("TSTORE's address", in.global.address, size);
        const int64_t height = tile.compact ? round_up(m, 16) : tile.rows;
        const Region from = storage.open(tile, height * round_up(n, 16) * 4, false);
        check_pitch(tile, height);

        sums.resize(m * n * 4);
        for_sums(m, n, height, [&](int64_t flat, int64_t offset, int64_t bytes) {
            memcpy(&sums[flat], from.read(offset, bytes), bytes);
        });
        if (wrongSum) {
            sums[3] ^= 0x40;
            wrongSum = false;
        }
        const uint8_t* sum = sums.data();
        for (int64_t row = 0; row < m; ++row) {
            uint8_t* to = storage.memory->write(in.global.address + row * in.global.pitch * size, n * size);
            for (int64_t col = 0; col < n; ++col, sum += 4, to += size) {
                if (tile.type == Type::I32) {
                    const int32_t value = read_as<int32_t>(sum);
                    write_as(to, in.relu && value < 0 ? 0 : value);
                } else {
                    const float value = read_as<float>(sum);
                    const bool cut = in.relu && (value < 0 || (reluDropsNan && isnan(value)));
                    narrow(in.global.type, cut ? 0.0f : value, to);
                }
            }
        }
    }

private:
    Storage& storage;
    std::vector<uint8_t> sums, lefts, rights;

    // Copies a burst of 32-byte rows from each strip.
    void load_nz(const Instruction& in)
    {
        const TileInfo& tile = in.to;
        const int64_t rows = in.global.rows, strips = in.global.cols / 16;
        check_range("the rows of a load from NZ", tile.validRows, rows, rows);
        check_range("the columns of a load from NZ", tile.validCols, in.global.cols, in.global.cols);
        check_range("the rows that a load from NZ skips", in.global.pitch / 16 - rows, 0, 65535);
        check_multiple("the address of a load from NZ", in.global.address, 32);
        const Region to = storage.open(tile, strips * 32 * tile.rows, true);
        for (int64_t strip = 0; strip < strips; ++strip) {
            const uint8_t* from = storage.memory->read(in.global.address + strip * in.global.pitch * 2, rows * 32);
            memcpy(to.write(strip * 32 * tile.rows, rows * 32), from, rows * 32);
        }
    }

    static int64_t l0_offset(bool left, int64_t pitch, int64_t line, int64_t block)
    {
        return (left ? line / 16 * pitch + block : block * pitch + line / 16) * 512 + line % 16 * 32;
    }

    // Fills 32 bytes with one element from each of successive lines in L1.
    template <int kSize>
    static void gather(const Region& to, int64_t offset, const Region& from, int64_t source)
    {
        for (int i = 0; i < 32 / kSize; ++i) {
            to.copy(offset + i * kSize, from, source + i * 32, kSize);
        }
    }

    // Visits each run of up to 16 sums, with its byte offset in a row-major matrix and in L0C.
    template <typename Visit>
    static void for_sums(int64_t m, int64_t n, int64_t height, Visit visit)
    {
        for (int64_t col = 0; col < n; col += 16) {
            for (int64_t row = 0; row < m; ++row) {
                visit((row * n + col) * 4, (col * height + row * 16) * 4, least(16, n - col) * 4);
            }
        }
    }

    // Decodes the valid part of an L0 tile into a row-major matrix.
    template <typename T, typename Decode>
    static const T* unpack(std::vector<uint8_t>& space, const Region& tile, bool left, int64_t pitch, int64_t lines,
                           int64_t k, int64_t size, Decode decode)
    {
        space.resize(lines * k * sizeof(T));
        T* matrix = reinterpret_cast<T*>(space.data());
        const int64_t c0 = 32 / size, lineStep = left ? k : 1, kStep = left ? 1 : lines;
        for (int64_t block = 0; block * c0 < k; ++block) {
            const int64_t count = least(c0, k - block * c0);
            for (int64_t line = 0; line < lines; ++line) {
                const uint8_t* from = tile.read(l0_offset(left, pitch, line, block), count * size);
                for (int64_t i = 0; i < count; ++i) {
                    matrix[line * lineStep + (block * c0 + i) * kStep] = decode(from + i * size);
                }
            }
        }
        return matrix;
    }

    void check_pitch(const TileInfo& tile, int64_t expected)
    {
        const int64_t written = storage.pitch(tile);
        if (written != expected) {
            violate("fractal pitch: the tile in %s was written with pitch %ld and is read with %ld; ragged edges "
                    "need compact tiles, and a transposed f32 A needs SetKAligned",
                    kBufferNames[int(tile.buffer)], long(written), long(expected));
        }
    }
};

} // namespace sim
