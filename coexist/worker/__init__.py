"""The programs of a fork server and of a worker. Runs in those processes.

    fork_server     imports the frameworks, and forks and reaps workers
    main            the worker's loop, which uses the rest
    loading         unpacks a call
    gpu_limits      applies the caps, and recognises out-of-memory errors
    threads         runs several functions at once, in partition mode
    interrupts      raises `KeyboardInterrupt` in the right call
    stdio           routes its output
    model_copies    warns when a function trains a copy of the caller's model
    spawning        lets a function use `multiprocessing`
    exiting         how it ends

The caller imports two files, only in order to send their functions: `objects` for `setup`, `Worker.create` and proxies,
and `stages` for a pipeline. It also runs `stages.run_iterable` itself, for a source that is an iterable.
"""
