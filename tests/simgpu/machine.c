/* The environment is read on every call, so that a process forked from a template sees its own test's GPUs. */
#include "simgpu.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static uint64_t mebibytes(const char *variable, uint64_t fallback) {
    const char *text = getenv(variable);
    return (text ? strtoull(text, NULL, 10) : fallback) << 20;
}

uint64_t gpu_total(int gpu) {
    const char *sizes = getenv("SIMGPU_MIB");
    for (int skipped = 0; sizes && skipped < gpu; skipped++) {
        sizes = strchr(sizes, ',');
        if (sizes) sizes++;
    }
    return sizes ? strtoull(sizes, NULL, 10) << 20 : 0;
}

int gpu_count(void) {
    int count = 0;
    while (count < MAX_GPUS && gpu_total(count))
        count++;
    return count;
}

uint64_t gpu_reserved(void) { return mebibytes("SIMGPU_RESERVED_MIB", 200); }
uint64_t gpu_context_cost(void) { return mebibytes("SIMGPU_CONTEXT_MIB", 300); }
uint64_t gpu_graphics(int gpu) { return gpu ? 0 : mebibytes("SIMGPU_GRAPHICS_MIB", 0); }
int gpu_capability(void) { return 10 * atof(getenv("SIMGPU_CAPABILITY") ?: "8.0") + 0.5; }
bool gpu_is_refused(int gpu) { return gpu == atoi(getenv("SIMGPU_REFUSED") ?: "-1"); }
bool gpu_is_exclusive(void) { return getenv("SIMGPU_EXCLUSIVE") != NULL; }
int gpu_bus(int gpu) { return 0xf0 + gpu; }

void gpu_name(int gpu, char *out, size_t room) { snprintf(out, room, "Simulated %d MiB", (int)(gpu_total(gpu) >> 20)); }

void gpu_uuid(int gpu, char out[16]) { memset(out, 0xaa + 0x11 * gpu, 16); }

void gpu_uuid_text(int gpu, char *out, size_t room) {
    char uuid[16];
    gpu_uuid(gpu, uuid);
    size_t length = snprintf(out, room, "GPU-");
    for (int i = 0; i < 16 && length < room; i++) {
        bool dash = i == 4 || i == 6 || i == 8 || i == 10;
        length += snprintf(out + length, room - length, dash ? "-%02x" : "%02x", (unsigned char)uuid[i]);
    }
}
