/* The shim: a library named libcuda.so.1 that counts a program's GPU memory, and refuses what is past its cap.
 *
 *     program --> the hooks, which are all that the shim exports --> NVIDIA's driver
 *             --> any other function, such as a kernel launch ----->
 *
 * The loader finds the other functions in the driver, since the shim depends on it under a private name.
 * The caps are in shared memory, where coexist/shim/counters.py sets them.
 */
#pragma once
#include "cuda_api.h"
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

/* Stands for memory that is not counted. */
enum { NO_DEVICE = -1 };

#define GRANULE ((uint64_t)2 << 20)
#define ROUND_UP(bytes, unit) (((bytes) + (unit) - 1) / (unit) * (unit))

static inline uint64_t min(uint64_t a, uint64_t b) { return a < b ? a : b; }

/* driver.c: the driver's own functions. */
#define FIELD(name, suffix, version) __typeof__(name##suffix) *name##suffix;
extern struct driver {
    HOOKS(FIELD)
    CALLS(FIELD)
} driver;

/* Holds this process's one mutex until the end of the block. No call that may wait for a kernel is made under it. */
extern pthread_mutex_t mutex;
static inline void unlock(int *unused) { pthread_mutex_unlock(&mutex); }
#define LOCK() __attribute__((cleanup(unlock), unused)) int lock = pthread_mutex_lock(&mutex)

/* counters.c. `charge` and `apply_caps` take the mutex. */
CUresult charge(CUdevice device, uint64_t bytes, uint64_t requested);
void credit(CUdevice device, uint64_t bytes);
void charge_anyway(CUdevice device, uint64_t bytes);
void record_peak(CUdevice device);
void apply_caps(CUdevice device, size_t *free_bytes, size_t *total);
void forget_counters(void);

/* blocks.c */
struct block *take_block(uint64_t key);
CUresult finish_free(struct block *block, CUresult status);

/* pools.c */
void update_pools(void);
void trim_pools(CUdevice device);
