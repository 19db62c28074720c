/* cuMemAlloc, pinned host memory, and questions about pointers. */
#include "driver.h"
#include <stdlib.h>

CUresult cuMemGetInfo(size_t *free_bytes, size_t *total) {
    NEEDS_CONTEXT();
    int gpu = gpu_of_device(current_context()->device);
    if (total) *total = gpu_total(gpu);
    if (free_bytes) *free_bytes = gpu_total(gpu) - ledger_usage(gpu).used;
    return CUDA_SUCCESS;
}

CUresult allocate_range(CUdeviceptr *address, size_t size, CUdevice device, CUcontext context) {
    Physical *memory = physical_create(device, size);
    if (!memory) return CUDA_ERROR_OUT_OF_MEMORY;
    *address = reserve_addresses(memory->size, GRANULE);
    if (!*address) die("out of device addresses");
    map_range((Range){NULL, *address, size, memory, context, CU_MEM_ACCESS_FLAGS_PROT_READWRITE});
    return CUDA_SUCCESS;
}

void free_range(Range *range) {
    range_erase(&reservations, range_at(reservations, range->base));
    unmap_range(range);
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    NEEDS_CONTEXT();
    LOCK_DRIVER();
    if (!size) return CUDA_ERROR_INVALID_VALUE;
    if (breaks_a_global_capture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    return allocate_range(address, size, current_context()->device, current_context());
}

CUresult cuMemAllocPitch(CUdeviceptr *address, size_t *pitch, size_t width, size_t height, unsigned element_size) {
    *pitch = ROUND_UP(width, 512);
    return cuMemAlloc(address, *pitch * height);
}

/* As if all of it had been touched on the GPU at once. */
CUresult cuMemAllocManaged(CUdeviceptr *address, size_t size, unsigned flags) {
    LOCK_DRIVER();
    CUresult status = cuMemAlloc(address, size);
    if (status == CUDA_SUCCESS) ledger_charge_nobody(range_at(mappings, *address)->memory->record);
    return status;
}

CUresult cuMemFree(CUdeviceptr address) {
    NEEDS_INIT();
    LOCK_DRIVER();
    if (!address || free_to_pool(address)) return CUDA_SUCCESS;
    Range *range = range_at(mappings, address);
    if (!range || range->base != address || !range->context) return CUDA_ERROR_INVALID_VALUE;
    finish_all_work(); /* Unlike cuMemUnmap. */
    free_range(range);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *size, CUdeviceptr address) {
    NEEDS_INIT();
    LOCK_DRIVER();
    Range *range = range_at(mappings, address);
    if (!range) return CUDA_ERROR_NOT_FOUND;
    if (base) *base = range->base;
    if (size) *size = range->size;
    return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void *bytes, size_t size, unsigned flags) {
    NEEDS_CONTEXT();
    LOCK_DRIVER();
    range_insert(&pinned, (Range){.base = (CUdeviceptr)bytes, .size = size ?: 1, .context = current_context()});
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *bytes) {
    NEEDS_INIT();
    LOCK_DRIVER();
    Range *range = range_at(pinned, (CUdeviceptr)bytes);
    if (!range) return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
    range_erase(&pinned, range);
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **bytes, size_t size, unsigned flags) {
    NEEDS_CONTEXT();
    if (getenv("SIMGPU_NO_PINNED") || posix_memalign(bytes, 4096, size ?: 1)) return CUDA_ERROR_OUT_OF_MEMORY;
    return cuMemHostRegister(*bytes, size, 0);
}

CUresult cuMemFreeHost(void *bytes) {
    NEEDS_INIT();
    if (bytes && cuMemHostUnregister(bytes)) return CUDA_ERROR_INVALID_VALUE;
    free(bytes);
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *answer, CUpointer_attribute attribute, CUdeviceptr address) {
    NEEDS_INIT();
    LOCK_DRIVER();
    Range *range = range_at(mappings, address) ?: range_at(pinned, address);
    if (!range) return CUDA_ERROR_INVALID_VALUE;
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        *(CUcontext *)answer = range->context;
        break;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        *(unsigned *)answer = range->memory ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
        break;
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        *(CUdeviceptr *)answer = address;
        break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        *(int *)answer = range->memory ? range->memory->properties.location.id : range->context->device;
        break;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        *(int *)answer = 0;
        break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        *(CUdeviceptr *)answer = range->base;
        break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        *(size_t *)answer = range->size;
        break;
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
}
