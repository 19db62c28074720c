/* Work that has been queued on a stream, and when it runs.
 *
 * Normally it runs at once. With $SIMGPU_LAZY it runs as late as CUDA allows: only when something waits for it,
 * or asks whether it is done. A missing wait then gives a wrong value every time. */
#include "driver.h"
#include <stdlib.h>

static Work *queue; /* Of all streams, oldest first. */
static uint64_t last_serial;
static CUresult fault;

CUresult context_fault(void) { return fault; }

static CUstream canonical(CUstream stream) { return stream == CU_STREAM_LEGACY ? NULL : stream; }

/* The legacy default stream takes turns with every stream that was not made non-blocking. */
static bool take_turns(CUstream one, CUstream other) {
    if (one == other) return true;
    if (one && other) return false;
    CUstream named = one ?: other;
    return named == CU_STREAM_PER_THREAD || !(named->flags & CU_STREAM_NON_BLOCKING);
}

static Work **find_earlier(CUstream stream, uint64_t serial) {
    for (Work **work = &queue; *work && (*work)->serial < serial; work = &(*work)->next) {
        if (take_turns((*work)->stream, stream)) return work;
    }
    return NULL;
}

void finish_work(uint64_t serial) {
    LOCK_DRIVER();
    Work **place = &queue;
    while (*place && (*place)->serial != serial)
        place = &(*place)->next;
    Work *work = *place;
    if (!work) return;
    *place = work->next;
    for (Work **earlier; (earlier = find_earlier(work->stream, serial));)
        finish_work((*earlier)->serial);
    finish_work(work->awaited);
    /* Its memory was there when it was queued, so it has been unmapped too soon. On hardware that is for good. */
    if (work->run && !work->run(work)) fault = CUDA_ERROR_ILLEGAL_ADDRESS;
    free(work);
}

uint64_t queue_work(Work work) {
    LOCK_DRIVER();
    Work **end = &queue;
    while (*end)
        end = &(*end)->next;
    work.stream = canonical(work.stream);
    work.serial = ++last_serial;
    *end = malloc(sizeof work);
    **end = work;
    if (!getenv("SIMGPU_LAZY")) finish_work(work.serial);
    return work.serial;
}

CUresult finish_stream(CUstream stream) {
    finish_work(queue_work((Work){.stream = stream}));
    return fault;
}

CUresult finish_all_work(void) {
    LOCK_DRIVER();
    while (queue)
        finish_work(queue->serial);
    return fault;
}
