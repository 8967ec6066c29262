/* An imitation of NVRTC. RELEASE is its version, as 128 for 12.8, and every kernel compiles to a
 * line that names it. */
#include <string.h>

#define QUOTE(number) #number
#define IMAGE(number) "cubin " QUOTE(number)

static const int archs[] = {75, 80, 86, 87, 89, 90, 100, 120};

int nvrtcVersion(int *major, int *minor) { return *major = RELEASE / 10, *minor = RELEASE % 10, 0; }
/* Blackwell came with 12.8. */
int nvrtcGetNumSupportedArchs(int *count) { return *count = RELEASE < 128 ? 6 : 8, 0; }
int nvrtcGetSupportedArchs(int *list) {
    return memcpy(list, archs, (RELEASE < 128 ? 6 : 8) * sizeof *list), 0;
}

int nvrtcCreateProgram(void) { return 0; }
int nvrtcDestroyProgram(void) { return 0; }

/* The real compiler recurses deeply. */
int nvrtcCompileProgram(void) {
    volatile char frame[512 << 10];
    for (int i = sizeof frame - 1; i >= 0; i -= 1024) frame[i] = 0;
    return 0;
}

int nvrtcGetProgramLogSize(void *program, size_t *size) { return *size = 1, 0; }
int nvrtcGetProgramLog(void *program, char *log) { return *log = 0; }
int nvrtcGetCUBINSize(void *program, size_t *size) { return *size = sizeof IMAGE(RELEASE), 0; }
int nvrtcGetCUBIN(void *program, char *image) { return strcpy(image, IMAGE(RELEASE)), 0; }
