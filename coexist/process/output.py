"""A worker writes to its caller's own stdout and stderr."""

import contextlib
import os
import sys


def descriptors(cleanup: contextlib.ExitStack) -> list[int]:
    """Stdout and stderr as they are now, for a new worker."""
    return [fd if _is_open(fd) else cleanup.enter_context(open(os.devnull, "wb")).fileno() for fd in (1, 2)]


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except (AttributeError, OSError, ValueError):
            continue


def _is_open(fd: int) -> bool:
    try:
        return os.get_inheritable(fd)  # If not, it was closed, and its number has gone to some other file.
    except OSError:
        return False
