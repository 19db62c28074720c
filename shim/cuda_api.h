/* The part of CUDA's driver interface that the shim uses, so that it builds with no toolkit. */
#pragma once
#include <stddef.h>

typedef int CUresult, CUdevice;
typedef unsigned long long CUdeviceptr, CUmemHandle, CUflags;
typedef void *CUcontext, *CUstream, *CUmemoryPool, *CUarray;

enum { CUDA_SUCCESS = 0, CUDA_ERROR_INVALID_VALUE = 1, CUDA_ERROR_OUT_OF_MEMORY = 2 };
enum { CUDA_ERROR_NOT_READY = 600, CUDA_ERROR_NOT_SUPPORTED = 801 };
enum { CUDA_ERROR_STREAM_CAPTURE_INVALIDATED = 901, CUDA_ERROR_STREAM_CAPTURE_UNJOINED = 904 };
enum { CU_MEM_LOCATION_TYPE_DEVICE = 1, CU_MEM_ALLOCATION_TYPE_PINNED = 1, CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3 };
enum { CU_MEMHOSTALLOC_PORTABLE = 1 };
enum { CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT = 5, CU_MEMPOOL_ATTR_USED_MEM_CURRENT = 7 };
enum { CU_STREAM_CAPTURE_MODE_RELAXED = 2, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM = 2 };
enum { CU_AD_FORMAT_UNSIGNED_INT16 = 0x02, CU_AD_FORMAT_SIGNED_INT16 = 0x09, CU_AD_FORMAT_HALF = 0x10 };
enum { CU_AD_FORMAT_UNSIGNED_INT32 = 0x03, CU_AD_FORMAT_SIGNED_INT32 = 0x0a, CU_AD_FORMAT_FLOAT = 0x20 };
enum { CUDA_ARRAY3D_SPARSE = 0x40, CUDA_ARRAY3D_DEFERRED_MAPPING = 0x80 };
#define CU_STREAM_PER_THREAD ((CUstream)2)

/* CUmemAllocationProp. CUmemPoolProps starts with the same four fields. */
typedef struct {
    int type, handle_types, location_type, location_id;
    unsigned long long others[2];
} CUmemProperties;

typedef struct {
    int location_type, location_id, flags;
} CUmemAccess;

typedef struct {
    unsigned long long before[8], handle, after[3];
} CUarrayMapInfo;

typedef struct {
    size_t width, height;
    unsigned format, channels;
} CUarrayShape;

typedef struct {
    size_t width, height, depth;
    unsigned format, channels, flags;
} CUarray3DShape;

#pragma GCC visibility push(default)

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
CUresult cuCtxSetCurrent(CUcontext context);
CUresult cuCtxSynchronize(void);
CUresult cuStreamSynchronize(CUstream stream);
CUresult cuDeviceCanAccessPeer(int *can_access, CUdevice device, CUdevice peer);
CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream);
CUresult cuMemHostAlloc(void **buffer, size_t bytes, unsigned flags);
CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t alignment, CUdeviceptr hint, CUflags flags);
CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes);
CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccess *rules, size_t count);
CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemProperties *properties, int option);
CUresult cuMemGetAllocationPropertiesFromHandle(CUmemProperties *properties, CUmemHandle handle);
CUresult cuMemExportToShareableHandle(void *exported, CUmemHandle handle, int type, CUflags flags);
CUresult cuMemGetHandleForAddressRange(void *exported, CUdeviceptr address, size_t bytes, int type, CUflags flags);
CUresult cuMemMapArrayAsync(CUarrayMapInfo *list, unsigned count, CUstream stream);
CUresult cuMemMapArrayAsync_ptsz(CUarrayMapInfo *list, unsigned count, CUstream stream);
CUresult cuMulticastBindMem(CUmemHandle group, size_t place, CUmemHandle handle, size_t offset, size_t bytes,
                            CUflags flags);
CUresult cuMulticastBindAddr(CUmemHandle group, size_t place, CUdeviceptr address, size_t bytes, CUflags flags);

#pragma GCC visibility pop
