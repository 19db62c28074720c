"""Plumbing that knows nothing of workers or frameworks: hooks, waits, Linux and CUDA. Runs in any process."""
