"""The functions and classes that users call. Runs in the caller.

task                  `task`, and how a function or task is resolved to a spec
task_queue, task_map  a task's `submit` and `map`, with `progress`; their futures and a worker's share `base_future`
pool                  `Pool`, with its jobs in `pool_jobs` and `pool_packing`, and its processes in `pool_workers`
launch                `launch` and `plan`
group                 functions that run at the same time, for `launch` and `pipeline`
worker                `Worker`, with its queue in `futures` and `done_callbacks`, and its objects' proxies in `proxy`
streams               the iterator for a generator in a worker, with `stream_sources`
awaiting              what is kept off an event loop, with `worker_start`
pipeline              `pipeline`, with its running state in `pipeline_run` and its figures in `stats`
stage                 `stage`; `fed_stage` runs one that has `replicas`, or that keeps a list of `skipped` items
partition, status     the functions of those names
notebook              the IPython extension, which lets a kernel sleep between cells
"""
