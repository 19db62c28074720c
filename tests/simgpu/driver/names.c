/* Errors and entry points by name. */
#include "driver.h"
#include "tables.h" /* From generate.py: error_name() and entry_points[]. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

CUresult cuGetErrorName(CUresult error, const char **text) {
    *text = error_name(error);
    return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    if (error != CUDA_ERROR_OUT_OF_MEMORY) return cuGetErrorName(error, text);
    *text = "out of memory";
    return CUDA_SUCCESS;
}

/* Nothing promises that cuGetProcAddress answers with an exported address, so for one function it does not. */
static CUresult allocate_privately(CUdeviceptr *address, size_t size) { return cuMemAlloc(address, size); }

/* It finds itself by address, since a shim may have its name. */
static void *find_symbol(const char *symbol, const char *suffix) {
    Dl_info self;
    dladdr(find_symbol, &self);
    char name[100];
    snprintf(name, sizeof name, "%s%s", symbol, suffix);
    return dlsym(dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD), name);
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    bool is_per_thread = flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
    *function = NULL;
    /* Each name's versions are listed oldest first, so the last match is the newest that the caller knows. */
    for (size_t i = 0; i < sizeof entry_points / sizeof *entry_points; i++) {
        if (entry_points[i].since <= version && !strcmp(entry_points[i].name, name)) {
            const char *symbol = entry_points[i].symbol;
            *function = find_symbol(symbol, is_per_thread ? "_ptsz" : "") ?: find_symbol(symbol, "");
        }
    }
    if (*function == cuMemAlloc && !(getenv("SIMGPU_UNHOOKABLE") && version >= 12000)) *function = allocate_privately;
    if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}

/* The header renamed the function above to cuGetProcAddress_v2. This is the first version. */
#undef cuGetProcAddress
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags) {
    return cuGetProcAddress_v2(name, function, version, flags, NULL);
}
