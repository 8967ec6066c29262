// The tile of the `wgmma` kernel, and how a consumer holds it.
#pragma once
#include "hopper.cuh"

constexpr int CONSUMER_WARPS = 4 * CONSUMERS, TILE_CONSUMERS = PING_PONG ? 1 : CONSUMERS;
// A strip is the 64 rows of one instruction.
constexpr int STRIP_ROWS = 64, CONSUMER_ROWS = STRIPS * STRIP_ROWS, BM = TILE_CONSUMERS * CONSUMER_ROWS;
// A k tile is one line of the 128-byte swizzle, and four instructions deep.
constexpr int LINE = 128, BK = LINE / sizeof(T), K_STEPS = 4;

// Each warp has 16 rows of a strip. Accumulators 4j to 4j + 3 of a lane are columns 8j + 2 (lane % 4)
// and the next, of row lane / 4 and of the row 8 below. A narrower tile uses the first ones.
// Those past the widest tile round up to whole chunks, and take no registers.
typedef Accumulator<T> Acc;
typedef Acc Accumulators[STRIPS][(MAX_WIDTH + 63) / 64 * 32];

constexpr int SPARE_REGISTERS = REGISTERS - STRIPS * MAX_WIDTH / 2;

// A block is 32 columns of a strip, and 16 accumulators in each lane. Sets of blocks are bit masks.
// A chunk is an even block and the next.
constexpr int STRIP_BLOCKS = (MAX_WIDTH + 63) / 64 * 2, BLOCKS = STRIPS * STRIP_BLOCKS;
constexpr u32 EVEN_BLOCKS = 0x55555555;
typedef Acc Block[16];

static_assert(MAX_WIDTH % 32 == 0, "a block is worked on whole");

DEVICE Acc& accumulator(Accumulators& acc, int block, int i) { return acc[block / STRIP_BLOCKS][block % STRIP_BLOCKS * 16 + i]; }

// Calls `body(block)` in unrolled code for the first of every STEP blocks, if one of them is in `blocks`.
// It leaves a strip in one jump, since each jump over code waits for the instruction cache.
template <int STEP = 1, class Body> DEVICE void unrolled_blocks(u32 blocks, Body body) {
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip)
#pragma unroll
        for (int across = 0; across < MAX_WIDTH / 32; across += STEP) {
            u32 rest = (blocks >> strip * STRIP_BLOCKS & ((1 << STRIP_BLOCKS) - 1)) >> across;
            if (!rest) break;
            if (rest & ((1 << STEP) - 1)) body(strip * STRIP_BLOCKS + across);
        }
}

// The named barriers: one for each warp of a ping-pong, one for each consumer, and one for all consumers.
enum : u32 { ORDER_BARRIERS = 1, CONSUMER_BARRIERS = 9, TILE_BARRIER = 12 };

DEVICE void sync_consumer(u32 consumer) { sync_threads(CONSUMER_BARRIERS + consumer, 128); }
