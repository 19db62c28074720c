"""Anonymous files. Through libc, since conda's builds of Python lack `os.memfd_create`."""

import ctypes
import functools
import os

_CLOSE_ON_EXEC = 1


def create(name: str) -> int:
    fd: int = _libc().memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
