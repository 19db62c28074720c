/* The hooks for stream-ordered allocation. A pool is charged what it has reserved, which it keeps after a free.
 *
 * Nothing here synchronises. What is allocated during a capture belongs to the graph, and is not counted.
 */
#include "layer.h"
#include <stdlib.h>

static struct pool {
    CUmemoryPool handle;
    CUdevice device;
    uint64_t charged;
    struct pool *next;
} *pools;

/* Until the end of the block, this thread's calls do not invalidate a graph that another thread is capturing. */
static void exchange_capture_mode(int *mode) { driver.cuThreadExchangeStreamCaptureMode(mode); }
#define RELAX_CAPTURE_MODE()                                                                                           \
    __attribute__((cleanup(exchange_capture_mode))) int mode = CU_STREAM_CAPTURE_MODE_RELAXED;                         \
    exchange_capture_mode(&mode)

/* The next four need the mutex. */

static uint64_t attribute(const struct pool *pool, int which) {
    RELAX_CAPTURE_MODE();
    uint64_t bytes = 0;
    driver.cuMemPoolGetAttribute(pool->handle, which, &bytes);
    return bytes;
}

/* `prepaid` has been charged for the pool's growth. */
static void update_charge(struct pool *pool, uint64_t prepaid) {
    uint64_t reserved = attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), paid = pool->charged + prepaid;
    if (reserved > paid) charge_anyway(pool->device, reserved - paid);
    if (reserved < paid) credit(pool->device, paid - reserved);
    pool->charged = reserved;
}

static struct pool *add_pool(CUmemoryPool handle, CUdevice device) {
    struct pool *pool = malloc(sizeof *pool);
    if (!pool) return NULL;
    *pool = (struct pool){handle, device, 0, pools};
    return pools = pool;
}

/* One that the program did not create is a device's default pool, or else is not counted. */
static struct pool *find_pool(CUmemoryPool handle) {
    for (struct pool *pool = pools; pool; pool = pool->next) {
        if (pool->handle == handle) return pool;
    }
    int count = 0;
    driver.cuDeviceGetCount(&count);
    for (CUdevice device = 0; device < count; device++) {
        CUmemoryPool own;
        if (!driver.cuDeviceGetDefaultMemPool(&own, device) && own == handle) return add_pool(handle, device);
    }
    return NULL;
}

/* A pool may shrink at any synchronisation, which has no hook. */
void update_pools(void) {
    LOCK();
    for (struct pool *pool = pools; pool; pool = pool->next) update_charge(pool, 0);
}

/* The driver does the same before it reports that memory has run out. */
void trim_pools(CUdevice device) {
    LOCK();
    for (struct pool *pool = pools; pool; pool = pool->next) {
        if (pool->device != device) continue;
        RELAX_CAPTURE_MODE();
        driver.cuMemPoolTrimTo(pool->handle, 0);
        update_charge(pool, 0);
    }
}

CUresult cuMemPoolCreate(CUmemoryPool *handle, const CUmemProperties *properties) {
    CUresult status = driver.cuMemPoolCreate(handle, properties);
    if (status != CUDA_SUCCESS) return status;
    LOCK();
    add_pool(*handle, properties->location_type == CU_MEM_LOCATION_TYPE_DEVICE ? properties->location_id : NO_DEVICE);
    return status;
}

CUresult cuMemPoolDestroy(CUmemoryPool handle) {
    LOCK(); /* The call does not wait, and no other thread may ask about the pool once it has gone. */
    CUresult status = driver.cuMemPoolDestroy(handle);
    struct pool **link = &pools;
    while (*link && (*link)->handle != handle) link = &(*link)->next;
    struct pool *pool = *link;
    if (status != CUDA_SUCCESS || !pool) return status;
    *link = pool->next;
    credit(pool->device, pool->charged);
    free(pool);
    return status;
}

CUresult cuMemPoolTrimTo(CUmemoryPool handle, size_t bytes) {
    CUresult status = driver.cuMemPoolTrimTo(handle, bytes);
    update_pools();
    return status;
}

/* Allocating */

static bool may_be_capturing(CUstream stream) {
    int status;
    return driver.cuStreamIsCapturing(stream, &status) || status;
}

/* Returns the pool, and by how much it must at least grow. */
static struct pool *plan_growth(CUmemoryPool handle, uint64_t bytes, uint64_t *growth) {
    LOCK();
    struct pool *pool = find_pool(handle);
    if (!pool) return NULL;
    uint64_t spare = pool->charged - min(pool->charged, attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT));
    *growth = bytes - min(bytes, spare);
    return pool;
}

/* Returns whether the pool has grown by more than was charged for. */
static bool settle_growth(struct pool *pool, uint64_t prepaid) {
    LOCK();
    uint64_t expected = pool->charged + prepaid;
    update_charge(pool, prepaid);
    return pool->charged > expected;
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t bytes, CUmemoryPool handle, CUstream stream) {
    uint64_t growth = 0;
    struct pool *pool = may_be_capturing(stream) ? NULL : plan_growth(handle, bytes, &growth);
    if (!pool) return driver.cuMemAllocFromPoolAsync(address, bytes, handle, stream);

    if (charge(pool->device, growth, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult status = driver.cuMemAllocFromPoolAsync(address, bytes, handle, stream);
    bool has_overrun = settle_growth(pool, growth);
    if (status != CUDA_SUCCESS) return status;
    /* Its spare memory was in pieces, or it grows in steps. The excess goes back once the stream reaches this free. */
    if (has_overrun && charge(pool->device, 0, bytes)) {
        driver.cuMemFreeAsync(*address, stream);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    record_peak(pool->device);
    return status;
}

static CUresult get_current_pool(CUmemoryPool *handle, CUstream stream) {
    CUcontext context;
    CUresult status = driver.cuStreamGetCtx(stream, &context) ?: driver.cuCtxPushCurrent_v2(context);
    if (status != CUDA_SUCCESS) return status;
    CUdevice device;
    status = driver.cuCtxGetDevice(&device);
    driver.cuCtxPopCurrent_v2(&context);
    return status ?: driver.cuDeviceGetMemPool(handle, device);
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t bytes, CUstream stream) {
    CUmemoryPool handle;
    if (may_be_capturing(stream) || get_current_pool(&handle, stream)) {
        return driver.cuMemAllocAsync(address, bytes, stream);
    }
    return cuMemAllocFromPoolAsync(address, bytes, handle, stream);
}

/* It frees memory from cuMemAlloc too. */
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
    struct block *block = take_block(address);
    return finish_free(block, driver.cuMemFreeAsync(address, stream));
}

/* These differ only in what the null stream means. */

CUresult cuMemAllocAsync_ptsz(CUdeviceptr *address, size_t bytes, CUstream stream) {
    return cuMemAllocAsync(address, bytes, stream ?: CU_STREAM_PER_THREAD);
}

CUresult cuMemAllocFromPoolAsync_ptsz(CUdeviceptr *address, size_t bytes, CUmemoryPool handle, CUstream stream) {
    return cuMemAllocFromPoolAsync(address, bytes, handle, stream ?: CU_STREAM_PER_THREAD);
}

CUresult cuMemFreeAsync_ptsz(CUdeviceptr address, CUstream stream) {
    return cuMemFreeAsync(address, stream ?: CU_STREAM_PER_THREAD);
}
