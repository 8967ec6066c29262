/* A crossgemm back end in plain C: f32 and f64 on the host, with a triple loop.
 *
 *   cc -std=c11 -O2 -shared -fPIC -Iinclude examples/c-plugin/example.c -o libexample.so
 *   crossgemm --plugin-path libexample.so conform --backend example
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#include <stddef.h>
#include <stdio.h>
#include <string.h>

#include "crossgemm_backend.h"

static const crossgemm_str KERNEL = CROSSGEMM_STR("loops");

static crossgemm_status decline(char *message, const char *why) {
    snprintf(message, CROSSGEMM_MESSAGE_CAPACITY, "%s", why);
    return CROSSGEMM_UNSUPPORTED;
}

/* Copies the problem into this header's form: an older caller's may be shorter. */
static crossgemm_problem widen(const crossgemm_problem *given) {
    crossgemm_problem p = {0};
    memcpy(&p, given, given->size < sizeof p ? given->size : sizeof p);
    return p;
}

/* Lists what is implemented, not what is not: later releases add codes. */
static crossgemm_status admit(const crossgemm_problem *p, char *message) {
    uint32_t dtype = p->a.dtype;
    if (dtype != CROSSGEMM_F32 && dtype != CROSSGEMM_F64)
        return decline(message, "only f32 and f64 are implemented");
    if (p->b.dtype != dtype || p->c.dtype != dtype || (p->bias.dtype && p->bias.dtype != dtype))
        return decline(message, "all operands must have one type");
    if (p->precision != CROSSGEMM_PRECISION_NATIVE && p->precision != CROSSGEMM_PRECISION_TF32)
        return decline(message, "this precision is not implemented");
    if (p->activation != CROSSGEMM_ACTIVATION_NONE && p->activation != CROSSGEMM_ACTIVATION_RELU)
        return decline(message, "the only activation is ReLU");
    if (p->kernel.length && (p->kernel.length != KERNEL.length ||
                             memcmp(p->kernel.data, KERNEL.data, KERNEL.length)))
        return decline(message, "the only kernel is `loops`");
    return CROSSGEMM_OK;
}

/* Strides are signed, and offsets can pass 2^31. */
static int64_t offset(const crossgemm_operand *x, int64_t item, int64_t row, int64_t col) {
    return item * x->batch_stride + row * x->row_stride + col * x->col_stride;
}

static double load(const crossgemm_operand *x, int64_t item, int64_t row, int64_t col) {
    int64_t at = offset(x, item, row, col);
    return x->dtype == CROSSGEMM_F32 ? ((const float *)x->data)[at] : ((const double *)x->data)[at];
}

static void compute(const crossgemm_problem *p, int64_t item, int64_t row, int64_t col) {
    double x = 0;
    for (int64_t inner = 0; inner < (int64_t)p->k; inner++)
        x += load(&p->a, item, row, inner) * load(&p->b, item, inner, col);
    x *= p->alpha;
    if (p->beta != 0) /* At 0, C may hold NaN. */
        x += p->beta * load(&p->c, item, row, col);
    if (p->bias.dtype)
        x += load(&p->bias, 0, 0, col);
    if (p->activation == CROSSGEMM_ACTIVATION_RELU && x < 0) /* NaN stays. */
        x = 0;
    if (p->c.dtype == CROSSGEMM_F32)
        ((float *)p->c.data)[offset(&p->c, item, row, col)] = (float)x;
    else
        ((double *)p->c.data)[offset(&p->c, item, row, col)] = x;
}

static crossgemm_status device_count(uint32_t *count, char *message) {
    (void)message;
    *count = 1;
    return CROSSGEMM_OK;
}

static crossgemm_status open_device(uint32_t ordinal, void **device, char *message) {
    (void)ordinal, (void)message;
    *device = NULL; /* A real back end keeps its context here. */
    return CROSSGEMM_OK;
}

static crossgemm_status gemm(void *device, const crossgemm_problem *given, crossgemm_str *kernel,
                             char *message) {
    (void)device;
    crossgemm_problem p = widen(given);
    crossgemm_status status = admit(&p, message);
    if (status != CROSSGEMM_OK)
        return status;
    if (p.a.memory != CROSSGEMM_MEMORY_HOST || p.b.memory != CROSSGEMM_MEMORY_HOST ||
        p.c.memory != CROSSGEMM_MEMORY_HOST || p.bias.memory != CROSSGEMM_MEMORY_HOST)
        return decline(message, "operands must be in host memory");

    for (int64_t item = 0; item < (int64_t)p.batch; item++)
        for (int64_t row = 0; row < (int64_t)p.m; row++)
            for (int64_t col = 0; col < (int64_t)p.n; col++)
                compute(&p, item, row, col);
    *kernel = KERNEL;
    return CROSSGEMM_OK;
}

static crossgemm_status describe(void *device, const crossgemm_sink *sink, char *message) {
    (void)device, (void)message;
    crossgemm_str key = CROSSGEMM_STR("model"), value = CROSSGEMM_STR("one host thread");
    sink->emit(sink->context, key, CROSSGEMM_VALUE_TEXT, value);
    return CROSSGEMM_OK;
}

static crossgemm_status kernels(void *device, const crossgemm_sink *sink, char *message) {
    (void)device, (void)message;
    crossgemm_str key = CROSSGEMM_STR("kernel");
    sink->emit(sink->context, key, CROSSGEMM_VALUE_TEXT, KERNEL);
    return CROSSGEMM_OK;
}

static crossgemm_status estimate(void *device, const crossgemm_problem *given,
                                 crossgemm_estimate *out, char *message) {
    (void)device;
    crossgemm_problem p = widen(given);
    out->seconds = 2e-9 * (double)p.batch * (double)p.m * (double)p.n * (double)(p.k + 1);
    out->startup_seconds = 0;
    return admit(&p, message);
}

const crossgemm_backend *crossgemm_backend_v1(void) {
    static const crossgemm_backend table = {
        .size = sizeof(crossgemm_backend),
        .abi_version = CROSSGEMM_ABI_VERSION,
        .problem_size = sizeof(crossgemm_problem),
        .name = CROSSGEMM_STR("example"),
        .version = CROSSGEMM_STR("1.0"),
        .device_count = device_count,
        .open = open_device,
        .gemm = gemm,
        .describe = describe,
        .kernels = kernels,
        .estimate = estimate,
        /* Not F32, which would promise 16-bit outputs too. */
        .features = CROSSGEMM_FEATURE_F64,
    };
    return &table;
}
