/* What the parts of libcuda.so.1 share. */
#pragma once
#include "../simgpu.h"
#include <cuda.h>
#include <pthread.h>

#pragma GCC visibility push(hidden)

#define GRANULE (2ull << 20)
#define ROUND_UP(n, unit) (((n) + (unit) - 1) / (unit) * (unit))

/* Every entry point starts with one of these, which also writes the trace. */
#define NEEDS_INIT()                                                                                                   \
    trace(__func__);                                                                                                   \
    if (!is_initialised()) return CUDA_ERROR_NOT_INITIALIZED
#define NEEDS_DEVICE(device)                                                                                           \
    NEEDS_INIT();                                                                                                      \
    if (gpu_of_device(device) < 0) return CUDA_ERROR_INVALID_DEVICE
#define NEEDS_CONTEXT()                                                                                                \
    NEEDS_INIT();                                                                                                      \
    if (!current_context()) return CUDA_ERROR_INVALID_CONTEXT

/* Holds the driver's one lock until the end of the enclosing block. */
extern pthread_mutex_t driver_mutex;
static inline void release_driver_lock(int *unused) { pthread_mutex_unlock(&driver_mutex); }
#define LOCK_DRIVER() __attribute__((cleanup(release_driver_lock))) int lock_ = pthread_mutex_lock(&driver_mutex)

/* devices.c. A "device" is an index among the visible GPUs; a "gpu" is one among all of the machine's. */
bool is_initialised(void);
int gpu_of_device(CUdevice device);
CUdevice device_of_gpu(int gpu);

/* contexts.c */
struct CUctx_st {
    CUdevice device;
    int references, record;
    unsigned flags;
};
CUcontext current_context(void);

/* queue.c */
struct CUstream_st {
    unsigned flags;
    CUcontext context;
};

typedef struct Work {
    CUstream stream;
    bool (*run)(const struct Work *); /* Null for work that only marks a place in its stream. */
    CUdeviceptr target, source;
    size_t size, width;
    unsigned value;
    uint64_t awaited; /* Work on any stream that must be finished first. */
    uint64_t serial;
    struct Work *next;
} Work;

uint64_t queue_work(Work work); /* Its serial. */
void finish_work(uint64_t serial);
CUresult finish_stream(CUstream stream);
CUresult finish_all_work(void);
CUresult context_fault(void);

/* capture.c. Each says whether such a call is forbidden now, and if so invalidates the capture. */
bool breaks_any_capture(void);
bool breaks_a_global_capture(void);
bool use_breaks_a_capture(CUstream stream);
/* This one only asks. */
bool is_captured(CUstream stream);

/* addresses.c */
typedef struct {
    int fd, record, references;
    size_t size;
    CUmemAllocationProp properties;
} Physical;

typedef struct Range {
    struct Range *next;
    CUdeviceptr base;
    size_t size;
    Physical *memory;  /* Null for a bare reservation and for pinned host memory. */
    CUcontext context; /* Null for a pool's memory, and for that mapped with cuMemMap. */
    int access;
} Range;

extern Range *reservations, *mappings, *pinned; /* Each is sorted by address. */
bool addresses_init(void);
bool is_device_address(CUdeviceptr address);
Range *range_at(Range *list, CUdeviceptr address);
void range_insert(Range **list, Range range);
void range_erase(Range **list, Range *range);
CUdeviceptr reserve_addresses(size_t size, size_t alignment);
Physical *physical_create(CUdevice device, size_t size);
Physical *physical_import(int fd);
void physical_release(Physical *memory);
void map_range(Range range);
void unmap_range(Range *range);
bool is_mapped(CUdeviceptr address, size_t size, int access);
char *host_view(CUdeviceptr address, size_t size, int access);

/* memory.c. These need the driver's lock. */
CUresult allocate_range(CUdeviceptr *address, size_t size, CUdevice device, CUcontext context);
void free_range(Range *range);

/* pools.c */
bool free_to_pool(CUdeviceptr address); /* False if it is from no pool. */
void shrink_pools(void);                /* The host has synchronised. */

#pragma GCC visibility pop
