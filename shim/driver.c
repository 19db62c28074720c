/* For either layer: finds the next library's functions, and puts the hooks in their place in the answers of
 * cuGetProcAddress. */
#include "layer.h"
#include <dlfcn.h>
#include <string.h>

struct driver driver;
pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static const struct hook {
    const char *name, *suffix;
    int version;
    void *function;
} hooks[] = {
#define HOOK(name, suffix, version) {#name, #suffix, version, name##suffix},
    HOOKS(HOOK)};

static CUresult not_supported(void) { return CUDA_ERROR_NOT_SUPPORTED; }

static void before_fork(void) { pthread_mutex_lock(&mutex); }
static void after_fork(void) { pthread_mutex_unlock(&mutex); }

static void after_fork_in_child(void) {
    forget_parent();
    after_fork();
}

void *find_next(const char *symbol) {
    void *library = dlopen(NEXT_LIBRARY, RTLD_LAZY | RTLD_NOLOAD), *function = library ? dlsym(library, symbol) : NULL;
    dlerror(); /* An older driver lacks some, which is no error of the program's. */
    return function ?: (void *)not_supported;
}

/* This runs in every program that the shim is preloaded into, so it calls nothing in the driver. */
__attribute__((constructor)) static void find_driver(void) {
#define FIND(name, suffix, version) driver.name##suffix = find_next(#name #suffix);
    HOOKS(FIND)
    CALLS(FIND)
    pthread_atfork(before_fork, after_fork, after_fork_in_child);
}

CUcontext primary_context(CUdevice device) {
    unsigned flags;
    int is_active;
    CUcontext context;
    if (driver.cuDevicePrimaryCtxGetState(device, &flags, &is_active) || !is_active) return NULL;
    if (driver.cuDevicePrimaryCtxRetain(&context, device)) return NULL;
    driver.cuDevicePrimaryCtxRelease_v2(device);
    return context;
}

/* The driver need not answer with an address that it exports, and a later version of a name may take other arguments.
 * So a hook replaces an answer only if the driver gives the same one for that hook's own version. */
static CUresult replace(CUresult status, const char *name, void **function) {
    if (status != CUDA_SUCCESS || !*function) return status;
    for (const struct hook *hook = hooks; hook < hooks + sizeof hooks / sizeof *hooks; hook++) {
        if (strcmp(hook->name, name)) continue;
        CUflags flags = strcmp(hook->suffix, "_ptsz") ? 0 : CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
        void *own = NULL;
        driver.cuGetProcAddress(name, &own, hook->version, flags);
        if (own != *function) continue;
        *function = hook->function;
        return status;
    }
    *function = wrap_other_function(name, *function);
    return status;
}

CUresult cuGetProcAddress(const char *name, void **function, int version, CUflags flags) {
    return replace(driver.cuGetProcAddress(name, function, version, flags), name, function);
}

CUresult cuGetProcAddress_v2(const char *name, void **function, int version, CUflags flags, int *found) {
    return replace(driver.cuGetProcAddress_v2(name, function, version, flags, found), name, function);
}
