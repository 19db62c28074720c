/* What both layers of the shim use to reach the library behind them. A layer defines HOOKS and CALLS first.
 *
 * The rows of both lists have a function's name for cuGetProcAddress, the suffix of its symbol, and the version of CUDA
 * that introduced it. */
#pragma once
#include "cuda_api.h"
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

enum { MAX_DEVICES = 64 };

#define GRANULE ((uint64_t)2 << 20)
#define ROUND_UP(bytes, unit) (((bytes) + (unit) - 1) / (unit) * (unit))

static inline uint64_t min(uint64_t a, uint64_t b) { return a < b ? a : b; }

/* The next library's own functions. */
#define FIELD(name, suffix, version) __typeof__(name##suffix) *name##suffix;
extern struct driver {
    HOOKS(FIELD)
    CALLS(FIELD)
} driver;

/* Holds the layer's one mutex until the end of the block. */
extern pthread_mutex_t mutex;
static inline void unlock(int *unused) { pthread_mutex_unlock(&mutex); }
#define LOCK() __attribute__((cleanup(unlock), unused)) int lock = pthread_mutex_lock(&mutex)

/* Returns a function of the next library, or one that gives "not supported". */
void *find_next(const char *symbol);
/* Returns null if it is not active. This does not create it. */
CUcontext primary_context(CUdevice device);

/* Each layer defines these. */
void forget_parent(void);
void *wrap_other_function(const char *name, void *function); /* For an answer of cuGetProcAddress that has no hook. */
