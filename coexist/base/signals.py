"""Ctrl-C is held back while a message is half sent or half read, and is never slept through."""

import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any, TypeVar

#: A signal that lands just before a wait, or on another thread, does not end that wait. So none is longer than this.
SLICE_SECONDS = 0.2
_LONGEST_WAIT = 60.0  # On other threads.

#: `signal`'s own wrappers spend microseconds on enums, at every call.
native_signal: Any = signal._signal  # type: ignore[attr-defined]

_active: "defer_sigint | None" = None
_main = threading.main_thread().ident

T = TypeVar("T")


class defer_sigint:
    """The signal is passed on when this ends or is let down. A second one gets through at once."""

    outer: Any = None
    is_down = is_pending = False

    def __enter__(self) -> None:
        global _active
        if get_ident() == _main and callable(outer := native_signal.getsignal(native_signal.SIGINT)):
            self.outer, self._around = outer, _active
            native_signal.signal(native_signal.SIGINT, self)
            _active = self

    def __exit__(self, _kind: object, _error: object, _traceback: object) -> None:
        global _active
        if self.outer is not None:
            _active = self._around
            if native_signal.getsignal(native_signal.SIGINT) is self:  # The outer handler may have put in another.
                native_signal.signal(native_signal.SIGINT, self.outer)
            if self.is_pending:
                self.pass_on()

    def __call__(self, *_: object) -> None:
        is_second, self.is_pending = self.is_pending, True
        if is_second or self.is_down:
            self.pass_on()

    def pass_on(self) -> None:
        self.is_pending = False
        self.outer(signal.SIGINT, None)


def allow_sigint(wait: Callable[[float], T], how_long: float) -> T:
    """For a wait inside `defer_sigint`."""
    shield = _active
    if shield is None or get_ident() != _main:
        return wait(how_long)
    try:
        shield.is_down = True
        if shield.is_pending:
            shield.pass_on()
        return wait(how_long)
    finally:
        shield.is_down = False


def wait_slices(timeout: float | None = None) -> Iterator[float]:
    """The lengths of one or more waits that add up to `timeout`. Only the main thread has signals to wake for."""
    left = math.inf if timeout is None else max(timeout, 0)
    deadline, longest = time.monotonic() + left, SLICE_SECONDS if get_ident() == _main else _LONGEST_WAIT
    yield min(left, longest)
    while (left := deadline - time.monotonic()) > 0:
        yield min(left, longest)


def last_error() -> BaseException | None:
    """At exit, the exception that has ended the script."""
    return getattr(sys, "last_value", None)


def before_threads_are_joined(hook: Callable[[], None]) -> None:
    """At exit. Those that are registered later run first."""
    with contextlib.suppress(RuntimeError):  # Imported by a thread while the interpreter exits.
        threading._register_atexit(hook)  # type: ignore[attr-defined]


def _after_fork() -> None:
    global _main
    _main = get_ident()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
