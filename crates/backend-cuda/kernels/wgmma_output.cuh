// How a warp of the `wgmma` kernel gets its sums to C.
//
// Contiguous rows take their bias in the accumulators, and pass through shared memory in rounded
// chunks of 16 rows by 128 bytes. The code for the usual outputs is unrolled; for GELU and SiLU it is
// in the ACTIVATED form of the kernel. Strided outputs and beta go through `finish_block`.
#pragma once
#include "hopper.cuh"
#include "output.cuh"

// A warp has STRIPS strips of 16 rows, 64 rows apart. In a strip, sums 4j to 4j + 3 of a lane are
// columns 8j + 2 (lane % 4) and the next, of row lane / 4 and of the row 8 below.
constexpr int STRIP_SUMS = BN / 2;
typedef Sum<T> Sums[STRIPS][STRIP_SUMS];

// A block is 32 columns of a strip, and 16 sums in each lane.
constexpr int STRIP_BLOCKS = (BN + BLOCK_COLS - 1) / BLOCK_COLS;
typedef Sum<T> Block[16];

constexpr int CHUNK_WIDTH = 128, WARP_BUFFER = BLOCK_ROWS * CHUNK_WIDTH;
constexpr bool IS_INTEGER = sizeof(T) == 1;

DEVICE u32 bits_of(float x) { return __float_as_uint(x); }
DEVICE u32 bits_of(int x) { return x; }

template <u32 TYPE> DEVICE u32 round_pair(float low, float high) {
    u32 pair;
    if (TYPE == F16) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    else asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

// Copies block `index`, which must be known at compile time.
DEVICE void extract(Block& block, const Sums& sums, int index) {
#pragma unroll
    for (int i = 0; i < 16; ++i) block[i] = sums[index / STRIP_BLOCKS][min(index % STRIP_BLOCKS * 16 + i, STRIP_SUMS - 1)];
}

// Calls `body` with block `index`. Registers cannot be indexed, so it branches to a copy of `body`.
template <int FIRST = 0, int END = STRIPS * STRIP_BLOCKS, class Body> DEVICE void with_block(const Sums& sums, int index, Body body) {
    if constexpr (END - FIRST == 1) {
        Block block;
        extract(block, sums, FIRST);
        body(block);
    } else if (index < (FIRST + END) / 2) {
        with_block<FIRST, (FIRST + END) / 2>(sums, index, body);
    } else {
        with_block<(FIRST + END) / 2, END>(sums, index, body);
    }
}

// These are opaque, or the compiler would merge the copies of a `body` and spill the sums to do so.
DEVICE float scaled(float x, float factor) {
    asm volatile("mul.f32 %0, %1, %2;" : "=f"(x) : "f"(x), "f"(factor));
    return x;
}
DEVICE int scaled(int x, int factor) {
    asm volatile("mul.lo.s32 %0, %1, %2;" : "=r"(x) : "r"(x), "r"(factor));
    return x;
}

// A warp's chunk of shared memory. Pieces of 16 bytes are swizzled by their row, against bank conflicts.
struct Chunk {
    u8* data;
    u64 policy;  // of L2, for the aligned stores
    u32 lane;

    // The lane is read anew for each tile. Otherwise every address that follows from it would be
    // worked out once, and take a register from the sums.
    DEVICE Chunk(u8* data, u64 policy) : data(data), policy(policy) { asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane)); }

    DEVICE u8* at(u32 row, u32 byte) const { return data + row * CHUNK_WIDTH + (byte ^ row % 8 * 16); }

    // Writes a block of 32-bit values, which fills it.
    DEVICE void put_wide(const Block& block) const {
        u32 own = shared_address(at(lane / 4, lane % 4 * 8));
#pragma unroll
        for (int i = 0; i < 16; i += 2)
            asm volatile("st.shared.v2.b32 [%0], {%1, %2};"
                         :: "r"((own ^ i / 4 * 32) + i / 2 % 2 * 8 * CHUNK_WIDTH), "r"(bits_of(block[i])), "r"(bits_of(block[i + 1])) : "memory");
    }

    // Rounds a block into its left or right half.
    template <u32 TYPE> DEVICE void put_narrow(const Block& b, u32 half) const {
        u32 own = shared_address(at(lane % 16, lane / 16 * 16));
#pragma unroll
        for (int i = 0; i < 16; i += 8)
            asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                         :: "r"(own ^ (half * 64 + i * 4)), "r"(round_pair<TYPE>(b[i], b[i + 1])), "r"(round_pair<TYPE>(b[i + 2], b[i + 3])),
                            "r"(round_pair<TYPE>(b[i + 4], b[i + 5])), "r"(round_pair<TYPE>(b[i + 6], b[i + 7])) : "memory");
    }

    template <class Word> DEVICE void store(u8* to, Word word) const { *reinterpret_cast<Word*>(to) = word; }
    DEVICE void store(u8* to, uint4 word) const {
        asm volatile("st.global.L2::cache_hint.v4.b32 [%0], {%1, %2, %3, %4}, %5;"
                     :: "l"(__cvta_generic_to_global(to)), "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w), "l"(policy));
    }

    // Stores a piece of each of RUN rows, which are DOWN apart, if they are among the first `rows`.
    template <class Word, int RUN, int DOWN> DEVICE void store_run(u8* to, i64 pitch, int row, int byte, int rows) const {
        Word words[RUN];
#pragma unroll
        for (int i = 0; i < RUN; ++i) words[i] = *reinterpret_cast<Word*>(at(row + i * DOWN, byte));
        to += row * pitch + byte;
#pragma unroll
        for (int i = 0; i < RUN; ++i, to += DOWN * pitch)
            if (row + i * DOWN < rows) store(to, words[i]);
    }

    DEVICE void store_aligned(u8* to, i64 pitch, int rows, int bytes) const {
        store_run<uint4, 4, 4>(to, pitch, lane / 8, lane % 8 * 16, int(lane % 8 * 16) < bytes ? rows : 0);
    }

    // Stores rows that are off 16-byte boundaries, one `Word` from each lane at a time.
    template <class Word> DEVICE void store_unaligned(u8* to, i64 pitch, int rows, int bytes) const {
#pragma unroll 1
        for (int byte = lane * sizeof(Word); byte < min(bytes, CHUNK_WIDTH); byte += 32 * sizeof(Word))
#pragma unroll 1
            for (int row = 0; row < BLOCK_ROWS; row += 8) store_run<Word, 8, 1>(to, pitch, row, byte, rows);
    }
};

// A warp's first element, and the first row and column that are its tile's own. A tile that was
// moved back from an edge shares the elements before those with its neighbour.
struct Corner {
    u32 slab;
    int row, col, own_row, own_col;
};

// What keeps a store from its shortest way, as bits. The lowest four are those of the addresses.
enum : u32 { OFF_WORDS = 3, OFF_VECTORS = 15, NOT_UNROLLED = 16, NOT_ROWS = 32, NOTHING = 64 };

// The type that unrolled code rounds to. It also stores f32, unless it is ACTIVATED.
constexpr u32 type_of(f16) { return F16; }
constexpr u32 type_of(bf16) { return BF16; }
constexpr u32 type_of(...) { return F32; }
constexpr u32 OWN_TYPE = type_of(T());

DEVICE int element_size(const Output& c) { return IS_INTEGER || c.type == F32 ? 4 : 2; }
DEVICE bool has_bias(const Output& c) { return !IS_INTEGER && c.bias; }

// The obstacles that all tiles have.
DEVICE u32 obstacles_of(const Output& c) {
    bool by_rows = c.col_stride == 1 && c.beta == 0.0 && c.bias_row_stride == 0;
    bool type_fits = IS_INTEGER || c.type == OWN_TYPE || (c.type == F32 && !ACTIVATED);
    bool unrolled = type_fits && (c.activation > RELU) == ACTIVATED && (has_bias(c) || c.alpha == 1.0);
    u32 address = u32(u64(c.data)) | u32(c.row_stride | c.batch_stride) * element_size(c);
    return settled(address & OFF_VECTORS | (unrolled ? 0 : NOT_UNROLLED) | (by_rows ? 0 : NOT_ROWS));
}

// Stores a warp's part of one tile.
struct Writer {
    const Output& c;
    const Grid& grid;
    Chunk chunk;
    Corner corner;
    u32 obstacles;
    // The first element, and the rows and the bytes of each that are inside C.
    u8* first;
    int rows, row_bytes;

    DEVICE Writer(const Output& c, const Grid& grid, Chunk chunk, Corner corner, u32 common) : c(c), grid(grid), chunk(chunk), corner(corner) {
        int size = element_size(c), m = int(grid.m), n = int(grid.n), bytes = min(n - corner.col, BN) * size;
        bool idle = max(corner.row, corner.own_row) >= m || corner.own_col >= n;
        u64 address = u64(c.data) + (corner.slab * c.batch_stride + corner.row * c.row_stride + corner.col) * size;
        first = static_cast<u8*>(__cvta_global_to_generic(settled(address)));
        rows = settled(m - corner.row), row_bytes = settled(bytes);
        obstacles = settled(idle ? NOTHING : common | bytes & OFF_VECTORS);
    }

    // Leaves the tile's bias in the chunk.
    DEVICE void fetch_bias() const {
        if (!has_bias(c) || obstacles >= NOT_ROWS) return;
        int col = corner.col + chunk.lane;
        float bias[STRIP_BLOCKS];
        gather(bias, c.bias, c.bias_type, col * c.bias_col_stride, 32 * c.bias_col_stride, Places(0, (int(grid.n) - col + 31) / 32));
#pragma unroll
        for (int i = 0; i < STRIP_BLOCKS; ++i) reinterpret_cast<float*>(chunk.data)[32 * i + chunk.lane] = bias[i];
        __syncwarp();
    }

    DEVICE void scale_and_add_bias(int (&)[STRIPS][STRIP_SUMS]) const {}
    DEVICE void scale_and_add_bias(float (&sums)[STRIPS][STRIP_SUMS]) const {
        float alpha = float(c.alpha);
#pragma unroll
        for (int j = 0; j < STRIP_SUMS / 4; ++j) {
            float2 bias = reinterpret_cast<float2*>(chunk.data)[4 * j + chunk.lane % 4];
#pragma unroll
            for (int i = 0; i < 4 * STRIPS; ++i) {
                float& sum = sums[i / 4][4 * j + i % 4];
                sum = fmaf(sum, alpha, i % 2 ? bias.y : bias.x);
            }
        }
        __syncwarp();
    }

    // With no loop and no branch, the stores queue up behind each other and the activation runs in
    // their shadow. That matters for a block's last tile, which nothing hides.
    template <u32 TYPE, u32 ACTIVATION> DEVICE void store_unrolled(const Sums& sums) const {
        i64 pitch = c.row_stride * (TYPE == F32 ? 4 : 2);
#pragma unroll
        for (int index = 0; index < STRIPS * STRIP_BLOCKS; ++index) {
            int strip = index / STRIP_BLOCKS, across = index % STRIP_BLOCKS;
            Block block;
            extract(block, sums, index);
            activate(ACTIVATION, block);
            if constexpr (TYPE == F32) chunk.put_wide(block);
            else chunk.put_narrow<TYPE>(block, across % 2);
            if (TYPE != F32 && across % 2 == 0 && across + 1 < STRIP_BLOCKS) continue;
            int along = (TYPE == F32 ? across : across / 2) * CHUNK_WIDTH;
            __syncwarp();
            chunk.store_aligned(first + 64 * strip * pitch + along, pitch, rows - 64 * strip, row_bytes - along);
            __syncwarp();
        }
    }

    // Stores contiguous rows of any type and alignment.
    DEVICE void store_rolled(const Sums& sums) const {
        bool narrow = element_size(c) == 2;
        i64 pitch = c.row_stride * element_size(c);
        Sum<T> factor = has_bias(c) ? 1 : Sum<T>(c.alpha);
#pragma unroll 1
        for (int strip = 0; strip < STRIPS; ++strip)
#pragma unroll 1
            for (u32 across = 0; across < STRIP_BLOCKS; ++across) {
                Block block;
                with_block(sums, strip * STRIP_BLOCKS + across, [&](const Block& own) {
#pragma unroll
                    for (int i = 0; i < 16; ++i) block[i] = scaled(own[i], factor);
                });
                activate(c.activation, block);
                if (!narrow) chunk.put_wide(block);
                else if (c.type == F16) chunk.put_narrow<F16>(block, across % 2);
                else chunk.put_narrow<BF16>(block, across % 2);
                if (narrow && across % 2 == 0 && across + 1 < STRIP_BLOCKS) continue;
                int along = (narrow ? across / 2 : across) * CHUNK_WIDTH, rows_left = rows - 64 * strip;
                u8* to = first + 64 * strip * pitch + along;
                __syncwarp();
                if (!(obstacles & OFF_VECTORS)) chunk.store_aligned(to, pitch, rows_left, row_bytes - along);
                else if (IS_INTEGER || !(obstacles & OFF_WORDS)) chunk.store_unaligned<u32>(to, pitch, rows_left, row_bytes - along);
                else chunk.store_unaligned<u16>(to, pitch, rows_left, row_bytes - along);
                __syncwarp();
            }
    }

    DEVICE void store_generally(const Sums& sums) const {
#pragma unroll 1
        for (int index = 0; index < STRIPS * STRIP_BLOCKS; ++index) {
            int row = corner.row + index / STRIP_BLOCKS * 64, left = index % STRIP_BLOCKS * BLOCK_COLS, col = corner.col + left;
            int2 end = {int(grid.m) - row, min(int(grid.n) - col, BN - left)};
            if (end.x <= 0 || end.y <= 0) continue;
            with_block(sums, index, [&](const Block& block) { chunk.put_wide(block); });
            auto read = [&](int r, int j) { return *reinterpret_cast<Sum<T>*>(chunk.at(r, 4 * j)); };
            finish_block(c, corner.slab, row, col, {corner.own_row - row, corner.own_col - col}, end, read);
        }
    }

    // Whole rows store shared elements from both tiles, which give them the same bits.
    DEVICE void store(Sums& sums) const {
        if (obstacles & NOTHING) return;
        if (__builtin_expect(obstacles & NOT_ROWS, 0)) return store_generally(sums);
        if (has_bias(c)) scale_and_add_bias(sums);
        if (__builtin_expect(obstacles, 0)) return store_rolled(sums);
        if constexpr (ACTIVATED) {
            if (c.activation == GELU) store_unrolled<OWN_TYPE, GELU>(sums);
            else store_unrolled<OWN_TYPE, SILU>(sums);
        } else {
#pragma unroll
            for (int strip = 0; strip < STRIPS && c.activation == RELU; ++strip) activate(RELU, sums[strip]);
            if (OWN_TYPE == F32 || c.type == F32) store_unrolled<F32, IDENTITY>(sums);
            else store_unrolled<OWN_TYPE, IDENTITY>(sums);
        }
    }
};
