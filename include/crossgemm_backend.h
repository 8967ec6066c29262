/* The C interface between crossgemm and a back end.
 *
 * A plugin is a shared library that exports crossgemm_backend_v1. It is never unloaded.
 *
 * Growth: crossgemm_backend and crossgemm_problem start with their size and only ever gain fields
 * at the end. Zero or NULL in a new field means the old behaviour. A plugin gets a new field, code
 * or combination of types only if it declares the feature that covers it, so old source can be
 * compiled against a new header. Answer CROSSGEMM_UNSUPPORTED to whatever you do not implement.
 *
 * Threads: any thread may call any function, and several at once.
 * Ownership: whoever allocates frees. Arguments are valid for the call only.
 * Errors: return a status, and write NUL-terminated UTF-8 that names the cause, and the remedy if
 * there is one, to `message`. Nothing may unwind across this boundary.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#ifndef CROSSGEMM_BACKEND_H
#define CROSSGEMM_BACKEND_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define CROSSGEMM_ABI_VERSION 1

/* The bytes in every `message` buffer, its final NUL included. */
#define CROSSGEMM_MESSAGE_CAPACITY 2048

typedef int32_t crossgemm_status;
enum {
    CROSSGEMM_OK = 0,
    CROSSGEMM_UNSUPPORTED = 1, /* and C is untouched */
    CROSSGEMM_INVALID_INPUT = 2,
    CROSSGEMM_OUT_OF_MEMORY = 3,
    CROSSGEMM_UNAVAILABLE = 4, /* a driver, compiler or device is missing */
    CROSSGEMM_DEVICE_ERROR = 5,
    CROSSGEMM_PLUGIN_ERROR = 6,
    CROSSGEMM_OVERLAP = 7
};

enum {
    CROSSGEMM_F16 = 1,
    CROSSGEMM_BF16 = 2,
    CROSSGEMM_F32 = 3,
    CROSSGEMM_F64 = 4,
    CROSSGEMM_I8 = 5,
    CROSSGEMM_I32 = 6,
    CROSSGEMM_F8E4M3 = 7, /* CROSSGEMM_FEATURE_SCALED; no infinity, and at most 448 */
    CROSSGEMM_F8E5M2 = 8,
    CROSSGEMM_C64 = 9,  /* float complex; for crossgemm.h, since a back end gets real products */
    CROSSGEMM_C128 = 10 /* double complex; likewise */
};

enum {
    CROSSGEMM_MEMORY_HOST = 0,
    CROSSGEMM_MEMORY_DEVICE = 1,
    CROSSGEMM_MEMORY_PACKED = 2 /* B only: `data` is from packed_create; strides mean nothing */
};

enum {
    CROSSGEMM_PRECISION_NATIVE = 0,
    CROSSGEMM_PRECISION_TF32 = 1, /* a permission: computing natively is right too */
    CROSSGEMM_PRECISION_REPRODUCIBLE = 2,
    CROSSGEMM_PRECISION_INT8 = 3, /* CROSSGEMM_FEATURE_QUANTISED; a permission too */
    CROSSGEMM_PRECISION_FP8 = 4   /* likewise */
};

enum {
    CROSSGEMM_ACTIVATION_NONE = 0,
    CROSSGEMM_ACTIVATION_RELU = 1,
    CROSSGEMM_ACTIVATION_GELU = 2, /* the erf form */
    CROSSGEMM_ACTIVATION_SILU = 3,
    CROSSGEMM_ACTIVATION_GELU_TANH = 4, /* CROSSGEMM_FEATURE_GELU_TANH */
    /* CROSSGEMM_FEATURE_SWIGLU_OAI: y*sigmoid(1.702*y) with y = min(x, 7). In a gated product, up
     * is clamped to -7 and 7, and 1 is added to it. */
    CROSSGEMM_ACTIVATION_SWIGLU_OAI = 5
};

/* UTF-8 without a final NUL. A length of 0 stands for "not given". */
typedef struct crossgemm_str {
    const char *data;
    uint64_t length;
} crossgemm_str;

#define CROSSGEMM_STR(literal) { literal, sizeof(literal) - 1 }

/* The kernel of a failed call that has not changed C. */
#define CROSSGEMM_UNTOUCHED "untouched"

/* Element (item, row, col) is item*batch_stride + row*row_stride + col*col_stride elements from
 * `data`, which is aligned to the element type and no further. */
typedef struct crossgemm_operand {
    void *data;
    uint32_t dtype;
    uint32_t memory;
    int64_t batch_stride; /* 0 where one matrix serves the whole batch */
    int64_t row_stride;
    int64_t col_stride;
} crossgemm_operand;

/* What a code stands for: itself; itself less 2^(bits-1); an entry of `table`; an FP8 number. */
enum {
    CROSSGEMM_CODEBOOK_UNSIGNED = 0,
    CROSSGEMM_CODEBOOK_SIGNED = 1,
    CROSSGEMM_CODEBOOK_TABLE = 2,
    CROSSGEMM_CODEBOOK_E4M3 = 3,
    CROSSGEMM_CODEBOOK_E5M2 = 4
};

/* A type that holds every scale or offset of one kind exactly. */
enum {
    CROSSGEMM_SCALE_F32 = 0,
    CROSSGEMM_SCALE_F16 = 1,
    CROSSGEMM_SCALE_BF16 = 2,
    CROSSGEMM_SCALE_E8M0 = 3,
    CROSSGEMM_SCALE_E4M3 = 4,
    CROSSGEMM_SCALE_I8 = 5,
    CROSSGEMM_SCALE_U8 = 6
};

enum { CROSSGEMM_SHIFT_NONE = 0, CROSSGEMM_SHIFT_ZERO_POINT = 1, CROSSGEMM_SHIFT_OFFSET = 2 };

/* How n by k weights are quantised. Each row is cut into groups, and perhaps into super-groups of
 * whole groups; the last of either may be short. In f32, and without the terms that it lacks,
 * weight = fma(codebook[code] - zero_point, scale * super_scale, offset * super_offset).
 * Decline a codebook, type or shift that you do not know. */
typedef struct crossgemm_scheme {
    uint64_t size;
    uint32_t bits; /* 1 to 8; 4 with a table, and 8 for FP8 */
    uint32_t codebook;
    float table[16];
    uint64_t group;
    uint32_t scale_type;  /* of the groups' scales and offsets */
    uint32_t shift;       /* only unsigned codes have one */
    uint64_t super_group; /* 0 if there are none */
    uint32_t super_scale_type;
    uint32_t super_divides; /* if not 0, read scale / super_scale above */
} crossgemm_scheme;

/* Room for `count` rows, one after another: a byte for each code, and a number for each group or
 * super-group. The shifts are zero points or offsets. What the scheme lacks is not written. */
typedef struct crossgemm_rows {
    uint64_t count;
    uint8_t *codes;
    float *scales, *shifts, *super_scales, *super_offsets;
} crossgemm_rows;

/* Quantised weights on their way to a back end. n and k are at least 1. */
typedef struct crossgemm_source {
    uint64_t size;
    uint64_t n, k;
    const crossgemm_scheme *scheme;
    /* The column of the weights that each of a row's k places holds, for one matrix after
     * another; NULL if they are in order. */
    const uint32_t *column_order;
    void *context;
    /* Fills `rows` from row `first` on, with finite numbers. Several threads may call it at once. */
    crossgemm_status (*read)(void *context, uint64_t first, const crossgemm_rows *rows,
                             char *message);
    uint64_t matrices; /* that share the n rows equally; 1 without CROSSGEMM_FEATURE_STACKED */
} crossgemm_source;

/* C = activation(alpha*A*B + beta*C + bias), already validated:
 * - batch, m and n are at least 1; alpha is 0 exactly when k is, and then A and B may not be read;
 * - when beta is 0, C may not be read;
 * - C overlaps neither itself nor an input;
 * - A and B share a type. f16, bf16 and f32 accumulate in f32 and give any of the three; f64 gives
 *   f64; i8 gives i32, with k below 2^17, alpha and beta 0 or 1, no bias and no activation.
 * Read a field only if it ends within `size`; take it as zero otherwise. */
typedef struct crossgemm_problem {
    uint64_t size;
    uint64_t batch, m, n, k;
    double alpha, beta;
    crossgemm_operand a, b, c;
    crossgemm_str kernel; /* the kernel that the caller forces */
    uint64_t stream;      /* the vendor's handle; 0 is the default stream */
    uint32_t threads;     /* the most host threads; 0 leaves it to the back end */
    uint32_t precision;
    /* The shortest descriptor ends here. */
    crossgemm_operand bias; /* n elements, col_stride apart; none if dtype is 0 */
    uint64_t activation;
    /* CROSSGEMM_FEATURE_OUTER_BATCH: this many batches, so many elements apart; 0 stands for one. */
    uint64_t outer_batch;
    int64_t a_outer_stride, b_outer_stride, c_outer_stride;
    /* CROSSGEMM_FEATURE_RESIDUAL: m by n, of one of the output types, and added last; none if dtype
     * is 0. It is either apart from C or exactly C. */
    crossgemm_operand residual;
    int64_t residual_outer_stride;
    /* CROSSGEMM_FEATURE_GATED: the activation's result is multiplied by alpha*A*up + up_bias; not if
     * up.dtype is 0. Beta is then 0. They have the shape, type, memory and strides of B and of the
     * bias. If B is packed, `up` is the same pack, which holds B's n columns and then its own. */
    crossgemm_operand up;
    int64_t up_outer_stride;
    crossgemm_operand up_bias;
    /* CROSSGEMM_FEATURE_BATCH_INVARIANT: if not 0, the bits of a row of C may not depend on m, the
     * batch, the row's place or the threads. */
    uint64_t batch_invariant;
    /* CROSSGEMM_FEATURE_QUANTISED: if not NULL, B is packed by quantised_create and serves every
     * item but a group. Its values may be rounded to its dtype. The precision is then not REPRODUCIBLE. */
    const crossgemm_scheme *b_scheme;
    /* CROSSGEMM_FEATURE_STACKED: the matrix of a packed B that the first item meets. */
    uint64_t b_item;
    /* If not 0, the columns of B and of up alternate in the whole weights. Strides already say so,
     * and a packed B comes like that only with CROSSGEMM_FEATURE_INTERLEAVED. */
    uint64_t interleaved;
    /* CROSSGEMM_FEATURE_SCALED: A and B are both i8 or both FP8, and give f16, bf16 or f32. Each
     * block of 128 along k is multiplied by f32 scales, which are 1 if dtype is 0. Those of A have m
     * rows and a column for each block. Those of B have a row for each block and b_scale_cols
     * columns; column j of B has number (b_column + j*step) / b_scale_block, where step is 2 if
     * interleaved and else 1, and up likewise from up_column. Any stride may be 0. */
    crossgemm_operand a_scale;
    int64_t a_scale_outer_stride;
    crossgemm_operand b_scale;
    int64_t b_scale_outer_stride;
    uint64_t b_scale_block, b_scale_cols, b_column, up_column;
    /* CROSSGEMM_FEATURE_GROUPED: an i32 for each item, col_stride apart; none if dtype is 0. No
     * operand is then on the host. A and C serve every item, which computes only its own rows: from
     * the end before, or 0, up to its end. Clamp each end to no less than that, and no more than m.
     * The biases may have a batch_stride. */
    crossgemm_operand group_ends;
} crossgemm_problem;

/* A mixture-of-experts layer, with no operand on the host. Each row of gate_up->a is a token, with
 * top_k pairs of an expert and a weight. Its row of down->c is the sum, in f32 and in the pairs'
 * order, of each weight times that expert's two products, which are rounded to the tokens' type.
 * A pair whose expert is not an item of the problems adds nothing. gate_up->c, down->a and both
 * group_ends only tell types and shapes. */
typedef struct crossgemm_mixture {
    uint64_t size;
    const crossgemm_problem *gate_up, *down;
    uint64_t top_k;            /* at least 1 */
    crossgemm_operand experts; /* m by top_k, of i32 */
    crossgemm_operand weights; /* the same, of f16, bf16 or f32 */
} crossgemm_mixture;

/* A copy between two operands of one type in device memory; batch, rows and cols are at least 1.
 * The target overlaps neither itself nor the source, and its columns have its least stride. */
typedef struct crossgemm_copying {
    uint64_t size;
    uint64_t batch, rows, cols;
    crossgemm_operand source, target;
    uint64_t stream; /* as in crossgemm_problem */
} crossgemm_copying;

typedef struct crossgemm_estimate {
    double seconds;         /* of a warm call, transfers of host operands included */
    double startup_seconds; /* still to be paid once: a context, a compilation */
} crossgemm_estimate;

/* Values are passed as text: "12", "0.5", "true". */
enum {
    CROSSGEMM_VALUE_TEXT = 0,
    CROSSGEMM_VALUE_INTEGER = 1,
    CROSSGEMM_VALUE_REAL = 2,
    CROSSGEMM_VALUE_FLAG = 3
};

/* Receives named values. Call it only during the call that it came with, and on that thread. */
typedef struct crossgemm_sink {
    void *context;
    void (*emit)(void *context, crossgemm_str key, uint32_t kind, crossgemm_str value);
} crossgemm_sink;

/* The back end runs only when asked for by name, as a simulator must. */
#define CROSSGEMM_FLAG_EXPLICIT_ONLY 1u

/* What a back end declares. Conformance fails one that declines what it declares. */
enum {
    /* These calls are as old as the ABI: they come whether declared or not, and may be declined. */
    CROSSGEMM_FEATURE_F16 = 1 << 0, /* A and B of this type, with each of its outputs */
    CROSSGEMM_FEATURE_BF16 = 1 << 1,
    CROSSGEMM_FEATURE_F32 = 1 << 2,
    CROSSGEMM_FEATURE_F64 = 1 << 3,
    CROSSGEMM_FEATURE_I8 = 1 << 4,
    CROSSGEMM_FEATURE_EPILOGUE = 1 << 5, /* a bias, ReLU, GELU and SiLU */
    CROSSGEMM_FEATURE_REPRODUCIBLE = 1 << 6,
    /* These come only if declared. */
    CROSSGEMM_FEATURE_UNALIGNED = 1 << 7,  /* host inputs at any address; else they are copied */
    CROSSGEMM_FEATURE_OUTER_BATCH = 1 << 8, /* else the front end loops */
    CROSSGEMM_FEATURE_RESIDUAL = 1 << 9,    /* else it finishes a plain product on the host */
    CROSSGEMM_FEATURE_GATED = 1 << 10,      /* likewise */
    CROSSGEMM_FEATURE_GELU_TANH = 1 << 11,  /* likewise */
    CROSSGEMM_FEATURE_BATCH_INVARIANT = 1 << 12, /* else it declines */
    CROSSGEMM_FEATURE_QUANTISED = 1 << 13,       /* else it decodes the weights on the host */
    CROSSGEMM_FEATURE_SCALED = 1 << 14,          /* else it widens the inputs on the host */
    CROSSGEMM_FEATURE_GROUPED = 1 << 15,         /* else it loops over the groups */
    CROSSGEMM_FEATURE_STACKED = 1 << 16,         /* else it keeps quantised stacks on the host */
    CROSSGEMM_FEATURE_INTERLEAVED = 1 << 17,     /* else it finishes a plain product on the host */
    CROSSGEMM_FEATURE_SWIGLU_OAI = 1 << 18       /* likewise */
};

typedef struct crossgemm_backend {
    uint64_t size;         /* sizeof(crossgemm_backend) */
    uint32_t abi_version;  /* CROSSGEMM_ABI_VERSION */
    uint32_t problem_size; /* sizeof(crossgemm_problem) */
    crossgemm_str name;    /* static; lower-case letters, digits, '-' and '_' */
    crossgemm_str version; /* static */
    uint64_t flags;
    double probe_seconds; /* about how long device_count and open take the first time */

    /* Counts the devices, or says why there is none. */
    crossgemm_status (*device_count)(uint32_t *count, char *message);
    /* Opens a device for the life of the process. Leave slow start-up to the first call. */
    crossgemm_status (*open)(uint32_t ordinal, void **device, char *message);
    /* Computes the problem and sets `kernel` to a static name. With every operand in device memory
     * it may return once the work is queued on the stream; otherwise it runs after the stream's
     * work and returns when done. After a failure, nothing may still be writing a C on the host;
     * if C is as it was, set `kernel` to CROSSGEMM_UNTOUCHED, and the call can move elsewhere. */
    crossgemm_status (*gemm)(void *device, const crossgemm_problem *problem, crossgemm_str *kernel,
                             char *message);

    /* The shortest table ends here. Each function below may be NULL. */

    /* Emits what the device is: model, arch, memory_bytes and so on. */
    crossgemm_status (*describe)(void *device, const crossgemm_sink *sink, char *message);
    /* Emits each name that can be forced, as text under the key "kernel". */
    crossgemm_status (*kernels)(void *device, const crossgemm_sink *sink, char *message);
    /* Predicts a call cheaply, without reading its operands. A device without estimates is chosen
     * automatically only if no other can do the call. */
    crossgemm_status (*estimate)(void *device, const crossgemm_problem *problem,
                                 crossgemm_estimate *estimate, char *message);
    /* Emits how the problem would run on `arch`, without hardware or reading its operands. */
    crossgemm_status (*plan)(crossgemm_str arch, const crossgemm_problem *problem,
                             const crossgemm_sink *sink, char *message);
    /* Compiles every kernel for `arch` into the folder `out` or the cache, without hardware, and
     * emits each name under the key "kernel". */
    crossgemm_status (*warm)(crossgemm_str arch, crossgemm_str out, const crossgemm_sink *sink,
                             char *message);
    /* Waits for all the work queued on the device. */
    crossgemm_status (*synchronize)(void *device, char *message);

    /* Zeroed device memory; `bytes` is never 0. Without these four, or if buffer_create is
     * unsupported, resident matrices stay in host memory. The copies return when done, and the
     * front end waits for queued work before them. buffer_destroy itself waits for queued work. */
    crossgemm_status (*buffer_create)(void *device, uint64_t bytes, void **buffer, void **address,
                                      char *message);
    crossgemm_status (*buffer_write)(void *buffer, uint64_t offset, const uint8_t *data,
                                     uint64_t bytes, char *message);
    crossgemm_status (*buffer_read)(void *buffer, uint64_t offset, uint8_t *data, uint64_t bytes,
                                    char *message);
    void (*buffer_destroy)(void *buffer);

    /* `raw` is the nonzero handle that comes back as crossgemm_problem.stream. stream_destroy
     * waits for the stream's work. */
    crossgemm_status (*stream_create)(void *device, void **stream, uint64_t *raw, char *message);
    crossgemm_status (*stream_synchronize)(void *stream, char *message);
    void (*stream_destroy)(void *stream);

    /* Copies the host operand B of a problem with m = 0 into the back end's own form.
     * packed_destroy waits for queued work. */
    crossgemm_status (*packed_create)(void *device, const crossgemm_problem *problem, void **packed,
                                      char *message);
    void (*packed_destroy)(void *packed);

    uint64_t features; /* CROSSGEMM_FEATURE_*, or-ed together */

    /* Writes `count` values, which are whole columns of a packed B from column `first` on. With
     * CROSSGEMM_FEATURE_STACKED, those of each matrix follow those of the one before. */
    crossgemm_status (*packed_read)(void *device, void *packed, uint64_t first, float *values,
                                    uint64_t count, char *message);
    /* CROSSGEMM_FEATURE_QUANTISED: copies the weights into a form of `bytes` bytes, which
     * packed_read and packed_destroy take. It may decline a scheme. */
    crossgemm_status (*quantised_create)(void *device, const crossgemm_source *source,
                                         void **packed, uint64_t *bytes, char *message);
    /* CROSSGEMM_FEATURE_GROUPED: queues a whole layer, whose problems lack no feature. If it is NULL
     * or declines, the host routes the tokens. */
    crossgemm_status (*mix)(void *device, const crossgemm_mixture *mixture, crossgemm_str *kernel,
                            char *message);
    /* Queues a copy that keeps every bit. If it is NULL or declines, even after queueing a part,
     * the front end copies through the host. */
    crossgemm_status (*copy)(void *device, const crossgemm_copying *copying, char *message);
} crossgemm_backend;

/* The entry point. The table is static and never changes. */
#if defined(__GNUC__)
__attribute__((visibility("default")))
#endif
const crossgemm_backend *crossgemm_backend_v1(void);

#ifdef __cplusplus
}
#endif

#endif
