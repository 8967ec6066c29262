/* The caller's own CUDA memory and stream. Without a GPU it exits with 77, for a skipped test. */
#include <dlfcn.h>

#include "support.h"

static void *driver;

/* Calls the driver's function `name`, whose parameters have the `types`. */
#define TRY(name, types, ...) ((int(*) types)dlsym(driver, #name))(__VA_ARGS__)
#define CU(...) REQUIRE(TRY(__VA_ARGS__) == 0)

enum { M = 48, N = 136, K = 256, NON_BLOCKING = 1, CAPTURE_THREAD_LOCAL = 1 };

static float x[M * K], w[N * K], y[M * N], wanted[M * N];

static crossgemm_tensor allocate(size_t rows, size_t cols) {
    void *address;
    CU(cuMemAlloc_v2, (void **, size_t), &address, rows * cols * sizeof(float));
    crossgemm_tensor matrix = crossgemm_matrix(address, CROSSGEMM_F32, rows, cols);
    matrix.memory = CROSSGEMM_MEMORY_DEVICE;
    return matrix;
}

static void upload(const crossgemm_tensor *to, const void *from, size_t bytes, void *stream) {
    CU(cuMemcpyHtoDAsync_v2, (const void *, const void *, size_t, void *), to->data, from, bytes, stream);
}

/* Gives A new values, and works out the product on the host. */
static void renew(const crossgemm_tensor *a, int seed, void *stream) {
    for (int i = 0; i < M * K; i++) x[i] = (i + seed) % 7 - 3;
    memset(wanted, 0, sizeof wanted);
    for (int i = 0; i < M * N; i++) {
        for (int p = 0; p < K; p++) wanted[i] += x[i / N * K + p] * w[i % N * K + p];
    }
    upload(a, x, sizeof x, stream);
}

static void check(const crossgemm_tensor *c, void *stream) {
    CU(cuMemcpyDtoHAsync_v2, (void *, const void *, size_t, void *), y, c->data, sizeof y, stream);
    CU(cuStreamSynchronize, (void *), stream);
    REQUIRE(same(y, wanted, M * N));
}

/* The same memory as complex numbers: C = i * A * conj(B), with half the columns and half of k. */
static void complex_product(crossgemm_tensor a, const void *dense, crossgemm_tensor c, void *stream) {
    renew(&a, 5, stream);
    memset(wanted, 0, sizeof wanted);
    for (int i = 0; i < M * N; i += 2) {
        for (int p = 0; p < K; p += 2) {
            const float *left = x + i / N * K + p, *right = w + i % N / 2 * K + p;
            wanted[i] += left[0] * right[1] - left[1] * right[0];
            wanted[i + 1] += left[0] * right[0] + left[1] * right[1];
        }
    }
    a.dtype = c.dtype = CROSSGEMM_C64;
    a.shape[1] = a.strides[0] = K / 2;
    c.shape[1] = c.strides[0] = N / 2;
    OK(MULTIPLY(.a = &a, .c = &c, .conj_b = 1, .alpha = &(double){0}, .alpha_imag = 1,
                .b = TENSOR(.data = dense, .dtype = CROSSGEMM_C64, .memory = CROSSGEMM_MEMORY_DEVICE,
                            .rank = 2, .shape = {K / 2, N / 2}, .strides = {1, K / 2}),
                .device = "cuda:0", .stream = stream));
    check(&c, stream);
    puts("cuda:0 ran a complex product on the caller's stream");
}

int main(void) {
    int gpu;
    driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver || TRY(cuInit, (unsigned), 0) || TRY(cuDeviceGet, (int *, int), &gpu, 0)) {
        puts("skipped: the caller's CUDA memory and stream, for want of a GPU");
        return 77;
    }
    void *context, *stream;
    CU(cuDevicePrimaryCtxRetain, (void **, int), &context, gpu);
    CU(cuCtxSetCurrent, (void *), context);
    CU(cuStreamCreate, (void **, unsigned), &stream, NON_BLOCKING);

    const crossgemm_tensor a = allocate(M, K), dense = allocate(N, K), c = allocate(M, N);
    for (int i = 0; i < N * K; i++) w[i] = (i / K * 3 + i % K) % 16 - 8;
    upload(&dense, w, sizeof w, stream);
    crossgemm_weights *int4;
    OK(crossgemm_weights_pack("cuda:0", &dense, "int4", &int4));
    const crossgemm_tensor *operands[] = {
        TENSOR(.data = dense.data, .dtype = CROSSGEMM_F32, .memory = CROSSGEMM_MEMORY_DEVICE,
               .rank = 2, .shape = {K, N}, .strides = {1, K}),
        TENSOR(.weights = int4),
    };

    for (size_t i = 0; i < COUNT(operands); i++) {
        const crossgemm_product *product =
            PRODUCT(.a = &a, .b = operands[i], .c = &c, .device = "cuda:0", .stream = stream);
        crossgemm_report report = {.size = sizeof report};
        renew(&a, 2 * i, stream);
        OK(crossgemm_multiply(product, &report));
        check(&c, stream);

        /* The graph holds the product only if that was queued on this very stream. */
        void *graph, *executable;
        CU(cuStreamBeginCapture_v2, (void *, int), stream, CAPTURE_THREAD_LOCAL);
        OK(crossgemm_multiply(product, NULL));
        CU(cuStreamEndCapture, (void *, void **), stream, &graph);
        CU(cuGraphInstantiateWithFlags, (void **, void *, unsigned long long), &executable, graph, 0);
        renew(&a, 2 * i + 1, stream);
        CU(cuGraphLaunch, (void *, void *), executable, stream);
        check(&c, stream);
        printf("%s ran %s on the caller's stream, and in a graph\n", report.device, report.kernel);
    }
    crossgemm_weights_destroy(int4);
    complex_product(a, dense.data, c, stream);
}
