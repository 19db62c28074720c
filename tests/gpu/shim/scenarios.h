/* What the scenarios share. They are built against NVIDIA's own header, and so check the shim's declarations too. */
#pragma once
#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define MiB ((size_t)1 << 20)
#define CHECK(condition)                                                                                               \
    if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, #condition), abort()
#define OK(call) CHECK((call) == CUDA_SUCCESS)
#define REFUSED(call) CHECK((call) == CUDA_ERROR_OUT_OF_MEMORY)
#define FREE_IS(mebibytes) CHECK(free_bytes() == (mebibytes) * MiB)

static CUdeviceptr a, b, c;
static CUmemGenericAllocationHandle handle, other;
static const CUmemAllocationProp on_device = {
    CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, {CU_MEM_LOCATION_TYPE_DEVICE, 0}};

static CUcontext use(CUdevice device) {
    CUcontext context;
    OK(cuInit(0) ?: cuDevicePrimaryCtxRetain(&context, device) ?: cuCtxSetCurrent(context));
    return context;
}

static size_t free_bytes(void) {
    size_t bytes, total;
    OK(cuMemGetInfo(&bytes, &total));
    return bytes;
}

/* sleep_scenarios.c */
void serve_sleep(void);
bool run_sleep_scenario(const char *name);
