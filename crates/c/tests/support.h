/* What the C tests share. Their numbers are small integers, so every result is exact. */
#include <crossgemm.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition)                                                                   \
    do {                                                                                     \
        if (condition) break;                                                                \
        fprintf(stderr, "%s:%d: not %s\nlast error: %s\n", __FILE__, __LINE__, #condition,   \
                crossgemm_last_error());                                                     \
        exit(1);                                                                             \
    } while (0)

#define OK(call) REQUIRE((call) == CROSSGEMM_OK)
#define FAILS(call, status, words) \
    REQUIRE((call) == CROSSGEMM_##status && strstr(crossgemm_last_error(), words))

/* Whether an array of floats starts with these values. */
#define HOLDS(array, ...) REQUIRE(same(array, FLOATS(__VA_ARGS__), COUNT(FLOATS(__VA_ARGS__))))
#define FLOATS(...) ((float[]){__VA_ARGS__})
#define COUNT(array) (sizeof(array) / sizeof *(array))

/* Pointers to structs that last to the end of the block. */
#define TENSOR(...) (&(crossgemm_tensor){.size = sizeof(crossgemm_tensor), __VA_ARGS__})
#define PRODUCT(...) (&(crossgemm_product){.size = sizeof(crossgemm_product), __VA_ARGS__})
#define MATRIX(data, dtype, rows, cols) \
    ((crossgemm_tensor[]){crossgemm_matrix(data, CROSSGEMM_##dtype, rows, cols)})
#define F32(rows, cols, ...) MATRIX(FLOATS(__VA_ARGS__), F32, rows, cols)
#define MULTIPLY(...) crossgemm_multiply(PRODUCT(__VA_ARGS__), NULL)

static inline int same(const float *got, const float *wanted, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (got[i] != wanted[i]) {
            return fprintf(stderr, "element %zu is %g, not %g\n", i, got[i], wanted[i]), 0;
        }
    }
    return 1;
}

/* Makes each of `count` matrices of a dense batch look like `matrix`. */
static inline crossgemm_tensor *stacked(size_t count, crossgemm_tensor *matrix) {
    const size_t rows = matrix->shape[0], cols = matrix->shape[1];
    *matrix = *TENSOR(.data = matrix->data, .dtype = matrix->dtype, .rank = 3,
                      .shape = {count, rows, cols}, .strides = {rows * cols, cols, 1});
    return matrix;
}
