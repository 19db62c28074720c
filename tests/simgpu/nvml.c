/* libnvidia-ml.so.1: a read-only view of the ledger. $SIMGPU_NVML names a way for it to misbehave. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include "simgpu.h"
#include <nvml.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FOREIGN_PIDS_START = 5000000, DISPLAY_SERVER_PID = 4999999 }; /* Above any pid that Linux gives. */

static bool has_fault(const char *name) {
    const char *fault = getenv("SIMGPU_NVML");
    return fault && !strcmp(fault, name);
}

static nvmlReturn_t state(void) {
    if (!gpu_count()) return NVML_ERROR_DRIVER_NOT_LOADED;
    return has_fault("denied") ? NVML_ERROR_NO_PERMISSION : NVML_SUCCESS;
}

/* A handle is the GPU's number plus one, since it must not be null. */
static int gpu_of(nvmlDevice_t device) { return (intptr_t)device - 1; }

nvmlReturn_t nvmlInit_v2(void) { return state(); }
nvmlReturn_t nvmlInitWithFlags(unsigned flags) { return state(); }
nvmlReturn_t nvmlShutdown(void) { return NVML_SUCCESS; }
const char *nvmlErrorString(nvmlReturn_t error) { return "simulated NVML error"; }

nvmlReturn_t nvmlSystemGetDriverVersion(char *text, unsigned room) {
    /* A card's context costs the same for as long as its driver stays the same. */
    snprintf(text, room, "580.0.%d", (int)(gpu_context_cost() >> 20));
    return state();
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *version) {
    *version = DRIVER_VERSION;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    *count = gpu_count();
    return state();
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
    if (index >= (unsigned)gpu_count()) return NVML_ERROR_INVALID_ARGUMENT;
    /* Nothing promises that NVML's order is the PCI order. */
    *device = (nvmlDevice_t)(intptr_t)(has_fault("reversed") ? gpu_count() - index : index + 1);
    return gpu_is_refused(gpu_of(*device)) ? NVML_ERROR_NO_PERMISSION : state();
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *id, nvmlDevice_t *device) {
    unsigned bus;
    if (sscanf(id, "%*x:%x", &bus) != 1) return NVML_ERROR_INVALID_ARGUMENT;
    *device = (nvmlDevice_t)(intptr_t)(bus - gpu_bus(0) + 1);
    return state();
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *text, unsigned room) {
    gpu_name(gpu_of(device), text, room);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *text, unsigned room) {
    gpu_uuid_text(gpu_of(device), text, room);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *info) {
    *info = (nvmlPciInfo_t){.bus = gpu_bus(gpu_of(device))};
    snprintf(info->busId, sizeof info->busId, "00000000:%02X:00.0", info->bus);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t device, nvmlComputeMode_t *mode) {
    *mode = gpu_is_exclusive() ? NVML_COMPUTEMODE_EXCLUSIVE_PROCESS : NVML_COMPUTEMODE_DEFAULT;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int *major, int *minor) {
    *major = gpu_capability() / 10;
    *minor = gpu_capability() % 10;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetDisplayActive(nvmlDevice_t device, nvmlEnableState_t *active) {
    *active = gpu_graphics(gpu_of(device)) && !getenv("SIMGPU_HEADLESS") ? NVML_FEATURE_ENABLED : NVML_FEATURE_DISABLED;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending) {
    *current = *pending = NVML_DEVICE_MIG_ENABLE;
    return has_fault("mig") ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetCurrPcieLinkGeneration(nvmlDevice_t device, unsigned *generation) {
    *generation = 4;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCurrPcieLinkWidth(nvmlDevice_t device, unsigned *width) {
    *width = 16;
    return NVML_SUCCESS;
}

/* These cards have no NVLink and belong to no fabric. */

nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t device, nvmlGpuFabricInfoV_t *info) {
    info->state = NVML_GPU_FABRIC_STATE_NOT_SUPPORTED;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *fields) {
    for (int i = 0; i < count; i++) {
        fields[i].nvmlReturn =
            fields[i].fieldId == NVML_FI_DEV_NVLINK_LINK_COUNT ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
        fields[i].valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
        fields[i].value.uiVal = 0;
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    if (has_fault("no-memory")) return NVML_ERROR_NOT_SUPPORTED;
    if (has_fault("mig")) return NVML_ERROR_NO_PERMISSION;
    Usage usage = ledger_usage(gpu_of(device));
    if (usage.is_unknown) return NVML_ERROR_OPERATING_SYSTEM;
    memory->reserved = gpu_reserved();
    memory->total = gpu_total(gpu_of(device)) + memory->reserved;
    memory->used = usage.used;
    memory->free = memory->total - memory->reserved - memory->used;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    nvmlMemory_v2_t split = {0};
    nvmlReturn_t status = nvmlDeviceGetMemoryInfo_v2(device, &split);
    *memory = (nvmlMemory_t){.total = split.total, .free = split.free, .used = split.used + split.reserved};
    return status;
}

static nvmlReturn_t list(Usage usage, unsigned *count, nvmlProcessInfo_t *rows) {
    if (usage.is_unknown) return NVML_ERROR_OPERATING_SYSTEM;
    unsigned room = *count;
    *count = has_fault("hidden") ? 0 : usage.count;
    if (*count > room) return NVML_ERROR_INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++) {
        rows[i] = (nvmlProcessInfo_t){.pid = usage.holders[i].pid, .usedGpuMemory = usage.holders[i].bytes};
        if (has_fault("foreign-pids")) rows[i].pid += FOREIGN_PIDS_START;
        if (has_fault("no-usage")) rows[i].usedGpuMemory = (unsigned long long)NVML_VALUE_NOT_AVAILABLE;
        if (has_fault("pid-1")) rows[i] = (nvmlProcessInfo_t){.pid = 1, .usedGpuMemory = usage.used};
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *rows) {
    return list(ledger_usage(gpu_of(device)), count, rows);
}

nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *rows) {
    uint64_t bytes = gpu_graphics(gpu_of(device));
    return list((Usage){.used = bytes, .count = bytes > 0, .holders = {{DISPLAY_SERVER_PID, bytes}}}, count, rows);
}

nvmlReturn_t nvmlDeviceGetMPSComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *rows) {
    return list((Usage){0}, count, rows);
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_v1_t *rows) {
    nvmlProcessInfo_t newer[MAX_PROCESSES];
    nvmlReturn_t status = nvmlDeviceGetComputeRunningProcesses_v3(device, count, newer);
    for (unsigned i = 0; status == NVML_SUCCESS && i < *count; i++) {
        rows[i] = (nvmlProcessInfo_v1_t){newer[i].pid, newer[i].usedGpuMemory};
    }
    return status;
}
