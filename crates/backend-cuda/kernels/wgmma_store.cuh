// Staged stores of the `wgmma` kernel.
//
// A consumer rounds its accumulators into a buffer of 64 lines by 128 bytes in shared memory, from
// which each warp copies 16 lines to C. Lines are the tile's rows, or its columns if the store is
// transposed. An addend (the old C or the residual) comes the opposite way through the same buffer.
// One filling of a buffer is a chunk of 16-bit values, or a block of 32-bit ones.
#pragma once
#include "epilogue.cuh"
#include "wgmma_tile.cuh"

constexpr int WARP_BUFFER = BLOCK_ROWS * LINE, BUFFER = 4 * WARP_BUFFER;

// They write the accumulators' type, or the inputs' own if that has 16 bits.
constexpr bool CAN_NARROW = IS_SAME<T, f16> || IS_SAME<T, bf16>;
static_assert(sizeof(Acc) == 4, "a block of accumulators fills a warp's buffer");

DEVICE Acc widen_half(u32 bits) { return IS_SAME<T, f16> ? widen(f16{u16(bits)}) : widen(bf16{u16(bits)}); }

// Pieces of 16 bytes are swizzled by their line, against bank conflicts.
DEVICE u32 staged_offset(u32 line, u32 byte) { return line * LINE + (byte ^ line % 8 * 16); }

// A consumer's first element in the raster, and the first row and column that are its tile's own. A tile
// that was moved back from an edge leaves the elements before those to its neighbour.
struct TileOrigin {
    int row, col, own_row, own_col;

    // The consumer's rows and columns that it is to store, from and up to.
    DEVICE int2 rows(const WgmmaParams& p) const { return {own_row - row, min(int(p.raster.sides[0]) - row, CONSUMER_ROWS)}; }
    DEVICE int2 cols(const WgmmaParams& p) const { return {own_col - col, min(int(p.raster.sides[1]) - col, int(p.width))}; }

    // The blocks that have some of those.
    DEVICE u32 blocks(const WgmmaParams& p) const {
        u32 across = cols(p).x < cols(p).y ? (1 << (cols(p).y + 31) / 32) - 1 : 0, blocks = 0;
#pragma unroll
        for (int strip = 0; strip < STRIPS; ++strip)
            if (max(rows(p).x, STRIP_ROWS * strip) < min(rows(p).y, STRIP_ROWS * (strip + 1))) blocks |= across << strip * STRIP_BLOCKS;
        return blocks;
    }
};

// How a tile lies in the buffer. Code for one known form folds these away.
struct Form {
    bool narrow, transposed, gated;

    DEVICE int size() const { return narrow ? 2 : 4; }
    DEVICE int line_bytes() const { return LINE >> gated; }
    DEVICE u32 fillings(u32 blocks) const { return narrow ? blocks & EVEN_BLOCKS : blocks; }

    // The line of C that a consumer's part starts in, and the element of that line.
    DEVICE int2 start(const TileOrigin& origin) const { return {transposed ? origin.col : origin.row, (transposed ? origin.row : origin.col) >> gated}; }

    // The lines and the bytes of the consumer's part of C that lie before a block's filling.
    DEVICE int2 place(u32 block) const {
        int strip = block / STRIP_BLOCKS, across = block % STRIP_BLOCKS >> narrow;
        return {STRIP_ROWS * (transposed ? across : strip), line_bytes() * (transposed ? strip : across)};
    }
};

DEVICE Form form_of(const WgmmaParams& p) {
    return {CAN_NARROW && p.epilogue.c.dtype != F32, CAN_NARROW && p.store.transposed, CAN_NARROW && p.epilogue.gated};
}

// A thread's place in its consumer, and its moves between registers and a buffer.
struct Stager {
    Form form;
    u32 consumer, warp, lane;

    Stager() = default;
    DEVICE Stager(Form form, u32 warp_index) : form(form), consumer(warp_index / 4), warp(warp_index % 4), lane(thread_index() % 32) {}

    // Orders the threads that share the lines of a buffer.
    DEVICE void sync() const { form.transposed ? sync_consumer(consumer) : __syncwarp(); }

    // Where this lane points for `stmatrix` and `ldmatrix`, which move 8 values of each lane: the first or
    // second `part` of the first or second `half` of a chunk. Gating leaves one part.
    DEVICE u32 matrix_offset(u32 half, u32 part) const {
        u32 by_rows = staged_offset(BLOCK_ROWS * warp + lane % 16, lane / 16 * 16);
        u32 by_cols = form.gated ? staged_offset(lane, 16 * warp) : staged_offset(lane / 16 * 8 + lane % 8, 32 * warp + lane / 8 % 2 * 16);
        return (form.transposed ? by_cols : by_rows) ^ (half * (form.transposed ? 32 * LINE : form.line_bytes() / 2) + part * (form.transposed ? 16 * LINE : 32));
    }
    // The same for pair `index` of a block of 32-bit values.
    DEVICE u32 pair_offset(int index) const {
        return (staged_offset(BLOCK_ROWS * warp + lane / 4, lane % 4 * 8) ^ index / 2 * 32) + index % 2 * 8 * LINE;
    }
    // The same for the 16 bytes that it moves to global memory in line `4 i + lane / 8` of its warp.
    DEVICE u32 vector_offset(int i) const { return (staged_offset(BLOCK_ROWS * warp + lane / 8, lane % 8 * 16) ^ i % 2 * 64) + 4 * i * LINE; }

    DEVICE void put_wide(const Block& values, u8* buffer) const {
#pragma unroll
        for (int i = 0; i < 8; ++i) *reinterpret_cast<Vector<Acc, 2>*>(buffer + pair_offset(i)) = {values[2 * i], values[2 * i + 1]};
    }

    DEVICE void put(const Block& values, u8* buffer, u32 half) const {
        if (!form.narrow) return put_wide(values, buffer);
#define STMATRIX(order)                                                                       \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" order ".shared.b16 [%0], {%1, %2, %3, %4};" \
                 :: "r"(shared_address(buffer) + matrix_offset(half, part)), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory")
#pragma unroll
        for (int part = 0; part < 2; ++part) {
            const Acc* eight = values + 8 * part;
            u32 r[4] = {round_pair(eight[0], eight[1]), round_pair(eight[2], eight[3]), round_pair(eight[4], eight[5]), round_pair(eight[6], eight[7])};
            if (part == 1 && form.gated) break;
            if (form.transposed) STMATRIX(".trans");
            else STMATRIX("");
        }
    }

    // Adds `factor` times the addend, which has arrived where the block will be put.
    DEVICE void add(Block& values, Acc factor, const u8* buffer, u32 half) const {
#define LDMATRIX(order)                                                                       \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(buffer) + matrix_offset(half, part && !form.gated)) : "memory")
        if (!form.narrow) {
#pragma unroll
            for (int i = 0; i < 16; ++i)
                values[i] = multiply_add(reinterpret_cast<const Vector<Acc, 2>*>(buffer + pair_offset(i / 2))->at[i % 2], factor, values[i]);
        } else if constexpr (CAN_NARROW) {
#pragma unroll
            for (int part = 0; part < 2; ++part) {
                u32 r[4];
                if (form.transposed) LDMATRIX(".trans");
                else LDMATRIX("");
#pragma unroll
                for (int i = 0; i < 8; ++i) values[8 * part + i] = multiply_add(widen_half(r[i / 2] >> i % 2 * 16), factor, values[8 * part + i]);
            }
        }
    }
};

// A warp's lines in C, and its moves to them from a buffer.
struct Lines {
    // The first byte that this lane moves, and from there the lines and the bytes of each that may be stored.
    u8* first;
    int2 lines, bytes;

    Lines() = default;
    DEVICE Lines(const WgmmaParams& p, const Stager& s, const WorkTile& work, const TileOrigin& origin) {
        Form form = s.form;
        const Matrix& c = p.epilogue.c;
        int own_line = BLOCK_ROWS * s.warp + s.lane / 8, own_byte = s.lane % 8 * 16;
        int2 start = form.start(origin), down = form.transposed ? origin.cols(p) : origin.rows(p);
        int begin = ((form.transposed ? origin.own_row : origin.own_col) >> form.gated) - start.y;
        int end = min((form.transposed ? CONSUMER_ROWS : int(p.width)) >> form.gated, int(p.epilogue.sides[!form.transposed]) - start.y);
        lines = {down.x - own_line, down.y - own_line};
        bytes = {begin * form.size() - own_byte, end * form.size() - own_byte};
        i64 elements = work.item.offset(c.batch_strides) + work.split * p.epilogue.split_stride + start.y;
        first = static_cast<u8*>(c.data) + elements * form.size() + (start.x + own_line) * p.store.pitch + own_byte;
    }

    DEVICE void store_vectors(const WgmmaParams& p, const Stager& s, u32 block, const u8* buffer) const {
        uint4 held[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) held[i] = *reinterpret_cast<const uint4*>(buffer + s.vector_offset(i));
        int2 before = s.form.place(block);
        bool has_bytes = before.y >= bytes.x && before.y < bytes.y && (!s.form.gated || s.lane % 8 < 4);
        int begin = lines.x - before.x, end = has_bytes ? lines.y - before.x : 0;
        u8* to = first + before.x * p.store.pitch + before.y;
        u64 policy = l2_policy(p.store.evict_first);
#pragma unroll
        for (int i = 0; i < 4; ++i, to += 4 * p.store.pitch)
            if (4 * i >= begin && 4 * i < end)
                asm volatile("st.global.L2::cache_hint.v4.b32 [%0], {%1, %2, %3, %4}, %5;"
                             :: "l"(to), "r"(held[i].x), "r"(held[i].y), "r"(held[i].z), "r"(held[i].w), "l"(policy));
    }

    // Stores lines that start or end off 16-byte boundaries, one `Word` from each lane at a time.
    template <class Word> DEVICE void store_words(const WgmmaParams& p, const Stager& s, u32 block, const u8* buffer) const {
        constexpr int RUN = 8;
        // From this lane's first vector back to the filling's first byte in the warp's first line.
        int down = s.form.place(block).x - s.lane / 8, along = s.form.place(block).y - s.lane % 8 * 16;
        // A bit for each of the warp's lines that is stored.
        auto lines_before = [](int line) { return (1u << min(max(line, 0), BLOCK_ROWS)) - 1; };
        u32 stored = lines_before(lines.y - down) & ~lines_before(lines.x - down);
        i64 pitch = opaque(p.store.pitch);
#pragma unroll 1
        for (int byte = max(bytes.x - along, 0) + s.lane * sizeof(Word); byte < min(bytes.y - along, s.form.line_bytes()); byte += 32 * sizeof(Word)) {
            u64 to = u64(first + down * pitch + along + byte);
            u32 from = shared_address(buffer) + s.warp * WARP_BUFFER + byte;
#pragma unroll 1
            for (u32 left = stored; left; left >>= RUN, from += RUN * LINE) {
                Word words[RUN];
                // Buffers start on whole lines, so the swizzle may be applied to the address.
#pragma unroll
                for (int i = 0; i < RUN; ++i) words[i] = *static_cast<const Word*>(__cvta_shared_to_generic((from ^ 16 * i) + i * LINE));
#pragma unroll
                for (int i = 0; i < RUN; ++i, to = opaque(to + pitch))
                    if (left >> i & 1) *static_cast<Word*>(__cvta_global_to_generic(to)) = words[i];
            }
        }
    }
};

// A consumer's barriers for the addend, one for each buffer, and the parity of each one's next phase.
struct AddendBarriers {
    static constexpr u32 COUNT = 4, BYTES = 8 * COUNT;
    u32 first, parities = 0;

    DEVICE Barrier at(u32 buffer) const { return {first + 8 * buffer}; }
    DEVICE void wait(u32 buffer) {
        at(buffer).wait(parities >> buffer & 1);
        parities ^= 1 << buffer;
    }
};

// The addend of a warp's lines. It comes by TMA, since so many ordinary loads would hold up the main loop.
struct Addend {
    int4 origin;

    Addend() = default;
    DEVICE Addend(const WgmmaParams& p, const Stager& s, const WorkTile& work, const TileOrigin& tile)
        : origin{s.form.start(tile).y, s.form.start(tile).x + BLOCK_ROWS * int(s.warp),
                 int(work.item.inner & p.store.addend_masks[1]), int(work.item.outer & p.store.addend_masks[0])} {}

    DEVICE int4 box(Form form, u32 block) const {
        return {origin.x + (form.place(block).y >> (form.narrow ? 1 : 2)), origin.y + form.place(block).x, origin.z, origin.w};
    }

    // Starts to copy the first filling of `ahead`, if there is one, and takes that off.
    DEVICE void fetch(const WgmmaParams& p, const Stager& s, u32& ahead, u8* buffer, Barrier arrival) const {
        __syncwarp();
        if (ahead && elect_one()) {
            fence_for_boxes();
            arrival.expect(WARP_BUFFER);
            load_box(p.maps[2], box(s.form, __ffs(ahead) - 1), shared_address(buffer) + s.warp * WARP_BUFFER, arrival, 0, false);
        }
        ahead &= ahead - 1;
    }
};
