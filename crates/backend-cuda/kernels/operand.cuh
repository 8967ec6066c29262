// How the multistage kernels copy k tiles of an input to shared memory. Lines that k ends in are
// filled with zeros. What lies past the side is left as it is, and makes sums that nobody stores.
#pragma once
#include "common.cuh"

constexpr int THREADS = WARPS_M * WARPS_N * 32, WM = BM / WARPS_M, WN = BN / WARPS_N;
constexpr bool COPIES_ASYNC = ASYNC && __CUDA_ARCH__ >= 800;

// Copies N elements, or the `left` that there are and zeros for the rest. Memory is faster in pieces of
// 256 bytes, so with AHEAD, L2 also fetches what the next k tile needs of the line.
template <int N, bool AHEAD = false> DEVICE void copy(T* to, const T* from, int left) {
    constexpr int BYTES = N * sizeof(T);
#define CP_ASYNC(form) \
    asm volatile("cp.async." form " [%0], [%1], %2, %3;" :: "r"(shared_address(to)), "l"(from), "n"(BYTES), "r"(max(0, min(left, N)) * int(sizeof(T))) : "memory")
    if constexpr (COPIES_ASYNC && BYTES == 16 && AHEAD) {
        CP_ASYNC("cg.shared.global.L2::256B");
    } else if constexpr (COPIES_ASYNC && BYTES == 16) {
        CP_ASYNC("cg.shared.global.L2::128B");
    } else if constexpr (COPIES_ASYNC && BYTES >= 4) {
        CP_ASYNC("ca.shared.global.L2::128B");
    } else if (left >= N) {
        *reinterpret_cast<Vector<T, N>*>(to) = *reinterpret_cast<const Vector<T, N>*>(from);
    } else {
#pragma unroll 1
        for (int i = 0; i < N; ++i) to[i] = i < left ? from[i] : T();
    }
}

// One input's SIDE x BK tile. It is read in lines along its contiguous axis, and staged along k
// or along the side, as the arithmetic wants it.
template <int SIDE, bool K_MAJOR, bool STAGED_K_MAJOR> struct Operand {
    static constexpr int PITCH = STAGED_K_MAJOR ? BK + K_MAJOR_PAD : SIDE + SIDE_MAJOR_PAD;
    static constexpr int SIZE = PITCH * (STAGED_K_MAJOR ? SIDE : BK);
    static constexpr int LINES = K_MAJOR ? SIDE : BK, LENGTH = K_MAJOR ? BK : SIDE;
    static constexpr bool TRANSPOSES = K_MAJOR != STAGED_K_MAJOR;
    static constexpr int VECTOR = TRANSPOSES ? 1 : 16 / sizeof(T);
    // Threads side by side in a line. When transposing, 8 x 4 lanes fall into 32 different banks.
    static constexpr int ABREAST = TRANSPOSES ? 8 : LENGTH / VECTOR < THREADS ? LENGTH / VECTOR : THREADS;
    static constexpr int LINE_STEP = THREADS / ABREAST, OWN_LINES = (LINES + LINE_STEP - 1) / LINE_STEP;
    static_assert(!SWIZZLED || LINE_STEP % 8 == 0, "a thread's lines are swizzled alike");

    // With SWIZZLED, the same piece of 16 bytes in any 8 lines falls into 8 different banks.
    static DEVICE int offset(int side, int k) {
        constexpr int PIECES = PITCH / VECTOR < 8 ? PITCH / VECTOR : 8;
        int line = STAGED_K_MAJOR ? side : k, at = STAGED_K_MAJOR ? k : side;
        return line * PITCH + (SWIZZLED ? at ^ line / (8 / PIECES) % PIECES * VECTOR : at);
    }
    static DEVICE int in_line(int line, int at) { return K_MAJOR ? offset(line, at) : offset(at, line); }

    const Input& input;
    // This thread's first vector of the next k tile, in global memory and in a stage.
    const T* next;
    u32 own_to;
    int side_left;

    DEVICE Operand(const Input& input, const WorkTile& work, u32 start, i64 extent)
        : input(input),
          next(static_cast<const T*>(input.data) + work.item.offset(input.batch_strides) + start / 16 * input.stride_16 +
               work.k_begin * input.k_stride + source(own_line(), own_start())),
          own_to(opaque(in_line(own_line(), own_start()))), side_left(int(min(extent - start, i64(SIDE)))) {}

    DEVICE const T* corner() const { return next - source(own_line(), own_start()); }
    static DEVICE int own_line(u32 thread = thread_index()) { return thread / ABREAST; }
    static DEVICE int own_start(u32 thread = thread_index()) { return thread % ABREAST * VECTOR; }
    DEVICE i64 along_side(u32 index) const { return index % 8 * input.side_stride + index / 8 % 2 * input.stride_8 + index / 16 * input.stride_16; }
    DEVICE i64 source(int line, int at) const { return along_side(K_MAJOR ? line : at) + (K_MAJOR ? at : line) * input.k_stride; }
    DEVICE bool is_contiguous() const { return TRANSPOSES ? input.k_stride == 1 : input.vectors; }
    DEVICE bool has_whole_vectors() const { return is_contiguous() && (K_MAJOR || side_left % VECTOR == 0); }

    // Copies part `part` of `parts` of this thread's lines, and moves on past them; after the last, to
    // the next k tile. With WHOLE, each vector is inside or outside.
    template <bool WHOLE> DEVICE void copy_lines(T* staged, int k_left, int part = 0, int parts = 1) {
        u32 thread = WHOLE ? threadIdx.x : thread_index();
        int line = own_line(thread), at = own_start(thread), lines = K_MAJOR ? side_left : k_left, length = K_MAJOR ? k_left : side_left;
#pragma unroll
        for (int i = part * OWN_LINES / parts; i < (part + 1) * OWN_LINES / parts; ++i) {
            int down = i * LINE_STEP;
#pragma unroll
            for (int along = 0; along < LENGTH; along += ABREAST * VECTOR) {
                int left = WHOLE ? VECTOR : line + down < lines ? length - at - along : 0;
                bool is_inside = (K_MAJOR ? line + down : at + along) < side_left && (LINES % LINE_STEP == 0 || line + down < LINES);
                if (is_inside) copy<VECTOR, K_MAJOR>(staged + own_to + in_line(down, along), next + (K_MAJOR ? along : along_side(along)), left);
            }
            next = opaque(next + ((i + 1 < OWN_LINES ? source(down + LINE_STEP, 0) : BK * input.k_stride) - source(down, 0)));
        }
    }

    // Any strides and alignment, one element at a time. Elements too small for `cp.async` pass
    // through registers, as many at once as the accumulators leave room for.
    DEVICE void copy_elements(T* staged, int k_left) const {
        constexpr int SIDE_BY_SIDE = LENGTH < THREADS ? LENGTH : THREADS, DOWN = THREADS / SIDE_BY_SIDE;
        constexpr int MOST = WM * WN <= 1024 ? 16 : 4, RUN = LINES / DOWN < MOST ? LINES / DOWN : MOST;
        constexpr bool DIRECTLY = COPIES_ASYNC && sizeof(T) >= 4;
        static_assert(LINES % (RUN * DOWN) == 0 && THREADS % SIDE_BY_SIDE == 0, "threads tile the lines");
        int lines = K_MAJOR ? side_left : k_left, length = K_MAJOR ? k_left : side_left;
        const T* from = corner();
#pragma unroll 1
        for (int at = thread_index() % SIDE_BY_SIDE; at < LENGTH; at += SIDE_BY_SIDE) {
            int inside = at < length ? lines : 0;
#pragma unroll 1
            for (int first = thread_index() / SIDE_BY_SIDE; first < LINES; first += RUN * DOWN) {
                T held[RUN];
#pragma unroll
                for (int i = 0, line = first; i < RUN; ++i, line += DOWN) {
                    if (DIRECTLY) copy<1>(staged + in_line(line, at), from + source(line, at), line < inside);
                    else held[i] = line < inside ? from[source(line, at)] : T();
                }
#pragma unroll
                for (int i = 0; !DIRECTLY && i < RUN; ++i) staged[in_line(first + i * DOWN, at)] = held[i];
            }
        }
    }

    DEVICE void load(T* staged, int k_left) {
        if (!is_contiguous()) copy_elements(staged, k_left), advance();
        else copy_lines<false>(staged, k_left);
    }
    DEVICE void advance() { next += BK * input.k_stride; }
};
