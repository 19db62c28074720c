"""Ctrl-C is held back while a message is half sent or half read, and is never slept through."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

#: A signal that lands just before a wait, or on another thread, does not end that wait. So none is longer than this.
NAP_SECONDS = 0.2
_LONGEST_WAIT = 86_400.0  # poll() counts milliseconds in a C int.

#: `signal`'s own wrappers spend microseconds on enums, at every call.
native_signal: Any = signal._signal  # type: ignore[attr-defined]

_active: "Up | None" = None


class Up:
    """The signal is passed on when this ends or is let down. A second one gets through at once."""

    def __init__(self) -> None:
        self.outer: Any = None
        self.is_down = self.is_pending = False

    def __enter__(self) -> None:
        global _active
        if _on_main_thread() and callable(outer := native_signal.getsignal(signal.SIGINT)):
            self.outer, self._around = outer, _active
            native_signal.signal(signal.SIGINT, self._on_signal)
            _active = self

    def __exit__(self, *_: object) -> None:
        global _active
        if self.outer is not None:
            _active = self._around
            if native_signal.getsignal(signal.SIGINT) == self._on_signal:  # The outer handler may have put in another.
                native_signal.signal(signal.SIGINT, self.outer)
            self.pass_on()

    def pass_on(self) -> None:
        if self.is_pending:
            self.is_pending = False
            self.outer(signal.SIGINT, None)

    def _on_signal(self, *_: object) -> None:
        is_second, self.is_pending = self.is_pending, True
        if is_second or self.is_down:
            self.pass_on()


class Down:
    """For a wait inside `Up`."""

    def __enter__(self) -> None:
        self._shield = _active if _on_main_thread() else None
        if self._shield is not None:
            self._shield.is_down = True
            self._shield.pass_on()

    def __exit__(self, *_: object) -> None:
        if self._shield is not None:
            self._shield.is_down = False


def naps(timeout: float | None = None) -> Iterator[float]:
    """The lengths of one or more waits that add up to `timeout`. Only the main thread has signals to wake for."""
    left = math.inf if timeout is None else max(timeout, 0)
    deadline, longest = time.monotonic() + left, NAP_SECONDS if _on_main_thread() else _LONGEST_WAIT
    yield min(left, longest)
    while (left := deadline - time.monotonic()) > 0:
        yield min(left, longest)


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident
