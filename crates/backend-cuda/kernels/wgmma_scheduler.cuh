// Which work tiles each block of the `wgmma` kernel computes.
#pragma once
#include "wgmma_tile.cuh"

// This block's cluster, and its place there. Ranks run down m first, then along n, then along k.
struct Cluster {
    u32 index, count;
    u32 row, col, split;
    u32 sharers, first_sharer;  // the blocks with the same part of k, which load for each other

    DEVICE Cluster(const WgmmaParams& p) {
        u32 rank, sharers_log2 = p.cluster_log2[0] + p.cluster_log2[1];
        asm volatile("mov.u32 %0, %%clusterid.x;\nmov.u32 %1, %%nclusterid.x;\nmov.u32 %2, %%cluster_ctarank;" : "=r"(index), "=r"(count), "=r"(rank));
        u32 place = p.affinity[min(index, MOST_CLUSTERS - 1)];
        if (p.has_affinity) index = place;
        sharers = 1 << sharers_log2, split = rank >> sharers_log2, first_sharer = split << sharers_log2;
        row = rank & ((1 << p.cluster_log2[0]) - 1), col = (rank - first_sharer) >> p.cluster_log2[0];
    }
    DEVICE u32 sharer(const WgmmaParams& p) const { return (col << p.cluster_log2[0]) + row; }
    DEVICE int first_row(const WgmmaParams& p, const WorkTile& work) const { return ((work.tile_m << p.cluster_log2[0]) + row) * BM; }
    DEVICE int first_col(const WgmmaParams& p, const WorkTile& work) const { return ((work.tile_n << p.cluster_log2[1]) + col) * p.width; }
};

struct KRange {
    int begin;
    u32 k_tiles;
};

// A persistent cluster takes one work tile of each wave. With stream-K, the tiles that do not fill a
// wave go first, and the clusters that they would leave idle help: each takes the head, the first k
// tiles, of several. The others stay in step along k, and so go on sharing their loads in L2.
struct TileScheduler {
    u32 index;
    bool is_head;

    DEVICE TileScheduler(const WgmmaParams& p, const Cluster& cluster) {
        u32 shared = p.stream_k.tiles;
        is_head = cluster.index - shared < shared;
        index = is_head ? cluster.index - shared : cluster.index < shared ? cluster.index : cluster.index + shared;
    }
    DEVICE void advance(const WgmmaParams& p, const Cluster& cluster) {
        u32 shared = p.stream_k.tiles, next_head = index + cluster.count - shared;
        is_head &= next_head < shared;
        index = is_head ? next_head : index < shared ? shared + cluster.index : index + cluster.count;
    }
    DEVICE bool is_done(const WgmmaParams& p) const { return index >= p.raster.work_tiles; }
    DEVICE bool is_shared(const WgmmaParams& p) const { return index < p.stream_k.tiles; }

    // This block's part of the `depth` elements of k that start at `begin`.
    DEVICE KRange k_range(const WgmmaParams& p, const Cluster& cluster, int begin, u32 depth) const {
        u32 skipped = is_shared(p) && !is_head ? p.stream_k.head * BK : cluster.split * p.block_depth;
        return {begin + int(skipped), is_head ? p.stream_k.head : (min(depth - skipped, p.block_depth) + BK - 1) / BK};
    }
};
