"""Raises an exception in another thread."""

import ctypes
import sys
import threading

_set_async_exception = ctypes.pythonapi.PyThreadState_SetAsyncExc


class _Discarded(BaseException):
    """Is raised only to be caught."""


def raise_in_thread(thread_id: int, kind: type[BaseException]) -> None:
    """Have the thread raise this exception when it next runs Python code."""
    _set(thread_id, ctypes.py_object(kind))


def withdraw() -> None:
    """Withdraw an exception that this thread has been sent and has not raised yet."""
    _set(threading.get_ident(), None)


def _set(thread_id: int, kind: object) -> None:
    _set_async_exception(ctypes.c_ulong(thread_id), kind)
    # Python 3.11 sets one flag for all threads, and clears it only when one raises. Until then, every thread under a
    # debugger or a profiler spins at its next call. The target sets the flag again when it takes the GIL.
    if sys.version_info < (3, 12):
        try:  # noqa: SIM105  # `suppress` would be such a call.
            _set_async_exception(ctypes.c_ulong(threading.get_ident()), ctypes.py_object(_Discarded))
        except _Discarded:
            pass
