"""The messages and shared files through which a caller and its workers talk. Runs in both.

forking      between the caller and a fork server
messages     between the caller and a worker
crash_log    what a process leaves behind when it dies
meters       the counters of a pipeline's stage
"""
