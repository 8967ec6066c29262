// The parameters of the `wgmma` kernel, and which units each of its blocks works on.
#pragma once
#include "wgmma_relay.cuh"

constexpr int CONSUMER_WARPS = 4 * CONSUMERS, TILE_WARPS = PING_PONG ? 4 : CONSUMER_WARPS, BM = 16 * STRIPS * TILE_WARPS;
// A k tile is one line of the 128-byte swizzle, and four instructions deep.
constexpr int LINE = 128, BK = LINE / sizeof(T), STEPS = 4;

// How one operand is loaded. The blocks of a cluster that need the same tile each load a share of
// its lines and send it to all of them.
//
// TMA is slow to fill lines outside the matrix. So a side shorter than the tile loads only what it
// has, and a tile that would overhang is moved back to start at `last`, overlapping its neighbour.
struct Feed {
    u32 side;         // the rows of shared memory that it takes
    u32 share_lines;  // the lines of one block's share
    u32 boxes, bytes; // what arrives for each k tile
    int last;
    u32 sharers;      // the mask of the blocks that share with block 0, or none
    u32 batched, read_once;
};

constexpr u32 SEATS = 144;

// The grid counts the tiles of whole clusters.
struct HopperParams {
    TensorMap maps[2];
    Output c;
    Grid grid;
    Feed feeds[2];
    Relay relay;
    Divisor stages;
    u32 cluster_m_log2, cluster_n_log2;
    u32 seated, hands_over_early, streams_output;
    u8 seats[SEATS];  // if `seated`, the first unit of each cluster; see `src/launch/topology.rs`
};

// This block's place in its cluster, and the cluster's in the grid.
struct Place {
    u32 size, index, count, rank, row, col;

    DEVICE Place(const HopperParams& p) {
        u32 size_log2 = p.cluster_m_log2 + p.cluster_n_log2;
        size = 1 << size_log2, index = blockIdx.x >> size_log2, count = gridDim.x >> size_log2;
        u32 seat = p.seats[min(index, SEATS - 1)];
        // A relay's helpers come first in the grid, and last in each wave.
        index = p.seated ? seat : index < p.relay.helpers ? count - 1 - index : index - p.relay.helpers;
        rank = blockIdx.x & (size - 1), row = rank & ((1 << p.cluster_m_log2) - 1), col = rank >> p.cluster_m_log2;
    }
    DEVICE int first_row(const HopperParams& p, const Unit& unit) const { return ((unit.tile_m << p.cluster_m_log2) + row) * BM; }
    DEVICE int first_col(const HopperParams& p, const Unit& unit) const { return ((unit.tile_n << p.cluster_n_log2) + col) * BN; }
};

// A cluster's way through its units: one of each wave, and the heads of a relay if it helps in one.
struct Walk {
    u32 index;
    bool is_head = false;

    DEVICE Walk(const HopperParams& p, const Place& place) : index(place.index) { turn_to_heads(p); }
    DEVICE void turn_to_heads(const HopperParams& p) {
        u32 relayed = p.grid.units - p.relay.first, helper = index - p.relay.due - relayed;
        is_head = PING_PONG && helper < min(relayed, p.relay.helpers);
        if (is_head) index = p.relay.first + helper;
    }
    DEVICE void advance(const HopperParams& p, const Place& place) {
        index += is_head ? p.relay.helpers : place.count;
        if (!is_head) turn_to_heads(p);
        else if (is_over(p)) index = p.relay.due + place.index, is_head = false;
    }
    DEVICE bool is_over(const HopperParams& p) const { return index >= p.grid.units; }
    DEVICE bool is_tail(const HopperParams& p) const { return PING_PONG && !is_head && index >= p.relay.first; }

    // The k tiles of a unit that is not split.
    DEVICE u32 turns(const HopperParams& p) const {
        return is_head ? p.relay.head : (u32(p.grid.k) + BK - 1) / BK - (is_tail(p) ? p.relay.head : 0);
    }
    DEVICE u32 turns(const HopperParams& p, const Unit& unit) const { return PING_PONG ? turns(p) : (u32(unit.depth) + BK - 1) / BK; }
};
