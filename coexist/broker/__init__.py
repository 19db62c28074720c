"""Decides who gets how much of which GPU, reserves it, and enforces it. Runs in the caller, and starts no worker.

The one exception is `slabs.reserve_slab`, which a worker calls.

Start at `reservations`, which the engine calls. From the bottom up:

    What is there      nvml, devices         the GPUs and their processes
                       contexts, measuring   what a CUDA context costs
                       claims, snapshots     whose the memory is, by NVML and the ledger
    What is wanted     requests              options, filled in from the config
    Deciding           capacity              all the arithmetic of caps and reservations
                       placer, planner       which GPU and which mode, as pure functions
                       plans, explanations   the result, or the words of a refusal
                       giving_way            which sleepers must make room
                       admission             whether to go ahead, queue or refuse
    Reserving          own_entries           this program's entries in the ledger
                       reservations, slabs   making them without colliding with another program
                       queueing              a request's place in the queue
    Taking turns       sleepers, idle_watch  one process's sleep and wake, and the thread that sees when they are due
    Enforcing          shims, driver_caps    at the driver: whether the shim works, and the limits that it is given
                       watchdog              behind that, and where there is no cap
"""
