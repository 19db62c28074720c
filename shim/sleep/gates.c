/* Makes a thread wait while the process is asleep, before any call that could touch or take GPU memory. */
#include "layer.h"
#include <fnmatch.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* The names for which cuGetProcAddress gives a gate. gated_symbols.h lists their symbols. */
#define GATED                                                                                                          \
    "cu@(Launch*|Memcpy*|Memset*|GraphLaunch|GraphUpload|MemBatchDecompressAsync|MemPrefetch*|"                        \
    "MemAlloc@(Managed|Pitch|Async|FromPoolAsync)|?(Mipmapped)Array?(3D)Create|Pointer*|MemGetAddressRange|"           \
    "Stream@(WaitValue*|WriteValue*|BatchMemOp|BeginCapture*|EndCapture))"

enum { SPARE_GATES = 512, DRAIN_MILLISECONDS = 1000 };

static atomic_bool is_closed, has_ungated_function;
static atomic_int inside_count, waiting_count, capture_count;
static _Atomic uint64_t last_use_milliseconds;
static pthread_mutex_t gate_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t opened = PTHREAD_COND_INITIALIZER;

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    return time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

/* A thread counts itself and then looks, and `close_gates` does the reverse. So at least one sees the other. */
void enter_gate(void) {
    for (inside_count++; is_closed; inside_count++) {
        inside_count--;
        pthread_mutex_lock(&gate_mutex);
        waiting_count++;
        while (is_closed) pthread_cond_wait(&opened, &gate_mutex);
        last_use_milliseconds = now();
        waiting_count--;
        pthread_mutex_unlock(&gate_mutex);
    }
}

void leave_gate(int *unused) {
    atomic_store_explicit(&last_use_milliseconds, now(), memory_order_relaxed);
    inside_count--;
}

/* Returns false, with the gates open, if a thread stays in a call or is capturing a graph, which a sleep would break.
 */
bool close_gates(void) {
    is_closed = true;
    for (int waited = 0; inside_count && waited < DRAIN_MILLISECONDS; waited++) usleep(1000);
    if (!inside_count && !capture_count && !has_ungated_function) return true;
    open_gates();
    return false;
}

void open_gates(void) {
    pthread_mutex_lock(&gate_mutex);
    is_closed = false;
    pthread_cond_broadcast(&opened);
    pthread_mutex_unlock(&gate_mutex);
}

/* For a forked child, which has no other thread. */
void reset_gates(void) { is_closed = false; }

int waiting_threads(void) { return waiting_count; }

uint64_t last_use(void) { return inside_count || capture_count ? now() : last_use_milliseconds; }

/* A gate passes on twelve words. No gated function takes more, or takes a float, and any further ones are ignored. */

typedef uintptr_t W;
#define PARAMETERS W a, W b, W c, W d, W e, W f, W g, W h, W i, W j, W k, W l
#define ARGUMENTS a, b, c, d, e, f, g, h, i, j, k, l

struct gate {
    CUresult (*target)(PARAMETERS);
    enum { PLAIN, BEGINS_CAPTURE, ENDS_CAPTURE } kind;
};

static struct gate gate_for(const char *name, void *target) {
    if (strstr(name, "BeginCapture")) return (struct gate){target, BEGINS_CAPTURE};
    return (struct gate){target, strstr(name, "EndCapture") ? ENDS_CAPTURE : PLAIN};
}

__attribute__((noinline)) static CUresult pass(PARAMETERS, const struct gate *through) {
    STAY_AWAKE();
    CUresult status = through->target(ARGUMENTS);
    bool has_failed_capture =
        status == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED || status == CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
    if (through->kind == BEGINS_CAPTURE && status == CUDA_SUCCESS) capture_count++;
    if (through->kind == ENDS_CAPTURE && (status == CUDA_SUCCESS || has_failed_capture)) capture_count--;
    return status;
}

/* The gates that are reached by linking and by dlsym. Their C names differ, since some are declared in cuda_api.h. */

#define SYMBOL(name)                                                                                                   \
    static struct gate gate_##name;                                                                                    \
    __attribute__((visibility("default"))) CUresult pass_##name(PARAMETERS) __asm__(#name);                            \
    CUresult pass_##name(PARAMETERS) { return pass(ARGUMENTS, &gate_##name); }
#include "gated_symbols.h"
#undef SYMBOL

__attribute__((constructor)) static void find_targets(void) {
#define SYMBOL(name) gate_##name = gate_for(#name, find_next(#name));
#include "gated_symbols.h"
}

/* The gates that cuGetProcAddress hands out, so that a function of a later CUDA gets one too. */

static struct gate spare_gates[SPARE_GATES];

/* These count in octal. */
// clang-format off
#define TIMES_8(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7)
#define TIMES_64(X, n) TIMES_8(X, n##0) TIMES_8(X, n##1) TIMES_8(X, n##2) TIMES_8(X, n##3) \
                       TIMES_8(X, n##4) TIMES_8(X, n##5) TIMES_8(X, n##6) TIMES_8(X, n##7)
#define EACH_SPARE(X) TIMES_64(X, 00) TIMES_64(X, 01) TIMES_64(X, 02) TIMES_64(X, 03) \
                      TIMES_64(X, 04) TIMES_64(X, 05) TIMES_64(X, 06) TIMES_64(X, 07)
// clang-format on

#define DEFINE(n)                                                                                                      \
    static CUresult spare_##n(PARAMETERS) { return pass(ARGUMENTS, &spare_gates[n]); }
EACH_SPARE(DEFINE)
#define ADDRESS(n) spare_##n,
static void *const spare_functions[SPARE_GATES] = {EACH_SPARE(ADDRESS)};

void *wrap_other_function(const char *name, void *function) {
    if (fnmatch(GATED, name, FNM_EXTMATCH)) return function;
    LOCK();
    for (int index = 0; index < SPARE_GATES; index++) {
        if (!spare_gates[index].target) spare_gates[index] = gate_for(name, function);
        if (spare_gates[index].target == function) return spare_functions[index];
    }
    has_ungated_function = true;
    return function;
}
