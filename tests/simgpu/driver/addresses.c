/* Device addresses, and the memory behind them.
 *
 * Device addresses lie in a region with no access, so host code that reads one crashes as it would on hardware.
 * The bytes are in sparse memfds, mapped one region further on: memory that is never written costs no RAM. */
#include "driver.h"
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define REGION_SIZE (1ull << 38) /* ThreadSanitizer has no room for more. */
#define UNBACKED (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

Range *reservations, *mappings, *pinned;
static CUdeviceptr region;

bool addresses_init(void) {
    void *start = mmap(NULL, 2 * REGION_SIZE + GRANULE, PROT_NONE, UNBACKED, -1, 0);
    region = ROUND_UP((CUdeviceptr)start, GRANULE);
    return start != MAP_FAILED;
}

bool is_device_address(CUdeviceptr address) { return address >= region && address < region + REGION_SIZE; }

Range *range_at(Range *list, CUdeviceptr address) {
    while (list && (address < list->base || address >= list->base + list->size))
        list = list->next;
    return list;
}

void range_insert(Range **list, Range range) {
    while (*list && (*list)->base < range.base)
        list = &(*list)->next;
    range.next = *list;
    *list = malloc(sizeof range);
    **list = range;
}

void range_erase(Range **list, Range *range) {
    while (*list != range)
        list = &(*list)->next;
    *list = range->next;
    free(range);
}

CUdeviceptr reserve_addresses(size_t size, size_t alignment) {
    CUdeviceptr base = ROUND_UP(region, alignment);
    for (Range *taken = reservations; taken && taken->base < base + size; taken = taken->next) {
        base = ROUND_UP(taken->base + taken->size, alignment);
    }
    if (size > REGION_SIZE || base + size > region + REGION_SIZE) return 0;
    range_insert(&reservations, (Range){.base = base, .size = size});
    return base;
}

/* Takes over `fd`. */
static Physical *new_physical(int fd, int record, size_t size, CUdevice device) {
    if (record < 0) {
        close(fd);
        return NULL;
    }
    CUmemLocation location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device};
    Physical *memory = malloc(sizeof *memory);
    *memory = (Physical){fd, record, 1, size, {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = location}};
    return memory;
}

Physical *physical_create(CUdevice device, size_t size) {
    int gpu = gpu_of_device(device);
    if (size > gpu_total(gpu)) return NULL;
    struct stat file;
    int fd = memfd_create("simgpu", MFD_CLOEXEC);
    /* A failure of the host must never pass for a full GPU. The file's mode tells an importer which GPU it is on. */
    if (fd < 0 || ftruncate(fd, ROUND_UP(size, GRANULE)) || fchmod(fd, 0600 | gpu) || fstat(fd, &file)) {
        die("cannot create a memfd");
    }
    return new_physical(fd, ledger_charge_memory(gpu, file.st_ino, file.st_size), file.st_size, device);
}

Physical *physical_import(int fd) {
    struct stat file;
    if (fstat(fd, &file)) return NULL;
    int gpu = file.st_mode % MAX_GPUS;
    int record = ledger_share(file.st_ino);
    /* Its creator has died, and the descriptor alone has kept it. */
    if (record < 0) record = ledger_charge_memory(gpu, file.st_ino, file.st_size);
    return new_physical(fcntl(fd, F_DUPFD_CLOEXEC, 0), record, file.st_size, device_of_gpu(gpu));
}

void physical_release(Physical *memory) {
    if (--memory->references) return;
    ledger_release(memory->record);
    close(memory->fd);
    free(memory);
}

/* Takes over one reference to the range's memory. */
void map_range(Range range) {
    void *bytes = (void *)(range.base + REGION_SIZE);
    size_t size = ROUND_UP(range.size, GRANULE);
    if (mmap(bytes, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, range.memory->fd, 0) == MAP_FAILED) {
        die("cannot map a memfd");
    }
    range_insert(&mappings, range);
}

void unmap_range(Range *range) {
    mmap((void *)(range->base + REGION_SIZE), ROUND_UP(range->size, GRANULE), PROT_NONE, UNBACKED | MAP_FIXED, -1, 0);
    physical_release(range->memory);
    range_erase(&mappings, range);
}

bool is_mapped(CUdeviceptr address, size_t size, int access) {
    LOCK_DRIVER();
    for (CUdeviceptr end = address + size; address < end;) {
        Range *range = range_at(mappings, address);
        if (!range || (range->access & access) != access) return false;
        address = range->base + range->size;
    }
    return true;
}

/* Where the host finds the bytes at a host or device address; null if that access is not allowed. */
char *host_view(CUdeviceptr address, size_t size, int access) {
    if (!is_device_address(address)) return (char *)address;
    return is_mapped(address, size, access) ? (char *)(address + REGION_SIZE) : NULL;
}
