/* Charges memory to the counters that a process tree shares.
 *
 * Each process adds only to its own slot, and the use is the sum of the slots. No lock is taken for that, so a process
 * that is killed or stopped at any moment blocks nobody. A slot's owner keeps a lock on one byte of the file, which
 * the kernel releases at its death. Anyone who can then take that lock may clear the slot.
 *
 * Budgets nest, so there may be several files. A request must fit in all of them.
 */
#include "layer.h"
#include <dlfcn.h>
#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define VARIABLE "COEXIST_COUNTERS"
#define FORMAT "coexist cap 1"
enum { MAX_ROWS = 32, MAX_SLOTS = 1024, MAX_ACCOUNTS = 8, MAX_FRAMES = 16 };

/* coexist/shim/counters.py has the same layout, and describes the fields. */
struct counters {
    char format[16], margin_pattern[128], refused_library[64];
    _Atomic uint64_t refusals, refused_row, refused_bytes, used_at_refusal, slot_count, gpu_count;
    struct row {
        unsigned char uuid[16];
        _Atomic uint64_t total, cap, margin, peak;
    } rows[MAX_ROWS];
    _Atomic uint64_t slots[MAX_SLOTS][MAX_ROWS], pids[MAX_SLOTS];
};

/* This process's part in one file of counters. */
static struct account {
    const char *path;
    struct counters *counters;
    int slot, row_of[MAX_DEVICES];
} accounts[MAX_ACCOUNTS];
static atomic_int account_count;
static atomic_bool is_attached;

/* The accounts that a device's memory is charged to, the innermost first. */
#define EACH_ACCOUNT(account, device)                                                                                  \
    for (struct account *account = accounts; (unsigned)(device) < MAX_DEVICES && account < accounts + account_count;   \
         account++)
#define ROW(account, device) (&(account)->counters->rows[(account)->row_of[device]])
#define OWN_USE(account, device) ((account)->counters->slots[(account)->slot][(account)->row_of[device]])

/* Slots */

static bool lock_and_clear(int fd, struct counters *counters, int slot) {
    struct flock byte = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = slot, .l_len = 1};
    if (fcntl(fd, F_OFD_SETLK, &byte)) return false;
    for (int row = 0; row < MAX_ROWS; row++) counters->slots[slot][row] = 0;
    counters->pids[slot] = 0;
    return true;
}

static void clear_dead_slots(struct account *account) {
    int fd = open(account->path, O_RDWR | O_CLOEXEC);
    if (fd < 0) return;
    for (uint64_t slot = 0; slot < account->counters->slot_count; slot++) lock_and_clear(fd, account->counters, slot);
    /* A child that another thread has just forked would keep the locks past the close. */
    fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK});
    close(fd);
}

static void raise_to(_Atomic uint64_t *value, uint64_t least) {
    for (uint64_t seen = *value; seen < least && !atomic_compare_exchange_weak(value, &seen, least);) {
    }
}

/* Attaching */

/* The mapping keeps the slot's lock, so the program has no descriptor of ours to close or to pass on. */
static bool map_and_take_slot(struct account *account, int fd) {
    struct stat file;
    errno = EINVAL;
    if (fstat(fd, &file) || file.st_size != sizeof(struct counters)) return false;
    struct counters *counters = mmap(NULL, sizeof *counters, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (counters == MAP_FAILED) return false;
    for (int slot = 0; slot < MAX_SLOTS && !memcmp(counters->format, FORMAT, sizeof FORMAT); slot++) {
        if (!lock_and_clear(fd, counters, slot)) continue;
        counters->pids[slot] = getpid();
        raise_to(&counters->slot_count, slot + 1);
        account->counters = counters;
        account->slot = slot;
        return true;
    }
    munmap(counters, sizeof *counters);
    return false;
}

/* A process may have chosen its own GPUs, so they are matched by UUID. The row after the last is for all others. */
static int find_row(struct counters *counters, CUdevice device) {
    unsigned char uuid[16] = {0};
    driver.cuDeviceGetUuid_v2(uuid, device);
    uint64_t row = 0;
    while (row < counters->gpu_count && memcmp(counters->rows[row].uuid, uuid, sizeof uuid)) row++;
    return row;
}

static void open_account(const char *path, int device_count) {
    struct account *account = &accounts[account_count];
    int fd = open(path, O_RDWR | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
    if (fd >= 0 && map_and_take_slot(account, fd)) {
        account->path = path;
        for (CUdevice device = 0; device < device_count && device < MAX_DEVICES; device++) {
            account->row_of[device] = find_row(account->counters, device);
        }
        clear_dead_slots(account);
        account_count++;
    } else {
        dprintf(STDERR_FILENO, "coexist: the driver cap does not hold %s, which cannot use its counters at %s: %m.\n",
                program_invocation_short_name, path);
    }
    if (fd >= 0) close(fd);
}

/* This waits for the driver to have started, because a worker gets its variable only after it has been forked. */
static void attach(void) {
    if (is_attached) return;
    LOCK();
    int device_count;
    if (is_attached || driver.cuDeviceGetCount(&device_count)) return;
    static char *paths;
    char *rest = paths = strdup(getenv(VARIABLE) ?: "");
    while (rest && *rest && account_count < MAX_ACCOUNTS) open_account(strsep(&rest, ":"), device_count);
    is_attached = true;
}

/* For a forked child, which cannot use a driver that has started, and must not keep its parent's slots alive. */
void forget_parent(void) {
    while (account_count) munmap(accounts[--account_count].counters, sizeof(struct counters));
}

/* Charging */

static uint64_t used(struct account *account, CUdevice device) {
    uint64_t sum = 0, slot_count = account->counters->slot_count;
    for (uint64_t slot = 0; slot < slot_count; slot++) sum += account->counters->slots[slot][account->row_of[device]];
    return sum;
}

/* Of two that add at once, at least one sees the other, and takes its part back. */
static bool add_if_within(struct account *account, CUdevice device, uint64_t bytes, uint64_t limit) {
    while (bytes <= limit && used(account, device) <= limit - bytes) {
        OWN_USE(account, device) += bytes;
        if (used(account, device) <= limit) return true;
        OWN_USE(account, device) -= bytes;
        sched_yield();
    }
    return false;
}

/* The file name of the nearest caller that is not the shim, CUDA's runtime or a foreign function interface. */
static const char *calling_library(void) {
    void *frames[MAX_FRAMES];
    int count = backtrace(frames, MAX_FRAMES);
    for (int index = 0; index < count; index++) {
        Dl_info object;
        if (!dladdr(frames[index], &object) || !object.dli_fname) continue;
        const char *name = basename(object.dli_fname);
        if (fnmatch("lib@(cuda|cudart|coexist|ffi|?san)[.-]*", name, FNM_EXTMATCH)) return name;
    }
    return "";
}

static void record_refusal(struct account *account, CUdevice device, uint64_t bytes, const char *library) {
    LOCK();
    struct counters *counters = account->counters;
    snprintf(counters->refused_library, sizeof counters->refused_library, "%s", library);
    counters->refused_row = account->row_of[device];
    counters->refused_bytes = bytes;
    counters->used_at_refusal = used(account, device);
    counters->refusals++;
}

/* Charges `bytes` for a request of the size `requested`, or refuses. With 0 bytes it only checks the caps. */
CUresult charge(CUdevice device, uint64_t bytes, uint64_t requested) {
    attach();
    EACH_ACCOUNT(account, device) {
        struct row *row = ROW(account, device);
        if (add_if_within(account, device, bytes, row->cap)) continue;

        clear_dead_slots(account);
        trim_pools(device);
        const char *library = calling_library();
        bool has_margin = !fnmatch(account->counters->margin_pattern, library, FNM_EXTMATCH);
        if (add_if_within(account, device, bytes, row->cap + (has_margin ? row->margin : 0))) continue;

        for (struct account *inner = accounts; inner <= account; inner++) {
            if (inner < account) OWN_USE(inner, device) -= bytes;
            record_refusal(inner, device, requested, library);
        }
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    return CUDA_SUCCESS;
}

/* For memory that the driver has already given. */
void charge_anyway(CUdevice device, uint64_t bytes) {
    EACH_ACCOUNT(account, device) OWN_USE(account, device) += bytes;
}

void credit(CUdevice device, uint64_t bytes) {
    EACH_ACCOUNT(account, device) OWN_USE(account, device) -= bytes;
}

void record_peak(CUdevice device) {
    EACH_ACCOUNT(account, device) raise_to(&ROW(account, device)->peak, used(account, device));
}

/* Lowers the driver's figures to those of a card of the budget's size. Either pointer may be null. */
void apply_caps(CUdevice device, size_t *free_bytes, size_t *total) {
    attach();
    if (free_bytes) update_pools();
    EACH_ACCOUNT(account, device) {
        struct row *row = ROW(account, device);
        if (total) *total = min(*total, row->total);
        if (!free_bytes) continue;
        clear_dead_slots(account);
        uint64_t cap = row->cap, in_use = used(account, device);
        *free_bytes = min(*free_bytes, (cap - min(cap, in_use)) / GRANULE * GRANULE);
    }
}
