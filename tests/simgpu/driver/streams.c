/* Streams and events. All work is finished when the call that queued it returns, so there is nothing to wait for. */
#include "driver.h"
#include <stdlib.h>

static CUresult finished(const char *function) {
    trace(function);
    return is_initialised() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuCtxSynchronize(void) { return finished(__func__); }
CUresult cuStreamSynchronize(CUstream stream) { return finished(__func__); }
CUresult cuStreamQuery(CUstream stream) { return finished(__func__); }
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) { return finished(__func__); }
CUresult cuEventRecord(CUevent event, CUstream stream) { return finished(__func__); }
CUresult cuEventQuery(CUevent event) { return finished(__func__); }
CUresult cuEventSynchronize(CUevent event) { return finished(__func__); }

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    NEEDS_CONTEXT();
    if (least) *least = 0;
    if (greatest) *greatest = -5;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    NEEDS_CONTEXT();
    *stream = malloc(1);
    return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
    return cuStreamCreate(stream, flags);
}

CUresult cuStreamDestroy(CUstream stream) {
    free(stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
    return finished(__func__);
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument) {
    function(argument);
    return finished(__func__);
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    NEEDS_CONTEXT();
    *event = malloc(1);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    free(event);
    return CUDA_SUCCESS;
}
