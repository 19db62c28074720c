/* Copies and fills. Those within the GPU are queued, as on hardware, even if their names do not say "Async". */
#include "driver.h"
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

enum { PAGE = 4096, READ = CU_MEM_ACCESS_FLAGS_PROT_READ, WRITE = CU_MEM_ACCESS_FLAGS_PROT_READWRITE };

static bool run_copy(const Work *work) {
    char *to = host_view(work->target, work->size, WRITE), *from = host_view(work->source, work->size, READ);
    return to && from && memmove(to, from, work->size);
}

static bool run_fill(const Work *work) {
    char *to = host_view(work->target, work->size, WRITE);
    size_t done = 0, pages = work->size / PAGE * PAGE;
    /* Punching a hole writes zeros that cost no RAM. */
    if (to && !work->value && is_device_address(work->target) && !madvise(to, pages, MADV_REMOVE)) done = pages;
    for (; to && done < work->size; done += work->width)
        memcpy(to + done, &work->value, work->width);
    return to;
}

CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream) {
    NEEDS_CONTEXT();
    if (!size) return CUDA_SUCCESS;
    if (!host_view(target, size, WRITE) || !host_view(source, size, READ)) return CUDA_ERROR_INVALID_VALUE;
    if (use_breaks_a_capture(stream)) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    bool on_gpu = is_device_address(source) && is_device_address(target);
    char remark[80];
    snprintf(remark, sizeof remark, "(%zu bytes copied %s)", size, on_gpu ? "on the device" : "through the host");
    trace(remark);
    uint64_t serial = queue_work((Work){.stream = stream, run_copy, target, source, size});
    if (!on_gpu) finish_work(serial);
    return context_fault();
}

static CUresult fill(CUdeviceptr target, unsigned value, size_t width, size_t count, CUstream stream) {
    NEEDS_CONTEXT();
    if (!count) return CUDA_SUCCESS;
    if (!host_view(target, width * count, WRITE)) return CUDA_ERROR_INVALID_VALUE;
    uint64_t serial = queue_work((Work){.stream = stream, run_fill, target, .size = width * count, width, value});
    if (!is_device_address(target)) finish_work(serial);
    return context_fault();
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) { return cuMemcpyAsync(to, from, size, NULL); }
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) { return cuMemcpy(to, (CUdeviceptr)from, size); }
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) { return cuMemcpy((CUdeviceptr)to, from, size); }
CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t size) { return cuMemcpy(to, from, size); }
CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t count) { return fill(to, value, 1, count, NULL); }
CUresult cuMemsetD32(CUdeviceptr to, unsigned value, size_t count) { return fill(to, value, 4, count, NULL); }

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    return cuMemcpyAsync(to, (CUdeviceptr)from, size, stream);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    return cuMemcpyAsync((CUdeviceptr)to, from, size, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    return cuMemcpyAsync(to, from, size, stream);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
    return fill(to, value, 1, count, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
    return fill(to, value, 4, count, stream);
}
