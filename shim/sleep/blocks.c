/* Serves cuMemAlloc from virtual memory, whose addresses can outlast the memory. Small blocks stay the driver's. */
#include "layer.h"

/* Returns the device if the current context is its primary one. Only those are synchronised before a sleep. */
bool get_primary_device(CUdevice *device) {
    CUcontext current;
    if (driver.cuCtxGetCurrent(&current) || driver.cuCtxGetDevice(device)) return false;
    return (unsigned)*device < MAX_DEVICES && current == primary_context(*device);
}

/* A block from cuMemAlloc can be reached by any peer that has asked for that. */
static void allow_peers(struct mapping *block, CUdevice device) {
    int count = 0, can_access;
    driver.cuDeviceGetCount(&count);
    for (CUdevice peer = 0; peer < count && peer < MAX_DEVICES; peer++) {
        if (peer == device || driver.cuDeviceCanAccessPeer(&can_access, peer, device) || !can_access) continue;
        CUmemAccess rule = {CU_MEM_LOCATION_TYPE_DEVICE, peer, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
        if (!driver.cuMemSetAccess(block->address, block->bytes, &rule, 1)) block->access[peer] = rule.flags;
    }
}

static CUresult serve(CUdeviceptr *address, size_t bytes, const CUmemProperties *properties) {
    LOCK();
    struct mapping block = {.bytes = bytes, .is_block = true};
    block.access[properties->location_id] = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    CUresult status = create_memory(&block.memory, bytes, properties);
    if (status != CUDA_SUCCESS) return status;
    status = driver.cuMemAddressReserve(&block.address, bytes, 0, 0, 0);
    if (status == CUDA_SUCCESS) {
        status = map_memory(block, block.memory->handle);
        if (status == CUDA_SUCCESS && (status = restore_access(&block))) unmap_range(block.address, bytes);
        if (status != CUDA_SUCCESS) driver.cuMemAddressFree(block.address, bytes);
    }
    drop_reference(block.memory); /* From here on only the mapping keeps it. */
    if (status != CUDA_SUCCESS) return status;
    allow_peers(LIST_FIRST(&mappings), properties->location_id);
    *address = block.address;
    return status;
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes) {
    STAY_AWAKE();
    CUmemProperties properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location_type = CU_MEM_LOCATION_TYPE_DEVICE};
    size_t granule;
    if (!is_enabled || !address || bytes <= GRANULE / 2 || bytes > SIZE_MAX / 2 ||
        !get_primary_device(&properties.location_id) ||
        driver.cuMemGetAllocationGranularity(&granule, &properties, 0)) {
        return driver.cuMemAlloc_v2(address, bytes);
    }
    return serve(address, ROUND_UP(bytes, granule), &properties);
}

/* Freeing works while the process is asleep, so that its exit need not wake it. */

static void free_block(CUdeviceptr address, size_t bytes) {
    unmap_range(address, bytes);
    driver.cuMemAddressFree(address, bytes);
}

/* Needs the mutex. */
static struct mapping *find_block(CUdeviceptr address) {
    struct mapping *mapping;
    LIST_FOREACH(mapping, &mappings, link) {
        if (mapping->is_block && mapping->address == address) break;
    }
    return mapping;
}

static bool get_device_of_block(CUdevice *device, CUdeviceptr address) {
    LOCK();
    struct mapping *block = find_block(address);
    if (block) *device = block->memory->properties.location_id;
    return block;
}

/* cuMemFree waits for the kernels that may still use the block, and cuMemUnmap does not. */
static CUresult wait_and_free(CUdeviceptr address, CUdevice device) {
    CUresult status = synchronize(primary_context(device));
    if (status != CUDA_SUCCESS) return status;
    LOCK();
    struct mapping *block = find_block(address);
    if (block) free_block(block->address, block->bytes);
    return block ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemFree_v2(CUdeviceptr address) {
    CUdevice device;
    return get_device_of_block(&device, address) ? wait_and_free(address, device) : driver.cuMemFree_v2(address);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
    CUdevice device;
    return get_device_of_block(&device, address) ? wait_and_free(address, device)
                                                 : driver.cuMemFreeAsync(address, stream);
}

CUresult cuMemFreeAsync_ptsz(CUdeviceptr address, CUstream stream) {
    return cuMemFreeAsync(address, stream ?: CU_STREAM_PER_THREAD);
}

/* The end of a primary context frees its blocks, as the driver would. */
static CUresult leave_primary_context(CUresult (*leave)(CUdevice), CUdevice device, bool is_reset) {
    LOCK();
    CUcontext context = primary_context(device);
    CUresult status = leave(device);
    if (status != CUDA_SUCCESS || !context || !(is_reset || !primary_context(device))) return status;
    forget_buffer(context);
    for (struct mapping *mapping = LIST_FIRST(&mappings), *next; mapping; mapping = next) {
        next = LIST_NEXT(mapping, link);
        if (mapping->is_block && mapping->memory->properties.location_id == device) {
            free_block(mapping->address, mapping->bytes);
        }
    }
    return status;
}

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
