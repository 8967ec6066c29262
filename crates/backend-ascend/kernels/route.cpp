// Sorts a mixture's pairs of token and expert by expert: a stable counting sort on one scalar unit.
//
//   ends[expert]   where that expert's rows end
//   tokens[row]    the token of each sorted row, or -1 past the last end
//   rows[pair]     the sorted row of each pair, or -1 if its expert does not exist
#include "common.hpp"

namespace crossgemm {

struct RouteArgs {
    int64_t tokens, topK, experts;
    int64_t tokenPitch, pairPitch; // of `chosen`
};

#if defined(__DAV_VEC__)
namespace {

// The expert of a pair, or -1.
AICORE inline int32_t Expert(__gm__ int32_t* chosen, const RouteArgs& r, int64_t token, int64_t choice)
{
    const int32_t expert = Read(chosen + token * r.tokenPitch + choice * r.pairPitch);
    return expert >= 0 && expert < r.experts ? expert : -1;
}

// Adds 1 to a counter, and returns what it held.
AICORE inline int32_t Advance(__gm__ int32_t* counter)
{
    const int32_t before = Read(counter);
    Write(counter, before + 1);
    return before;
}

AICORE inline void Sort(__gm__ int32_t* chosen, __gm__ int32_t* ends, __gm__ int32_t* tokens, __gm__ int32_t* rows,
                        const RouteArgs& r)
{
    for (int64_t expert = 0; expert < r.experts; ++expert) {
        Write(ends + expert, 0);
    }
    for (int64_t token = 0; token < r.tokens; ++token) {
        for (int64_t choice = 0; choice < r.topK; ++choice) {
            const int32_t expert = Expert(chosen, r, token, choice);
            if (expert >= 0) {
                Advance(ends + expert);
            }
        }
    }
    // Each count becomes its expert's start, which placing the pairs then moves to its end.
    int32_t start = 0;
    for (int64_t expert = 0; expert < r.experts; ++expert) {
        const int32_t count = Read(ends + expert);
        Write(ends + expert, start);
        start += count;
    }
    for (int64_t row = start; row < r.tokens * r.topK; ++row) {
        Write(tokens + row, -1);
    }
    for (int64_t token = 0; token < r.tokens; ++token) {
        for (int64_t choice = 0; choice < r.topK; ++choice) {
            const int32_t expert = Expert(chosen, r, token, choice);
            const int32_t row = expert >= 0 ? Advance(ends + expert) : -1;
            Write(rows + token * r.topK + choice, row);
            if (row >= 0) {
                Write(tokens + row, int32_t(token));
            }
        }
    }
    // A scalar store stays in this core's cache until it is written back.
    dcci((__gm__ void*)ends, cache_line_t::ENTIRE_DATA_CACHE);
    dsb(DSB_DDR);
}

} // namespace
#endif

} // namespace crossgemm

__global__ AICORE void CrossgemmRoute(__gm__ uint8_t* chosen, __gm__ uint8_t* ends, __gm__ uint8_t* tokens,
                                      __gm__ uint8_t* rows, crossgemm::RouteArgs r)
{
#if defined(__DAV_VEC__)
    if (crossgemm::Worker(1) == 0) {
        crossgemm::Sort((__gm__ int32_t*)chosen, (__gm__ int32_t*)ends, (__gm__ int32_t*)tokens,
                        (__gm__ int32_t*)rows, r);
    }
#endif
}

extern "C" void crossgemm_launch(uint32_t blocks, void* stream, uint8_t* const* m, const crossgemm::RouteArgs* r)
{
    CROSSGEMM_ON(blocks, stream, CrossgemmRoute)(m[0], m[1], m[2], m[3], *r);
}
