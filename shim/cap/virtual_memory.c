/* The hooks for virtual memory management. Memory from cuMemCreate lives until it is both released and unmapped.
 *
 * Imported memory is never seen being created, and so is not counted. As in blocks.c, a record leaves its tree before
 * the driver frees anything, and goes back if that fails.
 */
#include "layer.h"
#include <search.h>
#include <stdlib.h>

struct memory {
    CUmemHandle handle;
    uint64_t bytes;
    CUdevice device;
    int handle_count;    /* It is in the tree while this is above 0. */
    int reference_count; /* Its handles and its mappings. */
};

struct mapping {
    CUdeviceptr address;
    uint64_t bytes;
    struct memory *memory;
    struct mapping *next; /* Only while it is being unmapped. */
};

static void *memories, *mappings; /* Search trees. */

static int compare_handles(const void *first, const void *second) {
    const struct memory *a = first, *b = second;
    return (a->handle > b->handle) - (a->handle < b->handle);
}

/* Ranges that overlap are equal. */
static int compare_ranges(const void *first, const void *second) {
    const struct mapping *a = first, *b = second;
    return (a->address >= b->address + b->bytes) - (a->address + a->bytes <= b->address);
}

/* The next four need the mutex. */

static struct memory *find_memory(CUmemHandle handle) {
    struct memory **node = tfind(&(struct memory){.handle = handle}, &memories, compare_handles);
    return node ? *node : NULL;
}

static struct mapping *find_mapping(CUdeviceptr address, uint64_t bytes) {
    struct mapping **node = tfind(&(struct mapping){.address = address, .bytes = bytes}, &mappings, compare_ranges);
    return node ? *node : NULL;
}

static void add_handle(struct memory *memory) {
    if (!memory->handle_count++) tsearch(memory, &memories, compare_handles);
}

static void drop_reference(struct memory *memory) {
    if (--memory->reference_count) return;
    credit(memory->device, memory->bytes);
    free(memory);
}

CUresult cuMemCreate(CUmemHandle *handle, size_t bytes, const CUmemProperties *properties, CUflags flags) {
    bool is_on_gpu = properties && properties->location_type == CU_MEM_LOCATION_TYPE_DEVICE;
    CUdevice device = is_on_gpu ? properties->location_id : NO_DEVICE;
    if (charge(device, bytes, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult status = driver.cuMemCreate(handle, bytes, properties, flags);
    if (status != CUDA_SUCCESS) {
        credit(device, bytes);
        return status;
    }
    record_peak(device);
    struct memory *memory = malloc(sizeof *memory);
    if (!memory) return status; /* It stays charged. */
    *memory = (struct memory){*handle, bytes, device, .reference_count = 1};
    LOCK();
    add_handle(memory);
    return status;
}

CUresult cuMemRetainAllocationHandle(CUmemHandle *handle, void *address) {
    CUresult status = driver.cuMemRetainAllocationHandle(handle, address);
    LOCK();
    struct mapping *mapping = find_mapping((uintptr_t)address, 1);
    if (status == CUDA_SUCCESS && mapping) {
        mapping->memory->reference_count++;
        add_handle(mapping->memory);
    }
    return status;
}

static struct memory *take_handle(CUmemHandle handle) {
    LOCK();
    struct memory *memory = find_memory(handle);
    if (memory && !--memory->handle_count) tdelete(memory, &memories, compare_handles);
    return memory;
}

CUresult cuMemRelease(CUmemHandle handle) {
    struct memory *memory = take_handle(handle);
    CUresult status = driver.cuMemRelease(handle);
    LOCK();
    if (memory) (status == CUDA_SUCCESS ? drop_reference : add_handle)(memory);
    return status;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset, CUmemHandle handle, CUflags flags) {
    CUresult status = driver.cuMemMap(address, bytes, offset, handle, flags);
    LOCK();
    struct memory *memory = find_memory(handle);
    if (status != CUDA_SUCCESS || !memory) return status;
    memory->reference_count++;
    struct mapping *mapping = malloc(sizeof *mapping);
    if (!mapping) return status;
    *mapping = (struct mapping){address, bytes, memory, NULL};
    tsearch(mapping, &mappings, compare_ranges);
    return status;
}

/* One call may unmap several. */
static struct mapping *take_mappings(CUdeviceptr address, uint64_t bytes) {
    LOCK();
    struct mapping *taken = NULL;
    for (struct mapping *mapping; (mapping = find_mapping(address, bytes)); taken = mapping) {
        tdelete(mapping, &mappings, compare_ranges);
        mapping->next = taken;
    }
    return taken;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
    struct mapping *taken = take_mappings(address, bytes);
    CUresult status = driver.cuMemUnmap(address, bytes);
    LOCK();
    for (struct mapping *mapping; (mapping = taken);) {
        taken = mapping->next;
        if (status != CUDA_SUCCESS) {
            tsearch(mapping, &mappings, compare_ranges);
            continue;
        }
        drop_reference(mapping->memory);
        free(mapping);
    }
    return status;
}
