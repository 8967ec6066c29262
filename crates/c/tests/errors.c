/* Bad arguments get a status and a text, and change nothing. It needs the plugin of echo.c. */
#include "support.h"

static float x[] = {1, 2, 3, 4}, y[] = {7, 7, 7, 7};

#define A MATRIX(x, F32, 2, 2)
#define C MATRIX(y, F32, 2, 2)
#define VALID .a = A, .b = A, .c = C
#define WITH_A(...) MULTIPLY(.a = TENSOR(.data = x, __VA_ARGS__), .b = A, .c = C)
#define SQUARE .rank = 2, .shape = {2, 2}, .strides = {2, 1}

static void structs(void) {
    FAILS(crossgemm_multiply(NULL, NULL), INVALID_INPUT, "`product` is NULL");
    FAILS(crossgemm_mix(NULL, NULL), INVALID_INPUT, "`layer` is NULL");
    FAILS(crossgemm_device_describe("cpu", NULL), INVALID_INPUT, "`info` is NULL");
    const size_t sizes[] = {0, sizeof(void *), sizeof(crossgemm_product) + 1, SIZE_MAX - 7};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        crossgemm_product product = {.size = sizes[i], VALID};
        FAILS(crossgemm_multiply(&product, NULL), INVALID_INPUT, "sizeof(crossgemm_product)");
    }
    FAILS(crossgemm_multiply(PRODUCT(VALID), &(crossgemm_report){0}), INVALID_INPUT, "`report`");

    /* A caller with a later header. */
    float z[4] = {0};
    struct { crossgemm_product known; uint64_t more; } product = {
        {.size = sizeof product, .a = A, .b = A, .c = MATRIX(z, F32, 2, 2)}, 1};
    struct { crossgemm_report known; uint64_t more; } report = {{.size = sizeof report}, 1};
    FAILS(crossgemm_multiply(&product.known, NULL), UNSUPPORTED, "sets a field that crossgemm");
    product.more = 0;
    OK(crossgemm_multiply(&product.known, &report.known));
    HOLDS(z, 7, 10, 15, 22);
    REQUIRE(report.known.size == sizeof report && report.more == 0);
}

static void products(void) {
    FAILS(MULTIPLY(.a = A, .c = C), INVALID_INPUT, "`b` is NULL");
    FAILS(MULTIPLY(.a = A, .b = A), INVALID_INPUT, "`c` is NULL");
    FAILS(MULTIPLY(.a = MATRIX(NULL, F32, 2, 2), .b = A, .c = C), INVALID_INPUT, "`a`");
    FAILS(MULTIPLY(.a = A, .b = A, .c = MATRIX(NULL, F32, 2, 2)), INVALID_INPUT, "`c`");
    FAILS(MULTIPLY(VALID, .activation = 99), INVALID_INPUT, "99 is not a known activation");
    FAILS(MULTIPLY(VALID, .precision = 99), INVALID_INPUT, "precision");
    FAILS(MULTIPLY(VALID, .gating = 99), INVALID_INPUT, "gating");
    FAILS(MULTIPLY(VALID, .alpha_imag = 1), INVALID_INPUT, "the matrices hold f32");
    FAILS(MULTIPLY(VALID, .device = "abacus"), UNAVAILABLE, "no back end `abacus`");
    FAILS(MULTIPLY(VALID, .device = "\xff"), INVALID_INPUT, "not UTF-8");
    FAILS(MULTIPLY(VALID, .stream = y), INVALID_INPUT, "must name `device`");
    FAILS(MULTIPLY(VALID, .device = "cpu", .kernel = "abacus"), UNSUPPORTED, "abacus");
    FAILS(MULTIPLY(.a = A, .b = MATRIX(x, F32, 1, 2), .c = C), INVALID_INPUT, "cannot multiply");
    FAILS(MULTIPLY(.a = C, .b = A, .c = C), OVERLAP, "overlap");

    FAILS(WITH_A(SQUARE), INVALID_INPUT, "`a`: 0 is not a known dtype");
    FAILS(WITH_A(SQUARE, .dtype = CROSSGEMM_F32, .memory = CROSSGEMM_MEMORY_PACKED), INVALID_INPUT, "memory");
    FAILS(WITH_A(SQUARE, .dtype = CROSSGEMM_F32, .memory = CROSSGEMM_MEMORY_DEVICE), INVALID_INPUT, "must name");
    FAILS(WITH_A(.dtype = CROSSGEMM_F32, .rank = 5), INVALID_INPUT, "rank of 5");
    FAILS(WITH_A(.dtype = CROSSGEMM_F32, .shape = {2, 2}), INVALID_INPUT, "rank of 0");
    FAILS(WITH_A(.dtype = CROSSGEMM_F32, .rank = 2, .shape = {-1, 2}), INVALID_INPUT, "overflows");
    FAILS(WITH_A(.dtype = CROSSGEMM_F32, .rank = 2, .shape = {2, 2}, .strides = {PTRDIFF_MIN, 1}),
          INVALID_INPUT, "overflows");

    FAILS(MULTIPLY(VALID, .device = "echo", .stream = (void *)48, .threads = 3, .kernel = "k",
                   .precision = CROSSGEMM_PRECISION_TF32, .batch_invariant = 5),
          DEVICE_ERROR, "stream 48, threads 3, precision 1, invariant 1, kernel 'k'");
    crossgemm_moe layer = {.size = sizeof layer, .x = A, .gate_up = A, .down = MATRIX(x, F32, 1, 2),
                           .experts = MATRIX(((int32_t[]){0, 0}), I32, 2, 1),
                           .routing_weights = MATRIX(x, F32, 2, 1), .out = C, .device = "echo",
                           .threads = 3, .precision = CROSSGEMM_PRECISION_TF32, .batch_invariant = 1};
    FAILS(crossgemm_mix(&layer, NULL), DEVICE_ERROR, "threads 3, precision 1, invariant 1");
    layer.gating = 99;
    FAILS(crossgemm_mix(&layer, NULL), INVALID_INPUT, "gating");
}

static void weights(void) {
    crossgemm_weights *w = (crossgemm_weights *)x;
    FAILS(crossgemm_weights_load("cpu", "absent.gguf", "w", 0, &w), INVALID_INPUT, "absent.gguf");
    REQUIRE(w == NULL);
    FAILS(crossgemm_weights_load("cpu", NULL, "w", 0, &w), INVALID_INPUT, "`path` is NULL");
    FAILS(crossgemm_weights_load("cpu", "w.gguf", NULL, 0, &w), INVALID_INPUT, "`name` is NULL");
    FAILS(crossgemm_weights_load("cpu", "w.gguf", "w", 99, &w), INVALID_INPUT, "dtype");
    FAILS(crossgemm_weights_pack("cpu", A, NULL, NULL), INVALID_INPUT, "`weights` is NULL");
    FAILS(crossgemm_weights_pack("cpu", NULL, NULL, &w), INVALID_INPUT, "`dense` is NULL");
    FAILS(crossgemm_weights_pack("cpu", A, "int3", &w), INVALID_INPUT, "use one of int4");
    FAILS(crossgemm_weights_pack("cpu", MATRIX(NULL, F32, 0, 2), "int4", &w), INVALID_INPUT, "empty");
    crossgemm_weights_info info = {.size = sizeof info};
    FAILS(crossgemm_weights_describe(NULL, &info), INVALID_INPUT, "`weights` is NULL");
    FAILS(crossgemm_weights_decode(NULL, y, 4), INVALID_INPUT, "`weights` is NULL");
    crossgemm_weights_destroy(NULL);

    OK(crossgemm_weights_pack("cpu", A, "int8", &w));
    const crossgemm_tensor *packed = TENSOR(.weights = w);
    FAILS(crossgemm_weights_decode(w, y, 3), INVALID_INPUT, "`count` is 3");
    FAILS(crossgemm_weights_decode(w, NULL, 4), INVALID_INPUT, "`values`");
    FAILS(MULTIPLY(.a = packed, .b = A, .c = C), INVALID_INPUT, "right operand");
    FAILS(MULTIPLY(.a = A, .b = A, .c = packed), INVALID_INPUT, "cannot be weights");
    FAILS(MULTIPLY(.a = A, .b = TENSOR(.weights = w, .rank = 2), .c = C), INVALID_INPUT, "must be 0");
    FAILS(MULTIPLY(.a = A, .b = packed, .c = C, .device = "echo"), INVALID_INPUT, "is on cpu:0");
    FAILS(crossgemm_copy("cpu", packed, C, NULL), INVALID_INPUT, "cannot be copied");
    crossgemm_weights_destroy(w);
}

static void devices(void) {
    crossgemm_buffer *buffer;
    void *address;
    FAILS(crossgemm_buffer_create("cpu", SIZE_MAX, &buffer, &address), OUT_OF_MEMORY, "out of memory");
    FAILS(crossgemm_buffer_create("cpu", 1, &buffer, NULL), INVALID_INPUT, "`address` is NULL");
    crossgemm_buffer_destroy(buffer);
    FAILS(crossgemm_copy("cpu", MATRIX(x, F32, 1, 4), C, NULL), INVALID_INPUT, "cannot copy");
    FAILS(crossgemm_warm("cpu:9"), UNAVAILABLE, "no cpu:9");
    FAILS(crossgemm_synchronize("cpu:x"), INVALID_INPUT, "not a device");
}

int main(void) {
    REQUIRE(!strcmp(crossgemm_last_error(), ""));
    structs();
    products();
    weights();
    devices();
    HOLDS(y, 7, 7, 7, 7);
    puts("errors: passed");
}
