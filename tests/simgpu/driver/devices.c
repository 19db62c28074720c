/* Initialisation, which GPUs are visible, and what they say about themselves. */
#include "driver.h"
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

pthread_mutex_t driver_mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static int visible[MAX_GPUS], visible_count;
static bool initialised, forked;

bool is_initialised(void) { return initialised && !forked; }
int gpu_of_device(CUdevice device) { return device >= 0 && device < visible_count ? visible[device] : -1; }

CUdevice device_of_gpu(int gpu) {
    for (CUdevice device = 0; device < visible_count; device++) {
        if (visible[device] == gpu) return device;
    }
    return -1;
}

/* By default CUDA puts the fastest GPU first. Here a larger one counts as faster. */
static int order_gpus(int *order) {
    const char *rule = getenv("CUDA_DEVICE_ORDER");
    bool by_bus = rule && !strcmp(rule, "PCI_BUS_ID");
    int count = 0;
    for (int gpu = 0; gpu < gpu_count(); gpu++) {
        if (gpu_is_refused(gpu)) continue;
        int place = count++;
        for (; !by_bus && place > 0 && gpu_total(order[place - 1]) < gpu_total(gpu); place--) {
            order[place] = order[place - 1];
        }
        order[place] = gpu;
    }
    return count;
}

static int gpu_named(const char *entry, const int *order, int count) {
    if (isdigit(*entry)) return atoi(entry) < count ? order[atoi(entry)] : -1;
    for (int place = 0; strlen(entry) > strlen("GPU-") && place < count; place++) {
        char uuid[48];
        gpu_uuid_text(order[place], uuid, sizeof uuid);
        if (!strncmp(uuid, entry, strlen(entry))) return order[place];
    }
    return -1;
}

/* An entry that names no GPU ends the list, and one that repeats a GPU empties it. */
static void read_visible_devices(void) {
    int order[MAX_GPUS];
    int count = order_gpus(order);
    const char *variable = getenv("CUDA_VISIBLE_DEVICES");
    if (!variable) {
        visible_count = count;
        memcpy(visible, order, sizeof order);
        return;
    }
    char *entries = strdupa(variable), *entry;
    visible_count = 0;
    while ((entry = strsep(&entries, ","))) {
        int gpu = gpu_named(entry + strspn(entry, " "), order, count);
        if (gpu < 0) return;
        if (device_of_gpu(gpu) >= 0) {
            visible_count = 0;
            return;
        }
        visible[visible_count++] = gpu;
    }
}

static void note_fork(void) { forked = true; }

CUresult cuInit(unsigned flags) {
    if (forked) return CUDA_ERROR_NOT_INITIALIZED;
    LOCK_DRIVER();
    if (initialised) return CUDA_SUCCESS;
    trace(__func__);
    if (getenv("SIMGPU_INIT_ERROR")) return atoi(getenv("SIMGPU_INIT_ERROR"));
    read_visible_devices();
    if (!visible_count) return CUDA_ERROR_NO_DEVICE;
    if (!addresses_init()) return CUDA_ERROR_OUT_OF_MEMORY;
    pthread_atfork(NULL, NULL, note_fork);
    initialised = true;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    *version = DRIVER_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    NEEDS_INIT();
    *count = visible_count;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    NEEDS_DEVICE(ordinal);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *text, int room, CUdevice device) {
    NEEDS_DEVICE(device);
    gpu_name(visible[device], text, room);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    NEEDS_DEVICE(device);
    gpu_uuid(visible[device], uuid->bytes);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *text, int room, CUdevice device) {
    NEEDS_DEVICE(device);
    snprintf(text, room, "0000:%02X:00.0", gpu_bus(visible[device]));
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
    NEEDS_DEVICE(device);
    *bytes = gpu_total(visible[device]);
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) {
    NEEDS_DEVICE(device);
    *can = 0;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    static const int values[CU_DEVICE_ATTRIBUTE_MAX] = {
        [CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT] = 40,
        [CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK] = 1024,
        [CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR] = 2048,
        [CU_DEVICE_ATTRIBUTE_WARP_SIZE] = 32,
        [CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X] = 1024,
        [CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y] = 1024,
        [CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z] = 64,
        [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X] = INT32_MAX,
        [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y] = 65535,
        [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z] = 65535,
        [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK] = 49152,
        [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN] = 166912,
        [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR] = 167936,
        [CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK] = 65536,
        [CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR] = 65536,
        [CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR] = 32,
        [CU_DEVICE_ATTRIBUTE_CLOCK_RATE] = 1400000,
        [CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE] = 1200000,
        [CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH] = 256,
        [CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE] = 4 << 20,
        [CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING] = 1,
        [CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY] = 1,
        [CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED] = 1,
        [CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT] = 2,
        [CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED] = 1,
        [CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED] = 1,
    };
    NEEDS_DEVICE(device);
    if (attribute < 1 || attribute >= CU_DEVICE_ATTRIBUTE_MAX) return CUDA_ERROR_INVALID_VALUE;
    *value = values[attribute];
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = gpu_capability() / 10;
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = gpu_capability() % 10;
    if (attribute == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID) *value = gpu_bus(visible[device]);
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_MODE && gpu_is_exclusive()) *value = CU_COMPUTEMODE_EXCLUSIVE_PROCESS;
    return CUDA_SUCCESS;
}

/* The header renamed cuDeviceGetUuid to cuDeviceGetUuid_v2. This is the first version. */
#undef cuDeviceGetUuid
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) { return cuDeviceGetUuid_v2(uuid, device); }
