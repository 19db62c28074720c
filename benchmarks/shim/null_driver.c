/* A driver with one GPU that does nothing, and takes no lock. Its addresses are from malloc, and so are soon reused. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define CONTEXT ((void *)16)
#define POOL ((void *)32)
#define GIVE(pointer, value) (*(pointer) = (value), 0)

int cuInit(unsigned flags) { return 0; }
int cuLaunchKernel(void) { return 0; }
int cuDeviceGetCount(int *count) { return GIVE(count, 1); }
int cuDeviceGetUuid_v2(char *uuid, int device) { return memset(uuid, 0, 16), 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return GIVE(context, CONTEXT); }
int cuCtxSetCurrent(void *context) { return 0; }
int cuCtxGetCurrent(void **context) { return GIVE(context, CONTEXT); }
int cuCtxGetDevice(int *device) { return GIVE(device, 0); }
int cuCtxPushCurrent_v2(void *context) { return 0; }
int cuCtxPopCurrent_v2(void **context) { return GIVE(context, CONTEXT); }
int cuMemGetInfo_v2(size_t *free_bytes, size_t *total) { return GIVE(free_bytes, *total = (size_t)1 << 40); }

int cuMemAlloc_v2(void **address, size_t bytes) { return GIVE(address, malloc(1)); }
int cuMemFree_v2(void *address) { return free(address), 0; }

int cuMemCreate(void **handle, size_t bytes, const void *properties, uint64_t flags) { return GIVE(handle, malloc(1)); }
int cuMemRelease(void *handle) { return free(handle), 0; }
int cuMemMap(uint64_t address, size_t bytes, size_t offset, void *handle, uint64_t flags) { return 0; }
int cuMemUnmap(uint64_t address, size_t bytes) { return 0; }

int cuStreamIsCapturing(void *stream, int *status) { return GIVE(status, 0); }
int cuStreamGetCtx(void *stream, void **context) { return GIVE(context, CONTEXT); }
int cuThreadExchangeStreamCaptureMode(int *mode) { return 0; }
int cuDeviceGetMemPool(void **pool, int device) { return GIVE(pool, POOL); }
int cuDeviceGetDefaultMemPool(void **pool, int device) { return GIVE(pool, POOL); }
int cuMemPoolGetAttribute(void *pool, int attribute, uint64_t *value) { return GIVE(value, 0); }
int cuMemPoolTrimTo(void *pool, size_t bytes) { return 0; }
int cuMemAllocAsync(void **address, size_t bytes, void *stream) { return GIVE(address, malloc(1)); }
int cuMemAllocFromPoolAsync(void **address, size_t bytes, void *pool, void *stream) { return GIVE(address, malloc(1)); }
int cuMemFreeAsync(void *address, void *stream) { return free(address), 0; }
