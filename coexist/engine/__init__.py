"""Resolves options to a spec, reserves for it, and runs calls under a supervisor.

It runs in the caller. On Ray, a node's actor also runs the local supervisor, and so `broker` and `process`.

    options + config + function --resolve_spec--> WorkerSpec --Engine.reserve--> reservation
    Client --PackedCall--> Supervisor(spec, reservation) --> the worker process

    spec          `WorkerSpec`, and how it is resolved
    client        `Client`, which packs calls with `packing`, runs them, and unpacks their outcomes
    task_calls    one call of a task, with its attempts; `learning` has what they show of its budget
    staging       the client for calls that were packed before their process was known
    restarting    the client that builds a worker's objects again in each new process
    backlog       one copy of what queued calls have in common
    callbacks     what a worker asks its caller to run
    calls         what a client and its supervisor exchange
    base          the interfaces `Engine` and `Supervisor`
    selection     which engine gets which specs
    local         the engine for this machine, with `assignments` and `headers` for what it tells a worker
    sleeping      what a local supervisor does for a worker that gives way
    inline        the client that runs calls in the caller, with `turns` for the order of several
    ray           the engine for a cluster
"""
