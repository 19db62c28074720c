/* The hooks for memory that belongs to a context: plain allocations and arrays. Also those that report free memory. */
#include "layer.h"
#include <search.h>
#include <stdlib.h>
#include <string.h>

enum { ALIGNMENT = 512 };

struct block {
    uint64_t key; /* Its address, or an array's handle. */
    uint64_t bytes;
    CUdevice device;
    CUcontext context;
    struct block *next; /* Only while its context is being destroyed. */
};

static void *blocks; /* A search tree. */

static int compare(const void *first, const void *second) {
    const struct block *a = first, *b = second;
    return (a->key > b->key) - (a->key < b->key);
}

/* The driver packs small blocks together, and gives a larger one whole granules. */
static uint64_t footprint(uint64_t bytes) { return ROUND_UP(bytes, bytes > GRANULE / 2 ? GRANULE : ALIGNMENT); }

static void drop(struct block *block) {
    credit(block->device, block->bytes);
    free(block);
}

static void put_block(struct block *block) {
    LOCK();
    struct block **node = tsearch(block, &blocks, compare);
    if (!node || *node == block) return;
    drop(*node); /* The driver has reused its address, so it was freed by a way that has no hook. */
    *node = block;
}

/* Allocating */

/* With no current context nothing is charged, and the driver is left to give its own error. */
static CUresult begin_allocation(struct block *block, uint64_t bytes) {
    *block = (struct block){.bytes = footprint(bytes)};
    if (driver.cuCtxGetCurrent(&block->context) || driver.cuCtxGetDevice(&block->device)) block->device = NO_DEVICE;
    return charge(block->device, block->bytes, bytes);
}

static CUresult finish_allocation(const struct block *block, const void *key, CUresult status) {
    if (status != CUDA_SUCCESS) {
        credit(block->device, block->bytes);
        return status;
    }
    record_peak(block->device);
    struct block *kept = malloc(sizeof *kept);
    if (!kept) return status; /* It stays charged. */
    *kept = *block;
    memcpy(&kept->key, key, sizeof kept->key);
    put_block(kept);
    return status;
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes) {
    struct block block;
    return begin_allocation(&block, bytes) ?: finish_allocation(&block, address, driver.cuMemAlloc_v2(address, bytes));
}

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t bytes, unsigned flags) {
    struct block block;
    return begin_allocation(&block, bytes)
               ?: finish_allocation(&block, address, driver.cuMemAllocManaged(address, bytes, flags));
}

CUresult cuMemAllocPitch_v2(CUdeviceptr *address, size_t *pitch, size_t width, size_t height, unsigned element_bytes) {
    struct block block;
    if (begin_allocation(&block, ROUND_UP(width, ALIGNMENT) * height)) return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult status = driver.cuMemAllocPitch_v2(address, pitch, width, height, element_bytes);
    if (status == CUDA_SUCCESS && footprint(*pitch * height) > block.bytes) {
        charge_anyway(block.device, footprint(*pitch * height) - block.bytes);
        block.bytes = footprint(*pitch * height);
    }
    return finish_allocation(&block, address, status);
}

/* A packed or compressed format counts as one byte. */
static unsigned channel_bytes(unsigned format) {
    switch (format) {
    case CU_AD_FORMAT_UNSIGNED_INT16:
    case CU_AD_FORMAT_SIGNED_INT16:
    case CU_AD_FORMAT_HALF:
        return 2;
    case CU_AD_FORMAT_UNSIGNED_INT32:
    case CU_AD_FORMAT_SIGNED_INT32:
    case CU_AD_FORMAT_FLOAT:
        return 4;
    default:
        return 1;
    }
}

/* An estimate, since the driver does not say how it lays an array out. */
static uint64_t array_bytes(const CUarray3DShape *shape) {
    if (!shape || shape->flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING)) return 0;
    return shape->width * (shape->height ?: 1) * (shape->depth ?: 1) * shape->channels * channel_bytes(shape->format);
}

CUresult cuArrayCreate_v2(CUarray *array, const CUarrayShape *shape) {
    struct block block;
    CUarray3DShape in_3d = {0};
    if (shape) in_3d = (CUarray3DShape){shape->width, shape->height, 0, shape->format, shape->channels, 0};
    return begin_allocation(&block, array_bytes(&in_3d))
               ?: finish_allocation(&block, array, driver.cuArrayCreate_v2(array, shape));
}

CUresult cuArray3DCreate_v2(CUarray *array, const CUarray3DShape *shape) {
    struct block block;
    return begin_allocation(&block, array_bytes(shape))
               ?: finish_allocation(&block, array, driver.cuArray3DCreate_v2(array, shape));
}

CUresult cuMipmappedArrayCreate(CUarray *array, const CUarray3DShape *shape, unsigned levels) {
    struct block block;
    uint64_t smaller_levels = levels > 1 ? array_bytes(shape) / 3 : 0; /* In two dimensions each is a quarter. */
    return begin_allocation(&block, array_bytes(shape) + smaller_levels)
               ?: finish_allocation(&block, array, driver.cuMipmappedArrayCreate(array, shape, levels));
}

/* Freeing. A block leaves the tree first, since another thread may get its address as soon as the driver has it. */

/* Returns null for a pointer that the shim does not know. */
struct block *take_block(uint64_t key) {
    LOCK();
    struct block **node = tfind(&(struct block){.key = key}, &blocks, compare), *block = node ? *node : NULL;
    if (block) tdelete(block, &blocks, compare);
    return block;
}

CUresult finish_free(struct block *block, CUresult status) {
    if (block) (status == CUDA_SUCCESS ? drop : put_block)(block);
    return status;
}

CUresult cuMemFree_v2(CUdeviceptr address) {
    struct block *block = take_block(address);
    return finish_free(block, driver.cuMemFree_v2(address));
}

CUresult cuArrayDestroy(CUarray array) {
    struct block *block = take_block((uintptr_t)array);
    return finish_free(block, driver.cuArrayDestroy(array));
}

CUresult cuMipmappedArrayDestroy(CUarray array) {
    struct block *block = take_block((uintptr_t)array);
    return finish_free(block, driver.cuMipmappedArrayDestroy(array));
}

/* The end of a context frees its blocks. */

/* `twalk` passes no argument of ours, so these are its input and output, under the mutex. */
static CUcontext ended_context;
static struct block *ended_blocks;

static void collect(const void *node, VISIT visit, int depth) {
    struct block *block = *(struct block *const *)node;
    if ((visit != postorder && visit != leaf) || block->context != ended_context) return;
    block->next = ended_blocks;
    ended_blocks = block;
}

static CUresult finish_context(CUcontext context, CUresult status) {
    if (status != CUDA_SUCCESS) return status;
    LOCK();
    ended_context = context;
    twalk(blocks, collect);
    for (struct block *block; (block = ended_blocks); drop(block)) {
        ended_blocks = block->next;
        tdelete(block, &blocks, compare);
    }
    return status;
}

/* A release ends the context only if it is the last. A reset always does. */
static CUresult leave_primary_context(CUresult (*leave)(CUdevice), CUdevice device, bool is_reset) {
    CUcontext context = primary_context(device);
    CUresult status = leave(device);
    return context && (is_reset || !primary_context(device)) ? finish_context(context, status) : status;
}

CUresult cuCtxDestroy(CUcontext context) { return finish_context(context, driver.cuCtxDestroy(context)); }
CUresult cuCtxDestroy_v2(CUcontext context) { return finish_context(context, driver.cuCtxDestroy_v2(context)); }

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    return leave_primary_context(driver.cuDevicePrimaryCtxRelease, device, false);
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    return leave_primary_context(driver.cuDevicePrimaryCtxRelease_v2, device, false);
}

CUresult cuDevicePrimaryCtxReset(CUdevice device) {
    return leave_primary_context(driver.cuDevicePrimaryCtxReset, device, true);
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) {
    return leave_primary_context(driver.cuDevicePrimaryCtxReset_v2, device, true);
}

/* Free and total memory */

CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total) {
    CUdevice device;
    CUresult status = driver.cuMemGetInfo_v2(free_bytes, total);
    if (status == CUDA_SUCCESS && !driver.cuCtxGetDevice(&device)) apply_caps(device, free_bytes, total);
    return status;
}

CUresult cuDeviceTotalMem_v2(size_t *total, CUdevice device) {
    CUresult status = driver.cuDeviceTotalMem_v2(total, device);
    if (status == CUDA_SUCCESS) apply_caps(device, NULL, total);
    return status;
}

void *wrap_other_function(const char *name, void *function) { return function; }
