/* Runs behind the shim. For each way of allocating, prints the nanoseconds for an allocation and its free: straight
 * to the driver, and through the shim. Usage: time_allocations ROUNDS LIVE_BLOCKS */
#include "../../shim/cuda_api.h"
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define FIND(name) ((__typeof__(&name))dlsym(library, #name))
#define CHECK(call)                                                                                                    \
    if (call) fprintf(stderr, "%s failed\n", #call), exit(1)

enum { BYTES = 2 << 20, REPEATS = 15 };
CUresult cuInit(unsigned flags);

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

static double time_pairs(void *library, int way, int rounds) {
    __auto_type allocate = FIND(cuMemAlloc_v2);
    __auto_type free_memory = FIND(cuMemFree_v2);
    __auto_type create = FIND(cuMemCreate);
    __auto_type release = FIND(cuMemRelease);
    __auto_type allocate_async = FIND(cuMemAllocAsync);
    __auto_type free_async = FIND(cuMemFreeAsync);
    CUmemProperties on_device = {CU_MEM_ALLOCATION_TYPE_PINNED, 0, CU_MEM_LOCATION_TYPE_DEVICE, 0};
    CUdeviceptr memory;
    double start = now();
    for (int round = 0; round < rounds; round++) {
        if (way == 0) {
            CHECK(allocate(&memory, BYTES) || free_memory(memory));
        }
        if (way == 1) {
            CHECK(create(&memory, BYTES, &on_device, 0) || release(memory));
        }
        if (way == 2) {
            CHECK(allocate_async(&memory, BYTES, NULL) || free_async(memory, NULL));
        }
    }
    return (now() - start) / rounds;
}

int main(int count, char **arguments) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW), *driver = dlopen("libcoexist-driver.so", RTLD_NOW | RTLD_NOLOAD);
    CUcontext context;
    CUdeviceptr kept;
    CHECK(count != 3 || !library || !driver);
    CHECK(FIND(cuInit)(0) || FIND(cuDevicePrimaryCtxRetain)(&context, 0) || FIND(cuCtxSetCurrent)(context));
    for (int block = atoi(arguments[2]); block > 0; block--) CHECK(FIND(cuMemAlloc_v2)(&kept, 512));

    const char *names[] = {"cuMemAlloc", "cuMemCreate", "cuMemAllocAsync"};
    for (int way = 0; way < 3; way++) {
        for (int repeat = 0; repeat < REPEATS; repeat++) {
            double direct = time_pairs(driver, way, atoi(arguments[1]));
            printf("%s %f %f\n", names[way], direct, time_pairs(library, way, atoi(arguments[1])));
        }
    }
}
