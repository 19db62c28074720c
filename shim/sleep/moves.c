/* Moves memory to the host and back. Either move is undone if it fails.
 *
 * The bytes pass through one pinned buffer. Several threads each copy through a slice of it, because a single thread's
 * memcpy is slower than the bus.
 */
#include "layer.h"
#include <string.h>
#include <sys/mman.h>

enum { COPIERS = 8, SLICE_BYTES = 4 << 20 };

#define EACH_MOVING(memory)                                                                                            \
    for (struct memory *memory = LIST_FIRST(&memories); memory; memory = LIST_NEXT(memory, link))                      \
        if (memory->host_copy)
#define EACH_MAPPING_OF_MOVING(mapping)                                                                                \
    for (struct mapping *mapping = LIST_FIRST(&mappings); mapping; mapping = LIST_NEXT(mapping, link))                 \
        if (mapping->memory && mapping->memory->host_copy)

static char *buffer;
static CUcontext buffer_context;

void forget_buffer(CUcontext ended) {
    if (ended == buffer_context) buffer = NULL;
}

CUresult synchronize(CUcontext context) {
    if (!context) return CUDA_SUCCESS;
    CUresult status = driver.cuCtxPushCurrent_v2(context);
    if (status != CUDA_SUCCESS) return status;
    status = driver.cuCtxSynchronize();
    driver.cuCtxPopCurrent_v2(&context);
    return status;
}

/* Copying */

/* The copiers take the next piece from here. */
struct cursor {
    pthread_mutex_t mutex;
    struct memory *memory;
    size_t offset;
    int next_slice;
    bool is_to_host;
    CUresult status;
    CUcontext contexts[MAX_DEVICES];
};

/* Reports the last piece's status. Returns null once there is no further piece, or one has failed. */
static struct memory *take_piece(struct cursor *cursor, size_t *offset, CUresult status) {
    pthread_mutex_lock(&cursor->mutex);
    cursor->status = cursor->status ?: status;
    while (cursor->memory && (!cursor->memory->host_copy || cursor->offset >= cursor->memory->bytes)) {
        cursor->memory = LIST_NEXT(cursor->memory, link);
        cursor->offset = 0;
    }
    struct memory *memory = cursor->status ? NULL : cursor->memory;
    *offset = cursor->offset;
    cursor->offset += SLICE_BYTES;
    pthread_mutex_unlock(&cursor->mutex);
    return memory;
}

static CUresult copy_and_wait(CUdeviceptr target, CUdeviceptr source, size_t bytes) {
    return driver.cuMemcpyAsync(target, source, bytes, CU_STREAM_PER_THREAD)
               ?: driver.cuStreamSynchronize(CU_STREAM_PER_THREAD);
}

static void *copy_pieces(void *argument) {
    struct cursor *cursor = argument;
    char *slice = buffer + __atomic_fetch_add(&cursor->next_slice, 1, __ATOMIC_RELAXED) * SLICE_BYTES;
    CUresult status = CUDA_SUCCESS;
    size_t offset;
    for (struct memory *memory; (memory = take_piece(cursor, &offset, status));) {
        size_t bytes = min(SLICE_BYTES, memory->bytes - offset);
        status = driver.cuCtxSetCurrent(cursor->contexts[memory->properties.location_id]);
        if (cursor->is_to_host) {
            status = status ?: copy_and_wait((uintptr_t)slice, memory->view + offset, bytes);
            memcpy(memory->host_copy + offset, slice, bytes);
        } else {
            memcpy(slice, memory->host_copy + offset, bytes);
            status = status ?: copy_and_wait(memory->view + offset, (uintptr_t)slice, bytes);
        }
    }
    driver.cuCtxSetCurrent(NULL);
    return NULL;
}

static CUresult make_buffer(CUcontext context) {
    if (buffer) return CUDA_SUCCESS;
    void *made = NULL;
    CUresult status = driver.cuCtxSetCurrent(context)
                          ?: driver.cuMemHostAlloc(&made, COPIERS * SLICE_BYTES, CU_MEMHOSTALLOC_PORTABLE);
    buffer = status == CUDA_SUCCESS ? made : NULL;
    buffer_context = context;
    return status;
}

static CUresult copy_all(bool is_to_host) {
    struct cursor cursor = {
        .mutex = PTHREAD_MUTEX_INITIALIZER, .memory = LIST_FIRST(&memories), .is_to_host = is_to_host};
    bool is_any = false;
    EACH_MOVING(memory) {
        CUdevice device = memory->properties.location_id;
        CUcontext *context = &cursor.contexts[device];
        *context = *context ?: primary_context(device);
        /* The program has released it during the sleep. */
        CUresult status = *context ? CUDA_SUCCESS : driver.cuDevicePrimaryCtxRetain(context, device);
        if ((status = status ?: make_buffer(*context))) return status;
        is_any = true;
    }
    if (!is_any) return CUDA_SUCCESS;
    pthread_t helpers[COPIERS - 1];
    int count = 0;
    while (count < COPIERS - 1 && !pthread_create(&helpers[count], NULL, copy_pieces, &cursor)) count++;
    copy_pieces(&cursor);
    while (count) pthread_join(helpers[--count], NULL);
    return cursor.status;
}

/* Gives each memory that can move a view, and returns their bytes. */
uint64_t movable_bytes(void) {
    struct memory *memory;
    struct mapping *mapping;
    LIST_FOREACH(memory, &memories, link) memory->view = 0;
    uint64_t bytes = 0;
    LIST_FOREACH(mapping, &mappings, link) {
        if (!(memory = mapping->memory) || memory->view || memory->must_stay || mapping->bytes != memory->bytes)
            continue;
        if (mapping->access[memory->properties.location_id] != CU_MEM_ACCESS_FLAGS_PROT_READWRITE) continue;
        memory->view = mapping->address;
        bytes += memory->bytes;
    }
    return bytes;
}

static void free_host_copies(void) {
    EACH_MOVING(memory) {
        munmap(memory->host_copy, memory->bytes);
        memory->host_copy = NULL;
    }
}

/* After a failed wake some of it is not there, so errors are ignored. */
static void release_gpu_memory(void) {
    EACH_MAPPING_OF_MOVING(mapping) driver.cuMemUnmap(mapping->address, mapping->bytes);
    EACH_MOVING(memory) {
        if (memory->handle) driver.cuMemRelease(memory->handle);
        memory->handle = 0;
    }
}

static CUresult allocate_host_copies(void) {
    movable_bytes();
    struct memory *memory;
    LIST_FOREACH(memory, &memories, link) {
        if (!memory->view || !primary_context(memory->properties.location_id)) continue;
        void *copy = mmap(NULL, memory->bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (copy == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
        madvise(copy, memory->bytes, MADV_DONTFORK); /* A child would keep it past the wake. */
        madvise(copy, memory->bytes, MADV_HUGEPAGE);
        memory->host_copy = copy;
    }
    return CUDA_SUCCESS;
}

CUresult move_to_host(void) {
    int count = 0;
    CUresult status = CUDA_SUCCESS;
    driver.cuDeviceGetCount(&count);
    for (CUdevice device = 0; device < count; device++) status = status ?: synchronize(primary_context(device));
    status = status ?: allocate_host_copies() ?: copy_all(true);
    (status == CUDA_SUCCESS ? release_gpu_memory : free_host_copies)();
    return status;
}

/* If the program has unmapped it during the sleep and kept its handle, it needs a mapping for the copy. */
static CUresult create_with_view(struct memory *memory) {
    CUmemAccess rule = {CU_MEM_LOCATION_TYPE_DEVICE, memory->properties.location_id,
                        CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemHandle handle;
    CUresult status = driver.cuMemCreate(&handle, memory->bytes, &memory->properties, 0);
    if (status != CUDA_SUCCESS) return status;
    memory->handle = handle;
    if (memory->view) return status;
    memory->has_own_view = !(status = driver.cuMemAddressReserve(&memory->view, memory->bytes, 0, 0, 0));
    return status ?: driver.cuMemMap(memory->view, memory->bytes, 0, handle, 0) ?: driver.cuMemSetAccess(memory->view, memory->bytes, &rule, 1);
}

CUresult move_to_gpu(void) {
    CUresult status = CUDA_SUCCESS;
    movable_bytes();
    EACH_MOVING(memory) status = status ?: create_with_view(memory);
    EACH_MAPPING_OF_MOVING(mapping) {
        status = status ?: driver.cuMemMap(mapping->address, mapping->bytes, mapping->offset, mapping->memory->handle, 0) ?: restore_access(mapping);
    }
    status = status ?: copy_all(false);
    EACH_MOVING(memory) {
        if (!memory->has_own_view) continue;
        driver.cuMemUnmap(memory->view, memory->bytes);
        driver.cuMemAddressFree(memory->view, memory->bytes);
        memory->has_own_view = false;
    }
    (status == CUDA_SUCCESS ? free_host_copies : release_gpu_memory)();
    return status;
}
