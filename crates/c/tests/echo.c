/* A back end that computes nothing, and fails with the options that reached it. */
#include <crossgemm_backend.h>
#include <stdio.h>

static crossgemm_status device_count(uint32_t *count, char *message) {
    (void)message;
    *count = 1;
    return CROSSGEMM_OK;
}

static crossgemm_status open_device(uint32_t ordinal, void **device, char *message) {
    (void)ordinal, (void)message;
    *device = NULL;
    return CROSSGEMM_OK;
}

static crossgemm_status gemm(void *device, const crossgemm_problem *problem, crossgemm_str *kernel,
                             char *message) {
    (void)device, (void)kernel;
    sprintf(message, "stream %d, threads %d, precision %d, invariant %d, kernel '%.*s'",
            (int)problem->stream, (int)problem->threads, (int)problem->precision,
            (int)problem->batch_invariant, (int)problem->kernel.length, problem->kernel.data);
    return CROSSGEMM_DEVICE_ERROR;
}

const crossgemm_backend *crossgemm_backend_v1(void) {
    static const crossgemm_backend table = {
        .size = sizeof table,
        .abi_version = CROSSGEMM_ABI_VERSION,
        .problem_size = sizeof(crossgemm_problem),
        .name = CROSSGEMM_STR("echo"),
        .version = CROSSGEMM_STR("1"),
        .flags = CROSSGEMM_FLAG_EXPLICIT_ONLY,
        .device_count = device_count,
        .open = open_device,
        .gemm = gemm,
        .features = CROSSGEMM_FEATURE_F32 | CROSSGEMM_FEATURE_BATCH_INVARIANT,
    };
    return &table;
}
