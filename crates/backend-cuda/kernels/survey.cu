// Reports where each block runs, and how far that SM is from one line of L2. Configuration: ELEMENT, unused.
#include "common.cuh"

extern "C" __global__ void survey(const __grid_constant__ Survey p) {
    follow_earlier_kernels();
    if (threadIdx.x != 0) return;
    Sighting own = {0, ~0u};
    asm volatile("mov.u32 %0, %%smid;" : "=r"(own.sm));
    // An atomic is served by the line's home, never by a copy in the nearer half of L2. These also
    // keep the block on its SM until all the others are placed.
    for (u32 zero = 0, round = 0; round < 32; ++round) {
        u32 start = clock();
        zero = atomicAdd(p.line + zero, 0);
        if (zero == 0) own.cycles = min(own.cycles, u32(clock()) - start);
    }
    p.sightings[blockIdx.x] = own;
}
