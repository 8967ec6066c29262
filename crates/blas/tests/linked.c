/* What netlib's testers leave out, in a program that is linked to crossgemm and to no other BLAS. */
#include <assert.h>
#include <math.h>
#include <stddef.h>
#include <string.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

enum { ROWS = 101, COLUMNS = 102, PLAIN = 111, CONJUGATED = 114 };

void cblas_sgemm(int, int, int, int, int, int, float, const float *, int, const float *, int, float,
                 float *, int);
void dgemm_(const char *, const char *, const int *, const int *, const int *, const double *,
            const double *, const int *, const double *, const int *, const double *, double *,
            const int *);

void cblas_cgemm(int, int, int, int, int, int, const void *, const void *, int, const void *, int,
                 const void *, void *, int);

static int holds(const float *c, float c0, float c1, float c2, float c3) {
    return c[0] == c0 && c[1] == c1 && c[2] == c2 && c[3] == c3;
}

int main(void) {
    const float x[] = {1, 2, 3, 4};
    float c[] = {NAN, NAN, NAN, NAN};

    /* At beta = 0, C is not read. */
    cblas_sgemm(ROWS, PLAIN, PLAIN, 2, 2, 2, 1, x, 2, x, 2, 0, c, 2);
    assert(holds(c, 7, 10, 15, 22));

    /* What is not read may be null, and at k = 0 alpha does not count. */
    cblas_sgemm(ROWS, PLAIN, PLAIN, 2, 2, 2, 0, NULL, 2, NULL, 2, 2, c, 2);
    assert(holds(c, 14, 20, 30, 44));
    cblas_sgemm(ROWS, PLAIN, PLAIN, 2, 2, 0, NAN, NULL, 1, NULL, 2, 0.5f, c, 2);
    assert(holds(c, 7, 10, 15, 22));
    cblas_sgemm(COLUMNS, PLAIN, PLAIN, 0, 2, 2, 1, NULL, 1, NULL, 2, 0, NULL, 1);

    /* With no handler in the process, a bad argument is printed and C is left alone. */
    cblas_sgemm(ROWS, PLAIN, PLAIN, 2, 2, 2, 1, x, 1, x, 2, 0, c, 2);
    assert(holds(c, 7, 10, 15, 22));

    /* An output on top of the inputs. */
    memcpy(c, x, sizeof c);
    cblas_sgemm(ROWS, PLAIN, PLAIN, 2, 2, 2, 1, c, 2, c, 2, 0, c, 2);
    assert(holds(c, 7, 10, 15, 22));

    /* At k = 0 a leading dimension must still be at least 1, as in netlib. */
    cblas_sgemm(COLUMNS, PLAIN, PLAIN, 2, 2, 0, 1, x, 2, x, 0, 0, c, 2);
    assert(holds(c, 7, 10, 15, 22));

    /* A, B and C at every byte address. The gap between C's rows is left alone. */
    for (int place = 0; place < 64; place++) {
        _Alignas(8) char bytes[3][32];
        char *a = bytes[0] + place % 4, *b = bytes[1] + place / 4 % 4, *out = bytes[2] + place / 16;
        memcpy(a, x, sizeof x), memcpy(b, x, sizeof x);
        memcpy(out, (float[]){1, 2, -1, 3, 4}, 20);
        cblas_sgemm(ROWS, PLAIN, PLAIN, 2, 2, 2, 1, (void *)a, 2, (void *)b, 2, 2, (void *)out, 3);
        assert(!memcmp(out, (float[]){9, 14, -1, 21, 30}, 20));
    }
    for (int place = 1; place < 8; place++) {
        _Alignas(8) char bytes[80];
        const int two = 2;
        memcpy(bytes + place, (double[]){1, 2, 3, 4, NAN, NAN, NAN, NAN, 0}, 72);
        void *a = bytes + place, *out = bytes + place + 32, *zero = bytes + place + 64;
        dgemm_("N", "T", &two, &two, &two, a, a, &two, a, &two, zero, out, &two);
        assert(!memcmp(out, (double[]){10, 14, 14, 20}, 32));
    }

    /* A complex row, conjugated, times a matrix, and the matrix times itself: at every byte address,
       and on top of the inputs. */
    for (int place = 0; place < 8; place++) {
        _Alignas(8) char bytes[40];
        const float z[] = {1, 1, 0, 2, 3, 0, 1, -1}, one[] = {1, 0}, zero[] = {0, 0};
        void *a = memcpy(bytes + place, z, sizeof z);
        cblas_cgemm(ROWS, CONJUGATED, PLAIN, 1, 2, 2, one, a, 2, a, 2, zero, a, 2);
        memcpy(c, a, sizeof c);
        assert(holds(c, 2, -6, 0, 0));
        memcpy(a, z, sizeof z);
        cblas_cgemm(ROWS, PLAIN, PLAIN, 2, 2, 2, one, a, 2, a, 2, zero, a, 2);
        memcpy(c, bytes + place + sizeof c, sizeof c);
        assert(holds(c, 6, 0, 0, 4));
    }

#ifdef __x86_64__
    /* A subnormal alpha counts, though the thread takes such numbers for zero. */
    const float large = 0x1p100f;
    _mm_setcsr(0x9fc0);
    cblas_sgemm(ROWS, PLAIN, PLAIN, 1, 1, 1, 0x1p-140f, &large, 1, x, 1, 0, c, 1);
    assert(c[0] == 0x1p-40f && (_mm_getcsr() & ~0x3fu) == 0x9fc0);
#endif

    /* LU's update of the trailing block of one array, with letters in lower case. */
    double lu[] = {1, 2, 3, 4, 5, 6, 7, 8, 9};
    const double minus = -1, plus = 1;
    const int one = 1, two = 2, three = 3;
    dgemm_("n", "no", &two, &two, &one, &minus, lu + 1, &three, lu + 3, &three, &plus, lu + 4, &three);
    assert(!memcmp(lu, (double[]){1, 2, 3, 4, -3, -6, 7, -6, -12}, sizeof lu));
    dgemm_("n", "x", &two, &two, &one, &minus, lu + 1, &three, lu + 3, &three, &plus, lu + 4, &three);
    return 0;
}
