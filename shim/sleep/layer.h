/* The shim's sleep layer: it moves a process's GPU memory to the host and back, and keeps the addresses.
 *
 *     program --> this layer --> the cap layer --> NVIDIA's driver
 *                     ^-- requests to sleep and to wake, on a socket (control.c)
 *
 * Only a process that may sleep loads it, since every launch and copy passes through one of its gates.
 */
#pragma once

#define HOOKS(X)                                                                                                       \
    X(cuGetProcAddress, , 11030)                                                                                       \
    X(cuGetProcAddress, _v2, 12000)                                                                                    \
    X(cuMemAlloc, _v2, 3020)                                                                                           \
    X(cuMemFree, _v2, 3020)                                                                                            \
    X(cuMemFreeAsync, , 11020)                                                                                         \
    X(cuMemFreeAsync, _ptsz, 11020)                                                                                    \
    X(cuDevicePrimaryCtxRelease, _v2, 11000)                                                                           \
    X(cuDevicePrimaryCtxRelease, , 7000)                                                                               \
    X(cuDevicePrimaryCtxReset, _v2, 11000)                                                                             \
    X(cuDevicePrimaryCtxReset, , 7000)                                                                                 \
    X(cuMemCreate, , 10020)                                                                                            \
    X(cuMemRetainAllocationHandle, , 11000)                                                                            \
    X(cuMemRelease, , 10020)                                                                                           \
    X(cuMemMap, , 10020)                                                                                               \
    X(cuMemUnmap, , 10020)                                                                                             \
    X(cuMemSetAccess, , 10020)                                                                                         \
    X(cuMemGetAllocationPropertiesFromHandle, , 10020)                                                                 \
    X(cuMemExportToShareableHandle, , 10020)                                                                           \
    X(cuMemGetHandleForAddressRange, , 11070)                                                                          \
    X(cuMemMapArrayAsync, , 11010)                                                                                     \
    X(cuMemMapArrayAsync, _ptsz, 11010)                                                                                \
    X(cuMulticastBindMem, , 12010)                                                                                     \
    X(cuMulticastBindAddr, , 12010)

#define CALLS(X)                                                                                                       \
    X(cuDeviceGetCount, , 2000)                                                                                        \
    X(cuDeviceCanAccessPeer, , 4000)                                                                                   \
    X(cuDevicePrimaryCtxGetState, , 7000)                                                                              \
    X(cuDevicePrimaryCtxRetain, , 7000)                                                                                \
    X(cuCtxGetCurrent, , 4000)                                                                                         \
    X(cuCtxSetCurrent, , 4000)                                                                                         \
    X(cuCtxGetDevice, , 2000)                                                                                          \
    X(cuCtxPushCurrent, _v2, 4000)                                                                                     \
    X(cuCtxPopCurrent, _v2, 4000)                                                                                      \
    X(cuCtxSynchronize, , 2000)                                                                                        \
    X(cuStreamSynchronize, , 2000)                                                                                     \
    X(cuMemcpyAsync, , 4000)                                                                                           \
    X(cuMemHostAlloc, , 2020)                                                                                          \
    X(cuMemAddressReserve, , 10020)                                                                                    \
    X(cuMemAddressFree, , 10020)                                                                                       \
    X(cuMemGetAllocationGranularity, , 10020)

#include "../driver.h"
#include <stdatomic.h>
#include <sys/queue.h>

/* memory.c: the records, which need the mutex. */

/* Physical memory. The program's handle is the address of this record, since the driver's changes at each wake. */
struct memory {
    CUmemHandle handle; /* The driver's, or 0 while it is asleep. */
    size_t bytes;
    CUmemProperties properties;
    int reference_count; /* The program's handles, and the mappings. */
    bool must_stay;      /* Something outside the records refers to it. */
    char *host_copy;     /* Null unless it is asleep, or on its way there. */
    CUdeviceptr view;    /* During a move, an address at which all of it is mapped. */
    bool has_own_view;   /* The view is no mapping of the program's. */
    LIST_ENTRY(memory) link;
};

struct mapping {
    CUdeviceptr address;
    size_t bytes, offset;
    struct memory *memory; /* Null for memory that this layer did not create. */
    bool is_block;         /* It stands for a block from cuMemAlloc. */
    unsigned char access[MAX_DEVICES];
    LIST_ENTRY(mapping) link;
};

extern LIST_HEAD(memories, memory) memories;
extern LIST_HEAD(mappings, mapping) mappings;
/* Whether a socket is being served. Without that, as in a worker's children, new memory is the driver's own. */
extern atomic_bool is_enabled;

CUresult create_memory(struct memory **memory, size_t bytes, const CUmemProperties *properties);
CUresult map_memory(struct mapping wanted, CUmemHandle handle);
CUresult unmap_range(CUdeviceptr address, size_t bytes);
CUresult restore_access(const struct mapping *mapping);
void drop_reference(struct memory *memory);

/* blocks.c */
bool get_primary_device(CUdevice *device);

/* gates.c */
void enter_gate(void);
void leave_gate(int *unused);
/* Waits while the process is asleep, and keeps it awake until the end of the block. It comes before the mutex. */
#define STAY_AWAKE() __attribute__((cleanup(leave_gate), unused)) int gate = (enter_gate(), 0)
bool close_gates(void);
void open_gates(void);
void reset_gates(void);
int waiting_threads(void);
uint64_t last_use(void); /* In milliseconds of the monotonic clock. */

/* moves.c. All but `synchronize` need the mutex. */
uint64_t movable_bytes(void);
CUresult move_to_host(void);
CUresult move_to_gpu(void);
CUresult synchronize(CUcontext context);
void forget_buffer(CUcontext ended);
