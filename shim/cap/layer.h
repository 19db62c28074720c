/* The shim's cap layer: a library named libcuda.so.1 that counts GPU memory, and refuses what is past a cap.
 *
 *     program --> the hooks, which are all that the layer exports --> NVIDIA's driver
 *             --> any other function, such as a kernel launch ------>
 *
 * The loader finds the other functions in the driver, since the layer depends on it under a private name.
 * The caps are in shared memory, where coexist/shim/counters.py sets them.
 * No call that may wait for a kernel is made under the mutex.
 */
#pragma once

#define HOOKS(X)                                                                                                       \
    X(cuGetProcAddress, , 11030)                                                                                       \
    X(cuGetProcAddress, _v2, 12000)                                                                                    \
    X(cuMemGetInfo, _v2, 3020)                                                                                         \
    X(cuDeviceTotalMem, _v2, 3020)                                                                                     \
    X(cuMemAlloc, _v2, 3020)                                                                                           \
    X(cuMemAllocManaged, , 6000)                                                                                       \
    X(cuMemAllocPitch, _v2, 3020)                                                                                      \
    X(cuMemFree, _v2, 3020)                                                                                            \
    X(cuArrayCreate, _v2, 3020)                                                                                        \
    X(cuArray3DCreate, _v2, 3020)                                                                                      \
    X(cuMipmappedArrayCreate, , 5000)                                                                                  \
    X(cuArrayDestroy, , 2000)                                                                                          \
    X(cuMipmappedArrayDestroy, , 5000)                                                                                 \
    X(cuCtxDestroy, _v2, 4000)                                                                                         \
    X(cuCtxDestroy, , 2000)                                                                                            \
    X(cuDevicePrimaryCtxRelease, _v2, 11000)                                                                           \
    X(cuDevicePrimaryCtxRelease, , 7000)                                                                               \
    X(cuDevicePrimaryCtxReset, _v2, 11000)                                                                             \
    X(cuDevicePrimaryCtxReset, , 7000)                                                                                 \
    X(cuMemCreate, , 10020)                                                                                            \
    X(cuMemRetainAllocationHandle, , 11000)                                                                            \
    X(cuMemRelease, , 10020)                                                                                           \
    X(cuMemMap, , 10020)                                                                                               \
    X(cuMemUnmap, , 10020)                                                                                             \
    X(cuMemAllocAsync, , 11020)                                                                                        \
    X(cuMemAllocAsync, _ptsz, 11020)                                                                                   \
    X(cuMemAllocFromPoolAsync, , 11020)                                                                                \
    X(cuMemAllocFromPoolAsync, _ptsz, 11020)                                                                           \
    X(cuMemFreeAsync, , 11020)                                                                                         \
    X(cuMemFreeAsync, _ptsz, 11020)                                                                                    \
    X(cuMemPoolCreate, , 11020)                                                                                        \
    X(cuMemPoolDestroy, , 11020)                                                                                       \
    X(cuMemPoolTrimTo, , 11020)

#define CALLS(X)                                                                                                       \
    X(cuDeviceGetCount, , 2000)                                                                                        \
    X(cuDeviceGetUuid, _v2, 11040)                                                                                     \
    X(cuDeviceGetMemPool, , 11020)                                                                                     \
    X(cuDeviceGetDefaultMemPool, , 11020)                                                                              \
    X(cuDevicePrimaryCtxGetState, , 7000)                                                                              \
    X(cuDevicePrimaryCtxRetain, , 7000)                                                                                \
    X(cuCtxGetCurrent, , 4000)                                                                                         \
    X(cuCtxGetDevice, , 2000)                                                                                          \
    X(cuCtxPushCurrent, _v2, 4000)                                                                                     \
    X(cuCtxPopCurrent, _v2, 4000)                                                                                      \
    X(cuStreamGetCtx, , 9020)                                                                                          \
    X(cuStreamIsCapturing, , 10000)                                                                                    \
    X(cuThreadExchangeStreamCaptureMode, , 10010)                                                                      \
    X(cuMemPoolGetAttribute, , 11020)

#include "../driver.h"

/* Stands for memory that is not counted. */
enum { NO_DEVICE = -1 };

/* counters.c. `charge` and `apply_caps` take the mutex. */
CUresult charge(CUdevice device, uint64_t bytes, uint64_t requested);
void credit(CUdevice device, uint64_t bytes);
void charge_anyway(CUdevice device, uint64_t bytes);
void record_peak(CUdevice device);
void apply_caps(CUdevice device, size_t *free_bytes, size_t *total);

/* blocks.c */
struct block *take_block(uint64_t key);
CUresult finish_free(struct block *block, CUresult status);

/* pools.c */
void update_pools(void);
void trim_pools(CUdevice device);
