/* The part of CUDA's driver interface that the shim uses, so that it builds with no toolkit. */
#pragma once
#include <stddef.h>

typedef int CUresult, CUdevice;
typedef unsigned long long CUdeviceptr, CUmemHandle, CUflags;
typedef void *CUcontext, *CUstream, *CUmemoryPool, *CUarray;

enum { CUDA_SUCCESS = 0, CUDA_ERROR_OUT_OF_MEMORY = 2, CUDA_ERROR_NOT_SUPPORTED = 801 };
enum { CU_MEM_LOCATION_TYPE_DEVICE = 1 };
enum { CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT = 5, CU_MEMPOOL_ATTR_USED_MEM_CURRENT = 7 };
enum { CU_STREAM_CAPTURE_MODE_RELAXED = 2, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM = 2 };
enum { CU_AD_FORMAT_UNSIGNED_INT16 = 0x02, CU_AD_FORMAT_SIGNED_INT16 = 0x09, CU_AD_FORMAT_HALF = 0x10 };
enum { CU_AD_FORMAT_UNSIGNED_INT32 = 0x03, CU_AD_FORMAT_SIGNED_INT32 = 0x0a, CU_AD_FORMAT_FLOAT = 0x20 };
enum { CUDA_ARRAY3D_SPARSE = 0x40, CUDA_ARRAY3D_DEFERRED_MAPPING = 0x80 };
#define CU_STREAM_PER_THREAD ((CUstream)2)

/* The first fields of both CUmemAllocationProp and CUmemPoolProps. */
typedef struct {
    int type, handle_types, location_type, location_id;
} CUmemProperties;

typedef struct {
    size_t width, height;
    unsigned format, channels;
} CUarrayShape;

typedef struct {
    size_t width, height, depth;
    unsigned format, channels, flags;
} CUarray3DShape;

#pragma GCC visibility push(default)

/* The shim defines these in the driver's place. */
CUresult cuGetProcAddress(const char *name, void **function, int version, CUflags flags);
CUresult cuGetProcAddress_v2(const char *name, void **function, int version, CUflags flags, int *found);
CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total);
CUresult cuDeviceTotalMem_v2(size_t *total, CUdevice device);
CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes);
CUresult cuMemAllocManaged(CUdeviceptr *address, size_t bytes, unsigned flags);
CUresult cuMemAllocPitch_v2(CUdeviceptr *address, size_t *pitch, size_t width, size_t height, unsigned element_bytes);
CUresult cuMemFree_v2(CUdeviceptr address);
CUresult cuArrayCreate_v2(CUarray *array, const CUarrayShape *shape);
CUresult cuArray3DCreate_v2(CUarray *array, const CUarray3DShape *shape);
CUresult cuMipmappedArrayCreate(CUarray *array, const CUarray3DShape *shape, unsigned levels);
CUresult cuArrayDestroy(CUarray array);
CUresult cuMipmappedArrayDestroy(CUarray array);
CUresult cuCtxDestroy(CUcontext context);
CUresult cuCtxDestroy_v2(CUcontext context);
CUresult cuDevicePrimaryCtxRelease(CUdevice device);
CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device);
CUresult cuDevicePrimaryCtxReset(CUdevice device);
CUresult cuDevicePrimaryCtxReset_v2(CUdevice device);
CUresult cuMemCreate(CUmemHandle *handle, size_t bytes, const CUmemProperties *properties, CUflags flags);
CUresult cuMemRetainAllocationHandle(CUmemHandle *handle, void *address);
CUresult cuMemRelease(CUmemHandle handle);
CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset, CUmemHandle handle, CUflags flags);
CUresult cuMemUnmap(CUdeviceptr address, size_t bytes);
CUresult cuMemAllocAsync(CUdeviceptr *address, size_t bytes, CUstream stream);
CUresult cuMemAllocAsync_ptsz(CUdeviceptr *address, size_t bytes, CUstream stream);
CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t bytes, CUmemoryPool pool, CUstream stream);
CUresult cuMemAllocFromPoolAsync_ptsz(CUdeviceptr *address, size_t bytes, CUmemoryPool pool, CUstream stream);
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream);
CUresult cuMemFreeAsync_ptsz(CUdeviceptr address, CUstream stream);
CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemProperties *properties);
CUresult cuMemPoolDestroy(CUmemoryPool pool);
CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t bytes);

/* It only calls these. */
CUresult cuDeviceGetCount(int *count);
CUresult cuDeviceGetUuid_v2(unsigned char uuid[16], CUdevice device);
CUresult cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice device);
CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice device);
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active);
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device);
CUresult cuCtxGetCurrent(CUcontext *context);
CUresult cuCtxGetDevice(CUdevice *device);
CUresult cuCtxPushCurrent_v2(CUcontext context);
CUresult cuCtxPopCurrent_v2(CUcontext *context);
CUresult cuStreamGetCtx(CUstream stream, CUcontext *context);
CUresult cuStreamIsCapturing(CUstream stream, int *status);
CUresult cuThreadExchangeStreamCaptureMode(int *mode);
CUresult cuMemPoolGetAttribute(CUmemoryPool pool, int attribute, void *value);

#pragma GCC visibility pop

/* Each hook: its name for cuGetProcAddress, the suffix of its symbol, and the version of CUDA that introduced it. */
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

/* The other functions, in the same form. */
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
