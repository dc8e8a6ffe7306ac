/* Takes the place of the CUDA runtime. Device memory is host memory, and a launch does nothing.
 *
 * A function that torch calls and that is not here succeeds and does nothing: see build.py.
 * Trailing parameters that a function does not read are left out.
 */

#include <driver_types.h>
#include <malloc.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* The limits are those of an A100. */
enum {
    DRIVER_VERSION = 13000,
    MULTIPROCESSORS = 108,
    WARP_SIZE = 32,
    THREADS_PER_BLOCK = 1024,
    THREADS_PER_MULTIPROCESSOR = 2048,
    BLOCKS_PER_MULTIPROCESSOR = 32,
    BLOCK_DEPTH = 64,
    GRID_WIDTH = 2147483647,
    GRID_HEIGHT = 65535,
    SHARED_BYTES_PER_BLOCK = 49152,
    SHARED_BYTES_PER_MULTIPROCESSOR = 166912,
    REGISTERS = 65536,
    L2_BYTES = 40 << 20,
    HIGHEST_PRIORITY = -5,
    ALIGNMENT = 512,
    HANDLE_BYTES = 256,
    HEURISTIC_BYTES = 96, /* sizeof(cublasLtMatmulHeuristicResult_t) */
    PINNED_RANGES = 4096,
};

/* Errors */

static __thread cudaError_t last_error;

static cudaError_t fail(cudaError_t error) {
    last_error = error;
    return error;
}

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

/* What kernels.py calls */

static bool has_kernels;
static __thread bool is_launching;

/* Until then there is no card, since all its results would be uninitialised memory. */
void stand_in_enable(void) {
    has_kernels = true;
}

/* A kernel's own copies and fills are skipped, as its launches are: the CPU's kernel must see the inputs intact. */
void stand_in_set_launching(int value) {
    is_launching = value;
}

/* Devices */

static __thread int current_device;

static int capability(void) {
    return atoi(getenv("CUDA_STAND_IN_CAPABILITY"));
}

static size_t total_bytes(void) {
    return (size_t)atol(getenv("CUDA_STAND_IN_MIB")) << 20;
}

static int visible_devices(void) {
    const char *names = getenv("CUDA_VISIBLE_DEVICES");
    if (!has_kernels) return 0;
    if (!names) return atoi(getenv("CUDA_STAND_IN_CARDS"));
    int count = *names != '\0';
    for (; *names; names++) count += *names == ',';
    return count;
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = visible_devices();
    return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int *device) {
    *device = current_device;
    return visible_devices() ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int device) {
    if (device >= visible_devices()) return fail(cudaErrorInvalidDevice);
    current_device = device;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = DRIVER_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties) {
    *properties = (struct cudaDeviceProp){
        .major = capability() / 10,
        .minor = capability() % 10,
        .totalGlobalMem = total_bytes(),
        .multiProcessorCount = MULTIPROCESSORS,
        .warpSize = WARP_SIZE,
        .maxThreadsPerBlock = THREADS_PER_BLOCK,
        .maxThreadsPerMultiProcessor = THREADS_PER_MULTIPROCESSOR,
        .maxBlocksPerMultiProcessor = BLOCKS_PER_MULTIPROCESSOR,
        .maxThreadsDim = {THREADS_PER_BLOCK, THREADS_PER_BLOCK, BLOCK_DEPTH},
        .maxGridSize = {GRID_WIDTH, GRID_HEIGHT, GRID_HEIGHT},
        .sharedMemPerBlock = SHARED_BYTES_PER_BLOCK,
        .sharedMemPerBlockOptin = SHARED_BYTES_PER_MULTIPROCESSOR,
        .sharedMemPerMultiprocessor = SHARED_BYTES_PER_MULTIPROCESSOR,
        .regsPerBlock = REGISTERS,
        .regsPerMultiprocessor = REGISTERS,
        .l2CacheSize = L2_BYTES,
    };
    sprintf(properties->name, "Stand-in sm_%d", capability());
    return cudaSuccess;
}

static int attribute_value(enum cudaDeviceAttr attribute) {
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
        return capability() / 10;
    case cudaDevAttrComputeCapabilityMinor:
        return capability() % 10;
    case cudaDevAttrMultiProcessorCount:
        return MULTIPROCESSORS;
    case cudaDevAttrWarpSize:
        return WARP_SIZE;
    case cudaDevAttrMaxGridDimX:
        return GRID_WIDTH;
    case cudaDevAttrMaxSharedMemoryPerBlock:
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
        return SHARED_BYTES_PER_BLOCK;
    default: /* the others only size launches, for which any positive number does */
        return THREADS_PER_BLOCK;
    }
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute) {
    *value = attribute_value(attribute);
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = THREADS_PER_BLOCK,
        .ptxVersion = capability(),
        .binaryVersion = capability(),
    };
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) {
    *blocks = THREADS_PER_MULTIPROCESSOR / THREADS_PER_BLOCK;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = HIGHEST_PRIORITY;
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can_access) {
    *can_access = false;
    return cudaSuccess;
}

/* Handles, of which torch only needs that they differ */

static cudaError_t new_handle(void **handle) {
    *handle = calloc(1, HANDLE_BYTES);
    return cudaSuccess;
}

#define MAKES_HANDLE(name) \
    cudaError_t name(void **handle) { return new_handle(handle); }

MAKES_HANDLE(cudaStreamCreate)
MAKES_HANDLE(cudaStreamCreateWithFlags)
MAKES_HANDLE(cudaStreamCreateWithPriority)
MAKES_HANDLE(cudaEventCreate)
MAKES_HANDLE(cudaEventCreateWithFlags)
MAKES_HANDLE(cudaGraphInstantiateWithFlags)
MAKES_HANDLE(__cudaGetKernel)
MAKES_HANDLE(cublasCreate_v2)
MAKES_HANDLE(cublasLtCreate)
MAKES_HANDLE(cublasLtMatmulDescCreate)
MAKES_HANDLE(cublasLtMatrixLayoutCreate)
MAKES_HANDLE(cublasLtMatmulPreferenceCreate)

/* Captures, of which there is one at a time */

static cudaStream_t capturing_stream;
static bool capture_is_invalid;
static unsigned long long capture_id;
static __thread enum cudaStreamCaptureMode capture_mode;

static cudaError_t invalidate_capture(cudaError_t error) {
    capture_is_invalid = true;
    return fail(error);
}

static bool capture_forbids_unsafe_calls(void) {
    return capturing_stream && capture_mode != cudaStreamCaptureModeRelaxed;
}

static enum cudaStreamCaptureStatus capture_status(cudaStream_t stream) {
    if (!capturing_stream || stream != capturing_stream) return cudaStreamCaptureStatusNone;
    return capture_is_invalid ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    enum cudaStreamCaptureMode previous = capture_mode;
    capture_mode = *mode;
    *mode = previous;
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream) {
    capturing_stream = stream;
    capture_is_invalid = false;
    capture_id++;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, void **graph) {
    capturing_stream = NULL;
    return capture_is_invalid ? fail(cudaErrorStreamCaptureInvalidated) : new_handle(graph);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = capture_status(stream);
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(
    cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id, void **graph
) {
    *status = capture_status(stream);
    if (id) *id = capture_id;
    if (graph) *graph = capturing_stream;
    return cudaSuccess;
}

/* Torch warns of a graph that has none. */
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    *count = 1;
    return cudaSuccess;
}

/* Memory. A process has one count for all its cards, and does not see what other processes take. */

static size_t used_bytes;
static struct {
    char *start, *end;
} pinned[PINNED_RANGES];
static int pinned_count;

cudaError_t cudaMalloc(void **memory, size_t size) {
    if (capture_forbids_unsafe_calls()) return invalidate_capture(cudaErrorStreamCaptureUnsupported);
    if (used_bytes + size > total_bytes()) return fail(cudaErrorMemoryAllocation);
    if (posix_memalign(memory, ALIGNMENT, size)) return fail(cudaErrorMemoryAllocation);
    used_bytes += malloc_usable_size(*memory);
    return cudaSuccess;
}

cudaError_t cudaFree(void *memory) {
    if (memory && capture_forbids_unsafe_calls()) return invalidate_capture(cudaErrorStreamCaptureUnsupported);
    used_bytes -= malloc_usable_size(memory);
    free(memory);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total) {
    *total = total_bytes();
    *free_bytes = used_bytes < *total ? *total - used_bytes : 0;
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **memory, size_t size) {
    if (posix_memalign(memory, ALIGNMENT, size)) return fail(cudaErrorMemoryAllocation);
    int slot = pinned_count++ % PINNED_RANGES;
    pinned[slot].start = *memory;
    pinned[slot].end = pinned[slot].start + size;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, char *pointer) {
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
    for (int slot = 0; slot < PINNED_RANGES; slot++) {
        if (pinned[slot].start <= pointer && pointer < pinned[slot].end) attributes->type = cudaMemoryTypeHost;
    }
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *target, void *source, size_t size, enum cudaMemcpyKind kind) {
    bool is_skipped = capturing_stream || (is_launching && kind != cudaMemcpyDeviceToHost);
    if (!is_skipped) memmove(target, source, size);
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *target, void *source, size_t size, enum cudaMemcpyKind kind) {
    if (capturing_stream) return invalidate_capture(cudaErrorStreamCaptureUnsupported);
    return cudaMemcpyAsync(target, source, size, kind);
}

cudaError_t cudaMemsetAsync(void *target, int value, size_t size) {
    if (!capturing_stream && !is_launching) memset(target, value, size);
    return cudaSuccess;
}

/* Waiting. All work is done at once, so it only matters where a wait is forbidden. */

typedef struct {
    bool is_captured;
    double milliseconds;
} Event;

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    bool is_forbidden = capture_status(stream) != cudaStreamCaptureStatusNone || capture_forbids_unsafe_calls();
    return is_forbidden ? invalidate_capture(cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) {
    return capturing_stream ? invalidate_capture(cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

cudaError_t cudaEventRecord(Event *event, cudaStream_t stream) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    event->milliseconds = 1e3 * now.tv_sec + 1e-6 * now.tv_nsec;
    event->is_captured = capture_status(stream) != cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(Event *event, cudaStream_t stream) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventElapsedTime(float *milliseconds, Event *start, Event *end) {
    *milliseconds = end->milliseconds - start->milliseconds;
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, Event *event) {
    bool default_stream_joins_capture = capturing_stream && event->is_captured && !stream;
    return default_stream_joins_capture ? invalidate_capture(cudaErrorStreamCaptureImplicit) : cudaSuccess;
}

/* The driver and cuBLAS */

cudaError_t cudaGetDriverEntryPointByVersion(
    const char *name, void **function, unsigned version, unsigned long long flags,
    enum cudaDriverEntryPointQueryResult *result
) {
    *function = NULL;
    if (result) *result = cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = true;
    return cudaSuccess;
}

int cuCtxGetCurrent(void **context) {
    static char the_context;
    *context = &the_context;
    return cudaSuccess;
}

int cublasLtMatmulAlgoGetHeuristic(
    void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference, int wanted, void *results,
    int *found
) {
    memset(results, 0, HEURISTIC_BYTES);
    *found = 1;
    return cudaSuccess;
}
