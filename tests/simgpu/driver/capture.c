/* Stream capture, one at a time. It records nothing: it is here for the calls of other threads that invalidate it. */
#include "driver.h"

static struct {
    CUstream stream;
    CUstreamCaptureMode mode;
    CUstreamCaptureStatus status;
} capture;
static __thread CUstreamCaptureMode thread_mode;

static bool invalidate_if(bool is_forbidden) {
    if (!is_forbidden || capture.status == CU_STREAM_CAPTURE_STATUS_NONE) return false;
    capture.status = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    return true;
}

bool breaks_any_capture(void) {
    LOCK_DRIVER();
    return invalidate_if(true);
}

bool breaks_a_global_capture(void) {
    LOCK_DRIVER();
    return invalidate_if(capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
}

/* The legacy default stream takes turns with a blocking one, which it must not do while that is captured. */
bool use_breaks_a_capture(CUstream stream) {
    LOCK_DRIVER();
    bool is_legacy = !stream || stream == CU_STREAM_LEGACY;
    return invalidate_if(is_legacy && capture.stream && !(capture.stream->flags & CU_STREAM_NON_BLOCKING));
}

bool is_captured(CUstream stream) { return stream && stream == capture.stream; }

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    NEEDS_CONTEXT();
    LOCK_DRIVER();
    if (capture.stream || !stream || stream == CU_STREAM_LEGACY) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    capture = (typeof(capture)){stream, mode, CU_STREAM_CAPTURE_STATUS_ACTIVE};
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    NEEDS_CONTEXT();
    LOCK_DRIVER();
    if (!stream || stream != capture.stream) return CUDA_ERROR_ILLEGAL_STATE;
    bool is_valid = capture.status == CU_STREAM_CAPTURE_STATUS_ACTIVE;
    capture = (typeof(capture)){0};
    *graph = NULL;
    return is_valid ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    NEEDS_INIT();
    LOCK_DRIVER();
    *status = stream == capture.stream ? capture.status : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    NEEDS_INIT();
    CUstreamCaptureMode before = thread_mode;
    thread_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}
