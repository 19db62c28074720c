/* The scenarios in which the program sleeps. It asks for that itself. */
#include "scenarios.h"

enum { QUERY, SLEEP, WAKE };
static int control;
static CUcontext context;

static struct reply {
    uint64_t number, status, is_asleep, waiting_threads, last_use, movable_bytes, host_bytes;
} ask(uint64_t action) {
    struct reply reply;
    CHECK(send(control, (uint64_t[]){0, action}, 16, 0) == 16 &&
          recv(control, &reply, sizeof reply, 0) == sizeof reply);
    return reply;
}

void serve_sleep(void) {
    int (*serve)(int) = dlsym(RTLD_DEFAULT, "coexist_serve_sleep"), ends[2];
    if (!serve) return;
    CHECK(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) && !serve(ends[1]));
    control = ends[0];
}

/* Each word gets a value of its own, so that a piece in the wrong place shows. */
static void write_pattern(CUdeviceptr address, size_t bytes) {
    uint64_t *words = malloc(bytes);
    for (size_t index = 0; index < bytes / 8; index++) words[index] = address + index;
    OK(cuMemcpyHtoD(address, words, bytes));
    free(words);
}

static void check_pattern(CUdeviceptr address, CUdeviceptr written_at, size_t bytes) {
    uint64_t *words = malloc(bytes);
    OK(cuMemcpyDtoH(words, address, bytes));
    for (size_t index = 0; index < bytes / 8; index++) CHECK(words[index] == written_at + index);
    free(words);
}

static void map(CUdeviceptr address, size_t bytes, CUmemGenericAllocationHandle memory, CUmemAccess_flags access) {
    OK(cuMemMap(address, bytes, 0, memory, 0));
    OK(cuMemSetAccess(address, bytes, &(CUmemAccessDesc){on_device.location, access}, 1));
}

static void round_trip(void) {
    CUdeviceptr second_gpu;
    OK(cuMemAlloc(&a, 9 * MiB) ?: cuMemAddressReserve(&b, 64 * MiB, 0, 0, 0));
    OK(cuMemCreate(&handle, 6 * MiB, &on_device, 0));
    map(b, 6 * MiB, handle, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    map(b + 32 * MiB, 6 * MiB, handle, CU_MEM_ACCESS_FLAGS_PROT_READ);
    write_pattern(a, 9 * MiB), write_pattern(b, 6 * MiB);
    OK(cuMemAlloc(&c, 2 * MiB) ?: cuMemcpyDtoDAsync(c, a, 2 * MiB, NULL)); /* This is still queued at the sleep. */
    use(1);
    OK(cuMemAlloc(&second_gpu, 2 * MiB));
    write_pattern(second_gpu, 2 * MiB);
    use(0);
    for (int round = 0; round < 3; round++) {
        CHECK(ask(SLEEP).host_bytes == 20 * MiB && ask(SLEEP).is_asleep);
        FREE_IS(256);
        CHECK(!ask(WAKE).host_bytes && !ask(WAKE).is_asleep);
        FREE_IS(238);
    }
    check_pattern(a, a, 9 * MiB), check_pattern(c, a, 2 * MiB), check_pattern(b + 32 * MiB, b, 6 * MiB);
    check_pattern(second_gpu, second_gpu, 2 * MiB);
    CHECK(cuMemsetD8(b + 32 * MiB, 0, 1) == CUDA_ERROR_INVALID_VALUE);

    CUmemAllocationProp properties;
    OK(cuMemRetainAllocationHandle(&other, (void *)b) ?: cuMemGetAllocationPropertiesFromHandle(&properties, handle));
    CHECK(other == handle && properties.requestedHandleTypes == on_device.requestedHandleTypes);
    CHECK(cuMemRetainAllocationHandle(&other, (void *)a) == CUDA_ERROR_INVALID_VALUE);
    map(b + 16 * MiB, 6 * MiB, handle, CU_MEM_ACCESS_FLAGS_PROT_READ);
    check_pattern(b + 16 * MiB, b, 6 * MiB);
}

static void what_stays(void) {
    int fd;
    CUdeviceptr small, pooled, managed;
    OK(cuMemAlloc(&a, 4 * MiB) ?: cuMemAlloc(&small, MiB) ?: cuMemAllocAsync(&pooled, 8 * MiB, NULL));
    OK(cuMemAllocManaged(&managed, 16 * MiB, CU_MEM_ATTACH_GLOBAL) ?: cuMemAddressReserve(&b, 64 * MiB, 0, 0, 0));
    OK(cuMemCreate(&handle, 32 * MiB, &on_device, 0));
    OK(cuMemExportToShareableHandle(&fd, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
    OK(cuMemImportFromShareableHandle(&other, (void *)(intptr_t)fd, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    map(b, 32 * MiB, handle, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    map(b + 32 * MiB, 32 * MiB, other, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    CHECK(ask(SLEEP).host_bytes == 4 * MiB);
    FREE_IS(256 - 58);
    OK(ask(WAKE).status);
    write_pattern(b, 2 * MiB), check_pattern(b + 32 * MiB, b, 2 * MiB);
}

static void frees_while_asleep(void) {
    OK(cuMemAlloc(&a, 4 * MiB) ?: cuMemAddressReserve(&b, 64 * MiB, 0, 0, 0) ?: cuMemAlloc(&c, 16 * MiB));
    OK(cuMemCreate(&handle, 2 * MiB, &on_device, 0) ?: cuMemCreate(&other, 8 * MiB, &on_device, 0));
    map(b, 2 * MiB, handle, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    map(b + 2 * MiB, 8 * MiB, other, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    write_pattern(b, 2 * MiB), write_pattern(c, 16 * MiB);
    CHECK(ask(SLEEP).host_bytes == 30 * MiB);
    OK(cuMemFree(a) ?: cuMemRelease(other) ?: cuMemUnmap(b, 10 * MiB));
    CHECK(cuMemFree(a) == CUDA_ERROR_INVALID_VALUE);
    CHECK(ask(QUERY).host_bytes == 18 * MiB);
    OK(ask(WAKE).status);
    FREE_IS(256 - 18);
    map(b + 32 * MiB, 2 * MiB, handle, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    check_pattern(b + 32 * MiB, b, 2 * MiB), check_pattern(c, c, 16 * MiB);
    OK(ask(SLEEP).status ?: cuDevicePrimaryCtxReset(0));
    CHECK(ask(QUERY).host_bytes == 2 * MiB);
    OK(ask(WAKE).status);
    check_pattern(b + 32 * MiB, b, 2 * MiB);
}

/* The driver itself, past the shim, leaves the GPU room for only one of the two blocks. */
static void failed_wake(void) {
    void *driver = dlopen("libcoexist-driver.so", RTLD_NOW | RTLD_NOLOAD);
    size_t really_free;
    OK(cuMemAlloc(&a, 8 * MiB) ?: cuMemAlloc(&b, 8 * MiB));
    write_pattern(a, 8 * MiB), write_pattern(b, 8 * MiB);
    OK(ask(SLEEP).status ?: ((typeof(&cuMemGetInfo))dlsym(driver, "cuMemGetInfo_v2"))(&really_free, NULL));
    OK(((typeof(&cuMemAlloc))dlsym(driver, "cuMemAlloc_v2"))(&c, really_free - 10 * MiB));
    struct reply reply = ask(WAKE);
    CHECK(reply.status == CUDA_ERROR_OUT_OF_MEMORY && reply.is_asleep && reply.host_bytes == 16 * MiB);
    FREE_IS(10);
    OK(cuMemFree(c) ?: ask(WAKE).status);
    check_pattern(a, a, 8 * MiB), check_pattern(b, b, 8 * MiB);
}

static void capturing(void) {
    CUstream stream;
    CUgraph graph;
    OK(cuMemAlloc(&a, 8 * MiB) ?: cuStreamCreate(&stream, 0) ?: cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    CHECK(ask(SLEEP).status == CUDA_ERROR_NOT_READY);
    OK(cuStreamEndCapture(stream, &graph) ?: ask(SLEEP).status);
}

static atomic_bool is_over;

static void *keep_using(void *unused) {
    OK(cuCtxSetCurrent(context));
    for (CUdeviceptr own; !is_over;) {
        OK(cuMemAlloc(&own, 2 * MiB));
        write_pattern(own, 4096), check_pattern(a, a, 4096), check_pattern(own, own, 4096);
        OK(cuMemFree(own));
    }
    return NULL;
}

static void threads(void) {
    OK(cuMemAlloc(&a, 2 * MiB));
    write_pattern(a, 4096);
    pthread_t users[3];
    for (int index = 0; index < 3; index++) pthread_create(&users[index], NULL, keep_using, NULL);
    for (int round = 0; round < 20; round++) {
        while (ask(SLEEP).status == CUDA_ERROR_NOT_READY) {
        }
        while (round % 2 && ask(QUERY).waiting_threads < 3) usleep(100);
        OK(ask(WAKE).status);
    }
    is_over = true;
    for (int index = 0; index < 3; index++) pthread_join(users[index], NULL);
    FREE_IS(254);
}

bool run_sleep_scenario(const char *name) {
#define SCENARIO(function)                                                                                             \
    if (!strcmp(name, #function)) return context = use(0), function(), puts("passed"), true
    SCENARIO(round_trip);
    SCENARIO(what_stays);
    SCENARIO(frees_while_asleep);
    SCENARIO(failed_wake);
    SCENARIO(capturing);
    SCENARIO(threads);
    return false;
}
