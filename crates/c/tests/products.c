/* Every option, on one device. Usage: products DEVICE EXAMPLES_FOLDER */
#include <complex.h>
#include <math.h>

#include "support.h"

static const char *device;

#define RUN(...) OK(MULTIPLY(.device = device, __VA_ARGS__))

static void devices(void) {
    size_t index = 0;
    while (crossgemm_device_name(index) && strcmp(crossgemm_device_name(index), device)) index++;
    REQUIRE(crossgemm_device_name(index) && !crossgemm_device_name(SIZE_MAX));
    crossgemm_device_info info = {.size = sizeof info};
    OK(crossgemm_device_describe(device, &info));
    REQUIRE(!strcmp(info.name, device) && info.model[0] && info.arch[0] && info.memory_bytes);
    OK(crossgemm_device_describe(NULL, &info));
    OK(crossgemm_warm("cpu"));
}

static void views(void) {
    float x[] = {1, 2, 3, 4, 5, 6}, y[8] = {0};
    crossgemm_report report = {.size = sizeof report};
    OK(crossgemm_multiply(PRODUCT(.device = device, .a = MATRIX(x, F32, 2, 3),
                                  .b = F32(3, 1, 1, 1, 1), .c = MATRIX(y, F32, 2, 1)),
                          &report));
    HOLDS(y, 6, 15);
    REQUIRE(report.size == sizeof report && !strcmp(report.device, device) && report.kernel[0]);

    /* A vector, backwards, times a column-major matrix. */
    RUN(.a = TENSOR(.data = x + 2, .dtype = CROSSGEMM_F32, .rank = 1, .shape = {3}, .strides = {-1}),
        .b = TENSOR(.data = x, .dtype = CROSSGEMM_F32, .rank = 2, .shape = {3, 2}, .strides = {1, 3}),
        .c = MATRIX(y, F32, 1, 2));
    HOLDS(y, 10, 28);

    /* A is broadcast along the inner batch axis, and B along the outer one. */
    RUN(.a = TENSOR(.data = x, .dtype = CROSSGEMM_F32, .rank = 4, .shape = {2, 1, 1, 2},
                    .strides = {2, 0, 0, 1}),
        .b = stacked(3, MATRIX(x, F32, 2, 1)),
        .c = TENSOR(.data = y, .dtype = CROSSGEMM_F32, .rank = 4, .shape = {2, 3, 1, 1},
                    .strides = {3, 1}));
    HOLDS(y, 5, 11, 17, 11, 25, 39);

    /* Empty matrices need no memory, and a host input needs no alignment. */
    RUN(.a = MATRIX(NULL, F32, 0, 3), .b = MATRIX(x, F32, 3, 2), .c = MATRIX(NULL, F32, 0, 2));
    _Alignas(float) char odd[1 + sizeof x];
    RUN(.a = MATRIX(memcpy(odd + 1, x, sizeof x), F32, 1, 2), .b = MATRIX(x, F32, 2, 1),
        .c = MATRIX(y, F32, 1, 1));
    HOLDS(y, 5);
}

static void epilogues(void) {
    const crossgemm_tensor *x = F32(1, 2, 1, 2), *w = F32(2, 4, 1, -1, 2, 0, 1, -1, 0, 3);
    float y[] = {1, 1, 1, 1};
    const crossgemm_tensor *whole = MATRIX(y, F32, 1, 4), *half = MATRIX(y, F32, 1, 2);

    /* x*w is 3, -3, 2, 6. */
    RUN(.a = x, .b = w, .c = whole, .alpha = &(double){2}, .beta = 3, .bias = F32(1, 4, 0, 1, 2, 3),
        .activation = CROSSGEMM_ACTIVATION_RELU, .residual = F32(1, 4, 10, 20, 30, 40));
    HOLDS(y, 19, 20, 39, 58);
    RUN(.a = x, .b = w, .c = whole, .residual = whole, .threads = 1, .batch_invariant = 1);
    HOLDS(y, 22, 17, 41, 64);
    RUN(.a = x, .b = w, .c = whole, .alpha = &(double){0}, .beta = 2);
    HOLDS(y, 44, 34, 82, 128);
    RUN(.a = x, .b = w, .c = half, .gating = CROSSGEMM_GATING_HALVES);
    HOLDS(y, 6, -18);
    RUN(.a = x, .b = w, .c = half, .gating = CROSSGEMM_GATING_INTERLEAVED);
    HOLDS(y, -9, 12);

    /* This precision leaves the residual to the host, and the report says so. */
    crossgemm_report report = {.size = sizeof report};
    OK(crossgemm_multiply(PRODUCT(.device = device, .a = x, .b = w, .c = whole,
                                  .residual = F32(1, 4, 1, 1, 1, 1),
                                  .precision = CROSSGEMM_PRECISION_REPRODUCIBLE),
                          &report));
    HOLDS(y, 4, -2, 3, 7);
    REQUIRE(report.composed);
}

static void complex_numbers(void) {
    const float complex x[] = {1 + 2 * I}, w[] = {3 + 4 * I};
    float complex y[] = {1};
    const crossgemm_tensor *a = MATRIX(x, C64, 1, 1), *b = MATRIX(w, C64, 1, 1);
    RUN(.a = a, .b = b, .c = MATRIX(y, C64, 1, 1), .conj_a = 1, .beta = 1, .beta_imag = 5);
    REQUIRE(y[0] == 12 + 3 * I);
    RUN(.a = a, .b = b, .c = MATRIX(y, C64, 1, 1), .conj_b = 1, .alpha = &(double){0},
        .alpha_imag = 1);
    REQUIRE(y[0] == -2 + 11 * I);

    const double complex wide[] = {1 + 2 * I, 3 - I};
    double complex z[] = {0};
    RUN(.a = MATRIX(wide, C128, 1, 2), .b = MATRIX(wide, C128, 2, 1), .c = MATRIX(z, C128, 1, 1),
        .precision = CROSSGEMM_PRECISION_REPRODUCIBLE);
    REQUIRE(z[0] == 5 - 2 * I);
}

static void scales_and_groups(void) {
    const int8_t x[] = {1, 2, 3, 4, 5, 6}, w[] = {1, 1, 10, 0};
    const int32_t ends[] = {1, 3};
    float y[3] = {0};
    RUN(.a = MATRIX(x, I8, 3, 2), .b = stacked(2, MATRIX(w, I8, 2, 1)), .c = MATRIX(y, F32, 3, 1),
        .a_scale = F32(3, 1, 0.5, 1, 2), .b_scale = TENSOR(.data = FLOATS(4), .dtype = CROSSGEMM_F32),
        .group_ends = MATRIX(ends, I32, 1, 2));
    HOLDS(y, 6, 120, 400);
}

static void experts(void) {
    crossgemm_weights *down;
    OK(crossgemm_weights_pack(device, stacked(2, F32(1, 2, 1, 0, 10, 1)), NULL, &down));
    float y[1] = {0};
    /* The weights tell the device. Each expert has two hidden units. */
    crossgemm_moe layer = {
        .size = sizeof layer,
        .x = F32(1, 1, 2),
        .gate_up = stacked(2, F32(1, 4, 1, 2, 3, 4, 1, 1, 2, 5)),
        .down = TENSOR(.weights = down),
        .experts = MATRIX(((int32_t[]){1, 0}), I32, 1, 2),
        .routing_weights = F32(1, 2, 0.75, 0.25),
        .out = MATRIX(y, F32, 1, 1),
    };
    crossgemm_report report = {.size = sizeof report};
    OK(crossgemm_mix(&layer, &report));
    const float silu_of_2 = 1.7615942f;
    REQUIRE(fabsf(y[0] - silu_of_2 * (0.75f * 50 + 0.25f * 6)) < 1e-3f);
    REQUIRE(!strcmp(report.device, device));

    layer.activation = CROSSGEMM_ACTIVATION_RELU;
    layer.gating = CROSSGEMM_GATING_INTERLEAVED;
    layer.gate_up_bias = F32(2, 4, 1, 0, 0, 0, 0, 0, 0, 0);
    layer.down_bias = F32(2, 1, 4, 8);
    OK(crossgemm_mix(&layer, NULL));
    HOLDS(y, 0.75 * (40 + 40 + 8) + 0.25 * (12 + 4));
    crossgemm_weights_destroy(down);
}

/* A dense copy of `host`, of `bytes` bytes, in a new buffer. */
static crossgemm_tensor upload(const crossgemm_tensor *host, size_t bytes, crossgemm_buffer **buffer) {
    crossgemm_tensor resident = *host;
    void *address;
    OK(crossgemm_buffer_create(device, bytes, buffer, &address));
    resident.data = address;
    resident.memory = CROSSGEMM_MEMORY_DEVICE;
    OK(crossgemm_copy(device, host, &resident, NULL));
    return resident;
}

static void resident(void) {
    crossgemm_buffer *buffers[3];
    crossgemm_tensor x = upload(F32(1, 2, 1, 3), 8, buffers), y = upload(F32(1, 2, 0, 0), 8, buffers + 1);
    crossgemm_tensor dense = upload(F32(2, 2, 0, 2, 1, 0), 16, buffers + 2);
    crossgemm_weights *w;
    OK(crossgemm_weights_pack(device, &dense, NULL, &w));
    RUN(.a = &x, .b = &dense, .c = &y);
    OK(crossgemm_copy(device, &y, &x, NULL));
    OK(MULTIPLY(.a = &x, .b = TENSOR(.weights = w), .c = &y));
    OK(crossgemm_synchronize(device));
    float result[2] = {0};
    OK(crossgemm_copy(device, &y, MATRIX(result, F32, 1, 2), NULL));
    HOLDS(result, 4, 3);
    crossgemm_weights_destroy(w);
    for (size_t i = 0; i < COUNT(buffers); i++) crossgemm_buffer_destroy(buffers[i]);
}

enum { N = 4, K = 64 };

/* Checks and frees weights whose values should be `wanted`. */
static void check_weights(crossgemm_weights *w, const char *format, const float wanted[N * K]) {
    crossgemm_weights_info info = {.size = sizeof info};
    OK(crossgemm_weights_describe(w, &info));
    REQUIRE(info.experts == 1 && info.n == N && info.k == K && info.bytes >= N * K / 2);
    REQUIRE(!strcmp(info.format, format) && !strcmp(info.device, device));

    float values[N * K], x[K], y[N] = {0}, sums[N] = {0};
    OK(crossgemm_weights_decode(w, values, N * K));
    REQUIRE(same(values, wanted, N * K));
    for (int i = 0; i < N * K; i++) sums[i / K] += wanted[i] * (x[i % K] = i % K % 5);
    OK(MULTIPLY(.a = MATRIX(x, F32, 1, K), .b = TENSOR(.weights = w), .c = MATRIX(y, F32, 1, N)));
    REQUIRE(same(y, sums, N));
    crossgemm_weights_destroy(w);
}

static void weights(const char *examples) {
    float rows[N * K], columns[N * K];
    for (int i = 0; i < N * K; i++) rows[i] = columns[i % K * N + i / K] = (i / K * 3 + i % K) % 16 - 8;
    crossgemm_weights *w;
    char path[4096];
    snprintf(path, sizeof path, "%s/q4.gguf", examples);
    OK(crossgemm_weights_load(device, path, "up.weight", 0, &w));
    check_weights(w, "Q4_0", rows);

    const crossgemm_tensor *layouts[] = {
        MATRIX(rows, F32, N, K),
        TENSOR(.data = columns, .dtype = CROSSGEMM_F32, .rank = 2, .shape = {N, K}, .strides = {1, N}),
    };
    for (size_t i = 0; i < COUNT(layouts); i++) {
        OK(crossgemm_weights_pack(device, layouts[i], NULL, &w));
        check_weights(w, "f32", rows);
        OK(crossgemm_weights_pack(device, layouts[i], "int4", &w));
        check_weights(w, "int4", rows);
    }

    crossgemm_weights_info info = {.size = sizeof info};
    OK(crossgemm_weights_pack(device, stacked(2, MATRIX(rows, F32, N / 2, K)), "int4", &w));
    OK(crossgemm_weights_describe(w, &info));
    REQUIRE(info.experts == 2 && info.n == N / 2);
    OK(crossgemm_weights_decode(w, columns, N * K));
    REQUIRE(same(columns, rows, N * K));
    crossgemm_weights_destroy(w);

    snprintf(path, sizeof path, "%s/mlp.safetensors", examples);
    for (uint32_t dtype = 0; dtype <= CROSSGEMM_F32; dtype += CROSSGEMM_F32) {
        OK(crossgemm_weights_load(device, path, "encoder.layer.0.output.dense.weight", dtype, &w));
        OK(crossgemm_weights_describe(w, &info));
        REQUIRE(!strcmp(info.format, dtype ? "f32" : "f16") && info.bytes == (dtype ? 4 : 2) * 32 * 128u);
        crossgemm_weights_destroy(w);
    }
}

int main(int argc, char **argv) {
    REQUIRE(argc == 3);
    device = argv[1];
    devices();
    views();
    epilogues();
    complex_numbers();
    scales_and_groups();
    experts();
    resident();
    weights(argv[2]);
    printf("products on %s: passed\n", device);
}
