"""The programs of a fork server and of a worker. Runs in those processes.

    fork_server     imports the frameworks, and forks and reaps workers
    forker          forks its children: workers, preloaders and spares
    suspension      stops the workers while the caller is stopped
    main            the worker's loop, which uses the rest
    loading         unpacks a call
    batches         holds the calls that have come in one message
    gpu_limits      applies the caps, and recognises out-of-memory errors
    gpu_choices     notices a choice of GPUs by the user's code
    callees         finds the user's function in a call
    requests        asks the caller to run a function
    relays          connects logging to the caller, with `warning_relay`, `stdin`, and `children` for its own processes
    own_settings    keeps a generator's settings from other calls
    event_loop      runs `async def` functions
    threads         runs several functions at once, in partition mode
    interrupts      raises `KeyboardInterrupt` in the right call
    stdio           routes its output
    lost_writes     warns when a call changes its copy of something that the caller has, using the next five
    snapshots       records what a call can reach, and lists the changes to it
    readings        reads the state of one object
    harmless_writes recognises caches, the worker's own state, and what a call returns
    own_state       records which globals are the worker's own
    name_uses       tells from bytecode how a name is used
    working_folder  starts each call in the script's folder
    spawning        lets a function use `multiprocessing`
    exiting         how it ends

The caller imports five files in order to send their functions: `objects` for `setup`, `Worker.create` and proxies,
`streams` for generators, `pool_jobs` for a pool, and `stages` and `replicas` for a pipeline. It also runs
`stages.run_iterable` itself, for a source that is an iterable.
"""
