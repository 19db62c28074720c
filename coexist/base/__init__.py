"""Plumbing that knows nothing of frameworks, or of how workers are run. Runs in any process.

lifecycle, locks        the only fork and exit hooks, and locks that survive both a fork and Ctrl-C
signals, finalisers     when the user's signal handlers run, and finalisers that they cannot cut short
waits, stoppable        waiting for threads, and stopping them
coroutines              whether the user's code is on an event loop
greenlets               refusing a process that gevent has patched
log, tracebacks, text   what the user reads
caller, isolation       running a function in a worker's caller, and giving it an `IsolationWarning`
relay, lossy, frames    sending logs, warnings and displays there
loaders                 running code around a module's import
linux, memory, cuda     the system and the driver
probes, bootstrap       asking another Python, and making coexist importable there
"""
