"""Defers Ctrl-C while a message is half sent or half read, and keeps waits short enough to notice it."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any, TypeVar

from coexist.base import lifecycle
from coexist.base.lifecycle import Phase

#: A signal that lands just before a wait, or on another thread, does not end that wait. So none is longer than this.
SLICE_SECONDS = 0.2
_SLICE_SECONDS_ON_OTHER_THREADS = 60.0

#: The C module behind `signal`, whose own wrappers spend microseconds on enums at every call.
native_signal: Any = signal._signal  # type: ignore[attr-defined]

_active: "defer_sigint | None" = None
_main_thread = threading.main_thread().ident

T = TypeVar("T")


class defer_sigint:
    """A context manager that holds SIGINT back until its end, or until `allow_sigint`. A second one gets through."""

    _previous_handler: Any = None
    _is_allowed = False
    _is_pending = False

    def __enter__(self) -> None:
        global _active
        if get_ident() == _main_thread and callable(handler := native_signal.getsignal(native_signal.SIGINT)):
            self._previous_handler = handler
            self._enclosing = _active
            native_signal.signal(native_signal.SIGINT, self)
            _active = self

    def __exit__(self, _kind: object, _error: object, _traceback: object) -> None:
        global _active
        if self._previous_handler is not None:
            _active = self._enclosing
            if native_signal.getsignal(native_signal.SIGINT) is self:  # The previous handler may have put in another.
                native_signal.signal(native_signal.SIGINT, self._previous_handler)
            if self._is_pending:
                self._deliver()

    def __call__(self, *_: object) -> None:
        """Handle the signal."""
        is_second = self._is_pending
        self._is_pending = True
        if is_second or self._is_allowed:
            self._deliver()

    def allow(self, wait: Callable[[float], T], how_long: float) -> T:
        """Call `wait(how_long)` with the signal let through, a pending one too."""
        was_allowed = self._is_allowed  # A callback that runs with the signal allowed may wait too.
        try:
            self._is_allowed = True
            if self._is_pending:
                self._deliver()
            return wait(how_long)
        finally:
            self._is_allowed = was_allowed

    def _deliver(self) -> None:
        self._is_pending = False
        self._previous_handler(signal.SIGINT, None)


def allow_sigint(wait: Callable[[float], T], how_long: float) -> T:
    """Call `wait(how_long)` so that Ctrl-C can end it, even inside `defer_sigint`."""
    deferral = _active
    if deferral is None or get_ident() != _main_thread:
        return wait(how_long)
    return deferral.allow(wait, how_long)


def wait_slices(timeout: float | None = None) -> Iterator[float]:
    """Yield the lengths of one or more waits that add up to `timeout`. They are short on the main thread."""
    left = math.inf if timeout is None else max(timeout, 0)
    deadline = time.monotonic() + left
    longest = SLICE_SECONDS if get_ident() == _main_thread else _SLICE_SECONDS_ON_OTHER_THREADS
    yield min(left, longest)
    while (left := deadline - time.monotonic()) > 0:
        yield min(left, longest)


@lifecycle.hook(Phase.FORGET_PARENT)
def _note_main_thread() -> None:
    global _main_thread
    _main_thread = get_ident()
