/* Copies and fills. The asynchronous ones are finished when they return. */
#include "driver.h"
#include <string.h>
#include <sys/mman.h>

enum { PAGE = 4096 };

CUresult cuMemcpy(CUdeviceptr target, CUdeviceptr source, size_t size) {
    NEEDS_CONTEXT();
    if (!size) return CUDA_SUCCESS;
    char *to = host_view(target, size, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    char *from = host_view(source, size, CU_MEM_ACCESS_FLAGS_PROT_READ);
    if (!to || !from) return CUDA_ERROR_INVALID_VALUE;
    if (is_device_address(source) != is_device_address(target)) trace("(a copy between host and device)");
    memmove(to, from, size);
    return CUDA_SUCCESS;
}

static CUresult fill(CUdeviceptr target, unsigned value, size_t width, size_t count) {
    NEEDS_CONTEXT();
    size_t size = width * count, done = 0;
    char *to = host_view(target, size, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    if (!to) return size ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
    /* Punching a hole writes zeros that cost no RAM. */
    if (!value && is_device_address(target) && !madvise(to, size / PAGE * PAGE, MADV_REMOVE)) done = size / PAGE * PAGE;
    for (; done < size; done += width)
        memcpy(to + done, &value, width);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) { return cuMemcpy(to, (CUdeviceptr)from, size); }
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) { return cuMemcpy((CUdeviceptr)to, from, size); }
CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t size) { return cuMemcpy(to, from, size); }
CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t count) { return fill(to, value, 1, count); }
CUresult cuMemsetD32(CUdeviceptr to, unsigned value, size_t count) { return fill(to, value, 4, count); }

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    return cuMemcpy(to, from, size);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    return cuMemcpyHtoD(to, from, size);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    return cuMemcpyDtoH(to, from, size);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    return cuMemcpy(to, from, size);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
    return fill(to, value, 1, count);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
    return fill(to, value, 4, count);
}
