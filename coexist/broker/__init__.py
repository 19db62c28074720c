"""Decides who gets how much of which GPU, reserves it, and enforces it. Runs in the caller, and starts no worker.

The one exception is `slabs.reserve_slab`, which a worker calls.

Start at `reservations`, which the engine calls. From the bottom up:

    What is there      nvml, devices         the GPUs and their processes
                       contexts, measuring   what a CUDA context costs
                       peaks                 what a function or command has needed; both are kept by `user_state`
                       claims, snapshots     whose the memory is, by NVML and the ledger
    What is wanted     requests              options, filled in from the config
                       auto_budgets          what a learned budget knows at each attempt
    Deciding           capacity              all the arithmetic of caps and reservations
                       placer, planner       which GPU and which mode, as pure functions
                       plans, explanations   the result, or the words of a refusal
                       giving_way            which sleepers must make room
                       admission             whether to go ahead, queue or refuse
    Reserving          own_entries           this program's entries in the ledger
                       lifetimes             which of those will end by themselves
                       reservations, slabs   making them without colliding with another program
                       queueing              a request's place in the queue
    Taking turns       sleepers, idle_watch  one process's sleep and wake, and the thread that sees when they are due
    Enforcing          shims, driver_caps    at the driver: whether the shim works, and the limits that it is given
                       watchdog              behind that, and where there is no cap
    Afterwards         job_peaks             what a process has needed
"""
