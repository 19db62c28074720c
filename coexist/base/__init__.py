"""Plumbing that knows nothing of workers or frameworks. Runs in any process.

lifecycle, locks        the only fork and exit hooks, and locks that survive both a fork and Ctrl-C
signals, waits          deferring Ctrl-C, and waiting for threads or stopping them
log, tracebacks, text   what the user reads
linux, memory, cuda     the system and the driver
probes, bootstrap       asking another Python, and making coexist importable there
"""
