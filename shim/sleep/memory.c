/* The hooks for virtual memory. They record what a wake must rebuild, and give the program handles that outlast it. */
#include "layer.h"
#include <stdlib.h>
#include <sys/mman.h>

struct memories memories;
struct mappings mappings;

#define EACH_OVERLAP(mapping, start, size)                                                                             \
    for (struct mapping *mapping = LIST_FIRST(&mappings), *next; mapping && (next = LIST_NEXT(mapping, link), true);   \
         mapping = next)                                                                                               \
        if (mapping->address < (start) + (size) && (start) < mapping->address + mapping->bytes)

/* The records. All of these need the mutex. */

/* Returns null for a handle that is the driver's own, such as an imported one. */
static struct memory *find_memory(CUmemHandle handle) {
    struct memory *memory;
    LIST_FOREACH(memory, &memories, link) {
        if ((uintptr_t)memory == handle) break;
    }
    return memory;
}

CUresult create_memory(struct memory **created, size_t bytes, const CUmemProperties *properties) {
    struct memory *memory = malloc(sizeof *memory);
    if (!memory) return CUDA_ERROR_OUT_OF_MEMORY;
    *memory = (struct memory){.bytes = bytes, .properties = *properties, .reference_count = 1};
    CUresult status = driver.cuMemCreate(&memory->handle, bytes, properties, 0);
    if (status != CUDA_SUCCESS) {
        free(memory);
        return status;
    }
    LIST_INSERT_HEAD(&memories, memory, link);
    *created = memory;
    return status;
}

/* The driver's handle is kept until the last mapping has gone, since a sleep must release it. */
void drop_reference(struct memory *memory) {
    if (!memory || --memory->reference_count) return;
    if (memory->handle) driver.cuMemRelease(memory->handle);
    if (memory->host_copy) munmap(memory->host_copy, memory->bytes);
    LIST_REMOVE(memory, link);
    free(memory);
}

CUresult map_memory(struct mapping wanted, CUmemHandle handle) {
    struct mapping *mapping = malloc(sizeof *mapping);
    if (!mapping) return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult status = driver.cuMemMap(wanted.address, wanted.bytes, wanted.offset, handle, 0);
    if (status != CUDA_SUCCESS) {
        free(mapping);
        return status;
    }
    *mapping = wanted;
    if (mapping->memory) mapping->memory->reference_count++;
    LIST_INSERT_HEAD(&mappings, mapping, link);
    return status;
}

static bool is_asleep(const struct mapping *mapping) { return mapping->memory && !mapping->memory->handle; }

/* The driver knows nothing of a mapping that is asleep, so then it is given the others one by one. */
CUresult unmap_range(CUdeviceptr address, size_t bytes) {
    bool is_any_asleep = false;
    EACH_OVERLAP(mapping, address, bytes) is_any_asleep |= is_asleep(mapping);
    CUresult status = is_any_asleep ? CUDA_SUCCESS : driver.cuMemUnmap(address, bytes);
    if (status != CUDA_SUCCESS) return status;
    EACH_OVERLAP(mapping, address, bytes) {
        if (is_any_asleep && !is_asleep(mapping)) driver.cuMemUnmap(mapping->address, mapping->bytes);
        drop_reference(mapping->memory);
        LIST_REMOVE(mapping, link);
        free(mapping);
    }
    return status;
}

CUresult restore_access(const struct mapping *mapping) {
    CUmemAccess rules[MAX_DEVICES];
    size_t count = 0;
    for (CUdevice device = 0; device < MAX_DEVICES; device++) {
        if (!mapping->access[device]) continue;
        rules[count++] = (CUmemAccess){CU_MEM_LOCATION_TYPE_DEVICE, device, mapping->access[device]};
    }
    return count ? driver.cuMemSetAccess(mapping->address, mapping->bytes, rules, count) : CUDA_SUCCESS;
}

/* The hooks */

static bool is_on_gpu(int location_type, int location_id) {
    return location_type == CU_MEM_LOCATION_TYPE_DEVICE && (unsigned)location_id < MAX_DEVICES;
}

CUresult cuMemCreate(CUmemHandle *handle, size_t bytes, const CUmemProperties *properties, CUflags flags) {
    STAY_AWAKE();
    if (!is_enabled || !handle || !properties || flags ||
        !is_on_gpu(properties->location_type, properties->location_id)) {
        return driver.cuMemCreate(handle, bytes, properties, flags);
    }
    LOCK();
    struct memory *memory;
    CUresult status = create_memory(&memory, bytes, properties);
    if (status != CUDA_SUCCESS) return status;
    CUdevice device;
    memory->must_stay = !driver.cuCtxGetDevice(&device) && !get_primary_device(&device); /* A library's own context. */
    *handle = (uintptr_t)memory;
    return status;
}

CUresult cuMemRelease(CUmemHandle handle) {
    LOCK();
    struct memory *memory = find_memory(handle);
    if (!memory) return driver.cuMemRelease(handle);
    drop_reference(memory);
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemHandle *handle, void *address) {
    LOCK();
    EACH_OVERLAP(mapping, (uintptr_t)address, 1) {
        if (mapping->is_block) return CUDA_ERROR_INVALID_VALUE; /* Libraries tell the two kinds apart by this. */
        if (!mapping->memory) break;
        mapping->memory->reference_count++;
        *handle = (uintptr_t)mapping->memory;
        return CUDA_SUCCESS;
    }
    return driver.cuMemRetainAllocationHandle(handle, address);
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemProperties *properties, CUmemHandle handle) {
    STAY_AWAKE();
    LOCK();
    struct memory *memory = find_memory(handle);
    return driver.cuMemGetAllocationPropertiesFromHandle(properties, memory ? memory->handle : handle);
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset, CUmemHandle handle, CUflags flags) {
    STAY_AWAKE();
    LOCK();
    struct memory *memory = find_memory(handle);
    struct mapping wanted = {.address = address, .bytes = bytes, .offset = offset, .memory = memory};
    return flags ? CUDA_ERROR_INVALID_VALUE : map_memory(wanted, memory ? memory->handle : handle);
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
    LOCK();
    return unmap_range(address, bytes);
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccess *rules, size_t count) {
    STAY_AWAKE();
    LOCK();
    CUresult status = driver.cuMemSetAccess(address, bytes, rules, count);
    if (status != CUDA_SUCCESS) return status;
    EACH_OVERLAP(mapping, address, bytes) {
        for (const CUmemAccess *rule = rules; rule < rules + count; rule++) {
            if (is_on_gpu(rule->location_type, rule->location_id)) {
                mapping->access[rule->location_id] = rule->flags;
            } else if (mapping->memory) {
                mapping->memory->must_stay = true; /* The host can touch it, and passes no gate. */
            }
        }
    }
    return status;
}

/* Each of the rest lets something else refer to the memory, which can then never move. */

/* Returns the driver's handle. */
static CUmemHandle keep_on_gpu(CUmemHandle handle) {
    LOCK();
    struct memory *memory = find_memory(handle);
    if (!memory) return handle;
    memory->must_stay = true;
    return memory->handle;
}

static CUdeviceptr keep_range_on_gpu(CUdeviceptr address, size_t bytes) {
    LOCK();
    EACH_OVERLAP(mapping, address, bytes) {
        if (mapping->memory) mapping->memory->must_stay = true;
    }
    return address;
}

CUresult cuMemExportToShareableHandle(void *exported, CUmemHandle handle, int type, CUflags flags) {
    STAY_AWAKE();
    return driver.cuMemExportToShareableHandle(exported, keep_on_gpu(handle), type, flags);
}

CUresult cuMemGetHandleForAddressRange(void *exported, CUdeviceptr address, size_t bytes, int type, CUflags flags) {
    STAY_AWAKE();
    return driver.cuMemGetHandleForAddressRange(exported, keep_range_on_gpu(address, bytes), bytes, type, flags);
}

CUresult cuMulticastBindMem(CUmemHandle group, size_t place, CUmemHandle handle, size_t offset, size_t bytes,
                            CUflags flags) {
    STAY_AWAKE();
    return driver.cuMulticastBindMem(group, place, keep_on_gpu(handle), offset, bytes, flags);
}

CUresult cuMulticastBindAddr(CUmemHandle group, size_t place, CUdeviceptr address, size_t bytes, CUflags flags) {
    STAY_AWAKE();
    return driver.cuMulticastBindAddr(group, place, keep_range_on_gpu(address, bytes), bytes, flags);
}

CUresult cuMemMapArrayAsync(CUarrayMapInfo *list, unsigned count, CUstream stream) {
    STAY_AWAKE();
    CUarrayMapInfo *translated = calloc(count ?: 1, sizeof *translated);
    if (!translated) return CUDA_ERROR_OUT_OF_MEMORY;
    for (unsigned index = 0; list && index < count; index++) {
        translated[index] = list[index];
        translated[index].handle = keep_on_gpu(list[index].handle);
    }
    CUresult status = driver.cuMemMapArrayAsync(translated, count, stream);
    free(translated);
    return status;
}

CUresult cuMemMapArrayAsync_ptsz(CUarrayMapInfo *list, unsigned count, CUstream stream) {
    return cuMemMapArrayAsync(list, count, stream ?: CU_STREAM_PER_THREAD);
}
