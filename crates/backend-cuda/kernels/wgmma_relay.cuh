// Evens out a last wave that does not fill the chip. The clusters that it would leave idle multiply
// the first k tiles of its units, their heads, ahead of time. They leave the raw sums in scratch
// memory, and each unit's own cluster carries on from those. The bits are those without a relay.
//
// The helping clusters are the first of the grid and wait for nobody, so they run even if only part
// of the grid fits the chip at once.
#pragma once
#include "wgmma_output.cuh"

struct Relay {
    uint4* batons;
    u64 token;    // marks a baton as complete; it is random, so that scratch memory needs no clearing
    u32 first;    // the first unit of the last wave; with no relay, the number of units
    u32 due;      // the first unit of the wave that the heads go before
    u32 helpers;  // clusters
    u32 head;     // the k tiles of each unit that a helper takes
};

// The sums of one warp on their way, and then a line for the token.
struct Baton {
    static constexpr int VECTORS = STRIPS * STRIP_SUMS / 4, SIZE = 32 * VECTORS + 8;
    typedef Vector<Sum<T>, 4> Four;
    uint4* data;
    u64 token;

    DEVICE Baton(const Relay& relay, u32 index) : data(relay.batons + index * SIZE), token(relay.token) {}
    DEVICE uint4* mark() const { return data + 32 * VECTORS; }

    DEVICE void pass(const Sums& sums) const {
        Four* own = reinterpret_cast<Four*>(data) + threadIdx.x % 32;
#pragma unroll
        for (int i = 0; i < VECTORS; ++i) {
            auto* four = sums[4 * i / STRIP_SUMS] + 4 * i % STRIP_SUMS;
            own[32 * i] = {four[0], four[1], four[2], four[3]};
        }
        __syncwarp();
        if (threadIdx.x % 32 == 0) asm volatile("st.release.gpu.global.u64 [%0], %1;" :: "l"(mark()), "l"(token) : "memory");
    }

    // Also wipes the token, since the replays of a graph all use the same one.
    DEVICE void take(Sums& sums) const {
        u64 seen;
        do asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(mark()) : "memory");
        while (!__all_sync(~0u, seen == token));
        __syncwarp();
        if (threadIdx.x % 32 == 0) asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" :: "l"(mark()), "l"(~token) : "memory");
        const Four* own = reinterpret_cast<const Four*>(data) + threadIdx.x % 32;
#pragma unroll
        for (int i = 0; i < VECTORS; ++i) {
            Four four = own[32 * i];
#pragma unroll
            for (int j = 0; j < 4; ++j) sums[4 * i / STRIP_SUMS][4 * i % STRIP_SUMS + j] = four.at[j];
        }
    }
};
