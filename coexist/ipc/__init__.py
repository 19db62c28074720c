"""Moves bytes between processes, by sockets and shared memory. It knows no framework, and runs in both."""
