"""Locks that Ctrl-C cannot leave held.

Python 3.14 runs signal handlers after a `with` statement has called a native `__enter__`, but before the block is
protected. A `KeyboardInterrupt` there skips `__exit__`. It runs none after an `__enter__` that is written in Python.
"""

import sys
import threading
from typing import Any, TypeVar, cast

T = TypeVar("T")


class _Guarded:
    # `__exit__` stays the lock's own: one written in Python could be interrupted before its first line.
    __slots__ = ("__exit__", "_lock", "acquire", "release")

    def __init__(self, lock: Any) -> None:
        self._lock, self.acquire, self.release, self.__exit__ = lock, lock.acquire, lock.release, lock.__exit__

    def __enter__(self) -> None:
        taken: list[bool] = []
        try:
            taken.extend(map(self.acquire, (True,)))  # Acquires and records that, with no bytecode in between.
        except BaseException:
            if taken:
                self.release()
            raise

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lock, name)


def guarded(lock: T) -> T:
    return cast(T, _Guarded(lock)) if sys.version_info >= (3, 14) else lock


def lock() -> threading.Lock:
    return guarded(threading.Lock())


def rlock() -> "threading.RLock":
    return guarded(threading.RLock())
