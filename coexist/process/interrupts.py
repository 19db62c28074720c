"""Lets a caller interrupt one call of its worker. A signal that comes too late must not hit the next."""

import signal
import sys
import threading
from typing import Any

from coexist.process.notes import Notes
from coexist.shield import native_signal

_NO_HANDLER = (signal.SIG_IGN, signal.SIG_DFL, signal.default_int_handler)


class Interrupts:
    """A context for the user's code only: an import or a transfer that was cut short would spoil later calls."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._call = self._last_seen = 0
        self._is_allowed = False
        signal.signal(signal.SIGINT, self._on_signal)
        self._usual_hook, sys.unraisablehook = sys.unraisablehook, self._on_unraisable

    def begin_call(self) -> None:
        if native_signal.getsignal(signal.SIGINT) in _NO_HANDLER:
            signal.signal(signal.SIGINT, self._on_signal)  # Some trainers leave it so after an interrupt.
        self._call += 1
        self._notes.begin(self._call)

    def __enter__(self) -> None:
        self._is_allowed = True
        if self._notes.call_to_stop() == self._call:
            self._raise()

    def __exit__(self, *_: object) -> None:
        self._is_allowed = False

    def _on_signal(self, *_: object) -> None:
        asked = self._notes.call_to_stop()
        is_late, self._last_seen = asked not in (self._call, self._last_seen), asked
        if self._is_allowed and not is_late:
            self._raise()

    def _raise(self) -> None:
        self._is_allowed = False  # Now, since `__exit__` may be what is interrupted.
        raise KeyboardInterrupt

    def _on_unraisable(self, lost: Any) -> None:
        if lost.exc_type is not KeyboardInterrupt or self._notes.call_to_stop() != self._call:
            self._usual_hook(lost)
            return
        # It hit a finaliser, so send it again.
        self._is_allowed, self._last_seen = True, 0
        threading.Timer(0.01, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
