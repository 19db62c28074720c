/* Programs that run behind the shim, with a cap of 256 MiB on device 0 and of 128 MiB on device 1.
 * Usage: scenarios NAME. Behind the sleep layer, each is ready to sleep. */
#include "scenarios.h"

static void plain(void) {
    size_t total, pitch;
    OK(cuMemGetInfo(NULL, &total) ?: cuMemGetInfo(NULL, NULL));
    CHECK(total == 256 * MiB);
    OK(cuMemAlloc(&a, 99 * MiB) ?: cuMemAllocManaged(&b, 100 * MiB, CU_MEM_ATTACH_GLOBAL));
    FREE_IS(56);
    REFUSED(cuMemAlloc(&c, 57 * MiB));
    REFUSED(cuMemAlloc(&c, SIZE_MAX));
    REFUSED(cuMemAllocManaged(&c, 57 * MiB, CU_MEM_ATTACH_GLOBAL));
    REFUSED(cuMemAllocPitch(&c, &pitch, 1, 57 * MiB / 512, 4));
    OK(cuMemAllocPitch(&c, &pitch, 1, 56 * MiB / 512, 4));
    REFUSED(cuMemAlloc(&c, 1));
    CHECK(cuMemFree(a + 1) == CUDA_ERROR_INVALID_VALUE);
    FREE_IS(0);
    OK(cuMemFree(a) ?: cuMemFree(b) ?: cuMemFreeAsync(c, NULL) ?: cuMemFree(0));
    CHECK(cuMemFree(a) == CUDA_ERROR_INVALID_VALUE);
    CHECK(cuMemAlloc(&a, 0) == CUDA_ERROR_INVALID_VALUE);
    FREE_IS(256);
    OK(cuCtxSetCurrent(NULL));
    CHECK(cuMemAlloc(&a, 512 * MiB) == CUDA_ERROR_INVALID_CONTEXT);
}

/* The driver itself, past the shim, leaves the GPU 100 MiB. */
static void full_gpu(void) {
    void *driver = dlopen("libcoexist-driver.so", RTLD_NOW | RTLD_NOLOAD);
    size_t really_free;
    OK(((typeof(&cuMemGetInfo))dlsym(driver, "cuMemGetInfo_v2"))(&really_free, NULL));
    OK(((typeof(&cuMemAlloc))dlsym(driver, "cuMemAlloc_v2"))(&a, really_free - 100 * MiB));
    FREE_IS(100);
    REFUSED(cuMemAlloc(&b, 200 * MiB));
    REFUSED(cuMemCreate(&handle, 200 * MiB, &on_device, 0));
    REFUSED(cuMemAllocAsync(&b, 200 * MiB, NULL));
    OK(cuMemFree(a));
    FREE_IS(256);
}

static void devices(void) {
    size_t total;
    OK(cuMemAlloc(&a, 200 * MiB));
    use(1);
    OK(cuDeviceTotalMem(&total, 1));
    CHECK(total == 128 * MiB);
    REFUSED(cuMemAlloc(&b, 130 * MiB));
    OK(cuMemAlloc(&b, 128 * MiB) ?: cuMemFree(a));
    FREE_IS(0);
    OK(cuMemCreate(&handle, 250 * MiB, &on_device, 0));
    CUstream stream;
    OK(cuStreamCreate(&stream, 0));
    use(0);
    FREE_IS(6);
    REFUSED(cuMemAllocAsync(&c, 2 * MiB, stream));
    use(2);
    FREE_IS(0);
    REFUSED(cuMemAlloc(&c, 1));
}

static void virtual_memory(void) {
    OK(cuMemAddressReserve(&a, 512 * MiB, 0, 0, 0));
    REFUSED(cuMemCreate(&handle, 258 * MiB, &on_device, 0));
    OK(cuMemCreate(&handle, 100 * MiB, &on_device, 0) ?: cuMemCreate(&other, 50 * MiB, &on_device, 0));
    OK(cuMemMap(a, 100 * MiB, 0, handle, 0) ?: cuMemMap(a + 100 * MiB, 50 * MiB, 0, other, 0));
    OK(cuMemMap(a + 200 * MiB, 50 * MiB, 0, other, 0) ?: cuMemRelease(handle) ?: cuMemRelease(other));
    FREE_IS(106);
    CHECK(cuMemUnmap(a, 300 * MiB) == CUDA_ERROR_INVALID_VALUE);
    OK(cuMemRetainAllocationHandle(&handle, (void *)(a + MiB)) ?: cuMemUnmap(a, 150 * MiB));
    FREE_IS(106);
    OK(cuMemUnmap(a + 200 * MiB, 50 * MiB));
    FREE_IS(156);

    int fd;
    OK(cuMemExportToShareableHandle(&fd, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
    OK(cuMemImportFromShareableHandle(&other, (void *)(intptr_t)fd, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    OK(cuMemMap(a, 100 * MiB, 0, other, 0));
    FREE_IS(156);
    OK(cuMemUnmap(a, 100 * MiB) ?: cuMemRelease(other));
    FREE_IS(156);
    OK(cuMemRelease(handle));
    FREE_IS(256);

    CUmemAllocationProp on_host = {CU_MEM_ALLOCATION_TYPE_PINNED, 0, {CU_MEM_LOCATION_TYPE_HOST_NUMA, 0}};
    CHECK(cuMemCreate(&handle, 512 * MiB, &on_host, 0) == CUDA_ERROR_INVALID_VALUE); /* The simulator's answer. */
}

static void pools(void) {
    CUmemoryPool pool;
    OK(cuMemAllocAsync(&a, 200 * MiB, NULL) ?: cuMemFreeAsync(a, NULL));
    FREE_IS(56);
    OK(cuMemAllocAsync(&a, 150 * MiB, NULL) ?: cuMemFreeAsync(a, NULL) ?: cuCtxSynchronize());
    FREE_IS(256);

    OK(cuMemPoolCreate(&pool, &(CUmemPoolProps){CU_MEM_ALLOCATION_TYPE_PINNED, 0, on_device.location}));
    OK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &(cuuint64_t){UINT64_MAX}));
    REFUSED(cuMemAllocFromPoolAsync(&a, 258 * MiB, pool, NULL));
    OK(cuMemAllocFromPoolAsync(&a, 200 * MiB, pool, NULL) ?: cuMemFree(a) ?: cuCtxSynchronize());
    FREE_IS(56);
    OK(cuMemAlloc(&a, 256 * MiB) ?: cuMemFree(a)); /* The pool is trimmed first. */

    /* 150 MiB would fit in what the pool has spare, if that were in one piece. */
    OK(cuDeviceSetMemPool(0, pool) ?: cuMemAllocAsync(&a, 100 * MiB, NULL) ?: cuMemAllocAsync(&b, 100 * MiB, NULL));
    OK(cuMemFreeAsync(a, NULL) ?: cuMemFreeAsync(b, NULL));
    REFUSED(cuMemAllocAsync(&c, 150 * MiB, NULL));
    REFUSED(cuMemAllocAsync(&c, 150 * MiB, NULL));
    OK(cuCtxSynchronize() ?: cuMemAllocAsync(&c, 150 * MiB, NULL) ?: cuMemFreeAsync(c, NULL) ?: cuCtxSynchronize());
    OK(cuMemPoolDestroy(pool));
    FREE_IS(256);
}

static void capture(void) {
    CUstream stream;
    CUgraph graph;
    OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) ?: cuMemAllocAsync(&a, 200 * MiB, stream));
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL) ?: cuMemAllocAsync(&b, 200 * MiB, stream));
    FREE_IS(56);
    REFUSED(cuMemCreate(&handle, 100 * MiB, &on_device, 0));
    OK(cuStreamEndCapture(stream, &graph));
}

static void arrays(void) {
    CUarray flat, deep;
    CUmipmappedArray pyramid;
    REFUSED(cuArrayCreate(&flat, &(CUDA_ARRAY_DESCRIPTOR){8192, 8192, CU_AD_FORMAT_FLOAT, 2}));
    REFUSED(cuArrayCreate(&flat, &(CUDA_ARRAY_DESCRIPTOR){8192, 8192, CU_AD_FORMAT_SIGNED_INT16, 4}));
    OK(cuArrayCreate(&flat, &(CUDA_ARRAY_DESCRIPTOR){4096, 4096, CU_AD_FORMAT_FLOAT, 1}));
    OK(cuArray3DCreate(&deep, &(CUDA_ARRAY3D_DESCRIPTOR){256, 256, 128, CU_AD_FORMAT_FLOAT, 2}));
    OK(cuMipmappedArrayCreate(&pyramid, &(CUDA_ARRAY3D_DESCRIPTOR){4096, 3072, 0, CU_AD_FORMAT_FLOAT, 1}, 5));
    FREE_IS(64);
    OK(cuArrayDestroy(flat) ?: cuArrayDestroy(deep) ?: cuMipmappedArrayDestroy(pyramid));
    FREE_IS(256);
}

static void contexts(void) {
    CUcontext own;
    OK(cuMemAlloc(&a, 10 * MiB) ?: cuMemCreate(&handle, 2 * MiB, &on_device, 0) ?: cuCtxCreate(&own, NULL, 0, 0));
    for (int count = 0; count < 50; count++) OK(cuMemAlloc(&b, 4 * MiB));
    FREE_IS(44);
    OK(cuCtxDestroy(own));
    FREE_IS(244);
    OK(cuDevicePrimaryCtxReset(0));
    FREE_IS(254);
    use(0);
    OK(cuMemAlloc(&a, 10 * MiB) ?: cuDevicePrimaryCtxRelease(0));
    FREE_IS(244);
    OK(cuDevicePrimaryCtxRelease(0));
    use(0);
    FREE_IS(254);
}

static const char *owner_of(void *function) {
    Dl_info object;
    CHECK(function && dladdr(function, &object));
    return basename(object.dli_fname);
}

static void *look_up(const char *name, int version, int flags) {
    void *function;
    OK(cuGetProcAddress(name, &function, version, flags, NULL));
    return function;
}

static void routes(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    void *launches[] = {cuLaunchKernel, dlsym(library, "cuLaunchKernel"), look_up("cuLaunchKernel", 13000, 0)};
    for (int index = 0; index < 3; index++) CHECK(!strcmp(owner_of(launches[index]), "libcoexist-driver.so"));
    CHECK(!strcmp(owner_of(cuMemAlloc), "libcuda.so.1"));
    CHECK(look_up("cuMemAlloc", 13000, 0) == cuMemAlloc);
    CHECK(dlsym(dlopen("libcuda.so", RTLD_NOW), "cuMemAlloc_v2") == cuMemAlloc);
    CHECK(look_up("cuMemAllocAsync", 13000, 0) == cuMemAllocAsync);
    CHECK(look_up("cuGetProcAddress", 13000, 0) == cuGetProcAddress);
    CHECK(look_up("cuGetProcAddress", 11030, 0) == dlsym(library, "cuGetProcAddress"));
    CHECK(!look_up("cuNoSuchFunction", 13000, 0));
    /* This version takes other arguments, so it must not get the hook. */
    CHECK(!strcmp(owner_of(look_up("cuMemAlloc", 2000, 0)), "libcoexist-driver.so"));

    typeof(&cuMemAllocAsync) per_thread = look_up("cuMemAllocAsync", 13000, 2);
    CHECK(per_thread == dlsym(library, "cuMemAllocAsync_ptsz"));
    REFUSED(per_thread(&a, 258 * MiB, NULL));
    OK(per_thread(&a, 256 * MiB, NULL));
}

/* The rest run on the null driver, which has no lock to hide a race. */

enum { RACERS = 4, ROUNDS = 20000 };
static atomic_size_t *held; /* By all threads and processes. */

/* Two requests fit at a time. */
static void *race(void *racer) {
    CUdeviceptr memory, range = ((uintptr_t)racer + 1) << 40;
    for (int round = 0; round < ROUNDS; round++) {
        int way = (round + (uintptr_t)racer) % 3;
        if (way == 2 && !cuMemAllocAsync(&memory, MiB, NULL)) OK(cuMemFreeAsync(memory, NULL));
        if (way == 2 || (way ? cuMemCreate(&memory, 100 * MiB, &on_device, 0) : cuMemAlloc(&memory, 100 * MiB)))
            continue;
        CHECK((*held += 100) <= 256);
        if (way) OK(cuMemMap(range, 100 * MiB, 0, memory, 0) ?: cuMemRelease(memory));
        *held -= 100;
        OK(way ? cuMemUnmap(range, 100 * MiB) : cuMemFree(memory));
    }
    return NULL;
}

static void race_on_threads(void) {
    pthread_t racers[RACERS];
    for (uintptr_t racer = 0; racer < RACERS; racer++) pthread_create(&racers[racer], NULL, race, (void *)racer);
    for (int racer = 0; racer < RACERS; racer++) pthread_join(racers[racer], NULL);
}

static void races(void) {
    held = mmap(NULL, sizeof *held, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pid_t child = fork();
    race_on_threads();
    if (!child) _exit(0);
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    FREE_IS(256);
}

/* Each child is stopped and then killed at some point in its calls. This process first looks once they have all gone.
 */
static void kills(void) {
    pid_t children[40];
    for (int index = 0; index < 40; index++) {
        int ready[2];
        CHECK(!pipe(ready));
        if (!(children[index] = fork())) {
            OK(cuMemAlloc(&a, 2 * MiB));
            CHECK(write(ready[1], "", 1) == 1);
            for (;;) OK(cuMemAlloc(&b, 2 * MiB) ?: cuMemFree(b));
        }
        close(ready[1]);
        CHECK(read(ready[0], &(char){0}, 1) == 1);
        kill(children[index], SIGSTOP);
    }
    CHECK(free_bytes() <= (256 - 80) * MiB);
    OK(cuMemAlloc(&a, (256 - 160) * MiB) ?: cuMemFree(a));
    for (int index = 0; index < 40; index++) kill(children[index], SIGKILL), waitpid(children[index], NULL, 0);
    OK(cuMemAlloc(&a, 256 * MiB) ?: cuMemFree(a));
}

/* A child that outlives its parent does not keep the parent's part, and nor does a program that closes descriptors. */
static void forks(void) {
    int ready[2], over[2];
    CHECK(!pipe(ready) && !pipe(over));
    pid_t parent = fork();
    if (!parent) {
        close(over[1]);
        OK(cuMemAlloc(&a, 200 * MiB));
        for (int fd = over[1] + 1; fd < 100; fd++) close(fd);
        if (!fork()) CHECK(write(ready[1], "", 1) == 1);
        _exit(read(over[0], &(char){0}, 1));
    }
    CHECK(read(ready[0], &(char){0}, 1) == 1);
    FREE_IS(56);
    kill(parent, SIGKILL), waitpid(parent, NULL, 0);
    FREE_IS(256);
}

int main(int count, char **arguments) {
    serve_sleep();
#define SCENARIO(name)                                                                                                 \
    if (!strcmp(arguments[1], #name)) return use(0), name(), puts("passed"), 0
    SCENARIO(plain);
    SCENARIO(full_gpu);
    SCENARIO(devices);
    SCENARIO(virtual_memory);
    SCENARIO(pools);
    SCENARIO(capture);
    SCENARIO(arrays);
    SCENARIO(contexts);
    SCENARIO(routes);
    SCENARIO(races);
    SCENARIO(kills);
    SCENARIO(forks);
    return !run_sleep_scenario(arguments[1]);
}
