/* Virtual memory management, which TensorFlow and PyTorch's expandable segments use. A handle is a Physical *. */
#include "driver.h"
#include <fcntl.h>
#include <stdlib.h>

typedef CUmemGenericAllocationHandle Handle;
typedef unsigned long long Flags;

CUresult cuMemGetAllocationGranularity(size_t *granule, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    NEEDS_INIT();
    *granule = GRANULE;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(Handle *handle, size_t size, const CUmemAllocationProp *properties, Flags flags) {
    NEEDS_DEVICE(properties->location.id);
    if (!size || size % GRANULE || properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    if (properties->requestedHandleTypes & ~CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) return CUDA_ERROR_NOT_SUPPORTED;
    Physical *memory = physical_create(properties->location.id, size);
    if (!memory) return CUDA_ERROR_OUT_OF_MEMORY;
    memory->properties = *properties;
    *handle = (Handle)memory;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(Handle handle) {
    NEEDS_INIT();
    LOCK_DRIVER();
    physical_release((Physical *)handle);
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(Handle *handle, void *address) {
    NEEDS_INIT();
    LOCK_DRIVER();
    Range *range = range_at(mappings, (CUdeviceptr)address);
    if (!range || range->context) return CUDA_ERROR_INVALID_VALUE;
    range->memory->references++;
    *handle = (Handle)range->memory;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties, Handle handle) {
    NEEDS_INIT();
    *properties = ((Physical *)handle)->properties;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint, Flags flags) {
    NEEDS_INIT();
    LOCK_DRIVER();
    if (!size || size % GRANULE) return CUDA_ERROR_INVALID_VALUE;
    *address = reserve_addresses(size, alignment > GRANULE ? alignment : GRANULE);
    return *address ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
    NEEDS_INIT();
    LOCK_DRIVER();
    Range *range = range_at(reservations, address);
    if (!range || range->base != address || range->size != size) return CUDA_ERROR_INVALID_VALUE;
    range_erase(&reservations, range);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, Handle handle, Flags flags) {
    NEEDS_INIT();
    LOCK_DRIVER();
    Physical *memory = (Physical *)handle;
    Range *reservation = range_at(reservations, address);
    bool aligned = !offset && address % GRANULE == 0 && size % GRANULE == 0;
    bool fits = reservation && address + size <= reservation->base + reservation->size && size <= memory->size;
    if (!aligned || !fits || range_at(mappings, address)) return CUDA_ERROR_INVALID_VALUE;
    memory->references++;
    map_range((Range){.base = address, .size = size, .memory = memory});
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
    NEEDS_INIT();
    LOCK_DRIVER();
    if (!is_mapped(address, size, 0)) return CUDA_ERROR_INVALID_VALUE;
    for (CUdeviceptr end = address + size; address < end;) {
        Range *range = range_at(mappings, address);
        address = range->base + range->size;
        unmap_range(range);
    }
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *rules, size_t count) {
    NEEDS_INIT();
    LOCK_DRIVER();
    if (!count || !is_mapped(address, size, 0)) return CUDA_ERROR_INVALID_VALUE;
    for (Range *range = range_at(mappings, address); range && range->base < address + size; range = range->next) {
        range->access = rules->flags;
    }
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *fd, Handle handle, CUmemAllocationHandleType type, Flags flags) {
    NEEDS_INIT();
    Physical *memory = (Physical *)handle;
    if (!(memory->properties.requestedHandleTypes & type)) return CUDA_ERROR_INVALID_VALUE;
    if (getenv("SIMGPU_UNCHARGED_EXPORTS")) ledger_charge_nobody(memory->record);
    *(int *)fd = fcntl(memory->fd, F_DUPFD_CLOEXEC, 0);
    return *(int *)fd < 0 ? CUDA_ERROR_OPERATING_SYSTEM : CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(Handle *handle, void *fd, CUmemAllocationHandleType type) {
    NEEDS_INIT();
    if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || getenv("SIMGPU_NO_IMPORT")) return CUDA_ERROR_NOT_SUPPORTED;
    *handle = (Handle)physical_import((intptr_t)fd);
    return *handle ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
