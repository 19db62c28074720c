"""The caller's side of worker processes and fork servers. Runs in the caller.

worker_process    starts one worker, exchanges messages with it, and ends it
fork_servers      starts, reuses and stops fork servers
output            forwards what both print
"""
