/* Accounting shared by every process that names the same $SIMGPU_LEDGER file.
 *
 * Each process that holds memory has a seat, and keeps that seat's byte of the file locked. The kernel drops
 * the lock on any exit, SIGKILL included, which is how a dead process's memory returns to the GPU. */
#include "simgpu.h"
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MAX_RECORDS = 16384, WHOLE_BOOK = MAX_PROCESSES, NOBODY = -1 };

typedef struct {
    uint64_t id, bytes;
    uint64_t holders; /* One bit for each seat. A record with none is free. */
    int payer, gpu;
    bool is_context;
} Record;

typedef struct {
    int pids[MAX_PROCESSES];
    int length;
    Record records[MAX_RECORDS];
} Book;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Book *book;
static int book_fd;
static int my_seat = NOBODY;
static int my_holds[MAX_RECORDS];

static int lock_byte(int command, short type, int byte) {
    struct flock lock = {.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
    int status;
    do {
        status = fcntl(book_fd, command, &lock);
    } while (status < 0 && errno == EINTR);
    return command == F_OFD_GETLK ? lock.l_type != F_UNLCK : status;
}

static void clear_seats_of_the_dead(void) {
    for (int seat = 0; seat < MAX_PROCESSES; seat++) {
        if (!book->pids[seat] || seat == my_seat || lock_byte(F_OFD_GETLK, F_WRLCK, seat)) continue;
        book->pids[seat] = 0;
        for (Record *record = book->records; record < book->records + book->length; record++) {
            record->holders &= ~(1ull << seat);
            if (record->payer == seat) record->payer = NOBODY;
        }
    }
}

static void lock_mutex(void) { pthread_mutex_lock(&mutex); }
static void unlock_mutex(void) { pthread_mutex_unlock(&mutex); }

/* A child must not inherit the mutex from a thread that is reading NVML. */
__attribute__((constructor)) static void hold_across_forks(void) {
    pthread_atfork(lock_mutex, unlock_mutex, unlock_mutex);
}

static bool try_to_open_book(void) {
    pthread_mutex_lock(&mutex);
    if (my_seat == NOBODY) {
        const char *path = getenv("SIMGPU_LEDGER");
        book_fd = path ? open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600) : -1;
        if (path && book_fd < 0 && errno == EMFILE) {
            pthread_mutex_unlock(&mutex);
            return false;
        }
        if (book_fd < 0 || ftruncate(book_fd, sizeof *book)) die("cannot open $SIMGPU_LEDGER");
        book = mmap(NULL, sizeof *book, PROT_READ | PROT_WRITE, MAP_SHARED, book_fd, 0);
        if (book == MAP_FAILED) die("cannot map $SIMGPU_LEDGER");
    }
    lock_byte(F_OFD_SETLKW, F_WRLCK, WHOLE_BOOK);
    clear_seats_of_the_dead();
    return true;
}

static void open_book(void) {
    if (!try_to_open_book()) die("cannot open $SIMGPU_LEDGER");
}

static void close_book(void) {
    lock_byte(F_OFD_SETLK, F_UNLCK, WHOLE_BOOK);
    if (my_seat == NOBODY) { /* A mere reader may be pointed at another ledger next time. */
        munmap(book, sizeof *book);
        close(book_fd);
    }
    pthread_mutex_unlock(&mutex);
}

static Usage usage_of(int gpu) {
    uint64_t paid[MAX_PROCESSES] = {0};
    Usage usage = {.used = gpu_graphics(gpu)};
    for (Record *record = book->records; record < book->records + book->length; record++) {
        if (!record->holders || record->gpu != gpu) continue;
        usage.used += record->bytes;
        if (record->payer != NOBODY) paid[record->payer] += record->bytes;
    }
    for (int seat = 0; seat < MAX_PROCESSES; seat++) {
        if (paid[seat]) usage.holders[usage.count++] = (Holder){book->pids[seat], paid[seat]};
    }
    return usage;
}

static int hold(int index) {
    for (int seat = 0; my_seat == NOBODY; seat++) {
        if (seat == MAX_PROCESSES) die("too many processes");
        if (book->pids[seat] || lock_byte(F_OFD_SETLK, F_WRLCK, seat)) continue;
        book->pids[seat] = getpid();
        my_seat = seat;
    }
    book->records[index].holders |= 1ull << my_seat;
    my_holds[index]++;
    return index;
}

static int charge(Record record) {
    if (record.bytes > gpu_total(record.gpu) - usage_of(record.gpu).used) return LEDGER_FULL;
    int index = 0;
    while (index < book->length && book->records[index].holders)
        index++;
    if (index == MAX_RECORDS) die("too many allocations");
    if (index == book->length) book->length++;
    book->records[index] = record;
    hold(index);
    book->records[index].payer = my_seat;
    return index;
}

Usage ledger_usage(int gpu) {
    if (!try_to_open_book()) return (Usage){.is_unknown = true};
    Usage usage = usage_of(gpu);
    close_book();
    return usage;
}

int ledger_charge_memory(int gpu, uint64_t id, uint64_t bytes) {
    open_book();
    int index = charge((Record){.id = id, .bytes = bytes, .gpu = gpu});
    close_book();
    return index;
}

int ledger_charge_context(int gpu) {
    open_book();
    bool others = false;
    for (Record *record = book->records; record < book->records + book->length; record++) {
        others |= record->holders && record->is_context && record->gpu == gpu && record->payer != my_seat;
    }
    Record context = {.bytes = gpu_context_cost(), .gpu = gpu, .is_context = true};
    int index = others && gpu_is_exclusive() ? LEDGER_TAKEN : charge(context);
    close_book();
    return index;
}

int ledger_share(uint64_t id) {
    open_book();
    int found = -1;
    for (int index = 0; found < 0 && index < book->length; index++) {
        if (book->records[index].holders && book->records[index].id == id) found = hold(index);
    }
    close_book();
    return found;
}

void ledger_charge_nobody(int index) {
    open_book();
    book->records[index].payer = NOBODY;
    close_book();
}

void ledger_release(int index) {
    open_book();
    if (--my_holds[index] == 0) book->records[index].holders &= ~(1ull << my_seat);
    close_book();
}
