"""Locks that neither a fork nor Ctrl-C can leave held. All of coexist's locks are made here.

A forked child has only the thread that forked, so a lock that another thread held is freed there.

Python 3.14 runs signal handlers after a `with` statement has called a native `__enter__`, but before the block is
protected. A `KeyboardInterrupt` there skips `__exit__`. It runs none after an `__enter__` that is written in Python.
"""

import sys
import threading
import weakref
from typing import Any, TypeVar, cast

from coexist.base import lifecycle
from coexist.base.lifecycle import Phase

T = TypeVar("T")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def lock() -> threading.Lock:
    """Make a lock. It is free in a forked child."""
    return _protect(threading.Lock())


def rlock() -> "threading.RLock":
    """Make a reentrant lock. It is free in a forked child, unless the thread that forked holds it."""
    return _protect(threading.RLock())


def unregistered_rlock() -> "threading.RLock":
    """Make a reentrant lock that a fork does not free, for an object that a child never uses or initialises anew.

    Dropping it runs no Python code.
    """
    return _interrupt_safe(threading.RLock())


class _InterruptSafeLock:
    """Wraps a native lock in an `__enter__` that is written in Python."""

    # `__exit__` stays the lock's own: one written in Python could be interrupted before its first line.
    __slots__ = ("__exit__", "_lock", "acquire", "release")

    def __init__(self, native: Any) -> None:
        self._lock = native
        self.acquire = native.acquire
        self.release = native.release
        self.__exit__ = native.__exit__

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


def _protect(native: T) -> T:
    _locks.add(native)
    return _interrupt_safe(native)


def _interrupt_safe(native: T) -> T:
    return cast(T, _InterruptSafeLock(native)) if sys.version_info >= (3, 14) else native


@lifecycle.hook(Phase.RESET_LOCKS)
def _reset_locks() -> None:
    for native in list(_locks):
        is_ours = hasattr(native, "_is_owned") and native._is_owned()
        if not is_ours:
            native._at_fork_reinit()
