/* Streams and events. Asking whether work is done finishes it, since frameworks poll until it is. */
#include "driver.h"
#include <stdlib.h>

struct CUevent_st {
    uint64_t serial; /* Of the work that last recorded it. */
};

CUresult cuCtxSynchronize(void) {
    NEEDS_CONTEXT();
    if (breaks_any_capture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    CUresult status = finish_all_work();
    shrink_pools();
    return status;
}

CUresult cuStreamSynchronize(CUstream stream) {
    NEEDS_INIT();
    if (use_breaks_a_capture(stream)) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    CUresult status = finish_stream(stream);
    shrink_pools();
    return status;
}

CUresult cuStreamQuery(CUstream stream) { return cuStreamSynchronize(stream); }

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    NEEDS_INIT();
    queue_work((Work){.stream = stream, .awaited = event->serial});
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    NEEDS_INIT();
    event->serial = queue_work((Work){.stream = stream});
    return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
    NEEDS_INIT();
    finish_work(event->serial);
    return context_fault();
}

CUresult cuEventQuery(CUevent event) { return cuEventSynchronize(event); }

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    NEEDS_CONTEXT();
    if (least) *least = 0;
    if (greatest) *greatest = -5;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    NEEDS_CONTEXT();
    *stream = malloc(sizeof **stream);
    **stream = (struct CUstream_st){flags, current_context()};
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
    NEEDS_INIT();
    *context = stream > CU_STREAM_PER_THREAD ? stream->context : current_context();
    return *context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
    return cuStreamCreate(stream, flags);
}

CUresult cuStreamDestroy(CUstream stream) {
    finish_stream(stream);
    free(stream);
    return CUDA_SUCCESS;
}

/* Never held back, because this call is how a framework learns that its work is done. */
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument) {
    NEEDS_INIT();
    finish_stream(stream);
    function(argument);
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    NEEDS_CONTEXT();
    *event = calloc(1, sizeof **event);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    free(event);
    return CUDA_SUCCESS;
}
