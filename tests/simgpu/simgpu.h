/* What the simulated driver, runtime and NVML have in common. README.md describes the whole. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The runtime is preloaded, so these names must not be seen by the rest of the process. */
#pragma GCC visibility push(hidden)

enum { MAX_GPUS = 8, MAX_PROCESSES = 64, DRIVER_VERSION = 13000 };

/* machine.c: the GPUs, as the environment describes them. They are numbered in PCI order. */
int gpu_count(void);
uint64_t gpu_total(int gpu); /* What CUDA calls the total. */
uint64_t gpu_reserved(void); /* What NVML adds to it. */
uint64_t gpu_context_cost(void);
uint64_t gpu_graphics(int gpu); /* What a desktop has taken. */
int gpu_capability(void);       /* Ten times the compute capability. */
bool gpu_is_refused(int gpu);
bool gpu_is_exclusive(void);
void gpu_name(int gpu, char *out, size_t room);
void gpu_uuid(int gpu, char out[16]);
void gpu_uuid_text(int gpu, char *out, size_t room);
int gpu_bus(int gpu);

/* ledger.c: who holds how much, across processes. A record is one allocation or one context. */
enum { LEDGER_FULL = -1, LEDGER_TAKEN = -2 };
typedef struct {
    int pid;
    uint64_t bytes;
} Holder;
typedef struct {
    bool is_unknown; /* The process has no descriptor left with which to read it. */
    uint64_t used;
    int count;
    Holder holders[MAX_PROCESSES];
} Usage;
Usage ledger_usage(int gpu);
int ledger_charge_memory(int gpu, uint64_t id, uint64_t bytes); /* A record, or LEDGER_FULL. */
int ledger_charge_context(int gpu);                             /* A record, LEDGER_FULL or LEDGER_TAKEN. */
int ledger_share(uint64_t id);                                  /* Another process's record, or -1. */
void ledger_charge_nobody(int record);                          /* It stays in use, and in no process's figure. */
void ledger_release(int record);

/* trace.c */
void trace(const char *function);
void unsupported(const char *function);
_Noreturn void die(const char *why);

#pragma GCC visibility pop
