/* A thread that answers requests to sleep and to wake. coexist/shim/sleep_control.py is the other side.
 *
 * It is native, because a thread that waits at a gate may hold any lock of the program's, such as Python's.
 */
#include "layer.h"
#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

enum { QUERY, SLEEP, WAKE };
enum { SILENCE_MILLISECONDS = 10000 };

struct request {
    uint64_t number, action;
};

struct reply {
    uint64_t number, status, is_asleep, waiting_threads, last_use, movable_bytes, host_bytes;
};

atomic_bool is_enabled;
static bool is_asleep;

static CUresult locked(CUresult (*move)(void)) {
    LOCK();
    return move();
}

static CUresult fall_asleep(void) {
    if (is_asleep) return CUDA_SUCCESS;
    if (!close_gates()) return CUDA_ERROR_NOT_READY;
    CUresult status = locked(move_to_host);
    is_asleep = status == CUDA_SUCCESS;
    if (!is_asleep) open_gates();
    return status;
}

static CUresult wake(void) {
    if (!is_asleep) return CUDA_SUCCESS;
    CUresult status = locked(move_to_gpu);
    is_asleep = status != CUDA_SUCCESS;
    if (!is_asleep) open_gates();
    return status;
}

static struct reply answer(struct request request) {
    CUresult status = request.action == SLEEP ? fall_asleep() : request.action == WAKE ? wake() : CUDA_SUCCESS;
    LOCK();
    struct reply reply = {request.number, status, is_asleep, waiting_threads(), last_use(), movable_bytes(), 0};
    struct memory *memory;
    LIST_FOREACH(memory, &memories, link) reply.host_bytes += memory->host_copy ? memory->bytes : 0;
    return reply;
}

static void *serve(void *argument) {
    int fd = (intptr_t)argument;
    for (;;) {
        struct request request;
        if (poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, SILENCE_MILLISECONDS) <= 0) {
            /* Whoever asks may be in this process, and be blocked by a thread that waits. The caps still apply. */
            if (waiting_threads()) wake();
        } else if (recv(fd, &request, sizeof request, 0) == sizeof request) {
            struct reply reply = answer(request);
            send(fd, &reply, sizeof reply, MSG_NOSIGNAL);
        } else if (is_asleep) {
            fd = -1; /* Nobody will ask again, so only the silence is left to wait for. */
        } else {
            return NULL;
        }
    }
}

/* Serves a socket of type SOCK_SEQPACKET until its other end closes. Call it before any memory is allocated. */
__attribute__((visibility("default"))) int coexist_serve_sleep(int fd) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); /* The program's signals are for its own threads. */
    pthread_t thread;
    int error = pthread_create(&thread, NULL, serve, (void *)(intptr_t)fd);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) return error;
    pthread_detach(thread);
    is_enabled = true;
    return 0;
}

void forget_parent(void) {
    is_enabled = false;
    LIST_INIT(&memories);
    LIST_INIT(&mappings);
    reset_gates();
}
