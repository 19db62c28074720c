/* One primary context for each device, any number of others, and each thread's stack of current ones. */
#include "driver.h"
#include <stdlib.h>

enum { STACK_DEPTH = 32 };

static struct CUctx_st primaries[MAX_GPUS];
static __thread CUcontext stack[STACK_DEPTH];
static __thread int top;

CUcontext current_context(void) { return stack[top]; }

static CUresult retain(CUcontext context, CUdevice device) {
    LOCK_DRIVER();
    if (!context->references) {
        context->device = device;
        context->record = ledger_charge_context(gpu_of_device(device));
        if (context->record == LEDGER_FULL) return CUDA_ERROR_OUT_OF_MEMORY;
        if (context->record == LEDGER_TAKEN) return CUDA_ERROR_DEVICE_UNAVAILABLE;
    }
    context->references++;
    return CUDA_SUCCESS;
}

static void free_memory_of(CUcontext context) {
    finish_all_work();
    for (Range *range = mappings, *next; range; range = next) {
        next = range->next;
        if (range->context == context) free_range(range);
    }
}

static CUresult release(CUcontext context) {
    LOCK_DRIVER();
    if (!context || !context->references) return CUDA_ERROR_INVALID_CONTEXT;
    if (--context->references) return CUDA_SUCCESS;
    free_memory_of(context);
    ledger_release(context->record);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    NEEDS_DEVICE(device);
    CUresult status = retain(&primaries[device], device);
    if (status == CUDA_SUCCESS) *context = &primaries[device];
    return status;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    NEEDS_DEVICE(device);
    return release(&primaries[device]);
}

/* The context itself stays, where a real one is made again at its next use. */
CUresult cuDevicePrimaryCtxReset(CUdevice device) {
    NEEDS_DEVICE(device);
    LOCK_DRIVER();
    free_memory_of(&primaries[device]);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    NEEDS_DEVICE(device);
    LOCK_DRIVER();
    *flags = primaries[device].flags;
    *active = primaries[device].references > 0;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxSetFlags(CUdevice device, unsigned flags) {
    NEEDS_DEVICE(device);
    primaries[device].flags = flags;
    return CUDA_SUCCESS;
}

CUresult cuCtxCreate(CUcontext *context, CUctxCreateParams *parameters, unsigned flags, CUdevice device) {
    NEEDS_DEVICE(device);
    *context = calloc(1, sizeof **context);
    return retain(*context, device) ?: cuCtxPushCurrent(*context);
}

/* The form that PyCUDA and other libraries built for CUDA 12 call. */
CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device) {
    return cuCtxCreate(context, NULL, flags, device);
}

CUresult cuCtxDestroy(CUcontext context) {
    NEEDS_INIT();
    if (context == current_context()) cuCtxPopCurrent(NULL);
    return release(context);
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    NEEDS_INIT();
    *context = current_context();
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    NEEDS_INIT();
    stack[top] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    NEEDS_INIT();
    if (top == STACK_DEPTH - 1) return CUDA_ERROR_INVALID_VALUE;
    stack[++top] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    NEEDS_CONTEXT();
    if (context) *context = stack[top];
    stack[top] = NULL;
    if (top > 0) top--;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    NEEDS_CONTEXT();
    *device = current_context()->device;
    return CUDA_SUCCESS;
}
