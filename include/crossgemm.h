/* crossgemm: matrix multiplication on an NVIDIA GPU, an Ascend NPU or the CPU. See docs/c.md.
 *
 * Structs: zero one, set `size` to its sizeof, then fill in what you need; zero or NULL is the
 * default. They only ever gain fields at the end. An older library refuses a struct in which a
 * field that it does not know is set.
 * Devices: a name such as "cpu" or "cuda:1". NULL leaves the choice to the library.
 * Errors: a function returns CROSSGEMM_OK, or a status whose text crossgemm_last_error gives.
 * Threads: any thread may call any function, and several at once.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#ifndef CROSSGEMM_H
#define CROSSGEMM_H

#include <stddef.h>
#include <stdint.h>

/* For the codes at its top: statuses, element types, memories, precisions and activations. */
#include "crossgemm_backend.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The library's version, such as "1.2.3". */
const char *crossgemm_version(void);

/* Why this thread's latest failed call failed, in UTF-8. It lasts until the next one fails. */
const char *crossgemm_last_error(void);

/* ---- Devices ---- */

typedef struct crossgemm_device_info {
    size_t size;
    char name[64];
    char model[128];
    char arch[64];
    uint64_t memory_bytes; /* 0 if unknown */
} crossgemm_device_info;

/* The static name of each device that opens, simulators included, and NULL after the last. */
const char *crossgemm_device_name(size_t index);

/* Tells what a device is, or why it is missing. NULL stands for the fastest one. */
crossgemm_status crossgemm_device_describe(const char *device, crossgemm_device_info *info);

/* Starts a device and compiles its kernels, so that no later call stalls. NULL stands for all that
 * a call may choose. */
crossgemm_status crossgemm_warm(const char *device);

/* Waits for the work on all of a device's streams, and reports any failure of it. */
crossgemm_status crossgemm_synchronize(const char *device);

/* ---- Operands ---- */

typedef struct crossgemm_weights crossgemm_weights;

/* A view of your own memory. Its last two axes are rows and columns, and any before them are batch
 * axes. Missing axes are the first ones and have a length of 1, so a vector is a row. */
typedef struct crossgemm_tensor {
    size_t size;
    const void *data; /* element (0, ..., 0); an output's is written */
    uint32_t dtype;   /* CROSSGEMM_F32 and so on */
    uint32_t memory;  /* CROSSGEMM_MEMORY_HOST, or CROSSGEMM_MEMORY_DEVICE for the call's device */
    size_t rank;      /* 0 to 4 */
    size_t shape[4];
    ptrdiff_t strides[4]; /* in elements; an input's may be 0 */
    /* In place of all the above: n by k weights, which stand for the k by n right operand. */
    const crossgemm_weights *weights;
} crossgemm_tensor;

/* A dense row-major matrix in host memory. */
static inline crossgemm_tensor crossgemm_matrix(const void *data, uint32_t dtype, size_t rows,
                                                size_t cols) {
    crossgemm_tensor matrix = {sizeof matrix, data, dtype, CROSSGEMM_MEMORY_HOST, 2,
                               {rows, cols, 0, 0}, {(ptrdiff_t)cols, 1, 0, 0}, NULL};
    return matrix;
}

/* ---- Products ---- */

enum {
    CROSSGEMM_GATING_NONE = 0,
    CROSSGEMM_GATING_HALVES = 1,     /* B and the bias have the gate's n columns, then n of up */
    CROSSGEMM_GATING_INTERLEAVED = 2 /* those columns alternate */
};

/* C = activation(alpha*A*B + beta*C + bias) + residual. A is m by k, B is k by n and C is m by n.
 * Along each batch axis an input has C's length, or 1. Only a, b and c are required. */
typedef struct crossgemm_product {
    size_t size;
    const crossgemm_tensor *a, *b, *c;
    const crossgemm_tensor *bias;              /* n elements; with groups, perhaps a row for each */
    const crossgemm_tensor *residual;          /* m by n; it may be exactly C */
    const crossgemm_tensor *a_scale, *b_scale; /* f32, for i8 or FP8 inputs */
    /* An i32 for each matrix of B: the row of A and C at which that matrix's group ends. */
    const crossgemm_tensor *group_ends;
    const double *alpha; /* NULL stands for 1 */
    double beta;
    double alpha_imag, beta_imag; /* for complex types */
    uint32_t conj_a, conj_b;      /* if not 0, that input is conjugated */
    uint32_t activation;          /* CROSSGEMM_ACTIVATION_* */
    uint32_t gating;              /* CROSSGEMM_GATING_*: C = activation(gate)*up, and beta is 0 */
    uint32_t precision;           /* CROSSGEMM_PRECISION_* */
    uint32_t batch_invariant;     /* if not 0, a row's bits do not depend on the other rows */
    size_t threads;               /* the most host threads */
    const char *device;           /* by default that of the weights, or else the quickest */
    void *stream;                 /* a CUstream, cudaStream_t or aclrtStream of that device */
    const char *kernel;           /* forces one of those that `crossgemm devices` lists */
} crossgemm_product;

/* A mixture-of-experts layer: a token's output is the sum, over its top_k experts, of
 * routing_weight * (activation(x*gate) * (x*up)) * down. Only the first six tensors are required. */
typedef struct crossgemm_moe {
    size_t size;
    const crossgemm_tensor *x;               /* tokens by k */
    const crossgemm_tensor *gate_up;         /* experts by k by 2*hidden */
    const crossgemm_tensor *down;            /* experts by hidden by n */
    const crossgemm_tensor *experts;         /* tokens by top_k, of i32 */
    const crossgemm_tensor *routing_weights; /* tokens by top_k */
    const crossgemm_tensor *out;             /* tokens by n */
    const crossgemm_tensor *gate_up_bias, *down_bias; /* a row for each expert */
    uint32_t activation; /* 0 stands for CROSSGEMM_ACTIVATION_SILU */
    uint32_t gating;     /* 0 stands for CROSSGEMM_GATING_HALVES */
    /* The rest are as in crossgemm_product. */
    uint32_t precision;
    uint32_t batch_invariant;
    size_t threads;
    const char *device;
    void *stream;
} crossgemm_moe;

/* Where a call ran. */
typedef struct crossgemm_report {
    size_t size;
    char device[64];
    char kernel[128];
    uint64_t composed; /* not 0 if the host did a part of the work, which is slow */
} crossgemm_report;

/* With every operand on the device, these may return once the work is queued on the stream.
 * Otherwise they return with the result. `report` may be NULL. */
crossgemm_status crossgemm_multiply(const crossgemm_product *product, crossgemm_report *report);
crossgemm_status crossgemm_mix(const crossgemm_moe *layer, crossgemm_report *report);

/* ---- Weights: n by k or experts by n by k, kept in the form that a device multiplies fastest ---- */

typedef struct crossgemm_weights_info {
    size_t size;
    size_t experts, n, k; /* experts is 1 for a single matrix */
    size_t bytes;
    char format[64]; /* such as "Q4_K", "gptq-int4" or "bf16" */
    char device[64];
} crossgemm_weights_info;

/* Reads the weight `name` from a .gguf or .safetensors file, an index of shards or a model's folder.
 * A quantised weight stays so. A dense one is rounded to `dtype`, unless that is 0. */
crossgemm_status crossgemm_weights_load(const char *device, const char *path, const char *name,
                                        uint32_t dtype, crossgemm_weights **weights);

/* Copies a dense weight. A `format` that is not NULL quantises it to the nearest values: "int4",
 * "int8", "fp8", "fp8-block" or "mxfp4". */
crossgemm_status crossgemm_weights_pack(const char *device, const crossgemm_tensor *dense,
                                        const char *format, crossgemm_weights **weights);

crossgemm_status crossgemm_weights_describe(const crossgemm_weights *weights,
                                            crossgemm_weights_info *info);

/* Writes the values by rows to host memory. `count` must be experts*n*k. */
crossgemm_status crossgemm_weights_decode(const crossgemm_weights *weights, float *values,
                                          size_t count);

/* Waits for queued work, then frees them. NULL is allowed. */
void crossgemm_weights_destroy(crossgemm_weights *weights);

/* ---- Device memory, for programs that call no vendor's API ---- */

typedef struct crossgemm_buffer crossgemm_buffer;

/* Allocates zeroed memory. `address` is for tensors in CROSSGEMM_MEMORY_DEVICE, on the CPU too. */
crossgemm_status crossgemm_buffer_create(const char *device, size_t bytes,
                                         crossgemm_buffer **buffer, void **address);

/* Waits for queued work, then frees it. NULL is allowed. */
void crossgemm_buffer_destroy(crossgemm_buffer *buffer);

/* Copies between tensors of one shape and type. Within the device it may return once the copy is
 * queued on the stream. With a side on the host it waits for the device, and returns when done. */
crossgemm_status crossgemm_copy(const char *device, const crossgemm_tensor *source,
                                const crossgemm_tensor *target, void *stream);

#ifdef __cplusplus
}
#endif

#endif
