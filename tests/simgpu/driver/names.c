/* Errors and entry points by name. */
#include "driver.h"
#include "tables.h" /* From generate.py: error_name() and entry_points[]. */
#include <dlfcn.h>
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

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    void *self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    *function = NULL;
    /* Each name's versions are listed oldest first, so the last match is the newest that the caller knows. */
    for (size_t i = 0; i < sizeof entry_points / sizeof *entry_points; i++) {
        if (entry_points[i].since <= version && !strcmp(entry_points[i].name, name)) {
            *function = dlsym(self, entry_points[i].symbol);
        }
    }
    if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}

/* The header renamed the function above to cuGetProcAddress_v2. This is the first version. */
#undef cuGetProcAddress
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags) {
    return cuGetProcAddress_v2(name, function, version, flags, NULL);
}
