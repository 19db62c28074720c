/* Stream-ordered allocation. A pool reserves a chunk for each request, and reuses a freed one that is large enough. */
#include "driver.h"
#include <stdlib.h>

typedef struct Chunk {
    struct Chunk *next;
    CUdeviceptr base;
    size_t size, used;
    bool is_pending; /* It has been freed, and the host has not synchronised since. */
} Chunk;

struct CUmemPoolHandle_st {
    struct CUmemPoolHandle_st *next;
    CUdevice device;
    cuuint64_t threshold;
    Chunk *chunks;
};

static CUmemoryPool pools, default_pools[MAX_GPUS], current_pools[MAX_GPUS];

static CUmemoryPool new_pool(CUdevice device) {
    CUmemoryPool pool = malloc(sizeof *pool);
    *pool = (struct CUmemPoolHandle_st){pools, device};
    return pools = pool;
}

static cuuint64_t sum(CUmemoryPool pool, bool only_used) {
    cuuint64_t bytes = 0;
    for (Chunk *chunk = pool->chunks; chunk; chunk = chunk->next)
        bytes += only_used ? chunk->used : chunk->size;
    return bytes;
}

static void trim(CUmemoryPool pool, size_t kept) {
    for (Chunk **link = &pool->chunks, *chunk; (chunk = *link);) {
        if (chunk->used || chunk->is_pending || sum(pool, false) <= kept) {
            link = &chunk->next;
            continue;
        }
        free_range(range_at(mappings, chunk->base));
        *link = chunk->next;
        free(chunk);
    }
}

void shrink_pools(void) {
    LOCK_DRIVER();
    for (CUmemoryPool pool = pools; pool; pool = pool->next) {
        for (Chunk *chunk = pool->chunks; chunk; chunk = chunk->next)
            chunk->is_pending = false;
        trim(pool, pool->threshold);
    }
}

bool free_to_pool(CUdeviceptr address) {
    for (CUmemoryPool pool = pools; pool; pool = pool->next) {
        for (Chunk *chunk = pool->chunks; chunk; chunk = chunk->next) {
            if (chunk->base != address || !chunk->used) continue;
            chunk->used = 0;
            return chunk->is_pending = true;
        }
    }
    return false;
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice device) {
    NEEDS_DEVICE(device);
    LOCK_DRIVER();
    *pool = default_pools[device] = default_pools[device] ?: new_pool(device);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice device) {
    NEEDS_DEVICE(device);
    LOCK_DRIVER();
    return (*pool = current_pools[device]) ? CUDA_SUCCESS : cuDeviceGetDefaultMemPool(pool, device);
}

CUresult cuDeviceSetMemPool(CUdevice device, CUmemoryPool pool) {
    NEEDS_DEVICE(device);
    LOCK_DRIVER();
    current_pools[device] = pool;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties) {
    NEEDS_DEVICE(properties->location.id);
    if (properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE) return CUDA_ERROR_NOT_SUPPORTED;
    LOCK_DRIVER();
    *pool = new_pool(properties->location.id);
    return CUDA_SUCCESS;
}

/* It stays in the list, so that memory that is still in use goes once it is freed. */
CUresult cuMemPoolDestroy(CUmemoryPool pool) {
    NEEDS_INIT();
    LOCK_DRIVER();
    if (pool == default_pools[pool->device]) return CUDA_ERROR_INVALID_VALUE;
    if (pool == current_pools[pool->device]) current_pools[pool->device] = NULL;
    trim(pool, pool->threshold = 0);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t kept) {
    NEEDS_INIT();
    LOCK_DRIVER();
    if (breaks_a_global_capture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    trim(pool, kept);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
    NEEDS_INIT();
    LOCK_DRIVER();
    if (attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) pool->threshold = *(cuuint64_t *)value;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
    NEEDS_INIT();
    LOCK_DRIVER();
    if (breaks_a_global_capture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (attribute < CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) return CUDA_ERROR_NOT_SUPPORTED;
    bool is_threshold = attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    *(cuuint64_t *)value = is_threshold ? pool->threshold : sum(pool, attribute >= CU_MEMPOOL_ATTR_USED_MEM_CURRENT);
    return CUDA_SUCCESS;
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t size, CUmemoryPool pool, CUstream stream) {
    NEEDS_CONTEXT();
    LOCK_DRIVER();
    *address = 0;
    if (!size || is_captured(stream)) return CUDA_SUCCESS; /* A graph has memory only while it runs. */
    Chunk *chunk = pool->chunks;
    while (chunk && (chunk->used || chunk->size < size))
        chunk = chunk->next;
    if (!chunk) {
        CUresult status = allocate_range(address, size, pool->device, NULL);
        if (status) return status;
        chunk = malloc(sizeof *chunk);
        *chunk = (Chunk){pool->chunks, *address, ROUND_UP(size, GRANULE)};
        pool->chunks = chunk;
    }
    chunk->used = size;
    *address = chunk->base;
    return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream stream) {
    CUcontext context;
    CUmemoryPool pool;
    return cuStreamGetCtx(stream, &context) ?: cuDeviceGetMemPool(&pool, context->device)
                                            ?: cuMemAllocFromPoolAsync(address, size, pool, stream);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) { return cuMemFree(address); }

CUresult cuMemAllocAsync_ptsz(CUdeviceptr *address, size_t size, CUstream stream) {
    return cuMemAllocAsync(address, size, stream ?: CU_STREAM_PER_THREAD);
}

CUresult cuMemAllocFromPoolAsync_ptsz(CUdeviceptr *address, size_t size, CUmemoryPool pool, CUstream stream) {
    return cuMemAllocFromPoolAsync(address, size, pool, stream ?: CU_STREAM_PER_THREAD);
}

CUresult cuMemFreeAsync_ptsz(CUdeviceptr address, CUstream stream) { return cuMemFree(address); }
