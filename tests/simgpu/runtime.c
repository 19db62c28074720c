/* libcudart.so.12 and .13: thin wrappers over the driver. It is compiled once for each, as cudaDeviceProp differs.
 * The error codes used here have the same numbers in the driver and the runtime. */
#include "simgpu.h"
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include "tables.h" /* From generate.py: error_name(). */

/* Like NVIDIA's runtime, it does not link to the driver, and asks cuGetProcAddress for each function. */
static void *look_up(const char *name) {
    void *function = NULL, *library = dlopen("libcuda.so.1", RTLD_NOW);
    typeof(&cuGetProcAddress) get_address = library ? dlsym(library, "cuGetProcAddress_v2") : NULL;
    if (!get_address || get_address(name, &function, 12000, 0, NULL) || !function) die("the driver lacks a function");
    return function;
}

#define DRIVER(name)                                                                                                   \
    ({                                                                                                                 \
        static void *_Atomic found;                                                                                    \
        (typeof(&name))(found ?: (found = look_up(#name)));                                                            \
    })

#define ADDRESS(pointer) ((CUdeviceptr)(pointer))
/* The runtime starts the driver, or the driver and a context, when it first needs them. */
#define WITH_DRIVER(call) remember(DRIVER(cuInit)(0) ?: (call))
#define WITH_CONTEXT(call) remember(ensure_context() ?: (call))

static __thread cudaError_t last_error;

/* The generated stubs call this too. */
__attribute__((visibility("hidden"))) cudaError_t remember(int status) {
    if (status) last_error = status;
    return status;
}

static CUcontext primaries[MAX_GPUS], was_reset[MAX_GPUS];

static CUresult use_primary_context(int device) {
    if (device < 0 || device >= MAX_GPUS) return CUDA_ERROR_INVALID_DEVICE;
    CUresult status = primaries[device] ? CUDA_SUCCESS : DRIVER(cuDevicePrimaryCtxRetain)(&primaries[device], device);
    return status ?: DRIVER(cuCtxSetCurrent)(primaries[device]);
}

static CUresult ensure_context(void) {
    CUcontext current = NULL;
    CUresult status = DRIVER(cuInit)(0) ?: DRIVER(cuCtxGetCurrent)(&current);
    if (status || !current) return status ?: use_primary_context(0);
    for (int device = 0; device < MAX_GPUS; device++)
        if (current == was_reset[device]) return use_primary_context(device);
    return CUDA_SUCCESS;
}

/* The context stays current, and comes back at its next use. Unlike a real one, it survives others' references. */
static CUresult reset_device(void) {
    CUdevice device = 0;
    if (DRIVER(cuCtxGetDevice)(&device) || !primaries[device]) return CUDA_SUCCESS;
    was_reset[device] = primaries[device];
    primaries[device] = NULL;
    return DRIVER(cuDevicePrimaryCtxRelease)(device);
}

/* Errors and versions */

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

cudaError_t cudaPeekAtLastError(void) { return last_error; }
const char *cudaGetErrorName(cudaError_t error) { return error_name(error) ?: "unrecognized error code"; }

const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : cudaGetErrorName(error);
}

cudaError_t cudaDriverGetVersion(int *version) { return (cudaError_t)DRIVER(cuDriverGetVersion)(version); }

cudaError_t cudaRuntimeGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *status) {
    return WITH_DRIVER(DRIVER(cuGetProcAddress)(name, function, version, flags, (void *)status));
}

/* Devices */

static int attribute(int device, CUdevice_attribute which) {
    int value = 0;
    DRIVER(cuDeviceGetAttribute)(&value, which, device);
    return value;
}

static CUresult describe(struct cudaDeviceProp *properties, int device) {
#define ATTRIBUTE(name) attribute(device, CU_DEVICE_ATTRIBUTE_##name)
    *properties = (struct cudaDeviceProp){
        .major = ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR),
        .minor = ATTRIBUTE(COMPUTE_CAPABILITY_MINOR),
        .multiProcessorCount = ATTRIBUTE(MULTIPROCESSOR_COUNT),
        .warpSize = ATTRIBUTE(WARP_SIZE),
        .maxThreadsPerBlock = ATTRIBUTE(MAX_THREADS_PER_BLOCK),
        .maxThreadsPerMultiProcessor = ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR),
        .maxThreadsDim = {ATTRIBUTE(MAX_BLOCK_DIM_X), ATTRIBUTE(MAX_BLOCK_DIM_Y), ATTRIBUTE(MAX_BLOCK_DIM_Z)},
        .maxGridSize = {ATTRIBUTE(MAX_GRID_DIM_X), ATTRIBUTE(MAX_GRID_DIM_Y), ATTRIBUTE(MAX_GRID_DIM_Z)},
        .sharedMemPerBlock = ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK),
        .regsPerBlock = ATTRIBUTE(MAX_REGISTERS_PER_BLOCK),
        .l2CacheSize = ATTRIBUTE(L2_CACHE_SIZE),
        .pciBusID = ATTRIBUTE(PCI_BUS_ID),
        .unifiedAddressing = ATTRIBUTE(UNIFIED_ADDRESSING),
        .memoryBusWidth = ATTRIBUTE(GLOBAL_MEMORY_BUS_WIDTH),
    };
    DRIVER(cuDeviceGetName)(properties->name, sizeof properties->name, device);
    DRIVER(cuDeviceGetUuid)(&properties->uuid, device);
    return DRIVER(cuDeviceTotalMem)(&properties->totalGlobalMem, device);
}

cudaError_t cudaGetDevice(int *device) {
    *device = 0;
    DRIVER(cuCtxGetDevice)(device); /* It fails, and leaves the default, while no context is current. */
    return WITH_DRIVER(CUDA_SUCCESS);
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = 0;
    return WITH_DRIVER(DRIVER(cuDeviceGetCount)(count));
}

cudaError_t cudaSetDevice(int device) { return WITH_DRIVER(use_primary_context(device)); }
cudaError_t cudaDeviceReset(void) { return WITH_DRIVER(reset_device()); }
cudaError_t cudaDeviceSynchronize(void) { return WITH_CONTEXT(DRIVER(cuCtxSynchronize)()); }

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    return WITH_DRIVER(describe(properties, device));
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) {
    return WITH_DRIVER(DRIVER(cuDeviceGetAttribute)(value, (int)which, device));
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int room, int device) {
    return WITH_DRIVER(DRIVER(cuDeviceGetPCIBusId)(text, room, device));
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    return WITH_DRIVER(DRIVER(cuDeviceCanAccessPeer)(can, device, peer));
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    return WITH_CONTEXT(DRIVER(cuCtxGetStreamPriorityRange)(least, greatest));
}

/* Memory */

cudaError_t cudaMalloc(void **pointer, size_t size) {
    *pointer = NULL;
    return WITH_CONTEXT(size ? DRIVER(cuMemAlloc)((CUdeviceptr *)pointer, size) : CUDA_SUCCESS);
}

cudaError_t cudaMallocManaged(void **pointer, size_t size, unsigned flags) {
    return WITH_CONTEXT(DRIVER(cuMemAllocManaged)((CUdeviceptr *)pointer, size, flags));
}

cudaError_t cudaMallocAsync(void **pointer, size_t size, cudaStream_t stream) {
    return WITH_CONTEXT(DRIVER(cuMemAllocAsync)((CUdeviceptr *)pointer, size, stream));
}

cudaError_t cudaFreeAsync(void *pointer, cudaStream_t stream) {
    return WITH_CONTEXT(DRIVER(cuMemFreeAsync)(ADDRESS(pointer), stream));
}

cudaError_t cudaFree(void *pointer) { return WITH_CONTEXT(DRIVER(cuMemFree)(ADDRESS(pointer))); }
cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total) {
    return WITH_CONTEXT(DRIVER(cuMemGetInfo)(free_bytes, total));
}
cudaError_t cudaFreeHost(void *pointer) { return WITH_CONTEXT(DRIVER(cuMemFreeHost)(pointer)); }

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
    return WITH_CONTEXT(DRIVER(cuMemHostAlloc)(pointer, size, flags));
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *pointer) {
    *found = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered, .device = cudaInvalidDeviceId};
    DRIVER(cuPointerGetAttribute)(&found->type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, ADDRESS(pointer));
    DRIVER(cuPointerGetAttribute)(&found->device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, ADDRESS(pointer));
    if (found->type != cudaMemoryTypeUnregistered) found->devicePointer = (void *)pointer;
    if (found->type != cudaMemoryTypeDevice) found->hostPointer = (void *)pointer;
    return WITH_DRIVER(CUDA_SUCCESS);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    return WITH_CONTEXT(DRIVER(cuMemcpy)(ADDRESS(to), ADDRESS(from), size));
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    return WITH_CONTEXT(DRIVER(cuMemcpyAsync)(ADDRESS(to), ADDRESS(from), size, stream));
}

cudaError_t cudaMemset(void *to, int value, size_t size) {
    return WITH_CONTEXT(DRIVER(cuMemsetD8)(ADDRESS(to), value, size));
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
    return WITH_CONTEXT(DRIVER(cuMemsetD8Async)(ADDRESS(to), value, size, stream));
}

/* Streams and events */

cudaError_t cudaStreamCreate(cudaStream_t *stream) { return WITH_CONTEXT(DRIVER(cuStreamCreate)(stream, 0)); }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return WITH_DRIVER(DRIVER(cuStreamDestroy)(stream)); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return WITH_CONTEXT(DRIVER(cuStreamSynchronize)(stream)); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return WITH_CONTEXT(DRIVER(cuStreamQuery)(stream)); }
cudaError_t cudaEventCreate(cudaEvent_t *event) { return WITH_CONTEXT(DRIVER(cuEventCreate)(event, 0)); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return WITH_DRIVER(DRIVER(cuEventDestroy)(event)); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return WITH_DRIVER(DRIVER(cuEventQuery)(event)); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return WITH_DRIVER(DRIVER(cuEventSynchronize)(event)); }

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    return WITH_DRIVER(DRIVER(cuThreadExchangeStreamCaptureMode)((void *)mode));
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    return WITH_CONTEXT(DRIVER(cuStreamCreate)(stream, flags));
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    return WITH_CONTEXT(DRIVER(cuStreamCreateWithPriority)(stream, flags, priority));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    return WITH_CONTEXT(DRIVER(cuStreamWaitEvent)(stream, event, flags));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    return WITH_DRIVER(DRIVER(cuStreamIsCapturing)(stream, (void *)status));
}

#if CUDART_VERSION >= 13000
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *count) {
    return cudaStreamIsCapturing(stream, status);
}
#endif

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *argument) {
    return WITH_CONTEXT(DRIVER(cuLaunchHostFunc)(stream, function, argument));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    return WITH_CONTEXT(DRIVER(cuEventCreate)(event, flags));
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return WITH_CONTEXT(DRIVER(cuEventRecord)(event, stream));
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}

/* What code from nvcc calls, as crt/host_runtime.h and crt/device_functions.h declare it. Kernels are
 * registered in vain: the launch that follows is a stub. */

void **__cudaRegisterFatBinary(void *image) {
    static void *handle;
    return &handle;
}

void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}
char __cudaInitModule() { return 0; }
unsigned __cudaPushCallConfiguration() { return 0; }
cudaError_t __cudaPopCallConfiguration() { return cudaSuccess; }
