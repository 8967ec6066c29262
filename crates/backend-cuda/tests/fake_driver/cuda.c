/* An imitation of libcuda with one GPU, whose memory is the host's and whose kernels do nothing.
 *
 * Tests steer it through named numbers, which are 0 unless `start` says otherwise:
 *   "cuX"               counts the calls of that function
 *   "refuse cuX"        is the status that it returns, once "allow cuX" more calls have passed
 *   "stall cuX"         keeps it from returning
 *   "capture"           another thread is capturing in the global mode: 1 on a non-blocking stream,
 *                       2 on a blocking one. "captures ended" counts the calls that would end that.
 *   "busy"              no event completes until it is waited for
 *   "cluster SMs"       the SMs that clusters can use; with 0, a launch of clusters is refused
 *   "refused clusters"  how many were
 *   "last blocks", "last cluster", "loaded release"   describe the latest launch and module
 *   "last stream"       is that of the latest copy within the device
 *
 * With -DSTUB it is the toolkit's stub, which answers every call with an error. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, STUB_LIBRARY = 34 };
enum { INVALID_IMAGE = 200, INVALID_CONTEXT = 201, NOT_READY = 600, NOT_SUPPORTED = 801 };
enum { CAPTURE_UNSUPPORTED = 900, CAPTURE_IMPLICIT = 906, INVALID_CLUSTER_SIZE = 912 };
enum { RELAXED_MODE = 2, CLUSTER_DIMENSION = 4 };

static pthread_mutex_t table = PTHREAD_MUTEX_INITIALIZER;
static struct { char name[64]; long value; } numbers[512];
static pid_t owner;
static _Thread_local int capture_mode, contexts;

/* Adds to a number, and returns the sum. */
long fake_add(const char *name, long amount) {
    pthread_mutex_lock(&table);
    int i = 0;
    while (numbers[i].name[0] && strcmp(numbers[i].name, name)) i++;
    snprintf(numbers[i].name, sizeof numbers[i].name, "%s", name);
    long sum = numbers[i].value += amount;
    pthread_mutex_unlock(&table);
    return sum;
}

static long get(const char *name) { return fake_add(name, 0); }
static void set(const char *name, long value) { fake_add(name, value - get(name)); }

static long add_for(const char *verb, const char *function, long amount) {
    char name[64];
    snprintf(name, sizeof name, "%s %s", verb, function);
    return fake_add(name, amount);
}

__attribute__((constructor)) static void start(void) {
    set("driver", 13000);
    set("arch", 90);
    set("SMs", 132);
    set("cluster SMs", 132);
    set("pools", 1);
    set("total bytes", 80L << 30);
    set("free bytes", 80L << 30);
}

/* What a call needs and does. UNSAFE is CUDA's word for what the default capture mode forbids. */
enum { CONTEXT = 1, UNSAFE = 2, DEFAULT_STREAM = 4, ALL_STREAMS = 8, DEEP_STACK = 16 };
#define ON(stream) (CONTEXT | ((stream) ? 0 : DEFAULT_STREAM))

static void use_stack(void) {
    volatile char frame[256 << 10];
    for (int i = sizeof frame - 1; i >= 0; i -= 1024) frame[i] = 0;
}

static int enter(const char *function, int traits) {
#ifdef STUB
    return STUB_LIBRARY;
#endif
    if (owner && owner != getpid()) return NOT_INITIALIZED;
    fake_add(function, 1);
    while (add_for("stall", function, 0)) usleep(1000);
    if (traits & DEEP_STACK) use_stack();
    if ((traits & CONTEXT) && !contexts) return INVALID_CONTEXT;
    long capture = get("capture"), refusal = add_for("refuse", function, 0);
    int forbidden = (traits & ALL_STREAMS) || ((traits & UNSAFE) && capture_mode != RELAXED_MODE);
    if ((capture && forbidden) || (capture == 2 && (traits & DEFAULT_STREAM))) {
        fake_add("captures ended", 1);
        return forbidden ? CAPTURE_UNSUPPORTED : CAPTURE_IMPLICIT;
    }
    return refusal && add_for("allow", function, -1) < 0 ? refusal : 0;
}

/* Defines a function whose body may return a failure. */
#define CALL(name, parameters, traits, ...)        \
    int name parameters {                          \
        int refusal = enter(#name, traits);        \
        if (refusal) return refusal;               \
        __VA_ARGS__;                               \
        return 0;                                  \
    }

static void *handle(void) { return (void *)(16 * fake_add("handles", 1)); }

/* Memory is zeroed and aligned to 256 bytes, behind a note of its start and size. */
static int allocate(void **address, size_t bytes) {
    if (fake_add("free bytes", -bytes) < 0) return fake_add("free bytes", bytes), OUT_OF_MEMORY;
    uintptr_t first = (uintptr_t)calloc(bytes + 512, 1), *data = (uintptr_t *)((first + 511) & ~255);
    data[-1] = first, data[-2] = bytes;
    *address = data;
    return 0;
}

static void release(uintptr_t *data) {
    fake_add("free bytes", data[-2]);
    free((void *)data[-1]);
}

static int attribute(int which) {
    switch (which) {
    case 13: return 1980000; /* the clock, in kHz */
    case 16: return get("SMs");
    case 36: return 2619000; /* the memory's clock */
    case 37: return 5120;    /* the memory's bus, in bits */
    case 38: return 50 << 20; /* L2 */
    case 75: return get("arch") / 10;
    case 76: return get("arch") % 10;
    case 97: return 227 << 10; /* shared memory */
    case 115: return get("pools");
    default: return 0;
    }
}

typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
    struct { int id, padding; unsigned value[16]; } *attributes;
    unsigned count;
} Config;

static unsigned cluster_of(const Config *config) {
    for (unsigned i = 0; i < config->count; i++)
        if (config->attributes[i].id == CLUSTER_DIMENSION) return config->attributes[i].value[0];
    return 1;
}

typedef struct {
    struct { size_t x, y; int memory; void *host; char *device; void *array; size_t pitch; } from, to;
    size_t width, height;
} Copy2D;

static int copy_lines(const Copy2D *copy) {
    if (copy->from.pitch < copy->width || copy->from.pitch > INT32_MAX) return INVALID_VALUE;
    if (copy->to.pitch < copy->width || copy->to.pitch > INT32_MAX) return INVALID_VALUE;
    for (size_t line = 0; line < copy->height; line++)
        memcpy(copy->to.device + line * copy->to.pitch, copy->from.device + line * copy->from.pitch,
               copy->width);
    return 0;
}

int cuGetErrorString(int status, const char **text) {
    *text = status == OUT_OF_MEMORY ? "out of memory" : "refused by the fake driver";
    return 0;
}

CALL(cuInit, (unsigned flags), DEEP_STACK, owner = getpid())
CALL(cuDriverGetVersion, (int *version), 0, *version = get("driver"))
CALL(cuDeviceGetCount, (int *count), 0, *count = 1)
CALL(cuDeviceGet, (int *device, int ordinal), 0, *device = ordinal)
CALL(cuDeviceGetName, (char *name, int length, int device), 0, snprintf(name, length, "Fake GPU"))
CALL(cuDeviceGetAttribute, (int *value, int which, int device), 0, *value = attribute(which))
CALL(cuDeviceTotalMem_v2, (size_t *bytes, int device), 0, *bytes = get("total bytes"))
CALL(cuPointerGetAttribute, (int *value, int which, void *address), 0,
     if (which != 9 || !address) return INVALID_VALUE; *value = get("pointer's device"))

CALL(cuDevicePrimaryCtxRetain, (void **context, int device), UNSAFE | DEEP_STACK,
     *context = &owner, set("context", 1))
CALL(cuDevicePrimaryCtxGetState, (int device, unsigned *flags, int *active), 0,
     *active = get("context"))
CALL(cuCtxGetCurrent, (void **context), 0, *context = contexts ? &owner : NULL)
CALL(cuCtxPushCurrent_v2, (void *context), 0, contexts++)
CALL(cuCtxPopCurrent_v2, (void **context), CONTEXT, contexts--)
CALL(cuCtxSynchronize, (void), CONTEXT | ALL_STREAMS)
CALL(cuThreadExchangeStreamCaptureMode, (int *mode), 0,
     int earlier = capture_mode; capture_mode = *mode, *mode = earlier)

CALL(cuStreamCreate, (void **stream, unsigned flags), CONTEXT, *stream = handle())
CALL(cuStreamDestroy_v2, (void *stream), CONTEXT)
CALL(cuStreamSynchronize, (void *stream), ON(stream) | UNSAFE)
CALL(cuStreamWaitEvent, (void *stream, void *event, unsigned flags), ON(stream))
CALL(cuStreamGetCaptureInfo_v2, (void *stream, int *state), CONTEXT,
     if (!stream && get("capture") == 2) return CAPTURE_IMPLICIT; *state = 0)
CALL(cuEventCreate, (void **event, unsigned flags), CONTEXT, *event = handle())
CALL(cuEventRecord, (void *event, void *stream), ON(stream))
CALL(cuEventQuery, (void *event), UNSAFE, if (get("busy")) return NOT_READY)
CALL(cuEventSynchronize, (void *event), UNSAFE)
CALL(cuEventDestroy_v2, (void *event), 0)

CALL(cuMemAlloc_v2, (void **address, size_t bytes), CONTEXT | UNSAFE,
     return allocate(address, bytes))
CALL(cuMemFree_v2, (void *address), CONTEXT | UNSAFE, release(address))
CALL(cuMemPoolCreate, (void **pool, void *properties), UNSAFE,
     if (!get("pools")) return NOT_SUPPORTED; *pool = handle())
CALL(cuMemPoolSetAttribute, (void *pool, int which, void *value), UNSAFE)
CALL(cuMemPoolTrimTo, (void *pool, size_t kept), UNSAFE)
CALL(cuMemAllocFromPoolAsync, (void **address, size_t bytes, void *pool, void *stream),
     ON(stream) | UNSAFE, return allocate(address, bytes))
CALL(cuMemFreeAsync, (void *address, void *stream), ON(stream) | UNSAFE, release(address))
CALL(cuMemHostAlloc, (void **address, size_t bytes, unsigned flags), CONTEXT | UNSAFE,
     *address = malloc(bytes))
CALL(cuMemFreeHost, (void *address), CONTEXT | UNSAFE, free(address))
CALL(cuMemcpyHtoDAsync_v2, (void *to, void *from, size_t bytes, void *stream), ON(stream),
     memcpy(to, from, bytes))
CALL(cuMemcpyDtoHAsync_v2, (void *to, void *from, size_t bytes, void *stream), ON(stream),
     memcpy(to, from, bytes))
CALL(cuMemcpyDtoDAsync_v2, (void *to, void *from, size_t bytes, void *stream), ON(stream),
     memcpy(to, from, bytes), set("last stream", (long)stream))
CALL(cuMemcpy2DAsync_v2, (const Copy2D *copy, void *stream), ON(stream),
     set("last stream", (long)stream); return copy_lines(copy))
CALL(cuMemsetD8Async, (void *to, unsigned char value, size_t bytes, void *stream), ON(stream),
     memset(to, value, bytes))

/* An image is what nvrtc.c writes. A driver loads none from a later major release. */
CALL(cuModuleLoadData, (void **module, const char *image), CONTEXT | UNSAFE | DEEP_STACK,
     int release;
     if (sscanf(image, "cubin %d", &release) != 1 || release / 10 > get("driver") / 1000)
         return INVALID_IMAGE;
     *module = handle(), set("loaded release", release))
CALL(cuModuleGetFunction, (void **function, void *module, const char *name), CONTEXT | UNSAFE,
     *function = module)
CALL(cuFuncGetAttribute, (int *value, int which, void *function), CONTEXT, *value = 0)
CALL(cuFuncSetAttribute, (void *function, int which, int value), CONTEXT)
CALL(cuTensorMapEncodeTiled, (void), 0)
CALL(cuOccupancyMaxActiveClusters, (int *count, void *function, const Config *config), CONTEXT,
     *count = get("cluster SMs") / cluster_of(config))
CALL(cuLaunchKernelEx, (const Config *config), ON(config->stream),
     unsigned cluster = cluster_of(config);
     if (cluster > 1 && cluster > get("cluster SMs")) return fake_add("refused clusters", 1), INVALID_CLUSTER_SIZE;
     set("last blocks", config->grid[0]), set("last cluster", cluster))
