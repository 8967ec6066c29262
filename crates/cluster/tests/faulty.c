/* A plain f32 back end that does what the variable FAULT says at the call FAULT_AT, from 0. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "crossgemm_backend.h"

static int is(const char *fault) { return getenv("FAULT") && !strcmp(getenv("FAULT"), fault); }

static float *at(crossgemm_operand x, int64_t item, int64_t row, int64_t col) {
    return (float *)x.data + item * x.batch_stride + row * x.row_stride + col * x.col_stride;
}

static crossgemm_status device_count(uint32_t *count, char *message) {
    (void)message;
    *count = 2;
    return CROSSGEMM_OK;
}

static crossgemm_status open_device(uint32_t ordinal, void **device, char *message) {
    (void)ordinal, (void)message;
    *device = NULL;
    return CROSSGEMM_OK;
}

static crossgemm_status gemm(void *device, const crossgemm_problem *p, crossgemm_str *kernel,
                             char *message) {
    static int calls;
    int strikes = calls++ == (getenv("FAULT_AT") ? atoi(getenv("FAULT_AT")) : 0);
    (void)device;
    *kernel = (crossgemm_str)CROSSGEMM_STR("loops");
    if (p->a.dtype != CROSSGEMM_F32 || p->c.dtype != CROSSGEMM_F32 || p->beta != 0 ||
        p->precision || p->bias.dtype || p->activation)
        return CROSSGEMM_UNSUPPORTED;
    if (strikes && is("killed")) raise(SIGKILL);
    if (strikes && is("frozen")) raise(SIGSTOP);
    if (strikes && is("hung")) sleep(600);
    if (strikes && is("no-room")) setrlimit(RLIMIT_FSIZE, &(struct rlimit){1000, 1000});
    if (is("slow")) usleep(100000);
    int fails = strikes && is("error");
    for (uint64_t item = 0; item < p->batch; item++)
        for (uint64_t row = 0; row < p->m; row++)
            for (uint64_t col = 0; col < p->n; col++) {
                float sum = fails || is("wrong");
                for (uint64_t i = 0; i < p->k; i++)
                    sum += *at(p->a, item, row, i) * *at(p->b, item, i, col);
                *at(p->c, item, row, col) = p->alpha * sum;
            }
    if (fails) strcpy(message, "it fell off the bus");
    return fails ? CROSSGEMM_DEVICE_ERROR : CROSSGEMM_OK;
}

const crossgemm_backend *crossgemm_backend_v1(void) {
    static const crossgemm_backend table = {
        .size = sizeof table,
        .abi_version = CROSSGEMM_ABI_VERSION,
        .problem_size = sizeof(crossgemm_problem),
        .name = CROSSGEMM_STR("faulty"),
        .version = CROSSGEMM_STR("1"),
        .device_count = device_count,
        .open = open_device,
        .gemm = gemm,
    };
    return &table;
}
